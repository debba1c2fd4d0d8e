"""The store that reads a split attribute: from its cache, and the rest from the rows' owners."""

import torch
from torch import Tensor

from gpusample.backends.protocol import Backend
from gpusample.distributed.exchange import Exchange, Turn
from gpusample.features.attributes import Attribute
from gpusample.features.cache import RowCache
from gpusample.features.stores import DirectStore, Store, lend


class SplitStore(Store):
    """A split attribute on one rank. Its cache keeps rows as they arrive, so needs no set-up.

    The hit rate is that of each batch's distinct rows, short of those that the slice has at hand.
    """

    deferrable = False  # all ranks take part in each read

    def __init__(
        self,
        exchange: Exchange,
        number: int,
        bounds: list[int],
        own: Attribute,
        served: Store,
        served_on: torch.device,
        backend: Backend,
        cache: RowCache | None,
        caches_own: bool,
    ) -> None:
        """Rank r owns the rows from `bounds[r]` to `bounds[r + 1]`. `served` reads `own`."""
        assert own.rows is not None
        self._exchange, self._number, self._backend, self.cache = exchange, number, backend, cache
        self._own, self._served, self._served_on = own, served, served_on
        self._tail, self._dtype = own.rows.shape[1:], own.rows.dtype
        self._wire = exchange.wire(backend.device)
        self._bounds = torch.tensor(bounds, device=backend.device)
        self._begin, self._end = bounds[exchange.rank : exchange.rank + 2]
        self._position, self._caches_own = (-1, -1), caches_own
        self._cached = DirectStore(cache.rows, backend, "cache") if cache else None
        self._kept: torch.cuda.Event | None = None
        self.where = (
            f"{len(own.rows) / max(bounds[-1], 1):.0%} here ({served.where}), split over "
            f"{len(exchange.ranks)} ranks by {'NCCL' if self._wire.type == 'cuda' else 'gloo'}"
        )

    def announce(self, epoch: int, batch: int) -> None:
        self._position = epoch, batch

    def read(self, index: Tensor) -> Tensor:
        # Sorted ids come grouped by owner.
        ids, inverse = torch.unique(index.long(), return_inverse=True)
        found = self._backend.empty((len(ids), *self._tail), self._dtype)
        if (cache := self.cache) is None or self._cached is None:
            self._fetch(ids, found)
        else:
            if self._kept is not None:  # the last read may have been on another stream
                torch.cuda.current_stream(ids.device).wait_event(self._kept)
            lend(*cache.tensors)
            places = cache.places[ids]
            misses, hits = (mask.nonzero().squeeze(1) for mask in (places < 0, places >= 0))
            wanted, arrived = ids[misses], found[: len(misses)]
            asked = self._fetch(wanted, arrived)
            self._cached.read_into(found[len(misses) :], places[hits])
            if cache.keep(wanted, places[misses], arrived) and ids.is_cuda:
                self._kept = torch.cuda.current_stream(ids.device).record_event()
            cache.hits += len(hits)
            cache.reads += len(ids) - (0 if self._caches_own else asked[self._exchange.rank])
            moved = torch.empty_like(ids)
            moved[torch.cat([misses, hits])] = torch.arange(len(ids), device=ids.device)
            inverse = moved[inverse]
        return DirectStore(found, self._backend, self.where).read(inverse)

    def _fetch(self, ids: Tensor, out: Tensor) -> list[int]:
        """Fills `out` with the rows of sorted ids, and returns how many came from each rank."""
        exchange, wire = self._exchange, self._wire
        lend(self._bounds)
        asked = torch.searchsorted(ids, self._bounds).diff().tolist()
        turn = Turn(self._number, *self._position, wire.type == "cuda", not self._own.is_current())
        arrived = out
        if out.device != wire:
            arrived = torch.empty(out.shape, dtype=out.dtype, device="cpu", pin_memory=True)
        with exchange.meeting(turn, asked) as owed:
            requests = torch.empty(self._total(owed), dtype=torch.int64, device=wire)
            exchange.swap(turn, ids.to(wire), asked, requests, owed)
            rows = self._served.read(self._in_slice(requests).to(self._served_on))
            exchange.swap(turn, rows.to(wire), owed, arrived, asked)
        if arrived is not out:
            out.copy_(arrived, non_blocking=True)
        return asked

    def _total(self, owed: list[int]) -> int:
        for rank, count in zip(self._exchange.ranks, owed, strict=True):
            if not 0 <= count <= self._end - self._begin:
                raise self._garbled(f"rank {rank} asks for {count} distinct rows")
        return sum(owed)

    def _in_slice(self, ids: Tensor) -> Tensor:
        """The gather checks nothing, and these ids come from other processes."""
        for bound in torch.stack(torch.aminmax(ids)).tolist() if len(ids) else ():
            if not self._begin <= bound < self._end:
                raise self._garbled(f"a rank asks for row {bound}")
        return ids - self._begin

    def _garbled(self, request: str) -> RuntimeError:
        return RuntimeError(
            f"{request}, but rank {self._exchange.ranks[self._exchange.rank]} holds the rows "
            f"[{self._begin}, {self._end}). Check that all ranks run the same version of gpusample."
        )
