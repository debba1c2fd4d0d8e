"""`random_walk`, and the index that all walks on one `data` object share."""

import dataclasses
import math
import numbers
import threading
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from torch_geometric.data import Data

from gpusample.backends.protocol import Backend
from gpusample.backends.select import Device, backend_for, choose_device
from gpusample.core.graph import CPU, Relation, Shape
from gpusample.core.limits import LARGEST_BATCH, check_limit
from gpusample.core.random import Bias, derive
from gpusample.engine.memory_plan import place_walk_index, walks_out_of_memory
from gpusample.engine.schedule import draw_seed
from gpusample.pyg.config import read_edge_weights
from gpusample.pyg.graph import IndexedGraph, Structure, data_device, read_structure, unwrapped
from gpusample.pyg.nodes import NamedArgument, read_ids
from gpusample.pyg.values import check_memory, describe_value, read_seed, whole_number
from gpusample.storage.csr import check_ids
from gpusample.storage.indexes import outgoing
from gpusample.storage.relations import EdgeList

_indexes = WeakIdKeyDictionary()  # by graph, then by the name of the weights
_lock = threading.RLock()
_IDS = torch.int32, torch.int64


def check_one_type(graph: object, what: str) -> Data:
    """Return the `Data` of a homogeneous graph, and refuse anything else."""
    data = unwrapped(graph)
    if not isinstance(data, Data):
        hint = ""
        if isinstance(data, Tensor):
            hint = ": pass Data(edge_index=edge_index)"
        elif hasattr(data, "to_homogeneous"):
            hint = ": call to_homogeneous() on it"
        raise TypeError(
            f"{what} takes a Data or a prepared graph of one, not {type(data).__name__}{hint}"
        )
    return data


def read_outgoing(data: Data, structure: Structure, weight_attr: str | None) -> EdgeList:
    """Return the edges as walks read them, with their weights."""
    weights = None if weight_attr is None else read_edge_weights(weight_attr, data, structure)[0]
    return outgoing(dataclasses.replace(structure.edges[0], weights=weights))


class _WalkIndex(NamedTuple):
    """A graph's outgoing edges, and their relation on each device that has walked them."""

    shape: Shape
    edges: EdgeList
    relations: dict[torch.device, Relation]

    def on(self, backend: Backend, walk_bytes: int) -> Relation:
        with _lock:
            if backend.device not in self.relations:
                found = place_walk_index(backend, self.edges, self.shape, walk_bytes)
                self.relations[backend.device] = found
            return self.relations[backend.device]


def index_of(graph: Data | IndexedGraph, weight_attr: str | None) -> _WalkIndex:
    """Return the index for the data as it is now, which takes a hash of its edges and weights."""
    structure = read_structure(graph)
    edges = read_outgoing(unwrapped(graph), structure, weight_attr)
    edges = dataclasses.replace(edges, edge_ids=False)
    with _lock:
        known: dict[str | None, _WalkIndex] = _indexes.setdefault(graph, {})
        old = known.get(weight_attr)
        if old and old.edges.key(old.shape, CPU) == edges.key(structure.shape, CPU):
            return old
        for name in [name for name in known if known[name].edges.version != edges.version]:
            del known[name]
        known[weight_attr] = _WalkIndex(structure.shape, edges, {})
        return known[weight_attr]


def random_walk(
    data: Data | IndexedGraph,
    start: object,
    length: int,
    p: float = 1,
    q: float = 1,
    *,
    weight_attr: str | None = None,
    seed: int | None = None,
    device: Device = None,
) -> Tensor:
    """Return random walks along the edges, as int64 ids of shape `[len(start), length + 1]`.

    Row i begins with `start[i]`. A step takes one of the edges that leave the node, and a walk
    stays where there is none. Each of several parallel edges counts, and a self-loop is an edge.

        walks = random_walk(data, torch.arange(data.num_nodes), 80, q=0.5)

    The first call indexes the edges. Later calls on the same `data` object use that index, unless
    the edges or weights have been replaced or edited. It is freed with `data`.

    Args:
        data: A `Data` with `edge_index` or `adj_t`, or a prepared graph of one.
        start: Node ids, or a mask.
        length: The number of steps.
        p: As in node2vec: an edge back to the node before has its weight divided by `p`.
        q: An edge to any other node has its weight divided by `q`, unless the node before has an
            edge to it too. The first step has neither bias.
        weight_attr: The name of the edges' weights. An edge of weight zero is never taken.
        seed: Gives the same walks on every device. None draws one from torch's generator.
        device: Where to walk, and where the result lies. None is the GPU if there is one.
    """
    plain = check_one_type(data, "random_walk")
    length = whole_number(length, "length", 0, LARGEST_BATCH)
    bias, seed = Bias.of(_read_bias(p, "p"), _read_bias(q, "q")), read_seed(seed)
    if not isinstance(weight_attr, str | None):
        found = describe_value(weight_attr)
        raise TypeError(f"weight_attr must be the name of an edge attribute, not {found}")
    near = start.device if isinstance(start, Tensor) and start.is_cuda else data_device(plain)
    backend = backend_for(choose_device(device, near).device)
    index = index_of(data, weight_attr)
    starts = _read_starts(start, index.shape.num_nodes[0])
    hint = "ask for fewer or shorter walks at a time"
    check_limit(len(starts), LARGEST_BATCH, "start has", "nodes", hint)
    size = 8 * len(starts) * (length + 2)
    check_memory(size, f"making {len(starts):,} walks of length {length:,}", hint, backend.device)
    if seed is None:
        seed = draw_seed(None)
    relation = index.on(backend, size)
    try:
        return backend.walk(relation, starts.to(backend.device), length, bias, derive(seed, 0))
    except torch.OutOfMemoryError as error:
        raise walks_out_of_memory(backend.device, size) from error


def _read_bias(value: object, name: str) -> float:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {describe_value(value)}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}")
    return float(value)


def _read_starts(start: object, num_nodes: int) -> Tensor:
    """Return the start nodes as checked int64 ids. A plain list of ids on a GPU stays there."""
    if type(start) is Tensor and start.is_cuda and start.dim() == 1 and start.dtype in _IDS:
        ids = start.long().contiguous()
        check_ids(ids, num_nodes, "start")
        return ids
    return read_ids(NamedArgument("start", start), num_nodes, None)[0]
