"""Plans what lives in which memory, and puts the graph there.

Where the bounds on a batch's size are loose, calibration batches refine them. Those are sampled
from the graph, so planning and uploading go together.
"""

import contextlib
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
_ROWS_MARGIN = 1.25  # over the largest calibration batch
_UNPADDED_CALIBRATION_BATCHES = 8  # for the memory plan alone
_EVEN_SAMPLERS = SequentialSampler, RandomSampler, DistributedSampler


class BatchSize(NamedTuple):
    """The size of batch that a memory plan is for."""

    max_edges: SlotCounts  # of the steps whose buffers are smaller than their bounds
    rows: Sequence[int] | None = None  # of the outputs, by type; None for all that could be drawn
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
        """The bytes on the device besides the workspace and the batches."""
        hosted, items = self.placement.hosted, (self.graph, self.inputs, *self.items.values())
        return sum(placement.cache_bytes(i, hosted[i]) if i in hosted else i.size for i in items)

    def cached_rows(self, attribute: Attribute) -> int | None:
        """Return how many rows of a host attribute the GPU caches, or None if it has all."""
        return self.placement.hosted.get(self.items[attribute])


class MemoryPlanner:
    """The source of a config's memory plans, all for the memory that was free when it was made."""

    def __init__(self, config: SamplerConfig) -> None:
        self._config, self._device = config, config.device
        device, shape, seeds = self._device, config.shape, config.seeds
        edges = config.edge_lists()
        searched = [number for number in range(len(edges)) if config.is_searched(number)]
        index = sum(shape.num_edges[number] for number in searched) * shape.offset_dtype.itemsize
        found = [own.ready(shape, device) for own in edges]
        shared = [relation for relation in found if relation]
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
            attribute: _item(attribute, device, per_node=type_index < len(shape.num_nodes))
            for type_index, attributes in enumerate(config.kept_attributes())
            for attribute in attributes.values()
        }
        self._free = gpus.free_bytes(device) if device.type == "cuda" else 0
        if index and self._graph.ready:
            self._free -= sum(missing_bytes(shared[number], device) for number in searched)

    def by_bounds(self) -> MemoryPlan | None:
        """Return the plan for the largest batch that could be drawn, if that costs no speed."""
        config, batch = self._config, BatchSize(self._config.known_max_edges)
        if self._device.type == "cpu" or batch.max_edges:
            return self.plan(batch)
        if config.pad is not False or config.capacity({}).loose:
            return None
        found = self._fitting(batch)
        placed = found and found.placement
        ample = (
            placed and not placed.stepped_down and placed.group_size == self._largest_group_size()
        )
        return found if ample else None

    def measured(self, needs: SlotCounts, rows: Sequence[int]) -> MemoryPlan:
        """Return the plan for batches with these edge counts and rows, with a margin if it fits."""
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
        """Return the fastest plan for a size of batch, or raise an error if none fits."""
        config, items = self._config, (self._graph, self._inputs, self._items)
        if self._device.type == "cpu":
            return MemoryPlan(Placement(group_size=1), batch, *items, config.prefetch)
        others = [self._inputs, *self._items.values()]
        for prefetch in dict.fromkeys((config.prefetch, 0)):
            demand = self._demand(batch, prefetch)
            placed = placement.place(self._free, config.budget, self._graph, others, demand)
            if placed:
                lowered = placed.stepped_down or prefetch != config.prefetch
                return MemoryPlan(replace(placed, stepped_down=lowered), batch, *items, prefetch)
        situation = "at the least, with all that it can leave in host memory"
        raise self._error(placement.least(others, demand), situation, config.budget)

    def buffer_sizes(self, memory_plan: MemoryPlan) -> BufferSizes:
        """Return the initial buffer sizes, which may grow into what the plan leaves unused."""
        placed, batch = memory_plan.placement, memory_plan.batch

        def fits(max_edges: SlotCounts, group_size: int) -> bool:
            try:
                demand = self._demand(BatchSize(max_edges), memory_plan.prefetch)
                size = demand.workspace(group_size)
            except OverflowError:
                return False
            most = max(tuning.GROUP_BYTES, placed.workspace) if group_size > 1 else size
            return size <= min(placed.workspace + placed.spare, most)

        return BufferSizes(batch.max_edges, placed.group_size, fits, batch.tight)

    @contextlib.contextmanager
    def explaining(
        self, plan: MemoryPlan, situation: str, resident: bool = False
    ) -> Iterator[None]:
        """Replace torch's out-of-memory error by one that says what is needed and what to do."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            if self._device.type == "cpu":
                raise
            traceback.clear_frames(error.__traceback__)  # they hold what the attempt allocated
            placed = plan.placement
            needed = placed.workspace // placed.group_size + placed.batches
            if resident:
                needed += plan.resident_bytes
            raise self._error(needed, situation, None) from error

    def _error(self, needed: int, situation: str, budget: int | None) -> torch.OutOfMemoryError:
        """Return the out-of-memory error, with only the hints that would help this config."""
        config = self._config
        hints = [f"lower batch_size or {'sizes' if config.blocks else config.seeds.size_argument}"]
        if not isinstance(config.pad, bool):
            hints.append("lower the capacities in pad")
        attributes = config.kept_attributes()[len(config.shape.num_nodes) :]
        needless = any(k and not a for k, a in zip(config.kept_edge_ids, attributes, strict=True))
        if needless:
            hints.append(f"set {'return_e_id' if config.blocks else 'edge_ids'}=False")
        return placement.out_of_memory(self._device, budget, needed, situation, hints)

    def _fitting(self, batch: BatchSize) -> MemoryPlan | None:
        try:
            return self.plan(batch)
        except (torch.OutOfMemoryError, OverflowError):
            return None

    def _largest_group_size(self) -> int:
        """Return the most batches that are worth sampling together."""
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
        orders = 2 * order if ahead and config.schedule.is_predictable else order
        peak, held = measure(config.shape, config.plan, seeds, size, batch.max_edges)

        capacity = config.capacity(batch.max_edges)
        rows = (*capacity.nodes, *capacity.edges) if batch.rows is None else batch.rows
        ids = [_NODE_BYTES] * len(capacity.nodes) + [_EDGE_BYTES] * len(capacity.edges)
        outputs = _EDGE_BYTES * sum(capacity.seeds) + sum(
            count * (own + sum(a.row_bytes for a in of_type.values()))
            + (4 + len(of_type)) * ROUNDING
            for count, own, of_type in zip(rows, ids, config.kept_attributes(), strict=True)
        )
        fetched = fetched_ahead(config, prefetch)
        fetching = sum(
            count * (_FETCH_COPIES * attribute.row_bytes + _FETCH_BYTES) + 8 * ROUNDING
            for count, of_type in zip(rows, config.kept_attributes(), strict=True)
            for attribute in of_type.values()
            if attribute in fetched
        )
        if fetched:
            fetching += outputs  # the next batch is written early

        def workspace_bytes(group_size: int) -> int:
            total = orders + peak.of_group(group_size)
            return total + held.of_group(group_size) if ahead else total

        def batch_bytes(uva: bool) -> int:
            count = _HELD_BATCHES + 2 * HOST_DEPTH if uva and ahead else _HELD_BATCHES
            return count * outputs + fetching

        return Demand(
            group_size=self._largest_group_size() if ahead else 1,
            workspace=workspace_bytes,
            batches=batch_bytes,
            scratch=self._scratch,
        )


def plan_and_upload(
    config: SamplerConfig, backend: Backend, planner: MemoryPlanner, old: Graph | None
) -> tuple[Setup, MemoryPlan, Padding | None]:
    """Plan the memory and upload the graph. Return the setup, the plan and the padding.

    `old` is an earlier engine's graph, which is kept even if the user's has been edited.
    """
    uploader, memory_plan = _GraphUploader(config, backend, planner, old), planner.by_bounds()
    pad = None if config.pad is True else _padding(config, [])
    if memory_plan is None or config.pad is True:
        least = BatchSize({s.rng_stream: 0 for s in config.plan.steps}, _most_rows(config, pad, []))
        try:
            needs, ends = uploader.calibrate(least)
            pad = _padding(config, ends)
            memory_plan = planner.measured(needs, _most_rows(config, pad, ends))
        except (torch.OutOfMemoryError, OverflowError):
            if config.pad is True or _are_typical(config.schedule):
                raise
            memory_plan = planner.plan(least)
            if config.budget is not None:
                warn_once(
                    f"calibration batches of {config.planned_size:,} inputs do not fit. If the "
                    "sampler's batches are as large, the loader will exceed memory_budget."
                )
    return uploader.setup(memory_plan), memory_plan, pad


class _GraphUploader:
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
            shape = replace(config.shape, max_degrees=degrees)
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
        """Return the most slots that calibration batches need in each step, and their `ends`.

        Steps start with the slots of `batch`, and get more as they prove to need them. The planner
        sees each need before it is allocated, and refuses the first that cannot be met.
        """
        config, schedule = self._config, self._config.schedule
        count = CALIBRATION_BATCHES
        if config.pad is not True:
            count = min(
                _UNPADDED_CALIBRATION_BATCHES, -(-schedule.count // max(config.planned_size, 1))
            )
        batch_list = schedule.calibration_batches(config.planned_size, max(count, 2))
        memory_plan, ends = self._planner.plan(batch), list[Sizes]()
        while len(ends) < count:
            group = BatchGroup(
                batch_list, len(ends), min(len(ends) + memory_plan.placement.group_size, count)
            )
            needs = self._draw(memory_plan, group, ends)
            if needs:
                batch = batch._replace(max_edges=larger(batch.max_edges, needs))
                memory_plan = self._planner.plan(batch)
        return batch.max_edges, ends

    def _draw(self, memory_plan: MemoryPlan, group: BatchGroup, ends: list[Sizes]) -> SlotCounts:
        """Append the `ends` of a batch group's batches, or else return the slots that they need."""
        workspace = self._backend.workspace(self.setup(memory_plan), ())
        with self._planner.explaining(memory_plan, "to set up", resident=True):
            sampled = workspace.sample(group)
        try:
            needs = sampled.needs()
            if not needs:
                ends += ([*sampled.subgraph(b).ends] for b in range(group.start, group.stop))
            return needs
        finally:
            sampled.release()


def _item(attribute: Attribute, device: torch.device, per_node: bool) -> Item:
    """Describe an attribute for `placement`. Only the rows of nodes can be cached."""
    size, rows = attribute.size(device), attribute.rows
    return Item(
        size + ROUNDING if size else 0,
        ready=attribute.is_ready(device),
        movable=rows is not None and attribute.role is not Role.WHOLE,
        rows=len(rows) if rows is not None and attribute.is_by_id and per_node else 0,
        cached=attribute.cached_rows(device),
    )


def _are_typical(schedule: Schedule) -> bool:
    """Return whether calibration batches are like the real ones.

    A user's sampler may never make batches like them.
    """
    if schedule.sampler is None:
        return True
    inner = schedule.samplers[-1]
    if not schedule.usual_size or type(inner) not in _EVEN_SAMPLERS:
        return False
    return len(inner) >= schedule.count // schedule.world_size


def _padding(config: SamplerConfig, calibration_batches: list[Sizes]) -> Padding | None:
    capacities = config.pad
    if capacities is False:
        return None
    shape, by_hop = config.mirrored_shape, config.keeps_hops
    if capacities is True:
        capacities = capacities_from(calibration_batches, shape, by_hop)
        if config.seeds.are_mixed:  # any of its types may fill a batch
            for seed_list in config.seeds.seed_lists:
                if shape.num_nodes[seed_list.node_type]:
                    of_type = capacities[seed_list.node_type]
                    of_type[0] = max(of_type[0], config.planned_size + 1)
    return Padding(capacities, config.planned_size, shape, by_hop)


def _most_rows(
    config: SamplerConfig, pad: Padding | None, calibration_batches: list[Sizes]
) -> list[int]:
    """Return, by type, the most rows that the outputs of any calibration batch have."""
    seeds = config.capacity({}).seeds + [0] * len(config.edges)
    sizes = [
        pad.rows(ends) if pad else [sum(own[-1:]) for own in ends] for ends in calibration_batches
    ]
    sizes.append([*map(sum, pad.capacities)] if pad else seeds)
    return [*map(max, zip(*sizes, strict=True))]


def place_walk_index(backend: Backend, edges: EdgeList, shape: Shape, walk_bytes: int) -> Relation:
    """Return the CSR for random walks, on the device or else pinned on the host.

    It goes to the device if it fits there beside `walk_bytes` of walks.
    """
    device = backend.device
    if device.type == "cpu":
        return relation_on(backend, edges, shape, None)
    graph = Item(edges.size(shape) + 4 * ROUNDING, ready=bool(edges.ready(shape, device)))
    demand = Demand(1, lambda _: 0, lambda _: walk_bytes, edges.scratch(shape))
    placed = placement.place(gpus.free_bytes(device), None, graph, [], demand)
    if placed is None:
        raise walks_out_of_memory(device, walk_bytes)
    if placed.hosted:
        return pinned_relation(backend, edges, shape, None)
    return relation_on(backend, edges, shape, None, placed.via_host)


def walks_out_of_memory(device: torch.device, walk_bytes: int) -> torch.OutOfMemoryError:
    """Return the error for random walks that do not fit on the device."""
    hints = ["ask for fewer or shorter walks at a time"]
    return placement.out_of_memory(device, None, walk_bytes, "for these walks", hints)
