"""The scripts in examples/ run, learn, do not see the answers, and resume exactly."""

import dataclasses
import functools
import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch

from gpusample import datasets
from support.requirements import need

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.fixture
def run(example):
    return lambda name, *words: example(name).main([str(word) for word in words])


def save(path, nodes=120, edges=600, without=(), hetero=False):
    dataset = datasets.synthetic(nodes, edges, 8, 3)
    data = dataset.data
    arrays = {"num_nodes": nodes, "x": data.x, "y": data.y}
    for part in ("train", "val", "test"):
        arrays[f"{part}_mask"] = np.isin(np.arange(nodes), getattr(dataset, f"{part}_idx"))
    if hetero:
        arrays = {f"paper_{key}": value for key, value in arrays.items()}
        arrays |= {"author_num_nodes": nodes, "paper_author_edge_index": data.edge_index}
    else:
        arrays |= {"edge_index": data.edge_index, "time": np.arange(nodes) // 10}
    np.savez(path / "graph.npz", **{k: v for k, v in arrays.items() if k not in without})
    return path / "graph.npz"


# The features alone give an accuracy of about 0.45 and 0.5, and chance an AUC of 0.5.
@pytest.mark.parametrize(
    ("name", "epochs", "least"),
    [
        ("node_classification", 3, 0.7),
        ("heterogeneous", 4, 0.7),
        ("link_prediction", 2, 0.7),
        ("temporal", 1, 0.65),
        ("serving", 2, 0.65),
        ("node2vec", 1, 0.55),
        ("metapath2vec", 2, 0.6),
    ],
)
def test_learns_with_no_download(name, epochs, least, run):
    assert run(name, "--epochs", epochs, "--device", "cpu") > least


@pytest.mark.parametrize(
    "name",
    [
        "node_classification",
        "heterogeneous",
        "link_prediction",
        "temporal",
        "node2vec",
        "metapath2vec",
    ],
)
def test_runs_on_a_file_without_features(name, device, run, tmp_path, capsys):
    path = save(tmp_path, 60, 160, without=["x"], hetero=name in ("heterogeneous", "metapath2vec"))
    score = run(name, path, "--epochs", 1, "--device", device)
    out = capsys.readouterr().out
    assert f"{score:.4f}, at the best validation" in out and "nan" not in out


def test_relational_learns_from_the_past_alone(run):
    need(importlib.util.find_spec("torch_frame"), "PyTorch Frame")
    assert 0.7 < run("relational", "--epochs", 1, "--device", "cpu") < 0.95


def test_relational_runs_on_a_gpu(plug_in_cuda, run, example, monkeypatch):
    need(importlib.util.find_spec("torch_frame"), "PyTorch Frame")
    script = example("relational")
    monkeypatch.setattr(script, "shop", functools.partial(script.shop, customers=20, orders=100))
    assert 0 <= run("relational", "--epochs", 1, "--device", plug_in_cuda(check=False)) <= 1


def test_temporal_does_not_see_the_link_that_it_predicts(run, tmp_path):
    random = np.random.default_rng(0)
    edges = random.integers(1000, size=(2, 4000))
    np.savez(tmp_path / "noise.npz", edge_index=edges, time=np.arange(4000) * 1000)
    assert run("temporal", tmp_path / "noise.npz", "--epochs", 4, "--device", "cpu") < 0.58


def test_recommend_beats_popularity_and_lists_unrated_items_by_their_ids(run, example, tmp_path):
    ratings = example("recommend").made_up_ratings(100, 100, 2000).replace("u0", "=u0")
    ratings.to_csv(tmp_path / "ratings.csv", index=False)
    options = "--batch-size", 256, "--device", "cpu", "--output", tmp_path / "top.csv"
    score, popular = run("recommend", tmp_path / "ratings.csv", *options)
    assert score > 1.3 * popular
    top = pandas.read_csv(tmp_path / "top.csv").replace("'=u0", "=u0")
    assert top.groupby("user").item.nunique().to_dict() == dict.fromkeys(ratings.user, 10)
    assert set(top.item) <= set(ratings.item) and top.merge(ratings).empty
    assert "\n'=u0,1," in (tmp_path / "top.csv").read_text()


def test_roc_auc(example):
    positives, negatives = torch.tensor([3.0, 1.0]), torch.tensor([1.0, 2.0, 0.0, 5.0])
    assert example("common").roc_auc(positives, negatives) == (3 + 1.5) / 8


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("node_classification", {"without": ["y"]}, "with y"),
        ("heterogeneous", {}, "a node type with y"),
        ("metapath2vec", {}, "a node type with y"),
        ("link_prediction", {"hetero": True}, "homogeneous"),
        ("temporal", {"without": ["time"]}, "a time per edge or node"),
        ("ogbn_products", {"without": ["x"]}, "with x, y"),
    ],
)
def test_says_what_a_file_lacks(name, options, message, run, tmp_path):
    with pytest.raises(SystemExit, match=message):
        run(name, save(tmp_path, **options))


SMALL = "--width", 16, "--batch-size", 16


def test_products_runs_as_a_script_on_the_twin():
    script = [sys.executable, EXAMPLES / "ogbn_products.py", "products-twin:0.001"]
    options = ["--epochs", "1", "--width", "16", "--device", "cpu"]
    done = subprocess.run([*script, *options], capture_output=True, text=True, check=True)
    assert "2,449 nodes" in done.stdout and "test accuracy" in done.stdout


def test_products_learns_and_ogb_scores_it_alike(run, example, monkeypatch):
    dataset = datasets.synthetic(1000, 10_000)
    scores = []
    for name in ("synthetic", "ogbn-products"):
        named = dataclasses.replace(dataset, name=name)
        monkeypatch.setattr(datasets, "resolve", lambda *args, named=named, **kwargs: named)
        options = "--epochs", 4, "--width", 64, "--batch-size", 64, "--eval-every", 3
        scores.append(run("ogbn_products", *options, "--device", "cpu"))
    assert example("ogbn_products").ogb_evaluator.cache_info().currsize == 1
    assert scores[0] == pytest.approx(scores[1]) and scores[0] > 0.6


def test_products_runs_on_a_gpu(cuda, run, tmp_path, capsys):
    run("ogbn_products", save(tmp_path, 40, 120), *SMALL, "--epochs", 1, "--device", cuda)
    out = capsys.readouterr().out
    assert "CUDA" in out and "test accuracy" in out and "nan" not in out


@pytest.mark.parametrize("steps", [3, 4, 7])  # of 4 an epoch, with a checkpoint every 2
def test_products_resumes_exactly(steps, run, example, tmp_path, monkeypatch, capsys):
    options = save(tmp_path), *SMALL, "--epochs", 3, "--device", "cpu", "--save-every", 2
    whole, parts = tmp_path / "whole.pt", tmp_path / "parts.pt"
    run("ogbn_products", *options, "--checkpoint", whole)

    script, allowed = example("ogbn_products"), iter(range(steps))
    labels_of = script.labels_of

    def interrupted(batch):
        if next(allowed, None) is None:
            raise InterruptedError
        return labels_of(batch)

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(script, "labels_of", interrupted)
        run("ogbn_products", *options, "--checkpoint", parts)
    run("ogbn_products", *options, "--checkpoint", parts)

    assert f"after {steps // 4} epochs and {steps % 4 // 2 * 2} batches" in capsys.readouterr().out
    expected, found = torch.load(whole), torch.load(parts)
    torch.testing.assert_close(found["model"], expected["model"], rtol=0, atol=0)
    assert found["progress"] == expected["progress"]
    with pytest.raises(ValueError, match="its batch_size is 16"):
        run("ogbn_products", *options, "--checkpoint", parts, "--batch-size", 8)


def test_products_compiles_once_and_padding_leaves_the_weights_alone(run, tmp_path, monkeypatch):
    graphs, compile_ = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, **kw: compile_(f, backend=backend, **kw))
    monkeypatch.setattr(torch.nn, "Dropout", torch.nn.Identity)  # its draws follow the shapes
    options, weights = (save(tmp_path), *SMALL, "--epochs", 2, "--device", "cpu"), []
    for step in ("eager", "compile"):
        run("ogbn_products", *options, "--step", step, "--checkpoint", tmp_path / step)
        weights.append(torch.load(tmp_path / step)["model"])
    assert len(graphs) == 1
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)


def test_products_refuses_cuda_graphs_on_the_cpu(run, tmp_path):
    with pytest.raises(SystemExit, match="needs a GPU"):
        run("ogbn_products", save(tmp_path), "--step", "cuda-graph", "--device", "cpu")
