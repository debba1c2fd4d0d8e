"""A map from keys to local ids. One thread fills it in order, so the first claim stands."""

from typing import NamedTuple

import numpy as np

from gpusample.backends.cpu.common import GOLDEN
from gpusample.backends.cpu.native import helper, jit, prefetch_item
from gpusample.core.capacity import hash_size


class Table(NamedTuple):
    """A map from nodes to `base + local id`. Raising `base` empties it without touching it."""

    dense: np.ndarray  # uint32 per node, or empty
    cells: np.ndarray  # else int64 pairs of key and entry
    key_range: int  # keys are owner * key_range + node
    base: int


_NO_DENSE, _NO_CELLS = np.zeros(0, np.uint32), np.zeros(0, np.int64)
NO_TABLE = Table(_NO_DENSE, _NO_CELLS, 0, 1)


def dense_table(num_nodes: int) -> Table:
    return Table(np.zeros(num_nodes, np.uint32), _NO_CELLS, num_nodes, 1)


def hash_table(keys: int, key_range: int) -> Table:
    return Table(_NO_DENSE, np.zeros(2 * hash_size(keys), np.int64), key_range, 1)


def emptied(table: Table, used: int) -> Table:
    """The same memory without its `used` entries. Local ids stay below 2**31."""
    base = table.base + used
    if base >= 2**31:
        table.dense[:], table.cells[:], base = 0, 0, 1
    return Table(table.dense, table.cells, table.key_range, base)


@helper
def has_room(table: Table, keys: int) -> bool:
    return len(table.dense) > 0 or 3 * keys < len(table.cells)


@helper
def _first_cell(table: Table, key: int) -> np.int64:
    return (np.int64((np.uint64(key) * GOLDEN) >> np.uint64(32)) * 2) & (len(table.cells) - 1)


@helper
def warm(table: Table, key: int) -> None:
    if len(table.dense):
        prefetch_item(table.dense, key)
    else:
        prefetch_item(table.cells, _first_cell(table, key))


@helper
def claim(table: Table, key: int, local: int) -> int:
    """The local id of `key`, which becomes `local` if it has none. With -1 it only looks."""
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
def enroll_nodes(table: Table, ids: np.ndarray, owners: np.ndarray, count: int) -> None:
    for local in range(count):
        owner = owners[local] if len(owners) else 0
        claim(table, owner * table.key_range + ids[local], local)
