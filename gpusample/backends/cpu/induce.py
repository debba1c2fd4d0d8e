"""Finds the edges from an owner's nodes in a long row without reading it, as induce.cu does."""

from typing import NamedTuple

import numpy as np

from gpusample.backends.cpu.common import heapsort
from gpusample.backends.cpu.native import helper, prefetch_item
from gpusample.backends.cpu.rows import Csr

_PROBE_COST = 16  # of a search in a row, against a look into the node table


class Members(NamedTuple):
    """A disjoint batch's nodes of one type. Owner i has `ids[ends[i]:ends[i + 1]]`."""

    ids: np.ndarray
    ends: np.ndarray


@helper
def probes_pay(rows: Csr, members: Members, owner: int, first: int, size: int) -> bool:
    count = members.ends[owner + 1] - members.ends[owner]
    return size > _PROBE_COST * count and rows.by_source[first] >= 0


@helper
def probe_row(
    rows: Csr,
    members: Members,
    owner: int,
    node: int,
    first: int,
    size: int,
    picks: np.ndarray,
    at: int,
    lows: np.ndarray,
) -> int:
    """Writes the edges in the range, counted from `first` and in order. Returns how many."""
    end, stop = at, np.int64(rows.offsets[node + 1])
    begin, count = members.ends[owner], members.ends[owner + 1] - members.ends[owner]
    _search(rows, members.ids, begin, count, np.int64(rows.offsets[node]), stop, first, lows)
    for member in range(count):
        source, low = members.ids[begin + member], lows[member]
        while low < stop:
            position = rows.by_source[low]
            if rows.sources[position * rows.stride] != source or position >= first + size:
                break
            picks[end] = position - first
            end, low = end + 1, low + 1
    heapsort(picks, at, end - at)
    return end - at


@helper
def _search(
    rows: Csr,
    ids: np.ndarray,
    begin: int,
    count: int,
    low: int,
    stop: int,
    first: int,
    lows: np.ndarray,
) -> None:
    """For each of some ids, where in `by_source` its edges from position `first` on begin.

    The searches go in step and without branches, so that their cache misses overlap.
    """
    for member in range(count):
        lows[member] = low
    length = stop - low + 1  # the places where a search may still end
    while length > 1:
        half = length >> 1
        length -= half
        for member in range(count):
            position = rows.by_source[np.uint64(lows[member] + half - 1)]
            prefetch_item(rows.sources, position * rows.stride)
        for member in range(count):
            position, source = (
                rows.by_source[np.uint64(lows[member] + half - 1)],
                ids[begin + member],
            )
            found = rows.sources[np.uint64(position * rows.stride)]
            lows[member] += half & -np.int64(found < source + (position < first))
            prefetch_item(rows.by_source, lows[member] + (length >> 1) - 1)
