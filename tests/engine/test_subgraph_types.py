"""Induced and bidirectional batches, against what the directional batch implies."""

import pytest
import torch
from torch_geometric.data import HeteroData

from gpusample import GPUNeighborLoader
from support.compare import assert_same_epochs, fields
from support.graphs import CITES, HOSTS, WRITES, WRITTEN, random_graph, random_hetero, ring

SEEDS = [3, 0, 8, 8, 1, 20, 2]
OPTIONS = [{}, {"disjoint": True}, {"replace": True, "weight_attr": "w"}, {"time_attr": "time"}]


def both(data, subgraph_type, device, seeds=SEEDS, **options):
    """Pairs of batches with the same nodes: directional, and of the given type."""
    options |= {"batch_size": 4, "seed": 1}
    plain = GPUNeighborLoader(data, [2, 2], seeds, device="cpu", **options)
    options["subgraph_type"] = subgraph_type
    batches = list(GPUNeighborLoader(data, [2, 2], seeds, device=device, **options))
    assert_same_epochs(batches, GPUNeighborLoader(data, [2, 2], seeds, device="cpu", **options))
    for before, after in zip(map(fields, plain), map(fields, batches), strict=True):
        assert not any(key.startswith("num_sampled") for _, key in after)
        assert all(torch.equal(after[name], before[name]) for name in before if name[1] == "n_id")
        yield before, after


def pairs(edge_index):
    return [tuple(pair) for pair in edge_index.T.tolist()]


def merged(forward, backward):
    return sorted({*pairs(forward), *pairs(backward.flip(0))}, key=lambda pair: pair[::-1])


def test_subgraph_types_on_a_ring(device):
    induced = GPUNeighborLoader(ring(), [2], subgraph_type="induced", device=device)([0, 2])
    assert induced.n_id.tolist() == [0, 2, 5, 1, 3]
    assert induced.e_id.tolist() == [0, 1, 4, 5, 11, 2, 3, 6]
    mirrored = GPUNeighborLoader(ring(), [2], subgraph_type="bidirectional", device=device)([0])
    assert mirrored.edge_index.tolist() == [[1, 2, 0, 0], [0, 0, 1, 2]]
    assert mirrored.e_id.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("hetero", [False, True])
@pytest.mark.parametrize("sized", [False, True])
def test_induced_batches_have_all_edges_between_their_nodes(device, tune, hetero, options, sized):
    if sized:
        tune(SHORT_ROW=0, LONG_ROW_SLOTS=0)
    data = random_hetero() if hetero else random_graph()
    given, seed_type = fields(data), "paper" if hetero else None
    for _, batch in both(data, "induced", device, ("paper", SEEDS) if hetero else SEEDS, **options):
        for kind in data.edge_types if hetero else [None]:
            source_type, _, target_type = kind or (None,) * 3
            sources, targets = (
                list(zip(ids.tolist(), batch.get((end, "batch"), ids * 0).tolist(), strict=True))
                for end in (source_type, target_type)
                for ids in [batch[end, "n_id"]]
            )
            times = given.get((source_type, "time")) if "time_attr" in options else None
            expected = [
                (sources.index((source, root)), row, edge)
                for row, (node, root) in enumerate(targets)
                for edge, (source, target) in enumerate(pairs(given[kind, "edge_index"]))
                if target == node and (source, root) in sources
                if times is None or times[source] <= batch[seed_type, "time"][root]
            ]
            if times is not None:
                expected.sort(key=lambda edge: (edge[1], times[sources[edge[0]][0]]))
            assert (
                pairs(torch.cat([batch[kind, "edge_index"], batch[kind, "e_id"][None]])) == expected
            )
            assert torch.equal(
                batch[kind, "edge_attr"], given[kind, "edge_attr"][batch[kind, "e_id"]]
            )


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_bidirectional_batches_add_the_reverse_edges(device, options):
    data = random_graph()
    for before, after in both(data, "bidirectional", device, **options):
        sampled = before[None, "edge_index"]
        assert pairs(after[None, "edge_index"]) == merged(sampled, sampled)
        ids = before[None, "e_id"].tolist() * 2
        listed = pairs(sampled) + pairs(sampled.flip(0))
        expected = [ids[listed.index(pair)] for pair in pairs(after[None, "edge_index"])]
        assert after[None, "e_id"].tolist() == expected
        assert torch.equal(after[None, "edge_attr"], data.edge_attr[expected])


def test_bidirectional_pairs_up_edge_types(device):
    with pytest.warns(UserWarning, match="'hosts'.* has no reverse type"):
        batches = list(both(random_hetero(), "bidirectional", device, ("paper", SEEDS)))
    for before, after in batches:
        old, new = (
            {k: v for (k, key), v in b.items() if key == "edge_index"} for b in (before, after)
        )
        assert pairs(new[CITES]) == merged(old[CITES], old[CITES])
        assert pairs(new[WRITES]) == merged(old[WRITES], old[WRITTEN])
        assert torch.equal(new[WRITTEN], new[WRITES].flip(0))
        assert torch.equal(new[HOSTS], old[HOSTS])
        for key in ("e_id", "edge_attr"):
            assert [kind for kind, name in after if name == key] == [HOSTS]


def test_bidirectional_with_the_only_opposite_type(device):
    data, opposite = random_hetero(), ("paper", "by", "author")
    data[opposite].edge_index = data[WRITTEN].edge_index
    del data[WRITTEN], data[HOSTS]
    for before, after in both(data, "bidirectional", device, ("paper", SEEDS)):
        forward, backward = before[WRITES, "edge_index"], before[opposite, "edge_index"]
        assert pairs(after[WRITES, "edge_index"]) == merged(forward, backward)
        assert pairs(after[opposite, "edge_index"]) == merged(backward, forward)


def test_directed_false_means_induced():
    with pytest.warns(UserWarning, match="deprecated"):
        loader = GPUNeighborLoader(ring(), [2], directed=False, device="cpu")
    assert loader([0]).e_id.tolist() == [0, 1, 11, 2]


def test_mirroring_over_several_blocks(cuda):
    options = {"subgraph_type": "bidirectional", "batch_size": 30}
    on_gpu, on_cpu = (
        GPUNeighborLoader(random_graph(), [-1], device=device, **options)
        for device in (cuda, "cpu")
    )
    assert_same_epochs(on_gpu, on_cpu)


@pytest.mark.parametrize("calibrated", [False, True])
def test_padding_an_empty_type_that_gets_mirrors(device, calibrated):
    data = random_hetero()
    del data[CITES], data[HOSTS], data[WRITES], data[WRITTEN], data["venue"]
    data[WRITES].edge_index = torch.tensor([[1, 2, 3], [0, 0, 0]])
    data[WRITTEN].edge_index = torch.empty(2, 0, dtype=torch.int64)
    sizes = {
        "num_sampled_nodes": {"paper": [8], "author": [8]},
        "num_sampled_edges": {WRITES: [8], WRITTEN: [8]},
    }
    options = {"subgraph_type": "bidirectional", "pad": calibrated or sizes, "device": device}
    edges = GPUNeighborLoader(data, [2], ("paper", [0]), **options)([0])[WRITTEN]
    assert edges.pad_edge_mask.tolist() == [True] * 2 + [False] * 6


@pytest.mark.parametrize("disjoint", [False, True])
@pytest.mark.parametrize("kind", ["directional", "bidirectional", "induced"])
def test_subgraph_types_with_no_hops(device, kind, disjoint):
    options = {"subgraph_type": kind, "disjoint": disjoint, "device": device}
    (batch,) = GPUNeighborLoader(ring(), [], [1, 2, 4], batch_size=3, **options)
    assert batch.n_id.tolist() == [1, 2, 4]
    among_seeds = [[1, 0], [0, 1]] if kind == "induced" and not disjoint else [[], []]
    assert batch.edge_index.tolist() == among_seeds


def test_a_type_mirrors_only_drawn_edges_as_in_pyg(device):
    data = HeteroData(user={"num_nodes": 3}, item={"num_nodes": 1})
    data["user", "rates", "item"].edge_index = torch.tensor([[1], [0]])
    data["item", "rev_rates", "user"].edge_index = torch.tensor([[0], [0]])
    data["user", "buys", "item"].edge_index = torch.tensor([[2], [0]])
    options = {"subgraph_type": "bidirectional", "device": device}
    (batch,) = GPUNeighborLoader(data, [-1, -1], ("user", [0]), **options)
    assert batch["user"].n_id[batch["buys"].edge_index[0]].tolist() == [0, 2]
