"""What the layers above ask of a back end. Both give the same results, bit for bit."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gpusample.core.capacity import Capacity
from gpusample.core.graph import Graph, Relation
from gpusample.core.plan import Mirror, Plan, Step
from gpusample.core.seeds import Group, Seeds
from gpusample.core.subgraph import Column, Subgraph

# The kinds of Job.
GATHER = 0  # out[i] = source[column[i]], for rows of any size
IDS = 1  # out[i] = column[i], or source[column[i]] from an int32 table, as int32 or int64
FILL = 2  # out[i] = the low bytes of `source`

# How an output is padded: (real rows, padded rows) up to the end of each level, flattened.
# Each level starts with its real rows. Empty if there is no padding.
Layout = tuple[int, ...]
MOST_LEVELS = 30


class Job(NamedTuple):
    """One output of a batch. `i` counts real rows, and padding rows are zero."""

    kind: int
    out: int  # address
    rows: int  # padding included
    row_bytes: int
    column: Column
    source: int = 0
    layout: Layout = ()
    # For the ends of edges: local ids move to where this layout puts their nodes, and the padding
    # of level h is spread over the padding nodes of level h + shift (or of the last level).
    nodes: Layout = ()
    shift: int = 0
    # Addresses for GATHER: each row's int32 place in a cache or -1, the cache, and a hit counter.
    cache: tuple[int, int, int] = (0, 0, 0)
    remote: bool = False  # whether a GPU reads `source` across the bus


@dataclass(frozen=True, eq=False)
class Task:
    """All that is the same for every batch of a loader."""

    graph: Graph
    plan: Plan
    seeds: Seeds
    capacity: Capacity  # after a dry run of the hop loop on a full batch


class Expander(Protocol):
    """The operations of the hop loop, each applied to every batch of a group."""

    def freeze(self) -> None:
        """Makes the nodes found since the last call the frontier."""

    def expand(self, step: Step) -> None:
        """Appends the step's edges by frontier position, and new nodes as they first appear."""

    def drop_edges(self) -> None: ...

    def mirror(self, mirror: Mirror) -> None: ...


class Sampled(Protocol):
    """A group whose sampling has been started."""

    def subgraph(self, batch: int) -> Subgraph:
        """Waits for the group, and returns one of its batches, to be finished by the caller."""

    def release(self) -> None:
        """Gives the memory back once the work already asked for is done with it."""


class Sampling(Expander, Protocol):
    def close(self) -> Sampled: ...


class Workspace(Protocol):
    """Memory that is reused from group to group."""

    def plant(self, group: Group) -> AbstractContextManager[Sampling]:
        """Lists the group's seeds. The hop loop runs inside the returned context."""


class Backend(Protocol):
    device: torch.device

    def count_ids(self, ids: Tensor, counts: Tensor) -> None:
        """Adds 1 to `counts[i]` for each i in `ids`, which is int64 and in range."""

    def place_edges(
        self, sources: Tensor, targets: Tensor, first: int, cursors: Tensor, into: Relation
    ) -> None:
        """Writes edges `first`, `first + 1`, ... in order at `cursors[target]`, which advance."""

    def workspace(self, task: Task, reads: Sequence[Tensor]) -> Workspace:
        """`reads` are the tensors that its batches' jobs will read, which must outlive them."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...

    def address(self, tensor: Tensor) -> int:
        """Where this back end's code finds a contiguous tensor. Raises if it cannot reach it."""

    def finish_batch(self, jobs: Sequence[Job]) -> None:
        """Runs jobs, none empty and none reading another's output, on this thread or stream."""
