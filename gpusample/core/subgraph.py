"""A sampled batch while it still lies in a back end's workspace."""

from collections.abc import Sequence
from typing import NamedTuple

# An array of integers in the back end's memory: its address, and 4 or 8 bytes per entry.
IdArray = tuple[int, int]
ABSENT = (0, 0)

# The first of a subgraph's arrays: each input's position, and each owner's time and input.
POSITIONS, OWNER_TIMES, OWNER_INPUTS = range(3)
# Each part then has three. Owners are for disjoint batches. Places are the local ids of the listed
# seeds, with triplets' negatives input by input.
NODE_IDS, OWNERS, PLACES = SOURCES, TARGETS, EDGE_IDS = range(3)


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
