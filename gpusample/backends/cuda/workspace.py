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
        group: BatchGroup,
        counts: Tensor,
        positions: Tensor,
        arrays: list[Tensor | None],
        ends: list[list[int]],
        needs: list[Need],
        stuck: Stuck | None,
        readers: Readers,
        again: Callable[[BatchGroup, SlotCounts], "CudaSampled"],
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
            alone = BatchGroup(self._group.run, batch, batch + 1)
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


class CudaWorkspace:
    """A GPU's workspace: the dense node tables and the epoch's order, on the sampling stream."""

    def __init__(
        self, launcher: Launcher, side: torch.cuda.Stream, setup: Setup, reads: Sequence[Tensor]
    ) -> None:
        self._launcher, self._setup, self._readers = launcher, setup, Readers(side, reads)
        self._dense = dense_tables(setup)
        self._uploaded: Upload | None = None
        self._lock = threading.Lock()  # the next epoch may have it while this one draws again

    def sample(self, group: BatchGroup) -> CudaSampled:
        self._setup.buffer_sizes.batches += group.stop - group.start
        return self._sample(group, self._setup.buffer_sizes.max_edges)

    def _sample(self, group: BatchGroup, max_edges: SlotCounts) -> CudaSampled:
        (run, start, stop), size = group, group.largest()
        shape, plan, seeds = self._setup.graph.shape, self._setup.plan, self._setup.seeds
        capacity = Capacity.of(shape, plan, run.seeds or seeds, size, max_edges)
        with self._lock, on_stream(self._readers.side):
            try:
                uploaded = self._upload(run)
                setup, inputs = uploaded.setup, uploaded.inputs(start)
                layout = stop - start, count_columns(setup)
                arrays = GroupArrays(self._launcher, run.key, run.first + start, *layout)
                expander = CudaExpander(setup, capacity, arrays, self._dense, size, inputs)
                setup.plan.run(expander)
                results = arrays.group.counts, uploaded.shown, *expander.results(), arrays.needs
                again = functools.partial(self._again, max_edges)
                return CudaSampled(group, *results, arrays.stuck, self._readers, again)
            except BaseException:
                self._readers.side.synchronize()  # the graph may be freed next
                raise

    def _again(self, max_edges: SlotCounts, group: BatchGroup, needs: SlotCounts) -> CudaSampled:
        """Samples a batch that has outgrown `max_edges`, with at least what it is known to need."""
        return self._sample(
            group, larger(larger(max_edges, needs), self._setup.buffer_sizes.grow(needs))
        )

    def _upload(self, run: BatchList) -> Upload:
        if self._uploaded is None or self._uploaded.run is not run:
            self._uploaded = None  # so that its memory can be used again
            self._uploaded = upload(run, self._setup, self._launcher.device)
        return self._uploaded


class Usage(NamedTuple):
    """Some arrays: the bytes of one batch's share of them, and how many they are."""

    share: int
    arrays: int

    def of_group(self, batches: int) -> int:
        return batches * self.share + ROUNDING * self.arrays


class _Uncreated:
    """Stands in for an array of one batch."""

    is_cpu = False

    def __len__(self) -> int:
        return 1

    def fill_(self, value: int) -> None:
        return None


class _Idle(NamedTuple):
    """Stands in for a launcher."""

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
        idle: Any = _Idle(setup.graph.shape.id_dtype, setup.graph.shape.offset_dtype)
        super().__init__(idle, 0, 0, 1, count_columns(setup))

    def empty(self, width: int, dtype: torch.dtype) -> Tensor:
        array, size = _Uncreated(), width * dtype.itemsize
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
    """For batches of `size` inputs: the peak while a group is sampled, and what it then holds."""
    absent = cast("Tensor", _Uncreated())
    relations = tuple(Relation(absent, absent, None, 1, most) for most in shape.max_degrees)
    capacity = Capacity.of(shape, plan, seeds, size, max_edges)
    setup = Setup(Graph(shape, relations), plan, seeds, capacity, BufferSizes(max_edges))
    arrays, inputs = (
        _CountedArrays(setup),
        [structs.Inputs(absent, absent, None)] * len(seeds.seed_lists),
    )
    expander = CudaExpander(setup, capacity, arrays, dense_tables(setup), size, inputs)
    plan.run(expander)
    _held = expander.results()
    del expander
    return arrays.peak, Usage(arrays.bytes, arrays.count)
