"""The CUDA back end of one device: it builds CSRs, walks, and writes batches."""

import functools
import itertools
import struct
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from gpusample.backends.cuda import sources, structs
from gpusample.backends.cuda.launcher import Launcher, struct_format
from gpusample.backends.cuda.layers import CudaLayers
from gpusample.backends.cuda.structs import Packed
from gpusample.backends.cuda.workspace import CudaWorkspace
from gpusample.backends.protocol import GATHER, Extent, Job, Setup, Write
from gpusample.core import tuning
from gpusample.core.graph import Metapath, Relation
from gpusample.core.random import Bias
from gpusample.core.subgraph import IdArray

_IN_FLIGHT = 4  # as in finish.cu
_WIDEST = 16
_JOB = struct.Struct(struct_format("Job"))
_CHANGING = struct.Struct("QQQii")  # the first members of a Job
_MOST_JOBS, _, _LAYOUT_WORDS = (field.length for field in sources.structs()["Jobs"])
_ENDS_AT = _MOST_JOBS * _JOB.size
_SIZE = _ENDS_AT + 4 * (_MOST_JOBS + _LAYOUT_WORDS)


class CudaBackend:
    """The `Backend` of one GPU, with the two streams that all its loaders share."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._launcher = functools.cache(functools.partial(Launcher, device))
        self._plain = self._launcher(torch.int32, torch.int32)
        self.address = self._plain.address
        self.layers = CudaLayers(self._launcher)
        # One for all loaders, since torch's allocator keeps a separate pool for each stream. Its
        # small kernels take priority, so that they do not queue behind a model's large ones.
        self.side = torch.cuda.Stream(device, priority=-1)
        self.pcie_stream = torch.cuda.Stream(device)  # finishes the batches that read host memory

    def count_ids(self, ids: Tensor, counts: Tensor) -> None:
        self._launcher(torch.int32, counts.dtype).over(
            "count_ids", len(ids), 1, ids, len(ids), counts
        )

    def place_edges(
        self, sources: Tensor, targets: Tensor, first: int, cursors: Tensor, into: Relation
    ) -> None:
        narrow = torch.int32 if len(cursors) < 2**31 else torch.int64  # half the radix passes
        ordered, order = torch.sort(targets.to(narrow), stable=True)
        self._launcher(into.sources.dtype, cursors.dtype).over(
            "place_edges",
            len(order),
            1,
            sources,
            ordered.long(),
            order,
            len(order),
            first,
            cursors,
            into.sources,
            into.edge_ids,
            into.stride,
        )
        self.count_ids(targets, cursors)

    def workspace(self, setup: Setup, reads: Sequence[Tensor]) -> CudaWorkspace:
        shape = setup.graph.shape
        launcher = self._launcher(shape.id_dtype, shape.offset_dtype)
        return CudaWorkspace(launcher, self.side, setup, reads)

    def walk(
        self, rows: Relation | Metapath, starts: Tensor, length: int, bias: Bias | None, key: int
    ) -> Tensor:
        out = self.empty((len(starts), length + 1), torch.int64)
        path = [*map(structs.Csr.of, rows if isinstance(rows, tuple) else [rows])]
        threads, first = len(starts), path[0]
        if any(csr.offsets.is_cpu for csr in path):
            threads = min(threads, tuning.PCIE_BLOCKS * tuning.BLOCK_SIZE)
        for array in itertools.chain(*path):  # the caller may free them at once, and has any stream
            if isinstance(array, Tensor) and array.is_cuda:
                array.record_stream(torch.cuda.current_stream(self.device))
        launcher = self._launcher(first.sources.dtype, first.offsets.dtype)
        arguments = key, starts, len(starts), length, out, *(bias or ())
        if isinstance(rows, tuple):
            words = np.frombuffer(b"".join(launcher.pack(csr).content for csr in path), np.int64)
            staged = torch.empty(len(words), dtype=torch.int64, device="cpu", pin_memory=True)
            staged.numpy()[:] = words
            table = staged.to(self.device, non_blocking=True)
            launcher.over("walk_metapath", threads, 1, table, len(path), *arguments)
        else:
            launcher.over("walk_biased" if bias else "walk_plain", threads, 1, first, *arguments)
        return out

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(size=shape, dtype=dtype, device=self.device)  # by name is quicker

    def writer(self, jobs: Sequence[Job], num_hops: Sequence[int]) -> Write:
        local = [*launches([job for job in jobs if not job.uva or any(job.cache)], num_hops)]
        uva = [*launches([job for job in jobs if job.uva], num_hops)]
        launch = self._plain.launch

        def write(
            outputs: Sequence[int], arrays: Sequence[IdArray], extents: Sequence[Extent]
        ) -> None:
            threads = tuning.BLOCK_SIZE
            for own in local:
                tiles, packed = own.pack(outputs, arrays, extents, threads)
                if tiles:
                    launch("finish_batch", (tiles, 1), threads, packed)
            for own in uva:
                tiles, packed = own.pack(outputs, arrays, extents, threads)
                if tiles:
                    launch("fetch_rows", (tuning.PCIE_BLOCKS, 1), threads, packed, len(own.jobs))

        return write


class _Launch:
    """The jobs that share one launch. Usually a batch has one."""

    def __init__(self, num_hops: Sequence[int]) -> None:
        self._num_hops, self._content = num_hops, bytearray(_SIZE)
        self._layouts: dict[int, int] = {}  # by extent: where it lies among the words
        self._words = 1
        self.jobs: list[tuple[int, int, int, int, int, int, int | None, int, int]] = []

    def add(self, job: Job) -> bool:
        """Add a job if the launch can take it, and return whether it could."""
        padded = {e for e in (job.extent, job.nodes) if e is not None and self._num_hops[e]}
        new = {e: 1 + 2 * self._num_hops[e] for e in padded - self._layouts.keys()}
        if len(self.jobs) == _MOST_JOBS or self._words + sum(new.values()) > _LAYOUT_WORDS:
            return False
        for extent, words in new.items():
            self._layouts[extent], self._words = self._words, self._words + words
        unit = piece = size = job.row_bytes
        if job.operation == GATHER:
            bits = size | job.alignment | job.source | job.cache[1] | _WIDEST
            unit = bits & -bits
            piece = unit if size < _WIDEST or job.alignment % _WIDEST else _WIDEST
        layouts = (0 if e is None else self._layouts.get(e, 0) for e in (job.extent, job.nodes))
        at, fixed = len(self.jobs) * _JOB.size, (job.operation, size, unit, piece, *layouts)
        _JOB.pack_into(self._content, at, 0, 0, 0, 0, 0, *job.cache, *fixed, job.shift)
        numbers = job.output, job.extent, job.array, job.source, job.half * size, job.table
        self.jobs.append((at, *numbers, size, piece * _IN_FLIGHT))
        self._tail = struct.Struct(
            f"{len(self.jobs)}i{4 * (_MOST_JOBS - len(self.jobs) + 1)}x{self._words - 1}i"
        )
        return True

    def pack(
        self,
        outputs: Sequence[int],
        arrays: Sequence[IdArray],
        extents: Sequence[Extent],
        threads: int,
    ) -> tuple[int, Packed]:
        """Return the number of tiles and the kernel's argument, for one batch."""
        content, put, tiles, tail = self._content.copy(), _CHANGING.pack_into, 0, []
        for at, output, extent, array, source, skipped, table, size, step in self.jobs:
            rows, (index, width) = extents[extent][0], arrays[array]
            source = source if table is None else arrays[table][0]
            put(content, at, outputs[output] + skipped * rows, index, source, rows, width)
            tiles += -(-rows * size // (step * threads))  # rounded up
            tail.append(tiles)
        for extent in self._layouts:
            tail += (self._num_hops[extent], *extents[extent][1])
        self._tail.pack_into(content, _ENDS_AT, *tail)
        return tiles, Packed("Jobs", content)


def launches(jobs: Sequence[Job], num_hops: Sequence[int]) -> Iterator[_Launch]:
    """Yield the launches that run `jobs`. `num_hops` counts the hops of each extent."""
    launch = _Launch(num_hops)
    for job in jobs:
        if not launch.add(job):
            yield launch
            launch = _Launch(num_hops)
            launch.add(job)
    if jobs:
        yield launch
