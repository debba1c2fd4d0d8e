"""The checked form of a loader's arguments, the plan that follows, and its fingerprint."""

import dataclasses
import functools
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from gpusample.backends.select import Choice
from gpusample.core.capacity import Capacity, SlotCounts
from gpusample.core.changes import mixed_sum
from gpusample.core.graph import Graph, Shape
from gpusample.core.plan import Draw, DropEdges, Freeze, Mirror, Operation, Plan, Step
from gpusample.core.random import derive
from gpusample.core.seeds import Seeds
from gpusample.core.times import TimeRule
from gpusample.engine.schedule import Schedule
from gpusample.engine.writer import Sizes
from gpusample.storage.attributes import Attribute
from gpusample.storage.relations import EdgeList

Fanouts = tuple[tuple[int, ...], ...]  # by hop, then by relation
Fingerprint = dict[str, object]
# The entries of a fingerprint that the first release did not have, each with the value that leaves
# batches as they were. A saved state holds one only if it differs, so older states lack nothing.
LATER_OPTIONS: Fingerprint = {
    "strategy": "uniform",
    "true_negatives": False,
    "batch of walks": None,
    "strict_time": None,
    "use of blocks": False,
}
_FIRST_RNG_STREAM = 2  # the two ends of a link have the streams before it
_UNKNOWN_BATCH_SIZE = 1024  # for a batch sampler that does not tell


@dataclass(frozen=True, eq=False)
class SamplerConfig:
    """A graph, its seeds and every option, all checked. An engine is made from one."""

    shape: Shape
    edges: tuple[EdgeList, ...]  # with their times and weights
    choice: Choice  # of the device
    seeds: Seeds = Seeds(0, ())  # noqa: RUF009
    schedule: Schedule = Schedule(0, 1)  # noqa: RUF009

    # These decide which subgraph a batch's seeds get.
    fanouts: Fanouts = ()
    replace: bool = False
    disjoint: bool = False
    newest: bool = False  # whether only the latest edges are drawn from
    subgraph_type: str = "directional"  # or "induced" or "bidirectional"
    mirrors: tuple[Mirror, ...] = ()  # for "bidirectional"
    strategy: str = "uniform"  # or "labor"
    blocks: bool = False  # see `Plan.blocks`
    true_negatives: bool = False
    time_attr: str | None = None
    time_rule: TimeRule = TimeRule()  # noqa: RUF009
    node_times: Mapping[int, Tensor] = field(default_factory=dict)  # keys on the host, by type
    # Sorted hashes of the timed edges, which a sampler makes for its first links.
    edge_hashes: dict[object, np.ndarray] = field(default_factory=dict)

    # These decide what a batch holds.
    attributes: tuple[dict[str, Attribute], ...] = ()  # by node type, then by relation
    id_dtype: torch.dtype = torch.int64  # of `n_id` and `edge_index`
    edge_ids: bool = True  # whether a batch shows `e_id`
    edges_reversed: bool = False  # whether a batch's edges run against those in `edges`
    pad: bool | Sizes = False  # True finds the capacities from calibration batches
    rewritten: bool = False  # the user may change a batch's ids, so no attribute is read ahead
    deferred: frozenset[str] = frozenset()  # node attributes to gather only if they are read
    host_ids: frozenset[str] = frozenset()  # the fields of a GPU's batches that go to the host

    # These change no batch.
    prefetch: int | None = None
    budget: int | None = None
    progress: bool | None = None
    most_edges: int | None = None  # of one step in any batch, if the caller knows

    @property
    def device(self) -> torch.device:
        return self.choice.device

    @property
    def is_temporal(self) -> bool:
        return self.time_attr is not None

    @property
    def keeps_hops(self) -> bool:
        """Whether a batch's edges are grouped by hop."""
        return self.subgraph_type == "directional"

    @property
    def num_padded_hops(self) -> tuple[int, int]:
        """The number of hops that are padded separately, of nodes and of edges.

        The seeds count as a hop of nodes. A batch that is not grouped by hop has one of each.
        """
        return (len(self.fanouts) + 1, len(self.fanouts)) if self.keeps_hops else (1, 1)

    @property
    def mirrored_shape(self) -> Shape:
        """The shape with the reverses that "bidirectional" adds, which may fill an empty type."""
        own, counts = self.shape.num_edges, list(self.shape.num_edges)
        for mirror in self.mirrors:
            counts[mirror.relation] += own[mirror.partner]
            if mirror.mutual:
                counts[mirror.partner] += own[mirror.relation]
        return dataclasses.replace(self.shape, num_edges=tuple(counts))

    def reversed(self) -> Self:
        """Return the config that samples the edges out of each node.

        Batches still show each edge in its original direction.
        """
        shape = dataclasses.replace(self.shape, ends=tuple((t, s) for s, t in self.shape.ends))
        edges = tuple(own.flipped() for own in self.edges)
        return dataclasses.replace(self, shape=shape, edges=edges, edges_reversed=True)

    def is_searched(self, relation: int) -> bool:
        """Return whether a relation's long rows are searched by source."""
        by_seed = self.subgraph_type == "induced" and self.disjoint
        return by_seed or (self.true_negatives and self.seeds.may_avoid(relation))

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
        merged = [mirror for mirror in self.mirrors if not mirror.edge_ids]
        lost = {m.relation for m in merged} | {m.partner for m in merged if m.mutual}
        by_relation = enumerate(self.attributes[len(self.shape.num_nodes) :])
        return tuple(r not in lost and (self.edge_ids or bool(found)) for r, found in by_relation)

    def edge_lists(self) -> list[EdgeList]:
        """Return the edge lists, each marked with whether its CSR must keep edge ids."""
        pairs = zip(self.edges, self.kept_edge_ids, strict=True)
        return [dataclasses.replace(edges, edge_ids=kept) for edges, kept in pairs]

    def kept_attributes(self) -> list[dict[str, Attribute]]:
        """Return the attributes that a batch can have, by node type and then by relation."""
        kept = (True,) * len(self.shape.num_nodes) + self.kept_edge_ids
        return [
            attributes if is_kept else {}
            for attributes, is_kept in zip(self.attributes, kept, strict=True)
        ]

    @property
    def known_max_edges(self) -> SlotCounts:
        """The most edges that each step can draw, where that is known without calibration."""
        most, sizes = self.most_edges, self.shape.num_edges
        if most is None:
            return {}
        return {step.rng_stream: min(most, sizes[step.relation]) for step in self.plan.steps}

    def capacity(self, max_edges: SlotCounts) -> Capacity:
        """Return the capacity of a batch of the planned size, whatever the graph's degrees."""
        return Capacity.of(self.shape, self.plan, self.seeds, self.planned_size, max_edges)

    @functools.cached_property
    def plan(self) -> Plan:
        kept = self.kept_edge_ids
        induced = self.subgraph_type == "induced"
        operations: list[Operation] = []
        for hop, fanouts in enumerate(self.fanouts):
            operations += Freeze(), *self._steps(hop, fanouts, final=not induced)
        if induced:
            everything = (-1,) * len(self.edges)
            last = self._steps(len(self.fanouts), everything, final=True)
            operations += DropEdges(), *(dataclasses.replace(s, draw=Draw.INDUCED) for s in last)
        operations += (dataclasses.replace(m, edge_ids=kept[m.relation]) for m in self.mirrors)
        return Plan(
            tuple(operations),
            keeps_hops=self.keeps_hops,
            replace=self.replace,
            disjoint=self.disjoint,
            newest=self.newest,
            blocks=self.blocks,
        )

    def _steps(self, hop: int, fanouts: tuple[int, ...], final: bool) -> list[Step]:
        """Return one hop's steps. Their edges are `final` unless they will be dropped."""
        steps, rng_stream = [], _FIRST_RNG_STREAM + hop * len(self.edges)
        sources = [source for source, _ in self.shape.ends]
        for relation, (edges, fanout) in enumerate(zip(self.edges, fanouts, strict=True)):
            draw = Draw.UNIFORM
            if fanout >= 0 and edges.weights is not None:
                draw = Draw.WEIGHTED
            elif fanout >= 0 and self.strategy == "labor":
                draw = Draw.LABOR
            step = Step(
                relation,
                *self.shape.ends[relation],
                fanout,
                rng_stream=rng_stream + relation,
                draw=draw,
                timed=edges.times is not None,
                exclude=self.seeds.exclusion(relation),
                edge_ids=final and self.kept_edge_ids[relation],
                shared_rng_stream=rng_stream + sources.index(sources[relation]),
            )
            if fanout and edges.num_edges:
                steps.append(step)
        return steps

    def fingerprint(self, graph: Graph) -> Fingerprint:
        """Return all that decides which batches come, under the names that errors use.

        Saved states hold this, so no key and no way to compute a value may change.
        """
        schedule, seeds, shape = self.schedule, self.seeds, graph.shape
        rows: list[Tensor | None] = []
        for own in graph.relations:
            rows += own.offsets, own.sources[:: own.stride], own.times, own.weights
        fanouts = [hop[0] if len(set(hop)) == 1 else list(hop) for hop in self.fanouts]
        return {
            "number of nodes": sum(shape.num_nodes),
            "number of edges": sum(shape.num_edges),
            "number of inputs": seeds.count,
            "num_neighbors": str(fanouts),
            "batch_size": schedule.batch_size,
            "shuffle": schedule.shuffle,
            "drop_last": schedule.drop_last,
            "use of a sampler": schedule.sampler is not None,
            "use of a generator": schedule.generator is not None,
            "seed": schedule.seed,
            "world size": schedule.world_size,
            "replace": self.replace,
            "disjoint": self.disjoint,
            "subgraph_type": self.subgraph_type,
            "temporal_strategy": "last" if self.newest else "uniform",
            "time_window": self.time_rule.window,
            "strict_time": self.time_rule.strict,
            "strategy": self.strategy,
            "use of blocks": self.blocks,
            **seeds.fingerprint(len(shape.ends)),
            "checksum of the inputs": checksum(*seeds.tensors()),
            "checksum of the graph, with its times and weights": checksum(*rows),
        }


def checksum(*arrays: Tensor | None) -> int:
    """Return a hash of some integers and their order, whatever their device and width."""
    total = 0
    for array in arrays:
        total = derive(total, 0 if array is None else int(mixed_sum(array)) % 2**64)
    return total
