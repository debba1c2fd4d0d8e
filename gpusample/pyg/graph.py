"""Reads the user's graph: its numbered types, and its edges from a list, a matrix or a CSR."""

import itertools
import warnings
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import BaseStorage

from gpusample.core.graph import CPU, EdgeType, Relation, Shape
from gpusample.core.limits import MOST_NODES, check_limit
from gpusample.pyg.values import as_tensor, describe_value, is_integer, same_values
from gpusample.storage.csr import End
from gpusample.storage.relations import EdgeList
from gpusample.storage.stores import StoreMaker

EDGES_ELSEWHERE = "_edges_elsewhere"  # marks a store of `data`, so that it is not taken for a graph
_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
STRUCTURE_KEYS = ("edge_index", "adj_t", "adj")
# A homogeneous graph's one node type and one edge type are both called None.
NodeType = str | None
OptionalEdgeType = tuple[str, str, str] | None
TypeName = NodeType | OptionalEdgeType  # whichever an attribute belongs to
GraphData: TypeAlias = Data | HeteroData


class IndexedGraph:
    """A graph whose CSR exists already, with its attributes in `data`.

    The relations are by edge type, or under None. They lie on the host, have edge ids, and have
    been checked: kernels will trust them.
    `id_dtype` is that of a batch's ids, which follows the `edge_index` that they were made from.
    """

    def __init__(
        self,
        data: Data | HeteroData,
        relations: dict[EdgeType | None, Relation],
        id_dtype: torch.dtype = torch.int64,
    ) -> None:
        self.data, self._relations, self._id_dtype = data, relations, id_dtype


class Adjacency(NamedTuple):
    """The form in which the user holds a relation as a matrix, and a batch must too."""

    key: str  # "adj_t", whose rows are targets, or "adj"
    layout: Any  # a torch layout, or torch-sparse's class
    values: Tensor | None
    reordered: bool = False  # whether it stores its edges in another order than they are numbered

    def build(self, edge_index: Tensor, values: Tensor | None, sizes: tuple[int, int]) -> Any:
        """Return a batch's edges as a matrix of this form.

        `sizes` counts sources and targets. Torch's layouts add up repeated edges.
        """
        if self.key == "adj_t":
            edge_index, sizes = edge_index.flip(0), (sizes[1], sizes[0])
        edge_index = edge_index.long()
        if not isinstance(self.layout, torch.layout):
            row, col = edge_index
            return self.layout(row=row, col=col, value=values, sparse_sizes=sizes, trust_data=True)
        if values is None:
            values = torch.ones(edge_index.size(1), device=edge_index.device)
        size = (*sizes, *values.shape[1:])
        matrix = torch.sparse_coo_tensor(
            edge_index, values, size, device=edge_index.device, check_invariants=False
        ).coalesce()
        return matrix if self.layout == torch.sparse_coo else matrix.to_sparse(layout=self.layout)


def _read_adjacency(
    key: str, matrix: Any, name: str
) -> tuple[Adjacency, Tensor, Tensor, tuple[int, int]]:
    """Return a matrix's form, its sources and targets, and the numbers of both kinds of node.

    Edges are numbered in row-major order.
    """
    layout: Any
    reordered = False
    if hasattr(matrix, "sparse_sizes"):  # torch-sparse's, which need not be installed
        rows, columns, values = matrix.coo()
        layout, sizes = type(matrix), tuple(matrix.sparse_sizes())
    elif isinstance(matrix, Tensor) and matrix.layout in _LAYOUTS and matrix.sparse_dim() == 2:
        if matrix.requires_grad:
            raise ValueError(f"{name} requires a gradient: use edge_index and an edge attribute")
        entries = matrix.to_sparse_coo().coalesce()
        (rows, columns), values = entries.indices(), entries.values()
        layout, sizes = matrix.layout, tuple(matrix.shape[:2])
        if layout == torch.sparse_coo:
            reordered = not torch.equal(matrix._indices(), entries.indices())
        elif layout == torch.sparse_csc:
            reordered = not torch.equal(matrix.row_indices().long(), rows)
    else:
        raise TypeError(
            f"{name} must be a sparse COO, CSR or CSC matrix, not {describe_value(matrix)}"
        )
    form = Adjacency(key, layout, values, reordered)
    return (form, columns, rows, sizes[::-1]) if key == "adj_t" else (form, rows, columns, sizes)


@dataclass(frozen=True, eq=False)
class Structure:
    """The user's graph but for its attributes. A type's place in its tuple is its number."""

    node_types: tuple[NodeType, ...]
    edge_types: tuple[OptionalEdgeType, ...]
    shape: Shape  # with each relation's edge count for its maximum degree
    edges: tuple[EdgeList, ...]
    has_edge_index: tuple[bool, ...]
    adjacencies: tuple[Adjacency | None, ...]
    dtype: torch.dtype  # of a batch's ids

    @property
    def hetero(self) -> bool:
        return self.node_types != (None,)

    @property
    def named_edge_types(self) -> list[tuple[str, str, str]]:
        """The edge types of a heterogeneous graph. A homogeneous graph has none."""
        return [edge_type for edge_type in self.edge_types if edge_type]

    def node_type(self, name: NodeType, argument: str) -> int:
        if name not in self.node_types:
            raise ValueError(
                f"{argument} names the node type {name!r}, "
                f"but the graph has {list(self.node_types)}"
            )
        return self.node_types.index(name)


def label(key: str, type_name: TypeName) -> str:
    """Return an attribute's name as the user would write it, such as `data['paper'].x`."""
    return f"data.{key}" if type_name is None else f"data[{type_name!r}].{key}"


def unwrapped(graph: GraphData | IndexedGraph) -> GraphData:
    """Return a graph's `Data` or `HeteroData`, also if the graph is a prepared one."""
    return graph.data if isinstance(graph, IndexedGraph) else graph


def storages_of(
    data: GraphData,
) -> tuple[dict[NodeType, BaseStorage], dict[OptionalEdgeType, BaseStorage]]:
    """Return PyG's node and edge storages, by type. Unlike `data[type]`, this never adds one."""
    if isinstance(data, HeteroData):
        return dict(data.node_items()), dict(data.edge_items())
    return {None: data.stores[0]}, {None: data.stores[0]}


def typed_storage(data: GraphData, type_name: TypeName) -> BaseStorage:
    """Return a type's storage, and add it if it is new.

    `data[name]` would not do, since it may find a relation of that name.
    """
    if isinstance(type_name, tuple):
        return data.get_edge_store(*type_name)
    return data.stores[0] if type_name is None else data.get_node_store(type_name)


def data_device(data: GraphData) -> torch.device:
    """Return the first GPU that holds any of the data, else the CPU."""
    values = (value for storage in data.stores for value in storage.values())
    on_gpu = (value.device for value in values if isinstance(value, Tensor) and value.is_cuda)
    return next(on_gpu, CPU)


def read_structure(
    graph: GraphData | IndexedGraph, only: Container[object] | None = None
) -> Structure:
    """Return a graph's structure. If `only` names some edge types, no other may be indexed.

    That spares hashing the others' edges.
    """
    data = unwrapped(graph)
    if not isinstance(data, Data | HeteroData):
        raise TypeError(
            "data must be a Data or HeteroData object, a (FeatureStore, GraphStore) pair or the "
            f"result of gpusample.load, not {type(data).__name__}"
        )
    node_storages, edge_storages = storages_of(data)
    ready = graph._relations if isinstance(graph, IndexedGraph) else {}
    for edge_type, key in itertools.product(ready, STRUCTURE_KEYS):
        if key in edge_storages.get(edge_type, ()):
            raise ValueError(
                f"{label(key, edge_type)} has been set on a prepared graph, whose edges cannot "
                "change: delete it, and extend graph.to_data() instead"
            )
    found = {name: EdgeList(csr, csr.num_edges, 0, 0, csr) for name, csr in ready.items()}
    adjacencies: dict[OptionalEdgeType, Adjacency | None] = dict.fromkeys(ready)
    for type_name, storage in edge_storages.items():
        if not isinstance(type_name, str) and type_name not in ready:
            hashed = only is None or type_name in only
            found[type_name], adjacencies[type_name] = read_edges(storage, type_name, hashed)
    ends = [*map(ends_of, found)]
    named = [type_name for type_name in node_storages if not isinstance(type_name, tuple)]
    node_types = tuple(dict.fromkeys([*named, *itertools.chain(*ends)]))

    listed = [e.content for e in found.values() if isinstance(e.content, tuple)]
    counts = {
        name: count_nodes(
            data if name is None else node_storages.get(name),
            [end for end in itertools.chain(*listed) if end.node_type == name],
        )
        for name in node_types
    }
    for name, count in counts.items():
        cause = f"{label('num_nodes', name)}, or else the largest id in edge_index, gives"
        check_limit(count, MOST_NODES, cause, "nodes", "number the nodes from 0 without gaps")
    edges = tuple(
        _counted(own, counts[source], counts[target])
        for own, (source, target) in zip(found.values(), ends, strict=True)
    )
    num_edges = tuple(own.num_edges for own in edges)
    numbered = tuple((node_types.index(s), node_types.index(t)) for s, t in ends)
    dtypes = {sources.ids.dtype for sources, _ in listed if sources.label}
    if ready:
        dtypes.add(graph._id_dtype)
    return Structure(
        node_types,
        tuple(found),
        Shape(tuple(counts.values()), numbered, num_edges, num_edges),
        edges,
        tuple(name in ready or "edge_index" in edge_storages[name] for name in found),
        tuple(adjacencies.values()),
        torch.int32 if dtypes == {torch.int32} else torch.int64,
    )


def ends_of(edge_type: OptionalEdgeType) -> tuple[NodeType, NodeType]:
    """Return the node types of an edge type's sources and targets."""
    return (None, None) if edge_type is None else (edge_type[0], edge_type[-1])


def edge_source(storage: BaseStorage) -> str | None:
    """Return the key of the edge list or matrix that numbers a type's edges, if it has one."""
    return next((key for key in STRUCTURE_KEYS if key in storage), None)


def read_edges(
    storage: BaseStorage, edge_type: OptionalEdgeType, hashed: bool = True
) -> tuple[EdgeList, Adjacency | None]:
    """Return the edges of one type, and the form of its matrix if it has one.

    The numbers of nodes are those that a matrix tells, and otherwise 0. Edges that are not `hashed`
    get a version that equals no other.
    """
    key = edge_source(storage)
    if key is None and vars(storage).get(EDGES_ELSEWHERE):
        raise ValueError("the data of a prepared graph has no edges: pass graph, not graph.data")
    value = torch.empty((2, 0), dtype=torch.int64, device="cpu") if key is None else storage[key]
    name, adjacency = label(key, edge_type) if key else "", None
    if key in ("adj_t", "adj"):
        adjacency, *pairs, sizes = _read_adjacency(key, value, name)
    else:
        pairs = [*read_pairs(value, name)]
        sizes = value.sparse_size() if hasattr(value, "sparse_size") else (0, 0)
        if key and "adj_t" in storage:
            adjacency, sizes = _matched(storage["adj_t"], pairs, edge_type)
    sources, targets = map(End, pairs, [n or 0 for n in sizes], (name, name), ends_of(edge_type))
    beside = key == "edge_index" and adjacency is not None
    ends, version = (sources, targets), None if hashed else object()
    edges = EdgeList(value, sources.num_edges, 0, 0, ends, as_matrix=beside, version=version)
    return edges, adjacency


def _matched(
    matrix: object, pairs: list[Tensor], edge_type: OptionalEdgeType
) -> tuple[Adjacency, tuple[int, int]]:
    """Check that an `adj_t` holds the same edges as the edge list beside it.

    Return its form, with its values in the list's order, and its sizes.
    """
    name = label("adj_t", edge_type)
    form, *ends, sizes = _read_adjacency("adj_t", matrix, name)
    own, listed = torch.stack(ends), torch.stack(pairs).to(ends[0].device, torch.int64)
    values = form.values
    if not torch.equal(own, listed):
        order = listed[0].argsort(stable=True)
        order = order[listed[1, order].argsort(stable=True)]
        if not torch.equal(own, listed[:, order]):
            raise ValueError(
                f"{name} and {label('edge_index', edge_type)} hold different edges, "
                f"{own.size(1)} and {listed.size(1)}: delete the one that is not to be sampled"
            )
        values = None if values is None else values[order.argsort()]
    return form._replace(values=values, reordered=False), sizes


def same_edges(old: EdgeList, new: EdgeList) -> bool:
    """Return whether two lists have the same edges, as they are now."""
    if not (isinstance(old.content, tuple) and isinstance(new.content, tuple)):
        return False
    pairs = zip(old.content, new.content, strict=True)
    return all(same_values(before.ids, now.ids) for before, now in pairs)


def replaces_edges(graph: object, old: Structure) -> bool:
    """Return whether the data that replaces `old`'s is a graph, and not attributes alone."""
    if not isinstance(graph, Data | HeteroData) or isinstance(graph, HeteroData) != old.hetero:
        return True
    return not any(old.shape.num_edges) or any(map(edge_source, storages_of(graph)[1].values()))


def read_pairs(value: object, name: str) -> tuple[Tensor, Tensor]:
    """Check a list of edges or links of shape [2, count], and return its two rows."""
    pairs = as_tensor(value, name)
    if not is_integer(pairs) and pairs.numel():
        raise TypeError(f"{name} must hold integers, not {pairs.dtype}: call .long()")
    if pairs.dim() != 2 or len(pairs) != 2:
        raise ValueError(f"{name} must have shape [2, num_edges], but is {describe_value(pairs)}")
    return pairs[0], pairs[1]


def count_nodes(storage: BaseStorage | None, ends: list[End]) -> int:
    """Return a type's number of nodes: PyG's, or where it cannot tell, what the edges imply."""
    values = () if storage is None else storage.to_dict().values()
    makers = [value for value in values if isinstance(value, StoreMaker)]
    if makers and "num_nodes" not in (storage or ()):
        return makers[0].shape[0]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Unable to accurately infer")
        count = None if storage is None else storage.num_nodes
    if count is not None:
        return int(count)
    return max([0, *(end.num_nodes or int(end.ids.max()) + 1 for end in ends if end.num_edges)])


def _counted(edges: EdgeList, num_sources: int, num_targets: int) -> EdgeList:
    """Return the edges with the final numbers of source and target nodes."""
    edges = replace(edges, num_sources=num_sources, num_targets=num_targets)
    if not isinstance(edges.content, tuple):
        return edges
    sources, targets = edges.content
    content = replace(sources, num_nodes=num_sources), replace(targets, num_nodes=num_targets)
    return replace(edges, content=content)
