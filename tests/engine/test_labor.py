"""`strategy="labor"`: each node's sample is uniform, and nodes agree."""

import itertools

import pytest
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GraphSAGE

import gpusample
from gpusample import GPULinkNeighborLoader, GPUNeighborLoader, GPUNeighborSampler
from gpusample.loader.base import engine_of
from support.chances import assert_fits, subsets, uniform
from support.compare import assert_same, assert_same_epochs
from support.crowding import KIB, table
from support.graphs import WRITES, random_graph, random_hetero, star
from support.reference import check_batch

LABOR = {"strategy": "labor", "seed": 0}


def copies(row, count):
    """Node i has edges from its own copy of the sources in `row`, so all draw independently."""
    row, width = torch.tensor(row), max(row) + 1
    sources = count + width * torch.arange(count)[:, None] + row
    targets = torch.arange(count).repeat_interleave(len(row))
    return Data(edge_index=torch.stack([sources.flatten(), targets]), num_nodes=count * (width + 1))


@pytest.mark.parametrize(
    ("row", "fanout"),
    [
        ([0, 1, 2, 3], 2),
        ([4, 0, 3, 1, 2], 1),
        (list(range(10)), 5),
        (list(range(9)), 8),
        ([0, 0, 0, 1], 2),  # parallel edges
        ([2, 0, 1, 0, 2, 2, 3], 3),
    ],
)
def test_labor_makes_every_subset_equally_likely(device, row, fanout):
    count = 30_000 if device.type == "cpu" else 1500
    options = {"batch_size": count // 3, "device": device, **LABOR}
    loader = GPUNeighborLoader(copies(row, count), [fanout], range(count), **options)
    picks = torch.cat([batch.e_id.cpu() for batch in loader]).view(count, fanout) % len(row)
    assert_fits(subsets(picks), uniform(itertools.combinations(range(len(row)), fanout)))


def test_one_node_is_uniform_from_batch_to_batch_and_hop_to_hop():
    sources, targets = [2, 3, 4, 1, 2, 3, 4, 1], [0, 0, 0, 0, 1, 1, 1, 1]
    data = Data(edge_index=torch.tensor([sources, targets]), num_nodes=5)
    loader = GPUNeighborLoader(data, [2, 2], [0] * 4000, device="cpu", **LABOR)
    drawn = [batch.e_id.tolist() for batch in loader]
    pairs = list(itertools.combinations(range(4), 2))
    assert_fits([tuple(sorted(ids[:2])) for ids in drawn], uniform(pairs))
    both = [(tuple(sorted(ids[:2])), tuple(sorted(e - 4 for e in ids[2:]))) for ids in drawn]
    outcomes = itertools.product([pair for pair in pairs if 3 in pair], pairs)
    assert_fits([outcome for outcome in both if outcome[1]], uniform(outcomes))


def test_labor_draws_early_and_late_edges_of_a_long_row_alike():
    loader = GPUNeighborLoader(star(5000), [70], [0] * 300, device="cpu", **LABOR)
    picks = torch.cat([batch.e_id for batch in loader])
    assert_fits((picks // 250).tolist(), uniform(range(20)))


def test_nodes_with_the_same_neighbors_draw_the_same(device):
    generator = torch.Generator().manual_seed(0)
    sources = torch.cat([torch.randperm(40, generator=generator) + 8 for _ in range(8)])
    data = Data(edge_index=torch.stack([sources, torch.arange(320) // 40]), num_nodes=48)
    (batch,) = GPUNeighborLoader(data, [5], range(8), batch_size=8, device=device, **LABOR)
    assert (batch.num_sampled_nodes, batch.num_sampled_edges) == ([8, 5], [40])


def test_labor_agrees_across_relations_from_one_type(device):
    data = HeteroData(a={"num_nodes": 1}, b={"num_nodes": 41}, c={"num_nodes": 41})
    for kind in (("c", "x", "a"), ("b", "y", "a"), ("b", "z", "a")):
        data[kind].edge_index = star(40).edge_index
    (batch,) = GPUNeighborLoader(data, [5], "a", device=device, **LABOR)
    assert (batch["b"].num_nodes, batch.num_edges) == (5, 15)
    assert batch["b"].n_id.tolist() != batch["c"].n_id.tolist()


@pytest.mark.parametrize("fanout", [1, 3, 40, 100])
@pytest.mark.parametrize(
    "constants",
    [{"LABOR_PIECE": 7, "GROUP_SIZE": 2}, {"LABOR_SPARE": 0}, {"CHUNK_EDGES": 64}],
    ids=str,
)
def test_pieces_and_short_lists_change_no_batch(device, tune, fanout, constants):
    def load(device):
        options = {"batch_size": 7, "device": device, **LABOR}
        return list(GPUNeighborLoader(random_graph(60, 1500), [fanout], range(30), **options))

    expected = load("cpu")
    check_batch(expected[0], random_graph(60, 1500), [fanout])
    tune(**constants)
    assert_same_epochs(load(device), expected)


def test_a_list_that_is_made_again_holds_no_edge_twice(cuda, tune):
    """With no spare cells, about one row in twenty has too few entries at first."""
    tune(LABOR_SPARE=0)
    data, options = copies(range(20), 400), {"batch_size": 400, **LABOR}
    (batch,) = GPUNeighborLoader(data, [3], range(400), device=cuda, **options)
    assert len(set(batch.e_id.tolist())) == 1200
    assert_same(batch, *GPUNeighborLoader(data, [3], range(400), device="cpu", **options))


def test_parallel_edges_are_marked(device, tune):
    tune(CHUNK_EDGES=64)
    data, seen, expected = random_graph(20, 400), set(), 0
    by_row = data.edge_index[:, data.edge_index[1].argsort(stable=True)]
    for position, pair in enumerate(map(tuple, by_row.T.tolist())):
        expected |= (pair in seen) << position
        seen.add(pair)
    loader = GPUNeighborLoader(data, [2], device=device, **LABOR)
    marks = engine_of(loader).graph.relations[0].repeats
    assert int.from_bytes(marks.cpu().numpy().tobytes(), "little") == expected
    second = GPUNeighborLoader(data, [3], device=device, **LABOR)
    assert engine_of(second).graph.relations[0].repeats is marks


def test_a_hub_is_no_straggler(virtual_gpu):
    gpu, longest = virtual_gpu(), []
    for degree in (2_000, 60_000):
        loader = GPUNeighborLoader(star(degree), [5], [0, 0], **LABOR)
        gpu.stats.reset()
        assert [batch.num_edges for batch in loader] == [5, 5]
        longest.append(max(own.longest_thread for own in gpu.stats.traffic.values()))
    assert longest[1] < 2 * longest[0]


def test_labor_with_types_links_and_exclusion(device):
    data = random_hetero()
    links = data[WRITES].edge_index[:, :12]
    options = {"neg_sampling": "binary", "exclude_edges": "target", "batch_size": 12, **LABOR}
    (batch,) = GPULinkNeighborLoader(data, [3, 2], (WRITES, links), device=device, **options)
    check_batch(batch, data, [3, 2], excluded={(WRITES, *link) for link in links.T.tolist()})


@pytest.mark.parametrize("pad", [False, True])
def test_labor_with_padding_and_trim(pad):
    model, options = GraphSAGE(4, 8, 2), {"batch_size": 6, "device": "cpu", **LABOR}
    plain = next(iter(GPUNeighborLoader(random_graph(), [3, 2], **options)))
    batch = next(iter(GPUNeighborLoader(random_graph(), [3, 2], pad=pad, **options)))
    torch.testing.assert_close(gpusample.trim(model)(batch), model(plain.x, plain.edge_index)[:6])


def test_the_sampler_draws_what_the_loader_does(device):
    data, options = random_graph(), {"strategy": "labor", "device": device}
    sampler = GPUNeighborSampler(data, [3, 2], **options)
    (batch,) = GPUNeighborLoader(data, [3, 2], [0, 1, 2], batch_size=3, seed=4, **options)
    assert_same(sampler.sample([0, 1, 2], seed=4), batch)


def test_labor_after_new_parallel_edges(device):
    data, options = star(6), {"input_nodes": [0] * 8, "device": device, **LABOR}
    loader = GPUNeighborLoader(data, [3], **options)
    data.edge_index = data.edge_index.repeat(1, 2)
    loader.refresh()
    assert_same_epochs(loader, GPUNeighborLoader(data.clone(), [3], **options | {"device": "cpu"}))


@pytest.mark.filterwarnings("ignore:gpusample has too little memory")
def test_labor_samples_a_graph_on_the_host(cuda):
    data = Data(edge_index=random_graph(500, 60_000).edge_index, num_nodes=500)
    options = {"input_nodes": range(4), "batch_size": 2, **LABOR}
    loader = GPUNeighborLoader(data, [2], device=cuda, memory_budget=300 * KIB, **options)
    assert table(loader)["graph (CSR)"] == "host, pinned"
    assert_same_epochs(loader, GPUNeighborLoader(data, [2], device="cpu", **options))


def test_a_state_tells_the_strategies_apart():
    options = {"batch_size": 8, "seed": 0, "device": "cpu"}
    labor, plain = (
        GPUNeighborLoader(random_graph(), [2], strategy=name, **options)
        for name in ("labor", "uniform")
    )
    assert "strategy" not in plain.state_dict()["loader"]
    with pytest.raises(ValueError, match="its strategy is labor, and this loader's is uniform"):
        plain.load_state_dict(labor.state_dict())


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"disjoint": True}, "disjoint=True, which gives each seed its own nodes"),
        ({"time_attr": "time"}, "time_attr, which gives each seed its own nodes"),
        ({"replace": True}, "replace=True, which may draw an edge twice"),
        ({"weight_attr": "w"}, "weight_attr, which favours some edges"),
        ({"strategy": "LABOUR"}, "strategy='LABOUR' is not 'uniform' or 'labor'"),
    ],
)
@pytest.mark.parametrize("kind", [GPUNeighborLoader, GPULinkNeighborLoader, GPUNeighborSampler])
def test_labor_refuses_options_that_conflict_with_it(kind, options, reason):
    with pytest.raises(ValueError, match=reason):
        kind(random_graph(), [2], **LABOR | options)
