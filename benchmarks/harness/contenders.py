"""Checking and timing the loaders that are compared, and adding their times to a section."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.harness.checks import WrongBatchError, check
from benchmarks.harness.options import Options
from benchmarks.harness.report import Section, number
from benchmarks.harness.timing import Batches, Contender, epochs, time_in_turns, turn, warm_up
from benchmarks.harness.workload import Workload
from gpusample.backends.select import choose_device
from gpusample.core import tuning

OURS = {"cpu": "gpusample, CPU", "cuda": "gpusample, CUDA"}
PYG, TORCH, LIMIT = "PyG", "plain torch on the GPU", "limit: a plain copy"
_CHECKED_BATCHES = 2
_ENOUGH_SECONDS = 12  # of one contender's epochs, after which it gets no further round


class Size(NamedTuple):
    """The numbers of nodes and edges in an average batch."""

    nodes: float
    edges: float

    def __str__(self) -> str:
        return f"{self.nodes:,.0f} nodes, {self.edges:,.0f} edges"


def with_workers(name: str, workers: int) -> str:
    """Return the name of a rival's loader that has some worker processes."""
    return f"{name}, 1 worker" if workers == 1 else f"{name}, {workers} workers"


def ours(loader: Any, device: torch.device | None = None) -> Contender:
    """Wrap a gpusample loader as a contender, with the copy to `device` if that is elsewhere."""
    target = device or loader.device
    name = OURS[loader.device.type]
    if loader.device.type == "cuda":  # in whole epochs, so nothing is made before the clock starts
        return Contender(name, lambda: epochs(loader), target, burst=len(loader))

    def batches() -> Batches:
        for batch in epochs(loader):
            yield batch if target == loader.device else batch.to(target)

    threads = 0 if loader.prefetch == 0 else tuning.cpu_threads()
    return Contender(name, batches, target, prefetched=1 + 2 * threads, burst=max(1, threads))


def all_ours(workload: Workload, options: Options, section: Section) -> list[Contender]:
    """Return a gpusample contender for each back end that the run uses."""
    has_gpu(options, section)
    return [ours(workload.loader(device), options.device) for device in options.back_ends]


def has_gpu(options: Options, section: Section, name: str = OURS["cuda"]) -> bool:
    """Return whether the run is on a GPU. If not, note in the section how to get one."""
    if not options.on_gpu:
        found, reason = choose_device(None)
        why = "the run is on the CPU" if found.type == "cuda" else reason
        section.missing[name] = f"It needs an NVIDIA GPU, a CUDA build of torch and CuPy; {why}."
    return options.on_gpu


def copy_limit(like: Contender) -> Contender:
    """Return a contender that only copies a batch's bytes, in one piece, into existing memory."""
    (batch,) = like.take(1)
    values = (value for store in batch.stores for value in store.values())
    size = sum(value.nbytes for value in values if isinstance(value, Tensor))
    source = torch.ones(size // 4, device=like.device)
    target = torch.empty_like(source)

    def batches() -> Batches:
        while True:
            yield target.copy_(source)

    return Contender(LIMIT, batches, like.device, prefetched=1, as_data=None)


def on_one_thread(contender: Contender) -> Contender:
    """Return the contender with torch limited to one thread during its turns."""

    @contextlib.contextmanager
    def one_thread() -> Iterator[None]:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)

    return dataclasses.replace(contender, setting=one_thread)


def check_batches(contender: Contender, workload: Workload) -> Size | None:
    """Check a contender's first batches, and return their mean size, or None for a plain copy."""
    if contender.as_data is None:
        return None
    batches = [contender.as_data(batch).cpu() for batch in contender.take(_CHECKED_BATCHES)]
    for batch in batches:
        try:
            check(batch, workload)
        except WrongBatchError as error:
            raise WrongBatchError(f"a batch from {contender.name} is wrong: {error}") from None
    nodes = (sum(len(store.n_id) for store in batch.node_stores) for batch in batches)
    return Size(statistics.fmean(nodes), statistics.fmean(batch.num_edges for batch in batches))


def compare(
    section: Section, compared: Sequence[Contender], workload: Workload, options: Options
) -> None:
    """Check and time the contenders, and add a row for each to the section.

    The section's baseline is PyG's fastest setting, or plain torch where PyG cannot run.
    """
    sizes = [check_batches(contender, workload) for contender in compared]
    for contender, size, times in zip(
        compared, sizes, time_in_turns(compared, options), strict=True
    ):
        epoch = statistics.median(times) * workload.epoch
        total = f"{number(epoch)} ms" if epoch < 1000 else f"{number(epoch / 1000)} s"
        details = f"{total} an epoch at this rate", size
        section.add(contender.name, times, "ms", "; ".join(map(str, filter(None, details))))
    section.baseline = best_pyg(section) or (TORCH if section.median(TORCH) else None)


def add_epochs(
    section: Section, contender: Contender, workload: Workload, options: Options
) -> None:
    """Time whole epochs of one contender, and add them to the section as a row."""
    size = None if contender.step else check_batches(contender, workload)
    if not contender.prefetched:  # or each turn warms up by itself
        warm_up(contender, options.seconds)
    times, begin = [], time.monotonic()
    for _ in range(options.rounds):
        times.append(1e3 * workload.epoch * turn(contender, workload.epoch))
        if time.monotonic() - begin > _ENOUGH_SECONDS:
            break
    section.add(contender.name, times, "ms", f"{size} a batch" if size else "")


def best_pyg(section: Section) -> str | None:
    """Return the name of PyG's fastest row in the section, or None if PyG has none."""
    rows = [row for row in section.rows if row.name.startswith(PYG)]
    return min(rows, key=lambda row: row.median).name if rows else None


def expect_speedup(section: Section, bound: int) -> None:
    """Add the target that gpusample on the CPU is `bound` times as fast as PyG."""
    ratio = section.ratio(best_pyg(section), OURS["cpu"])
    section.at_least(f"On the CPU, {bound}x faster than PyG at its best", ratio, bound)
