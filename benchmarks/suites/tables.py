"""Preparing a graph from Parquet and CSV tables with string ids."""

import tempfile
from pathlib import Path

from benchmarks import graphs, tables
from benchmarks.options import Options
from benchmarks.processes import probe
from benchmarks.report import Report
from benchmarks.tables import OURS, TUTORIAL, VECTORIZED
from gpusample import datasets, prepare

_TENTH, _FULL = "a tenth of the twin", "the twin"
_MEASURES = {"seconds": ("Time", "s"), "cpu": ("CPU time", "s"), "memory": ("Peak memory", "MiB")}
_LINEAR = 1.25  # a larger hash table misses the cache more often


def run(options: Options, report: Report) -> None:
    """Time and peak memory of `prepare` from tables at two sizes, and against pandas with PyG."""
    sizes = {_TENTH: graphs.twin_folder(options, 0.1), _FULL: graphs.twin_folder(options)}
    report.describe(
        "The synthetic twin of ogbn-products, as a table of edges and one of nodes with ids of ten "
        "characters. Each figure is one fresh process; memory is anonymous, beyond the imports. "
        "pandas and PyG leave the sorted graph in memory, and `prepare` also saves it."
    )
    for form, suffix in tables.FORMATS.items():
        results = {}
        for size, arrays in sizes.items():
            with tempfile.TemporaryDirectory(prefix=".", dir=arrays.parent) as folder:
                prepare(datasets.synthetic(100, 1000), Path(folder, "graph"))  # compiles
                tables.write(arrays, Path(folder), suffix)
                for name in (OURS, TUTORIAL, VECTORIZED) if size == _TENTH else (OURS,):
                    given = {"name": name, "folder": folder, "suffix": suffix, "arrays": arrays}
                    results[f"{name}, {size}"] = probe("converting", {}, **given)

        small, large = (f"{OURS}, {size}" for size in sizes)
        more = results[large]["edges"] / results[small]["edges"]
        for key, (title, unit) in _MEASURES.items():
            with report.section(f"{suffix}_{key}", f"{title}, from {form}") as section:
                for name, result in results.items():
                    section.add(name, [result[key]], unit)
                if key == "memory":
                    section.at_most("At most 4 GiB for the twin", section.median(large), 4096, unit)
                    continue
                claim = f"Grows with the edges ({more:.3g}x), to within a quarter"
                section.at_most(claim, section.ratio(large, small), _LINEAR * more)
                for rival in (TUTORIAL, VECTORIZED):
                    ratio = section.ratio(f"{rival}, {_TENTH}", small)
                    section.at_least(f"2x as fast as {rival}", ratio, 2)
