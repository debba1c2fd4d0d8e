"""Builds the CSR of an edge list by a stable counting sort, in chunks, on either device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from gpusample.backends.protocol import Backend
from gpusample.core import tuning
from gpusample.core.graph import Relation

Advance = Callable[[int], object]
Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]


class Ids(Protocol):
    """One end of every edge of a list, which can be read any number of times."""

    @property
    def num_nodes(self) -> int: ...

    @property
    def num_edges(self) -> int: ...

    def chunks(self, device: torch.device) -> Iterator[tuple[int, Tensor]]:
        """Checked, contiguous int64 pieces on `device`, each with the number of its first edge."""


@dataclass(frozen=True, eq=False)
class End:
    """One end of every edge of a list, not yet checked."""

    ids: Tensor  # any integer type, stride and device
    num_nodes: int
    label: str  # for errors, as in "edge_index[0]"
    node_type: str | None = None

    @property
    def num_edges(self) -> int:
        return len(self.ids)

    def chunks(self, device: torch.device) -> Iterator[tuple[int, Tensor]]:
        for first in range(0, len(self.ids), tuning.CHUNK_EDGES):
            chunk = self.ids[first : first + tuning.CHUNK_EDGES].to(device).long().contiguous()
            check_ids(chunk, self.num_nodes, self.label, self.node_type)
            yield first, chunk


def check_ids(ids: Tensor, num_nodes: int, label: str, node_type: str | None = None) -> None:
    if not ids.numel():
        return
    low, high = torch.stack(torch.aminmax(ids)).tolist()
    if low < 0 or high >= num_nodes:
        nodes = "nodes" if node_type is None else f"nodes of type {node_type!r}"
        raise IndexError(
            f"{label} holds the id {low if low < 0 else high}, but the graph has {num_nodes} "
            f"{nodes}, so ids must be in [0, {num_nodes}). Correct the id, or set num_nodes."
        )


def empty_relation(
    offsets: Tensor, num_edges: int, ids: torch.dtype, edge_ids: bool, allocate: Allocate
) -> Relation:
    """A relation with the given rows, whose edges are yet to be written."""
    max_degree = int(offsets.diff().max()) if num_edges else 0
    if edge_ids and ids == offsets.dtype and num_edges:
        pairs = allocate((2 * num_edges,), ids)
        return Relation(offsets, pairs, pairs[1:], 2, max_degree)
    numbers = allocate((num_edges,), offsets.dtype) if edge_ids else None
    return Relation(offsets, allocate((num_edges,), ids), numbers, 1, max_degree)


def build_csr(
    sources: Ids,
    targets: Ids,
    dtypes: tuple[torch.dtype, torch.dtype],
    edge_ids: bool,
    backend: Backend,
    advance: Advance,
) -> Relation:
    """`dtypes` are those of ids and offsets. `advance` is told of each edge twice."""
    offsets = count_rows(targets, dtypes[1], backend, advance)
    relation = empty_relation(offsets, targets.num_edges, dtypes[0], edge_ids, backend.empty)
    fill_rows(sources, targets, relation, backend, advance)
    return relation


def count_rows(targets: Ids, dtype: torch.dtype, backend: Backend, advance: Advance) -> Tensor:
    """The first half of the sort, which gives the offsets."""
    offsets = backend.empty((targets.num_nodes + 1,), dtype).zero_()
    for _, chunk in targets.chunks(backend.device):
        backend.count_ids(chunk, offsets[1:])
        advance(len(chunk))
    return offsets.cumsum_(0)


def fill_rows(
    sources: Ids, targets: Ids, relation: Relation, backend: Backend, advance: Advance
) -> None:
    """The second half, which writes the edges."""
    offsets = relation.offsets
    cursors = backend.empty((targets.num_nodes,), offsets.dtype).copy_(offsets[:-1])
    pieces = zip(sources.chunks(backend.device), targets.chunks(backend.device), strict=True)
    for (first, source_chunk), (_, target_chunk) in pieces:
        backend.place_edges(source_chunk, target_chunk, first, cursors, relation)
        advance(len(target_chunk))
