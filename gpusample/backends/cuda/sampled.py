"""Hands a group from the sampling stream to the streams that finish its batches, and back."""

from collections.abc import Iterable, Sequence
from itertools import repeat

import torch
from torch import Tensor

from gpusample.backends.gpus import current_handle
from gpusample.core.seeds import Group
from gpusample.core.subgraph import ABSENT, IdArray, Subgraph


class Lender:
    """The streams that read a loader's attributes, of which it tells torch's allocator."""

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


def _by_batch(array: Tensor | None, batches: int) -> Iterable[IdArray]:
    """Each batch's row of an array."""
    if array is None or not (step := array.shape[1] * array.itemsize):
        return repeat(ABSENT, batches)
    start = array.data_ptr()
    return zip(range(start, start + batches * step, step), repeat(array.itemsize))


class CudaSampled:
    """A group on its way, made on the sampling stream right behind its last kernel."""

    def __init__(
        self,
        group: Group,
        counts: Tensor,
        positions: Tensor,
        arrays: list[Tensor | None],
        ends: list[list[int]],
        lender: Lender,
    ) -> None:
        """`ends` names columns of `counts`."""
        self._group, self._lender, self._ends = group, lender, ends
        self._first, self._arrays = positions.data_ptr(), [*arrays, positions]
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
        """The subgraphs of all batches, made at once, which leaves the loops to C."""
        (run, start, stop), counts = self._group, self._pinned.numpy()
        positions = [(self._first + 8 * begin, 8) for begin in run.bounds[start:stop]]
        arrays = (_by_batch(array, stop - start) for array in self._arrays[:-1])
        ends = zip(*(counts[:, columns].tolist() for columns in self._ends), strict=True)
        sizes = map(run.size, range(start, stop))
        return [*map(Subgraph, sizes, zip(positions, *arrays, strict=True), ends)]

    def release(self) -> None:
        """The sampling stream, which will reuse the memory, waits for the streams that read it.

        `record_stream` would do as well, but then nothing would keep a host that runs ahead of
        the GPU from sampling group after group into new memory.
        """
        if not self._subgraphs:
            self._done.synchronize()  # the graph may be freed next
        for handle in self._readers:
            self._lender.side.wait_stream(self._lender.streams[handle])
        self._arrays = []
