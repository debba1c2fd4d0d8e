"""No reader and no command lets a test node be trained on."""

import gzip

import numpy as np
import pandas
import pytest
import torch
from torch_geometric.data import Data

from gpusample import datasets, load, prepare
from gpusample.io.prepared import contents
from support.commands import check_refusal
from support.ogb_folders import write_folder

PAIR = pandas.DataFrame({"from": ["a"], "to": ["b"]})
ARRAYS = {"edge_index": [[0], [1]], "x": np.eye(6), "y": [0, 1] * 3}
SPLIT = {"train_idx": [0, 1, 2], "val_idx": [3], "test_idx": [4]}


def table(**columns):
    return pandas.DataFrame({"id": [*"abc"], **columns})


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"train_mask": True, "test_mask": [0, 1, 1]}, "train_idx and test_idx share 2 .* 'b'"),
        ({"split": ["train", "val", ""], "test_mask": [0, 1, 0]}, "val_idx and test_idx share 1"),
        ({"split": ["train", "train", "holdout"]}, "column 'split' has 'holdout'"),
        ({"Split": [0, 1, 2]}, "column 'Split' has '0'"),
        ({"subset": ["train", "test", "dev"]}, "column 'subset' has 'dev'"),
        ({"set": ["train", "train", "holdout"]}, "column 'set' has 'holdout'"),
        ({"train_mask": True, "is_test": [0, 0, 1]}, "train_idx and test_idx share 1"),
        ({"is_train": True, "test": [0, 0, 1]}, "train_idx and test_idx share 1"),
        ({"train_mask": True, "set": ["train", "train", "test"]}, "select different train nodes"),
        ({"train_mask": True, "holdout_mask": [0, 0, 1]}, "'holdout_mask' looks like a part"),
        ({"test_mask": ["F", "F", "T"]}, "column 'test_mask' has 'F'"),
        ({"train_mask": [1, 0, 2]}, "column 'train_mask' has '2'"),
        ({"split": ["train", "test", ""], "test_mask": [0, 0, 1]}, "'split' and .*'test_mask'"),
    ],
)
def test_a_doubtful_split_in_a_table_is_refused(tmp_path, columns, message):
    with pytest.raises(ValueError, match=message):
        datasets.tables(PAIR, table(**columns))
    with pytest.raises(ValueError, match=message):
        prepare(PAIR, tmp_path, nodes=table(**columns))


@pytest.mark.parametrize(
    "columns",
    [
        {"split": [" Train", "n/a", "TEST"]},
        {"set": ["training", None, "test"]},
        {"is_train": [True, False, False], "is_test": [False, False, True]},
        {"train": ["yes", "no", "no"], "test": [0, None, 1]},
        {"train_idx": [1, 0, 0], "test_idx": [0, 0, 1]},
        {"train_mask": [1, 0, 0], "is_test": [0, 0, 1]},
        {"test_mask": [0, 0, 1], "split": ["train", "", ""]},
        {"test_mask": [0, 0, 1], "split": ["train", "", "test"]},
    ],
    ids=lambda columns: "+".join(columns),
)
def test_each_form_of_a_split_in_a_table_is_read(columns):
    dataset = datasets.tables(PAIR, table(**columns))
    assert (dataset.train_idx.tolist(), dataset.test_idx.tolist()) == ([0], [2])
    assert dataset.data.x is None


@pytest.mark.parametrize(
    ("columns", "features"),
    [
        ({"mode": ["train", "bus", "train"], "x": 1}, None),
        ({"train": [1, 0, 0], "bus": [0, 1, 1]}, None),
        ({"train": [0.7, 0.2, 1], "test": [0.5, 0.1, 0]}, None),
        ({"stage": ["dev", "test", "dev"], "is_dev": [1, 0, 1]}, None),
        ({"split": [0.5, 2, 3]}, "split"),
    ],
)
def test_a_column_that_only_resembles_a_split_is_not_read_as_one(columns, features):
    dataset = datasets.tables(PAIR, table(**columns), features=features)
    assert not len(dataset.train_idx) and len(dataset.data.x) == 3


def test_a_whole_split_leaves_other_flags_among_the_features():
    nodes = table(train_mask=[1, 0, 0], test_mask=[0, 0, 1], is_valid=[1, 1, 0])
    dataset = datasets.tables(PAIR, nodes)
    assert dataset.data.x.tolist() == [[1], [1], [0]] and not len(dataset.val_idx)


def test_a_split_column_that_begins_far_down_is_read():
    ids = ["a", "b", *map(str, range(3000))]
    nodes = pandas.DataFrame({"id": ids, "split": [None] * 3000 + ["train", "test"]})
    assert datasets.tables(PAIR, nodes).test_idx.tolist() == [3001]
    nodes = pandas.DataFrame({"id": ids, "part": ["train"] * 3001 + ["test"]})
    assert datasets.tables(PAIR, nodes).test_idx.tolist() == [3001]


@pytest.mark.parametrize("source", ["g.npz", "g.pt", "folder"])
def test_overlapping_split_arrays_are_refused(run, files, source):
    arrays = ARRAYS | SPLIT | {"train_idx": [0, 4]}
    files({"folder/README": ""})
    np.savez("g.npz", **arrays)
    torch.save(Data(**{key: torch.tensor(value) for key, value in arrays.items()}), "g.pt")
    for key, array in arrays.items():
        np.save(f"folder/{key}", array)
    for command in f"train {source}", f"demo --dataset {source}", f"prepare {source} graph":
        result = run(*command.split(), *(["--no-progress"] if "prepare" in command else []))
        check_refusal(result, "train_idx and test_idx share 1 node, such as 4")


def test_an_overlap_in_an_ogb_folder_is_refused(tmp_path):
    split = write_folder(tmp_path, "ogbn-arxiv") / "split/time"
    (split / "test.csv.gz").write_bytes(gzip.compress(b"0\n"))
    with pytest.raises(OSError, match="train_idx and test_idx share"):
        datasets.ogb("ogbn-arxiv", tmp_path)


def test_a_stored_overlap_opens_but_is_not_trained_on(run, files, monkeypatch):
    dataset = datasets.synthetic(60, 200, 2, 2)
    dataset.test_idx[0] = dataset.train_idx[0]
    with pytest.raises(ValueError, match="share 1 node"):
        prepare(dataset, "graph")
    monkeypatch.setattr(contents, "check_disjoint", lambda *_: None)
    prepare(dataset, "graph")
    assert load("graph").test_idx.equal(dataset.test_idx)
    check_refusal(run("train", "graph"), "share 1 node")
    check_refusal(run("demo", "--dataset", "graph"), "share 1 node")


@pytest.mark.filterwarnings("ignore:.*_idx is empty")
@pytest.mark.parametrize(
    "arrays",
    [
        {"test_masks": np.eye(6, 2, dtype=bool)},
        {"test_idx_0": [4], "train_idx_0": [0, 1, 2]},
        {"test_nid": [9]},
        {"holdout_idx": [4]},
        {"split": [0, 0, 0, 1, 2, 2]},
    ],
    ids=lambda arrays: next(iter(arrays)),
)
def test_train_draws_no_split_in_place_of_one_that_it_cannot_read(run, files, arrays):
    np.savez("g.npz", **ARRAYS, **arrays)
    prepare("g.npz", "graph")
    for source in "g.npz", "graph":
        check_refusal(run("train", source), f"({'|'.join(arrays)}) looks like .* a split")
