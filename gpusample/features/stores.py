"""Stores for dense attributes: on the device, or on the host behind a cache of hot rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from gpusample.backends.protocol import GATHER, Backend, Job, Layout
from gpusample.backends.select import backend_for
from gpusample.core import tuning
from gpusample.core.subgraph import Column

_CPU = torch.device("cpu")
_BYTES_PER_THREAD = 2**22


class Store(ABC):
    """One attribute, from which the rows of a batch are read."""

    where: str  # for describe()
    keep: object = None  # the user's value, whose identity the store is shared by

    def announce(self, epoch: int, batch: int) -> None:  # noqa: B027
        """Names the batch that the next read is for; both are -1 outside an epoch."""

    @abstractmethod
    def read(self, index: Tensor) -> Any:
        """`value[index]` on the loader's device, where `index` is too. Tensors come rows first."""


class RowSource(ABC):
    """A per-node value that is no tensor, and makes its own store."""

    shape: tuple[int, ...]
    itemsize: int

    @abstractmethod
    def device_bytes(self, device: torch.device) -> int:
        """What its store adds to a device's memory."""

    @abstractmethod
    def open(self, backend: Backend, heat: Callable[[], Tensor]) -> Store:
        """`heat()` gives each node's out-degree, on the host."""


class HotRows:
    """The `count` rows with the highest `heat`, copied to the device."""

    def __init__(self, rows: "DirectStore", heat: Tensor, count: int, backend: Backend) -> None:
        ids = heat.topk(count, sorted=False).indices.sort().values
        places = torch.full((len(heat),), -1, dtype=torch.int32, device=_CPU)
        places[ids] = torch.arange(count, dtype=torch.int32, device=_CPU)
        self.places = places.to(backend.device)
        self.rows = backend.empty((count, *rows.tail), rows.dtype)
        step = tuning.CHUNK_BYTES // rows.row_bytes + 1
        for begin in range(0, count, step):
            self.rows[begin : begin + step] = rows.read(ids[begin : begin + step])
        self.hits = torch.zeros(1, dtype=torch.int64, device=backend.device)
        self.reads = 0
        self.tensors = self.places, self.rows, self.hits

    def hit_rate(self) -> float | None:
        torch.cuda.synchronize(self.hits.device)
        return int(self.hits) / self.reads if self.reads else None


class DirectStore(Store):
    """Row-major memory that the back end's gather reads itself."""

    def __init__(self, tensor: Tensor, backend: Backend, where: str, hot: HotRows | None = None):
        self.tensor, self.where, self.hot, self._backend = tensor, where, hot, backend
        self.tail, self.dtype = tuple(tensor.shape[1:]), tensor.dtype
        self.row_bytes = math.prod(self.tail) * tensor.itemsize
        self.tensors = (tensor, *(hot.tensors if hot else ()))
        self._address, self._pointer = backend.address(tensor), tensor.data_ptr()
        self._remote = tensor.device != backend.device
        self._cache = (0, 0, 0)
        if hot:
            self._cache = hot.places.data_ptr(), hot.rows.data_ptr(), hot.hits.data_ptr()

    def job(self, out: int, rows: int, index: Column, layout: Layout = ()) -> Job:
        if self.tensor.data_ptr() != self._pointer:
            raise RuntimeError(
                "an attribute's memory has moved in the middle of an epoch, as by share_memory_(). "
                "Start the epoch again, or move it before making the loader."
            )
        if self.hot:
            self.hot.reads += layout[-2] if layout else rows
        where = self._address, layout, (), 0, self._cache, self._remote
        return Job(GATHER, out, rows, self.row_bytes, index, *where)

    def read(self, index: Tensor) -> Tensor:
        out = self._backend.empty((len(index), *self.tail), self.dtype)
        self.read_into(out, index)
        return out

    def read_into(self, out: Tensor, index: Tensor) -> None:
        if out.numel():
            index = index.contiguous()
            lend(*self.tensors)
            column = self._backend.address(index), index.itemsize
            self._backend.finish_batch([self.job(out.data_ptr(), len(index), column)])


class StagedStore(Store):
    """Host memory that a GPU cannot read, such as a file larger than RAM. The CPU fetches rows."""

    def __init__(
        self, rows: DirectStore, backend: Backend, where: str, hot: HotRows | None
    ) -> None:
        self._rows, self._backend, self.where, self.hot = rows, backend, where, hot
        self._cached = hot and DirectStore(hot.rows, backend, where)

    def read(self, index: Tensor) -> Tensor:
        if not (self.hot and self._cached and len(index)):
            return self._fetch(index)
        lend(*self.hot.tensors)
        places = self.hot.places[index]
        out = self._cached.read(places.clamp(min=0))
        misses = (places < 0).nonzero().squeeze(1)
        if len(misses):
            as_bytes(out)[misses] = as_bytes(self._fetch(index[misses]))
        self.hot.hits += len(index) - len(misses)
        self.hot.reads += len(index)
        return out

    def _fetch(self, index: Tensor) -> Tensor:
        rows, index = self._rows, index.cpu()
        staged = torch.empty(
            (len(index), *rows.tail), dtype=rows.dtype, device=_CPU, pin_memory=True
        )
        # Several threads keep several page faults in flight.
        threads = min(tuning.CPU_THREADS, staged.nbytes // _BYTES_PER_THREAD)
        if threads <= 1:
            rows.read_into(staged, index)
        else:
            with ThreadPoolExecutor(threads, "gpusample") as pool:
                list(pool.map(rows.read_into, staged.chunk(threads), index.chunk(threads)))
        return staged.to(self._backend.device, non_blocking=True)


def as_bytes(rows: Tensor) -> Tensor:
    """Contiguous rows, at least one, as a matrix of bytes, which any operator can move."""
    return rows.view(-1).view(torch.uint8).view(len(rows), -1)


def lend(*tensors: Tensor) -> None:
    """Keeps torch from reusing device memory before the current stream is done with it."""
    for tensor in tensors:
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))


def host_store(
    tensor: Tensor, pin: object | None, cached: int, heat: Callable[[], Tensor], backend: Backend
) -> Store:
    """A store for a GPU over a contiguous CPU tensor, which it reads directly if it is pinned."""
    on_cpu = DirectStore(tensor, backend_for(_CPU), "host")
    hot = HotRows(on_cpu, heat(), cached, backend) if cached else None
    if pin is None:
        return StagedStore(on_cpu, backend, "host, staged", hot)
    return DirectStore(tensor, backend, "host, pinned", hot)
