"""Allocates a batch's outputs, and collects the jobs that fill them all at once."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpusample.backends.protocol import FILL, IDS, Backend, Job, Layout
from gpusample.core.subgraph import ABSENT, Column
from gpusample.features.stores import DirectStore

_ONES = {torch.bool: 1, torch.float32: 0x3F800000}


class Extent(NamedTuple):
    rows: int  # padding included
    layout: Layout = ()

    @classmethod
    def of(cls, real: int, padded: int) -> "Extent":
        return cls(padded, () if real == padded else (real, padded))


class Writer:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._allocate = backend, backend.empty
        self._jobs: list[Job] = []
        self.outputs: list[Tensor] = []

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        out = self._allocate(shape, dtype)
        self.outputs.append(out)
        return out

    def ids(
        self,
        column: Column,
        extent: Extent,
        dtype: torch.dtype = torch.int64,
        table: Column = ABSENT,
    ) -> Tensor:
        """`column`, or `table[column]`."""
        rows, layout = extent
        out = self._empty((rows,), dtype)
        if rows:
            self._jobs.append(
                Job(IDS, out.data_ptr(), rows, dtype.itemsize, column, table[0], layout)
            )
        return out

    def pairs(
        self,
        columns: tuple[Column, Column],
        extent: Extent,
        dtype: torch.dtype = torch.int64,
        nodes: tuple[Layout, Layout] = ((), ()),
    ) -> Tensor:
        """An edge index. With `nodes`, its ids follow those layouts of its sources and targets."""
        rows, layout = extent
        out, size = self._empty((2, rows), dtype), dtype.itemsize
        if rows:
            start = out.data_ptr()
            self._jobs.append(Job(IDS, start, rows, size, columns[0], 0, layout, nodes[0], 1))
            self._jobs.append(
                Job(IDS, start + rows * size, rows, size, columns[1], 0, layout, nodes[1])
            )
        return out

    def rows(self, store: DirectStore, column: Column, extent: Extent) -> Tensor:
        rows, layout = extent
        out = self._empty((rows, *store.tail), store.dtype)
        if rows and store.row_bytes:
            self._jobs.append(store.job(out.data_ptr(), rows, column, layout))
        return out

    def ones(self, extent: Extent, dtype: torch.dtype = torch.bool) -> Tensor:
        """One for each real row."""
        rows, layout = extent
        out = self._empty((rows,), dtype)
        if rows:
            self._jobs.append(
                Job(FILL, out.data_ptr(), rows, dtype.itemsize, ABSENT, _ONES[dtype], layout)
            )
        return out

    def flush(self) -> None:
        self._backend.finish_batch(self._jobs)
