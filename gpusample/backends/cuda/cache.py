"""Doing without CuPy's disk cache where that is full or out of reach.

CuPy checks a cached file's hash itself, but lets the errors of the file system through.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
_FOLDER, _IN_MEMORY = "CUPY_CACHE_DIR", "CUPY_CACHE_IN_MEMORY"


def before_import() -> None:
    """Importing CuPy makes the cache's folder, and fails if it cannot."""
    if "cupy" not in sys.modules:
        try:
            folder = os.environ.get(_FOLDER, os.path.expanduser("~/.cupy/kernel_cache"))
            os.makedirs(folder, exist_ok=True)
        except OSError:  # any folder that exists will do, since nothing is written to it
            os.environ.update({_FOLDER: str(Path(__file__).parent), _IN_MEMORY: "1"})


def compiled(compile_: Callable[[], T]) -> T:
    """Calls something that compiles. If only the cache is in its way, that is switched off."""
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
