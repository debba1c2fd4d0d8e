"""Takes a PyG graph apart for storing, by the same rules as the loaders."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from gpusample.core import tuning
from gpusample.core.graph import EdgeType, Shape
from gpusample.io.dataset import SPLITS, Dataset, Id, NodeIds
from gpusample.io.prepared import frames, npy
from gpusample.io.task import check_disjoint, node_ids
from gpusample.pyg.attributes import ADJACENCY_VALUES, read_attributes
from gpusample.pyg.frames import is_plain_frame
from gpusample.pyg.graph import TypeName, label, read_structure, storages_of
from gpusample.pyg.values import describe_value
from gpusample.storage.attributes import Attribute, dense_view
from gpusample.storage.csr import End, Ids, check_ids


class AttributeValue(NamedTuple):
    """An attribute: a tensor, a `TensorFrame`, or something that JSON can hold."""

    content: object
    sliced: bool = False  # whether it has an entry for each node or edge, along its first axis
    axis: int = 0  # where that axis belongs


@dataclass(frozen=True, eq=False)
class Chain:
    """One endpoint of an edge list, followed by the same endpoint of some reversed edges.

    `picks` holds the indices of the edges of `opposite` to append. None appends them all.
    """

    end: End
    opposite: End
    picks: Tensor | None

    @property
    def num_nodes(self) -> int:
        return self.end.num_nodes

    @property
    def num_edges(self) -> int:
        return self.end.num_edges + len(self.opposite.ids if self.picks is None else self.picks)

    def chunks(self, device: torch.device) -> Iterator[tuple[int, Tensor]]:
        yield from self.end.chunks(device)
        first = self.end.num_edges
        for block in npy.blocks(self.opposite.ids, self.picks, tuning.CHUNK_EDGES):
            for _, chunk in replace(self.opposite, ids=block).chunks(device):
                yield first, chunk
            first += len(block)


@dataclass(frozen=True, eq=False)
class NodeContents:
    """The nodes of one type, with their attributes."""

    count: int
    values: dict[str, AttributeValue]
    ids: NodeIds | None = None


@dataclass(frozen=True, eq=False)
class EdgeContents:
    """The edges of one type, with their attributes."""

    sources: End
    targets: End
    values: dict[str, AttributeValue]
    # An edge list, and the indices of its edges whose reverses are appended to this one.
    mirrored: "tuple[EdgeContents, Tensor] | None" = None
    unpaired: tuple[str, ...] = ()  # see `Relation.unpaired`

    def ends(self) -> tuple[Ids, Ids]:
        """Return the sources and the targets, with any reverses after the original edges."""
        if self.mirrored is None:
            return self.sources, self.targets
        other, picks = self.mirrored
        return Chain(self.sources, other.targets, picks), Chain(self.targets, other.sources, picks)

    @property
    def count(self) -> int:
        return self.ends()[0].num_edges


@dataclass(frozen=True, eq=False)
class GraphContents:
    """All that a prepared graph holds. A homogeneous one's node type and edge type are None."""

    name: str
    nodes: dict[str | None, NodeContents]
    edges: dict[EdgeType | None, EdgeContents]
    values: dict[str, AttributeValue]
    id_dtype: torch.dtype  # of a batch's ids
    splits: dict[str, Tensor]
    num_classes: int
    target_type: str | None
    class_names: list[Id] | None = None
    table_schema: list[dict[str, Any]] | None = None


def widths(num_nodes: list[int], num_edges: list[int]) -> tuple[torch.dtype, torch.dtype]:
    """Return the dtypes of node ids and of CSR offsets for a graph of this size."""
    shape = Shape(tuple(num_nodes), (), tuple(num_edges), ())
    return shape.id_dtype, shape.offset_dtype


def contents_of(dataset: Dataset) -> GraphContents:
    """Return a dataset's edges, attributes and split, and check that they can be stored."""
    structure = read_structure(dataset.data)
    attributes = read_attributes(dataset.data, structure, whole_frames=True)
    node_storages, edge_storages = storages_of(attributes.template)
    storages, per_type = node_storages | edge_storages, iter(attributes.by_type)

    def whole(storage: Mapping[str, object], type_name: TypeName) -> dict[str, AttributeValue]:
        keys = [key for key in storage if key not in ("num_nodes", "num_edges")]
        return {key: AttributeValue(_storable(storage[key], label(key, type_name))) for key in keys}

    def values(type_name: TypeName, sliced: dict[str, Attribute]) -> dict[str, AttributeValue]:
        found = {} if type_name is None else whole(storages.get(type_name, {}), type_name)
        if ADJACENCY_VALUES in sliced:
            if "edge_weight" in sliced:
                name = label("edge_weight", type_name)
                raise ValueError(f"the adjacency matrix has values, and so has {name}: keep one")
            sliced["edge_weight"] = sliced.pop(ADJACENCY_VALUES)
        return found | {
            key: _sliced(key, type_name, attribute) for key, attribute in sliced.items()
        }

    nodes, edges = {}, {}
    for node_type, count in zip(structure.node_types, structure.shape.num_nodes, strict=True):
        nodes[node_type] = NodeContents(
            count, values(node_type, next(per_type)), _ids(dataset, node_type, count)
        )
    for edge_type, edge_list in zip(structure.edge_types, structure.edges, strict=True):
        assert isinstance(edge_list.content, tuple)
        edges[edge_type] = EdgeContents(*edge_list.content, values(edge_type, next(per_type)))

    target = dataset.target_type
    splits = {key: node_ids(getattr(dataset, key), key) for key in SPLITS}
    if target is not None or any(map(len, splits.values())):
        structure.node_type(target, "target_type")
        for key, ids in splits.items():
            check_ids(ids, nodes[target].count, key, target)
        check_disjoint(splits, nodes[target].ids)
    rest = whole(attributes.template.stores[0], None)
    task = splits, int(dataset.num_classes), target, dataset.class_names, dataset.table_schema
    return GraphContents(str(dataset.name), nodes, edges, rest, structure.dtype, *task)


def _ids(dataset: Dataset, node_type: str | None, count: int) -> NodeIds | None:
    ids = dataset.node_ids
    of_type = ids.get(str(node_type)) if isinstance(ids, dict) else ids
    if of_type is not None and len(of_type) != count:
        raise ValueError(
            f"{label('node_ids', node_type)} has {len(of_type):,} ids for {count:,} nodes"
        )
    return of_type


def _sliced(key: str, type_name: TypeName, attribute: Attribute) -> AttributeValue:
    """Return an attribute that has an entry for each node or edge, with that axis moved first."""
    name = label(key, type_name)
    content = _storable(attribute.value, name)
    if not isinstance(content, Tensor):
        return AttributeValue(content, True)
    plain = Data() if type_name is None else HeteroData()
    storage = plain.stores[0] if type_name is None else plain[type_name]
    if plain.__cat_dim__(key, content, storage) % content.dim() != attribute.axis:
        raise ValueError(
            f"{name} is sliced along axis {attribute.axis} by a __cat_dim__ that cannot be stored: "
            "transpose it, and use a plain Data or HeteroData"
        )
    return AttributeValue(content.movedim(attribute.axis, 0), True, attribute.axis)


def _storable(value: object, name: str) -> object:
    """Return `value` as a dense tensor, a frame, or something that JSON gives back unchanged."""
    if is_plain_frame(value):
        return frames.storable(value, name)
    tensor = dense_view(value.detach() if isinstance(value, Tensor) else value)
    if tensor is not None and not tensor.is_meta:
        return tensor
    plain = value.item() if isinstance(value, np.generic) else value
    plain = list(plain) if isinstance(plain, tuple) else plain
    try:
        if json.loads(json.dumps(plain, allow_nan=False)) == plain:
            return plain
    except (TypeError, ValueError):
        pass
    layout = f" with layout {value.layout}" if isinstance(value, Tensor) else ""
    raise TypeError(
        f"{name} is {describe_value(value)}{layout}, which cannot be stored without "
        "pickle. Make it a dense tensor or a list of numbers or strings, or delete it."
    )
