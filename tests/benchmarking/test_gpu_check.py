"""Whole runs of `gpu_check` on the virtual GPU, at a tiny scale.

Graph capture, the compiler, the profiler, NCCL and PyG's sampler have stand-ins. Nothing here
asserts a real time.
"""

import random
import shutil
import sys
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch_geometric.typing
from torch_geometric.sampler import NeighborSampler, SamplerOutput

from benchmarks.baselines import pyg
from benchmarks.gpu_check import plan, real_graphs
from benchmarks.harness import gpu_metrics, graphs, train_steps
from benchmarks.suites import headline
from gpusample import datasets
from support import ogb_folders
from support.benchmark_runs import medians
from support.nccl import gloo_for_nccl

pytestmark = [
    pytest.mark.virtual_gpu,
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:'pin_memory' argument"),
]
TWIN = "synthetic twin of ogbn-products at scale 0.0001"


def sample_without_sizes(sampler, seeds, seed_time=None):
    """Sample as torch-sparse does, which reports no hop sizes."""
    offsets, sources = sampler.colptr.tolist(), sampler.row.tolist()
    local, edges, begin = {node: i for i, node in enumerate(seeds.tolist())}, [], 0
    for fanout in sampler.num_neighbors.values:
        frontier, begin = [*local][begin:], len(local)
        for node in frontier:
            row = range(offsets[node], offsets[node + 1])
            for place in random.sample(row, min(fanout, len(row))):
                edges.append((local.setdefault(sources[place], len(local)), local[node], place))
    return SamplerOutput(torch.tensor([*local]), *torch.tensor(edges).t().contiguous())


def test_the_default_stages_report_correctness_and_epoch_times(
    gpu, groups, check, monkeypatch, capsys, tmp_path
):
    monkeypatch.setattr(torch_geometric.typing, "WITH_TORCH_SPARSE", True)
    monkeypatch.setitem(sys.modules, "torch_sparse", types.SimpleNamespace(__version__="9.9"))
    monkeypatch.setattr(NeighborSampler, "_sample", sample_without_sizes)
    monkeypatch.setattr(pyg, "_MOST_WORKERS", 1)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)  # its pinning is real
    monkeypatch.setattr(torch.cuda.Event, "elapsed_time", lambda start, end: 16.0)
    generated, generate = [], datasets.products_twin
    monkeypatch.setattr(graphs, "_save", lambda *a, save=graphs._save: generated.append(save(*a)))
    data = generate(0.0001).data
    masks = {f"{p}_mask": np.arange(245) % 3 == n for n, p in enumerate(("train", "val", "test"))}
    np.savez(tmp_path / "my graph.npz", x=data.x, y=data.y, edge_index=data.edge_index, **masks)
    with gloo_for_nccl():
        report, outcomes, suites = check("--npz", str(tmp_path / "my graph.npz"), status=0)

    first = plan.commands(plan.STAGES)[0]
    assert outcomes == dict.fromkeys(first, "passed") and len(generated) == 1
    assert first[-2:] == ["step", "headline"] and {*first[:-2]} - {*plan.CHECKS} == {"sampler"}
    assert "**Correct: yes.**" in report and "not measured" not in report.partition("Stage")[0]
    assert f"| Sampling, device time | {TWIN} | 16 ms | | | | 8 ms: MISSED |" in report
    assert "The device time is an upper bound" in report  # virtual events are done at once
    assert "PyG samples with torch-sparse 9.9, and is fastest with" in report
    assert "| PyG's floor |" in report and "| my graph.npz |" in report
    remaining = [line for line in capsys.readouterr().out.splitlines() if "OUT_DIR" in line]
    listed = [name for line in remaining for name in line.partition("--stages")[2].split()]
    assert first + listed == list(plan.STAGES)
    assert "--scale=0.0001" in remaining[0] and "my graph.npz'" in remaining[0]

    assert {"gpusample, CUDA", "plain torch on the GPU"} <= {*medians(suites["headline"]["loader"])}
    steps = medians(suites["step"]["float32"])
    assert {*steps} == {*medians(suites["step"]["tf32"])} == {"eager", "torch.compile", "captured"}
    assert f"the fastest step is {min(steps, key=steps.get)}: a step has" in report
    assert len(suites["step"]["kernels"]["rows"]) == 10
    assert groups == [None, torch.device("cuda", 0)] and not dist.is_initialized()
    assert len(suites["nccl"]["bound"]["rows"]) == len(suites["large"]["large"]["rows"]) == 2
    assert len(suites["peak"]["peak"]["rows"]) >= 5
    compared = [len(section["rows"]) for section in suites["models"].values()]
    assert compared[1:] == [6, 2] * 6 + [4, 6, 2]
    assert all(len(suites["large"][key]["rows"]) == 2 for key in ("sums", "activation", "dots"))
    assert 0 <= medians(suites["real"]["my graph.npz"])["test accuracy"] <= 100


def test_the_later_stages_run_and_a_sanitizer_finding_fails_the_run(
    gpu, check, children_run_here, monkeypatch, tmp_path
):
    sanitizer = tmp_path / "toolkit" / "bin" / "compute-sanitizer"
    sanitizer.parent.mkdir(parents=True)
    sanitizer.touch(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))

    rest = [name for names in plan.commands(plan.STAGES)[1:] for name in names]
    report, outcomes, suites = check("--stages", *rest, status=1)
    assert outcomes == dict.fromkeys(rest, "passed") | {"racecheck": "failed"}, report
    assert "## racecheck: failed" in report and "**Correct: NO.**" in report
    assert "commands remain" not in report
    watched = [variables for arguments, variables in children_run_here if "--tool" in arguments]
    assert watched == [{"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}] * 4

    timed = [[*medians(section)] for section in suites["layers"].values()]
    assert timed == [["gpusample", "torch", "torch.compile"]] * 8
    assert len(suites["sweep"]["loader"]["rows"]) >= 4
    assert medians(suites["hetero"]["launches"])["gpusample's kernels"] > 20
    for suite in ("blocks", "walks", "metapath", "saint", "serving"):
        assert "gpusample, CUDA" in medians(next(iter(suites[suite].values())))


def test_suites_outside_gpu_check_also_run_on_a_gpu(gpu, bench, children_run_here, no_compiler):
    products = bench("products", "--device", "cuda")
    compared = {"gpusample, CUDA", "gpusample, CPU", "plain torch on the GPU"}
    for key in ("loader", "sampling", "training", "first_batch", "device_memory"):
        assert compared <= medians(products[key]).keys()
    assert "NotModelledError" in products["device_time"]["missing"]["gpusample, CUDA"]
    assert [*medians(products["graph_bytes"]).values()] == pytest.approx([8.08, 4.08], abs=0.1)
    training = bench("training", "--device", "cuda")
    assert "no compiler here" in str(training["training"]["missing"])
    for suite in ("host", "small", "weighted"):
        assert any(section["rows"] for section in bench(suite, "--device", "cuda").values())


def test_what_is_missing_is_named_and_fails_no_stage(gpu, check, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda program: None)
    monkeypatch.setattr(train_steps, "can_compile", lambda: False)
    monkeypatch.setattr(headline, "add_device_time", lambda *_: __import__("not_installed"))
    report, outcomes, _ = check("--stages", "sampler", "replay", "real", "headline", status=0)
    assert [*outcomes.values()] == ["passed", "skipped", "skipped", "passed"]
    assert "**Correct: yes.**" in report and "without torch.compile" in report
    assert "It needs a C++ compiler" in report and "Name some with --npz" in report
    assert "It needs not_installed, which is not installed." in report
    assert "| PyG | not measured |" in report and "PyG has no sampler" in report
    assert "ms | not measured" not in report.partition("PyG's floor")[2].partition("TF32")[0]


def test_wrong_batches_are_not_timed(gpu, check, spoil):
    spoil(lambda batch: batch.x[-1].zero_())
    report, outcomes, _ = check("--stages", "headline", status=1)
    assert outcomes == {"headline": "failed"} and "| Whole loader | not measured |" in report
    assert "gpusample, CUDA is wrong: x is not" in report.partition("## ")[0]


def test_ogbn_products_gets_a_test_accuracy_and_its_name(gpu, check, monkeypatch, tmp_path):
    monkeypatch.setattr(real_graphs, "_PRODUCTS", real_graphs._PRODUCTS._replace(steps=3))
    ogb_folders.write_folder(tmp_path / "data", "ogbn-products")
    report, outcomes, suites = check("--scale=1", "--stages", "real", "headline", status=0)
    assert {*outcomes.values()} == {"passed"} and "twin" not in report
    assert medians(suites["real"]["ogbn-products"])["test accuracy"] in (0, 100)  # of one node
    assert "| Whole loader | ogbn-products |" in report


def test_a_profile_counts_launches_waits_and_kernels_for_each_step(monkeypatch):
    calls = ["cudaLaunchKernel", "cuLaunchKernel", "cudaGraphLaunch", "cudaMemcpyAsync"]
    calls += ["cudaStreamSynchronize", "cudaStreamWaitEvent", "cudaDeviceSynchronize"]
    events = [gpu_metrics.Event(name, 0) for name in calls]
    events += [
        gpu_metrics.Event("gemm", 30),
        gpu_metrics.Event("relu", 4),
        gpu_metrics.Event("gemm", 10),
    ]
    monkeypatch.setattr(gpu_metrics, "traced", lambda work: work() or events)
    assert gpu_metrics.profile(iter("ab")) == (2, 0.5, {"gemm": 20, "relu": 2})
