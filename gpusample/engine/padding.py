"""Fixed shapes: a capacity for each level of each part.

A level is the seeds, or what one hop adds. Each level of nodes keeps at least one padding node,
for the padding edges of its hop to end on.
"""

import itertools
import math
import operator
import statistics
from collections.abc import Sequence

from gpusample.backends.protocol import Extent, Layout
from gpusample.core.graph import Shape

Sizes = list[list[int]]  # by part, then by level
TRIALS = 16
_DEVIATIONS, _MARGIN = 5, 1.02
_GROWTH = 1.25  # from one shape to the next larger
_MULTIPLE = 8


def capacities_from(trials: Sequence[Sequence[list[int]]], shape: Shape, by_hop: bool) -> Sizes:
    """Capacities that batches like some trial ones will rarely exceed, given their `ends`."""

    def capacity(sizes: Sequence[int], spare: int) -> int:
        likely = statistics.fmean(sizes) + _DEVIATIONS * statistics.pstdev(sizes)
        return _rounded(max(likely, *sizes) * _MARGIN + spare)

    totals, types, capacities = (*shape.num_nodes, *shape.num_edges), len(shape.num_nodes), []
    for part, all_ends in enumerate(zip(*trials, strict=True)):
        sizes = (map(operator.sub, ends, (0, *ends)) if by_hop else ends[-1:] for ends in all_ends)
        levels = zip(*sizes, strict=True)
        capacities.append([capacity(own, part < types) if totals[part] else 0 for own in levels])
    return capacities


def _rounded(size: float) -> int:
    return math.ceil(size / _MULTIPLE) * _MULTIPLE


class Padding:
    """The shapes that batches are padded to: the usual one, and larger ones for those that need."""

    def __init__(self, capacities: Sizes, inputs: int, shape: Shape, by_hop: bool) -> None:
        self.capacities, self.inputs, self._by_hop = capacities, inputs, by_hop
        self.levels = [len(limits) for limits in capacities]
        self._totals = (*shape.num_nodes, *shape.num_edges)
        self._spare = [int(size > 0) for size in shape.num_nodes] + [0] * len(shape.ends)
        self._usual = _accumulated(capacities)

    def fit(self, ends: Sequence[list[int]]) -> tuple[list[Extent], Sizes]:
        """A subgraph's extents in the smallest shape that holds it, and its levels' padded ends."""
        ends = ends if self._by_hop else [own[-1:] for own in ends]
        capacities, padded = self.capacities, self._usual
        while (extents := self._extents(ends, padded)) is None:
            capacities = [
                [_rounded(most * _GROWTH + _MULTIPLE) if total else 0 for most in limits]
                for limits, total in zip(capacities, self._totals, strict=True)
            ]
            padded = _accumulated(capacities)
        return extents, padded

    def rows(self, ends: Sequence[list[int]]) -> list[int]:
        """By part, the rows that a subgraph is padded to."""
        return [rows for rows, _ in self.fit(ends)[0]]

    def _extents(self, ends: Sequence[list[int]], padded: Sizes) -> list[Extent] | None:
        extents = []
        for own, limits, spare in zip(ends, padded, self._spare, strict=True):
            layout: Layout = ()
            unused = limit = 0
            for level, limit in enumerate(limits):
                if limit - own[level] < unused + spare:
                    return None
                unused = limit - own[level]
                layout += own[level], limit
            extents.append((limit, layout))
        return extents


def _accumulated(capacities: Sizes) -> Sizes:
    return [[*itertools.accumulate(limits)] for limits in capacities]
