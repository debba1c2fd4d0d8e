"""Rules for views, joins and new tensors."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpusample.nn.tracing.calls import Call, is_size, leader, rule, spares_rows
from gpusample.nn.tracing.nodes import Concat, Fill, Node, Regrouped, RowOp, Slice, resized
from gpusample.nn.tracing.tensors import is_dense, is_same_size

# The place of the dimension that each of these views works on, and its default.
_OF_ONE_DIM = {
    **dict.fromkeys(["select", "unfold", "unbind", "narrow"], 1),
    **dict.fromkeys(["chunk", "split", "split_with_sizes", "tensor_split"], 2),
}
_VALUES = {"zeros": 0, "ones": 1, "empty": 0, "full": None}
_FILLS = [form.format(name) for name in _VALUES for form in ("{}", "new_{}", "{}_like")]


@rule("transpose swapaxes swapdims permute movedim moveaxis t T mT detach data", starts=False)
def _view(call: Call) -> Any:
    return call.of_first(is_view=True)


@rule("contiguous", starts=False)
def _contiguous(call: Call) -> Any:
    return call.of_first(is_view=True, may_copy=True, kind="" if call.args[0].axis else "reshape")


@rule(" ".join(_OF_ONE_DIM), starts=False)
def _pieces(call: Call) -> Any:
    x, dim = call.args[0], call.get(_OF_ONE_DIM[call.name], "dim", "dimension", default=0)
    if spares_rows(dim, x):
        return call.of_first(is_view=True)
    if call.name in ("select", "unfold", "unbind"):
        return None
    parts = call.function(_shaped_like(x), *call.real(call.args[1:]), **call.real(call.kwargs))
    if call.name == "narrow":
        start = call.get(2, "start")
        start = start + x.rows if start < 0 else start
        return Slice(call.site, x, start, start + parts.size(dim)) if is_size(start) else None
    if sum(part.size(dim) for part in parts) != x.rows:
        return None
    ends = [sum(part.size(dim) for part in parts[:count]) for count in range(len(parts) + 1)]
    return tuple(Slice(call.site, x, *ends[place : place + 2]) for place in range(len(parts)))


def _shaped_like(node: Node) -> Tensor:
    return torch.empty(node.shape, dtype=node.sample.dtype, device="meta")


@rule("view reshape flatten unflatten squeeze unsqueeze ravel", starts=False)
def _reshape(call: Call) -> Any:
    x = call.args[0]
    out = call.function(_shaped_like(x), *call.args[1:], **call.kwargs)
    return reshaped(call, x, out.shape) if out.dtype == x.sample.dtype else None


def reshaped(call: Call, x: Node, shape: Sequence[int]) -> Node | None:
    """Return a node in another shape, if that has a dimension which can serve as the rows."""
    old = math.prod(x.shape[: x.axis]), math.prod(x.shape[x.axis + 1 :])
    sides = [(math.prod(shape[:axis]), math.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    for axis, new in enumerate(sides):
        if all(map(is_same_size, old, new)):
            compute = functools.partial(_reshape_rows, tuple(shape), x.axis, axis)
            node = RowOp(call.site, compute, [x], compute(x.sample), axis)
            node.is_view, node.row_work = True, 0
            node.may_copy = call.name in ("reshape", "flatten", "ravel")
            node.kind = "reshape" if axis == x.axis == 0 else ""
            return node
    if not math.prod(shape):
        return None
    axes = sorted(range(len(shape)), key=lambda d: (call.context.is_count(shape[d]), shape[d]))
    for axis in reversed(axes):
        new = sides[axis]
        for large, small, rows in ((old, new, x.rows), (new, old, shape[axis])):
            if not (large[0] % small[0] or large[1] % small[1]):
                sizes = large[0] // small[0], rows, large[1] // small[1]
                return Regrouped(call.site, x, shape, axis, sizes)
    return None


def _reshape_rows(shape: Sequence[int], old_axis: int, axis: int, x: Tensor) -> Tensor:
    return x.reshape(resized(shape, axis, x.size(old_axis)))


@rule("expand broadcast_to repeat tile", starts=False)
def _expand(call: Call) -> Any:
    x, function = call.args[0], call.function
    sizes = call.args[1:] if is_size(call.get(1)) else call.get(1, "size", "repeats", "dims")
    if call.name == "tile":
        sizes = (*[1] * (x.ndim - len(sizes)), *sizes)
    axis, is_view = x.axis + len(sizes) - x.ndim, call.name in ("expand", "broadcast_to")
    if len(sizes) < x.ndim or sizes[axis] not in ((-1, x.rows) if is_view else (1,)):
        return None
    sizes = resized(sizes, axis, -1 if is_view else 1)
    return call.row_op(function, (x, sizes), {}, is_view=is_view)


@rule("cat concat concatenate stack hstack vstack")
def _join(call: Call) -> Any:
    parts, dim = call.get(0, "tensors"), call.get(1, "dim", "axis", default=0)
    lead = leader(parts)
    if lead is None or not all(isinstance(part, Node) or is_dense(part) for part in parts):
        return None
    if any(part.ndim != lead.ndim for part in parts) or (call.name == "vstack" and lead.ndim < 2):
        return None
    dim = min(1, lead.ndim - 1) if call.name == "hstack" else dim
    nodes: Any = [call.along(part, lead.axis) for part in parts]
    if call.name == "stack":
        place = dim % (lead.ndim + 1)
        return call.row_op(torch.stack, (nodes, dim), {}, kind="stack", detail=place)
    if spares_rows(dim, lead):
        return call.row_op(torch.cat, (nodes, dim), {})
    return Concat(call.site, nodes)


@rule(" ".join(_FILLS), starts=True)
def _fill(call: Call) -> Any:
    """Put off a new tensor of floats that has a row for each node or edge."""
    name, args, named = call.name, [*call.args], dict(call.kwargs)
    source: Any = args.pop(0) if "_" in name else None
    if name.endswith("_like"):
        shape = source.shape
    elif args and is_size(args[0]):
        shape, args = args, []
    else:
        shape = args.pop(0) if args else named.pop("size")
    kind = name.removeprefix("new_").removesuffix("_like")
    value = _VALUES[kind] if kind != "full" else (args or [named.get("fill_value")])[0]
    if not (named.keys() <= {"dtype", "device", "fill_value"} and isinstance(value, int | float)):
        return None
    if not (source is None or isinstance(source, Node) or is_dense(source)):
        return None
    axes = [dim for dim, size in enumerate(shape) if is_size(size) and call.context.is_count(size)]
    if isinstance(source, Node) and source.ndim == len(shape):
        axes = [source.axis]
    if not (axes and all(map(is_size, shape)) and min(shape) >= 0):
        return None
    if source is None:
        like = call.function((0,), *args, **named)
    else:
        like = getattr(getattr(source, "sample", source), f"new_{kind}")((0,), *args, **named)
    return Fill(call.site, like, shape, axes[0], value) if like.is_floating_point() else None


@rule("fill_ zero_", starts=False)
def _refill(call: Call) -> Any:
    x, value = call.args[0], call.get(1, "value", default=0)
    if x.sample.requires_grad or not isinstance(value, int | float):
        return None
    return Fill(call.site, x.sample, x.shape, x.axis, value)
