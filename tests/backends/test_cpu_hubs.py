"""The CPU's ways with long rows, against its plain ways with short ones."""

import pytest
import torch
from torch_geometric.data import Data

from gpusample import GPUNeighborLoader
from support.compare import assert_same_epochs
from support.graphs import star

WEIGHTS = {
    "even": lambda places: places * 0 + 1,
    "decaying": lambda places: (places / -300).exp(),  # so that picks crowd into a few buckets
    "mostly zero": lambda places: (places % 37 == 36) * places,
}


@pytest.mark.parametrize(("degree", "fanout"), [(66, 65), (1000, 128), (1025, 1024), (5001, 300)])
@pytest.mark.parametrize("weights", WEIGHTS)
def test_weighted_draws_by_buckets_equal_those_by_a_list(tune, degree, fanout, weights):
    data = star(degree, edge_weight=WEIGHTS[weights](torch.arange(degree, dtype=torch.float64)))
    options = {"weight_attr": "edge_weight", "batch_size": 3, "seed": 0, "device": "cpu"}
    by_buckets = list(GPUNeighborLoader(data, [fanout], [0] * 6, **options))
    tune(SHORT_ROW=fanout)
    assert_same_epochs(by_buckets, GPUNeighborLoader(data, [fanout], [0] * 6, **options))


@pytest.mark.parametrize("chunk", [400, 4000, 2**23])
@pytest.mark.parametrize("options", [{}, {"time_attr": "stamp", "time_window": 6}], ids=str)
def test_searching_hubs_finds_the_induced_edges_of_a_scan(tune, chunk, options):
    """Five hubs, with parallel edges. Chunks decide which of their rows are sorted together."""
    generator = torch.Generator().manual_seed(0)
    sources, targets, times = (torch.randint(n, (2500,), generator=generator) for n in (90, 5, 12))
    data = Data(edge_index=torch.stack([sources, targets]), stamp=times, num_nodes=90)
    options = options | {"subgraph_type": "induced", "disjoint": True, "batch_size": 5, "seed": 0}
    options |= {"input_time": range(7, 12)} if "time_attr" in options else {}
    tune(CHUNK_EDGES=chunk)
    searched = list(GPUNeighborLoader(data, [3, 2], range(5), device="cpu", **options))
    tune(SCANNED_ROW=2500)
    assert_same_epochs(searched, GPUNeighborLoader(data, [3, 2], range(5), device="cpu", **options))
