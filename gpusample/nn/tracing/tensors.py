"""Questions about tensors, their memory and torch's modes, which hold under torch.compile too."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

T = TypeVar("T")
Modes = tuple[bool, torch.dtype | None, torch.dtype | None]  # gradients, and autocast by device
UNSEEN = 0  # stands for the memory of every tensor that has no storage to show
PLAIN = (bool, int, float, str, type(None))
_PLAIN = frozenset(PLAIN)  # for a quick test of a value's own class
_WITH_STORAGE = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)


def is_dense(value: object) -> bool:
    """Return whether it is an ordinary tensor, or what torch.compile puts in the place of one."""
    return type(value) in _WITH_STORAGE and value.layout == torch.strided and not value.is_nested  # type: ignore[attr-defined]


def is_on_host(tensor: Tensor) -> bool:
    """Return whether a tensor's values can be read at no cost."""
    return type(tensor) is Tensor and tensor.is_cpu


def storage_of(tensor: Tensor) -> int:
    """Return a number that all views of the same memory share."""
    has_storage = type(tensor) in _WITH_STORAGE and torch._C._has_storage(tensor)
    return tensor.untyped_storage()._cdata if has_storage else UNSEEN


def memory_of(tensors: Iterable[Tensor | None]) -> set[int]:
    """Return the `storage_of` of each of some tensors."""
    return {storage_of(tensor) for tensor in tensors if tensor is not None}


def is_same_size(first: Any, second: Any) -> bool:
    """Return whether two sizes are equal. A compiler's symbols must be equal in every batch."""
    if type(first) is int and type(second) is int:
        return first == second
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # imports SymPy

    return statically_known_true(first == second)


def size_hint(size: Any) -> int:
    """Return a size, or its value in the batch that is being compiled, which need not recur."""
    return size if type(size) is int else int(size.node.hint)


def map_nested(item: Any, kind: Any, change: Callable[[Any], object]) -> Any:
    """Return `item` with each instance of `kind` changed, however deep in lists, tuples, dicts."""
    form = type(item)
    if form is tuple or form is list:
        return form(
            [part if type(part) in _PLAIN else map_nested(part, kind, change) for part in item]
        )
    if form is dict:
        return {key: map_nested(part, kind, change) for key, part in item.items()}
    if isinstance(item, kind):
        return change(item)
    if isinstance(item, tuple) and find_nested([*item], kind):
        return like_sequence(item, map_nested([*item], kind, change))
    return item


def like_sequence(old: list[Any] | tuple[Any, ...], parts: list[Any]) -> Any:
    """Return other parts in the class of a list or a tuple, which may be a named one."""
    return getattr(type(old), "_make", type(old))(parts)


def find_nested(item: Any, kind: Any) -> list[Any]:
    """Return the instances of `kind` in `item`, however deep in lists, tuples and dicts."""
    parts, waiting = [], [item]
    while waiting:
        item = waiting.pop()
        form = type(item)
        if form is tuple or form is list:
            waiting += item
        elif form is dict:
            waiting += item.values()
        elif form in _PLAIN:
            continue
        elif isinstance(item, kind):
            parts.append(item)
        elif isinstance(item, tuple):
            waiting += item
    return parts[::-1]


def once(function: Callable[[], T]) -> Callable[[], T]:
    """Cache a function of no arguments. `functools.cache` takes twenty times as long to set up."""
    results: list[T] = []

    def cached() -> T:
        if not results:
            results.append(function())
        return results[0]

    return cached


def current_modes() -> Modes:
    """Return whether gradients are on, and autocast's dtype on the CPU and on CUDA."""
    if not torch._C._is_any_autocast_enabled():
        return torch.is_grad_enabled(), None, None
    enabled, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    return (
        torch.is_grad_enabled(),
        dtype("cpu") if enabled("cpu") else None,
        dtype("cuda") if enabled("cuda") else None,
    )


@contextlib.contextmanager
def with_modes(modes: Modes) -> Iterator[None]:
    """Set the gradient and autocast modes that `current_modes` has returned."""
    with contextlib.ExitStack() as stack:
        for device, dtype, now in zip(("cpu", "cuda"), modes[1:], current_modes()[1:], strict=True):
            if dtype != now:
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
        stack.enter_context(torch.set_grad_enabled(modes[0]))
        yield


def as_matrix(tensor: Tensor) -> Tensor:
    """Return a tensor with all dimensions but the first flattened into one."""
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(tensor.size(0), math.prod(tensor.shape[1:]))
