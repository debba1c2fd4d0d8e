"""Which stages there are, in which order they run, and how they divide into commands."""

import math
from collections.abc import Collection
from typing import NamedTuple

from benchmarks.harness.options import SMALLEST_SCALE

GIB = 2**30
SANITIZERS = ("memcheck", "racecheck", "initcheck", "synccheck")
_FULL_SIZE = ("twin", "twin-samplers", "twin-walks", "replay", "nccl", "peak")
_FIRST_CHECKS = ("equality", "kernels", "models", *_FULL_SIZE)
CHECKS = (*_FIRST_CHECKS, "large", "real", "tests", *SANITIZERS)  # which decide on "correct"


class Step(NamedTuple):
    """Stages that share the GPU. Those that measure time have it alone."""

    stages: tuple[str, ...]
    seconds: int  # an allowance, which sets its share of a command's time
    gpu_gib: int = 12  # that it needs at scale 1
    host_gib: int = 12

    def scale(self, gpu_bytes: int, host_bytes: int) -> float:
        """Return the largest of 1, 1/2, 1/4 and so on at which the step fits this much memory."""
        share = min(1, gpu_bytes / GIB / self.gpu_gib, host_bytes / GIB / self.host_gib)
        return 2.0 ** math.floor(math.log2(max(share, 2 * SMALLEST_SCALE)))


STEPS = (
    Step((*_FIRST_CHECKS, "sampler"), 170, gpu_gib=56, host_gib=64),
    Step(("large",), 40, gpu_gib=1, host_gib=1),  # it proves nothing if smaller, so it skips itself
    Step(("real",), 40),
    Step(("step",), 100),
    Step(("headline",), 165),
    Step(("tests", *SANITIZERS), 280, gpu_gib=12, host_gib=24),
    Step(("sweep",), 60),
    Step(("cache",), 60),
    Step(("soak",), 60),
    Step(("hetero",), 75),
    Step(("link",), 75),
    Step(("temporal",), 70),
    Step(("labor",), 45),
    Step(("walks",), 60),
    Step(("saint",), 60),
    Step(("serving",), 35),
)
STAGES = tuple(name for step in STEPS for name in step.stages)
COMMAND_SECONDS = 515  # under nine minutes, with the start and the report


def steps(chosen: Collection[str]) -> list[Step]:
    kept = (step._replace(stages=tuple(n for n in step.stages if n in chosen)) for step in STEPS)
    return [step for step in kept if step.stages]


def commands(chosen: Collection[str]) -> list[list[str]]:
    """The stages in order, divided so that each list's allowances fit one command."""
    lists: list[list[str]] = []
    left = 0
    for step in steps(chosen):
        if step.seconds > left:
            lists.append([])
            left = COMMAND_SECONDS
        lists[-1] += step.stages
        left -= step.seconds
    return lists


def seconds(chosen: Collection[str]) -> int:
    """Return the time that some stages get: their allowances, or else a whole command's."""
    allowed = sum(step.seconds for step in steps(chosen))
    return allowed if list(chosen) in commands(STAGES) else max(allowed, COMMAND_SECONDS)
