"""ReLU and dropout in one pass: their values and gradients, and the statistics of the mask."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from benchmarks.harness.train_steps import captured
from gpusample.nn.operators import activation
from gpusample.nn.operators.activation import ActivationOptions, activate, has_kernel

DTYPES = torch.float32, torch.bfloat16, torch.float16
USUAL = ActivationOptions()
STRETCH = 2**16  # elements that share a key
ROWS, WIDTH = 4096, 256


def kept(shape, rate, device="cpu", seed=None, dtype=torch.float32):
    if seed is not None:
        torch.manual_seed(seed)
    return activate(torch.ones(shape, dtype=dtype, device=device), False, rate, USUAL).cpu() != 0


def assert_fits(counts, expected, freedom):
    """Fail if chi-square is one that true chance exceeds less than once in a million times."""
    half = ((counts - expected).square() / expected).sum() / 2
    assert torch.special.gammaincc(half.new_tensor(freedom / 2), half) > 1e-6


def assert_independent(masks, rate):
    """Compare how often each pattern of several masks occurs with the product of its chances."""
    patterns = sum(mask.flatten().long() << place for place, mask in enumerate(masks))
    counts = torch.bincount(patterns, minlength=2 ** len(masks)).double()
    ones = torch.tensor([pattern.bit_count() for pattern in range(len(counts))]).double()
    expected = len(patterns) * (1 - rate) ** ones * rate ** (len(masks) - ones)
    assert_fits(counts, expected, len(counts) - 1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("relu", "rate"), [(True, 0.0), (True, 0.5), (False, 0.3)])
def test_values_and_gradients_equal_torch_s_under_the_same_mask(device, dtype, relu, rate):
    for shape, in_place in (((5, 7), False), ((6, 8), True), ((0, 4), False)):
        x, upstream = torch.randn(2, *shape).to(dtype)
        factors = kept(shape, rate, seed=1) / (1 - rate)
        plain, leaf = x.clone().requires_grad_(), x.to(device).requires_grad_()
        expected = ((plain.relu() if relu else plain) * factors).to(dtype)
        torch.manual_seed(1)
        given = leaf.clone()
        out = activate(given, relu, rate, ActivationOptions(in_place))
        assert (out is given) == in_place and (in_place or torch.equal(given.cpu(), x))
        torch.testing.assert_close(out.cpu(), expected)
        (gradient,) = torch.autograd.grad(out, leaf, upstream.to(device))
        torch.testing.assert_close(gradient.cpu(), *torch.autograd.grad(expected, plain, upstream))


def test_nan_and_infinity_spread_as_in_torch(device):
    x = torch.tensor([torch.nan, torch.inf, -torch.inf, -1.0, 0.0]).repeat(8)
    factors = 2.0 * kept(x.shape, 0.5, seed=1)
    torch.manual_seed(1)
    found = activate(x.to(device), True, 0.5, USUAL).cpu()
    torch.testing.assert_close(found, x.relu() * factors, equal_nan=True)


def test_a_view_at_an_odd_address_or_with_strides_gets_the_same_mask(device):
    memory, factors = torch.randn(41, device=device), 2.0 * kept((5, 8), 0.5, seed=1)
    for x in (memory[1:].view(5, 8), memory[:40].view(8, 5).t()):
        expected = x.cpu().relu() * factors
        torch.manual_seed(1)
        assert torch.equal(activate(x, True, 0.5, ActivationOptions(True)).cpu(), expected)


@pytest.mark.parametrize("relu", [False, True])
def test_second_derivatives_equal_torch_s(device, relu):
    x, factors = torch.randn(6, 4), 2.0 * kept((6, 4), 0.5, seed=1)
    leaf = x.to(device).requires_grad_()
    torch.manual_seed(1)
    out = activate(leaf, relu, 0.5, USUAL)
    (first,) = torch.autograd.grad(out.pow(3).sum(), leaf, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), leaf)
    torch.testing.assert_close(second.cpu(), 6 * factors**3 * (x.relu() if relu else x))


def test_a_checkpoint_draws_the_same_mask_again():
    x = torch.ones(200, requires_grad=True)
    out = checkpoint(activate, x, True, 0.5, USUAL, use_reentrant=False)
    kept(1, 0.5)
    out.sum().backward()
    assert torch.equal(x.grad, out) and 50 < out.count_nonzero() < 150


def test_only_floats_on_a_device_with_kernels_are_taken(device):
    assert has_kernel(torch.ones(1, device=device))
    assert has_kernel(torch.ones(1, device=device).double()) == (device.type == "cpu")
    assert not has_kernel(torch.ones(1, device=device).long())
    assert not has_kernel(torch.ones(1, device="meta"))


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.9, 0.999])
def test_the_rate_holds_overall_and_in_each_row_and_column(rate):
    mask = kept((ROWS, WIDTH), rate)
    assert_independent([mask], rate)
    for dim in (0, 1) if 0.01 < rate < 0.99 else ():
        counts = torch.stack([mask.sum(dim), (~mask).sum(dim)], 1).double()
        assert_fits(counts, mask.size(dim) * torch.tensor([1 - rate, rate]), len(counts))


@pytest.mark.parametrize("rate", [0.2, 0.5])
@pytest.mark.parametrize("distance", [1, 2, 4, 32, WIDTH, 4096, STRETCH // 2, STRETCH])
def test_neighbors_and_rows_are_dropped_independently(rate, distance):
    assert_independent(kept((ROWS * WIDTH // 4 // distance, 4, distance), rate).unbind(1), rate)


def test_steps_and_seeds_are_independent():
    assert_independent([kept(2 * STRETCH, 0.3) for _ in range(5)], 0.3)
    assert_independent([kept(2 * STRETCH, 0.3, seed=seed) for seed in range(5)], 0.3)


def test_ranks_with_one_seed_are_independent(monkeypatch):
    masks = []
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    for rank in range(4):
        monkeypatch.setattr(dist, "get_rank", lambda rank=rank: rank)
        masks.append(kept(2 * STRETCH, 0.3, seed=1))
    assert_independent(masks, 0.3)


def test_a_seed_repeats_the_masks_and_relu_alone_draws_nothing(device):
    first = [kept(100, 0.5, device, seed) for seed in (1, None)]
    assert torch.equal(kept(100, 0.5, device, seed=1), first[0])
    activate(torch.ones(4, device=device), True, 0.0, USUAL)
    assert torch.equal(kept(100, 0.5, device), first[1]) and not torch.equal(*first)


@pytest.mark.parametrize("size", [STRETCH + 1001, 2 * STRETCH + 4], ids=["singly", "in fours"])
def test_both_back_ends_drop_the_same_elements(plug_in_cuda, size):
    expected = kept(size, 0.3, seed=1)
    for dtype in (*DTYPES, torch.float64):
        assert torch.equal(kept(size, 0.3, seed=1, dtype=dtype), expected)
    assert torch.equal(kept(size, 0.3, plug_in_cuda(), seed=1), expected)


def test_each_replay_of_a_graph_draws_a_new_mask_for_both_passes(cuda, request, monkeypatch):
    x, outputs = torch.ones(4096, device=cuda, requires_grad=True), []

    def work():
        out = activate(x, False, 0.5, USUAL)
        outputs[:] = out.detach(), *torch.autograd.grad(out.sum(), x)

    if request.node.get_closest_marker("real_gpu"):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()
        torch.cuda.synchronize()
        replay = captured(work, stream)
    else:  # a replay runs the same launches, with the same values from the host
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        monkeypatch.setattr(activation, "_draw_key", lambda: 2**64 - 1)
        replay = work
    masks = []
    for _ in range(4):
        replay()
        assert torch.equal(*outputs)
        masks.append(outputs[0].cpu() != 0)
    assert_independent(masks, 0.5)
