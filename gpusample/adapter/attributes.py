"""Which attributes have one entry per node or edge, by PyG's rules. Read afresh for each epoch."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import BaseStorage
from torch_geometric.typing import TensorFrame

from gpusample.adapter import pyg_private
from gpusample.adapter.frames import FrameForm, is_plain_frame
from gpusample.adapter.levels import Levels, must_be_sliced
from gpusample.adapter.structure import (
    STRUCTURE_KEYS,
    GraphData,
    OwnerType,
    Structure,
    label,
    storages_of,
)
from gpusample.core.reporting import warn_once
from gpusample.features.attributes import Attribute, read_again
from gpusample.features.stores import StoreMaker

ADJACENCY_VALUES = "_adjacency_values"
_COUNTS = ("num_nodes", "num_edges")
_STALE = ("num_sampled_nodes", "num_sampled_edges")


@dataclass(frozen=True, eq=False)
class Attributes:
    """The user's data, divided into what is sliced for each batch and what is passed on."""

    parts: tuple[dict[str, Attribute], ...]  # by node type, then by relation
    template: GraphData  # a shallow copy of the data with all the rest, and the forms of frames

    def signature(self) -> object:
        """Equal as long as the same values are sliced, unedited."""
        return [{key: a.version for key, a in part.items()} for part in self.parts]

    def read_again(self, live: Collection[str]) -> "Attributes":
        """The same values, with the edits that they have had since."""
        return Attributes(read_again(self.parts, live), self.template)


class HeldObjects:
    """The objects that the data holds, noted so that a request can tell cheaply if they change."""

    def __init__(self, data: object) -> None:
        stores = data.stores if isinstance(data, Data | HeteroData) else ()
        self._dicts = [pyg_private.entries(storage) for storage in stores]
        frames = [v for own in self._dicts for v in list(own.values()) if is_plain_frame(v)]
        self._dicts += [frame.feat_dict for frame in frames]
        self._kept = [[*own.values()] for own in self._dicts]  # so that their ids stay theirs
        self._ids = self._list()

    def has_changed(self) -> bool:
        """Return whether an attribute has been replaced, added or deleted."""
        return self._list() != self._ids

    def _list(self) -> list[tuple[object, ...]]:
        return [(*own, *map(id, own.values())) for own in self._dicts]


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


class Reserved(NamedTuple):
    """The names, each with its type, that mean something else in a batch."""

    replaced: Collection[tuple[OwnerType, str]] = ()  # never inherited
    stale: Collection[tuple[OwnerType, str]] = ()  # inherited only if they are sliced


def read_attributes(
    data: GraphData,
    structure: Structure,
    reserved: Reserved = Reserved(),  # noqa: B008
    live: Collection[str] = (),
    levels: Levels | None = None,
    whole_frames: bool = False,
) -> Attributes:
    """Divides the data. The attributes in `live` are never copied. `levels` knows earlier reads.

    Each tensor of a `TensorFrame` is an attribute, unless `whole_frames` is set.
    """
    template, levels = copy.copy(data), levels or Levels(structure)
    node_storages, edge_storages = storages_of(template)
    nodes: dict[OwnerType, dict[str, Attribute]] = {owner: {} for owner in structure.node_types}
    edges: dict[OwnerType, dict[str, Attribute]] = {owner: {} for owner in structure.edge_types}
    num_nodes = dict(zip(nodes, structure.shape.num_nodes, strict=True))
    num_edges = dict(zip(edges, structure.shape.num_edges, strict=True))
    for edge_type in structure.edge_types:
        if edge_type in edge_storages:
            levels.follow_edges(edge_type, edge_storages[edge_type])

    present = set()
    for owner, storage in (node_storages | edge_storages).items():
        counts = num_nodes.get(owner, -1), num_edges.get(owner, -1)
        for key in [key for key in storage if key not in _COUNTS]:
            name, value = (owner, key), storage[key]
            if name in reserved.replaced or key in _STALE:
                del storage[key]
                continue
            if counts == (-1, -1):
                warn_once(
                    f"the type {owner!r} is newer than the loader, which does not sample it until "
                    "refresh() is called"
                )
            if owner in edge_storages and _is_structure(storage, key):
                del storage[key]
                continue
            size, axis = sliced_axis(template, storage, key) or (None, 0)
            if levels.by_rows and axis:
                size, axis = len(value), 0
            if isinstance(value, StoreMaker) and size != counts[0]:
                raise ValueError(f"{label(key, owner)} has {size} rows, and not one per node")
            if size is None:
                _check_unsliced(value, key, label(key, owner), counts)
                level = "graph"
            else:
                level = levels(owner, storage, key, size, counts)
                present.add(name)
            if level != "graph":
                title = label(key, owner).removeprefix("data.")
                part = (edges if level == "edge" else nodes)[owner]
                if is_plain_frame(value) and not (whole_frames or value.is_empty):
                    storage[key] = frame = FrameForm(key, title, value, level == "edge")
                    part |= frame.attributes(live)
                else:
                    part[key] = Attribute.of(title, storage.pop(key), axis, title in live)
            elif name in reserved.stale:
                del storage[key]
    levels.forget_all_but(present)

    for owner, form, values in zip(edges, structure.adjacencies, levels.values, strict=True):
        if form and form.reordered and edges[owner]:
            raise ValueError(
                f"{label(form.key, owner)} does not store its edges row by row, so the order of "
                f"{sorted(edges[owner])} is in doubt: use edge_index, or a CSR matrix in that order"
            )
        if form and values is not None:
            edges[owner][ADJACENCY_VALUES] = Attribute.of(label(form.key, owner), values)
    return Attributes((*nodes.values(), *edges.values()), template)


def _is_structure(storage: BaseStorage, key: str) -> bool:
    """A dense `adj` is no graph that could be sampled, but an attribute like any other."""
    dense = getattr(storage[key], "layout", None) == torch.strided
    return key in STRUCTURE_KEYS and not (key == "adj" and dense)


def _check_unsliced(value: object, key: str, name: str, counts: tuple[int, int]) -> None:
    shape = getattr(value, "shape", None)
    if not (isinstance(shape, tuple) and shape and shape[0] in counts and shape[0] > 1):
        return
    found = f"{name} is a {type(value).__name__} that cannot be sliced"
    if must_be_sliced(key, counts):
        raise TypeError(f"{found}: make it a tensor")
    warn_once(
        f"{found}, so each batch gets all of it. If it is per node or per edge, make it a dense "
        "tensor."
    )
