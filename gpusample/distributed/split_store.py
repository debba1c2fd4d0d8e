"""The store that reads a split attribute: from its cache, and the rest from the rows' owners."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gpusample.backends.protocol import Backend
from gpusample.distributed.exchange import Exchange, Turn
from gpusample.features.attributes import Attribute
from gpusample.features.stores import DirectStore, Store, as_bytes, lend

if TYPE_CHECKING:
    from gpusample.distributed.split import SplitFeatures

_CPU = torch.device("cpu")


class FillingCache:
    """Like `HotRows`, but a row is kept when it first arrives, so set-up needs no other rank.

    `places` has a node's row in the cache; -1 if it gets none; and -2 - row until it has arrived.
    """

    def __init__(
        self, whole: "SplitFeatures", heat: Tensor, at_hand: range, count: int, backend: Backend
    ) -> None:
        heat[at_hand.start : at_hand.stop] = -1
        places = torch.full((len(heat),), -1, dtype=torch.int32, device=_CPU)
        ids = heat.topk(count, sorted=False).indices
        places[ids] = -2 - torch.arange(count, dtype=torch.int32, device=_CPU)
        self.places = places.to(backend.device)
        self.rows = backend.empty((count, *whole.shape[1:]), whole.dtype)
        self.store = DirectStore(self.rows, backend, "cache")
        self.holds_own = not at_hand
        self.hits = self.reads = 0
        self._awaited = count
        self._written: torch.cuda.Event | None = None

    def look_up(self, ids: Tensor) -> Tensor:
        if self._written is not None:  # the last read may have been on another stream
            torch.cuda.current_stream(ids.device).wait_event(self._written)
        lend(self.places, self.rows)
        return self.places[ids]

    def keep(self, ids: Tensor, places: Tensor, rows: Tensor) -> None:
        """Takes in the hot ones among distinct rows that have just arrived."""
        if not self._awaited or not len(new := (places < -1).nonzero().squeeze(1)):
            return
        slots = -2 - places[new]
        as_bytes(self.rows)[slots] = as_bytes(rows)[new]
        self.places[ids[new]] = slots
        self._awaited -= len(new)
        if ids.is_cuda:
            self._written = torch.cuda.current_stream(ids.device).record_event()

    def hit_rate(self) -> float | None:
        """Among each batch's distinct rows, short of those that the slice has at hand."""
        return self.hits / self.reads if self.reads else None


class SplitStore(Store):
    def __init__(
        self,
        exchange: Exchange,
        number: int,
        bounds: list[int],
        own: Attribute,
        served: Store,
        served_on: torch.device,
        backend: Backend,
        hot: FillingCache | None,
    ) -> None:
        """Rank r owns the rows from `bounds[r]` to `bounds[r + 1]`. `served` reads `own`."""
        assert own.rows is not None
        self._exchange, self._number, self._backend, self.hot = exchange, number, backend, hot
        self._own, self._served, self._served_on = own, served, served_on
        self._tail, self._dtype = own.rows.shape[1:], own.rows.dtype
        self._wire = exchange.wire(backend.device)
        self._bounds = torch.tensor(bounds, device=backend.device)
        self._begin, self._end = bounds[exchange.rank : exchange.rank + 2]
        self._position = -1, -1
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
        if (hot := self.hot) is None:
            self._fetch(ids, found)
        else:
            places = hot.look_up(ids)
            misses, hits = (mask.nonzero().squeeze(1) for mask in (places < 0, places >= 0))
            wanted, arrived = ids[misses], found[: len(misses)]
            asked = self._fetch(wanted, arrived)
            hot.store.read_into(found[len(misses) :], places[hits])
            hot.keep(wanted, places[misses], arrived)
            hot.hits += len(hits)
            hot.reads += len(ids) - (0 if hot.holds_own else asked[self._exchange.rank])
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
        arrived = out if out.device == wire else self._staging(out)
        with exchange.meeting(turn, asked) as owed:
            requests = torch.empty(self._total(owed), dtype=torch.int64, device=wire)
            exchange.swap(turn, ids.to(wire), asked, requests, owed)
            rows = self._served.read(self._in_slice(requests).to(self._served_on))
            exchange.swap(turn, rows.to(wire), owed, arrived, asked)
        if arrived is not out:
            out.copy_(arrived, non_blocking=True)
        return asked

    @staticmethod
    def _staging(like: Tensor) -> Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device=_CPU, pin_memory=True)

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
