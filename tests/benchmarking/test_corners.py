"""The suite of corner cases at a tiny scale. Nothing here asserts a real time."""

import pytest
from torch_geometric.typing import WITH_PYG_LIB

from benchmarks.harness import checks
from benchmarks.suites import corners
from benchmarks.suites.corners import CORNERS
from gpusample.core.graph import CPU
from support import benchmark_runs

bench = pytest.fixture(benchmark_runs.bench)
children_run_here = pytest.fixture(benchmark_runs.children_run_here)


def test_every_corner_is_measured_at_two_sizes(bench, children_run_here):
    sections = bench("corners")
    assert list(sections) == list(CORNERS)
    for section in sections.values():
        assert benchmark_runs.medians(section)["time: gpusample, CPU, 10x the size"] > 0
        assert not section["targets"]
        assert not WITH_PYG_LIB or "time, relative to PyG's" in benchmark_runs.medians(section)


def test_corners_report_their_ratios_with_no_verdict(bench, monkeypatch):
    """Here gpusample is quadratic, takes five times PyG's time, and has half of its memory."""

    def measure(function, variables, key, ours, size, seconds):
        size = round(size * 10_000)
        time, memory = (5 * size**2, 4 * size) if ours else (1, 8)
        return {"time": time, "memory": memory, "output": size, "workload": key}

    monkeypatch.setattr(corners, "call_in_fresh_process", measure)
    monkeypatch.setattr(corners.pyg, "is_available", lambda *arguments: True)
    for section in bench("corners").values():
        rows = benchmark_runs.medians(section)
        assert (rows["time, relative to PyG's"], rows["memory, relative to PyG's"]) == (5, 0.5)
        assert (rows["time, at 10x the size"], rows["memory, at 10x the size"]) == (100, 10)
        assert not section["targets"]


def test_a_missing_induced_edge_is_found():
    workload = CORNERS["hub_induced"].make(0.01)
    (batch,) = workload.loader(CPU)
    checks.check_star(batch, workload)
    batch.edge_index, batch.e_id = batch.edge_index[:, 1:], batch.e_id[1:]
    with pytest.raises(checks.WrongBatchError, match="missing"):
        checks.check_star(batch, workload)
