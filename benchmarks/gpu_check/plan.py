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


class StageGroup(NamedTuple):
    """Stages that run side by side on the GPU. A stage that measures time has a group to itself."""

    stages: tuple[str, ...]
    seconds: int  # an allowance, which sets its share of a command's time
    gpu_gib: int = 12  # that it needs at scale 1
    host_gib: int = 12

    def scale(self, gpu_bytes: int, host_bytes: int) -> float:
        """Return the largest of 1, 1/2, 1/4 and so on at which the group fits this memory."""
        share = min(1, gpu_bytes / GIB / self.gpu_gib, host_bytes / GIB / self.host_gib)
        return 2.0 ** math.floor(math.log2(max(share, 2 * SMALLEST_SCALE)))


GROUPS = (
    StageGroup((*_FIRST_CHECKS, "sampler"), 170, gpu_gib=56, host_gib=64),
    # `large` proves nothing if it is smaller, so it skips itself when memory is short.
    StageGroup(("large",), 40, gpu_gib=1, host_gib=1),
    StageGroup(("real",), 40),
    StageGroup(("step",), 100),
    StageGroup(("headline",), 165),
    StageGroup(("tests", *SANITIZERS), 250, gpu_gib=12, host_gib=24),
    StageGroup(("layers",), 60),
    StageGroup(("sweep",), 60),
    StageGroup(("cache",), 60),
    StageGroup(("soak",), 60),
    StageGroup(("blocks",), 20),
    StageGroup(("hetero",), 65),
    StageGroup(("link",), 65),
    StageGroup(("temporal",), 60),
    StageGroup(("labor",), 45),
    StageGroup(("walks",), 60),
    StageGroup(("metapath",), 20),
    StageGroup(("saint",), 60),
    StageGroup(("serving",), 35),
)
STAGES = tuple(name for group in GROUPS for name in group.stages)
COMMAND_SECONDS = 515  # under nine minutes, with the start and the report


def groups(chosen: Collection[str]) -> list[StageGroup]:
    """Return the groups in order, each with only its chosen stages."""
    kept = (
        group._replace(stages=tuple(n for n in group.stages if n in chosen)) for group in GROUPS
    )
    return [group for group in kept if group.stages]


def commands(chosen: Collection[str]) -> list[list[str]]:
    """Return the stages in order, in lists whose allowances each fit one command."""
    lists: list[list[str]] = []
    left = 0
    for group in groups(chosen):
        if group.seconds > left:
            lists.append([])
            left = COMMAND_SECONDS
        lists[-1] += group.stages
        left -= group.seconds
    return lists


def seconds(chosen: Collection[str]) -> int:
    """Return the time that some stages get: their allowances, or else a whole command's."""
    allowed = sum(group.seconds for group in groups(chosen))
    return allowed if list(chosen) in commands(STAGES) else max(allowed, COMMAND_SECONDS)
