"""Compares a trimmed model with the plain one, which is the truth."""

import copy
import re
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gpusample import GPUNeighborLoader, trim
from support.graphs import random_graph, random_hetero

WIDTH = 4


def sparse_graph(nodes=400, edges=1600):
    """In float64, with self-loops, repeated edges and nodes that have no in-edges."""
    data = random_graph(nodes, edges)
    generator = torch.Generator().manual_seed(1)
    data.edge_index[1] = torch.randint(nodes - 20, (edges,), generator=generator)
    data.edge_index[:, :6] = torch.tensor([[0, 3, 1, 1, 3, 9], [0, 3, 2, 2, 0, 0]])
    data.edge_weight, data.edge_type = data.w + 0.1, data.stamp % 2
    del data.w, data.stamp, data.time
    return data.apply(lambda t: t.double() if t.is_floating_point() else t)


def typed_graph():
    data = random_hetero()
    data["venue"].x = torch.randn(5, WIDTH, generator=torch.Generator().manual_seed(1))
    data["paper", "in", "venue"].edge_index = data["hosts"].edge_index.flip(0)
    return data.apply(lambda t: t.double() if t.is_floating_point() else t)


def one_batch(data=None, fanouts=(3, 3, 2), seeds=(0, 3, 2, 399, 50, 7), **options):
    options = {"device": "cpu", "batch_size": 6, "seed": 0} | options
    data = sparse_graph() if data is None else data
    return next(iter(GPUNeighborLoader(data, list(fanouts), seeds_of(seeds), **options)))


def seeds_of(seeds):
    return seeds if isinstance(seeds[0], str) else torch.tensor(seeds)


def shaken(model):
    """In float64, with no parameter at its initial 0 or 1."""
    for parameter in model.double().parameters():
        if not torch.nn.parameter.is_lazy(parameter):
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def plain_call(model, batch):
    return model(batch.x, batch.edge_index)[: batch.batch_size]


def outcome(model, batch, run):
    """The output, the buffers after it, and the gradients of the parameters and the batch."""
    batch = with_leaves(batch)
    out = run(batch)
    floats = [t for store in batch.stores for t in store.values() if torch.is_tensor(t)]
    inputs = [t for t in (*model.parameters(), *floats) if t.requires_grad]
    parts = [t for t in tree_leaves(out) if torch.is_tensor(t) and t.requires_grad]
    loss = sum((t + 1).square().sum() for t in parts)
    gradients = torch.autograd.grad(loss, inputs, allow_unused=True) if parts else ()
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, (out, [*model.buffers()], gradients))


def with_leaves(batch):
    """A shallow copy whose floats are fresh leaves."""
    fresh = lambda t: t.detach().clone().requires_grad_() if t.is_floating_point() else t  # noqa: E731
    return copy.copy(batch).apply(fresh)


def check(model, batch, plain=plain_call, fast=lambda fast, batch: fast(batch), warns=False):
    """Asserts that both ways give the same, and returns the trimmed model."""
    reference, trimmed = copy.deepcopy(model), trim(model)
    expected = outcome(reference, batch, lambda batch: plain(reference, batch))
    with warnings.catch_warnings():
        if not warns:
            warnings.filterwarnings("error", "trim cannot")
        found = outcome(model, batch, lambda batch: fast(trimmed, batch))
    torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-8, equal_nan=True)
    return trimmed


def check_twice(model, batch, plain=plain_call):
    """Check a second call too, since the first one leaves out the stand-ins for PyG's layers."""
    trimmed = check(model, batch, plain)
    reference, first_rows = copy.deepcopy(model), rows(trimmed)
    expected = outcome(reference, batch, lambda batch: plain(reference, batch))
    found = outcome(model, batch, trimmed)
    torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-8, equal_nan=True)
    assert rows(trimmed) == first_rows
    return trimmed


def rows(trimmed):
    """What `describe` gives as each layer's rows: a number, or None for a layer that ran whole."""
    lines = trimmed.describe().splitlines()[1:]
    lines = [line for line in lines if "  " in line]
    counts = [None if "whole:" in line else re.search(r"([\d,]+) of", line) for line in lines]
    return [count and int(count[1].replace(",", "")) for count in counts]


def share(trimmed):
    """Return the share of the plain model's work that `describe` gives."""
    return float(re.search(r"trim did ([\d.]+)%", trimmed.describe())[1]) / 100


def levels(batch, layers):
    """Return the rows that so many layers need, by the batch's own counts."""
    return [sum(batch.num_sampled_nodes[:depth]) for depth in range(layers, 0, -1)]


class Shapes(TorchDispatchMode):
    """Notes the shape of each tensor that an operator makes."""

    def __init__(self):
        super().__init__()
        self.made = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        if torch.is_tensor(out) and not op.is_view:
            self.made.add(tuple(out.shape))
        return out
