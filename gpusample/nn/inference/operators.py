"""What each of ATen's operators does to rows. One that has no rule here is refused.

A rule gives the kind of the result, or None if this use of the operator is not local.
"""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from gpusample.core.graph import CPU
from gpusample.nn.tracing.nodes import Untraceable, found

_MOVE_IDS: set[str] = set()  # the operators that may be given node ids
SCATTERS = "scatter scatter_add scatter_reduce index_add index_reduce"
_FACTORS = {"mm": "ik kj", "bmm": "bik bkj", "mv": "ik k"}


class NodeIndex(enum.Enum):
    """The node ids that a tensor holds. A batch numbers its nodes anew, so ids are not values."""

    SOURCES = "of the edges' sources"
    TARGETS = "of the edges' targets"
    ENDS = "of both, as in an edge_index"
    OWN = "each node's own, as in self-loops"


class Rows(NamedTuple):
    """A tensor has a row for each of some nodes or edges along `dim`."""

    dim: int
    # The lengths of the sets that are joined there. No two sets have one length, so it names them.
    sets: tuple[int, ...]
    step: int = 1  # from one row to the next, where another dimension has been merged into `dim`
    aggregated: bool = False  # it depends on a node's in-edges, which a batch's sources lack
    ids: NodeIndex | None = None

    @property
    def length(self) -> int:
        return sum(self.sets)


class Plain(enum.Enum):
    """A tensor without such rows."""

    WEIGHT = "one of the layer's own tensors"
    FIXED = "made from those alone"
    UNIFORM = "one number throughout, and so it fits any rows"
    LAST_ID = "the largest of some ids, which is only good for counting the nodes"
    UNKNOWN = "written through a view in a way that is not followed"
    SEALED = "edges or weights that only `propagate` may read"


Kind = Rows | Plain


class Shadow(Tensor):
    """It claims to be on the CPU, so that a layer takes the same path for any device."""

    kind: Kind
    family: list["Shadow"]  # all that may share its memory

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *args: object, **kwargs: object) -> Any:  # type: ignore[override]
        raise Untraceable("a tensor is used outside the call of the layer that it was given to")

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"Shadow({list(self.shape)}, {self.kind})"

    @property
    def rows(self) -> Rows | None:
        return self.kind if isinstance(self.kind, Rows) else None

    def write(self, kind: Kind) -> None:
        """Takes what an in-place operator has put into it, and so into its views and its base."""
        for other in [other for other in self.family if other is not self]:
            other.kind = _after_write(other, self, kind)
        self.kind = kind


def shadow(shape: Sequence[int], dtype: torch.dtype, kind: Kind, base: Any = None) -> Shadow:
    """A new shadow, which is a view of `base` if there is one."""
    made: Shadow = Tensor._make_wrapper_subclass(Shadow, shape, dtype=dtype, device=CPU)  # type: ignore[assignment]
    made.kind, made.family = kind, [] if base is None else base.family
    made.family.append(made)
    return made


def _after_write(other: Shadow, written: Shadow, kind: Kind) -> Kind:
    old = other.kind
    if isinstance(old, Rows):
        if old.ids or not isinstance(kind, Rows) or kind.ids or kind.sets != old.sets:
            return Plain.UNKNOWN
        return old._replace(aggregated=old.aggregated or kind.aggregated)
    if old not in (Plain.UNIFORM, Plain.FIXED):
        return Plain.UNKNOWN
    if not isinstance(kind, Rows):
        return Plain.FIXED
    lengths = [dim for dim, size in enumerate(other.shape) if size == written.size(kind.dim)]
    if old is Plain.UNIFORM and len(lengths) == 1 and not kind.ids:  # as in out[:, :4] = rows
        return kind._replace(dim=lengths[0])
    return Plain.UNKNOWN


def reshaped(rows: Rows, old: Sequence[int], new: Sequence[int]) -> Rows | None:
    """Where the rows are in another shape of the same elements, unless it splits them."""
    stride = rows.step * math.prod(old[rows.dim + 1 :])
    for dim, size in enumerate(new):
        inner = math.prod(new[dim + 1 :])
        if inner and stride >= inner and not stride % inner:
            step = stride // inner
            if not size % (rows.length * step):
                return rows._replace(dim=dim, step=step)
    return None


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
    finds_loops = (
        ids == {NodeIndex.SOURCES, NodeIndex.TARGETS} and call.sets.sources == call.sets.targets
    )
    return _pointwise(call) if ids == {None} or finds_loops else None


@_rule("alias clone detach _to_copy", ids=True)
def _copy(call: Operation) -> Rows | None:
    rows = _sole(call)
    return None if rows and rows.ids and call.out.dtype not in (torch.int32, torch.int64) else rows


def _with_ids(call: Operation, rows: Rows | None) -> Rows | None:
    """Only as long as they are a matrix of two rows is it known which ids are the sources."""
    if rows and rows.ids is NodeIndex.ENDS and call.out.shape != call.first.shape:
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
    if rows and rows.ids is NodeIndex.ENDS:
        return rows._replace(
            ids=NodeIndex.TARGETS if call.args.get("index", 0) % 2 else NodeIndex.SOURCES
        )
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
    pairs = {
        (NodeIndex.SOURCES, NodeIndex.TARGETS): NodeIndex.ENDS,
        (NodeIndex.OWN, NodeIndex.OWN): NodeIndex.OWN,
    }
    joint = pairs.get(tuple(ids)) if rank == 2 and call.out.size(dim) == 2 else None  # type: ignore[arg-type]
    return rows._replace(ids=joint) if joint else None


def _appended(parts: list[Shadow], dim: int, ids: list[NodeIndex | None]) -> Rows | None:
    """Rows after other rows, as when self-loops are added to the edges."""
    sets: tuple[int, ...] = ()
    for part in parts:
        if part.rows and (part.rows.dim, part.size(dim)) == (dim, part.rows.length):
            sets += part.rows.sets
        elif part.kind is Plain.UNIFORM and part.dim() > dim:
            sets += (part.size(dim),)
        else:
            return None
    joint = set(ids) - {NodeIndex.OWN} or {NodeIndex.OWN}
    if len(joint) > 1 or (NodeIndex.OWN in ids and None in ids):
        return None
    return Rows(dim, sets, 1, any(part.rows and part.rows.aggregated for part in parts), *joint)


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
    if not by or by.ids in (None, NodeIndex.ENDS) or table.size(own.dim) != own.length:
        return None
    if by.ids is NodeIndex.SOURCES and own.aggregated:
        return None
    nodes = call.sets.sources if by.ids is NodeIndex.SOURCES else call.sets.targets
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
    return result if by.ids is NodeIndex.TARGETS and into.size(dim) == result.length else None
