"""Works out which of the graph's fields a model is given, by the same rule as `trim`."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from torch import fx
from torch_geometric import nn as gnn
from torch_geometric.nn.models.basic_gnn import BasicGNN

from gpusample.adapter.structure import STRUCTURE_KEYS
from gpusample.adapter.values import describe_value
from gpusample.nn.arguments import parameters, wanted_fields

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


class Inputs(NamedTuple):
    """The names of the fields that a model gets. None stands for the graph itself."""

    ordered: list[str | None]
    named: dict[str, str | None]  # by parameter


class Layered(NamedTuple):
    """The same for layers, which take the nodes' rows, the edges, and edge attributes by name."""

    x: str
    edges: dict[str, str]  # by parameter


def read_inputs(inputs: object, present: Collection[str]) -> Inputs | None:
    """The user's `inputs`, checked."""
    if inputs is None:
        return None
    if isinstance(inputs, Mapping):
        given = Inputs([], dict(inputs))
    elif isinstance(inputs, list | tuple) and inputs:
        given = Inputs(list(inputs), {})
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


def of_module(
    model: Any, given: Inputs | None, present: Collection[str], edge_attrs: Collection[str] | None
) -> Inputs:
    """The arguments of one module or function."""
    if given and given.ordered:
        return given
    named: dict[str, Any] = given.named if given else _optional(model, present, edge_attrs)
    declared = parameters(model)
    if not any(own.kind is own.VAR_KEYWORD for own in declared.values()):
        for name in sorted(named.keys() - declared.keys()):
            raise ValueError(
                f"inputs names the parameter {name!r}, but the model's are {[*declared]}"
            )
    wanted = wanted_fields(model, {None: dict.fromkeys(present)}, named)
    if named.keys().isdisjoint([*declared][: len(wanted)]):
        return Inputs([*wanted.values()], named)
    return Inputs([], wanted | named)


def of_layers(
    layers: Iterable[Any],
    given: Inputs | None,
    present: Collection[str],
    edge_attrs: Collection[str] | None,
) -> Layered:
    """The arguments of a list's layers that take edges."""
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
    return Layered(x, edges)


def as_layered(model: Any, inputs: Inputs) -> Layered | None:
    """A module's arguments, if they are those of one layer."""
    names = [*parameters(model)]
    if len(inputs.ordered) > len(names) > 0:
        return None
    bound = dict(zip(names or ["x"], inputs.ordered, strict=False)) | inputs.named
    x = bound.pop(names[0] if names else "x", None)
    passes = isinstance(model, gnn.MessagePassing) or "edge_index" in names
    if x is None or (passes and bound.pop("".join(names[1:2]), None) not in STRUCTURE_KEYS):
        return None
    edges = {name: key for name, key in bound.items() if _is_edge_attribute(name) and key}
    return Layered(x, edges) if len(edges) == len(bound) else None


def _optional(
    model: Any, present: Collection[str], edge_attrs: Collection[str] | None
) -> dict[str, str]:
    """The optional parameters to fill. Nothing here can tell how the model was trained."""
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
    """Whether one of PyG's modules gives the same with and without an argument."""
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
    own = type(model).__module__.startswith("torch_geometric.")
    return own and name == "edge_attr" and getattr(model, "edge_dim", 0) is None


def _is_lookup(node: fx.Node) -> bool:
    """Whether it only takes an argument apart by type."""
    return getattr(node.target, "__name__", node.target) in ("get", "get_dict")


def _is_edge_attribute(name: str) -> bool:
    return name.startswith("edge_") and name != "edge_index"
