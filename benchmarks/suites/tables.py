"""Preparing a graph from Parquet and CSV tables with string ids."""

import contextlib
import io
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.baselines import pandas_tables
from benchmarks.harness import graphs
from benchmarks.harness.memory import Peak
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report
from benchmarks.suites.fresh_process import call_in_fresh_process
from gpusample import GPUNeighborLoader, datasets, load, prepare

_TENTH, _FULL = "a tenth of the twin", "the twin"
_MEASURES = {"seconds": ("Time", "s"), "cpu": ("CPU time", "s"), "memory": ("Peak memory", "MiB")}
_LINEAR = 1.25  # a larger hash table misses the cache more often
_OURS, _TUTORIAL, _VECTORIZED = "prepare", "pandas and PyG's recipe", "pandas, vectorized, and PyG"
_FORMATS = {"Parquet": "parquet", "CSV": "csv"}
_CHECKED_NODES = 1000


def run(options: Options, report: Report) -> None:
    """Measure `prepare` from tables at two sizes, and against pandas with PyG."""
    sizes = {_TENTH: graphs.twin_folder(options, 0.1), _FULL: graphs.twin_folder(options)}
    report.describe(
        "The synthetic twin of ogbn-products, as a table of edges and one of nodes with ids of ten "
        "characters. Each figure is one fresh process; memory is anonymous, beyond the imports. "
        "pandas and PyG leave the sorted graph in memory, and `prepare` also saves it."
    )
    for form, suffix in _FORMATS.items():
        results = {}
        for size, arrays in sizes.items():
            with tempfile.TemporaryDirectory(prefix=".", dir=arrays.parent) as folder:
                prepare(datasets.synthetic(100, 1000), Path(folder, "graph"))  # compiles
                _write_tables(arrays, Path(folder), suffix)
                names = (_OURS, _TUTORIAL, _VECTORIZED) if size == _TENTH else (_OURS,)
                for name in names:
                    given = {"name": name, "folder": folder, "suffix": suffix, "arrays": arrays}
                    results[f"{name}, {size}"] = call_in_fresh_process(
                        _measure_conversion, {}, **given
                    )

        small, large = (f"{_OURS}, {size}" for size in sizes)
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
                for baseline in (_TUTORIAL, _VECTORIZED):
                    ratio = section.ratio(f"{baseline}, {_TENTH}", small)
                    section.at_least(f"2x as fast as {baseline}", ratio, 2)


def _id(node: str) -> str:
    """Return SQL for an id of ten characters, like ogbn-products' product codes, in no order."""
    return f"'B0' || lpad(hex({node} * 2654435761 % 4294967296), 8, '0')"


def _write_tables(arrays: Path, folder: Path, suffix: str) -> None:
    """Write the tables `edges` and `nodes`, with a column for each feature."""
    import duckdb
    import pandas

    edges, x, y = (np.load(arrays / f"{key}.npy", mmap_mode="r") for key in graphs.ARRAYS)
    features = {f"x{at}": column for at, column in enumerate(np.ascontiguousarray(x.T))}
    tables = {
        "edges": ({"s": edges[0], "t": edges[1]}, f"{_id('s')} AS source, {_id('t')} AS target"),
        "nodes": (
            {"n": np.arange(len(y)), "y": y, **features},
            f"{_id('n')} AS id, 'class ' || lpad(y::VARCHAR, 2, '0') AS kind, * EXCLUDE (n, y)",
        ),
    }
    with duckdb.connect(config={"temp_directory": str(folder / "spill")}) as connection:
        for name, (columns, select) in tables.items():
            connection.register(name, pandas.DataFrame(columns, copy=False))
            file = str(folder / f"{name}.{suffix}")
            connection.execute(f"COPY (SELECT {select} FROM {name}) TO ?", [file])


def _measure_conversion(name: str, folder: str, suffix: str, arrays: str) -> dict[str, float]:
    """Return one contender's time and memory. `prepare`'s graph is checked against `arrays`."""
    import duckdb  # noqa: F401 (these count among the imports)
    import pandas

    import gpusample.backends.cpu.backend  # noqa: F401

    edges, nodes = (Path(folder, f"{table}.{suffix}") for table in ("edges", "nodes"))
    path, read = Path(folder, "graph"), getattr(pandas, f"read_{suffix}")
    with Peak() as peak, contextlib.redirect_stdout(io.StringIO()):
        begin, cpu_begin = time.perf_counter(), time.process_time()
        if name == _OURS:
            prepare(edges, path, nodes=nodes, columns={"label": "kind"}, progress=False)
        else:
            pandas_tables.read_and_sort(read, edges, nodes, name == _VECTORIZED)
        result = {"seconds": time.perf_counter() - begin, "cpu": time.process_time() - cpu_begin}
    result["memory"] = peak.mib()
    if name == _OURS:
        result["edges"] = _check(path, Path(arrays))
    return result


def _check(path: Path, arrays: Path) -> int:
    """Check the edges into some nodes, and their neighbors' rows. Return the edge count."""
    graph = load(path, progress=False)
    edges, x, y = (np.load(arrays / f"{key}.npy", mmap_mode="r") for key in graphs.ARRAYS)
    seeds = torch.arange(0, len(y), max(1, len(y) // _CHECKED_NODES))
    (batch,) = GPUNeighborLoader(
        graph, [-1], input_nodes=seeds, batch_size=len(seeds), device="cpu"
    )
    n_id = batch.n_id.numpy()
    assert graph.num_edges == edges.shape[1]
    assert np.array_equal(n_id[batch.edge_index], edges[:, batch.e_id])
    assert np.array_equal(batch.x, x[n_id]) and np.array_equal(batch.y, y[n_id])
    return graph.num_edges
