"""Lets kernels read host memory where it lies.

The driver knows a pinned range by its address, and locks the pages that are there at the time. If
they were freed, a GPU would read them in place of whatever came to that address next, and so would
torch's own uploads. A range is therefore unpinned before its memory is freed or moved.
"""

import functools
import os
import threading
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import cupy
import torch
from torch import Tensor, UntypedStorage

_PORTABLE_AND_MAPPED, _READ_ONLY = 0x01 | 0x02, 0x08  # cudaHostRegister's flags
# `share_memory_`, and sending a tensor to another process, move a storage through one of these.
_BY_DESCRIPTOR, _BY_NAME = "_share_fd_cpu_", "_share_filename_cpu_"


class _Range(NamedTuple):
    begin: int
    end: int
    flags: int


@dataclass(frozen=True, eq=False)
class _Claim:
    """One GPU's use of pinned memory. A range is registered while it has any claim."""

    storage: UntypedStorage  # keeps the memory alive for as long as it is at `address`
    address: int
    device: torch.device
    registered: _Range | None  # None if somebody else has pinned it


_lock = threading.RLock()  # a finalizer may run while its thread holds it
_claims: list[_Claim] = []


class Pin:
    """Keeps host memory alive and pinned until no kernel can be reading it, or until it moves."""

    def __init__(self, claim: _Claim) -> None:
        weakref.finalize(self, _drop, claim).atexit = False


def pin(
    tensor: Tensor,
    whole: tuple[UntypedStorage, int, int] | None,
    device: torch.device,
    read_only: bool,
) -> Pin | None:
    """Pin the allocation around a contiguous tensor in place, or return None if that fails.

    `whole` is that allocation's storage, begin and end. Without it the tensor must be pinned
    already. A file mapping must be `read_only`, or its pages would be copied or marked dirty.
    CuPy's runtime makes the call because, unlike torch's, it leaves no error behind for later
    launches.
    """
    first, last = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes - 1
    storage, begin, end = whole or (tensor.untyped_storage(), first, last + 1)
    with _lock, torch.cuda.device(device):
        for claim in list(_claims):
            if claim.storage.data_ptr() != claim.address:  # C++ code can move it unannounced
                _drop(claim)
        found = next((r for r in _ranges() if max(r.begin, begin) < min(r.end, end)), None)
        if found:
            if not (whole and found.begin <= first and last < found.end):
                return None
        elif not (_is_pinned(first) and _is_pinned(last)):
            if not whole:
                return None
            flags = _PORTABLE_AND_MAPPED | (_READ_ONLY if read_only else 0)
            found = _Range(begin, end, flags)
        claim = _Claim(storage, storage.data_ptr(), device, found)
        try:
            _take(claim)
        except cupy.cuda.runtime.CUDARuntimeError:
            return None
        for method in (_BY_DESCRIPTOR, _BY_NAME):  # torch has one Python object for each storage
            setattr(storage, method, functools.partial(_share, weakref.ref(storage), method))
        return Pin(claim)


def _ranges() -> list[_Range]:
    return [claim.registered for claim in list(_claims) if claim.registered]


def _take(claim: _Claim) -> None:
    if claim.registered and claim.registered not in _ranges():
        begin, end, flags = claim.registered
        with torch.cuda.device(claim.device):
            cupy.cuda.runtime.hostRegister(begin, end - begin, flags)
    _claims.append(claim)


def _drop(claim: _Claim) -> None:
    with _lock:
        if claim in _claims:
            with torch.cuda.device(claim.device):
                torch.cuda.synchronize(claim.device)
                _claims.remove(claim)
                if claim.registered and claim.registered not in _ranges():
                    cupy.cuda.runtime.hostUnregister(claim.registered.begin)


def _share(reference: "weakref.ref[UntypedStorage]", method: str) -> Any:
    """Unpin a storage's memory, and then call its `method`, which is about to free that memory."""
    storage = reference()
    assert storage is not None
    with _lock:
        dropped = []
        if _shared_by(storage) != method:  # the storage will move
            dropped = [claim for claim in list(_claims) if claim.storage is storage]
        for claim in dropped:
            _drop(claim)
        try:
            return getattr(UntypedStorage, method)(storage)
        finally:
            for claim in dropped:
                if storage.data_ptr() == claim.address:  # it failed, and the loaders go on
                    _take(claim)


def _shared_by(storage: UntypedStorage) -> str | None:
    if not storage.is_shared():
        return None
    try:
        storage._get_shared_fd()  # type: ignore[attr-defined]
    except RuntimeError:
        return _BY_NAME
    return _BY_DESCRIPTOR


def _is_pinned(address: int) -> bool:
    runtime = cupy.cuda.runtime
    return bool(runtime.pointerGetAttributes(address).type == runtime.memoryTypeHost)


def _forget() -> None:
    """Forget all pins in a forked child, which has none and may not call CUDA."""
    global _lock
    _lock = threading.RLock()
    _claims.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
