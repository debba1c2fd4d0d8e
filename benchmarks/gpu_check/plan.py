"""Which stages there are, in which order they run, and how they divide into commands."""

from collections.abc import Collection
from typing import NamedTuple


class Step(NamedTuple):
    """Stages that share the GPU. Those that measure time have it alone."""

    stages: tuple[str, ...]
    seconds: int  # an allowance, which sets its share of a command's time


STEPS = (
    Step(("equality", "kernels", "twin", "nccl", "peak"), 160),
    Step(("headline",), 250),
    Step(("capture",), 50),
    Step(("large",), 60),
    Step(("tests", "memcheck", "racecheck", "initcheck", "synccheck"), 520),
    Step(("products",), 350),
    Step(("sweep",), 120),
    Step(("host",), 50),
    Step(("training",), 280),
    Step(("cache",), 140),
    Step(("soak",), 100),
    Step(("small",), 50),
    Step(("hetero",), 120),
    Step(("link",), 120),
    Step(("weighted",), 120),
    Step(("temporal",), 110),
    Step(("labor",), 90),
    Step(("walks",), 80),
    Step(("saint",), 90),
    Step(("serving",), 40),
)
STAGES = tuple(name for step in STEPS for name in step.stages)
COMMAND_SECONDS = 520  # nine minutes, less the start and the report


def steps(chosen: Collection[str]) -> list[Step]:
    kept = (Step(tuple(n for n in step.stages if n in chosen), step.seconds) for step in STEPS)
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
