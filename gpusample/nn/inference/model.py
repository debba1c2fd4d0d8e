"""Takes a model apart into calls, and decides which of the graph's fields each is given."""

import contextlib
import functools
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch_geometric import nn as gnn
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.models.basic_gnn import BasicGNN

from gpusample.nn.arguments import GRAPH_PARAMETERS, parameters, wanted_fields
from gpusample.nn.tracing.modules import Undo, switched
from gpusample.nn.trim.module import Trimmed
from gpusample.pyg.graph import STRUCTURE_KEYS
from gpusample.pyg.values import describe_value

_LISTS = (list, tuple, nn.ModuleList)


# These fail without their edge attribute, although it has a default, unless `edge_dim` is None.
_NEEDED = {
    gnn.GINEConv: "edge_attr",
    gnn.GMMConv: "edge_attr",
    gnn.NNConv: "edge_attr",
    gnn.PNAConv: "edge_attr",
    gnn.TransformerConv: "edge_attr",
    gnn.RGCNConv: "edge_type",
    gnn.FastRGCNConv: "edge_type",
}
_ALWAYS_KNOWN = ("x", "edge_index", "num_nodes")


def has_inner_layers(part: object) -> bool:
    """Return whether a part is a model of the user's with message passing inside."""
    if isinstance(part, MessagePassing) or _is_plain(part, BasicGNN):
        return False
    return any(isinstance(module, MessagePassing) for module in modules_of(part))


def takes_edges(layer: object) -> bool:
    """Return whether a layer passes messages, and so needs the graph's edges."""
    return isinstance(layer, MessagePassing) or "edge_index" in parameters(layer)


def edge_keys(layer: object, keys: Collection[str]) -> tuple[str, ...]:
    """Return the names among `keys` of the edge attributes that a layer takes."""
    taken = set(parameters(layer))
    if _ignores_edge_attr(layer):
        taken.discard("edge_attr")
    return tuple(key for key in keys if key in taken)


def _ignores_edge_attr(layer: object) -> bool:
    is_pyg = type(layer).__module__.startswith("torch_geometric.")
    return is_pyg and getattr(layer, "edge_dim", 0) is None


def leaves(model: Any, path: str) -> Iterator[Any]:
    """Yield a model's layers, out of their wrappers and lists. Errors call the model `path`."""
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
        yield model
    else:
        raise TypeError(
            f"{path} must be a module, a function or a list of them, not {describe_value(model)}"
        )


def is_list(model: object) -> bool:
    """Return whether a model only holds layers, which are called one after the other."""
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
    """Return all modules of a model, with those that its functions are bound to or name."""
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
    """Return the device of the modules' parameters, or None if they have none."""
    devices = {p.device for module in modules for p in module.parameters(recurse=False)}
    if len(devices) > 1:
        raise ValueError(
            f"the model's parameters are on {' and '.join(sorted(map(str, devices)))}: move them "
            "all to the device that inference is to run on"
        )
    return next(iter(devices), None)


@contextlib.contextmanager
def evaluating(modules: list[nn.Module]) -> Iterator[None]:
    """Put modules in eval mode with no gradients, and give each its own mode back afterwards."""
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


class ModelInputs(NamedTuple):
    """The names of the fields that a model gets. None stands for the graph itself."""

    ordered: list[str | None]
    named: dict[str, str | None]  # by parameter


class LayerInputs(NamedTuple):
    """The names of the fields that a list of layers gets: the nodes' rows, and edge attributes."""

    x: str
    edges: dict[str, str]  # by parameter


def read_inputs(inputs: object, present: Collection[str]) -> ModelInputs | None:
    """Check the argument `inputs` of `inference` against the fields that are `present`."""
    if inputs is None:
        return None
    if isinstance(inputs, Mapping):
        given = ModelInputs([], dict(inputs))
    elif isinstance(inputs, list | tuple) and inputs:
        given = ModelInputs(list(inputs), {})
    else:
        raise TypeError(
            "inputs must be a list of the fields to pass, such as ['x', 'edge_index'], or a dict "
            f"from parameter to field, not {describe_value(inputs)}"
        )
    for key in (*given.ordered, *given.named, *given.named.values()):
        if not isinstance(key, str):
            raise TypeError(f"inputs must hold names, such as 'x', not {describe_value(key)}")
    for key in (*given.ordered, *given.named.values()):
        if key not in present:
            raise ValueError(f"inputs names {key!r}, but the graph's fields are {sorted(present)}")
    return given


def calls_of(
    model: Any,
    given: ModelInputs | None,
    present: Collection[str],
    edge_attrs: Collection[str] | None,
) -> list[tuple[Any, ModelInputs]]:
    """Return each part of a model with its arguments. All but the first get the last result too."""
    parts = list(leaves(model, "model"))
    if not parts:
        raise ValueError("model holds no layers: pass a module, or a list of at least one layer")
    if len(parts) == 1 and not _is_layer(parts[0], is_list(model), present):
        calls = [(parts[0], _of_module(parts[0], given, present, edge_attrs))]
    else:
        x, edges = _of_layers(filter(takes_edges, parts), given, present, edge_attrs)
        calls = [
            (
                part,
                ModelInputs(["edge_index"], {name: edges[name] for name in edge_keys(part, edges)}),
            )
            if takes_edges(part)
            else (part, ModelInputs([], {}))
            for part in parts
        ]
        calls[0][1].ordered.insert(0, x)
    taken = {key for _, own in calls for key in own.ordered}
    taken |= {
        key for part, own in calls for name, key in own.named.items() if not _is_ignored(part, name)
    }
    if None not in taken and (unused := sorted({*(edge_attrs or ())} - taken)):
        raise ValueError(f"edge_attrs names {unused}, which no layer takes: leave it out")
    return calls


def _is_layer(part: Any, listed: bool, fields: Collection[str]) -> bool:
    """Return whether a lone part gets `x` whatever its first parameter's name, as in a list."""
    first = next(iter(parameters(part)), "").removesuffix("_dict")
    if first in GRAPH_PARAMETERS or has_inner_layers(part):
        return False
    return listed or (first not in fields and (first == "x" or not takes_edges(part)))


def _of_module(
    model: Any,
    given: ModelInputs | None,
    present: Collection[str],
    edge_attrs: Collection[str] | None,
) -> ModelInputs:
    """Return the arguments of one module or function."""
    if given and given.ordered:
        return given
    named: dict[str, Any] = given.named if given else _optional(model, present, edge_attrs)
    declared = parameters(model)
    unknown = named.keys() - declared.keys()
    if unknown and not any(own.kind is own.VAR_KEYWORD for own in declared.values()):
        raise ValueError(
            f"inputs names the parameter {min(unknown)!r}, but the model's are {[*declared]}"
        )
    wanted = wanted_fields(model, {None: dict.fromkeys(present)}, named)
    if named.keys().isdisjoint([*declared][: len(wanted)]):
        return ModelInputs([*wanted.values()], named)
    return ModelInputs([], wanted | named)


def _of_layers(
    layers: Iterable[Any],
    given: ModelInputs | None,
    present: Collection[str],
    edge_attrs: Collection[str] | None,
) -> LayerInputs:
    """Return the arguments of a list's layers that take edges."""
    layers = list(layers)
    if given is None:
        edges = {k: v for layer in layers for k, v in _optional(layer, present, edge_attrs).items()}
        x = "x"
    elif given.ordered:
        x, *rest = map(str, given.ordered)
        edges = {key: key for key in rest if key not in STRUCTURE_KEYS}
    else:
        edges = {name: str(key) for name, key in given.named.items()}
        x = edges.pop("x", "x")
        if edges.get("edge_index") in STRUCTURE_KEYS:
            del edges["edge_index"]
    for name in edges:
        if not _is_edge_attribute(name):
            raise ValueError(
                f"a layer in a list cannot be given {name!r}. It gets x, the graph's edges, and "
                "edge attributes under names that start with 'edge_', as in "
                "inputs={'edge_weight': 'cost'}"
            )
        if given and not any(name in parameters(layer) for layer in layers):
            raise ValueError(f"inputs names {name!r}, which no layer takes: leave it out")
    for layer in layers:
        for name, own in [*parameters(layer).items()][2:]:
            if own.default is own.empty and name in present and _is_edge_attribute(name):
                edges.setdefault(name, name)
    return LayerInputs(x, edges)


def _optional(
    model: Any, present: Collection[str], edge_attrs: Collection[str] | None
) -> dict[str, str]:
    """Return the field for each optional parameter, and raise if only the user can know it."""
    filled: dict[str, str] = {}
    unsaid: dict[str, str] = {}
    for name, own in parameters(model).items():
        key = name.removesuffix("_dict")
        if own.default is own.empty or key not in present or key in _ALWAYS_KNOWN:
            continue
        if edge_attrs is not None and key.startswith("edge_"):
            filled |= {name: key} if key in edge_attrs else {}
        elif not _is_ignored(model, name):
            (filled if _NEEDED.get(type(model)) == name else unsaid)[name] = key
    if unsaid:
        raise ValueError(
            f"{type(model).__name__} can run with or without the graph's "
            f"{' and '.join(unsaid.values())}, and inference has to call it as it was trained. "
            f"Write inputs={filled | unsaid} if it was given that, or inputs={filled} if it was "
            "not, as under trim(model)(batch)"
        )
    return filled


def _is_ignored(model: Any, name: str) -> bool:
    """Return whether one of PyG's modules gives the same with and without an argument."""
    if isinstance(model, fx.GraphModule):  # as from to_hetero
        nodes = model.graph.nodes
        reached = {node for node in nodes if (node.op, node.target) == ("placeholder", name)}
        for node in nodes:
            reached |= set(node.users) if node in reached else set()
        return all(node.op == "placeholder" or _is_lookup(node) for node in reached)
    if getattr(type(model), "forward", None) is BasicGNN.forward:
        if name == "batch":
            return not model.supports_norm_batch
        supported = getattr(model, f"supports_{name}", True)
        return not supported or all(_is_ignored(conv, name) for conv in model.convs)
    return name == "edge_attr" and _ignores_edge_attr(model)


def _is_lookup(node: fx.Node) -> bool:
    """Return whether a node of `to_hetero`'s graph only takes an argument apart by type."""
    return getattr(node.target, "__name__", node.target) in ("get", "get_dict")


def _is_edge_attribute(name: str) -> bool:
    return name.startswith("edge_") and name != "edge_index"
