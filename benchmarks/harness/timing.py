"""Timing contenders in steady state. They take turns, so that drift affects all alike."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.harness.options import Options

Batches = Generator[Any, None, None]
_QUEUE_FILL_SECONDS = 1.5  # of training steps, after which a queue is as full as it will get


@dataclass(frozen=True, eq=False)
class Contender:
    """An endless source of batches.

    Attributes:
        batches: Starts a new generator of batches. Closing that ends all work in the background,
            so that none is done during another contender's turn.
        device: Where batches arrive.
        prefetched: Batches to take before the clock starts, so that none is counted as free.
        burst: Batches arrive in bursts of this many, so only whole bursts are timed.
        step: What to do with each batch, inside the timing.
        setting: Returns a context that is in force during its turns.
        as_data: Makes a `Data` of a batch, for checking it. None if batches are not samples.
        times_loading: False times the steps alone, and not the wait for their batches.
    """

    name: str
    batches: Callable[[], Batches]
    device: torch.device
    prefetched: int = 0
    burst: int = 1
    step: Callable[[Any], object] | None = None
    setting: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    as_data: Callable[[Any], Any] | None = lambda batch: batch
    times_loading: bool = True

    def take(self, count: int) -> list[Any]:
        with self.setting(), contextlib.closing(self.batches()) as batches:
            return list(itertools.islice(batches, count))


def epochs(loader: Iterable[Any]) -> Batches:
    """Yield a loader's batches, epoch after epoch, without end."""
    while True:
        yield from loader


def now(device: torch.device) -> float:
    """Wait for the device's work, and return the time in seconds."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def turn(contender: Contender, count: int) -> float:
    """Time `count` batches of a contender, and return the seconds per batch."""
    step, stepping = contender.step or (lambda batch: None), 0.0
    with contender.setting(), contextlib.closing(contender.batches()) as batches:
        for batch in itertools.islice(batches, contender.prefetched):
            received = time.perf_counter()
            step(batch)
            stepping += time.perf_counter() - received
            if stepping > _QUEUE_FILL_SECONDS:
                break
        timed = itertools.islice(batches, count)
        if not contender.times_loading:
            return sum(_seconds(step, [batch], contender.device) for batch in timed) / count
        return _seconds(step, timed, contender.device) / count


def _seconds(step: Callable[[Any], object], batches: Iterable[Any], device: torch.device) -> float:
    start = now(device)
    for batch in batches:
        step(batch)
    return now(device) - start


def warm_up(contender: Contender, seconds: float) -> float:
    """Run a contender for at least half of `seconds`, and return its last seconds per batch."""
    count = contender.burst
    each = turn(contender, count)
    while each * count < seconds / 2:
        count = min(_batches_in(contender, each, seconds), 64 * count)
        each = turn(contender, count)
    return each


def time_in_turns(contenders: Sequence[Contender], options: Options) -> list[list[float]]:
    """Time the contenders in turns, and return each one's milliseconds per batch, by round."""
    counts = [_batches_in(c, warm_up(c, options.seconds / 2), options.seconds) for c in contenders]
    times: list[list[float]] = [[] for _ in contenders]
    for first in range(options.rounds):
        for offset in range(len(contenders)):
            index = (first + offset) % len(contenders)
            times[index].append(1e3 * turn(contenders[index], counts[index]))
    return times


def _batches_in(contender: Contender, each: float, seconds: float) -> int:
    """Return how many batches, in whole bursts, fill `seconds` if one takes `each`."""
    return contender.burst * max(1, math.ceil(seconds / each / contender.burst))
