"""One copy of anything derived from the user's tensors, for as long as some loader uses it."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from gpusample.core.changes import content_hash, identity
from gpusample.core.graph import CPU

T = TypeVar("T")
_copies: "weakref.WeakValueDictionary[Hashable, Any]" = weakref.WeakValueDictionary()
_derived: dict[Hashable, tuple[Sequence["weakref.ref[Tensor]"], object]] = {}
_lock = threading.RLock()


def find(key: Hashable) -> Any:
    """Return the shared copy under a key, or None."""
    return _copies.get(key)


def shared(key: Hashable, make: Callable[[], T], device: torch.device = CPU) -> T:
    """Return the one copy under `key`, which `make` makes on `device` if there is none.

    The copy must keep alive every value whose identity is in the key.
    """
    with _lock:
        if (found := _copies.get(key)) is None:
            with torch.inference_mode(False), torch.no_grad():
                found = make()
            _complete(device)
            _copies[key] = found
        return found


def _complete(device: torch.device) -> None:
    """Wait for what has just been made, since another thread may read it on any stream."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def invalidate(is_stale: Callable[[Any], bool]) -> None:
    """Stop handing out the copies that `is_stale` picks. Whoever holds one keeps it."""
    with _lock:
        for key in [key for key, copy in _copies.items() if is_stale(copy)]:
            _copies.pop(key, None)


def derived(
    purpose: Hashable,
    sources: Sequence[object],
    make: Callable[[], Iterable[Tensor]],
    keep: object = None,
) -> list[Tensor]:
    """Return the shared tensors that `make` gives for `sources`. Nobody may edit them.

    They are the same objects for as long as all of them live and the sources keep their identity,
    so what is made from them in turn can be shared by theirs. A source must be gpusample's own, or
    else its hash must be in `purpose`. `keep` lives as long as the tensors, as any value must whose
    identity is in `purpose`.
    """
    key = purpose, *map(identity, sources)
    with _lock:
        references, _ = _derived.get(key, ((), ()))
        followed = (reference() for reference in references)
        found = [tensor for tensor in followed if tensor is not None]
        for tensor in found:  # torch asks for this after following a weak reference
            tensor._fix_weakref()  # type: ignore[attr-defined]
        if 0 < len(found) == len(references):
            return found
        with torch.inference_mode(False), torch.no_grad():
            made = [tensor.detach() for tensor in make()]  # no source then keeps itself alive
        for device in {tensor.device for tensor in made}:
            _complete(device)
        forget = _derived.pop
        references = [weakref.ref(tensor, lambda _: forget(key, None)) for tensor in made]
        _derived[key] = references, (sources, keep)
        return made


def snapshot(tensor: Tensor) -> Tensor:
    """Return a shared, contiguous copy on the host, safe from later edits."""
    return derived("copy", [tensor], lambda: [tensor.to("cpu", copy=True).contiguous()])[0]


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a shared `tensor.to(device)`, for a tensor that nobody edits."""
    if tensor.device == device:
        return tensor
    return derived(device, [tensor], lambda: [tensor.to(device)])[0]


def by_content(
    purpose: Hashable, value: object, vector: Tensor, make: Callable[[], Tensor]
) -> Tensor:
    """Share what `make` gives for a user's `value`, for as long as that holds the same `vector`."""
    origin = value if not isinstance(value, Tensor) or value._base is None else value._base
    place = id(origin), vector.device, vector.data_ptr() if isinstance(value, Tensor) else None
    return derived((purpose, place, content_hash(vector)), [], lambda: [make()], keep=origin)[0]
