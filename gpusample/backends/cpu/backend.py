"""The CPU back end."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from gpusample.backends.cpu import csr
from gpusample.backends.cpu.finish import Finisher
from gpusample.backends.cpu.rows import as_array
from gpusample.backends.cpu.walker import Walker
from gpusample.backends.cpu.workspace import CpuWorkspace
from gpusample.backends.protocol import Job, Setup, Write
from gpusample.core import tuning
from gpusample.core.devices import CPU
from gpusample.core.graph import Relation
from gpusample.core.walks import Bias

_HUGE_PAGES_FROM = 2**22  # NumPy asks for huge pages from this size on, and torch never does
_EDGES_PER_THREAD = 2**19
_BLOCK_EDGES = 8192


class CpuBackend:
    """The `Backend` of the CPU, made of the Numba twins of the CUDA kernels."""

    device = CPU

    def __init__(self, low: int = 0, high: int = 2**63 - 1) -> None:
        """`place_edges` fills the rows [low, high) only."""
        self._low, self._high = low, high

    def count_ids(self, ids: Tensor, counts: Tensor) -> None:
        csr.count_ids(ids.numpy(), counts.numpy())

    def place_edges(
        self, sources: Tensor, targets: Tensor, first: int, cursors: Tensor, into: Relation
    ) -> None:
        chunk = sources.numpy(), targets.numpy(), first
        rows = cursors.numpy(), into.sources.numpy(), as_array(into.edge_ids, cursors.dtype)

        def place(low: int, high: int) -> None:
            scratch = np.empty((2, _BLOCK_EDGES), np.int64)
            csr.place_edges(*chunk, low, high, *rows, into.stride, scratch)

        step = len(targets) // 1024 + 1
        sample = np.sort(chunk[1][::step])
        sample = sample[(sample >= self._low) & (sample < self._high)]
        threads = min(tuning.cpu_threads(), len(sample) * step // _EDGES_PER_THREAD)
        if threads <= 1:
            return place(self._low, self._high)
        if not csr.place_edges.signatures:
            place(0, 0)  # compiles where Ctrl-C can stop it
        middle = sample[np.arange(1, threads) * len(sample) // threads].tolist()
        splits = [self._low, *middle, self._high]
        with ThreadPoolExecutor(threads, "gpusample") as pool:
            list(pool.map(place, splits[:-1], splits[1:]))

    def workspace(self, setup: Setup, reads: Sequence[Tensor]) -> CpuWorkspace:
        return CpuWorkspace(setup)

    def walk(
        self, rows: Relation, starts: Tensor, length: int, bias: Bias | None, key: int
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

    def writer(self, jobs: Sequence[Job], levels: Sequence[int]) -> Write:
        return Finisher(jobs)
