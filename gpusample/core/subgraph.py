"""A sampled batch while it still lies in a back end's workspace."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

# An array of integers in the back end's memory: its address, and 4 or 8 bytes per entry. A batch
# has a dozen, and a named tuple takes ten times as long to make.
Column = tuple[int, int]
ABSENT = (0, 0)


def skip(column: Column, entries: int) -> Column:
    address, width = column
    return address + entries * width, width


class Nodes(NamedTuple):
    ends: list[int]  # how many there are after the seeds, and after each hop
    ids: Column
    owners: Column  # disjoint only
    places: Column  # the local id of each listed seed; triplets' negatives input by input


class Edges(NamedTuple):
    ends: list[int]  # how many there are after each hop, or in all if hops are not kept
    sources: Column  # local ids
    targets: Column
    ids: Column


@dataclass(slots=True)
class Subgraph:
    """Its columns are valid until the workspace is released or used again."""

    size: int  # inputs
    positions: Column
    times: Column  # by owner
    inputs: Column  # by owner: the input, within the batch, that it belongs to
    nodes: Sequence[Nodes]
    edges: Sequence[Edges]
