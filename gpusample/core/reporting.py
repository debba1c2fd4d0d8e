"""Talking to the user: progress bars, warnings and sizes."""

import logging
import os
import sys
import warnings
from typing import NoReturn

from tqdm.auto import tqdm

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_said: set[str] = set()


def progress_bar(
    wanted: bool | None, label: str, total: int, unit: str
) -> "tqdm[NoReturn] | _NoBar":
    """A bar. With `wanted=None` it appears on a terminal or notebook, after a second of work."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return (
        tqdm(
            desc=label,
            total=total,
            unit=unit,
            unit_scale=True,
            leave=bool(wanted),
            delay=0 if wanted else 1,
        )
        if wanted or (wanted is None and watched)
        else _NoBar()
    )


class _NoBar:
    """No bar. Even a disabled tqdm starts a monitor thread and makes a multiprocessing lock."""

    def __enter__(self) -> "_NoBar":
        return self

    def __exit__(self, *error: object) -> None:
        return None

    def update(self, done: int) -> None:
        return None


def warn_once(message: str) -> None:
    """Warns at the first line outside this package, once per process and message."""
    if message in _said:
        return
    _said.add(message)
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def tell_once(message: str) -> None:
    """A line on stderr, once per process and message, unless the logger "gpusample" is set up."""
    if message not in _said:
        _said.add(message)
        logging.getLogger("gpusample").warning("gpusample: %s", message)


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
