"""A second CSR whose rows are in order of time, so that a temporal loader need not sort."""

import itertools

from torch import Tensor

from gpusample.adapter.structure import label
from gpusample.adapter.times import check_times, read_times
from gpusample.adapter.values import describe_value
from gpusample.backends.cpu.backend import CpuBackend
from gpusample.core import tuning
from gpusample.core.edge_types import EdgeType
from gpusample.core.graph import Relation
from gpusample.graph.refine import sort_by_time
from gpusample.prepared.contents import Contents
from gpusample.prepared.scratch import Scratch
from gpusample.prepared.sorting import allocator


def times_of(contents: Contents, key: str) -> dict[EdgeType | None, tuple[Tensor, bool]]:
    """For each edge type that has them, its checked times, and whether they are its sources'."""
    kinds = [
        {owner: part.values[key] for owner, part in parts.items() if key in part.values}
        for parts in (contents.nodes, contents.edges)
    ]
    for owner, value in itertools.chain(*(kind.items() for kind in kinds)):
        times = value.content
        if not (value.sliced and isinstance(times, Tensor) and times.dim() == 1):
            raise ValueError(
                f"{label(key, owner)} must be a tensor with one time for each node or edge, not "
                f"{describe_value(times)}"
            )
        for piece in read_times(times, label(key, owner)).split(tuning.CHUNK_EDGES):
            check_times(piece, label(key, owner))
    if not any(kinds):
        parts = *contents.nodes.values(), *contents.edges.values()
        keys = sorted({name for part in parts for name in part.values})  # type: ignore[attr-defined]
        raise ValueError(f"time_attr={key!r} is no attribute of nodes or edges, which have {keys}")
    if all(kinds):
        raise ValueError(f"time_attr={key!r} is on node types and on edge types: keep one kind")
    of_nodes, found = bool(kinds[0]), kinds[0] or kinds[1]
    owners = {own: own and own[0] if of_nodes else own for own in contents.edges}
    return {
        own: (found[owner].content, of_nodes)  # type: ignore[misc, index]
        for own, owner in owners.items()
        if owner in found and contents.edges[own].count
    }


def sort_rows(
    relation: Relation, times: Tensor, of_nodes: bool, scratch: Scratch, title: str
) -> tuple[Tensor, list[Tensor]]:
    """The files of the sorted times, and of the edges in their order, as from `sort_edges`."""
    files: list[Tensor] = []
    allocate = allocator(scratch, relation.num_edges, files)
    with scratch.bar(f"{title} by time", relation.num_edges) as bar:
        sort_by_time(relation, times, of_nodes, True, CpuBackend(), bar.update, False, allocate)
    return files[0], files[1:]
