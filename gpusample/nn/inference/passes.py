"""Reads a model as steps, each of which is one pass over the graph."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.models.basic_gnn import BasicGNN

from gpusample.nn.inference.graph import InferenceGraph, Layered
from gpusample.nn.inference.layers import GraphLayer, RowLayer
from gpusample.nn.tracing.modules import Undo, switched
from gpusample.nn.trim.layout import parameters
from gpusample.nn.trim.module import Trimmed
from gpusample.pyg.values import describe_value
from gpusample.storage.attributes import Attribute

_PYG = "torch_geometric."
_LISTS = (list, tuple, nn.ModuleList)


@dataclass(frozen=True, eq=False)
class Input:
    """An attribute of the graph, or a tensor of the model, with a row for each node or edge."""

    value: Any

    @property
    def rows(self) -> Tensor | None:
        """The value as a dense tensor, if it is one."""
        return Attribute.of("", self.value).rows


Key = int | Input  # a step's number stands for its output


@dataclass(eq=False)
class LayerPass:
    """One pass over the graph: a layer that takes edges, and the row-wise ones after it."""

    layer: GraphLayer | None  # None if there are only row-wise ones
    rows: int
    inputs: dict[str, Key]  # "x", and for a layer any `TARGETS` and edge attributes
    relation: int = 0
    after: list[RowLayer] = field(default_factory=list)

    @property
    def reads(self) -> list[Key]:
        return [*self.inputs.values(), *(key for part in self.after for key in part.reads)]


class Program(NamedTuple):
    """A model's steps, in order."""

    steps: list[LayerPass]
    result: Any  # what the model returns, with steps in place of their outputs


def read_steps(model: object, source: InferenceGraph, given: Layered) -> Program:
    """The steps of a `BasicGNN` or a list. Any other module with an `edge_index` is one layer."""
    steps: list[LayerPass] = []
    (count,), (edges,) = source.shape.num_nodes, source.shape.num_edges
    x = Input(source.attribute(given.x, count, "node"))
    attribute = functools.cache(lambda key: Input(source.attribute(key, edges, "edge")))

    def add(layer: GraphLayer | None) -> None:
        inputs = {key: attribute(given.edges[key]) for key in layer.keys} if layer else {}
        steps.append(LayerPass(layer, count, {"x": len(steps) - 1 if steps else x, **inputs}))

    for path, layer in leaves(model, "model"):
        if _is_plain(layer, BasicGNN):
            _add_basic_gnn(steps, add, path, layer, given.edges)
        elif takes_edges(layer):
            add(_graph_layer(path, layer, given.edges))
        else:
            if not steps:
                add(None)
            steps[-1].after.append(RowLayer(_name(path, layer), layer))
    if not steps:
        raise ValueError("model holds no layers: pass a module, or a list of at least one layer")
    return Program(steps, steps[-1])


def has_inner_layers(model: object) -> bool:
    """Whether some message passing is inside a part that `read_steps` cannot take apart."""
    return any(
        isinstance(module, MessagePassing)
        for _, layer in leaves(model, "model")
        if not (isinstance(layer, MessagePassing) or _is_plain(layer, BasicGNN))
        for module in modules_of(layer)
    )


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
    """Whether `model` is a `base` with that class's own forward, and so can be taken apart."""
    plain = isinstance(model, base) and type(model).forward is base.forward
    plain = plain and "forward" not in vars(model) and type(model).__call__ is base.__call__
    if plain and (model._forward_hooks or model._forward_pre_hooks):
        raise ValueError(
            f"the {type(model).__name__} has a forward hook, which inference would skip since it "
            "calls the layers one by one. Remove it, or list its function among the layers."
        )
    return plain


def _add_basic_gnn(
    steps: list[LayerPass],
    add: Callable[[GraphLayer], None],
    path: str,
    model: BasicGNN,
    keys: Collection[str],
) -> None:
    """Appends the steps that `BasicGNN.forward` takes."""
    supported = {"edge_weight": model.supports_edge_weight, "edge_attr": model.supports_edge_attr}
    keys, first = [key for key in keys if supported.get(key)], len(steps)
    for number, (conv, norm) in enumerate(zip(model.convs, model.norms, strict=True)):
        add(_graph_layer(f"{path}.convs[{number}]", conv, keys))
        if number < model.num_layers - 1 or model.jk_mode is not None:
            parts = [(f"{path}.norms[{number}]", norm), (f"{path}.act", model.act)]
            for name, part in parts[:: -1 if model.act_first else 1]:
                if part is not None:
                    steps[-1].after.append(RowLayer(_name(name, part), part))
            steps[-1].after.append(RowLayer(_name(f"{path}.dropout", model.dropout), model.dropout))
    if hasattr(model, "jk"):

        def jump(last: Tensor, *earlier: Tensor) -> Tensor:
            return model.jk([*earlier, last])

        earlier = tuple(range(first, len(steps) - 1))
        steps[-1].after.append(RowLayer(_name(f"{path}.jk", model.jk), jump, earlier))
    if hasattr(model, "lin"):
        steps[-1].after.append(RowLayer(_name(f"{path}.lin", model.lin), model.lin))


def _graph_layer(path: str, layer: object, keys: Collection[str]) -> GraphLayer:
    return GraphLayer(_name(path, layer), layer, edge_keys(layer, keys))


def _name(path: str, layer: object) -> str:
    return f"{path} ({getattr(layer, '__name__', type(layer).__name__)})"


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
