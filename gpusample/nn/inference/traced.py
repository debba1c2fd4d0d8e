"""Reads a model as steps by recording its forward pass, as `trim` does."""

import collections
import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import JumpingKnowledge, MessagePassing

from gpusample.nn.inference.graph import EdgesOf, InferenceGraph, Layered, ModelInputs, sample_rows
from gpusample.nn.inference.layers import TARGETS, GraphLayer, RowLayer
from gpusample.nn.inference.passes import (
    Input,
    Key,
    LayerPass,
    Program,
    edge_keys,
    leaves,
    modules_of,
    takes_edges,
)
from gpusample.nn.tracing.layers import LayerCall, read_call
from gpusample.nn.tracing.modules import ModuleState, frozen, intercepting, tensors_of, twin
from gpusample.nn.tracing.nodes import Node, Untraceable, ancestry, mapped, replay
from gpusample.nn.tracing.rules import Function, Kwargs
from gpusample.nn.tracing.tracer import Proxy, Tracer
from gpusample.nn.trim import origins
from gpusample.nn.trim.layout import Stores, field
from gpusample.nn.trim.tracer import kept_rows
from gpusample.pyg.private import raw_stores

_MOST_MOVED = 2**24  # bytes of a field that has no rows of nodes or edges


class _GraphAttribute(Node):
    """One of the graph's attributes, which may be far too large to read."""

    def __init__(self, value: Any, device: torch.device) -> None:
        self.input, self._device = Input(value), device
        super().__init__((), value.shape[0], len(value.shape))

    def try_out(self) -> Tensor:
        return sample_rows(self.input.value, 1)[:0].to(self._device)


class _GraphEdges(Node):
    """A relation's `edge_index`, which the model may only pass to its layers."""

    by_rows = False

    def __init__(self, relation: int) -> None:
        self.relation = relation
        super().__init__((), 2, 2)


class _Output(Node):
    """What a message-passing layer gives."""

    def __init__(self, name: str, layer: MessagePassing, call: LayerCall) -> None:
        # Its own hooks have been recorded with the rest.
        hooks: dict[str, object] = {
            f"_forward_{kind}": collections.OrderedDict() for kind in ("hooks", "pre_hooks")
        }
        self.layer = twin(frozen(layer), **hooks)
        self.name, self.call = name, call
        inputs = [call.sources, call.targets, *call.attributes.values()]
        super().__init__(inputs, call.targets.rows, 2)

    def constants(self) -> Iterable[Tensor]:
        return tensors_of(self.layer)

    def try_out(self) -> Tensor:
        sources, targets, *attributes = (value.sample() for value in self.inputs)
        edge_index = torch.empty((2, 0), dtype=torch.int64, device=sources.device)
        named = dict(zip(self.call.attributes, attributes, strict=True))
        x = (sources, targets) if self.call.paired else sources
        return frozen(self.layer)(x, edge_index, **named)


class _GraphTracer(Tracer):
    """A forward pass on the whole graph, of which nothing may be computed."""

    def __init__(self, source: InferenceGraph, names: dict[int, str]) -> None:
        super().__init__()
        self._shape, self._names = source.shape, names

    def force(self, values: Any, why: Any) -> None:
        if not all(value.whole for value in values):
            raise Untraceable(why())

    def why(self, function: Function) -> str:
        return f"{origins.name_of(function)} needs the whole graph at once"

    def call(self, module: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
        if self._paused or not isinstance(module, MessagePassing):
            value = None if self._paused else kept_rows(module, args, kwargs)
            return self.handle(value) if value else type(module).forward(module, *args, **kwargs)
        name = origins.label(module, self._names)
        if isinstance(call := read_call(module, args, kwargs), str):
            raise Untraceable(f"{name} cannot run in batches, since {call}")
        if not isinstance(call.edge_index, _GraphEdges):
            raise Untraceable(f"{name} is given other edges than the graph's")
        shape, relation = self._shape, call.edge_index.relation
        source, target = shape.ends[relation]
        sizes = [shape.num_nodes[source], shape.num_nodes[target]]
        sizes += [shape.num_edges[relation]] * len(call.attributes)
        value = _Output(name, module, call)
        if [part.rows for part in value.inputs] != sizes or (source != target and not call.paired):
            raise Untraceable(f"{name} is not given a row for each of its nodes and edges")
        if any(map(nn.parameter.is_lazy, module.parameters())):
            value.sample()
        return self.handle(value)


def trace(
    model: Any, given: ModelInputs | Layered, source: InferenceGraph, device: torch.device
) -> Program:
    """The steps of a model. `Untraceable` says at which line it does what steps cannot."""
    parts, modules = list(leaves(model, "model")), modules_of(model)
    names = {
        id(module): ".".join(filter(None, (path, name)))
        for path, part in parts
        if isinstance(part, nn.Module)
        for name, module in part.named_modules()
    }
    recording, snapshot = _GraphTracer(source, names), ModuleState(modules)
    graph = _graph(source, recording, device)
    taken = [m for m in modules if isinstance(m, MessagePassing) or type(m) is JumpingKnowledge]
    try:
        with intercepting(taken, recording.call), recording:
            out = _run_model([part for _, part in parts], graph, given)
        builder = _Builder(mapped(out, Proxy, lambda handle: handle.stands_for))
        return builder.program
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise Untraceable(f"at {origins.line_of(error)}, {error}") from error
    finally:
        snapshot.restore_attributes()


def _graph(source: InferenceGraph, recording: Tracer, device: torch.device) -> Any:
    """A copy of the graph, of its class and with all its fields. Those with rows are handles."""
    graph = copy.copy(source.data)
    stores, batched = raw_stores(graph), [*source.fields()]
    names = {(owner, key) for owner, key, _ in batched}
    for owner, fields in stores.items():
        for key, value in fields.items():
            small = isinstance(value, Tensor) and value.numel() * value.itemsize <= _MOST_MOVED
            if small and (owner, key) not in names:
                fields[key] = value.to(device, copy=True)
    for owner, key, value in batched:
        if isinstance(value, EdgesOf):
            stores[owner][key] = recording.handle(_GraphEdges(value.relation))
        elif isinstance(value, int):
            stores[owner][key] = value
        else:
            stores[owner][key] = recording.handle(_GraphAttribute(value.value, device))
    for fields in stores.values():
        for key in source.hidden:
            fields.pop(key, None)
    return graph


def _run_model(parts: list[Any], graph: Any, given: ModelInputs | Layered) -> Any:
    stores: Stores = raw_stores(graph)

    def read(key: str | None) -> Any:
        return graph if key is None else field(stores, key)

    if isinstance(given, ModelInputs):
        named = {name: read(key) for name, key in given.named.items()}
        return parts[0](*map(read, given.ordered), **named)
    x = read(given.x)
    for part in parts:
        edges = {name: read(given.edges[name]) for name in edge_keys(part, given.edges)}
        x = part(x, read("edge_index"), **edges) if takes_edges(part) else part(x)
    return x


class _Builder:
    """Cuts values into steps. Only what a layer takes or gives, and the result, is ever stored."""

    def __init__(self, out: Any) -> None:
        results: list[Node] = []
        mapped(out, Node, results.append)
        values = ancestry(results, lambda value: True)
        layers = [value for value in values if isinstance(value, _Output)]
        stored = {v.number: v for v in (*results, *(v for layer in layers for v in layer.inputs))}
        self._ends = {*stored, *(value.number for value in values if not _is_row_wise(value))}
        self._steps: list[LayerPass] = []
        self._keys: dict[int, Key] = {}
        wanted = [value for value in values if value.number in stored and _is_row_wise(value)]
        self._parts = {value.number: self._expression(value) for value in wanted}
        self._readers = collections.Counter(
            [*stored, *(read.number for _, reads in self._parts.values() for read in reads)]
        )
        for value in values:
            if value.number in stored:
                self._key(value)
        self.program = Program(self._steps, mapped(out, Node, self._result))

    def _expression(self, result: Node) -> tuple[list[Node], list[Node]]:
        """The row-wise values up to one that is stored, and the stored ones that they read."""

        def inner(value: Node) -> bool:
            return value is result or value.number not in self._ends

        values = ancestry([result], lambda value: True, inner)
        if any(value.rows != result.rows or not value.by_rows for value in values):
            raise Untraceable("the model takes some of a tensor's rows, or stacks them")
        return [v for v in values if inner(v)], [v for v in values if not inner(v)]

    def _key(self, value: Node) -> Key:
        if value.number not in self._keys:
            self._keys[value.number] = self._store(value)
        return self._keys[value.number]

    def _store(self, value: Node) -> Key:
        if isinstance(value, _Output):
            return self._add(self._layer_step(value))
        if isinstance(value, _GraphAttribute):
            return value.input
        if value.tensor is not None:
            return Input(value.tensor.detach())
        if isinstance(value, _GraphEdges):
            raise Untraceable("the model returns its edge_index")
        values, reads = self._parts[value.number]
        first = max(reads, key=lambda read: (isinstance(read, _Output), read.number))
        others = [read for read in reads if read is not first]
        keys = tuple(self._sliceable(read) for read in others)
        if isinstance(first, _Output) and self._readers[first.number] == 1:
            step = self._layer_step(first)  # whose own output then need not be stored
        else:
            step = LayerPass(None, value.rows, {"x": self._key(first)})
        name = f"what follows {first.name}" if isinstance(first, _Output) else "the model's input"
        modes = max((own.modes for own in values), key=lambda modes: any(modes[1:]))
        step.after.append(RowLayer(name, replay(values, [first, *others]), keys, modes))
        return self._add(step)

    def _layer_step(self, value: _Output) -> LayerPass:
        call = value.call
        inputs = {"x": self._key(call.sources)}
        inputs |= {key: self._key(attribute) for key, attribute in call.attributes.items()}
        if call.paired:
            inputs[TARGETS] = self._sliceable(call.targets)
        layer = GraphLayer(value.name, value.layer, tuple(call.attributes), modes=value.modes)
        return LayerPass(layer, value.rows, inputs, call.edge_index.relation)

    def _sliceable(self, value: Node) -> Key:
        key = self._key(value)
        if isinstance(key, Input) and key.rows is None:
            key = self._keys[value.number] = self._add(LayerPass(None, value.rows, {"x": key}))
        return key

    def _result(self, value: Node) -> LayerPass:
        key = self._key(value)
        if isinstance(key, Input):
            key = self._add(LayerPass(None, value.rows, {"x": key}))
        return self._steps[key]

    def _add(self, step: LayerPass) -> int:
        self._steps.append(step)
        return len(self._steps) - 1


def _is_row_wise(value: Node) -> bool:
    return bool(value.inputs) and not isinstance(value, _Output)
