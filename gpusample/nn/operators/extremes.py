"""The maximum or minimum of neighbors' rows, with the gradient that each library gives a tie."""

from typing import Any

import torch
from torch import Tensor

from gpusample.backends.layers import edge_pieces, source_rows


def extreme_rows(
    x: Tensor, sources: Tensor, targets: Tensor, rows: int, how: str, ids: Tensor | None = None
) -> Tensor:
    """Return PyG's `scatter(x[sources], targets, reduce=how)`, a slice of the edges at a time.

    `how` is "amax" or "amin". Ties share the gradient, and a target without edges gets 0.
    `ids` is as in `SumOptions`.
    """
    x = x if ids is None else x.detach()
    return _Extreme.apply(x, sources, targets.long(), rows, how, ids)


def first_extreme(messages: Tensor, targets: Tensor, rows: int, how: str) -> Tensor:
    """Return each target's extreme message, or 0. The first of a tie gets all of the gradient.

    That is what torch-scatter, torch-sparse and `torch.sparse.mm` do.
    """
    if messages.numel() and (own := getattr(torch.ops.torch_scatter, f"scatter_{how[1:]}", None)):
        return own(messages.contiguous(), targets.long(), 0, None, rows)[0]  # in a single pass
    count, tail = messages.size(0), messages.shape[1:]
    index = targets.long().view(-1, *[1] * len(tail)).expand_as(messages)
    values = messages.detach()
    best = values.new_zeros((rows, *tail)).scatter_reduce_(
        0, index, values, how, include_self=False
    )
    positions = torch.arange(count, device=index.device).view(-1, *[1] * len(tail))
    has_won = (values == best.gather(0, index)) | values.isnan()
    winners = index.new_full((rows, *tail), count)
    winners.scatter_reduce_(0, index, positions.where(has_won, count), "amin")
    return torch.cat([messages, messages.new_zeros((1, *tail))]).gather(0, winners)


class _Extreme(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, sources: Tensor, targets: Tensor, rows: int, how: str, ids: Any
    ) -> Tensor:
        out = x.new_full((rows, x.size(1)), -torch.inf if how == "amax" else torch.inf)
        for span in edge_pieces(len(sources), rows):
            messages = source_rows(x, ids, sources[span], x.size(1))
            out.scatter_reduce_(0, targets[span, None].expand_as(messages), messages, how)
        lonely = torch.ones(rows, dtype=torch.bool, device=x.device).index_fill_(0, targets, False)
        out.masked_fill_(lonely[:, None], 0)
        ctx.save_for_backward(x, sources, targets, out)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, sources, targets, out = ctx.saved_tensors
        spans = edge_pieces(len(sources), len(out))

        def won(span: slice) -> Tensor:
            return (x[sources[span]] == out[targets[span]]).to(x.dtype)

        ties = (out == 0).to(x.dtype)  # torch counts the zero that PyG starts from
        for span in spans:
            ties.index_add_(0, targets[span], won(span))
        shares, result = gradient / ties.clamp(min=1), torch.zeros_like(x)
        for span in spans:
            result.index_add_(0, sources[span], won(span) * shares[targets[span]])
        return result, None, None, None, None, None
