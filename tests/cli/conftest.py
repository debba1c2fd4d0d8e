import numpy as np
import pandas
import pytest


@pytest.fixture
def communities():
    """Return tables of 300 nodes in two communities, with each edge once and from its higher id."""
    random = np.random.default_rng(0)
    kinds = random.permutation(300) % 2
    ends = random.integers(300, size=(2400, 2))
    ends = ends[(kinds[ends[:, 0]] == kinds[ends[:, 1]]) | (random.random(len(ends)) < 0.1)]
    edges = pandas.DataFrame(np.sort(ends)[:, ::-1], columns=["from", "to"])
    return edges, pandas.DataFrame({"id": range(300), "kind": np.array(["a", "b"])[kinds]})


@pytest.fixture
def train(run, files):
    """Call it to train on frames. It gives the report, and the predictions by id."""

    def train(edges, nodes, *options):
        edges.to_csv("e.csv", index=False)
        nodes.to_csv("n.csv", index=False)
        tables = "e.csv", "--nodes", "n.csv", "--label", "kind", "--predictions", "out.csv"
        status, report, errors = run("train", *tables, "--device", "cpu", "--epochs", "3", *options)
        assert status == 0, errors
        return report, pandas.read_csv("out.csv", index_col="id")

    return train
