"""The CUDA back end of one device."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from gpusample.backends.cuda import structs, sums
from gpusample.backends.cuda.jobs import launches
from gpusample.backends.cuda.launcher import Launcher
from gpusample.backends.cuda.workspace import CudaWorkspace
from gpusample.backends.protocol import Extent, Job, Setup, Write
from gpusample.core import tuning
from gpusample.core.graph import Relation
from gpusample.core.subgraph import IdArray
from gpusample.core.walks import Bias


class CudaBackend:
    """The `Backend` of one GPU, with the two streams that all its loaders share."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._launcher = functools.cache(functools.partial(Launcher, device))
        self._plain = self._launcher(torch.int32, torch.int32)
        self.address = self._plain.address
        # One for all loaders, since torch's allocator keeps a separate pool for each stream. Its
        # small kernels take priority, so that they do not queue behind a model's large ones.
        self.side = torch.cuda.Stream(device, priority=-1)
        self.bus = torch.cuda.Stream(device)  # finishes the batches that read host memory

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
        self, rows: Relation, starts: Tensor, length: int, bias: Bias | None, key: int
    ) -> Tensor:
        out = self.empty((len(starts), length + 1), torch.int64)
        csr, threads = structs.Csr.of(rows), len(starts)
        if rows.offsets.is_cpu:
            threads = min(threads, tuning.BUS_BLOCKS * tuning.BLOCK_SIZE)
        for array in csr:  # the caller may free them at once, and has any stream
            if isinstance(array, Tensor) and array.is_cuda:
                array.record_stream(torch.cuda.current_stream(self.device))
        launcher = self._launcher(rows.sources.dtype, rows.offsets.dtype)
        arguments = csr, key, starts, len(starts), length, out, *(bias or ())
        launcher.over("walk_biased" if bias else "walk_plain", threads, 1, *arguments)
        return out

    def sum_rows(
        self, x: Tensor, sources: Tensor, offsets: Tensor, weights: Tensor | None, mean: bool
    ) -> Tensor:
        """Sum `weights[e] * x[sources[e]]` into row r, for e from offsets[r] to offsets[r + 1]."""
        launcher = self._launcher(sources.dtype, torch.int64)
        return sums.sum_rows(launcher, x, sources, offsets, weights, mean)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(size=shape, dtype=dtype, device=self.device)  # by name is quicker

    def writer(self, jobs: Sequence[Job], levels: Sequence[int]) -> Write:
        local = [*launches([job for job in jobs if not job.remote or any(job.cache)], levels)]
        remote, launch = (
            [*launches([job for job in jobs if job.remote], levels)],
            self._plain.launch,
        )

        def write(
            outputs: Sequence[int], arrays: Sequence[IdArray], extents: Sequence[Extent]
        ) -> None:
            threads = tuning.BLOCK_SIZE
            for own in local:
                tiles, packed = own.pack(outputs, arrays, extents, threads)
                if tiles:
                    launch("finish_batch", (tiles, 1), threads, packed)
            for own in remote:
                tiles, packed = own.pack(outputs, arrays, extents, threads)
                if tiles:
                    launch("fetch_rows", (tuning.BUS_BLOCKS, 1), threads, packed, len(own.jobs))

        return write
