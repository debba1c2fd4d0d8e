"""Fixed shapes: a capacity for each level of each node type and relation.

A level is the seeds, or what one hop adds. Each level of nodes keeps at least one padding node,
for the padding edges of its hop to end on.
"""

import itertools
import math
import statistics
from collections.abc import Sequence

from gpusample.backends.protocol import MOST_LEVELS
from gpusample.core.graph import Shape
from gpusample.core.plan import Plan
from gpusample.core.subgraph import Subgraph
from gpusample.pipeline.writer import Extent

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


def level_sizes(subgraph: Subgraph, plan: Plan) -> Sizes:
    ends = [nodes.ends if plan.keeps_hops else nodes.ends[-1:] for nodes in subgraph.nodes]
    ends += [edges.ends for edges in subgraph.edges]
    return [[end - begin for begin, end in itertools.pairwise([0, *part])] for part in ends]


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
        sizes = level_sizes(subgraph, self._plan)
        capacities = self.capacities
        while not all(
            size + spare <= most
            for part, limits, spare in zip(sizes, capacities, self._spare, strict=True)
            for size, most in zip(part, limits, strict=True)
        ):
            capacities = [
                [_rounded(most * _GROWTH + _MULTIPLE) if total else 0 for most in limits]
                for limits, total in zip(capacities, self._totals, strict=True)
            ]
        extents = [
            Extent(
                sum(limits),
                tuple(
                    itertools.chain(*zip(*map(itertools.accumulate, (part, limits)), strict=True))
                ),
            )
            for part, limits in zip(sizes, capacities, strict=True)
        ]
        return extents[: self._types], extents[self._types :], max(self._inputs, subgraph.size)
