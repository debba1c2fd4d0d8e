"""One copy of anything derived from the user's tensors, for as long as some loader uses it."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor

from gpusample.core.devices import CPU
from gpusample.memory.stamps import same_bits, stamp

T = TypeVar("T")
_Reader = Callable[[object, str, int, str], Tensor]
_copies: "weakref.WeakValueDictionary[Hashable, Any]" = weakref.WeakValueDictionary()
_derived: dict[Hashable, tuple[Sequence["weakref.ref[Tensor]"], object]] = {}
_lock = threading.RLock()
_reread: ContextVar[set[Hashable] | None] = ContextVar("reread", default=None)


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


def shared(key: Hashable, make: Callable[[], T], device: torch.device = CPU) -> T:
    """The one copy under `key`. It must keep alive every value whose identity is in that.

    `device` is where `make` works.
    """
    with _lock:
        if (found := _copies.get(key)) is None:
            with torch.inference_mode(False), torch.no_grad():
                found = make()
            _complete(device)
            _copies[key] = found
        return found


def _complete(device: torch.device) -> None:
    """Waits for what has just been made, since another thread may read it on any stream."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def withdraw(is_stale: Callable[[Any], bool]) -> None:
    """Stops handing out some copies. Those who hold one keep it."""
    with _lock:
        for key in [key for key, copy in _copies.items() if is_stale(copy)]:
            _copies.pop(key, None)


@contextlib.contextmanager
def rereading(wanted: bool = True) -> Iterator[None]:
    """Has `derived` make everything once more, and replace what an uncounted edit has outdated."""
    token = _reread.set(set() if wanted else None)
    try:
        yield
    finally:
        _reread.reset(token)


def derived(
    purpose: Hashable,
    sources: Sequence[object],
    make: Callable[[], Iterable[Tensor]],
    keep: object = None,
) -> list[Tensor]:
    """The tensors that `make` gives for `sources`. Nobody may edit them.

    They are the same objects for as long as all of them live and no source is edited, so what is
    made from them in turn can be shared by their identity. `keep` lives as long, as any value
    must whose identity is in `purpose`.
    """
    key = purpose, *map(stamp, sources)
    with _lock:
        references, _ = _derived.get(key, ((), ()))
        found = [tensor for reference in references if (tensor := reference()) is not None]
        for tensor in found:  # torch asks for this after following a weak reference
            tensor._fix_weakref()  # type: ignore[attr-defined]
        whole, reread = 0 < len(found) == len(references), _reread.get()
        if whole and (reread is None or key in reread):
            return found
        with torch.inference_mode(False), torch.no_grad():
            made = [tensor.detach() for tensor in make()]  # no source then keeps itself alive
        if reread is not None:
            reread.add(key)
        if whole and all(map(same_bits, found, made)):
            return found
        for device in {tensor.device for tensor in made}:
            _complete(device)
        forget = _derived.pop
        references = [weakref.ref(tensor, lambda _: forget(key, None)) for tensor in made]
        _derived[key] = references, (sources, keep)
        return made


def snapshot(tensor: Tensor) -> Tensor:
    """A shared, contiguous copy on the host, safe from later edits."""
    return derived("copy", [tensor], lambda: [tensor.to("cpu", copy=True).contiguous()])[0]


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, shared, for a tensor that nobody edits."""
    if tensor.device == device:
        return tensor
    return derived(device, [tensor], lambda: [tensor.to(device)])[0]


def read_once(read: _Reader) -> _Reader:
    """Shares what `read(value, name, length, per)` checks and converts. Errors use the strings."""

    @functools.wraps(read)
    def once(value: object, name: str, length: int, per: str) -> Tensor:
        return derived((read, length), [value], lambda: [read(value, name, length, per)])[0]

    return once
