"""The start of a batch: the twin of seeds.cu."""

from typing import NamedTuple

import numpy as np

from gpusample.backends.cpu.common import (
    count_up_to,
    derive,
    draw_below,
    find_weighted,
    weight_between,
)
from gpusample.backends.cpu.native import helper, jit
from gpusample.backends.cpu.rows import Csr, has_edge
from gpusample.core.limits import MOST_ATTEMPTS

_ATTEMPTS_PER_CALL = 2**18


class Pool(NamedTuple):
    """The `Pool` of core/seeds.py, with an empty array for each that it lacks."""

    size: int
    nodes: np.ndarray
    times: np.ndarray
    weights: np.ndarray


@helper
def draw_negative(pool: Pool, key: np.uint64, number: int, attempt: int, times: np.ndarray) -> int:
    """`times` holds the time of each input, and repeats along the negatives."""
    size = pool.size
    if len(pool.times):
        size = count_up_to(pool.times, 0, size, times[number % len(times)])
    total = weight_between(pool.weights, 0, size) if len(pool.weights) else size
    pick = draw_below(key, attempt << 32 | number, total)
    if len(pool.weights) and total:
        pick = find_weighted(pool.weights, 0, size, pick)
    return pool.nodes[pick] if len(pool.nodes) else pick


@jit
def draw_negatives(
    pool: Pool, batch_key: np.uint64, salt: int, times: np.ndarray, out: np.ndarray
) -> None:
    key = derive(batch_key, salt)
    for number in range(len(out)):
        out[number] = draw_negative(pool, key, number, 0, times)


@helper
def _is_taken(
    rows: Csr | None, positives: np.ndarray, key_range: int, source: int, target: int
) -> bool:
    key = target * key_range + source
    up_to = count_up_to(positives, 0, len(positives), key)
    if up_to and positives[up_to - 1] == key:
        return True
    if rows is None:
        return False
    return has_edge(rows, source, target)


@jit
def find_true_negatives(
    rows: Csr | None,
    positives: np.ndarray,
    key_range: int,
    source_pool: Pool | None,
    target_pool: Pool,
    batch_key: np.uint64,
    times: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    number: int,
) -> tuple[int, bool]:
    """Draws links again while they are edges or positives, from `number` on.

    Triplets keep their sources. Returns the next link, for Python to get a turn, and whether
    that one is out of attempts.
    """
    source_key, target_key, work = derive(batch_key, 0), derive(batch_key, 1), 0
    while number < len(targets) and work < _ATTEMPTS_PER_CALL:
        attempt = 1
        while _is_taken(rows, positives, key_range, sources[number], targets[number]):
            if attempt == MOST_ATTEMPTS:
                return number, True
            if source_pool is not None:
                sources[number] = draw_negative(source_pool, source_key, number, attempt, times)
            targets[number] = draw_negative(target_pool, target_key, number, attempt, times)
            attempt += 1
        number, work = number + 1, work + attempt
    return number, False
