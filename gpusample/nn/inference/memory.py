"""Where inference keeps a tensor: on the device if it fits, else in RAM, else in a file."""

import math
import os
import tempfile
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from gpusample.backends import gpus
from gpusample.backends.select import backend_for
from gpusample.core.graph import CPU
from gpusample.core.reporting import format_bytes
from gpusample.storage import host

_USABLE = 0.8  # of a GPU's free memory; the rest covers fragmentation and libraries' scratch
_MOST_WORK = {"cuda": 2**31, "cpu": 2**27}  # bytes for one block; the CPU is faster with less
_EDGE_BYTES = 128  # for the ids, their order, and what a layer derives from them
_RAM_SHARE = 0.6


class Memory:
    """The memory of one inference. Of the device's, a block's work gets up to a quarter."""

    def __init__(self, device: torch.device, budget: int | None, edges: int) -> None:
        free = 2**62 if device == CPU else int(gpus.free_bytes(device) * _USABLE)
        self.device, self._room = device, min(budget or free, free)
        self.work = min(self._room // 4, _MOST_WORK[device.type])
        # That of the edge lists, and of whatever has a single number for each node or edge.
        self.home = device if edges * _EDGE_BYTES <= self._room // 2 else CPU
        self._reserved = self.work + (edges * _EDGE_BYTES if self.home != CPU else 0)
        self._stored: list[weakref.ref[torch.UntypedStorage]] = []

    def fits_device(self, size: int) -> bool:
        held = sum(storage.nbytes() for own in self._stored if (storage := own()) is not None)
        return self.device != CPU and size <= self._room - self._reserved - held

    def fits_host(self, size: int) -> bool:
        return size <= _RAM_SHARE * host.available_bytes()

    def empty(self, shape: Sequence[int], dtype: torch.dtype, copies: int = 1) -> Tensor:
        """Return a new tensor, in the fastest place that has room for so many copies of it."""
        size = math.prod(shape) * dtype.itemsize
        if self.fits_device(copies * size):
            tensor = torch.empty(shape, dtype=dtype, device=self.device)
            self._stored.append(weakref.ref(tensor.untyped_storage()))
            return tensor
        if copies > 1:  # the model gets it, and may do with its memory what it likes
            return torch.empty(shape, dtype=dtype, device=CPU)
        return self.empty_on_host(shape, dtype)

    def empty_on_host(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if self.fits_host(size):
            return backend_for(CPU).empty(tuple(shape), dtype)  # in huge pages, if it is large
        return _in_file(size).view(dtype).view(shape)

    def too_little(self) -> torch.OutOfMemoryError:
        return torch.OutOfMemoryError(
            f"inference has {format_bytes(self._room)} to use on {self.device}, which is too "
            "little for its batches: raise memory_budget, free some memory, or move the model to "
            "another device"
        )


def _in_file(size: int) -> Tensor:
    """Return bytes in a temporary file, which is gone once they are no longer used."""
    with tempfile.NamedTemporaryFile(prefix="gpusample-") as file:
        try:
            os.posix_fallocate(file.fileno(), 0, size)  # or a full disk would kill the process
        except OSError as error:
            raise OSError(
                error.errno,
                f"a layer's rows take {format_bytes(size)}, which fit neither in memory nor in "
                f"{tempfile.gettempdir()}: set TMPDIR to a folder with more room",
            ) from error
        return torch.from_file(file.name, shared=True, size=size, dtype=torch.uint8)
