"""Draws from one row by weight or by LABOR: the CPU version of `draw_weighted` and labor.cu."""

import numpy as np

from gpusample.backends.cpu.native import helper, leading_zeros, prefetch_item
from gpusample.backends.cpu.rows import (
    Csr,
    Rule,
    derive,
    draw_below,
    find_weighted,
    heapsort,
    takes_all,
    weight_between,
)

# The words of a pick in a search tree, as in sample.cu's Pick. A branch is its first word's index.
_POSITION, _LOWER_WEIGHT, _LOWER, _HIGHER, _WORDS = range(5)
_DRAWS_AHEAD, _LOADED, _LINE = 4, 64, 8  # the last two in entries: of a bucket, and of a cache line
_OWN_NUMBERS = 2**62
_LARGEST = 2**63 - 1
_COUNTED = 48  # so many entries are put in order by counting, which has no branch to mispredict


@helper
def draw_weighted(
    sums: np.ndarray,
    first: int,
    size: int,
    rule: Rule,
    key: np.uint64,
    picks: np.ndarray,
    at: int,
    tree: np.ndarray,
) -> int:
    """Draw a row's edges by weight into `picks` from `at` on, and return how many there are."""
    end = at
    if takes_all(rule, size):
        for pick in range(size):
            if sums[first + pick + 1] != sums[first + pick]:
                picks[end] = pick
                end += 1
        return end - at
    if not (rule.short or rule.replace):
        return _draw_many(sums, first, size, rule.fanout, key, picks, at, tree)
    left = weight_between(sums, first, first + size)
    while left and end - at < rule.fanout:
        point = draw_below(key, end - at, left)
        place = end if rule.replace else at
        while place < end and weight_between(sums, first, first + picks[place]) <= point:
            point += weight_between(sums, first + picks[place], first + picks[place] + 1)
            place += 1
        pick = find_weighted(sums, first, size, point)
        for later in range(end, place, -1):
            picks[later] = picks[later - 1]
        picks[place] = pick
        end += 1
        if not rule.replace:
            left -= weight_between(sums, first + pick, first + pick + 1)
    return end - at


@helper
def _draw_many(
    sums: np.ndarray,
    first: int,
    size: int,
    fanout: int,
    key: np.uint64,
    picks: np.ndarray,
    at: int,
    tree: np.ndarray,
) -> int:
    """Draw by weight without replacement, with the same picks as `draw_many` in sample.cu.

    The kernel has one search tree. Here the row is cut into about as many buckets as picks, with a
    search tree for each. `tree` holds a heap of the weight that is left in each lower half, the
    buckets' roots, and the picks.
    """
    buckets = 1
    while 2 * buckets <= fanout:
        buckets *= 2
    width = (size + buckets - 1) // buckets
    _init_buckets(sums, first, size, buckets, width, tree)
    left, taken = weight_between(sums, first, first + size), 0
    while left and taken < fanout:
        # A few more picks hardly move a later draw, so its bucket can be loaded already.
        point, soon = draw_below(key, taken, left), draw_below(key, taken + _DRAWS_AHEAD, left)
        root = coming = 1
        while root < buckets:
            root, point = _descend(tree, root, point)
            coming, soon = _descend(tree, coming, soon)
        prefetch_item(tree, coming)
        for entry in range(0, min(width, _LOADED) + _LINE, _LINE):
            prefetch_item(sums, first + min((coming - buckets) * width + entry, size))

        begin, new = first + (root - buckets) * width, 2 * buckets + taken * _WORDS
        weight = _pick(sums, begin, min(width, first + size - begin), point, tree, root, new)
        while root > 1:
            tree[np.uint64(root >> 1)] -= weight * (~root & 1)
            root >>= 1
        left, taken = left - weight, taken + 1
    end = at
    for root in range(buckets, 2 * buckets):
        end = _list_tree(tree, tree[root], first, picks, end)
    return taken


@helper
def _init_buckets(
    sums: np.ndarray, first: int, size: int, buckets: int, width: int, tree: np.ndarray
) -> None:
    """Fill the heap at the start of `tree` with a row's weights, and empty each bucket's tree."""
    nodes, half = 1, buckets // 2 * width
    while nodes < buckets:
        for node in range(nodes):
            low, middle = min(2 * node * half, size), min((2 * node + 1) * half, size)
            tree[nodes + node] = weight_between(sums, first + low, first + middle)
        nodes, half = 2 * nodes, half // 2
    for root in range(buckets, 2 * buckets):
        tree[root] = 0


@helper
def _descend(heap: np.ndarray, node: int, point: int) -> tuple[int, int]:
    lower = heap[np.uint64(node)]
    past = int(lower <= point)
    return 2 * node + past, point - (lower & -past)


@helper
def _pick(
    sums: np.ndarray, begin: int, size: int, point: int, tree: np.ndarray, root: int, new: int
) -> int:
    """Enter the edge at `point` of a bucket's remaining weight as `new`, and return its weight."""
    node = tree[root]
    while node:
        position, lower = tree[node + _POSITION], tree[node + _LOWER_WEIGHT]
        past = weight_between(sums, begin, position) <= point + lower
        point += (lower + weight_between(sums, position, position + 1)) * past
        node = tree[node + _LOWER + past]
    position = begin + find_weighted(sums, begin, size, point)
    weight, branch = weight_between(sums, position, position + 1), root
    tree[new + _POSITION] = position
    tree[new + _LOWER_WEIGHT] = tree[new + _LOWER] = tree[new + _HIGHER] = 0
    while tree[branch]:
        node = tree[branch]
        past = tree[node + _POSITION] < position
        tree[node + _LOWER_WEIGHT] += weight * (not past)
        branch = node + _LOWER + past
    tree[branch] = new
    return weight


@helper
def _list_tree(tree: np.ndarray, node: int, first: int, picks: np.ndarray, end: int) -> int:
    """Append a tree's picks in order to `picks` at `end`, and return the new end.

    Rotations bring the lowest pick to the top, so no stack is needed.
    """
    while node:
        lower = tree[node + _LOWER]
        if lower:
            tree[node + _LOWER], tree[lower + _HIGHER], node = tree[lower + _HIGHER], node, lower
        else:
            picks[end], node = tree[node + _POSITION] - first, tree[node + _HIGHER]
            end += 1
    return end


@helper
def draw_shared(
    rows: Csr,
    repeats: np.ndarray,
    first: int,
    size: int,
    rule: Rule,
    key: np.uint64,
    picks: np.ndarray,
    at: int,
    found: np.ndarray,
) -> None:
    """Draw by LABOR from a row that is longer than the fanout.

    This writes the places of the edges with the smallest random entries, in order. One pass lists
    the entries below a bound that few pass, and a second is rarely needed.
    """
    fanout, mask = rule.fanout, _LARGEST >> leading_zeros(size) - 1
    expected, count = fanout + 2 * np.int64(np.sqrt(fanout)) + 2, 0
    while count < fanout:
        bound, count = _LARGEST if expected >= size else _LARGEST // size * expected, 0
        for place in range(size):
            position = np.uint64(first + place)
            counter = np.int64(rows.sources[position * np.uint64(rows.stride)])
            if len(repeats) and repeats[position >> np.uint64(6)] >> (np.int64(position) & 63) & 1:
                counter = np.int64(_OWN_NUMBERS + first + place)
            entry = np.int64(derive(key, counter) >> np.uint64(1)) & ~mask | place
            found[np.uint64(count)] = entry
            count += entry <= bound
            if count == 2 * fanout + 10:
                heapsort(found, 0, count)
                bound, count = found[fanout - 1], fanout
        expected *= 4
    if count > _COUNTED:
        heapsort(found, 0, count)
        for draw in range(fanout):
            picks[at + draw] = found[draw] & mask
        return
    for one in range(count):
        rank, entry = 0, found[one]
        for other in range(count):
            rank += found[other] < entry
        found[np.uint64(count + rank)] = entry
    for draw in range(fanout):
        picks[at + draw] = found[count + draw] & mask
