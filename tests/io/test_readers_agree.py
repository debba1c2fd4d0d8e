"""`datasets` and `prepare` find the same task in the same files, and refuse the same faults."""

import gzip
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from gpusample import datasets, prepare
from gpusample.io import npz, ogb
from support.compare import assert_same
from support.ogb_folders import SPLIT, files, offline, their_class, write_folder  # noqa: F401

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
        (PLAIN | {"train_idx": np.int32([1, 0]), "test_idx": LAST}, [[1, 0], [], [2]], 2, None),
        (PLAIN | {"train_mask": FIRST, "valid_mask": LAST}, [[0], [2], []], 2, None),
        (PLAIN | {"valid_idx": [1]}, [[], [1], []], 2, None),
        (PLAIN | {"val_mask": FIRST, "valid_mask": LAST}, [[], [0], []], 2, None),
        (PLAIN | {"idx_train": [0], "validation_mask": LAST}, [[0], [2], []], 2, None),
        (PLAIN | {"train_ids": [1], "mask_val": LAST, "test_index": [0]}, [[1], [2], [0]], 2, None),
        (PLAIN | {"train": [2], "valid": FIRST, "test": [0, 1, 0]}, [[2], [0], [1]], 2, None),
        (PLAIN | {"valid": FIRST}, [[], [], []], 2, None),
        (PLAIN | {"train_idx": [[2], [0]], "val_idx": [1.0]}, [[2, 0], [1], []], 2, None),
        (
            PLAIN | {"train_mask": [0, 1, 1], "val_mask": [[1.0], [0], [0]]},
            [[1, 2], [0], []],
            2,
            None,
        ),
        (PLAIN | {"val_mask": FIRST, "valid_mask": [[7]]}, [[], [0], []], 2, None),
        (TYPED | {"a_y": [0, 1, 0], "test_idx": [0], "val_mask": LAST}, [[], [2], [0]], 2, "a"),
        (TYPED | {"a_y": [0, 1, 0], "a_val_idx": [0], "b_val_idx": [9]}, [[], [0], []], 2, "a"),
        (PLAIN | {"num_classes": 7}, [[], [], []], 7, None),
        (TYPED | {"b_train_idx": [1]}, [[1], [], []], 0, "b"),
        (TYPED | {"a_y": [0, 1, 0], "b_test_mask": LAST}, [[], [], []], 2, "a"),
        (TYPED | {"a_y": [0, 1, 0], "a_val_idx": [0], "b_val_idx": [1]}, [[], [0], []], 2, "a"),
    ],
)
@pytest.mark.filterwarnings("ignore:test_idx is empty")
def test_the_split_and_the_classes_are_found_in_an_archive(
    read_arrays, arrays, split, num_classes, target_type
):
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
        ({"train_idx": [True]}, ValueError, "'train_idx' .* each of the 3 nodes"),
        ({"train_idx": [np.nan]}, TypeError, "train_idx must be a list of node ids"),
        ({"train_idx": np.float16([2048])}, TypeError, "may have rounded"),
        ({"valid_idx": [-1]}, IndexError, "valid_idx holds the id -1"),
        ({"test_mask": [0, 0.5, 1]}, ValueError, "'test_mask' .* a 0 or 1"),
        ({"valid_mask": [True]}, ValueError, "'valid_mask' .* each of the 3 nodes"),
    ],
)
def test_a_split_that_does_not_fit_is_refused(read_arrays, arrays, error, message):
    with pytest.raises(error, match=message):
        read_arrays(PLAIN | arrays)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (PLAIN | {"train_idx_0": [0]}, "train_idx is empty, and data.train_idx_0 is not read"),
        (PLAIN | {"train_nid": [7]}, "train_idx is empty, because train_nid holds the id 7"),
        (PLAIN | {"train_masks": np.ones((3, 2), bool)}, "keep one column of 'train_masks'"),
        (PLAIN | {"valid_mask": [True, True]}, "val_idx is empty, because 'valid_mask' has 2"),
        (PLAIN | {"train_idx": [[0, 1]], "train_mask": LAST}, "train_idx comes from train_mask"),
        (PLAIN | {"train_idx": [0], "train_mask": LAST}, "select different nodes"),
        (TYPED | {"test_idx": [0]}, "data.test_idx .* of one node type"),
        (TYPED | {"a_y": [0, 1, 0], "b_test_idx": [0]}, r"data\['b'\].test_idx"),
        (TYPED | {"a_val_idx": [0], "b_val_idx": [0]}, "val_idx is empty"),
    ],
)
def test_a_split_that_is_not_read_is_named(read_arrays, arrays, message):
    with pytest.warns(UserWarning, match=message):
        read_arrays(arrays)


@pytest.mark.parametrize("stated", [2.5, -1, [2, 3]])
def test_an_invalid_num_classes_is_replaced_with_a_warning(read_arrays, stated):
    with pytest.warns(UserWarning, match="num_classes is .* no count"):
        assert read_arrays(PLAIN | {"num_classes": stated}).num_classes == 2


@pytest.mark.filterwarnings("error::UserWarning")
def test_arrays_that_only_resemble_a_split_get_no_warning(read_arrays):
    others = {"train_pos_edge_index": [[0], [1]], "test_loss": 1, "val_ids": [1], "num_edges": 2}
    read_arrays(PLAIN | others | {"val_idx": [0], "test_mask": [False] * 3, "num_classes": 2.0})


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (TYPED | {"a_to_b_edge_index": [[0], [0]]}, r"second array for \('a', 'to', 'b'\)"),
        (TYPED | {"a": [1]}, "'a' is the name of an array and of a node type"),
        ({"edge_index": [[np.inf], [0]]}, "'edge_index' is float64"),
    ],
)
def test_arrays_that_make_no_graph_are_refused(read_arrays, arrays, message):
    with pytest.raises(ValueError, match=message):
        read_arrays(arrays)


@pytest.mark.parametrize("arrays", [PLAIN | {"num_edges": 7}, TYPED | {"a_b_num_edges": 7}])
def test_a_wrong_num_edges_is_dropped_with_a_warning(read_arrays, arrays):
    with pytest.warns(UserWarning, match="num_edges' is 7, but there are 2 edges"):
        assert " 2 edges" in repr(read_arrays(arrays))


def test_no_edges_imply_no_nodes(read_arrays):
    assert read_arrays({"edge_index": np.zeros((2, 0), np.uint8)}).data.num_nodes == 0


def masked(**masks):
    return Data(x=torch.ones(3, 1), edge_index=torch.tensor(PLAIN["edge_index"]), **masks)


@pytest.mark.parametrize("mask", [LAST, np.array(LAST), torch.tensor([0, 0, 1])])
def test_the_masks_of_a_data_object_give_the_split(tmp_path, mask):
    assert prepare(masked(train_mask=mask), tmp_path).train_idx.tolist() == [2]


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.tensor([True, True]), "has 2 entries"),
        (torch.tensor([0, 1, 2]), "numbers other than 0 and 1"),
        (torch.ones(3, 2, dtype=torch.bool), "keep one column"),
        ("all", "train_mask must be a"),
    ],
)
def test_an_invalid_mask_leaves_the_split_empty_with_a_warning(tmp_path, mask, message):
    with pytest.warns(UserWarning, match=f"train_idx is empty, because .*{message}"):
        assert not len(prepare(masked(train_mask=mask), tmp_path).train_idx)


@pytest.mark.parametrize(
    ("key", "given", "kept"),
    [
        ("train_idx", FIRST, FIRST[:2]),
        ("train_idx", [[2], [0], [2]], [[0]]),
        ("idx_train", [2, 0, 2, 2], [0]),
        ("train", [1, 0, 0], [1, 0]),
    ],
)
def test_a_split_is_cut_with_the_nodes(tmp_path, key, given, kept):
    graph = prepare(PLAIN | {key: given}, tmp_path, limit_nodes=2)
    assert graph.train_idx.tolist() == [0] and graph.data[key].tolist() == kept


def edit(folder, table, old, new):
    file = folder / f"raw/{table}.csv.gz"
    text = gzip.decompress(file.read_bytes())
    assert old in text
    file.write_bytes(gzip.compress(text.replace(old, new)))


@pytest.mark.parametrize(
    ("name", "table", "old", "new"),
    [
        ("ogbn-arxiv", "edge", b"\n", b"\r"),
        ("ogbn-arxiv", "edge", b"\n", b",\r\n"),
        ("ogbn-arxiv", "../split/time/train", b"\n", b",\n\n"),
        ("ogbn-mag", "num-node-dict", b"author,paper\n7", b'\xef\xbb\xbf"author", paper,\n7.0'),
        ("ogbn-mag", "triplet-type-list", b"paper\n", b'"paper",\n,,\n'),
    ],
)
def test_an_ogb_table_that_a_spreadsheet_saved_is_read(read, tmp_path, name, table, old, new):
    write_folder(tmp_path / "clean", name)
    edit(write_folder(tmp_path, name), table, old, new)
    clean = prepare(name, tmp_path / "expected", root=tmp_path / "clean")
    if isinstance(found := read(name), datasets.Dataset):
        found = prepare(found, tmp_path / "graph")
    assert found.train_idx.tolist() == SPLIT["train"]
    assert array_checksums(tmp_path / "graph") == array_checksums(tmp_path / "expected")
    assert repr(found.data) == repr(clean.data)


def array_checksums(folder):
    return sorted(zlib.crc32(file.read_bytes()) for file in folder.rglob("*.npy"))


@pytest.mark.parametrize("missing", [b"", b"nan"])
def test_an_ogb_table_may_lack_a_feature(read, tmp_path, missing):
    edit(write_folder(tmp_path, "ogbn-arxiv"), "node-feat", b",0.5\n", b",%s\n" % missing)
    assert read("ogbn-arxiv").data.x.isnan().nonzero().tolist() == [[0, 2]]


@pytest.mark.parametrize(
    ("table", "old", "new", "message"),
    [
        ("num-node-dict", b"7,5", b"7", "num-node-dict.csv.gz: it needs a row of types"),
        ("num-node-dict", b"7,5", b"7.5,5", "num-node-dict.csv.gz: .* not a whole number"),
        ("num-node-dict", b"author", b"writer", "does not join two of the types"),
        ("triplet-type-list", b"writes,", b"", "triplet-type-list.csv.gz: .* does not join"),
    ],
)
def test_wrong_types_in_an_ogb_folder_are_refused(read, tmp_path, table, old, new, message):
    edit(write_folder(tmp_path, "ogbn-mag"), table, old, new)
    with pytest.raises(OSError, match=message):
        read("ogbn-mag")


@pytest.mark.parametrize(
    ("table", "old", "new", "message"),
    [
        ("node-label", b"\n", b",\n", "node-label.csv.gz has an empty last column"),
        ("node-feat", b"\n", b",\n", "node-feat.csv.gz has an empty last column"),
        ("node-label", b"\n", b",0\n", "y has 10 entries for 5 nodes"),
        ("node-label", b"3\n", b"3\n3\n", "has 6 rows, and should have 5"),
        ("node-feat", b"0.75,1.0,1.25", b"0.75,1.0", "node-feat.csv.gz: row 2 has 2 columns"),
        ("node-label", b"3\n", b"inf\n", "not a whole number"),
        ("edge", b"4,0", b"4,x", "edge.csv.gz: .*'x'"),
        ("node-label", b"3\n", b"2.5\n", "not a whole number"),
        ("edge", b"\n", b",1\n", "edge.csv.gz has 3 columns, and should have 2"),
        ("num-node-list", b"\n", b"\n5\n", "has 2 rows, and should have 1"),
        ("../split/time/train", b"0\n", b"0,", "train.csv.gz has 2 columns, and should have 1"),
        ("../split/time/train", b"3", b"5", "train_idx holds the id 5"),
        ("../split/time/test", b"2", b"-1", "test_idx holds the id -1"),
        ("../split/time/test", b"2", b"", "test.csv.gz is empty"),
        ("node_year", b"2001\n", b"", "has 4 rows, and should have 5"),
    ],
)
def test_an_ogb_table_of_the_wrong_shape_is_refused(read, tmp_path, table, old, new, message):
    folder = write_folder(tmp_path, "ogbn-arxiv")
    before = files(folder)
    edit(folder, table, old, new)
    with pytest.raises(OSError, match=message):
        read("ogbn-arxiv")
    assert files(folder) == before


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"edge_index": [[0, 1], [1, 2], [4, 0]]}, r"shape \(3, 2\), and not \(2, 3\)"),
        ({"edge_index": [[0, 1], [1, 2]]}, r"shape \(2, 2\), and not \(2, 3\)"),
        ({"edge_index": np.ones((2, 3))}, "must hold integers"),
        ({"edge_index": [[0, 1, 2], [1, 2, 5]]}, "edge_index holds the id 5"),
        ({"node_feat": np.ones(5)}, "not a row for each node"),
    ],
)
def test_an_ogb_archive_with_a_wrong_array_is_refused(read, tmp_path, arrays, message):
    folder = write_folder(tmp_path, "ogbn-papers100M")
    file, before = folder / "raw/data.npz", files(folder)
    with np.load(file) as good:
        arrays = dict(good) | arrays
    np.savez(file, **arrays)
    with pytest.raises((OSError, IndexError), match=message):
        read("ogbn-papers100M")
    assert files(folder) == before


@pytest.mark.parametrize("saved", [torch.ones(3), 5, (Data(x=torch.ones(5, 1)), None)])
def test_an_ogb_cache_that_holds_no_graph_is_refused(read, tmp_path, saved):
    cache = write_folder(tmp_path, "ogbn-arxiv") / ogb._CACHE
    cache.parent.mkdir()
    torch.save(saved, cache)
    with pytest.raises(OSError, match=r"holds no graph.*remove it"):
        read("ogbn-arxiv")


def test_a_name_given_as_a_path_is_looked_for_under_the_root(read, tmp_path):
    write_folder(tmp_path, "ogbn-arxiv")
    assert read(Path("ogbn-arxiv")).num_classes == 40


@pytest.mark.parametrize("name", ogb.NAMES)
def test_ogb_finds_in_our_cache_what_it_would_have_written(tmp_path, name):
    for root in ("ours", "theirs"):
        write_folder(tmp_path / root, name)
    datasets.ogb(name, tmp_path / "ours")
    with torch.serialization.safe_globals(npz.safe_classes()):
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
