"""Temporary files for `prepare`, so that what grows with the edges or features stays out of RAM."""

import contextlib
import errno
import itertools
import math
import os
import shutil
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from gpusample.core.reporting import format_bytes
from gpusample.io.arrays import Sink
from gpusample.io.prepared import manifest, npy
from gpusample.storage.host import from_numpy


class Scratch(Sink):
    """A folder of temporary arrays. Each is a whole `.npy` file, which can be kept by renaming."""

    in_memory = False

    def __init__(self, folder: Path, progress: bool | None, limit: int | None) -> None:
        super().__init__(progress, limit)
        self.folder = folder
        self._numbers = itertools.count()
        # Holding the tensor keeps its address from being used again.
        self._files: dict[Hashable, tuple[Path, Tensor]] = {}

    def need(self, size: int) -> None:
        usage = shutil.disk_usage(self.folder)
        if usage.total and size > usage.free:
            sizes = f"{format_bytes(size)} more is needed, and {format_bytes(usage.free)} is free"
            raise OSError(errno.ENOSPC, sizes)

    def collect(
        self, chunks: Iterable[np.ndarray], dtype: np.dtype, shape: Sequence[int | None]
    ) -> np.ndarray:
        torch_type = torch.from_numpy(np.empty(0, dtype)).dtype
        return self.write(map(from_numpy, chunks), torch_type, shape).numpy()

    def spool(self, chunks: Iterable[np.ndarray], dtype: np.dtype, *row_shape: int) -> np.ndarray:
        return self.collect(chunks, dtype, (None, *row_shape))

    @contextlib.contextmanager
    def spill_folder(self) -> Iterator[Path]:
        folder = self.folder / manifest.SPILL
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder)

    def write(
        self, chunks: Iterable[Tensor], dtype: torch.dtype, shape: Sequence[int | None]
    ) -> Tensor:
        """Write `chunks` one after another to a new file, and return it mapped read-only.

        If `shape[0]` is None, the chunks decide the number of rows. Rows beyond the chunks take no
        disk space.
        """
        sizes = [size or 0 for size in shape]
        with self._create() as file:
            start = file.write(npy.header(dtype, sizes))
            for chunk in chunks:
                file.write(npy.raw_bytes(chunk.to(dtype)).data)
            if shape and shape[0] is None:
                sizes[0] = (file.tell() - start) // max(1, math.prod(sizes[1:]) * dtype.itemsize)
                file.seek(0)
                file.write(npy.header(dtype, sizes))
            file.truncate(npy.file_size(dtype, sizes))
            return self._register(file, npy.mapped(file, dtype, sizes, "never"))

    def reserve(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return a writable tensor of zeros in a new file.

        The disk space is allocated now, since a write to a mapping that finds none is a SIGBUS.
        """
        size = npy.file_size(dtype, shape)
        self.need(size)
        with self._create() as file:
            file.write(npy.header(dtype, shape))
            if hasattr(os, "posix_fallocate"):
                file.flush()
                os.posix_fallocate(file.fileno(), 0, size)
            else:
                while file.tell() < size:
                    file.write(bytes(min(2**20, size - file.tell())))
                file.flush()
            return self._register(file, npy.mapped(file, dtype, shape, "shared"))

    def holds(self, tensor: Tensor) -> bool:
        """Return whether `tensor` is one of the scratch files."""
        return view_key(tensor) in self._files

    def release(self, tensor: Tensor) -> Path:
        """Stop tracking a tensor's file, and return its path. The mapping outlives an unlink."""
        return self._files.pop(view_key(tensor))[0]

    def clear(self) -> None:
        """Delete the files that have not been released."""
        while self._files:
            _, (file, _) = self._files.popitem()
            file.unlink()

    def _create(self) -> IO[bytes]:
        return (self.folder / f"~{next(self._numbers)}.npy").open("xb+")

    def _register(self, file: IO[bytes], tensor: Tensor) -> Tensor:
        self._files[view_key(tensor)] = Path(file.name), tensor
        return tensor


def view_key(tensor: Tensor) -> Hashable:
    """Return a key that is equal for tensors that view the same memory in the same way."""
    if not tensor.numel():
        return id(tensor)  # it has no address to be known by
    lazy = tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), lazy
