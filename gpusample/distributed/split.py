"""A node attribute of which each rank holds a slice, and the store that reads it."""

import contextlib
import itertools
import math
from collections.abc import Callable
from datetime import timedelta
from numbers import Integral
from typing import NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from gpusample.backends.protocol import Backend
from gpusample.backends.select import backend_for
from gpusample.distributed.exchange import exchange_for, is_usable, nccl_keeps_order, timeout_of
from gpusample.distributed.fetch import EarlyFetch, Fetch, Share
from gpusample.storage.attributes import Attribute, dense_view
from gpusample.storage.stores import FetchedStore, Place, RowCache, Store, StoreMaker

_SLICES_PER_CACHE = 4  # by default, the cache adds a quarter to what the average rank holds


class _SplitStore(FetchedStore):
    """A split attribute on one rank. Its cache keeps rows as they arrive, so needs no set-up.

    Ranks meet for every batch, also if its rows have come ahead. There they learn whether any still
    needs this batch's rows, and whether any wants the next one's; all then serve, whatever they
    need themselves. So an exchange under way never waits for what a rank's program does next, and
    a rank can drop what it has fetched without telling the others.

    The hit rate is that of each batch's distinct rows, short of those that the slice has at hand.
    """

    def __init__(self, share: Share, can_fetch_ahead: bool) -> None:
        self._share, self._can_fetch_ahead, self.cache = share, can_fetch_ahead, share.cache
        self.where = (
            f"{(share.end - share.begin) / max(share.bounds[-1], 1):.0%} here "
            f"({share.served.where}), split over {len(share.exchange.ranks)} ranks by "
            f"{'NCCL' if share.wire.type == 'cuda' else 'gloo'}"
        )

    def take(
        self,
        index: Tensor,
        place: Place,
        future: EarlyFetch | None = None,
        coming: Tensor | None = None,
    ) -> tuple[Tensor, EarlyFetch | None]:
        share, exchange, (epoch, batch) = self._share, self._share.exchange, place
        with exchange.idle():
            rows = future.rows() if future else None
            wants_next = self._can_fetch_ahead and coming is not None
            turn = share.turn(*place)._replace(lacks=rows is None, wants_next=wants_next)
            fetch = Fetch(share, turn, index if rows is None else None)
            with exchange.in_step():
                owed, turns = exchange.meet(turn, fetch.asked)
                if any(other.lacks for other in turns):
                    fetch.request(owed)
                    fetch.serve()
                    fetch.send()
            if rows is None:
                rows = fetch.assemble()
        if not any(other.wants_next for other in turns):
            return rows, None
        return rows, EarlyFetch(share, share.turn(epoch, batch + 1, ahead=True), coming)


class _Offer(NamedTuple):
    """What a rank tells the others at construction."""

    problem: Exception | None
    rows: int = 0
    terms: str = ""  # which have to be the same everywhere
    has_exchange: bool = False
    nccl_keeps_order: bool = False


class SplitFeatures(StoreMaker):
    """A node attribute that is split over the ranks of `torch.distributed`.

    The whole attribute is the ranks' slices, concatenated in rank order. Batches are the same as
    with the whole, but their rows arrive by all-to-all, so all ranks must iterate in step. The next
    batch's rows are fetched while this one is in use, unless the loader has `prefetch=0`. Over
    NCCL, that is safe and is done only if all ranks are started with NCCL_LAUNCH_ORDER_IMPLICIT=1.

        data.x = SplitFeatures(x.tensor_split(world_size)[rank].to(device))
        loader = GPUNeighborLoader(data, [15, 10, 5], batch_size=1024, shard=True)

    Making one is a collective call. It has the `shape` and `dtype` of the whole.

    Args:
        rows: This rank's slice, of any length: a tensor on the host or the GPU, or a NumPy array,
            which may be memory-mapped. It stays where it is, and must not be edited afterwards.
        cache_rows: How many rows of the nodes with most outgoing edges to keep on the loader's
            device, once they have arrived. None is a quarter of the average slice; 0 is off.
        group: The ranks that share the attribute. None is all of them.
        timeout: How long a read waits for the other ranks. None takes the timeout of `group`.
    """

    def __init__(
        self,
        rows: Tensor | np.ndarray,
        *,
        cache_rows: int | None = None,
        group: "dist.ProcessGroup | None" = None,
        timeout: timedelta | None = None,
    ) -> None:
        group = _read_group(group)
        timeout = timeout_of(group) if timeout is None else timeout
        try:
            view = _checked(rows, cache_rows, timeout)
            terms = f"{view.dtype} rows of shape {list(view.shape[1:])} and timeout {timeout}"
            offer = _Offer(None, len(view), terms, is_usable(group, timeout), nccl_keeps_order())
        except (TypeError, ValueError) as error:
            offer = _Offer(error)  # to be raised on all ranks, or the rest would wait
        # NCCL exchanges objects on the current GPU, which is GPU 0 on all ranks unless they set it.
        on_gpu = isinstance(rows, Tensor) and rows.is_cuda
        with torch.cuda.device(rows.device) if on_gpu else contextlib.nullcontext():
            offers = _agreed(offer, group)

        self._exchange = exchange_for(group, timeout, all(o.has_exchange for o in offers))
        self._nccl_keeps_order = all(offer.nccl_keeps_order for offer in offers)
        self._number = next(self._exchange.attributes)
        self._slice = Attribute.of("the slice", rows)
        self._home = view.device
        self._bounds = [0, *itertools.accumulate(offer.rows for offer in offers)]
        self.shape = torch.Size((self._bounds[-1], *view.shape[1:]))
        self.dtype, self.itemsize = view.dtype, view.itemsize
        default = self.shape[0] // (len(offers) * _SLICES_PER_CACHE)
        self._cache_rows = default if cache_rows is None else int(cache_rows)

    def __repr__(self) -> str:
        return f"SplitFeatures({list(self.shape)}, ranks={len(self._exchange.ranks)})"

    def __deepcopy__(self, memo: dict[int, object]) -> "SplitFeatures":
        return self  # it never changes

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "SplitFeatures belongs to a running process group, so it cannot be pickled. Make it "
            "in each rank's own process."
        )

    def device_bytes(self, device: torch.device) -> int:
        """Return the bytes that the slice and its cache take on a device.

        :meta private:
        """
        cached = self._cached(device)
        row_bytes = math.prod(self.shape[1:]) * self.itemsize
        cache = cached * row_bytes + 4 * self.shape[0] if cached else 0
        return cache + (self._slice.size(device) if self._home.type == "cuda" else 0)

    def can_fetch_ahead(self, device: torch.device) -> bool:
        """Return whether a transfer to a device may overlap the training step.

        :meta private:
        """
        return self._nccl_keeps_order or self._exchange.wire(device).type != "cuda"

    def open(self, backend: Backend, hotness: Callable[[], Tensor]) -> Store:
        """Return the store from which a loader on this back end reads the rows.

        :meta private:
        """
        device, wire = backend.device, self._exchange.wire(backend.device)
        if self._home.type == "cuda":
            served, served_on = self._slice.on_device(backend, None), device
        elif wire.type == "cuda":
            served, served_on = self._slice.on_host(backend, 0, hotness, None), device
        else:
            served, served_on = self._slice.on_device(backend_for(wire), None), wire
        cache, at_hand = None, self._at_hand(device)
        count = self._cached(device)
        if count:
            wanted = hotness()
            wanted[at_hand.start : at_hand.stop] = -1
            cache = RowCache(wanted, count, tuple(self.shape[1:]), self.dtype, backend)
        slices = self._exchange, self._number, self._bounds, self._slice
        share = Share(*slices, served, served_on, backend, cache, not at_hand)
        return _SplitStore(share, self.can_fetch_ahead(device))

    def _at_hand(self, device: torch.device) -> range:
        """Return the rows that a cache on `device` would bring no closer."""
        across_pcie = device.type == "cuda" and self._home.type == "cpu"
        rank = self._exchange.rank
        return range(0) if across_pcie else range(*self._bounds[rank : rank + 2])

    def _cached(self, device: torch.device) -> int:
        wanted = min(self._cache_rows, self.shape[0] - len(self._at_hand(device)), 2**31 - 2)
        return wanted if math.prod(self.shape) else 0


def _read_group(group: object) -> "dist.ProcessGroup":
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "SplitFeatures needs a process group: call torch.distributed.init_process_group first"
        )
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group that this rank is in, not {group!r}")
    return group


def _checked(rows: object, cache_rows: object, timeout: object) -> Tensor:
    if getattr(rows, "requires_grad", False):
        raise ValueError("rows requires a gradient, which cannot flow between ranks: detach it")
    view = dense_view(rows)
    if view is None or view.device.type not in ("cpu", "cuda"):
        raise TypeError(
            "rows must be a dense tensor on the CPU or a GPU, or a NumPy array of numbers, but "
            f"this {type(rows).__name__} is not"
        )
    if not view.dim():
        raise ValueError("rows must have one row per node of the slice, but it is a scalar")
    if cache_rows is not None:
        if isinstance(cache_rows, bool) or not isinstance(cache_rows, Integral):
            raise TypeError(f"cache_rows must be a number of rows or None, not {cache_rows!r}")
        if int(cache_rows) < 0:
            raise ValueError(f"cache_rows must be 0 or more, not {cache_rows}")
    if not isinstance(timeout, timedelta):
        raise TypeError(f"timeout must be a datetime.timedelta or None, not {timeout!r}")
    if timeout < timedelta(milliseconds=1):
        raise ValueError(f"timeout must be positive, not {timeout.total_seconds():g} s")
    return view


def _agreed(offer: _Offer, group: "dist.ProcessGroup") -> list[_Offer]:
    """Return every rank's offer. If any is wrong, all ranks raise the same error."""
    ranks, offers = dist.get_process_group_ranks(group), [offer] * group.size()
    if ranks != sorted(ranks):
        raise ValueError(f"group must list its ranks in rising order, not as {ranks}")
    dist.all_gather_object(offers, offer, group)
    for rank, other in zip(ranks, offers, strict=True):
        if other.problem is not None:
            raise type(other.problem)(f"SplitFeatures on rank {rank}: {other.problem}")
        if other.terms != offers[0].terms:
            raise ValueError(
                f"SplitFeatures has {offers[0].terms} on rank {ranks[0]}, but {other.terms} on "
                f"rank {rank}. These must be the same on all ranks, also for an empty slice."
            )
    return offers
