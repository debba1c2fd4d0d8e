"""OGB's datasets, as five-node folders in its layout."""

import functools
import http.server
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.data import HeteroData

from gpusample import datasets
from gpusample.io import ogb
from gpusample.io.ogb import download_folder
from support.ogb_folders import EDGES, RELATIONS, SPLIT, YEARS, X, Y, files, offline, write_folder  # noqa: F401

CACHE = "processed/geometric_data_processed.pt"


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The path of ogbn-arxiv's archive on a local server, which takes the place of OGB's."""
    site = tmp_path / "site"
    write_folder(site, "ogbn-arxiv").rename(site / "arxiv")
    archive = shutil.make_archive(site / "arxiv", "zip", site, "arxiv")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:

        def download_locally(url, *rest):
            download_folder(f"http://127.0.0.1:{server.server_port}/{Path(url).name}", *rest)

        monkeypatch.setattr(ogb, "download_folder", download_locally)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield Path(archive)
        server.shutdown()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("name", "num_classes"),
    [("ogbn-arxiv", 40), ("ogbn-products", 47), ("ogbn-papers100M", 172), ("ogbn-mag", 349)],
)
def test_ogb_loads_from_raw_files_and_then_from_the_cache(tmp_path, capsys, name, num_classes):
    folder = write_folder(tmp_path, name)
    first = datasets.ogb(name, tmp_path)
    shutil.rmtree(folder / "raw")
    for dataset in (first, datasets.resolve(name, tmp_path)):
        hetero = name == "ogbn-mag"
        nodes = dataset.data["paper"] if hetero else dataset.data
        edges = dataset.data["cites"] if hetero else dataset.data
        assert dataset.target_type == ("paper" if hetero else None)
        assert (dataset.name, dataset.num_classes) == (name, num_classes)
        assert nodes.num_nodes == 5 and type(nodes.num_nodes) is int
        assert nodes.x.tolist() == X and nodes.x.is_contiguous() and nodes.x.dtype == torch.float32
        assert nodes.y.tolist() == ([*Y[:4], -1] if name == "ogbn-papers100M" else Y)
        assert nodes.y.dtype == torch.int64
        if name == "ogbn-products":
            assert edges.edge_index.t().tolist() == [e for u, v in EDGES for e in ([u, v], [v, u])]
        else:
            assert edges.edge_index.t().tolist() == EDGES
            assert nodes.year.tolist() == YEARS and nodes.year.dtype == torch.int64
        assert edges.edge_index.is_contiguous()
        split = dataset.train_idx, dataset.val_idx, dataset.test_idx
        assert [ids.tolist() for ids in split] == list(SPLIT.values())
    assert capsys.readouterr().out == ""


def test_mag_is_heterogeneous(tmp_path):
    write_folder(tmp_path, "ogbn-mag")
    data = datasets.ogb("ogbn-mag", tmp_path).data
    assert isinstance(data, HeteroData) and data.edge_types == RELATIONS
    assert data.num_nodes_dict == {"author": 7, "paper": 5}
    data = datasets.resolve("ogbn-mag", tmp_path, reverse_relations=True).data
    assert data["paper", "rev_writes", "author"].edge_index.tolist() == [[1, 2, 0], [0, 1, 4]]


def test_ogb_finds_a_pyg_folder(tmp_path):
    write_folder(tmp_path, "ogbn-arxiv").rename(tmp_path / "ogbn_arxiv_pyg")
    assert datasets.ogb("ogbn-arxiv", tmp_path).data.y.tolist() == Y


def test_ogb_does_not_download_unasked(tmp_path):
    with pytest.raises(FileNotFoundError, match="download=True"):
        datasets.ogb("ogbn-arxiv", tmp_path / "root")
    assert not (tmp_path / "root").exists()


@pytest.mark.parametrize(
    ("lost", "message"), [("RELEASE_v1.txt", "has no RELEASE_v1"), ("raw/edge.csv.gz", "complete")]
)
def test_ogb_leaves_an_incomplete_folder_alone(tmp_path, lost, message):
    folder = write_folder(tmp_path, "ogbn-arxiv")
    (folder / lost).unlink()
    before = files(folder)
    with pytest.raises(OSError, match=message):
        datasets.ogb("ogbn-arxiv", tmp_path, download=True)
    assert files(folder) == before


def test_ogb_names_a_damaged_cache(tmp_path):
    cache = write_folder(tmp_path, "ogbn-arxiv") / CACHE
    datasets.ogb("ogbn-arxiv", tmp_path)
    cache.write_bytes(cache.read_bytes()[:100])
    with pytest.raises(OSError, match=f"{CACHE} is there, remove it"):
        datasets.ogb("ogbn-arxiv", tmp_path)


def test_an_interrupted_first_load_leaves_no_cache(tmp_path, monkeypatch):
    def save_half(_, stream):
        stream.write(b"PK")
        raise KeyboardInterrupt

    write_folder(tmp_path, "ogbn-arxiv")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "save", save_half)
        datasets.ogb("ogbn-arxiv", tmp_path)
    assert datasets.ogb("ogbn-arxiv", tmp_path).data.y.tolist() == Y


def test_ogb_keeps_the_callers_safe_globals(tmp_path):
    write_folder(tmp_path, "ogbn-arxiv")
    with torch.serialization.safe_globals([np.dtype]):
        before = set(torch.serialization.get_safe_globals())
        datasets.ogb("ogbn-arxiv", tmp_path)
        assert set(torch.serialization.get_safe_globals()) == before


@pytest.mark.parametrize("fault", ["missing", "cut short"])
def test_a_failed_download_does_not_block_the_next(tmp_path, served, fault):
    root, archive = tmp_path / "root", served.read_bytes()
    served.unlink()
    if fault == "cut short":
        served.write_bytes(archive[:200])
    with pytest.raises(OSError, match="cannot download"):
        datasets.ogb("ogbn-arxiv", root, download=True)
    assert list(root.iterdir()) == []

    served.write_bytes(archive)
    assert datasets.resolve("ogbn-arxiv", root, download=True).data.y.tolist() == Y
    assert [path.name for path in root.iterdir()] == ["ogbn_arxiv"]
    served.unlink()
    assert datasets.ogb("ogbn-arxiv", root, download=True).data.y.tolist() == Y


def test_a_download_replaces_the_empty_folders_that_ogb_left(tmp_path, served):
    (tmp_path / "root/ogbn_arxiv/raw").mkdir(parents=True)
    assert datasets.ogb("ogbn-arxiv", tmp_path / "root", download=True).data.y.tolist() == Y


def test_ogb_refuses_an_unknown_name():
    with pytest.raises(ValueError, match=r"'ogbn-proteins'.*ogbn-arxiv"):
        datasets.ogb("ogbn-proteins")


def test_ogb_says_what_to_install_without_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ogb", None)
    with pytest.raises(ImportError, match="pip install ogb"):
        datasets.ogb("ogbn-arxiv", tmp_path)


def test_ogb_is_not_imported_and_so_checks_no_version(tmp_path):
    write_folder(tmp_path, "ogbn-arxiv")
    script = """
import sys
sys.modules["outdated"] = None  # so that a failure stays offline too
from gpusample import datasets
for source in ("raw files", "cache"):
    datasets.ogb("ogbn-arxiv", sys.argv[1])
assert "ogb" not in sys.modules
"""
    checkout = Path(__file__).parents[2]
    command = [sys.executable, "-c", script, tmp_path]
    assert subprocess.check_output(command, cwd=checkout, text=True) == ""
