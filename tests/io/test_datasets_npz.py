import numpy as np
import pytest
import torch

from gpusample import datasets

EDGES = np.array([[0, 1, 2], [1, 2, 0]], np.int32)
NODES = {
    "num_nodes": 4,
    "x": np.asfortranarray(np.arange(8, dtype=np.uint8).reshape(4, 2)),
    "y": np.array([[0], [2], [1], [-1]], np.int32),
    "train_mask": [True, False, False, False],
    "val_mask": [False, False, True, False],
    "test_mask": [False, True, False, False],
}
LIBRARY = {
    **{f"paper_{key}": value for key, value in NODES.items()},
    "author_num_nodes": 3,
    "paper_topic_num_nodes": 9,
    "paper_author_edge_index": EDGES,
    "paper_author_rank": [3, 1, 2],
    "paper_is_about_paper_topic_edge_index": [[3], [8]],
    "paper_paper_edge_index": EDGES,
    "version": 2,
}


@pytest.fixture
def save(tmp_path):
    def save(arrays):
        np.savez_compressed(tmp_path / "ring.npz", **arrays)
        return tmp_path / "ring.npz"

    return save


def check_task(dataset, nodes):
    assert nodes.num_nodes == 4 and type(nodes.num_nodes) is int
    assert nodes.x.dtype == torch.float32 and nodes.x.is_contiguous()
    assert nodes.x.tolist() == NODES["x"].tolist()
    assert nodes.y.dtype == torch.int64 and nodes.y.tolist() == [0, 2, 1, -1]
    split = dataset.train_idx, dataset.val_idx, dataset.test_idx
    assert [ids.tolist() for ids in split] == [[0], [2], [1]]
    assert (dataset.name, dataset.num_classes) == ("ring", 3)


def test_npz_reads_a_homogeneous_graph(save):
    dataset = datasets.npz(save({"edge_index": EDGES, **NODES}))
    check_task(dataset, dataset.data)
    assert dataset.target_type is None
    assert dataset.data.edge_index.dtype == torch.int64
    assert dataset.data.edge_index.tolist() == EDGES.tolist()


def test_npz_reads_timed_edges_without_labels_or_a_split(save):
    time = np.array([2**62 + 1, 5, 6], ">i8")
    dataset = datasets.npz(save({"edge_index": EDGES, "time": time, "sign": np.int8([1, -1, 1])}))
    data = dataset.data
    assert (data.num_nodes, data.x, data.y, dataset.num_classes) == (3, None, None, 0)
    assert data.time.tolist() == time.tolist() and data.sign.dtype == torch.int8
    assert dataset.train_idx.shape == (0,) and dataset.train_idx.dtype == torch.int64


def test_npz_counts_nodes_by_their_labels(save):
    assert datasets.npz(save({"edge_index": EDGES, "y": [0] * 6})).data.num_nodes == 6


def test_npz_reads_a_heterogeneous_graph(save):
    dataset = datasets.npz(save(LIBRARY))
    data = dataset.data
    check_task(dataset, data["paper"])
    assert dataset.target_type == "paper"
    assert data.num_nodes_dict == {"paper": 4, "author": 3, "paper_topic": 9}
    assert data.edge_types == [
        ("paper", "to", "author"),
        ("paper", "is_about", "paper_topic"),
        ("paper", "to", "paper"),
    ]
    assert data["paper", "author"].rank.tolist() == [3, 1, 2]
    assert data["version"] == 2


def test_reverse_relations_adds_rev_types_with_their_attributes(save):
    data = datasets.resolve(save(LIBRARY), reverse_relations=True).data
    assert len(data.edge_types) == 6 and data.validate()
    assert data["author", "rev_to", "paper"].edge_index.tolist() == EDGES[::-1].tolist()
    assert data["author", "rev_to", "paper"].rank.tolist() == [3, 1, 2]
    assert data["paper", "to", "author"].edge_index.tolist() == EDGES.tolist()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"edges": EDGES}, r"no edges among the arrays \['edges'\]"),
        ({"edge_index": EDGES.T}, r"shape \(3, 2\)"),
        ({"edge_index": EDGES * 1.0}, "'edge_index' is float64"),
        ({"edge_index": EDGES - 1}, "node id -1"),
        ({"edge_index": EDGES, "num_nodes": 2}, r"node id 2; ids must be in \[0, 2\)"),
        ({"edge_index": EDGES, "num_nodes": [3, 3]}, "'num_nodes' must be one integer"),
        ({"edge_index": EDGES, **NODES, "x": np.ones((3, 2))}, "'x'.*each of the 4 nodes"),
        ({"edge_index": EDGES, "y": [0.5, 1, 1]}, "'y' is float64"),
        ({"edge_index": EDGES, "train_mask": [0, 1, 2]}, "'train_mask' is int64"),
        ({"edge_index": EDGES, "names": ["a", "b"]}, "'names' is not an array of numbers"),
        ({"edge_index": EDGES, "extra": np.array([{}])}, "cannot read 'extra'"),
        ({**LIBRARY, "author_num_nodes": 2}, "'paper_author_edge_index' has the node id 2"),
        ({**LIBRARY, "paper_venue_edge_index": EDGES}, "'paper_venue_edge_index' does not join"),
        ({**LIBRARY, "author_y": [0, 0, 1]}, r"\['paper', 'author'\] all have a `y`"),
    ],
)
def test_npz_errors_name_the_file_and_the_cause(save, arrays, message):
    with pytest.raises(ValueError, match=rf"ring\.npz: .*{message}"):
        datasets.npz(save(arrays))


def test_npz_refuses_a_file_that_is_cut_short(save):
    file = save({"edge_index": EDGES})
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(ValueError, match="cut short"):
        datasets.npz(file)


def test_a_missing_npz_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.npz is not a file"):
        datasets.resolve(tmp_path / "absent.npz")
