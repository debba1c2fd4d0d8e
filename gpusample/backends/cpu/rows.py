"""The graph's rows, and what a step draws from each: the twins of rows.cuh."""

from typing import NamedTuple

import numpy as np

from gpusample.backends.cpu.native import helper


class Csr(NamedTuple):
    """A `Relation`, with an empty array for each that it lacks."""

    offsets: np.ndarray
    sources: np.ndarray
    edge_ids: np.ndarray
    times: np.ndarray
    weights: np.ndarray
    by_source: np.ndarray
    stride: int


class Rule(NamedTuple):
    """A `Step` together with the options of its `Plan`, in the types that Numba takes."""

    salt: int
    fanout: int
    replace: bool
    newest: bool
    window: int
    exclude: int
    induced: bool
    short: bool  # the fanout is small enough to search the earlier picks


@helper
def takes_all(rule: Rule, size: int) -> bool:
    return rule.fanout < 0 or (not rule.replace and size <= rule.fanout)


@helper
def has_edge(rows: Csr, source: int, target: int) -> bool:
    low, end = np.int64(rows.offsets[target]), np.int64(rows.offsets[target + 1])
    if low < end and len(rows.by_source) and rows.by_source[low] >= 0:
        high = end
        while low < high:
            middle = (low + high) >> 1
            if rows.sources[rows.by_source[middle] * rows.stride] < source:
                low = middle + 1
            else:
                high = middle
        return bool(low < end and rows.sources[rows.by_source[low] * rows.stride] == source)
    found = False
    for position in range(low, end):
        found |= rows.sources[np.uint64(position * rows.stride)] == source
    return found
