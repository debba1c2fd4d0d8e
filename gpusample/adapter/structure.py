"""The node types and edges of the user's graph, numbered. They are fixed at construction."""

import itertools
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from gpusample.adapter.adjacency import Adjacency, read_adjacency
from gpusample.adapter.indexed import EDGES_ELSEWHERE, IndexedGraph
from gpusample.adapter.values import as_tensor, describe_value, is_integer
from gpusample.core.graph import Relation, Shape
from gpusample.features.stores import RowSource
from gpusample.graph.csr import End
from gpusample.graph.relations import EdgeList

STRUCTURE_KEYS = ("edge_index", "adj_t", "adj")
_GLIMPSED_EDGES = 4096


@dataclass(frozen=True, eq=False)
class Structure:
    """A homogeneous graph's one node type and one edge type are both called None."""

    node_types: tuple[Any, ...]
    edge_types: tuple[Any, ...]
    shape: Shape  # with each relation's edge count for its maximum degree
    edges: tuple[EdgeList, ...]
    has_edge_index: tuple[bool, ...]
    adjacencies: tuple[Adjacency | None, ...]
    dtype: torch.dtype  # of a batch's ids

    @property
    def hetero(self) -> bool:
        return self.node_types != (None,)

    def node_type(self, name: object, argument: str) -> int:
        if name not in self.node_types:
            raise ValueError(
                f"{argument} names the node type {name!r}, "
                f"but the graph has {list(self.node_types)}"
            )
        return self.node_types.index(name)


def label(key: str, kind: Any) -> str:
    """How the user would write an attribute of a node or edge type."""
    return f"data.{key}" if kind is None else f"data[{kind!r}].{key}"


def unwrapped(graph: Any) -> Any:
    return graph.data if isinstance(graph, IndexedGraph) else graph


def storages_of(data: Any) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Node and edge stores by type. Unlike `data[type]`, this never adds one."""
    if isinstance(data, HeteroData):
        return dict(data.node_items()), dict(data.edge_items())
    return {None: data.stores[0]}, {None: data.stores[0]}


@dataclass
class _Edges:
    """One edge type as found, before the node counts are settled."""

    origin: object
    content: tuple[Tensor, Tensor] | Relation
    name: str = ""
    sizes: tuple[int | None, int | None] = (None, None)
    adjacency: Adjacency | None = None


def read_structure(graph: Any) -> Structure:
    data = unwrapped(graph)
    if not isinstance(data, Data | HeteroData):
        raise TypeError(
            "data must be a Data or HeteroData object, a (FeatureStore, GraphStore) pair or the "
            f"result of gpusample.load, not {type(data).__name__}"
        )
    node_stores, edge_stores = storages_of(data)
    ready = graph._relations if isinstance(graph, IndexedGraph) else {}
    for kind, key in itertools.product(ready, STRUCTURE_KEYS):
        if key in edge_stores.get(kind, ()):
            raise ValueError(
                f"{label(key, kind)} has been set on a prepared graph, whose edges cannot change: "
                "delete it, or prepare the new graph"
            )
    found = {kind: _Edges(relation, relation) for kind, relation in ready.items()}
    found |= {
        kind: _read_edges(store, kind) for kind, store in edge_stores.items() if kind not in ready
    }
    ends = {kind: (None, None) if kind is None else (kind[0], kind[-1]) for kind in found}
    node_types = tuple(
        dict.fromkeys([*node_stores, *(end for pair in ends.values() for end in pair)])
    )

    counts = {}
    for kind in node_types:
        sides = [
            (found[edge], side) for edge in found for side in (0, 1) if ends[edge][side] == kind
        ]
        counts[kind] = _count_nodes(data if kind is None else node_stores.get(kind), sides)
    edges = tuple(_edge_set(found[kind], ends[kind], counts) for kind in found)
    num_edges = tuple(edge_set.num_edges for edge_set in edges)
    numbered = tuple(
        (node_types.index(source), node_types.index(target)) for source, target in ends.values()
    )
    dtypes = {e.content[0].dtype for e in found.values() if e.name and isinstance(e.content, tuple)}
    dtypes |= {graph._id_dtype} if ready else set()
    return Structure(
        node_types,
        tuple(found),
        Shape(tuple(counts.values()), numbered, num_edges, num_edges),
        edges,
        tuple(kind in ready or "edge_index" in edge_stores[kind] for kind in found),
        tuple(edge.adjacency for edge in found.values()),
        torch.int32 if dtypes == {torch.int32} else torch.int64,
    )


def _read_edges(store: Any, kind: Any) -> _Edges:
    key = next((key for key in ("adj_t", "edge_index", "adj") if key in store), None)
    if key is None and vars(store).get(EDGES_ELSEWHERE):
        raise ValueError("the data of a prepared graph has no edges: pass graph, not graph.data")
    if key is None:
        nothing = torch.empty(0, dtype=torch.int64, device="cpu")
        return _Edges(nothing, (nothing, nothing))
    value, name = store[key], label(key, kind)
    if key != "edge_index":
        adjacency, sources, targets, sizes = read_adjacency(key, value, name)
        return _Edges(value, (sources, targets), name, sizes, adjacency)
    known = value.sparse_size() if hasattr(value, "sparse_size") else (None, None)
    return _Edges(value, read_pairs(value, name), name, known)


def read_pairs(value: Any, name: str) -> tuple[Tensor, Tensor]:
    pairs = as_tensor(value, name)
    if not is_integer(pairs) and pairs.numel():
        raise TypeError(f"{name} must hold integers, not {pairs.dtype}: call .long()")
    if pairs.dim() != 2 or len(pairs) != 2:
        raise ValueError(f"{name} must have shape [2, num_edges], but is {describe_value(pairs)}")
    return pairs[0], pairs[1]


def _count_nodes(store: Any, sides: list[tuple[_Edges, int]]) -> int:
    """What PyG says; where it cannot tell, what the edges imply."""
    values = () if store is None else store.to_dict().values()
    sources = [value for value in values if isinstance(value, RowSource)]
    if sources and "num_nodes" not in store:
        return sources[0].shape[0]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Unable to accurately infer")
        count = None if store is None else store.num_nodes
    if count is not None:
        return int(count)
    implied = [
        edges.sizes[side] or int(edges.content[side].max()) + 1
        for edges, side in sides
        if isinstance(edges.content, tuple) and len(edges.content[side])
    ]
    return max([0, *implied])


def _edge_set(edges: _Edges, ends: tuple[Any, Any], counts: dict[Any, int]) -> EdgeList:
    sizes = counts[ends[0]], counts[ends[1]]
    if isinstance(edges.content, Relation):
        return EdgeList(edges.origin, edges.content.num_edges, *sizes, edges.content)
    sources, targets = map(End, edges.content, sizes, (edges.name,) * 2, ends)
    step = sources.num_edges // _GLIMPSED_EDGES + 1
    glimpse = b"".join(ids[::step].cpu().numpy().tobytes() for ids in edges.content if len(ids))
    return EdgeList(edges.origin, sources.num_edges, *sizes, (sources, targets), glimpse=glimpse)
