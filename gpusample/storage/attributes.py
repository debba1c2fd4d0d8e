"""Chooses the store for an attribute's value, and shares it between loaders."""

import math
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpusample.backends import gpus
from gpusample.backends.protocol import Backend
from gpusample.backends.select import backend_for
from gpusample.core.changes import Watch, identity
from gpusample.core.graph import CPU
from gpusample.core.reporting import progress_bar
from gpusample.storage import host
from gpusample.storage.other_stores import INDEX_BYTES, ListStore, SparseStore, TorchStore
from gpusample.storage.sharing import find, shared
from gpusample.storage.stores import DenseStore, Hotness, Store, StoreMaker, host_store


def dense_view(value: Any) -> Tensor | None:
    """Return `value` as a plain tensor whose bytes are all there is to it, or else None."""
    if isinstance(value, np.ndarray):
        numeric = value.dtype.kind in "biufc" and value.dtype.char not in "gG"
        return host.from_numpy(value) if numeric else None
    if not isinstance(value, Tensor) or value.requires_grad:
        return None
    if hasattr(value, "as_tensor"):  # PyG's Index and EdgeIndex
        value = value.as_tensor()
    plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return value.detach() if plain and not (value.is_quantized or value.is_nested) else None


class Role(Enum):
    """How a batch's share of an attribute is found. All but `ROWS` are for a `TensorFrame`."""

    ROWS = auto()  # by id, with zeros as padding
    COLUMN = auto()  # by id, with the first row as padding, since zeros are no valid date
    ENTRIES = auto()  # by the bounds of a ragged column
    WHOLE = auto()  # each batch gets a copy on its device


@dataclass(frozen=True, eq=False)
class Attribute:
    """A value with one entry per node or edge along `axis`."""

    name: str  # for describe()
    value: Any
    axis: int
    rows: Tensor | None  # the dense view, with that axis first
    version: Hashable  # its identity when it was read
    uncopied: bool = False  # it is edited all the time, so torch reads it when a batch is yielded
    role: Role = Role.ROWS
    num_rows: int = 0  # of ENTRIES, the nodes or edges that have them

    @classmethod
    def of(cls, name: str, value: Any, axis: int = 0, uncopied: bool = False) -> "Attribute":
        view = dense_view(value)
        if uncopied and view is not None:
            return cls(name, value, axis, None, ("uncopied", id(value)), True)
        rows = None if view is None else view.movedim(axis, 0)
        return cls(name, value, axis, rows, identity(value))

    def is_current(self) -> bool:
        return self.uncopied or self.version == identity(self.value)

    def watch(self, device: torch.device) -> Watch | None:
        """Return a watch on the value, unless each batch reads it as it is yielded."""
        if self.rows is None and not self._is_sparse():
            return None
        # A GPU gathers from its own memory just in time, so only a copy of that can be outdated.
        return Watch(self.value, wait=self.rows is not None and not self._lies_on(device))

    @property
    def is_by_id(self) -> bool:
        """Whether row i of the attribute belongs to node or edge i."""
        return self.role in (Role.ROWS, Role.COLUMN)

    @property
    def row_bytes(self) -> int:
        """The bytes that each node or edge adds to a batch; for a ragged column, the mean."""
        if self.role is Role.ENTRIES:
            total = self.value.nbytes + INDEX_BYTES * len(self.value)
            return -(-total // max(self.num_rows, 1))
        if self.role is Role.WHOLE:
            return 0
        shape, size = getattr(self.value, "shape", ()), getattr(self.value, "itemsize", 0)
        dense = (
            self.rows is not None or self.uncopied or getattr(self.value, "requires_grad", False)
        )
        if not (dense or isinstance(self.value, StoreMaker)):
            return 0
        return math.prod(shape) // max(shape[self.axis], 1) * size

    def size(self, device: torch.device) -> int:
        """Return the bytes that a copy on `device` would add, or 0 if none is needed."""
        if self.rows is not None:
            return 0 if self._lies_on(device) else self.rows.numel() * self.rows.itemsize
        if self._is_sparse():
            entry = 8 * (self.value.dim() - 1) + self.value.itemsize
            return self.value._nnz() * entry + 8 * self.value.size(0)
        return self.value.device_bytes(device) if isinstance(self.value, StoreMaker) else 0

    def is_ready(self, device: torch.device) -> bool:
        """Return whether another loader already keeps the attribute on `device`."""
        return find(self._key(device)) is not None

    def on_device(self, backend: Backend, progress: bool | None) -> Store:
        """Return the shared store of the attribute on the back end's device."""
        device = backend.device
        return shared(self._key(device), lambda: self._make(backend, progress), device)

    def opened(self, backend: Backend, hotness: Callable[[], Tensor]) -> Store:
        """Return the shared store of an attribute whose value is a `StoreMaker`."""
        device = backend.device
        store = shared(self._key(device), lambda: self.value.open(backend, hotness), device)
        store.keep = self.value
        return store

    def on_host(
        self, backend: Backend, cached: int, hotness: Hotness, progress: bool | None
    ) -> Store:
        """Return the shared host store of a dense attribute, with `cached` rows on the GPU."""

        def make() -> Store:
            rows = self.on_device(backend_for(CPU), progress)
            assert isinstance(rows, DenseStore)
            in_place = self._lies_on(CPU)
            tensor, pin, copied = host.Pinned(rows.tensor, None)
            if gpus.records_streams():  # pinned rows are gathered on a stream of their own
                tensor, pin, copied = host.pinned(tensor, backend, own=not in_place)
            store = host_store(tensor, pin, cached, hotness, backend)
            store.keep = rows, pin
            if copied or not in_place:
                store.where += ", copy" if copied else ", contiguous copy"
            return store

        return shared((self._key(backend.device), "host", cached > 0), make, backend.device)

    def cached_rows(self, device: torch.device) -> int | None:
        """Return how many of the attribute's rows another loader caches on `device`, or None."""
        store = find((self._key(device), "host", True))
        return store and len(store.cache.rows)

    def stores(self, device: torch.device) -> list[Store]:
        """Return the attribute's shared stores for `device`, and the CPU's store behind them."""
        key = self._key(device)
        keys = {key, (key, "host", True), (key, "host", False), self._key(CPU)}
        return [store for store in map(find, keys) if store]

    def is_placed(self, device: torch.device) -> bool:
        """Return whether a loader on `device` keeps the attribute, there or on the host."""
        key = self._key(device)
        return any(map(find, (key, (key, "host", True), (key, "host", False))))

    def adopt(self, store: Store, device: torch.device) -> Store:
        """Share a copy on `device` that has been made elsewhere."""
        store.keep = self.value
        return shared(self._key(device), lambda: store)

    def read_again(self, uncopied: bool) -> "Attribute":
        """Return the attribute with its value as it is now."""
        now = Attribute.of(self.name, self.value, self.axis, uncopied)
        return replace(self, rows=now.rows, version=now.version, uncopied=now.uncopied)

    def _key(self, device: torch.device) -> Hashable:
        return self.version, self.axis, device

    def _lies_on(self, device: torch.device) -> bool:
        rows = self.rows
        assert rows is not None
        lazy = rows.is_conj() or rows.is_neg()
        return rows.device == device and rows.is_contiguous() and not lazy

    def _is_sparse(self) -> bool:
        value = self.value
        sparse = isinstance(value, Tensor) and value.layout != torch.strided
        return sparse and self.axis == 0 and not value.requires_grad

    def _make(self, backend: Backend, progress: bool | None) -> Store:
        device = backend.device
        if self._is_sparse():
            return SparseStore(self.value, device)
        if self.rows is None:
            if isinstance(self.value, list | tuple | np.ndarray) and not self.uncopied:
                return ListStore(self.value, self.axis)
            return TorchStore(self.value, self.axis, device)
        if self._lies_on(device):
            store = DenseStore(self.rows, backend, f"{device}, in place")
        else:
            with progress_bar(progress, f"Copying {self.name}", self.size(device), "B") as bar:
                copy = host.copy_rows(self.rows, backend, bar.update)
            reason = ", contiguous copy" if self.rows.device == device else ""
            store = DenseStore(copy, backend, f"{device}{reason}")
        store.keep = self.value
        return store


def read_again(
    by_type: Iterable[dict[str, Attribute]], uncopied: Collection[str]
) -> tuple[dict[str, Attribute], ...]:
    """Return the attributes with their edits since. The ones in `uncopied` get no copy."""
    return tuple(
        {key: a.read_again(a.name in uncopied) for key, a in of_type.items()} for of_type in by_type
    )
