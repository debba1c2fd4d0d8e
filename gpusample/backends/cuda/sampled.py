"""Hands a group from the sampling stream to the streams that finish its batches, and back."""

import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat

import numpy as np
import torch
from torch import Tensor

from gpusample.backends.cuda.arrays import Need, Stuck
from gpusample.backends.gpus import current_handle
from gpusample.core.capacity import SlotCounts
from gpusample.core.ranges import SAMPLE, WAIT, ranged
from gpusample.core.room import larger
from gpusample.core.seeds import Group, LinkSeeds
from gpusample.core.subgraph import ABSENT, IdArray, Subgraph

_NO_NEEDS: SlotCounts = {}


class Readers:
    """A record of the streams that read a loader's attributes, kept for torch's allocator too."""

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
    """A GPU's `Sampled`, made on the sampling stream right behind the group's last kernel."""

    def __init__(
        self,
        group: Group,
        counts: Tensor,
        positions: Tensor,
        arrays: list[Tensor | None],
        ends: list[list[int]],
        needs: list[Need],
        stuck: Stuck | None,
        readers: Readers,
        again: Callable[[Group, SlotCounts], "CudaSampled"],
    ) -> None:
        """`ends`, `needs` and `stuck` name columns of `counts`. `again` redraws a batch."""
        self._needs, self._again, self._stuck = needs, again, stuck
        self._outgrown: dict[int, dict[int, int]] = {}  # by batch: what it needs
        self._redrawn: CudaSampled | None = None
        self._group, self._readers, self._ends = group, readers, ends
        self._first, self._arrays = positions.data_ptr(), [*arrays, positions]
        self._pinned = torch.empty(counts.shape, dtype=counts.dtype, device="cpu", pin_memory=True)
        self._pinned.copy_(counts, non_blocking=True)
        self._done = readers.side.record_event()
        self._subgraphs: list[Subgraph] = []
        self._handles: set[int] = set()

    def subgraph(self, batch: int) -> Subgraph:
        if not self._subgraphs:
            self._wait()
        if self._redrawn:
            self._release_redrawn()
        if self._stuck:
            self._check_negatives(batch, *self._stuck)
        if batch not in self._outgrown:
            self._handles.add(self._readers.current())
            return self._subgraphs[batch - self._group.start]
        # A step that is cut short hides what later ones need, so this can take a round a hop.
        short = self
        while needs := short._outgrown.get(batch):
            self._release_redrawn()
            alone = Group(self._group.run, batch, batch + 1)
            short = self._redrawn = ranged(SAMPLE, short._again)(alone, needs)
            short._wait()
        return short.subgraph(batch)

    def needs(self) -> SlotCounts:
        if not self._subgraphs:
            self._wait()
        return functools.reduce(larger, self._outgrown.values(), _NO_NEEDS)

    def _wait(self) -> None:
        ranged(WAIT, self._done.synchronize)()  # which also orders all later work behind the group
        if self._needs:
            _, columns, slots = zip(*self._needs, strict=True)
            counts = self._pinned.numpy()[:, columns]
            for row, at in np.argwhere(counts > slots).tolist():
                needs = self._outgrown.setdefault(self._group.start + row, {})
                salt = self._needs[at].salt
                needs[salt] = max(needs.get(salt, 0), int(counts[row, at]))
        self._subgraphs = self._read()

    def _check_negatives(self, batch: int, column: int, links: LinkSeeds) -> None:
        run, start, _ = self._group
        if left := self._pinned.numpy()[batch - start, column]:
            positions = run.order[run.bounds[batch] : run.bounds[batch + 1]]
            raise links.stuck(links.negatives(len(positions)) - int(left), positions)

    def _release_redrawn(self) -> None:
        redrawn, self._redrawn = self._redrawn, None
        if redrawn:
            redrawn.release()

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
        self._release_redrawn()
        if not self._subgraphs:
            self._done.synchronize()  # the graph may be freed next
        for handle in self._handles:
            self._readers.side.wait_stream(self._readers.streams[handle])
        self._arrays = []
