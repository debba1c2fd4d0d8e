"""Takes a trimmed model through `torch.compile`, and guards the Python state that it reads.

Dynamo sees one opaque call, with every tensor and plain attribute of the model and the batch among
its arguments, so that it guards them all. One more guard covers the rest of the Python state that
the model can reach. The compiler's next stage runs the call on stand-ins, and keeps the operators
that result.
"""

import collections
import contextlib
import functools
import operator
import random
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.data import Data, HeteroData

from gpusample.nn.arguments import parameters, wanted_fields
from gpusample.nn.tracing.modules import ModuleState, is_library_module, walk
from gpusample.nn.tracing.tensors import PLAIN
from gpusample.pyg import private
from gpusample.storage.other_stores import Deferred

_LIBRARIES = {"torch", "torch_geometric", "gpusample", "numpy", *sys.stdlib_module_names}
_INSTALLED = ("site-packages", "dist-packages")
_CONTAINERS = (list, tuple, set, frozenset, collections.deque)
_PARTS = ("_modules", "_forward_hooks", "_forward_pre_hooks")
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}
_IMPLICIT = "forward __call__ __getattr__ __getitem__ __iter__ __len__ __bool__ __float__"
_MISSING = object()
Path = tuple[str, ...]  # from the model to an attribute
Form = tuple[str, Any]
_BATCH, _DEFERRED = "the batch", "a deferred field"
_COUNTS = ("num_sampled_nodes", "num_sampled_edges", "batch_size")
_modules: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


class StateWatch:
    """A record of the Python state that a model can reach, without the contents of tensors.

    That state is whatever the user's own code can reach by the names that occur in it: attributes
    of modules, classes and other objects, globals, closures, defaults, and the contents of
    containers.
    """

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
        """Return whether all of the state is still as it was."""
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


def register(key: str, module: nn.Module) -> None:
    """Let the compiled call find a trimmed model by a key, since it cannot be given a module."""
    _modules[key] = module


def forward(key: str, model: nn.Module, batch: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a trimmed model as one opaque call, with all that Dynamo must guard as arguments."""
    attributes, named = [], _guard_state(key, type(batch))
    for path in _paths(key):
        item: Any = model
        for name in path[:-1]:
            item = item._modules[name]
        attributes.append(getattr(item, path[-1]))
    args = [_BATCH if item is batch else item for item in args]
    kwargs = {name: _BATCH if item is batch else item for name, item in kwargs.items()}
    given = [item for item in (*args, *kwargs.values()) if isinstance(item, str) and item == _BATCH]
    shown = bool(given) or (not args and _takes_the_batch(key))
    wanted, stores = () if args else _required(key), []
    for owner, fields in private.raw_stores(batch).items():
        own: dict[str, Any] = {}
        for name in fields:
            # The real count varies, and a mere look at it would make the step compile again.
            unseen = name == "batch_size" and "pad_input_mask" in fields and not shown
            item = 0 if unseen else fields[name]
            if isinstance(item, Deferred):
                unread = item.rows is None and item.table is not None
                own[name] = (
                    (_DEFERRED, item.table, item.index, item.real) if unread else item.read()
                )
            else:
                needed = name in _COUNTS or name in (named if shown else wanted)
                if needed or isinstance(item, Tensor) or (shown and isinstance(item, PLAIN)):
                    own[name] = item
        stores.append((owner, own))
    tensors = _run(key, attributes, stores, args, kwargs)
    return _rebuilt(_last_form(key), tensors)


def _form(item: object, tensors: list[Tensor]) -> Form:
    """Return an output's structure as constants, and append its tensors to `tensors`."""
    if isinstance(item, Tensor):
        tensors.append(item)
        return "tensor", len(tensors) - 1
    if isinstance(item, dict):
        return "dict", tuple((key, _form(part, tensors)) for key, part in item.items())
    if isinstance(item, list | tuple) and not hasattr(item, "_fields"):
        return type(item).__name__, tuple(_form(part, tensors) for part in item)
    if not isinstance(item, PLAIN):
        raise TypeError(
            f"the model returns a {type(item).__name__}, which a compiled trim cannot: return "
            "tensors, in plain tuples, lists or dicts"
        )
    return "constant", item


def _rebuilt(form: Form, tensors: Any) -> Any:
    kind, content = form
    if kind == "dict":
        return {key: _rebuilt(part, tensors) for key, part in content}
    if kind in ("list", "tuple"):
        parts = [_rebuilt(part, tensors) for part in content]
        return parts if kind == "list" else tuple(parts)
    return tensors[content] if kind == "tensor" else content


@torch.compiler.assume_constant_result
def _last_form(key: str) -> Form:
    """Return the structure of the output that Dynamo has just had computed on stand-ins."""
    return _modules[key].last_form


class _Guard:
    """What Dynamo asks before each step. Dynamo keeps it, so it must not keep the model."""

    def __init__(self, watch: StateWatch) -> None:
        self._watch = weakref.ref(watch)

    @property
    def holds(self) -> bool:
        return (watch := self._watch()) is not None and watch.holds()


@torch.compiler.assume_constant_result
def _guard_state(key: str, kind: type) -> tuple[str, ...]:
    """Make the step compile again when the state changes, and return the names in its code."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, GlobalSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    module = _modules[key]
    module.batch_class, watch = kind, StateWatch(module._model, kind)
    if torch._guards.TracingContext.try_get() is not None:  # not so after a graph break
        module.watches.append(watch)
        output = InstructionTranslator.current_tx().output
        source = GlobalSource(output.install_global("gpusample_guard", _Guard(watch)))
        install_guard(AttrSource(source, "holds").make_guard(GuardBuilder.CONSTANT_MATCH))
    return tuple(sorted(watch.names))


@torch.compiler.assume_constant_result
def _required(key: str) -> tuple[str, ...]:
    declared = parameters(_modules[key]._model).values()
    return tuple(p.name.removesuffix("_dict") for p in declared if p.default is p.empty)


@torch.compiler.assume_constant_result
def _paths(key: str) -> tuple[Path, ...]:
    """Return the paths of the model's tensors and plain attributes."""
    paths: list[Path] = []
    for name, module in _modules[key]._model.named_modules():
        library = is_library_module(module)
        own = {k: v for k, v in vars(module).items() if not (library and k.startswith("_"))}
        for attribute, item in (own | module._parameters | module._buffers).items():
            if nn.parameter.is_lazy(item):
                raise RuntimeError("the model has lazy parameters: call it once before compiling")
            listed = type(item) in (list, tuple) and all(type(part) in PLAIN for part in item)
            if isinstance(item, Tensor) or type(item) in PLAIN or listed:
                paths.append((*filter(None, name.split(".")), attribute))
    return tuple(paths)


@torch.compiler.assume_constant_result
def _takes_the_batch(key: str) -> bool:
    model = _modules[key]._model
    usual: Any = {None: dict.fromkeys(["x", "edge_index", *list(parameters(model))[1:]])}
    return None in wanted_fields(model, usual, ()).values()


@torch.compiler.allow_in_graph
def _run(key: str, attributes: Any, stores: Any, args: Any, kwargs: Any) -> Any:
    return _call(key, attributes, stores, args, kwargs)


@torch.compiler.disable  # after a graph break, Dynamo would go on into it
def _call(key: str, attributes: Any, stores: Any, args: Any, kwargs: Any) -> Any:
    module = _modules[key]
    batch = HeteroData() if issubclass(module.batch_class, HeteroData) else Data()
    for owner, fields in stores:
        storage = batch.stores[0] if owner is None else batch[owner]
        items = {name: _opened(item) for name, item in fields.items()}
        private.defer(storage).update(items)
    object.__setattr__(batch, "__class__", module.batch_class)  # with its methods and properties

    def restored(item: object) -> object:
        return batch if isinstance(item, str) and item == _BATCH else _plain(item)

    args, kwargs = tuple(map(restored, args)), {k: restored(v) for k, v in kwargs.items()}
    with _holding(module._model, dict(zip(_paths(key), attributes, strict=True))):
        snapshot = ModuleState(walk(module._model))
        watch = StateWatch(module._model, module.batch_class)
        generators = _generator_states()
        out = module.run(module._model, batch, args, kwargs, fixed=True)
        if snapshot.attributes_changed() or not watch.holds() or module.kept_a_tensor:
            snapshot.restore_attributes()
            raise RuntimeError(
                "the model assigns to its own attributes or to other Python state, or it or a hook "
                "keeps a tensor. A compiled trim would do so only once: edit a buffer in place, "
                "or do not compile"
            )
        if _generator_states() != generators:
            raise RuntimeError(
                "the model draws random numbers from Python or NumPy. A compiled trim would draw "
                "them only once: draw them with torch, or do not compile"
            )
    tensors: list[Tensor] = []
    module.last_form = _form(out, tensors)
    return tuple(tensors)


def _generator_states() -> tuple[object, ...]:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), bytes(keys), *rest  # type: ignore[arg-type]


def _opened(item: object) -> object:
    deferred = (
        isinstance(item, tuple) and item and isinstance(item[0], str) and item[0] == _DEFERRED
    )
    return Deferred(*item[1:]) if deferred else _plain(item)  # type: ignore[index]


def _plain(item: Any) -> Any:
    """Return `item` with lists and dicts in place of the compiler's immutable ones."""
    if isinstance(item, dict):
        return {key: _plain(part) for key, part in item.items()}
    return [_plain(part) for part in item] if isinstance(item, list) else item


@contextlib.contextmanager
def _holding(model: nn.Module, attributes: dict[Path, object]) -> Iterator[None]:
    """Give the model the compiler's tensors in place of its own."""
    with contextlib.ExitStack() as stack:
        for (*path, name), item in attributes.items():
            if isinstance(item, Tensor):
                module = model.get_submodule(".".join(path))
                homes: Any = module._parameters, module._buffers, vars(module)
                home = next(home for home in homes if name in home)
                stack.callback(home.__setitem__, name, home[name])
                home[name] = item
        yield
