"""The device memory that a workspace takes, found by running the plan on arrays that only count."""

import weakref
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from gpusample.backends.cuda import structs
from gpusample.backends.cuda.arrays import Arrays
from gpusample.backends.cuda.sampling import CudaSampling, count_columns
from gpusample.backends.cuda.tables import dense_tables
from gpusample.backends.protocol import Setup
from gpusample.core.capacity import Capacity
from gpusample.core.graph import Graph, Relation, Shape
from gpusample.core.plan import Plan, Step
from gpusample.core.seeds import Seeds

ROUNDING = 512  # torch's allocator, per array
_SORT_SCRATCH = 3  # times the keys' bytes, inside torch.sort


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
    """Notes the most that is alive at once. A step that reads its size back gets the estimate."""

    def __init__(self, setup: Setup) -> None:
        self.alive, self.peak = dict[int, int](), Usage(0, 0)
        self._estimates = {step.salt: bound.slots for step, bound in setup.capacity.steps}
        idle: Any = _Idle(setup.graph.shape.id_dtype, setup.graph.shape.offset_dtype)
        super().__init__(idle, 0, 0, 1, count_columns(setup), False)

    def usage(self) -> Usage:
        return Usage(sum(self.alive.values()), len(self.alive))

    def empty(self, width: int, dtype: torch.dtype) -> Tensor:
        array = _Uncreated()
        self.alive[id(array)] = width * dtype.itemsize
        weakref.finalize(array, self.alive.pop, id(array))
        self.peak = Usage(*map(max, self.peak, self.usage()))
        return cast("Tensor", array)

    def full(self, width: int, dtype: torch.dtype, value: int) -> Tensor:
        return self.empty(width, dtype)

    def sort(self, keys: Tensor, width: int) -> tuple[Tensor, Tensor]:
        ordered, order, _ = (self.empty(n * width, torch.int64) for n in (1, 1, _SORT_SCRATCH))
        return ordered, order

    def row_ends(self, draws: Tensor, width: int) -> Tensor:
        return self.empty(width, torch.int64)

    def read_slots(self, step: Step, row_ends: Tensor) -> int:
        return self._estimates[step.salt]


def measure(shape: Shape, plan: Plan, seeds: Seeds, size: int) -> tuple[Usage, Usage]:
    """For batches of `size` inputs: the peak while a group is sampled, and what it then holds."""
    absent = cast("Tensor", _Uncreated())
    relations = tuple(Relation(absent, absent, None, 1, most) for most in shape.max_degrees)
    setup = Setup(Graph(shape, relations), plan, seeds, Capacity.of(shape, plan, seeds, size))
    arrays, inputs = _CountedArrays(setup), structs.Inputs(absent, absent, None)
    sampling = CudaSampling(setup, arrays, dense_tables(setup), size, inputs)
    plan.run(sampling)
    _held = sampling.results()
    del sampling
    return arrays.peak, arrays.usage()
