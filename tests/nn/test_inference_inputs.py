"""Inference gives the model what a call on the whole graph would, and never guesses an argument."""

import re

import pytest
import torch
from test_inference import TIGHT, WEIGHTED, forward, make_graph, with_attributes
from test_inference import WIDTH as W
from test_inference_traced import typed_graph
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.data import Data

from gpusample import inference, trim
from support.trimming import one_batch, shaken

close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def small_graph():
    return with_attributes(make_graph(hubs=()))


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.gcn = gnn.GCN(W, 4, 2)

    def forward(self, x, edge_index, edge_weight=None):
        return self.gcn(x, edge_index, edge_weight)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("make", [lambda: gnn.GCN(W, 4, 2), lambda: gnn.GCNConv(W, 4), Wrapped])
def test_an_optional_field_is_an_error_that_shows_both_calls(make, listed):
    data, model = small_graph(), shaken(make())
    given = [torch.clone, model] if listed else model
    with pytest.raises(ValueError, match="with or without the graph's edge_weight") as caught:
        inference(given, data)
    with_it, without = map(eval, re.findall(r"inputs=(\{.*?\})", str(caught.value)))
    for inputs in (with_it, WEIGHTED):
        close(inference(given, data, inputs), forward(model, data, "edge_weight"))
    for inputs in (without, WEIGHTED[:2]):
        close(inference(given, data, inputs), forward(model, data))


def test_empty_inputs_are_the_call_that_trim_makes():
    data, model = make_graph(hubs=()), shaken(gnn.GraphSAGE(W, 4, 1))
    model.convs[0], model.supports_edge_weight = gnn.GraphConv(W, 4).double(), True
    batch = one_batch(with_attributes(data), [-1], [0, 1, 2])
    close(inference(trim(model), data, {})[:3], trim(model)(batch))


@pytest.mark.parametrize("make", [lambda: gnn.GCN(W, 4, 2), Wrapped])
@pytest.mark.parametrize(
    "inputs", [["pos", "edge_index", "cost"], {"edge_weight": "cost", "x": "pos"}]
)
def test_fields_of_other_names(make, inputs):
    data, model = small_graph(), shaken(make())
    data.pos, data.cost = data.x.cos(), data.edge_weight.square()
    close(inference(model, data, inputs), model(data.pos, data.edge_index, data.cost))


def test_an_optional_field_of_nodes():
    class Placed(Wrapped):
        def forward(self, x, edge_index, pos=None):
            return self.gcn(x if pos is None else x + pos, edge_index)

    data, model = small_graph(), shaken(Placed())
    data.pos = data.x.cos()
    with pytest.raises(ValueError, match="with or without the graph's pos"):
        inference(model, data, edge_attrs=[])
    close(inference(model, data, {"pos": "pos"}), forward(model, data, "pos"))


def test_an_optional_field_of_a_graph_with_types():
    data = typed_graph()
    plain = gnn.GAT((-1, -1), 4, 1, edge_dim=2, add_self_loops=False)
    model = gnn.to_hetero(plain, data.metadata()).double()
    expected = model(data.x_dict, data.edge_index_dict, edge_attr=data.edge_attr_dict)
    with pytest.raises(ValueError, match="with or without the graph's edge_attr"):
        inference(model, data)
    close(inference(model, data, {"edge_attr": "edge_attr"}), expected)


@pytest.mark.parametrize(
    ("make", "keys"),
    [
        (lambda: gnn.GraphSAGE(W, 4, 2), ()),
        (lambda: gnn.GAT(W, 4, 2), ()),
        (lambda: gnn.GINEConv(nn.Linear(W, 4), edge_dim=3), ("edge_attr",)),
        (lambda: gnn.RGCNConv(W, 4, 2), ("edge_type",)),
    ],
)
def test_nothing_is_asked_where_only_one_call_is_possible(make, keys):
    data, model = small_graph(), shaken(make())
    close(inference(model, data), forward(model, data, *keys))


def test_bad_inputs():
    data, model = small_graph(), gnn.GCN(W, 4, 2).double()
    for error, message, given, inputs in [
        (TypeError, "must be a list", model, "x"),
        (TypeError, "must hold names", model, [data.x, data.edge_index]),
        (ValueError, "names 'cost', but the graph's fields", model, ["x", "edge_index", "cost"]),
        (ValueError, "the parameter 'weight', but", model, {"weight": "edge_weight"}),
        (ValueError, "'edge_type', which no layer takes", [model], {"edge_type": "edge_type"}),
        (ValueError, "cannot be given 'n_id'", [model], ["x", "edge_index", "n_id"]),
    ]:
        with pytest.raises(error, match=message):
            inference(given, data, inputs)
    with pytest.raises(ValueError, match="give only inputs"):
        inference(model, data, WEIGHTED, edge_attrs=[])


class Reading(nn.Module):
    def __init__(self, then):
        super().__init__()
        self.conv, self.lin, self.then = gnn.GraphConv(W, W), nn.Linear(W, W), then

    def forward(self, data):
        return self.then(self, data)


def scaled_by(name, read=lambda value: value):
    return lambda m, d: m.conv(d.x, d.edge_index) * read(getattr(d, name, 1.0))


class Warm(Data):
    @property
    def warmth(self):
        return 5.0


@pytest.mark.parametrize(
    "then",
    [
        scaled_by("temperature"),
        scaled_by("scales"),
        scaled_by("warmth"),
        scaled_by("edge_scale"),
        scaled_by("settings", lambda own: own["t"]),
        lambda m, d: m.conv(d.x, d.edge_index, getattr(d, "cost", None)),
    ],
)
def test_the_model_sees_every_field(then, device):
    data, model = Warm(**small_graph().to_dict()), shaken(Reading(then))
    data.temperature, data.scales, data.settings = 0.5, torch.rand(W).double(), {"t": 3}
    data.cost, data.edge_scale = data.edge_weight + 1, torch.tensor(4.0)
    expected = model(data)
    close(inference(model.to(device), data).cpu(), expected)


def test_a_graph_with_types_keeps_its_own_fields():
    class Tempered(nn.Module):
        def forward(self, x_dict, temperature):
            return x_dict["paper"] / temperature

    data = typed_graph()
    data.temperature, data["paper"].offset = 4, 2
    model = Reading(lambda m, d: d["paper"].x / d.temperature + d["paper"].get("offset", 0))
    close(inference(model, data), data["paper"].x / 4 + 2)
    close(inference(Tempered(), data), data["paper"].x / 4)


def test_a_model_without_layers_that_takes_the_graph():
    data, model = small_graph(), shaken(Reading(lambda m, d: m.lin(d.x)))
    del model.conv
    close(inference(model, data), model(data))


@pytest.mark.parametrize("outside", [False, True])
def test_autocast_that_forward_sets(outside):
    def then(m, d):
        with torch.autocast("cpu", enabled=not outside):
            h = m.conv(d.x, d.edge_index)
            return h, m.lin(h).float()

    data, model = make_graph(hubs=(), dtype=torch.float32), Reading(then)
    with torch.autocast("cpu", enabled=outside):
        tolerance = 1e-5 if outside else 0.02
        out = inference(model, data, memory_budget=TIGHT)
        close(out, model(data), rtol=tolerance, atol=tolerance)


def test_a_layer_whose_part_is_changed_between_two_calls():
    def then(m, d):
        h = m.conv(d.x, d.edge_index)
        m.conv.lin_root.weight, kept = m.lin.weight, m.conv.lin_root.weight
        h = m.conv(h, d.edge_index)
        m.conv.lin_root.weight = kept
        return h

    data, model = small_graph(), shaken(Reading(then))
    close(inference(model, data), model(data))


def test_no_part_of_a_model_is_skipped():
    class Stack(nn.ModuleList):
        def forward(self, x, edge_index):
            return x + self[0](x, edge_index)

    data = make_graph(hubs=())
    stack, replaced, dropping = Stack([gnn.SAGEConv(W, W)]), gnn.GIN(W, W, 2), gnn.GIN(W, W, 2)
    replaced.forward = lambda x, edge_index: replaced.convs[0](x, edge_index)
    dropping.dropout = nn.Tanh()
    for model in map(shaken, (stack, replaced, dropping)):
        close(inference(model, data), model(data.x, data.edge_index))
