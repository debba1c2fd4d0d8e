"""Where batches start: the inputs of a loader, and which of them make up each batch."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from gpusample.core.limits import MOST_ATTEMPTS

_PER_INPUT = "times", "earliest", "latest", "newest_negative", "positives"


def _converted(tensor: Tensor | None, convert: Callable[[Tensor], Tensor]) -> Tensor | None:
    return None if tensor is None else convert(tensor)


@dataclass(frozen=True, eq=False)
class NegativePool:
    """The nodes that negatives are drawn from: one row, laid out like a relation's."""

    size: int
    nodes: Tensor | None = None  # in order of time; None for 0, 1, 2, ...
    times: Tensor | None = None
    weights: Tensor | None = None

    def to(self, convert: Callable[[Tensor], Tensor]) -> "NegativePool":
        """Return a copy of the pool with each of its tensors converted."""
        tensors = self.nodes, self.times, self.weights
        return NegativePool(self.size, *(_converted(tensor, convert) for tensor in tensors))


@dataclass(frozen=True, eq=False)
class SeedList:
    """One node per input: the seed itself, or one end of a link."""

    node_type: int
    ids: Tensor | None  # int64; None if input i is node i
    pool: NegativePool | None = None  # if the inputs are followed by negatives in this list


class Arrangement(NamedTuple):
    """Some batches' positions, with the start and size of their range by seed list and batch."""

    positions: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray


@dataclass(frozen=True, eq=False)
class Seeds:
    """The inputs that batches start from.

    A batch goes through the seed lists in order, and takes from each its inputs' nodes and then its
    negatives. In a disjoint batch, a seed's place in that sequence is its `seed_index`.
    """

    count: int
    seed_lists: tuple[SeedList, ...]
    times: Tensor | None = None  # int64, whose low bytes are a time of `time_dtype`
    reports_times: bool = False  # whether a batch shows them
    input_ids: Tensor | None = None  # what a batch calls its inputs, if not their positions
    _: dataclasses.KW_ONLY
    time_dtype: torch.dtype = torch.int64
    # The keys of the first and last times that each input may sample, and of its newest negative.
    earliest: Tensor | None = None  # None for no limit
    latest: Tensor | None = None  # None if those are `times`
    newest_negative: Tensor | None = None  # None if those are the latest
    avoided: int | None = None  # the relation whose edges no negative link may be
    positives: Tensor | None = None  # nor these links: sorted, as target * sources + source
    labels: Tensor | None = None  # of links
    amount: float = 0  # negatives for each link
    triplets: bool = False
    ends: tuple[int, ...] = ()  # with several node types: the position after each one's last input

    size_argument: ClassVar[str] = "num_neighbors"  # beside batch_size, it makes a batch large

    @property
    def are_mixed(self) -> bool:
        """Whether the inputs are nodes of several types."""
        return bool(self.ends)

    @property
    def metadata_keys(self) -> tuple[str, ...]:
        """The fields of a batch that PyG's `SamplerOutput.metadata` lists."""
        return "input_id", "seed_time"

    def list_of(self, positions: np.ndarray) -> np.ndarray:
        """Return the number of the seed list of each position, for inputs of several node types."""
        return np.searchsorted(self.ends, positions, "right")

    def may_avoid(self, relation: int) -> bool:
        """Return whether true negatives may avoid a relation. A request may be for any type."""
        return True

    def fingerprint(self, num_relations: int) -> dict[str, object]:
        """Return the seeds' entries in a saved state."""
        return {
            "batch of walks": None,
            "neg_sampling": f"{'triplet' if self.triplets else 'binary'} {float(self.amount)}",
            "exclude_edges": str([0] * num_relations),
            "true_negatives": self.avoided is not None,
            "type of the inputs": str([seed_list.node_type for seed_list in self.seed_lists]),
        }

    @property
    def period(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """By input, the keys of its earliest edge, its latest edge and its newest negative."""
        latest = self.times if self.latest is None else self.latest
        newest_negative = latest if self.newest_negative is None else self.newest_negative
        return self.earliest, latest, newest_negative

    @property
    def redraws_negatives(self) -> bool:
        return self.avoided is not None or self.positives is not None

    def given_times(self) -> Tensor | None:
        """Return the times in their own dtype."""
        words = torch.int32 if self.time_dtype.itemsize == 4 else torch.int64
        return None if self.times is None else self.times.to(words).view(self.time_dtype)

    def per_input(self) -> list[Tensor]:
        """Return the distinct tensors that sampling reads and that have an entry for each input."""
        found = (
            *(getattr(self, name) for name in _PER_INPUT),
            *(seed_list.ids for seed_list in self.seed_lists),
        )
        return [*{id(tensor): tensor for tensor in found if tensor is not None}.values()]

    def negatives(self, inputs: int) -> int:
        """Return the number of negatives in a batch that has `inputs` inputs."""
        return 0

    def exclusion(self, relation: int) -> int:
        """Return the `Step.exclude` of a relation."""
        return 0

    def lengths(self, inputs: int) -> list[int]:
        """Return how many seeds each seed list has in a batch of `inputs` inputs."""
        return [
            inputs + (self.negatives(inputs) if seed_list.pool else 0)
            for seed_list in self.seed_lists
        ]

    def by_type(self, inputs: int, num_types: int) -> list[int]:
        """Return how many seeds each node type has in a batch of `inputs` inputs."""
        counts = [0] * num_types
        for seed_list, length in zip(self.seed_lists, self.lengths(inputs), strict=True):
            counts[seed_list.node_type] += length
        return counts

    def tensors(self) -> list[Tensor | None]:
        """Return the tensors from the user's inputs, in the order of a saved state's checksum."""
        pools = [seed_list.pool for seed_list in self.seed_lists if seed_list.pool]
        arrays = [array for pool in pools for array in (pool.nodes, pool.times, pool.weights)]
        return [self.times, *(seed_list.ids for seed_list in self.seed_lists), *arrays]

    def form(self) -> Hashable:
        """Return a key that is equal for seeds whose batches have the same fields."""
        return (
            self.reports_times,
            self.time_dtype,
            *[(seed_list.node_type, not seed_list.pool) for seed_list in self.seed_lists],
        )

    def arrange(self, positions: np.ndarray, bounds: Sequence[int]) -> Arrangement:
        """Return which positions each seed list takes in each batch that `bounds` cuts out."""
        cuts, copies = np.array(bounds, np.int64), (len(self.seed_lists), 1)
        return Arrangement(positions, np.tile(cuts[:-1], copies), np.tile(np.diff(cuts), copies))

    def with_inputs(self, convert: Callable[[Tensor], Tensor]) -> Self:
        """Return a copy of the seeds with each of the tensors of `per_input` converted."""
        new = {id(tensor): convert(tensor) for tensor in self.per_input()}
        seed_lists = tuple(
            SeedList(s.node_type, new.get(id(s.ids)), s.pool) for s in self.seed_lists
        )
        others: dict[str, Any] = {name: new.get(id(getattr(self, name))) for name in _PER_INPUT}
        return dataclasses.replace(self, seed_lists=seed_lists, **others)

    def with_pools(self, convert: Callable[[Tensor], Tensor]) -> Self:
        """Return a copy of the seeds with the tensors of each pool of negatives converted."""
        seed_lists = (
            SeedList(s.node_type, s.ids, s.pool.to(convert) if s.pool else None)
            for s in self.seed_lists
        )
        return dataclasses.replace(self, seed_lists=tuple(seed_lists))

    def to(self, device: torch.device, move: Callable[[Tensor, torch.device], Tensor]) -> Self:
        """Return a copy of the seeds with the tensors that sampling reads moved to a device."""

        def moved(tensor: Tensor) -> Tensor:
            return move(tensor, device)

        return self.with_inputs(moved).with_pools(moved)


class NodeSeeds(Seeds):
    """Inputs that are nodes of one type, which make one seed list."""


class MixedSeeds(Seeds):
    """Inputs that are nodes of several types, with a seed list for each type.

    All seed lists have the same `ids`, which hold one type's nodes after the other's. A list takes
    only those of a batch's inputs that are of its type, in the batch's order, so `lengths` are
    upper bounds.
    """

    def tensors(self) -> list[Tensor | None]:
        return [self.times, self.seed_lists[0].ids, torch.tensor(self.ends, device="cpu")]

    def arrange(self, positions: np.ndarray, bounds: Sequence[int]) -> Arrangement:
        positions = positions[: bounds[-1]]
        batches, num_lists = len(bounds) - 1, len(self.seed_lists)
        keys = np.repeat(np.arange(batches) * num_lists, np.diff(bounds)) + self.list_of(positions)
        sizes = np.bincount(keys, minlength=batches * num_lists)
        starts = sizes.cumsum() - sizes
        starts, sizes = starts.reshape(-1, num_lists).T, sizes.reshape(-1, num_lists).T
        return Arrangement(positions[keys.argsort(kind="stable")], starts, sizes)


@dataclass(frozen=True, eq=False)
class LinkSeeds(Seeds):
    """Inputs that are links, whose sources and targets make two seed lists.

    Negative j takes the time of input j mod P, where P is the number of inputs.
    """

    merged: bool = False  # the batch starts from the sorted distinct nodes of the list
    exclude: tuple[int, ...] = ()  # by relation, as in Step
    named_exclusions: tuple[int, ...] = ()  # before chains of mirrors add to them

    @property
    def metadata_keys(self) -> tuple[str, ...]:
        if self.triplets:
            return "input_id", "src_index", "dst_pos_index", "dst_neg_index", "seed_time"
        return "input_id", "edge_label_index", "edge_label", "edge_label_time"

    def may_avoid(self, relation: int) -> bool:
        return relation == self.avoided

    def fingerprint(self, num_relations: int) -> dict[str, object]:
        return super().fingerprint(num_relations) | {"exclude_edges": str([*self.named_exclusions])}

    def negatives(self, inputs: int) -> int:
        return math.ceil(inputs * self.amount)

    def exclusion(self, relation: int) -> int:
        return self.exclude[relation]

    def form(self) -> Hashable:
        redraws = self.avoided, self.redraws_negatives
        return super().form(), self.amount, self.triplets, self.exclude, redraws

    def input_of(self, negative: Any, inputs: int) -> Any:
        """Return the input whose source a triplet's negative has. seeds.cu computes the same."""
        return negative // int(self.amount) if self.merged else negative % inputs

    def out_of_attempts_error(self, negative: int, positions: np.ndarray) -> ValueError:
        """Return the error for a negative of a batch whose every attempt was an edge."""
        cause = "the graph has too few pairs of nodes that are not joined"
        if self.triplets and (sources := self.seed_lists[0].ids) is not None:
            node = int(sources[int(positions[self.input_of(negative, len(positions))])])
            cause = f"node {node} has too few non-neighbors"
        return ValueError(
            f"true_negatives drew {MOST_ATTEMPTS:,} edges or links in a row, so {cause}, "
            "among those that neg_sampling's weights and the times allow. Leave such links out of "
            "edge_label_index, or turn true_negatives off."
        )


@dataclass(frozen=True, eq=False)
class WalkSeeds(Seeds):
    """Inputs that each stand for some walks from random roots, in a graph of one relation.

    A batch starts from the sorted distinct nodes of its walks. The relation's rows are by source,
    as storage/indexes.py makes them, so a subgraph has its edges' ends the other way round.
    """

    roots: int = 1
    length: int = 0

    size_argument: ClassVar[str] = "walk_length"

    def fingerprint(self, num_relations: int) -> dict[str, object]:
        walks = f"{self.roots} of length {self.length}"
        return super().fingerprint(num_relations) | {"batch of walks": walks}

    def lengths(self, inputs: int) -> list[int]:
        return [inputs * self.roots * (self.length + 1)]


@dataclass(frozen=True, eq=False)
class BatchList:
    """Consecutive batches of an epoch. Batch i takes `positions[bounds[i]:bounds[i + 1]]`.

    A batch list may have its own seeds, which its positions then index in place of the engine's.
    Their ids, times and `input_ids` are int64 on the host, and are uploaded with the positions.
    They have no labels.
    """

    key: int
    first: int  # the number of batch 0 within its epoch
    positions: Tensor  # int64, on the host, checked
    bounds: list[int]
    seeds: Seeds | None = None

    @property
    def order(self) -> np.ndarray:
        """The positions, for NumPy."""
        return self.positions.numpy()

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def size(self, batch: int) -> int:
        """Return the number of inputs in one batch."""
        return self.bounds[batch + 1] - self.bounds[batch]


class BatchGroup(NamedTuple):
    """The batches [start, stop) of a `BatchList`, which are sampled together."""

    batch_list: BatchList
    start: int
    stop: int

    def largest(self) -> int:
        """Return the number of inputs in the group's largest batch."""
        return max(map(self.batch_list.size, range(self.start, self.stop)))
