"""What the layers above ask of a back end. Both give the same results, bit for bit."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gpusample.core.capacity import BufferSizes, Capacity, SlotCounts
from gpusample.core.graph import Graph, Metapath, Relation
from gpusample.core.plan import Plan
from gpusample.core.random import Bias
from gpusample.core.seeds import BatchGroup, Seeds
from gpusample.core.subgraph import IdArray, Subgraph

# The operations of a Job.
GATHER = 0  # out[i] = source[index[i]], for rows of any size
IDS = 1  # out[i] = index[i], or table[index[i]] from an int32 table, as int32 or int64
FILL = 2  # out[i] = the low bytes of `source`

# How an output is padded: (real rows, padded rows) up to the end of each hop, flattened. Among
# nodes, the seeds count as hop 0. Each hop starts with its real rows. Empty without padding.
Layout = tuple[int, ...]
Extent = tuple[int, Layout]  # the rows of an output, padding included, and their layout
MOST_PADDED_HOPS = 30

SUMMED_DTYPES = torch.float32, torch.bfloat16, torch.float16  # as sums.cu numbers them
# Runs jobs on this thread or stream, given the outputs' addresses, the arrays and the extents.
Write = Callable[[Sequence[int], Sequence[IdArray], Sequence[Extent]], None]


class Job(NamedTuple):
    """How one output is written, for any batch. `i` counts real rows, and padding rows are zero.

    What differs from batch to batch is named by its number among the arguments of a `Write`.
    """

    operation: int
    row_bytes: int
    output: int = 0
    extent: int = 0
    array: int = 0  # the index
    source: int = 0  # an address, or a value
    table: int | None = None  # an array
    half: int = 0  # 1 writes the second row of an output of shape [2, rows]
    # For the ends of padded edges, an extent: local ids move to where it puts their nodes, and the
    # padding of hop h is spread over the padding nodes of hop h + shift (or of the last hop).
    nodes: int | None = None
    shift: int = 0
    # Addresses for GATHER: each row's int32 place in a cache or -1, the cache, and a hit counter.
    cache: tuple[int, int, int] = (0, 0, 0)
    uva: bool = False  # whether a GPU reads `source` from host memory, over PCIe
    alignment: int = 16  # the output's address is a multiple of this number's lowest set bit


@dataclass(frozen=True, eq=False)
class Setup:
    """All that sampling needs and that is the same for every batch."""

    graph: Graph
    plan: Plan
    seeds: Seeds
    capacity: Capacity  # of a full batch, as planned
    buffer_sizes: BufferSizes


class Sampled(Protocol):
    """A `BatchGroup` whose sampling has been started."""

    def subgraph(self, batch: int) -> Subgraph:
        """Wait for the group, and return one of its batches, to be written out by the caller."""

    def needs(self) -> SlotCounts:
        """Wait for the group, and return the most slots that it needs in steps that had fewer."""

    def release(self) -> None:
        """Give the group's memory back, once the work already queued is done with it."""


class Workspace(Protocol):
    """The memory that sampling reuses from group to group."""

    def sample(self, group: BatchGroup) -> Sampled:
        """List the group's seeds, and run the plan on them."""


class Backend(Protocol):
    """One device's code for building a CSR, sampling it and writing batches."""

    device: torch.device

    def count_ids(self, ids: Tensor, counts: Tensor) -> None:
        """Add 1 to `counts[i]` for each i in `ids`, which is int64 and in range."""

    def place_edges(
        self, sources: Tensor, targets: Tensor, first: int, cursors: Tensor, into: Relation
    ) -> None:
        """Write edges `first`, `first + 1`, ... in order at `cursors[target]`, which advance."""

    def workspace(self, setup: Setup, reads: Sequence[Tensor]) -> Workspace:
        """Return a workspace. Its batches' jobs will read `reads`, which must outlive them."""

    def walk(
        self, rows: Relation | Metapath, starts: Tensor, length: int, bias: Bias | None, key: int
    ) -> Tensor:
        """Return a random walk from each of `starts`, which the caller has checked.

        `rows` is a CSR by source, as storage/indexes.py makes it, or a metapath of those, which
        takes no bias. At a dead end a walk stays, and one along a metapath goes on as -1.
        """

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return an uninitialized tensor on the back end's device."""

    def address(self, tensor: Tensor) -> int:
        """Return the address at which the back end reads a contiguous tensor, or raise if none."""

    def writer(self, jobs: Sequence[Job], num_hops: Sequence[int]) -> Write:
        """Return the function that runs `jobs`, which are independent of each other.

        `num_hops` has the number of hops in each extent's layout, or 0 without padding.
        """


def block_bits(edges: int) -> int:
    """Return log2 of the length of the blocks in which a hub's edges are summed.

    A thread adds up to two blocks' edges and one sum for each block, so about the square root of
    the edges keeps its work shortest.
    """
    return max(6, edges.bit_length() // 2 - 2)


class _Thread(threading.local):
    cancelled: threading.Event | None = None


_thread = _Thread()


def cancel_on(event: threading.Event) -> None:
    """Let `event` cancel the work of the calling thread from now on."""
    _thread.cancelled = event


def stop_if_cancelled() -> None:
    """Raise `CancelledError` if the event that this thread gave to `cancel_on` is set."""
    if _thread.cancelled is not None and _thread.cancelled.is_set():
        raise CancelledError
