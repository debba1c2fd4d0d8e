import csv
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from torch_geometric.data import Data

import gpusample
from gpusample import datasets
from gpusample.cli.model import Classifier
from support.commands import check_refusal, percent, row

NAMES = np.array(["=1+1", "NA", "red"])
QUICK = "--epochs", "6", "--batch-size", "75", "--fanouts", "5", "3"
TABLES = "e.csv", "--nodes", "n.parquet", "--label", "kind"


@pytest.fixture
def nodes(files):
    """Write a learnable graph whose features need scaling. The first 30 nodes have no label."""
    data = datasets.synthetic(280, 3600, num_features=4, num_classes=3).data
    ids = np.array(["NAN", "007", "@x", "-5", "-a", *(f"n{n}" for n in range(275))])
    nodes = pandas.DataFrame({"id": ids, "kind": NAMES[data.y]})
    table = nodes.assign(kind=nodes.kind.where(nodes.index >= 30))
    table[[*"abcd"]] = data.x.numpy() * [1e5, 1, 1, 1e-3] + [0, 1e4, 0, 0]
    table.to_parquet("n.parquet")
    pandas.DataFrame(ids[data.edge_index.T], columns=["from", "to"]).to_csv("e.csv", index=False)
    return nodes


def test_train_goes_from_tables_to_predictions(run, nodes, device):
    outputs = "--predictions", "out.csv", "--save", "model.pt", "--device", str(device)
    status, report, _ = run("train", *TABLES, *QUICK, *outputs)
    assert status == 0 and row(report, "Split").startswith("150 train, 50 val, 50 test")
    assert row(report, "Dataset") == "e: 280 nodes, 3,600 edges, 3 classes"
    assert percent(report, "Test accuracy") > 70 > 50 > percent(report, "Majority class")

    header, *rows = csv.reader(Path("out.csv").read_text().splitlines())
    ids, predicted, probabilities = zip(*rows, strict=True)
    assert header == ["id", "prediction", "probability"]
    assert list(ids) == ["NAN", "007", "'@x", "-5", "'-a", *nodes.id[5:]]
    assert set(predicted) == {"'=1+1", "NA", "red"}
    predicted = np.array([name.lstrip("'") for name in predicted])
    assert (predicted == nodes.kind)[:30].mean() > 0.7

    saved = torch.load("model.pt", weights_only=True)
    model = Classifier(**saved["options"])
    model.load_state_dict(saved["weights"])
    best = model(datasets.tables("e.csv", "n.parquet").data).detach().softmax(1).max(1)
    assert [saved["classes"][number] for number in best.indices] == predicted.tolist()
    assert np.allclose(np.array(probabilities, float), best.values, atol=1e-3)


def test_train_gives_the_same_results_on_a_prepared_graph(run, nodes):
    assert run("prepare", *TABLES, "graph", "--no-progress")[0] == 0
    found = []
    for source, seed in (TABLES, "1"), (["graph"], "1"), (["graph"], "2"):
        options = "--embed", "--epochs", "1", "--device", "cpu", "--predictions", "out.parquet"
        assert run("train", *source, *options, "--seed", seed)[0] == 0
        found.append(pandas.read_parquet("out.parquet"))
    assert found[0].equals(found[1]) and not found[0].equals(found[2])
    assert found[0].id.tolist() == nodes.id.tolist() and set(found[0].prediction) <= set(NAMES)
    check_refusal(run("train", "graph", "--undirected"), "sorted already")


def test_nodes_with_no_features_get_embeddings(run, nodes):
    _, report, _ = run("train", *TABLES, "--features", *QUICK, "--device", "cpu")
    assert percent(report, "Test accuracy") > 65


@pytest.mark.parametrize("undirected", ["--undirected", ""])
def test_train_takes_tables_by_type(run, nodes, undirected):
    tags = pandas.DataFrame({"post": nodes.id, "tag": nodes.kind + (nodes.index % 2).astype(str)})
    tags.to_csv("tags.csv", index=False)
    nodes.to_csv("posts.csv", index=False)
    source = "post:has:tag=tags.csv", "--nodes", "post=posts.csv", "--label", "post=kind"
    options = *undirected.split(), *QUICK, "--predictions", "out.parquet"
    status, report, _ = run("train", *source, *options)
    assert status == 0 and percent(report, "Test accuracy") == 100
    assert pandas.read_parquet("out.parquet").prediction.tolist() == nodes.kind.tolist()

    assert run("prepare", *source, "graph", *undirected.split(), "--no-progress")[0] == 0
    assert percent(run("train", "graph", *QUICK)[1], "Test accuracy") == 100


def test_the_majority_is_not_that_of_a_balanced_training_set(run, files):
    split = {"train_idx": [0, 1], "val_idx": [2], "test_idx": [3, 4]}
    np.savez("g.npz", edge_index=[[0], [1]], y=[0, 1, 1, 1, 1], **split)
    _, report, _ = run("train", "g.npz", "--epochs", "1", "--device", "cpu")
    assert row(report, "Majority class") == "100.0% (always 1)"


def test_a_dataset_keeps_its_split_and_the_demo_takes_a_folder(run, files):
    gpusample.prepare(datasets.synthetic(200, 1000, 4, 2), "graph")
    _, report, _ = run("train", "graph", "--epochs", "1", "--predictions", "out.csv")
    assert row(report, "Split") == "100 train, 50 val, 50 test"
    assert pandas.read_csv("out.csv").id.tolist() == list(range(200))
    assert run("demo", "--dataset", "graph", "--epochs", "1")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("e.csv", "has no labels.*--label"),
        ("e.csv --nodes n.csv --label kind", "too few labelled nodes"),
        ("e.csv n.csv", "SOURCE is given as e.csv and n.csv"),
        ("e.csv --predictions e.csv", "would overwrite e.csv"),
        ("e.csv --predictions out.xlsx", "must end in .csv or .parquet"),
        ("e.csv --save absent/model.pt", "folder that can be written"),
        ("a:to:b=e.csv --nodes n.csv", "nodes must be one too"),
        ("e.csv --nodes names.csv --label name", "32 classes, nearly one for each node"),
        ("matrix.pt", "matrix has no edge_index"),
        ("e.csv --nodes n.csv --label one", "the same label"),
        ("e.csv --header maybe", "--header must be yes or no"),
        ("e.csv --encoding klingon", "encoding must be a name"),
        ("e.csv --device abacus", "abacus"),
        ("e.csv --time t --no-time", "contradict"),
        ("nan.npz --label y", "nan.npz is no table, so --label"),
        ("nan.npz", "column 1 of x in nan has NaN"),
    ],
)
def test_train_refuses_bad_input_in_one_line(run, files, arguments, message):
    files({"e.csv": "from,to\na,b\n", "n.csv": "id,kind,one\na,x,1\nb,y,1\n"})
    files({"names.csv": "id,name\n" + "".join(f"{id},n{id}\n" for id in ["a", "b", *range(30)])})
    torch.save(Data(adj_t=torch.eye(3).to_sparse(), x=torch.eye(3)), "matrix.pt")
    np.savez("nan.npz", edge_index=[[0], [1]], x=[[1, np.nan]] * 5, y=[0] * 5)
    check_refusal(run("train", *arguments.split()), message)
