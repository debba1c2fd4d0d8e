"""A sampled batch while it still lies in a back end's workspace."""

from collections.abc import Sequence
from typing import NamedTuple

from gpusample.core.plan import Draw, Step

# An array of integers in the back end's memory: its address, and 4 or 8 bytes per entry.
IdArray = tuple[int, int]
ABSENT = (0, 0)

# The first of a subgraph's arrays: each input's position, and each owner's time and input.
# The `input_ids` of seeds that a run brings take the place of the positions.
POSITIONS, SEED_TIMES, SEED_INPUTS = range(3)
# Then three for each node type, and three for each relation. Owners are for disjoint batches.
# Places are the local ids of the listed seeds, with triplets' negatives input by input.
NODE_IDS, SEED_INDICES, PLACES = SOURCES, TARGETS, EDGE_IDS = range(3)


def array_number(part: int, which: int) -> int:
    """Where among a subgraph's arrays one of a node type or relation is."""
    return 3 * (1 + part) + which


class Subgraph(NamedTuple):
    """The ids of one batch, valid until the workspace is released or used again."""

    size: int  # inputs
    arrays: Sequence[IdArray]
    # By part: how many nodes there are after the seeds and after each hop, or how many edges after
    # each hop. Edges that are not kept by hop have one entry.
    ends: Sequence[list[int]]


class HopCounts:
    """The counts of a batch's nodes and edges, now and as each hop began.

    On a GPU the host knows no counts, and keeps the numbers of their columns here instead.
    """

    def __init__(self, node_types: int, relations: int) -> None:
        self.nodes, self.edges = [0] * node_types, [0] * relations
        self._nodes_at_hops = [self.nodes.copy()]
        self._edges_at_hops: list[list[int]] = []

    def freeze(self) -> None:
        self._nodes_at_hops.append(self.nodes.copy())
        self._edges_at_hops.append(self.edges.copy())

    def drop_edges(self) -> None:
        self.edges[:] = [0] * len(self.edges)

    def rows(self, step: Step) -> tuple[int, int]:
        """The range of local nodes that a step expands."""
        if step.draw is Draw.INDUCED:
            return 0, self.nodes[step.target]
        return self._nodes_at_hops[-2][step.target], self._nodes_at_hops[-1][step.target]

    def ends(self, keeps_hops: bool) -> list[list[int]]:
        """Those of the finished `Subgraph`."""
        nodes = [*self._nodes_at_hops[1:], self.nodes]
        edges = [*self._edges_at_hops, self.edges][1 if keeps_hops else -1 :]
        return [
            [counts[part] for counts in at_hops]
            for at_hops, now in ((nodes, self.nodes), (edges, self.edges))
            for part in range(len(now))
        ]
