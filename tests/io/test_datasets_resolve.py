"""`datasets.resolve`, and the table of readers that it shares with `prepare` and the commands."""

from pathlib import Path

import numpy as np
import pandas
import pytest
import scipy.sparse
import torch
from torch_geometric.data import Data

from gpusample import datasets, load, prepare

EDGES = np.array([[0, 1, 2], [1, 2, 3]])
FRAME = pandas.DataFrame({"source": EDGES[0], "target": EDGES[1]})
MATRIX = scipy.sparse.coo_array((np.ones(3), tuple(EDGES)), shape=(4, 4))
DATA = Data(edge_index=torch.from_numpy(EDGES), num_nodes=4)


def write_parts(path):
    Path(path).mkdir()
    FRAME[:1].to_csv(f"{path}/part-0.csv", index=False)
    FRAME[1:].to_csv(f"{path}/part-1.csv", index=False)


def write_arrays(path):
    Path(path).mkdir()
    np.save(f"{path}/edge_index.npy", EDGES)


WRITERS = {
    "edges.csv": lambda path: FRAME.to_csv(path, index=False),
    "edges.tsv.gz": lambda path: FRAME.to_csv(path, index=False, sep="\t"),
    "edges.parquet": FRAME.to_parquet,
    "parts": write_parts,
    "graph.npz": lambda path: np.savez(path, edge_index=EDGES),
    "matrix.npz": lambda path: scipy.sparse.save_npz(path, MATRIX),
    "edges.npy": lambda path: np.save(path, EDGES),
    "arrays": write_arrays,
    "graph.pt": lambda path: torch.save(DATA, path),
    "prepared": lambda path: prepare(DATA, path),
}


@pytest.mark.parametrize("path", WRITERS)
def test_resolve_prepare_and_the_commands_take_the_same_paths(run, files, path):
    WRITERS[path](path)
    dataset = datasets.resolve(path)
    status, _, error = run("prepare", path, "by-command", "--no-progress")
    if path == "prepared":  # the one source that `prepare` recognizes only to refuse it
        graphs = [dataset.to_data()]
        assert status == 1 and "prepared already" in error
        with pytest.raises(ValueError, match="prepared already"):
            prepare(path, "by-call")
    else:
        graphs = [dataset.data, prepare(path, "by-call").to_data(), load("by-command").to_data()]
    for graph in graphs:
        assert graph.edge_index.tolist() == EDGES.tolist()

    # Most of these formats hold no labels, which the commands find only after reading the graph.
    assert f"{dataset.name} has no labels" in run("train", path)[2]
    assert f"{dataset.name} has no x, no y" in run("demo", "--dataset", path)[2]


@pytest.mark.parametrize("order", ["C", "F"])
def test_tensors_from_npy_files_can_be_edited_without_changing_the_files(files, order):
    x = np.arange(8, dtype=np.float32).reshape(4, 2)
    write_arrays("arrays")
    np.save("arrays/x.npy", x.copy(order))
    assert datasets.resolve("arrays").data.x.add_(1).tolist() == (x + 1).tolist()
    assert np.array_equal(np.load("arrays/x.npy"), x)


@pytest.mark.parametrize(("name", "nodes"), [("synthetic", 20_000), ("products-twin:0.001", 2449)])
def test_resolve_generates_graphs_by_name(name, nodes):
    dataset = datasets.resolve(name)
    assert (dataset.name, dataset.data.num_nodes) == (name, nodes)


@pytest.mark.parametrize(
    ("name", "message"),
    [("cora", "unknown dataset 'cora'.*ogbn-arxiv"), ("products-twin:big", "is no number")],
)
def test_resolve_refuses_unknown_names(name, message):
    with pytest.raises(ValueError, match=message):
        datasets.resolve(name)
