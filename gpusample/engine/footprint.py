"""The memory plan of a config: the sizes of all that it needs, and where each goes."""

import contextlib
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from gpusample.backends import gpus
from gpusample.backends.gpus import ROUNDING
from gpusample.core import tuning
from gpusample.core.capacity import SlotCounts
from gpusample.core.room import Room, with_margin
from gpusample.engine.late import fetched_ahead
from gpusample.engine.prefetch import HOST_DEPTH
from gpusample.engine.request import SamplerConfig
from gpusample.features.attributes import Attribute, Role
from gpusample.graph import by_source, repeats
from gpusample.memory import placement
from gpusample.memory.placement import Demand, Item, Placement

_HELD_BATCHES = 2  # a training loop still holds one batch while it asks for the next
_NODE_BYTES, _EDGE_BYTES = 17, 25  # of a batch's ids and masks
_FETCH_COPIES, _FETCH_BYTES = 2, 64  # of a fetch under way: rows sent and received; ids for each
_ROWS_MARGIN = 1.25  # over the largest trial batch


class BatchSize(NamedTuple):
    """The size of batch that a memory plan is for."""

    limits: SlotCounts  # of the steps that do not get all that they could fill
    rows: Sequence[int] | None = None  # of the outputs, by part; None for all that could be drawn
    tight: bool = False  # whether it leaves no margin


@dataclass(frozen=True, eq=False)
class Footprint:
    """A memory plan: the graph, the inputs and the attributes as items, and their placement."""

    placement: Placement
    batch: BatchSize
    graph: Item
    inputs: Item
    items: dict[Attribute, Item]
    prefetch: int | None  # the config's, or 0 if no memory is left for working ahead

    @property
    def graph_on_host(self) -> bool:
        return self.graph in self.placement.hosted

    @property
    def resident_bytes(self) -> int:
        """What is on the device besides the workspace and the batches."""
        hosted, items = self.placement.hosted, (self.graph, self.inputs, *self.items.values())
        return sum(placement.cache_bytes(i, hosted[i]) if i in hosted else i.size for i in items)

    def cached_rows(self, attribute: Attribute) -> int | None:
        """How many rows of a host attribute the GPU caches. None if all of it is on the device."""
        return self.placement.hosted.get(self.items[attribute])


class Planner:
    """The source of a config's memory plans, all for the memory that was free when it was made."""

    def __init__(self, config: SamplerConfig) -> None:
        self._config, self._device = config, config.device
        device, shape, seeds = self._device, config.shape, config.seeds
        edges = config.edge_lists()
        searched = [number for number in range(len(edges)) if config.is_searched(number)]
        index = sum(shape.num_edges[number] for number in searched) * shape.offset_dtype.itemsize
        shared = [relation for own in edges if (relation := own.ready(shape, device))]
        self._graph = Item(
            sum(own.size(shape) + 4 * ROUNDING for own in edges) + index,
            ready=len(shared) == len(edges),
        )
        self._scratch = max((own.scratch(shape) for own in edges), default=0)
        arrays = (
            *{id(t): t for t in (*seeds.tensors(), *seeds.per_input())}.values(),
            seeds.input_ids,
            seeds.labels,
        )
        size = sum(getattr(array, "nbytes", 0) for array in arrays) + 12 * ROUNDING
        if config.strategy == "labor":  # these stay on the device, as the inputs do
            size += sum(repeats.size(count) + ROUNDING for count in shape.num_edges)
        self._inputs = Item(size, movable=False)
        self._items = {
            attribute: Item(
                size + ROUNDING if (size := attribute.size(device)) else 0,
                ready=attribute.is_ready(device),
                movable=attribute.rows is not None and attribute.role is not Role.WHOLE,
                rows=len(attribute.rows)
                if attribute.rows is not None and attribute.is_by_id and part < len(shape.num_nodes)
                else 0,
                cached=attribute.cached_rows(device),
            )
            for part, attributes in enumerate(config.kept_attributes())
            for attribute in attributes.values()
        }
        self._free = gpus.free_bytes(device) if device.type == "cuda" else 0
        if index and self._graph.ready:
            self._free -= sum(
                by_source.missing_bytes(shared[number], device) for number in searched
            )

    def by_bounds(self) -> Footprint | None:
        """The plan for the largest batch that could be drawn, if that costs nothing."""
        config, batch = self._config, BatchSize(self._config.known_limits)
        if self._device.type == "cpu" or batch.limits:
            return self.plan(batch)
        if config.pad is not False or config.capacity({}).loose:
            return None
        found = self._fitting(batch)
        placed = found and found.placement
        ample = placed and not placed.stepped_down and placed.group_size == self._group()
        return found if ample else None

    def measured(self, needs: SlotCounts, rows: Sequence[int]) -> Footprint:
        """The plan for batches like some with these needs and rows, with a margin if that fits."""
        tight = self.plan(BatchSize(needs, rows, tight=True))
        limits, most = with_margin(needs), rows
        if self._config.pad is False:
            capacity = self._config.capacity(limits)
            bounds = zip(rows, (*capacity.nodes, *capacity.edges), strict=True)
            most = [min(int(count * _ROWS_MARGIN), bound) for count, bound in bounds]
        ample = self._fitting(BatchSize(limits, most))
        if not ample or ample.prefetch != tight.prefetch:
            return tight
        return ample if len(ample.placement.hosted) <= len(tight.placement.hosted) else tight

    def plan(self, batch: BatchSize) -> Footprint:
        """The fastest plan for a size of batch. Raises if there is none."""
        config, items = self._config, (self._graph, self._inputs, self._items)
        if self._device.type == "cpu":
            return Footprint(Placement(group_size=1), batch, *items, config.prefetch)
        others = [self._inputs, *self._items.values()]
        for prefetch in dict.fromkeys((config.prefetch, 0)):
            demand = self._demand(batch, prefetch)
            if placed := placement.place(self._free, config.budget, self._graph, others, demand):
                lowered = placed.stepped_down or prefetch != config.prefetch
                return Footprint(replace(placed, stepped_down=lowered), batch, *items, prefetch)
        situation = "at the least, with all that it can leave in host memory"
        raise self._error(placement.least(others, demand), situation, config.budget)

    def room(self, footprint: Footprint) -> Room:
        """The room to start with, which may grow into the memory that the plan leaves unused."""
        placed, batch = footprint.placement, footprint.batch

        def fits(limits: SlotCounts, group_size: int) -> bool:
            try:
                size = self._demand(BatchSize(limits), footprint.prefetch).workspace(group_size)
            except OverflowError:
                return False
            most = max(tuning.GROUP_BYTES, placed.workspace) if group_size > 1 else size
            return size <= min(placed.workspace + placed.spare, most)

        return Room(batch.limits, placed.group_size, fits, batch.tight)

    @contextlib.contextmanager
    def explaining(self, plan: Footprint, situation: str, resident: bool = False) -> Iterator[None]:
        """Replaces torch's out-of-memory error by one that says what is needed and what to do."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            if self._device.type == "cpu":
                raise
            traceback.clear_frames(error.__traceback__)  # they hold what the attempt allocated
            placed = plan.placement
            needed = placed.workspace // placed.group_size + placed.batches
            raise self._error(needed + resident * plan.resident_bytes, situation, None) from error

    def _error(self, needed: int, situation: str, budget: int | None) -> torch.OutOfMemoryError:
        """The error for a lack of memory, with only the advice that would help this config."""
        config = self._config
        mends = [f"lower batch_size or {config.seeds.size_argument}"]
        mends += ["lower the capacities in pad"] * (not isinstance(config.pad, bool))
        attributes = config.kept_attributes()[len(config.shape.num_nodes) :]
        needless = any(k and not a for k, a in zip(config.kept_edge_ids, attributes, strict=True))
        mends += ["set edge_ids=False"] * needless
        return placement.out_of_memory(self._device, budget, needed, situation, mends)

    def _fitting(self, batch: BatchSize) -> Footprint | None:
        try:
            return self.plan(batch)
        except (torch.OutOfMemoryError, OverflowError):
            return None

    def _group(self) -> int:
        """The largest useful size of a group."""
        prefetch, schedule = self._config.prefetch, self._config.schedule
        size = tuning.GROUP_SIZE if prefetch is None else (prefetch + 1) // 2
        if schedule.usual_size and schedule.sampler is None:
            size = min(size, len(schedule))
        return max(size, 1)

    def _demand(self, batch: BatchSize, prefetch: int | None) -> Demand:
        from gpusample.backends.cuda import sizing  # imports CuPy

        config = self._config
        seeds, size, ahead = config.seeds, config.planned_size, prefetch != 0
        table = 32 * len(seeds.sides) * -(-seeds.count // max(size, 1))
        order = 8 * seeds.count + table + ROUNDING
        orders = order * (1 + (ahead and config.schedule.is_foreseeable))
        peak, held = sizing.measure(config.shape, config.plan, seeds, size, batch.limits)

        capacity = config.capacity(batch.limits)
        rows = (*capacity.nodes, *capacity.edges) if batch.rows is None else batch.rows
        ids = [_NODE_BYTES] * len(capacity.nodes) + [_EDGE_BYTES] * len(capacity.edges)
        outputs = _EDGE_BYTES * sum(capacity.seeds) + sum(
            count * (own + sum(a.row_bytes for a in part.values())) + (4 + len(part)) * ROUNDING
            for count, own, part in zip(rows, ids, config.kept_attributes(), strict=True)
        )
        fetched = fetched_ahead(config, prefetch)
        fetching = outputs * bool(fetched) + sum(
            count * (_FETCH_COPIES * attribute.row_bytes + _FETCH_BYTES) + 8 * ROUNDING
            for count, part in zip(rows, config.kept_attributes(), strict=True)
            for attribute in part.values()
            if attribute in fetched
        )
        return Demand(
            group_size=self._group() if ahead else 1,
            workspace=lambda group: orders + peak.of_group(group) + ahead * held.of_group(group),
            batches=lambda remote: (
                outputs * (_HELD_BATCHES + 2 * HOST_DEPTH * (remote and ahead)) + fetching
            ),
            scratch=self._scratch,
        )
