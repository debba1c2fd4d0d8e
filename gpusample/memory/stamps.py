"""Stamps, which tell whether an array of the user's is still the one that was read before."""

import hashlib
import math
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from gpusample.memory import host

_GLIMPSED = 4096  # entries
_WIDTH = 1021  # a prime, so that it is no multiple of a period in the data
_CHUNK = 256 * _WIDTH  # stays in the cache between its two sums
_BLOCK = 4 * _CHUNK  # entries to one of an array's `checksums`
_COMPARED = 2**24  # bytes at a time
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def stamp(value: object, parts: Sequence[Tensor] = ()) -> Hashable:
    """A key that changes if `value` is replaced or edited, valid while it lives.

    Where torch counts the edits, that takes constant time, with a glimpse of the entries for edits
    that go round torch. Nothing counts those of a NumPy array, a list or an inference tensor, and
    optimizers go round the count, so such values are read in full. A value that is no dense array
    is known by the `parts` that were read from it; without any, its stamp equals no other.
    """
    place: Hashable
    if value is None:
        return None
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.itemsize in _WORDS:
        arrays = (array for array in (value, value.base) if isinstance(array, np.ndarray))
        counted = not any(array.flags.writeable for array in arrays)
        place, parts = id(value), [host.from_numpy(value)]
    elif isinstance(value, Tensor) and _is_dense(value):
        counted = not (value.is_inference() or value.requires_grad)
        parts = [value.as_tensor() if hasattr(value, "as_tensor") else value]  # PyG's EdgeIndex
        owner = value if value._base is None else value._base  # each slicing makes a new view
        place = id(owner), counted and value._version, parts[0].data_ptr(), value.stride()
    elif parts:
        counted = not (isinstance(value, list | tuple) or parts[0].is_inference())
        place = id(value), counted and getattr(value, "_version", None)
    else:
        return object()
    digest = _glimpse if counted else _checksum
    return place, *((part.dtype, part.shape, digest(_words(part))) for part in parts)


def checksums(line: Tensor, known: tuple[bytes, ...] = ()) -> tuple[bytes, ...]:
    """Those of a vector's blocks, read in full. `known` are those of any of its beginnings."""
    whole, kind = known[:-1], str(line.dtype).encode()
    blocks = _words(line)[len(whole) * _BLOCK :].split(_BLOCK)
    return *whole, *(kind + _checksum(block) for block in blocks)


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
    return _words(rows)[ids].view(rows.dtype)


def _words(part: Tensor) -> Tensor:
    return part.detach().resolve_neg().view(_WORDS[part.itemsize])


def _is_dense(value: Tensor) -> bool:
    odd = value.is_nested or value.is_quantized or value.is_meta or value.is_complex()
    return value.layout == torch.strided and not odd


def _glimpse(words: Tensor) -> bytes:
    if not words.numel():
        return b""
    words = torch.atleast_1d(words)
    step = math.ceil(max(words.shape) / _GLIMPSED)
    return _digest([words[tuple(slice(None, None, step if n > 2 else 1) for n in words.shape)]])


def _checksum(words: Tensor) -> bytes:
    """Of the sums of rows and of columns, once it is folded: any edit or swap changes one."""
    sums = []
    for line in words if words.shape[:-1] == (2,) else [words.reshape(-1)]:
        whole = len(line) - len(line) % _WIDTH
        sums.append(line[whole:])
        for chunk in line[:whole].split(_CHUNK):
            sums += (chunk.reshape(-1, _WIDTH).sum(axis, dtype=words.dtype) for axis in (0, 1))
    return _digest(sums)


def _digest(parts: list[Tensor]) -> bytes:
    """`cat` copies, so NumPy never sees the user's storage, which it would stop from growing."""
    return hashlib.sha256(torch.cat(parts).cpu().numpy().tobytes()).digest()
