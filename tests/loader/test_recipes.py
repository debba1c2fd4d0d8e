"""The recipes of docs/pyg.md, run as they stand there and compared with PyG's classes."""

import re
from pathlib import Path

import pytest
import torch
import torch_geometric.loader
from torch_geometric.loader import ClusterData, ClusterLoader, RandomNodeLoader
from torch_geometric.nn.models.tgn import LastNeighborLoader

import gpusample
from support.graphs import random_graph, random_hetero

PAGE = (Path(__file__).parents[2] / "docs" / "pyg.md").read_text("utf-8")


@pytest.fixture
def recipe(device, monkeypatch):
    """Return a function that runs a recipe on some data, and returns the names that it sets."""
    if device.type == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(title, data, *edit):
        code = re.search(rf"^### {title}\n.*?^```python\n(.*?)^```", PAGE, re.M | re.S)[1]
        names = vars(gpusample) | {"torch": torch, "data": data}
        exec(code.replace(*edit) if edit else code, names)
        return names

    return run


def numbered(data):
    for nodes in data.node_stores:
        nodes.n_id = torch.arange(nodes.num_nodes)
    for edges in data.edge_stores:
        edges.e_id = torch.arange(edges.num_edges)
    return data


def assert_same_subgraph(ours, theirs):
    for own, other in zip(ours.node_stores, theirs.node_stores, strict=True):
        assert torch.equal(own.n_id, other.n_id) and ("x" not in own or own.x.equal(other.x))
    for own, other in zip(ours.edge_stores, theirs.edge_stores, strict=True):
        order, other_order = own.e_id.argsort(), other.e_id.argsort()
        assert torch.equal(own.edge_index[:, order], other.edge_index[:, other_order])
        assert torch.equal(own.edge_attr[order], other.edge_attr[other_order])


def test_every_loader_of_pygs_has_an_answer():
    table = PAGE.partition("## Every loader")[2].partition("\n## ")[0]
    answered = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (.*?) \|", table, re.M)))
    assert {*torch_geometric.loader.__all__, "LastNeighborLoader"} <= {*answered}


def test_random_node_loader(recipe, device):
    data = numbered(random_graph(61))
    theirs = RandomNodeLoader(data, 4)
    batches = [*recipe("RandomNodeLoader", data)["parts"]]
    assert [batch.num_nodes for batch in batches] == [batch.num_nodes for batch in theirs]
    assert sorted(torch.cat([batch.n_id for batch in batches]).tolist()) == [*range(61)]
    for batch in batches:
        assert batch.x.device == device
        assert_same_subgraph(batch.cpu(), theirs.collate_fn(batch.n_id))


def test_random_node_loader_with_types(recipe):
    data, added = numbered(random_hetero()), "input_nodes=dict.fromkeys(data.node_types)"
    assert f"`{added}`" in PAGE
    with pytest.warns(match="no edge type points at the seeds' type 'venue'"):
        parts = recipe("RandomNodeLoader", data, "shuffle=True", added)["parts"]
    for batch, wanted in zip(parts, RandomNodeLoader(data, 4), strict=True):
        assert_same_subgraph(batch.cpu(), wanted)


def test_cluster_loader(recipe, monkeypatch):
    data, cluster_of = numbered(random_graph()), torch.randperm(60) % 23 % 20
    monkeypatch.setattr(ClusterData, "_metis", lambda *_: cluster_of)
    theirs = ClusterLoader(ClusterData(data, 20, log=False))
    metis = re.search(r"`(partition = .*?)`.*?`(partition\..*?)`", PAGE, re.S)
    edit = f"from torch_geometric.loader import ClusterData; {metis[1]}; clusters = {metis[2]} #"
    loader = recipe("ClusterLoader", data, "clusters = ", edit)["cluster_loader"]
    chosen = []
    for batch in loader:
        chosen.append(cluster_of[batch.cpu().n_id].unique_consecutive())
        assert_same_subgraph(batch, theirs.collate_fn(chosen[-1]))
    assert len(loader) == 5 and torch.stack(chosen).flatten().sort().values.tolist() == [*range(20)]


def test_last_neighbor_loader(recipe):
    data, theirs = random_graph(20, 260), LastNeighborLoader(20, size=10)
    ours = recipe("LastNeighborLoader", data)["last_neighbors"]

    def contents(n_id, edge_index, e_id):
        return n_id.tolist(), sorted(zip(*edge_index.tolist(), e_id.tolist(), strict=True))

    for seen in range(0, 260, 4):
        events = data.edge_index[:, seen : seen + 4]
        if seen % 64 == 0:
            assert contents(*ours(events.unique(), seen)) == contents(*theirs(events.unique()))
        theirs.insert(*events)
