"""What a loader keeps on the GPU from group to group, and how much memory that takes."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from gpusample.backends.cuda import structs
from gpusample.backends.cuda.arrays import GroupArrays, Need, Stuck, dense_tables
from gpusample.backends.cuda.launcher import Launcher
from gpusample.backends.cuda.sampling import CudaExpander, count_columns
from gpusample.backends.cuda.seeds import Upload, upload
from gpusample.backends.gpus import ROUNDING, current_handle, on_stream
from gpusample.backends.protocol import Setup
from gpusample.core.capacity import BufferSizes, Capacity, SlotCounts, larger
from gpusample.core.graph import Graph, Relation, Shape
from gpusample.core.plan import Plan
from gpusample.core.reporting import SAMPLE, WAIT, ranged
from gpusample.core.seeds import BatchGroup, BatchList, LinkSeeds, Seeds
from gpusample.core.subgraph import ABSENT, IdArray, Subgraph

_NO_NEEDS: SlotCounts = {}
# Times the keys' bytes. torch sorts a group's rows as one, with two arrays of (row, place), the
# sorted keys, and CUB's second buffers for both.
_SORT_SCRATCH = 5


def _by_batch(array: Tensor | None, batches: int) -> Iterable[IdArray]:
    """Return the address and width of each batch's row of an array."""
    if array is None or not array.shape[1]:
        return repeat(ABSENT, batches)
    start, step = array.data_ptr(), array.shape[1] * array.itemsize
    return zip(range(start, start + batches * step, step), repeat(array.itemsize))


class _ReaderStreams:
    """A record of the streams that read a loader's attributes, kept for torch's allocator too."""

    def __init__(self, side: torch.cuda.Stream, reads: Sequence[Tensor]) -> None:
        self.side = side
        self._device = side.device.index
        self._reads = [tensor for tensor in reads if tensor.is_cuda]
        self.streams: dict[int, torch.cuda.Stream] = {}  # those already recorded, by handle

    def current(self) -> int:
        """Return the handle of the current stream, and record that stream as a reader."""
        handle = current_handle(self._device)
        if handle not in self.streams:
            stream = self.streams[handle] = torch.cuda.current_stream(self._device)
            for tensor in self._reads:
                tensor.record_stream(stream)
        return handle


class CudaSampled:
    """A GPU's `Sampled`, made on the sampling stream right behind the group's last kernel."""

    def __init__(
        self,
        group: BatchGroup,
        counts: Tensor,
        positions: Tensor,
        arrays: list[Tensor | None],
        ends: list[list[int]],
        needs: list[Need],
        stuck: Stuck | None,
        readers: _ReaderStreams,
        again: Callable[[BatchGroup, SlotCounts], "CudaSampled"],
    ) -> None:
        """Start the download of `counts`, whose columns `ends`, `needs` and `stuck` name.

        `again` draws a batch again with more slots.
        """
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
            alone = BatchGroup(self._group.batch_list, batch, batch + 1)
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
                rng_stream = self._needs[at].rng_stream
                needs[rng_stream] = max(needs.get(rng_stream, 0), int(counts[row, at]))
        self._subgraphs = self._read()

    def _check_negatives(self, batch: int, column: int, links: LinkSeeds) -> None:
        batch_list, start, _ = self._group
        if left := self._pinned.numpy()[batch - start, column]:
            positions = batch_list.order[batch_list.bounds[batch] : batch_list.bounds[batch + 1]]
            raise links.out_of_attempts_error(
                links.negatives(len(positions)) - int(left), positions
            )

    def _release_redrawn(self) -> None:
        redrawn, self._redrawn = self._redrawn, None
        if redrawn:
            redrawn.release()

    def _read(self) -> list[Subgraph]:
        """Return the subgraphs of all batches. Making them at once leaves the loops to C."""
        (batch_list, start, stop), counts = self._group, self._pinned.numpy()
        positions = [(self._first + 8 * begin, 8) for begin in batch_list.bounds[start:stop]]
        arrays = (_by_batch(array, stop - start) for array in self._arrays[:-1])
        ends = zip(*(counts[:, columns].tolist() for columns in self._ends), strict=True)
        sizes = map(batch_list.size, range(start, stop))
        return [*map(Subgraph, sizes, zip(positions, *arrays, strict=True), ends)]

    def release(self) -> None:
        """Make the sampling stream, which will reuse the memory, wait for those that read it.

        `record_stream` would do as well, but then nothing would keep a host that runs ahead of the
        GPU from sampling group after group into new memory.
        """
        self._release_redrawn()
        if not self._subgraphs:
            self._done.synchronize()  # the graph may be freed next
        for handle in self._handles:
            self._readers.side.wait_stream(self._readers.streams[handle])
        self._arrays = []


class CudaWorkspace:
    """A GPU's workspace: the dense node tables and the epoch's order, on the sampling stream."""

    def __init__(
        self, launcher: Launcher, side: torch.cuda.Stream, setup: Setup, reads: Sequence[Tensor]
    ) -> None:
        self._launcher, self._setup, self._readers = launcher, setup, _ReaderStreams(side, reads)
        self._dense = dense_tables(setup)
        self._uploaded: Upload | None = None
        self._lock = threading.Lock()  # the next epoch may have it while this one draws again

    def sample(self, group: BatchGroup) -> CudaSampled:
        self._setup.buffer_sizes.batches += group.stop - group.start
        return self._sample(group, self._setup.buffer_sizes.max_edges)

    def _sample(self, group: BatchGroup, max_edges: SlotCounts) -> CudaSampled:
        (batch_list, start, stop), size = group, group.largest()
        shape, plan, seeds = self._setup.graph.shape, self._setup.plan, self._setup.seeds
        capacity = Capacity.of(shape, plan, batch_list.seeds or seeds, size, max_edges)
        with self._lock, on_stream(self._readers.side):
            try:
                uploaded = self._upload(batch_list)
                setup, inputs = uploaded.setup, uploaded.inputs(start)
                layout = stop - start, count_columns(setup)
                arrays = GroupArrays(
                    self._launcher, batch_list.key, batch_list.first + start, *layout
                )
                expander = CudaExpander(setup, capacity, arrays, self._dense, size, inputs)
                setup.plan.run(expander)
                results = arrays.group.counts, uploaded.input_ids, *expander.results(), arrays.needs
                again = functools.partial(self._again, max_edges)
                return CudaSampled(group, *results, arrays.stuck, self._readers, again)
            except BaseException:
                self._readers.side.synchronize()  # the graph may be freed next
                raise

    def _again(self, max_edges: SlotCounts, group: BatchGroup, needs: SlotCounts) -> CudaSampled:
        """Sample a batch that has outgrown `max_edges`, with at least what it is known to need."""
        return self._sample(
            group, larger(larger(max_edges, needs), self._setup.buffer_sizes.grow(needs))
        )

    def _upload(self, batch_list: BatchList) -> Upload:
        if self._uploaded is None or self._uploaded.batch_list is not batch_list:
            self._uploaded = None  # so that its memory can be used again
            self._uploaded = upload(batch_list, self._setup, self._launcher.device)
        return self._uploaded


class Usage(NamedTuple):
    """The memory of some arrays: the bytes of one batch's share, and the number of arrays."""

    share: int
    arrays: int

    def of_group(self, batches: int) -> int:
        """Return the bytes that the arrays take for a group of `batches`, rounding included."""
        return batches * self.share + ROUNDING * self.arrays


class _FakeArray:
    """A stand-in for an array of one batch, which takes no memory."""

    is_cpu = False

    def __len__(self) -> int:
        return 1

    def fill_(self, value: int) -> None:
        return None


class _FakeLauncher(NamedTuple):
    """A stand-in for a launcher, which launches nothing."""

    id_dtype: torch.dtype
    offset_dtype: torch.dtype

    def pack(self, value: object) -> None:
        return None

    def launch(self, *arguments: object) -> None:
        return None

    def over(self, *arguments: object) -> None:
        return None


class _CountedArrays(GroupArrays):
    """Arrays that only note the most bytes that are alive at once."""

    def __init__(self, setup: Setup) -> None:
        self.bytes = self.count = 0
        self.peak = Usage(0, 0)
        launcher: Any = _FakeLauncher(setup.graph.shape.id_dtype, setup.graph.shape.offset_dtype)
        super().__init__(launcher, 0, 0, 1, count_columns(setup))

    def empty(self, width: int, dtype: torch.dtype) -> Tensor:
        array, size = _FakeArray(), width * dtype.itemsize
        self._add(size, 1)
        weakref.finalize(array, self._add, -size, -1)
        return cast("Tensor", array)

    def _add(self, size: int, count: int) -> None:
        self.bytes, self.count = self.bytes + size, self.count + count
        self.peak = Usage(max(self.peak.share, self.bytes), max(self.peak.arrays, self.count))

    def full(self, width: int, dtype: torch.dtype, value: int) -> Tensor:
        return self.empty(width, dtype)

    def sort(self, keys: Tensor, width: int) -> tuple[Tensor, Tensor]:
        ordered, order, _ = (self.empty(n * width, torch.int64) for n in (1, 1, _SORT_SCRATCH))
        return ordered, order

    def running_total(self, counts: Tensor, width: int) -> Tensor:
        return self.empty(width, torch.int64)


def measure(
    shape: Shape, plan: Plan, seeds: Seeds, size: int, max_edges: SlotCounts
) -> tuple[Usage, Usage]:
    """Return a group's memory at the peak of sampling and afterwards, for `size` inputs a batch."""
    absent = cast("Tensor", _FakeArray())
    relations = tuple(Relation(absent, absent, None, 1, most) for most in shape.max_degrees)
    capacity = Capacity.of(shape, plan, seeds, size, max_edges)
    setup = Setup(Graph(shape, relations), plan, seeds, capacity, BufferSizes(max_edges))
    arrays = _CountedArrays(setup)
    inputs = [structs.Inputs(absent, absent, None)] * len(seeds.seed_lists)
    expander = CudaExpander(setup, capacity, arrays, dense_tables(setup), size, inputs)
    plan.run(expander)
    _held = expander.results()
    del expander
    return arrays.peak, Usage(arrays.bytes, arrays.count)
