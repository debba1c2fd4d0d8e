"""A FeatureStore and a GraphStore as users write them, and a graph put into the two."""

import copy

import torch
from torch_geometric.data import FeatureStore, GraphStore, HeteroData, TensorAttr

from support.compare import fields


class Features(FeatureStore):
    """Rows are kept in the order of `put_tensor`, with their ids."""

    def __init__(self, without_ids=lambda rows: rows):
        """`without_ids` answers a request whose index is None."""
        super().__init__()
        self.tables, self.without_ids = {}, without_ids

    def _put_tensor(self, tensor, attr):
        ids = torch.arange(len(tensor)) if attr.index is None else attr.index
        self.tables[attr.group_name, attr.attr_name] = tensor, ids.argsort()
        return True

    def _get_tensor(self, attr):
        rows, places = self.tables[attr.group_name, attr.attr_name]
        return self.without_ids(rows) if attr.index is None else rows[places[attr.index]]

    def _remove_tensor(self, attr):
        return self.tables.pop((attr.group_name, attr.attr_name), None) is not None

    def _get_tensor_size(self, attr):
        return self.tables[attr.group_name, attr.attr_name][0].shape

    def get_all_tensor_attrs(self):
        return [TensorAttr(*key) for key in self.tables]


class Edges(GraphStore):
    def __init__(self):
        super().__init__()
        self.lists = {}

    def _put_edge_index(self, edge_index, attr):
        self.lists[attr.edge_type] = edge_index, attr
        return True

    def _get_edge_index(self, attr):
        return self.lists[attr.edge_type][0]

    def _remove_edge_index(self, attr):
        return self.lists.pop(attr.edge_type, None) is not None

    def get_all_edge_attrs(self):
        return [copy.copy(attr) for _, attr in self.lists.values()]


def as_stores(data, shuffled=False, layout="coo", **options):
    """Return a graph as a feature store and a graph store.

    With `shuffled`, each tensor's rows are put in the reverse order of their ids.

    For the layout "csc", the edges must be sorted by target.
    """
    features, edges = Features(**options), Edges()
    sizes = {getattr(store, "_key", None): store.num_nodes for store in data.node_stores}
    for (kind, key), value in fields(data).items():
        if key == "edge_index":
            size = tuple(sizes[end] for end in (kind[::2] if kind else (None, None)))
            offsets = torch.searchsorted(value[1].contiguous(), torch.arange(size[1] + 1))
            pair = value[0], offsets if layout == "csc" else value[1]
            edges.put_edge_index(pair, edge_type=kind, layout=layout, size=size)
        elif key != "num_nodes":
            ids = torch.arange(len(value)).flip(0) if shuffled else None
            rows = value.flip(0) if shuffled else value
            features.put_tensor(rows, group_name=kind, attr_name=key, index=ids)
    return features, edges


def namesakes():
    """Relations that are named like node types."""
    one, two = HeteroData(), HeteroData()
    one["v"].x = torch.arange(4.0)[:, None]
    one["v", "v", "v"].edge_index = torch.tensor([[1, 2, 3], [0, 0, 1]])
    two["book"].x, two["editor"].x = torch.arange(4.0)[:, None], torch.arange(3.0)[:, None] + 10
    two["book", "editor", "editor"].edge_index = torch.tensor([[1, 2, 3, 0, 1], [0, 0, 1, 2, 2]])
    return {"v": one, "editor": two}
