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
from gpusample.backends.cpu.native import jit


class Pool(NamedTuple):
    """The `Pool` of core/seeds.py, with an empty array for each that it lacks."""

    size: int
    nodes: np.ndarray
    times: np.ndarray
    weights: np.ndarray


@jit
def draw_negatives(
    pool: Pool, batch_key: np.uint64, salt: int, times: np.ndarray, out: np.ndarray
) -> None:
    """`times` holds the time of each input, and repeats along `out`."""
    key = derive(batch_key, salt)
    for number in range(len(out)):
        size = pool.size
        if len(pool.times):
            size = count_up_to(pool.times, 0, size, times[number % len(times)])
        total = weight_between(pool.weights, 0, size) if len(pool.weights) else size
        pick = draw_below(key, number, total)
        if len(pool.weights) and total:
            pick = find_weighted(pool.weights, 0, size, pick)
        out[number] = pool.nodes[pick] if len(pool.nodes) else pick
