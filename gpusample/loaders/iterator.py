"""One pass over a loader."""

from collections.abc import Callable
from typing import Any, Protocol

from gpusample.engine.cursor import Cursor


class _Loader(Protocol):
    def __len__(self) -> int: ...

    def _begin(self) -> Cursor[object]: ...

    def _follow(self, cursor: Cursor[object]) -> Cursor[object]: ...


class BatchIterator:
    """A cursor that follows edits of the data, and applies the user's transform.

    The epoch begins at the first `next`, so making an iterator, as Lightning does, skips none.
    """

    def __init__(self, loader: _Loader, transform: Callable[[object], object]) -> None:
        self._loader, self._transform = loader, transform
        self._cursor: Cursor[object] | None = None
        self._over = False

    def __iter__(self) -> "BatchIterator":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._over:
            raise StopIteration
        cursor = self._cursor = self._cursor or self._loader._begin()
        if cursor.engine.edited():
            cursor.close()  # what was made ahead has the old values
            cursor = self._cursor = self._loader._follow(cursor)
        try:
            batch = next(cursor)
        finally:
            if cursor.is_over:  # let go of the engine, which the loader may replace
                self._over, self._cursor = True, None
        return self._transform(batch)
