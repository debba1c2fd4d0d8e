"""One call of torch as a rule sees it, and the table of rules.

A rule takes a call with nodes among its arguments. It returns a node or a tuple of them, or None if
this use of the function mixes rows. A call without a rule is given all rows.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from gpusample.nn.tracing.indexes import Indexes
from gpusample.nn.tracing.nodes import Fill, Node, RowOp, Site
from gpusample.nn.tracing.tensors import is_dense, is_same_size, map_nested

Function = Callable[..., Any]
Args = Sequence[Any]
Kwargs = dict[str, Any]
Rule = Callable[["Call"], Any]
_HOMES = Tensor, torch, F, torch.special, torch.linalg, torch.sparse, torch._C._nn
_HOMES += (torch._C._VariableFunctions,)  # type: ignore[assignment]
_PREFIXES = "special_", "linalg_"
_ARITHMETIC = "add sub mul div truediv floordiv mod pow and or xor lshift rshift matmul"
_AUGMENTED = {f"__i{name}__": f"__{name}__" for name in _ARITHMETIC.split()}
_OPERANDS = Node, Tensor
# After these, a tensor has to stay the same object in the same memory, so they count as writes.
ESCAPES = {"numpy", "__array__", "data_ptr", "__dlpack__", "untyped_storage", "storage"}
ESCAPES |= {"register_hook", "retain_grad"}


class Context(Protocol):
    """What a rule may ask of the tracer."""

    indexes: Indexes

    def is_count(self, size: int) -> bool:
        """Return whether a size is that of some nodes or edges. This hint may be wrong."""

    def constant(self, tensor: Tensor, axis: int) -> Node: ...

    def real(self, item: Any, function: Function) -> Any:
        """Return `item` with whole tensors in place of its nodes."""


class Entry(NamedTuple):
    """A rule, and when it applies to a call whose arguments are all real tensors."""

    rule: Rule
    starts: bool | None  # always, never, or with None if one has a row for each node or edge


class Operation(NamedTuple):
    """What the tracer knows about a function."""

    name: str
    entry: Entry | None
    writes: bool  # into its first argument
    out_of_place: Function | None  # the same function, but without the write


_RULES: dict[str, Entry] = {}
POINTWISE = "pointwise"  # the name of the rule for each operator that torch tags so


def rule(names: str, starts: bool | None = None) -> Callable[[Rule], Rule]:
    """Register a rule for torch's functions, methods and properties of some names."""

    def register(function: Rule) -> Rule:
        assert _RULES.keys().isdisjoint(names.split()), f"one of {names} has a rule already"
        _RULES.update(dict.fromkeys(names.split(), Entry(function, starts)))
        return function

    return register


def name_of(function: Any) -> str:
    """Return the name of one of torch's functions, methods, properties or operators."""
    if isinstance(function, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        return ".".join(str(function).split(".")[:2])
    name = getattr(function, "__name__", "a call")
    return function.__self__.__name__ if name == "__get__" else name


@functools.lru_cache(4096)
def operation(function: Function) -> Operation:
    """Return a function's name, its rule, and whether it writes into an argument."""
    name = name_of(function)
    in_place = name in _AUGMENTED or (name[-1:] == "_" and name[-2:] != "__")
    in_place &= name != "_coalesced_"  # which sets a sparse matrix's flag, and changes no entry
    writes = in_place or name in ("__setitem__", "__set__") or name in ESCAPES
    if "." in name:  # an operator, whose schema says whether it writes
        overloads = [getattr(function, key) for key in getattr(function, "overloads", list)()]
        writes = any(own._schema.is_mutable for own in overloads or [function])
        return Operation(name, _RULES.get(name), writes, None)
    for prefix in _PREFIXES:
        name = name.removeprefix(prefix)
    is_property = getattr(function, "__name__", "") == "__get__"
    if not (is_property or _is_of_torch(function, name)):
        return Operation(name, None, writes, None)
    entry = _RULES.get(name)
    if entry is None and not writes and _is_pointwise(name):
        entry = _RULES[POINTWISE]
    other = None
    if in_place and entry is None:
        plain = _AUGMENTED.get(name, name[:-1])
        other = getattr(Tensor, plain, None) or getattr(F, plain, None)
    return Operation(name, entry, writes, other)


def _is_of_torch(function: Function, name: str) -> bool:
    module = getattr(function, "__module__", None) or ""
    is_inside = module.partition(".")[0] == "torch"
    return is_inside or any(getattr(home, name, None) == function for home in _HOMES)


def _is_pointwise(name: str) -> bool:
    for own in (name, f"special_{name}"):
        if not own.startswith("_") and hasattr(torch.ops.aten, own):
            packet = getattr(torch.ops.aten, own)
            overloads: list[str] = getattr(packet, "overloads", list)()
            tags = [getattr(packet, overload).tags for overload in overloads]
            if any(torch.Tag.nondeterministic_seeded in own_tags for own_tags in tags):
                return False
            return any(torch.Tag.pointwise in own_tags for own_tags in tags)
    return False


def argument(args: Args, kwargs: Kwargs, place: int, *names: str, default: Any = None) -> Any:
    """Return the argument of a call that is at `place` or has one of some `names`."""
    if len(args) > place:
        return args[place]
    return next((kwargs[name] for name in names if name in kwargs), default)


class _Slot(int):
    """The place of a node among a call's inputs."""


class Call:
    """A call, with nodes in place of its handles."""

    __slots__ = ("args", "context", "function", "kwargs", "name", "site")

    def __init__(
        self, context: Context, site: Site, function: Function, args: Args, kwargs: Kwargs
    ) -> None:
        self.context, self.site, self.function = context, site, function
        self.name, self.args, self.kwargs = operation(function).name, args, kwargs

    def get(self, place: int, *names: str, default: Any = None) -> Any:
        """Return an argument, which is at some place or has one of some names."""
        return argument(self.args, self.kwargs, place, *names, default=default)

    def other(self, function: Function, *args: Any, **kwargs: Any) -> Any:
        """Return what the rule of another function gives, as a part of this call."""
        entry = operation(function).entry
        assert entry is not None
        return entry.rule(Call(self.context, self.site, function, args, kwargs))

    def real(self, item: Any) -> Any:
        return self.context.real(item, self.function)

    def along(self, item: Any, axis: int) -> Node | None:
        """Return a node or a tensor as a node with its rows along `axis`, computed if need be."""
        if isinstance(item, Node):
            if item.axis == axis:
                return item
            if type(item) is Fill:
                return Fill(item.site, item.sample, item.shape, axis, item.value)
            item = self.real(item)
        return self.context.constant(item, axis) if is_dense(item) else None

    def of_first(self, **options: Any) -> Any:
        """Return this call as a row-wise one on its first argument, with all of the others."""
        first, *rest = self.args
        if not isinstance(first, Node):
            return None
        rest, kwargs = self.real((rest, self.kwargs))
        return self.row_op(self.function, (first, *rest), kwargs, **options)

    def like_first(self, kind: str) -> RowOp | None:
        """Return a call that keeps the shape and dtype of its only tensor, without a trial."""
        (first, *rest), kwargs, function = self.args, self.kwargs, self.function
        if not first.sample.is_floating_point() or (
            first.sample.requires_grad and not self.site.modes[0]
        ):
            return self.of_first()
        node = RowOp(
            self.site, lambda x: function(x, *rest, **kwargs), [first], first.sample, first.axis
        )
        node.kind = kind
        return node

    def on_rows(self, axes: Mapping[int | str, int], **options: Any) -> Any:
        """Return this call as a row-wise one. `axes` says where some arguments have the rows.

        Its keys are places or keywords. The other arguments are used whole.
        """

        def convert(key: int | str, item: Any) -> Any:
            if key not in axes:
                return self.real(item)
            return map_nested(
                item, (Node, Tensor), lambda part: self.along(part, axes[key]) or part
            )

        args = [convert(place, item) for place, item in enumerate(self.args)]
        kwargs = {key: convert(key, item) for key, item in self.kwargs.items()}
        return self.row_op(options.pop("function", self.function), args, kwargs, **options)

    def row_op(self, function: Function, args: Args, kwargs: Kwargs, **attributes: Any) -> Any:
        """Return a node for each result of a call that works row by row on the nodes that it gets.

        The call is tried on no rows, which shows where the results have theirs.
        """
        nodes: list[Node] = []
        tensors: list[Tensor] = []

        def note(item: Node | Tensor) -> object:
            if isinstance(item, Tensor):
                tensors.append(item)
                return item
            nodes.append(item)
            return _Slot(len(nodes) - 1)

        form = (
            map_nested(tuple(args), _OPERANDS, note),
            kwargs and map_nested(kwargs, _OPERANDS, note),
        )
        if any(node.rows != nodes[0].rows for node in nodes[1:]) or not all(map(is_dense, tensors)):
            return None
        compute = _filled(function, form, len(nodes))
        result = compute(*[node.sample for node in nodes])
        if isinstance(result, Tensor):
            return self._node(compute, nodes, result, tensors, attributes)
        parts = [
            sample is not None
            and self._node(functools.partial(_part, compute, n), nodes, sample, tensors, attributes)
            for n, sample in enumerate(result)
        ]
        return None if None in parts else type(result)([part or None for part in parts])

    def _node(
        self,
        compute: Function,
        nodes: list[Node],
        sample: Tensor,
        tensors: list[Tensor],
        attributes: dict[str, Any],
    ) -> Node | None:
        empty = [dim for dim, size in enumerate(sample.shape) if is_same_size(size, 0)]
        if len(empty) != 1:
            return None
        node = RowOp(self.site, compute, nodes, sample, empty[0], tensors)
        vars(node).update(attributes)
        return node


def _filled(function: Function, form: tuple[Args, Kwargs], count: int) -> Function:
    """Return a function of some tensors, which go where the slots of a call are."""
    args, kwargs = form
    if all(type(slot) is _Slot for slot in args[:count]) and len(args) >= count:
        rest = args[count:]
        return lambda *given: function(*given, *rest, **kwargs)

    def compute(*given: Tensor) -> Any:
        args, kwargs = map_nested(form, _Slot, given.__getitem__)
        return function(*args, **kwargs)

    return compute


def _part(function: Function, place: int, *tensors: Tensor) -> Tensor:
    return function(*tensors)[place]


def leader(operands: Iterable[Any]) -> Node | None:
    """Return the node whose rows a call of several operands should follow."""
    best = None
    for node in operands:
        if isinstance(node, Node) and (best is None or _rank(node) > _rank(best)):
            best = node
    return best


def _rank(node: Node) -> tuple[bool, bool, bool]:
    return not is_same_size(node.rows, 1), type(node) is not Fill, not node.whole


def spares_rows(dims: Any, node: Node) -> bool:
    """Return whether `dims` is one or more dimensions of a node, none of which has its rows."""
    listed = dims if isinstance(dims, list | tuple) else [dims]
    return bool(listed) and all(type(d) is int and d % node.ndim != node.axis for d in listed)


def is_size(value: object) -> bool:
    """Return whether a value is an integer, or a compiler's symbol for one."""
    return type(value) is int or isinstance(value, torch.SymInt)
