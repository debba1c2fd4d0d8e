"""One read of a split attribute, in steps that can be taken at different times."""

import contextlib
from dataclasses import dataclass

import torch
from torch import Tensor

from gpusample.backends.gpus import on_stream
from gpusample.backends.protocol import Backend
from gpusample.distributed.exchange import BackgroundTask, Exchange, Turn
from gpusample.storage.attributes import Attribute
from gpusample.storage.stores import DenseStore, RowCache, Store, lend


@dataclass(eq=False)
class Share:
    """What one rank has of a split attribute, for the loaders on one device."""

    exchange: Exchange
    number: int
    bounds: list[int]  # rank r owns the rows from `bounds[r]` to `bounds[r + 1]`
    own: Attribute
    served: Store  # which reads `own`
    served_on: torch.device
    backend: Backend
    cache: RowCache | None
    caches_own: bool

    def __post_init__(self) -> None:
        assert self.own.rows is not None
        device = self.backend.device
        self.tail, self.dtype = self.own.rows.shape[1:], self.own.rows.dtype
        self.wire = self.exchange.wire(device)
        self.starts = torch.tensor(self.bounds, device=device)
        self.begin, self.end = self.bounds[self.exchange.rank : self.exchange.rank + 2]
        self.cached = self.cache and DenseStore(self.cache.rows, self.backend, "cache")
        self.cache_used: torch.cuda.Event | None = None
        # The host waits for small kernels on it, which must not queue behind the model's.
        self.stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def turn(self, epoch: int, batch: int, ahead: bool = False) -> Turn:
        by_nccl, edited = self.wire.type == "cuda", not self.own.is_current()
        return Turn(self.number, epoch, batch, ahead, by_nccl, edited)

    def borrow_cache(self) -> None:
        """Make the cache ready for the current stream. Its last use may have been on another."""
        assert self.cache
        if self.cache_used is not None:
            torch.cuda.current_stream(self.backend.device).wait_event(self.cache_used)
        lend(*self.cache.tensors)


class Fetch:
    """A rank's part in one exchange of rows. With no `index`, it only serves the others.

    Its steps are `request`, `serve`, `send` and `assemble`. The first and third are collectives.
    """

    def __init__(self, share: Share, turn: Turn, index: Tensor | None) -> None:
        self._share, self._turn = share, turn
        self.asked, self._owed = [0] * len(share.exchange.ranks), list[int]()
        self._wanted = share.backend.empty((0,), torch.int64)
        self._found = share.backend.empty((0, *share.tail), share.dtype)
        if index is not None:
            self._sort(index)

    def _sort(self, index: Tensor) -> None:
        """Find the distinct rows that the cache lacks. Sorted ids come grouped by rank."""
        share = self._share
        ids, inverse = torch.unique(index.long(), return_inverse=True)
        self._found = share.backend.empty((len(ids), *share.tail), share.dtype)
        if share.cache:
            share.borrow_cache()
            places = share.cache.places[ids]
            misses, hits = (mask.nonzero().squeeze(1) for mask in (places < 0, places >= 0))
            moved = torch.empty_like(ids)  # the misses come first in `_found`
            moved[torch.cat([misses, hits])] = torch.arange(len(ids), device=ids.device)
            ids, inverse, self._hits = ids[misses], moved[inverse], places[hits]
        lend(share.starts)
        self._wanted, self._inverse = ids, inverse
        self.asked = torch.searchsorted(ids, share.starts).diff().tolist()

    def request(self, owed: list[int]) -> None:
        """Swap ids with the other ranks. Each rank r has said that it asks for `owed[r]` rows."""
        share, self._owed = self._share, owed
        for rank, count in zip(share.exchange.ranks, owed, strict=True):
            if not 0 <= count <= share.end - share.begin:
                raise self._garbled(f"rank {rank} asks for {count} distinct rows")
        ids = torch.empty(sum(owed), dtype=torch.int64, device=share.wire)
        share.exchange.swap(self._turn, self._wanted.to(share.wire), self.asked, ids, owed)
        # The gather checks nothing, and these ids come from other processes.
        if len(ids):
            for bound in torch.stack(torch.aminmax(ids)).tolist():
                if not share.begin <= bound < share.end:
                    raise self._garbled(f"a rank asks for row {bound}")
        self._requested = ids - share.begin
        self._arrived = rows = self._found[: len(self._wanted)]
        if rows.device != share.wire:
            self._arrived = torch.empty(rows.shape, dtype=rows.dtype, device="cpu", pin_memory=True)

    def serve(self) -> None:
        share = self._share
        self._served = share.served.read(self._requested.to(share.served_on)).to(share.wire)
        del self._requested

    def send(self) -> None:
        self._share.exchange.swap(self._turn, self._served, self._owed, self._arrived, self.asked)
        del self._served

    def assemble(self) -> Tensor:
        """Return the rows of `index`, from those that have arrived and from the cache."""
        share, found, wanted = self._share, self._found, self._wanted
        arrived = found[: len(wanted)]
        if arrived.device != share.wire:
            arrived.copy_(self._arrived, non_blocking=True)
        cache = share.cache
        if cache and share.cached:
            share.borrow_cache()
            share.cached.read_into(found[len(wanted) :], self._hits)
            cache.keep(wanted, cache.places[wanted], arrived)  # another loader may have kept some
            if found.is_cuda:
                share.cache_used = torch.cuda.current_stream(found.device).record_event()
            cache.hits += len(self._hits)
            cache.reads += len(found) - (0 if share.caches_own else self.asked[share.exchange.rank])
        return DenseStore(found, share.backend, "fetched").read(self._inverse)

    def _garbled(self, request: str) -> RuntimeError:
        share, exchange = self._share, self._share.exchange
        return RuntimeError(
            f"{request}, but rank {exchange.ranks[exchange.rank]} holds the rows "
            f"[{share.begin}, {share.end}). Check that all ranks run the same version of gpusample."
        )


class EarlyFetch:
    """A `Fetch` for the next batch, which runs beside the caller's training step.

    Steps that touch a GPU are queued on a side stream, by the caller's thread: NCCL needs one order
    of launches on all ranks, DDP's included, and CUDA calls from another thread would break the
    capture of a CUDA graph. The other steps are left to the exchange's thread.
    """

    def __init__(self, share: Share, turn: Turn, index: Tensor | None) -> None:
        self.route, self._share, self._turn, self._index = share.exchange, share, turn, index
        self._rows: Tensor | None = None
        self._awaits_assembly = False

    def steps(self) -> list[BackgroundTask]:
        share = self._share
        devices = share.backend.device, share.served_on, share.wire
        actions = self._request, self._serve, self._send
        return [BackgroundTask(a, d.type == "cuda") for a, d in zip(actions, devices, strict=True)]

    def rows(self) -> Tensor | None:
        """Return the rows for the current stream, or None if they did not come.

        The exchange must be idle.
        """
        stream = self._share.stream
        if self._awaits_assembly and stream:
            with on_stream(stream):
                self._assemble()
            torch.cuda.current_stream(stream.device).wait_stream(stream)
        if self._rows is not None:
            lend(self._rows)
        return self._rows

    def _beside(self, device: torch.device) -> contextlib.AbstractContextManager[None]:
        stream = self._share.stream
        return on_stream(stream) if stream and device.type == "cuda" else contextlib.nullcontext()

    def _request(self) -> None:
        share, turn = self._share, self._turn
        with self._beside(share.backend.device):
            try:
                self._fetch = Fetch(share, turn, self._index)
            except torch.OutOfMemoryError:  # the batch is then read in its turn
                self._fetch, self._index = Fetch(share, turn, None), None
            self._fetch.request(self.route.meet(turn, self._fetch.asked)[0])

    def _serve(self) -> None:
        with self._beside(self._share.served_on):
            self._fetch.serve()

    def _send(self) -> None:
        with self._beside(self._share.wire):
            self._fetch.send()
        self._awaits_assembly = self._index is not None
        if self._awaits_assembly and not self._share.stream:  # a GPU's would make the host wait
            self._assemble()

    def _assemble(self) -> None:
        self._rows, self._awaits_assembly = self._fetch.assemble(), False
        del self._fetch
