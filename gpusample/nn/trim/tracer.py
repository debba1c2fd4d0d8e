"""The tracer of a forward pass on a batch, in which known layers compute only what is needed."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric import EdgeIndex
from torch_geometric.nn import GATConv, GATv2Conv, GCNConv, JumpingKnowledge, MessagePassing
from torch_geometric.utils import add_self_loops, scatter

from gpusample.core.reporting import warn_once
from gpusample.nn.tracing import layers
from gpusample.nn.tracing.layers import ON_PAIRS, LayerCall
from gpusample.nn.tracing.modules import frozen, intercepting, tensors_of, twin
from gpusample.nn.tracing.nodes import (
    Constant,
    DeferredInput,
    Node,
    Plan,
    RowOp,
    flattened,
    found,
    mapped,
)
from gpusample.nn.tracing.rules import Args, Function, Kwargs, is_dense
from gpusample.nn.tracing.tracer import Proxy, Tracer
from gpusample.nn.trim.aggregate import aggregate, gcn_weights
from gpusample.nn.trim.layout import BatchEdges, BatchLayout, Cut
from gpusample.nn.trim.origins import Note, Origins, OtherRows, caller, label, name_of, names_in

_BRANCHES = {Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.item, Tensor.tolist}
_IDS = (torch.int32, torch.int64)


class _Passing(Node):
    """A value whose inputs are the sources, the targets, and then the edges' attributes."""

    def __init__(self, call: LayerCall, edges: BatchEdges, note: Note) -> None:
        self._edges, self._note, self._keys = edges, note, tuple(call.attributes)
        super().__init__([call.sources, call.targets, *call.attributes.values()], edges.sizes[1], 2)
        self.origin = call.origin or OtherRows.PICKED

    def plan(self, rows: int) -> Plan:
        cut = self._edges.cut(rows)
        self._count = cut.edge_index.size(1)
        sources, targets, attributes = self._needs(cut)
        return functools.partial(self._compute, cut), [
            sources,
            targets,
            *[attributes] * len(self._keys),
        ]

    def constants(self) -> Iterable[Tensor]:
        return [self._edges.edge_index]

    def keep(self, tensor: Tensor, why: str) -> None:
        super().keep(tensor, why)
        self._note.ran(tensor.size(0), self._count, why if self.whole else "")

    def _edge_rows(self, cut: Cut) -> int:
        return (cut if cut.ids is None else self._edges).edge_index.size(1)

    def _needs(self, cut: Cut) -> tuple[int | None, int | None, int]:
        raise NotImplementedError

    def _compute(self, cut: Cut, sources: Any, targets: Any, /, *attributes: Tensor) -> Tensor:
        raise NotImplementedError


class Aggregated(_Passing):
    """The sum, mean or extreme of each target's sources, after GCN's normalisation if any."""

    def __init__(
        self,
        call: LayerCall,
        edges: BatchEdges,
        note: Note,
        how: str,
        loop_weight: float | None = None,
    ) -> None:
        self._how, self._loop_weight = how, loop_weight
        super().__init__(call, edges, note)
        if not loop_weight:
            self.inputs = [call.sources, call.sources, *self.inputs[2:]]  # reads no target

    def _needs(self, cut: Cut) -> tuple[int | None, int | None, int]:
        source = self.inputs[0]
        in_place = isinstance(source, DeferredInput) and source.deferred.rows is None
        normalised = self._loop_weight is not None and cut.rows > 0  # by all the edges
        return (
            None if in_place else cut.sources,
            cut.rows if self._loop_weight else None,
            self._edges.edge_index.size(1) if normalised else self._edge_rows(cut),
        )

    def _compute(self, cut: Cut, sources: Any, targets: Any, /, *attributes: Tensor) -> Tensor:
        weights, loops = attributes[0] if attributes else None, None
        if self._loop_weight is not None and cut.rows > 0:
            dtype = (sources.sample() if isinstance(sources, DeferredInput) else sources).dtype
            weights, loops = gcn_weights(self._edges, weights, self._loop_weight, dtype)
        table: Any = sources.deferred.table if isinstance(sources, DeferredInput) else sources
        if weights is None and not table.is_floating_point():  # which the kernels do not take
            rows = sources.deferred.leading(cut.sources) if table is not sources else sources
            starts, ends = cut.edge_index.long()
            return scatter(rows[starts], ends, 0, cut.rows, self._how)
        out = aggregate(sources, cut, self._how, None if weights is None else cut.pick(weights))
        if loops is None or not self._loop_weight:
            return out
        return torch.addcmul(out, loops[: cut.rows, None], targets)


class Combined(Aggregated):
    """A linear map of the aggregate, plus one of the target's own row: SAGE or GraphConv.

    Recording the layer's own forward gives the same, but doubles the Python of a small batch.
    """

    def __init__(
        self, call: LayerCall, edges: BatchEdges, note: Note, how: str, maps: tuple[Any, Any]
    ) -> None:
        super().__init__(call, edges, note, how)
        self.inputs = [call.sources, call.targets, *self.inputs[2:]]
        self._maps = [(own["weight"], own["bias"]) for own in (m._parameters for m in maps)]

    def constants(self) -> Iterable[Tensor]:
        return [*super().constants(), *found(self._maps, Tensor)]

    def _needs(self, cut: Cut) -> tuple[int | None, int | None, int]:
        sources, _, attributes = super()._needs(cut)
        return sources, cut.rows, attributes

    def _compute(self, cut: Cut, sources: Any, targets: Any, /, *attributes: Tensor) -> Tensor:
        out = F.linear(super()._compute(cut, sources, None, *attributes), *self._maps[0])
        # In place, which spares two tensors of its size. Autocast does not convert for that.
        weight, bias = self._maps[1]
        out = out.addmm_(targets.to(out.dtype), weight.to(out.dtype).T)
        return out if bias is None else out.add_(bias)


class Applied(_Passing):
    """A layer's own forward, on the leading rows and the edges into them."""

    def __init__(
        self, layer: MessagePassing, call: LayerCall, edges: BatchEdges, note: Note
    ) -> None:
        self._layer, self._on_pairs = frozen(layer), type(layer) in ON_PAIRS
        self._has_own_row = not call.paired or bool(vars(layer).get("add_self_loops"))
        super().__init__(call, edges, note)

    def constants(self) -> Iterable[Tensor]:
        return [*super().constants(), *tensors_of(self._layer)]

    def try_out(self) -> Tensor:
        layer, self._layer = self._layer, frozen(self._layer).eval()  # leaves statistics alone
        try:
            return super().try_out()
        finally:
            self._layer = layer

    def _needs(self, cut: Cut) -> tuple[int | None, int | None, int]:
        own = min(cut.rows, self._edges.sizes[0]) if self._has_own_row else 0
        return max(cut.sources, own), cut.rows, self._edge_rows(cut)

    def _compute(self, cut: Cut, sources: Any, targets: Any, /, *attributes: Tensor) -> Tensor:
        layer, edge_index = self._layer, cut.edge_index
        named = {key: cut.pick(rows) for key, rows in zip(self._keys, attributes, strict=True)}
        if isinstance(layer, GATConv | GATv2Conv) and layer.add_self_loops:
            return _attend(layer, sources, targets, edge_index, named.get("edge_attr"))
        if self._on_pairs:
            return layer.forward((sources, targets), edge_index, **named)
        return layer.forward(sources, edge_index, **named)[: cut.rows]


def _attend(
    layer: GATConv | GATv2Conv,
    sources: Tensor,
    targets: Tensor,
    edge_index: Tensor,
    edge_attr: Tensor | None,
) -> Tensor:
    """GAT with its self-loops. It would remove those among the edges, for which the host waits.

    They go to a spare target instead.
    """
    rows, count = targets.size(0), edge_index.size(1)
    starts, ends = edge_index
    edge_index = torch.stack([starts, ends.masked_fill(starts == ends, rows)])
    edge_index, edge_attr = add_self_loops(edge_index, edge_attr, layer.fill_value, rows + 1)
    count += min(rows, sources.size(0))
    targets = torch.cat([targets, targets.new_zeros(1, targets.size(1))])
    edge_attr = None if edge_attr is None else edge_attr[:count]
    plain = twin(layer, add_self_loops=False)
    return plain.forward((sources, targets), edge_index[:, :count], edge_attr)[:rows]


class Kept(RowOp):
    """A module that is given the rows that are kept, and returns as many of its input's width."""

    def __init__(
        self, module: nn.Module, args: Any, kwargs: dict[str, Any], rank: int, fewest: int
    ) -> None:
        self._module, self._fewest = frozen(module), fewest
        super().__init__(*flattened(self._module.forward, args, kwargs), rank)

    def plan(self, rows: int) -> Plan:
        if rows == 0:
            return lambda first, *rest: first, [0] * len(self.inputs)
        return super().plan(max(rows, min(self._fewest, self.rows)))

    def constants(self) -> Iterable[Tensor]:
        return [*super().constants(), *self._module.parameters()]


class IndexSelect(Node):
    """`value[index]`, where all of the index is below `bound`."""

    def __init__(self, value: Node, index: Tensor, bound: int) -> None:
        self._index, self._bound = index, bound
        super().__init__([value], index.size(0), value.rank + index.dim() - 1)

    def plan(self, rows: int) -> Plan:
        return lambda tensor: tensor[self._index[:rows]], [self._bound if rows else 0]

    def constants(self) -> Iterable[Tensor]:
        return [self._index]


class TrimTracer(Tracer):
    """One call of a model on one batch."""

    def __init__(
        self, model: nn.Module, layout: BatchLayout, origins: Origins, exact: bool
    ) -> None:
        super().__init__()
        self._model, self._layout, self._exact = model, layout, exact
        self.origins = origins
        self.notes: list[Note] = []
        self._edges: dict[int, list[BatchEdges]] = {}
        self._names: dict[int, str] = {}
        self._costly_line = ""  # the last for which a layer ran whole

    def intercepts(self, module: nn.Module) -> bool:
        kind = type(module)
        return (
            isinstance(module, MessagePassing)
            or kind is JumpingKnowledge
            or (kind in layers.STATISTICS and not self._exact)
        )

    def call(self, module: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
        """Stands in for an intercepted module's `forward`."""
        if self._paused:
            return type(module).forward(module, *args, **kwargs)
        if isinstance(module, MessagePassing):
            return self._layer(module, args, kwargs)
        value = None if self.stopped else self.quietly(kept_rows, module, args, kwargs)
        return self.handle(value) if value else type(module).forward(module, *args, **kwargs)

    def handle(self, value: Node) -> Proxy:
        value.origin = self.origins.of_value(value)
        return super().handle(value)

    def force(self, values: Sequence[Node], why: Callable[[], str]) -> None:
        super().force(values, why)
        for value in values:
            self.origins.note(value.tensor, value.origin)

    def run(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        result = function(*args, **kwargs)
        self.origins.follow(function, args, kwargs, result)
        return result

    def stop(self, why: str) -> None:
        if not self.stopped:
            why = f"{why}, at {caller()[1]}"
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
        module, line = caller()
        if any(note.rows is None for note in self.notes):
            self._costly_line = line
        place = f" in {self._label(module)}" if module not in (None, self._model) else ""
        return f"{name_of(function)}{place} needs all rows, at {line}"

    def before_call(self, function: Function, written: bool) -> None:
        if written:
            self._edges = {}  # what has been found out about them may no longer hold
        elif self._costly_line and function in _BRANCHES and self._costly_line == caller()[1]:
            warn_once(
                f"trim cannot trace {type(self._model).__name__} past {self._costly_line}, where "
                "Python reads a tensor's value. The layers before that line run whole."
            )

    def other_rule(self, function: Function, args: Args, kwargs: Kwargs) -> Node | None:
        if function in (Tensor.index_select, torch.index_select) and args[1:2] == (0,):
            args = args[0], *args[2:]
        elif function is not Tensor.__getitem__:
            return None
        if len(args) != 2 or not isinstance(value := args[0], Node) or value.whole:
            return None
        index = self.computed(args[1], lambda: self.why(function))
        if not (is_dense(index) and index.dtype in _IDS and index.dim()):
            return None
        bound = self._layout.bound(index, value.rows)
        if bound is None:
            return None
        picked = IndexSelect(value, index, bound)
        picked.origin = self.origins.by_index(index) or OtherRows.PICKED
        return picked

    def _label(self, module: Any) -> str:
        self._names = self._names or names_in(self._model)
        return label(module, self._names)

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
        if reason := self.stopped or layers.obstacle(layer):
            return reason
        if isinstance(call := layers.read_call(layer, args, kwargs), str):
            return call
        if isinstance(edges := self._edges_of(call), str):
            return edges
        note.all_rows, note.all_edges = call.targets.rows, edges.edge_index.size(1)
        origin = self.origins.of_value(call.targets) or self.origins.by_length(call.targets.rows)
        call = call._replace(origin=origin)
        kind, how = type(layer), layers.REDUCTIONS.get(type(layer.aggr_module))
        if call.paired and kind not in layers.ON_PAIRS:
            return "it is given a pair"
        if kind in layers.NORMALISING:
            if how != "sum":
                return "it normalises by degree, but does not sum"
            return lambda: self._normalised(layer, call, edges, note)
        if kind in layers.SUMMING and how and (how in ("sum", "mean") or not call.attributes):
            if maps := layers.linear_maps(layer):
                return lambda: self.handle(Combined(call, edges, note, how, maps))

            def propagate(_: object, x: Sequence[Tensor], **rest: object) -> Tensor:
                own = call._replace(sources=_value(x[0]))
                return self.handle(Aggregated(own, edges, note, how))

            return lambda: kind.forward(twin(layer, propagate=propagate), *args, **kwargs)
        if reason := layers.inner_obstacle(layer, self._exact):
            return reason
        value = Applied(layer, call, edges, note)
        if any(map(nn.parameter.is_lazy, value.constants())):
            value.sample()  # sizes them now, in the plain model's order, even if it is skipped
        return lambda: self.handle(value)

    def _normalised(self, layer: Any, call: LayerCall, edges: BatchEdges, note: Note) -> Tensor:
        """GCN or LightGCN. A linear map commutes with the sum, and has fewer rows after it."""
        loop_weight = layers.loop_weight(layer, bool(call.attributes))

        def summed(x: Node) -> Tensor:
            own = call._replace(sources=x, targets=x)
            return self.handle(Aggregated(own, edges, note, "sum", loop_weight))

        if type(layer) is not GCNConv:
            return summed(call.sources)
        linear = layer.lin
        if layers.is_linear(linear) and linear.bias is None:
            out = linear(summed(call.sources))
        else:
            out = summed(_value(linear(self.handle(_alias(call.sources)))))
        return out if layer.bias is None else out + layer.bias

    def _edges_of(self, call: LayerCall) -> BatchEdges | str:
        given = call.edge_index
        if isinstance(given, Node):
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
        seen.append(BatchEdges(edge_index, sizes, hops, self._layout.fixed))
        return seen[-1]


def kept_rows(module: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Node | None:
    """The value of a norm on the kept rows, or of an LSTM over layers. None to trace the module."""
    jumping = type(module) is JumpingKnowledge
    if not (module.mode == "lstm" if jumping else layers.mixes_rows(module)):
        return None
    if any(layers.is_hooked(part) for part in module.modules() if part is not module):
        return None
    tensors = found((args, kwargs), Tensor)
    if not (tensors and all(isinstance(t, Proxy) or (is_dense(t) and t.dim()) for t in tensors)):
        return None
    args, kwargs = mapped((args, kwargs), Tensor, _value)
    first, *rest = values = found((args, kwargs), Node)
    if any(value.rows != first.rows for value in rest) or not all(v.by_rows for v in values):
        return None
    return Kept(module, args, kwargs, first.rank, fewest=1 if jumping else 2)


def _value(tensor: Tensor) -> Node:
    return tensor.stands_for if isinstance(tensor, Proxy) else Constant(tensor)


def _alias(value: Node) -> Node:
    """A value that is about to get a second handle."""
    value.aliased = True
    return value
