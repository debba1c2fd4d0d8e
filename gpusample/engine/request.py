"""What a client asks of the engine, and the plan that follows from it."""

import dataclasses
import functools
import operator
from dataclasses import dataclass

import torch

from gpusample.backends.select import Choice
from gpusample.core.capacity import Capacity, SlotCounts
from gpusample.core.graph import Shape
from gpusample.core.plan import Draw, DropEdges, Freeze, Mirror, Operation, Plan, Step
from gpusample.core.seeds import Seeds
from gpusample.engine.padding import Sizes
from gpusample.engine.schedule import Schedule
from gpusample.features.attributes import Attribute
from gpusample.graph.relations import EdgeList

Fanouts = tuple[tuple[int, ...], ...]  # by hop, then by relation
_FIRST_SALT = 2  # the two sides of a link come first
_UNKNOWN_BATCH_SIZE = 1024  # for a batch sampler that does not tell


@dataclass(frozen=True)
class Sampling:
    """The options that decide which subgraph a batch's seeds get."""

    fanouts: Fanouts = ()
    replace: bool = False
    disjoint: bool = False
    newest: bool = False  # whether only the latest edges are drawn from
    # The seeds' periods follow from these two, which are here for a saved state.
    window: int | float | None = None
    strict_time: bool | None = None
    subgraph_type: str = "directional"  # or "induced" or "bidirectional"
    mirrors: tuple[Mirror, ...] = ()  # for "bidirectional"
    strategy: str = "uniform"  # or "labor"

    @property
    def keeps_hops(self) -> bool:
        return self.subgraph_type == "directional"

    @property
    def levels(self) -> tuple[int, int]:
        """How many a padded batch has, of nodes and of edges."""
        return (len(self.fanouts) + 1, len(self.fanouts)) if self.keeps_hops else (1, 1)

    def mirrored(self, shape: Shape) -> Shape:
        """With the edges that relations get from their mirrors, which may fill an empty one."""
        own, counts = shape.num_edges, list(shape.num_edges)
        for mirror in self.mirrors:
            counts[mirror.relation] += own[mirror.partner]
            counts[mirror.partner] += own[mirror.relation] * mirror.mutual
        return dataclasses.replace(shape, num_edges=tuple(counts))


@dataclass(frozen=True)
class Resources:
    """Where and how batches are made. None of it changes them."""

    choice: Choice
    prefetch: int | None = None
    budget: int | None = None
    progress: bool | None = None
    most_edges: int | None = None  # of one step in any batch, if the client knows
    host_ids: frozenset[str] = frozenset()  # the fields of a GPU's batches that go to the host


@dataclass(frozen=True, eq=False)
class Request:
    """A graph, its seeds and what to make of them, all checked."""

    shape: Shape
    edges: tuple[EdgeList, ...]
    seeds: Seeds
    schedule: Schedule
    sampling: Sampling
    resources: Resources
    attributes: tuple[dict[str, Attribute], ...] = ()  # by part
    id_dtype: torch.dtype = torch.int64  # of `n_id` and `edge_index`
    edge_ids: bool = True  # whether a batch shows `e_id`
    pad: bool | Sizes = False  # True finds the capacities by trial
    rewritten: bool = False  # the client may change a batch's ids, so no attribute is read ahead
    deferred: frozenset[str] = frozenset()  # node attributes to gather only if they are read
    avoided: frozenset[int] = frozenset()  # the relations whose edges negatives may have to avoid

    def is_searched(self, relation: int) -> bool:
        """Whether a relation's long rows are searched by source."""
        by_owner = self.sampling.subgraph_type == "induced" and self.sampling.disjoint
        return by_owner or relation in self.avoided

    @functools.cached_property
    def planned_size(self) -> int:
        """The batch size that memory is planned for. Larger batches still work."""
        schedule, size, most = self.schedule, self.schedule.usual_size, self.seeds.count
        if self.pad is False:  # else the size shows in the batches
            if not size and isinstance(schedule.sampler, list | tuple):
                size = max(map(operator.length_hint, schedule.sampler), default=0)
            most = -(-most // schedule.world_size)
        return min(size or _UNKNOWN_BATCH_SIZE, most)

    @functools.cached_property
    def kept_edge_ids(self) -> tuple[bool, ...]:
        """By relation, whether its edges keep their ids, in the CSR and through sampling.

        They do if `e_id` or an attribute needs them. Edges that are merged with another type's
        have neither, as in PyG.
        """
        merged = [mirror for mirror in self.sampling.mirrors if not mirror.edge_ids]
        lost = {m.relation for m in merged} | {m.partner for m in merged if m.mutual}
        by_relation = enumerate(self.attributes[len(self.shape.num_nodes) :])
        return tuple(r not in lost and (self.edge_ids or bool(found)) for r, found in by_relation)

    def edge_lists(self) -> list[EdgeList]:
        pairs = zip(self.edges, self.kept_edge_ids, strict=True)
        return [dataclasses.replace(edges, edge_ids=kept) for edges, kept in pairs]

    def kept_attributes(self) -> list[dict[str, Attribute]]:
        """By part, those that a batch can have."""
        kept = (True,) * len(self.shape.num_nodes) + self.kept_edge_ids
        return [part if k else {} for part, k in zip(self.attributes, kept, strict=True)]

    @property
    def known_limits(self) -> SlotCounts:
        """The slots that steps are known to need at most, without a trial."""
        most, sizes = self.resources.most_edges, self.shape.num_edges
        return (
            {} if most is None else {s.salt: min(most, sizes[s.relation]) for s in self.plan.steps}
        )

    def capacity(self, limits: SlotCounts) -> Capacity:
        """That of a batch of the planned size, whatever the graph's degrees."""
        return Capacity.of(self.shape, self.plan, self.seeds, self.planned_size, limits)

    @functools.cached_property
    def plan(self) -> Plan:
        sampling, kept = self.sampling, self.kept_edge_ids
        induced = sampling.subgraph_type == "induced"
        operations: list[Operation] = []
        for hop, fanouts in enumerate(sampling.fanouts):
            operations += Freeze(), *self._steps(hop, fanouts, final=not induced)
        if induced:
            everything = (-1,) * len(self.edges)
            last = self._steps(len(sampling.fanouts), everything, final=True)
            operations += DropEdges(), *(dataclasses.replace(s, draw=Draw.INDUCED) for s in last)
        operations += (dataclasses.replace(m, edge_ids=kept[m.relation]) for m in sampling.mirrors)
        return Plan(
            tuple(operations),
            keeps_hops=sampling.keeps_hops,
            replace=sampling.replace,
            disjoint=sampling.disjoint,
            newest=sampling.newest,
        )

    def _steps(self, hop: int, fanouts: tuple[int, ...], final: bool) -> list[Step]:
        """One hop's steps. Their edges are `final` unless they will be dropped."""
        steps, salt = [], _FIRST_SALT + hop * len(self.edges)
        sources = [source for source, _ in self.shape.ends]
        for relation, (edges, fanout) in enumerate(zip(self.edges, fanouts, strict=True)):
            draw = Draw.UNIFORM
            if fanout >= 0 and edges.weights is not None:
                draw = Draw.WEIGHTED
            elif fanout >= 0 and self.sampling.strategy == "labor":
                draw = Draw.LABOR
            step = Step(
                relation,
                *self.shape.ends[relation],
                fanout,
                salt=salt + relation,
                draw=draw,
                timed=edges.times is not None,
                exclude=self.seeds.exclusion(relation),
                edge_ids=final and self.kept_edge_ids[relation],
                shared_salt=salt + sources.index(sources[relation]),
            )
            if fanout and edges.num_edges:
                steps.append(step)
        return steps
