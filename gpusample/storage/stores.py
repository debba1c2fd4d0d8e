"""Stores for dense attributes: on the device, on the host behind a cache, or on other ranks."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import torch
from torch import Tensor

from gpusample.backends.protocol import GATHER, Backend, Extent, Job
from gpusample.backends.select import backend_for
from gpusample.core import tuning
from gpusample.core.graph import CPU
from gpusample.core.reporting import WAIT, ranged

_BYTES_PER_THREAD = 2**22
Place = tuple[int, int]  # an epoch and a batch; both are -1 outside an epoch


class RowCache:
    """A copy of an attribute's `count` rows of highest `hotness`, written by `fill` or `keep`.

    `places` has a node's row in the cache; -1 if it gets none; and -2 - row until that is written.
    """

    def __init__(
        self,
        hotness: Tensor,
        count: int,
        tail: tuple[int, ...],
        dtype: torch.dtype,
        backend: Backend,
    ) -> None:
        ids = hotness.topk(count, sorted=False).indices.sort().values
        places = torch.full((len(hotness),), -1, dtype=torch.int32, device="cpu")
        places[ids] = -2 - torch.arange(count, dtype=torch.int32, device="cpu")
        self.places, self.rows = places.to(backend.device), backend.empty((count, *tail), dtype)
        self.kernel_hits = torch.zeros(1, dtype=torch.int64, device=backend.device)
        self.hits = self.reads = 0  # counted on the host
        self._missing = count
        self._list_tensors()

    def _list_tensors(self) -> None:
        self.tensors = self.places, self.rows, self.kernel_hits
        self.addresses = self.places.data_ptr(), self.rows.data_ptr(), self.kernel_hits.data_ptr()

    def over(self, rows: Tensor, num_nodes: int) -> "RowCache":
        """Return a cache of the same nodes, whose rows are `rows`. Further nodes get none."""
        other = copy.copy(self)
        other.rows = rows
        more = num_nodes - len(self.places)
        if more:
            other.places = torch.cat([self.places, self.places.new_full((more,), -1)])
        other._list_tensors()
        return other

    def fill(self, read: Callable[[Tensor], Tensor]) -> None:
        """Write all rows at once. `read` gives the rows of some nodes, on the host."""
        ids = (self.places.cpu() < -1).nonzero().squeeze(1)  # rising, as their rows are
        step = tuning.CHUNK_BYTES // self.rows[0].nbytes + 1
        for begin in range(0, len(self.rows), step):
            self.rows[begin : begin + step] = read(ids[begin : begin + step])
        self.places.neg_().sub_(2)  # which leaves -1 as it is
        self._missing = 0

    def keep(self, ids: Tensor, places: Tensor, rows: Tensor) -> bool:
        """Write those of some distinct nodes' rows that the cache awaits. Return whether it did."""
        if not self._missing:
            return False
        new = (places < -1).nonzero().squeeze(1)
        if not len(new):
            return False
        slots = -2 - places[new]
        as_bytes(self.rows)[slots] = as_bytes(rows)[new]
        self.places[ids[new]] = slots
        self._missing -= len(new)
        return True

    def hit_rate(self) -> float | None:
        if self.rows.is_cuda:
            torch.cuda.synchronize(self.rows.device)
        return (self.hits + int(self.kernel_hits)) / self.reads if self.reads else None


def as_bytes(rows: Tensor) -> Tensor:
    """View contiguous rows, at least one, as a matrix of bytes, which any operator can move."""
    return rows.view(-1).view(torch.uint8).view(len(rows), -1)


Hotness = Callable[[], Tensor] | RowCache  # what decides the cached rows, or a cache that has them


class Store(ABC):
    """One attribute, from which the rows of a batch are read."""

    where: str  # for describe()
    deferrable = True  # a read gives the same whenever it is made, and may be left out
    cache: RowCache | None = None
    keep: object = None  # the user's value, whose identity the store is shared by

    @abstractmethod
    def read(self, index: Tensor) -> Any:
        """Return `value[index]` on the loader's device, where `index` is too, with rows first."""


class StoreMaker(ABC):
    """A per-node value that is no tensor, and makes its own store, which fetches its rows."""

    shape: tuple[int, ...]
    itemsize: int

    @abstractmethod
    def device_bytes(self, device: torch.device) -> int:
        """Return the bytes that the value's store adds to a device's memory."""

    @abstractmethod
    def can_fetch_ahead(self, device: torch.device) -> bool:
        """Return whether a loader on `device` may fetch rows while the model is running."""

    @abstractmethod
    def open(self, backend: Backend, hotness: Callable[[], Tensor]) -> Store:
        """Return the value's store. `hotness()` gives each node's out-degree, on the host."""


class DenseStore(Store):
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
            uva=tensor.device != backend.device,
        )

    def note_read(self, extent: Extent) -> None:
        """Check that the memory has not moved, and count a read. Call this before `job` runs."""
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
        self, rows: DenseStore, backend: Backend, where: str, cache: RowCache | None
    ) -> None:
        self.rows, self._backend, self.where, self.cache = rows, backend, where, cache
        self._cached = cache and DenseStore(cache.rows, backend, where)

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
    """Keep torch from reusing device memory before the current stream is done with it."""
    for tensor in tensors:
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))


def await_host_reads(stores: Iterable[Store], device: torch.device) -> None:
    """Wait for the current stream if any of the stores is in host memory, which users may edit."""
    if any(isinstance(store, DenseStore) and store.job.uva for store in stores):
        ranged(WAIT, torch.cuda.current_stream(device).synchronize)()


def host_store(
    tensor: Tensor, pin: object | None, cached: int, hotness: Hotness, backend: Backend
) -> Store:
    """Return a GPU's store over a contiguous CPU tensor, which it reads by UVA if it is pinned."""
    on_cpu = DenseStore(tensor, backend_for(CPU), "host")
    cache = None
    if isinstance(hotness, RowCache):
        cache = hotness
    elif cached:
        cache = RowCache(hotness(), cached, on_cpu.tail, on_cpu.dtype, backend)
        cache.fill(on_cpu.read)
    if pin is None:
        return StagedStore(on_cpu, backend, "host, staged", cache)
    return DenseStore(tensor, backend, "host, pinned", cache)


class Route(Protocol):
    """The channel over which the rows of one or more stores are fetched."""

    def start(self, fetches: Sequence[Any]) -> None:
        """Start all of a batch's fetches, without waiting for their rows."""


class FetchFuture(Protocol):
    """A read that has been agreed on, and is made ahead. Dropping it at any time does no harm."""

    @property
    def route(self) -> Route: ...


class FetchedStore(Store):
    """A store that all ranks read together."""

    deferrable = False

    @abstractmethod
    def take(
        self, index: Tensor, place: Place, future: Any = None, coming: Tensor | None = None
    ) -> tuple[Tensor, FetchFuture | None]:
        """Return the rows of `index`, and a future for `coming` if any rank has asked for one.

        `future` is the one that was given for `index`. `coming` is the next batch's index, which no
        stream is still writing. The new future has to be started before the next batch's `take`.
        """

    def read(self, index: Tensor) -> Tensor:
        return self.take(index, (-1, -1))[0]


def start(futures: Sequence[FetchFuture]) -> None:
    """Start the futures, with one call for all that share a route."""
    for route in dict.fromkeys(future.route for future in futures):
        route.start([future for future in futures if future.route is route])
