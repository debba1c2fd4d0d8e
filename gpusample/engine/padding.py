"""Fixed shapes: a capacity for each level of each node type and relation.

A level is the seeds, or what one hop adds. Each level of nodes keeps at least one padding node,
for the padding edges of its hop to end on.
"""

import math
import operator
import statistics
from collections.abc import Sequence
from typing import cast

from gpusample.backends.protocol import MOST_LEVELS, Layout
from gpusample.core.graph import Shape
from gpusample.core.plan import Plan
from gpusample.core.subgraph import Subgraph
from gpusample.engine.writer import Extent

Sizes = list[list[int]]  # by node type and then relation, and by level
TRIALS = 16
_DEVIATIONS, _MARGIN = 5, 1.02
_GROWTH = 1.25  # from one shape to the next larger
_MULTIPLE = 8


def count_levels(plan: Plan) -> tuple[int, int]:
    """Of nodes and of edges."""
    if len(plan.hops) >= MOST_LEVELS:
        raise ValueError(f"pad takes at most {MOST_LEVELS - 1} hops, not {len(plan.hops)}")
    return (len(plan.hops) + 1, len(plan.hops)) if plan.keeps_hops else (1, 1)


def _level_ends(subgraph: Subgraph, plan: Plan) -> Sizes:
    ends = [nodes.ends if plan.keeps_hops else nodes.ends[-1:] for nodes in subgraph.nodes]
    return ends + [edges.ends for edges in subgraph.edges]


def level_sizes(subgraph: Subgraph, plan: Plan) -> Sizes:
    return [[*map(operator.sub, ends, (0, *ends))] for ends in _level_ends(subgraph, plan)]


def capacities_from(trials: Sequence[Sizes], shape: Shape) -> Sizes:
    """Capacities that batches like the trial ones will rarely exceed."""

    def capacity(sizes: Sequence[int], spare: int) -> int:
        likely = statistics.fmean(sizes) + _DEVIATIONS * statistics.pstdev(sizes)
        return _rounded(max(likely, *sizes) * _MARGIN + spare)

    totals, types = (*shape.num_nodes, *shape.num_edges), len(shape.num_nodes)
    return [
        [
            capacity(sizes, part < types) if totals[part] else 0
            for sizes in zip(*levels, strict=True)
        ]
        for part, levels in enumerate(zip(*trials, strict=True))
    ]


def _rounded(size: float) -> int:
    return math.ceil(size / _MULTIPLE) * _MULTIPLE


class Padding:
    def __init__(self, capacities: Sizes, inputs: int, shape: Shape, plan: Plan) -> None:
        self.capacities, self._inputs, self._plan = capacities, inputs, plan
        self._types = len(shape.num_nodes)
        self._totals = (*shape.num_nodes, *shape.num_edges)
        self._spare = [int(size > 0) for size in shape.num_nodes] + [0] * len(shape.ends)

    def extents(self, subgraph: Subgraph) -> tuple[list[Extent], list[Extent], int]:
        """Of nodes and edges, in the smallest shape that holds them, and the room for inputs."""
        ends, capacities = _level_ends(subgraph, self._plan), self.capacities
        while None in (extents := [*map(_fitted, ends, capacities, self._spare)]):
            capacities = [
                [_rounded(most * _GROWTH + _MULTIPLE) if total else 0 for most in limits]
                for limits, total in zip(capacities, self._totals, strict=True)
            ]
        found = cast("list[Extent]", extents)
        return found[: self._types], found[self._types :], max(self._inputs, subgraph.size)


def _fitted(ends: list[int], capacities: list[int], spare: int) -> Extent | None:
    layout: Layout = ()
    real = padded = 0
    for level, end in enumerate(ends):
        if end - real + spare > capacities[level]:
            return None
        real, padded = end, padded + capacities[level]
        layout += real, padded
    return Extent(padded, layout)
