"""Where readers put the arrays that they make."""

import contextlib
import errno
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

import numpy as np

from gpusample.core.reporting import progress_bar

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # a sink's faults, and not its source's


class Bar(Protocol):
    def update(self, done: int, /) -> object: ...


class Sink:
    """A place for arrays that arrive in parts. This one is memory; `prepare` has one on disk.

    With a `limit`, only that many nodes are wanted, and readers may leave the rest unread.
    """

    in_memory = True

    def __init__(self, progress: bool | None = False, limit: int | None = None) -> None:
        self._progress, self.limit = progress, limit

    def bar(self, label: str, total: int | None, unit: str = "") -> AbstractContextManager[Bar]:
        """A bar, or just a count if `total` is None. No work gets neither."""
        return progress_bar(False if total == 0 else self._progress, label, total or 0, unit)

    def need(self, size: int) -> None:
        """Fails now, and not after an hour, if `size` more bytes are known not to fit."""

    def counted(self, label: str, parts: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
        """The same parts, of `size` bytes in all, with a check for room and a progress bar."""
        self.need(size)
        with self.bar(label, size, "B") as bar:
            for part in parts:
                yield part
                bar.update(part.nbytes)

    def collect(
        self, parts: Iterable[np.ndarray], dtype: np.dtype, shape: Sequence[int]
    ) -> np.ndarray:
        """A row-major array that begins with the parts' elements. Any others are arbitrary."""
        array = np.empty(shape, dtype)
        flat, done = array.reshape(-1), 0
        for part in parts:
            flat[done : done + part.size] = part.reshape(-1)
            done += part.size
        return array

    def spool(self, parts: Iterable[np.ndarray], dtype: np.dtype, *row_shape: int) -> np.ndarray:
        """The parts' rows, whose number is not known beforehand."""
        return np.concatenate([np.empty((0, *row_shape), dtype), *parts], dtype=dtype)

    @contextlib.contextmanager
    def spill_folder(self) -> Iterator[Path]:
        """A folder for what does not fit in a reader's memory. It is removed afterwards."""
        with tempfile.TemporaryDirectory(prefix="gpusample-") as folder:
            yield Path(folder)
