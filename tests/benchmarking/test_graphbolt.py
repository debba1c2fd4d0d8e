"""GraphBolt as a rival in a process of its own. Nothing here asserts a real time."""

import os
import sys
from pathlib import Path

import psutil
import pytest
import stand_ins
import torch

from benchmarks.baselines import graphbolt
from benchmarks.harness import remote
from benchmarks.harness.block_checks import check_blocks
from benchmarks.harness.checks import WrongBatchError
from benchmarks.harness.workload import Workload
from gpusample import datasets
from support.benchmark_runs import errors, medians

PYTHON, HERE = Path(sys.executable), {"PYTHONPATH": str(Path(__file__).parent)}
REAL = os.environ.get("GPUSAMPLE_TEST_GRAPHBOLT")


@pytest.fixture
def stand_in(monkeypatch):
    """Return a function that serves a class of `stand_ins`, and returns its environment."""

    def serve(name):
        monkeypatch.setenv("PYTHONPATH", HERE["PYTHONPATH"])
        monkeypatch.setattr(graphbolt, "_RIVAL", f"stand_ins:{name}")
        return sys.prefix

    return serve


@pytest.fixture(params=["stand-in", "real"])
def environment(request, stand_in):
    if request.param == "stand-in":
        return stand_in("Rival")
    if not REAL:
        pytest.skip("GPUSAMPLE_TEST_GRAPHBOLT names no environment")
    return REAL


def test_a_remote_object_keeps_its_state_and_survives_an_error():
    with remote.started(PYTHON, "stand_ins:Counter", HERE, start=5) as counter:
        assert counter.call("add", amount=2) == 7
        with pytest.raises(remote.RemoteError, match="TypeError") as raised:
            counter.call("add", amount="two")
        assert raised.value.missing is None
        assert counter.call("add", amount=3) == 10
        process_id = counter.call("process_id")
    assert process_id != os.getpid() and not psutil.pid_exists(process_id)


def test_a_remote_process_that_dies_is_reported_with_its_output():
    with remote.started(PYTHON, "stand_ins:Counter", HERE, start=0) as counter:
        for method in ("die", "process_id"):
            with pytest.raises(remote.RemoteError, match=f"status 3 in {method}:\nlast words"):
                counter.call(method)


def test_graphbolt_is_skipped_with_a_message_where_it_is_not_installed(bench, tmp_path):
    for arguments, message in (
        ([], "Name its environment with --graphbolt"),
        (["--graphbolt", str(tmp_path)], "has no bin/python"),
        (["--graphbolt", sys.prefix], "lacks dgl"),
    ):
        (section,) = bench("graphbolt", *arguments).values()
        assert message in section["missing"]["GraphBolt"] and not section["rows"]


def test_each_section_compares_with_graphbolt_at_its_best(bench, environment):
    sections = bench("graphbolt", "--graphbolt", environment, "--whole-epoch")
    for key in ("sampling", "loader", "step", "epoch"):
        rows = medians(sections[key])
        theirs = {name: time for name, time in rows.items() if name.startswith("GraphBolt")}
        assert len(theirs) == len(rows) - len(theirs) or key == "loader"
        assert sections[key]["baseline"] == min(theirs, key=theirs.get)
    assert sections["step"]["targets"][0]["holds"] is not None


def test_inference_compares_with_the_layers_of_dgl(bench, environment):
    rows = medians(bench("inference", "--graphbolt", environment)["inference"])
    assert sum(name.startswith("DGL") for name in rows) == 2


def test_a_rival_that_does_other_work_fails_the_suites(bench, stand_in):
    arguments = "--graphbolt", stand_in("CheatingRival")
    assert "min(fanout, degree)" in errors(bench("graphbolt", *arguments, status=1))["loader"]
    assert "DGL's layers" in errors(bench("inference", *arguments, status=1))["inference"]


def _use_a_stranger(batch, data):
    neighbors = data.edge_index[0, data.edge_index[1] == batch["targets0"][0]]
    batch["sources0"][0] = min(set(range(data.num_nodes)) - set(neighbors.tolist()))


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda batch, data: batch.update(seeds=batch["seeds"][1:]), "batch size"),
        (lambda batch, data: batch["seeds"][0].add_(1), "not one of the workload's"),
        (lambda batch, data: batch["targets1"][-1].copy_(batch["targets1"][0]), "hop 1"),
        (lambda batch, data: batch["offsets1"][-1].sub_(1), "neighbors"),
        (_use_a_stranger, "not in the graph"),
        (lambda batch, data: batch.update(n_id=batch["n_id"][:-1]), "n_id"),
        (lambda batch, data: batch["x"][-1].zero_(), "x is wrong"),
        (lambda batch, data: batch.pop("y"), "y is wrong"),
    ],
)
def test_the_block_check_finds_wrong_batches(spoil, complaint):
    data = datasets.synthetic(400, 4000, 4, 3).data
    workload = Workload("test", data, [4, 3], torch.arange(0, 400, 5), 16)
    arrays = (value.numpy() for value in (data.edge_index, data.x, data.y, workload.seeds[:16]))
    sampled = stand_ins.sample_blocks(*arrays, workload.fanouts)
    batch = {key: torch.tensor(value) for key, value in sampled.items()}
    edges = len(batch["sources0"]) + len(batch["sources1"])
    assert check_blocks(batch, workload, gather=True) == (len(batch["n_id"]), edges)
    spoil(batch, data)
    with pytest.raises(WrongBatchError, match=complaint):
        check_blocks(batch, workload, gather=True)
