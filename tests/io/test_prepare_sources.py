"""Each kind of source, against the functions that read it into memory."""

import shutil
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch

from gpusample import datasets, load, prepare
from gpusample.cli import main
from gpusample.core import tuning
from gpusample.io import npz, ogb
from support.compare import assert_same
from support.ogb_folders import files, offline, their_class, write_folder  # noqa: F401
from support.prepared_folders import as_data

RNG = np.random.default_rng(0)
HOMOGENEOUS = {
    "edge_index": RNG.integers(30, size=(200, 2)).astype(">u2").T,
    "x": RNG.random((30, 5)),
    "y": RNG.integers(4, size=(30, 1), dtype=np.int8),
    "train_mask": RNG.random(30) < 0.5,
    "edge_attr": np.asfortranarray(RNG.random((200, 3), np.float32)),
    "year": np.array(2020),
}
HETEROGENEOUS = {
    "paper_num_nodes": np.array(30),
    "author_num_nodes": np.array(9),
    **{f"paper_{key}": HOMOGENEOUS[key] for key in ("x", "y", "train_mask")},
    "author_writes_paper_edge_index": RNG.integers([[9], [30]], size=(2, 200), dtype=np.int32),
    "author_writes_paper_time": RNG.integers(99, size=200),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "CHUNK_EDGES", 16)
    monkeypatch.setattr(tuning, "CHUNK_BYTES", 512)
    monkeypatch.chdir(tmp_path)


def check_same(source, dataset, **options):
    graph = prepare(source, "graph", **options)
    assert_same(as_data(graph), dataset.data)
    assert (graph.num_classes, graph.target_type) == (dataset.num_classes, dataset.target_type)
    assert getattr(graph, "edge_types", None) == getattr(dataset.data, "edge_types", None)
    assert getattr(graph, "node_types", None) == getattr(dataset.data, "node_types", None)
    for key in ("train_idx", "val_idx", "test_idx"):
        assert torch.equal(getattr(graph, key), getattr(dataset, key))
    part = prepare(source, "graph", limit_nodes=3, **options)
    assert_same(as_data(part), as_data(prepare(dataset, "expected", limit_nodes=3)))


def as_folder(arrays, folder):
    folder.mkdir()
    for key, array in arrays.items():
        np.save(folder / key, array)
    return folder


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("arrays", [HOMOGENEOUS, HETEROGENEOUS], ids=["plain", "typed"])
@pytest.mark.parametrize("form", ["npz", "compressed", "opened", "folder", "mapped", "paths"])
def test_prepare_reads_named_arrays_in_every_form(tmp_path, arrays, form):
    arrays = dict(sorted(arrays.items())) if form == "folder" else arrays  # files have no order
    np.savez("plain.npz", **arrays)
    np.savez_compressed("small.npz", **arrays)
    folder = as_folder(arrays, tmp_path / "arrays")
    with np.load("small.npz") as opened:
        sources = {"npz": "plain.npz", "compressed": tmp_path / "small.npz", "opened": opened}
        sources |= {"folder": folder, "paths": {key: folder / f"{key}.npy" for key in arrays}}
        sources["mapped"] = {key: np.load(folder / f"{key}.npy", mmap_mode="r") for key in arrays}
        check_same(sources[form], datasets.npz("plain.npz"))


@pytest.mark.parametrize("name", ogb.NAMES)
def test_prepare_reads_ogb_from_raw_files_its_cache_and_its_class(tmp_path, name):
    folder = write_folder(tmp_path / "root", name)
    before = files(folder)
    write_folder(tmp_path / "other", name)
    expected = datasets.ogb(name, "other")
    check_same(name, expected, root="root")
    assert files(folder) == before

    with torch.serialization.safe_globals(npz.safe_classes()):
        check_same(their_class()(name, "root"), expected)
    shutil.rmtree(folder / "raw")
    check_same(name, expected, root="root")


@pytest.mark.parametrize("file", ["raw/edge", "raw/node-feat", "split/time/test"])
def test_prepare_refuses_an_ogb_file_that_is_cut_short(tmp_path, file):
    table = write_folder(tmp_path, "ogbn-arxiv") / f"{file}.csv.gz"
    table.write_bytes(table.read_bytes()[:-12])
    with pytest.raises(OSError, match="download the dataset again"):
        prepare("ogbn-arxiv", "graph", root=".")


@pytest.mark.parametrize("form", ["compressed", "folder"])
def test_arrays_are_never_whole_in_memory(tmp_path, monkeypatch, form):
    monkeypatch.setattr(tuning, "CHUNK_EDGES", 2**13)
    monkeypatch.setattr(tuning, "CHUNK_BYTES", 2**18)
    edges = np.arange(10**6, dtype=np.int32).reshape(2, -1) % [[997], [991]]
    arrays = {"edge_index": edges.astype(np.int32), "x": np.ones((1000, 1000), np.uint8)}
    arrays["edge_time"] = np.zeros(edges.shape[1])
    np.savez_compressed("big.npz", **arrays)
    source = "big.npz" if form == "compressed" else as_folder(arrays, tmp_path / "arrays")
    prepare(HOMOGENEOUS, "graph", undirected=True)  # compiles
    tracemalloc.start()  # it sees NumPy's allocations
    try:
        prepare(source, "graph", undirected=True)
        assert tracemalloc.get_traced_memory()[1] < 10**6  # each array takes 4 MB
    finally:
        tracemalloc.stop()


def test_the_prepare_command_writes_and_reports_a_graph(capsys):
    np.savez("in.npz", edge_index=[[0, 1, 3], [1, 2, 0]])
    assert main(["prepare", "in.npz", "a/b", "--undirected", "--limit-nodes", "3"]) == 0
    out, err = capsys.readouterr()
    assert "3 nodes, 4 edges" in out and "Sorting edges" in err
    assert as_data(load("a/b")).edge_index.tolist() == [[0, 1, 1, 2], [1, 2, 0, 1]]
    assert main(["prepare", "products-twin:0.0001", "a/b", "--no-progress"]) == 0
    assert capsys.readouterr().err == "" and load("a/b").num_classes == 47


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("cora", "unknown dataset 'cora'"),
        ("gone.npz", "gone.npz is not a file"),
        ("gone.npy", "gone.npy"),
        ("ogbn-arxiv", "--download"),
        ("cut.npz", "cut short"),
        ("short.npz", "cannot read 'edge_index' (it is cut short)"),
        ("flipped.npz", "Bad CRC"),
        ("objects.npz", "cannot read 'x' (it holds object)"),
        ("floats.npz", "must be integers"),
        ("lines.npy", "shape (2, number of edges)"),
        ("cut", "cannot read 'edge_index'"),
        ("empty", "holds no .npy files"),
        ("done", "prepared already"),
    ],
)
def test_bad_sources_get_one_line(tmp_path, capsys, source, message):
    edges = np.arange(12).reshape(2, 6)
    np.savez("good.npz", edge_index=edges)
    good = (tmp_path / "good.npz").read_bytes()
    (tmp_path / "cut.npz").write_bytes(good[:-30])
    (tmp_path / "flipped.npz").write_bytes(good.replace(edges.tobytes(), edges[::-1].tobytes()))
    np.savez("objects.npz", edge_index=edges, x=np.array([{}]))
    np.savez("floats.npz", edge_index=edges / 2)
    np.save("lines.npy", edges.T)
    file = as_folder({"edge_index": edges}, tmp_path / "cut") / "edge_index.npy"
    file.write_bytes(file.read_bytes()[:-8])
    with zipfile.ZipFile("short.npz", "w") as archive:
        archive.write(file, file.name)
    (tmp_path / "empty").mkdir()
    prepare("good.npz", "done")

    assert main(["prepare", source, "graph", "--no-progress"]) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
    assert not (tmp_path / "graph").exists()
