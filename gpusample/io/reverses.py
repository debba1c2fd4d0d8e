"""Finds the reverse edges that a graph lacks, and adds them in memory.

An edge has its reverse only if one runs back at the same time. A later edge therefore never stands
in for an earlier one's reverse, and the graph up to any time does not depend on what follows.
"""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import EdgeStorage

from gpusample.core.graph import EdgeType, is_reverse, named_reverses, reverse_of
from gpusample.pyg.graph import label

Values = Mapping[str, object]  # the attributes that have an entry for each edge of one type
_TIME_NAME = re.compile(
    r"(^|_)((date)?time|(time)?stamp|date|hour|day|week|month|year|when|t)s?(_|$)|_at$", re.I
)


def add_reverse_edges(data: Data | HeteroData, *, undirected: bool = False) -> None:
    """Add the missing reverse edges to `data`, in place.

    The reverses of an edge type (a, r, b) go into the type (b, rev_r, a), which is created or
    completed. An edge attribute counts as a time if it is named like one.

    Args:
        data: A graph in which every edge type has an `edge_index`.
        undirected: Put the reverses of edges within one node type, such as a homogeneous graph's,
            into their own edge type, as `prepare` does with `undirected`.
    """
    edge_types = data.edge_types if isinstance(data, HeteroData) else []
    storages = dict(data.edge_items()) if isinstance(data, HeteroData) else {None: data.stores[0]}
    for edge_type, edges in storages.items():
        if "edge_index" not in edges:
            raise ValueError(
                f"{label('edge_index', edge_type)} is needed to add reverse edges in memory; for "
                "an adjacency matrix, use gpusample.prepare with undirected"
            )
    changes = {}
    for edge_type, edges in storages.items():
        others = reversed_into(edge_type, edge_types)
        if others and (undirected or others != [edge_type]):
            changes[edge_type] = _completed(edge_type, edges, storages[others[0]])
        elif edge_type and (undirected or not is_reverse(edge_type)):
            values = _values(edges) if undirected else edges.to_dict()
            changes[reverse_of(edge_type)] = {**values, "edge_index": edges.edge_index.flip(0)}
    for edge_type, values in changes.items():
        (data if edge_type is None else data[edge_type]).update(values)


def is_time_name(key: str) -> bool:
    """Return whether an edge attribute is named like a time, as `edge_time` or `year` is."""
    return bool(_TIME_NAME.search(key))


def shared_times(
    own: Values, other: Values, names: Iterable[str]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return both edge lists' values of each time attribute in `names` that both have."""
    keys = [key for key in names if key in own and key in other]
    pairs = [(_column(own[key]), _column(other[key])) for key in keys]
    return [(first, second) for first, second in pairs if first is not None and second is not None]


def _column(value: object) -> np.ndarray | None:
    """Return an attribute as a 1-D array, or None unless each entry is one number.

    A tensor on the host is not copied.
    """
    if isinstance(value, Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    elif isinstance(value, list) and all(isinstance(entry, int | float) for entry in value):
        value = np.array(value)
    if isinstance(value, np.ndarray) and value.shape[1:] in ((), (1,)):
        return value if value.ndim == 1 else value[:, 0]
    return None


def has_match(columns: Sequence[np.ndarray], is_own: np.ndarray) -> np.ndarray:
    """Return, for each row of `columns`, whether it equals a row that `is_own` marks."""
    order = np.lexsort(columns)
    differs = np.zeros(len(order), bool)
    for column in columns:
        ordered = column[order]
        differs[1:] |= ordered[1:] != ordered[:-1]
    groups = differs.cumsum()
    has_own = np.zeros(len(order), bool)
    has_own[groups[is_own[order]]] = True
    found = np.empty(len(order), bool)
    found[order] = has_own[groups]
    return found


def reversed_into(edge_type: EdgeType | None, among: Iterable[EdgeType]) -> list[EdgeType | None]:
    """Return the edge type whose reverses belong in `edge_type`, as a list of one or none.

    This is its `rev_` counterpart if `among` has one, or else `edge_type` itself if it joins nodes
    of one type.
    """
    if edge_type is None:
        return [None]
    if found := named_reverses(edge_type, among):
        return [found[0]]
    return [edge_type] if edge_type[0] == edge_type[2] else []


def check_alike(edge_type: EdgeType | None, own: Values, other: Values) -> None:
    """Raise unless `other` has each attribute of `own`, with the same dtype and row shape.

    `own` holds the attributes of `edge_type`, which is to get reverses of the edges of `other`.
    """

    def form(value: object) -> object:
        return (value.dtype, value.shape[1:]) if isinstance(value, Tensor) else None

    for key, value in own.items():
        if form(value) is None or form(value) != form(other.get(key)):
            raise ValueError(
                f"{edge_type} lacks the reverses of some edges of its `rev_` counterpart, which "
                f"has no {key!r} of the same form for them. Give both types the same attributes, "
                "as tensors, or keep only one of the two types."
            )


def _values(edges: EdgeStorage) -> dict[str, Tensor]:
    return {key: edges[key] for key in edges.edge_attrs() if key != "edge_index"}


def _completed(
    edge_type: EdgeType | None, edges: EdgeStorage, other: EdgeStorage
) -> dict[str, object]:
    """Return `edges` and their attributes, followed by the reverses of `other` that they lack.

    The result is empty if they lack none.
    """
    own, theirs = _values(edges), _values(other)
    (sources, targets), back, count = edges.edge_index.long(), other.edge_index, edges.size(1)
    pairs, reverses = sources * count + targets, back[1].long() * count + back[0]
    if times := shared_times(own, theirs, filter(is_time_name, own)):
        columns = [np.concatenate(both) for both in (*times, (pairs.numpy(), reverses.numpy()))]
        is_own = np.arange(len(columns[0])) < len(pairs)
        picks = ~torch.from_numpy(has_match(columns, is_own)[len(pairs) :])
    else:
        picks = ~torch.isin(reverses, pairs)
    if not picks.any():
        return {}
    check_alike(edge_type, own, theirs)
    values = {key: torch.cat([value, theirs[key][picks]]) for key, value in own.items()}
    return values | {"edge_index": torch.cat([edges.edge_index, back[:, picks].flip(0)], dim=1)}
