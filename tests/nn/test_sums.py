"""The operators that aggregate rows, and their gradients, against plain torch in float64."""

import contextlib
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch_geometric import nn as gnn
from torch_geometric.utils import scatter

from gpusample import inference, trim
from gpusample.backends.cpu import layers as cpu_layers
from gpusample.backends.layers import TorchLayers
from gpusample.nn.operators import linear, sums
from gpusample.nn.operators.activation import ActivationOptions, activate
from gpusample.nn.operators.buffers import SMALLEST, Buffers
from gpusample.nn.operators.extremes import extreme_rows, first_extreme
from gpusample.nn.operators.sums import SumOptions, edge_dots, sum_rows
from support.graphs import random_graph
from support.trimming import WIDTH, one_batch

DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64
ID_DTYPES = torch.int32, torch.int64
USUAL = SumOptions()
COUNT = 7  # of sources


def picked(x, ids):
    return x if ids is None else torch.cat([x.detach(), x.new_zeros(1, x.size(1))])[ids]


def scattered(x, sources, targets, rows, weights, mean, options=USUAL):
    x = picked(x, options.ids)
    messages = x[sources]
    if weights is not None:
        weights = weights[:, None] if weights.dim() == 1 else weights
        messages = messages.repeat(1, weights.size(1)) if options.shared else messages
        messages = messages * weights.repeat_interleave(messages.size(1) // weights.size(1), 1)
    out = x.new_zeros(rows, messages.size(1)).index_add(0, targets, messages)
    out = out / torch.bincount(targets, minlength=rows).clamp(min=1)[:, None] if mean else out
    return torch.cat([out, x[:rows]], 1) if options.beside else out


def multiplied(x, sources, y, targets, heads, ids=None):
    x = picked(x, ids).repeat(1, heads if x.size(1) < y.size(1) else 1)
    return (x[sources] * y[targets]).view(len(sources), heads, y.size(1) // heads).sum(2)


def results(function, *inputs, twice=False):
    """Return the output and the gradients of the inputs, or else the gradients of those."""
    leaves = [None if t is None else t.detach().requires_grad_() for t in inputs]
    out, leaves = function(*leaves), [leaf for leaf in leaves if leaf is not None]
    upstream = (torch.arange(out.numel(), device=out.device).view(out.shape) % 3 - 1).to(out.dtype)
    if twice:
        leaves.append(upstream.requires_grad_())
    gradients = [torch.zeros_like(leaf) for leaf in leaves]
    if out.requires_grad:
        differentiate = functools.partial(torch.autograd.grad, materialize_grads=True)
        gradients = differentiate(out, leaves, upstream, create_graph=twice)
        if twice:
            gradients = differentiate(sum(own.square().sum() for own in gradients), leaves)
    return [t.detach().cpu().double() for t in (out, *gradients)]


def assert_equal_to_float64(device, ours, plain, *inputs, twice=False):
    moved = (None if t is None else t.to(device) for t in inputs)
    widened = (None if t is None else t.double() for t in inputs)
    found, exact = results(ours, *moved, twice=twice), results(plain, *widened, twice=twice)
    for one, other in zip(found, exact, strict=True):
        scale = max(1.0, float(other.abs().max())) if other.numel() else 1.0
        tolerance = 8 * max(torch.finfo(inputs[0].dtype).eps, 1e-14) * scale
        torch.testing.assert_close(one, other, rtol=0, atol=tolerance)


def compare(device, degrees, width, dtype, heads, mean, ids=torch.int64, uses=(), twice=False):
    """Compare a sum of `width` columns for each head. It has no weights if `heads` is 0."""
    rows, degrees = len(degrees), torch.tensor(degrees, dtype=torch.int64)
    targets = torch.arange(rows).repeat_interleave(degrees)
    shared = "shared" in uses and "beside" not in uses
    options = SumOptions("unsorted" not in uses, shared, "beside" in uses)
    if "unsorted" in uses:
        targets = targets[torch.randperm(len(targets))]
    elif "offsets" in uses:
        options = options._replace(offsets=F.pad(degrees.cumsum(0), (1, 0)).to(device, ids))
    sources = torch.randint(COUNT, targets.shape)
    x = torch.randn(COUNT, width * (1 if shared else max(heads, 1))).to(dtype)
    weights = torch.rand(len(targets), heads).to(dtype) if heads else None
    table = torch.tensor([2, -1, 6, 2, 0, -1, 5]) if "ids" in uses else None
    edges = sources.to(device, ids), targets.to(device, ids), rows
    moved = options._replace(ids=None if table is None else table.to(device))
    assert_equal_to_float64(
        device,
        lambda x, w: sum_rows(x, *edges, w, mean, moved),
        lambda x, w: scattered(x, sources, targets, rows, w, mean, options._replace(ids=table)),
        x,
        weights,
        twice=twice,
    )


def compare_dots(device, edges, width, dtype, heads, shared, has_ids, ids=torch.int64, twice=False):
    x, y = torch.randn(COUNT, width * (1 if shared else heads)), torch.randn(4, width * heads)
    sources, targets = torch.randint(COUNT, (edges,)), torch.randint(4, (edges,))
    table = torch.tensor([2, -1, 6, 2, 0, -1, 5]) if has_ids else None
    starts, ends = sources.to(device, ids), targets.to(device, ids)
    assert_equal_to_float64(
        device,
        lambda x, y: edge_dots(x, starts, y, ends, heads, table.to(device) if has_ids else None),
        lambda x, y: multiplied(x, sources, y, targets, heads, table),
        x.to(dtype),
        y.to(dtype),
        twice=twice,
    )


def test_a_small_case_by_eye(device):
    x = torch.tensor([[1.0, 10], [2, 20], [4, 40]], device=device)
    edges = torch.tensor([[0, 2, 1, 1], [0, 0, 2, 2]], device=device)
    weights = torch.tensor([1, 0.5, 2, 1], device=device)
    assert sum_rows(x, *edges, 4, None, False).tolist() == [[5, 50], [0, 0], [4, 40], [0, 0]]
    assert sum_rows(x, *edges, 3, weights, True).tolist() == [[1.5, 15], [0, 0], [3, 30]]
    assert edge_dots(x, edges[0], x, edges[1], 1).tolist() == [[101], [404], [808], [808]]
    assert edge_dots(x, edges[0], x, edges[1], 2)[1].tolist() == [4, 400]


@given(
    degrees=st.lists(st.sampled_from([0, 1, 3, 5, 63, 64, 65, 200]), max_size=6),
    width=st.sampled_from([0, 1, 3, 4, 12]),
    dtype=st.sampled_from(DTYPES),
    heads=st.sampled_from([0, 1, 3]),
    mean=st.booleans(),
    ids=st.sampled_from(ID_DTYPES),
    uses=st.sets(st.sampled_from(["unsorted", "offsets", "shared", "beside", "ids"])),
)
def test_sums_and_gradients_equal_a_scatter(device, degrees, width, dtype, heads, mean, ids, uses):
    compare(device, degrees, width, dtype, heads, mean, ids, uses)


OPTIONS = [("unsorted",), ("offsets", "shared"), ("beside",), ("beside", "ids"), ("shared", "ids")]


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_option_and_edge_dots_in_each_dtype(device, dtype):
    for width in (3, 4):
        for number, uses in enumerate(OPTIONS):
            compare(device, [3, 0, 140, 1], width, dtype, 2, number < 3, ID_DTYPES[width % 2], uses)
        compare_dots(device, 9, 9 * width, dtype, 2, shared=False, has_ids=False)


@given(
    edges=st.sampled_from([0, 1, 5, 70]),
    width=st.sampled_from([0, 1, 3, 4, 9, 36]),
    dtype=st.sampled_from(DTYPES),
    heads=st.sampled_from([1, 3]),
    shared=st.booleans(),
    has_ids=st.booleans(),
    ids=st.sampled_from(ID_DTYPES),
)
def test_edge_dots_and_gradients_equal_a_product(
    device, edges, width, dtype, heads, shared, has_ids, ids
):
    compare_dots(device, edges, width, dtype, heads, shared, has_ids, ids)


@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_a_gpu_without_cupy_gives_the_same(cuda, monkeypatch, dtype):
    monkeypatch.setattr(sums, "cuda_backend_for", lambda device: None)
    for uses in OPTIONS:
        compare(cuda, [3, 0, 200, 64, 0], 4, dtype, 2, mean=True, uses=uses)
    compare_dots(cuda, 20, 4, dtype, 2, shared=True, has_ids=True)


def test_a_compiler_that_fails_leaves_the_sums_to_torch(virtual_gpu):
    gpu = virtual_gpu()
    gpu.break_compiler(RuntimeError("no NVRTC"))
    compare("cuda", [3, 0, 200], 4, torch.float32, heads=0, mean=False)
    assert not gpu.stats.launches


def test_rows_at_an_odd_address_or_with_strides(device):
    memory, edges = torch.randn(41, device=device), torch.tensor([[4, 1, 2], [0, 0, 1]]).to(device)
    aligned, (sources, targets) = memory[:40].view(5, 8), edges.t().contiguous().t()
    for x in (memory[1:].view(5, 8), memory[:40].view(8, 5).t()):
        found = sum_rows(x, sources, targets, 2, None, False)
        torch.testing.assert_close(found.cpu(), scattered(x, *edges, 2, None, False).cpu())
        for a, b in ((x, aligned), (aligned, x)):
            found = edge_dots(a, sources, b, targets, 2)
            torch.testing.assert_close(found.cpu(), multiplied(a, sources, b, targets, 2).cpu())


EDGES = torch.tensor([[0, 1], [0, 0]])
OPERATORS = {
    "sum": lambda x, edges: sum_rows(x, *edges, 3, None, False),
    "weights": lambda x, edges: sum_rows(torch.ones_like(x), *edges, 3, x[:2], False),
    "products": lambda x, edges: edge_dots(x, edges[0], torch.ones_like(x), edges[1], 2),
    "relu": lambda x, edges: activate(x, True, 0.0, ActivationOptions()),
    "dropout": lambda x, edges: activate(x, False, 1e-9, ActivationOptions()),
}


@pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)
def test_a_gradient_of_zeros_that_has_no_memory(operator):
    x = torch.ones(3, 4, requires_grad=True)
    assert not torch.autograd.grad(operator(x, EDGES).sgn().sum(), x)[0].any()


@pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)
def test_a_view_that_is_negated_only_by_a_flag(device, operator):
    x, edges = torch.randn(3, 4, device=device), EDGES.to(device)
    assert torch.equal(operator(torch._neg_view(x), edges), operator(-x, edges))


def test_a_count_of_rows_that_is_a_numpy_integer(device):
    class Summing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.total = torch.nn.Linear(WIDTH, 2), gnn.SumAggregation()

        def forward(self, x, edge_index):
            messages = self.linear(x)[edge_index[0]]
            return self.total(messages, edge_index[1], dim_size=np.int64(x.size(0)))

    data, model = random_graph(40, 160), Summing()
    expected = model(data.x, data.edge_index).detach()
    torch.testing.assert_close(inference(model.to(device), data).cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_precision_number_is_read_and_rounded_as_by_torch(device, dtype):
    """The mean of two neighboring numbers is a tie, and their sum may overflow."""
    x = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(dtype)
    if dtype == torch.bfloat16:  # the kernels flush float32's subnormal numbers to zero
        x = x.masked_fill(x.abs() < 2 * torch.finfo(dtype).tiny, 0)
    x, edges = torch.stack([x, x.roll(1)]), torch.tensor([[0, 0, 1], [0, 1, 1]])
    for mean in (False, True):
        expected = scattered(x.float(), *edges, 2, None, mean).to(dtype)
        found = sum_rows(x.to(device), *edges.to(device), 2, None, mean).cpu()
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_a_hub_of_more_edges_than_float16_can_count(device):
    x = torch.full((2, 1), 2.0, dtype=torch.float16, device=device, requires_grad=True)
    sources = torch.arange(70_000, device=device) % 2
    out = sum_rows(x, sources, torch.zeros_like(sources), 1, None, True)
    out.backward(torch.full_like(out, 1000))
    assert out.item() == 2 and x.grad.flatten().tolist() == pytest.approx([500, 500], rel=2e-3)


@pytest.mark.parametrize("degrees", [[4096, 4096], [1, 4096, 0, 2], [4095, 1, 0, 9000, 5]], ids=str)
def test_hubs_that_begin_and_end_at_or_beside_the_cpu_s_blocks(degrees):
    for uses in OPTIONS:
        compare("cpu", degrees, 3, torch.float64, 2, mean=True, uses=uses)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def test_any_number_of_threads_and_tasks_gives_the_same_bits(monkeypatch):
    sources, targets = torch.randint(300, (2, 20_000))
    sources[:9000], targets[11_000:] = 7, 150  # a hub in each direction
    x, weights, wide = torch.randn(300, 24), torch.rand(20_000, 2), torch.randn(5 * 2**16 + 3)
    options = SumOptions(is_sorted=False, beside=True)

    def run():
        torch.manual_seed(1)
        return [
            *results(lambda x, w: sum_rows(x, sources, targets, 300, w, True, options), x, weights),
            *results(lambda x: activate(x, True, 0.5, ActivationOptions()), wide),
        ]

    expected = run()
    monkeypatch.setattr(cpu_layers, "_TASK_ELEMENTS", 2**13)
    for count in (1, 2, 5):
        with threads(count):
            assert all(map(torch.equal, run(), expected))


def compare_gated(device, dtype, beside, width=4, twice=False):
    """Compare a sum that also does the backward pass of the ReLU and the dropout before it."""
    edges, x = torch.randint(COUNT, (2, 150)), torch.randn(COUNT + 2, width).to(dtype)
    weights, options = torch.rand(150), SumOptions(False, beside=beside, gate_scale=4.0)
    torch.manual_seed(1)
    factors = activate(torch.ones(x.shape), False, 0.75, ActivationOptions())

    def ours(x):
        torch.manual_seed(1)
        hidden = activate(x, True, 0.75, ActivationOptions(gated=True))
        return sum_rows(hidden, *edges.to(device), COUNT, weights.to(device), True, options)

    def plain(x):
        return scattered(x.relu() * factors, *edges, COUNT, weights, True, options)

    assert_equal_to_float64(device, ours, plain, x, twice=twice)
    return ours, x


@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_a_gate_gives_the_gradient_of_relu_and_dropout(device, dtype):
    for beside, width in ((False, 4), (True, 4), (True, 5)):
        compare_gated(device, dtype, beside, width)


def test_plain_torch_applies_a_gate_too(monkeypatch):
    monkeypatch.setattr(sums, "_layers", lambda x: TorchLayers())
    compare_gated("cpu", torch.float32, beside=True)


def test_a_gate_is_not_overwritten_while_the_graph_is_retained(device):
    ours, x = compare_gated(device, torch.float32, beside=True)
    x = x.to(device).requires_grad_()
    loss = -ours(x).sum()  # a gradient that is written over the gate would shut all of it
    found = [torch.autograd.grad(loss, x, retain_graph=keep)[0] for keep in (True, True, False)]
    assert found[0].any() and torch.equal(found[0], found[1]) and torch.equal(found[0], found[2])


def test_second_derivatives(device):
    for uses in OPTIONS[:4]:
        compare(device, [3, 0, 5], 2, torch.float32, 2, mean=True, uses=uses, twice=True)
    for shared in (False, True):
        compare_dots(device, 9, 2, torch.float32, 2, shared, has_ids=False, twice=True)
    compare_gated(device, torch.float32, beside=True, twice=True)


def test_second_derivatives_equal_finite_differences():
    x, weights = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ((4, 2), (5,)))
    edges = torch.tensor([[3, 0, 3, 1, 1], [0, 0, 2, 2, 2]])
    assert torch.autograd.gradgradcheck(lambda x, w: sum_rows(x, *edges, 3, w, True), (x, weights))
    assert torch.autograd.gradgradcheck(lambda x: edge_dots(x, edges[0], x, edges[1], 2), (x,))


@pytest.mark.parametrize("how", ["amax", "amin"])
@pytest.mark.parametrize("ids", [None, [2, -1, 6, 2, 0, -1, 5]], ids=["rows", "ids"])
def test_extremes_and_their_ties_equal_torch_s(device, how, ids):
    x, sources = torch.randint(-2, 3, (COUNT, 5)).float(), torch.randint(COUNT, (40,))
    targets, table = 2 * torch.randint(5, (40,)), ids and torch.tensor(ids)
    edges = sources.to(device), targets.to(device, torch.int32), 10

    def plain(x):
        index, messages = targets[:, None].expand(-1, 5), picked(x, table)[sources]
        return x.new_zeros(10, 5).scatter_reduce(0, index, messages, how, include_self=False)

    moved = ids and table.to(device)
    assert_equal_to_float64(device, lambda x: extreme_rows(x, *edges, how, moved), plain, x)
    torch.testing.assert_close(plain(x), scatter(picked(x, table)[sources], targets, 0, 10, how))


@pytest.mark.parametrize(
    ("how", "expected", "winners"), [("amax", [3, 0, -1], [1, 3]), ("amin", [2, 0, -1], [0, 3])]
)
def test_the_first_extreme_of_a_tie_gets_all_of_the_gradient(device, how, expected, winners):
    messages = torch.tensor([2.0, 3, 3, -1, -1], device=device, requires_grad=True)
    out = first_extreme(messages[:, None], torch.tensor([0, 0, 0, 2, 2], device=device), 3, how)
    out.sum().backward()
    assert out.flatten().tolist() == expected
    assert messages.grad.tolist() == [edge in winners for edge in range(5)]


@pytest.mark.parametrize("smallest", [0, SMALLEST], ids=["into one result", "small"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_sum_of_linear_maps_and_two_derivatives_equal_torch_s(
    device, monkeypatch, smallest, has_bias
):
    monkeypatch.setattr(linear, "SMALLEST", smallest)

    def ours(a, u, b, v, bias):
        return linear.sum_of_linear([(a, u), (b, v)], bias, a.dtype, Buffers())

    def plain(a, u, b, v, bias):
        return F.linear(a, u, bias) + F.pad(b, (0, 0, 0, 2)) @ v.T

    inputs = [torch.randn(shape) for shape in ((6, 3), (5, 3), (4, 2), (5, 2), (5,))]
    inputs[-1] = inputs[-1] if has_bias else None
    for twice in (False, True):
        assert_equal_to_float64(device, ours, plain, *inputs, twice=twice)
    with torch.autocast(device.type, torch.bfloat16):
        a, u = (t.to(device) for t in inputs[:2])
        found = linear.sum_of_linear([(a, u)], None, torch.bfloat16, None)
        torch.testing.assert_close(found.cpu(), F.linear(a, u).cpu())


def test_a_buffer_is_reused_only_once_nothing_holds_it():
    x, edges = torch.randn(SMALLEST // 16, 4), torch.tensor([[0, 1], [0, 0]])
    options = SumOptions(buffers=Buffers())
    kept = sum_rows(x, *edges, len(x), None, False, options)[0]  # only a view of the result
    address, other = kept.data_ptr(), sum_rows(-x, *edges, len(x), None, False, options)
    assert torch.equal(kept, x[0] + x[1]) and torch.equal(other[0], -kept)
    del kept
    assert sum_rows(x, *edges, len(x), None, False, options).data_ptr() == address


@pytest.mark.parametrize("hub", ["target", "source"])
def test_no_thread_sums_a_whole_hub(virtual_gpu, hub):
    gpu, count = virtual_gpu(), 2**15
    x = torch.ones(count, 4, device="cuda", requires_grad=True)
    spread = torch.arange(count, device="cuda")
    edges = (spread, spread * 0) if hub == "target" else (spread * 0, spread)
    sum_rows(x, *edges, count, None, False).sum().backward()
    assert x.grad.sum() == 4 * count and gpu.stats.launches["sum_rows"] == 2
    assert max(traffic.longest_thread for traffic in gpu.stats.traffic.values()) < count / 4


def test_both_passes_run_on_the_current_stream_of_the_rows_gpu_and_never_wait(virtual_gpu):
    gpu, edges = virtual_gpu(count=2), torch.randint(COUNT, (2, 80))

    def layer(x):
        sources, targets = edges.to(x.device) if x.is_cpu else moved
        hidden = activate(x, True, 0.0, ActivationOptions())
        weights = edge_dots(hidden, sources, hidden, targets, 2)
        return sum_rows(hidden, sources, targets, COUNT, weights, True, SumOptions(False))

    x, stream = torch.randn(COUNT, 8), torch.cuda.Stream(1)
    with torch.cuda.stream(stream):
        moved, leaf = edges.to("cuda:1"), x.to("cuda:1").requires_grad_()
        torch.cuda.set_device(0)
        layer(leaf)  # which compiles
        gpu.stats.reset()
        (gradient,) = torch.autograd.grad(layer(leaf).sum(), leaf)
        assert not gpu.stats.waits and not gpu.stats.bytes_to_device
        gradient = gradient.cpu()
    expected = torch.autograd.grad(layer(x.requires_grad_()).sum(), x)[0]
    torch.testing.assert_close(gradient, expected)


OUTSIDE = {
    "source": lambda x, bad, good: sum_rows(x, bad, good, 3, None, False),
    "target": lambda x, bad, good: sum_rows(x, good, bad, 3, None, False, SumOptions(False)),
    "source of a product": lambda x, bad, good: edge_dots(x, bad, x, good, 1),
    "target of a product": lambda x, bad, good: edge_dots(x, good, x, bad, 1),
}


@pytest.mark.parametrize("node", [-1, 3])
@pytest.mark.parametrize("call", OUTSIDE.values(), ids=OUTSIDE)
def test_a_node_outside_the_rows_is_an_error_or_stops_the_kernel(virtual_gpu, call, node):
    inputs = torch.ones(3, 4), torch.tensor([0, node]), torch.tensor([0, 0])
    with pytest.raises(IndexError, match="not among the 3 rows"):
        call(*inputs)
    virtual_gpu()
    with pytest.raises(Exception, match="trap"):
        call(*(tensor.cuda() for tensor in inputs))


def test_what_a_kernel_would_misread_is_refused(device):
    x, (sources, targets) = torch.ones(3, 4).to(device), torch.tensor([[0, 1], [0, 0]]).to(device)
    with pytest.raises(ValueError, match="1 sources, but 2 targets"):
        sum_rows(x, sources[:1], targets, 1, None, False)
    with pytest.raises(ValueError, match="2 sources, but 1 weights"):
        sum_rows(x, sources, targets, 1, x[0, :1], False)
    with pytest.raises(IndexError, match="4 targets need their own rows"):
        sum_rows(x, sources, targets, 4, None, False, SumOptions(beside=True))
    with pytest.raises(ValueError, match="2 sources, but 1 targets"):
        edge_dots(x, sources, x, targets[:1], 1)
    with pytest.raises(TypeError, match="one dtype"):
        edge_dots(x, sources, x.half(), targets, 1)


def test_rows_and_edges_on_different_devices_are_refused(cuda):
    x, edges = torch.ones(3, 4), torch.tensor([[0, 1], [0, 0]])
    with pytest.raises(ValueError, match="their edges are on cuda"):
        sum_rows(x, *edges.to(cuda), 1, None, False)
    with pytest.raises(ValueError, match="cannot reach a tensor on cpu"):
        sum_rows(x.to(cuda), *edges, 1, None, False)


def test_learned_bfloat16_weights_get_the_plain_model_s_gradient(device):
    batch = one_batch(random_graph(400, 1600), device=device).apply(torch.Tensor.bfloat16, "x", "w")
    model, gradients = gnn.GraphConv(WIDTH, 8).to(device, torch.bfloat16), []
    plain = lambda batch, *inputs: model(*inputs)[: batch.batch_size]  # noqa: E731
    for run in (trim(model), plain):
        weights = batch.w.clone().requires_grad_()
        run(batch, batch.x, batch.edge_index, weights).sum().backward()
        gradients.append(weights.grad.cpu())
    assert gradients[0].any()
    torch.testing.assert_close(*gradients, rtol=0.03, atol=0.03)


def test_the_compiler_is_given_no_search_of_a_view():
    """torch 2.11's Triton kernel for `searchsorted` would read edge_index from its first row."""
    x, edges = torch.randn(4, 2, requires_grad=True), torch.tensor([[3, 0, 1], [0, 0, 2]])
    both_passes = lambda x, e: torch.autograd.grad(sum_rows(x, *e, 3, None, True).sum(), x)  # noqa: E731
    traced = make_fx(both_passes, tracing_mode="fake")(x, edges)
    assert traced.code.count("gpusample.sum_rows") == 2 and "searchsorted" not in traced.code


def test_the_operators_that_the_compiler_sees_run_the_kernels(plug_in_cuda):
    def both_passes(x, edges):
        x = x.detach().requires_grad_()
        weights = edge_dots(x, edges[0], x, edges[1], 2)
        out = sum_rows(x, *edges, 3, weights, True, SumOptions(beside=True))
        return out, *torch.autograd.grad(out.square().sum(), x)

    x, edges = torch.randn(4, 8), torch.tensor([[3, 0, 1], [0, 0, 2]])
    expected = both_passes(x, edges)
    traced, cuda = make_fx(both_passes, tracing_mode="fake")(x, edges), plug_in_cuda()
    found = [own.cpu() for own in traced(x.to(cuda), edges.to(cuda))]
    torch.testing.assert_close(found, list(expected))
