"""Writes a batch's outputs, by address: the twin of finish.cu."""

from collections.abc import Sequence

import numpy as np

from gpusample.backends.cpu.native import clear_bytes, copy_bytes, helper, jit, pointer, prefetch
from gpusample.backends.protocol import GATHER, IDS, Extent, Job
from gpusample.core.cancel import stop_if_cancelled
from gpusample.core.subgraph import IdArray

_LINE = 64
_BYTES_AHEAD = 4096
_BYTES_PER_CALL = 2**28  # then Python gets a turn, and can be interrupted
_NO_LEVELS = np.zeros(0, np.int64)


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


@jit
def gather_rows(out: int, rows: int, size: int, index: int, width: int, source: int) -> None:
    ahead = min(32, _BYTES_AHEAD // size + 1)
    for row in range(rows):
        coming = source + _read(index, width, min(row + ahead, rows - 1)) * size
        for line in range(coming & -_LINE, coming + min(size, _BYTES_AHEAD), _LINE):
            prefetch(line)
        to, origin = out + row * size, source + _read(index, width, row) * size
        if size == 8:  # a constant size becomes one instruction
            copy_bytes(to, origin, 8)
        elif size == 4:
            copy_bytes(to, origin, 4)
        else:
            copy_bytes(to, origin, size)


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
    if operation == IDS and not source and not len(nodes):
        for row in range(rows):
            _write(out, size, row, _read(index, width, row))
        return
    for row in range(rows):
        value = _read(index, width, row) if operation == IDS else source
        if len(nodes):
            shift = 0
            for level in range(0, len(nodes) - 2, 2):
                shift = nodes[level + 1] - nodes[level] if value >= nodes[level] else shift
            value += shift
        elif operation == IDS:
            value = _read(source, 4, value)
        _write(out, size, row, value)


@jit
def write_padding(out: int, rows: int, size: int, first: int, spread: int) -> None:
    """Zeros, or ids that spread evenly over the `spread` nodes from `first` on."""
    if not spread:
        clear_bytes(out, rows * size)
        return
    for row in range(rows):
        _write(out, size, row, first + row * spread // rows)


def finish_batch(
    jobs: Sequence[Job],
    outputs: Sequence[int],
    arrays: Sequence[IdArray],
    extents: Sequence[Extent],
) -> None:
    stop_if_cancelled()
    for operation, size, output, extent, array, source, table, half, ends, shift, *_ in jobs:
        (rows, layout), (index, width) = extents[extent], arrays[array]
        out = outputs[output] + half * rows * size
        source = source if table is None else arrays[table][0]
        if not rows:
            continue
        if not layout and rows * size <= _BYTES_PER_CALL:  # the usual case, made short
            _write_rows(operation, out, rows, size, index, width, source, _NO_LEVELS)
            continue
        nodes, layout = () if ends is None else extents[ends][1], layout or (rows, rows)
        levels, step = np.array(nodes, np.int64), _BYTES_PER_CALL // size + 1
        real_begin = begin = 0
        for level in range(len(layout) // 2):
            real_end, end = layout[2 * level : 2 * level + 2]
            for row in range(real_begin, real_end, step):
                stop_if_cancelled()
                to, count = out + (begin + row - real_begin) * size, min(step, real_end - row)
                _write_rows(operation, to, count, size, index + row * width, width, source, levels)
            if (padding := begin + real_end - real_begin) < end:
                spread = _padding_nodes(nodes, level + shift) if nodes else (0, 0)
                write_padding(out + padding * size, end - padding, size, *spread)
            real_begin, begin = real_end, end


def _write_rows(
    operation: int,
    out: int,
    rows: int,
    size: int,
    index: int,
    width: int,
    source: int,
    nodes: np.ndarray,
) -> None:
    if operation == GATHER:
        gather_rows(out, rows, size, index, width, source)
    else:
        write_values(operation, out, rows, size, index, width, source, nodes)


def _padding_nodes(layout: tuple[int, ...], level: int) -> tuple[int, int]:
    """The first padding node of a level, or of the last one, and how many there are."""
    at = min(2 * level, len(layout) - 2)
    real_begin, begin, real_end, end = (0, 0, *layout)[at : at + 4]
    first = begin + real_end - real_begin
    return first, end - first
