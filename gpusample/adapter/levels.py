"""Which attributes have one entry per node or edge, by PyG's rules. Read afresh for each epoch."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch_geometric.typing import TensorFrame

from gpusample.adapter.structure import STRUCTURE_KEYS, Structure, label, storages_of
from gpusample.core.reporting import warn_once
from gpusample.features.attributes import Attribute
from gpusample.features.stores import RowSource

ADJACENCY_VALUES = "_adjacency_values"
_COUNTS = ("num_nodes", "num_edges")
_STALE = ("num_sampled_nodes", "num_sampled_edges", "pad_node_mask", "pad_edge_mask")


@dataclass(frozen=True, eq=False)
class Levels:
    nodes: list[dict[str, Attribute]]  # by node type
    edges: list[dict[str, Attribute]]
    template: Any  # a shallow copy of the data with all the rest, which batches pass on

    def signature(self) -> object:
        """Equal as long as the same values are sliced, unedited."""
        return [{key: a.version for key, a in part.items()} for part in (*self.nodes, *self.edges)]


def extent_of(data: Any, store: Any, key: str) -> tuple[int, int] | None:
    """The size of an attribute along the axis that PyG would slice, and that axis."""
    value = store[key]
    if isinstance(value, list | tuple | TensorFrame):
        return len(value), 0
    if isinstance(value, RowSource):
        return value.shape[0], 0
    if not isinstance(value, Tensor | np.ndarray) or not value.ndim:
        return None
    axis = data.__cat_dim__(key, value, store)
    return (value.shape[axis], axis % value.ndim) if isinstance(axis, int) else None


def is_edge_level(key: str, size: int, num_nodes: int, num_edges: int) -> bool:
    """For an attribute of a homogeneous graph."""
    if size != num_edges or size != num_nodes:
        return size == num_edges
    if not ("edge" in key or "node" in key or key in ("x", "y", "pos", "n_id") or "mask" in key):
        warn_once(
            f"data.{key} is taken to be per node, but the graph has as many edges as nodes. If it "
            "is per edge, put 'edge' in its name."
        )
    return "edge" in key


def read_levels(
    data: Any,
    structure: Structure,
    replaced: Collection[tuple[Any, str]],
    bare: Collection[int],
    live: Collection[str] = (),
) -> Levels:
    """`replaced` lists the types and keys that the loader writes itself or leaves out, `bare`
    the relations whose attributes it drops, and `live` the names of those that are never copied.
    """
    template = copy.copy(data)
    node_stores, edge_stores = storages_of(template)
    shape = structure.shape
    nodes: list[dict[str, Attribute]] = [{} for _ in structure.node_types]
    edges: list[dict[str, Attribute]] = [{} for _ in structure.edge_types]

    for kind, store in (node_stores | edge_stores).items():
        num_nodes = num_edges = -1
        if kind in structure.node_types:
            num_nodes = shape.num_nodes[structure.node_types.index(kind)]
        if kind in structure.edge_types:
            num_edges = shape.num_edges[structure.edge_types.index(kind)]
            shown = getattr(store.get("edge_index"), "shape", (2, num_edges))[-1]
            if shown != num_edges and not structure.adjacencies[structure.edge_types.index(kind)]:
                warn_once(
                    f"{label('edge_index', kind)} has changed size since the loader was made, "
                    "which goes on sampling the old edges. Make a new loader."
                )
        for key in [key for key in store if key not in _COUNTS]:
            if (
                (kind, key) in replaced
                or key in _STALE
                or (num_edges >= 0 and key in STRUCTURE_KEYS)
            ):
                del store[key]
                continue
            size, axis = extent_of(template, store, key) or (None, 0)
            if isinstance(store[key], RowSource) and size != num_nodes:
                raise ValueError(f"{label(key, kind)} has {size} rows, and not one per node")
            if size is None or size not in (num_nodes, num_edges):
                continue
            name = label(key, kind).removeprefix("data.")
            attribute = Attribute.of(name, store.pop(key), axis, name in live)
            if is_edge_level(key, size, num_nodes, num_edges):
                edges[structure.edge_types.index(kind)][key] = attribute
            else:
                nodes[structure.node_types.index(kind)][key] = attribute

    for attributes, kind, form in zip(
        edges, structure.edge_types, structure.adjacencies, strict=True
    ):
        if form and form.values is not None:
            attributes[ADJACENCY_VALUES] = Attribute.of(label(form.key, kind), form.values)
    for relation in bare:
        edges[relation].clear()
    return Levels(nodes, edges, template)
