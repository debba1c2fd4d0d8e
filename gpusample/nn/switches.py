"""Temporary changes to what all threads share, such as a flag of torch or a module's mode.

Saving and restoring goes wrong when two threads overlap: the second saves the changed value, and
puts it back for good. Here the first thread to come makes the change, and the last undoes it.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")
Undo = Callable[[], object]


@dataclass
class _Change:
    undo: Undo
    users: int = 0


_lock = threading.RLock()
_changes: dict[tuple[object, int], _Change] = {}


@contextlib.contextmanager
def switched(change: Callable[[T], Undo], items: Iterable[T]) -> Iterator[None]:
    """Keeps `change(item)` in force for each item. It returns the function that undoes it."""
    keys = []
    try:
        with _lock:
            for item in items:
                if (key := (change, id(item))) not in _changes:
                    _changes[key] = _Change(change(item))
                _changes[key].users += 1
                keys.append(key)
        yield
    finally:
        with _lock:
            for key in reversed(keys):
                _changes[key].users -= 1
                if not _changes[key].users:
                    _changes.pop(key).undo()


def assign(owner: object, name: str, value: object) -> Undo:
    """Sets an attribute of a class or a Python module, which may have only inherited it."""
    old = vars(owner).get(name)
    setattr(owner, name, value)
    if old is None:
        return functools.partial(delattr, owner, name)
    return functools.partial(setattr, owner, name, old)
