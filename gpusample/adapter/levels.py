"""Whether each attribute is per node, per edge or for the whole graph: decided once, then held."""

from collections.abc import Hashable
from typing import Literal

import torch
from torch import Tensor
from torch_geometric.data.storage import BaseStorage

from gpusample.adapter.structure import (
    STRUCTURE_KEYS,
    EdgeType,
    OwnerType,
    Structure,
    count_nodes,
    edge_source,
    label,
    read_edges,
    same_edges,
)
from gpusample.adapter.values import as_tensor, same_values
from gpusample.core.changes import Watch, arrays_of, identity
from gpusample.core.reporting import warn_once

Level = Literal["node", "edge", "graph"]
_NODE_NAMES = ("x", "y", "pos", "n_id")
_EDGE_NAMES = ("edge_attr", "edge_weight", "edge_type", "edge_time", "e_id")
_MASKS = ("train_mask", "val_mask", "test_mask")
_LISTS = ("index", "idx", "edge_label", "face")  # names of what is long and has no level
_NEAR = 0.9
_REFRESH = "To read the data anew, call refresh()."


def is_node_name(key: str) -> bool:
    return "edge" not in key and ("node" in key or "mask" in key or key in _NODE_NAMES)


def must_be_sliced(key: str, counts: tuple[int, int]) -> bool:
    """Return whether models read an attribute of this name by a batch's own nodes or edges."""
    num_nodes, num_edges = counts
    per_node = num_nodes > 0 and key in (*_NODE_NAMES, *_MASKS)
    return per_node or (num_edges > 0 and key in _EDGE_NAMES)


def is_per_edge(key: str, size: int, num_nodes: int, num_edges: int) -> bool:
    """Whether an attribute of so many entries is per edge, and not per node."""
    if size != num_edges or size != num_nodes:
        return size == num_edges
    if not ("edge" in key or is_node_name(key)):
        warn_once(
            f"data.{key} is taken to be per node, but the graph has as many edges as nodes. If it "
            "is per edge, put 'edge' in its name."
        )
    return "edge" in key


def level_of(key: str, size: int, num_nodes: int, num_edges: int) -> Level:
    """By PyG's rule. A count is -1 where the storage has no such level."""
    if size not in (num_nodes, num_edges):
        return "graph"
    return "edge" if is_per_edge(key, size, num_nodes, num_edges) else "node"


def _is_list(key: str) -> bool:
    return any(word in key for word in _LISTS)


class Levels:
    """What has been decided about one graph's attributes, and the check that it still holds."""

    def __init__(self, structure: Structure, by_rows: bool = False) -> None:
        """`by_rows` is for data from a feature store, whose entries lie along the first axis."""
        self.structure, self.by_rows = structure, by_rows
        # The level of each attribute, with its identity and size when it was last seen.
        self._known: dict[tuple[OwnerType, str], tuple[Level, Hashable, int]] = {}
        self._expected: dict[tuple[OwnerType, str], Level] = {}  # at the first reading
        # An edit of a sparse matrix leaves the edges that were read from it as they were.
        dense = [e.origin if len(arrays_of(e.origin)) == 1 else None for e in structure.edges]
        self._origins = [*map(Watch, dense)]
        self._sources: dict[EdgeType, list[Watch]] = {}  # on what held its edges last
        self._watched: dict[str | None, dict[OwnerType, Watch]] = {}
        self._counts = list(structure.shape.num_edges)  # of the data's own edges, as they are now
        self._replaced: set[OwnerType] = set()  # the types whose edges are no longer those sampled
        self.values: list[Tensor | None] = [form and form.values for form in structure.adjacencies]

    def follow_edges(self, owner: EdgeType, storage: BaseStorage) -> None:
        """Notices other edges than those that are sampled, and a matrix's new values."""
        relation, key = self.structure.edge_types.index(owner), edge_source(storage)
        source = [Watch(storage[name]) for name in STRUCTURE_KEYS if name in storage]
        before = self._sources.setdefault(owner, source)
        if [own.version for own in before] == [own.version for own in source] or key is None:
            return
        edges, form = read_edges(storage, owner)
        self._sources[owner], self._counts[relation] = source, edges.num_edges
        old = self.structure.edges[relation]
        if not self._origins[relation].is_edited() and same_edges(old, edges):
            self._replaced.discard(owner)
            if form and self.structure.adjacencies[relation]:
                self.values[relation] = form.values
            return
        self._replaced.add(owner)
        how = " size" * (edges.num_edges != self.structure.shape.num_edges[relation])
        warn_once(
            f"{label(key, owner)} has changed{how} since the loader was made, which goes on "
            f"sampling the old edges. {_REFRESH}"
        )

    def watch(self, *keys: str | None) -> None:
        """Names the attributes that sampling has just read, and will not read again."""
        self._watched = {key: {} for key in keys}

    def expect(self, old: "Levels") -> None:
        """Refuses attributes that were sliced in `old`, and have not kept up with the graph."""
        self._expected = {name: known[0] for name, known in old._known.items()}

    def forget_all_but(self, present: set[tuple[OwnerType, str]]) -> None:
        self._expected = {}
        for name in self._known.keys() - present:
            del self._known[name]

    def __call__(
        self, owner: OwnerType, storage: BaseStorage, key: str, size: int, counts: tuple[int, int]
    ) -> Level:
        """`storage` is the user's own, and `counts` are the nodes and edges that it had."""
        value = storage[key]
        version, name = identity(value), label(key, owner)
        if key in self._watched:
            self._check_watched(self._watched[key], owner, name, value)
        was, old_version, old_size = self._known.get((owner, key), (None, None, 0))
        if was and (version, size) == (old_version, old_size):
            return was
        level = level_of(key, size, *counts)
        wanted = self._expected.get((owner, key), "graph")
        if level != wanted != "graph" and not (_is_list(key) or counts[0] == counts[1]):
            raise ValueError(
                f"{name} had one entry for each {wanted}, and has {size} for the "
                f"{counts[wanted == 'edge']} that there are now. Correct its length"
                f"{' or num_nodes' * (wanted == 'node')}, or delete it, and call refresh() again."
            )
        if was in ("node", "edge") and level == "graph" and _is_list(key):
            warn_once(f"{name} was taken to be per {was}, and is from now on passed on whole")
        elif was in ("node", "edge") and level != was:
            raise ValueError(
                f"{name} had one entry for each of the loader's {old_size} {was}s, and now has "
                f"{size}, so it cannot be sliced for a batch. {_REFRESH}"
            )
        if was == "graph" and isinstance(value, list) and version == old_version:
            level = was  # a list that is appended to passes every length
        elif was == "graph" and level != was and old_size > 1:
            warn_once(f"{name} was passed on whole, and is from now on taken to be per {level}")
        if owner in self._replaced and size == self._count_now(owner) and level != "node":
            raise ValueError(
                f"{name} has been set for edges that have changed since the loader was made, so it "
                f"does not fit those that are sampled. {_REFRESH}"
            )
        if level == "graph" and (was is None or old_size <= 1):
            self._check_graph_level(owner, storage, key, size, counts)
        self._known[owner, key] = level, version, size
        return level

    @staticmethod
    def _check_watched(
        seen: dict[OwnerType, Watch], owner: OwnerType, name: str, value: object
    ) -> None:
        if owner not in seen or seen[owner].is_edited() or seen[owner].value is not value:
            old, seen[owner] = seen.get(owner), Watch(value)
            if old and (
                old.is_edited()
                or not same_values(as_tensor(old.value, name), as_tensor(value, name))
            ):
                warn_once(
                    f"{name} has changed since the loader was made, which goes on sampling by the "
                    f"old values. {_REFRESH}"
                )

    def _count_now(self, owner: OwnerType) -> int:
        return self._counts[self.structure.edge_types.index(owner)]

    def _check_graph_level(
        self, owner: OwnerType, storage: BaseStorage, key: str, size: int, counts: tuple[int, int]
    ) -> None:
        (num_nodes, num_edges), name = counts, label(key, owner)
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
        if size > num_edges > 0 and per_edge and self._is_torch_matrix(owner):
            raise ValueError(
                f"{found}. A sparse matrix of torch's merges repeated edges, so their attributes "
                "no longer fit it: use edge_index, or call coalesce() on the data first."
            )
        if must_be_sliced(key, counts) or ("edge" in key and near):
            raise ValueError(
                f"{found}, so a batch's rows cannot be found: correct its length or num_nodes, "
                "or rename it if it describes the whole graph"
            )
        if long or near or (num_nodes > 0 and is_node_name(key)):
            warn_once(
                f"{found}, so each batch gets all of it, unsliced. If it is meant to be per node "
                "or per edge, correct its length."
            )

    def _is_torch_matrix(self, owner: OwnerType) -> bool:
        form = self.structure.adjacencies[self.structure.edge_types.index(owner)]
        return form is not None and isinstance(form.layout, torch.layout)
