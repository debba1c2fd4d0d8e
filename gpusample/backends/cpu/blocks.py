"""Puts each row of a hop of blocks in order of source: the CPU version of blocks.cu.

A row is sorted as keys, with an edge's source in the high half and its place in the low one.
"""

import numpy as np

from gpusample.backends.cpu.native import helper, jit
from gpusample.backends.cpu.sample import Edges

_COUNTED_ROW = 64  # up to this size, comparing all pairs without a branch is quicker than sorting
_EDGES_PER_CALL = 2**22  # then Python gets a turn, and can be interrupted
_DIGITS = 256


@helper
def _sort_by_digit(keys: np.ndarray, out: np.ndarray, shift: int, starts: np.ndarray) -> None:
    for digit in range(_DIGITS):
        starts[digit] = 0
    for i in range(len(keys)):
        starts[keys[i] >> shift & _DIGITS - 1] += 1
    total = 0
    for digit in range(_DIGITS):
        starts[digit], total = total, total + starts[digit]
    for i in range(len(keys)):
        digit = keys[i] >> shift & _DIGITS - 1
        out[np.uint64(starts[digit])] = keys[i]
        starts[digit] += 1


@jit
def sort_edges(edges: Edges, first: int, end: int, num_nodes: int, scratch: np.ndarray) -> int:
    """Sort the rows of the edges [first, end) stably, until out of time. Return the next edge.

    Their sources are below `num_nodes`. A quarter of `scratch` holds the longest row, or 256.
    """
    stop, room = min(end, first + _EDGES_PER_CALL), len(scratch) // 4
    keys, spare = scratch[:room], scratch[room : 2 * room]
    ids, starts = scratch[2 * room : 3 * room], scratch[3 * room :]
    while first < stop:
        size, target = 0, edges.targets[np.uint64(first)]
        while first + size < end and edges.targets[np.uint64(first + size)] == target:
            keys[np.uint64(size)] = np.int64(edges.sources[np.uint64(first + size)]) << 32 | size
            if len(edges.ids):
                ids[np.uint64(size)] = edges.ids[np.uint64(first + size)]
            size += 1
        bits = 0
        while size > _COUNTED_ROW and num_nodes >> bits:
            _sort_by_digit(keys[:size], spare, 32 + bits, starts)
            keys, spare, bits = spare, keys, bits + 8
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
