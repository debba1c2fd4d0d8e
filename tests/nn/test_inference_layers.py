"""Layers of one's own are exact, since they are computed from their operations."""

import pytest
import torch
import torch.nn.functional as F
from test_inference import TIGHT, WEIGHTED, forward, make_graph, with_attributes
from test_inference import WIDTH as W
from test_inference_traced import assert_exact, typed_graph
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.utils import add_self_loops, degree, remove_self_loops, scatter, softmax

from gpusample import inference
from support.trimming import shaken


@pytest.fixture
def data():
    """Some weights and features are far larger than the rest."""
    torch.manual_seed(0)
    data = with_attributes(make_graph())
    data.edge_weight *= 8
    data.x[::7] *= 50
    return data


class Layer(gnn.MessagePassing):
    def __init__(self, function):
        super().__init__()
        self.function, self.lin = function, nn.Linear(W, W)

    def forward(self, x, edge_index, edge_weight):
        return self.function(self, x, edge_index, edge_weight)

    def summed(self, x, edge_index):
        return self.propagate(edge_index, x=x)


summed = Layer.summed


def by_strong_degree(end):
    def layer(m, x, e, w):
        strong = e[:, w >= 4]
        scale = 1 + degree(strong[end], len(x), x.dtype)[:, None]
        return summed(m, x, strong) / scale if end else summed(m, x / scale, strong)

    return layer


def aggregate_written_into_a_view(m, x, e, w):
    h = x.clone()
    h[:, :2] += summed(m, x, e[:, w >= 4])[:, :2]
    return summed(m, h, e)


def large(x):
    return (x - 20).relu()


NOT_LOCAL = {
    "the source's degree": by_strong_degree(0),
    "a second hop": lambda m, x, e, w: summed(m, summed(m, x, e[:, w >= 4]), e),
    "a write into a view": aggregate_written_into_a_view,
    "turned edges": lambda m, x, e, w: summed(m, x, e[:, w >= 4].flip(0)),
    "stacked ends": lambda m, x, e, w: summed(m, large(x), torch.stack([e[1], e[0]])),
    "the largest weight": lambda m, x, e, w: summed(m, x, e) / F.pad(w, (0, 1), value=1).max(),
    "a branch on values": lambda m, x, e, w: x / 2 if (w > 7.9).any() else x,
    "a list of values": lambda m, x, e, w: x / max([1, *w.tolist()]),
    "ids as values": lambda m, x, e, w: summed(m, x, e[:, (e[0] < e[1]) | (w < 4)]),
    "positions": lambda m, x, e, w: x + large(x) * torch.arange(len(x))[:, None],
    "the first edges": lambda m, x, e, w: summed(m, x, e[:, :500]),
    "the number of edges": lambda m, x, e, w: x + large(x) * e.size(1),
    "that number in a tensor": lambda m, x, e, w: x + large(x) * torch.tensor(len(x)),
    "a sum of ones": lambda m, x, e, w: x + large(x) * torch.ones_like(w).sum(),
    "a branch on the size": lambda m, x, e, w: x if e.size(1) < 1000 else -x,
}


@pytest.mark.parametrize("name", NOT_LOCAL)
def test_a_layer_that_is_local_only_for_ordinary_values(name, data):
    layer = shaken(Layer(NOT_LOCAL[name]))
    out = inference([layer], data, memory_budget=TIGHT)
    torch.testing.assert_close(out, forward(layer, data, "edge_weight"))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - large(x.nan_to_num()).mean(0),
        lambda x: x + large(x.nan_to_num()).cumsum(0),
        lambda x: x + large(x).t().flip(1).t(),
        lambda x: x + large(x).reshape(W, -1).t(),
    ],
)
def test_a_function_that_mixes_only_unusual_rows(function, data):
    torch.testing.assert_close(inference([function], data, memory_budget=TIGHT), function(data.x))


def test_subclasses_are_not_taken_for_their_bases(data):
    class Centred(gnn.SAGEConv):
        def message(self, x_j):
            return x_j - large(x_j).sum(0)

    class Capped(gnn.GCNConv):
        def forward(self, x, edge_index, edge_weight=None):
            return super().forward(x, edge_index, edge_weight.clamp(max=4))

    class Activated(gnn.GCNConv):
        def forward(self, x, edge_index, edge_weight=None):
            return super().forward(x, edge_index, edge_weight).relu()

    for kind, keys in ((Capped, ["edge_weight"]), (Activated, ["edge_weight"]), (Centred, [])):
        layer = shaken(kind(W, 4))
        out = inference([layer], data, WEIGHTED[:2] + keys, memory_budget=TIGHT)
        torch.testing.assert_close(out, forward(layer, data, *keys))


def attention(m, x, e, w):
    e, w = add_self_loops(*remove_self_loops(e, w), num_nodes=x.size(0))
    sources, targets = e
    h = m.lin(x).view(-1, 2, W // 2)
    scores = F.leaky_relu(torch.einsum("ehc,ehc->eh", h[sources], h[targets]) * w[:, None])
    return scatter(h[sources] * softmax(scores, targets)[..., None], targets, 0, len(x)).flatten(1)


def written_in_place(m, x, e, w):
    out, messages = torch.zeros(len(x), 2 * W, dtype=x.dtype), x[e[0]]
    messages[w < 1] = 0
    strong = w >= 4
    messages[strong] = m.lin(messages[strong])
    out[:, :W] = x
    out[:, W:].index_add_(0, e[1], messages)
    return out


LOCAL = {
    "the target's degree": by_strong_degree(1),
    "attention": attention,
    "writes in place": written_in_place,
}


@pytest.mark.parametrize("name", LOCAL)
def test_a_local_layer_of_ones_own_is_exact(name, data):
    layer = shaken(Layer(LOCAL[name]))
    out = inference([layer], data, memory_budget=TIGHT)
    torch.testing.assert_close(out, forward(layer, data, "edge_weight"))


class Around(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = gnn.MFConv(W, W, max_degree=3), nn.LayerNorm(W)

    def forward(self, x, edge_index):
        return self.norm(x + self.conv(x, remove_self_loops(edge_index)[0]))


class OnPairs(gnn.MessagePassing):
    def forward(self, x, edge_index):
        x = x if isinstance(x, tuple) else (x, x)
        return self.propagate(edge_index, x=x) + x[1][:, :2]

    def message(self, x_i, x_j):
        return x_j[:, :2] * x_i.sum(1, keepdim=True).sigmoid()


def test_a_layer_of_ones_own_between_two_types():
    data = typed_graph()
    model = gnn.HeteroConv({kind: OnPairs() for kind in data.edge_types})
    assert_exact(model, data, data.x_dict, data.edge_index_dict, inputs=["x", "edge_index"])


def activated(base):
    def update(self, inputs):
        return inputs.relu()

    return type(f"Activated{base.__name__}", (base,), {"update": update})


def tokens():
    encoder = nn.TransformerEncoderLayer(2, 1, 4, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (3, 2)), encoder, nn.Flatten())


@pytest.mark.parametrize(
    "make",
    [
        Around,
        lambda: gnn.SAGEConv(W, 4, aggr=gnn.aggr.AttentionalAggregation(nn.Linear(W, 1))),
        lambda: gnn.GatedGraphConv(W, 1),
        lambda: gnn.GINConv(nn.Sequential(nn.Linear(W, 4), nn.GroupNorm(2, 4), nn.Hardswish())),
        lambda: gnn.EGConv(W, 4, ["mean", "max"], num_heads=2, add_self_loops=False),
        lambda: type("Own", (gnn.MFConv,), {})(W, 2),
        lambda: activated(gnn.GATv2Conv)(W, 2, heads=2),
        lambda: activated(gnn.TransformerConv)(W, 2, heads=2, beta=True),
    ],
)
def test_more_local_layers(make, device):
    data = make_graph(hubs=())
    layer = shaken(make())
    expected = forward(layer, data)
    out = inference([layer.to(device)], data, memory_budget=TIGHT)
    torch.testing.assert_close(out.cpu(), expected)


@pytest.mark.parametrize(
    "make",
    [
        tokens,
        lambda: gnn.MLP([W, 5, 4], act="gelu"),
        lambda: nn.Sequential(nn.RMSNorm(W), nn.GLU(), nn.SiLU(), nn.ConstantPad1d(1, 0.0)),
        lambda: lambda x: F.normalize(x) * x.std(1, keepdim=True) + x.sort().values[:, [0]],
        lambda: lambda x: torch.cat([F.one_hot(x.argmax(1), W), x.topk(2).values.sign()], 1),
    ],
)
def test_functions_of_one_row(make, data):
    layer = make()
    layer = layer.double().eval() if isinstance(layer, nn.Module) else layer
    with torch.inference_mode():
        torch.testing.assert_close(inference([layer], data, memory_budget=TIGHT), layer(data.x))
