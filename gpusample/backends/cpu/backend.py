"""The CPU back end, with the counting sort of csr.cu."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from gpusample.backends.cpu.finish import Finisher
from gpusample.backends.cpu.native import jit, prefetch_item
from gpusample.backends.cpu.rows import as_array
from gpusample.backends.cpu.walk import Walker
from gpusample.backends.cpu.workspace import CpuWorkspace
from gpusample.backends.protocol import Job, Setup, Write
from gpusample.core import tuning
from gpusample.core.graph import CPU, Metapath, Relation
from gpusample.core.random import Bias

_AHEAD = 32
_HUGE_PAGES_FROM = 2**22  # NumPy asks for huge pages from this size on, and torch never does
_EDGES_PER_THREAD = 2**19
_BLOCK_EDGES = 8192


@jit
def count_ids(ids: np.ndarray, counts: np.ndarray) -> None:
    last = len(ids) - 1
    for i in range(len(ids)):
        prefetch_item(counts, ids[min(i + _AHEAD, last)])
        counts[ids[i]] += 1


@jit
def place_edges(
    sources: np.ndarray,
    targets: np.ndarray,
    first: int,
    low: int,
    high: int,
    cursors: np.ndarray,
    row_sources: np.ndarray,
    row_edge_ids: np.ndarray,
    stride: int,
    scratch: np.ndarray,
) -> None:
    """Place the edges whose target is in [low, high), so that threads can share out the rows."""
    mine, places = scratch[0], scratch[1]
    for start in range(0, len(targets), len(mine)):
        count = 0
        for edge in range(start, min(start + len(mine), len(targets))):
            mine[count] = edge
            count += (targets[edge] >= low) & (targets[edge] < high)
        for i in range(count):
            prefetch_item(cursors, targets[mine[min(i + _AHEAD, count - 1)]])
            target = targets[mine[i]]
            places[i] = cursors[target] * stride
            cursors[target] += 1
        for i in range(count):
            prefetch_item(row_sources, places[min(i + _AHEAD, count - 1)])
            row_sources[places[i]] = sources[mine[i]]
            if len(row_edge_ids):
                row_edge_ids[places[i]] = first + mine[i]


class CpuBackend:
    """The `Backend` of the CPU, made of Numba versions of the CUDA kernels."""

    device = CPU

    def __init__(self, low: int = 0, high: int = 2**63 - 1) -> None:
        """Make a back end whose `place_edges` fills only the rows [low, high)."""
        self._low, self._high = low, high

    def count_ids(self, ids: Tensor, counts: Tensor) -> None:
        count_ids(ids.numpy(), counts.numpy())

    def place_edges(
        self, sources: Tensor, targets: Tensor, first: int, cursors: Tensor, into: Relation
    ) -> None:
        chunk = sources.numpy(), targets.numpy(), first
        rows = cursors.numpy(), into.sources.numpy(), as_array(into.edge_ids, cursors.dtype)

        def place(low: int, high: int) -> None:
            scratch = np.empty((2, _BLOCK_EDGES), np.int64)
            place_edges(*chunk, low, high, *rows, into.stride, scratch)

        step = len(targets) // 1024 + 1
        sample = np.sort(chunk[1][::step])
        sample = sample[(sample >= self._low) & (sample < self._high)]
        threads = min(tuning.cpu_threads(), len(sample) * step // _EDGES_PER_THREAD)
        if threads <= 1:
            return place(self._low, self._high)
        if not place_edges.signatures:
            place(0, 0)  # compiles where Ctrl-C can stop it
        middle = sample[np.arange(1, threads) * len(sample) // threads].tolist()
        splits = [self._low, *middle, self._high]
        with ThreadPoolExecutor(threads, "gpusample") as pool:
            list(pool.map(place, splits[:-1], splits[1:]))

    def workspace(self, setup: Setup, reads: Sequence[Tensor]) -> CpuWorkspace:
        return CpuWorkspace(setup)

    def walk(
        self, rows: Relation | Metapath, starts: Tensor, length: int, bias: Bias | None, key: int
    ) -> Tensor:
        out = self.empty((len(starts), length + 1), torch.int64)
        array = out.numpy()
        array[:, 0] = starts.numpy()
        Walker(rows, bias).fill_all(key, array)
        return out

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _HUGE_PAGES_FROM:
            return torch.empty(size=shape, dtype=dtype, device=self.device)  # by name is quicker
        storage = torch.from_numpy(np.empty(size, np.uint8)).untyped_storage()
        return torch.empty(0, dtype=dtype, device=self.device).set_(storage).resize_(shape)

    def address(self, tensor: Tensor) -> int:
        if not (tensor.is_cpu and tensor.is_contiguous()):
            raise ValueError(f"expected a contiguous CPU tensor, not one on {tensor.device}")
        return tensor.data_ptr()

    def writer(self, jobs: Sequence[Job], num_hops: Sequence[int]) -> Write:
        return Finisher(jobs)
