"""A sampled batch while it still lies in a back end's workspace."""

from dataclasses import dataclass
from typing import NamedTuple


class Column(NamedTuple):
    """An array of integers in the back end's memory."""

    address: int
    width: int  # bytes per entry: 4 or 8

    def skip(self, entries: int) -> "Column":
        return Column(self.address + entries * self.width, self.width)


ABSENT = Column(0, 0)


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
    nodes: list[Nodes]
    edges: list[Edges]
