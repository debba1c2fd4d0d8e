"""Follows what each tensor's rows stand for, which decides whether an output is cut.

A length cannot decide that: a batch may have as many edges as nodes, or as many nodes as a layer
has columns, and a model may drop the last hops' rows itself.
"""

import enum
import functools
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from gpusample.nn.tracing.calls import Args, Function, Kwargs, argument, operation
from gpusample.nn.tracing.nodes import Concat, Constant, Fill, Gather, Node, RowOp, Scatter, Slice
from gpusample.nn.tracing.tensors import find_nested, is_dense
from gpusample.nn.trim.layout import LINK_FIELDS, BatchLayout
from gpusample.pyg.graph import TypeName
from gpusample.storage.other_stores import Deferred

_OF_NODES = {"x", "y", "pos", "n_id", "batch", "pad_node_mask"}
_OF_EDGES = "e_id", "edge_attr", "edge_weight", "edge_type"
_NOT_OF_NODES = {
    *LINK_FIELDS,
    *_OF_EDGES,
    "input_id",
    "seed_time",
    "pad_input_mask",
    "pad_label_mask",
}
_GATHERS = {"index_select", "gather"}
_SCATTERS = ("scatter", "index_add", "index_reduce", "index_put", "index_copy", "__setitem__")
_REORDERING = {"sort", "argsort", "topk"}
_BROADCASTING = {"expand", "repeat", "tile", "broadcast_to"}
_REGROUPING = {"cat", "concat", "concatenate", "stack", "view", "reshape", "flatten", "unique"}
_PRODUCTS = {"matmul", "__matmul__", "mm"}
_REDUCTIONS = """sum mean prod amax amin argmax argmin logsumexp std var any all norm vector_norm
    max min""".split()  # noqa: SIM905


class NodeRows(NamedTuple):
    """Along `dim`, a tensor has the batch's leading nodes of one of these types."""

    types: frozenset[TypeName]
    dim: int = 0


class OtherRows(enum.Enum):
    """What a tensor that is known not to have the batch's nodes in order comes from."""

    FIXED = "the model's weights, or a reduction over all nodes"
    PICKED = "edges, links, or a choice of nodes"
    ENDS = "the node ids in an edge_index"


Origin = NodeRows | OtherRows | None  # None if it is not known


class Origins:
    """The origins of the tensors in one call of a model."""

    def __init__(self, layout: BatchLayout, modules: list[nn.Module]) -> None:
        self._layout, self._modules = layout, modules
        self._known: dict[int, tuple[weakref.ref[Any], Origin]] = {}
        self._unknown: set[float] = set()  # nodes whose origin is None for good
        # Lists, since the sizes that torch.compile hands over cannot be hashed.
        self._lengths = [(count, frozenset([owner])) for owner, count in layout.nodes.items()]
        self._other_lengths = layout.edge_and_link_counts()
        for owner, fields in layout.stores.items():
            for key, item in fields.items():
                if isinstance(item, Deferred) or (isinstance(item, Tensor) and item.dim()):
                    self.note(item, self._of_field(owner, key, item))

    def note(self, item: object, origin: Origin) -> None:
        if origin is not None and isinstance(item, Tensor | Deferred):
            self._known[id(item)] = weakref.ref(item), origin

    def of(self, item: object) -> Origin:
        if (entry := self._known.get(id(item))) and entry[0]() is item:
            return entry[1]
        return OtherRows.FIXED if id(item) in self._weights else None

    def of_node(self, node: Node) -> Origin:
        """Return the origin of a node. It is worked out from as few older ones as need be."""
        stack = [node]
        while stack:
            last = stack[-1]
            if last.origin is None and last.number not in self._unknown:
                if waiting := self._first_needed(last):
                    stack.append(waiting)
                    continue
                last.origin = self._of_inputs(last)
                self._unknown.add(last.number)
            stack.pop()
        return node.origin

    def _first_needed(self, node: Node) -> Node | None:
        for x in node.inputs[isinstance(node, Gather | Scatter) :]:
            if x.origin is None and x.number not in self._unknown:
                return x
            if (
                isinstance(x.origin, NodeRows)
                and len(x.origin.types) == 1
                and isinstance(node, RowOp)
                and x.origin.dim == x.axis
            ):
                break
        return None

    def _of_inputs(self, node: Node) -> Origin:
        if type(node) is Constant:
            return self.of(node.tensor)
        origins = [x.origin for x in node.inputs]
        own = [
            origin._replace(dim=node.axis) if origin.dim != node.axis else origin
            for origin, x in zip(origins, node.inputs, strict=True)
            if isinstance(origin, NodeRows) and origin.dim == x.axis
        ]
        if isinstance(node, RowOp):
            return _most_exact(own) if own else _without_nodes(origins)
        if type(node) is Gather:
            picked = self.by_index(node.index.vector)
            return (
                picked._replace(dim=node.axis) if isinstance(picked, NodeRows) else OtherRows.PICKED
            )
        if node.kind == "attention":
            return origins[2] or self._of_targets(node)
        if type(node) is Scatter:
            base = origins[1] if len(origins) > 1 and type(node.inputs[1]) is not Fill else None
            return base if base not in (None, OtherRows.FIXED) else self._of_targets(node)
        if type(node) is Slice and own:
            return None if node.start else self._of(own[0], node.rows)
        return (
            None if own or (type(node) is Concat and None in origins) else _without_nodes(origins)
        )

    def _of_targets(self, node: Any) -> NodeRows | None:
        nodes = self.by_length(node.rows, node.axis)
        if nodes and len(nodes.types) > 1:
            owner = self._layout.type_of_ids(node.index.vector)
            return nodes._replace(types=frozenset([owner])) if owner in nodes.types else nodes
        return nodes

    def by_length(self, rows: int, dim: int = 0) -> NodeRows | None:
        """Return the types that have so many nodes, or of which the model has kept so many."""
        types = [owner for count, owners in self._lengths if count == rows for owner in owners]
        return NodeRows(frozenset(types), dim) if types else None

    def by_index(self, index: Tensor) -> Origin:
        """Return the origin of the rows that an index or a mask picks."""
        origin = self.of(index)
        is_mask = index.dtype.itemsize == 1
        return OtherRows.PICKED if is_mask or origin is OtherRows.ENDS else origin

    def follow(self, function: Function, args: Args, kwargs: Kwargs, result: Any) -> None:
        """Note the origins of what a call has returned or written."""
        name = operation(function).name
        if name == "__setitem__":
            result = args[0]
        for out in result if isinstance(result, tuple) else [result]:
            if is_dense(out) and not isinstance(out, nn.Parameter):
                self.note(out, self._of_result(name, args, kwargs, out))

    def rows_to_keep(self, origin: Origin, rows: int, types: Collection[TypeName] | None) -> int:
        """Return how many of an output's rows to keep. `types` has its key in a dict by type."""
        guessed = origin is None
        if guessed:
            whole = [owner for owner, count in self._layout.nodes.items() if count == rows]
            origin = NodeRows(frozenset(whole)) if whole else None
        if not isinstance(origin, NodeRows) or origin.dim:
            return rows
        owners = origin.types.intersection(types or ()) or origin.types
        first, *rest = (min(self._layout.seeds.get(owner, rows), rows) for owner in owners)
        if any(count != first for count in rest):
            raise _unclear(rows, " and ".join(sorted(f"{owner!r} nodes" for owner in owners)))
        if guessed and first != rows and not types:
            if rows in self._other_lengths:
                raise _unclear(rows, "nodes, and as many edges or links")
            if any(rows in weight.shape for weight in self._weights.values()):
                raise _unclear(rows, "nodes, and a weight of the model has that size too")
        return first

    @functools.cached_property
    def _weights(self) -> dict[int, Tensor]:
        homes = [own for module in self._modules for own in (module._parameters, module._buffers)]
        tensors = [tensor for home in homes for tensor in home.values() if tensor is not None]
        return {id(tensor): tensor for tensor in tensors if not nn.parameter.is_lazy(tensor)}

    def _of_field(self, owner: TypeName, key: str, item: Tensor | Deferred) -> Origin:
        if key == "edge_index":
            return OtherRows.ENDS
        rows = (item.index if isinstance(item, Deferred) else item).size(0)
        if key in _NOT_OF_NODES or rows != self._layout.nodes.get(owner):
            return OtherRows.PICKED
        named = owner is not None or key in _OF_NODES or isinstance(item, Deferred)
        if named or rows not in self._other_lengths:
            return NodeRows(frozenset([owner]))
        return OtherRows.PICKED if "edge" in key else None

    def _of(self, nodes: NodeRows, rows: int) -> NodeRows:
        """Return the same origin, and note that a tensor may have only `rows` of its nodes."""
        if (rows, nodes.types) not in self._lengths:
            self._lengths.append((rows, nodes.types))
        return nodes

    def _of_result(self, name: str, args: Args, kwargs: Kwargs, out: Tensor) -> Origin:
        tensors: list[Tensor] = find_nested((args, kwargs), Tensor)
        if not out.dim():
            return OtherRows.FIXED
        if not tensors or name.startswith("new_") or name in _REORDERING:
            return None
        first, origins = tensors[0], [self.of(tensor) for tensor in tensors]
        if (part := _first_index(name, args, kwargs)) is not None:
            return self._of_indexed(origins[-1 if name == "embedding" else 0], part, out)
        if name.startswith(_SCATTERS):
            if origins[0] not in (None, OtherRows.FIXED) and hasattr(Tensor, name):
                return origins[0]
            if OtherRows.ENDS in origins:
                return next(filter(None, map(self.by_length, out.shape, range(out.dim()))), None)
            return None
        if isinstance(origins[0], NodeRows) and _sums_over(name, args, kwargs, first, origins[0]):
            return OtherRows.FIXED
        pairs = list(zip(tensors, origins, strict=True))
        moved = [_moved(own, tensor, out) for tensor, own in pairs if isinstance(own, NodeRows)]
        if nodes := [own for own in moved if own]:
            return _most_exact(nodes)
        origin = _without_nodes(origins)
        if origin is OtherRows.FIXED:
            return None if name in _BROADCASTING else origin
        sizes = [tensor.shape for tensor, own in pairs if own in (OtherRows.PICKED, OtherRows.ENDS)]
        if name not in _REGROUPING and not any(out.size(0) in shape for shape in sizes):
            # An operator of an extension, say, may have summed the edges by node.
            origin = None if self.by_length(out.size(0)) else origin
        is_id = not out.is_floating_point() and out.dtype.itemsize > 1
        return OtherRows.ENDS if origin and origins[0] is OtherRows.ENDS and is_id else origin

    def _of_indexed(self, origin: Origin, part: object, out: Tensor) -> Origin:
        """Return the origin of `tensor[part]`, given the tensor's own."""
        if origin is OtherRows.ENDS:
            return origin
        if isinstance(part, Tensor):
            return self.by_index(part)
        if not isinstance(origin, NodeRows):
            return origin
        if origin.dim:
            return origin._replace(dim=origin.dim - 1) if isinstance(part, int) else origin
        if isinstance(part, int):
            return OtherRows.FIXED
        leading = isinstance(part, slice) and not part.start and part.step in (None, 1)
        return self._of(origin, out.size(0)) if leading else None


def _first_index(name: str, args: Args, kwargs: Kwargs) -> object:
    """Return what a call indexes the first dimension with, or None."""
    if name == "embedding":
        return argument(args, kwargs, 0, "input")
    if name == "__getitem__":
        part = args[1][0] if type(args[1]) is tuple and args[1] else args[1]
        return None if part is ... else part
    if name not in (*_GATHERS, "narrow") or not args:
        return None
    if argument(args, kwargs, 1, "dim") not in (0, -args[0].dim()):
        return None
    if name == "narrow":
        return slice(argument(args, kwargs, 2, "start"), None)
    return argument(args, kwargs, 2, "index")


def _sums_over(name: str, args: Args, kwargs: Kwargs, first: Tensor, own: NodeRows) -> bool:
    """Return whether a reduction or a matrix product takes its first argument's nodes away."""
    if name not in _REDUCTIONS:
        return name in _PRODUCTS and own.dim == first.dim() - 1
    dims = argument(args, kwargs, 2 if name.endswith("norm") else 1, "dim")
    listed = dims if isinstance(dims, Sequence) else [dims]
    return any(type(dim) is int and dim % first.dim() == own.dim for dim in listed)


def _moved(nodes: NodeRows, tensor: Tensor, out: Tensor) -> NodeRows | None:
    """Return where an argument's nodes are in a result, or None if they are not in it."""
    if nodes.dim >= tensor.dim():
        return None
    dims = [dim for dim, size in enumerate(out.shape) if size == tensor.size(nodes.dim)]
    if len(dims) > 1 and out._base is not None:  # a view may have turned the tensor
        dims = [dim for dim in dims if out.stride(dim) == tensor.stride(nodes.dim)] or dims
    if len(dims) == 1:
        return nodes._replace(dim=dims[0])
    if out.shape[: nodes.dim + 1] == tensor.shape[: nodes.dim + 1]:
        return nodes
    from_the_end = nodes.dim + out.dim() - tensor.dim()  # as in broadcasting
    return nodes._replace(dim=from_the_end) if from_the_end in dims else None


def _most_exact(origins: Iterable[NodeRows]) -> NodeRows:
    return min(origins, key=lambda nodes: (nodes.dim, len(nodes.types)))


def _without_nodes(origins: list[Origin]) -> OtherRows | None:
    """Return the origin of a result that has none of its arguments' nodes."""
    if OtherRows.PICKED in origins or OtherRows.ENDS in origins:
        return OtherRows.PICKED
    return OtherRows.FIXED if origins and all(own is OtherRows.FIXED for own in origins) else None


def _unclear(rows: int, what: str) -> ValueError:
    return ValueError(
        f"trim cannot tell whether to cut an output of {rows} rows to the seeds, since the batch "
        f"has {rows} {what}, and the output does not visibly come from either. If it has a row "
        "for each node, cut it to the seeds in the model's forward; if not, return it inside a "
        "dataclass, which trim leaves whole"
    )
