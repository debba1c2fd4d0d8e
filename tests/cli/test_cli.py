import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from gpusample import datasets
from gpusample.cli import doctor
from gpusample.cli.recipe import Training
from support.commands import check_refusal, row


@pytest.fixture
def graph_file(tmp_path):
    """Call it to write a small learnable graph, with arrays replaced or, by None, left out."""

    def write(**changes):
        data = datasets.synthetic(240, 2400, num_features=8, num_classes=3).data
        arrays = {key: data[key].numpy() for key in ("edge_index", "x", "y")}
        for number, part in enumerate(("train", "val", "test")):
            arrays[f"{part}_mask"] = np.arange(240) % 3 == number
        kept = {key: array for key, array in (arrays | changes).items() if array is not None}
        np.savez(tmp_path / "small.npz", **kept)
        return str(tmp_path / "small.npz")

    return write


def test_demo_learns(run, graph_file, device):
    options = "--epochs", "3", "--batch-size", "40", "--fanouts", "4", "3"
    status, report, bar = run("demo", "--dataset", graph_file(), "--device", str(device), *options)
    assert status == 0 and "Training" in bar
    assert row(report, "Dataset").startswith("small: 240 nodes")
    assert device.type in row(report, "Loader").lower()
    assert "ms a batch" in row(report, "Loader time") and "ms a batch" in row(report, "Step time")
    assert float(row(report, "Test accuracy").rstrip("%")) > 70


def test_demo_repeats_with_its_seed(run, graph_file, monkeypatch):
    def weights(seed):
        models = []
        monkeypatch.setattr(Training, "accuracy", lambda own, *_: models.append(own.model) or 0.5)
        run("demo", "--dataset", graph_file(), "--device", "cpu", "--epochs", "1", "--seed", seed)
        return torch.nn.utils.parameters_to_vector(models[-1].parameters())

    assert torch.allclose(weights("1"), weights("1"))
    assert not torch.allclose(weights("1"), weights("2"))


def test_demo_tests_once_with_the_best_validated_model(run, graph_file, monkeypatch):
    scores, weights = iter([0.2, 0.9, 0.4, 0.1]), []

    def accuracy(training, *_):
        weights.append(torch.nn.utils.parameters_to_vector(training.model.parameters()))
        return next(scores)

    monkeypatch.setattr(Training, "accuracy", accuracy)
    _, report, _ = run("demo", "--dataset", graph_file(), "--device", "cpu", "--epochs", "3")
    assert row(report, "Val accuracy") == "90.0% (the best, at epoch 2 of 3)"
    assert row(report, "Test accuracy") == "10.0%"
    assert [torch.equal(seen, weights[-1]) for seen in weights] == [False, True, False, True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "COMMAND"),
        ("demo --epochs 0", "--epochs.* 0"),
        ("demo --fanouts 5 -2", "--fanouts.* -2"),
        ("demo --seed x", "--seed.*'x'"),
        ("demo --device abacus", "abacus"),
        ("doctor --device abacus", "abacus"),
        ("demo --dataset cora", "unknown dataset 'cora'"),
        ("demo --dataset absent.npz", "absent.npz is not a file"),
        ("demo --dataset ogbn-arxiv", "--download"),
    ],
)
def test_bad_arguments_get_one_line(run, arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gpusample.io.ogb.download_folder", lambda *_: pytest.fail("asked"))
    check_refusal(run(*arguments.split()), message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": None}, "has no x;"),
        ({"y": None, "val_mask": None}, "has no y, no val nodes;"),
        ({"y": np.arange(240) - 1}, "node 0 of small has no label"),
        ({"edge_index": None, "a_num_nodes": 1, "a_a_edge_index": [[0], [0]]}, "heterogeneous"),
    ],
)
def test_demo_refuses_graphs_that_it_cannot_train_on(run, graph_file, changes, message):
    check_refusal(run("demo", "--dataset", graph_file(**changes)), message)


def test_doctor_reports_and_checks_a_gpu(run, cuda):
    status, report, _ = run("doctor")
    assert status == 0
    assert row(report, "GPU 0").startswith(torch.cuda.get_device_name(cuda))
    assert row(report, "GPU 0").endswith("GiB free")
    assert row(report, "Back end").startswith("cuda:0")
    assert row(report, "Check") == "passed: 3 batches on cuda:0 equal the CPU's"


def test_doctor_falls_back_to_the_cpu_if_cupy_cannot_compile(run, virtual_gpu):
    virtual_gpu().break_compiler(RuntimeError("Failed to find CUDA headers."))
    status, report, _ = run("doctor")
    assert status == 0 and row(report, "Back end").startswith("cpu")
    assert "pip install 'nvidia-cuda-runtime" in row(report, "Warning")
    check_refusal(run("doctor", "--device", "cuda"), "Failed to find CUDA headers")


@pytest.mark.parametrize(
    ("where", "message"), [("cuda", "`x` of batch 1 differs"), ("cpu", "not part of its graph")]
)
def test_doctor_fails_on_one_wrong_value(run, virtual_gpu, monkeypatch, where, message):
    def faulty(data, device, sample=doctor._sample):
        batches = sample(data, device)
        if device.type == where:
            batches[1].x[-1, -1] += 1
        return batches

    virtual_gpu()
    monkeypatch.setattr(doctor, "_sample", faulty)
    check_refusal(run("doctor"), message)


@pytest.mark.parametrize(
    ("builds", "warning"),
    [
        (["cupy-cuda12x"], "replace it with cupy-cuda13x"),
        (["cupy-cuda12x", "cupy-cuda13x"], "uninstall them all"),
    ],
)
def test_doctor_spots_the_wrong_cupy(run, monkeypatch, builds, warning):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(doctor, "_version", dict.fromkeys(builds, "14.2").get)
    assert warning in row(run("doctor", "--device", "cpu")[1], "Warning")


def test_python_dash_m_runs_the_command():
    command = [sys.executable, "-m", "gpusample", "doctor", "--device", "cpu"]
    report = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert row(report, "torch").startswith(torch.__version__.partition("+")[0])
    assert row(report, "Check").startswith("passed")
