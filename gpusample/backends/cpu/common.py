"""Random numbers and searches: the twins of common.cuh."""

import numpy as np

from gpusample.backends.cpu.native import helper, multiply_high

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FIRST, _SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


@helper
def derive(key: np.uint64, counter: int) -> np.uint64:
    key += np.uint64(counter + 1) * GOLDEN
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
    """The prefix sums wrap around, but no row's total reaches 2**63."""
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
    """NumPy's sort would allocate, which compiled code here cannot."""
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
