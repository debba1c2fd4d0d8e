"""Taking in new edges and edited rows, against building a loader again."""

import copy
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch_geometric.data import Data
from torch_geometric.sampler import NeighborSampler

from benchmarks.baselines import pyg
from benchmarks.harness import contenders
from benchmarks.harness.checks import check_equal
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report, Section
from benchmarks.harness.timing import now
from gpusample import GPUNeighborLoader, datasets, load, prepare

_NODES, _EDGES, _FEATURES, _TIMES = 500_000, 5_000_000, 64, 10**6
_SHARE, _SEEDS, _ROWS, _FANOUTS = 0.001, 20, 100, [10, 10]
_NEW, _REFRESH, _PYG = "a new loader", "refresh()", "PyG, a new NeighborSampler"


def run(options: Options, report: Report) -> None:
    """Time `refresh` after an append and after edits of rows, and a temporal loader from `load`."""
    data = datasets.synthetic(options.scaled(_NODES), options.scaled(_EDGES, 1000), _FEATURES).data
    data.time = torch.randint(_TIMES, (data.num_edges,))
    report.describe(
        f"A synthetic graph of {data.num_nodes:,} nodes with {_FEATURES} features, and "
        f"{data.num_edges:,} edges with random times. Each time ends with a batch of {_SEEDS} "
        f"seeds and {_FANOUTS}, which PyG does not draw."
    )
    with report.section("append", f"After appending {_SHARE:.1%} of the edges") as section:
        _append(copy.copy(data), options, section)
    with report.section("rows", f"After editing {_ROWS} rows of x") as section:
        if contenders.has_gpu(options, section):
            _edit(data, options, section)
    with report.section("load", "Starting a temporal loader from a folder") as section:
        _start(data, options, section)


def _loader(data: object, options: Options, **more: object) -> GPUNeighborLoader:
    times = torch.full((_SEEDS,), _TIMES)
    given = {"time_attr": "time", "input_time": times, "seed": 0, "progress": False, **more}
    return GPUNeighborLoader(data, _FANOUTS, range(_SEEDS), device=options.device, **given)  # type: ignore[arg-type]


def _timed(make: Callable[[], GPUNeighborLoader], options: Options) -> tuple[float, Data]:
    """Return the milliseconds until a loader has given its first batch, and that batch."""
    start = now(options.device)
    loader = make()
    loader.set_epoch(0)
    batch = loader(range(_SEEDS))
    return 1e3 * (now(options.device) - start), batch.cpu()


def _refreshed(loader: GPUNeighborLoader, nodes: torch.Tensor | None = None) -> GPUNeighborLoader:
    loader.refresh(nodes)
    return loader


def _append(data: Data, options: Options, section: Section) -> None:
    loader, added = _loader(data, options), max(1, round(data.num_edges * _SHARE))
    loader(range(_SEEDS))  # compiles
    has_pyg = pyg.is_available(section)
    times: dict[str, list[float]] = {_NEW: [], _REFRESH: [], _PYG: []}
    for number in range(options.rounds):
        ends = data.edge_index[:, torch.randint(data.num_edges, (added,))]  # hubs get their share
        data.edge_index = torch.cat([data.edge_index, ends.flip(0)], 1)
        data.time = torch.cat([data.time, torch.randint(_TIMES, (added,))])
        apart = data.clone()  # which shares no CSR with the loader
        turns = {_NEW: partial(_loader, apart, options), _REFRESH: partial(_refreshed, loader)}
        batches = {}
        for name in sorted(turns, reverse=number % 2 == 1):  # the second finds memory just freed
            spent, batches[name] = _timed(turns[name], options)
            times[name].append(spent)
        check_equal(batches[_REFRESH], batches[_NEW], "the batch after refresh")
        if has_pyg:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Using 'NeighborSampler' without a 'pyg-lib'")
                start = now(options.device)
                NeighborSampler(apart, _FANOUTS, time_attr="time")
            times[_PYG].append(1e3 * (now(options.device) - start))
    _add(section, times)
    section.at_most("At most a fifth of a new loader", section.ratio(_REFRESH, _NEW), 0.2)


def _edit(data: Data, options: Options, section: Section) -> None:
    loader = _loader(data, options)
    times: dict[str, list[float]] = {_REFRESH: [], "refresh(nodes)": []}
    for _ in range(options.rounds):
        ids = torch.randint(data.num_nodes, (_ROWS,))
        for samples, nodes in zip(times.values(), (None, ids), strict=True):
            data.x[ids] += 1
            spent, batch = _timed(lambda: _refreshed(loader, nodes), options)  # noqa: B023
            check_equal(Data(batch.x), Data(data.x[batch.n_id]), "the batch after refresh")
            samples.append(spent)
    _add(section, times)


def _start(data: Data, options: Options, section: Section) -> None:
    keys = {"prepare(data, path)": None, 'prepare(data, path, time_attr="time")': "time"}
    times: dict[str, list[float]] = {name: [] for name in keys}
    options.root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=options.root) as scratch:
        paths = [Path(scratch, str(key)) for key in keys.values()]
        for path, key in zip(paths, keys.values(), strict=True):
            prepare(data, path, time_attr=key, progress=False)
        for _ in range(options.rounds):
            runs = [_timed(lambda p=path: _loader(load(p), options), options) for path in paths]  # type: ignore[misc]
            check_equal(runs[1][1], runs[0][1], "the batch from the stored order")
            for samples, (spent, _) in zip(times.values(), runs, strict=True):
                samples.append(spent)
    _add(section, times)


def _add(section: Section, times: dict[str, list[float]]) -> None:
    """Add a row for each name that has times. The first name is the baseline."""
    section.baseline = next(iter(times))
    for name, samples in times.items():
        if samples:
            section.add(name, samples, "ms")
