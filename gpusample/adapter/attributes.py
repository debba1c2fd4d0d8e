"""Which attributes have one entry per node or edge, by PyG's rules. Read afresh for each epoch."""

import copy
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch_geometric.data.storage import BaseStorage
from torch_geometric.typing import TensorFrame

from gpusample.adapter.structure import (
    STRUCTURE_KEYS,
    GraphData,
    OwnerType,
    Structure,
    label,
    storages_of,
)
from gpusample.core.reporting import warn_once
from gpusample.features.attributes import Attribute
from gpusample.features.stores import StoreMaker

ADJACENCY_VALUES = "_adjacency_values"
_COUNTS = ("num_nodes", "num_edges")
_STALE = ("num_sampled_nodes", "num_sampled_edges", "pad_node_mask", "pad_edge_mask")


@dataclass(frozen=True, eq=False)
class Attributes:
    """The user's data, divided into what is sliced for each batch and what is passed on."""

    parts: tuple[dict[str, Attribute], ...]  # by node type, then by relation
    template: GraphData  # a shallow copy of the data with all the rest

    def signature(self) -> object:
        """Equal as long as the same values are sliced, unedited."""
        return [{key: a.version for key, a in part.items()} for part in self.parts]


def sliced_axis(data: GraphData, storage: BaseStorage, key: str) -> tuple[int, int] | None:
    """The size of an attribute along the axis that PyG would slice, and that axis."""
    value = storage[key]
    if isinstance(value, list | tuple | TensorFrame):
        return len(value), 0
    if isinstance(value, StoreMaker):
        return value.shape[0], 0
    if not isinstance(value, Tensor | np.ndarray) or not value.ndim:
        return None
    axis = data.__cat_dim__(key, value, storage)
    return (value.shape[axis], axis % value.ndim) if isinstance(axis, int) else None


def is_per_edge(key: str, size: int, num_nodes: int, num_edges: int) -> bool:
    """Whether an attribute of so many entries is per edge, and not per node."""
    if size != num_edges or size != num_nodes:
        return size == num_edges
    if not ("edge" in key or "node" in key or key in ("x", "y", "pos", "n_id") or "mask" in key):
        warn_once(
            f"data.{key} is taken to be per node, but the graph has as many edges as nodes. If it "
            "is per edge, put 'edge' in its name."
        )
    return "edge" in key


def read_attributes(
    data: GraphData,
    structure: Structure,
    replaced: Collection[tuple[OwnerType, str]] = (),
    live: Collection[str] = (),
) -> Attributes:
    """Divides the data. `replaced` is left out, and the attributes in `live` are never copied."""
    template = copy.copy(data)
    node_storages, edge_storages = storages_of(template)
    shape = structure.shape
    nodes: list[dict[str, Attribute]] = [{} for _ in structure.node_types]
    edges: list[dict[str, Attribute]] = [{} for _ in structure.edge_types]

    for owner, storage in (node_storages | edge_storages).items():
        num_nodes = num_edges = -1
        if owner in structure.node_types:
            num_nodes = shape.num_nodes[structure.node_types.index(owner)]
        if owner in structure.edge_types:
            num_edges = shape.num_edges[structure.edge_types.index(owner)]
            shown = getattr(storage.get("edge_index"), "shape", (2, num_edges))[-1]
            if shown != num_edges and not structure.adjacencies[structure.edge_types.index(owner)]:
                warn_once(
                    f"{label('edge_index', owner)} has changed size since the loader was made, "
                    "which goes on sampling the old edges. Make a new loader."
                )
        for key in [key for key in storage if key not in _COUNTS]:
            if (
                (owner, key) in replaced
                or key in _STALE
                or (num_edges >= 0 and key in STRUCTURE_KEYS)
            ):
                del storage[key]
                continue
            size, axis = sliced_axis(template, storage, key) or (None, 0)
            if isinstance(storage[key], StoreMaker) and size != num_nodes:
                raise ValueError(f"{label(key, owner)} has {size} rows, and not one per node")
            if size is None or size not in (num_nodes, num_edges):
                continue
            name = label(key, owner).removeprefix("data.")
            attribute = Attribute.of(name, storage.pop(key), axis, name in live)
            if is_per_edge(key, size, num_nodes, num_edges):
                edges[structure.edge_types.index(owner)][key] = attribute
            else:
                nodes[structure.node_types.index(owner)][key] = attribute

    for attributes, owner, form in zip(
        edges, structure.edge_types, structure.adjacencies, strict=True
    ):
        if form and form.values is not None:
            attributes[ADJACENCY_VALUES] = Attribute.of(label(form.key, owner), form.values)
    return Attributes((*nodes, *edges), template)
