"""What `train` learns with its defaults, and what it must not be able to learn."""

import re

import numpy as np
import pandas
import pytest
import torch
from torch_geometric.data import Data

import gpusample
from gpusample.cli import metrics
from gpusample.cli import train as command
from gpusample.cli.neighbors import KnownLabels, summarize
from gpusample.cli.timeline import by_periods, first_edges, ranked, times_of
from support.commands import check_refusal, percent, row

RANDOM = np.random.default_rng


def test_one_way_edges_and_useless_columns_cost_nothing(train, communities):
    edges, nodes = communities
    nodes["account_id"], nodes["serial"] = RANDOM(1).integers(10**9, size=(2, 300))
    nodes["note"] = [f"seen {n} times" for n in range(300)]
    report, _ = train(edges, nodes)
    assert percent(report, "Test accuracy") > 95 and percent(report, "Label propagation") > 95
    assert "'account_id', 'note': left out (ids or free text)" in report


def test_columns_and_categories_are_learned_beside_a_graph_of_noise(train, communities):
    edges, nodes = communities
    nodes["pay"], nodes["town"] = RANDOM(1).lognormal(0, 4, 300), RANDOM(2).choice([*"xyz"], 300)
    nodes["kind"] = (nodes.pay > 1) ^ (nodes.town == "x")
    report, _ = train(edges, nodes)
    assert percent(report, "Test accuracy") > 92 > 65 > percent(report, "Label propagation")


@pytest.mark.parametrize(("column", "options"), [("weight", []), ("tie", ["--edge-type", "tie"])])
def test_the_edges_columns_tell_which_neighbors_count(train, communities, column, options):
    _, nodes = communities
    edges = pandas.DataFrame(RANDOM(1).integers(300, size=(2400, 2)), columns=["from", "to"])
    edges[column] = 1 * (nodes.kind[edges["from"]].values == nodes.kind[edges["to"]].values)
    assert percent(train(edges, nodes, *options)[0], "Test accuracy") > 90
    assert percent(train(edges, nodes, "--edge-label", column)[0], "Test accuracy") < 70


def test_random_labels_score_at_chance(train):
    ends = np.r_[RANDOM(0).integers(1000, size=(2000, 2)), np.arange(1000).repeat(2).reshape(-1, 2)]
    nodes = pandas.DataFrame({"id": range(1000), "kind": RANDOM(1).integers(2, size=1000)})
    report, _ = train(pandas.DataFrame(ends, columns=["from", "to"]), nodes)
    assert 40 < percent(report, "Test accuracy") < 60 and percent(report, "Val accuracy") < 62


def test_the_test_labels_change_no_prediction(train, communities):
    edges, nodes = communities
    nodes["split"] = ["train", "val", "test"] * 100
    _, first = train(edges, nodes)
    _, second = train(edges, nodes.assign(kind=nodes.kind.where(nodes.split != "test", "a")))
    assert first.equals(second)


def test_a_summary_has_neither_the_nodes_own_label_nor_anything_later():
    generator = torch.Generator().manual_seed(0)
    edges, edge_time = (torch.randint(40, size, generator=generator) for size in [(2, 400), (400,)])
    x, y, nodes = torch.rand(40, 2, generator=generator), torch.arange(30) % 2, torch.arange(30)

    def summary(y=y, x=x, kept=slice(None), timed=True):
        graph = Data(x, edges[:, kept], time=torch.arange(40), edge_time=edge_time[kept] // 2)
        timeline = ranked(graph, times_of(graph, "time") if timed else None)
        known = KnownLabels(nodes, y, nodes // 3, torch.tensor([0.5, 0.5]))
        labels, columns = summarize(graph, None, timeline, known)
        return torch.cat([labels.flatten(1), columns], dim=1)

    is_same = (summary(timed=False) == summary(y ^ (nodes == 7), timed=False)).all(dim=1)
    assert is_same[7] and is_same.sum() < 10
    is_late = torch.arange(40) > 16
    other = summary(y ^ is_late[:30], x + is_late[:, None], edge_time // 2 <= 16)
    is_same = torch.isclose(summary(), other).all(dim=1)
    assert is_same[~is_late].all() and is_same[is_late].sum() < 3


def test_training_stops_on_the_validation_score(run, files, communities):
    for table, name in zip(communities, ("e.csv", "n.csv"), strict=True):
        table.to_csv(name, index=False)
    _, report, _ = run("train", "e.csv", "--nodes", "n.csv", "--label", "kind", "--device", "cpu")
    best, last = map(int, re.findall(r"\d+", row(report, "GraphSAGE")))
    assert last == best + 80


def test_a_quantity_is_predicted_in_its_own_unit(train, communities):
    edges, nodes = communities
    nodes["size"] = RANDOM(1).random(300)
    truth = 5000 + 100 * (nodes.kind == "a") + 200 * nodes["size"]
    nodes["split"] = ["train", "train", "val", "test", ""] * 60
    report, out = train(edges, nodes.assign(kind=truth.where(nodes.split != "")))
    errors = out.prediction - truth
    assert list(out) == ["prediction"] and errors[nodes.split == ""].abs().mean() < 20
    printed = float(row(report, "Test RMSE").partition(",")[0])
    assert printed == pytest.approx((errors[nodes.split == "test"] ** 2).mean() ** 0.5, rel=1e-3)


def test_two_classes_get_the_auc_and_precision_of_the_written_predictions(train, communities):
    edges, nodes = communities
    nodes["kind"] = 1 * ((nodes.kind == "a") & (RANDOM(1).random(300) < 0.6))
    nodes["split"] = ["train", "val", "test"] * 100
    report, out = train(edges, nodes)
    chances = out.probability.where(out.prediction == 1, 1 - out.probability)[2::3].to_numpy()
    is_positive = nodes.kind[2::3].to_numpy() == 1
    auc = (chances[is_positive, None] > chances[~is_positive]).mean()
    precision = np.mean([is_positive[chances >= own].mean() for own in chances[is_positive]])
    assert float(row(report, "Test ROC AUC")) == pytest.approx(auc, abs=1e-3)
    assert row(report, "Average precision") == f"{precision:.3f} (of 1)"


def test_ties_count_half_in_the_auc_and_together_in_the_precision():
    values, is_positive = torch.tensor([3.0, 1, 1, 2, 0]), torch.tensor([1, 1, 0, 0, 0]).bool()
    assert metrics.roc_auc(values, is_positive) == (3 + 1.5) / 6
    assert metrics.average_precision(values, is_positive) == (1 + 2 / 4) / 2


def day(days):
    return pandas.Timestamp("2024-01-01") + pandas.to_timedelta(days, "D")


def test_with_dates_no_score_rests_on_the_future(train, communities):
    edges, nodes = communities
    edges["when"], nodes["opened"] = day(400), day(nodes.id)
    report, _ = train(edges, nodes)
    assert row(report, "Split") == "180 train, 60 val, 60 test (train, val, test by time)"
    assert percent(report, "Test accuracy") < 70
    assert percent(train(edges, nodes, "--no-time")[0], "Test accuracy") > 95
    assert percent(train(edges.drop(columns="when"), nodes)[0], "Test accuracy") > 85


def test_times_of_edges_alone_split_the_nodes_by_their_first_edges(train, communities, run):
    edges, nodes = communities
    edges["t"] = edges["from"]
    report, _ = train(edges, nodes, "--time", "t")
    assert "by time" in row(report, "Split") and percent(report, "Test accuracy") > 85
    edges.assign(t=1).to_csv("e.csv", index=False)
    tables = "e.csv", "--nodes", "n.csv", "--label", "kind"
    check_refusal(run("train", *tables, "--time", "t"), "too few distinct times")


def test_with_times_of_edges_alone_no_node_sees_an_edge_of_a_later_period():
    edges = torch.tensor([[0, 0, 0, 0, 2, 4, 6], [1, 2, 4, 6, 3, 5, 7]])
    graph = Data(edge_index=edges, edge_time=torch.tensor([10, 20, 30, 40, 25, 35, 45]))
    graph.num_nodes = 8
    split = {"train": torch.arange(4), "val": torch.tensor([4, 5]), "test": torch.tensor([6, 7])}
    timeline = ranked(graph, times_of(graph, "edge_time"))
    periods = by_periods(timeline, None, first_edges(graph, timeline, None), split)
    assert periods.nodes[None].tolist() == [0, 0, 0, 0, 1, 1, 2, 2]
    assert periods.edges[None].tolist() == [0, 0, 1, 2, 0, 1, 2]


def test_a_graph_too_large_for_propagation_is_sampled_as_it_stands(run, files, monkeypatch):
    gpusample.prepare(gpusample.datasets.synthetic(600, 6000, 8, 3), "graph")
    monkeypatch.setattr(command, "available_bytes", lambda: 1000)
    monkeypatch.setattr(gpusample.PreparedGraph, "to_data", lambda _: pytest.fail("read"))
    _, report, _ = run("train", "graph", "--epochs", "8", "--device", "cpu")
    assert "not propagated" in row(report, "Edges") and percent(report, "Test accuracy") > 70
