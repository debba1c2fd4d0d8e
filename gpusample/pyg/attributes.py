"""Decides by PyG's rules which attributes are per node or per edge, and checks that this holds."""

import copy
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import BaseStorage
from torch_geometric.typing import TensorFrame

from gpusample.core.changes import Watch, arrays_of, identity
from gpusample.core.reporting import warn_once
from gpusample.pyg import private
from gpusample.pyg.frames import FrameForm, is_plain_frame
from gpusample.pyg.graph import (
    STRUCTURE_KEYS,
    GraphData,
    OptionalEdgeType,
    Structure,
    TypeName,
    count_nodes,
    edge_source,
    label,
    read_edges,
    same_edges,
    storages_of,
)
from gpusample.pyg.values import as_tensor, same_values
from gpusample.storage.attributes import Attribute, read_again
from gpusample.storage.stores import StoreMaker

AttributeKind = Literal["node", "edge", "graph"]
_NODE_NAMES = ("x", "y", "pos", "n_id")
_EDGE_NAMES = ("edge_attr", "edge_weight", "edge_type", "edge_time", "e_id")
_MASKS = ("train_mask", "val_mask", "test_mask")
_LISTS = ("index", "idx", "edge_label", "face")  # names of long lists that are not sliced
_NEAR = 0.9
_REFRESH = "To read the data anew, call refresh()."
ADJACENCY_VALUES = "_adjacency_values"
_COUNTS = ("num_nodes", "num_edges")
_STALE = ("num_sampled_nodes", "num_sampled_edges")


def is_node_name(key: str) -> bool:
    """Return whether an attribute's name suggests that it has a row for each node."""
    return "edge" not in key and ("node" in key or "mask" in key or key in _NODE_NAMES)


def _must_be_sliced(key: str, counts: tuple[int, int]) -> bool:
    """Return whether models read an attribute of this name by a batch's own nodes or edges."""
    num_nodes, num_edges = counts
    per_node = num_nodes > 0 and key in (*_NODE_NAMES, *_MASKS)
    return per_node or (num_edges > 0 and key in _EDGE_NAMES)


def is_per_edge(key: str, size: int, num_nodes: int, num_edges: int) -> bool:
    """Return whether an attribute with `size` entries is per edge, and not per node."""
    if size != num_edges or size != num_nodes:
        return size == num_edges
    if not ("edge" in key or is_node_name(key)):
        warn_once(
            f"data.{key} is taken to be per node, but the graph has as many edges as nodes. If it "
            "is per edge, put 'edge' in its name."
        )
    return "edge" in key


def kind_of(key: str, size: int, num_nodes: int, num_edges: int) -> AttributeKind:
    """Return by PyG's rule whether an attribute is per node, per edge or for the whole graph.

    A count is -1 where the storage has no nodes, or no edges.
    """
    if size not in (num_nodes, num_edges):
        return "graph"
    return "edge" if is_per_edge(key, size, num_nodes, num_edges) else "node"


def _is_list(key: str) -> bool:
    return any(word in key for word in _LISTS)


class AttributeKinds:
    """What has been decided about one graph's attributes, and the check that it still holds."""

    def __init__(self, structure: Structure, by_rows: bool = False) -> None:
        """Start with nothing decided.

        `by_rows` is for data from a feature store, whose entries lie along the first axis.
        """
        self.structure, self.by_rows = structure, by_rows
        # The kind of each attribute, with its identity and size when it was last seen.
        self._known: dict[tuple[TypeName, str], tuple[AttributeKind, Hashable, int]] = {}
        self._expected: dict[tuple[TypeName, str], AttributeKind] = {}  # only at the first read
        # An edit of a sparse matrix leaves the edges that were read from it as they were.
        dense = [e.origin if len(arrays_of(e.origin)) == 1 else None for e in structure.edges]
        self._origins = [*map(Watch, dense)]
        self._sources: dict[OptionalEdgeType, list[Watch]] = {}  # on what held its edges last
        self._watched: dict[str | None, dict[TypeName, Watch]] = {}
        self._counts = list(structure.shape.num_edges)  # of the data's own edges, as they are now
        self._replaced: set[TypeName] = set()  # the types whose edges are no longer those sampled
        self.values: list[Tensor | None] = [form and form.values for form in structure.adjacencies]

    def follow_edges(self, type_name: OptionalEdgeType, storage: BaseStorage) -> None:
        """Warn if a type's edges differ from the sampled ones, and take a matrix's new values."""
        relation, key = self.structure.edge_types.index(type_name), edge_source(storage)
        source = [Watch(storage[name]) for name in STRUCTURE_KEYS if name in storage]
        before = self._sources.setdefault(type_name, source)
        if [own.version for own in before] == [own.version for own in source] or key is None:
            return
        edges, form = read_edges(storage, type_name)
        self._sources[type_name], self._counts[relation] = source, edges.num_edges
        old = self.structure.edges[relation]
        if not self._origins[relation].is_edited() and same_edges(old, edges):
            self._replaced.discard(type_name)
            if form and self.structure.adjacencies[relation]:
                self.values[relation] = form.values
            return
        self._replaced.add(type_name)
        is_resized = edges.num_edges != self.structure.shape.num_edges[relation]
        how = " size" if is_resized else ""
        warn_once(
            f"{label(key, type_name)} has changed{how} since the loader was made, which goes on "
            f"sampling the old edges. {_REFRESH}"
        )

    def watch(self, *keys: str | None) -> None:
        """Watch the attributes that sampling has just read, and will not read again."""
        self._watched = {key: {} for key in keys}

    def expect(self, old: "AttributeKinds") -> None:
        """Refuse, at the next read, attributes that `old` sliced and that no longer fit."""
        self._expected = {name: known[0] for name, known in old._known.items()}

    def forget_all_but(self, present: set[tuple[TypeName, str]]) -> None:
        self._expected = {}
        for name in self._known.keys() - present:
            del self._known[name]

    def __call__(
        self,
        type_name: TypeName,
        storage: BaseStorage,
        key: str,
        size: int,
        counts: tuple[int, int],
    ) -> AttributeKind:
        """Return the kind of an attribute, and check it against what it was before.

        `storage` is the user's own, and `counts` are the nodes and edges that it had.
        """
        value = storage[key]
        version, name = identity(value), label(key, type_name)
        if key in self._watched:
            self._check_watched(self._watched[key], type_name, name, value)
        was, old_version, old_size = self._known.get((type_name, key), (None, None, 0))
        if was and (version, size) == (old_version, old_size):
            return was
        kind = kind_of(key, size, *counts)
        wanted = self._expected.get((type_name, key), "graph")
        if kind != wanted != "graph" and not (_is_list(key) or counts[0] == counts[1]):
            count = counts[1] if wanted == "edge" else counts[0]
            fix = "its length or num_nodes" if wanted == "node" else "its length"
            raise ValueError(
                f"{name} had one entry for each {wanted}, and has {size} for the {count} that "
                f"there are now. Correct {fix}, or delete it, and call refresh() again."
            )
        if was in ("node", "edge") and kind == "graph" and _is_list(key):
            warn_once(f"{name} was taken to be per {was}, and is from now on passed on whole")
        elif was in ("node", "edge") and kind != was:
            raise ValueError(
                f"{name} had one entry for each of the loader's {old_size} {was}s, and now has "
                f"{size}, so it cannot be sliced for a batch. {_REFRESH}"
            )
        if was == "graph" and isinstance(value, list) and version == old_version:
            kind = was  # a list that is appended to passes every length
        elif was == "graph" and kind != was and old_size > 1:
            warn_once(f"{name} was passed on whole, and is from now on taken to be per {kind}")
        if type_name in self._replaced and size == self._count_now(type_name) and kind != "node":
            raise ValueError(
                f"{name} has been set for edges that have changed since the loader was made, so it "
                f"does not fit those that are sampled. {_REFRESH}"
            )
        if kind == "graph" and (was is None or old_size <= 1):
            self._check_whole_graph_attribute(type_name, storage, key, size, counts)
        self._known[type_name, key] = kind, version, size
        return kind

    @staticmethod
    def _check_watched(
        seen: dict[TypeName, Watch], type_name: TypeName, name: str, value: object
    ) -> None:
        if (
            type_name not in seen
            or seen[type_name].is_edited()
            or seen[type_name].value is not value
        ):
            old, seen[type_name] = seen.get(type_name), Watch(value)
            if old and (
                old.is_edited()
                or not same_values(as_tensor(old.value, name), as_tensor(value, name))
            ):
                warn_once(
                    f"{name} has changed since the loader was made, which goes on sampling by the "
                    f"old values. {_REFRESH}"
                )

    def _count_now(self, type_name: TypeName) -> int:
        return self._counts[self.structure.edge_types.index(type_name)]

    def _check_whole_graph_attribute(
        self,
        type_name: TypeName,
        storage: BaseStorage,
        key: str,
        size: int,
        counts: tuple[int, int],
    ) -> None:
        (num_nodes, num_edges), name = counts, label(key, type_name)
        if size <= 1 or _is_list(key):
            return
        if num_nodes >= 0 and "num_nodes" in storage and size == count_nodes(storage, []):
            raise ValueError(
                f"{name} has one entry for each of {size} nodes, but num_nodes was {num_nodes} "
                f"when the loader was made. {_REFRESH}"
            )
        long = 0 < _NEAR * (num_nodes if num_nodes >= 0 else num_edges) <= size
        near = _NEAR * num_edges <= size <= num_edges / _NEAR
        pairs = zip(counts, ("nodes", "edges"), strict=True)
        sizes = " and ".join(f"{count} {noun}" for count, noun in pairs if count >= 0)
        found = f"{name} has {size} entries for {sizes}"
        per_edge = near or "edge" in key or num_nodes < 0
        if size > num_edges > 0 and per_edge and self._is_torch_matrix(type_name):
            raise ValueError(
                f"{found}. A sparse matrix of torch's merges repeated edges, so their attributes "
                "no longer fit it: use edge_index, or call coalesce() on the data first."
            )
        if _must_be_sliced(key, counts) or ("edge" in key and near):
            raise ValueError(
                f"{found}, so a batch's rows cannot be found: correct its length or num_nodes, "
                "or rename it if it describes the whole graph"
            )
        if long or near or (num_nodes > 0 and is_node_name(key)):
            warn_once(
                f"{found}, so each batch gets all of it, unsliced. If it is meant to be per node "
                "or per edge, correct its length."
            )

    def _is_torch_matrix(self, type_name: TypeName) -> bool:
        form = self.structure.adjacencies[self.structure.edge_types.index(type_name)]
        return form is not None and isinstance(form.layout, torch.layout)


@dataclass(frozen=True, eq=False)
class Attributes:
    """The user's data, divided into what is sliced for each batch and what is passed on."""

    by_type: tuple[dict[str, Attribute], ...]  # by node type, then by relation
    template: GraphData  # a shallow copy of the data with all the rest, and the forms of frames

    def signature(self) -> object:
        """Return a value that stays equal as long as the same values are sliced, unedited."""
        return [{key: a.version for key, a in of_type.items()} for of_type in self.by_type]

    def read_again(self, uncopied: Collection[str]) -> "Attributes":
        """Return these attributes with the edits that their values have had since."""
        return Attributes(read_again(self.by_type, uncopied), self.template)


class HeldObjects:
    """The objects that the data holds, noted so that a request can tell cheaply if they change."""

    def __init__(self, data: object) -> None:
        stores = data.stores if isinstance(data, Data | HeteroData) else ()
        self._dicts = [private.entries(storage) for storage in stores]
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
    """Return an attribute's size along the axis that PyG would slice, and that axis."""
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

    replaced: Collection[tuple[TypeName, str]] = ()  # never inherited
    stale: Collection[tuple[TypeName, str]] = ()  # inherited only if they are sliced


def read_attributes(
    data: GraphData,
    structure: Structure,
    reserved: Reserved = Reserved(),  # noqa: B008
    uncopied: Collection[str] = (),
    kinds: AttributeKinds | None = None,
    whole_frames: bool = False,
) -> Attributes:
    """Divide the data into the attributes that are sliced, and a template with the rest.

    The attributes in `uncopied` are never copied. `kinds` knows earlier reads. Each tensor of a
    `TensorFrame` is an attribute, unless `whole_frames` is set.
    """
    template, kinds = copy.copy(data), kinds or AttributeKinds(structure)
    node_storages, edge_storages = storages_of(template)
    nodes: dict[TypeName, dict[str, Attribute]] = {
        type_name: {} for type_name in structure.node_types
    }
    edges: dict[TypeName, dict[str, Attribute]] = {
        type_name: {} for type_name in structure.edge_types
    }
    num_nodes = dict(zip(nodes, structure.shape.num_nodes, strict=True))
    num_edges = dict(zip(edges, structure.shape.num_edges, strict=True))
    for edge_type in structure.edge_types:
        if edge_type in edge_storages:
            kinds.follow_edges(edge_type, edge_storages[edge_type])

    present = set()
    for type_name, storage in (node_storages | edge_storages).items():
        counts = num_nodes.get(type_name, -1), num_edges.get(type_name, -1)
        for key in [key for key in storage if key not in _COUNTS]:
            name, value = (type_name, key), storage[key]
            if name in reserved.replaced or key in _STALE:
                del storage[key]
                continue
            if counts == (-1, -1):
                warn_once(
                    f"the type {type_name!r} is newer than the loader, which does not sample it "
                    "until refresh() is called"
                )
            if type_name in edge_storages and _is_structure(storage, key):
                del storage[key]
                continue
            size, axis = sliced_axis(template, storage, key) or (None, 0)
            if kinds.by_rows and axis:
                size, axis = len(value), 0
            if isinstance(value, StoreMaker) and size != counts[0]:
                raise ValueError(f"{label(key, type_name)} has {size} rows, and not one per node")
            if size is None:
                _check_unsliced(value, key, label(key, type_name), counts)
                kind = "graph"
            else:
                kind = kinds(type_name, storage, key, size, counts)
                present.add(name)
            if kind != "graph":
                title = label(key, type_name).removeprefix("data.")
                of_type = (edges if kind == "edge" else nodes)[type_name]
                if is_plain_frame(value) and not (whole_frames or value.is_empty):
                    storage[key] = frame = FrameForm(key, title, value, kind == "edge")
                    of_type |= frame.attributes(uncopied)
                else:
                    of_type[key] = Attribute.of(title, storage.pop(key), axis, title in uncopied)
            elif name in reserved.stale:
                del storage[key]
    kinds.forget_all_but(present)

    for type_name, form, values in zip(edges, structure.adjacencies, kinds.values, strict=True):
        if form and form.reordered and edges[type_name]:
            raise ValueError(
                f"{label(form.key, type_name)} does not store its edges row by row, so the order "
                f"of {sorted(edges[type_name])} is in doubt: use edge_index, or a CSR matrix in "
                "that order"
            )
        if form and values is not None:
            edges[type_name][ADJACENCY_VALUES] = Attribute.of(label(form.key, type_name), values)
    return Attributes((*nodes.values(), *edges.values()), template)


def _is_structure(storage: BaseStorage, key: str) -> bool:
    """Return whether a key holds a type's edges.

    A dense `adj` is no graph that could be sampled, but an attribute like any other.
    """
    dense = getattr(storage[key], "layout", None) == torch.strided
    return key in STRUCTURE_KEYS and not (key == "adj" and dense)


def _check_unsliced(value: object, key: str, name: str, counts: tuple[int, int]) -> None:
    shape = getattr(value, "shape", None)
    if not (isinstance(shape, tuple) and shape and shape[0] in counts and shape[0] > 1):
        return
    found = f"{name} is a {type(value).__name__} that cannot be sliced"
    if _must_be_sliced(key, counts):
        raise TypeError(f"{found}: make it a tensor")
    warn_once(
        f"{found}, so each batch gets all of it. If it is per node or per edge, make it a dense "
        "tensor."
    )
