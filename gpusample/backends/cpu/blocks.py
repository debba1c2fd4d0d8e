"""Puts each row of a hop of blocks in order of source: the CPU version of blocks.cu."""

import numpy as np

from gpusample.backends.cpu.native import jit
from gpusample.backends.cpu.rows import heapsort
from gpusample.backends.cpu.sample import Edges

_COUNTED_ROW = 512  # up to this size, comparing all pairs without a branch is quicker than sorting
_EDGES_PER_CALL = 2**22  # then Python gets a turn, and can be interrupted


@jit
def sort_edges(edges: Edges, first: int, end: int, keys: np.ndarray, ids: np.ndarray) -> int:
    """Sort the rows of the edges [first, end) stably, until out of time. Return the next edge.

    `keys` and `ids` are scratch space for the longest row.
    """
    stop = min(end, first + _EDGES_PER_CALL)
    while first < stop:
        size, target = 0, edges.targets[np.uint64(first)]
        while first + size < end and edges.targets[np.uint64(first + size)] == target:
            keys[np.uint64(size)] = np.int64(edges.sources[np.uint64(first + size)]) << 32 | size
            if len(edges.ids):
                ids[np.uint64(size)] = edges.ids[np.uint64(first + size)]
            size += 1
        if size > _COUNTED_ROW:
            heapsort(keys, 0, size)
        for i in range(size):
            key, place = keys[i], first + i
            if size <= _COUNTED_ROW:
                place = first
                for other in range(size):
                    place += keys[other] < key
            edges.sources[np.uint64(place)] = key >> 32
            if len(edges.ids):
                edges.ids[np.uint64(place)] = ids[np.uint64(key & 0xFFFFFFFF)]
        first += size
    return first
