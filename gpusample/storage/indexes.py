"""Further indexes of a CSR: by source for walks and searches, and of parallel edges for LABOR."""

import dataclasses
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor

from gpusample.backends.protocol import Backend
from gpusample.backends.select import backend_for
from gpusample.core import tuning
from gpusample.core.graph import CPU, Relation
from gpusample.storage import host
from gpusample.storage.csr import End, build_csr, longer_rows
from gpusample.storage.relations import EdgeList
from gpusample.storage.sharing import find, shared


def outgoing(edges: EdgeList) -> EdgeList:
    """Return the edges reversed, under their old ids."""
    content = edges.content
    turned = (
        content[::-1]
        if isinstance(content, tuple)
        else shared(("outgoing", id(content)), lambda: _transposed(content, edges.num_sources))
    )
    return dataclasses.replace(edges.reversed(turned), as_matrix=True)


@dataclasses.dataclass(frozen=True, eq=False)
class RowIds:
    """The `Ids` of the rows that a CSR's positions are in."""

    offsets: Tensor
    num_edges: int

    @property
    def num_nodes(self) -> int:
        return len(self.offsets) - 1

    def chunks(self, device: torch.device) -> Iterator[tuple[int, Tensor]]:
        for first in range(0, self.num_edges, tuning.CHUNK_EDGES):
            end = min(first + tuning.CHUNK_EDGES, self.num_edges)
            marks = self.offsets.new_tensor([first, end - 1])
            low, high = torch.searchsorted(self.offsets, marks, right=True).tolist()
            sizes = self.offsets[low - 1 : high + 1].clamp(first, end).diff().long()
            yield first, torch.repeat_interleave(sizes).add_(low - 1).to(device)


def _transposed(old: Relation, num_sources: int) -> Relation:
    """Return the transpose of a CSR, on the host.

    The sort is stable and meets the targets in order, so rows come out sorted.
    """
    targets = RowIds(old.offsets, old.num_edges)
    sources = End(old.sources[:: old.stride], num_sources, "edge_index")
    dtypes, backend = (old.sources.dtype, old.offsets.dtype), backend_for(old.offsets.device)
    new = build_csr(targets, sources, dtypes, True, backend, lambda _: None)
    assert new.edge_ids is not None and old.edge_ids is not None
    for positions in new.edge_ids[:: new.stride].split(tuning.CHUNK_EDGES):
        positions.copy_(old.edge_ids[:: old.stride][positions])
    return dataclasses.replace(new, keep=(old,))


def with_source_index(relation: Relation, backend: Backend, via_host: bool) -> Relation:
    """Return the relation with its `by_source` index, if it has a long row.

    The index lies where the back end can read it.
    """
    if not _lacks_index(relation):
        return relation

    def make() -> Relation:
        index = _index(relation, CPU if via_host else relation.offsets.device)
        pin = index.device == backend.device or host.pin(index, backend, own=True)
        if pin is None:  # the rows are then read whole
            return relation
        return dataclasses.replace(relation, by_source=index, keep=(relation, pin))

    return shared(_key(relation, backend.device), make, backend.device)


def missing_bytes(relation: Relation, device: torch.device) -> int:
    """Return the bytes that `with_source_index` would add to a relation on the device."""
    missing = _lacks_index(relation) and find(_key(relation, device)) is None
    return relation.num_edges * relation.offsets.itemsize if missing else 0


def _lacks_index(relation: Relation) -> bool:
    return relation.by_source is None and relation.max_degree > tuning.SCANNED_ROW


def _key(relation: Relation, device: torch.device) -> Hashable:
    return "by source", id(relation), device


def _index(relation: Relation, worker: torch.device) -> torch.Tensor:
    """Return the `by_source` index. It sorts some long rows at a time, on the `worker`."""
    offsets, sources = relation.offsets.to(worker), relation.sources[:: relation.stride]
    index = torch.full((relation.num_edges,), -1, dtype=offsets.dtype, device=sources.device)
    for begins, sizes in longer_rows(offsets, tuning.SCANNED_ROW):
        first, end = int(begins[0]), int(begins[-1] + sizes[-1])
        own = sources[first:end].to(worker)
        if len(sizes) == 1:
            index[first:end] = own.argsort(stable=True).add_(first)
            continue
        rows = torch.repeat_interleave(sizes)
        places = torch.arange(len(rows), device=worker)
        places += (begins - first - sizes.cumsum(0) + sizes)[rows]
        order = own[places].argsort(stable=True)
        order = order[rows[order].argsort(stable=True)]
        piece = torch.full((end - first,), -1, dtype=index.dtype, device=worker)
        piece[places] = (places[order] + first).to(index.dtype)
        index[first:end] = piece
    return index


def with_repeats(relation: Relation, device: torch.device, via_host: bool) -> Relation:
    """Return the relation with its `repeats` on the device, empty if no edges are parallel."""

    def make() -> Relation:
        marks = _repeat_bits(relation, CPU if via_host else relation.offsets.device)
        repeats = marks.to(device) if marks.any() else marks.new_empty(0, device=device)
        return dataclasses.replace(relation, repeats=repeats, keep=(relation,))

    if relation.repeats is not None:
        return relation
    return shared(("repeats", id(relation), device), make, device)


def size(num_edges: int) -> int:
    """Return the bytes of `repeats` for a relation with `num_edges` edges."""
    return -(-num_edges // 64) * 8


def _repeat_bits(relation: Relation, worker: torch.device) -> torch.Tensor:
    """Return a bit for each edge, which is set if an earlier edge is parallel to it.

    It sorts some rows at a time by source, on the `worker`, unless they are in that order.
    """
    offsets, sources = relation.offsets.to(worker), relation.sources[:: relation.stride]
    marks = torch.zeros(size(relation.num_edges) // 8, dtype=torch.int64, device=worker)
    for begins, sizes in longer_rows(offsets, 0):
        first, end = int(begins[0]), int(begins[-1] + sizes[-1])
        own = sources[first:end].to(worker)
        keys = torch.repeat_interleave(sizes).mul_(int(own.max()) + 1).add_(own)
        if not (keys[1:] > keys[:-1]).all():
            keys, order = keys.sort(stable=True)
            positions = order[1:][keys[1:] == keys[:-1]].add_(first)
            marks.index_add_(0, positions >> 6, torch.ones_like(positions) << (positions & 63))
    return marks
