"""Reads a model as steps by recording its forward pass, as `trim` does."""

import collections
import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import JumpingKnowledge, MessagePassing

from gpusample.adapter import pyg_private
from gpusample.layerwise.inputs import Inputs, Layered
from gpusample.layerwise.layers import TARGETS, GraphLayer, RowLayer
from gpusample.layerwise.source import EdgesOf, Source, sample_rows
from gpusample.layerwise.steps import (
    Input,
    Key,
    Program,
    Step,
    edge_keys,
    leaves,
    modules_of,
    takes_edges,
)
from gpusample.nn import report
from gpusample.nn.arguments import field
from gpusample.nn.known import LayerCall, read_call
from gpusample.nn.layout import Stores
from gpusample.nn.modules import Snapshot, frozen, intercepting, tensors_of, twin
from gpusample.nn.recording import Handle, Recording
from gpusample.nn.rules import Function, Kwargs
from gpusample.nn.trimming import kept_rows
from gpusample.nn.values import Untraceable, Value, ancestry, mapped, replay

_MOST_MOVED = 2**24  # bytes of a field that has no rows of nodes or edges


class _Attribute(Value):
    """One of the graph's attributes, which may be far too large to read."""

    def __init__(self, value: Any, device: torch.device) -> None:
        self.input, self._device = Input(value), device
        super().__init__((), value.shape[0], len(value.shape))

    def try_out(self) -> Tensor:
        return sample_rows(self.input.value, 1)[:0].to(self._device)


class _Edges(Value):
    """A relation's `edge_index`, which the model may only pass to its layers."""

    by_rows = False

    def __init__(self, relation: int) -> None:
        self.relation = relation
        super().__init__((), 2, 2)


class _Output(Value):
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


class _Tracing(Recording):
    """A forward pass on the whole graph, of which nothing may be computed."""

    def __init__(self, source: Source, names: dict[int, str]) -> None:
        super().__init__()
        self._shape, self._names = source.shape, names

    def force(self, values: Any, why: Any) -> None:
        if not all(value.whole for value in values):
            raise Untraceable(why())

    def why(self, function: Function) -> str:
        return f"{report.name_of(function)} needs the whole graph at once"

    def call(self, module: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
        if self._paused or not isinstance(module, MessagePassing):
            value = None if self._paused else kept_rows(module, args, kwargs)
            return self.handle(value) if value else type(module).forward(module, *args, **kwargs)
        name = report.label(module, self._names)
        if isinstance(call := read_call(module, args, kwargs), str):
            raise Untraceable(f"{name} cannot run in batches, since {call}")
        if not isinstance(call.edge_index, _Edges):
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


def trace(model: Any, given: Inputs | Layered, source: Source, device: torch.device) -> Program:
    """The steps of a model. `Untraceable` says at which line it does what steps cannot."""
    parts, modules = list(leaves(model, "model")), modules_of(model)
    names = {
        id(module): ".".join(filter(None, (path, name)))
        for path, part in parts
        if isinstance(part, nn.Module)
        for name, module in part.named_modules()
    }
    recording, snapshot = _Tracing(source, names), Snapshot(modules)
    graph = _graph(source, recording, device)
    taken = [m for m in modules if isinstance(m, MessagePassing) or type(m) is JumpingKnowledge]
    try:
        with intercepting(taken, recording.call), recording:
            out = _run_model([part for _, part in parts], graph, given)
        builder = _Builder(mapped(out, Handle, lambda handle: handle.stands_for))
        return builder.program
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise Untraceable(f"at {report.line_of(error)}, {error}") from error
    finally:
        snapshot.restore_attributes()


def _graph(source: Source, recording: Recording, device: torch.device) -> Any:
    """A copy of the graph, of its class and with all its fields. Those with rows are handles."""
    graph = copy.copy(source.data)
    stores, batched = pyg_private.raw_stores(graph), [*source.fields()]
    names = {(owner, key) for owner, key, _ in batched}
    for owner, fields in stores.items():
        for key, value in fields.items():
            small = isinstance(value, Tensor) and value.numel() * value.itemsize <= _MOST_MOVED
            if small and (owner, key) not in names:
                fields[key] = value.to(device, copy=True)
    for owner, key, value in batched:
        if isinstance(value, EdgesOf):
            stores[owner][key] = recording.handle(_Edges(value.relation))
        elif isinstance(value, int):
            stores[owner][key] = value
        else:
            stores[owner][key] = recording.handle(_Attribute(value.value, device))
    for fields in stores.values():
        for key in source.hidden:
            fields.pop(key, None)
    return graph


def _run_model(parts: list[Any], graph: Any, given: Inputs | Layered) -> Any:
    stores: Stores = pyg_private.raw_stores(graph)

    def read(key: str | None) -> Any:
        return graph if key is None else field(stores, key)

    if isinstance(given, Inputs):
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
        results: list[Value] = []
        mapped(out, Value, results.append)
        values = ancestry(results, lambda value: True)
        layers = [value for value in values if isinstance(value, _Output)]
        stored = {v.number: v for v in (*results, *(v for layer in layers for v in layer.inputs))}
        self._ends = {*stored, *(value.number for value in values if not _is_row_wise(value))}
        self._steps: list[Step] = []
        self._keys: dict[int, Key] = {}
        wanted = [value for value in values if value.number in stored and _is_row_wise(value)]
        self._parts = {value.number: self._expression(value) for value in wanted}
        self._readers = collections.Counter(
            [*stored, *(read.number for _, reads in self._parts.values() for read in reads)]
        )
        for value in values:
            if value.number in stored:
                self._key(value)
        self.program = Program(self._steps, mapped(out, Value, self._result))

    def _expression(self, result: Value) -> tuple[list[Value], list[Value]]:
        """The row-wise values up to one that is stored, and the stored ones that they read."""

        def inner(value: Value) -> bool:
            return value is result or value.number not in self._ends

        values = ancestry([result], lambda value: True, inner)
        if any(value.rows != result.rows or not value.by_rows for value in values):
            raise Untraceable("the model takes some of a tensor's rows, or stacks them")
        return [v for v in values if inner(v)], [v for v in values if not inner(v)]

    def _key(self, value: Value) -> Key:
        if value.number not in self._keys:
            self._keys[value.number] = self._store(value)
        return self._keys[value.number]

    def _store(self, value: Value) -> Key:
        if isinstance(value, _Output):
            return self._add(self._layer_step(value))
        if isinstance(value, _Attribute):
            return value.input
        if value.tensor is not None:
            return Input(value.tensor.detach())
        if isinstance(value, _Edges):
            raise Untraceable("the model returns its edge_index")
        values, reads = self._parts[value.number]
        first = max(reads, key=lambda read: (isinstance(read, _Output), read.number))
        others = [read for read in reads if read is not first]
        keys = tuple(self._sliceable(read) for read in others)
        if isinstance(first, _Output) and self._readers[first.number] == 1:
            step = self._layer_step(first)  # whose own output then need not be stored
        else:
            step = Step(None, value.rows, {"x": self._key(first)})
        name = f"what follows {first.name}" if isinstance(first, _Output) else "the model's input"
        modes = max((own.modes for own in values), key=lambda modes: any(modes[1:]))
        step.after.append(RowLayer(name, replay(values, [first, *others]), keys, modes))
        return self._add(step)

    def _layer_step(self, value: _Output) -> Step:
        call = value.call
        inputs = {"x": self._key(call.sources)}
        inputs |= {key: self._key(attribute) for key, attribute in call.attributes.items()}
        if call.paired:
            inputs[TARGETS] = self._sliceable(call.targets)
        layer = GraphLayer(value.name, value.layer, tuple(call.attributes), modes=value.modes)
        return Step(layer, value.rows, inputs, call.edge_index.relation)

    def _sliceable(self, value: Value) -> Key:
        key = self._key(value)
        if isinstance(key, Input) and key.rows is None:
            key = self._keys[value.number] = self._add(Step(None, value.rows, {"x": key}))
        return key

    def _result(self, value: Value) -> Step:
        key = self._key(value)
        if isinstance(key, Input):
            key = self._add(Step(None, value.rows, {"x": key}))
        return self._steps[key]

    def _add(self, step: Step) -> int:
        self._steps.append(step)
        return len(self._steps) - 1


def _is_row_wise(value: Value) -> bool:
    return bool(value.inputs) and not isinstance(value, _Output)
