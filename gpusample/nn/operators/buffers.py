"""Reuses the large host buffers of a step.

The C library hands a large block back to the system when it is freed, so each step would pay a page
fault for every 4 KiB of every layer. On a GPU, torch's allocator already keeps freed blocks.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage

SMALLEST = 2**20  # bytes; the C library reuses smaller blocks itself
_SPARE = 1.1  # batches differ in size, so a new buffer is this many times what is asked for
_MOST_WASTE = 2
_IDLE_CALLS = 4  # a buffer that so many calls of the model have not taken is let go


@dataclass(eq=False)
class _Buffer:
    storage: UntypedStorage
    last_call: int

    def is_free(self) -> bool:
        """Return whether no tensor, view or autograd graph refers to the memory."""
        return torch._C._storage_Use_Count(self.storage._cdata) == 1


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
        fitting = [own for own in free if size <= own.storage.nbytes() <= _MOST_WASTE * size]
        if fitting:
            chosen = min(fitting, key=lambda own: own.storage.nbytes())
        else:
            outgrown = [own for own in free if size / _MOST_WASTE < own.storage.nbytes() < size]
            if outgrown:
                self._buffers.remove(outgrown[0])
            chosen = _Buffer(UntypedStorage(int(size * _SPARE), device="cpu"), 0)
            self._buffers.append(chosen)
        chosen.last_call = self._calls
        return chosen.storage


def empty(like: Tensor, shape: Sequence[int], buffers: Buffers | None) -> Tensor:
    """Return `like.new_empty(shape)`, in one of the buffers if it is large and on the host."""
    size = torch.Size(shape).numel() * like.itemsize if buffers else 0
    if buffers is None or size < SMALLEST or not like.is_cpu:
        return like.new_empty(shape)
    return buffers.empty(like, shape, size)


def for_gradient(x: Tensor, buffers: Buffers | None) -> Buffers | None:
    """Return the buffers if the gradient of `x` cannot end up as a tensor of the user's."""
    return buffers if isinstance(x.grad_fn, torch.autograd.function.BackwardCFunction) else None
