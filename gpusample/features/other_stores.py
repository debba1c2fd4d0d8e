"""Stores for attributes that are not plain dense tensors. They are read when a batch is yielded."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpusample.core.changes import Hashes, arrays_of, content_hash
from gpusample.features.stores import Store, lend
from gpusample.memory import host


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
        return [content_hash(torch.as_tensor(part).reshape(-1)) for part in arrays_of(self.keep)]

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
