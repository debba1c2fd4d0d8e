"""The plan of a batch: a list of operations on numbered node types and relations."""

import enum
from dataclasses import dataclass
from typing import Protocol

# Bits of `Step.exclude`.
TARGETS = 1
REVERSES = 2


class Draw(enum.Enum):
    """How a step chooses among the edges into a node."""

    UNIFORM = enum.auto()
    WEIGHTED = enum.auto()
    LABOR = enum.auto()  # uniform too, by a number for each source that all rows share
    INDUCED = enum.auto()  # for every node of the batch, all edges from nodes that it has too


@dataclass(frozen=True)
class Freeze:
    """The start of a hop: the nodes found since the last one become the frontier."""


@dataclass(frozen=True)
class Step:
    """The sampling of one relation in one hop: it draws edges into its target type's frontier."""

    relation: int
    source: int  # node type
    target: int
    fanout: int  # -1 takes all
    rng_stream: int  # separates this step's random numbers from the others'
    draw: Draw = Draw.UNIFORM
    timed: bool = False  # whether a seed's time narrows the edges to draw from
    exclude: int = 0  # drop the batch's target links, their reverses, or both
    edge_ids: bool = True  # whether the drawn edges keep their ids
    # For LABOR: the RNG stream of the hop's first relation from the same node type.
    shared_rng_stream: int = 0


@dataclass(frozen=True)
class DropEdges:
    """An operation that forgets the edges drawn so far, and keeps the nodes."""


@dataclass(frozen=True)
class Mirror:
    """An operation that merges `partner`'s reversed edges into `relation`, by (target, source)."""

    relation: int
    partner: int
    mutual: bool = False  # `partner` then becomes the reverse of the result
    edge_ids: bool = False


Operation = Freeze | Step | DropEdges | Mirror


class Expander(Protocol):
    """What executes a plan's operations: a back end on batches, or `Capacity` on their bounds."""

    def freeze(self) -> None:
        """Start a hop, whose frontier is the nodes found since the last one."""

    def expand(self, step: Step) -> None:
        """Append the step's edges by frontier position, and new nodes as they first appear."""

    def drop_edges(self) -> None:
        """Forget the edges drawn so far, and keep the nodes."""

    def mirror(self, mirror: Mirror) -> None:
        """Merge the reversed edges of `mirror.partner` into `mirror.relation`."""


@dataclass(frozen=True)
class Plan:
    """The operations that turn seeds into a subgraph, and the options that all steps share."""

    operations: tuple[Operation, ...]
    keeps_hops: bool = True  # whether the edges of a batch end up grouped by hop
    replace: bool = False
    disjoint: bool = False
    newest: bool = False  # of the eligible edges, consider the `fanout` latest only
    # Whether each hop is a bipartite graph, as in PyG's older sampler. Its frontier is then all
    # nodes so far, a row's edges are sorted by source, and a repeated seed goes by its last place.
    blocks: bool = False

    @property
    def steps(self) -> list[Step]:
        return [operation for operation in self.operations if isinstance(operation, Step)]

    def run(self, expander: Expander) -> None:
        """Run the hop loop. Every kind of sampling on every back end goes through it."""
        for operation in self.operations:
            match operation:
                case Step():
                    expander.expand(operation)
                case Freeze():
                    expander.freeze()
                case DropEdges():
                    expander.drop_edges()
                case Mirror():
                    expander.mirror(operation)
