"""Switches CuPy's disk cache off where it is full or cannot be written.

CuPy checks a cached file's hash itself, but lets the errors of the file system through. This module
runs before CuPy is imported, so it must not import CuPy or the launcher.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
_FOLDER, _IN_MEMORY = "CUPY_CACHE_DIR", "CUPY_CACHE_IN_MEMORY"


def before_import() -> None:
    """Make CuPy's cache folder, or switch the cache off, since the import fails without one."""
    if "cupy" not in sys.modules:
        try:
            folder = os.environ.get(_FOLDER, os.path.expanduser("~/.cupy/kernel_cache"))
            os.makedirs(folder, exist_ok=True)
        except OSError:  # any folder that exists will do, since nothing is written to it
            os.environ.update({_FOLDER: str(Path(__file__).parent), _IN_MEMORY: "1"})


def compiled(compile_: Callable[[], T]) -> T:
    """Return `compile_()`. If only the disk cache makes it fail, switch that off and retry."""
    try:
        return compile_()
    except OSError as error:
        if not error.errno or os.environ.get(_IN_MEMORY) == "1":
            raise
    os.environ[_IN_MEMORY] = "1"
    try:
        return compile_()
    except Exception:
        del os.environ[_IN_MEMORY]
        raise
