"""Reads a (FeatureStore, GraphStore) pair into a `Data` or `HeteroData` object, once."""

import copy

import torch
from torch_geometric.data import Data, FeatureStore, GraphStore, HeteroData

from gpusample.adapter.structure import GraphData, NodeType


def is_store_pair(value: object) -> bool:
    kinds = FeatureStore, GraphStore
    return (
        isinstance(value, tuple | list) and len(value) == 2 and all(map(isinstance, value, kinds))
    )


def read_stores(features: FeatureStore, graph: GraphStore, custom_cls: type | None) -> GraphData:
    edge_attrs = graph.get_all_edge_attrs()
    tensor_attrs = [copy.copy(attr) for attr in features.get_all_tensor_attrs()]
    hetero = any(attr.edge_type is not None for attr in edge_attrs) or (
        not edge_attrs and any(attr.group_name is not None for attr in tensor_attrs)
    )
    data = (custom_cls or (HeteroData if hetero else Data))()

    sizes: dict[NodeType, int] = {}
    for attr in edge_attrs:
        ends = (attr.edge_type[0], attr.edge_type[-1]) if hetero else (None, None)
        for node_type, size in zip(ends, attr.size or (), strict=False):
            if size is not None:
                sizes[node_type] = max(int(size), sizes.get(node_type, 0))
    if edge_attrs and hetero:
        sources, targets, _ = graph.coo()
        for edge_type in sources:
            data[edge_type].edge_index = torch.stack([sources[edge_type], targets[edge_type]])
    elif edge_attrs:
        data.edge_index = torch.stack(graph.coo()[:2])

    for attr in tensor_attrs:
        attr.index = None
        value, group = features.get_tensor(attr), attr.group_name if hetero else None
        if not isinstance(group, tuple):
            size = sizes.setdefault(group, len(value))
            if len(value) < size:
                raise ValueError(
                    f"the feature store's {attr.attr_name!r} has {len(value)} rows, but there are "
                    f"{size} nodes" + (f" of type {group!r}" if hetero else "")
                )
            value = value[:size] if len(value) > size else value
        (data[group] if hetero else data)[attr.attr_name] = value
    for node_type, size in sizes.items():
        (data[node_type] if hetero else data).num_nodes = size
    return data
