"""Hands a group from the sampling stream to the streams that finish its batches, and back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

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
        self._told: set[int] = set()

    def current_stream(self) -> torch.cuda.Stream:
        stream = torch.cuda.current_stream(self._device)
        if stream.cuda_stream not in self._told:
            self._told.add(stream.cuda_stream)
            for tensor in self._reads:
                tensor.record_stream(stream)
        return stream


def _rows(array: Tensor | None) -> tuple[int, int, int]:
    if array is None:
        return 0, 0, 0
    return array.data_ptr(), array.size(1) * array.itemsize, array.itemsize


def _columns(rows: list[tuple[int, int, int]], batch: int) -> list[Column]:
    return [Column(start + batch * step, width) if step else ABSENT for start, step, width in rows]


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
        self._memory: object = (seeds, nodes, edges)
        self._positions = Column(seeds[0].data_ptr(), 8)
        self._seeds = [*map(_rows, seeds[1:])]
        self._nodes = [(ends, [*map(_rows, arrays)]) for ends, *arrays in nodes]
        self._edges = [(ends, [*map(_rows, arrays)]) for ends, *arrays in edges]
        self._pinned = torch.empty(counts.shape, dtype=counts.dtype, device="cpu", pin_memory=True)
        self._pinned.copy_(counts, non_blocking=True)
        self._done = lender.side.record_event()
        self._counts: list[list[int]] = []
        self._readers: dict[int, torch.cuda.Stream] = {}

    def subgraph(self, batch: int) -> Subgraph:
        if not self._counts:
            self._done.synchronize()  # which also orders every stream's later work behind the group
            self._counts = self._pinned.tolist()
        stream = self._lender.current_stream()
        self._readers[stream.cuda_stream] = stream
        run, start, _ = self._group
        row = batch - start
        counts = self._counts[row]
        times, inputs = _columns(self._seeds, row)
        return Subgraph(
            run.size(batch),
            self._positions.skip(run.bounds[batch]),
            times,
            inputs,
            [Nodes([counts[c] for c in ends], *_columns(rows, row)) for ends, rows in self._nodes],
            [Edges([counts[c] for c in ends], *_columns(rows, row)) for ends, rows in self._edges],
        )

    def release(self) -> None:
        """The sampling stream, which will reuse the memory, waits for the streams that read it.

        `record_stream` would do as well, but then nothing would keep a host that runs ahead of
        the GPU from sampling group after group into new memory.
        """
        if self._memory is None:
            return
        if not self._counts:
            self._done.synchronize()  # the graph may be freed next
        for stream in self._readers.values():
            self._lender.side.wait_stream(stream)
        self._memory = None
