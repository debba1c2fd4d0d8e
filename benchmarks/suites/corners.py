"""Corner cases: hubs, many attributes, weighted set-up and second loaders.

Each is measured in a fresh process, against PyG and at ten times the size.
"""

import dataclasses
import itertools
import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader

from benchmarks.baselines import pyg
from benchmarks.harness import checks
from benchmarks.harness.contenders import OURS, PYG
from benchmarks.harness.memory import Peak
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report, Section
from benchmarks.harness.timing import epochs, now
from benchmarks.harness.workload import Workload
from benchmarks.suites.fresh_process import call_in_fresh_process
from gpusample.core.graph import CPU

_DEGREE, _TIMES = 20, 10**6
_WARM_UP = 0.002  # a size at which hubs are still long enough to take their own code paths
_HELD_BATCHES = 4  # that are made while memory is watched
_USUAL, _LARGE = OURS["cpu"], f"{OURS['cpu']}, 10x the size"
_RESOLUTION = 1.0  # MiB, below which resident memory says more about malloc than about a loader
_TIMED = {
    "batch": "a batch",
    "set-up": "the constructor",
    "second loader": "the constructor and a first batch; PyG is handed the first loader's sampler",
}


@dataclass(frozen=True)
class Corner:
    """A corner case: a workload for each size, where 1 is the usual one, and what is timed."""

    title: str
    make: Callable[[float], Workload]
    timed: Literal["batch", "set-up", "second loader"]
    not_in_pyg: tuple[str, ...] = ()  # the options that PyG's nearest workload leaves out


def _count(usual: int, size: float, least: int = 2) -> int:
    return max(least, round(usual * size))


def _random(edges: int, batch_size: int) -> Workload:
    nodes = max(edges // _DEGREE, batch_size)
    data = Data(edge_index=torch.randint(nodes, (2, edges)), num_nodes=nodes)
    return Workload("random graph", data, [10, 10], torch.arange(batch_size), batch_size)


def _weighted(workload: Workload) -> Workload:
    workload.data.edge_weight = torch.empty(workload.data.num_edges).uniform_(0.01, 1)
    return dataclasses.replace(workload, sampling={"weight_attr": "edge_weight"})


def _timed(workload: Workload) -> Workload:
    workload.data.time = torch.randint(_TIMES, (workload.data.num_edges,))
    inputs = {"input_time": torch.randint(_TIMES // 2, _TIMES, workload.seeds.shape)}
    return dataclasses.replace(workload, sampling={"time_attr": "time"}, inputs=inputs)


def _edges(usual: int, size: float) -> Workload:
    return _random(_count(usual, size, 100), _count(256, size))


def _star(size: float) -> Data:
    """Return a graph whose node 0 has an edge from each of the others, in random order."""
    leaves = torch.randperm(_count(200_000, size)).add_(1)
    return Data(edge_index=torch.stack([leaves, leaves * 0]), num_nodes=len(leaves) + 1)


def _hub_draw(size: float) -> Workload:
    seeds = torch.zeros(1, dtype=torch.int64)
    return _weighted(Workload("star", _star(size), [_count(10_000, size)], seeds, 1))


def _hub_induced(size: float) -> Workload:
    data, count = _star(size), _count(256, size)
    data.edge_index = torch.cat([data.edge_index, data.edge_index.flip(0)], dim=1)
    seeds, sampling = data.edge_index[0, :count], {"subgraph_type": "induced", "disjoint": True}
    return Workload("undirected star", data, [10, 10], seeds.clone(), count, sampling=sampling)


def _scalars(size: float) -> Workload:
    workload = _random(_count(2_000_000, min(size, 1), 100), _count(256, min(size, 1)))
    for number in range(_count(100, size)):
        workload.data[f"a{number}"] = torch.rand(workload.data.num_nodes)
    return workload


CORNERS = {
    "second_temporal": Corner(
        "A second temporal loader", lambda size: _timed(_edges(5_000_000, size)), "second loader"
    ),
    "second_weighted": Corner(
        "A second weighted loader", lambda size: _weighted(_edges(5_000_000, size)), "second loader"
    ),
    "hub_draw": Corner("A large weighted fanout at a hub", _hub_draw, "batch"),
    "hub_induced": Corner(
        "Disjoint induced batches beside a hub", _hub_induced, "batch", ("disjoint",)
    ),
    "scalars": Corner("Many scalar node attributes", _scalars, "batch"),
    "weighted_set_up": Corner(
        "Weighted set-up", lambda size: _weighted(_edges(10_000_000, size)), "set-up"
    ),
}


def _measure_corner(key: str, ours: bool, size: float, seconds: float) -> dict[str, Any]:
    """Return a case's milliseconds, MiB and output size, without imports and compiling."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using 'NeighborSampler' without a 'pyg-lib'")
        _measure(CORNERS[key], ours, _WARM_UP, 0)
        return _measure(CORNERS[key], ours, size, seconds)


def _measure(corner: Corner, ours: bool, size: float, seconds: float) -> dict[str, Any]:
    torch.manual_seed(0)
    workload = corner.make(size)
    if not ours:
        kept = {k: v for k, v in workload.sampling.items() if k not in corner.not_in_pyg}
        workload = dataclasses.replace(workload, sampling=kept)

    def build(first: Any = None) -> Any:
        if ours:  # which finds the first loader's index by itself
            return workload.loader(CPU, prefetch=0)
        order = {"batch_size": workload.batch_size, "shuffle": True}
        shared = first and first.node_sampler
        return NeighborLoader(**workload.arguments(), **order, neighbor_sampler=shared)

    first = build() if corner.timed == "second loader" else None
    with Peak() as peak:
        begin = now(CPU)
        loader = build(first)
        result: dict[str, Any] = {"time": 1e3 * (now(CPU) - begin)}
        batches = epochs(loader)
        for batch in itertools.islice(batches, _HELD_BATCHES):
            output = sum(value.nbytes for _, value in batch if isinstance(value, Tensor))
    result |= {"memory": peak.mib(), "output": output, "workload": str(workload)}

    if corner.timed == "batch":
        result["time"] = _median(lambda: next(batches), seconds)
    elif corner.timed == "set-up":
        result["output"] = workload.data.num_edges
    else:
        result["time"] = _median(lambda: next(iter(build(first))), seconds)
        result["constructor"] = _median(lambda: build(first), seconds)
    (checks.check_star if "subgraph_type" in workload.sampling else checks.check)(batch, workload)
    return result


def _median(work: Callable[[], object], seconds: float) -> float:
    """Repeat `work` for `seconds`, and return its median time in milliseconds."""
    times: list[float] = []
    while not times or sum(times) < seconds:
        begin = now(CPU)
        work()
        times.append(now(CPU) - begin)
    return 1e3 * statistics.median(times)


def run(options: Options, report: Report) -> None:
    """Time hubs, scalar attributes, weighted set-up and second loaders, at two sizes."""
    report.describe(
        "Each run is a fresh process on the CPU, with no prefetching and no workers. Memory is "
        "the extra peak over the constructor and four batches."
    )
    for key, corner in CORNERS.items():
        with report.section(key, corner.title) as section:
            compared = {_USUAL: (True, 1), _LARGE: (True, 10)}
            if pyg.is_available(section, corner.make(0)):
                compared[PYG] = False, 1
            runs: dict[str, list[dict[str, Any]]] = {name: [] for name in compared}
            for _ in range(options.processes):
                for name, (ours, size) in compared.items():
                    given = {"ours": ours, "size": size * options.scale, "seconds": options.seconds}
                    runs[name].append(call_in_fresh_process(_measure_corner, {}, key=key, **given))
            _add_results(section, corner, runs)


def _add_results(section: Section, corner: Corner, runs: dict[str, list[dict[str, Any]]]) -> None:
    """Add the times and memory of all runs to the section, and the ratios between them."""
    for key, unit in (("time", "ms"), ("constructor", "ms"), ("memory", "MiB")):
        for name, results in runs.items():
            if key in results[0]:
                detail = results[0]["workload"] if key == "time" else ""
                section.add(f"{key}: {name}", [result[key] for result in results], unit, detail)
    section.notes.append(f"Timed: {_TIMED[corner.timed]}.")
    section.notes += [f"PyG runs without {name}, which it refuses." for name in corner.not_in_pyg]

    def ratio(key: str, above: str, below: str) -> float:
        least = _RESOLUTION if key == "memory" else 0
        top, bottom = (statistics.median(r[key] for r in runs[name]) for name in (above, below))
        return max(top, least) / max(bottom, least)

    growth = f"the output grows {ratio('output', _LARGE, _USUAL):.3g}x"
    for key in ("time", "memory"):
        if PYG in runs:
            section.add(f"{key}, relative to PyG's", [ratio(key, _USUAL, PYG)], "times")
        section.add(f"{key}, at 10x the size", [ratio(key, _LARGE, _USUAL)], "times", growth)
