"""Tensors as `.npy` files: their headers, their mappings and their checksums."""

import functools
import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Literal, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from gpusample.core import tuning
from gpusample.io.arrays import map_copy_on_write
from gpusample.storage.host import from_numpy

_UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ALIGNMENT = 64
_LENGTH_DIGITS = 21  # characters reserved in a header for the length of the first axis
BLOCK_BYTES = 2**24  # each has its own checksum, so threads can share a file
_CACHED_BYTES = 2**19  # what one pass leaves in the cache for the next
_LANES = 2048  # even, so that the two columns of an array of pairs stay apart


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def _stored_dtypes(dtype: torch.dtype) -> tuple[torch.dtype, np.dtype]:
    """Return the torch and NumPy dtypes in which `dtype` is stored.

    A dtype that NumPy lacks, such as bfloat16, is stored as the unsigned integer of its width.
    """
    try:
        return dtype, torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    except TypeError:
        return _stored_dtypes(_UNSIGNED[dtype.itemsize])


def header(dtype: torch.dtype, shape: Sequence[int]) -> bytes:
    """Return an `.npy` header of version 1.0.

    Its size does not depend on `shape[0]`, so it can be written after the rows. `load` compares
    stored headers with this one byte for byte, so it must never change. NumPy's own writer cannot
    be used: it adds 64 spaces to a header that is already aligned.
    """
    fields = (
        f"'descr': '{_stored_dtypes(dtype)[1].str}', 'fortran_order': False, 'shape': {(*shape,)}"
    )
    text = f"{{{fields}, }}"
    if shape:
        text += " " * (_LENGTH_DIGITS - len(str(shape[0])))
    magic = np.lib.format.magic(1, 0)
    size = len(magic) + 2 + len(text) + 1  # with the length field and the line end
    text += " " * (-size % _ALIGNMENT) + "\n"
    return magic + len(text).to_bytes(2, "little") + text.encode()


def file_size(dtype: torch.dtype, shape: Sequence[int]) -> int:
    """Return the size in bytes of an `.npy` file, with its header."""
    return len(header(dtype, shape)) + math.prod(shape) * dtype.itemsize


def mapped(
    file: IO[bytes],
    dtype: torch.dtype,
    shape: Sequence[int],
    writes: Literal["never", "private", "shared"],
) -> Tensor:
    """Memory-map an `.npy` file of the right size. Private writes go to a copy of their page."""
    if writes == "private":
        pages = map_copy_on_write(file)
    else:
        access = mmap.ACCESS_READ if writes == "never" else mmap.ACCESS_WRITE
        pages = mmap.mmap(file.fileno(), 0, access=access)
    array = np.ndarray(shape, _stored_dtypes(dtype)[1], pages, len(header(dtype, shape)))
    return from_numpy(array).view(dtype)


def raw_bytes(tensor: Tensor) -> np.ndarray:
    """Return a tensor's bytes in row-major order. A contiguous host tensor is not copied."""
    plain = tensor.cpu().resolve_conj().resolve_neg()
    return np.ravel(plain.view(_stored_dtypes(plain.dtype)[0]).numpy()).view(np.uint8)


def blocks(rows: Tensor, picks: Tensor | None = None, step: int = 0) -> Iterator[Tensor]:
    """Yield `rows`, or `rows[picks]`, in blocks of `step` rows or of a default size."""
    rows = torch.atleast_1d(rows)
    row_bytes = max(1, math.prod(rows.shape[1:]) * rows.itemsize)
    step = step or max(1, tuning.CHUNK_BYTES // 4 // row_bytes)
    if picks is None:
        yield from (rows[begin : begin + step] for begin in range(0, len(rows), step))
        return
    # torch cannot index every dtype, so index the same bits as integers.
    bits = rows if rows.is_complex() else rows.view(_SIGNED[rows.itemsize])
    for begin in range(0, len(picks), step):
        yield bits[picks[begin : begin + step]].view(rows.dtype)


class ChecksumBlock(NamedTuple):
    """A stretch of an array that has one checksum."""

    content: np.ndarray  # bytes
    id_bytes: int = 0  # the width of its ids, if it holds any


class ScanResult(NamedTuple):
    """The checksum of one block, and its largest ids."""

    checksum: str
    largest: tuple[int, int]  # the largest unsigned id at even and at odd positions, or -1


def scan(blocks: Sequence[ChecksumBlock], advance: Callable[[int], object]) -> list[ScanResult]:
    """Checksum each block and find its largest ids. `advance` is told the bytes of each."""
    large = sum(len(block.content) for block in blocks) > BLOCK_BYTES
    pool = ThreadPoolExecutor(tuning.cpu_threads(), "gpusample")
    try:
        results = []
        scanned = pool.map(_scan, blocks) if large else map(_scan, blocks)
        for block, result in zip(blocks, scanned, strict=True):
            results.append(result)
            advance(len(block.content))
        return results
    finally:
        pool.shutdown(cancel_futures=True)


def _scan(block: ChecksumBlock) -> ScanResult:
    digest, even, odd = xxhash.xxh3_64(), -1, -1
    for begin in range(0, len(block.content), _CACHED_BYTES):
        part = block.content[begin : begin + _CACHED_BYTES]
        digest.update(part.data)
        if block.id_bytes:
            # A negative id is a huge unsigned one, so the maximum checks both bounds.
            ids = part.view(f"u{block.id_bytes}")
            if len(ids) % _LANES == 0:  # a strided maximum would not be vectorized
                ids = ids.reshape(-1, _LANES).max(axis=0)
            even = max(even, int(ids[0::2].max()))
            odd = max(odd, int(ids[1::2].max())) if len(ids) > 1 else odd
    return ScanResult(digest.hexdigest(), (even, odd))
