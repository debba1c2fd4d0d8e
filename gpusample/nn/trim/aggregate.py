"""Sums, means and extremes of neighbors' rows, without a tensor of messages.

torch's own gradient of `embedding_bag` is not used. On a GPU, older versions of torch lack it for
bfloat16 weights, and overflow a 32-bit index in it on large inputs.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gpusample.backends.protocol import SUMMED_DTYPES, block_bits
from gpusample.backends.select import cuda_backend_for
from gpusample.nn.tracing.nodes import DeferredInput
from gpusample.nn.trim.layout import BatchEdges, Cut

_MOST_PIECES = 16
_NAME = "gpusample::sum_rows"


def sum_rows(
    x: Tensor, sources: Tensor, targets: Tensor, rows: int, weights: Tensor | None, mean: bool
) -> Tensor:
    """Return the sum or mean of `weights[:, None] * x[sources]` for each of `rows` targets.

    The targets must be sorted and below `rows`, and the weights must have the dtype of `x`.
    """
    return _Sum.apply(x, weights, sources, targets, rows, mean)


def edge_pieces(edges: int, rows: int) -> Iterator[slice]:
    """Cut the edges into a few slices, so that one slice's messages take little memory."""
    step = max(rows, -(-edges // _MOST_PIECES), 1)
    return (slice(begin, begin + step) for begin in range(0, max(edges, 1), step))


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor | None,
        sources: Tensor,
        targets: Tensor,
        rows: int,
        mean: bool,
    ) -> Tensor:
        operator = torch.ops.gpusample.sum_rows.default
        out, offsets = operator(x, sources, targets, rows, weights, mean)
        ctx.x_rows, ctx.mean = x.size(0), mean
        kept = x if ctx.needs_input_grad[1] else None
        ctx.save_for_backward(kept, weights, sources, targets, offsets)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, sources, targets, offsets = ctx.saved_tensors
        if ctx.mean:
            gradient = _divided(gradient, offsets.diff())
        of_x = of_weights = None
        if ctx.needs_input_grad[0]:
            # A radix sort takes half as many passes over 32-bit keys.
            keys = sources.int() if ctx.x_rows < 2**31 - 1 else sources
            keys, order = keys.sort(stable=True)
            moved = None if weights is None else weights[order]
            of_x = sum_rows(gradient, targets[order], keys, ctx.x_rows, moved, False)
        if ctx.needs_input_grad[1]:
            spans = edge_pieces(sources.size(0), gradient.size(0))
            of_weights = torch.cat([(x[sources[s]] * gradient[targets[s]]).sum(1) for s in spans])
        return of_x, of_weights, None, None, None, None


def _divided(sums: Tensor, counts: Tensor) -> Tensor:
    """Divide each row by its count, in at least float32, since a count may not fit float16."""
    exact = torch.promote_types(sums.dtype, torch.float32)
    return (sums / counts.clamp(min=1).to(exact)[:, None]).to(sums.dtype)


def _operator(
    x: Tensor, sources: Tensor, targets: Tensor, rows: int, weights: Tensor | None, mean: bool
) -> tuple[Tensor, Tensor]:
    """Return the sums, and the position at which each target's edges begin.

    The search is hidden from torch.compile too. In torch 2.11, its kernel for a GPU ignores where a
    view begins, and would search the first row of `edge_index` in place of the second.
    """
    numbers = torch.arange(rows + 1, dtype=targets.dtype, device=targets.device)
    offsets = torch.searchsorted(targets.contiguous(), numbers)
    return _compute(x, sources, offsets, weights, mean), offsets


def _compute(
    x: Tensor, sources: Tensor, offsets: Tensor, weights: Tensor | None, mean: bool
) -> Tensor:
    """Sum the edges from `offsets[r]` to `offsets[r + 1]` into row `r`."""
    if not (sources.size(0) and x.size(1)):
        return x.new_zeros((offsets.size(0) - 1, x.size(1)))
    if x.is_cuda and x.dtype in SUMMED_DTYPES and (backend := cuda_backend_for(x.device)):
        return backend.sum_rows(x, sources, offsets, weights, mean)

    x, sources, starts, counts = x.detach(), sources.long(), offsets[:-1], offsets.diff()
    weights = None if weights is None else weights.detach()
    block = 1 << block_bits(sources.size(0))
    if x.is_cpu and counts.max() <= block and (weights is None or not mean):
        mode = "mean" if mean else "sum"
        return F.embedding_bag(sources, x, starts, mode=mode, per_sample_weights=weights)
    # `embedding_bag` gives each bag to one thread, so a hub is summed a block of edges at a time.
    cuts = torch.arange(0, sources.size(0), block, device=x.device)
    bags = torch.cat([starts, cuts]).sort().values
    parts = F.embedding_bag(sources, x, bags, mode="sum", per_sample_weights=weights)
    numbers = torch.arange(bags.size(0), device=x.device)
    parts = parts.to(torch.promote_types(x.dtype, torch.float32))
    out = F.embedding_bag(numbers, parts, torch.searchsorted(bags, starts), mode="sum")
    return (_divided(out, counts) if mean else out).to(x.dtype)


def _output_for_tracing(
    x: Tensor, sources: Tensor, targets: Tensor, rows: int, *_: object
) -> tuple[Tensor, Tensor]:
    return x.new_empty((rows, x.size(1))), x.new_empty((rows + 1,), dtype=torch.int64)


# As an operator, it is one call to torch.compile, which cannot trace the launch of a kernel.
torch.library.define(
    _NAME,
    "(Tensor x, Tensor sources, Tensor targets, SymInt rows, Tensor? weights, bool mean)"
    " -> (Tensor, Tensor)",
)
torch.library.impl(_NAME, "default", _operator)
torch.library.register_fake(_NAME, _output_for_tracing)


def aggregate(x: Tensor | DeferredInput, cut: Cut, how: str, weights: Tensor | None) -> Tensor:
    """`scatter(weights[:, None] * x[sources], targets, dim_size=cut.rows, reduce=how)`."""
    (sources, targets), real = cut.edge_index, None
    if isinstance(x, DeferredInput):
        deferred = x.deferred
        real = None if deferred.real is None else deferred.real[sources]
        assert deferred.table is not None
        x, sources = deferred.table, deferred.index[sources]
    if weights is not None:
        dtype = torch.promote_types(x.dtype, weights.dtype)
        if x.dtype != dtype and x.size(0) > sources.size(0):  # convert no more than is read
            x, sources = x[sources], torch.arange(sources.size(0), device=x.device)
        x, weights = x.to(dtype), weights.reshape(-1).to(dtype)
    if how in ("amax", "amin"):
        assert weights is None
        return _Extreme.apply(x, sources, targets.long(), real, cut.rows, how)
    if real is not None:
        weights = real.to(x.dtype) if weights is None else weights * real
    return sum_rows(x, sources, targets, cut.rows, weights, how == "mean")


class _Extreme(torch.autograd.Function):
    """The maximum or minimum, a piece of the edges at a time.

    `embedding_bag` would drop NaNs, and give a tie's gradient to one source where PyG shares it.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        sources: Tensor,
        targets: Tensor,
        real: Tensor | None,
        rows: int,
        how: str,
    ) -> Tensor:
        out = x.new_full((rows, x.size(1)), -torch.inf if how == "amax" else torch.inf)
        for span in edge_pieces(len(sources), rows):
            messages = x.index_select(0, sources[span])
            if real is not None:
                messages.masked_fill_(~real[span, None], 0)
            out.scatter_reduce_(0, targets[span, None].expand_as(messages), messages, how)
        lonely = torch.ones(rows, dtype=torch.bool, device=x.device).index_fill_(0, targets, False)
        out.masked_fill_(lonely[:, None], 0)
        ctx.save_for_backward(x, sources, targets, out)
        return out.clone() if ctx.needs_input_grad[0] else out  # the layer may write into it

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, sources, targets, out = ctx.saved_tensors
        spans = list(edge_pieces(len(sources), len(out)))

        def won(span: slice) -> Tensor:
            return (x[sources[span]] == out[targets[span]]).to(x.dtype)

        ties = (out == 0).to(x.dtype)  # torch counts the zero that PyG starts from
        for span in spans:
            ties.index_add_(0, targets[span], won(span))
        shares, result = gradient / ties.clamp(min=1), torch.zeros_like(x)
        for span in spans:
            result.index_add_(0, sources[span], won(span) * shares[targets[span]])
        return result, None, None, None, None, None


def gcn_weights(
    edges: BatchEdges, given: Tensor | None, loop_weight: float, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    """What `gcn_norm` gives each edge and each node's self-loop, in shapes that are known ahead.

    A loop that is among the edges gets 0 there, and lends its weight to the node's own.
    """
    key = None if given is None else id(given), loop_weight, dtype, torch.is_grad_enabled()
    if key not in edges.memo:
        (sources, targets), count = edges.edge_index, edges.sizes[1]
        weights = torch.ones_like(sources, dtype=dtype) if given is None else given.reshape(-1)
        loops = weights.new_full((count + 1,), loop_weight)
        if loop_weight:
            own = sources == targets
            if given is not None:
                loops = loops.index_put((sources.masked_fill(~own, count),), weights)
            weights = weights.masked_fill(own, 0)
        loops = loops[:count]
        scales = loops.index_add(0, targets, weights).pow(-0.5)
        scales = scales.masked_fill(scales == torch.inf, 0)
        weights = scales.index_select(0, sources) * weights * scales.index_select(0, targets)
        kept = () if given is None else (given,)  # so that its id stays its own
        edges.memo[key] = weights, scales * loops * scales, *kept
    return edges.memo[key][:2]
