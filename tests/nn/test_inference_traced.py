"""Inference takes apart the models that `trim` takes, and equals their pass on the whole graph."""

import copy

import pytest
import torch
import torch.nn.functional as F
from test_inference import TIGHT, make_graph, with_attributes
from test_inference import WIDTH as W
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.data import HeteroData

from gpusample import inference, prepare, trim
from support.graphs import CITES, HOSTS, WRITES, WRITTEN
from support.trimming import shaken


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_exact(model, data, *args, device="cpu", inputs=None):
    with torch.no_grad():
        expected = copy.deepcopy(model).eval()(*args)
    out = inference(model.to(device), data, inputs, memory_budget=TIGHT)
    torch.testing.assert_close(out, expected, check_device=False)


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.edges = nn.Embedding(90, W), nn.Linear(3, W)
        self.convs = nn.ModuleList([gnn.SAGEConv(W, W), gnn.GCNConv(W, W), gnn.GATConv(W, W)])
        self.last, self.norm = gnn.GINEConv(nn.Linear(W, W)), nn.BatchNorm1d(W)
        self.jump = gnn.JumpingKnowledge("lstm", W, 2)

    def forward(self, x, n_id, edge_index, edge_attr=None):
        h, kept = x + self.embedding(n_id), []
        for conv in self.convs:
            h = F.dropout(self.norm(conv(h, edge_index)).relu_() + h, 0.5, self.training)
            kept.append(h.view(h.size(0), -1))
        h = self.last(self.jump(kept), edge_index, self.edges(edge_attr))
        self.hidden = h
        return torch.cat([h, x], dim=1).log_softmax(-1), kept[0]


def test_a_users_module(device):
    data, model = with_attributes(make_graph()), shaken(Custom())
    args = data.x, torch.arange(90), data.edge_index, data.edge_attr
    assert_exact(model, data, *args, device=device, inputs={"edge_attr": "edge_attr"})
    assert model.training and not hasattr(model, "hidden")


def test_sequential_with_a_hook_and_in_a_list():
    layers = [
        (gnn.GCNConv(W, W), "x, edge_index, edge_weight -> x"),
        nn.ReLU(inplace=True),
        (gnn.SAGEConv(W, W), "x, edge_index -> x"),
    ]
    data = with_attributes(make_graph())
    model = shaken(gnn.Sequential("x, edge_index, edge_weight", layers))
    model[2].register_forward_hook(lambda module, inputs, out: out * 2)
    assert_exact(model, data, data.x, data.edge_index, data.edge_weight)
    expected = model(data.x.sin(), data.edge_index, data.edge_weight).tanh()
    torch.testing.assert_close(inference([torch.sin, model, nn.Tanh()], data), expected)


def test_layers_that_normalise_the_same_edges_in_different_ways():
    """Each of the later ones differs from the first only in its loops, or only in its weights."""
    weighted = "x, edge_index, edge_weight -> x"
    layers = [
        (gnn.GCNConv(W, W), weighted),
        (gnn.GCNConv(W, W, improved=True), weighted),
        (gnn.GCNConv(W, W), "x, edge_index -> x"),
    ]
    data = with_attributes(make_graph())
    model = shaken(gnn.Sequential("x, edge_index, edge_weight", layers))
    assert_exact(model, data, data.x, data.edge_index, data.edge_weight)


class Light(nn.Module):
    """It takes the whole graph, and its input is a parameter."""

    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Parameter(torch.randn(90, W)), gnn.LGConv()

    def forward(self, data):
        layers = [self.table]
        for _ in range(2):
            layers.append(self.conv(layers[-1], data.edge_index))
        return torch.stack(layers).mean(0)


def test_a_model_that_takes_the_graph_and_a_trimmed_one():
    data, model = make_graph(), Light().double()
    del data.x
    data.num_nodes = 90
    assert_exact(model, data, data)
    torch.testing.assert_close(inference(trim(model), data), model(data))


def test_a_module_of_one_hop_gets_the_field_that_it_names_or_else_x():
    class Moving(gnn.GraphSAGE):
        def forward(self, pos, edge_index):
            return super().forward(pos, edge_index)

    data = make_graph()
    assert_exact(shaken(Moving(W, W, 1)), data, data.x, data.edge_index)
    data.pos = data.x + 1
    assert_exact(shaken(Moving(W, W, 1)), data, data.pos, data.edge_index)


def test_a_residual_of_sparse_features():
    class Residual(gnn.GraphSAGE):
        def forward(self, x, edge_index):
            return x + super().forward(x, edge_index)

    data, model = make_graph(), shaken(Residual(W, W, 2))
    x, data.x = data.x, data.x.to_sparse()
    assert_exact(model, data, x, data.edge_index)


def typed_graph():
    """Each relation has a hub, and the types have different widths."""
    data, sizes = HeteroData(), {"paper": (70, W), "author": (50, 3), "venue": (4, 2)}
    for kind, size in sizes.items():
        data[kind].x = torch.randn(size, dtype=torch.float64)
    for kind in (CITES, WRITES, WRITTEN, HOSTS, ("paper", "in", "venue")):
        sources, targets = (torch.randint(sizes[end][0] - 1, (500,)) for end in kind[::2])
        data[kind].edge_index = torch.stack([sources, targets.where(torch.arange(500) < 150, 1)])
        data[kind].edge_attr = torch.randn(500, 2, dtype=torch.float64)
    return data


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = gnn.GATConv((-1, -1), W, add_self_loops=False, edge_dim=2)
        self.second, self.skip = gnn.TransformerConv((-1, -1), W), gnn.Linear(-1, W)

    def forward(self, x, edge_index, edge_attr):
        return self.second((self.first(x, edge_index, edge_attr) + self.skip(x)).relu(), edge_index)


class ByRelation(nn.Module):
    def __init__(self, kinds):
        super().__init__()

        def layer(kind):
            return gnn.GCNConv(-1, W) if kind == CITES else gnn.SAGEConv((-1, -1), W, "softmax")

        self.convs = nn.ModuleList(gnn.HeteroConv({k: layer(k) for k in kinds}) for _ in range(2))

    def forward(self, x_dict, edge_index_dict):
        for conv in self.convs:
            x_dict = {key: x.tanh() for key, x in conv(x_dict, edge_index_dict).items()}
        return x_dict["paper"]


@pytest.mark.parametrize("name", ["sage", "attention", "HeteroConv"])
def test_heterogeneous_graphs(name, device):
    data = typed_graph()
    args = [data.x_dict, data.edge_index_dict] + [data.edge_attr_dict] * (name == "attention")
    if name == "HeteroConv":
        model = ByRelation(data.edge_types)
    else:
        plain = Attending() if name == "attention" else gnn.GraphSAGE((-1, -1), W, 2, jk="cat")
        model = gnn.to_hetero(plain, data.metadata(), "mean")
    model.double()(*args)
    assert_exact(shaken(model), data, *args, device=device)


def test_a_prepared_heterogeneous_graph_and_a_type_without_nodes(tmp_path):
    data = typed_graph()
    data["venue"].x = data["venue"].x[:0]
    for store in (data[HOSTS], data["in"]):
        store.edge_index, store.edge_attr = store.edge_index[:, :0], store.edge_attr[:0]
    model = gnn.to_hetero(gnn.GraphSAGE((-1, -1), W, 2), data.metadata()).double()
    model(data.x_dict, data.edge_index_dict)
    assert_exact(model, prepare(data, tmp_path / "graph"), data.x_dict, data.edge_index_dict)


class Between(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.second = gnn.SAGEConv(W, W), gnn.SAGEConv(W, W)
        self.between = between

    def forward(self, x, edge_index):
        return self.second(*self.between(self.first(x, edge_index), edge_index))


@pytest.mark.parametrize(
    "between",
    [
        lambda h, e: (h - h.mean(0), e),
        lambda h, e: (h, e.flip(0)),
        lambda h, e: (h[:40], e % 40),
        lambda h, e: (h.flip(0), torch.eye(2, dtype=torch.int64, device=e.device)),
    ],
)
def test_other_edges_and_other_rows_between_layers(between, device):
    data = make_graph()
    assert_exact(Between(between).double(), data, data.x, data.edge_index, device=device)


@pytest.mark.parametrize("kind", [gnn.HGTConv, gnn.HANConv])
def test_layers_over_all_types(kind, device):
    data = typed_graph()
    widths = {key: x.size(1) for key, x in data.x_dict.items()}
    model = shaken(kind(widths, 4, metadata=data.metadata(), heads=2))
    assert_exact(model, data, data.x_dict, data.edge_index_dict, device=device)
