"""What all CPU sampling shares: the CPU version of common.cuh, rows.cuh and table.cuh.

In order: random numbers and searches, the graph's rows, and the node tables.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusample.backends.cpu.native import helper, jit, multiply_high, prefetch_item
from gpusample.core.capacity import hash_size
from gpusample.core.graph import Relation

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FIRST, _SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
NO_INT32, NO_INT64 = np.zeros(0, np.int32), np.zeros(0, np.int64)
# What a timed batch records of each seed, as in the SeedRecord of rows.cuh.
EARLIEST, LATEST, LINK, RECORD_WORDS = range(4)
_LINE, _LINES_AHEAD = 64, 8  # the bytes of a cache line, and how many of a row are loaded early
_NO_DENSE, _NO_CELLS = np.zeros(0, np.uint32), np.zeros(0, np.int64)


@helper
def derive(key: np.uint64, counter: int) -> np.uint64:
    key += np.uint64(counter + 1) * _GOLDEN
    key = (key ^ (key >> np.uint64(30))) * _FIRST
    key = (key ^ (key >> np.uint64(27))) * _SECOND
    return key ^ (key >> np.uint64(31))


@helper
def draw_below(key: np.uint64, counter: int, bound: int) -> np.int64:
    return np.int64(multiply_high(derive(key, counter), np.uint64(bound)))


@helper
def count_up_to(values: np.ndarray, first: int, size: int, limit: int) -> int:
    low = 0
    while low < size:
        middle = (low + size) >> 1
        if values[first + middle] <= limit:
            low = middle + 1
        else:
            size = middle
    return low


@helper
def weight_between(sums: np.ndarray, begin: int, end: int) -> np.int64:
    """Return the weight of the positions [begin, end).

    The prefix sums wrap around, but no row's total reaches 2**63.
    """
    return np.int64(np.uint64(sums[end]) - np.uint64(sums[begin]))


@helper
def find_weighted(sums: np.ndarray, first: int, size: int, point: int) -> int:
    low = 0
    while low < size:
        middle = (low + size) >> 1
        if weight_between(sums, first, first + middle + 1) <= point:
            low = middle + 1
        else:
            size = middle
    return low


@helper
def heapsort(values: np.ndarray, first: int, size: int) -> None:
    """Sort `size` values from `first` on. NumPy's sort would allocate, which this code cannot."""
    unordered = size // 2
    while size > 1:
        if unordered:
            unordered -= 1
        else:
            size -= 1
            values[first], values[first + size] = values[first + size], values[first]
        parent, child = first + unordered, first + 2 * unordered + 1
        while child < first + size:
            child += child + 1 < first + size and values[child] < values[child + 1]
            if values[parent] >= values[child]:
                break
            values[parent], values[child] = values[child], values[parent]
            parent, child = child, 2 * child - first + 1


def as_array(tensor: Tensor | None, dtype: torch.dtype = torch.int64) -> np.ndarray:
    """Return a tensor as an array, or an empty one for None, so code is compiled once for both."""
    if tensor is not None:
        return tensor.numpy()
    return NO_INT32 if dtype == torch.int32 else NO_INT64


class Csr(NamedTuple):
    """A `Relation` as NumPy arrays, with an empty array for each tensor that it lacks."""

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

    rng_stream: int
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
    """Start loading the sources of a row that is about to be read in full."""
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


class Table(NamedTuple):
    """A map from nodes to `base + local id`. Raising `base` empties it without touching it."""

    dense: np.ndarray  # uint32 per node, or empty
    cells: np.ndarray  # else int64 pairs of key and entry
    key_range: int  # keys are seed_index * key_range + node
    base: int


NO_TABLE = Table(_NO_DENSE, _NO_CELLS, 0, 1)


def dense_table(num_nodes: int) -> Table:
    return Table(np.zeros(num_nodes, np.uint32), _NO_CELLS, num_nodes, 1)


def hash_table(keys: int, key_range: int) -> Table:
    return Table(_NO_DENSE, np.zeros(2 * hash_size(keys), np.int64), key_range, 1)


def emptied(table: Table, used: int) -> Table:
    """Return a table in the same memory, without its `used` entries. Local ids stay below 2**31."""
    base = table.base + used
    if base >= 2**31:
        table.dense[:], table.cells[:], base = 0, 0, 1
    return Table(table.dense, table.cells, table.key_range, base)


@helper
def has_space(table: Table, keys: int) -> bool:
    return len(table.dense) > 0 or 3 * keys < len(table.cells)


@helper
def _first_cell(table: Table, key: int) -> np.int64:
    return (np.int64((np.uint64(key) * _GOLDEN) >> np.uint64(32)) * 2) & (len(table.cells) - 1)


@helper
def prefetch_entry(table: Table, key: int) -> None:
    """Start loading the table's entry for `key` into the cache."""
    if len(table.dense):
        prefetch_item(table.dense, key)
    else:
        prefetch_item(table.cells, _first_cell(table, key))


@helper
def claim(table: Table, key: int, local: int) -> int:
    """Return the local id of `key`, which becomes `local` if it has none. With -1, only look."""
    if len(table.dense):
        found = table.dense[key] - table.base
        found = local if found < 0 else found
        table.dense[key] = table.base + found
        return found
    cell = _first_cell(table, key)
    while table.cells[cell + 1] >= table.base:
        if table.cells[cell] == key:
            return table.cells[cell + 1] - table.base
        cell = (cell + 2) & (len(table.cells) - 1)
    table.cells[cell], table.cells[cell + 1] = key, table.base + local
    return local


@jit
def enroll_nodes(
    table: Table, ids: np.ndarray, seed_indices: np.ndarray, count: int, backwards: bool
) -> None:
    """Enter `count` nodes. A repeated one keeps its first local id, or its last if `backwards`."""
    for number in range(count):
        local = count - 1 - number if backwards else number
        seed_index = seed_indices[local] if len(seed_indices) else 0
        claim(table, seed_index * table.key_range + ids[local], local)
