"""Hands a group from the sampling stream to the streams that finish its batches, and back."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from gpusample.backends.gpus import current_handle
from gpusample.core.seeds import Group
from gpusample.core.subgraph import ABSENT, Column, Edges, Nodes, Subgraph

# The columns of `counts` that hold a node type's or relation's ends, then its three arrays.
Part = tuple[Any, ...]


class Lender:
    """Tells torch's allocator about each stream that reads the loader's attributes."""

    def __init__(self, side: torch.cuda.Stream, reads: Sequence[Tensor]) -> None:
        self.side = side
        self._device = side.device.index
        self._reads = [tensor for tensor in reads if tensor.is_cuda]
        self.streams: dict[int, torch.cuda.Stream] = {}  # those it has told of, by handle

    def current(self) -> int:
        """The handle of the current stream."""
        handle = current_handle(self._device)
        if handle not in self.streams:
            stream = self.streams[handle] = torch.cuda.current_stream(self._device)
            for tensor in self._reads:
                tensor.record_stream(stream)
        return handle


def _columns(array: Tensor | None, batches: int) -> Iterable[Column]:
    """Each batch's row of an array."""
    if array is None or not (step := array.shape[1] * array.itemsize):
        return repeat(ABSENT, batches)
    start = array.data_ptr()
    return zip(range(start, start + batches * step, step), repeat(array.itemsize))


class CudaSampled:
    """Made on the sampling stream, right behind the group's last kernel."""

    def __init__(
        self,
        group: Group,
        counts: Tensor,
        seeds: tuple[Tensor, Tensor | None, Tensor | None],
        nodes: list[Part],
        edges: list[Part],
        lender: Lender,
    ) -> None:
        self._group, self._lender = group, lender
        self._memory: Any = (seeds, nodes, edges)
        self._pinned = torch.empty(counts.shape, dtype=counts.dtype, device="cpu", pin_memory=True)
        self._pinned.copy_(counts, non_blocking=True)
        self._done = lender.side.record_event()
        self._subgraphs: list[Subgraph] = []
        self._readers: set[int] = set()

    def subgraph(self, batch: int) -> Subgraph:
        if not self._subgraphs:
            self._done.synchronize()  # which also orders every stream's later work behind the group
            self._subgraphs = self._read()
        self._readers.add(self._lender.current())
        return self._subgraphs[batch - self._group.start]

    def _read(self) -> list[Subgraph]:
        """All at once, which leaves the loops to C."""
        (run, start, stop), counts = self._group, self._pinned.numpy()
        (positions, *owners), nodes, edges = self._memory
        size, first = stop - start, positions.data_ptr()

        def by_batch(kind: Any, parts: list[Part]) -> Iterable[Any]:
            each = [
                map(kind, counts[:, ends].tolist(), *(_columns(array, size) for array in arrays))
                for ends, *arrays in parts
            ]
            return zip(*each, strict=True) if each else repeat(())

        return [
            *map(
                Subgraph,
                map(run.size, range(start, stop)),
                [(first + 8 * begin, 8) for begin in run.bounds[start:stop]],
                *(_columns(array, size) for array in owners),
                by_batch(Nodes, nodes),
                by_batch(Edges, edges),
            )
        ]

    def release(self) -> None:
        """The sampling stream, which will reuse the memory, waits for the streams that read it.

        `record_stream` would do as well, but then nothing would keep a host that runs ahead of
        the GPU from sampling group after group into new memory.
        """
        if not self._subgraphs:
            self._done.synchronize()  # the graph may be freed next
        for handle in self._readers:
            self._lender.side.wait_stream(self._lender.streams[handle])
        self._memory = None
