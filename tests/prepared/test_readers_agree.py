"""`datasets` and `prepare` find the same task in the same files, and refuse the same faults."""

import gzip

import numpy as np
import pytest
import torch

from gpusample import datasets, prepare
from gpusample.datasets import _ogb
from support.compare import assert_same
from support.ogb_folders import files, offline, their_class, write_folder  # noqa: F401

PLAIN = {"edge_index": [[0, 1], [1, 2]], "y": [0, 1, 0]}
TYPED = {"a_num_nodes": 3, "b_num_nodes": 3, "a_b_edge_index": PLAIN["edge_index"]}
FIRST, LAST = [True, False, False], [False, False, True]


@pytest.fixture(params=["datasets", "prepare"])
def read(request, tmp_path):
    if request.param == "datasets":
        return lambda source: datasets.resolve(source, tmp_path)
    return lambda source: prepare(source, tmp_path / "graph", root=tmp_path)


@pytest.fixture
def read_arrays(read, tmp_path):
    def read_arrays(arrays):
        np.savez(tmp_path / "graph.npz", **arrays)
        return read(tmp_path / "graph.npz")

    return read_arrays


@pytest.mark.parametrize(
    ("arrays", "split", "num_classes", "target_type"),
    [
        (PLAIN | {"train_idx": np.int32([2, 0]), "test_idx": LAST}, [[2, 0], [], [2]], 2, None),
        (PLAIN | {"train_mask": FIRST, "valid_mask": LAST}, [[0], [2], []], 2, None),
        (PLAIN | {"valid_idx": [1]}, [[], [1], []], 2, None),
        (PLAIN | {"val_mask": FIRST, "valid_mask": LAST}, [[], [0], []], 2, None),
        (PLAIN | {"num_classes": 7}, [[], [], []], 7, None),
        (TYPED | {"b_train_idx": [1]}, [[1], [], []], 0, "b"),
        (TYPED | {"a_y": [0, 1, 0], "b_test_mask": LAST}, [[], [], []], 2, "a"),
        (TYPED | {"a_y": [0, 1, 0], "a_val_idx": [0], "b_val_idx": [1]}, [[], [0], []], 2, "a"),
    ],
)
def test_the_task_in_an_archive(read_arrays, arrays, split, num_classes, target_type):
    graph = read_arrays(arrays)
    found = graph.train_idx, graph.val_idx, graph.test_idx
    assert [ids.tolist() for ids in found] == split
    assert {ids.dtype for ids in found} == {torch.int64}
    assert (graph.num_classes, graph.target_type) == (num_classes, target_type)


@pytest.mark.parametrize(
    ("arrays", "error", "message"),
    [
        ({"train_idx": [3]}, IndexError, "train_idx holds the id 3"),
        ({"train_idx": [[0, 1]]}, TypeError, "train_idx must be a list of node ids"),
        ({"valid_mask": [True]}, ValueError, "'valid_mask' .* each of the 3 nodes"),
    ],
)
def test_a_split_that_does_not_fit(read_arrays, arrays, error, message):
    with pytest.raises(error, match=message):
        read_arrays(PLAIN | arrays)


@pytest.mark.parametrize(
    ("table", "old", "new", "message"),
    [
        ("node-label", b"\n", b",\n", "node-label.csv.gz has an empty last column"),
        ("node-feat", b"\n", b",\n", "node-feat.csv.gz has an empty last column"),
        ("node-label", b"\n", b",0\n", "y has 10 entries for 5 nodes"),
        ("node-label", b"3\n", b"3\n3\n", "has 6 rows, and should have 5"),
        ("node_year", b"2001\n", b"", "has 4 rows, and should have 5"),
    ],
)
def test_an_ogb_table_of_the_wrong_shape(read, tmp_path, table, old, new, message):
    folder = write_folder(tmp_path, "ogbn-arxiv")
    file, before = folder / f"raw/{table}.csv.gz", files(folder)
    file.write_bytes(gzip.compress(gzip.decompress(file.read_bytes()).replace(old, new)))
    with pytest.raises(OSError, match=message):
        read("ogbn-arxiv")
    assert files(folder) == before


@pytest.mark.parametrize("name", _ogb.NAMES)
def test_ogb_finds_in_our_cache_what_it_would_have_written(tmp_path, name):
    for root in ("ours", "theirs"):
        write_folder(tmp_path / root, name)
    datasets.ogb(name, tmp_path / "ours")
    with torch.serialization.safe_globals(_ogb._cached_classes()):
        ours, theirs = (
            their_class()(name, str(tmp_path / root))[0].to_dict() for root in ("ours", "theirs")
        )
    counts = [int(fields.pop("num_nodes", 0)) for fields in (ours, theirs)]
    assert counts[0] == counts[1]
    assert ours.pop("num_nodes_dict", None) == theirs.pop("num_nodes_dict", None)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)

    ours, theirs = (datasets.ogb(name, tmp_path / root).data for root in ("ours", "theirs"))
    assert_same(ours, theirs)
    assert all(nodes.x.is_contiguous() for nodes in theirs.node_stores if "x" in nodes)
