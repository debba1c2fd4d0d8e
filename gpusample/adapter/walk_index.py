"""The index that all walks on one `data` object share, which lives as long as that object."""

import dataclasses
import threading
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from torch_geometric.data import Data

from gpusample.adapter.indexed import IndexedGraph
from gpusample.adapter.options import read_edge_weights
from gpusample.adapter.structure import Structure, read_structure, unwrapped
from gpusample.backends.protocol import Backend
from gpusample.core.devices import CPU
from gpusample.core.graph import Relation, Shape
from gpusample.engine.walking import place_rows
from gpusample.graph.outgoing import outgoing
from gpusample.graph.relations import EdgeList


def check_one_type(graph: object, what: str) -> Data:
    """The `Data` of a homogeneous graph. Anything else is refused."""
    data = unwrapped(graph)
    if not isinstance(data, Data):
        mend = ": call to_homogeneous() on it" * hasattr(data, "to_homogeneous")
        mend = ": pass Data(edge_index=edge_index)" if isinstance(data, Tensor) else mend
        raise TypeError(
            f"{what} takes a Data or a prepared graph of one, not {type(data).__name__}{mend}"
        )
    return data


def read_outgoing(data: Data, structure: Structure, weight_attr: str | None) -> EdgeList:
    """The edges as walks read them, with their weights."""
    weights = None if weight_attr is None else read_edge_weights(weight_attr, data, structure)[0]
    return outgoing(dataclasses.replace(structure.edges[0], weights=weights))


class Index(NamedTuple):
    """A graph's outgoing edges, and their relation on each device that has walked them."""

    shape: Shape
    edges: EdgeList
    relations: dict[torch.device, Relation]

    def on(self, backend: Backend, walk_bytes: int) -> Relation:
        with _lock:
            if backend.device not in self.relations:
                found = place_rows(backend, self.edges, self.shape, walk_bytes)
                self.relations[backend.device] = found
            return self.relations[backend.device]


_indexes = WeakIdKeyDictionary()  # by graph, then by the name of the weights
_lock = threading.RLock()


def index_of(graph: Data | IndexedGraph, weight_attr: str | None) -> Index:
    """Return the index for the data as it is now, which takes a hash of its edges and weights."""
    structure = read_structure(graph)
    edges = read_outgoing(unwrapped(graph), structure, weight_attr)
    edges = dataclasses.replace(edges, edge_ids=False)
    with _lock:
        known: dict[str | None, Index] = _indexes.setdefault(graph, {})
        old = known.get(weight_attr)
        if old and old.edges.key(old.shape, CPU) == edges.key(structure.shape, CPU):
            return old
        for name in [name for name in known if known[name].edges.version != edges.version]:
            del known[name]
        known[weight_attr] = Index(structure.shape, edges, {})
        return known[weight_attr]
