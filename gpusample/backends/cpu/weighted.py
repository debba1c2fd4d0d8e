"""Draws from one row by weight: the twin of draw_weighted in sample.cu."""

import numpy as np

from gpusample.backends.cpu.common import draw_below, find_weighted, weight_between
from gpusample.backends.cpu.native import helper
from gpusample.backends.cpu.rows import Rule, takes_all

# The words of a pick in a search tree, as in sample.cu's Pick. A branch is its first word's index.
_POSITION, _LOWER_WEIGHT, _LOWER, _HIGHER, _WORDS = range(5)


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
    """Writes the picks from `at` on, and returns how many there are."""
    end = at
    if takes_all(rule, size):
        for pick in range(size):
            if sums[first + pick + 1] != sums[first + pick]:
                picks[end] = pick
                end += 1
        return end - at
    if not (rule.short or rule.replace):
        return _list_tree(tree, _draw_many(sums, first, size, rule.fanout, key, tree), picks, at)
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
    sums: np.ndarray, first: int, size: int, fanout: int, key: np.uint64, tree: np.ndarray
) -> int:
    """Draws without replacement into a search tree, and returns the number of picks."""
    left, taken = weight_between(sums, first, first + size), 0
    while left and taken < fanout:
        point, node, new = draw_below(key, taken, left), 0, taken * _WORDS
        while taken:
            position, lower = first + tree[node + _POSITION], tree[node + _LOWER_WEIGHT]
            past = weight_between(sums, first, position) <= point + lower
            point += (lower + weight_between(sums, position, position + 1)) * past
            node = tree[node + _LOWER + past]
            if not node:
                break
        pick = find_weighted(sums, first, size, point)
        weight = weight_between(sums, first + pick, first + pick + 1)
        tree[new + _POSITION] = pick
        tree[new + _LOWER_WEIGHT] = tree[new + _LOWER] = tree[new + _HIGHER] = 0
        while node != new:
            past = tree[node + _POSITION] < pick
            tree[node + _LOWER_WEIGHT] += weight * (not past)
            branch = node + _LOWER + past
            node = tree[branch] = tree[branch] if tree[branch] else new
        left, taken = left - weight, taken + 1
    return taken


@helper
def _list_tree(tree: np.ndarray, count: int, picks: np.ndarray, at: int) -> int:
    """Rotations bring the lowest pick to the top, which lists them in order without a stack."""
    node = listed = 0
    while listed < count:
        lower = tree[node + _LOWER]
        if lower:
            tree[node + _LOWER], tree[lower + _HIGHER], node = tree[lower + _HIGHER], node, lower
        else:
            picks[at + listed], node = tree[node + _POSITION], tree[node + _HIGHER]
            listed += 1
    return count
