"""Random walks, on several threads if they are many: the CPU version of walk.cu.

A walk is a chain of cache misses, so a block of walks takes each step together, and one pass starts
loading what the next one needs. The rows are from `outgoing` in storage/indexes.py, so their
`sources` list where each node's edges lead, in rising order.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from gpusample.backends.cpu.native import (
    array_at,
    call,
    helper,
    jit,
    multiply_high,
    prefetch_item,
    prefetch_outer,
)
from gpusample.backends.cpu.rows import Csr, derive, draw_below, find_weighted, weight_between
from gpusample.backends.protocol import cancel_on, stop_if_cancelled
from gpusample.core import tuning
from gpusample.core.graph import Metapath, Relation
from gpusample.core.random import ONE, Bias

_BLOCK_WALKS = 64
_PATH_WALKS, _WALKS_AHEAD = 128, 32  # a metapath's block, and how far its loads run ahead
_WORK_PER_CALL = 2**21  # edges; then Python gets a turn, and can be interrupted
_ONE = np.uint64(ONE)
_SPARE_TRIES = 4
_BACK, _NEAR, _FAR = range(3)
_STEPS_PER_THREAD = 2**16


@helper
def _row(rows: Csr, node: int) -> tuple[Any, Any]:
    return np.int64(rows.offsets[np.uint64(node)]), np.int64(rows.offsets[np.uint64(node + 1)])


@helper
def _weight_of(rows: Csr, begin: int, end: int) -> int:
    return weight_between(rows.weights, begin, end) if len(rows.weights) else end - begin


@helper
def _node_at(rows: Csr, position: int) -> Any:
    return np.int64(rows.sources[np.uint64(position * rows.stride)])


@helper
def _by_weight(rows: Csr, first: int, end: int, point: int) -> int:
    if len(rows.weights):
        return first + find_weighted(rows.weights, first, end - first, point)
    return first + point


@helper
def _seek(rows: Csr, low: int, high: int, node: int) -> int:
    while low < high:
        middle = (low + high) >> 1
        prefetch_item(rows.sources, ((low + middle) >> 1) * rows.stride)
        prefetch_item(rows.sources, ((middle + high) >> 1) * rows.stride)
        before = _node_at(rows, middle) < node
        low, high = (middle + 1 if before else low), (high if before else middle)
    return low


@helper
def _pass(rows: Csr, low: int, high: int, node: int) -> int:
    if low == high or _node_at(rows, low) != node:
        return low
    if low + 1 == high or _node_at(rows, low + 1) != node:
        return low + 1
    return _seek(rows, low + 2, high, node + 1)


@helper
def _mass(weight: int, unit: np.uint64, one: np.uint64, other: np.uint64) -> np.int64:
    return np.int64(multiply_high(np.uint64(weight) * unit, min(one, other)))


@helper
def _draw_move(
    bias: Bias, key: np.uint64, counter: int, unit: np.uint64, back: int, near: int, far: int
) -> int:
    to_back = _mass(back, unit, bias.back_near if near else _ONE, bias.back_far if far else _ONE)
    to_near = _mass(near, unit, bias.near_back if back else _ONE, bias.near_far if far else _ONE)
    to_far = _mass(far, unit, bias.far_back if back else _ONE, bias.far_near if near else _ONE)
    point = draw_below(key, counter, to_back + to_near + to_far)
    return _BACK if point < to_back else _NEAR if point < to_back + to_near else _FAR


@helper
def _cross_rows(
    rows: Csr, first: int, end: int, previous: int, back: int, move: int, point: int
) -> int:
    at, near = first, 0
    other, other_end = _row(rows, previous)
    while at < end:
        node = _node_at(rows, at)
        other = _seek(rows, other, other_end, node)
        if other == other_end:
            break
        if _node_at(rows, other) != node:
            at = _seek(rows, at, end, _node_at(rows, other))
            continue
        following = _pass(rows, at, end, node)
        if node != previous:
            far = _weight_of(rows, first, at) - (back if node > previous else 0) - near
            if move == _FAR and point < far:
                break
            near += _weight_of(rows, at, following)
            if move == _NEAR and point < near:
                return point + far
        at = following
    return point + near


@helper
def _biased_step(
    rows: Csr, bias: Bias, key: np.uint64, first: int, end: int, total: int, previous: int
) -> tuple[int, int]:
    """Return the position of the edge that a biased walk takes, and the work of finding it."""
    low = _seek(rows, first, end, previous)
    back = _weight_of(rows, low, _pass(rows, low, end, previous))
    rest = total - back
    if not rest:
        return low, 1
    unit, skipped = _ONE // np.uint64(total), _weight_of(rows, first, low)
    as_near = rest if bias.near_far == _ONE else 0
    other, other_end = _row(rows, previous)
    last = 3 * (min(end - first, other_end - other) + _SPARE_TRIES)
    for counter in range(0, last, 3):
        if _draw_move(bias, key, counter, unit, back, as_near, rest - as_near) == _BACK:
            return low, counter + 3
        point, chance = draw_below(key, counter + 1, rest), derive(key, counter + 2) >> np.uint64(1)
        position = _by_weight(rows, first, end, point if point < skipped else point + back)
        if chance < min(bias.near_far, bias.far_near):
            return position, counter + 3
        node = _node_at(rows, position)
        found = _seek(rows, other, other_end, node)
        if (found < other_end and _node_at(rows, found) == node) == (as_near != 0):
            return position, counter + 3
    near = _cross_rows(rows, first, end, previous, back, _BACK, 0)
    move = _draw_move(bias, key, last, unit, back, near, rest - near)
    if move == _BACK:
        return low, last
    point = draw_below(key, last + 1, near if move == _NEAR else rest - near)
    point = _cross_rows(rows, first, end, previous, back, move, point)
    return _by_weight(rows, first, end, point if point < skipped else point + back), last


@jit
def walk(
    rows: Csr,
    bias: Bias | None,
    key: np.uint64,
    out: np.ndarray,
    begin: int,
    step: int,
    stop: int,
    scratch: np.ndarray,
) -> tuple[int, int]:
    """Fill the rows [begin, stop) of `out`, whose first column is given, until out of time.

    The first block goes on from `step`. Return the `begin` and `step` of the next call. `scratch`
    has three entries for each walk of a block.
    """
    work, keys, nodes, picks = 0, scratch[0], scratch[1], scratch[2]
    while begin < stop:
        size = min(_BLOCK_WALKS, stop - begin)
        for i in range(size):
            keys[i], nodes[i] = np.int64(derive(key, begin + i)), out[begin + i, step - 1]
            prefetch_item(rows.offsets, nodes[i])
        while step < out.shape[1]:
            if work >= _WORK_PER_CALL:
                return begin, step
            if bias is not None or len(rows.weights):  # the middle is where a search begins
                for i in range(size):
                    first, end = _row(rows, nodes[i])
                    if bias is not None:
                        prefetch_item(rows.sources, ((first + end) >> 1) * rows.stride)
                    for position in (first, (first + end) >> 1, end):
                        prefetch_item(rows.weights, position if len(rows.weights) else 0)
            for i in range(size):
                first, end = _row(rows, nodes[i])
                total, own, position = _weight_of(rows, first, end), np.uint64(keys[i]), -1
                if bias is not None and total and step > 1:
                    previous = out[begin + i, step - 2]
                    position, cost = _biased_step(
                        rows, bias, derive(own, step), first, end, total, previous
                    )
                    work += cost
                elif total:
                    position = _by_weight(rows, first, end, draw_below(own, step, total))
                picks[i] = position
                prefetch_item(rows.sources, position * rows.stride)
            for i in range(size):
                if picks[i] >= 0:
                    nodes[i] = _node_at(rows, picks[i])
                out[np.uint64(begin + i), np.uint64(step)] = nodes[i]
                prefetch_item(rows.offsets, nodes[i])
            step, work = step + 1, work + size
        begin, step = begin + size, 1
    return begin, step


def _table_of(path: Metapath) -> np.ndarray:
    """Return what `_rows_at` reads. A tuple of `Csr` would be compiled anew for each length."""
    table = np.empty((len(path), 7), np.int64)
    for entry, rows in zip(table, map(Csr.of, path), strict=True):
        arrays = rows.offsets, rows.sources, rows.weights
        entry[:] = *(array.ctypes.data for array in arrays), *map(len, arrays), rows.stride
    return table


@helper
def _rows_at(like: Csr, path: np.ndarray, step: int) -> Csr:
    """Return the rows that a step reads. `like` is any of the path's, and gives their types."""
    at = (step - 1) % len(path)
    offsets = array_at(path[at, 0], path[at, 3], like.offsets)
    sources = array_at(path[at, 1], path[at, 4], like.sources)
    weights = array_at(path[at, 2], path[at, 5], like.weights)
    return Csr(offsets, sources, like.edge_ids, like.times, weights, like.by_source, path[at, 6])


@jit
def walk_metapath(
    like: Csr,
    path: np.ndarray,
    key: np.uint64,
    out: np.ndarray,
    begin: int,
    step: int,
    stop: int,
    scratch: np.ndarray,
) -> tuple[int, int]:
    """Do as `walk` does, along a `path` from `_table_of`. After a dead end, a walk holds -1."""
    work, keys, nodes, picks = 0, scratch[0], scratch[1], scratch[2]
    while begin < stop:
        size = min(_PATH_WALKS, stop - begin)
        for i in range(size):
            keys[i], nodes[i] = np.int64(derive(key, begin + i)), out[begin + i, step - 1]
        while step < out.shape[1]:
            if work >= _WORK_PER_CALL:
                return begin, step
            rows, coming = _rows_at(like, path, step), _rows_at(like, path, step + 1)
            for i in range(size + _WALKS_AHEAD):
                if i < size:
                    first, end = _row(rows, nodes[i]) if nodes[i] >= 0 else (0, 0)
                    total, position = _weight_of(rows, first, end), -1
                    if total:
                        point = draw_below(np.uint64(keys[i]), step, total)
                        position = _by_weight(rows, first, end, point)
                    picks[i] = position
                    prefetch_outer(rows.sources, position * rows.stride)
                if i >= _WALKS_AHEAD:  # that walk's edge has arrived
                    at = np.uint64(i - _WALKS_AHEAD)
                    nodes[at] = _node_at(rows, picks[at]) if picks[at] >= 0 else -1
                    out[np.uint64(begin) + at, np.uint64(step)] = nodes[at]
                    prefetch_outer(coming.offsets, nodes[at])
            step, work = step + 1, work + size
        begin, step = begin + size, 1
    return begin, step


class Walker:
    """The walks of a relation or a metapath. It fills arrays whose first column is given."""

    def __init__(self, rows: Relation | Metapath, bias: Bias | None = None) -> None:
        """Prepare to walk. The caller keeps the relations alive."""
        self._rule: np.ndarray | Bias | None
        if isinstance(rows, tuple):
            self._walk, self._rule, rows = walk_metapath, _table_of(rows), rows[0]
        else:
            self._walk, self._rule = walk, bias and Bias._make(map(np.uint64, bias))
        self._rows = Csr.of(rows)
        self._variant = rows.offsets.dtype, rows.sources.dtype, bias is None

    def fill(self, key: int, out: np.ndarray, begin: int, stop: int) -> None:
        """Fill the rows [begin, stop) of `out` with walks, on this thread."""
        given = self._variant, self._rows, self._rule, np.uint64(key), out
        step, scratch = 1, np.empty((3, max(_BLOCK_WALKS, _PATH_WALKS)), np.int64)
        while begin < stop:
            stop_if_cancelled()
            begin, step = call(self._walk, *given, begin, step, stop, scratch)

    def fill_all(self, key: int, out: np.ndarray) -> None:
        """Fill all rows of `out` with walks, on several threads if they are many."""
        threads = min(tuning.cpu_threads(), out.size // _STEPS_PER_THREAD, len(out))
        if threads <= 1:
            return self.fill(key, out, 0, len(out))
        self.fill(key, out, 0, 1)  # compiles where Ctrl-C can stop it
        cuts = [1 + (len(out) - 1) * thread // threads for thread in range(threads + 1)]
        cancelled = threading.Event()
        with ThreadPoolExecutor(threads, "gpusample", cancel_on, (cancelled,)) as pool:
            try:
                list(pool.map(lambda *span: self.fill(key, out, *span), cuts[:-1], cuts[1:]))
            finally:
                cancelled.set()
