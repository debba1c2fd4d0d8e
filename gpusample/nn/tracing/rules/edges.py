"""Rules for gathers, scatters, segment reductions and sparse products, which pass messages."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric import Index as GeometricIndex

from gpusample.nn.tracing.calls import Call, rule, spares_rows
from gpusample.nn.tracing.indexes import ID_DTYPES, Index
from gpusample.nn.tracing.nodes import Fill, Gather, Node, Scatter, Whole, resized
from gpusample.nn.tracing.rules.shapes import reshaped
from gpusample.nn.tracing.tensors import is_dense, is_on_host, is_same_size

# torch-scatter, torch-sparse and sparse products give all of a tie's gradient to its first winner.
_REDUCTIONS = {
    "sum": "sum",
    "add": "sum",
    "mean": "mean",
    **dict.fromkeys(["max", "amax"], "first_amax"),
    **dict.fromkeys(["min", "amin"], "first_amin"),
}


def ids_of(call: Call, item: Any) -> Tensor | None:
    """Return an argument as a plain tensor, if it holds ids."""
    item = call.real(item)
    item = item.as_tensor() if isinstance(item, GeometricIndex) else item
    return item if is_dense(item) and item.dtype in ID_DTYPES else None


def _vector(call: Call, item: Any, shape: Any, dim: int) -> Index | None:
    """Return the ids of an index that has been broadcast from one dimension to a shape."""
    ids = ids_of(call, item)
    if ids is None or (shape is not None and ids.shape != shape):
        return None
    for other in reversed(range(ids.dim())):
        if other != dim:
            if not (is_same_size(ids.stride(other), 0) or ids.size(other) == 1):
                return None
            ids = ids.select(other, 0)
    return call.context.indexes.index(ids) if ids.dim() == 1 else None


def lookup(call: Call, ids: Any, function: Any, table: Any) -> Any:
    """Return `function(ids, table)` as row-wise in the ids, if each node or edge has one."""
    if not isinstance(ids, Node):
        is_vector = is_dense(ids) and ids.dim() and call.context.is_count(ids.size(0))
        if not (is_vector and is_dense(table) and table.is_floating_point() and table.dim() > 1):
            return None
        ids = call.along(ids, 0)
    if ids.sample.dtype not in ID_DTYPES:
        return None
    return call.row_op(function, (ids, call.real(table)), {})


@rule("index_select", starts=True)
def _index_select(call: Call) -> Any:
    x, dim, index = call.args[0], call.get(1, "dim"), call.get(2, "index")
    if not isinstance(x, Node):
        is_table = dim in (0, -x.dim()) and index.ndim == 1
        return lookup(call, index, lambda ids, x: x.index_select(0, ids), x) if is_table else None
    if spares_rows(dim, x):
        return call.of_first()
    found = _vector(call, index, None, 0) if index.ndim == 1 else None
    return found and Gather(call.site, x, found)


@rule("embedding", starts=True)
def _embedding(call: Call) -> Any:
    # These options make the table, or what an optimizer does with it, depend on all the ids.
    options = [call.kwargs.get(key) for key in ("max_norm", "scale_grad_by_freq", "sparse")]
    if call.function is not F.embedding or any(options) or len(call.args) != 2:
        return None
    ids, table = call.args
    if isinstance(table, Node) and not table.whole and call.kwargs.get("padding_idx") is None:
        return gathered(call, table, ids) if not table.axis else None
    return lookup(call, ids, functools.partial(F.embedding, **call.kwargs), call.real(table))


def gathered(call: Call, x: Node, item: Any, may_be_negative: bool = False) -> Node | None:
    """Return the rows of a node that ids of any shape name."""
    ids, indexes = ids_of(call, item), call.context.indexes
    if ids is None or not ids.dim():
        return None
    index = indexes.index(ids if ids.dim() == 1 else ids.reshape(-1))
    node = Gather(call.site, x, indexes.wrapped(index, x.rows) if may_be_negative else index)
    if ids.dim() == 1:
        return node
    return reshaped(call, node, (*x.shape[: x.axis], *ids.shape, *x.shape[x.axis + 1 :]))


@rule("gather take_along_dim")
def _gather(call: Call) -> Any:
    places = (1, 2) if call.name == "gather" else (2, 1)
    x, dim = call.args[0], call.get(places[0], "dim")
    index = call.get(places[1], "index", "indices")
    if not isinstance(x, Node) or type(dim) is not int or call.kwargs.get("sparse_grad"):
        return None
    if spares_rows(dim, x):
        axes: dict[int | str, int] = dict.fromkeys([0, places[1], "index", "indices"], x.axis)
        return call.on_rows(axes)
    found = _vector(call, index, resized(x.shape, x.axis, index.shape[x.axis]), x.axis)
    return found and Gather(call.site, x, found)


def scattered(
    call: Call, base: Any, dim: int, index: Index | None, messages: Any, how: str, includes: bool
) -> Node | None:
    """Return `base` after some messages have been reduced into it along a dimension."""
    if index is None or not (isinstance(messages, Node) or is_dense(messages)):
        return None
    if messages.shape != resized(base.shape, dim, index.length):
        return None
    if any(isinstance(x, Node) and not x.whole and type(x) is not Fill and x.axis != dim
           for x in (base, messages)):  # fmt: skip
        return None
    base, messages = call.along(base, dim), call.along(messages, dim)
    if base is None or messages is None or base.sample.dtype != messages.sample.dtype:
        return None
    if how == "sum" and not includes and not (type(base) is Fill and base.value == 0):
        return None
    is_zero = type(base) is Fill and base.value == 0 and (how == "sum" or not includes)
    return Scatter(call.site, messages, index, base.rows, how, None if is_zero else base, includes)


@rule("scatter scatter_add scatter_reduce index_add index_reduce index_copy")
def _scatter(call: Call) -> Any:
    base, dim, index = call.args[0], call.get(1, "dim"), call.get(2, "index")
    messages = call.get(3, "src", "source", "tensor", "value")
    if type(dim) is not int or call.kwargs.get("alpha", 1) != 1:
        return None
    dim, is_by_row = dim % base.ndim, call.name.startswith("index")
    lead = next((x for x in (messages, base) if isinstance(x, Node) and type(x) is not Fill), None)
    if lead is not None and lead.axis != dim and not lead.whole:  # within each row
        keys: list[int | str] = [0, 3, "src", "source", "tensor"]
        keys += [] if is_by_row else [2, "index"]
        return call.on_rows(dict.fromkeys(keys, lead.axis))
    if call.name.endswith("reduce"):
        how, includes = call.get(4, "reduce"), call.kwargs.get("include_self", True)
    elif "reduce" in call.kwargs or not hasattr(messages, "shape"):
        return None
    else:
        how, includes = ("sum", True) if call.name.endswith("add") else ("assign", False)
    found = (
        _vector(call, index, None, 0) if is_by_row else _vector(call, index, messages.shape, dim)
    )
    return scattered(call, base, dim, found, messages, how, includes)


@rule("repeat_interleave")
def _repeat_interleave(call: Call) -> Any:
    x, repeats, dim = call.args[0], call.real(call.get(1, "repeats")), call.get(2, "dim")
    if not isinstance(x, Node) or (dim is None and x.ndim > 1):
        return None
    if dim is not None and spares_rows(dim, x):
        return call.of_first()
    rows = torch.arange(x.rows, device=getattr(repeats, "device", x.sample.device))
    ids = rows.repeat_interleave(repeats, output_size=call.kwargs.get("output_size"))
    return Gather(call.site, x, call.context.indexes.index(ids))


def _segments(call: Call, messages: Any, pointers: Any, how: str) -> Node | None:
    """Return a reduction over consecutive rows. The pointers' last dimension is the rows'."""
    pointers = ids_of(call, pointers)
    if pointers is None or not isinstance(messages, Node) or pointers.dim() != messages.axis + 1:
        return None
    if pointers.numel() != pointers.size(-1):
        return None
    if not (is_on_host(pointers) or call.context.indexes.has_waited):
        return None
    if pointers.view(-1)[[0, -1]].tolist() != [0, messages.rows]:
        return None
    index = call.context.indexes.of_pointers(pointers.view(-1), messages.rows)
    return Scatter(call.site, messages, index, pointers.size(-1) - 1, how)


@rule("segment_reduce _segment_reduce")
def _segment_reduce(call: Call) -> Any:
    x, how, named = call.args[0], call.get(1, "reduce"), call.kwargs
    is_zero = named.get("initial") == 0 or (how == "sum" and named.get("initial") is None)
    if named.get("offsets") is None or named.get("axis", 0) or x.axis:
        return None
    if how in ("sum", "mean"):
        return _segments(call, x, named["offsets"], how) if is_zero else None
    # An extreme is only put off without a gradient, which torch shares among ties in its own way.
    node = _segments(call, x, named["offsets"], "sum")
    if not isinstance(node, Scatter) or x.sample.requires_grad or how[-3:] not in ("max", "min"):
        return None
    start = named.get("initial")
    start = (-torch.inf if how.endswith("max") else torch.inf) if start is None else start
    base = Fill(call.site, x.sample, node.shape, 0, start)
    return Scatter(call.site, x, node.index, node.rows, f"a{how[-3:]}", base, True)


def _with_winners(call: Call, node: Node | None, how: str) -> Any:
    """Add the second result of an extreme, which says who won and is computed whole if needed."""
    if node is None or not how.startswith("first_"):
        return node
    nodes = [own for own in call.args if isinstance(own, Node)]
    function, form = call.function, [None if isinstance(own, Node) else (own,) for own in call.args]

    def winners(*tensors: Tensor) -> Tensor:
        given = iter(tensors)
        return function(*[own[0] if own else next(given) for own in form])[1]

    return node, Whole(call.site, winners, nodes, node.sample.long(), node.shape)


@rule(" ".join(f"torch_scatter.segment_{how}_csr" for how in ("sum", "mean", "max", "min")))
def _segment_csr(call: Call) -> Any:
    (x, pointers, out), how = call.args, _REDUCTIONS[call.name.split("_")[2]]
    return None if out is not None else _with_winners(call, _segments(call, x, pointers, how), how)


@rule("torch_scatter.gather_csr")
def _gather_csr(call: Call) -> Any:
    x, pointers, out = call.args[0], ids_of(call, call.args[1]), call.args[2]
    if out is not None or pointers is None or pointers.dim() != x.axis + 1:
        return None
    if pointers.numel() != x.rows + 1:
        return None
    index = call.context.indexes.of_pointers(pointers.view(-1), int(pointers.view(-1)[-1]))
    return Gather(call.site, x, index)


@rule("torch_scatter.scatter_max torch_scatter.scatter_min")
def _scatter_extreme(call: Call) -> Any:
    (x, ids, dim, out, rows), how = call.args, _REDUCTIONS[call.name[-3:]]
    if out is not None or not isinstance(x, Node) or spares_rows(dim, x):
        return None
    index = _vector(call, ids, None, 0 if ids.ndim == 1 else x.axis)
    if index is None or index.length != x.rows or not x.rows:
        return None
    rows = int(index.vector.max()) + 1 if rows is None else rows
    return _with_winners(call, Scatter(call.site, x, index, rows, how), how)


@rule("pyg.softmax_csr")
def _softmax_csr(call: Call) -> Any:
    x = call.args[0]
    if spares_rows(call.get(2, "dim", default=0), x) or x.axis:
        return None
    highest = _segments(call, call.other(Tensor.detach, x), call.args[1], "amax")
    if not isinstance(highest, Scatter):
        return None
    index = highest.index
    powers = call.other(torch.exp, call.other(torch.sub, x, Gather(call.site, highest, index)))
    totals = Scatter(call.site, powers, index, highest.rows, "sum")
    return call.other(torch.div, powers, Gather(call.site, totals, index))


@rule("pyg.segment_matmul")
def _segment_matmul(call: Call) -> Any:
    x, (pointers, weights) = call.args[0], call.real(call.args[1:])
    sizes = pointers.diff().tolist()
    if x.axis or sum(sizes) != x.rows:
        return None
    pairs = zip(call.other(torch.split_with_sizes, x, sizes), weights, strict=True)
    return call.other(torch.cat, [call.other(torch.mm, *pair) for pair in pairs])


@rule(" ".join(f"torch_sparse.spmm_{how}" for how in ("sum", "mean", "max", "min")))
def _spmm(call: Call) -> Any:
    how = _REDUCTIONS[call.name.rpartition("_")[2]]
    pointers, columns, values = call.args[:3] if how.startswith("first_") else call.args[1:4]
    pointers, columns = call.real((pointers, columns))
    targets = call.context.indexes.of_pointers(pointers, columns.size(0))
    node = _product(call, targets, columns, values, pointers.size(0) - 1, call.args[-1], how)
    return _with_winners(call, node, how)


def sparse_product(call: Call, matrix: Tensor, x: Any, reduce: str) -> Node | None:
    """Return the product of one of torch's sparse matrices with rows."""
    indexes, how = call.context.indexes, _REDUCTIONS.get(reduce)
    if how is None or matrix.dim() != 2 or matrix.dense_dim() or matrix.size(1) != x.shape[0]:
        return None
    if matrix.layout == torch.sparse_csr:
        columns, values = matrix.col_indices(), matrix.values()
        targets = indexes.of_pointers(matrix.crow_indices(), columns.size(0))
    elif matrix.layout == torch.sparse_coo and how == "sum":
        matrix = matrix.coalesce() if matrix.requires_grad else matrix
        values = matrix.values() if matrix.requires_grad else matrix._values()
        targets, columns = indexes.index(matrix._indices()[0]), matrix._indices()[1]
    elif matrix.layout == torch.sparse_csc and how == "sum":
        targets, values = indexes.index(matrix.row_indices()), matrix.values()
        columns = indexes.of_pointers(matrix.ccol_indices(), values.size(0)).vector
    else:
        return None
    if x.ndim != 2 or values.dtype != getattr(x, "sample", x).dtype or any(call.site.modes[1:]):
        return None
    node: Any = _product(call, targets, columns, values, matrix.size(0), x, how)
    if node:  # a write into the matrix does not show that it reaches the memory of its values
        node.inputs[0].tensors = [matrix]
    return node


def _product(
    call: Call, targets: Index, columns: Any, values: Any, rows: int, x: Any, how: str
) -> Node | None:
    if x.ndim != 2 or not (x := call.along(x, 0)):
        return None
    messages: Node | None = Gather(call.site, x, call.context.indexes.index(columns))
    if values is not None:
        weights = call.along(values, 0)
        weights = weights and reshaped(call, weights, (targets.length, 1))
        messages = weights and call.other(torch.mul, messages, weights)
    if not messages or messages.sample.dtype != x.sample.dtype:
        return None
    return Scatter(call.site, messages, targets, rows, how)
