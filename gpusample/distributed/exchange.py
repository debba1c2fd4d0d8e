"""The collectives by which ranks ask each other for rows, on process groups of their own."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

_CPU = torch.device("cpu")
_RULE = (
    "With SplitFeatures, every rank must take the same batches of the same loaders in the same "
    "order: use shard=True, and leave an epoch early on all ranks or on none."
)


class Turn(NamedTuple):
    """What a rank is about to read. All ranks have to agree on it."""

    attribute: int  # counted in order of construction
    epoch: int
    batch: int
    by_nccl: int
    edited: int  # whether the rank's slice has changed, which outdates the caches of the others

    def __str__(self) -> str:
        batch = f"batch {self.batch} of epoch {self.epoch}" if self.epoch >= 0 else "a direct call"
        return f"SplitFeatures number {self.attribute} for {batch}"


class Exchange:
    """The process groups over which ranks swap rows. Attributes share them, to save GPU memory.

    Ranks meet over gloo first. It raises if one is missing, where NCCL would end the process.
    """

    def __init__(self, parent: "dist.ProcessGroup", timeout: timedelta) -> None:
        self.ranks = dist.get_process_group_ranks(parent)  # as the user knows them
        self.timeout, self.attributes = timeout, itertools.count()
        self.failure: str | None = None
        self._lock = threading.Lock()
        self._partial = len(self.ranks) < dist.get_world_size()
        self._gloo, self._nccl = self._new_group("gloo"), None
        if "nccl" in dist.get_backend_config(parent):
            # With a bound device, a new group is split off the world's, and needs all its ranks.
            bound = getattr(dist.group.WORLD, "bound_device_id", None)
            self._nccl = parent if bound and self._partial else self._new_group("nccl")
        self.rank = dist.get_rank(self._gloo)

    def _new_group(self, backend: str) -> "dist.ProcessGroup":
        group: dist.ProcessGroup = dist.new_group(
            self.ranks, self.timeout, backend, use_local_synchronization=self._partial
        )
        return group

    def wire(self, device: torch.device) -> torch.device:
        """Where ids and rows have to lie to be sent, for a loader on `device`."""
        return _CPU if self._nccl is None else device

    @contextlib.contextmanager
    def meeting(self, turn: Turn, asked: list[int]) -> Iterator[list[int]]:
        """Tells each rank how many rows it is asked for, and gives how many each asks for in turn.

        The ids and rows are to be swapped inside the block.
        """
        with self._lock:
            if self.failure is not None:
                raise RuntimeError(
                    f"the ranks are out of step since an earlier read failed ({self.failure}). "
                    "Make the SplitFeatures anew on every rank, or restart the job."
                )
            mine = torch.tensor([(*turn, count) for count in asked], device=_CPU)
            theirs, ones = torch.empty_like(mine), [1] * len(asked)
            with self._in_step():
                self.swap(turn, mine, ones, theirs, ones)
            # All ranks see the same turns, so all raise or none does, and they stay in step.
            self._compare([Turn(*row) for row in theirs[:, :-1].tolist()])
            with self._in_step():
                yield theirs[:, -1].tolist()

    def swap(self, turn: Turn, out: Tensor, sent: list[int], into: Tensor, due: list[int]) -> None:
        """Sends `sent[r]` rows to each rank r and receives `due[r]`, as bytes to suit any dtype."""
        size = into.shape[1:].numel() * into.itemsize
        try:
            dist.all_to_all_single(
                into.view(-1).view(torch.uint8),
                out.view(-1).view(torch.uint8),
                [count * size for count in due],
                [count * size for count in sent],
                self._nccl if into.is_cuda else self._gloo,
            )
        except RuntimeError as error:
            raise RuntimeError(
                f"rank {self.ranks[self.rank]} could not read {turn}: another rank has died, has "
                f"left the epoch, or is over {self.timeout.total_seconds():g} s behind. {_RULE}"
            ) from error

    @contextlib.contextmanager
    def _in_step(self) -> Iterator[None]:
        """After a read is cut short, the next would take its leftover messages for its own."""
        try:
            yield
        except BaseException as error:
            self.failure = f"{type(error).__name__}: {error}".partition(". ")[0]
            raise

    def _compare(self, turns: list[Turn]) -> None:
        own, name = turns[self.rank], f"rank {self.ranks[self.rank]}"
        for rank, turn in zip(self.ranks, turns, strict=True):
            if turn.edited:
                raise RuntimeError(
                    f"rank {rank} has edited its slice in place, so cached rows are out of date. "
                    "Make the SplitFeatures anew on every rank."
                )
            if turn[:3] != own[:3]:
                raise RuntimeError(f"{name} reads {own}, but rank {rank} reads {turn}. {_RULE}")
            if turn.by_nccl != own.by_nccl:
                raise RuntimeError(
                    f"of {name} and rank {rank}, only one has its loader on a GPU. With NCCL, "
                    "give all ranks a GPU or all device='cpu'."
                )


_exchanges: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[timedelta, Exchange]]"
_exchanges = weakref.WeakKeyDictionary()


def timeout_of(group: "dist.ProcessGroup") -> timedelta:
    """torch has no public way to ask, and `new_group` does not inherit it."""
    return min(group._get_backend(device).options._timeout for device in group._device_types)


def is_usable(parent: "dist.ProcessGroup", timeout: timedelta) -> bool:
    """Whether this rank has an exchange that is still in step."""
    found = _exchanges.get(parent, {}).get(timeout)
    return found is not None and found.failure is None


def exchange_for(parent: "dist.ProcessGroup", timeout: timedelta, reuse: bool) -> Exchange:
    """A collective unless `reuse`, which therefore has to be the same on all ranks."""
    if not reuse:
        _exchanges.setdefault(parent, {})[timeout] = Exchange(parent, timeout)
    return _exchanges[parent][timeout]
