"""Notices that an array has changed, by a cheap check or by a hash of all of it.

torch counts the edits that go through a tensor, but not those through NumPy, `.data`, a fused
optimizer or an inference tensor. So a `Watch` also compares a sample of the bytes, which is cheap
enough for every batch. Whatever is newly built or called goes by `content_hash`. A tensor of a
batch is marked instead, so that `is_as_sampled` can tell whether torch has edited it since.
"""

import ctypes
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from gpusample.core import tuning

_WATCHED_WHOLE = 2**15  # bytes; of a larger array, a watch compares evenly spaced windows
_WINDOWS, _WINDOW_BYTES = 256, 64
_BLOCK = 2**20  # entries that one of an array's hashes covers
_THREADED_BLOCKS = 4
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_ODD = 0x2545F4914F6CDD1D
_SPARSE_ARRAYS = {
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys(
        (torch.sparse_csr, torch.sparse_bsr), ("crow_indices", "col_indices", "values")
    ),
    **dict.fromkeys(
        (torch.sparse_csc, torch.sparse_bsc), ("ccol_indices", "row_indices", "values")
    ),
}
Hashes = tuple[bytes, ...]
_MARK_ATTRIBUTE = "_gpusample_mark"


def edit_count(value: object) -> int | None:
    """Return how often torch has edited a value in place, or None if it keeps no count."""
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None


def identity(value: object) -> Hashable:
    """Return a key that changes if a value is replaced or torch edits it, valid while it lives."""
    if not isinstance(value, Tensor):
        return id(value)
    count = None if value.requires_grad else edit_count(value)  # such a value is never copied
    plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return id(value), count, value.requires_grad, value.data_ptr() if plain else value.shape


def arrays_of(value: Any) -> list[Tensor | np.ndarray]:
    """Return the dense arrays that hold a value's numbers: none, if it is of another kind."""
    if isinstance(value, np.ndarray):
        return [] if value.dtype.hasobject else [value]
    if hasattr(value, "sparse_sizes"):  # torch-sparse's matrix
        return [array for array in value.csr() if array is not None]
    if not isinstance(value, Tensor) or value.is_nested or value.is_quantized or value.is_meta:
        return []
    if value.layout != torch.strided:
        return [getattr(value.detach(), array)() for array in _SPARSE_ARRAYS.get(value.layout, ())]
    return [value.as_tensor() if hasattr(value, "as_tensor") else value]  # PyG's EdgeIndex


class Watch:
    """Tells whether a value has been edited in place since the watch was made.

    It misses only an edit that torch does not count and that changes few entries of a large array.
    The bytes of a GPU's array are compared only with `wait`, since the host has to wait for them.
    """

    def __init__(self, value: object, wait: bool = False) -> None:
        self.value, arrays = value, arrays_of(value)
        self._tensors = [array for array in arrays if isinstance(array, Tensor)]
        counted: dict[int, Any] = {id(item): item for item in (value, *arrays)}
        self._counted = [item for item in counted.values() if edit_count(item) is not None]
        visible = [array for array in arrays if wait or not getattr(array, "is_cuda", False)]
        self._samples = [_sample(array) for array in visible]
        self._places, self._bytes = self._find(), self._read()

    @property
    def version(self) -> Hashable:
        """A key that is equal for two watches of one value, unless it was edited between them."""
        return id(self.value), *self._places, *self._bytes

    def is_edited(self) -> bool:
        # A sample may be read only while the memory is still where it was.
        return self._find() != self._places or self._read() != self._bytes

    def _find(self) -> list[int]:
        return [t._version for t in self._counted] + [t.data_ptr() for t in self._tensors]

    def _read(self) -> list[bytes]:
        return [
            (sample if type(sample) is np.ndarray else sample.cpu().numpy()).tobytes()
            for sample in self._samples
        ]


def _sample(array: Tensor | np.ndarray) -> Any:
    """Return a view of some of the memory between an array's first and last entries."""
    if isinstance(array, Tensor):
        address, steps = array.data_ptr(), [step * array.itemsize for step in array.stride()]
    else:
        address, steps = array.ctypes.data, list(array.strides)
    reaches = [(length - 1) * step for length, step in zip(array.shape, steps, strict=True)]
    size = 0 if 0 in array.shape else sum(map(abs, reaches)) + array.itemsize
    shape, step = (1, size), size
    if size > _WATCHED_WHOLE:
        shape, step = (_WINDOWS, _WINDOW_BYTES), (size - _WINDOW_BYTES) // (_WINDOWS - 1)
    if isinstance(array, Tensor) and array.is_cuda:
        first = array.storage_offset() * array.itemsize
        empty = array.new_empty(0, dtype=torch.uint8)
        return empty.set_(array.untyped_storage(), first, shape, (step, 1))  # type: ignore[call-overload]
    # `Tensor.numpy` would keep the user's storage from ever growing.
    memory = (ctypes.c_char * size).from_address(address + sum(min(0, r) for r in reaches))
    if not size:
        return np.empty(0)
    return np.ndarray(shape[:1], f"V{shape[1]}", memoryview(memory), strides=(step,))


def content_hash(array: Tensor, known: Hashes = ()) -> Hashes:
    """Return a hash for each block of a vector. `known` has the hashes of a prefix, to reuse."""
    whole, kind = known[:-1], f"{array.dtype}".encode()
    blocks = array.detach()[len(whole) * _BLOCK :].split(_BLOCK)
    return *whole, *(kind + digest for digest in _digests(blocks))


def _digests(blocks: tuple[Tensor, ...]) -> list[bytes]:
    if blocks[0].is_cuda:  # where a download would take a hundred times as long
        word = _WORDS.get(blocks[0].itemsize, torch.int64)
        sums = torch.stack([mixed_sum(_plain(block).view(word)) for block in blocks]).tolist()
        return [f"{total} {len(b)}".encode() for total, b in zip(sums, blocks, strict=True)]
    if len(blocks) < _THREADED_BLOCKS:
        return [*map(_digest, blocks)]
    with ThreadPoolExecutor(tuning.cpu_threads(), "gpusample") as pool:
        return [*pool.map(_digest, blocks)]


def _plain(block: Tensor) -> Tensor:
    return block.resolve_conj().resolve_neg().contiguous()


def _digest(block: Tensor) -> bytes:
    block = _plain(block)
    state = xxhash.xxh3_128()
    state.update((ctypes.c_char * block.nbytes).from_address(block.data_ptr()))  # without the GIL
    return state.digest()


def mixed_sum(values: Tensor) -> Tensor:
    """Return the sum, modulo 2**64, of a hash of each integer and its position."""
    total, step = torch.zeros((), dtype=torch.int64, device=values.device), tuning.CHUNK_EDGES
    for first in range(0, len(values), step):
        piece = values[first : first + step]
        mixed = torch.arange(first, first + len(piece), device=values.device).mul_(_ODD)
        mixed = mixed.add_(piece.long()).mul_(_ODD)
        total += mixed.bitwise_xor_(mixed >> 32).mul_(_ODD).sum()
    return total


def mark(tensor: Tensor) -> None:
    """Note that the sampler has just written a tensor. The mark does not hold for its copies."""
    tensor.__dict__[_MARK_ATTRIBUTE] = id(tensor)


def is_as_sampled(tensor: Tensor) -> bool:
    """Return whether `mark` was called on a tensor, and torch has counted no edit since."""
    marked = tensor.__dict__.get(_MARK_ATTRIBUTE) == id(tensor)
    return marked and edit_count(tensor) == 0
