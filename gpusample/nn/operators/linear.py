"""A sum of linear maps, which adds each product straight into one result."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gpusample.nn.operators.buffers import SMALLEST, Buffers, empty, for_gradient
from gpusample.nn.operators.sums import is_compiling


def sum_of_linear(
    terms: Sequence[tuple[Tensor, Tensor]],
    bias: Tensor | None,
    dtype: torch.dtype,
    buffers: Buffers | None,
) -> Tensor:
    """Return `bias` plus `F.linear(x, weight)` for each `(x, weight)`, computed in `dtype`.

    An `x` with fewer rows than the first stands for one that goes on with zeros.
    """
    (first, weight), *rest = terms
    rows = first.size(0)
    if is_compiling(first) or rows * weight.size(0) * dtype.itemsize < SMALLEST:
        out = F.linear(first, weight, bias)
        for x, weight in rest:
            part = F.linear(x, weight)
            out = out + (part if x.size(0) == rows else F.pad(part, (0, 0, 0, rows - x.size(0))))
        return out
    tensors = [tensor.to(dtype) for term in terms for tensor in term]
    return _SumOfLinear.apply(buffers, None if bias is None else bias.to(dtype), *tensors)


class _SumOfLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, buffers: Buffers | None, bias: Tensor | None, *tensors: Tensor) -> Tensor:
        inputs, weights = tensors[::2], tensors[1::2]
        out = empty(inputs[0], (inputs[0].size(0), weights[0].size(0)), buffers)
        if bias is None:
            torch.mm(inputs[0], weights[0].T, out=out)
        else:
            torch.addmm(bias, inputs[0], weights[0].T, out=out)
        for x, weight in zip(inputs[1:], weights[1:], strict=True):
            part = out[: x.size(0)]
            torch.addmm(part, x, weight.T, out=part)
        ctx.buffers = [for_gradient(x, buffers) for x in inputs]
        ctx.save_for_backward(*tensors)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tensors, needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        results: list[Tensor | None] = [None] * len(tensors)
        for place, buffers in zip(range(0, len(tensors), 2), ctx.buffers, strict=True):
            x, weight = tensors[place : place + 2]
            part = gradient[: x.size(0)]
            if needed[place] and torch.is_grad_enabled():
                results[place] = part @ weight
            elif needed[place]:
                results[place] = torch.mm(part, weight, out=empty(x, x.shape, buffers))
            if needed[place + 1]:
                results[place + 1] = part.T @ x
        return None, gradient.sum(0) if ctx.needs_input_grad[1] else None, *results
