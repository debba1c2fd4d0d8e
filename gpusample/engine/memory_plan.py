"""Plans what lives where, and puts the graph there. Calibration batches refine loose bounds.

Trials need the graph, so this also puts that in place.
"""

import contextlib
import dataclasses
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from gpusample.backends import gpus
from gpusample.backends.gpus import ROUNDING
from gpusample.backends.protocol import Backend, Setup
from gpusample.core import tuning
from gpusample.core.capacity import BufferSizes, Capacity, SlotCounts, larger, with_margin
from gpusample.core.graph import Graph, Relation, Shape
from gpusample.core.reporting import warn_once
from gpusample.core.seeds import BatchGroup
from gpusample.engine.config import SamplerConfig
from gpusample.engine.fetcher import fetched_ahead
from gpusample.engine.prefetch import HOST_DEPTH
from gpusample.engine.schedule import Schedule
from gpusample.engine.writer import CALIBRATION_BATCHES, Padding, Sizes, capacities_from
from gpusample.storage import indexes, placement
from gpusample.storage.attributes import Attribute, Role
from gpusample.storage.indexes import missing_bytes, with_repeats, with_source_index
from gpusample.storage.placement import Demand, Item, Placement
from gpusample.storage.relations import EdgeList, pinned_relation, relation_on
from gpusample.storage.sharing import moved

_HELD_BATCHES = 2  # a training loop still holds one batch while it asks for the next
_NODE_BYTES, _EDGE_BYTES = 17, 25  # of a batch's ids and masks
_FETCH_COPIES, _FETCH_BYTES = 2, 64  # of a fetch under way: rows sent and received; ids for each
_ROWS_MARGIN = 1.25  # over the largest trial batch
_CALIBRATION = 8  # for the memory plan alone
_EVEN_SAMPLERS = SequentialSampler, RandomSampler, DistributedSampler


class BatchSize(NamedTuple):
    """The size of batch that a memory plan is for."""

    max_edges: SlotCounts  # of the steps that do not get all that they could fill
    rows: Sequence[int] | None = None  # of the outputs, by part; None for all that could be drawn
    tight: bool = False  # whether it leaves no margin


@dataclass(frozen=True, eq=False)
class MemoryPlan:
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


class MemoryPlanner:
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
            size += sum(indexes.size(count) + ROUNDING for count in shape.num_edges)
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
            self._free -= sum(missing_bytes(shared[number], device) for number in searched)

    def by_bounds(self) -> MemoryPlan | None:
        """The plan for the largest batch that could be drawn, if that costs nothing."""
        config, batch = self._config, BatchSize(self._config.known_max_edges)
        if self._device.type == "cpu" or batch.max_edges:
            return self.plan(batch)
        if config.pad is not False or config.capacity({}).loose:
            return None
        found = self._fitting(batch)
        placed = found and found.placement
        ample = placed and not placed.stepped_down and placed.group_size == self._group()
        return found if ample else None

    def measured(self, needs: SlotCounts, rows: Sequence[int]) -> MemoryPlan:
        """The plan for batches like some with these needs and rows, with a margin if that fits."""
        tight = self.plan(BatchSize(needs, rows, tight=True))
        max_edges, most = with_margin(needs), rows
        if self._config.pad is False:
            capacity = self._config.capacity(max_edges)
            bounds = zip(rows, (*capacity.nodes, *capacity.edges), strict=True)
            most = [min(int(count * _ROWS_MARGIN), bound) for count, bound in bounds]
        ample = self._fitting(BatchSize(max_edges, most))
        if not ample or ample.prefetch != tight.prefetch:
            return tight
        return ample if len(ample.placement.hosted) <= len(tight.placement.hosted) else tight

    def plan(self, batch: BatchSize) -> MemoryPlan:
        """The fastest plan for a size of batch. Raises if there is none."""
        config, items = self._config, (self._graph, self._inputs, self._items)
        if self._device.type == "cpu":
            return MemoryPlan(Placement(group_size=1), batch, *items, config.prefetch)
        others = [self._inputs, *self._items.values()]
        for prefetch in dict.fromkeys((config.prefetch, 0)):
            demand = self._demand(batch, prefetch)
            if placed := placement.place(self._free, config.budget, self._graph, others, demand):
                lowered = placed.stepped_down or prefetch != config.prefetch
                return MemoryPlan(replace(placed, stepped_down=lowered), batch, *items, prefetch)
        situation = "at the least, with all that it can leave in host memory"
        raise self._error(placement.least(others, demand), situation, config.budget)

    def buffer_sizes(self, memory_plan: MemoryPlan) -> BufferSizes:
        """The room to start with, which may grow into the memory that the plan leaves unused."""
        placed, batch = memory_plan.placement, memory_plan.batch

        def fits(max_edges: SlotCounts, group_size: int) -> bool:
            try:
                size = self._demand(BatchSize(max_edges), memory_plan.prefetch).workspace(
                    group_size
                )
            except OverflowError:
                return False
            most = max(tuning.GROUP_BYTES, placed.workspace) if group_size > 1 else size
            return size <= min(placed.workspace + placed.spare, most)

        return BufferSizes(batch.max_edges, placed.group_size, fits, batch.tight)

    @contextlib.contextmanager
    def explaining(
        self, plan: MemoryPlan, situation: str, resident: bool = False
    ) -> Iterator[None]:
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
        hints = [f"lower batch_size or {config.seeds.size_argument}"]
        hints += ["lower the capacities in pad"] * (not isinstance(config.pad, bool))
        attributes = config.kept_attributes()[len(config.shape.num_nodes) :]
        needless = any(k and not a for k, a in zip(config.kept_edge_ids, attributes, strict=True))
        hints += ["set edge_ids=False"] * needless
        return placement.out_of_memory(self._device, budget, needed, situation, hints)

    def _fitting(self, batch: BatchSize) -> MemoryPlan | None:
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
        from gpusample.backends.cuda.workspace import measure

        config = self._config
        seeds, size, ahead = config.seeds, config.planned_size, prefetch != 0
        table = 32 * len(seeds.seed_lists) * -(-seeds.count // max(size, 1))
        order = 8 * seeds.count + table + ROUNDING
        orders = order * (1 + (ahead and config.schedule.is_predictable))
        peak, held = measure(config.shape, config.plan, seeds, size, batch.max_edges)

        capacity = config.capacity(batch.max_edges)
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
            batches=lambda uva: (
                outputs * (_HELD_BATCHES + 2 * HOST_DEPTH * (uva and ahead)) + fetching
            ),
            scratch=self._scratch,
        )


def plan_and_upload(
    config: SamplerConfig, backend: Backend, planner: MemoryPlanner, old: Graph | None
) -> tuple[Setup, MemoryPlan, Padding | None]:
    """`old` is an earlier engine's graph, which is kept even if the user's has been edited."""
    site, memory_plan = GraphUploader(config, backend, planner, old), planner.by_bounds()
    pad = None if config.pad is True else _padding(config, [])
    if memory_plan is None or config.pad is True:
        least = BatchSize({s.rng_stream: 0 for s in config.plan.steps}, _most_rows(config, pad, []))
        try:
            needs, ends = site.calibrate(least)
            pad = _padding(config, ends)
            memory_plan = planner.measured(needs, _most_rows(config, pad, ends))
        except (torch.OutOfMemoryError, OverflowError):
            if config.pad is True or _are_typical(config.schedule):
                raise
            memory_plan = planner.plan(least)
            if config.budget is not None:
                warn_once(
                    f"trial batches of {config.planned_size:,} inputs do not fit. If the "
                    "sampler's batches are as large, the loader will exceed memory_budget."
                )
    return site.setup(memory_plan), memory_plan, pad


def _are_typical(schedule: Schedule) -> bool:
    """Whether trial batches are like the real ones. A user's sampler may never make their like."""
    if schedule.sampler is None:
        return True
    inner = schedule.samplers[-1]
    if not schedule.usual_size or type(inner) not in _EVEN_SAMPLERS:
        return False
    return len(inner) >= schedule.count // schedule.world_size


def _padding(config: SamplerConfig, calibration_batches: list[Sizes]) -> Padding | None:
    if (capacities := config.pad) is False:
        return None
    shape, by_hop = config.mirrored_shape, config.keeps_hops
    if capacities is True:
        capacities = capacities_from(calibration_batches, shape, by_hop)
        if config.seeds.are_mixed:  # any of its types may fill a batch
            for part in (
                s.node_type for s in config.seeds.seed_lists if shape.num_nodes[s.node_type]
            ):
                capacities[part][0] = max(capacities[part][0], config.planned_size + 1)
    return Padding(capacities, config.planned_size, shape, by_hop)


def _most_rows(
    config: SamplerConfig, pad: Padding | None, calibration_batches: list[Sizes]
) -> list[int]:
    """By part, the most rows that the outputs of any of these batches have."""
    seeds = config.capacity({}).seeds + [0] * len(config.edges)
    sizes = [
        pad.rows(ends) if pad else [sum(own[-1:]) for own in ends] for ends in calibration_batches
    ]
    sizes.append([*map(sum, pad.capacities)] if pad else seeds)
    return [*map(max, zip(*sizes, strict=True))]


class GraphUploader:
    """The graph and the seeds on a back end, where the latest memory plan wants them."""

    def __init__(
        self, config: SamplerConfig, backend: Backend, planner: MemoryPlanner, old: Graph | None
    ) -> None:
        self._config, self._backend, self._planner = config, backend, planner
        self._graph, self._seeds = old, config.seeds

    def setup(self, memory_plan: MemoryPlan) -> Setup:
        config, device = self._config, self._backend.device
        with self._planner.explaining(memory_plan, "to set up", resident=True):
            pairs = enumerate(config.edge_lists())
            relations = tuple(self._relation(*pair, memory_plan) for pair in pairs)
            degrees = tuple(relation.max_degree for relation in relations)
            shape = dataclasses.replace(config.shape, max_degrees=degrees)
            self._graph, self._seeds = Graph(shape, relations), self._seeds.to(device, moved)
            if device.type == "cuda":  # from here on, any stream may read them
                torch.cuda.current_stream(device).synchronize()
        buffer_sizes = self._planner.buffer_sizes(memory_plan)
        capacity = Capacity.of(
            shape, config.plan, self._seeds, config.planned_size, buffer_sizes.max_edges
        )
        return Setup(self._graph, config.plan, self._seeds, capacity, buffer_sizes)

    def _relation(self, number: int, edges: EdgeList, memory_plan: MemoryPlan) -> Relation:
        backend, shape = self._backend, self._config.shape
        progress, via_host = self._config.progress, memory_plan.placement.via_host
        on_host = memory_plan.graph_on_host or backend.device.type == "cpu"
        relation = self._graph and self._graph.relations[number]
        has_ids = relation and (relation.edge_ids is not None or not edges.edge_ids)
        if not (relation and has_ids and relation.offsets.is_cpu == on_host):
            if memory_plan.graph_on_host:
                relation = pinned_relation(backend, edges, shape, progress)
            else:
                relation = relation_on(backend, edges, shape, progress, via_host)
        if self._config.is_searched(number):
            relation = with_source_index(relation, backend, via_host)
        if self._config.strategy == "labor":
            relation = with_repeats(relation, backend.device, via_host)
        return relation

    def calibrate(self, batch: BatchSize) -> tuple[SlotCounts, list[Sizes]]:
        """The most slots that trial batches need in each step, and each one's `ends`.

        Steps start with the slots of `batch`, and get more as they prove to need them. The planner
        sees each need before it is allocated, and refuses the first that cannot be met.
        """
        config, schedule = self._config, self._config.schedule
        count = CALIBRATION_BATCHES
        if config.pad is not True:
            count = min(_CALIBRATION, -(-schedule.count // max(config.planned_size, 1)))
        run = schedule.calibration_batches(config.planned_size, max(count, 2))
        memory_plan, ends = self._planner.plan(batch), list[Sizes]()
        while len(ends) < count:
            group = BatchGroup(
                run, len(ends), min(len(ends) + memory_plan.placement.group_size, count)
            )
            if needs := self._draw(memory_plan, group, ends):
                batch = batch._replace(max_edges=larger(batch.max_edges, needs))
                memory_plan = self._planner.plan(batch)
        return batch.max_edges, ends

    def _draw(self, memory_plan: MemoryPlan, group: BatchGroup, ends: list[Sizes]) -> SlotCounts:
        """Appends the `ends` of a group's batches, or else returns what they need."""
        workspace = self._backend.workspace(self.setup(memory_plan), ())
        with self._planner.explaining(memory_plan, "to set up", resident=True):
            sampled = workspace.sample(group)
        try:
            if not (needs := sampled.needs()):
                ends += ([*sampled.subgraph(b).ends] for b in range(group.start, group.stop))
            return needs
        finally:
            sampled.release()


def place_rows(backend: Backend, edges: EdgeList, shape: Shape, walk_bytes: int) -> Relation:
    """On the device if there is room beside `walk_bytes` of walks, and else pinned on the host."""
    device = backend.device
    if device.type == "cpu":
        return relation_on(backend, edges, shape, None)
    graph = Item(edges.size(shape) + 4 * gpus.ROUNDING, ready=bool(edges.ready(shape, device)))
    demand = Demand(1, lambda _: 0, lambda _: walk_bytes, edges.scratch(shape))
    placed = placement.place(gpus.free_bytes(device), None, graph, [], demand)
    if placed is None:
        raise lack_of_memory(device, walk_bytes)
    if placed.hosted:
        return pinned_relation(backend, edges, shape, None)
    return relation_on(backend, edges, shape, None, placed.via_host)


def lack_of_memory(device: torch.device, walk_bytes: int) -> torch.OutOfMemoryError:
    hints = ["ask for fewer or shorter walks at a time"]
    return placement.out_of_memory(device, None, walk_bytes, "for these walks", hints)
