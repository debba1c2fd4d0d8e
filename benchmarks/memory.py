"""This process's own memory."""

import ctypes
import sys
import threading

import psutil

MIB = 2**20
_POLL_SECONDS = 0.004


def anonymous_bytes() -> int:
    """Resident memory less mapped files, which the system can drop. Only Linux tells them apart."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def return_free_memory() -> None:
    """Or what is allocated next could reuse it, and go unseen. Only glibc can be asked to."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class Peak:
    """The most anonymous memory added inside a `with` block.

    It polls, because the kernel's own high-water mark includes mapped files.
    """

    def __enter__(self) -> "Peak":
        self._start = self._most = anonymous_bytes()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        self._thread.join()

    def mib(self) -> float:
        return (max(self._most, anonymous_bytes()) - self._start) / MIB

    def _watch(self) -> None:
        while not self._done.wait(_POLL_SECONDS):
            self._most = max(self._most, anonymous_bytes())
