"""The recording of a forward pass on a batch, in which known layers compute only what is needed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric import EdgeIndex
from torch_geometric.nn import GCNConv, JumpingKnowledge, MessagePassing

from gpusample.core.reporting import warn_once
from gpusample.nn import known, report
from gpusample.nn.edges import Edges
from gpusample.nn.known import LayerCall
from gpusample.nn.layout import Layout
from gpusample.nn.modules import intercepting, twin
from gpusample.nn.origins import Origins, Other
from gpusample.nn.passing import Aggregated, Applied, Combined, Kept, Picked
from gpusample.nn.recording import Handle, Recording
from gpusample.nn.report import Note
from gpusample.nn.rules import Args, Function, Kwargs, is_dense
from gpusample.nn.values import Given, Value, found, mapped

_BRANCHES = {Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.item, Tensor.tolist}
_IDS = (torch.int32, torch.int64)


class Trimming(Recording):
    """One call of a model on one batch."""

    def __init__(self, model: nn.Module, layout: Layout, origins: Origins, exact: bool) -> None:
        super().__init__()
        self._model, self._layout, self._exact = model, layout, exact
        self.origins = origins
        self.notes: list[Note] = []
        self._edges: dict[int, list[Edges]] = {}
        self._names: dict[int, str] = {}
        self._costly_line = ""  # the last for which a layer ran whole

    def intercepts(self, module: nn.Module) -> bool:
        kind = type(module)
        return (
            isinstance(module, MessagePassing)
            or kind is JumpingKnowledge
            or (kind in known.STATISTICS and not self._exact)
        )

    def call(self, module: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
        """Stands in for an intercepted module's `forward`."""
        if self._paused:
            return type(module).forward(module, *args, **kwargs)
        if isinstance(module, MessagePassing):
            return self._layer(module, args, kwargs)
        value = None if self.stopped else self.quietly(kept_rows, module, args, kwargs)
        return self.handle(value) if value else type(module).forward(module, *args, **kwargs)

    def handle(self, value: Value) -> Handle:
        value.origin = self.origins.of_value(value)
        return super().handle(value)

    def force(self, values: Sequence[Value], why: Callable[[], str]) -> None:
        super().force(values, why)
        for value in values:
            self.origins.note(value.tensor, value.origin)

    def run(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        result = function(*args, **kwargs)
        self.origins.follow(function, args, kwargs, result)
        return result

    def stop(self, why: str) -> None:
        if not self.stopped:
            why = f"{why}, at {report.caller()[1]}"
            warn_once(f"trim cannot trace {type(self._model).__name__}, so it runs whole: {why}")
        super().stop(why)

    def _put_off(self, *args: Any) -> Any:
        try:
            return super()._put_off(*args)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # on a sample of no rows; on all rows it may work, or fail as it should
            return None

    def why(self, function: Function) -> str:
        module, line = report.caller()
        if any(note.rows is None for note in self.notes):
            self._costly_line = line
        place = f" in {self._label(module)}" if module not in (None, self._model) else ""
        return f"{report.name_of(function)}{place} needs all rows, at {line}"

    def before_call(self, function: Function, written: bool) -> None:
        if written:
            self._edges = {}  # what has been found out about them may no longer hold
        elif (
            self._costly_line and function in _BRANCHES and self._costly_line == report.caller()[1]
        ):
            warn_once(
                f"trim cannot trace {type(self._model).__name__} past {self._costly_line}, where "
                "Python reads a tensor's value. The layers before that line run whole."
            )

    def other_rule(self, function: Function, args: Args, kwargs: Kwargs) -> Value | None:
        if function in (Tensor.index_select, torch.index_select) and args[1:2] == (0,):
            args = args[0], *args[2:]
        elif function is not Tensor.__getitem__:
            return None
        if len(args) != 2 or not isinstance(value := args[0], Value) or value.whole:
            return None
        index = self.computed(args[1], lambda: self.why(function))
        if not (is_dense(index) and index.dtype in _IDS and index.dim()):
            return None
        bound = self._layout.bound(index, value.rows)
        if bound is None:
            return None
        picked = Picked(value, index, bound)
        picked.origin = self.origins.by_index(index) or Other.PICKED
        return picked

    def _label(self, module: Any) -> str:
        self._names = self._names or report.names_in(self._model)
        return report.label(module, self._names)

    def _layer(self, layer: MessagePassing, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
        self.notes.append(note := Note(layer))
        route = self.quietly(self._route, layer, args, kwargs, note)
        if not isinstance(route, str):
            return route()
        note.why, note.rows = route, note.all_rows or 0
        note.edges = note.all_edges
        args, kwargs = self.computed((args, kwargs), lambda: f"{self._label(layer)} runs whole")
        with intercepting((), None):
            return type(layer).forward(layer, *args, **kwargs)

    def _route(
        self, layer: MessagePassing, args: tuple[Any, ...], kwargs: Kwargs, note: Note
    ) -> Callable[[], Any] | str:
        """What gives the layer's output, or why it has to run whole."""
        if reason := self.stopped or known.obstacle(layer):
            return reason
        if isinstance(call := known.read_call(layer, args, kwargs), str):
            return call
        if isinstance(edges := self._edges_of(call), str):
            return edges
        note.all_rows, note.all_edges = call.targets.rows, edges.edge_index.size(1)
        origin = self.origins.of_value(call.targets) or self.origins.by_length(call.targets.rows)
        call = call._replace(origin=origin)
        kind, how = type(layer), known.REDUCTIONS.get(type(layer.aggr_module))
        if call.paired and kind not in known.ON_PAIRS:
            return "it is given a pair"
        if kind in known.NORMALISING:
            if how != "sum":
                return "it normalises by degree, but does not sum"
            return lambda: self._normalised(layer, call, edges, note)
        if kind in known.SUMMING and how and (how in ("sum", "mean") or not call.attributes):
            if maps := known.linear_maps(layer):
                return lambda: self.handle(Combined(call, edges, note, how, maps))

            def propagate(_: object, x: Sequence[Tensor], **rest: object) -> Tensor:
                own = call._replace(sources=_value(x[0]))
                return self.handle(Aggregated(own, edges, note, how))

            return lambda: kind.forward(twin(layer, propagate=propagate), *args, **kwargs)
        if reason := known.inner_obstacle(layer, self._exact):
            return reason
        value = Applied(layer, call, edges, note)
        if any(map(nn.parameter.is_lazy, value.constants())):
            value.sample()  # sizes them now, in the plain model's order, even if it is skipped
        return lambda: self.handle(value)

    def _normalised(self, layer: Any, call: LayerCall, edges: Edges, note: Note) -> Tensor:
        """GCN or LightGCN. A linear map commutes with the sum, and has fewer rows after it."""
        loop_weight = known.loop_weight(layer, bool(call.attributes))

        def summed(x: Value) -> Tensor:
            own = call._replace(sources=x, targets=x)
            return self.handle(Aggregated(own, edges, note, "sum", loop_weight))

        if type(layer) is not GCNConv:
            return summed(call.sources)
        linear = layer.lin
        if known.is_linear(linear) and linear.bias is None:
            out = linear(summed(call.sources))
        else:
            out = summed(_value(linear(self.handle(_alias(call.sources)))))
        return out if layer.bias is None else out + layer.bias

    def _edges_of(self, call: LayerCall) -> Edges | str:
        given = call.edge_index
        if isinstance(given, Value):
            given = self.computed(given, lambda: "it makes another layer's edges")
        edge_index = given.as_tensor() if isinstance(given, EdgeIndex) else given
        if not (
            is_dense(edge_index) and edge_index.dtype in _IDS and edge_index.shape[:-1] == (2,)
        ):
            return "its edges are not a tensor of shape [2, edges]"
        if call.sources.rank != 2 or call.targets.rank != 2:
            return "its input is not a matrix"
        if any(value.rows != edge_index.size(1) for value in call.attributes.values()):
            return "an edge attribute does not have a row for each edge"
        sizes, seen = (
            (call.sources.rows, call.targets.rows),
            self._edges.setdefault(id(edge_index), []),
        )
        for edges in seen:
            if edges.sizes == sizes:
                return edges
        hops = self._layout.hops(given, sizes)
        if hops is None and self._layout.fixed:
            return "its edges are not by hop, and a compiled or captured step cannot count them"
        seen.append(Edges(edge_index, sizes, hops, self._layout.fixed))
        return seen[-1]


def kept_rows(module: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Value | None:
    """The value of a norm on the kept rows, or of an LSTM over layers. None to trace the module."""
    jumping = type(module) is JumpingKnowledge
    if not (module.mode == "lstm" if jumping else known.mixes_rows(module)):
        return None
    if any(known.is_hooked(part) for part in module.modules() if part is not module):
        return None
    tensors = found((args, kwargs), Tensor)
    if not (tensors and all(isinstance(t, Handle) or (is_dense(t) and t.dim()) for t in tensors)):
        return None
    args, kwargs = mapped((args, kwargs), Tensor, _value)
    first, *rest = values = found((args, kwargs), Value)
    if any(value.rows != first.rows for value in rest) or not all(v.by_rows for v in values):
        return None
    return Kept(module, args, kwargs, first.rank, fewest=1 if jumping else 2)


def _value(tensor: Tensor) -> Value:
    return tensor.stands_for if isinstance(tensor, Handle) else Given(tensor)


def _alias(value: Value) -> Value:
    """A value that is about to get a second handle."""
    value.aliased = True
    return value
