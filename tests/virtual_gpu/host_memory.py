"""What lies behind host addresses, so that a pinned range can be seen to lose its memory.

The driver locks the pages that are there at cudaHostRegister. If the process frees them, a GPU goes
on reading the old pages, whatever comes to that address. Here that is an error.
"""

import weakref
from typing import NamedTuple

import numpy as np


class Mapping(NamedTuple):
    permissions: str = ""  # as in "rw-p"
    place: tuple | None = None  # the file, and the address's offset in it


def mapping_at(address):
    with open("/proc/self/maps") as mappings:
        for span, permissions, offset, disk, inode, *_ in map(str.split, mappings):
            begin, end = (int(bound, 16) for bound in span.split("-"))
            if begin <= address < end:
                place = disk, inode, int(offset, 16) + address - begin
                return Mapping(permissions, place if inode != "0" else None)
    return Mapping()


def _extent(owner):
    if owner is None:
        return None
    if isinstance(owner, np.ndarray):
        return owner.ctypes.data, owner.ctypes.data + owner.nbytes
    return owner.data_ptr(), owner.data_ptr() + owner.nbytes()


class Owners:
    """The storages and NumPy arrays that have been seen to own host memory."""

    def __init__(self):
        self._seen = weakref.WeakValueDictionary()

    def note_storage(self, storage):
        if storage.resizable() or storage.is_shared():  # any other may only borrow its memory
            self._seen[id(storage)] = storage

    def note_array(self, array):
        while isinstance(array.base, np.ndarray):
            array = array.base
        if array.flags.owndata:
            self._seen[id(array)] = array

    def watch(self, begin, end):
        """A function that says how a range has lost the memory that it has now, or gives None."""
        extents = [(weakref.ref(owner), _extent(owner)) for owner in list(self._seen.values())]
        inside = [(owner, at) for owner, at in extents if max(begin, at[0]) < min(end, at[1])]
        place = mapping_at(begin).place

        def loss():
            for owner, extent in inside:
                if (now := _extent(owner())) != extent:
                    return "moved" if now else "freed"
            return "unmapped" if place and mapping_at(begin).place != place else None

        return loss
