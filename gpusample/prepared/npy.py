"""Tensors as `.npy` files: their headers, their types and their mappings."""

import functools
import math
import mmap
import platform
import sys
from collections.abc import Iterator, Sequence
from typing import IO, Literal

import numpy as np
import torch
from torch import Tensor

from gpusample.core import tuning
from gpusample.memory.host import from_numpy

_UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ALIGNMENT = 64
_LENGTH_DIGITS = 21
# Without it, Linux refuses a private mapping larger than RAM. Python names it from 3.13 on.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x40 if "ppc" in platform.machine() else 0x4000)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def _carrier(dtype: torch.dtype) -> tuple[torch.dtype, np.dtype]:
    """The type itself or, if NumPy lacks it (bfloat16), the unsigned integer of its width."""
    try:
        return dtype, torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    except TypeError:
        return _carrier(_UNSIGNED[dtype.itemsize])


def header(dtype: torch.dtype, shape: Sequence[int]) -> bytes:
    """A version 1.0 header. Its size does not depend on `shape[0]`, so it can be written last."""
    fields = f"'descr': '{_carrier(dtype)[1].str}', 'fortran_order': False, 'shape': {(*shape,)}"
    text = f"{{{fields}, }}" + " " * (_LENGTH_DIGITS - len(str(shape[0])) if shape else 0)
    text += " " * (-(len(text) + 11) % _ALIGNMENT) + "\n"
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text.encode()


def file_size(dtype: torch.dtype, shape: Sequence[int]) -> int:
    return len(header(dtype, shape)) + math.prod(shape) * dtype.itemsize


def mapped(
    file: IO[bytes],
    dtype: torch.dtype,
    shape: Sequence[int],
    writes: Literal["never", "private", "shared"],
) -> Tensor:
    """A tensor over a file of the right size. Private writes go to a copy of their page."""
    if writes == "private" and sys.platform == "linux":
        pages = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    else:
        access = {"never": mmap.ACCESS_READ, "private": mmap.ACCESS_COPY}
        pages = mmap.mmap(file.fileno(), 0, access=access.get(writes, mmap.ACCESS_WRITE))
    array = np.ndarray(shape, _carrier(dtype)[1], pages, len(header(dtype, shape)))
    return from_numpy(array).view(dtype)


def raw_bytes(tensor: Tensor) -> np.ndarray:
    """A tensor's bytes in row-major order, without a copy if they lie so on the host."""
    plain = tensor.cpu().resolve_conj().resolve_neg()
    return np.ravel(plain.view(_carrier(plain.dtype)[0]).numpy()).view(np.uint8)


def blocks(rows: Tensor, picks: Tensor | None = None, step: int = 0) -> Iterator[Tensor]:
    """`rows`, or `rows[picks]`, a part at a time."""
    rows = torch.atleast_1d(rows)
    row_bytes = max(1, math.prod(rows.shape[1:]) * rows.itemsize)
    step = step or max(1, tuning.CHUNK_BYTES // 4 // row_bytes)
    if picks is None:
        yield from (rows[begin : begin + step] for begin in range(0, len(rows), step))
        return
    # torch cannot index every type, but bits are bits.
    bits = rows if rows.is_complex() else rows.view(_SIGNED[rows.itemsize])
    for begin in range(0, len(picks), step):
        yield bits[picks[begin : begin + step]].view(rows.dtype)
