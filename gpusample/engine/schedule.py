"""Which inputs make up each batch of an epoch: shuffling, samplers, shards and resuming."""

import itertools
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from gpusample.core.graph import CPU
from gpusample.core.random import derive
from gpusample.core.seeds import BatchList, Seeds

_BATCHES_PER_LIST = 64
# Branches below a loader's seed.
_EPOCHS, _SHUFFLES, _CALLS, _CALIBRATION = range(4)
_LONGEST_LISTED = 2**27  # a longer sampler is treated as endless
# Torch's samplers, with the attributes that decide what they give. Weights may well change.
_SAMPLER_OPTIONS: dict[type[Iterable[object]], tuple[str, ...]] = {
    BatchSampler: ("batch_size", "drop_last"),
    DistributedSampler: ("shuffle", "seed", "drop_last", "dataset"),
    RandomSampler: ("replacement", "num_samples", "data_source"),
    SequentialSampler: ("data_source",),
    SubsetRandomSampler: ("indices",),
    WeightedRandomSampler: ("replacement", "num_samples"),
}


@dataclass(eq=False)
class Epoch:
    """One pass over a loader's inputs, and how far it has got."""

    number: int
    key: int
    source: Iterator[BatchList]
    length: int | None  # in batches
    recipe: dict[str, Any] | None  # what else is needed to make it again; None if nothing will do
    batch: int = 0  # the next one to be yielded
    batch_lists: deque[BatchList] = field(default_factory=deque)  # read so far; `source` has more

    def remaining(self) -> Iterator[tuple[BatchList, int]]:
        """Yield each `BatchList` with batches still to come, and the index of the first of them."""
        start = self.batch
        for batch_list in list(self.batch_lists):
            yield batch_list, max(start - batch_list.first, 0)
        for batch_list in self.source:
            while (
                self.batch_lists
                and self.batch_lists[0].first + len(self.batch_lists[0]) <= self.batch
            ):
                self.batch_lists.popleft()
            self.batch_lists.append(batch_list)
            yield batch_list, max(start - batch_list.first, 0)

    def current_batch_list(self) -> BatchList:
        """Return the `BatchList` of the next batch, once `remaining` has yielded it."""
        return next(
            batch_list
            for batch_list in self.batch_lists
            if self.batch < batch_list.first + len(batch_list)
        )

    def check_end(self) -> None:
        """Raise the error that stopped the sampler here, if one did. The epoch can then go on."""
        if isinstance(self.source, _SamplerStream):
            self.source.raise_error()


@dataclass(frozen=True, eq=False)
class Schedule:
    """The order of a loader's inputs in each epoch, and how they are cut into batches."""

    count: int  # inputs
    batch_size: int | None  # None with a batch sampler
    shuffle: bool = False
    drop_last: bool = False
    sampler: Iterable[object] | None = None  # the user's sampler or batch sampler
    generator: torch.Generator | None = None
    seed: int | None = None
    shard: tuple[int, int] | None = None  # rank and world size

    @property
    def usual_size(self) -> int | None:
        """The batch size, or a batch sampler's if it tells."""
        return self.batch_size or getattr(self.sampler, "batch_size", None)

    def __len__(self) -> int:
        size = self._share() if self.sampler is None else len(self.sampler)  # type: ignore[arg-type]
        if self.batch_size is None:
            return size
        return size // self.batch_size if self.drop_last else -(-size // self.batch_size)

    def _share(self) -> int:
        return -(-self.count // self.shard[1]) if self.shard else self.count

    def repeats(self, batch: int, size: int) -> int:
        """Return how many inputs at the end of a sharded batch only even out the ranks."""
        assert self.shard and self.batch_size
        own = len(range(self.shard[0], self.count, self.shard[1]))
        return max(0, batch * self.batch_size + size - own)

    @property
    def samplers(self) -> list[Any]:
        """The user's sampler, and the one inside it if it is a batch sampler."""
        found = self.sampler, getattr(self.sampler, "sampler", None)
        return [sampler for sampler in found if sampler is not None]

    @property
    def rank(self) -> int:
        ranks = (getattr(sampler, "rank", None) for sampler in self.samplers)
        return self.shard[0] if self.shard else next((r for r in ranks if isinstance(r, int)), 0)

    @property
    def world_size(self) -> int:
        if self.shard:
            return self.shard[1]
        return max([1, *(getattr(sampler, "num_replicas", 1) for sampler in self.samplers)])

    @property
    def _distributed(self) -> DistributedSampler | None:
        """A sampler of torch's whose order follows from its epoch number, on every rank."""
        kinds = [getattr(type(sampler), "__iter__", None) for sampler in self.samplers]
        plain = [DistributedSampler.__iter__], [BatchSampler.__iter__, DistributedSampler.__iter__]
        return self.samplers[-1] if kinds in plain else None

    def sampler_options(self) -> dict[str, object]:
        """Return the options known to decide the samplers' order, under the names that errors use.

        They are the same on every rank.
        """
        options: dict[str, object] = {}
        for title, sampler in zip(("sampler", "inner sampler"), self.samplers, strict=False):
            order = getattr(type(sampler), "__iter__", None)
            kind = next((known for known in _SAMPLER_OPTIONS if known.__iter__ is order), None)
            options[title] = kind.__name__ if kind else "none of torch's"
            for name in _SAMPLER_OPTIONS[kind] if kind else ():
                value = getattr(sampler, name, None)
                if name == "indices":
                    ids = self.checked(value, "the sampler").sort().values
                    options[f"checksum of the {title}'s indices"] = zlib.crc32(ids.numpy().data)
                elif name in ("dataset", "data_source"):
                    options[f"{title}'s number of inputs"] = _length_of(value)
                elif name != "seed" or sampler.shuffle:
                    options[f"{title}'s {name}"] = np.asarray(value).tolist()
        return options

    @property
    def is_predictable(self) -> bool:
        """Whether an epoch follows from its number, so that beginning it early changes nothing."""
        draws = self.shuffle and self.generator is not None and not self.shard
        return self.seed is not None and self.sampler is None and not draws

    def begin(self, number: int) -> Epoch:
        """Return a new epoch, shuffled with the same draws as a DataLoader would make.

        The key and, where possible, the recipe suit every rank, because trainers save the state of
        rank 0 and load it on all.
        """
        recipe: dict[str, Any] = {}
        key = self._key(_EPOCHS, number)
        generator = None
        if self._distributed is not None:
            recipe["sampler_epoch"] = self._distributed.epoch
            recipe["sampler_options"] = self.sampler_options()
        elif self.sampler is not None:
            length = _length_of(self.sampler)
            if length is None or length > _LONGEST_LISTED:
                return Epoch(number, key, self._stream(derive(key, self.rank)), None, None)
            recipe["positions"], recipe["bounds"] = self._listed(self.sampler)
            recipe["rank"] = self.rank
        elif self.shuffle and self.generator is not None and not self.shard:
            recipe["shuffle_state"], generator = self.generator.get_state(), self.generator
        elif self.shuffle and (self.seed is not None or self.shard):
            recipe["shuffle_seed"] = derive(self.seed or 0, _SHUFFLES, number)
        elif self.shuffle:
            recipe["shuffle_seed"] = draw_seed(None)
        return self.rebuild(number, key, recipe, generator)

    def rebuild(
        self,
        number: int,
        key: int,
        recipe: dict[str, Any],
        generator: torch.Generator | None = None,
    ) -> Epoch:
        """Return the epoch that a `recipe` describes, as `begin` made it or a state saved it."""
        if "sampler_epoch" in recipe:
            if self._distributed is None or self.sampler is None:
                raise ValueError("the state is from a loader with a DistributedSampler")
            self._distributed.set_epoch(recipe["sampler_epoch"])
            positions, bounds = self._listed(self.sampler)
        elif "positions" in recipe:
            if recipe["rank"] != self.rank:
                raise ValueError(
                    f"the state lists the batches of rank {recipe['rank']}'s sampler, and this is "
                    f"rank {self.rank}: save one state per rank, or save between epochs"
                )
            positions, bounds = self.checked(recipe["positions"], "the state"), recipe["bounds"]
            if bounds != sorted(bounds) or bounds[0] != 0 or bounds[-1] > len(positions):
                raise ValueError("the state's batch bounds do not fit its positions")
        else:
            if "shuffle_seed" in recipe:
                generator = torch.Generator().manual_seed(recipe["shuffle_seed"])
            elif "shuffle_state" in recipe and generator is None and self.generator is not None:
                generator = torch.Generator(self.generator.device)
                generator.set_state(recipe["shuffle_state"].cpu())
            positions = self._order(generator)
            bounds = self._cut(len(positions))
        batch_list = BatchList(derive(key, self.rank), 0, positions, bounds)
        return Epoch(
            number, key, iter(()), len(batch_list), recipe, batch_lists=deque([batch_list])
        )

    def call(self, positions: object, epoch: int, number: int) -> BatchList:
        """Return one batch outside any epoch: the `number`th call since `epoch` was next."""
        checked = self.checked(positions, "the call")
        return BatchList(
            derive(self._key(_CALLS, epoch, number), self.rank), 0, checked, [0, len(checked)]
        )

    def for_request(self, seeds: Seeds, *path: int) -> BatchList:
        """Return one batch of all of `seeds`.

        With a `path` of one number, it draws as the first batch of that epoch does.
        """
        key, positions = self._key(_EPOCHS, *path), torch.from_numpy(np.arange(seeds.count))
        return BatchList(derive(key, self.rank), 0, positions, [0, seeds.count], seeds)

    def calibration_batches(self, size: int, count: int) -> BatchList:
        """Return full batches like those of an epoch. They depend on the seed alone."""
        key, size = derive(self.seed or 0, _CALIBRATION), min(size, self.count)
        if self.shuffle or self.shard or self.sampler is not None:
            generator = torch.Generator().manual_seed(key)
            order = self._order(generator, sharded=False)
        else:
            order = torch.arange(self.count, device=CPU)
        starts = (batch * (self.count - size) // (count - 1) for batch in range(count))
        positions = torch.cat([order[start : start + size] for start in starts])
        return BatchList(key, 0, positions, [batch * size for batch in range(count + 1)])

    def checked(self, positions: object, origin: str) -> Tensor:
        """Return `positions` as checked int64 on the host. Errors name their `origin`."""
        try:
            if hasattr(positions, "__array__") and not isinstance(positions, Tensor):
                positions = np.array(positions)  # torch would read a pandas Series by its labels
            tensor = torch.as_tensor(positions, device=CPU)
            if tensor.is_floating_point() and not isinstance(positions, Tensor):
                tensor = torch.as_tensor(positions, dtype=torch.float64, device=CPU)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{origin} must give integer positions: {error}") from None
        odd = tensor.dtype == torch.bool or (
            tensor.is_floating_point() and bool(tensor.frac().any())
        )
        if tensor.dim() != 1 or (odd and len(tensor)):
            raise TypeError(
                f"{origin} must give a flat list of integer positions, not {tensor.dtype} of "
                f"shape {list(tensor.shape)}"
            )
        tensor = tensor.to(torch.int64, copy=True).contiguous()
        low, high = map(int, torch.aminmax(tensor)) if len(tensor) else (0, -1)
        if low < 0 or high >= self.count:
            raise IndexError(
                f"{origin} gave the position {low if low < 0 else high}, but there are "
                f"{self.count} inputs. Positions index the list of inputs; they are not node ids."
            )
        return tensor

    def _stream(self, key: int) -> "_SamplerStream":
        """Return the stream of the user's sampler.

        It reads the sampler inside a BatchSampler directly, since an error would end the
        BatchSampler.
        """
        sampler: Any = self.sampler
        cut = self.batch_size, self.drop_last
        if type(sampler) is BatchSampler and self.batch_size is None:
            sampler, cut = sampler.sampler, (sampler.batch_size, sampler.drop_last)
        return _SamplerStream(key, iter(sampler), *cut, self.checked)

    def _key(self, *path: int) -> int:
        return draw_seed(self.generator) if self.seed is None else derive(self.seed, *path)

    def _order(self, generator: torch.Generator | None, sharded: bool = True) -> Tensor:
        if generator is None:
            order = torch.arange(self.count, device=CPU)
        else:
            order = torch.randperm(self.count, generator=generator, device=generator.device).cpu()
        if self.shard and sharded and self.count:
            rank, world = self.shard
            order = order[torch.arange(rank, self._share() * world, world, device=CPU) % self.count]
        return order

    def _cut(self, size: int) -> list[int]:
        assert self.batch_size
        bounds = list(range(0, size + 1, self.batch_size))
        return bounds if self.drop_last or bounds[-1] == size else [*bounds, size]

    def _listed(self, sampler: Iterable[object]) -> tuple[Tensor, list[int]]:
        if self.batch_size:
            positions = self.checked(list(sampler), "the sampler")
            return positions, self._cut(len(positions))
        # Each is copied as it comes, since a batch sampler may fill the same list again.
        batches = [self.checked(batch, "the batch sampler") for batch in sampler]
        positions = torch.cat(batches) if batches else self.checked([], "the batch sampler")
        return positions, [0, *itertools.accumulate(map(len, batches))]


def draw_seed(generator: torch.Generator | None) -> int:
    """Return the next number of `generator`, or of torch's default generator."""
    device = CPU if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


class _SamplerStream:
    """A sampler's batches, in `BatchList`s. An error loses none of the items before it.

    It is read ahead, so it stops at an error and keeps that for `raise_error`, which is called
    when the batches before it have been delivered. It then reads on.
    """

    def __init__(
        self,
        key: int,
        items: Iterator[object],
        batch_size: int | None,
        drop_last: bool,
        checked: Callable[[object, str], Tensor],
    ) -> None:
        """Read from `items`. Without a `batch_size`, each item is a batch."""
        self._key, self._items, self._checked = key, items, checked
        self._size, self._drop_last = batch_size, drop_last
        self._first = 0
        self._batches: list[Tensor] = []
        self._begun: list[object] = []
        self._error: Exception | None = None

    def __iter__(self) -> "_SamplerStream":
        return self

    def __next__(self) -> BatchList:
        try:
            while self._error is None and len(self._batches) < _BATCHES_PER_LIST:
                self._batches.append(self._read_batch())
        except StopIteration:
            self._items = iter(())
        except Exception as error:
            self._error = error
        batches = self._batches
        if not batches:
            raise StopIteration
        bounds = [0, *itertools.accumulate(map(len, batches))]
        batch_list = BatchList(self._key, self._first, torch.cat(batches), bounds)
        self._first, self._batches = self._first + len(batches), []
        return batch_list

    def raise_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _read_batch(self) -> Tensor:
        if self._size is None:
            return self._checked(next(self._items), "the batch sampler")
        self._begun.extend(itertools.islice(self._items, self._size - len(self._begun)))
        items, self._begun = self._begun, []
        if len(items) < self._size:
            self._items = iter(())
            if self._drop_last or not items:
                raise StopIteration
        return self._checked(items, "the sampler")


def _length_of(sampler: Any) -> int | None:
    """Return a sampler's length, or None if it has none.

    A batch sampler has none if the sampler inside it has none.
    """
    try:
        return len(sampler)
    except (TypeError, NotImplementedError):
        return None
