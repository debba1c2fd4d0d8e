"""Long rows: weighted draws of large fanouts, and induced edges for each seed."""

import pytest
import torch
from torch_geometric.data import Data

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader
from support.compare import assert_same_epochs
from support.crowding import KIB, table
from support.graphs import WRITES, random_graph, random_hetero, star

DISJOINT_INDUCED = {"subgraph_type": "induced", "disjoint": True, "seed": 0}


@pytest.mark.parametrize("fanout", [2, 150, 299])
def test_a_tree_of_picks_draws_what_a_list_does(device, tune, fanout):
    generator = torch.Generator().manual_seed(0)
    data = star(300, w=(torch.rand(300, generator=generator) - 0.1).clamp(min=0) ** 3)

    def draw(device):
        options = {"weight_attr": "w", "batch_size": 2, "seed": 0, "device": device}
        return list(GPUNeighborLoader(data, [fanout], [0] * 4, **options))

    tune(SHORT_ROW=300)
    expected = draw("cpu")
    assert expected[0].num_edges == 2 * min(fanout, int((data.w > 0).sum()))
    tune(SHORT_ROW=1)
    assert_same_epochs(draw(device), expected)


def test_weighted_draws_grow_with_the_fanout_and_not_its_square(virtual_gpu):
    gpu, data, costs = virtual_gpu(), star(20_000, w=torch.ones(20_000)), []
    for fanout in (200, 2000):
        loader = GPUNeighborLoader(data, [fanout], [0], weight_attr="w", device="cuda")
        gpu.stats.reset()
        assert next(iter(loader)).num_edges == fanout
        costs.append(gpu.stats.traffic["draw_weighted"].bytes_requested / fanout)
    assert costs[1] < 2 * costs[0]


def hubs():
    """Return rows of up to 600 edges among 40 nodes, so most edges have parallel ones."""
    return random_graph(40, 2500)


def expected_edges(batch, data, times):
    """Return (local source, local target, id) of all edges within each seed's nodes."""
    nodes = list(zip(batch.batch.tolist(), batch.n_id.tolist(), strict=True))
    local, found = {node: place for place, node in enumerate(nodes)}, set()
    rows = enumerate(zip(*data.edge_index.tolist(), data.stamp.tolist(), strict=True))
    for edge, (source, target, stamp) in rows:
        for seed_index, now in enumerate(times):
            if (seed_index, source) in local and (seed_index, target) in local and stamp <= now:
                found.add((local[seed_index, source], local[seed_index, target], edge))
    return found


@pytest.mark.parametrize("timed", [False, True])
def test_searching_a_row_finds_every_edge_in_the_order_of_a_scan(device, tune, timed):
    data, seeds, times = hubs(), [0, 1, 0, 30], [9, 15, 3, 19]
    options = DISJOINT_INDUCED | ({"time_attr": "stamp", "input_time": times} if timed else {})
    tune(SCANNED_ROW=10**6)
    scanned = list(GPUNeighborLoader(data, [2, 1], seeds, batch_size=4, device="cpu", **options))
    tune(SCANNED_ROW=50)
    (batch,) = GPUNeighborLoader(data, [2, 1], seeds, batch_size=4, device=device, **options)
    assert_same_epochs([batch], scanned)
    found = zip(*batch.edge_index.tolist(), batch.e_id.tolist(), strict=True)
    assert sorted(found) == sorted(expected_edges(batch, data, times if timed else [99] * 4))


@pytest.mark.parametrize("constants", [{}, {"WIDE_IDS_FROM": 0, "CHUNK_EDGES": 64}], ids=str)
def test_searching_rows_equals_a_scan_with_types_and_excluded_links(device, tune, constants):
    data = random_hetero()
    data[WRITES].edge_index[1, :90] = 0
    links = {"edge_label_index": (WRITES, data[WRITES].edge_index[:, 85:95]), "batch_size": 4}
    options = DISJOINT_INDUCED | links | {"exclude_edges": "target_and_reverse"}
    tune(SCANNED_ROW=10**6)
    scanned = list(GPULinkNeighborLoader(data, [1], device="cpu", **options))
    tune(SCANNED_ROW=4, **constants)
    assert_same_epochs(GPULinkNeighborLoader(data, [1], device=device, **options), scanned)


@pytest.mark.filterwarnings("ignore:gpusample has too little memory")
def test_searching_rows_of_a_graph_on_the_host_equals_the_cpu(cuda):
    data = Data(edge_index=random_graph(500, 60_000).edge_index, num_nodes=500)
    options = DISJOINT_INDUCED | {"input_nodes": range(4), "batch_size": 2}
    loader = GPUNeighborLoader(data, [2], device=cuda, memory_budget=300 * KIB, **options)
    assert table(loader)["graph (CSR)"] == "host, pinned"
    assert_same_epochs(loader, GPUNeighborLoader(data, [2], device="cpu", **options))


def test_a_hub_is_not_read_for_each_seed(virtual_gpu):
    gpu, costs = virtual_gpu(), []
    for degree in (500, 50_000):
        data = star(degree)
        data.edge_index = torch.cat([data.edge_index, data.edge_index.flip(0)], 1)
        loader = GPUNeighborLoader(data, [2, 2], range(1, 33), batch_size=32, **DISJOINT_INDUCED)
        gpu.stats.reset()
        edges = sum(batch.num_edges for batch in loader)
        costs.append(sum(own.bytes_requested for own in gpu.stats.traffic.values()) / edges)
    assert costs[1] < 2 * costs[0]
