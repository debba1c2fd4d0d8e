"""An index of long rows by source, in which the edges between two nodes are a binary search."""

import dataclasses
from collections.abc import Hashable

import torch

from gpusample.backends.protocol import Backend
from gpusample.core import tuning
from gpusample.core.devices import CPU
from gpusample.core.graph import Relation
from gpusample.graph.refine import longer_rows
from gpusample.memory import host
from gpusample.memory.sharing import find, shared


def with_source_index(relation: Relation, backend: Backend, via_host: bool) -> Relation:
    """The relation with its `by_source`, if it has a long row, where the back end can read it."""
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
    """What `with_source_index` would add to a relation that is on the device already."""
    missing = _lacks_index(relation) and find(_key(relation, device)) is None
    return missing * relation.num_edges * relation.offsets.itemsize


def _lacks_index(relation: Relation) -> bool:
    return relation.by_source is None and relation.max_degree > tuning.SCANNED_ROW


def _key(relation: Relation, device: torch.device) -> Hashable:
    return "by source", id(relation), device


def _index(relation: Relation, worker: torch.device) -> torch.Tensor:
    """Sorts some long rows at a time, on the `worker`."""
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
