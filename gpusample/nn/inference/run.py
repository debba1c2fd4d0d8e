"""`inference`: reads a model as passes, checks them, and runs them within the device's memory."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpusample.backends import gpus
from gpusample.backends.select import Choice, choose_device
from gpusample.core.graph import CPU
from gpusample.core.reporting import format_bytes, progress_bar
from gpusample.engine.engine import Engine
from gpusample.engine.prefetch import free_workspaces
from gpusample.nn.inference import trial
from gpusample.nn.inference.graph import (
    InferenceGraph,
    Layered,
    ModelInputs,
    as_layered,
    blocks,
    neighborhoods,
    of_layers,
    of_module,
    read_inputs,
)
from gpusample.nn.inference.layers import FACTORS, TARGETS, GraphLayer, degree_factors, hub_output
from gpusample.nn.inference.passes import (
    Input,
    Key,
    LayerPass,
    Program,
    device_of,
    evaluating,
    has_inner_layers,
    is_list,
    leaves,
    modules_of,
    read_steps,
    takes_edges,
)
from gpusample.nn.inference.traced import trace
from gpusample.nn.inference.trial import Checked, Trial
from gpusample.nn.tracing.nodes import Untraceable, found, mapped
from gpusample.nn.trim.layout import WHOLE, parameters
from gpusample.pyg.graph import data_device
from gpusample.storage.placement import parse_budget

_USABLE = 0.8  # of a GPU's free memory; the rest covers fragmentation and libraries' scratch
_MOST_WORK = {"cuda": 2**31, "cpu": 2**29}  # bytes for a layer's work on one batch
_COPIES = 8  # of a layer's widest rows that may be alive at once: GATv2 holds seven
_ID_BYTES = 128  # per edge, for ids, masks and weights
_FACTOR_BYTES = 24  # per node, while degrees are counted
_SMALLEST_BATCH = 16  # nodes and edges


class Runner:
    """The passes of one inference over all nodes.

    Of the device's memory, a layer's work and the engine's batches get up to a quarter each. The
    rest holds the graph, then the embeddings that fit, then the engine's copy of the inputs.
    """

    def __init__(
        self,
        source: InferenceGraph,
        steps: list[trial.Checked],
        choice: Choice,
        budget: int | None,
        progress: bool | None,
    ) -> None:
        self._source, self._steps = source, steps
        self._choice, self._progress = choice, progress
        self._device = device = choice.device
        free = 2**62 if device == CPU else int(gpus.free_bytes(device) * _USABLE)
        self._room = min(budget or free, free)
        self._work = min(self._room // 4, _MOST_WORK[device.type])
        self._outputs: dict[int, Tensor] = {}
        self._edge_ids = any(step.layer.keys for step, _, _ in steps if step.layer)
        if min(map(self._limit, steps)) < _SMALLEST_BATCH:
            raise self._too_little()

        counts = source.shape.num_nodes
        # This engine keeps the CSR between passes.
        self._anchor = self._engine({}, self._room // 2, counts.index(max(counts)))
        arrays = []
        for relation in self._anchor.graph.relations:
            arrays += [relation.offsets, relation.sources]
            if relation.stride == 1 and relation.edge_ids is not None:
                arrays.append(relation.edge_ids)
        self._graph_bytes = sum(array.nbytes for array in arrays if array.is_cuda)
        self._factors: dict[object, Tensor] = {}

    def run(self, results: Collection[int], advance: Callable[[int], object]) -> dict[int, Tensor]:
        """The outputs of the steps with those numbers."""
        last_read = {
            key: number for number, checked in enumerate(self._steps) for key in checked.step.reads
        }
        for number, checked in enumerate(self._steps):
            self._pass(number, checked, advance)
            for earlier in [n for n in self._outputs if last_read.get(n) == number]:
                if earlier not in results:
                    del self._outputs[earlier]
        return self._outputs

    def _pass(self, number: int, checked: trial.Checked, advance: Callable[[int], object]) -> None:
        step, sample, limit = checked.step, checked.sample, self._limit(checked)
        values = {name: self._value(key) for name, key in step.inputs.items() if name != TARGETS}
        ends = np.arange(step.rows + 1)  # the nodes and edges before each node
        if step.layer and step.rows:
            values |= self._degrees(step.layer, step, values)
            ends += self._anchor.graph.relations[step.relation].offsets.cpu().numpy()

        place = self._place(step.rows * sample[0].nbytes)
        shape = (step.rows, *sample.shape[1:])
        out = self._outputs[number] = torch.empty(shape, dtype=sample.dtype, device=place)
        if not step.rows:
            return
        for nodes, rows in self._results(step, values, *_cut(ends, limit), limit):
            for part in step.after:
                rows = part.function(rows, *(self._slice(key, nodes) for key in part.reads))
            out[nodes.start : nodes.stop] = rows
            advance(int(ends[nodes.stop] - ends[nodes.start]))
            del rows  # before the next are made

    def _results(
        self,
        step: LayerPass,
        values: dict[str, Any],
        batches: list[range],
        hubs: list[int],
        limit: int,
    ) -> Iterator[tuple[range, Tensor]]:
        """The layer's output, or without one the step's input, a batch at a time."""
        layer, shape = step.layer, self._source.shape
        if layer is None and (step.rows not in shape.num_nodes or not shape.ends):
            for nodes in batches:  # of edges
                yield nodes, self._slice(step.inputs["x"], nodes).clone()
            return
        relation = step.relation if layer else None
        node_type = shape.ends[step.relation][0] if layer else shape.num_nodes.index(step.rows)
        engine = self._engine(values, self._left(), node_type, relation, batches, limit)
        pair = step.inputs.get(TARGETS)
        for nodes, block in zip(batches, blocks(engine, node_type, relation), strict=True):
            if pair is not None:
                block = block._replace(targets=self._slice(pair, nodes))
            yield nodes, layer(block) if layer else block.nodes["x"]
        for hub in hubs:
            assert layer
            nodes, graph = range(hub, hub + 1), neighborhoods(engine, step.relation)
            if pair is not None:
                row = self._slice(pair, nodes)
                graph = dataclasses.replace(graph, targets=lambda ids, row=row: row)  # type: ignore[misc]
            yield nodes, hub_output(layer, graph, hub, limit)

    def _value(self, key: Key) -> Any:
        return key.value if isinstance(key, Input) else self._outputs[key]

    def _slice(self, key: Key, nodes: range) -> Tensor:
        rows = key.rows if isinstance(key, Input) else self._outputs[key]
        if rows is None:
            raise ValueError("an edge attribute that the model transforms must be a dense tensor")
        return rows[nodes.start : nodes.stop].to(self._device)

    def _degrees(
        self, layer: GraphLayer, step: LayerPass, values: dict[str, Any]
    ) -> dict[str, Tensor]:
        """The factors by which a layer normalises, if it does."""
        if layer.loop_weight is None:
            return {}
        key = step.relation, layer.loop_weight, *(step.inputs[name] for name in layer.keys)
        if key not in self._factors:
            size = _FACTOR_BYTES * step.rows
            place, edges = self._place(size), {name: values[name] for name in layer.keys}
            engine = self._engine(edges, self._left() - size * (place != CPU), 0, step.relation)
            graph, chunk = neighborhoods(engine, step.relation), self._work // (2 * _ID_BYTES)
            self._factors[key] = degree_factors(graph, layer.loop_weight, chunk, place).cpu()
        return {FACTORS: self._factors[key]}

    def _limit(self, checked: trial.Checked) -> int:
        """How many nodes and edges a batch may hold."""
        return self._work // (_COPIES * checked.row_bytes + _ID_BYTES)

    def _left(self) -> int:
        """What an engine may use, the graph included."""
        held = sum(out.nbytes for out in self._outputs.values() if out.is_cuda)
        return self._room - self._work - held

    def _place(self, size: int) -> torch.device:
        return self._device if size <= self._left() - self._graph_bytes - self._work else CPU

    def _engine(
        self,
        values: dict[str, Any],
        budget: int,
        node_type: int,
        relation: int | None = None,
        batches: Sequence[range] = (),
        limit: int = 0,
    ) -> Engine:
        try:
            progress = self._progress and None  # set-up gets a bar only if it is slow
            options = self._choice, budget, progress, self._edge_ids
            return self._source.engine(values, node_type, relation, batches, limit, *options)
        except torch.OutOfMemoryError as error:
            raise self._too_little() from error

    def _too_little(self) -> torch.OutOfMemoryError:
        return torch.OutOfMemoryError(
            f"inference has {format_bytes(self._room)} to use on {self._device}, which is too "
            "little for its batches: raise memory_budget, free some memory, or move the model to "
            "another device"
        )


def _cut(ends: np.ndarray, limit: int) -> tuple[list[range], list[int]]:
    """Runs of nodes that stay within the limit, and the hubs, each of which passes it alone."""
    batches, hubs, start = [], [], 0
    while start < len(ends) - 1:
        stop = int(np.searchsorted(ends, ends[start] + limit, side="right")) - 1
        if stop == start:
            hubs.append(start)
        else:
            batches.append(range(start, stop))
        start = max(stop, start + 1)
    return batches, hubs


def inference(
    model: Any,
    data: Any,
    inputs: Sequence[str] | Mapping[str, str] | None = None,
    *,
    edge_attrs: Iterable[str] | None = None,
    memory_budget: int | str | None = None,
    progress: bool | None = None,
) -> Any:
    """The model's output on the whole graph in eval mode, one layer and batch at a time.

        predictions = inference(model, data).argmax(-1)

    That is `model(data.x, data.edge_index)`, or the same with dicts by type. It runs on the device
    of the model's parameters. The result has a row per node, and is on that device if it fits there
    and on the CPU otherwise. A layer or a line for which batches cannot be shown to give the full
    graph's result is refused, with a `ValueError` that names it.

    Args:
        model: A module, whose required parameters get the fields of their names as under `trim`.
            Or a list of layers: those with an `edge_index` argument pass messages, and other
            modules and functions are given the rows alone.
        data: A `Data` or `HeteroData` object, or a graph from `gpusample.load`.
        inputs: The names of the fields to pass, in order, or a dict from parameter to field. It is
            needed if an optional parameter, such as `edge_weight`, has the name of a field.
        edge_attrs: Another way to say that for fields that start with "edge_": those that layers
            get, if they have an argument of the same name.
        memory_budget: The device memory to use, in bytes or like "8GiB". None is most of what is
            free. On the CPU it bounds the batches only.
        progress: A bar. None shows it on a terminal or notebook after a second of work.
    """
    if inputs is not None and edge_attrs is not None:
        raise ValueError("inputs and edge_attrs both say which fields to pass: give only inputs")
    source, budget = InferenceGraph(data, edge_attrs), parse_budget(memory_budget)
    given, modules = read_inputs(inputs, source.names), modules_of(model)
    choice = choose_device(device_of(modules), data_device(source.data))
    if choice.device.type == "cuda":
        free_workspaces()  # or it would count as taken

    with evaluating(modules):
        (steps, result), checked = _prepare(model, given, source, choice.device)
        if edge_attrs is not None and (unused := source.unread(_inputs(steps))):
            raise ValueError(f"edge_attrs names {unused}, which no layer takes: leave it out")
        numbers = [steps.index(step) for step in found(result, LayerPass)]
        outputs: dict[int, Tensor] = {n: checked[n].sample[:0].clone() for n in numbers}
        if steps and any(source.shape.num_nodes):
            runner, edges = (
                Runner(source, checked, choice, budget, progress),
                source.shape.num_edges,
            )
            total = sum(step.rows + (edges[step.relation] if step.layer else 0) for step in steps)
            with progress_bar(progress, "Inference", total, "") as bar:
                outputs = runner.run(numbers, bar.update)
        return mapped(result, LayerPass, lambda step: outputs[steps.index(step)])


def _inputs(steps: list[LayerPass]) -> list[object]:
    return [key.value for step in steps for key in step.reads if isinstance(key, Input)]


def _prepare(
    model: Any, given: ModelInputs | None, source: InferenceGraph, device: torch.device
) -> tuple[Program, list[Checked]]:
    """The model's steps, and the same after their trial."""

    def tried(program: Program) -> tuple[Program, list[Checked]]:
        for step in reversed(program.steps):
            if step.layer:
                source.check_matrix(step.layer, step.relation)
        return program, Trial(source.shape, device).check(program.steps)

    inputs, layered = _arguments(model, given, source)
    if layered and not has_inner_layers(model):
        return tried(read_steps(model, source, layered))
    try:
        return tried(trace(model, inputs, source, device))
    except (Untraceable, ValueError) as error:
        failure = error
    refusal = f"layer-wise inference cannot be exact for {type(model).__name__}:"
    if layered:
        try:  # it may still be exact as one layer
            return tried(read_steps(model, source, layered))
        except ValueError as error:
            refusal = f"{error} Nor can it be taken apart:"
    if isinstance(failure, Untraceable):
        raise ValueError(f"{refusal} {failure}.") from failure
    raise failure


def _arguments(
    model: Any, given: ModelInputs | None, source: InferenceGraph
) -> tuple[ModelInputs | Layered, Layered | None]:
    """What the model is called with, and the same for `read_steps`, if that can take it."""
    parts = [part for _, part in leaves(model, "model")]
    if len(parts) == 1 and not _is_layer(parts[0], is_list(model), source.names):
        inputs = of_module(parts[0], given, source.names, source.edge_attrs)
        return inputs, None if source.typed else as_layered(parts[0], inputs)
    layered = of_layers(filter(takes_edges, parts), given, source.names, source.edge_attrs)
    return layered, None if source.typed else layered


def _is_layer(part: Any, listed: bool, fields: Collection[str]) -> bool:
    """Whether a lone part gets `x` whatever its first parameter's name, as those of a list do."""
    first = next(iter(parameters(part)), "").removesuffix("_dict")
    if first in WHOLE or has_inner_layers(part):
        return False
    return listed or (first not in fields and (first == "x" or not takes_edges(part)))
