"""A graph as the back ends see it: its sizes, its CSR, and how its edge types are named."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from gpusample.core import tuning
from gpusample.core.changes import Hashes

CPU = torch.device("cpu")
EdgeType = tuple[str, str, str]  # the sources' node type, a name, and the targets' node type
_PREFIX = "rev_"


def reverse_of(edge_type: EdgeType) -> EdgeType:
    """Return the edge type for the reverses of a type's edges: (b, rev_r, a) for (a, r, b)."""
    source, name, target = edge_type
    return target, _PREFIX + name, source


def is_reverse(edge_type: EdgeType) -> bool:
    """Return whether an edge type's name says that it reverses another type."""
    return edge_type[1].startswith(_PREFIX)


def named_reverses(edge_type: EdgeType, among: Iterable[EdgeType]) -> list[EdgeType]:
    """Return the types that are named as the reverse of `edge_type`, or have it as theirs."""
    return [t for t in among if t == reverse_of(edge_type) or reverse_of(t) == edge_type]


def running_back(edge_type: EdgeType, among: Iterable[EdgeType]) -> list[EdgeType]:
    """Return the edge types of any name that run from the targets of `edge_type` to its sources.

    `edge_type` is among them itself if both its ends have the same node type.
    """
    source, _, target = edge_type
    return [other for other in among if other[::2] == (target, source)]


class ArrayChecksums(NamedTuple):
    """What one of the user's arrays held when a relation was made from it."""

    length: int
    hashes: Hashes


class TimeOrder(NamedTuple):
    """A relation whose rows have been sorted ahead, with the times that it was sorted by."""

    relation: "Relation"
    times: Tensor  # by edge id or by source, of any type of numbers
    of_nodes: bool


@dataclass(frozen=True, eq=False)
class Relation:
    """The edges of one type, as CSR by target.

    Position `p` of a row holds the edge from `sources[p * stride]`, which is column
    `edge_ids[p * stride]` of the user's `edge_index`. With a stride of 2 the two arrays are
    interleaved, so that one cache miss fetches both. Rows keep the input order, or are stably
    sorted by time.
    """

    offsets: Tensor
    sources: Tensor
    edge_ids: Tensor | None
    stride: int
    max_degree: int
    times: Tensor | None = None  # int64 keys (see core/times.py), by position
    weights: Tensor | None = None  # int64 prefix sums from 0, modulo 2**64; one more than edges
    # A long row's positions in order of source, then of position. Other rows hold -1.
    by_source: Tensor | None = None
    repeats: Tensor | None = None  # int64: a bit for each edge whose source came earlier in its row
    keep: tuple[object, ...] = ()  # what must live as long as the arrays, such as their pins
    checksums: Mapping[str, ArrayChecksums] = field(default_factory=dict)  # see `EdgeList.arrays`
    time_order: TimeOrder | None = None  # only in a prepared graph
    # The attributes in which `undirected` left some edge without a reverse of the same value.
    unpaired: tuple[str, ...] = ()

    @property
    def num_edges(self) -> int:
        return -(-len(self.sources) // self.stride)

    def write_edge_index(self, out: Tensor) -> Tensor:
        """Fill a host tensor of shape [2, edges] with the edges in their original order."""
        assert self.edge_ids is not None
        for first in range(0, self.num_edges, tuning.CHUNK_EDGES):
            end = min(first + tuning.CHUNK_EDGES, self.num_edges)
            span = slice(first * self.stride, end * self.stride, self.stride)
            ids, degrees = self.edge_ids[span].long(), self.offsets.clamp(first, end).diff()
            out[0, ids] = self.sources[span].to(out.dtype)
            out[1, ids] = torch.repeat_interleave(degrees).to(out.dtype)
        return out


Metapath = tuple[Relation, ...]  # the relation of each step of a walk, in a cycle


@dataclass(frozen=True)
class Shape:
    """The sizes of a graph, which is all that capacities and memory plans depend on."""

    num_nodes: tuple[int, ...]  # by node type
    ends: tuple[tuple[int, int], ...]  # source and target type, by relation
    num_edges: tuple[int, ...]
    max_degrees: tuple[int, ...]  # upper bounds will do

    @property
    def id_dtype(self) -> torch.dtype:
        wide = max(self.num_nodes, default=0) >= tuning.WIDE_IDS_FROM
        return torch.int64 if wide else torch.int32

    @property
    def offset_dtype(self) -> torch.dtype:
        """The dtype of offsets and edge ids. Never narrower than node ids, to save a variant."""
        wide = max(self.num_edges, default=0) >= tuning.WIDE_OFFSETS_FROM
        return torch.int64 if wide else self.id_dtype


@dataclass(frozen=True, eq=False)
class Graph:
    """All relations of a graph, placed where a back end can read them."""

    shape: Shape
    relations: tuple[Relation, ...]
