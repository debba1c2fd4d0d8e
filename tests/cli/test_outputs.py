"""No command loses a user's file: not to a full disk, and not by writing over an input."""

import os
import stat
from pathlib import Path

import numpy as np
import pytest
import torch

from gpusample import GPUGraphSAINTLoader, datasets, prepare
from gpusample.cli import train
from support.commands import check_refusal
from support.disks import full_disk, snapshot
from support.ogb_folders import write_folder

EDGES = "from,to\n0,1\n1,2\n"
NODES = "id,kind\n" + "".join(f"{node},{'ab'[node % 2]}\n" for node in range(400))
QUICK = "--epochs", "1", "--fanouts", "2", "--device", "cpu"
OUTPUTS = [("--save", "m.pt"), ("--predictions", "out.csv"), ("--predictions", "out.parquet")]


@pytest.fixture
def inputs(files, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    files({"parts/p1.csv": EDGES, "far/p2.csv": EDGES, "e.csv": EDGES, "n.csv": NODES})
    files({"nodes/part-0.csv": NODES, "k=v.csv": EDGES})
    Path("parts/p2.csv").symlink_to("../far/p2.csv")
    Path("alias").symlink_to("parts")
    Path("link.csv").symlink_to("e.csv")
    Path("arrays").mkdir()
    np.save("arrays/edge_index.npy", [[0], [1]])
    write_folder(tmp_path / "data", "ogbn-arxiv")
    prepare("e.csv", "graph")
    return tmp_path


@pytest.mark.parametrize(
    "command",
    [
        "train parts --predictions parts/p1.csv",
        "train parts --predictions parts/new.csv",
        "train parts --predictions far/p2.csv",
        "train alias --predictions far/../parts/p1.csv",
        "train ~/parts --save alias/m.pt",
        "train e.csv --predictions link.csv",
        "train link.csv --save ~/e.csv",
        "train e.csv --nodes nodes --predictions nodes/part-0.csv",
        "train a:to:b=parts --predictions parts/p1.csv",
        "train a:to:b=k=v.csv --predictions k=v.csv",
        "train a:to:b=e.csv --nodes b=~/nodes --save nodes/m.pt",
        "train arrays --save arrays/edge_index.npy",
        "train graph --save graph/manifest.json",
        "train ogbn-arxiv --save data/ogbn_arxiv/raw/edge.csv.gz",
        "train e.csv --save out.csv --predictions ./out.csv",
        "prepare parts alias/graph",
        "prepare e.csv nodes/graph --nodes nodes",
        "prepare a:to:b=parts parts/day=1",
        "prepare arrays arrays/graph",
        "prepare ogbn-arxiv data/ogbn_arxiv/processed",
    ],
)
def test_an_output_is_kept_apart_from_the_inputs(run, inputs, command):
    before = snapshot(inputs)
    check_refusal(run(*command.split()), "would (overwrite|be written into) .*another path")
    assert snapshot(inputs) == before


def test_prepare_does_not_remove_the_arrays_that_it_reads(inputs):
    (folder,) = Path("graph").glob("arrays-*")
    np.save(folder / "edge_index.npy", [[0], [1]])
    before = snapshot(inputs)
    for source in folder, {"edge_index": folder / "edge_index.npy"}:
        with pytest.raises(ValueError, match="would overwrite graph/arrays-"):
            prepare(source, "graph")
    assert snapshot(inputs) == before


def test_an_output_may_lie_beside_the_inputs(run, inputs):
    assert run("prepare", "parts", "parts2", "--no-progress")[0] == 0
    assert run("prepare", "ogbn-arxiv", "data/arxiv", "--no-progress")[0] == 0


@pytest.mark.parametrize(("option", "name"), OUTPUTS)
def test_a_full_disk_leaves_the_earlier_file(run, files, tmp_path, monkeypatch, option, name):
    writer = "save_model" if option == "--save" else "save_predictions"
    monkeypatch.setattr(train, writer, full_disk(100)(getattr(train, writer)))
    files({"e.csv": EDGES, "n.csv": NODES, name: "earlier"})
    before = snapshot(tmp_path)
    arguments = "e.csv", "--nodes", "n.csv", "--label", "kind", option, name
    status, _, errors = run("train", *arguments, *QUICK)
    assert status == 1 and f"cannot write {name}" in errors
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(("option", "name"), OUTPUTS)
def test_a_replaced_file_keeps_its_permissions(run, files, option, name):
    files({"e.csv": EDGES, "n.csv": NODES, name: "earlier"})
    os.chmod(name, 0o600)
    arguments = "e.csv", "--nodes", "n.csv", "--label", "kind", option, name
    assert run("train", *arguments, *QUICK)[0] == 0
    assert Path(name).read_bytes() != b"earlier" and stat.S_IMODE(os.stat(name).st_mode) == 0o600


def test_a_replaced_graph_keeps_its_permissions(inputs):
    for path in Path("graph").rglob("*"):
        path.chmod(0o750 if path.is_dir() else 0o640)
    prepare("e.csv", "graph", nodes="n.csv", columns={"label": "kind"})
    modes = {stat.filemode(path.stat().st_mode) for path in Path("graph").rglob("*")}
    assert modes == {"drwxr-x---", "-rw-r-----"}


def test_a_full_disk_leaves_no_cache_of_ogb(tmp_path):
    folder = write_folder(tmp_path, "ogbn-arxiv")
    with pytest.raises(OSError, match=r"cannot write .*geometric_data_processed"), full_disk(100):
        datasets.ogb("ogbn-arxiv", tmp_path)
    assert list((folder / "processed").iterdir()) == []


def test_a_full_disk_leaves_no_norms(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "save", full_disk(100)(torch.save))
    data = datasets.synthetic(500, 5000, 2, 2).data
    with pytest.raises(OSError, match=r"cannot write .*gpugraphsaintloader"):
        GPUGraphSAINTLoader(data, 9, 2, sample_coverage=1, save_dir=tmp_path, device="cpu")
    assert list(tmp_path.iterdir()) == []
