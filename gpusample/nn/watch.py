"""Notices a change in the Python state that a model's forward pass may read.

That state is whatever the user's own code can reach by the names that occur in it: attributes of
modules, classes and other objects, globals, closures, defaults, and the contents of containers.
"""

import collections
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

PLAIN = (bool, int, float, str, type(None))
_LIBRARIES = {"torch", "torch_geometric", "gpusample", "numpy", *sys.stdlib_module_names}
_INSTALLED = ("site-packages", "dist-packages")
_CONTAINERS = (list, tuple, set, frozenset, collections.deque)
_PARTS = ("_modules", "_forward_hooks", "_forward_pre_hooks")
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}
_IMPLICIT = "forward __call__ __getattr__ __getitem__ __iter__ __len__ __bool__ __float__"
_MISSING = object()


class Watch:
    """The state as it is now. The contents of tensors are no part of it."""

    def __init__(self, model: nn.Module, batch_class: type) -> None:
        self._packages = {_package(type(module).__module__) for module in model.modules()}
        self.names = set(_IMPLICIT.split())
        self._reads: list[tuple[Callable[[], Any], Any]] = []
        self._seen: dict[int, object] = {}
        objects: list[tuple[object, set[str]]] = []  # each with the names that were looked up
        pending: list[object] = [model, batch_class]
        while pending:
            while pending:
                item = pending.pop()
                if id(item) not in self._seen and not isinstance(item, (*PLAIN, Tensor)):
                    self._seen[id(item)] = item
                    pending += self._contents(item)
                    objects.append((item, set()))
            for item, done in objects:  # code that was found later may have brought new names
                pending += self._attributes(item, self.names - done)
                done |= self.names

    def holds(self) -> bool:
        """Whether all is still as it was."""
        return all((now := read()) is old or _is_same(now, old) for read, old in self._reads)

    def _read(self, function: Callable[..., Any], *args: object) -> Any:
        read = functools.partial(function, *args)
        # The compiler follows a tensor itself, and a new one in its place is no change.
        if not isinstance(value := read(), Tensor):
            self._reads.append((read, value))
        return value

    def _contents(self, item: Any) -> Iterator[object]:
        yield type(item)
        if isinstance(item, nn.Module):
            own = vars(item)
            # A library's code is not read for names. Its private attributes are caches.
            inherits = any(map(_is_library_layer, type(item).__mro__))
            public = [name for name in own if inherits and name[0] != "_"]
            for name in (*_PARTS, *public):
                yield self._read(own.get, name, _MISSING)
        elif isinstance(item, dict):
            yield from self._read(_entries, item)
        elif isinstance(item, _CONTAINERS):
            yield from self._read(tuple, item)
        elif isinstance(item, np.ndarray):
            self._read(item.tobytes)
        elif isinstance(item, type):
            yield from item.__bases__
        elif isinstance(item, functools.partial):
            yield from (item.func, item.args, item.keywords)
        elif isinstance(item, property):
            yield item.fget
        elif isinstance(item, types.MethodType | staticmethod | classmethod):
            yield from (item.__func__, getattr(item, "__self__", None))
        elif isinstance(item, types.FunctionType):
            yield from self._of_function(item)

    def _of_function(self, function: Any) -> Iterator[object]:
        yield vars(function).get("__wrapped__")
        package = _package(function.__globals__.get("__name__"))
        installed = any(folder in function.__code__.co_filename for folder in _INSTALLED)
        if package in _LIBRARIES or (installed and package not in self._packages):
            return  # what a library's globals hold are its caches
        names = set(_names_in(function.__code__))
        self.names |= names
        yield from (function.__defaults__, function.__kwdefaults__)
        for name in names & function.__globals__.keys():
            yield self._read(function.__globals__.get, name, _MISSING)
        for cell in function.__closure__ or ():
            yield self._read(_in_cell, cell)

    def _attributes(self, item: Any, names: set[str]) -> Iterator[object]:
        if isinstance(item, type | types.ModuleType) and _is_from_library(item):
            return
        own, names = getattr(item, "__dict__", None), names - _OF_EVERY_MODULE
        for name in names:
            if isinstance(getattr(type(item), name, None), types.MemberDescriptorType):
                if not _is_from_library(type(item)):  # a slot
                    yield self._read(getattr, item, name, _MISSING)
            elif own is not None and name in own:
                yield self._read(own.get, name, _MISSING)
        if own is not None and (absent := names - own.keys() - {"forward"}):
            self._read(own.keys().isdisjoint, absent)  # as for getattr with a default


def _is_library_layer(kind: type) -> bool:
    return "forward" in vars(kind) and kind is not nn.Module and _is_from_library(kind)


def _is_from_library(item: Any) -> bool:
    name = item.__name__ if isinstance(item, types.ModuleType) else item.__module__
    return _package(name) in _LIBRARIES


def _package(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # as for getattr
            yield constant


def _entries(mapping: dict[Any, Any]) -> tuple[Any, ...]:
    return (*mapping, *mapping.values())


def _in_cell(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # nothing has been assigned yet
        return _MISSING


def _is_same(now: Any, old: Any) -> bool:
    if now is old:
        return True
    if type(now) is not type(old):
        return False
    if type(old) is tuple:
        if len(now) != len(old):
            return False
        return all(map(operator.is_, now, old)) or all(map(_is_same, now, old))
    return isinstance(old, (*PLAIN, bytes, np.generic)) and bool(now == old)
