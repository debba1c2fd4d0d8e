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
    weighted: bool
    induced: bool
    short: bool  # the fanout is small enough to search the earlier picks


@helper
def takes_all(rule: Rule, size: int) -> bool:
    return rule.fanout < 0 or (not rule.replace and size <= rule.fanout)
