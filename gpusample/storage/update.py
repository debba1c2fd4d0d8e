"""Compares the shared copies of an attribute with it, and updates them in full or in some rows."""

import math
import weakref
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from gpusample.backends.protocol import Backend
from gpusample.core import tuning
from gpusample.storage.attributes import Attribute
from gpusample.storage.other_stores import SparseStore
from gpusample.storage.sharing import invalidate
from gpusample.storage.stores import DenseStore, RowCache, StagedStore, Store, as_bytes

_COMPARED = 2**24  # bytes at a time
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def invalidate_edited(
    attribute: Attribute,
    device: torch.device,
    ids: Tensor | None = None,
    current: Collection[object] = (),
) -> None:
    """Stop sharing the copies that differ from the value, in the given rows or in any.

    The copies in `current` are known to be equal, and are not compared.
    """
    known = {*map(id, current)}
    copies = [store for store in attribute.stores(device) if id(store) not in known]
    stale = [store for store in copies if not _holds(store, attribute.rows, ids)]
    if stale:
        invalidate(lambda copy: copy in stale)


class RowUpdate:
    """The device's copy or cache for an attribute, made from an earlier one and some rows.

    A copy that anybody still holds is never written to: it is copied again, on the device.
    """

    def __init__(self, attribute: Attribute, store: Store, before: Tensor, ids: Tensor) -> None:
        """Plan the update of `store`, which has the rows `before`. `ids` may have been edited."""
        assert attribute.rows is not None
        self._attribute, self._rows, self._holder = attribute, attribute.rows, weakref.ref(store)
        self._ids = torch.cat([ids, *_other_rows(before, attribute.rows)]).unique()
        self._where, self._cache = store.where, store.cache
        self._copy = store.cache.rows if store.cache else _dense(store)

    @staticmethod
    def suits(attribute: Attribute, store: Store, before: Tensor, device: torch.device) -> bool:
        """Return whether the store keeps rows on the device, of the attribute's present kind."""
        rows = attribute.rows
        if rows is None or not (before.numel() and attribute.size(device)):
            return False
        same_kind = (rows.dtype, rows.shape[1:]) == (before.dtype, before.shape[1:])
        on_device = store.cache or (isinstance(store, DenseStore) and not store.job.uva)
        copied = store.cache or not _same_memory(_dense(store), before)
        return bool(same_kind and len(rows) >= len(before) and on_device and copied)

    def apply(self, backend: Backend, progress: bool | None) -> Store:
        """Write the rows, and share the result as the attribute's store."""
        copy, cache, rows, ids = self._copy, self._cache, self._rows, self._ids
        held = self._holder() is not None  # asked first: a holder may queue a read during the wait
        if copy.is_cuda:  # other streams may still be reading it
            torch.cuda.synchronize(copy.device)
        size, slots = len(copy if cache else rows), ids
        if held or size > len(copy):
            copy = backend.empty((size, *copy.shape[1:]), copy.dtype)
            copy[: len(self._copy)] = self._copy
        if cache:
            cache = cache.over(copy, len(rows))
            ids, slots = _cached(cache, ids)
        for own, places in _pieces(rows, ids, slots):
            values = _row_words(_rows_at(rows, own)).view(torch.uint8).to(copy.device)
            as_bytes(copy)[places.to(copy.device)] = values
        if copy.is_cuda:
            torch.cuda.current_stream(copy.device).synchronize()
        if cache:
            return self._attribute.on_host(backend, len(copy), cache, progress)
        return self._attribute.adopt(DenseStore(copy, backend, self._where), backend.device)


def same_bits(one: Tensor, other: Tensor) -> bool:
    """Return whether two dense tensors hold the same bits, NaNs included.

    `other` is compared on `one`'s device.
    """
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    if not one.numel() or _same_memory(one, other):
        return True
    step = max(1, _COMPARED // (one.numel() // len(one) * one.itemsize))
    pieces = zip(one.split(step), other.split(step), strict=True)
    return all(torch.equal(_row_words(a), _row_words(b.to(a.device))) for a, b in pieces)


def _same_memory(one: Tensor, other: Tensor) -> bool:
    """Return whether the rows that both tensors have are the same bytes, read the same way."""
    first, second = (
        (t.device, t.data_ptr(), t.stride(), t.is_conj(), t.is_neg()) for t in (one, other)
    )
    return first == second


def _row_words(rows: Tensor) -> Tensor:
    """Return rows, at least one, as a matrix of the widest integers that divide them."""
    plain = rows.resolve_conj().resolve_neg().contiguous().view(-1)
    flat = plain.as_strided(plain.shape, (1,)).view(torch.uint8)  # one entry may have any stride
    width = math.gcd(8, len(flat) // len(rows), flat.data_ptr(), flat.storage_offset())
    return flat.view(_WORDS[width]).view(len(rows), -1)


def _rows_at(rows: Tensor, ids: Tensor) -> Tensor:
    """Return `rows[ids]`, also for dtypes that torch cannot index, such as uint32 on a GPU."""
    if rows.is_complex() or rows.is_neg():
        return rows[ids]
    return rows.detach().view(_WORDS[rows.itemsize])[ids].view(rows.dtype)


def _dense(store: Store) -> Tensor:
    """Return all of a dense attribute's rows, where its store reads them."""
    rows = store.rows if isinstance(store, StagedStore) else store
    assert isinstance(rows, DenseStore)
    return rows.tensor


def _holds(store: Store, rows: Tensor | None, ids: Tensor | None) -> bool:
    if rows is None:  # but for sparse ones, these are read where they lie
        return not isinstance(store, SparseStore) or store.is_current()
    whole = _dense(store)
    if ids is None or _same_memory(whole, rows):
        holds = same_bits(whole, rows)
    else:
        holds = _match(whole, rows, ids, ids)
    if holds and store.cache:
        return _match(store.cache.rows, rows, *_cached(store.cache, ids))
    return holds


def _match(copy: Tensor, rows: Tensor, ids: Tensor, slots: Tensor) -> bool:
    """Return whether `copy[slots]` is `rows[ids]`."""
    return all(
        same_bits(_rows_at(copy, places.to(copy.device)), _rows_at(rows, own))
        for own, places in _pieces(rows, ids, slots)
    )


def _cached(cache: RowCache, ids: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return which of `ids`, or of all nodes, are in a cache, and their rows in it."""
    places = (cache.places if ids is None else cache.places[ids.to(cache.places.device)]).cpu()
    found = (places >= 0).nonzero().view(-1)
    return found if ids is None else ids[found], places[found].long()


def _step(rows: Tensor) -> int:
    return max(1, tuning.CHUNK_BYTES // max(1, rows[:1].numel() * rows.itemsize))


def _pieces(rows: Tensor, ids: Tensor, slots: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield some ids at a time, on the device of `rows`, with their slots."""
    step = _step(rows)
    for begin in range(0, len(ids), step):
        yield ids[begin : begin + step].to(rows.device), slots[begin : begin + step]


def _other_rows(before: Tensor, rows: Tensor) -> Iterator[Tensor]:
    """Yield the rows that a value has gained, and those that differ from the value it replaces."""
    yield torch.arange(len(before), len(rows), device="cpu")
    if _same_memory(before, rows):
        return
    for begin in range(0, len(before), _step(rows)):
        old = before[begin : begin + _step(rows)]
        new = rows[begin : begin + len(old)].to(old.device)
        words = [_row_words(piece) for piece in (old, new)]
        if words[0].dtype != words[1].dtype:
            words = [piece.view(torch.uint8) for piece in words]
        yield (words[0] != words[1]).any(1).nonzero().view(-1).cpu() + begin
