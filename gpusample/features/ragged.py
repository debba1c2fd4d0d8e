"""Ragged columns: each cell of a table holds any number of entries, and all lie end to end.

A column is two attributes. Its bounds have a row for each node or edge, so they are gathered with
the batch. They then tell which of its entries to read.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpusample.core import tuning
from gpusample.core.ranges import WAIT, ranged
from gpusample.features.stores import Store
from gpusample.memory.sharing import by_content

BOUNDS = ".bounds"  # appended to the key of the entries
INDEX_BYTES = 24  # for each entry of a batch, while it is read
_MOST_ENTRIES = 2**31 - 1  # of a column in one batch


def check_offsets(offsets: Tensor, rows: int, columns: int, entries: int, name: str) -> None:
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
    """For each row, where each of its cells begins and where the last ends: a checked copy."""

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
    """A batch's cells, from each column's store and gathered bounds. The host waits once in all."""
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
    """Each entry's number in the store.

    The numbers count up by one, and jump where a row begins, so they are a running sum. The work
    is the same for each entry, however unequal the rows are.
    """
    begins = offsets[: -1 : bounds.size(1) - 1]
    jumps = bounds[:, 0].to(torch.int64, copy=True)
    jumps[1:] -= bounds[:-1, -1]
    steps = offsets.new_ones(total + 1)
    steps[:1].zero_()
    return steps.scatter_add_(0, begins, jumps).cumsum_(0)[:total]
