"""Proves from a layer's operations that a node's output needs only its in-edges and their sources.

The layer runs on shadows, which have no values that could hide anything, and each operator must
have a rule. It runs twice, at the whole graph's size and at a small one, and must do the same both
times, since a batch has yet another size.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch_geometric.nn import JumpingKnowledge, MessagePassing, aggr

from gpusample.nn.inference.layers import TARGETS, GraphLayer, RowLayer
from gpusample.nn.inference.operators import (
    SCATTERS,
    Kind,
    NodeIndex,
    Operation,
    Plain,
    Rows,
    Sets,
    Shadow,
    kind_of_result,
    shadow,
)
from gpusample.nn.inference.passes import modules_of
from gpusample.nn.tracing import layers
from gpusample.nn.tracing.modules import ModuleState, frozen, intercepting, tensors_of, twin
from gpusample.nn.tracing.nodes import Untraceable, found, mapped, under
from gpusample.nn.trim import origins
from gpusample.nn.trim.origins import line_of

Sizes = tuple[int, int, int]  # the numbers of sources, targets and edges
_FILLED = {"zeros", "ones", "full", "empty", "empty_strided", "scalar_tensor"}
_KNOWN = layers.ON_PAIRS | layers.ON_ONE | layers.NORMALISING
_HARMLESS = {
    *("__module__", "__doc__", "__init__", "__repr__", "__annotations__", "reset_parameters"),
    *("__firstlineno__", "__static_attributes__"),  # since Python 3.13
    *("propagate", "_orig_propagate", "_jinja_propagate", "collect"),  # PyG adds these to a class
}
_SHAPES = {"size", "stride", "repeats", "N"}  # arguments that only give the result's shape
_SMALL = (53, 59, 211)


@contextlib.contextmanager
def tracing(trace: "Trace") -> Iterator[None]:
    """Sends this thread's operators to the trace, with no autocast."""
    # In inference mode, composite operators would come whole, and not as their parts.
    with torch.inference_mode(False), under((False, None, None)), trace, _Shadowing():
        yield


class _Shadowing(TorchFunctionMode):
    """Gives a call shadows for all its tensors if it has one, so that their devices agree."""

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if not found((args, kwargs), Shadow):
            return func(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            args, kwargs = mapped((args, kwargs or {}), Tensor, _as_shadow)
            return func(*args, **kwargs)


def _as_shadow(tensor: Tensor) -> Shadow:
    if isinstance(tensor, Shadow):
        return tensor
    return shadow(tensor.shape, tensor.dtype, Plain.WEIGHT)


class Trace(TorchDispatchMode):
    """One run of a layer on shadows."""

    def __init__(self, sizes: Sizes, layer: object) -> None:
        super().__init__()
        self.sizes, self._sets = sizes, Sets(*sizes[:2], {}, list(sizes))
        self.history: list[object] = []  # the operations, less the numbers of rows
        self.failure = ""
        self.called: list[nn.Module] = []  # the known layers, and the layer's own aggregation
        self.scatters = 0  # over edges, outside those
        self._aggregation: Any = getattr(layer, "aggr_module", None)
        self._inside = self._paused = False

    def call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Stands in for the `forward` of layers and aggregations, some of which are known."""
        if rows := self._rows_of_known(module, args, kwargs):
            self.called.append(module)
            self.history.append(type(module))
            self._paused = True
            try:
                like = _sample_output(module, args, kwargs)
            finally:
                self._paused = False
            return shadow((rows.length, *like.shape[1:]), like.dtype, rows)
        before = self._inside
        if module is self._aggregation:
            self.called.append(module)
            self._inside = True
        try:
            return type(module).forward(module, *args, **kwargs)
        finally:
            self._inside = before

    def _rows_of_known(self, module: Any, args: Any, kwargs: dict[str, Any]) -> Rows | None:
        """Those of a known module's output, if its arguments are the usual ones."""
        tensors = found((args, kwargs), Tensor)
        rows: list[Any] = [getattr(tensor, "rows", None) for tensor in tensors]
        pairs = zip(tensors, rows, strict=True)
        if not (args and rows and all(own and t.size(own.dim) == own.length for t, own in pairs)):
            return None
        sources, targets = (Rows(0, (count,)) for count in self.sizes[:2])
        result = targets._replace(aggregated=True)
        if _is_lstm(module) and {*rows} <= {targets, result}:
            return result if result in rows else targets
        count = len(found(args[0], Tensor))
        if not (_is_known(module) and len(rows) > count):
            return None
        x, (edge_index, *attributes) = rows[:count], rows[count:]
        usual = edge_index == Rows(1, edge_index.sets, ids=NodeIndex.ENDS)
        usual = usual and all(own == Rows(0, edge_index.sets) for own in attributes)
        return result if usual and x in ([sources], [sources, targets], [sources, result]) else None

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if self._paused:
            return func(*args, **(kwargs or {}))
        try:
            return self._operate(func, args, kwargs or {})
        except Untraceable as error:
            self.failure = self.failure or f"at {origins.caller()[1]}, {error}"
            raise

    def _operate(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        name = name.strip("_") if name.endswith("__") else name.removesuffix("_")
        tensors = found((args, kwargs), Tensor)
        if torch.Tag.nondeterministic_seeded in func.tags and not _has_no_dropout(func, args):
            raise Untraceable(f"{name} is random")
        if tensors and not (found(tensors, Shadow) or name.startswith("new_")):
            literal = tensors[0].tolist() if name == "lift_fresh" else None  # from torch.tensor
            self.history.append((func, _named(func, args, kwargs, scalars=True), repr(literal)))
            return func(*args, **kwargs)
        args, kwargs = mapped((args, kwargs), Tensor, _as_shadow)
        named = _named(func, args, kwargs)
        operands: list[Shadow] = found(named, Shadow)
        if name == "_local_scalar_dense" and operands[0].kind is Plain.LAST_ID:
            return self.sizes[1] - 1
        if name in ("_local_scalar_dense", "equal", "is_nonzero", "nonzero"):
            raise Untraceable("Python reads a tensor's values, which a batch has only some of")
        outs = self._shapes(func, name, args, kwargs)
        call = Operation(name, named, found(outs, Tensor)[0], self._sets)
        kind = (
            self._kind(call, torch.Tag.pointwise in func.tags) if func.namespace == "aten" else None
        )
        if kind is None:
            raise Untraceable(
                f"{name} is not known to keep to a node's own row, its in-edges and their sources"
            )
        self._note(func, call, kind, _named(func, args, kwargs, scalars=True))
        return self._results(func, call, kind, outs)

    def _shapes(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The results on the meta device. A mask picks as many rows as name its subset."""

        def meta(part: Shadow) -> Tensor:
            dtype = torch.float32 if part.is_floating_point() else part.dtype
            return torch.empty(part.shape, dtype=dtype, device="meta")

        def picked(part: Shadow) -> Tensor:
            if part.dtype != torch.bool:
                return meta(part)
            return torch.empty(self._sets.picked_by(part), dtype=torch.int64, device="meta")

        if name.strip("_").startswith("index_put"):
            return meta(args[0])
        if name == "index":
            args = args[0], mapped(args[1], Shadow, picked)
        args, kwargs = mapped((args, kwargs), Shadow, meta)
        if any(own.name == "device" and own.kwarg_only for own in func._schema.arguments):
            kwargs = kwargs | {"device": "meta", "pin_memory": False}
        with _disable_current_modes():
            return func(*args, **kwargs)

    def _kind(self, call: Operation, pointwise: bool) -> Kind | None:
        kinds = {part.kind for part in call.operands}
        if call.name.removeprefix("new_").removesuffix("_like") in _FILLED:
            return Plain.UNIFORM
        if call.name == "arange" and call.out.size(0) == self.sizes[0] == self.sizes[1]:
            counts = (call.args.get("start", 0), call.args.get("step", 1)) == (0, 1)
            return Rows(0, (self.sizes[1],), ids=NodeIndex.OWN) if counts else Plain.FIXED
        if kinds & {Plain.UNKNOWN, Plain.SEALED, Plain.LAST_ID}:
            return None
        if any(isinstance(kind, Rows) for kind in kinds):
            return kind_of_result(call, pointwise)
        stays = pointwise or call.name in ("view", "unsqueeze", "expand", "fill", "_to_copy")
        stays = stays or call.name in ("slice", "select", "repeat", "zero", "detach")
        numbers = all(part.kind is Plain.UNIFORM or part.numel() == 1 for part in call.operands)
        return Plain.UNIFORM if call.operands and stays and numbers else Plain.FIXED

    def _note(self, func: Any, call: Operation, kind: Kind, scalars: dict[str, Any]) -> None:
        shape = [] if kind is Plain.UNIFORM else [*call.out.shape]
        if isinstance(kind, Rows):
            shape[kind.dim] //= kind.length
            if len(kind.sets) > 1 or (call.name in SCATTERS.split() and not self._inside):
                self.scatters += 1
        if kind is Plain.FIXED:  # such as the sum of a one for each node
            shape += [size for part in call.operands for size in part.shape]
        else:
            sized = {"end"} if call.name in ("slice", "arange") else set()
            scalars = {key: own for key, own in scalars.items() if key not in _SHAPES | sized}
        self.history.append((func, scalars, shape))

    def _results(self, func: Any, call: Operation, kind: Kind, outs: Any) -> Any:
        schema = func._schema
        if schema.is_mutable:
            target, changed = call.first, call.out.shape != call.first.shape
            if not schema.name.endswith("_") or changed or Plain.WEIGHT in _kinds(target.family):
                raise Untraceable(f"{call.name} writes where the operations cannot be followed")
            for part in target.family:
                self._sets.subsets.pop(id(part), None)
            target.write(kind)
            return target
        base = call.first if schema.returns[0].alias_info else None
        if call.name == "unbind" and (rows := call.first.rows) and rows.ids is NodeIndex.ENDS:
            ends = [Rows(0, rows.sets, ids=ids) for ids in (NodeIndex.SOURCES, NodeIndex.TARGETS)]
            return [shadow(call.out.shape, call.out.dtype, own, base) for own in ends]

        def result(out: Tensor) -> Shadow:
            # Besides its result, a norm or attention returns what only the backward pass needs.
            fits = not isinstance(kind, Rows) or (
                out.dim() == call.out.dim() and out.size(kind.dim) == call.out.size(kind.dim)
            )
            return shadow(out.shape, out.dtype, kind if fits else Plain.UNKNOWN, base)

        return mapped(outs, Tensor, result)


def _kinds(parts: list[Shadow]) -> list[Kind]:
    return [part.kind for part in parts]


def _is_lstm(module: Any) -> bool:
    return type(module) is JumpingKnowledge and module.mode == "lstm"


def _has_no_dropout(func: Any, args: Sequence[Any]) -> bool:
    return _named(func, args, {}).get("dropout_p", 1) == 0


def _named(func: Any, args: Sequence[Any], kwargs: Any, scalars: bool = False) -> dict[str, Any]:
    """An operator's arguments by name. With `scalars`, in a form that can be compared."""
    declared = func._schema.arguments
    named = {own.name: own.default_value for own in declared}
    named |= dict(zip(named, args, strict=False), **kwargs)
    if scalars:
        return {key: repr(mapped(own, Tensor, lambda _: None)) for key, own in named.items()}
    return named


def _sample_output(module: Any, args: Any, kwargs: Any) -> Tensor:
    """A known module's output for two nodes and two edges."""
    weight = next(filter(torch.is_floating_point, tensors_of(module)), torch.empty(0))
    with intercepting((), None):

        def small(part: Any) -> Tensor:
            shape = [2 if dim == part.rows.dim else size for dim, size in enumerate(part.shape)]
            dtype = weight.dtype if part.is_floating_point() else part.dtype
            return torch.zeros(shape, dtype=dtype, device=weight.device)

        kwargs = {k: 2 if k == "dim_size" else v for k, v in kwargs.items() if k != "size"}
        args, kwargs = mapped((args, kwargs), Tensor, small)
        out: Tensor = frozen(module).forward(*args, **kwargs)
        return out


def _is_known(layer: nn.Module) -> bool:
    """Whether it is one of PyG's layers that are local, with no parts that could change that."""
    if not isinstance(layer, MessagePassing) or layers.loop_weight(layer, False) is not None:
        return False
    own = [*itertools.takewhile(lambda kind: kind not in _KNOWN, type(layer).__mro__)]
    if object in own:
        return False
    base = type(layer).__mro__[len(own)]
    if any(hasattr(base, name) for kind in own for name in vars(kind).keys() - _HARMLESS):
        return False
    if any(
        "propagate" in vars(kind) and not _is_generated(vars(kind)["propagate"]) for kind in own
    ):
        return False
    plain = twin(layer)
    object.__setattr__(plain, "__class__", base)  # a subclass that only builds it is no different
    return not (layers.obstacle(plain) or layers.inner_obstacle(plain, exact=True))


def _is_generated(method: Any) -> bool:
    """Whether PyG has written it for the class, in a module that it names after the method."""
    return bool(method.__module__.endswith("_propagate"))


def prove_graph_layer(
    layer: GraphLayer, like: dict[str, Tensor], sizes: Sizes, distinct: bool
) -> bool:
    """Raises `Untraceable` unless the layer is local. `like` has rows like those of its inputs.

    Returns whether the layer is PyG's own, or its edges meet in one call of its aggregation alone.
    """

    def run(trace: Trace) -> object:
        sources, targets, count = trace.sizes
        x: Any = _input(like["x"], sources)
        x = (x, _input(like[TARGETS], targets)) if TARGETS in like else x
        edge_index = shadow((2, count), torch.int64, Rows(1, (count,), ids=NodeIndex.ENDS))
        edges = {key: _input(like[key], count) for key in layer.keys}
        if layer.loop_weight is None:
            return layer.function(x, edge_index, **edges)
        edges["edge_weight"] = shadow((count,), torch.float32, Rows(0, (count,)))
        return _normalised(layer.local, x, edge_index, edges)

    trace = _prove(run, layer.function, sizes, distinct)
    if trace.called == [layer.function] and not trace.scatters:
        return True
    return trace.called == [getattr(layer.function, "aggr_module", None)] and not trace.scatters


def prove_row_layer(layer: RowLayer, like: Sequence[Tensor], count: int) -> None:
    """Raises `Untraceable` unless each row of the output depends on that row of the inputs."""

    def run(trace: Trace) -> object:
        return layer.function(*(_input(rows, trace.sizes[1]) for rows in like))

    _prove(run, layer.function, (count, count, 0), False)


def _input(like: Tensor, count: int) -> Shadow:
    return shadow((count, *like.shape[1:]), like.dtype, Rows(0, (count,)))


def _normalised(layer: Any, x: Any, edge_index: Shadow, edges: dict[str, Shadow]) -> object:
    """Calls a layer whose edges are normalised beforehand, so it must pass them on as they are."""
    weights = edges["edge_weight"]
    kinds = edge_index.kind, weights.kind

    def propagate(given: object, *args: Any, **kwargs: Any) -> object:
        if given is not edge_index or kwargs.get("edge_weight") is not weights:
            raise Untraceable("it changes the edges or the weights that it normalises by degree")
        edge_index.kind, weights.kind = kinds
        out = layer.propagate(given, *args, **kwargs)
        edge_index.kind = weights.kind = Plain.SEALED
        return out

    edge_index.kind = weights.kind = Plain.SEALED
    return twin(layer, propagate=propagate)(x, edge_index, **edges)


def _prove(run: Callable[[Trace], object], layer: object, sizes: Sizes, distinct: bool) -> Trace:
    modules, traces = modules_of(layer), []
    taken = [m for m in modules if isinstance(m, MessagePassing | aggr.Aggregation)]
    taken += [m for m in modules if type(m) is JumpingKnowledge]
    for own in (_SMALL, sizes):
        traces.append(trace := Trace(_told_apart(own, distinct), layer))
        snapshot = ModuleState(modules)
        try:
            with intercepting(taken, trace.call), tracing(trace):
                out = run(trace)
        except Exception as error:
            raise Untraceable(trace.failure or f"at {line_of(error)}, {error}") from error
        finally:
            snapshot.restore_attributes()
        if trace.failure:  # which the layer has caught
            raise Untraceable(trace.failure)
        expected, kind = Rows(0, (trace.sizes[1],)), getattr(out, "kind", None)
        if not (kind is Plain.UNIFORM or (isinstance(kind, Rows) and kind[:3] == expected[:3])):
            raise Untraceable("the rows of its output are not the nodes in their order")
        if isinstance(kind, Rows) and kind.ids:
            raise Untraceable("it returns the nodes' positions, which differ in a batch")
    if traces[0].history != traces[1].history:
        raise Untraceable("what it computes depends on the number of nodes or edges")
    return traces[1]


def _told_apart(sizes: Sizes, distinct: bool) -> Sizes:
    """Nearly the same sizes, all different, and none so small that it would broadcast."""
    sources, targets, edges = (max(size, 3) for size in sizes)
    sources = sources + (sources == targets) if distinct else targets
    while edges in (sources, targets):
        edges += 1
    return sources, targets, edges
