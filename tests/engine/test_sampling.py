"""Which nodes and edges a batch holds: by eye, by the plain reference, and on both back ends."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GraphSAGE
from torch_geometric.sampler import NumNeighbors

from gpusample import GPUNeighborLoader
from gpusample.loader.base import engine_of
from support.compare import assert_same, assert_same_epochs
from support.graphs import CITES, HOSTS, WRITES, WRITTEN, random_graph, random_hetero, ring, star
from support.reference import check_batch

MODES = {
    "plain": {},
    "replace": {"replace": True},
    "disjoint": {"disjoint": True},
    "node time": {"time_attr": "time"},
    "node time, last": {"time_attr": "time", "temporal_strategy": "last"},
    "edge time, window": {"time_attr": "stamp", "time_window": 6},
    "edge time, last, replace": {
        "time_attr": "stamp",
        "temporal_strategy": "last",
        "replace": True,
    },
    "labor": {"strategy": "labor"},
    "weights": {"weight_attr": "w"},
    "weights, replace": {"weight_attr": "w", "replace": True},
    "weights, edge time": {"weight_attr": "w", "time_attr": "stamp"},
    "weights, node time, last": {
        "weight_attr": "w",
        "time_attr": "time",
        "temporal_strategy": "last",
    },
}
VARIANTS = {
    "wide offsets": {"WIDE_OFFSETS_FROM": 0},
    "wide ids": {"WIDE_IDS_FROM": 0},
    "hash table": {"DENSE_TABLE_NODES": 0, "DENSE_TABLE_RATIO": 0},
    "long rows": {"SHORT_ROW": 1},
    "measured": {"SHORT_ROW_SLOTS": 0, "LONG_ROW_SLOTS": 0},
    "measured, hashed": {
        "SHORT_ROW": 0,
        "LONG_ROW_SLOTS": 0,
        "DENSE_TABLE_NODES": 0,
        "DENSE_TABLE_RATIO": 0,
    },
    "small chunks": {"CHUNK_EDGES": 64, "CHUNK_BYTES": 100},
    "small blocks and groups": {"BLOCK_SIZE": 32, "GROUP_SIZE": 2},
}


def load(data, fanouts, device, seeds=None, batch_size=7, **options):
    """The loader, and each seed's time."""
    hetero = not isinstance(data, Data)
    seeds = (
        torch.tensor([3, 0, 8, 8, 39, 1, 20, 2, 5, 5, 0, 11, 30, 7, 4, 9, 6])
        if seeds is None
        else seeds
    )
    times = (data["paper"] if hetero else data).time[seeds]
    if options.get("time_attr") == "stamp":
        options["input_time"] = times
    nodes = ("paper", seeds) if hetero else seeds
    return GPUNeighborLoader(
        data, fanouts, nodes, batch_size=batch_size, device=device, seed=5, **options
    ), times


def check_epoch(data, fanouts, device, options, **inputs):
    loader, times = load(data, fanouts, device, **inputs, **options)
    batches = list(loader)
    for batch in batches:
        input_id = (batch if isinstance(batch, Data) else batch["paper"]).input_id.cpu()
        check_batch(batch, data, fanouts, times[input_id].tolist(), **options)
    if device.type == "cuda":
        assert_same_epochs(batches, load(data, fanouts, "cpu", **inputs, **options)[0])


def test_two_hops_on_a_ring(device):
    (batch,) = GPUNeighborLoader(ring(), [-1, 2], [2, 3], batch_size=2, device=device)
    assert batch.n_id.tolist() == [2, 3, 1, 4, 0, 5]
    assert batch.edge_index.tolist() == [[2, 1, 0, 3, 4, 0, 1, 5], [0, 0, 1, 1, 2, 2, 3, 3]]
    assert batch.e_id.tolist() == [4, 5, 6, 7, 2, 3, 8, 9]
    assert batch.x.tolist() == [[20], [30], [10], [40], [0], [50]]
    assert (batch.num_sampled_nodes, batch.num_sampled_edges) == ([2, 2, 2], [4, 4])
    assert (batch.input_id.tolist(), batch.batch_size) == ([0, 1], 2)
    assert {value.device for _, value in batch if torch.is_tensor(value)} == {device}


def test_disjoint_sampling_on_a_ring(device):
    (batch,) = GPUNeighborLoader(ring(), [2], [2, 3], batch_size=2, disjoint=True, device=device)
    assert batch.n_id.tolist() == [2, 3, 1, 3, 2, 4]
    assert batch.batch.tolist() == [0, 1, 0, 0, 1, 1]
    assert batch.edge_index.tolist() == [[2, 3, 4, 5], [0, 0, 1, 1]]


def test_repeated_seeds_keep_their_slots(device):
    (batch,) = GPUNeighborLoader(ring(), [2], [1, 1, 2], batch_size=3, device=device)
    assert batch.n_id.tolist() == [1, 1, 2, 0, 3]
    assert batch.edge_index.tolist() == [[3, 2, 3, 2, 0, 4], [0, 0, 1, 1, 2, 2]]


@pytest.mark.parametrize(
    ("fanouts", "nodes", "edges"),
    [([], [1], []), ([0, 2], [1, 0, 0], [0, 0]), ([2, 0, 2], [1, 2, 0, 0], [2, 0, 0])],
)
def test_no_hops_and_zero_fanouts(device, fanouts, nodes, edges):
    (batch,) = GPUNeighborLoader(ring(), fanouts, [0], device=device)
    assert (batch.num_sampled_nodes, batch.num_sampled_edges) == (nodes, edges)
    assert batch.edge_index.shape == (2, sum(edges))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("fanouts", [[3, 2, 2], [-1, 4], [70, 1]], ids=str)
def test_homogeneous_batches_are_valid(device, mode, fanouts):
    check_epoch(random_graph(), fanouts, device, MODES[mode])


@pytest.mark.parametrize("mode", MODES)
def test_heterogeneous_batches_are_valid(device, mode):
    fanouts = {HOSTS: [1, 2, 0], WRITTEN: [2, -1, 1], WRITES: [3, 0, 2], CITES: [2, 2, 1]}
    check_epoch(random_hetero(), fanouts, device, MODES[mode])


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("mode", ["plain", "replace", "weights, edge time", "labor"])
@pytest.mark.parametrize("graph", [random_graph, random_hetero])
def test_no_variant_changes_a_batch(device, tune, variant, mode, graph):
    expected = list(load(graph(), [4, -1, 2], "cpu", **MODES[mode])[0])
    tune(**VARIANTS[variant])
    loader, _ = load(graph(), [4, -1, 2], device, **MODES[mode])
    assert_same_epochs(loader, expected)
    if variant.startswith("wide"):
        relation = engine_of(loader).graph.relations[0]
        assert relation.offsets.dtype == torch.int64
        assert (relation.sources.dtype == torch.int64) == (variant == "wide ids")


@given(
    sizes=st.tuples(st.integers(1, 12), st.integers(0, 60), st.integers(0, 99)),
    fanouts=st.lists(st.integers(-1, 5), max_size=3),
    seeds=st.lists(st.integers(0, 11), min_size=1, max_size=8),
    batch_size=st.integers(1, 5),
    mode=st.sampled_from(list(MODES)),
)
def test_any_small_graph_gives_valid_batches(device, sizes, fanouts, seeds, batch_size, mode):
    nodes, edges, seed = sizes
    data = random_graph(nodes, edges + (edges == nodes), seed)
    check_epoch(
        data, fanouts, device, MODES[mode], seeds=torch.tensor(seeds) % nodes, batch_size=batch_size
    )


def test_batches_of_many_blocks_are_valid(device):
    """Large enough for the grid to loop, scans to span warps, and the CPU's buffers to grow."""
    data, seeds = random_graph(9000, 90_000), torch.arange(0, 3000, 2)
    for options in ({}, {"disjoint": True}):
        (batch,) = load(data, [8, 3], device, seeds, 1500, **options)[0]
        assert batch.num_edges > 20_000
        batch = batch.cpu()
        assert torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])
        keys = batch.n_id + (9000 * batch.batch if options else 0)
        assert len(keys.unique()) == len(keys)
        appearances = dict.fromkeys([*range(1500), *batch.edge_index[0].tolist()])
        assert list(appearances) == list(range(len(keys)))
        assert_same(batch, next(iter(load(data, [8, 3], "cpu", seeds, 1500, **options)[0])))


def test_full_fanouts_give_the_full_graph_model(device):
    data = random_graph()
    torch.manual_seed(0)
    model = GraphSAGE(4, 8, num_layers=2).double()
    expected = model(data.x.double(), data.edge_index)
    for batch in GPUNeighborLoader(data, [-1, -1], batch_size=25, shuffle=True, device=device):
        batch = batch.cpu()
        out = model(batch.x.double(), batch.edge_index)[: batch.batch_size]
        torch.testing.assert_close(out, expected[batch.input_id])


def test_sampling_from_a_hub_with_a_million_edges():
    (batch,) = GPUNeighborLoader(star(10**6), [-1, -1], [0], device="cpu")
    assert torch.equal(batch.n_id, torch.arange(10**6 + 1))
    assert torch.equal(batch.e_id, torch.arange(10**6))


def test_memory_use_follows_the_size_of_the_batch(virtual_gpu):
    gpu = virtual_gpu(check=False)
    (batch,) = GPUNeighborLoader(star(10**6), [-1, -1], [0], device="cuda", edge_ids=False)
    assert torch.equal(batch.n_id.cpu(), torch.arange(10**6 + 1))
    assert gpu.stats.peak_memory < 100 * 10**6
    del batch
    gpu.stats.reset()
    data = random_graph()
    (batch,) = GPUNeighborLoader(data, [1000] * 3, [0, 1], batch_size=2, device="cuda")
    check_batch(batch, data, [1000] * 3)
    assert gpu.stats.peak_memory < 200_000


def test_tables_survive_their_base_running_out(device):
    """Entries of earlier batches are made stale by a moving base, which has to wrap at last."""
    data = random_graph()
    loader, expected = (GPUNeighborLoader(data, [3, 3], seed=0, device=d) for d in (device, "cpu"))
    assert_same(loader([0, 1]), expected([0, 1]))
    workspace = engine_of(loader)._workspace
    if device.type == "cpu":
        workspace._tables = [table._replace(base=2**31 - 50) for table in workspace._tables]
    else:
        workspace._dense[0]._table = workspace._dense[0]._table._replace(base=150)
    for call in range(12):
        assert_same(loader([call, 2]), expected([call, 2]))


@pytest.mark.parametrize("wide", [False, True])
def test_extreme_times_are_compared_exactly(device, wide):
    now = 1_800_000_000_000_000_000
    stamps = [now + 1, now, -(2**63), now - 1, 2**63 - 1, now - 2**32]
    data = star(6, stamp=torch.tensor(stamps))
    data.edge_index = data.edge_index if wide else data.edge_index.int()

    def seen(time, window=None):
        options = {"time_attr": "stamp", "time_window": window, "device": device}
        return GPUNeighborLoader(data, [-1], [0], [time], **options)([0]).e_id.tolist()

    assert seen(now) == [2, 5, 3, 1]
    assert seen(now, window=1) == [3, 1]
    assert seen(now, window=0) == [1]
    assert seen(2**63 - 1, window=2**63 - 1) == [5, 3, 1, 0, 4]
    assert seen(-(2**63) + 1, window=5) == [2]


def test_seed_time_is_reported_only_when_given(device):
    data = random_graph()
    assert "seed_time" not in load(data, [2], device, time_attr="time")[0]([0, 1])
    loader, times = load(data, [2], device, time_attr="stamp")
    assert loader([4, 1]).seed_time.tolist() == times[[4, 1]].tolist()


def test_forms_of_heterogeneous_fanouts(device):
    data = random_hetero()
    full = {CITES: [1, 3], WRITES: [2, 2], WRITTEN: [2, 2], HOSTS: [2, 2]}
    expected = list(load(data, full, "cpu")[0])
    named = {"__".join(kind): fanouts for kind, fanouts in full.items()}
    for fanouts in (named, NumNeighbors({CITES: [1, 3]}, default=[2, 2])):
        assert_same_epochs(load(data, fanouts, device)[0], expected)


def test_sampling_with_empty_node_and_edge_types(device):
    data = random_hetero()
    data["ghost"].x = torch.empty(0, 3)
    data["ghost", "haunts", "paper"].edge_index = torch.empty(2, 0, dtype=torch.int64)
    data["paper", "scares", "ghost"].edge_index = torch.empty(2, 0, dtype=torch.int64)
    batch = load(data, [2, 2], device)[0]([0, 1])
    check_batch(batch, data, [2, 2])
    assert batch["ghost"].x.shape == (0, 3)
    assert batch["venue"].num_nodes == len(batch["venue"].n_id)
    assert batch.input_type == "paper"


def test_sampling_from_seeds_that_nothing_points_at(device):
    with pytest.warns(
        UserWarning, match="no edge type points at the seeds' type 'venue'"
    ) as caught:
        batches = list(
            GPUNeighborLoader(random_hetero(), [2], "venue", batch_size=3, device=device)
        )
    assert len(caught) == 1
    assert [(batch.num_nodes, batch.num_edges) for batch in batches] == [(3, 0), (2, 0)]


def test_a_repeated_hub_draws_more_edges_than_the_graph_has(device):
    batch = GPUNeighborLoader(star(97), [-1], [0, 0, 0], batch_size=3, device=device)([0, 1, 2])
    assert batch.e_id.tolist() == [*range(97)] * 3
    assert batch.n_id.tolist() == [0, 0, 0, *range(1, 98)]


def test_a_hop_that_takes_every_edge_of_its_relation(device):
    data = HeteroData(
        {kind: {"num_nodes": size} for kind, size in {"a": 1, "b": 2, "c": 97}.items()}
    )
    data["b", "a"].edge_index = torch.tensor([[0, 1], [0, 0]])
    data["c", "b"].edge_index = torch.stack([torch.arange(97), (torch.arange(97) >= 90).long()])
    batch = GPUNeighborLoader(data, [-1, -1], "a", device=device)([0])
    assert batch["c", "b"].e_id.tolist() == batch["c"].n_id.tolist() == [*range(97)]
