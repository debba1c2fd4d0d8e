"""Where batches start: the inputs of a loader, and which of them make up each batch."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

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
    """The inputs that batches start from.

    A batch lists, side after side, its inputs' nodes and then its negatives. An entry's place in
    that list is its `owner` in disjoint batches.
    """

    count: int
    sides: tuple[Side, ...]
    times: Tensor | None = None
    reports_times: bool = False  # whether a batch shows them
    input_ids: Tensor | None = None  # what a batch calls its inputs, if not their positions

    def negatives(self, inputs: int) -> int:
        return 0

    def exclusion(self, relation: int) -> int:
        """The `Step.exclude` of a relation."""
        return 0

    def lengths(self, inputs: int) -> list[int]:
        """How many entries each side lists."""
        return [inputs + (self.negatives(inputs) if side.pool else 0) for side in self.sides]

    def by_type(self, inputs: int, num_types: int) -> list[int]:
        counts = [0] * num_types
        for side, length in zip(self.sides, self.lengths(inputs), strict=True):
            counts[side.node_type] += length
        return counts

    def tensors(self) -> list[Tensor | None]:
        """Those that sampling reads. A saved state has their checksum, in this order."""
        pools = [side.pool for side in self.sides if side.pool]
        arrays = [array for pool in pools for array in (pool.nodes, pool.times, pool.weights)]
        return [self.times, *(side.ids for side in self.sides), *arrays]

    def to(self, device: torch.device, move: Callable[[Tensor, torch.device], Tensor]) -> Self:
        """With the tensors that sampling reads on a device."""

        def moved(*tensors: Tensor | None) -> list[Tensor | None]:
            return [None if tensor is None else move(tensor, device) for tensor in tensors]

        sides = []
        for side in self.sides:
            pool = side.pool
            pool = pool and Pool(pool.size, *moved(pool.nodes, pool.times, pool.weights))
            sides.append(Side(side.node_type, moved(side.ids)[0], pool))
        return dataclasses.replace(self, sides=tuple(sides), times=moved(self.times)[0])


class NodeSeeds(Seeds):
    """Inputs that are nodes, which make the one side."""


@dataclass(frozen=True, eq=False)
class LinkSeeds(Seeds):
    """Inputs that are links, whose sources and targets make the two sides.

    Negative j belongs to input j mod P, where P is the number of inputs, and takes its time.
    """

    labels: Tensor | None = None
    amount: float = 0  # negatives per input
    triplets: bool = False
    merged: bool = False  # the batch starts from the sorted distinct nodes of the list
    exclude: tuple[int, ...] = ()  # by relation, as in Step

    def negatives(self, inputs: int) -> int:
        return math.ceil(inputs * self.amount)

    def exclusion(self, relation: int) -> int:
        return self.exclude[relation]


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
