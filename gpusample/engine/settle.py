"""Settles a request's memory plan and padding, by trial batches where bounds will not do.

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
from gpusample.core.seeds import Group, MixedSeeds
from gpusample.engine import padding
from gpusample.engine.footprint import BatchSize, Footprint, Planner
from gpusample.engine.padding import Padding, Sizes
from gpusample.engine.request import Request
from gpusample.engine.schedule import Schedule
from gpusample.graph.by_source import with_source_index
from gpusample.graph.relations import EdgeList, pinned_relation, relation_on
from gpusample.graph.repeats import with_repeats
from gpusample.memory.sharing import moved

_TRIALS = 8  # for the memory plan alone
_EVEN_SAMPLERS = SequentialSampler, RandomSampler, DistributedSampler


def settle(
    request: Request, backend: Backend, planner: Planner, old: Graph | None
) -> tuple[Setup, Footprint, Padding | None]:
    """`old` is an earlier engine's graph, which is kept even if the user's has been edited."""
    site, footprint = _Site(request, backend, planner, old), planner.by_bounds()
    pad = None if request.pad is True else _padding(request, [])
    if footprint is None or request.pad is True:
        least = BatchSize({s.salt: 0 for s in request.plan.steps}, _most_rows(request, pad, []))
        try:
            needs, ends = site.draw_trials(least)
            pad = _padding(request, ends)
            footprint = planner.measured(needs, _most_rows(request, pad, ends))
        except (torch.OutOfMemoryError, OverflowError):
            if request.pad is True or _are_typical(request.schedule):
                raise
            footprint = planner.plan(least)
            if request.resources.budget is not None:
                warn_once(
                    f"trial batches of {request.planned_size:,} inputs do not fit. If the "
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


def _padding(request: Request, trials: list[Sizes]) -> Padding | None:
    if (capacities := request.pad) is False:
        return None
    shape, by_hop = request.sampling.mirrored(request.shape), request.sampling.keeps_hops
    if capacities is True:
        capacities = padding.capacities_from(trials, shape, by_hop)
        if isinstance(request.seeds, MixedSeeds):  # any of its types may fill a batch
            for part in (s.node_type for s in request.seeds.sides if shape.num_nodes[s.node_type]):
                capacities[part][0] = max(capacities[part][0], request.planned_size + 1)
    return Padding(capacities, request.planned_size, shape, by_hop)


def _most_rows(request: Request, pad: Padding | None, trials: list[Sizes]) -> list[int]:
    """By part, the most rows that the outputs of any of these batches have."""
    seeds = request.capacity({}).seeds + [0] * len(request.edges)
    sizes = [pad.rows(ends) if pad else [sum(own[-1:]) for own in ends] for ends in trials]
    sizes.append([*map(sum, pad.capacities)] if pad else seeds)
    return [*map(max, zip(*sizes, strict=True))]


class _Site:
    """The graph and the seeds on a back end, where the latest memory plan wants them."""

    def __init__(
        self, request: Request, backend: Backend, planner: Planner, old: Graph | None
    ) -> None:
        self._request, self._backend, self._planner = request, backend, planner
        self._graph, self._seeds = old, request.seeds

    def setup(self, footprint: Footprint) -> Setup:
        request, device = self._request, self._backend.device
        with self._planner.explaining(footprint, "to set up", resident=True):
            pairs = enumerate(request.edge_lists())
            relations = tuple(self._relation(*pair, footprint) for pair in pairs)
            degrees = tuple(relation.max_degree for relation in relations)
            shape = dataclasses.replace(request.shape, max_degrees=degrees)
            self._graph, self._seeds = Graph(shape, relations), self._seeds.to(device, moved)
            if device.type == "cuda":  # from here on, any stream may read them
                torch.cuda.current_stream(device).synchronize()
        room = self._planner.room(footprint)
        capacity = Capacity.of(shape, request.plan, self._seeds, request.planned_size, room.limits)
        return Setup(self._graph, request.plan, self._seeds, capacity, room)

    def _relation(self, number: int, edges: EdgeList, footprint: Footprint) -> Relation:
        backend, shape = self._backend, self._request.shape
        progress, via_host = self._request.resources.progress, footprint.placement.via_host
        on_host = footprint.graph_on_host or backend.device.type == "cpu"
        relation = self._graph and self._graph.relations[number]
        has_ids = relation and (relation.edge_ids is not None or not edges.edge_ids)
        if not (relation and has_ids and relation.offsets.is_cpu == on_host):
            if footprint.graph_on_host:
                relation = pinned_relation(backend, edges, shape, progress)
            else:
                relation = relation_on(backend, edges, shape, progress, via_host)
        if self._request.is_searched(number):
            relation = with_source_index(relation, backend, via_host)
        if self._request.sampling.strategy == "labor":
            relation = with_repeats(relation, backend.device, via_host)
        return relation

    def draw_trials(self, batch: BatchSize) -> tuple[SlotCounts, list[Sizes]]:
        """The most slots that trial batches need in each step, and each one's `ends`.

        Steps start with the slots of `batch`, and get more as they prove to need them. The planner
        sees each need before it is allocated, and refuses the first that cannot be met.
        """
        request, schedule = self._request, self._request.schedule
        count = padding.TRIALS
        if request.pad is not True:
            count = min(_TRIALS, -(-schedule.count // max(request.planned_size, 1)))
        run = schedule.trials(request.planned_size, max(count, 2))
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
