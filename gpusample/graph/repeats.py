"""Marks on parallel edges, which layer-neighbor sampling must tell from a source's first edge."""

import dataclasses

import torch

from gpusample.core.devices import CPU
from gpusample.core.graph import Relation
from gpusample.graph.refine import longer_rows
from gpusample.memory.sharing import shared


def with_repeats(relation: Relation, device: torch.device, via_host: bool) -> Relation:
    """The relation with its `repeats` on the device, which is empty if no edges are parallel."""

    def make() -> Relation:
        marks = _marks(relation, CPU if via_host else relation.offsets.device)
        repeats = marks.to(device) if marks.any() else marks.new_empty(0, device=device)
        return dataclasses.replace(relation, repeats=repeats, keep=(relation,))

    return (
        relation
        if relation.repeats is not None
        else shared(("repeats", id(relation), device), make, device)
    )


def size(num_edges: int) -> int:
    """The bytes of `repeats`."""
    return -(-num_edges // 64) * 8


def _marks(relation: Relation, worker: torch.device) -> torch.Tensor:
    """Sorts some rows at a time by source, on the `worker`, unless they are in that order."""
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
