"""Attributes that are read as a batch is yielded, or later: lists, sparse, ragged and deferred.

A ragged column of a `TensorFrame` is two attributes. Its bounds have a row for each node or edge,
so they are gathered with the batch. They then tell which of its entries to read.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusample.core import tuning
from gpusample.core.changes import Hashes, arrays_of, content_hash, edit_count
from gpusample.core.reporting import WAIT, ranged
from gpusample.storage import host
from gpusample.storage.sharing import by_content
from gpusample.storage.stores import Store, lend

BOUNDS = ".bounds"  # appended to the key of the entries
INDEX_BYTES = 24  # for each entry of a batch, while it is read
_MOST_ENTRIES = 2**31 - 1  # of a column in one batch


class TorchStore(Store):
    """A value that torch indexes where it lies, so that gradients flow and it is current."""

    where = "in place, indexed by torch"
    deferrable = False

    def __init__(self, value: Any, axis: int, device: torch.device) -> None:
        self.keep, self._axis, self._device = value, axis, device

    def read(self, index: Tensor) -> Any:
        value: Any = self.keep
        value = host.from_numpy(value) if isinstance(value, np.ndarray) else value
        index = index.to(value.device).long()
        if not isinstance(value, Tensor):
            return value[index].to(self._device)
        rows = value.index_select(self._axis, index).to(self._device)
        return rows.movedim(self._axis, 0) if self._axis else rows


class ListStore(Store):
    """Lists, tuples and arrays of strings or objects."""

    where = "host, Python objects"

    def __init__(self, value: Sequence[Any] | np.ndarray, axis: int) -> None:
        self.keep, self._values, self._axis = value, value, axis

    def read(self, index: Tensor) -> Any:
        values = self._values
        if isinstance(values, np.ndarray):
            return values.take(index.cpu().numpy(), self._axis)
        rows = [values[row] for row in index.tolist()]
        return tuple(rows) if isinstance(values, tuple) else rows


class SparseStore(Store):
    """A sparse tensor with row offsets, since torch's own indexing scans all of its entries."""

    def __init__(self, value: Tensor, device: torch.device) -> None:
        self.keep, self.where = value, str(device)
        self._hashes = self._hash()
        self._layout, self._tail = value.layout, value.shape[1:]
        blocked = value.layout in (torch.sparse_bsr, torch.sparse_bsc)
        if blocked:  # a batch's rows need not fill whole blocks
            self._layout = torch.sparse_coo
        entries = value.to_sparse_coo().coalesce()
        indices = entries.indices().to(device)
        self._values, self._columns = entries.values().to(device), indices[1:].clone()
        bounds = torch.arange(value.size(0) + 1, device=device)
        self._offsets = torch.searchsorted(indices[0].contiguous(), bounds)

    def is_current(self) -> bool:
        """Return whether the tensor still holds what this copy was made from."""
        return self._hashes == self._hash()

    def _hash(self) -> list[Hashes]:
        return [content_hash(torch.as_tensor(array).reshape(-1)) for array in arrays_of(self.keep)]

    def read(self, index: Tensor) -> Tensor:
        lend(self._offsets, self._columns, self._values)
        begins = self._offsets[index]
        sizes = self._offsets[index + 1] - begins
        rows = torch.repeat_interleave(sizes)
        entries = (
            torch.arange(len(rows), device=rows.device) + (begins - sizes.cumsum(0) + sizes)[rows]
        )
        out = torch.sparse_coo_tensor(
            torch.cat([rows[None], self._columns[:, entries]]),
            self._values[entries],
            (len(index), *self._tail),
            device=rows.device,
            check_invariants=False,
            is_coalesced=True,
        )
        return out if self._layout == torch.sparse_coo else out.to_sparse(layout=self._layout)


def check_offsets(offsets: Tensor, rows: int, columns: int, entries: int, name: str) -> None:
    """Raise unless `offsets` cut so many `entries` into the cells of a ragged attribute."""
    fits = offsets.shape == (rows * columns + 1,) and not offsets.is_floating_point()
    if fits and offsets[0] == 0 and offsets[-1] == entries:
        chunks = (own.split(tuning.CHUNK_EDGES) for own in (offsets[:-1], offsets[1:]))
        if all((begins <= ends).all() for begins, ends in zip(*chunks, strict=True)):
            return
    raise ValueError(
        f"the offset of {name} must be {rows * columns + 1:,} integers that rise from 0 to "
        f"{entries:,}, to fit its values and its {rows:,} rows of {columns} cells"
    )


def bounds_of(offsets: Tensor, rows: int, columns: int, entries: int, name: str) -> Tensor:
    """Return a checked copy of the offsets by row: where each cell begins and the last ends."""

    def make() -> Tensor:
        check_offsets(offsets, rows, columns, entries, name)
        dtype = torch.int32 if entries < 2**31 else torch.int64
        bounds = offsets.new_empty((rows, columns + 1), dtype=dtype)
        return bounds.copy_(offsets.unfold(0, columns + 1, columns)) if rows else bounds

    return by_content(("bounds", rows, columns, entries), offsets, offsets.reshape(-1), make)


class Cells(NamedTuple):
    """A batch's rows of a ragged column."""

    entries: Tensor
    offsets: Tensor  # where each cell begins, and then the number of entries


def read_cells(columns: Sequence[tuple[Store, Tensor]]) -> list[Cells]:
    """Return a batch's cells, from each column's store and gathered bounds.

    The host waits once for all columns.
    """
    offsets = [_offsets(bounds) for _, bounds in columns]
    ends = torch.stack([own[-1] for own in offsets])
    totals = ranged(WAIT, ends.tolist)() if ends.is_cuda else ends.tolist()
    if max(totals) > _MOST_ENTRIES:
        raise ValueError(
            f"a batch has {max(totals):,} entries in one ragged column of a TensorFrame, and the "
            f"limit is {_MOST_ENTRIES:,}: lower batch_size or num_neighbors"
        )
    return [
        Cells(store.read(_entry_ids(bounds, own, total)), own)
        for (store, bounds), own, total in zip(columns, offsets, totals, strict=True)
    ]


def _offsets(bounds: Tensor) -> Tensor:
    sizes = (bounds[:, 1:] - bounds[:, :-1]).view(-1)
    offsets = sizes.new_zeros(len(sizes) + 1, dtype=torch.int64)
    torch.cumsum(sizes, 0, dtype=torch.int64, out=offsets[1:])
    return offsets


def _entry_ids(bounds: Tensor, offsets: Tensor, total: int) -> Tensor:
    """Return the number in the store of each entry of a batch.

    The numbers count up by one, and jump where a row begins, so they are a running sum. The work
    is the same for each entry, however unequal the rows are.
    """
    begins = offsets[: -1 : bounds.size(1) - 1]
    jumps = bounds[:, 0].to(torch.int64, copy=True)
    jumps[1:] -= bounds[:-1, -1]
    steps = offsets.new_ones(total + 1)
    steps[:1].zero_()
    return steps.scatter_add_(0, begins, jumps).cumsum_(0)[:total]


class Deferred:
    """An attribute's rows that are gathered on first use: `value[index]`, zero where not `real`.

    `table` is the value itself, if it is dense and lies on the batch's device. `gather` reads the
    rows wherever it lies. They are the batch's only as long as nothing in `watched` is edited.
    """

    def __init__(
        self,
        table: Tensor | None,
        index: Tensor,
        real: Tensor | None,
        gather: Callable[[], Any] | None = None,
        name: str = "",
        watched: Sequence[object] = (),
    ) -> None:
        self.table, self.index, self.real = table, index, real
        self.rows: Any = None  # once they are read
        self._gather, self._name = gather, name
        self._watched = [(item, edit_count(item)) for item in watched]
        self._edits_at_read: int | None = None

    def check(self) -> None:
        if any(edit_count(item) != edits for item, edits in self._watched):
            raise RuntimeError(
                f"{self._name} is deferred, but it or the batch's n_id has been edited in place "
                "since the batch was made: read it from the batch before that, or do not defer it"
            )

    def read(self) -> Any:
        if self.rows is not None:
            return self.rows
        if self.table is not None and torch.compiler.is_dynamo_compiling():
            return self.leading(self.index.size(0))
        self.check()
        self.rows = self._gather() if self._gather else self.leading(self.index.size(0))
        self._edits_at_read = edit_count(self.rows)
        return self.rows

    def forget(self) -> None:
        """Drop the rows that have been read, if the table can give the same again."""
        if self.table is not None and edit_count(self.rows) == self._edits_at_read:
            self.rows, self._gather = None, None

    def leading(self, count: int) -> Tensor:
        """Return the first `count` rows, gathered from the table."""
        assert self.table is not None
        rows = self.table.index_select(0, self.index[:count])
        if self.real is not None:
            rows.masked_fill_(~self.real[:count].view(-1, *[1] * (rows.dim() - 1)), 0)
        return rows
