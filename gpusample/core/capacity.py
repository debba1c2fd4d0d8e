"""How large a batch can be, and how large the buffers are that a GPU samples it into.

A slot is the place for one edge that a step may draw.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from gpusample.core import tuning
from gpusample.core.graph import Shape
from gpusample.core.limits import LARGEST_BATCH
from gpusample.core.plan import Draw, Mirror, Plan, Step
from gpusample.core.seeds import Seeds

SlotCounts = Mapping[int, int]  # a number of slots for some steps, by their RNG streams
_BATCHES_PER_REDRAW = 16  # if batches are drawn again more often, groups shrink to prevent it


class Bound(NamedTuple):
    """The slots that one step has for a batch."""

    rows: int
    stride: int  # slots per row; 0 if rows are packed end to end
    slots: int


def check_batch_size(count: int) -> None:
    """Check that so many nodes or edges fit one batch, whose local ids are 32-bit."""
    if count > LARGEST_BATCH:
        raise OverflowError(
            f"a batch would hold {count:,} nodes or edges, and the limit is {LARGEST_BATCH:,}: "
            "lower batch_size or num_neighbors"
        )


class Capacity:
    """Upper bounds on the nodes and edges of a batch. `Plan.run` expands them as it does a batch.

    A step gets the slots that it could possibly fill, or fewer if `max_edges` says so. If it has no
    entry in `max_edges` and its bound is too large to allocate, it gets no slots, and `loose`
    becomes true.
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
        """Return the capacity of a whole batch that has `inputs` inputs."""
        capacity = cls(shape, plan, seeds.by_type(inputs, len(shape.num_nodes)), max_edges)
        plan.run(capacity)
        return capacity

    def freeze(self) -> None:
        self._frontier = self.nodes.copy() if self._plan.blocks else self._found
        self._found = [0] * len(self._found)
        self._hop += 1

    def expand(self, step: Step) -> None:
        bound = self._bound(step)
        self.steps.append((step, bound))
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
        if redraws:
            per_row = step.fanout
        elif step.fanout < 0:
            per_row = degree
        else:
            per_row = min(step.fanout, degree)
        slots, short = rows * per_row, 0 <= step.fanout <= tuning.SHORT_ROW
        if not (short or redraws or plan.disjoint):  # no edge twice, unless a seed is repeated
            has_seeds = induced or plan.blocks or self._hop == 0
            repeats = self.seeds[step.target] if has_seeds else 0
            slots = min(slots, self._shape.num_edges[step.relation] + repeats * per_row)
        if (limit := self._max_edges.get(step.rng_stream)) is None:
            limit = tuning.SHORT_ROW_SLOTS if short else tuning.LONG_ROW_SLOTS
            if slots > limit:
                self.loose, limit = True, 0
        slots = min(slots, limit)
        strided = per_row <= tuning.SHORT_ROW and rows * per_row <= slots
        if induced and plan.disjoint:
            strided = False
        return Bound(rows, per_row if strided else 0, slots)

    def drop_edges(self) -> None:
        self.edges = [0] * len(self.edges)

    def mirror(self, mirror: Mirror) -> None:
        total = self.edges[mirror.relation] + self.edges[mirror.partner]
        self.edges[mirror.relation] = total
        if mirror.mutual:
            self.edges[mirror.partner] = total


def with_margin(needs: SlotCounts) -> SlotCounts:
    """Return slot counts that suffice for nearly all batches like those that had these needs."""
    margin, spare = tuning.BUFFER_MARGIN, tuning.BUFFER_SPARE
    return {rng_stream: int(need * margin) + spare for rng_stream, need in needs.items()}


def larger(slots: SlotCounts, needs: SlotCounts) -> SlotCounts:
    """Return the larger of two slot counts, for each step that has either."""
    return {
        **slots,
        **{rng_stream: max(need, slots.get(rng_stream, 0)) for rng_stream, need in needs.items()},
    }


class BufferSizes:
    """The limits on each step's slots, and the number of batches that are sampled together.

    A batch that needs more slots is noticed and drawn again, so neither size changes any batch.
    """

    def __init__(
        self,
        max_edges: SlotCounts,
        group_size: int = 1,
        fits: Callable[[SlotCounts, int], bool] = lambda max_edges, group_size: False,
        tight: bool = False,
    ) -> None:
        """Start from the given sizes.

        `fits` says whether the memory plan allows some limits with some group size. With `tight`,
        limits grow to just what a batch needs, with no margin.
        """
        self.max_edges, self.group_size = max_edges, group_size
        self._fits, self._tight = fits, tight
        self.batches = self.redraws = 0
        self.has_shrunk = False

    def grow(self, needs: SlotCounts) -> SlotCounts:
        """Record a batch that needs more slots, and return the limits for all later batches.

        A rare large batch changes nothing if buffers of its size would require smaller groups.
        """
        if larger(self.max_edges, needs) == self.max_edges:  # sampled before the limits grew
            return self.max_edges
        self.redraws += 1
        max_edges = larger(self.max_edges, needs if self._tight else with_margin(needs))
        often = self.redraws > _BATCHES_PER_REDRAW + self.batches // _BATCHES_PER_REDRAW
        size = self.group_size
        while size and not self._fits(max_edges, size):
            size = size // 2 if often else 0
        if size:
            if often:
                self.batches = self.redraws = 0
            self.max_edges, self.group_size = max_edges, size
        return self.max_edges

    def shrink(self, rng_streams: list[int]) -> bool:
        """Use less memory, and return whether that was possible.

        This halves the group size. Once that is 1, the steps with these RNG streams get only the
        slots that they prove to need.
        """
        self.has_shrunk = True
        if self.group_size > 1:
            self.group_size //= 2
        elif not self._tight:
            self.max_edges, self._tight = dict.fromkeys(rng_streams, 0), True
        else:
            return False
        return True


def is_dense(num_nodes: int, batch_nodes: int, disjoint: bool) -> bool:
    """Return whether a node table is an array over all nodes, as opposed to a hash table."""
    limit = max(tuning.DENSE_TABLE_NODES, tuning.DENSE_TABLE_RATIO * batch_nodes)
    return not disjoint and num_nodes <= limit


def hash_size(keys: int) -> int:
    """Return the cells of a hash table: a power of two that `keys` fill to two thirds at most."""
    return 1 << (keys + keys // 2 + 1).bit_length()
