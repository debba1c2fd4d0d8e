"""Lets kernels read host memory where it lies."""

import threading
import weakref

import cupy
import torch
from torch import Tensor

_PORTABLE_AND_MAPPED, _READ_ONLY = 0x01 | 0x02, 0x08  # cudaHostRegister's flags
_lock = threading.Lock()
_pins: "weakref.WeakSet[Pin]" = weakref.WeakSet()


class Pin:
    """Keeps a range of host memory alive and pinned until no kernel can be reading it."""

    def __init__(self, storage: torch.UntypedStorage, registered: bool) -> None:
        self.begin, self.end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        self.readers: set[int] = set()
        address = self.begin if registered else 0
        weakref.finalize(self, _release, storage, self.readers, address).atexit = False


def _release(storage: torch.UntypedStorage, readers: set[int], registered: int) -> None:
    """`storage` is only kept alive: `share_memory_` may have moved it from its address."""
    for device in readers:
        torch.cuda.synchronize(device)
    if registered:
        cupy.cuda.runtime.hostUnregister(registered)


def pin(tensor: Tensor, device: torch.device, read_only: bool) -> Pin | None:
    """Pins a tensor's storage in place, or returns None if the driver will not.

    A file mapping must be `read_only`, or its pages would be copied or marked dirty. CuPy's
    runtime makes the call because, unlike torch's, it leaves no error behind for later launches.
    """
    storage = tensor.untyped_storage()
    begin, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    with _lock, torch.cuda.device(device):
        found = next((pin for pin in _pins if pin.begin <= begin and end <= pin.end), None)
        if found is None:
            overlaps = any(max(pin.begin, begin) < min(pin.end, end) for pin in _pins)
            if overlaps:
                return None
            if not (pinned := _is_pinned(begin) and _is_pinned(end - 1)):
                flags = _PORTABLE_AND_MAPPED | _READ_ONLY * read_only
                try:
                    cupy.cuda.runtime.hostRegister(begin, end - begin, flags)
                except cupy.cuda.runtime.CUDARuntimeError:
                    return None
            found = Pin(storage, registered=not pinned)
            _pins.add(found)
        found.readers.add(device.index)
        return found


def _is_pinned(address: int) -> bool:
    runtime = cupy.cuda.runtime
    return bool(runtime.pointerGetAttributes(address).type == runtime.memoryTypeHost)
