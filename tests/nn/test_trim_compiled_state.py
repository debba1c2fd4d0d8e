"""A compiled step follows the Python state that the model reads, or is refused."""

import dataclasses
import gc
import random
import sys
import types
import weakref

import numpy as np
import pytest
import torch
from test_trim_training import compiled
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.data import Data

from support.trimming import WIDTH as W
from support.trimming import one_batch, shaken, sparse_graph

SCALE = 2.0
CALLS = 0


@dataclasses.dataclass(slots=True)
class Slotted:
    t: float = 2.0


class Configured(nn.Module):
    shared = 2.0

    def __init__(self, then):
        super().__init__()
        self.conv, self.then = gnn.SAGEConv(W, W), then
        self.config, self.nested = {"t": 2.0}, [{"t": [2.0]}]
        self.options, self.slotted = types.SimpleNamespace(t=2.0), Slotted()
        self.array, self.function, self.part = np.full(1, 2.0), torch.sin, nn.Tanh()

    @property
    def scale(self):
        return self.config["t"]

    def forward(self, data):
        return self.then(self, self.conv(data.x, data.edge_index), data)


def with_a_closure():
    scale = 2.0

    def change(model, patch):
        nonlocal scale
        scale = 3.0

    return lambda m, h, b: h * scale, change


def assigning(path, name, value=3.0):
    return lambda m, patch: patch.setattr(path(m), name, value, raising=False)


CHANGES = {
    "dict": (lambda m, h, b: h * m.config["t"], lambda m, _: m.config.update(t=3.0)),
    "new key": (lambda m, h, b: h * m.config.get("u", 1), lambda m, _: m.config.update(u=3)),
    "nested": (lambda m, h, b: h * m.nested[0]["t"][-1], lambda m, _: m.nested[0]["t"].append(3)),
    "property": (lambda m, h, b: h * m.scale, lambda m, _: m.config.update(t=3.0)),
    "namespace": (lambda m, h, b: h * m.options.t, assigning(lambda m: m.options, "t")),
    "slot": (lambda m, h, b: h * m.slotted.t, assigning(lambda m: m.slotted, "t")),
    "array": (lambda m, h, b: h * float(m.array[0]), lambda m, _: m.array.fill(3)),
    "class": (lambda m, h, b: h * m.shared, assigning(type, "shared")),
    "new attribute": (lambda m, h, b: h * getattr(m, "u", 1), assigning(lambda m: m, "u")),
    "global": (lambda m, h, b: h * SCALE, assigning(lambda m: sys.modules[__name__], "SCALE")),
    "closure": with_a_closure(),
    "function": (lambda m, h, b: m.function(h), assigning(lambda m: m, "function", torch.cos)),
    "module": (lambda m, h, b: m.part(h), assigning(lambda m: m, "part", nn.Sigmoid())),
    "hook": (
        lambda m, h, b: m.part(h),
        lambda m, _: m.part.register_forward_hook(lambda module, args, out: -out),
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_compiles_the_step_again(name, monkeypatch):
    then, change = CHANGES[name]
    model, batch = shaken(Configured(then)), one_batch(fanouts=[2], pad=True)
    fast, counter = compiled(model)
    before = fast(batch)
    change(model, monkeypatch)
    expected = model(batch)[:6]
    assert not torch.allclose(before, expected)
    torch.testing.assert_close([fast(batch), fast(batch)], [expected] * 2)
    assert counter.frame_count == 2


def test_state_that_the_model_does_not_read_costs_no_compilation():
    model, batch = shaken(Configured(CHANGES["dict"][0])), one_batch(fanouts=[2], pad=True)
    model.log = {"losses": []}
    fast, counter = compiled(model)
    for _ in range(3):
        model.log["losses"].append(float(fast(batch).detach().sum()))
        model.config["t"] = float("2")
    assert counter.frame_count == 1
    reference = weakref.ref(model)
    del model, fast
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("home", ["dict", "global"])
def test_a_tensor_outside_the_models_attributes_is_refused(home, monkeypatch):
    model = shaken(Configured(CHANGES[home][0]))
    place, name = (model.config, "t") if home == "dict" else (globals(), "SCALE")
    batch, (fast, _) = one_batch(fanouts=[2], pad=True), compiled(model)
    monkeypatch.setitem(place, name, torch.tensor(2.0))
    with pytest.raises(Exception, match="convert all Tensors to FakeTensors"):
        fast(batch)


def counting(m, h, b):
    global CALLS
    CALLS += 1
    return h * CALLS


@pytest.mark.parametrize(
    ("then", "message"),
    [
        (counting, "other Python state"),
        (lambda m, h, b: m.nested[0]["t"].append(1) or h, "other Python state"),
        (lambda m, h, b: h * random.random(), "draws random numbers"),
        (lambda m, h, b: h * np.random.rand(), "draws random numbers"),
    ],
)
def test_an_effect_that_would_happen_once_is_refused(then, message):
    fast, _ = compiled(shaken(Configured(then)))
    with pytest.raises(Exception, match=message):
        fast(one_batch(fanouts=[2], pad=True))


def test_the_model_sees_the_batchs_class_and_its_containers():
    class Warm(Data):
        @property
        def warmth(self):
            return 5.0

    def then(m, h, b):
        return h * getattr(b, "warmth", 1) * getattr(b, "settings", {"t": 1})["t"]

    model = shaken(Configured(then))
    batch = one_batch(Warm(**sparse_graph().to_dict()), [2], pad=True)
    fast, _ = compiled(model)
    for scale in (2, 3):
        batch.settings = {"t": scale}
        expected = model.conv(batch.x, batch.edge_index)[:6] * 5 * scale
        torch.testing.assert_close(fast(batch), expected)
