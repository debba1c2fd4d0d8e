"""Finds the edges whose reverses are missing, by sorting both into the same rows."""

import itertools

import numpy as np
import torch
from torch import Tensor

from gpusample.backends.cpu.native import jit
from gpusample.core import tuning
from gpusample.core.graph import Relation
from gpusample.datasets._reverses import has_match
from gpusample.prepared.contents import Chain, Edges, widths
from gpusample.prepared.scratch import Scratch
from gpusample.prepared.sorting import sort_edges

Times = list[tuple[np.ndarray, np.ndarray]]  # of the edges and of the others, for each attribute


def missing_reverses(edges: Edges, other: Edges, times: Times, scratch: Scratch) -> Tensor:
    """The numbers, in order, of the edges of `other` that have no reverse among `edges`.

    A reverse must agree with its edge in all of `times`.
    """
    count, total = edges.count, edges.count + other.count
    num_sources, num_targets = edges.sources.num_nodes, edges.targets.num_nodes
    dtypes = widths([num_sources, num_targets], [total])
    both = Chain(edges.sources, other.targets, None), Chain(edges.targets, other.sources, None)
    relation, files = sort_edges(*both, dtypes, scratch, "Pairing edges")
    assert relation.edge_ids is not None
    arrays = relation.offsets.numpy(), relation.sources.numpy(), relation.edge_ids.numpy()

    paired = scratch.reserve((other.count,), torch.bool)
    seen_in = np.full(num_sources, -1, arrays[1].dtype)
    step = max(1, tuning.CHUNK_EDGES // 4) if times else tuning.CHUNK_EDGES
    cuts = np.searchsorted(arrays[0], np.arange(0, total, step)).tolist()
    with scratch.bar("Finding one-way edges", total) as bar:
        for low, high in itertools.pairwise([*cuts, num_targets]):
            if times:
                paired.numpy()[_paired_in_time(relation, count, low, high, times)] = True
            else:
                _mark_paired(*arrays, relation.stride, count, low, high, seen_in, paired.numpy())
            bar.update(int(arrays[0][high] - arrays[0][low]))
    for file in (*files, paired):
        scratch.release(file).unlink()
    del relation, files, arrays

    starts = range(0, other.count, tuning.CHUNK_EDGES)
    parts = ((~paired[at : at + tuning.CHUNK_EDGES]).nonzero()[:, 0] + at for at in starts)
    return scratch.write(parts, torch.int64, [None])


def _paired_in_time(
    relation: Relation, count: int, low: int, high: int, times: Times
) -> np.ndarray:
    """The edges reversed into rows [low, high) that equal one of the first `count`, in time too."""
    assert relation.edge_ids is not None
    offsets, stride = relation.offsets.numpy()[low : high + 1], relation.stride
    span = slice(int(offsets[0]) * stride, int(offsets[-1]) * stride, stride)
    ids = relation.edge_ids.numpy()[span]
    is_own = ids < count
    others = ids[~is_own] - count
    columns = [relation.sources.numpy()[span], np.repeat(np.arange(high - low), np.diff(offsets))]
    for own, theirs in times:
        column = np.empty(len(ids), np.result_type(own, theirs))
        column[is_own], column[~is_own] = own[ids[is_own]], theirs[others]
        columns.insert(0, column)
    return others[has_match(columns, is_own)[~is_own]]


@jit
def _mark_paired(
    offsets: np.ndarray,
    sources: np.ndarray,
    edge_ids: np.ndarray,
    stride: int,
    count: int,
    low: int,
    high: int,
    seen_in: np.ndarray,
    paired: np.ndarray,
) -> None:
    """Marks the edges whose reverse is in the list, among those reversed into rows [low, high).

    The sort is stable, so a row has its own edges first, which are those numbered below `count`.
    """
    for row in range(low, high):
        for position in range(offsets[row], offsets[row + 1]):
            source, edge = sources[position * stride], edge_ids[position * stride]
            if edge < count:
                seen_in[source] = row
            elif seen_in[source] == row:
                paired[edge - count] = True
