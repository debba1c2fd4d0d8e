"""One pass over a loader."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from gpusample.engine.cursor import Cursor


class Pass(NamedTuple):
    """A place in an epoch, and what gives the same place after the data has been edited."""

    cursor: Cursor[object]
    follow: Callable[[Cursor[object]], Cursor[object]]


class _Loader(Protocol):
    def __len__(self) -> int: ...

    def _begin(self) -> Pass: ...


class BatchIterator:
    """A cursor that follows edits of the data, applies the user's transform, and suits threads.

    The epoch begins at the first `next`, so making an iterator, as Lightning does, skips none.
    A batch is counted when it is delivered. One whose transform has raised is counted when the
    caller asks for another, and is thus skipped, as by a DataLoader.
    """

    def __init__(self, loader: _Loader, transform: Callable[[object], object]) -> None:
        self._loader, self._transform = loader, transform
        self._pass: Pass | None = None
        self._over = self._uncounted = False
        self._lock = threading.RLock()

    def __iter__(self) -> "BatchIterator":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        with self._lock:
            self._count()
            batch = self._make()
            try:
                self._uncounted = True
                batch = self._transform(batch)
            except BaseException as error:
                self._uncounted &= isinstance(error, Exception)  # Ctrl-C is not the batch's fault
                raise
            self._count()
            return batch

    def _make(self) -> object:
        if self._over:
            raise StopIteration
        cursor, follow = self._pass = self._pass or self._loader._begin()
        if cursor.engine.edited_attributes():
            cursor.close()  # what was made ahead has the old values
            self._pass = Pass(cursor := follow(cursor), follow)
        try:
            return cursor.make()
        except StopIteration:
            self._count()
            raise

    def _count(self) -> None:
        """Counts the batch that has been made, if there is one, and notices the end."""
        if self._pass:
            cursor = self._pass.cursor
            cursor.epoch.batch, self._uncounted = cursor.epoch.batch + self._uncounted, False
            if cursor.is_over:  # let go of the engine, which the loader may replace
                self._over, self._pass = True, None
