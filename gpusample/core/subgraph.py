"""A sampled batch while it still lies in a back end's workspace."""

from collections.abc import Sequence
from typing import NamedTuple

from gpusample.core.plan import Draw, Step

# An array of integers in the back end's memory: its address, and 4 or 8 bytes per entry.
IdArray = tuple[int, int]
ABSENT = (0, 0)

# A subgraph's first three arrays: each input's position, and each seed's time and input. If a
# `BatchList` has seeds of its own, their `input_ids` take the place of the positions.
POSITIONS, SEED_TIMES, SEED_INPUTS = range(3)
# Three arrays follow for each node type, and then three for each relation. In a disjoint batch,
# SEED_INDICES says which seed each node belongs to. PLACES has the local ids of the listed seeds,
# with triplets' negatives input by input.
NODE_IDS, SEED_INDICES, PLACES = SOURCES, TARGETS, EDGE_IDS = range(3)


def array_number(type_index: int, which: int) -> int:
    """Return the index in `Subgraph.arrays` of one array of a node type or a relation.

    `type_index` counts the node types first, and then the relations.
    """
    return 3 * (1 + type_index) + which


class Subgraph(NamedTuple):
    """The ids of one batch, valid until the workspace is released or used again."""

    size: int  # inputs
    arrays: Sequence[IdArray]
    # For each node type, the number of nodes after the seeds and after each hop. Then for each
    # relation, the number of edges after each hop, or one entry if edges are not kept by hop.
    ends: Sequence[list[int]]


class HopCounts:
    """The counts of a batch's nodes and edges, now and as each hop began.

    On a GPU the host knows no counts, and keeps the numbers of their columns here instead.
    """

    def __init__(self, node_types: int, relations: int, blocks: bool) -> None:
        self._blocks = blocks
        self.nodes, self.edges = [0] * node_types, [0] * relations
        self._nodes_at_hops = [self.nodes.copy()]
        self._edges_at_hops: list[list[int]] = []

    def freeze(self) -> None:
        self._nodes_at_hops.append(self.nodes.copy())
        self._edges_at_hops.append(self.edges.copy())

    def drop_edges(self) -> None:
        self.edges[:] = [0] * len(self.edges)

    def rows(self, step: Step) -> tuple[int, int]:
        """Return the range of local nodes that a step expands."""
        if step.draw is Draw.INDUCED:
            return 0, self.nodes[step.target]
        begin = 0 if self._blocks else self._nodes_at_hops[-2][step.target]
        return begin, self._nodes_at_hops[-1][step.target]

    def ends(self, keeps_hops: bool) -> list[list[int]]:
        """Return the `Subgraph.ends` of the finished batch."""
        nodes = [*self._nodes_at_hops[1:], self.nodes]
        edges = [*self._edges_at_hops, self.edges][1:] if keeps_hops else [self.edges]
        return [
            [counts[type_index] for counts in at_hops]
            for at_hops, now in ((nodes, self.nodes), (edges, self.edges))
            for type_index in range(len(now))
        ]
