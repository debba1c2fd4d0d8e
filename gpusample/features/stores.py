"""Stores for dense attributes: on the device, or on the host behind a cache of hot rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from gpusample.backends.protocol import GATHER, Backend, Extent, Job
from gpusample.backends.select import backend_for
from gpusample.core import tuning
from gpusample.core.devices import CPU
from gpusample.core.ranges import WAIT, ranged
from gpusample.features.cache import RowCache, as_bytes

_BYTES_PER_THREAD = 2**22
Heat = Callable[[], Tensor] | RowCache  # what decides the cached rows, or a cache that has them


class Store(ABC):
    """One attribute, from which the rows of a batch are read."""

    where: str  # for describe()
    deferrable = True  # a read gives the same whenever it is made, and may be left out
    cache: RowCache | None = None
    keep: object = None  # the user's value, whose identity the store is shared by

    @abstractmethod
    def read(self, index: Tensor) -> Any:
        """`value[index]` on the loader's device, where `index` is too. Tensors come rows first."""


class StoreMaker(ABC):
    """A per-node value that is no tensor, and makes its own store, which fetches its rows."""

    shape: tuple[int, ...]
    itemsize: int

    @abstractmethod
    def device_bytes(self, device: torch.device) -> int:
        """What its store adds to a device's memory."""

    @abstractmethod
    def can_fetch_ahead(self, device: torch.device) -> bool:
        """Return whether a loader on `device` may fetch rows while the model is running."""

    @abstractmethod
    def open(self, backend: Backend, heat: Callable[[], Tensor]) -> Store:
        """`heat()` gives each node's out-degree, on the host."""


class DirectStore(Store):
    """Row-major memory that the back end's gather reads itself."""

    def __init__(self, tensor: Tensor, backend: Backend, where: str, cache: RowCache | None = None):
        self.tensor, self.where, self.cache, self._backend = tensor, where, cache, backend
        self.tail, self.dtype = tuple(tensor.shape[1:]), tensor.dtype
        self.row_bytes = math.prod(self.tail) * tensor.itemsize
        self.tensors = (tensor, *(cache.tensors if cache else ()))
        self._pointer = tensor.data_ptr()
        self.job = Job(
            GATHER,
            self.row_bytes,
            source=backend.address(tensor),
            cache=cache.addresses if cache else (0, 0, 0),
            remote=tensor.device != backend.device,
        )

    def note_read(self, extent: Extent) -> None:
        """To be called before `job` runs."""
        if self.tensor.data_ptr() != self._pointer:
            raise RuntimeError(
                "an attribute's memory has moved in the middle of an epoch, as by share_memory_(). "
                "Start the epoch again, or move it before making the loader."
            )
        if self.cache:
            rows, layout = extent
            self.cache.reads += layout[-2] if layout else rows

    def read(self, index: Tensor) -> Tensor:
        out = self._backend.empty((len(index), *self.tail), self.dtype)
        self.read_into(out, index)
        return out

    def read_into(self, out: Tensor, index: Tensor) -> None:
        if out.numel():
            index, address, extent = index.contiguous(), out.data_ptr(), (len(index), ())
            lend(*self.tensors)
            self.note_read(extent)
            write = self._backend.writer([self.job._replace(alignment=address)], [0])
            write([address], [(self._backend.address(index), index.itemsize)], [extent])


class StagedStore(Store):
    """Host memory that a GPU cannot read, such as a file larger than RAM. The CPU fetches rows."""

    def __init__(
        self, rows: DirectStore, backend: Backend, where: str, cache: RowCache | None
    ) -> None:
        self.rows, self._backend, self.where, self.cache = rows, backend, where, cache
        self._cached = cache and DirectStore(cache.rows, backend, where)

    def read(self, index: Tensor) -> Tensor:
        if not (self.cache and self._cached and len(index)):
            return self._fetch(index)
        lend(*self.cache.tensors)
        places = self.cache.places[index]
        out = self._cached.read(places.clamp(min=0))
        misses = (places < 0).nonzero().squeeze(1)
        if len(misses):
            as_bytes(out)[misses] = as_bytes(self._fetch(index[misses]))
        self.cache.hits += len(index) - len(misses)
        self.cache.reads += len(index)
        return out

    def _fetch(self, index: Tensor) -> Tensor:
        rows, index = self.rows, index.cpu()
        staged = torch.empty(
            (len(index), *rows.tail), dtype=rows.dtype, device=CPU, pin_memory=True
        )
        # Several threads keep several page faults in flight.
        threads = min(tuning.CPU_THREADS, staged.nbytes // _BYTES_PER_THREAD)
        if threads <= 1:
            rows.read_into(staged, index)
        else:
            with ThreadPoolExecutor(threads, "gpusample") as pool:
                list(pool.map(rows.read_into, staged.chunk(threads), index.chunk(threads)))
        return staged.to(self._backend.device, non_blocking=True)


def lend(*tensors: Tensor) -> None:
    """Keeps torch from reusing device memory before the current stream is done with it."""
    for tensor in tensors:
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))


def await_host_reads(stores: Iterable[Store], device: torch.device) -> None:
    """Waits for the current stream if any of these is in host memory, which users may edit."""
    if any(isinstance(store, DirectStore) and store.job.remote for store in stores):
        ranged(WAIT, torch.cuda.current_stream(device).synchronize)()


def host_store(
    tensor: Tensor, pin: object | None, cached: int, heat: Heat, backend: Backend
) -> Store:
    """A store for a GPU over a contiguous CPU tensor, which it reads directly if it is pinned."""
    on_cpu = DirectStore(tensor, backend_for(CPU), "host")
    cache = None
    if isinstance(heat, RowCache):
        cache = heat
    elif cached:
        cache = RowCache(heat(), cached, on_cpu.tail, on_cpu.dtype, backend)
        cache.fill(on_cpu.read)
    if pin is None:
        return StagedStore(on_cpu, backend, "host, staged", cache)
    return DirectStore(tensor, backend, "host, pinned", cache)
