"""Upper bounds on the size of one batch, worked out without looking at it."""

from typing import NamedTuple

from gpusample.core import tuning
from gpusample.core.graph import Shape
from gpusample.core.limits import LARGEST_BATCH
from gpusample.core.plan import Draw, Mirror, Plan, Step
from gpusample.core.seeds import Seeds

_DEGREE_SKEW = 4  # sampling favours nodes of high degree


class Bound(NamedTuple):
    """Room for one step. A slot is the place of one edge that the step may draw."""

    rows: int
    per_row: int
    stride: int  # slots per row; 0 if rows are packed end to end
    slots: int
    loose: bool  # too large to allocate: the true size has to be read


def check_batch_size(count: int) -> None:
    if count > LARGEST_BATCH:
        raise OverflowError(
            f"a batch would hold {count:,} nodes or edges, and the limit is {LARGEST_BATCH:,}: "
            "lower batch_size or num_neighbors"
        )


class Capacity:
    """Bounds on the nodes and edges of a batch, which a plan runs on as it does on the real ones.

    Where a bound is loose it goes on with an estimate, and `bounded` becomes false.
    """

    def __init__(self, shape: Shape, plan: Plan, seeds: list[int]) -> None:
        self._shape, self._plan = shape, plan
        self.seeds, self.nodes = sum(seeds), list(seeds)
        self.edges = [0] * len(shape.ends)
        self.steps: list[tuple[Step, Bound]] = []
        self.bounded = True
        self._found = list(seeds)
        self._frontier = [0] * len(seeds)
        self._hop = -1
        copies = sum(seeds) if plan.disjoint else 1
        self._most = [size * copies + own for size, own in zip(shape.num_nodes, seeds, strict=True)]
        self._repeats = list(seeds)  # seeds may repeat, and each one is expanded

    @classmethod
    def of(cls, shape: Shape, plan: Plan, seeds: Seeds, inputs: int) -> "Capacity":
        """That of a whole batch with so many inputs."""
        plan.run(capacity := cls(shape, plan, seeds.by_type(inputs, len(shape.num_nodes))))
        return capacity

    def bound(self, step: Step) -> Bound:
        closed = step.draw is Draw.CLOSED
        rows = self.nodes[step.target] if closed else self._frontier[step.target]
        degree = self._shape.max_degrees[step.relation]
        redraws = self._plan.replace and step.fanout >= 0 and degree > 0
        per_row = (
            step.fanout if redraws else degree if step.fanout < 0 else min(step.fanout, degree)
        )
        slots = rows * per_row
        exact = self._plan.exact and slots > 0
        if per_row <= tuning.SHORT_ROW and slots <= tuning.SHORT_ROW_SLOTS and not exact:
            return Bound(rows, per_row, per_row, slots, False)
        if not (redraws or self._plan.disjoint):
            repeats = self._repeats[step.target] if closed or self._hop == 0 else 0
            slots = min(slots, self._shape.num_edges[step.relation] + repeats * per_row)
        return Bound(rows, per_row, 0, slots, exact or slots > tuning.LONG_ROW_SLOTS)

    def add(self, step: Step, slots: int) -> None:
        self.edges[step.relation] += slots
        if step.draw is not Draw.CLOSED:
            most = self._most[step.source]
            self.nodes[step.source] = min(self.nodes[step.source] + slots, most)
            self._found[step.source] = min(self._found[step.source] + slots, most)

    def freeze(self) -> None:
        self._frontier, self._found = self._found, [0] * len(self._found)
        self._hop += 1

    def expand(self, step: Step) -> None:
        bound = self.bound(step)
        if bound.loose:
            self.bounded = False
            if step.fanout < 0 or not self._plan.replace:
                mean = self._shape.num_edges[step.relation] / max(
                    self._shape.num_nodes[step.target], 1
                )
                likely = int(bound.rows * mean * _DEGREE_SKEW) + 1
                bound = bound._replace(slots=min(bound.slots, likely))
        self.steps.append((step, bound))
        self.add(step, bound.slots)

    def drop_edges(self) -> None:
        self.edges = [0] * len(self.edges)

    def mirror(self, mirror: Mirror) -> None:
        total = self.edges[mirror.relation] + self.edges[mirror.partner]
        self.edges[mirror.relation] = total
        if mirror.mutual:
            self.edges[mirror.partner] = total


def is_dense(num_nodes: int, batch_nodes: int, disjoint: bool) -> bool:
    """Whether a node table is an array over all nodes, as opposed to a hash table."""
    limit = max(tuning.DENSE_TABLE_NODES, tuning.DENSE_TABLE_RATIO * batch_nodes)
    return not disjoint and num_nodes <= limit


def hash_size(keys: int) -> int:
    """A power of two that `keys` fill to two thirds at most."""
    return 1 << (keys + keys // 2 + 1).bit_length()
