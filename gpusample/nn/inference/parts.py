"""Takes a model out of its wrappers and lists, and finds its modules and its device."""

import contextlib
import functools
import inspect
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.models.basic_gnn import BasicGNN

from gpusample.nn.tracing.modules import Undo, switched
from gpusample.nn.trim.layout import parameters
from gpusample.nn.trim.module import Trimmed
from gpusample.pyg.values import describe_value

_PYG = "torch_geometric."
_LISTS = (list, tuple, nn.ModuleList)


def has_inner_layers(part: object) -> bool:
    """Return whether a part is a model of the user's with message passing inside."""
    if isinstance(part, MessagePassing) or _is_plain(part, BasicGNN):
        return False
    return any(isinstance(module, MessagePassing) for module in modules_of(part))


def takes_edges(layer: object) -> bool:
    return isinstance(layer, MessagePassing) or "edge_index" in parameters(layer)


def edge_keys(layer: object, keys: Collection[str]) -> tuple[str, ...]:
    """Those of some edge attributes that a layer takes."""
    taken = set(parameters(layer))
    if getattr(layer, "edge_dim", 0) is None and type(layer).__module__.startswith(_PYG):
        taken.discard("edge_attr")
    return tuple(key for key in keys if key in taken)


def leaves(model: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The layers of a model, out of their wrappers and lists, each with how to name it."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        yield from leaves(model.module, path)
    elif hasattr(model, "_orig_mod"):  # compiled: every batch would have another shape
        yield from leaves(model._orig_mod, path)
    elif isinstance(model, Trimmed):
        yield from leaves(model._model, path)
    elif is_list(model):
        for number, layer in enumerate(model):
            yield from leaves(layer, f"{path}[{number}]")
    elif callable(model) and not isinstance(model, type):
        yield path, model
    else:
        raise TypeError(
            f"{path} must be a module, a function or a list of them, not {describe_value(model)}"
        )


def is_list(model: object) -> bool:
    """Whether it only holds layers, which are called one after the other."""
    if isinstance(model, nn.ModuleList):
        return type(model).forward is nn.ModuleList.forward
    return isinstance(model, _LISTS) or _is_plain(model, nn.Sequential)


def _is_plain(model: Any, base: type[nn.Module]) -> bool:
    """Return whether calling `model` runs the `forward` of `base`, and nothing else."""
    if not isinstance(model, base) or type(model).forward is not base.forward:
        return False
    is_hooked = model._forward_hooks or model._forward_pre_hooks
    return not is_hooked and "forward" not in vars(model) and type(model).__call__ is base.__call__


def modules_of(model: object) -> list[nn.Module]:
    """All modules of a model, with those that its functions are bound to or name."""
    if isinstance(model, nn.Module):
        return list((model._model if isinstance(model, Trimmed) else model).modules())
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
    with switched(_set_eval, modules), torch.no_grad():
        yield


def _set_eval(module: nn.Module) -> Undo:
    modes = [(part, part.training) for part in module.modules()]
    if module.training:
        module.eval()

    def undo() -> None:
        for part, mode in modes:
            if part.training != mode:
                part.train(mode)
        for part, mode in modes:
            part.training = mode

    return undo
