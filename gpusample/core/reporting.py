"""Reporting to the user: progress bars, warnings, and named ranges for profilers."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Callable
from typing import NoReturn, ParamSpec, TypeVar

import torch
from torch.autograd import profiler
from tqdm.auto import tqdm

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_said: set[str] = set()
P = ParamSpec("P")
T = TypeVar("T")
BATCH = "gpusample.batch"  # all that the caller's thread does for one batch
SAMPLE = "gpusample.sample"
GATHER = "gpusample.gather"
WAIT = "gpusample.wait"  # for the GPU, or for another thread
# A tool that records NVTX ranges names itself in this variable before the process starts.
_NSIGHT = "NVTX_INJECTION64_PATH" in os.environ and torch.version.cuda is not None


def progress_bar(
    wanted: bool | None, label: str, total: int, unit: str
) -> "tqdm[NoReturn] | _NoBar":
    """Return a progress bar, which shows nothing if `wanted` is False.

    With `wanted=None` it appears on a terminal or in a notebook, after a second of work.
    """
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (wanted or (wanted is None and watched)):
        return _NoBar()
    delay = 0 if wanted else 1
    return tqdm(
        desc=label, total=total, unit=unit, unit_scale=True, leave=bool(wanted), delay=delay
    )


class _NoBar:
    """A bar that shows nothing. Even a disabled tqdm starts a thread and makes a process lock."""

    def __enter__(self) -> "_NoBar":
        return self

    def __exit__(self, *error: object) -> None:
        return None

    def update(self, done: int) -> None:
        return None


def warn_once(message: str) -> None:
    """Warn at the first line outside this package and torch, once per process and message."""
    if message in _said:
        return
    _said.add(message)
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith((_PACKAGE, _TORCH)):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def tell_once(message: str) -> None:
    """Log a message once per process: on stderr, unless the logger "gpusample" is set up."""
    if message not in _said:
        _said.add(message)
        logging.getLogger("gpusample").warning("gpusample: %s", message)


def format_bytes(count: float) -> str:
    """Return a number of bytes as text, such as "1.5 GiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def ranged(name: str, work: Callable[P, T]) -> Callable[P, T]:
    """Return `work` wrapped in a named profiler range, or unchanged if no profiler is recording."""
    if not (profiler._is_profiler_enabled or _NSIGHT):  # unlike torch's function, on any thread
        return work
    return _inside(name, work)


def _inside(name: str, work: Callable[P, T]) -> Callable[P, T]:
    def recorded(*args: P.args, **kwargs: P.kwargs) -> T:
        with contextlib.ExitStack() as ranges:
            if _NSIGHT:
                ranges.enter_context(torch.cuda.nvtx.range(name))
            if profiler._is_profiler_enabled:
                ranges.enter_context(profiler.record_function(name))
            return work(*args, **kwargs)

    return recorded
