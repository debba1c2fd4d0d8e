"""The user's graph as inference reads it, and engines over its edges with other attributes."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from gpusample.adapter.structure import (
    STRUCTURE_KEYS,
    label,
    read_structure,
    storages_of,
    unwrapped,
)
from gpusample.adapter.values import describe_value
from gpusample.backends.select import Choice, backend_for
from gpusample.core.devices import CPU
from gpusample.core.seeds import NodeSeeds, Side
from gpusample.engine.cursor import Cursor
from gpusample.engine.engine import Engine
from gpusample.engine.request import SamplerConfig
from gpusample.engine.schedule import Schedule
from gpusample.engine.writer import Batch
from gpusample.features.attributes import Attribute
from gpusample.features.stores import Store, StoreMaker
from gpusample.layerwise.blocks import Block, Neighborhoods
from gpusample.layerwise.layers import GraphLayer

_PREFETCH = 2  # one batch at a launch, which is large enough to fill a GPU, and one ahead
_PLANNED_DEGREES = 4  # the memory plan allows each seed this many times the mean degree


class Rows(NamedTuple):
    """A field with a row for each node or edge, which may be far too large to read."""

    value: Any


class EdgesOf(NamedTuple):
    """The field that holds a relation's edges."""

    relation: int


class Source:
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

    def fields(self) -> Iterator[tuple[Any, str, Rows | EdgesOf | int]]:
        """The fields that go through the model in batches, and the node counts, by type."""
        structure, (nodes, edges) = self._structure, storages_of(self.data)
        owner: object
        for owner, count in zip(structure.node_types, self.shape.num_nodes, strict=True):
            yield owner, "num_nodes", count
            yield owner, "n_id", Rows(torch.arange(count, device=CPU))
            for key, value in nodes[owner].items():
                if _has_rows(value, count) and key not in STRUCTURE_KEYS:
                    yield owner, key, Rows(self.attribute(key, count, "node", owner))
        for relation, owner in enumerate(structure.edge_types):
            count = self.shape.num_edges[relation]
            for key, value in edges[owner].items():
                if _has_rows(value, count) and key not in STRUCTURE_KEYS:
                    yield owner, key, Rows(self.attribute(key, count, "edge", owner))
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
            NodeSeeds(count, (Side(target, None),)),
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
        heat = functools.partial(torch.zeros, total, device=CPU)
        rows = attribute.opened(backend_for(CPU), heat).read(ids)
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
        return Block(nodes, batch.parts[part]["edge_index"], edges, batch.size)

    return Cursor(engine, engine.begin(0), block)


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
