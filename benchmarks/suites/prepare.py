"""Preparing a graph on disk, and what it saves later."""

import shutil
import tempfile
from pathlib import Path

from benchmarks import graphs
from benchmarks.options import Options
from benchmarks.processes import probe
from benchmarks.report import Report, Section
from gpusample import datasets, prepare

_TENTH, _FULL = "a tenth of the twin", "the twin"
_LOAD, _SORT = "from load(path)", "from edge_index in RAM"
_MOST_PROCESSES = 2  # each writes or reads the whole graph
_Runs = dict[str, list[dict[str, float]]]


def run(options: Options, report: Report) -> None:
    """Time and peak memory of `prepare` at two sizes, and the first batch from `load`."""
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
                runs[name].append(probe("preparing", {}, folder=folder, path=path))

        with report.section("time", "Time to prepare") as section:
            _growth(section, runs, "seconds", "s")
        with report.section("memory", "Peak anonymous memory, beyond the imports") as section:
            _growth(section, runs, "memory", "MiB")
            section.at_most("At most 1 GiB for the twin", section.median(_FULL), 1024, "MiB")

        with report.section("first_batch", "Time to the first batch, on the CPU") as section:
            times: dict[str, list[float]] = {_SORT: [], _LOAD: []}
            for _ in repeats:
                for name, source in ((_SORT, None), (_LOAD, path)):
                    result = probe("first_batch", {}, folder=folders[_FULL], path=source)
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
