"""Runs the steps of a model over all nodes, within the device's memory."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpusample.adapter.structure import data_device
from gpusample.backends import gpus
from gpusample.backends.select import Choice, choose_device
from gpusample.core.reporting import format_bytes, progress_bar
from gpusample.engine import carry
from gpusample.engine.engine import Engine
from gpusample.layerwise import trial
from gpusample.layerwise.blocks import CPU
from gpusample.layerwise.hubs import hub_output
from gpusample.layerwise.layers import FACTORS, GraphLayer, degree_factors
from gpusample.layerwise.source import Source, blocks, neighborhoods, sample_rows
from gpusample.layerwise.steps import device_of, evaluating, modules_of, read_steps
from gpusample.memory.placement import parse_budget

_USABLE = 0.8  # of a GPU's free memory; the rest covers fragmentation and libraries' scratch
_MOST_WORK = {"cuda": 2**31, "cpu": 2**29}  # bytes for a layer's work on one batch
_COPIES = 8  # of a layer's widest rows that may be alive at once: GATv2 holds seven
_ID_BYTES = 128  # per edge, for ids, masks and weights
_FACTOR_BYTES = 24  # per node, while degrees are counted
_SMALLEST_BATCH = 16  # nodes and edges


def inference(
    model: Any,
    data: Any,
    *,
    edge_attrs: Iterable[str] | None = None,
    memory_budget: int | str | None = None,
    progress: bool | None = None,
) -> Tensor:
    """The model's output on the whole graph in eval mode, one layer and batch at a time.

        predictions = inference(model, data).argmax(-1)

    That is `model(data.x, data.edge_index, ...)` with any `edge_weight` and `edge_attr` of `data`.
    It runs on the device of the model's parameters. The result has a row per node, and is on that
    device if it fits there and on the CPU otherwise. A layer for which batches cannot give the
    full graph's result is refused, with a `ValueError` that names it.

    Args:
        model: One of PyG's `BasicGNN` models, or a list of layers. Those with an `edge_index`
            argument pass messages; other modules and functions are given the rows alone.
        data: A `Data` object with `x`, or a graph from `gpusample.load`.
        edge_attrs: The attributes that layers get, if they have an argument of the same name.
            None is all that start with "edge_", and `[]` is none.
        memory_budget: The device memory to use, in bytes or like "8GiB". None is most of what is
            free. On the CPU it bounds the batches only.
        progress: A bar. None shows it on a terminal or notebook after a second of work.
    """
    source, budget = Source(data, edge_attrs), parse_budget(memory_budget)
    steps, modules = read_steps(model, source.keys), modules_of(model)
    choice = choose_device(device_of(modules), data_device(source.data))
    device = choice.device
    if device.type == "cuda":
        carry.free_all()  # or it would count as taken
    layers = [step.layer for step in steps if step.layer]
    source.check_matrix(layers)
    keys = {key for layer in layers for key in layer.keys}
    if edge_attrs is not None and (unused := set(source.keys) - keys):
        raise ValueError(f"edge_attrs names {sorted(unused)}, which no layer takes: leave it out")
    edges = {key: source.attribute(key, source.num_edges, "edge") for key in sorted(keys)}

    with evaluating(modules):
        samples = {key: sample_rows(value, trial.EDGES) for key, value in edges.items()}
        checked = trial.Trial(samples, device).check(steps, sample_rows(source.x, trial.NODES))
        if not source.num_nodes:
            return checked[-1].sample[:0].clone()
        runner = _Runner(source, edges, checked, choice, budget, progress)
        total = len(steps) * source.num_nodes + len(layers) * source.num_edges
        with progress_bar(progress, "Inference", total, "") as bar:
            return runner.run(bar.update)


class _Runner:
    """The passes of one inference over all nodes.

    Of the device's memory, a layer's work and the engine's batches get up to a quarter each. The
    rest holds the graph, then the embeddings that fit, then the engine's copy of the inputs.
    """

    def __init__(
        self,
        source: Source,
        edges: dict[str, Any],
        steps: list[trial.Checked],
        choice: Choice,
        budget: int | None,
        progress: bool | None,
    ) -> None:
        self._source, self._edges, self._steps = source, edges, steps
        self._choice, self._progress = choice, progress
        self._device = device = choice.device
        free = 2**62 if device == CPU else int(gpus.free_bytes(device) * _USABLE)
        self._room = min(budget or free, free)
        self._work = min(self._room // 4, _MOST_WORK[device.type])
        self._outputs: dict[int, Tensor] = {}
        if min(map(self._limit, steps)) < _SMALLEST_BATCH:
            raise self._too_little()

        self._anchor = self._engine({}, self._room // 2)  # keeps the CSR between passes
        relation = neighborhoods(self._anchor).relation
        self._offsets = relation.offsets.cpu().numpy()
        arrays = [relation.offsets, relation.sources]
        arrays += (
            [relation.edge_ids] if relation.stride == 1 and relation.edge_ids is not None else []
        )
        self._graph_bytes = sum(array.nbytes for array in arrays if array.is_cuda)
        self._factors: dict[tuple[float, tuple[str, ...]], Tensor] = {}

    def run(self, advance: Callable[[int], object]) -> Tensor:
        last_read = {
            earlier: number
            for number, checked in enumerate(self._steps)
            for earlier in (number - 1, *(n for part in checked.step.after for n in part.reads))
        }
        for number, checked in enumerate(self._steps):
            self._pass(number, checked, advance)
            for earlier in [n for n in self._outputs if last_read.get(n) == number]:
                del self._outputs[earlier]
        return self._outputs.popitem()[1]

    def _pass(self, number: int, checked: trial.Checked, advance: Callable[[int], object]) -> None:
        layer, sample, limit = checked.step.layer, checked.sample, self._limit(checked)
        values = {"x": self._outputs[number - 1] if number else self._source.x}
        ends = np.arange(self._source.num_nodes + 1)  # the nodes and edges before each node
        if layer:
            values |= self._attributes(layer)
            ends += self._offsets
        batches, hubs = _cut(ends, limit)

        shape = (self._source.num_nodes, *sample.shape[1:])
        place = self._place(shape[0] * sample[0].nbytes)
        out = self._outputs[number] = torch.empty(shape, dtype=sample.dtype, device=place)
        engine = self._engine(values, self._left(), batches, limit, -1 if layer else 0)
        graph = neighborhoods(engine)

        def finish(nodes: range, rows: Tensor) -> None:
            span = slice(nodes.start, nodes.stop)
            for part in checked.step.after:
                earlier = (self._outputs[n][span].to(self._device) for n in part.reads)
                rows = part.function(rows, *earlier)
            out[span] = rows
            advance(int(ends[nodes.stop] - ends[nodes.start]))

        for nodes, block in zip(batches, blocks(engine), strict=True):
            finish(nodes, layer(block) if layer else block.nodes["x"])
        for hub in hubs:
            assert layer
            finish(range(hub, hub + 1), hub_output(layer, graph, hub, limit))

    def _attributes(self, layer: GraphLayer) -> dict[str, Any]:
        values = {key: self._edges[key] for key in layer.keys}
        if layer.loop_weight is None:
            return values
        key = layer.loop_weight, layer.keys
        if key not in self._factors:
            size = _FACTOR_BYTES * self._source.num_nodes
            place = self._place(size)
            engine = self._engine(values, self._left() - size * (place != CPU))
            step = self._work // (2 * _ID_BYTES)
            self._factors[key] = degree_factors(neighborhoods(engine), key[0], step, place).cpu()
        return values | {FACTORS: self._factors[key]}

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
        batches: Sequence[range] = (),
        limit: int = 0,
        fanout: int = 0,
    ) -> Engine:
        try:
            progress = self._progress and None  # set-up gets a bar only if it is slow
            options = self._choice, budget, progress, bool(self._edges)
            return self._source.engine(values, batches, limit, fanout, *options)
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
