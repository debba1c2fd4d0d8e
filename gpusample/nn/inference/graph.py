"""The user's graph as inference reads it, and which of its fields a model is given."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch_geometric import nn as gnn
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn.models.basic_gnn import BasicGNN

from gpusample.backends.select import Choice, backend_for
from gpusample.core.graph import CPU
from gpusample.core.seeds import NodeSeeds, SeedList
from gpusample.engine.config import SamplerConfig
from gpusample.engine.engine import Engine, EpochIterator
from gpusample.engine.schedule import Schedule
from gpusample.engine.writer import Batch
from gpusample.nn.inference.layers import Block, GraphLayer, Neighborhoods
from gpusample.nn.trim.layout import parameters, wanted_fields
from gpusample.pyg.graph import STRUCTURE_KEYS, label, read_structure, storages_of, unwrapped
from gpusample.pyg.values import describe_value
from gpusample.storage.attributes import Attribute
from gpusample.storage.stores import Store, StoreMaker

_PREFETCH = 2  # one batch at a launch, which is large enough to fill a GPU, and one ahead
_PLANNED_DEGREES = 4  # the memory plan allows each seed this many times the mean degree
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


class LayerRows(NamedTuple):
    """A field with a row for each node or edge, which may be far too large to read."""

    value: Any


class EdgesOf(NamedTuple):
    """The field that holds a relation's edges."""

    relation: int


class InferenceGraph:
    """A graph, with the edge attributes that layers may be given."""

    def __init__(self, graph: Any, edge_attrs: Iterable[str] | None) -> None:
        self.data = data = unwrapped(graph)
        if not isinstance(data, Data | HeteroData):
            raise TypeError(
                "inference takes a Data or HeteroData object, or a graph from gpusample.load, not "
                f"{type(data).__name__}"
            )
        self._structure = read_structure(graph)
        self.shape, self.typed = self._structure.shape, self._structure.hetero
        self.edge_attrs = None if edge_attrs is None else _read_keys(data, edge_attrs)
        self.names = {*data.keys(), "num_nodes", "n_id", "edge_index"}  # of the fields
        self.hidden: set[str] = set()
        if self.edge_attrs is not None:
            self.hidden = {*_edge_keys(data)} - {*self.edge_attrs}
        self._given: list[tuple[str, object]] = []

    def fields(self) -> Iterator[tuple[Any, str, LayerRows | EdgesOf | int]]:
        """The fields that go through the model in batches, and the node counts, by type."""
        structure, (nodes, edges) = self._structure, storages_of(self.data)
        owner: object
        for owner, count in zip(structure.node_types, self.shape.num_nodes, strict=True):
            yield owner, "num_nodes", count
            yield owner, "n_id", LayerRows(torch.arange(count, device=CPU))
            for key, value in nodes[owner].items():
                if _has_rows(value, count) and key not in STRUCTURE_KEYS:
                    yield owner, key, LayerRows(self.attribute(key, count, "node", owner))
        for relation, owner in enumerate(structure.edge_types):
            count = self.shape.num_edges[relation]
            for key, value in edges[owner].items():
                if _has_rows(value, count) and key not in STRUCTURE_KEYS:
                    yield owner, key, LayerRows(self.attribute(key, count, "edge", owner))
            matrix = structure.adjacencies[relation]
            for key in ("edge_index", *([matrix.key] if matrix else ())):
                yield owner, key, EdgesOf(relation)

    def attribute(self, key: str, count: int, per: str, owner: Any = None) -> Any:
        """One that must have `count` rows, one `per` node or edge."""
        nodes, edges = storages_of(self.data)
        value: Any = (nodes | edges)[owner].get(key)
        if not _has_rows(value, count):
            raise ValueError(
                f"{label(key, owner)} must be a tensor with {count} rows, one per {per}, not "
                f"{describe_value(value)}"
            )
        value = value.detach() if getattr(value, "requires_grad", False) else value
        self._given.append((key, value))
        return value

    def unread(self, values: list[object]) -> list[str]:
        """The edge attributes that are not among some values."""
        read = {key for key, value in self._given if any(value is other for other in values)}
        return sorted(set(self.edge_attrs or ()) - read)

    def check_matrix(self, layer: GraphLayer, relation: int) -> None:
        """Layers are given edge lists, so refuse a matrix that they would read differently."""
        structure = self._structure
        matrix, content = structure.adjacencies[relation], structure.edges[relation].content
        if matrix is None or not isinstance(content, tuple):
            return
        (sources, targets), reason = content, ""
        if matrix.values is not None and bool((matrix.values != 1).any()):
            reason = "has values, which each layer uses in its own way"
        if layer.loop_weight and (
            layer.function.improved or bool((sources.ids == targets.ids).any())
        ):
            reason = f"gets other self-loops from {layer.name} than an edge list does"
        if reason:
            raise ValueError(
                f"{label(matrix.key, structure.edge_types[relation])} {reason}: give the graph as "
                "edge_index and edge_weight"
            )

    def engine(
        self,
        values: dict[str, Any],
        node_type: int,
        relation: int | None,
        batches: Sequence[range],
        limit: int,
        choice: Choice,
        budget: int,
        progress: bool | None,
        edge_ids: bool,
    ) -> Engine:
        """The graph with `values` for its attributes. All such engines share one CSR.

        They belong to a relation and its sources, whose targets the batches list. Without a
        relation they belong to `node_type`.
        `limit` is the most nodes and edges in a batch.
        """
        shape, types = self.shape, len(self.shape.num_nodes)
        source, target = (node_type, node_type) if relation is None else shape.ends[relation]
        attributes: list[dict[str, Attribute]] = [{} for _ in range(types + len(shape.ends))]
        for key, value in values.items():
            part = types + relation if relation is not None and key.startswith("edge_") else source
            attributes[part][key] = Attribute.of(key, value)
        count, expands = shape.num_nodes[target], relation if batches else None
        edges = 0 if expands is None else shape.num_edges[expands]
        sampler = _Ranges(batches, max(limit // (1 + _PLANNED_DEGREES * edges // count), 1))
        fanouts = tuple(-1 if number == expands else 0 for number in range(len(shape.ends)))
        config = SamplerConfig(
            self._structure.shape,
            self._structure.edges,
            choice,
            NodeSeeds(count, (SeedList(target, None),)),
            Schedule(count, None, sampler=sampler, seed=0),
            fanouts=(fanouts,),
            attributes=tuple(attributes),
            prefetch=_PREFETCH,
            budget=budget,
            progress=progress,
            # Each batch is sized by its edges, not by its nodes times the largest degree.
            most_edges=limit,
            edge_ids=edge_ids,
        )
        return Engine(config)


def _has_rows(value: object, count: int) -> bool:
    return tuple(getattr(value, "shape", ())[:1]) == (count,)


def _edge_keys(data: Any) -> list[str]:
    present = [key for key in data.keys() if key.startswith("edge_")]  # noqa: SIM118
    return sorted(set(present) - set(STRUCTURE_KEYS))


def _read_keys(data: Any, wanted: Iterable[str]) -> list[str]:
    present = _edge_keys(data)
    keys = [wanted] if isinstance(wanted, str) else list(wanted)
    for key in keys:
        if key not in present:
            raise ValueError(f"edge_attrs names {key!r}, but data's edge attributes are {present}")
    return keys


class _Ranges:
    """A batch sampler. The engine plans its memory by `batch_size`."""

    def __init__(self, batches: Sequence[range], batch_size: int) -> None:
        self._batches, self.batch_size = batches, batch_size

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Tensor]:
        return (torch.arange(nodes.start, nodes.stop, device=CPU) for nodes in self._batches)


def sample_rows(value: Any, count: int) -> Tensor:
    """`count` rows from all over an attribute, without copying the rest."""
    dtype = getattr(value, "dtype", torch.int64)
    if isinstance(value, StoreMaker) and dtype.is_floating_point:  # the trial replaces floats
        return torch.zeros((count, *value.shape[1:]), dtype=dtype, device=CPU)
    attribute, total = Attribute.of("", value), value.shape[0]
    ids = torch.arange(count if total else 0, device=CPU) * total // count
    if attribute.rows is not None:
        rows = attribute.rows[ids]
    elif isinstance(value, StoreMaker):
        hotness = functools.partial(torch.zeros, total, device=CPU)
        rows = attribute.opened(backend_for(CPU), hotness).read(ids)
    else:
        rows = _read(attribute.on_device(backend_for(CPU), False), ids)
    return rows if total else rows.new_zeros((count, *rows.shape[1:]))


def blocks(engine: Engine, node_type: int, relation: int | None) -> Iterator[Block]:
    """Each batch's attributes of a node type and, with a relation from it, that one's edges."""
    types = len(engine.config.shape.num_nodes)

    def block(batch: Batch) -> Block:
        part = types + (relation or 0)
        nodes, edges = (
            {key: rows.to_dense() for key, rows in batch.attributes[number].items()}
            for number in (node_type, part)
        )
        return Block(nodes, batch.sampled[part]["edge_index"], edges, batch.size)

    return EpochIterator(engine, engine.begin(0), block)


def neighborhoods(engine: Engine, relation: int) -> Neighborhoods:
    """A relation in the engine's own CSR and stores, wherever it has put them."""
    config, (source, target) = engine.config, engine.config.shape.ends[relation]
    nodes, edges = (
        {key: functools.partial(_read, engine.stores[attribute]) for key, attribute in part.items()}
        for part in map(
            config.attributes.__getitem__, (source, len(config.shape.num_nodes) + relation)
        )
    )
    csr, device = engine.graph.relations[relation], engine.backend.device
    return Neighborhoods(csr, {**nodes}, {**edges}, device, distinct=source != target)


def _read(store: Store, ids: Tensor) -> Tensor:
    return store.read(ids).to_dense()


class ModelInputs(NamedTuple):
    """The names of the fields that a model gets. None stands for the graph itself."""

    ordered: list[str | None]
    named: dict[str, str | None]  # by parameter


class Layered(NamedTuple):
    """The same for layers, which take the nodes' rows, the edges, and edge attributes by name."""

    x: str
    edges: dict[str, str]  # by parameter


def read_inputs(inputs: object, present: Collection[str]) -> ModelInputs | None:
    """The user's `inputs`, checked."""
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


def of_module(
    model: Any,
    given: ModelInputs | None,
    present: Collection[str],
    edge_attrs: Collection[str] | None,
) -> ModelInputs:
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
        return ModelInputs([*wanted.values()], named)
    return ModelInputs([], wanted | named)


def of_layers(
    layers: Iterable[Any],
    given: ModelInputs | None,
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


def as_layered(model: Any, inputs: ModelInputs) -> Layered | None:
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
