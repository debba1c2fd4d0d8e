"""The index against plain Python, however it is cut into pieces, and the memory that it needs."""

import itertools
import math
import warnings
from fractions import Fraction

import pytest
import torch
from torch_geometric.data import Data

from gpusample import GPUNeighborLoader
from gpusample.loader.base import engine_of
from gpusample.storage.csr import negative_pool
from support.graphs import random_graph, star


def index(data, device, **options):
    loader = GPUNeighborLoader(data, [2], [0], device=device, **options)
    return engine_of(loader).graph.relations[0]


def fixed_point(row, least_exponent):
    """The row's largest weight gets 62 bits, less those of its length."""
    top = max(math.frexp(max(row))[1] if any(row) else least_exponent, least_exponent)
    scale = Fraction(2) ** (62 - (len(row) - 1).bit_length() - top)
    return [max(int(Fraction(weight) * scale), weight > 0) for weight in row]


def prefix_sums(rows, dtype):
    least = -1021 if dtype == torch.float64 else -125
    values = itertools.chain(*(fixed_point(row, least) for row in rows if row))
    return [(total + 2**63) % 2**64 - 2**63 for total in itertools.accumulate(values, initial=0)]


def test_threads_share_out_the_csr(monkeypatch):
    data = random_graph(5000, 2**21)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    relation, order = index(data, "cpu"), data.edge_index[1].argsort(stable=True)
    assert torch.equal(relation.edge_ids[::2].long(), order)
    assert torch.equal(relation.sources[::2].long(), data.edge_index[0, order])


@pytest.mark.filterwarnings("ignore:some weights")
@pytest.mark.parametrize(
    ("dtype", "chunk"),
    [(torch.float16, 2**23), (torch.float32, 148), (torch.float64, 256), (torch.bfloat16, 400)],
)
def test_times_and_weights_are_indexed_alike_in_pieces(device, tune, dtype, chunk):
    tune(CHUNK_EDGES=chunk)
    data, limits = random_graph(60, 300), torch.finfo(dtype)
    data.w = data.w.to(dtype)
    data.w[:4] = torch.tensor([limits.max, limits.tiny, limits.tiny / 4, -0.0], dtype=dtype)
    data.w[data.edge_index[1] == 3] = limits.tiny / 2
    relation = index(data, device, weight_attr="w", time_attr="stamp", input_time=[0])
    order = (data.edge_index[1] * 20 + data.stamp).argsort(stable=True)
    assert relation.edge_ids[::2].tolist() == order.tolist()
    assert relation.sources[::2].tolist() == data.edge_index[0, order].tolist()
    assert relation.times.tolist() == data.stamp[order].tolist()
    rows = data.w[order].split(data.edge_index[1].bincount().tolist())
    assert relation.weights.tolist() == prefix_sums([row.tolist() for row in rows], dtype)

    pool = negative_pool(300, data.stamp, data.w)
    assert pool.weights.tolist() == prefix_sums([data.w[pool.nodes].tolist()], dtype)


@pytest.mark.parametrize(("small", "warns"), [(2.0**-27, True), (2.0**-25, False)])
def test_a_tiny_weight_is_judged_by_its_whole_row(tune, small, warns):
    tune(CHUNK_EDGES=16)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        index(star(65, w=torch.tensor([small] + [1.0] * 64)), "cpu", weight_attr="w")
    assert any("some weights" in str(warning.message) for warning in caught) == warns


@pytest.mark.parametrize(
    ("options", "hub"),
    [
        ({"weight_attr": "w"}, False),
        ({"weight_attr": "w"}, True),
        ({"time_attr": "stamp", "input_time": [0]}, False),
    ],
    ids=str,
)
def test_set_up_needs_little_more_memory_than_its_result(virtual_gpu, tune, options, hub):
    gpu, edges = virtual_gpu(check=False), 20_000
    tune(CHUNK_EDGES=2048)
    edge_index = torch.randint(400, (2, edges))
    edge_index[1] *= not hub
    values = {"w": torch.rand(edges) + 1, "stamp": torch.randint(99, (edges,))}
    key = next(iter(options.values()))
    data = Data(edge_index=edge_index, num_nodes=400, **{key: values[key]}).to("cuda")
    before = torch.cuda.memory_allocated()
    gpu.stats.reset()
    index(data, "cuda", **options)
    assert 16 * edges < gpu.stats.peak_memory - before < 20 * edges
