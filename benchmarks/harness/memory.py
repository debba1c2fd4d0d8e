"""Measuring the memory that this process uses."""

import ctypes
import gc
import json
import sys
import tempfile
import threading
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

MIB = 2**20
_POLL_SECONDS = 0.004


def anonymous_bytes() -> int:
    """Return the resident memory less mapped files, which the system can drop.

    Only Linux tells the two apart.
    """
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def return_free_memory() -> None:
    """Give freed memory back to the system, or what is allocated next could reuse it unseen.

    Only glibc can be asked to.
    """
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def tensor_peak(work: Callable[[], object], device: torch.device) -> float:
    """Return the most MiB that the tensors made by `work` hold at once.

    The process's size would not show it, since the allocator keeps and reuses freed memory.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / MIB
    cpu = torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[cpu], profile_memory=True) as profile:
        tracemalloc.start()  # a batch's large tensors are NumPy's memory, and last to the end
        try:
            work()
            arrays = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        profile.export_chrome_trace(str(trace))
        events = [
            e for e in json.loads(trace.read_text())["traceEvents"] if e["name"] == "[memory]"
        ]
    held = most = 0
    for event in sorted(events, key=lambda event: event["ts"]):
        held += event["args"]["Bytes"]
        most = max(most, held)
    return (most + arrays) / MIB


class Peak:
    """A context manager that measures the most anonymous memory added inside it.

    It polls, because the kernel's own high-water mark includes mapped files.
    """

    def __enter__(self) -> "Peak":
        return_free_memory()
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
