"""Sums and means of neighbors' rows, and products by edge, without a tensor of messages.

Each of the two is the other's gradient, so they can be differentiated any number of times.
"""

import functools
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusample.backends.layers import (
    HALF_AND_SINGLE,
    DotJob,
    Layers,
    Own,
    SumJob,
    TorchLayers,
    summing_dtype,
)
from gpusample.backends.select import cuda_backend_for
from gpusample.nn.operators.buffers import Buffers, empty, for_gradient

FLOATS = (*HALF_AND_SINGLE, torch.float64)
_PLAIN = (Tensor, torch.nn.Parameter)


class SumOptions(NamedTuple):
    """The rarer arguments of `sum_rows`."""

    is_sorted: bool = True  # the targets ascend
    shared: bool = False  # each head weighs all of x, so the result is `heads` times as wide
    beside: bool = False  # the result has `x[:rows]` as further columns
    ids: Tensor | None = None  # `x[ids]` is summed, with zeros for -1. It gets no gradient.
    offsets: Tensor | None = None  # of each target's edges, in place of the targets themselves
    # If set, x is the output of a ReLU and a dropout with this scale, whose backward pass leaves
    # its work to this one's. Nothing else may hold x.
    gate_scale: float | None = None
    buffers: Buffers | None = None


_USUAL = SumOptions()


def sum_rows(
    x: Tensor,
    sources: Tensor,
    targets: Tensor,
    rows: int,
    weights: Tensor | None,
    mean: bool,
    options: SumOptions = _USUAL,
) -> Tensor:
    """Return the sum or mean of `weights * x[sources]` for each of `rows` targets.

    `weights` has a number for each edge, or a column for each head. The result has x's dtype.
    """
    if weights is not None:
        weights = (weights[:, None] if weights.dim() == 1 else weights).to(summing_dtype(x.dtype))
    x = x if options.ids is None else x.detach()
    return _Sum.apply(x, weights, sources, targets, rows, mean, options)


def edge_dots(
    x: Tensor, sources: Tensor, y: Tensor, targets: Tensor, heads: int, ids: Tensor | None = None
) -> Tensor:
    """Return `(x[sources] * y[targets]).view(edges, heads, -1).sum(2)`, in at least float32.

    If x is only as wide as one head, all heads share it. `ids` is as in `SumOptions`.
    """
    if x.dtype != y.dtype:
        raise TypeError(f"x and y must have one dtype, but they have {x.dtype} and {y.dtype}")
    return _Dots.apply(x if ids is None else x.detach(), y, sources, targets, heads, ids)


def is_compiling(tensor: Tensor) -> bool:
    """Return whether a tensor is a compiler's stand-in, which has no memory for a kernel."""
    return type(tensor) not in _PLAIN


def readable(tensor: Tensor) -> Tensor:
    """Return the tensor if its memory holds its values in order, and otherwise a copy that does.

    A zero tensor, such as the gradient of `sgn`, has no memory, and a negated view only has a flag.
    """
    if tensor._is_zerotensor() or tensor.is_neg():  # type: ignore[attr-defined]
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.contiguous()


def kernels_for(x: Tensor) -> Any:
    """Return the back end's kernels for rows like x, or None if it has none."""
    if x.is_cuda:
        backend = cuda_backend_for(x.device) if x.dtype in HALF_AND_SINGLE else None
        return backend.layers if backend else None
    return _cpu_layers() if x.is_cpu and x.dtype in FLOATS else None


@functools.cache
def _cpu_layers() -> Layers:
    from gpusample.backends.cpu.layers import CpuLayers

    return CpuLayers()


def _layers(x: Tensor) -> Layers:
    return kernels_for(x) or TorchLayers()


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
        options: SumOptions,
    ) -> Tensor:
        order, offsets = None, options.offsets
        if offsets is None:
            _check_length("targets", targets, sources)
            order, offsets = _grouped(x, targets, rows, options.is_sorted)
        else:
            offsets = offsets.long().contiguous()
        if weights is not None:
            _check_length("weights", weights, sources)
        copies = weights.size(1) if options.shared and weights is not None else 1
        width = x.size(1) * (2 if options.beside else copies)
        own = Own.BESIDE if options.beside else Own.IGNORED
        job = SumJob(x, sources, offsets, x, order, options.ids, weights, mean, own=own)
        if options.beside and rows > job.num_sources:
            raise IndexError(f"{rows} targets need their own rows, but there are {job.num_sources}")
        ctx.x_rows, ctx.mean, ctx.options = x.size(0), mean, options
        ctx.buffers = for_gradient(x, options.buffers)
        reads_x = ctx.needs_input_grad[1] or options.gate_scale is not None
        ctx.save_for_backward(x if reads_x else None, weights, sources, targets, offsets)
        return _summed(job, width, options.buffers)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, sources, targets, offsets = ctx.saved_tensors
        options: SumOptions = ctx.options
        in_one_pass = not (torch.is_grad_enabled() or options.shared)
        width = gradient.size(1) // 2 if options.beside else gradient.size(1)
        of_x = of_weights = None
        of_sums = gradient[:, :width]
        if ctx.mean and (ctx.needs_input_grad[1] or not in_one_pass):
            of_sums = _divided(of_sums, offsets.diff())
        if ctx.needs_input_grad[1]:
            of_weights = edge_dots(x, sources, of_sums, targets, weights.size(1), options.ids)
        if ctx.needs_input_grad[0] and in_one_pass:
            order, by_source = _grouped(gradient, sources, ctx.x_rows, False)
            job = SumJob(gradient, targets, by_source, gradient, order, weights=weights)
            job = job._replace(
                counts=offsets if ctx.mean else None,
                own=Own.ADDED if options.beside else Own.IGNORED,
            )
            if options.gate_scale is not None:
                x = x.contiguous()
                job = job._replace(gate=x, gate_scale=options.gate_scale)
            is_last_use = job.gate is not None and not _graph_is_kept()
            of_x = _summed(job, width, ctx.buffers, x.detach() if is_last_use else None)
        elif ctx.needs_input_grad[0]:
            of_x = _by_source(of_sums, sources, targets, ctx.x_rows, weights, options.shared)
            if options.beside:
                missing = ctx.x_rows - gradient.size(0)
                of_x = of_x + torch.nn.functional.pad(gradient[:, width:], (0, 0, 0, missing))
            if options.gate_scale is not None:
                of_x = of_x.masked_fill(x <= 0, 0) * options.gate_scale
        return of_x, of_weights, None, None, None, None, None


class _Dots(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, y: Tensor, sources: Tensor, targets: Tensor, heads: int, ids: Any
    ) -> Tensor:
        _check_length("targets", targets, sources)
        ctx.save_for_backward(x, y, sources, targets, ids)
        run = torch.ops.gpusample.edge_dots.default if is_compiling(x) else _run_dots
        return run(x, sources, y, targets, heads, ids)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, y, sources, targets, ids = ctx.saved_tensors
        shared, of_x, of_y = x.size(1) < y.size(1), None, None
        if ctx.needs_input_grad[0]:
            of_x = _by_source(y, sources, targets, x.size(0), gradient, shared)
        if ctx.needs_input_grad[1]:
            options = SumOptions(is_sorted=False, shared=shared, ids=ids)
            of_y = sum_rows(x, sources, targets, y.size(0), gradient, False, options)
        return of_x, of_y, None, None, None, None


def _check_length(name: str, values: Tensor, sources: Tensor) -> None:
    """Refuse what would make a kernel read past the end of a tensor."""
    if values.size(0) != sources.size(0):
        raise ValueError(f"there are {sources.size(0)} sources, but {values.size(0)} {name}")


def _by_source(
    y: Tensor, sources: Tensor, targets: Tensor, rows: int, weights: Tensor | None, shared: bool
) -> Tensor:
    """Sum `weights * y[targets]` by source, and if the heads were `shared`, over them too."""
    if shared and weights is not None:  # each head of an edge then counts as an edge
        heads = weights.size(1)
        places = torch.arange(heads, device=targets.device)
        targets = (targets.long()[:, None] * heads + places).flatten()
        sources, weights = sources[:, None].expand(-1, heads).flatten(), weights.flatten()
        y = y.reshape(y.size(0) * heads, y.size(1) // heads)
    return sum_rows(y, targets, sources, rows, weights, False, SumOptions(is_sorted=False))


def _divided(sums: Tensor, counts: Tensor) -> Tensor:
    """Divide each row by its count, in at least float32, since a count may not fit float16."""
    return (sums / counts.clamp(min=1).to(summing_dtype(sums.dtype))[:, None]).to(sums.dtype)


def _graph_is_kept() -> bool:
    """Return whether the backward pass that is running has `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()  # type: ignore[attr-defined]


def _grouped(x: Tensor, keys: Tensor, rows: int, is_sorted: bool) -> tuple[Tensor | None, Tensor]:
    if not is_compiling(keys):  # a model may give its `dim_size` as a NumPy integer
        return _layers(x).group_edges(readable(keys), operator.index(rows), is_sorted)
    order, offsets = torch.ops.gpusample.group_edges.default(keys, rows, is_sorted)
    return None if is_sorted else order, offsets


def _summed(job: SumJob, width: int, buffers: Buffers | None, out: Tensor | None = None) -> Tensor:
    """Run a job into `out`, or into a new tensor of `width` columns."""
    x, rows = job.x, job.offsets.size(0) - 1
    if is_compiling(x) or is_compiling(job.sources):
        tensors = x, job.sources, job.offsets, job.order, job.ids, job.weights, job.counts
        return torch.ops.gpusample.sum_rows.default(*tensors, job.mean, int(job.own), width)
    out = empty(x, (rows, width), buffers) if out is None else out
    if out.numel():
        weights, ids = _readable_or_none(job.weights), _readable_or_none(job.ids)
        x, sources = readable(x), readable(job.sources)
        _layers(x).sum_rows(job._replace(x=x, sources=sources, out=out, weights=weights, ids=ids))
    return out


def _readable_or_none(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else readable(tensor)


def group_edges(keys: Tensor, rows: int, is_sorted: bool) -> tuple[Tensor | None, Tensor]:
    """Return the stable order of some keys, or None if `is_sorted`, and each row's offset."""
    return _grouped(keys.new_empty(0, dtype=torch.float32), keys, rows, is_sorted)


def _run_grouping(keys: Tensor, rows: int, is_sorted: bool) -> tuple[Tensor, Tensor]:
    order, offsets = group_edges(keys, rows, is_sorted)
    return offsets.new_empty(0) if order is None else order, offsets


def _run_sums(x: Tensor, sources: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
    order, ids, weights, counts, mean, own, width = rest
    job = SumJob(x, sources, offsets, x, order, ids, weights, mean, counts, Own(own))
    return _summed(job, width, None)


def _run_dots(
    x: Tensor, sources: Tensor, y: Tensor, targets: Tensor, heads: int, ids: Tensor | None
) -> Tensor:
    out = _dots_for_tracing(x, sources, y, targets, heads, ids)
    if not (out.numel() and y.size(1)):
        return out.zero_()
    x, sources, y, targets = map(readable, (x, sources, y, targets))
    _layers(x).edge_dots(DotJob(x, sources, y, targets, out, _readable_or_none(ids)))
    return out


def _grouping_for_tracing(keys: Tensor, rows: int, is_sorted: bool) -> tuple[Tensor, Tensor]:
    order = keys.new_empty(0 if is_sorted else keys.size(0), dtype=torch.int64)
    return order, order.new_empty(rows + 1)


def _sums_for_tracing(x: Tensor, sources: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
    return x.new_empty((offsets.size(0) - 1, rest[-1]))


def _dots_for_tracing(
    x: Tensor, sources: Tensor, y: Tensor, _: Tensor, heads: int, ids: Any
) -> Tensor:
    return x.new_empty((sources.size(0), heads), dtype=summing_dtype(x.dtype))


def _define(name: str, schema: str, run: Any, for_tracing: Any) -> None:
    torch.library.define(f"gpusample::{name}", schema)
    torch.library.impl(f"gpusample::{name}", "default", run)
    torch.library.register_fake(f"gpusample::{name}", for_tracing)


# As operators, these are single calls to torch.compile, which cannot trace the launch of a kernel.
# The search for offsets is hidden from it too: in torch 2.11, its kernel for a GPU ignores where a
# view begins, and would search the first row of `edge_index` in place of the second.
_define(
    "group_edges",
    "(Tensor keys, SymInt rows, bool is_sorted) -> (Tensor, Tensor)",
    _run_grouping,
    _grouping_for_tracing,
)
_define(
    "sum_rows",
    "(Tensor x, Tensor sources, Tensor offsets, Tensor? order, Tensor? ids, Tensor? weights,"
    " Tensor? counts, bool mean, int own, SymInt width) -> Tensor",
    _run_sums,
    _sums_for_tracing,
)
_define(
    "edge_dots",
    "(Tensor x, Tensor sources, Tensor y, Tensor targets, SymInt heads, Tensor? ids) -> Tensor",
    _run_dots,
    _dots_for_tracing,
)
