"""One copy of anything derived from the user's tensors, for as long as some loader uses it."""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
_copies: "weakref.WeakValueDictionary[Hashable, Any]" = weakref.WeakValueDictionary()
_lock = threading.RLock()


def identity(value: object) -> Hashable:
    """A key that changes if a value is replaced or edited through torch, valid while it lives."""
    if not isinstance(value, Tensor):
        return id(value)
    # Inference tensors count no edits, and values with a gradient are never copied.
    version = None if value.is_inference() or value.requires_grad else value._version
    plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return id(value), version, value.requires_grad, value.data_ptr() if plain else value.shape


def find(key: Hashable) -> Any:
    return _copies.get(key)


def shared(key: Hashable, make: Callable[[], T]) -> T:
    """The one copy under `key`. It must keep alive every value whose identity is in that."""
    with _lock:
        if (found := _copies.get(key)) is None:
            with torch.inference_mode(False), torch.no_grad():
                found = _copies[key] = make()
        return found
