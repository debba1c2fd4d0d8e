"""Rules for `x[...]` and `x[...] = value`."""

import operator
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from gpusample.nn.tracing.calls import Call, is_size, rule
from gpusample.nn.tracing.nodes import Concat, Constant, Fill, Node, Site, Slice, resized
from gpusample.nn.tracing.rules.edges import gathered, ids_of, lookup, scattered
from gpusample.nn.tracing.rules.rowwise import aligned
from gpusample.nn.tracing.tensors import is_dense

_ALL = slice(None)


def _split(call: Call, x: Node, index: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """Return the part of an index that applies to the rows, and the index without that part."""
    parts = [*index] if type(index) is tuple else [index]
    if not all(map(_has_one_dim, parts)):
        return None
    used = sum(part is not None and part is not ... for part in parts)
    gap = next((place for place, part in enumerate(parts) if part is ...), len(parts))
    parts[gap : gap + 1] = [_ALL] * (x.ndim - used)
    if used > x.ndim or any(part is ... for part in parts):
        return None
    place = [place for place, part in enumerate(parts) if part is not None][x.axis]
    own, parts[place] = parts[place], _ALL
    return own, tuple(call.real(parts))


def _has_one_dim(part: Any) -> bool:
    """Return whether a part of an index is of a known kind, and indexes one dimension at most."""
    if isinstance(part, Node | Tensor):
        return part.ndim == 1 or not _is_mask(part)
    if type(part) is list:
        return all(isinstance(number, Integral) for number in part)
    return part is ... or (_is_basic(part) and type(part) is not bool)


def _is_mask(item: Any) -> bool:
    return getattr(item, "sample", item).dtype in (torch.bool, torch.uint8)


def _is_all(part: Any) -> bool:
    return (
        isinstance(part, slice) and part.start is None and part.stop is None and part.step is None
    )


def _is_basic(part: Any) -> bool:
    if part is None or isinstance(part, slice | torch.SymInt | Integral):
        return True
    return isinstance(part, Tensor) and not part.dim()


def _span(part: slice, rows: int) -> tuple[int, int] | None:
    def end(value: Any, default: int) -> int:
        if value is None:
            return default
        value = value if is_size(value) else operator.index(value)
        value = value + rows if value < 0 else value
        return 0 if value < 0 else rows if value > rows else value

    if part.step not in (None, 1):
        return None
    start, stop = end(part.start, 0), end(part.stop, rows)
    return start, start if stop < start else stop


def _positions(call: Call, part: Any, x: Node) -> Any:
    """Return the ids in a tensor, a list, a mask or a slice with a step."""
    part, device = call.real(part), x.sample.device
    if isinstance(part, slice):
        return torch.arange(x.rows, device=device)[part]
    if isinstance(part, list):
        part = torch.tensor(part, device=device)
    if is_dense(part) and _is_mask(part):
        return call.context.indexes.of_mask(part) if part.shape == (x.rows,) else None
    return ids_of(call, part)


@rule("__getitem__", starts=True)
def _get(call: Call) -> Any:
    x, index = call.args
    if not isinstance(x, Node):
        is_ids = isinstance(index, Node | Tensor)
        return lookup(call, index, lambda ids, x: x[ids], x) if is_ids else None
    if not (split := _split(call, x, index)):
        return None
    own, rest = split
    is_view = all(map(_is_basic, rest))
    if type(x) is Constant and is_view and _is_basic(own):  # a write must reach the real tensor
        return None
    node: Node | None = x
    if isinstance(own, slice) and (span := _span(own, x.rows)):
        node = x if _is_all(own) else Slice(call.site, x, *span)
    elif isinstance(own, Node | Tensor | list):
        node = gathered(call, x, _positions(call, own, x), may_be_negative=True)
        if node and node.ndim != x.ndim:
            return node if all(map(_is_all, rest)) else None
        if node and not is_view:
            return _paired(call, node, rest)
    else:
        return None
    if node is None or (node is not x and all(map(_is_all, rest))):
        return node
    return call.row_op(operator.getitem, (node, rest), {}, is_view=is_view)


def _paired(call: Call, x: Node, index: tuple[Any, ...]) -> Node | None:
    """Return `x[arange(len(x)), columns]`, if the rest of an index is a column for each row."""
    if x.axis or not all(map(_is_all, (index[0], *index[2:]))):
        return None
    columns = ids_of(call, index[1])
    if columns is None or columns.shape != (x.rows,):
        return None

    def pick(rows: Tensor, columns: Tensor) -> Tensor:
        return rows[torch.arange(rows.size(0), device=rows.device), columns]

    return call.row_op(pick, (x, call.along(columns, 0)), {})


@rule("__setitem__ copy_", starts=False)
def _set(call: Call) -> Any:
    x, index, value = call.args if call.name == "__setitem__" else (call.args[0], ..., call.args[1])
    is_tensor = isinstance(value, Node) or is_dense(value)
    if not (is_tensor or isinstance(value, int | float)):
        return None
    if isinstance(index, Node | Tensor) and _is_mask(index) and not (is_tensor and value.ndim):
        return _masked(call, x, index, value)
    if not (split := _split(call, x, index)):
        return None
    own, rest = split
    if _is_all(own):
        return _assigned(call, x, rest, value)
    if isinstance(own, slice) and (span := _span(own, x.rows)):
        middle = _assigned(call, _joined(call.site, _cut(call.site, x, *span)), rest, value)
        ends = _cut(call.site, x, 0, span[0]), _cut(call.site, x, span[1], x.rows)
        return middle and Concat(call.site, [*ends[0], middle, *ends[1]])
    if not isinstance(own, Node | Tensor | list | slice) or not all(map(_is_all, rest)):
        return None
    return _put(call, x, _positions(call, own, x), value, "assign")


@rule("index_put")
def _index_put(call: Call) -> Any:
    x, indices, value = call.args[0], call.get(1, "indices"), call.get(2, "values")
    if not isinstance(x, Node) or len(indices) != 1 or x.axis:
        return None
    how = "sum" if call.get(3, "accumulate") else "assign"
    return _put(call, x, _positions(call, indices[0], x), value, how)


def _put(call: Call, x: Node, ids: Any, value: Any, how: str) -> Node | None:
    if ids is None or ids.dim() != 1:
        return None
    indexes, shape = call.context.indexes, resized(x.shape, x.axis, ids.size(0))
    if not hasattr(value, "shape"):
        value = Fill(call.site, x.sample, shape, x.axis, value)
    elif value.shape != shape:
        value = call.real(value).expand(shape)
    index = indexes.wrapped(indexes.index(ids), x.rows)
    return scattered(call, x, x.axis, index, value, how, how == "sum")


def _masked(call: Call, x: Node, mask: Any, value: Any) -> Node | None:
    """Return `x[mask] = value` for a single number, which needs no list of the mask's places."""
    if mask.shape != x.shape[: mask.ndim]:
        return None
    if mask.ndim < x.ndim:
        shape = (*mask.shape, *[1] * (x.ndim - mask.ndim))
        is_lazy = isinstance(mask, Node)
        mask = call.other(Tensor.reshape, mask, shape) if is_lazy else mask.reshape(shape)
    return None if mask is None else call.other(Tensor.masked_fill, x, mask, value)


def _assigned(call: Call, x: Node, index: tuple[Any, ...], value: Any) -> Node | None:
    """Return a node after an assignment to all of its rows, at the places that an index names."""
    target = call.row_op(operator.getitem, (x, index), {})
    if target is None or getattr(value, "ndim", 0) > target.ndim:
        return None
    both = aligned(call, [target, value])
    if not both or not isinstance(both[0][0], Node) or both[0][0].axis != target.axis:
        return None

    def assign(rows: Tensor, index: Any, value: Any) -> Tensor:
        rows = rows.clone(memory_format=torch.contiguous_format)
        rows[index] = value
        return rows

    return call.row_op(assign, (x, index, both[0][1]), {})


def _cut(site: Site, x: Node, start: int, stop: int) -> list[Node]:
    """Return pieces that make up some rows. Assignments to many slices thus give one flat list."""
    if x.tensor is None and type(x) is Fill:
        shape = resized(x.shape, x.axis, stop - start)
        return [Fill(site, x.sample, shape, x.axis, x.value)]
    is_flat = type(x) is Concat and x.tensor is None and x.site.modes == site.modes
    if not is_flat or any(part.sample.dtype != x.sample.dtype for part in x.inputs):
        return [x if stop - start == x.rows else Slice(site, x, start, stop)]
    pieces, end = [], 0
    for part in x.inputs:
        begin, end = end, end + part.rows
        low, high = max(start - begin, 0), min(stop, end) - begin
        if high > low or (not part.rows and start <= begin <= stop):
            pieces += _cut(site, part, low, max(low, high))
    return pieces or [Slice(site, x, start, stop)]


def _joined(site: Site, pieces: list[Node]) -> Node:
    return pieces[0] if len(pieces) == 1 else Concat(site, pieces)
