"""The graph's fields as a model gets them under inference."""

import copy
import functools
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData

from gpusample.backends.select import backend_for
from gpusample.core.graph import CPU, Relation
from gpusample.nn.inference.planner import note_grouping
from gpusample.nn.inference.tracer import GraphTracer
from gpusample.nn.tracing.nodes import Field
from gpusample.nn.tracing.rows import Rows
from gpusample.nn.tracing.tensors import memory_of
from gpusample.pyg.frames import is_plain_frame, tensors_of
from gpusample.pyg.graph import (
    STRUCTURE_KEYS,
    label,
    read_pairs,
    read_structure,
    typed_storage,
    unwrapped,
)
from gpusample.pyg.private import raw_stores
from gpusample.pyg.values import describe_value
from gpusample.storage.attributes import Attribute
from gpusample.storage.stores import StoreMaker

_GIVEN = "edge_index", "adj_t"  # the forms of edges that a model gets as they are
_MOST_MOVED = 2**24  # bytes of a field that has no rows of nodes or edges


class GraphFields:
    """A graph, with the edge attributes that layers may be given."""

    def __init__(self, graph: Any, edge_attrs: Iterable[str] | None) -> None:
        self.data = data = unwrapped(graph)
        if not isinstance(data, Data | HeteroData):
            raise TypeError(
                "inference takes a Data or HeteroData object, or a graph from gpusample.load, not "
                f"{type(data).__name__}"
            )
        self._structure = read_structure(graph)
        self.shape = self._structure.shape
        self.names = {*data.keys(), "num_nodes", "n_id", "edge_index"}
        present = sorted({key for key in self.names if key.startswith("edge_")} - {*STRUCTURE_KEYS})
        given = [edge_attrs] if isinstance(edge_attrs, str) else edge_attrs
        self.edge_attrs = None if given is None else [*given]
        if unknown := {*(self.edge_attrs or ())} - {*present}:
            raise ValueError(
                f"edge_attrs names {min(unknown)!r}, but data's edge attributes are {present}"
            )
        self._hidden = set() if self.edge_attrs is None else {*present} - {*self.edge_attrs}

    def traced(self, tracer: GraphTracer, keys: Collection[str | None]) -> Any:
        """Return a copy of the graph in which some fields, or with None all, are the model's.

        Those with a row of several numbers for each node or edge are handles.
        """
        structure, home = self._structure, tracer.memory.home
        graph = copy.copy(self.data)
        for name in structure.node_types:  # some may only be named by edge types
            typed_storage(graph, name)
        stores = raw_stores(graph)
        counts: dict[Any, list[int]] = {}  # of the nodes, the edges, or both
        for name, count in zip(structure.node_types, self.shape.num_nodes, strict=True):
            counts[name], stores[name]["num_nodes"] = [count], count
            if None in keys or "n_id" in keys:
                stores[name]["n_id"] = torch.arange(count, device=home)
        for relation, edges in zip(structure.edge_types, structure.edges, strict=True):
            counts.setdefault(relation, []).append(edges.num_edges)
            if not isinstance(edges.content, tuple):
                stores[relation]["edge_index"] = _prepared(edges.content, structure.dtype, tracer)
            elif stores[relation].keys().isdisjoint(_GIVEN):
                stores[relation]["edge_index"] = torch.stack([end.ids for end in edges.content])
        self._check(stores, counts, keys)
        for owner, fields in stores.items():
            for key, value in [*fields.items()]:
                if key in self._hidden:
                    del fields[key]
                elif key in STRUCTURE_KEYS:
                    fields[key] = _edges(value, label(key, owner), tracer)
                elif None in keys or key in keys:
                    fields[key] = _attribute(value, counts.get(owner, []), tracer)
            if "adj_t" in fields and "edge_index" in keys:
                fields.setdefault("edge_index", fields["adj_t"])
        return graph

    def _check(
        self, stores: Any, counts: dict[Any, list[int]], keys: Collection[str | None]
    ) -> None:
        """Refuse features or edge attributes that do not have a row for each node or edge."""
        for owner, own in counts.items():
            for key in keys:
                is_of_edges = key in ("edge_weight", "edge_attr", "edge_type")
                value, count = stores[owner].get(key), own[-1] if is_of_edges else own[0]
                is_checked = (key == "x" or is_of_edges) and (value is not None or owner is None)
                if is_checked and tuple(getattr(value, "shape", ())[:1]) != (count,):
                    raise ValueError(
                        f"{label(str(key), owner)} must be a tensor with {count} rows, one per "
                        f"{'edge' if is_of_edges else 'node'}, not {describe_value(value)}"
                    )


def _prepared(relation: Relation, dtype: torch.dtype, tracer: GraphTracer) -> Tensor:
    """Return a prepared relation's `edge_index`. Its blocks come from the CSR that is on disk."""
    assert relation.edge_ids is not None
    edges = relation.write_edge_index(tracer.memory.empty_on_host((2, relation.num_edges), dtype))
    if tracer.memory.home == CPU:
        order, offsets = relation.edge_ids[:: relation.stride], relation.offsets.long()
        note_grouping(tracer.indexes.of_edges(edges)[1], order, offsets)
    return edges


def _edges(value: Any, name: str, tracer: GraphTracer) -> Any:
    if name.endswith("edge_index"):
        value = value.as_tensor() if isinstance(value, EdgeIndex) else value
        value = value if isinstance(value, Tensor) else torch.stack([*read_pairs(value, name)])
        tracer.protected |= memory_of([value])
    return value.to(tracer.memory.home)


def _attribute(value: Any, counts: list[int], tracer: GraphTracer) -> Any:
    memory, shape = tracer.memory, tuple(getattr(value, "shape", ()))
    if is_plain_frame(value):
        size = sum(tensor.nbytes for tensor in tensors_of(value))
        return value.to(memory.device if memory.fits_device(4 * size) else CPU)
    if not shape or shape[0] not in counts:
        is_small = isinstance(value, Tensor) and value.numel() * value.itemsize <= _MOST_MOVED
        return value.to(memory.device, copy=True) if is_small else value
    attribute = Attribute.of("", value.detach() if isinstance(value, Tensor) else value)
    table, device = attribute.rows, memory.device
    if table is not None and table.dim() == 1:
        return table.to(memory.home, copy=True)
    if table is None and not isinstance(value, Tensor | StoreMaker):
        return value
    if table is not None and table.device != device and memory.fits_device(2 * table.nbytes):
        table = memory.empty(table.shape, table.dtype).copy_(table)
    if table is not None:
        read = functools.partial(_from_table, table, device)
    elif isinstance(value, StoreMaker):
        hotness = functools.partial(torch.zeros, shape[0], device=CPU)
        read = functools.partial(
            _from_store, attribute.opened(backend_for(device), hotness), device, device
        )
    else:
        read = functools.partial(
            _from_store, attribute.on_device(backend_for(CPU), False), CPU, device
        )
    sample = read(Rows.between(0, min(shape[0], 1)))[:0].clone()
    return tracer.handle(
        Field(tracer.site(), sample, shape[0], read, [] if table is None else [table])
    )


def _from_table(table: Tensor, device: torch.device, rows: Rows) -> Tensor:
    return rows.take(table).to(device)


def _from_store(store: Any, own: torch.device, device: torch.device, rows: Rows) -> Tensor:
    return store.read(rows.ids(own)).to_dense().to(device)
