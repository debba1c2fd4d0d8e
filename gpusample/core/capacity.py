"""The most that one batch can hold, and the buffer sizes that a GPU samples with."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from gpusample.core import tuning
from gpusample.core.graph import Shape
from gpusample.core.limits import LARGEST_BATCH
from gpusample.core.plan import Draw, Mirror, Plan, Step
from gpusample.core.seeds import Seeds

SlotCounts = Mapping[int, int]  # a number of slots for some steps, by their salts
_TOLERATED = 16  # one batch in so many may be drawn again before groups shrink to prevent it


class Bound(NamedTuple):
    """The slots that one step has for a batch."""

    rows: int
    stride: int  # slots per row; 0 if rows are packed end to end
    slots: int


def check_batch_size(count: int) -> None:
    if count > LARGEST_BATCH:
        raise OverflowError(
            f"a batch would hold {count:,} nodes or edges, and the limit is {LARGEST_BATCH:,}: "
            "lower batch_size or num_neighbors"
        )


class Capacity:
    """Bounds on the nodes and edges of a batch, which `Plan.run` expands as it does a batch.

    A step gets the slots that it could possibly fill, or fewer if `max_edges` says so. Those are few
    enough to allocate, or else the step gets none, and `loose` becomes true.
    """

    def __init__(self, shape: Shape, plan: Plan, seeds: list[int], max_edges: SlotCounts) -> None:
        self._shape, self._plan, self._max_edges = shape, plan, max_edges
        self.seeds, self.nodes = list(seeds), list(seeds)  # by node type
        self.edges = [0] * len(shape.ends)
        self.steps: list[tuple[Step, Bound]] = []
        self.loose = False
        self._found = list(seeds)
        self._frontier = [0] * len(seeds)
        self._hop = -1
        copies = sum(seeds) if plan.disjoint else 1
        self._most = [size * copies + own for size, own in zip(shape.num_nodes, seeds, strict=True)]

    @classmethod
    def of(
        cls, shape: Shape, plan: Plan, seeds: Seeds, inputs: int, max_edges: SlotCounts
    ) -> "Capacity":
        """That of a whole batch with so many inputs."""
        plan.run(
            capacity := cls(shape, plan, seeds.by_type(inputs, len(shape.num_nodes)), max_edges)
        )
        return capacity

    def freeze(self) -> None:
        self._frontier, self._found = self._found, [0] * len(self._found)
        self._hop += 1

    def expand(self, step: Step) -> None:
        self.steps.append((step, bound := self._bound(step)))
        self.edges[step.relation] += bound.slots
        if step.draw is not Draw.INDUCED:
            most = self._most[step.source]
            self.nodes[step.source] = min(self.nodes[step.source] + bound.slots, most)
            self._found[step.source] = min(self._found[step.source] + bound.slots, most)

    def _bound(self, step: Step) -> Bound:
        plan, induced = self._plan, step.draw is Draw.INDUCED
        rows = (self.nodes if induced else self._frontier)[step.target]
        degree = self._shape.max_degrees[step.relation]
        redraws = plan.replace and step.fanout >= 0 and degree > 0
        per_row = (
            step.fanout if redraws else degree if step.fanout < 0 else min(step.fanout, degree)
        )
        slots, short = rows * per_row, 0 <= step.fanout <= tuning.SHORT_ROW
        if not (short or redraws or plan.disjoint):  # no edge twice, unless a seed is repeated
            repeats = self.seeds[step.target] if induced or self._hop == 0 else 0
            slots = min(slots, self._shape.num_edges[step.relation] + repeats * per_row)
        if (limit := self._max_edges.get(step.rng_stream)) is None:
            limit = tuning.SHORT_ROW_SLOTS if short else tuning.LONG_ROW_SLOTS
            if slots > limit:
                self.loose, limit = True, 0
        strided = per_row <= tuning.SHORT_ROW and rows * per_row <= min(slots, limit)
        return Bound(
            rows, per_row * (strided and not (induced and plan.disjoint)), min(slots, limit)
        )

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


def with_margin(needs: SlotCounts) -> SlotCounts:
    """Enough for nearly all batches like those that had these needs."""
    margin, spare = tuning.BUFFER_MARGIN, tuning.BUFFER_SPARE
    return {rng_stream: int(need * margin) + spare for rng_stream, need in needs.items()}


def larger(slots: SlotCounts, needs: SlotCounts) -> SlotCounts:
    return {
        **slots,
        **{rng_stream: max(need, slots.get(rng_stream, 0)) for rng_stream, need in needs.items()},
    }


class BufferSizes:
    """The limits on each step's slots, and the number of batches that are sampled together.

    A batch that needs more is noticed and drawn again, so neither changes any batch.
    """

    def __init__(
        self,
        max_edges: SlotCounts,
        group_size: int = 1,
        fits: Callable[[SlotCounts, int], bool] = lambda max_edges, group_size: False,
        tight: bool = False,
    ) -> None:
        """`fits` says whether the memory plan allows some room. A `tight` one has no margin."""
        self.max_edges, self.group_size, self._fits, self._tight = (
            max_edges,
            group_size,
            fits,
            tight,
        )
        self.batches = self.redraws = 0
        self.has_shrunk = False

    def grow(self, needs: SlotCounts) -> SlotCounts:
        """Takes note of a batch that needs more, and returns the limits for all from now on.

        A rare giant changes nothing if making room for its like would take smaller groups.
        """
        if larger(self.max_edges, needs) == self.max_edges:  # it was sampled before the room grew
            return self.max_edges
        self.redraws += 1
        max_edges = larger(self.max_edges, needs if self._tight else with_margin(needs))
        often = self.redraws > _TOLERATED + self.batches // _TOLERATED
        size = self.group_size
        while size and not self._fits(max_edges, size):
            size = size // 2 if often else 0
        if size:
            self.batches, self.redraws = (0, 0) if often else (self.batches, self.redraws)
            self.max_edges, self.group_size = max_edges, size
        return self.max_edges

    def shrink(self, rng_streams: list[int]) -> bool:
        """Halves the groups, or at last gives steps only what they prove to need, if it can."""
        self.has_shrunk = True
        if self.group_size > 1:
            self.group_size //= 2
        elif not self._tight:
            self.max_edges, self._tight = dict.fromkeys(rng_streams, 0), True
        else:
            return False
        return True
