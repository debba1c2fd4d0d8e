"""Preparing a graph on disk, and what it saves later."""

import dataclasses
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import graphs
from benchmarks.harness.checks import check
from benchmarks.harness.memory import Peak
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report, Section
from benchmarks.harness.timing import now
from benchmarks.suites.fresh_process import call_in_fresh_process
from gpusample import datasets, load, prepare
from gpusample.core.graph import CPU

_TENTH, _FULL = "a tenth of the twin", "the twin"
_LOAD, _SORT = "from load(path)", "from edge_index in RAM"
_MOST_PROCESSES = 2  # each writes or reads the whole graph
_Runs = dict[str, list[dict[str, float]]]


def run(options: Options, report: Report) -> None:
    """Measure `prepare`'s time and peak memory at two sizes, and the first batch from `load`."""
    folders = {_TENTH: graphs.twin_folder(options, 0.1), _FULL: graphs.twin_folder(options)}
    report.describe(
        "The synthetic twin of ogbn-products, from memory-mapped .npy files. Each run is a fresh "
        "process, with warm compile and page caches; imports are not counted."
    )
    repeats = range(min(options.processes, _MOST_PROCESSES))
    with tempfile.TemporaryDirectory(prefix=".", dir=folders[_FULL].parent) as scratch:
        path = Path(scratch, "graph")
        prepare(datasets.synthetic(100, 1000), path, progress=False)  # compiles
        runs: _Runs = {name: [] for name in folders}
        for _ in repeats:
            for name, folder in folders.items():
                shutil.rmtree(path)
                runs[name].append(
                    call_in_fresh_process(_measure_prepare, {}, folder=folder, path=path)
                )

        with report.section("time", "Time to prepare") as section:
            _growth(section, runs, "seconds", "s")
        with report.section("memory", "Peak anonymous memory, beyond the imports") as section:
            _growth(section, runs, "memory", "MiB")
            section.at_most("At most 1 GiB for the twin", section.median(_FULL), 1024, "MiB")

        with report.section("first_batch", "Time to the first batch, on the CPU") as section:
            times: dict[str, list[float]] = {_SORT: [], _LOAD: []}
            for _ in repeats:
                for name, source in ((_SORT, None), (_LOAD, path)):
                    result = call_in_fresh_process(
                        _measure_first_batch, {}, folder=folders[_FULL], path=source
                    )
                    times[name].append(result["seconds"])
            for name, samples in times.items():
                section.add(name, samples, "s")
            section.baseline = _SORT
            section.at_least("5x sooner from load", section.ratio(_SORT, _LOAD), 5)


def _growth(section: Section, runs: _Runs, key: str, unit: str) -> None:
    edges = {name: results[0]["edges"] for name, results in runs.items()}
    for name, results in runs.items():
        section.add(name, [result[key] for result in results], unit, f"{edges[name]:,} edges")
    more = edges[_FULL] / edges[_TENTH]
    claim = f"Grows no faster than the edges ({more:.3g}x)"
    section.at_most(claim, section.ratio(_FULL, _TENTH), more)


def _measure_prepare(folder: str, path: str) -> dict[str, float]:
    """Return the seconds and MiB that `prepare` takes on a folder of arrays."""
    import gpusample.backends.cpu.backend  # noqa: F401 (Numba counts among the imports)

    arrays = {key: np.load(Path(folder, f"{key}.npy"), mmap_mode="r") for key in graphs.ARRAYS}
    with Peak() as peak:
        begin = now(CPU)
        prepare(arrays, path, progress=False)
        seconds = now(CPU) - begin
    return {"seconds": seconds, "memory": peak.mib(), "edges": arrays["edge_index"].shape[1]}


def _measure_first_batch(folder: str, path: str | None) -> dict[str, float]:
    """Time the first CPU batch: from `load(path)`, or else from an `edge_index` in RAM."""
    workload = graphs.products(Path(folder))
    # Numba's import and its cache cost either way the same, whatever the graph's size.
    tiny = datasets.synthetic(100, 1000).data
    next(iter(dataclasses.replace(workload, data=tiny, seeds=torch.arange(8)).loader(CPU)))
    begin = now(CPU)
    data = load(path, progress=False) if path else workload.data
    batches = iter(dataclasses.replace(workload, data=data).loader(CPU))
    batch = next(batches)
    seconds = now(CPU) - begin
    check(batch, workload)
    return {"seconds": seconds}
