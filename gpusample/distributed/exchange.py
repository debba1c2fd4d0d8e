"""The collectives by which ranks ask each other for rows, on process groups of their own."""

import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from datetime import timedelta
from typing import NamedTuple, Protocol

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from gpusample.core.graph import CPU
from gpusample.core.reporting import GATHER, WAIT, ranged

_ORDER_VARIABLE, _ORDER_SINCE = "NCCL_LAUNCH_ORDER_IMPLICIT", (2, 26)
_RULE = (
    "With SplitFeatures, every rank must take the same batches of the same loaders in the same "
    "order: use shard=True, and leave an epoch early on all ranks or on none."
)


class Turn(NamedTuple):
    """What a rank is about to read. All ranks have to agree on its first five fields."""

    attribute: int  # counted in order of construction
    epoch: int
    batch: int
    ahead: int  # whether the batch is the one after that which is being taken
    by_nccl: int
    edited: int  # whether the rank's slice has changed, which outdates the caches of the others
    lacks: int = 0  # whether the rows have not come ahead
    wants_next: int = 0  # whether the rank would like those of the next batch ahead

    def __str__(self) -> str:
        batch = f"batch {self.batch} of epoch {self.epoch}" if self.epoch >= 0 else "a direct call"
        ahead = ", ahead" if self.ahead else ""
        return f"SplitFeatures number {self.attribute} for {batch}{ahead}"


class BackgroundTask(NamedTuple):
    """A piece of work that is done ahead."""

    action: Callable[[], None]
    on_gpu: bool


class _Early(Protocol):
    def steps(self) -> list[BackgroundTask]: ...


class _DisagreementError(RuntimeError):
    """The ranks are about to read different things.

    All ranks see the same turns, so all raise this or none does, and they stay in step.
    """


class Exchange:
    """The process groups over which ranks swap rows. Attributes share them, to save GPU memory.

    Ranks meet over gloo first. It raises if one is missing, where NCCL would end the process.
    Its groups are used by one thread at a time: the caller's inside `idle`, and else its own.
    """

    def __init__(self, parent: "dist.ProcessGroup", timeout: timedelta) -> None:
        self.ranks = dist.get_process_group_ranks(parent)  # as the user knows them
        self.timeout, self.attributes = timeout, itertools.count()
        self.failure: str | None = None
        self._lock = threading.Lock()
        self._thread = futures.ThreadPoolExecutor(1, "gpusample-exchange")  # joined at exit
        self._job: futures.Future[None] | None = None
        self._partial = len(self.ranks) < dist.get_world_size()
        self._gloo, self._nccl = self._new_group("gloo"), None
        if "nccl" in dist.get_backend_config(parent):
            # With a bound device, a new group is split off the world's, and needs all its ranks.
            bound = getattr(dist.group.WORLD, "bound_device_id", None)
            self._nccl = parent if bound and self._partial else self._new_group("nccl")
        self.rank = dist.get_rank(self._gloo)
        # The latest transfers, or gloo's thread might be the one to free their tensors. It needs
        # the GIL for that, which deadlocks torch 2.7 if the group is being destroyed, and aborts a
        # process that is ending. By `Turn.ahead`, so that freeing rows costs the caller no time.
        self._latest: dict[int, dist.Work] = {}

    def _new_group(self, backend: str) -> "dist.ProcessGroup":
        group: dist.ProcessGroup = dist.new_group(  # type: ignore[assignment]  # we are a member
            self.ranks, self.timeout, backend, use_local_synchronization=self._partial
        )
        return group

    def wire(self, device: torch.device) -> torch.device:
        """Return the device on which ids and rows are sent, for a loader on `device`."""
        return CPU if self._nccl is None else device

    def is_usable(self) -> bool:
        job = self._job
        if job:
            futures.wait([job])
        return self.failure is None

    @contextlib.contextmanager
    def idle(self) -> Iterator[None]:
        """Wait for the work ahead, raise its error, and leave the process groups to the caller."""
        with self._lock:
            if self._job:
                ranged(WAIT, self._job.exception)()
                done, self._job = self._job, None
                done.result()
            if self.failure is not None:
                raise RuntimeError(
                    f"the ranks are out of step since an earlier read failed ({self.failure}). "
                    "Make the SplitFeatures anew on every rank, or restart the job."
                )
            yield

    def start(self, fetches: Sequence[_Early]) -> None:
        """Take the steps that touch a GPU, and leave the rest to the thread.

        All fetches take a step before any takes the next, so the host waits behind no one's rows.
        """
        steps = [*itertools.chain(*zip(*(fetch.steps() for fetch in fetches), strict=True))]
        with self.idle(), self._working_ahead():
            for step in steps:
                if step.on_gpu:
                    step.action()
            rest = [step for step in steps if not step.on_gpu]
            if rest:
                self._job = self._thread.submit(ranged(GATHER, self._work), rest)

    def _work(self, steps: list[BackgroundTask]) -> None:
        with self._working_ahead():
            for step in steps:
                step.action()

    @contextlib.contextmanager
    def _working_ahead(self) -> Iterator[None]:
        """Run work ahead, and fetch nothing if ranks disagree.

        They find the disagreement again at their next batch.
        """
        with contextlib.suppress(_DisagreementError), self.in_step():
            yield

    def meet(self, turn: Turn, asked: list[int]) -> tuple[list[int], list[Turn]]:
        """Tell each rank how many rows it is asked for. Return what each asks for, and its turn.

        Every exchange opens with this message, so ranks that are at odds still understand it.
        """
        mine = torch.tensor([(*turn, count) for count in asked], device=CPU)
        theirs, ones = torch.empty_like(mine), [1] * len(asked)
        self.swap(turn, mine, ones, theirs, ones)
        rows = theirs.tolist()
        turns = [Turn(*row[:-1]) for row in rows]
        self._compare(turns)
        return [row[-1] for row in rows], turns

    def swap(self, turn: Turn, out: Tensor, sent: list[int], into: Tensor, due: list[int]) -> None:
        """Send `sent[r]` rows to each rank r and receive `due[r]`, as bytes to suit any dtype."""
        size = into.shape[1:].numel() * into.itemsize
        # A transfer is made ahead only if NCCL keeps the order itself.
        fenced = into.is_cuda and not turn.ahead
        try:
            with _alone_on(into.device) if fenced else contextlib.nullcontext():
                work = dist.all_to_all_single(
                    into.view(-1).view(torch.uint8),
                    out.view(-1).view(torch.uint8),
                    [count * size for count in due],
                    [count * size for count in sent],
                    self._nccl if into.is_cuda else self._gloo,
                    not into.is_cuda,  # with NCCL, only the current stream waits
                )
            if work:
                self._latest[turn.ahead] = work
                work.wait()
        except RuntimeError as error:
            raise RuntimeError(
                f"rank {self.ranks[self.rank]} could not read {turn}: another rank has died, has "
                f"left the epoch, or is over {self.timeout.total_seconds():g} s behind. {_RULE}"
            ) from error

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Mark the exchange as failed if a read is cut short.

        The next read would otherwise take the leftover messages for its own.
        """
        try:
            yield
        except _DisagreementError:
            raise
        except BaseException as error:
            self.failure = f"{type(error).__name__}: {error}".partition(". ")[0]
            raise

    def _compare(self, turns: list[Turn]) -> None:
        own, name = turns[self.rank], f"rank {self.ranks[self.rank]}"
        for rank, turn in zip(self.ranks, turns, strict=True):
            if turn.edited:
                raise _DisagreementError(
                    f"rank {rank} has edited its slice in place, so cached rows are out of date. "
                    "Make the SplitFeatures anew on every rank."
                )
            if turn[:4] != own[:4]:
                raise _DisagreementError(
                    f"{name} reads {own}, but rank {rank} reads {turn}. {_RULE}"
                )
            if turn.by_nccl != own.by_nccl:
                raise _DisagreementError(
                    f"of {name} and rank {rank}, only one has its loader on a GPU. With NCCL, "
                    "give all ranks a GPU or all device='cpu'."
                )


_exchanges: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[timedelta, Exchange]]"
_exchanges = weakref.WeakKeyDictionary()


def nccl_keeps_order() -> bool:
    """Return whether NCCL runs the kernels of all communicators in the order of their launches.

    Without that, two communicators can deadlock unless they take turns. NCCL reads the variable
    once, at a moment that cannot be seen, so it must have been set since the process began.
    """
    if os.environ.get(_ORDER_VARIABLE) != "1" or not dist.is_nccl_available():
        return False
    at_start = psutil.Process().environ().get(_ORDER_VARIABLE)
    return at_start == "1" and torch.cuda.nccl.version() >= _ORDER_SINCE


@contextlib.contextmanager
def _alone_on(device: torch.device) -> Iterator[None]:
    """Keep a transfer apart from DDP's all-reduces, whichever streams the caller uses."""
    torch.cuda.synchronize(device)
    yield
    torch.cuda.current_stream(device).synchronize()


def timeout_of(group: "dist.ProcessGroup") -> timedelta:
    """Return a process group's timeout.

    torch has no public way to ask, and `new_group` does not inherit it.
    """
    return min(group._get_backend(device).options._timeout for device in group._device_types)


def is_usable(parent: "dist.ProcessGroup", timeout: timedelta) -> bool:
    """Return whether this rank has an exchange that is still in step."""
    found = _exchanges.get(parent, {}).get(timeout)
    return found is not None and found.is_usable()


def exchange_for(parent: "dist.ProcessGroup", timeout: timedelta, reuse: bool) -> Exchange:
    """Return the exchange for a process group and a timeout.

    This is a collective call unless `reuse`, which therefore has to be the same on all ranks.
    """
    if not reuse:
        _exchanges.setdefault(parent, {})[timeout] = Exchange(parent, timeout)
    return _exchanges[parent][timeout]
