"""Where batches start: the inputs of a loader, and which of them make up each batch."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Pool:
    """The nodes that negatives are drawn from: one row, laid out like a relation's."""

    size: int
    nodes: Tensor | None = None  # in order of time; None for 0, 1, 2, ...
    times: Tensor | None = None
    weights: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Side:
    """One node per input: the seed itself, or one end of a link."""

    node_type: int
    ids: Tensor | None  # int64; None if input i is node i
    pool: Pool | None = None  # if the inputs are followed by negatives on this side


@dataclass(frozen=True, eq=False)
class Seeds:
    """A batch lists, side after side, its inputs' nodes and then its negatives.

    An entry's place in that list is its `owner` in disjoint batches. Negative j belongs to input
    j mod P, where P is the number of inputs, and takes its time.
    """

    count: int
    sides: tuple[Side, ...]
    times: Tensor | None = None
    amount: float = 0  # negatives per input
    triplets: bool = False
    merged: bool = False  # the batch starts from the sorted distinct nodes of the list
    excluded: bool = False  # whether any step needs the set of the batch's links

    def negatives(self, inputs: int) -> int:
        return math.ceil(inputs * self.amount)

    def lengths(self, inputs: int) -> list[int]:
        """How many entries each side lists."""
        return [inputs + (self.negatives(inputs) if side.pool else 0) for side in self.sides]

    def by_type(self, inputs: int, num_types: int) -> list[int]:
        counts = [0] * num_types
        for side, length in zip(self.sides, self.lengths(inputs), strict=True):
            counts[side.node_type] += length
        return counts

    def tensors(self) -> list[Tensor | None]:
        pools = [side.pool for side in self.sides if side.pool]
        arrays = [array for pool in pools for array in (pool.nodes, pool.times, pool.weights)]
        return [self.times, *(side.ids for side in self.sides), *arrays]

    def to(self, device: torch.device) -> "Seeds":
        def moved(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(moved, value))
            if isinstance(value, Seeds | Side | Pool):
                return type(value)(**{name: moved(item) for name, item in vars(value).items()})
            return value.to(device) if isinstance(value, Tensor) else value

        return moved(self)


@dataclass(frozen=True, eq=False)
class Run:
    """Consecutive batches of an epoch. Batch i takes `positions[bounds[i]:bounds[i + 1]]`."""

    key: int
    first: int  # the number of batch 0 within its epoch
    positions: Tensor  # int64, on the host, checked
    bounds: list[int]

    @functools.cached_property
    def order(self) -> np.ndarray:
        """The positions, for NumPy."""
        return self.positions.numpy()

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def size(self, batch: int) -> int:
        return self.bounds[batch + 1] - self.bounds[batch]


class Group(NamedTuple):
    """The batches of a run that are sampled together."""

    run: Run
    start: int
    stop: int

    def largest(self) -> int:
        """The most inputs in any of them."""
        return max(map(self.run.size, range(self.start, self.stop)))
