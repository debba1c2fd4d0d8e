"""Draws from one row by numbers that all rows share: the twin of labor.cu."""

import numpy as np

from gpusample.backends.cpu.common import derive, heapsort
from gpusample.backends.cpu.native import helper, leading_zeros
from gpusample.backends.cpu.rows import Csr, Rule

_OWN_NUMBERS = 2**62
_LARGEST = 2**63 - 1
_COUNTED = 48  # so many entries are put in order by counting, which has no branch to mispredict


@helper
def draw_shared(
    rows: Csr,
    repeats: np.ndarray,
    first: int,
    size: int,
    rule: Rule,
    key: np.uint64,
    picks: np.ndarray,
    at: int,
    found: np.ndarray,
) -> None:
    """Writes the places of the smallest entries, in order. The row is longer than the fanout.

    One pass lists the entries below a bound that few pass, and a second is rarely needed.
    """
    fanout, mask = rule.fanout, _LARGEST >> leading_zeros(size) - 1
    expected, count = fanout + 2 * np.int64(np.sqrt(fanout)) + 2, 0
    while count < fanout:
        bound, count = _LARGEST if expected >= size else _LARGEST // size * expected, 0
        for place in range(size):
            position = np.uint64(first + place)
            counter = np.int64(rows.sources[position * np.uint64(rows.stride)])
            if len(repeats) and repeats[position >> np.uint64(6)] >> (np.int64(position) & 63) & 1:
                counter = np.int64(_OWN_NUMBERS + first + place)
            entry = np.int64(derive(key, counter) >> np.uint64(1)) & ~mask | place
            found[np.uint64(count)] = entry
            count += entry <= bound
            if count == 2 * fanout + 10:
                heapsort(found, 0, count)
                bound, count = found[fanout - 1], fanout
        expected *= 4
    if count > _COUNTED:
        heapsort(found, 0, count)
        for draw in range(fanout):
            picks[at + draw] = found[draw] & mask
        return
    for one in range(count):
        rank, entry = 0, found[one]
        for other in range(count):
            rank += found[other] < entry
        found[np.uint64(count + rank)] = entry
    for draw in range(fanout):
        picks[at + draw] = found[count + draw] & mask
