"""Reuses the large host buffers of a step.

The C library hands a large block back to the system when it is freed, so each step would pay a page
fault for every 4 KiB of every layer. On a GPU, torch's allocator already keeps freed blocks.
"""

import threading
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, UntypedStorage

SMALLEST = 2**20  # bytes; the C library reuses smaller blocks itself
_SPARE = 1.1  # batches differ in size, so a new buffer is this many times what is asked for
_MOST_WASTE, _ALIGNMENT = 2, 64
_IDLE_CALLS = 4  # a buffer that so many calls of the model have not taken is let go


class _Buffer:
    """Memory that is lent as a NumPy view, which lives as long as any tensor or graph needs it."""

    def __init__(self, size: int) -> None:
        self.size, self.last_call = size, 0
        self._memory = np.empty(size + _ALIGNMENT, np.uint8)  # NumPy asks for huge pages
        self._lent: weakref.ref[np.ndarray] | None = None

    def is_free(self) -> bool:
        return self._lent is None or self._lent() is None

    def lend(self, size: int) -> UntypedStorage:
        start = -self._memory.ctypes.data % _ALIGNMENT
        view = self._memory[start : start + size]
        self._lent = weakref.ref(view)
        return torch.from_numpy(view).untyped_storage()


class Buffers:
    """The buffers of one model. One is handed out again only once nothing else holds it."""

    def __init__(self) -> None:
        self._buffers: list[_Buffer] = []
        self._lock, self._calls = threading.Lock(), 0

    def begin_call(self) -> None:
        """Count a call of the model, and let go of the buffers that recent calls have not used."""
        self._calls += 1
        if self._buffers:
            with self._lock:
                oldest = self._calls - _IDLE_CALLS
                self._buffers = [own for own in self._buffers if own.last_call >= oldest]

    def empty(self, like: Tensor, shape: Sequence[int], size: int) -> Tensor:
        """Return an uninitialised tensor of `size` bytes, with the dtype of `like`."""
        with self._lock:
            return like.new_empty(0).set_(self._take(size), 0, tuple(shape))  # type: ignore[call-overload]

    def _take(self, size: int) -> UntypedStorage:
        free = [own for own in self._buffers if own.is_free()]
        fitting = [own for own in free if size <= own.size <= _MOST_WASTE * size]
        if fitting:
            chosen = min(fitting, key=lambda own: own.size)
        else:
            outgrown = [own for own in free if size / _MOST_WASTE < own.size < size]
            if outgrown:
                self._buffers.remove(outgrown[0])
            chosen = _Buffer(int(size * _SPARE))
            self._buffers.append(chosen)
        chosen.last_call = self._calls
        return chosen.lend(size)


def empty(like: Tensor, shape: Sequence[int], buffers: Buffers | None) -> Tensor:
    """Return `like.new_empty(shape)`, in one of the buffers if it is large and on the host."""
    size = torch.Size(shape).numel() * like.itemsize if buffers else 0
    if buffers is None or size < SMALLEST or not like.is_cpu:
        return like.new_empty(shape)
    return buffers.empty(like, shape, size)


def for_gradient(x: Tensor, buffers: Buffers | None) -> Buffers | None:
    """Return the buffers if the gradient of `x` cannot end up as a tensor of the user's."""
    return buffers if isinstance(x.grad_fn, torch.autograd.function.BackwardCFunction) else None
