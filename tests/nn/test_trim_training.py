"""A trimmed model in the places where models go: checkpoints, autocast, DDP and compilers."""

import copy
import io
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._functorch.aot_autograd import make_boxed_func
from torch_geometric import nn as gnn

from gpusample import GPUNeighborLoader, trim
from support.graphs import random_graph
from support.trimming import WIDTH as W
from support.trimming import Shapes, one_batch, plain_call, shaken, sparse_graph, typed_graph

FUSED = {
    "sage": lambda *sizes: gnn.GraphSAGE(*sizes),
    "sage-max": lambda *sizes: gnn.GraphSAGE(*sizes, aggr="max"),
    "gcn": gnn.GCN,
    "gin": gnn.GIN,
}


def test_it_shares_everything_and_leaves_the_model_as_it_is():
    model, batch = shaken(gnn.GraphSAGE(W, 6, 2, norm="batch_norm")).eval(), one_batch()
    before = [dict(vars(module)) for module in model.modules()]
    fast = trim(model)
    fast(batch)
    assert [vars(module) for module in model.modules()] == before
    assert [*map(id, fast.parameters())] == [*map(id, model.parameters())]
    assert [*map(id, fast.buffers())] == [*map(id, model.buffers())]
    assert not fast.training and fast.train() is fast and model.training and model.norms[0].training
    assert not model.eval().training and not fast.training
    assert fast.float() is fast and model.norms[0].module.running_mean.dtype == torch.float32


def test_saving_and_loading():
    model, other = (shaken(gnn.GraphSAGE(W, 6, 2, norm="batch_norm")).eval() for _ in range(2))
    batch, fast = one_batch(), trim(model)
    expected = fast(batch)
    assert list(fast.state_dict()) == list(model.state_dict())
    outer = nn.ModuleDict({"gnn": trim(other)})
    outer.load_state_dict(nn.ModuleDict({"gnn": model}).state_dict())
    torch.save(fast, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (outer["gnn"], loaded, copy.deepcopy(fast)):
        assert {*map(id, twin.parameters())}.isdisjoint(map(id, model.parameters()))
        torch.testing.assert_close(twin(batch), expected)


@pytest.mark.parametrize("kind", [*FUSED.values(), gnn.GAT])
def test_autocast(kind):
    batch, model = one_batch(random_graph(400, 1600)), kind(W, 8, 2)
    with torch.autocast("cpu"):
        out, expected = trim(model)(batch), plain_call(model, batch)
    torch.testing.assert_close(out, expected, rtol=0.03, atol=0.03)
    out.float().sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_asking_for_a_shape_under_autocast_loses_no_gradient():
    layers = [(gnn.SAGEConv(W, W), "x, edge_index -> x"), lambda x: x / x.size(1)]
    model = gnn.Sequential("x, edge_index", layers)
    with torch.autocast("cpu"):
        trim(model)(one_batch(random_graph(400, 1600))).sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("pad", [False, True])
def test_no_tensor_has_a_row_for_each_edge_or_for_each_node(name, pad):
    batch = one_batch(fanouts=(4, 4, 4), defer="x", pad=pad)
    with Shapes() as shapes:
        trim(shaken(FUSED[name](W, 6, 3)))(batch).sum().backward()
    tallest = max(shape[0] for shape in shapes.made if len(shape) == 2 and shape[1] > 1)
    assert tallest == sum(batch.num_sampled_nodes[:3]) < min(batch.num_nodes, batch.num_edges)


@pytest.mark.parametrize("kind", [*FUSED.values(), gnn.GAT])
@pytest.mark.parametrize("options", [{}, {"pad": True, "defer": "x"}])
def test_a_step_makes_no_host_wait(kind, options, virtual_gpu):
    gpu = virtual_gpu()
    batch, fast = one_batch(device="cuda", **options), trim(kind(W, 6, 3, 3).double().cuda())
    gpu.stats.reset()
    F.cross_entropy(fast(batch), batch.y[:6]).backward()
    assert not gpu.stats.waits and not gpu.stats.bytes_to_host


def test_a_step_that_is_being_captured_reads_only_what_a_replay_would(virtual_gpu, monkeypatch):
    gpu, data = virtual_gpu(), sparse_graph()
    layers = [(lambda x: x - x.mean(), "x -> x"), (gnn.GCN(W, 6, 3), "x, edge_index -> x")]
    model = gnn.Sequential("x, edge_index", layers).double().cuda()
    loader = GPUNeighborLoader(data, [3, 2], batch_size=8, pad=True, seed=0, defer="x")
    (static, batch), fast = itertools.islice(loader, 2), trim(model)
    fast(static)  # a warm-up, which gathers x
    for key in ("n_id", "pad_node_mask", "edge_index"):
        static[key].data.copy_(batch[key])
    expected = plain_call(model, batch)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    gpu.stats.reset()
    out = fast(static)
    assert not gpu.stats.waits and not gpu.stats.bytes_to_device
    torch.testing.assert_close(out, expected)


def compiled(model):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(trim(model), backend=counter, fullgraph=True, dynamic=False), counter


def padded(data, seeds, **options):
    return GPUNeighborLoader(
        data, [3, 2], seeds, batch_size=8, pad=True, seed=0, device="cpu", **options
    )


@pytest.mark.parametrize(
    ("make", "defer"),
    [
        (lambda: gnn.GraphSAGE(W, 6, 2, norm="batch_norm"), "x"),
        (lambda: gnn.GCN(W, 6, 2), "x"),
        (lambda: gnn.GAT(W, 6, 2, jk="cat"), None),
    ],
)
def test_padded_batches_compile_once(make, defer):
    model = shaken(make())
    reference, (fast, counter) = copy.deepcopy(model), compiled(model)
    for batch in padded(sparse_graph(), torch.arange(20), defer=defer):  # the last is short
        out, expected = fast(batch), reference(batch.x, batch.edge_index)[:8]
        torch.testing.assert_close(out, expected)
        (out.square().sum() + expected.square().sum()).backward()
    gradients = [[weight.grad for weight in m.parameters()] for m in (model, reference)]
    torch.testing.assert_close(*gradients)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert counter.frame_count == 1


@pytest.mark.parametrize("kind", [gnn.GraphSAGE, gnn.GCN, gnn.GIN, gnn.GAT])
def test_with_dynamic_shapes_only_the_first_batch_compiles(kind):
    model, counter = shaken(kind(W, 6, 2)), CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    fast = torch.compile(trim(model), backend=counter, fullgraph=True, dynamic=True)
    loader = GPUNeighborLoader(sparse_graph(), [3, 2], batch_size=20, seed=0, device="cpu")
    counts = set()
    for batch in itertools.islice(loader, 6):
        out, expected = fast(batch), plain_call(model, batch)
        gradients = [
            torch.autograd.grad(t.square().sum(), [*model.parameters()]) for t in (out, expected)
        ]
        torch.testing.assert_close((out, gradients[0]), (expected, gradients[1]))
        counts.add(counter.frame_count)
    assert len(counts) == 1


def test_a_replay_of_the_compiled_step_would_not_copy_the_graphs_features():
    """The CUDA graphs of mode="reduce-overhead" copy each input that is not marked as static."""
    data, copied = sparse_graph(), []

    def note_inputs(graph, inputs):
        static = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        copied.extend(t.shape for number, t in enumerate(inputs) if number not in static)
        return make_boxed_func(graph.forward)

    torch.compiler.reset()
    backend, model = aot_autograd(fw_compiler=note_inputs), shaken(gnn.GraphSAGE(W, 6, 2))
    batch = next(iter(padded(data, torch.arange(8), defer="x")))
    torch.compile(trim(model), backend=backend, fullgraph=True, dynamic=False)(batch)
    assert batch.edge_index.shape in copied and data.x.shape not in copied
    assert not vars(data.x)  # the mark is not on the user's tensor


def test_a_heterogeneous_model_compiles_once():
    data = typed_graph()
    model = shaken(gnn.to_hetero(gnn.GraphSAGE(W, 6, 2), data.metadata()))
    fast, counter = compiled(model)
    for batch in padded(data, ("paper", torch.arange(20)), defer="x"):
        out = fast(batch)
        torch.testing.assert_close(
            out, {"paper": model(batch.x_dict, batch.edge_index_dict)["paper"][:8]}
        )
    assert counter.frame_count == 1


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.scale, self.counts = gnn.SAGEConv(W, W), 2, False

    def forward(self, data):
        if self.counts:
            self.scale += 1
        return self.conv(data.x, data.edge_index) * (self.scale if self.training else 1)


def test_compiled_code_follows_the_model_or_refuses():
    model, batch = shaken(Scaled()), next(iter(padded(sparse_graph(), torch.arange(8))))
    fast, _ = compiled(model)
    for change in (lambda: None, lambda: setattr(model, "scale", 3), model.eval):
        change()
        torch.testing.assert_close(fast(batch), model(batch)[:8])
    batch.edge_index = batch.edge_index.flip(1)
    with pytest.raises(RuntimeError, match="no longer in the order"):
        fast(batch)
    model.counts = True
    with pytest.raises(Exception, match="assigns to its own attributes"):
        fast(batch)
