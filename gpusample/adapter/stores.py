"""Reads a (FeatureStore, GraphStore) pair into a `Data` or `HeteroData` object, once."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, FeatureStore, GraphStore, HeteroData, TensorAttr

from gpusample.adapter.levels import is_node_name
from gpusample.adapter.structure import GraphData, OwnerType, ends_of, typed_storage
from gpusample.adapter.values import as_tensor
from gpusample.core import tuning
from gpusample.core.reporting import warn_once
from gpusample.features.attributes import dense_view


def is_store_pair(value: object) -> bool:
    kinds = FeatureStore, GraphStore
    return (
        isinstance(value, tuple | list) and len(value) == 2 and all(map(isinstance, value, kinds))
    )


def read_stores(features: FeatureStore, graph: GraphStore, custom_cls: type | None) -> GraphData:
    edge_attrs, tensor_attrs = graph.get_all_edge_attrs(), features.get_all_tensor_attrs()
    hetero = any(attr.edge_type is not None for attr in edge_attrs) or (
        not edge_attrs and any(attr.group_name is not None for attr in tensor_attrs)
    )
    data = (custom_cls or (HeteroData if hetero else Data))()

    sizes: dict[OwnerType, int] = {}
    for attr in edge_attrs:
        for node_type, size in zip(ends_of(attr.edge_type), attr.size or (), strict=False):
            if size is not None:
                sizes[node_type] = max(int(size), sizes.get(node_type, 0))
    num_edges: dict[OwnerType, int] = {}
    if edge_attrs:
        sources, targets = (ends if hetero else {None: ends} for ends in graph.coo()[:2])
        for kind in sources:
            typed_storage(data, kind).edge_index = torch.stack([sources[kind], targets[kind]])
            num_edges[kind] = len(sources[kind])

    wholes = [(attr, _fetch(features, attr, None)) for attr in tensor_attrs]
    owners = [attr.group_name if hetero else None for attr in tensor_attrs]
    for owner, (attr, whole) in zip(owners, wholes, strict=True):
        if not isinstance(owner, tuple) and not _may_be_per_edge(attr, whole, num_edges.get(owner)):
            sizes.setdefault(owner, len(whole))
    for owner, (attr, whole) in zip(owners, wholes, strict=True):
        name = f"the feature store's {attr.attr_name!r}" + (f" of {owner!r}" if hetero else "")
        if hetero and owner is None:
            warn_once(f"{name} belongs to no type, so batches do not get it")
            continue
        per_edge = _may_be_per_edge(attr, whole, num_edges.get(owner))
        if isinstance(owner, tuple) or (per_edge and sizes.get(owner) != len(whole)):
            count, noun = num_edges.get(owner, len(whole)), "edges"
            if len({own.layout for own in edge_attrs if own.edge_type == owner}) > 1:
                warn_once(
                    f"the graph store has its edges in several layouts, and {name} is taken to "
                    "follow graph_store.coo(). If it does not, keep only the layout that it follows."
                )
        else:
            count, noun = sizes[owner], "nodes"
        of_edges = noun == "edges" or ("edge" in attr.attr_name and owner in num_edges)
        if len(whole) < count or (of_edges and len(whole) > count):
            also = f" and {num_edges[owner]} edges" if of_edges and noun == "nodes" else ""
            raise ValueError(f"{name} has {len(whole)} rows, but there are {count} {noun}{also}")
        typed_storage(data, owner)[attr.attr_name] = _by_id(features, attr, whole, count, name)
    for node_type, size in sizes.items():
        if not (hetero and node_type is None):
            typed_storage(data, node_type).num_nodes = size
    return data


def _fetch(features: FeatureStore, attr: TensorAttr, ids: Tensor | None) -> Any:
    attr = copy.copy(attr)
    attr.index = ids
    return features.get_tensor(attr)


def _may_be_per_edge(attr: TensorAttr, whole: Any, num_edges: int | None) -> bool:
    """For a store without types, whose tensors do not say what they belong to."""
    return len(whole) == num_edges and not is_node_name(attr.attr_name)


def _by_id(features: FeatureStore, attr: TensorAttr, whole: Any, count: int, name: str) -> Any:
    """The rows that the store gives for the ids below `count`: `whole` itself, if it has them."""
    whole = whole[:count] if len(whole) > count else whole
    own = dense_view(whole.detach() if isinstance(whole, Tensor) else whole)
    if own is None or not own.numel():
        return whole
    pieces = min(own.nbytes // tuning.CHUNK_BYTES + 1, max(count // 2, 1))
    rows = None
    for ids in torch.arange(count, device="cpu").tensor_split(pieces):
        span = slice(int(ids[0]), int(ids[-1]) + 1)
        given, listed = as_tensor(_fetch(features, attr, ids), name), own[span]
        if given.numel() != listed.numel():
            raise ValueError(f"{name} does not give one row for each of the ids below {count}")
        given = given.reshape(listed.shape)
        if not bool(((given == listed) | (given.isnan() & listed.isnan())).all()):
            rows = own.clone() if rows is None else rows
            rows[span] = given
    if rows is not None and getattr(whole, "requires_grad", False):
        raise ValueError(
            f"{name} requires a gradient, so it must be stored in the order of its ids"
        )
    return whole if rows is None else rows
