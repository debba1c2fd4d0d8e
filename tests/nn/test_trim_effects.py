"""A trimmed call has the plain call's effects, once each, and no others."""

import copy
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from test_trim_models import Around, Reversed
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as gnn
from torch_geometric import transforms
from torch_geometric.data import Data

from gpusample import inference, trim
from support.requirements import pyg_extension
from support.trimming import WIDTH as W
from support.trimming import check, levels, one_batch, plain_call, rows, shaken, sparse_graph

pytestmark = pytest.mark.filterwarnings("ignore:trim cannot trace", "ignore:`torch.jit")
reverse = Reversed.apply


def centred(h: torch.Tensor) -> torch.Tensor:
    return (h - h.sum(0) / h.size(0)).sin()


def in_a_closure(h):
    return checkpoint(lambda: centred(h), use_reentrant=False)


def with_saved_tensor_hooks(h):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        return h.sin()


def in_a_thread(h):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(centred, h).result()


def writes_under_rows_in_use(h):
    h = h + 1
    head = h[:5]
    largest = head.detach().max()
    h *= 2
    return h + head.sum() + largest


def writes_into_rows_in_use(h):
    h = h + 1
    head, columns = h[:5], h[:, :2]
    head -= head.mean(0) + columns[:7].sum()
    return h + columns.sum(1, keepdim=True) + head.sum()


UNTRACEABLE = {
    "checkpoint": lambda h: checkpoint(centred, h, use_reentrant=False),
    "reentrant checkpoint": lambda h: checkpoint(centred, h, use_reentrant=True),
    "checkpoint of a closure": in_a_closure,
    "saved tensor hooks": with_saved_tensor_hooks,
    "autograd.Function": reverse,
    "TorchScript function": lambda h: torch.jit.script(centred)(h),
    "TorchScript module": lambda h: torch.jit.script(nn.Softmax(0))(h),
    "vmap": torch.vmap(torch.sin),
    "thread": in_a_thread,
    "write under rows in use": writes_under_rows_in_use,
    "write into rows in use": writes_into_rows_in_use,
}


class Busy(nn.Module):
    """It edits its batch and itself, logs and draws numbers, all before it calls `between`."""

    def __init__(self, between):
        super().__init__()
        self.first, self.second = gnn.SAGEConv(W, W), gnn.SAGEConv(W, W)
        self.between, self.history = between, {"draws": []}
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, data):
        data.x /= 2
        data.edge_attr = data.edge_attr + 1
        self.calls += 1
        self.history["draws"].append((random.random(), float(torch.rand(()))))
        return self.second(self.between(self.first(data.x, data.edge_index)), data.edge_index)


def effects(model, call):
    random.seed(0)
    torch.manual_seed(0)
    batch = one_batch()
    try:
        out = call(batch)[:6]
        out.square().sum().backward()
    except ZeroDivisionError:
        out = None
    gradients = [weight.grad for weight in model.parameters()]
    return out, gradients, batch.x, batch.edge_attr, model.calls, model.history


@pytest.mark.parametrize("name", [*UNTRACEABLE, "the model's own error"])
def test_each_effect_happens_once(name):
    model = shaken(Busy(torch.sin))
    reference, fast = copy.deepcopy(model), trim(model)
    for between in (torch.sin, UNTRACEABLE.get(name, lambda h: 1 / 0), torch.sin):
        model.between = reference.between = between
        torch.testing.assert_close(effects(model, fast), effects(reference, reference))
    assert rows(fast) == levels(one_batch(), 2)


def test_a_hook_runs_once_in_a_model_that_runs_whole():
    model, seen = shaken(Busy(UNTRACEABLE["checkpoint"])), []
    model.first.register_forward_hook(lambda module, inputs, out: seen.append(len(out)))
    batch = one_batch()
    trim(model)(batch)
    assert seen == [batch.num_nodes]


def test_code_that_cannot_be_given_real_tensors_is_refused_with_its_line():
    def between(h):
        with torch._C.DisableTorchFunction():  # as in an extension that calls ATen itself
            return h.sin()

    model = shaken(Busy(between))
    with pytest.raises(RuntimeError, match=r"trim cannot trace Busy at .*effects.py:\d+: it gives"):
        trim(model)(one_batch())
    assert model.calls == 1


def test_a_trimmed_model_inside_a_checkpoint():
    def checkpointed(fast, batch):
        return checkpoint(fast, batch, use_reentrant=False)

    check(shaken(gnn.GraphSAGE(W, W, 2)), one_batch(), fast=checkpointed)


def test_a_trimmed_model_under_torch_func():
    model, batch = shaken(gnn.GraphSAGE(W, W, 2)), one_batch()
    fast = trim(model)
    out = torch.func.grad(lambda x: fast(batch, x, batch.edge_index).sum())(batch.x)
    expected = torch.func.grad(lambda x: model(x, batch.edge_index)[:6].sum())(batch.x)
    torch.testing.assert_close(out, expected)


def test_a_compiled_model_that_writes_into_rows_in_use():
    def between(m, h, e):
        return writes_into_rows_in_use(h) * writes_under_rows_in_use(h)

    def compiled(fast, batch):
        torch.compiler.reset()
        return torch.compile(fast, backend="aot_eager", fullgraph=True, dynamic=False)(batch)

    model, batch = Around(between).double(), one_batch(pad=True)
    plain_call(model, batch)  # which sizes the second layer
    check(model, batch, fast=compiled)


def test_a_sum_of_whole_numbers():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = gnn.GINConv(nn.Identity())

        def forward(self, y, edge_index):
            return self.conv(F.one_hot(y), edge_index)

    check(Counting(), one_batch(), lambda model, b: model(b.y, b.edge_index)[:6])


def overlapping(make_model, call):
    """Two threads' results. The first enters the model before the second, and leaves before it."""
    entered, left = [threading.Event(), threading.Event()], threading.Event()
    own = threading.local()

    def wait(h):
        entered[own.number].set()
        assert (left if own.number else entered[1]).wait(60)
        return h

    def work(number):
        own.number = number
        assert not number or entered[0].wait(60)
        try:
            return call(model)
        finally:
            left.set()

    model = make_model(wait)
    with ThreadPoolExecutor(2) as pool:
        return model, list(pool.map(work, range(2)))


def test_threads_leave_torch_and_the_model_as_they_were():
    def make(wait):
        return Around(lambda m, h, e: wait(h)).double()

    def call(model):
        fast = trim(model)
        fast(batch)
        return rows(fast)

    owners = torch.autograd.Function.__base__, torch.utils.checkpoint, torch.jit.ScriptFunction
    batch, before, graphs = one_batch(), [dict(vars(owner)) for owner in owners], []
    model, results = overlapping(make, call)
    assert results == [levels(batch, 2)] * 2
    assert [dict(vars(owner)) for owner in owners] == before and "forward" not in vars(model.first)
    torch.compiler.reset()
    torch.compile(centred, backend=lambda graph, inputs: graphs.append(graph) or graph)(batch.x)
    assert len(graphs) == 1


def test_threads_in_inference_leave_torch_and_the_model_as_they_were():
    layer, data = nn.Sequential(nn.Linear(W, W), nn.Dropout()).double(), sparse_graph()
    _, results = overlapping(lambda wait: [wait, layer], lambda model: inference(model, data))
    assert layer.training and torch.backends.cudnn.enabled and torch.backends.mkldnn.enabled
    torch.testing.assert_close(results, [layer[0](data.x)] * 2)


def test_a_field_that_is_no_tensor_does_not_make_the_batch_a_gpus():
    class Matrix:
        def is_cuda(self):  # a method, as in torch-sparse
            return False

    model, batch = shaken(gnn.GraphSAGE(W, W, 2)), one_batch()
    batch.matrix = Matrix()
    torch.testing.assert_close(trim(model)(batch), plain_call(model, batch))


@pytest.mark.parametrize("kind", [gnn.GraphSAGE, gnn.GCN])
def test_a_sparse_tensor_of_torch_sparse(kind):
    pyg_extension("torch_sparse")
    data = sparse_graph()
    data = transforms.ToSparseTensor()(Data(x=data.x.float(), edge_index=data.edge_index))
    model, batch = kind(W, W, 2), one_batch(data)
    out = trim(model)(batch, batch.x, batch.adj_t)
    torch.testing.assert_close(out, model(batch.x, batch.adj_t)[:6])
