"""Writes a batch's outputs, by address: the CPU version of finish.cu."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from gpusample.backends.cpu.native import clear_bytes, copy_bytes, helper, jit, pointer, prefetch
from gpusample.backends.protocol import GATHER, IDS, Extent, Job, Layout, stop_if_cancelled
from gpusample.core.subgraph import IdArray

_LINE = 64
_BYTES_AHEAD, _ROWS_AHEAD = 4096, 64  # for wide rows, and for narrow ones
_BYTES_PER_CALL = 2**28  # then Python gets a turn, and can be interrupted


@helper
def _read(address: int, width: int, row: int) -> int:
    if width == 4:
        return pointer(address, np.int32)[row]
    return pointer(address, np.int64)[row]


@helper
def _write(address: int, width: int, row: int, value: int) -> None:
    if width == 8:
        pointer(address, np.int64)[row] = value
    elif width == 4:
        pointer(address, np.int32)[row] = np.int32(value)
    else:
        pointer(address, np.int8)[row] = np.int8(value)


@helper
def _gather_narrow(out: int, rows: int, size: int, index: int, width: int, source: int) -> None:
    """Gather narrow rows. Where `size` is a constant, a row is one load and one store."""
    for row in range(rows):
        prefetch(source + _read(index, width, min(row + _ROWS_AHEAD, rows - 1)) * size)
        copy_bytes(out + row * size, source + _read(index, width, row) * size, size)


@jit
def gather_rows(outs: np.ndarray, rows: int, index: int, width: int, stores: np.ndarray) -> None:
    """Gather the same rows of several stores, each given as (output number, row size, address)."""
    for store in range(len(stores)):
        out, size, source = outs[stores[store, 0]], stores[store, 1], stores[store, 2]
        if size == 1:
            _gather_narrow(out, rows, 1, index, width, source)
        elif size == 2:
            _gather_narrow(out, rows, 2, index, width, source)
        elif size == 4:
            _gather_narrow(out, rows, 4, index, width, source)
        elif size == 8:
            _gather_narrow(out, rows, 8, index, width, source)
        elif size == 16:
            _gather_narrow(out, rows, 16, index, width, source)
        elif size < _LINE // 2:
            _gather_narrow(out, rows, size, index, width, source)
        else:
            ahead = min(32, _BYTES_AHEAD // size + 1)
            for row in range(rows):
                # A row's page is looked up well before its lines are asked for.
                prefetch(source + _read(index, width, min(row + 4 * ahead, rows - 1)) * size)
                coming = source + _read(index, width, min(row + ahead, rows - 1)) * size
                for line in range(coming & -_LINE, coming + min(size, _BYTES_AHEAD), _LINE):
                    prefetch(line)
                copy_bytes(out + row * size, source + _read(index, width, row) * size, size)


@jit
def _clear_rows(outs: np.ndarray, rows: int, stores: np.ndarray) -> None:
    for store in range(len(stores)):
        clear_bytes(outs[stores[store, 0]], rows * stores[store, 1])


@helper
def _write_plain(
    operation: int, out: int, rows: int, size: int, index: int, width: int, source: int
) -> None:
    if operation == IDS and not source:
        for row in range(rows):
            _write(out, size, row, _read(index, width, row))
        return
    for row in range(rows):
        value = _read(source, 4, _read(index, width, row)) if operation == IDS else source
        _write(out, size, row, value)


@jit
def _write_jobs(jobs: np.ndarray, numbers: np.ndarray, arrays: int, extents: int) -> None:
    """Run all jobs but the gathers, for a batch without padding.

    `numbers` holds the outputs' addresses; from `arrays` on, each array's address and width; and
    from `extents` on, each extent's rows.
    """
    for job in range(len(jobs)):
        operation, size, source, table = jobs[job, 0], jobs[job, 1], jobs[job, 5], jobs[job, 6]
        rows, array = numbers[extents + jobs[job, 3]], arrays + 2 * jobs[job, 4]
        out = numbers[jobs[job, 2]] + jobs[job, 7] * rows * size
        source = source if table < 0 else numbers[arrays + 2 * table]
        _write_plain(operation, out, rows, size, numbers[array], numbers[array + 1], source)


@jit
def write_values(
    operation: int,
    out: int,
    rows: int,
    size: int,
    index: int,
    width: int,
    source: int,
    nodes: np.ndarray,
) -> None:
    """Write a range of one job's rows. Local ids move to where the layout `nodes`, if any, says."""
    if not len(nodes):
        _write_plain(operation, out, rows, size, index, width, source)
        return
    for row in range(rows):
        value, shift = _read(index, width, row), 0
        for hop in range(0, len(nodes) - 2, 2):
            shift = nodes[hop + 1] - nodes[hop] if value >= nodes[hop] else shift
        _write(out, size, row, value + shift)


@jit
def _write_padding(out: int, rows: int, size: int, first: int, spread: int) -> None:
    """Write padding: zeros, or ids spread evenly over the `spread` nodes from `first` on."""
    if not spread:
        clear_bytes(out, rows * size)
        return
    for row in range(rows):
        _write(out, size, row, first + row * spread // rows)


class Finisher:
    """Runs a batch's jobs. Gathers by the same index share a call, which gives up the GIL once."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._others = [job for job in jobs if job.operation != GATHER]
        table = [
            (*job[:6], -1 if job.table is None else job.table, job.half) for job in self._others
        ]
        self._table = np.array(table, np.int64).reshape(-1, 8)
        self._most_rows = _BYTES_PER_CALL // max(sum(job.row_bytes for job in jobs), 1)
        by_index: dict[tuple[int, int], list[tuple[int, int, int]]] = {}
        for job in jobs:
            if job.operation == GATHER:
                stores = by_index.setdefault((job.extent, job.array), [])
                stores.append((job.output, job.row_bytes, job.source))
        self._gathers = [
            (*key, np.array(stores, np.int64), sum(size for _, size, _ in stores))
            for key, stores in by_index.items()
        ]

    def __call__(
        self, outputs: Sequence[int], arrays: Sequence[IdArray], extents: Sequence[Extent]
    ) -> None:
        stop_if_cancelled()
        counts, layouts = zip(*extents, strict=True)
        if not any(layouts) and max(counts) <= self._most_rows:  # the usual case, made short
            numbers = np.array([*outputs, *itertools.chain(*arrays), *counts], np.int64)
            if self._others:
                _write_jobs(self._table, numbers, len(outputs), len(numbers) - len(counts))
            for extent, array, stores, _ in self._gathers:
                gather_rows(numbers, counts[extent], *arrays[array], stores)
            return
        for job in self._others:
            if extents[job.extent][0]:
                _write_ids(job, outputs[job.output], arrays, extents)
        outs = np.array(outputs, np.int64)
        for extent, array, stores, size in self._gathers:
            (rows, layout), (index, width) = extents[extent], arrays[array]
            sizes = np.zeros_like(outs)
            sizes[stores[:, 0]] = stores[:, 1]
            for hop, to, row, count in _row_ranges(layout or (rows, rows), size):
                if hop is None:
                    gather_rows(outs + to * sizes, count, index + row * width, width, stores)
                else:
                    _clear_rows(outs + to * sizes, count, stores)


def _write_ids(job: Job, out: int, arrays: Sequence[IdArray], extents: Sequence[Extent]) -> None:
    """Run one job that is not a gather, with its padding."""
    operation, size = job.operation, job.row_bytes
    (rows, layout), (index, width) = extents[job.extent], arrays[job.array]
    out += job.half * rows * size
    source = job.source if job.table is None else arrays[job.table][0]
    nodes = () if job.nodes is None else extents[job.nodes][1]
    node_layout = np.array(nodes, np.int64)
    for hop, to, row, count in _row_ranges(layout or (rows, rows), size):
        if hop is None:
            at = index + row * width
            write_values(operation, out + to * size, count, size, at, width, source, node_layout)
        else:
            spread = _padding_nodes(nodes, hop + job.shift) if nodes else (0, 0)
            _write_padding(out + to * size, count, size, *spread)


def _row_ranges(layout: Layout, size: int) -> Iterator[tuple[int | None, int, int, int]]:
    """Yield an output's ranges of rows as (hop, first output row, first real row, count).

    The hop is given for a range of padding, and is None for real rows.
    """
    real_begin, begin, step = 0, 0, _BYTES_PER_CALL // size + 1
    for hop in range(len(layout) // 2):
        real_end, end = layout[2 * hop : 2 * hop + 2]
        for row in range(real_begin, real_end, step):
            stop_if_cancelled()
            yield None, begin + row - real_begin, row, min(step, real_end - row)
        if (padding := begin + real_end - real_begin) < end:
            yield hop, padding, 0, end - padding
        real_begin, begin = real_end, end


def _padding_nodes(layout: tuple[int, ...], hop: int) -> tuple[int, int]:
    """Return the first padding node of a hop, or of the last hop, and how many there are."""
    at = min(2 * hop, len(layout) - 2)
    real_begin, begin, real_end, end = (0, 0, *layout)[at : at + 4]
    first = begin + real_end - real_begin
    return first, end - first
