"""Looks into a model's modules, and changes them or torch's flags for one forward pass.

Saving and restoring goes wrong when two threads overlap: the second saves the changed value, and
puts it back for good. Here the first thread to come makes the change, and the last undoes it.
"""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.module_tracker import ModuleTracker

T = TypeVar("T")
Undo = Callable[[], object]
_lock = threading.RLock()
M = TypeVar("M", bound=nn.Module)
StandIn = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_stand_in: contextvars.ContextVar[StandIn | None] = contextvars.ContextVar("stand_in", default=None)
_MODULE_OWN = frozenset([*vars(nn.Module()), "forward"])  # which another thread may be intercepting


@dataclass
class _Change:
    undo: Undo
    users: int = 0


_changes: dict[tuple[object, int], _Change] = {}


@contextlib.contextmanager
def switched(change: Callable[[T], Undo], items: Iterable[T]) -> Iterator[None]:
    """Keep `change(item)` in force for each item. `change` returns the function that undoes it."""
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
    """Set an attribute of a class or a Python module, and return the function that undoes that."""
    old = vars(owner).get(name)
    setattr(owner, name, value)
    if old is None:
        return functools.partial(delattr, owner, name)
    return functools.partial(setattr, owner, name, old)


def walk(model: nn.Module) -> list[nn.Module]:
    """Return `model.modules()` in another order, in a tenth of the time."""
    modules, seen = [model], {id(model)}
    for module in modules:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


def shallow_copy(module: M, **changes: object) -> M:
    """Return a module with the same parts and some other attributes. The original is unchanged."""
    other = object.__new__(type(module))
    vars(other).update(vars(module), _modules=dict(module._modules))
    if _is_intercepted(other):
        del vars(other)["forward"]
    for name, value in changes.items():
        home: dict[str, Any] = other._modules if isinstance(value, nn.Module) else vars(other)
        home[name] = value
    return other


def frozen_copy(module: M) -> M:
    """Return a copy of a module that shares its tensors, and ignores later assignments to it."""
    if isinstance(module, torch.jit.ScriptModule):  # its state is not in Python
        return module
    parts = {
        name: part if part is None else frozen_copy(part) for name, part in module._modules.items()
    }
    tensors = {name: dict(vars(module)[name]) for name in ("_parameters", "_buffers")}
    return shallow_copy(module, _modules=parts, **tensors)


def is_hooked(module: nn.Module | None) -> bool:
    """Return whether a hook would see a module run, other than those of FlopCounterMode."""
    if module is None:
        return False
    own = module._forward_hooks, module._forward_pre_hooks
    if any(own) or module._backward_hooks or module._backward_pre_hooks:
        return True
    shared = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
    owners = (getattr(hook, "__self__", None) for hooks in shared for hook in hooks.values())
    return not all(isinstance(owner, ModuleTracker) for owner in owners)


def is_library_module(module: nn.Module) -> bool:
    """Return whether a module's class is torch's or PyG's, and not the user's."""
    return type(module).__module__.startswith(("torch.", "torch_geometric."))


def _is_intercepted(module: nn.Module) -> bool:
    return getattr(vars(module).get("forward"), "func", None) is _forward


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if (stand_in := _stand_in.get()) is None:  # another thread's call, say
        return type(module).forward(module, *args, **kwargs)
    return stand_in(module, args, kwargs)


@contextlib.contextmanager
def intercepting(modules: Iterable[nn.Module], stand_in: StandIn | None) -> Iterator[None]:
    """Send this thread's calls of the modules' `forward` to `stand_in`. Hooks run as usual."""
    token = _stand_in.set(stand_in)
    try:
        with switched(_intercept, modules):
            yield
    finally:
        _stand_in.reset(token)


def _intercept(module: nn.Module) -> Undo:
    if "forward" in vars(module):
        return lambda: None
    vars(module)["forward"] = forward = functools.partial(_forward, module)
    forward.__wrapped__ = type(module).forward.__get__(module)  # type: ignore[attr-defined]
    return lambda: vars(module).pop("forward", None)


class ModuleState:
    """The attributes of the user's own modules, which a forward pass may change."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._attributes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._contents: list[tuple[Any, Any]] = []
        for module in modules:
            if not is_library_module(module):
                own = _own(vars(module))
                self._attributes.append((vars(module), own))
                boxes = [value for value in own.values() if type(value) in (list, dict)]
                self._contents += [(box, box.copy()) for box in (*boxes, module._buffers)]

    def attributes_changed(self) -> bool:
        pairs = [(_own(now), old) for now, old in self._attributes] + self._contents
        return any(_ids(now) != _ids(old) for now, old in pairs)

    def restore_attributes(self) -> None:
        for now, old in self._attributes:
            for name in _own(now).keys() - old.keys():
                del now[name]
            now.update(old)
        for box, old in self._contents:
            box.clear()
            box.extend(old) if isinstance(box, list) else box.update(old)


def _own(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name not in _MODULE_OWN}


def _ids(box: Any) -> list[int]:
    return [*map(id, box.values() if isinstance(box, dict) else box)]
