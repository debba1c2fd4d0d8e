"""Reads a (FeatureStore, GraphStore) pair into a Data or HeteroData object, once."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data, FeatureStore, GraphStore, HeteroData, TensorAttr
from torch_geometric.data.graph_store import EdgeLayout

from gpusample.core import tuning
from gpusample.core.limits import MOST_NODES, check_limit
from gpusample.core.reporting import warn_once
from gpusample.pyg.attributes import is_node_name
from gpusample.pyg.graph import GraphData, TypeName, ends_of, typed_storage
from gpusample.pyg.values import as_tensor
from gpusample.storage.attributes import dense_view

Counts = dict[TypeName, int]


def is_store_pair(value: object) -> bool:
    kinds = FeatureStore, GraphStore
    return (
        isinstance(value, tuple | list) and len(value) == 2 and all(map(isinstance, value, kinds))
    )


class _StoredTensor(NamedTuple):
    """One of a feature store's tensors."""

    features: FeatureStore
    attr: TensorAttr
    type_name: TypeName
    whole: Any  # in the store's own order; None if it gives rows only by their ids

    @property
    def name(self) -> str:
        return f"the feature store's {self.attr.attr_name!r}" + (
            "" if self.type_name is None else f" of {self.type_name!r}"
        )

    def is_per_edge(self, num_nodes: Counts, num_edges: Counts) -> bool:
        """Return whether the tensor is per edge. Without types, its length and name must tell."""
        key = self.attr.attr_name
        if self.type_name not in num_edges or self.type_name is not None:
            return isinstance(self.type_name, tuple)
        if self.whole is None or len(self.whole) == num_nodes.get(None):
            return "edge" in key and (self.whole is None or len(self.whole) == num_edges[None])
        return "edge" in key or (len(self.whole) == num_edges[None] and not is_node_name(key))


def read_stores(features: FeatureStore, graph: GraphStore, custom_cls: type | None) -> GraphData:
    """Return the graph in a pair of stores as a `Data`, a `HeteroData` or a `custom_cls`."""
    edge_attrs, tensor_attrs = graph.get_all_edge_attrs(), features.get_all_tensor_attrs()
    hetero = any(attr.edge_type is not None for attr in edge_attrs) or (
        not edge_attrs and any(attr.group_name is not None for attr in tensor_attrs)
    )
    data = (custom_cls or (HeteroData if hetero else Data))()

    num_nodes, num_edges = Counts(), Counts()
    for attr in edge_attrs:
        for node_type, size in zip(ends_of(attr.edge_type), attr.size or (), strict=False):
            if size is not None:
                check_limit(size, MOST_NODES, "the graph store's size gives", "nodes", "correct it")
                num_nodes[node_type] = max(int(size), num_nodes.get(node_type, 0))
    if edge_attrs:
        sources, targets = (ends if hetero else {None: ends} for ends in graph.coo()[:2])
        for kind in sources:
            typed_storage(data, kind).edge_index = torch.stack([sources[kind], targets[kind]])
            num_edges[kind] = len(sources[kind])

    tables = [
        _StoredTensor(features, attr, attr.group_name if hetero else None, _whole(features, attr))
        for attr in tensor_attrs
    ]
    for table in tables:
        if table.whole is not None and not table.is_per_edge(num_nodes, num_edges):
            num_nodes.setdefault(table.type_name, len(table.whole))
    for table in tables:
        if hetero and table.type_name is None:
            warn_once(f"{table.name} belongs to no type, so batches do not get it")
            continue
        per_edge = table.is_per_edge(num_nodes, num_edges)
        layouts = {attr.layout for attr in edge_attrs if attr.edge_type == table.type_name}
        if per_edge and len(layouts) > 1 and EdgeLayout.COO not in layouts:
            raise ValueError(
                f"the graph store has its edges as CSR and as CSC, and {table.name} may follow "
                "either: keep only the layout that it follows"
            )
        count = (num_edges if per_edge else num_nodes).get(table.type_name)
        typed_storage(data, table.type_name)[table.attr.attr_name] = _rows(table, count, per_edge)
    for type_name, size in num_nodes.items():
        if not (hetero and type_name is None):
            typed_storage(data, type_name).num_nodes = size
    return data


def _fetch(features: FeatureStore, attr: TensorAttr, ids: Tensor | None) -> Any:
    attr = copy.copy(attr)
    attr.index = ids
    return features.get_tensor(attr)


def _whole(features: FeatureStore, attr: TensorAttr) -> Any:
    """Return all of a stored tensor, or None if the store gives rows only by their ids.

    PyG always gives ids, so a store may answer None with an error, or with `tensor[None]`.
    """
    try:
        whole = _fetch(features, attr, None)
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return None
    if getattr(whole, "ndim", 0) > 1 and len(whole) == 1:
        row = _fetch(features, attr, torch.zeros(1, dtype=torch.int64, device="cpu"))
        return whole[0] if row.shape[1:] == whole.shape[2:] != whole.shape[1:] else whole
    return whole


def _rows(table: _StoredTensor, count: int | None, per_edge: bool) -> Any:
    """Return the store's rows for the ids below `count`. They are copied only if need be."""
    features, attr, type_name, whole = table
    if count is None and whole is None:
        raise ValueError(f"{table.name} has no known length: give the graph store's edges a size")
    count, noun = len(whole) if count is None else count, "edges" if per_edge else "nodes"
    if whole is not None and (len(whole) < count or (per_edge and len(whole) > count)):
        raise ValueError(f"{table.name} has {len(whole)} rows, but there are {count} {noun}")
    if per_edge and type_name is None and "edge" not in attr.attr_name:
        warn_once(
            f"{table.name} is taken to be per edge, since it has a row for each. If it is per "
            "node, put 'node' in its name, and otherwise 'edge'."
        )
    if isinstance(whole, list | tuple):
        return whole[:count]
    own = dense_view(whole.detach() if isinstance(whole, Tensor) else whole)
    if own is None:
        return _fetch(features, attr, torch.arange(count, device="cpu"))
    whole, own, rows = whole[:count] if len(whole) > count else whole, own[:count], None
    if not own.numel():
        return whole
    pieces = min(own.nbytes // tuning.CHUNK_BYTES + 1, max(count // 2, 1))
    for ids in torch.arange(count, device="cpu").tensor_split(pieces):
        span = slice(int(ids[0]), int(ids[-1]) + 1)
        given, listed = as_tensor(_fetch(features, attr, ids), table.name), own[span]
        if given.numel() != listed.numel():
            raise ValueError(f"{table.name} does not give one row for each id below {count}")
        given = given.reshape(listed.shape).to(listed.device)
        if not bool(((given == listed) | (given.isnan() & listed.isnan())).all()):
            rows = own.clone() if rows is None else rows
            rows[span] = given
    if rows is not None and getattr(whole, "requires_grad", False):
        raise ValueError(f"{table.name} requires a gradient, so store it in the order of its ids")
    return whole if rows is None else rows
