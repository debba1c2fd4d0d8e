"""Sums, means and extremes of neighbors' rows, without a tensor of messages."""

from typing import Any

import torch
from torch import Tensor

from gpusample.nn.edges import Cut, Edges
from gpusample.nn.sums import edge_pieces, sum_rows
from gpusample.nn.values import Unread


def aggregate(x: Tensor | Unread, cut: Cut, how: str, weights: Tensor | None) -> Tensor:
    """`scatter(weights[:, None] * x[sources], targets, dim_size=cut.rows, reduce=how)`."""
    (sources, targets), real = cut.edge_index, None
    if isinstance(x, Unread):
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
    edges: Edges, given: Tensor | None, loop_weight: float, dtype: torch.dtype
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
