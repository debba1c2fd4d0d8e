"""Finds the whole allocation around a CPU tensor, since no less than that may be pinned.

CUDA refuses a copy that spans pinned and pageable bytes, so pinning a slice would break uploads of
its parent. A storage need not be the whole: `torch.from_numpy` makes one over any slice.
"""

import contextlib
import ctypes
import mmap
import warnings
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

_NO_FILES = ("/dev/zero", "/dev/nvidia")
_SHARED_MEMORY = ("/dev/shm/", "/memfd:", "/SYSV")
_MALLOC_HEADER = ctypes.c_size_t * 2
_HAS_OWN_MAPPING = 2  # among the three flags in the header's size

_arrays: "weakref.WeakKeyDictionary[UntypedStorage, weakref.ref]" = weakref.WeakKeyDictionary()
_frozen: "weakref.WeakSet[UntypedStorage]" = weakref.WeakSet()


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


def mapping_under(tensor: Tensor) -> Mapping | None:
    """The mapped file or shared memory in which a CPU tensor begins. Only Linux tells."""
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
            is_file = not path.startswith(_NO_FILES + _SHARED_MEMORY * (mode == "rw-s"))
            return Mapping(begin, end, mode[3] == "p", is_file, int(offset, 16), int(inode), path)
    return None


def borrow(array: np.ndarray) -> Tensor:
    """`torch.from_numpy` for reading only, which also remembers the array: torch does not tell."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        tensor = torch.from_numpy(array)
    _arrays[tensor.untyped_storage()] = weakref.ref(array)
    return tensor


def freeze(storage: UntypedStorage) -> None:
    """Keeps `resize_` from moving a storage. torch does that for any that NumPy has seen."""
    if storage.resizable():
        _frozen.add(storage)
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)[:0].numpy()


def around(tensor: Tensor) -> Allocation | None:
    """The allocation that holds a tensor's storage, or None if its bounds cannot be told."""
    storage = tensor.untyped_storage()
    own = Allocation.of(storage)
    if storage.resizable() or storage.is_shared() or storage in _frozen:
        return own
    found = _of_array(storage) or _of_mapping(tensor) or _of_malloc(own)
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
    mapping = mapping_under(tensor)
    if mapping is None or mapping.private:  # an allocator may be dealing it out
        return None
    return Allocation(tensor.untyped_storage(), mapping.begin, mapping.end)


def _of_malloc(own: Allocation) -> Allocation | None:
    """A block for which glibc has made a mapping, as it does for large ones.

    The two words before such a block give their distances to both ends of the mapping. Data that
    lies before a slice is not mistaken for them, since it would have to name the slice's own end.
    """
    header, page = own.begin - ctypes.sizeof(_MALLOC_HEADER), mmap.PAGESIZE
    if header // page != own.begin // page:  # the page before may not be readable
        return None
    lead, size = _MALLOC_HEADER.from_address(header)
    end = header + size - _HAS_OWN_MAPPING
    fits = lead == header % page and end % page == 0 and 0 <= end - own.end < 2 * page
    return own._replace(end=end) if fits else None
