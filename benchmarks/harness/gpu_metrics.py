"""Measuring a CUDA loader: device time, memory, launches and host waits."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.profiler import ProfilerActivity

from benchmarks.harness.report import Section
from benchmarks.harness.workload import Workload
from gpusample.backends.select import backend_for
from gpusample.core.capacity import is_dense
from gpusample.loader.base import engine_of

_FILLS = 32  # each as large as the features, which gives the host 10 ms on an H100
# CUDA's calls that give the GPU work, and those in which the host waits for it.
_LAUNCH = re.compile(r"cu(da)?(Launch|GraphLaunch|Memcpy|Memset)")
_WAIT = re.compile(r"cu(da)?(Stream|Event)Synchronize")


class Event(NamedTuple):
    """A call of CUDA's on the host, or a kernel or a copy on the GPU."""

    name: str
    microseconds: float  # on the GPU, and 0 for a call


class Profile(NamedTuple):
    """The launches, host waits and kernel times of an average step."""

    launches: float  # the replay of a graph is one
    waits: float
    kernels: Counter[str]  # microseconds on the GPU, by name


def add_device_time(section: Section, name: str, loader: Any, rounds: int) -> None:
    """Add a row with the milliseconds that the sampling stream is busy in an epoch.

    Two events also count the time that a stream waits for its next launch. So the stream is kept
    busy filling memory while each group of batches is queued, which empties the L2 cache as a
    gather would.
    """
    engine = engine_of(loader)
    stream = backend_for(loader.device).side  # type: ignore[attr-defined]
    workspace = engine.writer.new_workspace()
    with torch.cuda.stream(stream):
        ballast = torch.empty(loader.data.num_nodes, 100, device=loader.device)
    epochs, starved = [], 0
    for number in range(1 + rounds):  # the first warms up
        events, starved = [], 0
        for group in engine.groups(engine.begin(number)):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            with torch.cuda.stream(stream):
                for _ in range(_FILLS):
                    ballast.zero_()
            start.record(stream)
            sampled = workspace.sample(group)
            end.record(stream)
            if start.query():
                starved += 1
            end.synchronize()
            sampled.release()
            events.append((start, end))
        epochs.append(events)
    try:
        times = [sum(start.elapsed_time(end) for start, end in events) for events in epochs[1:]]
    except Exception as error:
        section.missing[name] = f"CUDA events give no time ({type(error).__name__}: {error})."
        return
    detail = f"{starved} of {len(epochs[-1])} groups began before all launches were queued"
    section.add(name, times, "ms", detail if starved else "")


def graph_bytes_per_edge(workload: Workload, device: torch.device, edge_ids: bool) -> float:
    """Return the device bytes for each edge that a new loader holds, without its seeds.

    No other loader may share the graph.
    """
    before = torch.cuda.memory_allocated(device)
    loader = workload.bare().loader(device, edge_ids=edge_ids)
    held = torch.cuda.memory_allocated(device) - before - workload.seeds.nbytes
    return held / loader.data.num_edges


def variant(loader: Any) -> tuple[str, int, int]:
    """Return a homogeneous loader's kind of node table, and the bits of its offsets and ids."""
    setup = engine_of(loader).setup
    dense = is_dense(setup.graph.shape.num_nodes[0], setup.capacity.nodes[0], setup.plan.disjoint)
    (relation,) = setup.graph.relations
    bits = 8 * relation.offsets.itemsize, 8 * relation.sources.itemsize
    return "dense" if dense else "hashed", *bits


def planned_bytes(loader: Any) -> int:
    """Return the most device memory that a loader's memory plan expects during an epoch."""
    memory = engine_of(loader).memory_plan
    return memory.resident_bytes + memory.placement.workspace + memory.placement.batches


def traced(work: Callable[[], object]) -> list[Event]:
    """Run `work` under torch's profiler."""
    with torch.profiler.profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    return [
        Event(event.name, event.device_time if event.device_type.name == "CUDA" else 0)
        for event in profiler.events()
        if not event.is_user_annotation
    ]


def profile(steps: Iterable[object]) -> Profile:
    """Profile an iterator that takes a step for each item."""
    taken: list[None] = []
    events = traced(lambda: taken.extend(None for _ in steps))
    kernels: Counter[str] = Counter()
    for name, microseconds in events:
        kernels[name] += microseconds / len(taken)  # type: ignore[assignment]
    launches, waits = (sum(bool(kind.match(e.name)) for e in events) for kind in (_LAUNCH, _WAIT))
    return Profile(launches / len(taken), waits / len(taken), +kernels)


@contextlib.contextmanager
def counted_launches() -> Iterator[Counter[str]]:
    """Count the launches of gpusample's own kernels, by name, inside a `with` block."""
    from gpusample.backends.cuda.launcher import Launcher  # imports CuPy

    counts: Counter[str] = Counter()
    launch = Launcher.launch

    def counting(self: Launcher, name: str, *arguments: Any) -> None:
        if torch.cuda.current_device() == self.device.index:  # otherwise `launch` calls itself
            counts[name] += 1
        launch(self, name, *arguments)

    with mock.patch.object(Launcher, "launch", counting):
        yield counts
