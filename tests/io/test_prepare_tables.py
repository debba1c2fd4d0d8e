"""`prepare` from tables, from SciPy's matrices and from a saved `Data`."""

import pickle
from pathlib import Path

import numpy as np
import pandas
import pytest
import scipy.sparse
import torch
from torch_geometric.data import Data, HeteroData

from gpusample import GPUNeighborLoader, datasets, load, prepare
from gpusample.io.tables import database
from support.tables import EDGES, GRAPH, NODES, plain


def edges_of(graph):
    """Return a graph's `edge_index`, in the order of the edges' ids."""
    (batch,) = GPUNeighborLoader(graph, [-1], batch_size=graph.num_nodes, device="cpu")
    return batch.n_id[batch.edge_index[:, batch.e_id.argsort()]]


def test_the_prepare_command_keeps_the_ids_of_tables(files, run):
    files({"e.csv": EDGES, "n.csv": NODES})
    status, _, bars = run("prepare", "e.csv", "graph", "--nodes", "n.csv", "--label", "5")
    assert status == 0 and "Reading n.csv: 100%" in bars and "Reading e.csv: 5.00 rows" in bars
    graph = pickle.loads(pickle.dumps(load("graph", verify=True)))
    assert plain(graph) | {"edge_index": edges_of(graph).tolist()} == GRAPH
    assert graph.node_ids.nodes("NAN").tolist() == [1]
    assert not list(Path("graph").glob("*/~*"))


@pytest.mark.parametrize("prefix", ["", "é"])
def test_chunks_and_reverses_agree_with_pandas(files, tune, prefix):
    tune(CHUNK_BYTES=1024)
    rng = np.random.default_rng(0)
    ids = pandas.Index([f"{prefix}{n}" if prefix else n for n in rng.permutation(5000)])
    ends, x = rng.integers(5000, size=(2, 9000)), rng.random(5000, np.float32)
    edges = pandas.DataFrame({"a": ids[ends[0]], "b": ids[ends[1]], "t": np.arange(9000)})
    edges.to_parquet("e.parquet", row_group_size=1000)
    nodes = pandas.DataFrame({"id": ids, "x": x})
    graph = prepare("e.parquet", "graph", nodes=nodes, columns={"time": "t"}, undirected=True)
    dataset = datasets.tables(edges, nodes, time="t", undirected=True)
    assert np.array_equal(dataset.data.edge_index[:, :9000], ends)
    assert edges_of(graph).equal(dataset.data.edge_index)
    assert graph.edge_time.equal(dataset.data.edge_time)
    assert graph.node_ids.tolist() == ids.tolist() and np.array_equal(graph.x[:, 0], x)
    assert prepare(dataset, "part", limit_nodes=9).node_ids.tolist() == ids[:9].tolist()


def test_prepare_keeps_node_ids_by_type(files):
    files({"e.csv": EDGES})
    graph = prepare({("a", "to", "b"): "e.csv"}, "graph", undirected=True)
    assert graph.node_ids["a"].tolist() == ["007", "C#", "NA", "NAN"]
    assert graph.node_ids["b"][-1] == "NAN" and graph.num_edges == 10


def test_a_graph_that_is_not_from_tables_has_no_node_ids(files):
    data = Data(edge_index=torch.tensor([[0], [1]]), num_nodes=2, class_names="mine")
    graph = prepare(data, "graph")
    assert graph.node_ids is None and graph.class_names == "mine"


def test_a_stopped_run_leaves_the_earlier_graph(files, monkeypatch):
    files({"e.csv": EDGES, "graph/.gpusample-lock": "", "graph/arrays-00000000/~spill/a.tmp": ""})
    prepare("e.csv", "graph")
    before = sorted(Path("graph").rglob("*"))
    assert not Path("graph/arrays-00000000").exists()

    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(database, "wait", stop)
    with pytest.raises(KeyboardInterrupt):
        prepare("e.csv", "graph", undirected=True)
    assert sorted(Path("graph").rglob("*")) == before and load("graph").num_edges == 5


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_a_scipy_matrix_becomes_weighted_edges(files, tune, layout):
    tune(CHUNK_EDGES=2)
    dense = np.array([[0, 2, 0, 0], [0, 0, 0, 0], [3, 4, 0, 0], [0, 0, 0, 0]], np.float32)
    scipy.sparse.save_npz("a.npz", scipy.sparse.coo_array(dense).asformat(layout))
    graph, data = prepare("a.npz", "graph"), datasets.npz("a.npz").data
    for edge_index, weights in (
        (edges_of(graph), graph.edge_weight),
        (data.edge_index, data.edge_weight),
    ):
        found = zip(*edge_index.tolist(), weights.tolist(), strict=True)
        assert sorted(found) == [(0, 1, 2), (2, 0, 3), (2, 1, 4)]
    assert graph.num_nodes == data.num_nodes == 4


@pytest.mark.parametrize(
    ("matrix", "message"),
    [(scipy.sparse.eye(2, 3).tocsr(), "is square"), (scipy.sparse.eye(2), "dia format.*tocsr")],
)
def test_a_matrix_of_the_wrong_shape_or_format_is_refused(files, matrix, message):
    scipy.sparse.save_npz("a.npz", matrix)
    with pytest.raises(ValueError, match=f"^a.npz: .*{message}"):
        prepare("a.npz", "graph")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_graph_from_torch_save_is_read(files, zipped):
    data = Data(
        x=torch.eye(3), edge_index=torch.tensor([[0, 2], [1, 1]]), train_idx=torch.tensor([2])
    )
    typed = HeteroData(a={"x": data.x}, a__to__a={"edge_index": data.edge_index})
    allowed = set(torch.serialization.get_safe_globals())
    for graph, name in (data, "a.pt"), (typed, "b.pt"):
        torch.save(graph, name, _use_new_zipfile_serialization=zipped)
    graph = prepare("a.pt", "graph")
    assert edges_of(graph).equal(data.edge_index) and graph.train_idx.tolist() == [2]
    assert datasets.resolve("b.pt", reverse_relations=True).data.num_edges == 4
    assert set(torch.serialization.get_safe_globals()) == allowed


class Touching:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_no_code_in_a_saved_graph_runs(files):
    torch.save(Data(x=Touching()), "a.pt")
    with pytest.raises(ValueError, match=r"^a.pt: .*weights_only on; if you trust it"):
        prepare("a.pt", "graph")
    assert not Path("ran").exists()
    files({"a.pt": Path("a.pt").read_bytes()[:200]})
    with pytest.raises(ValueError, match=r"^a.pt: it is cut short"):
        prepare("a.pt", "graph")
