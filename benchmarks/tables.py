"""A graph as tables with string ids, and the ways from those to sorted edges."""

import contextlib
import io
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.sampler.utils import to_csc

from benchmarks import graphs
from benchmarks.memory import Peak
from gpusample import GPUNeighborLoader, load, prepare

OURS, TUTORIAL, VECTORIZED = "prepare", "pandas and PyG's recipe", "pandas, vectorized, and PyG"
FORMATS = {"Parquet": "parquet", "CSV": "csv"}
_CHECKED_NODES = 1000


def _id(node: str) -> str:
    """SQL for ten characters, like the product codes behind ogbn-products, in no order."""
    return f"'B0' || lpad(hex({node} * 2654435761 % 4294967296), 8, '0')"


def write(arrays: Path, folder: Path, suffix: str) -> None:
    """Writes `edges` and `nodes`, with a column for each feature."""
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


def converting(name: str, folder: str, suffix: str, arrays: str) -> dict[str, float]:
    """One contender's cost. The graph that `prepare` writes is checked against `arrays`."""
    import duckdb  # noqa: F401 (these count among the imports)
    import pandas

    import gpusample.backends.cpu.backend  # noqa: F401

    edges, nodes = (Path(folder, f"{table}.{suffix}") for table in ("edges", "nodes"))
    path, read = Path(folder, "graph"), getattr(pandas, f"read_{suffix}")
    with Peak() as peak, contextlib.redirect_stdout(io.StringIO()):
        begin, cpu_begin = time.perf_counter(), time.process_time()
        if name == OURS:
            prepare(edges, path, nodes=nodes, columns={"label": "kind"}, progress=False)
        else:
            _with_pandas(read, edges, nodes, name == VECTORIZED)
        result = {"seconds": time.perf_counter() - begin, "cpu": time.process_time() - cpu_begin}
    result["memory"] = peak.mib()
    if name == OURS:
        result["edges"] = _check(path, Path(arrays))
    return result


def _with_pandas(read: Callable, edge_file: Path, node_file: Path, vectorized: bool) -> None:
    """Up to the sorted edges that PyG's loader makes, in memory. Nothing is saved.

    PyG's tutorial on CSV files maps ids through a dict. `Index.get_indexer` is pandas' own way.
    """
    nodes, edges = read(node_file).set_index("id"), read(edge_file)
    if vectorized:
        ends = np.stack([nodes.index.get_indexer(edges[end]) for end in ("source", "target")])
        edge_index = torch.from_numpy(ends)
    else:
        mapping = {id: node for node, id in enumerate(nodes.index.unique())}
        edge_index = torch.tensor([[mapping[id] for id in edges[e]] for e in ("source", "target")])
    y = torch.tensor(nodes.pop("kind").factorize(sort=True)[0])
    x = torch.tensor(np.ascontiguousarray(nodes.to_numpy(np.float32)))
    to_csc(Data(x=x, y=y, edge_index=edge_index))


def _check(path: Path, arrays: Path) -> int:
    """Compares the edges into some nodes, and their neighbors' rows. Returns the edge count."""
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
