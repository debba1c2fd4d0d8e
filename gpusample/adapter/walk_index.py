"""The index that all walks on one `data` object share, which lives as long as that object."""

import dataclasses
import threading
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from torch_geometric.data import Data

from gpusample.adapter.indexed import IndexedGraph
from gpusample.adapter.options import read_edge_weights
from gpusample.adapter.structure import STRUCTURE_KEYS, Structure, read_structure, unwrapped
from gpusample.backends.protocol import Backend
from gpusample.core.devices import CPU
from gpusample.core.graph import Relation, Shape
from gpusample.engine.walking import place_rows
from gpusample.graph.outgoing import outgoing
from gpusample.graph.relations import EdgeList
from gpusample.memory.sharing import identity
from gpusample.memory.stamps import stamp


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
    """A graph's outgoing edges, with what tells whether the data still has them."""

    signature: object
    held: list[object]  # the values whose identities are in the signature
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
    """For the data as it is now. While that is unchanged, this does not read all of the edges."""
    storage = unwrapped(graph).stores[0]
    held = [storage.get(key) for key in (*STRUCTURE_KEYS, weight_attr)]
    sizes = [(key, getattr(value, "shape", None)) for key, value in storage.items()]
    signature = [*map(_version, held)], storage.get("num_nodes"), sizes
    with _lock:
        known: dict[str | None, Index] = _indexes.setdefault(graph, {})
        if (old := known.get(weight_attr)) and old.signature == signature:
            return old
        structure = read_structure(graph)
        edges = read_outgoing(unwrapped(graph), structure, weight_attr)
        edges = dataclasses.replace(edges, edge_ids=False)
        same = old and old.edges.key(old.shape, CPU) == edges.key(structure.shape, CPU)
        relations = old.relations if old and same else {}
        for name in [name for name in known if known[name].edges.version != edges.version]:
            del known[name]
        known[weight_attr] = Index(signature, held, structure.shape, edges, relations)
        return known[weight_attr]


def _version(value: object) -> Hashable:
    """A sparse matrix has no stamp until it has been read, which takes as long as its edges."""
    is_sparse = hasattr(value, "sparse_sizes") or (
        isinstance(value, Tensor) and value.layout != torch.strided
    )
    return identity(value) if is_sparse else stamp(value)
