"""Facts about host memory, views of it, and copies out of it that need little extra room."""

import contextlib
import mmap
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from gpusample.backends.protocol import Backend
from gpusample.core import tuning

_PINNED_SHARE = 0.6  # of the available RAM, for a file's pages
_NO_FILES = ("/dev/zero", "/dev/nvidia")
_SHARED_MEMORY = ("/dev/shm/", "/memfd:", "/SYSV")


def available_bytes() -> int:
    """The RAM that is free, or the limit of this container or cluster job if that is less."""
    limits = [psutil.virtual_memory().available]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            for level in (group, *group.parents):
                for name in (f"{level}/memory.max", f"memory/{level}/memory.limit_in_bytes"):
                    with contextlib.suppress(OSError, ValueError):
                        limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def from_numpy(array: np.ndarray) -> Tensor:
    """A tensor over the same memory where torch allows it. It is only ever read."""
    strides_fit = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if not (array.dtype.isnative and array.flags.aligned and strides_fit):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


class _Mapping(NamedTuple):
    begin: int
    end: int
    private: bool  # writes go to a copy of their page
    offset: int
    inode: int
    path: str


def _file_under(tensor: Tensor) -> _Mapping | None:
    """The memory-mapped file in which a CPU tensor lies. Only Linux tells."""
    try:
        lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return None
    for line in lines:
        span, mode, offset, _, inode, *rest = line.split(maxsplit=5)
        begin, end = (int(bound, 16) for bound in span.split("-"))
        if begin <= tensor.data_ptr() < end and inode != "0":
            path = "".join(rest)
            if not path.startswith(_NO_FILES + _SHARED_MEMORY * (mode == "rw-s")):
                return _Mapping(begin, end, mode[3] == "p", int(offset, 16), int(inode), path)
    return None


def _is_unwritten(mapping: _Mapping) -> bool:
    entry = Path("/proc/self/smaps").read_text(errors="replace").split(f"{mapping.begin:08x}-")[1]
    return all(entry.split(f"\n{key}:")[1].split()[0] == "0" for key in ("Anonymous", "Swap"))


def pinnable(tensor: Tensor) -> Tensor:
    """A contiguous CPU tensor or, if it is in a private mapping, the same bytes in a shared one.

    Linux copies every page of a private mapping that is pinned, even for reading.
    """
    mapping = _file_under(tensor)
    if not (mapping and mapping.private and tensor.data_ptr() + tensor.nbytes <= mapping.end):
        return tensor
    start = mapping.offset + tensor.data_ptr() - mapping.begin
    lead = start % mmap.ALLOCATIONGRANULARITY
    with contextlib.suppress(OSError, ValueError, LookupError), open(mapping.path, "rb") as file:
        if os.fstat(file.fileno()).st_ino == mapping.inode and _is_unwritten(mapping):
            size = lead + tensor.nbytes
            pages = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=start - lead)
            content = from_numpy(np.frombuffer(pages, np.uint8, offset=lead))
            return content.view(tensor.dtype).view(tensor.shape)
    return tensor


def pin(tensor: Tensor, backend: Backend) -> object | None:
    """Makes a CPU tensor readable by a GPU for as long as the result lives, if that is possible.

    Pinning a file keeps all of it in RAM, so a file that would crowd the machine is refused.
    """
    from gpusample.backends.cuda import pinning

    mapping, size = _file_under(tensor), tensor.untyped_storage().nbytes()
    if mapping and (mapping.private or size > _PINNED_SHARE * available_bytes()):
        return None
    return pinning.pin(tensor, backend.device, read_only=mapping is not None)


def copy_rows(
    tensor: Tensor, backend: Backend, advance: Callable[[int], object] = lambda done: None
) -> Tensor:
    """A row-major copy on the back end's device, made a chunk at a time."""
    out = backend.empty(tuple(tensor.shape), tensor.dtype)
    if tensor.numel():
        step = max(1, tuning.CHUNK_BYTES // (out.nbytes // len(out)))
        for begin in range(0, len(out), step):
            advance(out[begin : begin + step].copy_(tensor[begin : begin + step]).nbytes)
    return out
