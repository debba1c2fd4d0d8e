"""The device memory that a workspace takes, found by running the plan on arrays that only count."""

import weakref
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from gpusample.backends.cuda import structs
from gpusample.backends.cuda.arrays import Arrays
from gpusample.backends.cuda.sampling import CudaExpander, count_columns
from gpusample.backends.cuda.tables import dense_tables
from gpusample.backends.gpus import ROUNDING
from gpusample.backends.protocol import Setup
from gpusample.core.capacity import Capacity, SlotCounts
from gpusample.core.graph import Graph, Relation, Shape
from gpusample.core.plan import Plan
from gpusample.core.room import Room
from gpusample.core.seeds import Seeds

# Times the keys' bytes. torch sorts a group's rows as one, with two arrays of (row, place), the
# sorted keys, and CUB's second buffers for both.
_SORT_SCRATCH = 5


class Usage(NamedTuple):
    """Some arrays: the bytes of one batch's share of them, and how many they are."""

    share: int
    arrays: int

    def of_group(self, batches: int) -> int:
        return batches * self.share + ROUNDING * self.arrays


class _Uncreated:
    """Stands in for an array of one batch."""

    is_cpu = False

    def __len__(self) -> int:
        return 1

    def fill_(self, value: int) -> None:
        return None


class _Idle(NamedTuple):
    """Stands in for a launcher."""

    id_dtype: torch.dtype
    offset_dtype: torch.dtype

    def pack(self, value: object) -> None:
        return None

    def launch(self, *arguments: object) -> None:
        return None

    def over(self, *arguments: object) -> None:
        return None


class _CountedArrays(Arrays):
    """Arrays that only note the most bytes that are alive at once."""

    def __init__(self, setup: Setup) -> None:
        self.bytes = self.count = 0
        self.peak = Usage(0, 0)
        idle: Any = _Idle(setup.graph.shape.id_dtype, setup.graph.shape.offset_dtype)
        super().__init__(idle, 0, 0, 1, count_columns(setup))

    def empty(self, width: int, dtype: torch.dtype) -> Tensor:
        array, size = _Uncreated(), width * dtype.itemsize
        self._add(size, 1)
        weakref.finalize(array, self._add, -size, -1)
        return cast("Tensor", array)

    def _add(self, size: int, count: int) -> None:
        self.bytes, self.count = self.bytes + size, self.count + count
        self.peak = Usage(max(self.peak.share, self.bytes), max(self.peak.arrays, self.count))

    def full(self, width: int, dtype: torch.dtype, value: int) -> Tensor:
        return self.empty(width, dtype)

    def sort(self, keys: Tensor, width: int) -> tuple[Tensor, Tensor]:
        ordered, order, _ = (self.empty(n * width, torch.int64) for n in (1, 1, _SORT_SCRATCH))
        return ordered, order

    def running_total(self, counts: Tensor, width: int) -> Tensor:
        return self.empty(width, torch.int64)


def measure(
    shape: Shape, plan: Plan, seeds: Seeds, size: int, limits: SlotCounts
) -> tuple[Usage, Usage]:
    """For batches of `size` inputs: the peak while a group is sampled, and what it then holds."""
    absent = cast("Tensor", _Uncreated())
    relations = tuple(Relation(absent, absent, None, 1, most) for most in shape.max_degrees)
    capacity = Capacity.of(shape, plan, seeds, size, limits)
    setup = Setup(Graph(shape, relations), plan, seeds, capacity, Room(limits))
    arrays, inputs = (
        _CountedArrays(setup),
        [structs.Inputs(absent, absent, None)] * len(seeds.sides),
    )
    expander = CudaExpander(setup, capacity, arrays, dense_tables(setup), size, inputs)
    plan.run(expander)
    _held = expander.results()
    del expander
    return arrays.peak, Usage(arrays.bytes, arrays.count)
