"""A long run, which fails if anything piles up."""

import contextlib
import itertools
import statistics
import sys
import threading

import torch

from benchmarks.harness import contenders
from benchmarks.harness.memory import MIB, anonymous_bytes, return_free_memory
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report
from benchmarks.harness.timing import epochs
from benchmarks.harness.workload import Workload
from gpusample import datasets

_BATCHES, _MEASUREMENTS = 100_000, 40
# A unit, and the growth that is still noise. The quarters compared are 50,000 batches apart.
_GAUGES = {
    "anonymous host memory": ("MiB", 8),
    "Python's allocations": ("blocks", 2000),
    "threads": ("threads", 0),
    "device memory": ("MiB", 1),
}


def run(options: Options, report: Report) -> None:
    """Check that memory does not grow over 100,000 batches."""
    nodes = options.scaled(20_000)
    data = datasets.synthetic(nodes, 20 * nodes, 160).data  # wide enough for the CPU's threads
    workload = Workload("synthetic graph", data, [10, 10], torch.arange(nodes), 32)
    report.describe(workload)
    total = options.scaled(_BATCHES, 8)
    count = min(_MEASUREMENTS, total)
    with report.section("soak", f"{total // count * count:,} batches") as section:
        loader = workload.loader(options.device)
        contenders.check_batches(contenders.ours(loader), workload)
        measurements = []
        for _ in range(count):  # each stretch ends by leaving an epoch unfinished
            with contextlib.closing(epochs(loader)) as batches:
                for _ in itertools.islice(batches, total // count):
                    pass
            measurements.append(_read(options))

        quarter = count // 4
        for (name, (unit, noise)), values in zip(
            _GAUGES.items(), zip(*measurements, strict=True), strict=False
        ):
            section.add(name, values, unit)
            early, late = values[quarter : 2 * quarter], values[-quarter:]  # the first warms up
            growth = statistics.median(late) - statistics.median(early)
            section.at_most(f"Growth of {name}: at most {noise:,} {unit}", growth, noise, unit)
        section.notes.append("Growth is from the median of the second quarter to that of the last.")
        if not all(target.holds for target in section.targets):
            section.error = "Memory grows with the number of batches."


def _read(options: Options) -> list[float]:
    return_free_memory()  # what malloc keeps for reuse varies by more than a slow leak adds
    host = [anonymous_bytes() / MIB, sys.getallocatedblocks(), threading.active_count()]
    return [*host, torch.cuda.memory_allocated(options.device) / MIB] if options.on_gpu else host
