"""The graph's rows, and what a step draws from each: the twins of rows.cuh."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusample.backends.cpu.native import helper, prefetch_item
from gpusample.core.graph import Relation

NO_INT32, NO_INT64 = np.zeros(0, np.int32), np.zeros(0, np.int64)
# What a timed batch records of each owner, as the Owner of rows.cuh.
EARLIEST, LATEST, LINK, RECORD_WORDS = range(4)
_LINE, _LINES_AHEAD = 64, 8  # the bytes of a cache line, and how many of a row are loaded early


def as_array(tensor: Tensor | None, dtype: torch.dtype = torch.int64) -> np.ndarray:
    """Compiled code takes an empty array for none, so that it is compiled once for both."""
    if tensor is not None:
        return tensor.numpy()
    return NO_INT32 if dtype == torch.int32 else NO_INT64


class Csr(NamedTuple):
    """A `Relation`, with an empty array for each that it lacks."""

    offsets: np.ndarray
    sources: np.ndarray
    edge_ids: np.ndarray
    times: np.ndarray
    weights: np.ndarray
    by_source: np.ndarray
    stride: int

    @classmethod
    def of(cls, relation: Relation) -> "Csr":
        return cls(
            as_array(relation.offsets),
            as_array(relation.sources),
            as_array(relation.edge_ids, relation.offsets.dtype),
            as_array(relation.times),
            as_array(relation.weights),
            as_array(relation.by_source, relation.offsets.dtype),
            relation.stride,
        )


class Rule(NamedTuple):
    """A `Step` together with the options of its `Plan`, in the types that Numba takes."""

    salt: int
    fanout: int
    replace: bool
    newest: bool
    exclude: int
    induced: bool
    short: bool  # the fanout is small enough to search the earlier picks


@helper
def takes_all(rule: Rule, size: int) -> bool:
    return rule.fanout < 0 or (not rule.replace and size <= rule.fanout)


@helper
def prefetch_row(rows: Csr, first: int, size: int) -> None:
    """Starts loading the sources of a row that is about to be read in full."""
    begin, step = first * rows.stride, _LINE // rows.sources.itemsize
    end = begin + min(size * rows.stride, _LINES_AHEAD * step)
    for place in range(begin, end + step - 1, step):
        prefetch_item(rows.sources, place)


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
