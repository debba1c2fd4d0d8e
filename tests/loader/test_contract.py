"""The sampler inside PyG's `NodeLoader`, `LinkLoader` and Lightning data modules."""

import inspect

import pytest
import torch
from torch_geometric.loader import LinkLoader, NodeLoader
from torch_geometric.sampler import BaseSampler, EdgeSamplerInput, NeighborSampler, NodeSamplerInput

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader, GPUNeighborSampler
from support.compare import assert_same, assert_same_epochs, fields
from support.graphs import CITES, WRITES, random_graph, random_hetero, ring
from support.requirements import pyg_extension

IDS, TIMES = torch.tensor([3, 0, 8, 1, 20]), torch.tensor([4, 19, 12, 11, 7])
LINKS, LABELS = torch.stack([IDS, IDS.flip(0)]), torch.tensor([0, 1, 2, 0, 1])
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
both_graphs = pytest.mark.parametrize("hetero", [False, True])


def typed(hetero, kind, value):
    return (random_hetero(), (kind, value)) if hetero else (random_graph(), value)


def test_the_sampler_starts_with_pygs_arguments():
    ours, theirs = (
        [(name, own.default) for name, own in inspect.signature(kind).parameters.items()]
        for kind in (GPUNeighborSampler, NeighborSampler)
    )
    assert ours[: len(theirs)] == theirs and issubclass(GPUNeighborSampler, BaseSampler)


@both_graphs
@pytest.mark.parametrize("options", [{"time_attr": "stamp"}, {"subgraph_type": "bidirectional"}])
def test_the_sampler_works_in_a_node_loader(device, hetero, options):
    (data, nodes), times = typed(hetero, "paper", IDS), TIMES if "time_attr" in options else None
    sampler = GPUNeighborSampler(data, [3, 2], seed=4, device=device, **options)
    (found,) = NodeLoader(data, sampler, nodes, times, input_id=IDS + 7, batch_size=5)
    given = options | {"input_id": IDS + 7, "batch_size": 5, "seed": 4, "device": "cpu"}
    assert_same(found, *GPUNeighborLoader(data, [3, 2], nodes, times, **given))
    assert all(value.is_cpu for s in found.stores for value in s.values() if torch.is_tensor(value))


@both_graphs
def test_the_sampler_works_in_a_link_loader(device, hetero):
    data, links = typed(hetero, WRITES, LINKS)
    timed = {"time_attr": "time", "exclude_edges": "target"}
    for options, inputs in [
        ({}, {}),
        ({}, {"neg_sampling": ("binary", 1.5), "edge_label": LABELS}),
        (timed, {"neg_sampling": "binary", "edge_label_time": TIMES}),
        (timed, {"neg_sampling": ("triplet", 2), "edge_label_time": TIMES}),
    ]:
        sampler = GPUNeighborSampler(data, [2], seed=4, device=device, **options)
        given = inputs | {"batch_size": 5}
        expected = GPULinkNeighborLoader(data, [2], links, seed=4, device="cpu", **options, **given)
        assert_same_epochs(LinkLoader(data, sampler, links, **given), expected)


def test_one_sampler_for_nodes_of_two_types_and_links(device):
    """RelBench's link loader calls it directly, and then the `filter_fn` of a `NodeLoader`."""
    data = random_hetero()
    sampler = GPUNeighborSampler(data, [-1], time_attr="time", share_memory=True, device=device)
    for kind in "paper", "author", "paper":
        out = sampler.sample_from_nodes(NodeSamplerInput(IDS, IDS, TIMES, kind))
        given = {"time_attr": "time", "input_id": IDS, "device": "cpu"}
        expected = GPUNeighborLoader(data, [-1], (kind, IDS), TIMES, **given)(range(5))
        assert_same(NodeLoader(data, sampler, kind).filter_fn(out), expected)
        out = sampler.sample_from_edges(EdgeSamplerInput(None, *LINKS, None, TIMES, WRITES))
        assert out.node["paper"][out.metadata[1][1]].tolist() == LINKS[1].tolist()


def test_each_request_excludes_the_links_of_its_own_type(device):
    data = random_hetero()
    sampler = GPUNeighborSampler(data, [-1], exclude_edges="target", device=device)
    for kind in WRITES, CITES, WRITES:
        edges = data[kind].edge_index
        links = edges[:, :5]
        out = sampler.sample_from_edges(EdgeSamplerInput(None, *links, input_type=kind))
        found = set(map(tuple, edges[:, out.edge[kind]].T.tolist()))
        into_targets = set(map(tuple, edges[:, torch.isin(edges[1], links[1])].T.tolist()))
        assert into_targets - found == set(map(tuple, links.T.tolist()))


@both_graphs
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_against_pygs_sampler(hetero, direction):
    pyg_extension("pyg_lib")
    data, nodes = typed(hetero, "paper", IDS)
    given, found = fields(data), []
    for sampler in GPUNeighborSampler, NeighborSampler:
        made = sampler(data, [-1, -1], sample_direction=direction)
        batch, listed = fields(*NodeLoader(data, made, nodes, batch_size=5)), {}
        for kind in data.edge_types if hetero else [None]:
            ends = zip(
                kind[::2] if hetero else (None, None), batch[kind, "edge_index"], strict=True
            )
            pairs = torch.stack([batch[end, "n_id"][local] for end, local in ends])
            listed[kind] = sorted(pairs.T.tolist())
            if sampler is GPUNeighborSampler:
                assert torch.equal(given[kind, "edge_index"][:, batch[kind, "e_id"]], pairs)
        found.append(listed)
    assert found[0] == found[1]


def test_the_sampler_works_in_lightnings_data_modules():
    from torch_geometric.data.lightning import LightningLinkData, LightningNodeData

    data, given = ring(), {"batch_size": 1, "eval_loader_kwargs": {"num_neighbors": [-1, -1]}}
    for sampler in GPUNeighborSampler(data, [1]), GPUNeighborLoader(data, [1]).node_sampler:
        seeds, links = torch.tensor([0]), torch.tensor([[0], [3]])
        nodes = LightningNodeData(data, seeds, None, seeds, node_sampler=sampler, **given)
        edges = LightningLinkData(data, links, input_val_edges=links, link_sampler=sampler, **given)
        for module, sizes in (nodes, [1, 6]), (edges, [2, 12]):
            loaders = module.train_dataloader(), module.val_dataloader()
            assert [batch.num_edges for (batch,) in loaders] == sizes


def test_the_sampler_works_in_workers(device):
    data = random_graph()
    (sampler := GPUNeighborSampler(data, [2], seed=0, device=device)).sample([0])
    loader = NodeLoader(data, sampler, batch_size=60, num_workers=1)
    if device.type == "cuda":
        with pytest.raises(RuntimeError, match="give num_workers=0"):
            list(loader)
    else:
        (first,), (second,) = loader, loader
        assert first.e_id.tolist() != second.e_id.tolist()


def test_the_sampler_works_as_a_loaders_neighbor_sampler():
    class Own(GPUNeighborSampler):
        def sample_from_nodes(self, index):
            return super().sample_from_nodes(index[:1])

    data, given = random_graph(), {"batch_size": 30, "seed": 0}
    sampler = GPUNeighborSampler(data, [2], time_attr="time")
    expected = GPUNeighborLoader(data, [2], time_attr="time", **given)
    assert_same_epochs(GPUNeighborLoader(data, [], neighbor_sampler=sampler, **given), expected)
    for other in Own(data, [2]), NeighborSampler(data, [2]):
        with pytest.raises(TypeError, match="cannot run on the device"):
            GPUNeighborLoader(data, [], neighbor_sampler=other)
    backward = GPUNeighborSampler(data, [2], sample_direction="backward")
    with pytest.raises(ValueError, match="samples backward"):
        GPUNeighborLoader(data, [], neighbor_sampler=backward)


def test_bad_inputs_leave_the_sampler_usable():
    sampler = GPUNeighborSampler(random_hetero(), [-1])
    nodes, edges = sampler.sample_from_nodes, sampler.sample_from_edges
    before = nodes(good := NodeSamplerInput(None, IDS, None, "paper"))
    for method, arguments, message in [
        (nodes, [IDS], "takes PyG.s NodeSamplerInput"),
        (nodes, [NodeSamplerInput(None, IDS)], "input_type must be one of"),
        (nodes, [NodeSamplerInput(None, IDS + 20, None, "paper")], "node holds the id 40"),
        (nodes, [NodeSamplerInput(IDS[:2], IDS, None, "paper")], "input_id must have shape"),
        (edges, [good], "takes PyG.s EdgeSamplerInput"),
        (edges, [EdgeSamplerInput(None, IDS, IDS[:2], input_type=WRITES)], "of one length"),
        (edges, [EdgeSamplerInput(None, IDS + 5, IDS, input_type=WRITES)], "holds the id 25"),
        (edges, [EdgeSamplerInput(None, *LINKS, LABELS, None, WRITES), "triplet"], "undefined"),
        (edges, [EdgeSamplerInput(None, *LINKS, None, None, WRITES), "odd"], "neg_sampling"),
    ]:
        with pytest.raises((TypeError, ValueError, IndexError), match=message):
            method(*arguments)
    assert nodes(good).node["author"].tolist() == before.node["author"].tolist() != []
