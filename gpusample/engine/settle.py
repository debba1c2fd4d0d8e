"""Settles a config's memory plan and padding, by trial batches where bounds will not do.

Trials need the graph, so this also puts that in place.
"""

import dataclasses

import torch
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from gpusample.backends.protocol import Backend, Setup
from gpusample.core.capacity import Capacity, SlotCounts
from gpusample.core.graph import Graph, Relation
from gpusample.core.reporting import warn_once
from gpusample.core.room import larger
from gpusample.core.seeds import Group
from gpusample.engine import padding
from gpusample.engine.footprint import BatchSize, Footprint, Planner
from gpusample.engine.padding import Padding, Sizes
from gpusample.engine.request import SamplerConfig
from gpusample.engine.schedule import Schedule
from gpusample.graph.by_source import with_source_index
from gpusample.graph.relations import EdgeList, pinned_relation, relation_on
from gpusample.graph.repeats import with_repeats
from gpusample.memory.sharing import moved

_TRIALS = 8  # for the memory plan alone
_EVEN_SAMPLERS = SequentialSampler, RandomSampler, DistributedSampler


def settle(
    config: SamplerConfig, backend: Backend, planner: Planner, old: Graph | None
) -> tuple[Setup, Footprint, Padding | None]:
    """`old` is an earlier engine's graph, which is kept even if the user's has been edited."""
    site, footprint = _Site(config, backend, planner, old), planner.by_bounds()
    pad = None if config.pad is True else _padding(config, [])
    if footprint is None or config.pad is True:
        least = BatchSize({s.salt: 0 for s in config.plan.steps}, _most_rows(config, pad, []))
        try:
            needs, ends = site.draw_trials(least)
            pad = _padding(config, ends)
            footprint = planner.measured(needs, _most_rows(config, pad, ends))
        except (torch.OutOfMemoryError, OverflowError):
            if config.pad is True or _are_typical(config.schedule):
                raise
            footprint = planner.plan(least)
            if config.budget is not None:
                warn_once(
                    f"trial batches of {config.planned_size:,} inputs do not fit. If the "
                    "sampler's batches are as large, the loader will exceed memory_budget."
                )
    return site.setup(footprint), footprint, pad


def _are_typical(schedule: Schedule) -> bool:
    """Whether trial batches are like the real ones. A user's sampler may never make their like."""
    if schedule.sampler is None:
        return True
    inner = schedule.samplers[-1]
    if not schedule.usual_size or type(inner) not in _EVEN_SAMPLERS:
        return False
    return len(inner) >= schedule.count // schedule.world_size


def _padding(config: SamplerConfig, trials: list[Sizes]) -> Padding | None:
    if (capacities := config.pad) is False:
        return None
    shape, by_hop = config.mirrored_shape, config.keeps_hops
    if capacities is True:
        capacities = padding.capacities_from(trials, shape, by_hop)
        if config.seeds.are_mixed:  # any of its types may fill a batch
            for part in (s.node_type for s in config.seeds.sides if shape.num_nodes[s.node_type]):
                capacities[part][0] = max(capacities[part][0], config.planned_size + 1)
    return Padding(capacities, config.planned_size, shape, by_hop)


def _most_rows(config: SamplerConfig, pad: Padding | None, trials: list[Sizes]) -> list[int]:
    """By part, the most rows that the outputs of any of these batches have."""
    seeds = config.capacity({}).seeds + [0] * len(config.edges)
    sizes = [pad.rows(ends) if pad else [sum(own[-1:]) for own in ends] for ends in trials]
    sizes.append([*map(sum, pad.capacities)] if pad else seeds)
    return [*map(max, zip(*sizes, strict=True))]


class _Site:
    """The graph and the seeds on a back end, where the latest memory plan wants them."""

    def __init__(
        self, config: SamplerConfig, backend: Backend, planner: Planner, old: Graph | None
    ) -> None:
        self._config, self._backend, self._planner = config, backend, planner
        self._graph, self._seeds = old, config.seeds

    def setup(self, footprint: Footprint) -> Setup:
        config, device = self._config, self._backend.device
        with self._planner.explaining(footprint, "to set up", resident=True):
            pairs = enumerate(config.edge_lists())
            relations = tuple(self._relation(*pair, footprint) for pair in pairs)
            degrees = tuple(relation.max_degree for relation in relations)
            shape = dataclasses.replace(config.shape, max_degrees=degrees)
            self._graph, self._seeds = Graph(shape, relations), self._seeds.to(device, moved)
            if device.type == "cuda":  # from here on, any stream may read them
                torch.cuda.current_stream(device).synchronize()
        room = self._planner.room(footprint)
        capacity = Capacity.of(shape, config.plan, self._seeds, config.planned_size, room.limits)
        return Setup(self._graph, config.plan, self._seeds, capacity, room)

    def _relation(self, number: int, edges: EdgeList, footprint: Footprint) -> Relation:
        backend, shape = self._backend, self._config.shape
        progress, via_host = self._config.progress, footprint.placement.via_host
        on_host = footprint.graph_on_host or backend.device.type == "cpu"
        relation = self._graph and self._graph.relations[number]
        has_ids = relation and (relation.edge_ids is not None or not edges.edge_ids)
        if not (relation and has_ids and relation.offsets.is_cpu == on_host):
            if footprint.graph_on_host:
                relation = pinned_relation(backend, edges, shape, progress)
            else:
                relation = relation_on(backend, edges, shape, progress, via_host)
        if self._config.is_searched(number):
            relation = with_source_index(relation, backend, via_host)
        if self._config.strategy == "labor":
            relation = with_repeats(relation, backend.device, via_host)
        return relation

    def draw_trials(self, batch: BatchSize) -> tuple[SlotCounts, list[Sizes]]:
        """The most slots that trial batches need in each step, and each one's `ends`.

        Steps start with the slots of `batch`, and get more as they prove to need them. The planner
        sees each need before it is allocated, and refuses the first that cannot be met.
        """
        config, schedule = self._config, self._config.schedule
        count = padding.TRIALS
        if config.pad is not True:
            count = min(_TRIALS, -(-schedule.count // max(config.planned_size, 1)))
        run = schedule.trials(config.planned_size, max(count, 2))
        footprint, ends = self._planner.plan(batch), list[Sizes]()
        while len(ends) < count:
            group = Group(run, len(ends), min(len(ends) + footprint.placement.group_size, count))
            if needs := self._draw(footprint, group, ends):
                batch = batch._replace(limits=larger(batch.limits, needs))
                footprint = self._planner.plan(batch)
        return batch.limits, ends

    def _draw(self, footprint: Footprint, group: Group, ends: list[Sizes]) -> SlotCounts:
        """Appends the `ends` of a group's batches, or else returns what they need."""
        workspace = self._backend.workspace(self.setup(footprint), ())
        with self._planner.explaining(footprint, "to set up", resident=True):
            sampled = workspace.sample(group)
        try:
            if not (needs := sampled.needs()):
                ends += ([*sampled.subgraph(b).ends] for b in range(group.start, group.stop))
            return needs
        finally:
            sampled.release()
