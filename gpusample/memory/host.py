"""Facts about host memory, views of it, and copies out of it that need little extra room."""

import contextlib
import mmap
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from torch import Tensor

from gpusample.backends.protocol import Backend
from gpusample.backends.select import backend_for
from gpusample.core import tuning
from gpusample.memory import allocations
from gpusample.memory.allocations import Allocation, Mapping

_PINNED_SHARE = 0.6  # of the available RAM, for a file's pages or a copy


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
    return allocations.borrow(array)


def _is_unwritten(mapping: Mapping) -> bool:
    entry = Path("/proc/self/smaps").read_text(errors="replace").split(f"{mapping.begin:08x}-")[1]
    return all(entry.split(f"\n{key}:")[1].split()[0] == "0" for key in ("Anonymous", "Swap"))


def has_private_pages(tensor: Tensor) -> bool:
    """Return whether this process has written to the privately mapped file under a tensor."""
    mapping = allocations.mapping_under(tensor) if tensor.is_cpu and tensor.numel() else None
    return bool(mapping and mapping.is_file and mapping.private and not _is_unwritten(mapping))


def _mapped_again(tensor: Tensor, mapping: Mapping) -> Tensor:
    """A file's contiguous tensor in a shared mapping of its own, or failing that the same tensor.

    The rest of the file then need not be pinned. And Linux copies every page of a private mapping
    that is pinned, even for reading.
    """
    if tensor.data_ptr() + tensor.nbytes > mapping.end:
        return tensor
    start = mapping.offset + tensor.data_ptr() - mapping.begin
    lead = start % mmap.ALLOCATIONGRANULARITY
    with contextlib.suppress(OSError, ValueError, LookupError), open(mapping.path, "rb") as file:
        same = os.fstat(file.fileno()).st_ino == mapping.inode
        if same and (not mapping.private or _is_unwritten(mapping)):
            size = lead + tensor.nbytes
            pages = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=start - lead)
            content = from_numpy(np.frombuffer(pages, np.uint8, offset=lead))
            return content.view(tensor.dtype).view(tensor.shape)
    return tensor


def pin(tensor: Tensor, backend: Backend, own: bool = False) -> object | None:
    """Makes a CPU tensor readable by a GPU for as long as the result lives, if that is possible.

    `own` says that this package made the storage, which is then no part of something larger.
    Pinning a file keeps all of it in RAM, so a file that would crowd the machine is refused.
    """
    from gpusample.backends.cuda import pinning

    mapping = allocations.mapping_under(tensor)
    file = mapping if mapping and mapping.is_file else None
    whole = Allocation.of(tensor.untyped_storage()) if own else allocations.around(tensor)
    if file and whole and (file.private or not _has_room(whole.end - whole.begin)):
        return None
    pinned = pinning.pin(tensor, whole, backend.device, read_only=file is not None)
    if pinned and whole:
        allocations.freeze(whole.owner)
    return pinned


class Pinned(NamedTuple):
    """A tensor's bytes on the host, with the pin that lets a GPU read them."""

    tensor: Tensor
    pin: object | None  # None if it could not be pinned
    copied: bool = False


def pinned(tensor: Tensor, backend: Backend, own: bool) -> Pinned:
    """A contiguous CPU tensor's bytes where a GPU can read them, in place if that is safe."""
    mapping = allocations.mapping_under(tensor)
    if mapping and mapping.is_file:
        again = _mapped_again(tensor, mapping)
        return Pinned(again, held) if (held := pin(again, backend)) else Pinned(tensor, None)
    held = pin(tensor, backend, own)
    if not (held or own or allocations.around(tensor)) and _has_room(tensor.nbytes):
        copy = copy_rows(tensor, backend_for(tensor.device))
        if held := pin(copy, backend, own=True):
            return Pinned(copy, held, copied=True)
    return Pinned(tensor, held)


def _has_room(size: int) -> bool:
    return size <= _PINNED_SHARE * available_bytes()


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
