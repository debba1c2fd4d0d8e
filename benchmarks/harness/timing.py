"""Times contenders in steady state, taking turns so that drift in the machine hits all alike."""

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
_SETTLE_SECONDS = 1.5  # of training steps, after which a queue is as full as it will get


@dataclass(frozen=True, eq=False)
class Contender:
    """An endless source of batches.

    Attributes:
        batches: Starts it afresh. Closing the result ends all work in the background, so that none
            is done during another contender's turn.
        device: Where batches arrive.
        lead: Batches to take before the clock starts, so that none made ahead is counted as free.
        unit: Batches arrive in bursts of this many, so only whole bursts are timed.
        step: What to do with each batch, inside the timing.
        setting: In force during its turns.
        as_data: Makes a `Data` of a batch, for checking it. None if it is no sample.
    """

    name: str
    batches: Callable[[], Batches]
    device: torch.device
    lead: int = 0
    unit: int = 1
    step: Callable[[Any], object] | None = None
    setting: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    as_data: Callable[[Any], Any] | None = lambda batch: batch

    def take(self, count: int) -> list[Any]:
        with self.setting(), contextlib.closing(self.batches()) as batches:
            return list(itertools.islice(batches, count))


def epochs(loader: Iterable[Any]) -> Batches:
    while True:
        yield from loader


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def turn(contender: Contender, count: int) -> float:
    """Seconds per batch."""
    step, stepping = contender.step or (lambda batch: None), 0.0
    with contender.setting(), contextlib.closing(contender.batches()) as batches:
        for batch in itertools.islice(batches, contender.lead):
            received = time.perf_counter()
            step(batch)
            stepping += time.perf_counter() - received
            if stepping > _SETTLE_SECONDS:
                break
        start = now(contender.device)
        for batch in itertools.islice(batches, count):
            step(batch)
        return (now(contender.device) - start) / count


def warm_up(contender: Contender, seconds: float) -> float:
    """Runs it for at least half of `seconds`, and returns the seconds per batch at the end."""
    count = contender.unit
    while (each := turn(contender, count)) * count < seconds / 2:
        count = min(_filling(contender, each, seconds), 64 * count)
    return each


def race(contenders: Sequence[Contender], options: Options) -> list[list[float]]:
    """Each contender's milliseconds per batch, in each round."""
    counts = [_filling(c, warm_up(c, options.seconds / 2), options.seconds) for c in contenders]
    times: list[list[float]] = [[] for _ in contenders]
    for first in range(options.rounds):
        for offset in range(len(contenders)):
            index = (first + offset) % len(contenders)
            times[index].append(1e3 * turn(contenders[index], counts[index]))
    return times


def _filling(contender: Contender, each: float, seconds: float) -> int:
    return contender.unit * max(1, math.ceil(seconds / each / contender.unit))
