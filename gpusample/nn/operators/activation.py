"""ReLU and dropout in one pass over memory, with no stored mask."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusample.backends.layers import ActivationJob
from gpusample.core.random import derive
from gpusample.nn.operators.buffers import Buffers, empty, for_gradient
from gpusample.nn.operators.sums import is_compiling, kernels_for, readable


class ActivationOptions(NamedTuple):
    """What `activate` may assume about its input and its output."""

    in_place: bool = False  # nothing else holds the input
    gated: bool = False  # the output's only reader does the backward pass: see `SumOptions`
    buffers: Buffers | None = None


def has_kernel(x: Tensor) -> bool:
    """Return whether `activate` can take a tensor."""
    return not is_compiling(x) and kernels_for(x) is not None


def dropout_scale(rate: float) -> float:
    return 1 / (1 - rate)


def activate(x: Tensor, relu: bool, rate: float, options: ActivationOptions) -> Tensor:
    """Return `dropout(x.relu(), rate)`, or without `relu` only the dropout. `rate` is below 1."""
    job = ActivationJob(x, x, relu, dropout_scale(rate), min(round(rate * 2**32), 2**32 - 1))
    if rate:
        job = job._replace(key=_draw_key())
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            job = job._replace(device_key=x.new_empty(1, dtype=torch.int64).random_())
    return _Activate.apply(x, job._replace(x=None, out=None), options)  # type: ignore[arg-type]


def _draw_key() -> int:
    """Draw from the host's generator, so that a seed gives the same mask on every device.

    Ranks that were given the same seed still get different masks.
    """
    is_ranked = torch.distributed.is_available() and torch.distributed.is_initialized()
    drawn = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
    return derive(drawn, torch.distributed.get_rank() if is_ranked else 0)


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, job: ActivationJob, options: ActivationOptions) -> Tensor:
        ctx.job, ctx.gated, ctx.buffers = job, options.gated, for_gradient(x, options.buffers)
        values = readable(x)
        if options.in_place and values is x:
            ctx.mark_dirty(x)
            out = x
        else:
            out = empty(x, x.shape, options.buffers)
        kernels_for(x).activate(job._replace(x=values, out=out))
        if job.relu and not options.gated:
            ctx.save_for_backward(out)  # where that is 0, so is the gradient
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        job: ActivationJob = ctx.job
        if ctx.gated:
            return gradient, None, None
        if not job.relu:  # the same key drops the same elements
            return (
                _Activate.apply(gradient, job, ActivationOptions(buffers=ctx.buffers)),
                None,
                None,
            )
        (out,) = ctx.saved_tensors
        if torch.is_grad_enabled():
            return gradient.masked_fill(out <= 0, 0) * job.scale, None, None
        result = empty(out, out.shape, ctx.buffers)
        gated = ActivationJob(readable(gradient), result, scale=job.scale, gate=out)
        kernels_for(out).activate(gated)
        return result, None, None
