"""Reads a model as steps, each of which is one pass over the graph."""

import contextlib
import functools
import inspect
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.models.basic_gnn import BasicGNN

from gpusample.adapter.values import describe_value
from gpusample.layerwise.layers import GraphLayer, RowLayer

_LISTS = (list, tuple, nn.ModuleList)


@dataclass(eq=False)
class Step:
    """One pass over the graph: a layer that takes edges, and the row-wise ones after it."""

    layer: GraphLayer | None  # None for the layers before the first that passes messages
    after: list[RowLayer] = field(default_factory=list)


def read_steps(model: object, keys: Collection[str]) -> list[Step]:
    """A model's steps, in order. `keys` names the edge attributes on offer."""
    steps: list[Step] = []
    for path, layer in _leaves(model, "model"):
        if _is_plain(layer, BasicGNN):
            _add_basic_gnn(steps, path, layer, keys)
        elif isinstance(layer, MessagePassing) or "edge_index" in _parameters(layer):
            steps.append(Step(_graph_layer(path, layer, keys)))
        else:
            steps = steps or [Step(None)]
            steps[-1].after.append(RowLayer(_name(path, layer), layer))
    if not steps:
        raise ValueError("model holds no layers: pass a BasicGNN, or a list of at least one layer")
    return steps


def _leaves(model: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The layers of a model, out of their wrappers and lists, each with how to name it."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        yield from _leaves(model.module, path)
    elif hasattr(model, "_orig_mod"):  # compiled: every batch would have another shape
        yield from _leaves(model._orig_mod, path)
    elif isinstance(model, _LISTS) or _is_plain(model, nn.Sequential):
        for number, layer in enumerate(model):
            yield from _leaves(layer, f"{path}[{number}]")
    elif callable(model) and not isinstance(model, type):
        yield path, model
    else:
        raise TypeError(
            f"{path} must be a BasicGNN, a layer, a function or a list of them, not "
            f"{describe_value(model)}"
        )


def _is_plain(model: Any, base: type[nn.Module]) -> bool:
    """Whether `model` is a `base` with that class's own forward, and so can be taken apart."""
    plain = isinstance(model, base) and type(model).forward is base.forward
    if plain and (model._forward_hooks or model._forward_pre_hooks):
        raise ValueError(
            f"the {type(model).__name__} has a forward hook, which inference would skip since it "
            "calls the layers one by one. Remove it, or list its function among the layers."
        )
    return plain


def _add_basic_gnn(steps: list[Step], path: str, model: BasicGNN, keys: Collection[str]) -> None:
    """Appends the steps that `BasicGNN.forward` takes."""
    supported = {"edge_weight": model.supports_edge_weight, "edge_attr": model.supports_edge_attr}
    keys, first = [key for key in keys if supported.get(key)], len(steps)
    for number, (conv, norm) in enumerate(zip(model.convs, model.norms, strict=True)):
        steps.append(Step(_graph_layer(f"{path}.convs[{number}]", conv, keys)))
        if number < model.num_layers - 1 or model.jk_mode is not None:
            parts = [(f"{path}.norms[{number}]", norm), (f"{path}.act", model.act)]
            for name, part in parts[:: -1 if model.act_first else 1]:
                if part is not None:
                    steps[-1].after.append(RowLayer(_name(name, part), part))
    if hasattr(model, "jk"):

        def jump(last: Tensor, *earlier: Tensor) -> Tensor:
            return model.jk([*earlier, last])

        earlier = tuple(range(first, len(steps) - 1))
        steps[-1].after.append(RowLayer(_name(f"{path}.jk", model.jk), jump, earlier))
    if hasattr(model, "lin"):
        steps[-1].after.append(RowLayer(_name(f"{path}.lin", model.lin), model.lin))


def _graph_layer(path: str, layer: object, keys: Collection[str]) -> GraphLayer:
    taken = set(_parameters(layer))
    if getattr(layer, "edge_dim", 0) is None:
        taken.discard("edge_attr")
    return GraphLayer(_name(path, layer), layer, tuple(key for key in keys if key in taken))


def _parameters(layer: Any) -> Collection[str]:
    try:
        return inspect.signature(getattr(layer, "forward", layer)).parameters
    except (TypeError, ValueError):  # built-ins, such as torch.relu
        return ()


def _name(path: str, layer: object) -> str:
    return f"{path} ({getattr(layer, '__name__', type(layer).__name__)})"


def modules_of(model: object) -> list[nn.Module]:
    """All modules of a model, with those that its functions are bound to or name."""
    if isinstance(model, nn.Module):
        return list(model.modules())
    parts: Iterable[object] = ()
    if isinstance(model, _LISTS):
        parts = model
    elif isinstance(model, functools.partial):
        parts = model.func, *model.args, *model.keywords.values()
    elif inspect.ismethod(model):
        parts = [model.__self__]
    elif inspect.isfunction(model):
        seen = inspect.getclosurevars(model)
        named = *seen.nonlocals.values(), *seen.globals.values(), *(model.__defaults__ or ())
        parts = [value for value in named if isinstance(value, nn.Module)]
    return [module for part in parts for module in modules_of(part)]


def device_of(modules: list[nn.Module]) -> torch.device | None:
    """Where the parameters are; None if there are none."""
    devices = {p.device for module in modules for p in module.parameters(recurse=False)}
    if len(devices) > 1:
        raise ValueError(
            f"the model's parameters are on {' and '.join(sorted(map(str, devices)))}: move them "
            "all to the device that inference is to run on"
        )
    return next(iter(devices), None)


@contextlib.contextmanager
def evaluating(modules: list[nn.Module]) -> Iterator[None]:
    """Eval mode with no gradients. Each module gets its own mode back."""
    modes = [module.training for module in modules]
    try:
        for module in modules:
            if module.training:
                module.eval()
        with torch.no_grad():
            yield
    finally:
        for module, mode in zip(modules, modes, strict=True):
            if module.training != mode:
                module.train(mode)
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode
