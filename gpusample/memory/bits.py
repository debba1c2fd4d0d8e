"""Compares and indexes tensors by their bytes, whatever their dtype."""

import math

import torch
from torch import Tensor

_COMPARED = 2**24  # bytes at a time
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def same_bits(one: Tensor, other: Tensor) -> bool:
    """Whether two dense tensors hold the same, NaNs included. `other` goes to `one`'s device."""
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    if not one.numel() or same_memory(one, other):
        return True
    step = max(1, _COMPARED // (one.numel() // len(one) * one.itemsize))
    pieces = zip(one.split(step), other.split(step), strict=True)
    return all(torch.equal(row_words(a), row_words(b.to(a.device))) for a, b in pieces)


def same_memory(one: Tensor, other: Tensor) -> bool:
    """Whether the rows that both tensors have are the same bytes, read in the same way."""
    first, second = (
        (t.device, t.data_ptr(), t.stride(), t.is_conj(), t.is_neg()) for t in (one, other)
    )
    return first == second


def row_words(rows: Tensor) -> Tensor:
    """Rows, at least one, as a matrix of the widest integers that divide them."""
    plain = rows.resolve_conj().resolve_neg().contiguous().view(-1)
    flat = plain.as_strided(plain.shape, (1,)).view(torch.uint8)  # one entry may have any stride
    width = math.gcd(8, len(flat) // len(rows), flat.data_ptr(), flat.storage_offset())
    return flat.view(_WORDS[width]).view(len(rows), -1)


def rows_at(rows: Tensor, ids: Tensor) -> Tensor:
    """`rows[ids]`, also for types that torch cannot index, such as wide unsigned ones on a GPU."""
    if rows.is_complex() or rows.is_neg():
        return rows[ids]
    return rows.detach().view(_WORDS[rows.itemsize])[ids].view(rows.dtype)
