"""Named ranges for `torch.profiler` and Nsight Systems."""

import contextlib
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch.autograd import profiler

P = ParamSpec("P")
T = TypeVar("T")

BATCH = "gpusample.batch"  # all that the caller's thread does for one batch
SAMPLE = "gpusample.sample"
GATHER = "gpusample.gather"
WAIT = "gpusample.wait"  # for the GPU, or for another thread

# A tool that records NVTX ranges names itself in this variable before the process starts.
_NSIGHT = "NVTX_INJECTION64_PATH" in os.environ and torch.version.cuda is not None


def ranged(name: str, work: Callable[P, T]) -> Callable[P, T]:
    """`work`, inside a range if something records now, and otherwise `work` itself."""
    if not (profiler._is_profiler_enabled or _NSIGHT):  # unlike torch's function, on any thread
        return work
    return _inside(name, work)


def _inside(name: str, work: Callable[P, T]) -> Callable[P, T]:
    def recorded(*args: P.args, **kwargs: P.kwargs) -> T:
        with contextlib.ExitStack() as ranges:
            if _NSIGHT:
                ranges.enter_context(torch.cuda.nvtx.range(name))
            if profiler._is_profiler_enabled:
                ranges.enter_context(profiler.record_function(name))
            return work(*args, **kwargs)

    return recorded
