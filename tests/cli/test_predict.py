"""A saved model gives the same predictions on the same graph, however its tables are arranged."""

from pathlib import Path

import numpy as np
import pandas
import pytest
import torch

import gpusample
from gpusample import datasets
from gpusample.cli.model import Classifier
from support.commands import check_refusal, row

RELEASED = Path(__file__).parents[1] / "released" / "0.2.0" / "model_features.pt"


@pytest.fixture
def tables(communities):
    """The communities, with a column of each kind."""
    (edges, nodes), random = communities, np.random.default_rng(1)
    edges["weight"], edges["way"] = random.random(len(edges)), random.choice([*"pq"], len(edges))
    nodes["account_id"] = random.integers(10**9, size=300)
    nodes["age"] = (random.normal(size=300) + (nodes.kind == "a")).where(nodes.id % 9 > 0)
    nodes["town"], nodes["t"] = random.choice([*"xyz"], 300), nodes.id // 30
    return edges, nodes


@pytest.fixture
def predict(run):
    def predict(edges, nodes, device="cpu"):
        edges.to_parquet("e2.parquet", index=False)
        nodes.to_csv("n2.csv", index=False)
        given = "m.pt", "e2.parquet", "--nodes", "n2.csv", "--predictions", "next.csv"
        return run("predict", *given, "--device", device)

    return predict


def check_same(expected):
    found = pandas.read_csv("next.csv", index_col="id").loc[expected.index]
    pandas.testing.assert_frame_equal(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    "options", ["--embed", "--features", "--time t --fanouts 2 2", "--task regression --undirected"]
)
def test_the_order_of_rows_and_columns_does_not_matter(train, predict, tables, options):
    edges, nodes = tables
    if "regression" in options:
        nodes["kind"] = 1 * (nodes.kind == "a")
    _, expected = train(edges, nodes, "--save", "m.pt", *options.split())
    mixed = (table.sample(frac=1, random_state=0).iloc[:, ::-1] for table in tables)
    status, report, _ = predict(next(mixed), next(mixed).drop(columns=["kind", "account_id"]))
    assert status == 0 and row(report, "New nodes") == "0 of 300"
    check_same(expected)


def test_new_nodes_and_unseen_categories_get_predictions(train, predict, tables, device):
    edges, nodes = tables
    train(edges[edges["from"] < 260], nodes[:260], "--save", "m.pt", "--embed")
    nodes.loc[295:, "town"] = "new town"
    _, report, _ = predict(edges, nodes[3:].drop(columns="kind"), str(device))
    assert row(report, "New nodes") == "40 of 297"
    assert row(report, "Unseen categories").startswith("in 5 cells")
    out = pandas.read_csv("next.csv", index_col="id")
    assert out.index.tolist() == list(range(3, 300))
    assert (out.prediction.loc[260:] == nodes.kind[260:]).mean() > 0.9


def test_later_rows_change_no_prediction_of_a_model_with_times(train, predict, tables):
    edges, nodes = tables
    _, expected = train(edges, nodes, "--save", "m.pt", "--time", "t", "--fanouts", "3", "2")
    assert predict(edges[edges["from"] < 150], nodes[:150])[0] == 0
    check_same(expected[:150])


def test_tables_by_type_and_arrays_are_predicted_too(run, files, communities):
    edges, nodes = communities
    edges.to_csv("e.csv", index=False)
    nodes.to_csv("n.csv", index=False)
    np.savez("g.npz", edge_index=edges.to_numpy().T, y=1 * (nodes.kind == "a"))
    typed = "user:has:tag=e.csv", "--nodes", "user=n.csv"
    for source, label in (typed, ["--label", "kind"]), (["g.npz"], []):
        run("train", *source, *label, "--epochs", "2", "--save", "m.pt", "--predictions", "out.csv")
        assert run("predict", "m.pt", *source, "--predictions", "next.csv")[0] == 0
        check_same(pandas.read_csv("out.csv", index_col="id"))


def test_what_does_not_fit_the_model_is_refused_in_one_line(train, predict, run, files, tables):
    edges, nodes = tables
    train(edges, nodes, "--save", "m.pt")
    files({"next.csv": "earlier", "cut.pt": Path("m.pt").read_bytes()[:999]})
    check_refusal(predict(edges, nodes.drop(columns="age")), "n2.csv: it has no column 'age'")
    check_refusal(predict(edges.drop(columns="way"), nodes), "no column 'way'")
    check_refusal(predict(edges, nodes.assign(age="old")), "column 'age' has 'old'")
    for words, message in {
        "m.pt e.csv": "trained with one table of --nodes, and is given no --nodes",
        "m.pt synthetic": "give its tables",
        "cut.pt e.csv": "cut.pt is damaged",
        "e.csv n.csv": "e.csv is damaged, or is no model",
        "absent.pt e.csv": "absent.pt is not a file",
        f"{RELEASED} e.csv": "from gpusample 0.2.0",
    }.items():
        check_refusal(run("predict", *words.rsplit(" ", 1), "--predictions", "next.csv"), message)
    assert Path("next.csv").read_text() == "earlier"


@pytest.mark.parametrize("features", [None, []])
def test_the_documented_loading_gives_the_predictions(train, tables, features):
    _, expected = train(*tables, "--save", "m.pt", *([] if features is None else ["--features"]))
    saved = torch.load("m.pt", weights_only=True)
    model = Classifier(**saved["options"])
    model.load_state_dict(saved["weights"])
    data = datasets.tables("e.csv", "n.csv", label="kind", features=features).data
    for scores in model(data).detach(), gpusample.inference(model, data):
        best = scores.softmax(dim=1).max(dim=1)
        assert [saved["classes"][number] for number in best.indices] == expected.prediction.tolist()
        assert np.allclose(best.values, expected.probability, atol=1e-4)
    if features is None:  # nodes in another order get nothing that belongs to others
        other = data.subgraph(torch.arange(300).flip(0))
        scores, model.remembered = model(other), 0
        assert scores.equal(model(other))


def test_ids_that_differ_by_a_guard_stay_distinct_in_csv(train, communities):
    names = {0: "=a", 1: "'=a", 2: "'b"}
    edges, nodes = (table.astype(object).replace(names) for table in communities)
    assert train(edges, nodes)[1].index[:3].tolist() == ["'=a", "''=a", "'b"]
