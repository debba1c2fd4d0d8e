"""Puts a prepared graph's edges back into a PyG object."""

import copy
import warnings

import torch
from torch_geometric.data.storage import BaseStorage

from gpusample.adapter.indexed import EDGES_ELSEWHERE, IndexedGraph
from gpusample.adapter.structure import GraphData, storages_of
from gpusample.core import tuning


def with_edges(graph: IndexedGraph) -> GraphData:
    """A shallow copy of its data, with each `edge_index` in the order of the edges' ids."""
    data = copy.copy(graph.data)
    nodes, edges = storages_of(data)
    for storage in nodes.values():
        _let_count_follow(storage)
    for edge_type, relation in graph._relations.items():
        assert relation.edge_ids is not None
        count, offsets = relation.num_edges, relation.offsets
        pairs = torch.full((2, count), -1, dtype=graph._id_dtype, device="cpu")
        for first in range(0, count, tuning.CHUNK_EDGES):
            end = min(first + tuning.CHUNK_EDGES, count)
            span = slice(first * relation.stride, end * relation.stride, relation.stride)
            ids, degrees = relation.edge_ids[span].long(), offsets.clamp(first, end).diff()
            pairs[0, ids] = relation.sources[span].to(pairs.dtype)
            pairs[1, ids] = torch.repeat_interleave(degrees).to(pairs.dtype)
        vars(edges[edge_type]).pop(EDGES_ELSEWHERE, None)
        edges[edge_type].edge_index = pairs
    return data


def _let_count_follow(storage: BaseStorage) -> None:
    """Drops `num_nodes` where the attributes tell it, so that it grows with them."""
    if (count := storage.pop("num_nodes", None)) is None:
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Unable to accurately infer")
        if storage.num_nodes != count:
            storage.num_nodes = count
