"""A layer's aggregation and activation: the CPU version of sums.cu and activation.cu.

Tensors are passed by address. A job is cut into tasks that torch's number of threads share out, and
no result depends on how. The inner loops run along a row, so that LLVM turns them into vectors.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusample.backends.cpu.floats import STORED, narrow, widen
from gpusample.backends.cpu.native import (
    call,
    clear_bytes,
    copy_bytes,
    helper,
    jit,
    pointer,
    prefetch,
)
from gpusample.backends.cpu.rows import derive
from gpusample.backends.layers import ActivationJob, DotJob, Own, SumJob, summing_dtype

_TASK_ELEMENTS = 2**21  # that one task reads or writes
_BLOCK = 2**12  # edges. A run's whole blocks are summed first, so that threads share a hub.
_AHEAD = 16  # edges between starting to load a row and adding it
_PREFETCHED = 384  # bytes of each row, after which the processor follows by itself
_INVALID = -2  # stands for the row of a source that does not exist
_LINE = 64  # bytes
_STRETCH = 2**16  # elements that share a key, as in activation.cu
_BESIDE, _ADDED = int(Own.BESIDE), int(Own.ADDED)


class _SumAddresses(NamedTuple):
    """A `SumJob` as integers. The address of an absent tensor is 0."""

    x: int
    ids: int
    sources: int
    order: int
    weights: int
    counts: int
    offsets: int
    gate: int
    block_sums: int
    out: int
    num_sources: int
    rows: int
    edges: int
    width: int
    x_width: int
    heads: int
    mean: int
    own: int


class _DotAddresses(NamedTuple):
    """A `DotJob` as integers."""

    x: int
    ids: int
    sources: int
    y: int
    targets: int
    out: int
    num_sources: int
    num_targets: int
    edges: int
    heads: int
    width: int
    x_width: int


class CpuLayers:
    """The aggregations and activations of the CPU."""

    def group_edges(self, keys: Tensor, rows: int, is_sorted: bool) -> tuple[Tensor | None, Tensor]:
        keys = keys.long()
        order, offsets = None if is_sorted else torch.empty_like(keys), keys.new_empty(rows + 2)
        addresses = map(_address, (keys, order, offsets))
        _check(call(find_offsets, None, *addresses, keys.size(0), rows), rows)
        return order, offsets[:-1]

    def sum_rows(self, job: SumJob) -> None:
        x, rows, width, edges = job.x, job.out.size(0), job.width, job.sources.size(0)
        like, dtype = STORED[x.dtype], summing_dtype(x.dtype)
        sources, ids = job.sources.long(), None if job.ids is None else job.ids.long()
        block_sums = x.new_empty((edges // _BLOCK, width), dtype=dtype) if edges >= _BLOCK else None
        inputs = x, ids, sources, job.order, job.weights, job.counts, job.offsets, job.gate
        sizes = job.num_sources, rows, edges, width, x.size(1), job.heads
        addresses = map(_address, (*inputs, block_sums, job.out))
        laid_out = _SumAddresses._make((*addresses, *sizes, int(job.mean), int(job.own)))

        def run(function: Callable[..., bool], task: int, tasks: int) -> bool:
            total = np.empty(width, STORED[dtype].dtype)
            return call(function, x.dtype, laid_out, like, total, job.gate_scale, task, tasks)  # type: ignore[arg-type]

        work, valid = (edges + rows) * width, True
        if block_sums is not None and call(has_long_run, None, laid_out.offsets, rows):
            valid = _share_out(functools.partial(run, sum_blocks), work)
        _check(valid and _share_out(functools.partial(run, sum_rows), work), job.num_sources)

    def edge_dots(self, job: DotJob) -> None:
        (edges, heads), x, y = job.out.shape, job.x, job.y
        ids = None if job.ids is None else job.ids.long()
        tensors = x, ids, job.sources.long(), y, job.targets.long(), job.out
        sizes = job.num_sources, y.size(0), edges, heads, y.size(1), x.size(1)
        laid_out = _DotAddresses._make((*map(_address, tensors), *sizes))
        likes = STORED[x.dtype], STORED[job.out.dtype]
        run = functools.partial(call, edge_dots, x.dtype, laid_out, *likes)
        _check(_share_out(run, edges * y.size(1)), min(job.num_sources, y.size(0)))

    def activate(self, job: ActivationJob) -> None:
        x, key = job.x, job.key + (0 if job.device_key is None else int(job.device_key))
        factors = np.array([0, job.scale], STORED[summing_dtype(x.dtype)].dtype)
        addresses = _address(x), _address(job.gate), _address(job.out)
        options = job.relu, factors, np.uint32(job.threshold), np.uint64(key % 2**64)
        arguments = *addresses, x.numel(), STORED[x.dtype], *options
        _share_out(functools.partial(call, activate, x.dtype, *arguments), x.numel())


def _address(tensor: Tensor | None) -> int:
    if tensor is None:
        return 0
    if not tensor.is_cpu:
        raise ValueError(f"the rows are on the CPU, but their edges are on {tensor.device}")
    return tensor.data_ptr()


def _check(valid: bool, rows: int) -> None:
    if not valid:
        raise IndexError(f"an edge names a node that is not among the {rows} rows of its tensor")


@functools.cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """Return the threads of one process, since a fork copies none."""
    return ThreadPoolExecutor(threads, "gpusample")


def _share_out(run: Callable[[int, int], bool], elements: int) -> bool:
    """Call `run(task, tasks)` for each task, and return whether all calls succeeded."""
    tasks = max(1, elements // _TASK_ELEMENTS)
    if tasks == 1:
        return run(0, 1)
    waiting, others = iter(range(tasks)), torch.get_num_threads() - 1

    def work() -> bool:
        return all(run(task, tasks) for task in waiting)

    futures = [_pool(os.getpid(), others).submit(work) for _ in range(min(others, tasks - 1))]
    try:
        valid = work()
    finally:
        wait(futures)  # they use memory that the caller owns
    return valid and all(future.result() for future in futures)


@helper
def _integer(address: int, place: int) -> int:
    return pointer(address, np.int64)[place]


@helper
def _prefetch_row(address: int, size: int) -> None:
    for line in range(address - address % _LINE, address + min(size, _PREFETCHED), _LINE):
        prefetch(line)


@jit
def find_offsets(keys: int, order: int, offsets: int, edges: int, rows: int) -> bool:
    """Write each row's offset and, if `order` is not 0, the keys' stable order."""
    ends = pointer(offsets, np.int64)
    clear_bytes(offsets, 8 * (rows + 2))
    shift = 2 if order else 1  # placing the edges moves each count one entry down
    for edge in range(edges):
        key = _integer(keys, edge)
        if key < 0 or key >= rows:
            return False
        ends[key + shift] += 1
    for row in range(rows + 1):
        ends[row + 1] += ends[row]
    if order:
        for edge in range(edges):
            place = _integer(keys, edge) + 1
            pointer(order, np.int64)[ends[place]] = edge
            ends[place] += 1
    return True


@jit
def has_long_run(offsets: int, rows: int) -> bool:
    longest = 0
    for row in range(rows):
        longest = max(longest, _integer(offsets, row + 1) - _integer(offsets, row))
    return longest >= _BLOCK


@helper
def _first_row_from(job: _SumAddresses, point: int, row_cost: int) -> int:
    """Return the first row for which `offsets[row] + row_cost * row` is at least `point`."""
    low, high = 0, job.rows
    while low < high:
        middle = (low + high) >> 1
        if _integer(job.offsets, middle) + row_cost * middle < point:
            low = middle + 1
        else:
            high = middle
    return low


@helper
def _row_of(job: _SumAddresses, position: int) -> int:
    """Return the row of x that an edge adds: -1 if it adds none, or `_INVALID`."""
    source = _integer(job.sources, _integer(job.order, position) if job.order else position)
    if source < 0 or source >= job.num_sources:
        return _INVALID
    return max(_integer(job.ids, source), -1) if job.ids else source


@helper
def _term(
    job: _SumAddresses, like: np.ndarray, total: np.ndarray, position: int, row: int, head: int
) -> tuple[Any, Any]:
    """Return an edge's factor for one head, and a pointer to the values that it multiplies."""
    edge = _integer(job.order, position) if job.order else position
    factor = total.dtype.type(1)
    if job.weights:
        factor = pointer(job.weights, total.dtype)[edge * job.heads + head]
    if job.counts:
        source = _integer(job.sources, edge)
        factor /= total.dtype.type(_integer(job.counts, source + 1) - _integer(job.counts, source))
    column = head * (job.width // job.heads) if head and job.x_width >= job.width else 0
    return factor, pointer(job.x + (row * job.x_width + column) * like.itemsize, like.dtype)


@helper
def _add_edges(
    job: _SumAddresses, like: np.ndarray, total: np.ndarray, begin: int, end: int
) -> bool:
    """Add some edges in order. Four at a time take one pass over the sums in place of four."""
    row_bytes, head_width = job.x_width * like.itemsize, job.width // job.heads
    at = begin
    while at < end:
        a = _row_of(job, at)
        b = c = d = -1
        if at + 4 <= end:
            b, c, d = _row_of(job, at + 1), _row_of(job, at + 2), _row_of(job, at + 3)
        if a == _INVALID:
            return False
        count = 4 if min(a, b, c, d) >= 0 else 1
        for coming in range(at + _AHEAD, min(at + _AHEAD + count, job.edges)):
            address = job.x + _row_of(job, coming) * row_bytes
            _prefetch_row(address, min(job.width, job.x_width) * like.itemsize)
        for head in range(job.heads if a >= 0 else 0):
            sums = pointer(
                np.int64(total.ctypes.data) + head * head_width * total.itemsize, total.dtype
            )
            factor_a, row_a = _term(job, like, total, at, a, head)
            if count == 1:
                for column in range(head_width):
                    sums[column] += factor_a * widen(row_a[column])
                continue
            factor_b, row_b = _term(job, like, total, at + 1, b, head)
            factor_c, row_c = _term(job, like, total, at + 2, c, head)
            factor_d, row_d = _term(job, like, total, at + 3, d, head)
            for column in range(head_width):
                value = sums[column] + factor_a * widen(row_a[column])
                value += factor_b * widen(row_b[column])
                value += factor_c * widen(row_c[column])
                sums[column] = value + factor_d * widen(row_d[column])
        at += count
    return True


@jit
def sum_blocks(
    job: _SumAddresses, like: np.ndarray, total: np.ndarray, _: float, task: int, tasks: int
) -> bool:
    blocks, size = job.edges // _BLOCK, job.width * total.itemsize
    for block in range(blocks * task // tasks, blocks * (task + 1) // tasks):
        begin, end = block * _BLOCK, (block + 1) * _BLOCK
        if _integer(job.offsets, _first_row_from(job, begin + 1, 0)) >= end:
            clear_bytes(np.int64(total.ctypes.data), size)
            if not _add_edges(job, like, total, begin, end):
                return False
            copy_bytes(job.block_sums + block * size, np.int64(total.ctypes.data), size)
    return True


@helper
def _write_sum(
    job: _SumAddresses, like: np.ndarray, total: np.ndarray, row: int, scale: float
) -> None:
    size, sums = job.width * like.itemsize, pointer(np.int64(total.ctypes.data), total.dtype)
    factor, zero = total.dtype.type(scale), total.dtype.type(0)
    if job.own == _ADDED and row < job.num_sources:
        own = pointer(job.x + (2 * row + 1) * size, like.dtype)
        for column in range(job.width):
            sums[column] += widen(own[column])
    if job.gate:
        gate = pointer(job.gate + row * size, like.dtype)
        for column in range(job.width):
            sums[column] = zero if widen(gate[column]) <= zero else sums[column]
    address = job.out + (2 * row if job.own == _BESIDE else row) * size
    out = pointer(address, like.dtype)
    for column in range(job.width):
        out[column] = narrow(sums[column] * factor, like)
    if job.own == _BESIDE:
        place = _integer(job.ids, row) if job.ids else row
        if place < 0:
            clear_bytes(address + size, size)
        else:
            copy_bytes(address + size, job.x + place * size, size)


@jit
def sum_rows(
    job: _SumAddresses,
    like: np.ndarray,
    total: np.ndarray,
    gate_scale: float,
    task: int,
    tasks: int,
) -> bool:
    cost, sums = job.edges + job.rows, pointer(np.int64(total.ctypes.data), total.dtype)
    first = _first_row_from(job, cost // tasks * task, 1)
    last = job.rows if task + 1 == tasks else _first_row_from(job, cost // tasks * (task + 1), 1)
    for row in range(first, last):
        begin, end = _integer(job.offsets, row), _integer(job.offsets, row + 1)
        scale = gate_scale / (end - begin) if job.mean and begin < end else gate_scale
        if job.own == _BESIDE and job.ids:
            size = job.width * like.itemsize
            _prefetch_row(job.x + _integer(job.ids, min(row + 1, last - 1)) * size, size)
        clear_bytes(np.int64(total.ctypes.data), job.width * total.itemsize)
        while begin < end:
            block = begin // _BLOCK
            stop = min((block + 1) * _BLOCK, end)
            if stop - begin == _BLOCK:
                part = pointer(job.block_sums + block * job.width * total.itemsize, total.dtype)
                for column in range(job.width):
                    sums[column] += part[column]
            elif not _add_edges(job, like, total, begin, stop):
                return False
            begin = stop
        _write_sum(job, like, total, row, scale)
    return True


@functools.partial(jit, fastmath={"reassoc", "contract"})  # or a sum could not use vectors
def edge_dots(
    job: _DotAddresses, like: np.ndarray, summed: np.ndarray, task: int, tasks: int
) -> bool:
    row_bytes, head_width = job.x_width * like.itemsize, job.width // job.heads
    head_step = head_width if job.x_width == job.width else 0
    for edge in range(job.edges * task // tasks, job.edges * (task + 1) // tasks):
        place = _integer(job.sources, min(edge + _AHEAD, job.edges - 1))
        if job.ids and 0 <= place < job.num_sources:
            place = _integer(job.ids, place)
        _prefetch_row(job.x + place * row_bytes, row_bytes)

        source, target = _integer(job.sources, edge), _integer(job.targets, edge)
        if not (0 <= source < job.num_sources and 0 <= target < job.num_targets):
            return False
        place = _integer(job.ids, source) if job.ids else source
        for head in range(job.heads):
            x = pointer(job.x + place * row_bytes + head * head_step * like.itemsize, like.dtype)
            y = pointer(
                job.y + (target * job.heads + head) * head_width * like.itemsize, like.dtype
            )
            total = summed.dtype.type(0)
            if place >= 0:
                for column in range(head_width):
                    total += widen(x[column]) * widen(y[column])
            pointer(job.out, summed.dtype)[edge * job.heads + head] = total
    return True


@helper
def _hash_position(key: np.uint64, position: int) -> np.uint32:
    """Hash in 32 bits. Numba widens each result to 64, so each is narrowed again."""
    word = np.uint32
    bits = word(word(position) * word(0x9E3779B9) + word(key))
    bits = word(
        word(word(bits ^ (bits >> word(16))) * word(0x21F0AAAD)) ^ word(key >> np.uint64(32))
    )
    bits = word(word(bits ^ (bits >> word(15))) * word(0x735A2D97))
    return word(bits ^ (bits >> word(15)))


@jit
def activate(
    x: int,
    gate: int,
    out: int,
    size: int,
    like: np.ndarray,
    relu: bool,
    factors: np.ndarray,
    threshold: np.uint32,
    key: np.uint64,
    task: int,
    tasks: int,
) -> bool:
    stretches, zero, scale = (size + _STRETCH - 1) // _STRETCH, factors[0], factors[1]
    for stretch in range(stretches * task // tasks, stretches * (task + 1) // tasks):
        at, count = stretch * _STRETCH * like.itemsize, min(_STRETCH, size - stretch * _STRETCH)
        if x != out:  # with one pointer, LLVM need not fear that input and output overlap in part
            copy_bytes(out + at, x + at, count * like.itemsize)
        values, own_key = pointer(out + at, like.dtype), derive(key, stretch)
        if gate:
            gates = pointer(gate + at, like.dtype)
            for place in range(count):
                is_shut = widen(gates[place]) <= zero
                values[place] = narrow(zero, like) if is_shut else values[place]
        for place in range(count):
            value = widen(values[place])
            value = zero if relu & (value < zero) else value
            factor = zero if _hash_position(own_key, place) < threshold else scale
            values[place] = narrow(value * factor, like)
    return True
