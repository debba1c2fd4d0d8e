"""Fused steps and reused buffers change nothing that a user can see."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as gnn

from gpusample import GPUNeighborLoader, trim
from gpusample.nn.operators import buffers, linear
from gpusample.nn.tracing.fusion import dense
from support.trimming import WIDTH as W
from support.trimming import check, one_batch, plain_call, shaken, sparse_graph

KINDS = [gnn.GraphSAGE, gnn.GCN, gnn.GIN, gnn.GAT]


@pytest.fixture(autouse=True)
def every_tensor_counts_as_large(monkeypatch):
    for module in (buffers, linear, dense):
        monkeypatch.setattr(module, "SMALLEST", 1)


def batches(count, **options):
    options = {"batch_size": 8, "seed": 0, "device": "cpu", "defer": "x"} | options
    loader = iter(GPUNeighborLoader(sparse_graph(), [3, 3, 2], **options))
    return [next(loader) for _ in range(count)]


def gradients(model, loss, **options):
    return torch.autograd.grad(loss, [*model.parameters()], **options)


@pytest.mark.parametrize("kind", KINDS)
def test_outputs_and_gradients(kind, device):
    check(shaken(kind(W, 6, 3, 2)).to(device), one_batch(device=device))


@pytest.mark.parametrize("kind", KINDS)
def test_several_forward_passes_before_a_backward_pass_that_is_repeated(kind):
    model, given = shaken(kind(W, 6, 3, 2)), batches(3)
    fast = trim(model)
    outs, expected = [fast(b) for b in given], [plain_call(model, b) for b in given]
    loss, truth = (sum(out.square().sum() for out in own) for own in (outs, expected))
    first = gradients(model, loss, retain_graph=True)
    fast(batches(4)[-1]).sum().backward()  # which takes any buffers that are free
    truth = gradients(model, truth)
    torch.testing.assert_close((outs, first, gradients(model, loss)), (expected, truth, truth))


@pytest.mark.parametrize("kind", KINDS)
def test_second_derivatives(kind):
    model, (batch,), results = shaken(kind(W, 6, 3, 2)), batches(1), []
    for call in (trim(model), lambda b: plain_call(model, b)):
        first = gradients(model, call(batch).square().sum(), create_graph=True)
        results.append(gradients(model, sum(g.square().sum() for g in first)))
    torch.testing.assert_close(*results)


def test_buffers_are_reused_but_not_for_outputs_or_what_a_hook_keeps(monkeypatch):
    model, kept, made = shaken(gnn.GraphSAGE(W, 6, 3)), [], []
    buffer = buffers._Buffer
    monkeypatch.setattr(buffers, "_Buffer", lambda size: made.append(size) or buffer(size))
    fast, (batch, other) = trim(model), batches(2)
    fast(batch).sum().backward()
    count = len(made)
    out = fast(batch)
    out.sum().backward()
    assert 0 < count == len(made)

    with model.convs[0].register_forward_hook(lambda module, inputs, out: kept.append(out)):
        fast(batch).sum().backward()
    fast(other).sum().backward()
    expected = plain_call(model, batch), model.convs[0](batch.x, batch.edge_index)
    torch.testing.assert_close((out, kept[0] + 0), expected)
    assert out.untyped_storage().resizable() and kept[0].untyped_storage().resizable()


def test_threads_that_share_a_trimmed_model():
    model, given = shaken(gnn.GraphSAGE(W, 6, 3)), batches(24)
    fast = trim(model)
    with ThreadPoolExecutor(4) as pool:
        found = [*pool.map(lambda b: gradients(model, fast(b).square().sum()), given)]
    expected = [gradients(model, plain_call(model, b).square().sum()) for b in given]
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_leaves_no_tensor_to_the_garbage_collector(kind):
    fast, (first, second) = trim(shaken(kind(W, 6, 3))), batches(2)
    fast(first).sum().backward()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        fast(second).sum().backward()
        gc.collect()
        assert not [item for item in gc.garbage if type(item) is torch.Tensor]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


class WithMasks(nn.Module):
    """Multiplies by given masks, in place of dropout."""

    def __init__(self, masks):
        super().__init__()
        self.masks = masks

    def forward(self, x):
        mask = self.masks.pop(0)
        return x * F.pad(mask, (0, 0, 0, len(x) - len(mask)))


@pytest.mark.parametrize("kind", KINDS[:3])
def test_gradients_equal_the_plain_models_under_the_same_mask(kind, device, monkeypatch):
    model, batch, masks = shaken(kind(W, 8, 3, 2, dropout=0.25)), one_batch(), []
    reference, activate = copy.deepcopy(model), dense.activate

    def noting(x, relu, rate, options):
        if rate:
            with torch.random.fork_rng(devices=[]):
                ones = torch.ones_like(x, requires_grad=False)
                masks.append(activate(ones, False, rate, dense.ActivationOptions()).cpu().double())
        return activate(x, relu, rate, options)

    monkeypatch.setattr(dense, "activate", noting)
    on_device = batch.clone().apply(torch.Tensor.float, "x").to(device)
    out = trim(model.float().to(device))(on_device)
    assert masks and all(mask.min() == 0 and mask.max() == pytest.approx(4 / 3) for mask in masks)
    reference.dropout = WithMasks(masks)
    expected = plain_call(reference, batch)
    found, truth = (
        gradients(model, out.square().sum()),
        gradients(reference, expected.square().sum()),
    )
    options = {"check_device": False, "check_dtype": False, "rtol": 1e-3, "atol": 1e-3}
    torch.testing.assert_close((out, found), (expected, truth), **options)


@pytest.mark.parametrize("kind", KINDS)
def test_dropout_follows_the_seed_and_is_the_same_on_both_back_ends(kind, cuda):
    model, results = kind(W, 8, 3, 2, dropout=0.5), []
    for device, seed in (("cpu", 0), (cuda, 0), (cuda, 0), ("cpu", 1)):
        batch, fast = (
            one_batch(device=device).apply(torch.Tensor.float, "x"),
            trim(model.to(device)),
        )
        torch.manual_seed(seed)
        out = fast(batch)
        results.append([t.cpu() for t in (out, *gradients(model, out.square().sum()))])
    torch.testing.assert_close(results[0], results[1], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(
        results[1], results[2], rtol=0, atol=0 if kind is not gnn.GAT else 1e-5
    )
    assert not torch.allclose(results[0][0], results[3][0])
    assert not torch.allclose(fast(batch), results[3][0])
