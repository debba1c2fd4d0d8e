"""Host memory: how much is free, which allocation a tensor lies in, and pinning it for a GPU.

CUDA refuses a copy that spans pinned and pageable bytes, so pinning a slice would break uploads of
its parent. A storage need not be the whole: `torch.from_numpy` makes one over any slice.
"""

import contextlib
import mmap
import os
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor, UntypedStorage

from gpusample.backends.protocol import Backend
from gpusample.backends.select import backend_for
from gpusample.core import tuning

_NO_FILES = ("/dev/zero", "/dev/nvidia")
_SHARED_MEMORY = ("/dev/shm/", "/memfd:", "/SYSV")

_arrays: "weakref.WeakKeyDictionary[UntypedStorage, weakref.ref]" = weakref.WeakKeyDictionary()
_frozen: "weakref.WeakSet[UntypedStorage]" = weakref.WeakSet()
_PINNED_SHARE = 0.6  # of the available RAM, for a file's pages or a copy


def available_bytes() -> int:
    """Return the free RAM, or the limit of this container or cluster job if that is less."""
    limits = [psutil.virtual_memory().available]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            for folder in (group, *group.parents):
                for name in (f"{folder}/memory.max", f"memory/{folder}/memory.limit_in_bytes"):
                    with contextlib.suppress(OSError, ValueError):
                        limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def copy_rows(
    tensor: Tensor, backend: Backend, advance: Callable[[int], object] = lambda done: None
) -> Tensor:
    """Return a row-major copy on the back end's device, made a chunk at a time."""
    out = backend.empty(tuple(tensor.shape), tensor.dtype)
    if tensor.numel():
        step = max(1, tuning.CHUNK_BYTES // (out.nbytes // len(out)))
        for begin in range(0, len(out), step):
            advance(out[begin : begin + step].copy_(tensor[begin : begin + step]).nbytes)
    return out


def from_numpy(array: np.ndarray) -> Tensor:
    """Return a tensor over an array's memory where torch allows it. It is only ever read."""
    strides_fit = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if not (array.dtype.isnative and array.flags.aligned and strides_fit):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return borrow(array)


def borrow(array: np.ndarray) -> Tensor:
    """Return `torch.from_numpy(array)` for reading only, and remember the array behind it.

    torch itself does not tell which array a storage lies in.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        tensor = torch.from_numpy(array)
    _arrays[tensor.untyped_storage()] = weakref.ref(array)
    return tensor


class Allocation(NamedTuple):
    """A whole block of host memory."""

    owner: UntypedStorage  # keeps it alive
    begin: int
    end: int

    @classmethod
    def of(cls, storage: UntypedStorage) -> "Allocation":
        return cls(storage, storage.data_ptr(), storage.data_ptr() + storage.nbytes())


class Mapping(NamedTuple):
    """A file or shared memory in this process's address space."""

    begin: int
    end: int
    private: bool  # writes go to a copy of their page
    is_file: bool  # or else shared memory
    offset: int
    inode: int
    path: str


def _mapping_under(tensor: Tensor) -> Mapping | None:
    """Return the mapped file or shared memory in which a CPU tensor begins. Only Linux tells."""
    try:
        lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return None
    address = tensor.data_ptr()
    for line in lines:
        span, mode, offset, _, inode, *rest = line.split(maxsplit=5)
        begin, end = (int(bound, 16) for bound in span.split("-"))
        if begin <= address < end and inode != "0":
            path = "".join(rest)
            is_shared_memory = mode == "rw-s" and path.startswith(_SHARED_MEMORY)
            is_file = not (is_shared_memory or path.startswith(_NO_FILES))
            return Mapping(begin, end, mode[3] == "p", is_file, int(offset, 16), int(inode), path)
    return None


def freeze(storage: UntypedStorage) -> None:
    """Keep `resize_` from moving a storage. torch does that for any that NumPy has seen."""
    if storage.resizable():
        _frozen.add(storage)
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)[:0].numpy()


def around(tensor: Tensor) -> Allocation | None:
    """Return the allocation that holds a tensor's storage, or None if its bounds cannot be told."""
    storage = tensor.untyped_storage()
    own = Allocation.of(storage)
    if storage.resizable() or storage.is_shared() or storage in _frozen:
        return own
    found = _of_array(storage) or _of_mapping(tensor)
    return found if found and found.begin <= own.begin and own.end <= found.end else None


def _of_array(storage: UntypedStorage) -> Allocation | None:
    base: Any = _arrays[storage]() if storage in _arrays else None
    while isinstance(base, memoryview) or (isinstance(base, np.ndarray) and base.base is not None):
        base = base.obj if isinstance(base, memoryview) else base.base
    if isinstance(base, Tensor):
        return around(base)
    if isinstance(base, np.ndarray) and base.flags.owndata:
        base = base.ravel("K")
    elif not isinstance(base, bytes | bytearray | mmap.mmap):
        return None
    with contextlib.suppress(ValueError):  # a dtype that makes no buffer
        # While this view lives, Python refuses to close or resize what is under it.
        content = np.frombuffer(base, np.uint8)
        return Allocation.of(borrow(content).untyped_storage())
    return None


def _of_mapping(tensor: Tensor) -> Allocation | None:
    mapping = _mapping_under(tensor)
    if mapping is None or mapping.private:  # an allocator may be dealing it out
        return None
    return Allocation(tensor.untyped_storage(), mapping.begin, mapping.end)


def _is_unwritten(mapping: Mapping) -> bool:
    entry = Path("/proc/self/smaps").read_text(errors="replace").split(f"{mapping.begin:08x}-")[1]
    return all(entry.split(f"\n{key}:")[1].split()[0] == "0" for key in ("Anonymous", "Swap"))


def has_private_pages(tensor: Tensor) -> bool:
    """Return whether this process has written to the privately mapped file under a tensor."""
    mapping = _mapping_under(tensor) if tensor.is_cpu and tensor.numel() else None
    return bool(mapping and mapping.is_file and mapping.private and not _is_unwritten(mapping))


def _mapped_again(tensor: Tensor, mapping: Mapping) -> Tensor:
    """Return a file's contiguous tensor in a shared mapping of its own, or else unchanged.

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
    """Make a CPU tensor readable by a GPU for as long as the result lives, if that is possible.

    `own` says that this package made the storage, which is then no part of something larger.
    Pinning a file keeps all of it in RAM, so a file that would crowd the machine is refused.
    """
    from gpusample.backends.cuda import pinning

    mapping = _mapping_under(tensor)
    file = mapping if mapping and mapping.is_file else None
    whole = Allocation.of(tensor.untyped_storage()) if own else around(tensor)
    if file and whole and (file.private or not _fits_in_ram(whole.end - whole.begin)):
        return None
    pinned = pinning.pin(tensor, whole, backend.device, read_only=file is not None)
    if pinned and whole:
        freeze(whole.owner)
    return pinned


class Pinned(NamedTuple):
    """A tensor's bytes on the host, with the pin that lets a GPU read them."""

    tensor: Tensor
    pin: object | None  # None if it could not be pinned
    copied: bool = False


def pinned(tensor: Tensor, backend: Backend, own: bool) -> Pinned:
    """Return a contiguous CPU tensor's bytes where a GPU can read them, in place if safe."""
    mapping = _mapping_under(tensor)
    if mapping and mapping.is_file:
        again = _mapped_again(tensor, mapping)
        held = pin(again, backend)
        return Pinned(again, held) if held else Pinned(tensor, None)
    held = pin(tensor, backend, own)
    if not (held or own or around(tensor)) and _fits_in_ram(tensor.nbytes):
        copy = copy_rows(tensor, backend_for(tensor.device))
        held = pin(copy, backend, own=True)
        if held:
            return Pinned(copy, held, copied=True)
    return Pinned(tensor, held)


def _fits_in_ram(size: int) -> bool:
    return size <= _PINNED_SHARE * available_bytes()
