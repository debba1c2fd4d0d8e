"""Takes a trimmed model through torch.compile.

Dynamo sees one opaque call, with every tensor and plain attribute of the model and the batch among
its arguments, so that it guards them all. The compiler's next stage runs that call on stand-ins,
and keeps the operators that result.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data, HeteroData

from gpusample.adapter import pyg_private
from gpusample.features.deferred import Deferred
from gpusample.nn.arguments import parameters, wanted_fields
from gpusample.nn.modules import Snapshot, walk

Path = tuple[str, ...]  # from the model to an attribute
Form = tuple[str, Any]
_PLAIN = (bool, int, float, str, type(None))
_BATCH, _DEFERRED = "the batch", "a deferred field"
_COUNTS = ("num_sampled_nodes", "num_sampled_edges", "batch_size")
_modules: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def register(key: str, module: nn.Module) -> None:
    _modules[key] = module


def forward(key: str, model: nn.Module, batch: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """This is what Dynamo traces."""
    attributes = []
    for path in _paths(key):
        item: Any = model
        for name in path[:-1]:
            item = item._modules[name]
        attributes.append(getattr(item, path[-1]))
    args = [_BATCH if item is batch else item for item in args]
    kwargs = {name: _BATCH if item is batch else item for name, item in kwargs.items()}
    given = [item for item in (*args, *kwargs.values()) if isinstance(item, str) and item == _BATCH]
    shown = bool(given) or (not args and _takes_the_batch(key))
    stores = []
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
            elif (
                isinstance(item, Tensor) or name in _COUNTS or (shown and isinstance(item, _PLAIN))
            ):
                own[name] = item
        stores.append((owner, own))
    tensors = _run(key, attributes, isinstance(batch, HeteroData), stores, args, kwargs)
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
    if not isinstance(item, _PLAIN):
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
            listed = type(item) in (list, tuple) and all(type(part) in _PLAIN for part in item)
            if isinstance(item, Tensor) or type(item) in _PLAIN or listed:
                paths.append((*filter(None, name.split(".")), attribute))
    return tuple(paths)


@torch.compiler.assume_constant_result
def _takes_the_batch(key: str) -> bool:
    model = _modules[key]._model
    usual: Any = {None: dict.fromkeys(["x", "edge_index", *list(parameters(model))[1:]])}
    return None in wanted_fields(model, usual, ()).values()


@torch.compiler.allow_in_graph
def _run(key: str, attributes: Any, typed: bool, stores: Any, args: Any, kwargs: Any) -> Any:
    return _call(key, attributes, typed, stores, args, kwargs)


@torch.compiler.disable  # after a graph break, Dynamo would go on into it
def _call(key: str, attributes: Any, typed: bool, stores: Any, args: Any, kwargs: Any) -> Any:
    module, batch = _modules[key], HeteroData() if typed else Data()
    for owner, fields in stores:
        storage = batch.stores[0] if owner is None else batch[owner]
        items = {name: _opened(item) for name, item in fields.items()}
        pyg_private.defer(storage).update(items)

    def restored(item: object) -> object:
        return batch if isinstance(item, str) and item == _BATCH else _plain(item)

    args, kwargs = tuple(map(restored, args)), {k: restored(v) for k, v in kwargs.items()}
    with _holding(module._model, dict(zip(_paths(key), attributes, strict=True))):
        snapshot = Snapshot(walk(module._model))
        out = module.run(batch, args, kwargs, fixed=True)
        if snapshot.attributes_changed() or module.kept_a_tensor:
            snapshot.restore_attributes()
            raise RuntimeError(
                "the model assigns to its own attributes, or it or a hook keeps a tensor. A "
                "compiled trim would do so only once: edit a buffer in place, or do not compile"
            )
    tensors: list[Tensor] = []
    module.last_form = _form(out, tensors)
    return tuple(tensors)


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
