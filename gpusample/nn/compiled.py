"""Takes a trimmed model through torch.compile.

Dynamo sees one opaque call, with every tensor and plain attribute of the model and the batch among
its arguments, so that it guards them all. One more guard covers the rest of the Python state that
the model can reach. The compiler's next stage runs the call on stand-ins, and keeps the operators
that result.
"""

import contextlib
import random
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.data import Data, HeteroData

from gpusample.adapter import pyg_private
from gpusample.features.deferred import Deferred
from gpusample.nn.arguments import parameters, wanted_fields
from gpusample.nn.modules import Snapshot, walk
from gpusample.nn.watch import PLAIN, Watch

Path = tuple[str, ...]  # from the model to an attribute
Form = tuple[str, Any]
_BATCH, _DEFERRED = "the batch", "a deferred field"
_COUNTS = ("num_sampled_nodes", "num_sampled_edges", "batch_size")
_modules: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def register(key: str, module: nn.Module) -> None:
    _modules[key] = module


def forward(key: str, model: nn.Module, batch: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """This is what Dynamo traces."""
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
    for owner, fields in pyg_private.raw_stores(batch).items():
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
    """An output as constants. Its tensors go to a list, which is all that the call may return."""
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
    """That of the output which Dynamo has just had computed, on stand-ins."""
    return _modules[key].last_form


class _Guard:
    """What Dynamo asks before each step. Dynamo keeps it, so it must not keep the model."""

    def __init__(self, watch: Watch) -> None:
        self._watch = weakref.ref(watch)

    @property
    def holds(self) -> bool:
        return (watch := self._watch()) is not None and watch.holds()


@torch.compiler.assume_constant_result
def _guard_state(key: str, kind: type) -> tuple[str, ...]:
    """Has the step compile again when the state changes. Returns the names in the model's code."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, GlobalSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    module = _modules[key]
    module.batch_class, watch = kind, Watch(module._model, kind)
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
    """Where the model's tensors and plain attributes are."""
    paths: list[Path] = []
    for name, module in _modules[key]._model.named_modules():
        library = type(module).__module__.startswith(("torch.", "torch_geometric."))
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
        pyg_private.defer(storage).update(items)
    object.__setattr__(batch, "__class__", module.batch_class)  # with its methods and properties

    def restored(item: object) -> object:
        return batch if isinstance(item, str) and item == _BATCH else _plain(item)

    args, kwargs = tuple(map(restored, args)), {k: restored(v) for k, v in kwargs.items()}
    with _holding(module._model, dict(zip(_paths(key), attributes, strict=True))):
        snapshot, watch = Snapshot(walk(module._model)), Watch(module._model, module.batch_class)
        generators = _generator_states()
        out = module.run(batch, args, kwargs, fixed=True)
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
    """Lists and dicts in place of the immutable ones that the compiler makes of them."""
    if isinstance(item, dict):
        return {key: _plain(part) for key, part in item.items()}
    return [_plain(part) for part in item] if isinstance(item, list) else item


@contextlib.contextmanager
def _holding(model: nn.Module, attributes: dict[Path, object]) -> Iterator[None]:
    """Gives the model the compiler's tensors in place of its own."""
    with contextlib.ExitStack() as stack:
        for (*path, name), item in attributes.items():
            if isinstance(item, Tensor):
                module = model.get_submodule(".".join(path))
                homes: Any = module._parameters, module._buffers, vars(module)
                home = next(home for home in homes if name in home)
                stack.callback(home.__setitem__, name, home[name])
                home[name] = item
        yield
