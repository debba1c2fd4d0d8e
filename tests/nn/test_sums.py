"""The sums of neighbors' rows and their gradients, against a scatter of messages in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric import nn as gnn

from gpusample import trim
from gpusample.nn.trim import aggregate
from gpusample.nn.operators.sums import sum_rows
from support.graphs import random_graph
from support.trimming import WIDTH, one_batch

DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64


def scattered(x, sources, targets, rows, weights, mean):
    messages = x[sources] if weights is None else x[sources] * weights[:, None]
    out = x.new_zeros(rows, x.size(1)).index_add(0, targets, messages)
    return out / torch.bincount(targets, minlength=rows).clamp(min=1)[:, None] if mean else out


def results(function, x, sources, targets, rows, weights, mean):
    """The output, and the gradients of `x` and any weights."""
    leaves = [t.detach().requires_grad_() for t in (x, weights) if t is not None]
    out = function(leaves[0], sources, targets, rows, None if weights is None else leaves[1], mean)
    upstream = torch.arange(out.numel(), device=out.device).view(out.shape) % 3 - 1
    gradients = torch.autograd.grad(out, leaves, upstream.to(out.dtype))
    return [t.detach().cpu().double() for t in (out, *gradients)]


def compare(device, degrees, width, dtype, weighted, mean, ids=torch.int64, count=7):
    targets = torch.arange(len(degrees)).repeat_interleave(torch.tensor(degrees, dtype=torch.int64))
    sources, x = torch.randint(count, targets.shape), torch.randn(count, width).to(dtype)
    weights = torch.rand(len(targets)).to(dtype) if weighted else None
    exact = x.double(), sources, targets, len(degrees), weights.double() if weighted else None
    edges = sources.to(device, ids), targets.to(device, ids), len(degrees)
    found = results(sum_rows, x.to(device), *edges, weights.to(device) if weighted else None, mean)
    for one, other in zip(found, results(scattered, *exact, mean), strict=True):
        scale = max(1.0, float(other.abs().max())) if other.numel() else 1.0
        torch.testing.assert_close(one, other, rtol=0, atol=8 * torch.finfo(dtype).eps * scale)


def test_a_small_case_by_eye(device):
    x = torch.tensor([[1.0, 10], [2, 20], [4, 40]], device=device)
    edges = torch.tensor([[0, 2, 1, 1], [0, 0, 2, 2]], device=device)
    weights = torch.tensor([1, 0.5, 2, 1], device=device)
    assert sum_rows(x, *edges, 4, None, False).tolist() == [[5, 50], [0, 0], [4, 40], [0, 0]]
    assert sum_rows(x, *edges, 3, weights, True).tolist() == [[1.5, 15], [0, 0], [3, 30]]


@given(
    degrees=st.lists(st.sampled_from([0, 1, 3, 5, 63, 64, 65, 200]), max_size=6),
    width=st.sampled_from([0, 1, 3, 4, 12]),
    dtype=st.sampled_from(DTYPES),
    weighted=st.booleans(),
    mean=st.booleans(),
    ids=st.sampled_from([torch.int32, torch.int64]),
)
def test_sums_and_gradients_equal_a_scatter(device, degrees, width, dtype, weighted, mean, ids):
    compare(device, degrees, width, dtype, weighted, mean, ids)


@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_a_gpu_without_cupy_gives_the_same(cuda, monkeypatch, dtype):
    monkeypatch.setattr(aggregate, "cuda_backend_for", lambda device: None)
    compare(cuda, [3, 0, 700, 64, 0], 4, dtype, weighted=True, mean=True)


def test_a_compiler_that_fails_leaves_the_sums_to_torch(virtual_gpu):
    gpu = virtual_gpu()
    gpu.break_compiler(RuntimeError("no NVRTC"))
    compare("cuda", [3, 0, 200], 4, torch.float32, weighted=False, mean=False)
    assert not gpu.stats.launches


def test_rows_at_an_odd_address_or_with_strides(device):
    memory, edges = torch.randn(41, device=device), torch.tensor([[4, 1, 2], [0, 0, 1]]).to(device)
    for x in (memory[1:].view(5, 8), memory[:40].view(8, 5).t()):
        expected = scattered(x, *edges, 2, None, False)
        torch.testing.assert_close(sum_rows(x, *edges, 2, None, False).cpu(), expected.cpu())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_precision_number_is_read_and_rounded_as_by_torch(cuda, dtype):
    """The mean of two neighboring numbers is a tie, and their sum may overflow."""
    x = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(dtype)
    if dtype == torch.bfloat16:  # the kernels flush float32's subnormal numbers to zero
        x = x.masked_fill(x.abs() < 2 * torch.finfo(dtype).tiny, 0)
    x, edges = torch.stack([x, x.roll(1)]), torch.tensor([[0, 0, 1], [0, 1, 1]])
    for mean in (False, True):
        expected = scattered(x.float(), *edges, 2, None, mean).to(dtype)
        found = sum_rows(x.to(cuda), *edges.to(cuda), 2, None, mean).cpu()
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_a_hub_of_more_edges_than_float16_can_count(device):
    x = torch.full((2, 1), 2.0, dtype=torch.float16, device=device, requires_grad=True)
    sources = torch.arange(70_000, device=device) % 2
    out = sum_rows(x, sources, torch.zeros_like(sources), 1, None, True)
    out.backward(torch.full_like(out, 1000))
    assert out.item() == 2 and x.grad.flatten().tolist() == pytest.approx([500, 500], rel=2e-3)


def test_second_derivatives():
    x, weights = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ((4, 2), (5,)))
    edges = torch.tensor([[3, 0, 3, 1, 1], [0, 0, 2, 2, 2]])
    assert torch.autograd.gradgradcheck(lambda x, w: sum_rows(x, *edges, 3, w, True), (x, weights))


@pytest.mark.parametrize("hub", ["target", "source"])
def test_no_thread_sums_a_whole_hub(virtual_gpu, hub):
    gpu, count = virtual_gpu(), 2**15
    x = torch.ones(count, 4, device="cuda", requires_grad=True)
    spread = torch.arange(count, device="cuda")
    edges = (spread, spread * 0) if hub == "target" else (spread * 0, spread)
    sum_rows(x, *edges, count, None, False).sum().backward()
    assert x.grad.sum() == 4 * count and gpu.stats.launches["sum_rows"] == 2
    assert max(traffic.longest_thread for traffic in gpu.stats.traffic.values()) < count / 4


def test_a_source_outside_the_rows_stops_the_kernel(virtual_gpu):
    virtual_gpu()
    edges = torch.tensor([[0, 3], [0, 0]], device="cuda")
    with pytest.raises(Exception, match="trap"):
        sum_rows(torch.ones(3, 4, device="cuda"), *edges, 1, None, False)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(op.name())
        return op(*args, **(kwargs or {}))


def test_learned_bfloat16_weights_train_without_the_gradient_of_embedding_bag(device):
    """On a GPU, torch 2.11 has no kernel for it, and older versions overflow in it."""
    batch = one_batch(random_graph(400, 1600), device=device).apply(torch.Tensor.bfloat16, "x", "w")
    model, gradients = gnn.GraphConv(WIDTH, 8).to(device, torch.bfloat16), []
    plain = lambda batch, *inputs: model(*inputs)[: batch.batch_size]  # noqa: E731
    for run in (trim(model), plain):
        weights = batch.w.clone().requires_grad_()
        with Operators() as operators:
            run(batch, batch.x, batch.edge_index, weights).sum().backward()
        assert not [name for name in operators.names if "embedding_bag" in name and "back" in name]
        gradients.append(weights.grad.cpu())
    assert gradients[0].any()
    torch.testing.assert_close(*gradients, rtol=0.03, atol=0.03)


def test_the_compiler_is_given_no_search_of_a_view():
    """torch 2.11's Triton kernel for `searchsorted` would read edge_index from its first row."""
    x, edges = torch.randn(4, 2, requires_grad=True), torch.tensor([[3, 0, 1], [0, 0, 2]])
    both_passes = lambda x, e: torch.autograd.grad(sum_rows(x, *e, 3, None, True).sum(), x)  # noqa: E731
    traced = make_fx(both_passes, tracing_mode="fake")(x, edges)
    assert traced.code.count("gpusample.sum_rows") == 2 and "searchsorted" not in traced.code
