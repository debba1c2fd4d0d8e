"""An edge keeps its own columns through dropped rows, reverses and sorting."""

import numpy as np
import pandas
import pytest

import gpusample
from gpusample import GPUNeighborLoader, datasets

COLUMNS = {"weight": "w", "edge_features": ["cost", "mode"], "edge_label": "y", "edge_type": "kind"}
OPTIONS = "--weight w --edge-features cost mode --edge-label y --edge-type kind --undirected"


@pytest.fixture
def expected(files):
    """Write edges of which some have an unknown end or none, and return the others' columns."""
    random = np.random.default_rng(0)
    pairs = random.permutation([(a, b) for a in range(24) for b in range(a)])
    edges = pandas.DataFrame(pairs.astype(str), columns=["from", "to"]).replace("7", None)
    edges["w"], edges["cost"], edges["y"] = random.integers(1000, size=(3, len(edges))) / 4
    edges["mode"], edges["kind"] = (
        random.choice([*"ab"], len(edges)),
        random.choice([*"xyz"], len(edges)),
    )
    edges.to_csv("e.csv", index=False)
    pandas.DataFrame({"id": random.permutation(22)}).to_csv("n.csv", index=False)
    found = {}
    for a, b, w, cost, y, mode, kind in edges.dropna().itertuples(index=False):
        if int(a) < 22:
            row = w, [cost, mode == "a", mode == "b"], y, "xyz".index(kind)
            found[int(a), int(b)] = found[int(b), int(a)] = row
    return found


@pytest.mark.parametrize("way", ["tables", "prepare", "command"])
def test_each_sampled_edge_has_the_cells_of_its_row(run, expected, way):
    if way == "tables":
        dataset = datasets.tables("e.csv", "n.csv", **COLUMNS, undirected=True)
    elif way == "prepare":
        dataset = gpusample.prepare("e.csv", "g", nodes="n.csv", columns=COLUMNS, undirected=True)
    else:
        assert run("prepare", "e.csv", "g", "--nodes", "n.csv", *OPTIONS.split())[0] == 0
        dataset = gpusample.load("g")
    graph = dataset.data if way == "tables" else dataset
    (batch,) = GPUNeighborLoader(graph, [-1], batch_size=22, device="cpu")
    pairs = zip(*(dataset.node_ids[end] for end in batch.n_id[batch.edge_index]), strict=True)
    keys = "edge_weight", "edge_attr", "edge_label", "edge_type"
    rows = zip(*(batch[key].tolist() for key in keys), strict=True)
    assert dict(zip(pairs, rows, strict=True)) == expected and batch.num_edges == len(expected)


@pytest.mark.parametrize("parity", [0, 1])
def test_a_dropped_row_at_either_end_of_a_chunk_shifts_no_weight(tune, parity):
    tune(CHUNK_BYTES=1)  # A chunk then has 2,048 rows.
    rows = np.arange(5000)
    is_kept = rows % 2 == parity
    edges = pandas.DataFrame({"from": np.where(is_kept, rows, -1), "to": 0, "w": rows})
    dataset = datasets.tables(edges, pandas.DataFrame({"id": rows}), weight="w")
    assert dataset.data.edge_weight.tolist() == rows[is_kept].tolist()
    assert dataset.data.edge_index[0].tolist() == rows[is_kept].tolist()


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"weight": "kind"}, "column 'kind' is text, and a weight must be a number"),
        ({"weight": "mass"}, "no column 'mass' for weight"),
        ({"edge_type": "kind"}, "column 'kind' has empty cells"),
        ({"edge_label": "w", "edge_features": "w"}, "column 'w' is the edge_label"),
    ],
)
def test_a_bad_choice_of_the_edges_columns_is_refused(choices, message):
    edges = pandas.DataFrame({"from": [1, 2], "to": [2, 3], "w": [1, 2], "kind": ["a", None]})
    with pytest.raises(ValueError, match=message):
        datasets.tables(edges, **choices)
