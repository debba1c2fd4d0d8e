"""What each of ATen's operators does to rows. One that has no rule here is refused.

A rule gives the kind of the result, or None if this use of the operator is not local.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from gpusample.layerwise.shadows import Ids, Kind, Plain, Rows, Shadow, reshaped
from gpusample.nn.values import found


class Sets(NamedTuple):
    """The sets of nodes and edges in one trace, each named by its length."""

    sources: int
    targets: int
    subsets: dict[int, tuple[Shadow, int]]  # by the id of the mask that picks one
    lengths: list[int]  # all that are in use

    def picked_by(self, mask: Shadow) -> int:
        """The length that names the subset which a mask picks."""
        if id(mask) not in self.subsets:
            self.lengths.append(sum(self.lengths) + 1)
            self.subsets[id(mask)] = mask, self.lengths[-1]
        return self.subsets[id(mask)][1]


class Operation(NamedTuple):
    """One call of an operator, with its arguments by name and its first result."""

    name: str
    args: dict[str, Any]
    out: Tensor
    sets: Sets

    @property
    def operands(self) -> list[Shadow]:
        return found(self.args, Shadow)

    @property
    def first(self) -> Shadow:
        return self.operands[0]


Rule = Callable[[Operation], Kind | None]
R = TypeVar("R", bound=Rule)
_RULES: dict[str, Rule] = {}
_MOVE_IDS: set[str] = set()  # the operators that may be given node ids
SCATTERS = "scatter scatter_add scatter_reduce index_add index_reduce"


def kind_of_result(call: Operation, pointwise: bool) -> Kind | None:
    """That of an operation which has rows among its operands."""
    holds_ids = any(part.rows and part.rows.ids for part in call.operands)
    if holds_ids and call.name not in _MOVE_IDS:
        return None
    rule = _RULES.get(call.name, _pointwise if pointwise else None)
    return rule(call) if rule else None


def _rule(names: str, ids: bool = False) -> Callable[[R], R]:
    def register(rule: R) -> R:
        _RULES.update(dict.fromkeys(names.split(), rule))
        _MOVE_IDS.update(names.split() if ids else ())
        return rule

    return register


def _merged(parts: list[tuple[Shadow, dict[int, int]]]) -> Rows | None:
    """The rows of a result, given for each operand where its dimensions go."""
    placed = []
    for part, places in parts:
        if part.rows:
            if part.rows.dim not in places:
                return None
            placed.append(part.rows._replace(dim=places[part.rows.dim]))
    if len({rows[:3] for rows in placed}) != 1:
        return None
    for part, places in parts:
        sizes = [part.size(dim) for dim, place in places.items() if place == placed[0].dim]
        if not part.rows and part.kind is not Plain.UNIFORM and sizes not in ([], [1]):
            return None  # it differs from row to row, whichever node a row is
    return placed[0]._replace(aggregated=any(rows.aggregated for rows in placed), ids=None)


def _broadcast(part: Tensor, out: Tensor) -> dict[int, int]:
    return {dim: dim + out.dim() - part.dim() for dim in range(part.dim())}


def _sole(call: Operation) -> Rows | None:
    """The rows of the first operand, if no other has any."""
    return None if any(part.rows for part in call.operands[1:]) else call.first.rows


@_rule(
    """celu copy elu fill floor_divide gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu
    log_sigmoid_forward masked_fill mish _prelu_kernel rsub silu softplus softshrink threshold
    where zero"""
)
def _pointwise(call: Operation) -> Rows | None:
    return _merged([(part, _broadcast(part, call.out)) for part in call.operands])


@_rule("eq ne", ids=True)
def _comparison(call: Operation) -> Rows | None:
    ids = {part.rows and part.rows.ids for part in call.operands}
    finds_loops = ids == {Ids.SOURCES, Ids.TARGETS} and call.sets.sources == call.sets.targets
    return _pointwise(call) if ids == {None} or finds_loops else None


@_rule("alias clone detach _to_copy", ids=True)
def _copy(call: Operation) -> Rows | None:
    rows = _sole(call)
    return None if rows and rows.ids and call.out.dtype not in (torch.int32, torch.int64) else rows


def _with_ids(call: Operation, rows: Rows | None) -> Rows | None:
    """Only as long as they are a matrix of two rows is it known which ids are the sources."""
    if rows and rows.ids is Ids.ENDS and call.out.shape != call.first.shape:
        return rows if call.out.dim() == 2 and call.out.numel() == call.first.numel() else None
    return rows


@_rule("view _unsafe_view squeeze unsqueeze", ids=True)
def _view(call: Operation) -> Rows | None:
    rows = _sole(call)
    return _with_ids(call, rows and reshaped(rows, call.first.shape, call.out.shape))


@_rule("expand repeat", ids=True)
def _expansion(call: Operation) -> Rows | None:
    if not (rows := _sole(call)):
        return None
    dim = _broadcast(call.first, call.out)[rows.dim]
    kept = call.out.size(dim) == call.first.size(rows.dim)
    return _with_ids(call, rows._replace(dim=dim)) if kept else None


@_rule("t transpose permute", ids=True)
def _permutation(call: Operation) -> Rows | None:
    rows, rank = _sole(call), call.out.dim()
    order = [dim % rank for dim in call.args.get("dims", range(rank))]
    if call.name != "permute":
        one, other = call.args.get("dim0", 0), call.args.get("dim1", -1)
        order[one], order[other] = order[other], order[one]
    return rows and rows._replace(dim=order.index(rows.dim))


@_rule(
    """all amax amin aminmax any argmax argmin cummax cummin cumprod cumsum flip glu
    linalg_vector_norm _log_softmax logcumsumexp logsumexp mean median min nansum norm prod roll
    _safe_softmax _softmax sort split split_with_sizes std std_mean sum topk unsafe_split var
    var_mean"""
)
def _along(call: Operation) -> Rows | None:
    """An operator that works along other dimensions than the rows'."""
    if "other" in call.args:
        return _pointwise(call)
    rows, rank = _sole(call), call.first.dim()
    given = call.args.get("dim", call.args.get("dims"))
    dims = [dim % rank for dim in ([given] if isinstance(given, int) else given or range(rank))]
    if not rows or rows.dim in dims:
        return None
    dropped = sum(dim < rows.dim for dim in dims) if call.out.dim() < rank else 0
    return rows._replace(dim=rows.dim - dropped)


@_rule("max", ids=True)
def _maximum(call: Operation) -> Kind | None:
    if not any(part.rows and part.rows.ids for part in call.operands):
        return _along(call)
    return Plain.LAST_ID if len(call.args) == 1 else None


@_rule("slice", ids=True)
def _slice(call: Operation) -> Rows | None:
    rows, end = _sole(call), call.args["end"]
    if rows and call.args["dim"] % call.first.dim() == rows.dim:
        open_ended = end is None or end == call.first.size(rows.dim) or end >= 2**62
        whole = open_ended and not call.args["start"] and call.args["step"] == 1
        return rows if whole else None
    return _with_ids(call, _along(call))


@_rule("select unbind", ids=True)
def _selection(call: Operation) -> Rows | None:
    rows = _along(call)
    if rows and rows.ids is Ids.ENDS:
        return rows._replace(ids=Ids.TARGETS if call.args.get("index", 0) % 2 else Ids.SOURCES)
    return rows


@_rule("cat stack", ids=True)
def _joined(call: Operation) -> Rows | None:
    parts, rank = call.operands, call.out.dim()
    dim, ids = call.args["dim"] % rank, [part.rows and part.rows.ids for part in parts]
    if call.name == "cat" and any(part.rows and part.rows.dim == dim for part in parts):
        return _appended(parts, dim, ids)
    places = [place for place in range(rank) if call.name == "cat" or place != dim]
    if any(part.dim() != len(places) for part in parts):
        return None
    rows = _merged([(part, dict(enumerate(places))) for part in parts])
    if not (rows and any(ids)):
        return rows
    pairs = {(Ids.SOURCES, Ids.TARGETS): Ids.ENDS, (Ids.OWN, Ids.OWN): Ids.OWN}
    joint = pairs.get(tuple(ids)) if rank == 2 and call.out.size(dim) == 2 else None  # type: ignore[arg-type]
    return rows._replace(ids=joint) if joint else None


def _appended(parts: list[Shadow], dim: int, ids: list[Ids | None]) -> Rows | None:
    """Rows after other rows, as when self-loops are added to the edges."""
    sets: tuple[int, ...] = ()
    for part in parts:
        if part.rows and (part.rows.dim, part.size(dim)) == (dim, part.rows.length):
            sets += part.rows.sets
        elif part.kind is Plain.UNIFORM and part.dim() > dim:
            sets += (part.size(dim),)
        else:
            return None
    joint = set(ids) - {Ids.OWN} or {Ids.OWN}
    if len(joint) > 1 or (Ids.OWN in ids and None in ids):
        return None
    return Rows(dim, sets, 1, any(part.rows and part.rows.aggregated for part in parts), *joint)


_FACTORS = {"mm": "ik kj", "bmm": "bik bkj", "mv": "ik k"}


@_rule("mm addmm bmm baddbmm mv addmv")
def _product(call: Operation) -> Rows | None:
    labels = _FACTORS[call.name.replace("add", "").replace("bb", "b")].split()
    result, (*bias, left, right) = "bij" if len(labels[0]) == 3 else "ij", call.operands
    parts = [(part, _broadcast(part, call.out)) for part in bias]
    for part, own in zip((left, right), labels, strict=True):
        parts.append((part, {dim: result.index(c) for dim, c in enumerate(own) if c != "k"}))
    return _merged(parts)


@_rule(
    """adaptive_max_pool2d _adaptive_avg_pool2d avg_pool2d convolution max_pool2d_with_indices
    native_group_norm native_batch_norm _native_batch_norm_legit_no_training native_layer_norm
    _fused_rms_norm constant_pad_nd"""
)
def _by_sample(call: Operation) -> Rows | None:
    """An operator that takes its leading dimensions for a batch of samples."""
    rows, rank = _sole(call), call.first.dim()
    leading = 1
    if "normalized_shape" in call.args:
        leading = rank - len(call.args["normalized_shape"])
    elif "pad" in call.args:
        leading = rank - len(call.args["pad"]) // 2
    return rows if rows and rows.dim < leading and not call.args.get("training") else None


@_rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(call: Operation) -> Rows | None:
    """Attention within each row, as over a node's own tokens."""
    return _merged([(part, {0: 0} if part.dim() == 4 else {}) for part in call.operands])


@_rule("embedding index_select index gather", ids=True)
def _lookup(call: Operation) -> Rows | None:
    """Rows of a table by value, other columns, a subset, or the rows of the edges' ends."""
    if len(call.operands) != 2:
        return None
    (table, index), dim = call.operands, _indexed_dim(call)
    own, by = table.rows, index.rows
    if index.dtype in (torch.bool, torch.uint8):
        return _subset(call, dim)
    if own and (own.ids or (own.dim != dim and by and by.ids)):
        return None
    if call.name == "gather":
        if not own or own.dim != dim:
            others = {place: place for place in range(table.dim()) if place != dim}
            rows = _merged([(table, others), (index, _broadcast(index, call.out))])
            return None if by and by.ids else rows
        if not by or by.dim != dim:
            return None
        dim = 0  # the result has the index's own shape
    if not own:
        return by._replace(dim=by.dim + dim) if by and not by.ids else None
    if own.dim != dim and call.name != "gather":
        return None if by else own._replace(dim=own.dim + (index.dim() - 1) * (dim < own.dim))
    if not by or by.ids in (None, Ids.ENDS) or table.size(own.dim) != own.length:
        return None
    if by.ids is Ids.SOURCES and own.aggregated:
        return None
    nodes = call.sets.sources if by.ids is Ids.SOURCES else call.sets.targets
    aggregated = own.aggregated or by.aggregated
    rows = by._replace(dim=by.dim + dim, aggregated=aggregated, ids=None)
    return rows if own.sets == (nodes,) else None


def _indexed_dim(call: Operation) -> int:
    if isinstance(indices := call.args.get("indices"), list | tuple):
        return next(dim for dim, index in enumerate(indices) if index is not None)
    return int(call.args.get("dim", 0) % call.first.dim())


def _subset(call: Operation, dim: int) -> Rows | None:
    table, mask = call.operands[:2]
    if not mask.rows or mask.shape != (mask.rows.length,):
        return None
    rows = _merged([(table, {dim: dim}), (mask, {0: dim})])
    ids = table.rows.ids if table.rows else None
    return rows and rows._replace(sets=(call.sets.picked_by(mask),), ids=ids)


@_rule("index_put _index_put_impl")
def _masked_write(call: Operation) -> Rows | None:
    """`rows[mask] = values`, with one number, or with rows that the same mask has picked."""
    if len(call.operands) != 3 or call.operands[1].dtype != torch.bool:
        return None
    (table, mask, values), dim = call.operands, _indexed_dim(call)
    places = {own: own + dim for own in range(mask.dim())}
    rows = _merged([(table, {own: own for own in range(table.dim())}), (mask, places)])
    if not rows or values.numel() == 1 or values.kind is Plain.UNIFORM:
        return rows
    picked = Rows(dim - table.dim() + values.dim(), (call.sets.picked_by(mask),))
    if not values.rows or values.rows[:3] != picked[:3] or not _subset(call, dim):
        return None
    return rows._replace(aggregated=rows.aggregated or values.rows.aggregated)


@_rule(SCATTERS, ids=True)
def _scatter(call: Operation) -> Rows | None:
    """Edges' rows into their targets' rows, or entries into other columns of their own row."""
    (into, index, *values), dim = call.operands, _indexed_dim(call)
    by, same = index.rows, {place: place for place in range(into.dim())}
    places = same if call.name.startswith("scatter") else {0: dim}
    if any(part.rows and part.rows.ids for part in (into, *values)):
        return None
    if not (by and by.ids):
        rows = _merged([(into, same), (index, places), *((part, same) for part in values)])
        return rows if rows and rows.dim != dim else None
    edges = _merged([(index, places), *((part, same) for part in values)])
    result = Rows(dim, (call.sets.targets,), aggregated=True)
    fits = into.kind is Plain.UNIFORM or (into.rows and into.rows[:3] == result[:3])
    if not (edges and edges.dim == dim and index.size(by.dim) == by.length and fits):
        return None
    return result if by.ids is Ids.TARGETS and into.size(dim) == result.length else None
