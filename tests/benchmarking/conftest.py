"""Rehearsing `gpu_check` on the virtual GPU, with stand-ins for what that cannot run."""

import json

import pytest
import torch
import torch.distributed as dist
import torch_geometric.typing

from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.harness import gpu_metrics, train_steps
from gpusample import GPUGraphSAINTLoader, GPULinkNeighborLoader, GPUNeighborLoader
from support import benchmark_runs
from support.benchmark_runs import TINY, by_key

bench = pytest.fixture(benchmark_runs.bench)
children_run_here = pytest.fixture(benchmark_runs.children_run_here)
no_compiler = pytest.fixture(benchmark_runs.no_compiler)


@pytest.fixture
def gpu(virtual_gpu, monkeypatch):
    """Return a virtual GPU on which a graph's replay runs the step again.

    Nothing is compiled on it, and PyG has no sampler.
    """
    plugged = virtual_gpu(check=False)

    def captured(work, stream):
        def replay():
            waits, uploaded = plugged.stats.waits.total(), plugged.stats.bytes_to_device
            work()
            # Either would break a real capture.
            assert (plugged.stats.waits.total(), plugged.stats.bytes_to_device) == (waits, uploaded)

        return replay

    def traced(work):
        """Each kernel or operator counts as a launch that takes a microsecond."""
        plugged.stats.reset()
        work()
        names = [*(plugged.stats.launches + plugged.stats.ops).elements()]
        calls = ["cudaLaunchKernel"] * len(names)
        calls += ["cudaEventSynchronize"] * plugged.stats.waits.total()
        kernels = [gpu_metrics.Event(name, 1) for name in names]
        return kernels + [gpu_metrics.Event(call, 0) for call in calls]

    monkeypatch.setattr(train_steps, "captured", captured)
    monkeypatch.setattr(gpu_metrics, "traced", traced)
    monkeypatch.setattr(train_steps, "can_compile", lambda: True)
    monkeypatch.setattr(torch, "compile", lambda model, **options: model)
    for name in ("WITH_PYG_LIB", "WITH_TORCH_SPARSE"):
        monkeypatch.setattr(torch_geometric.typing, name, False)
    return plugged


@pytest.fixture
def groups(monkeypatch):
    """Make over gloo the process groups that are asked of NCCL, and list their devices."""
    init, bound = dist.init_process_group, []

    def over_gloo(backend, device_id, **options):
        assert backend == "nccl"
        bound.append(device_id)
        init("gloo", **options)

    monkeypatch.setattr(dist, "init_process_group", over_gloo)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    return bound


@pytest.fixture
def check(children_run_here, tmp_path):
    def run(*arguments, status):
        root = f"--root={tmp_path / 'data'}"
        found = gpu_check.main([str(tmp_path / "out"), root, *TINY, *arguments])
        report = (tmp_path / "out" / "report.md").read_text()
        assert found == status, report
        assert len(list((tmp_path / "out").iterdir())) <= 8
        results = json.loads((tmp_path / "out" / "results.json").read_text())
        outcomes = {stage["name"]: stage["outcome"] for stage in results["stages"]}
        suites = {name: by_key(suite) for name, suite in results["suites"].items()}
        return " ".join(report.split()), outcomes, suites

    return run


@pytest.fixture
def spoil(monkeypatch):
    """Return a function that installs an edit of each batch of every GPU loader."""

    def plant(edit):
        def filter_fn(loader, batch):
            if loader.device.type == "cuda":
                edit(batch)
            return batch

        for kind in (GPUNeighborLoader, GPULinkNeighborLoader, GPUGraphSAINTLoader):
            monkeypatch.setattr(kind, "filter_fn", filter_fn)

    return plant
