"""`random_walk`, and the index that all walks on one `data` object share."""

import dataclasses
import itertools
import math
import numbers
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from torch_geometric.data import Data, HeteroData

from gpusample.backends.protocol import Backend
from gpusample.backends.select import Device, backend_for, choose_device
from gpusample.core.graph import CPU, EdgeType, Relation, Shape
from gpusample.core.limits import LARGEST_BATCH, check_limit
from gpusample.core.random import Bias, derive
from gpusample.engine.memory_plan import place_walk_index, walks_out_of_memory
from gpusample.engine.schedule import draw_seed
from gpusample.pyg.config import read_edge_weights
from gpusample.pyg.graph import (
    GraphData,
    IndexedGraph,
    NodeType,
    OptionalEdgeType,
    Structure,
    data_device,
    ends_of,
    read_structure,
    unwrapped,
)
from gpusample.pyg.nodes import NamedArgument, read_ids
from gpusample.pyg.values import check_memory, describe_value, read_seed, whole_number
from gpusample.storage.csr import check_ids
from gpusample.storage.indexes import outgoing
from gpusample.storage.relations import EdgeList

_indexes = WeakIdKeyDictionary()  # by graph, then by edge type and the name of the weights
_lock = threading.RLock()
_IDS = torch.int32, torch.int64
_WITH_TYPES = "call to_homogeneous() on it, or pass a metapath"


def check_one_type(graph: object, what: str, typed: str = "call to_homogeneous() on it") -> Data:
    """Return the `Data` of a homogeneous graph, and refuse anything else.

    `typed` tells the user what to do with a graph that has types.
    """
    data = unwrapped(graph)
    if not isinstance(data, Data):
        hint = ""
        if isinstance(data, Tensor):
            hint = ": pass Data(edge_index=edge_index)"
        elif hasattr(data, "to_homogeneous"):
            hint = f": {typed}"
        raise TypeError(
            f"{what} takes a Data or a prepared graph of one, not {type(data).__name__}{hint}"
        )
    return data


def read_outgoing(
    data: GraphData,
    structure: Structure,
    weight_attr: str | None,
    path: Sequence[OptionalEdgeType] = (None,),
) -> list[EdgeList]:
    """Return the edges of each type in `path` as walks read them, with their weights."""
    weights = {} if weight_attr is None else read_edge_weights(weight_attr, data, structure, path)
    return [
        outgoing(dataclasses.replace(structure.edges[number], weights=weights.get(number)))
        for number in map(structure.edge_types.index, path)
    ]


class _WalkIndex(NamedTuple):
    """The outgoing edges of one type, and their relation on each device that has walked them."""

    shape: Shape
    edges: EdgeList
    relations: dict[torch.device, Relation]

    def on(self, backend: Backend, walk_bytes: int) -> Relation:
        with _lock:
            if backend.device not in self.relations:
                found = place_walk_index(backend, self.edges, self.shape, walk_bytes)
                self.relations[backend.device] = found
            return self.relations[backend.device]


def indexes_of(
    graph: GraphData | IndexedGraph,
    weight_attr: str | None,
    path: Sequence[OptionalEdgeType] = (None,),
) -> list[_WalkIndex]:
    """Return the index of each type in `path`, which takes a hash of their edges and weights."""
    structure, types = read_structure(graph, only=path), [*dict.fromkeys(path)]
    for edge_type in types:
        if edge_type not in structure.edge_types:
            raise ValueError(
                f"metapath names the edge type {edge_type}, but the graph has "
                f"{list(structure.edge_types)}"
            )
    found = read_outgoing(unwrapped(graph), structure, weight_attr, types)
    with _lock:
        by_type: dict[object, dict[str | None, _WalkIndex]] = _indexes.setdefault(graph, {})
        for edge_type, own in zip(types, found, strict=True):
            edges = dataclasses.replace(own, edge_ids=False)
            known = by_type.setdefault(edge_type, {})
            old = known.get(weight_attr)
            if not old or old.edges.key(old.shape, CPU) != edges.key(structure.shape, CPU):
                for name in [name for name in known if known[name].edges.version != edges.version]:
                    del known[name]
                known[weight_attr] = _WalkIndex(structure.shape, edges, {})
        return [by_type[edge_type][weight_attr] for edge_type in path]


def random_walk(
    data: Data | HeteroData | IndexedGraph,
    start: object,
    length: int,
    p: float = 1,
    q: float = 1,
    *,
    metapath: Sequence[EdgeType] | None = None,
    weight_attr: str | None = None,
    seed: int | None = None,
    device: Device = None,
) -> Tensor:
    """Return random walks along the edges, as int64 ids of shape `[len(start), length + 1]`.

    Row i begins with `start[i]`. A step takes one of the edges that leave the node. Where there is
    none, a walk stays, or along a metapath is -1 from there on. Each of several parallel edges
    counts, and a self-loop is an edge.

        walks = random_walk(data, torch.arange(data.num_nodes), 80, q=0.5)

    The first call indexes the edges. Later calls on the same `data` object use that index, unless
    the edges or weights have been replaced or edited. It is freed with `data`.

    Args:
        data: A `Data` with `edge_index` or `adj_t`, or a prepared graph of one. With `metapath`, a
            `HeteroData` or a prepared graph of one.
        start: Node ids, or a mask. With `metapath`, they have the type that it begins with.
        length: The number of steps.
        p: As in node2vec: an edge back to the node before has its weight divided by `p`.
        q: An edge to any other node has its weight divided by `q`, unless the node before has an
            edge to it too. The first step has neither bias.
        metapath: The edge types to follow, one for each step and then again from the first. A
            node's id is that within its type. `p` and `q` must then be 1.
        weight_attr: The name of the edges' weights. An edge of weight zero is never taken. An edge
            type that has no such attribute is walked uniformly.
        seed: Gives the same walks on every device. None draws one from torch's generator.
        device: Where to walk, and where the result lies. None is the GPU if there is one.
    """
    length = whole_number(length, "length", 0, LARGEST_BATCH)
    bias, seed = Bias.of(_read_bias(p, "p"), _read_bias(q, "q")), read_seed(seed)
    plain = unwrapped(data)
    path: Sequence[OptionalEdgeType] = (None,)
    if metapath is None:
        check_one_type(data, "without a metapath, random_walk", _WITH_TYPES)
    elif not isinstance(plain, HeteroData):
        raise TypeError(
            f"metapath needs a HeteroData or a prepared graph of one, not {type(plain).__name__}"
        )
    elif bias:
        raise ValueError(f"metapath cannot be used with p={p} and q={q}: leave both at 1")
    else:
        path = _read_metapath(metapath, length)
    if not isinstance(weight_attr, str | None):
        found = describe_value(weight_attr)
        raise TypeError(f"weight_attr must be the name of an edge attribute, not {found}")
    near = start.device if isinstance(start, Tensor) and start.is_cuda else data_device(plain)
    backend = backend_for(choose_device(device, near).device)
    indexes = indexes_of(data, weight_attr, path)
    starts = _read_starts(start, indexes[0].edges.num_targets, ends_of(path[0])[0])
    hint = "ask for fewer or shorter walks at a time"
    check_limit(len(starts), LARGEST_BATCH, "start has", "nodes", hint)
    size = 8 * len(starts) * (length + 2)
    check_memory(size, f"making {len(starts):,} walks of length {length:,}", hint, backend.device)
    if seed is None:
        seed = draw_seed(None)
    relations = tuple(index.on(backend, size) for index in indexes)
    rows = relations[0] if metapath is None else relations
    try:
        return backend.walk(rows, starts.to(backend.device), length, bias, derive(seed, 0))
    except torch.OutOfMemoryError as error:
        raise walks_out_of_memory(backend.device, size) from error


def _read_metapath(value: Any, length: int) -> list[EdgeType]:
    """Return a metapath whose types join, also from its end to its start if a walk gets there."""

    def is_edge_type(item: Any) -> bool:
        is_triple = isinstance(item, list | tuple) and len(item) == 3
        return is_triple and all(isinstance(name, str) for name in item)

    if not (isinstance(value, list | tuple) and value and all(map(is_edge_type, value))):
        raise TypeError(
            "metapath must list one or more edge types, each as (source type, name, target type), "
            f"not {describe_value(value)}"
        )
    path: list[Any] = [*map(tuple, value)]
    for before, after in itertools.pairwise(path):
        if before[2] != after[0]:
            raise ValueError(
                f"the types in metapath do not join: {before} ends at {before[2]!r}, and the next, "
                f"{after}, begins at {after[0]!r}"
            )
    if length > len(path) and path[-1][2] != path[0][0]:
        raise ValueError(
            f"metapath ends at {path[-1][2]!r} and begins at {path[0][0]!r}, so it cannot be "
            f"repeated for length={length}: lead it back, or lower length to {len(path)}"
        )
    return path


def _read_bias(value: object, name: str) -> float:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {describe_value(value)}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}")
    return float(value)


def _read_starts(start: object, num_nodes: int, node_type: NodeType) -> Tensor:
    """Return the start nodes as checked int64 ids. A plain list of ids on a GPU stays there."""
    if type(start) is Tensor and start.is_cuda and start.dim() == 1 and start.dtype in _IDS:
        ids = start.long().contiguous()
        check_ids(ids, num_nodes, "start", node_type)
        return ids
    return read_ids(NamedArgument("start", start), num_nodes, node_type)[0]
