"""The benchmark at a tiny scale. Nothing here asserts a real time."""

import collections
import contextlib
import dataclasses
import importlib
import itertools
import json
import os
import sys

import numpy as np
import psutil
import pytest
import torch
from torch_geometric.data import Data

from benchmarks import __main__ as command
from benchmarks.__main__ import SUITES
from benchmarks.baselines import pyg
from benchmarks.baselines.plain_torch import TorchLoader
from benchmarks.gpu_check import stages
from benchmarks.harness import checks, graphs, hop_sizes, memory, model, processes, timing
from benchmarks.harness.options import Options
from benchmarks.harness.report import Section
from benchmarks.harness.workload import Workload
from benchmarks.suites import prepare
from benchmarks.suites.fresh_process import call_in_fresh_process
from gpusample import GPULinkNeighborLoader, GPUNeighborLoader, datasets
from gpusample.core.graph import CPU
from support.benchmark_runs import medians
from support.requirements import need

HAS_PYG = pyg.sampler() is not None
GPU_ONLY = ("sweep", "headline", "step", "real", "models", "replay", "large", "nccl", "peak")
GPU_ONLY += ("twin", "twin-samplers", "twin-walks")
TESTED_APART = ("products", "accuracy", "soak", "corners", "sampler", "serving")
TESTED_APART += ("graphbolt", "inference", "limits", "traffic")
# PyG's workers are forked from a process that has threads.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture(scope="module")
def workload():
    data = datasets.synthetic(400, 4000, 4, 3).data
    return Workload("test", data, [4, 3], torch.arange(0, 400, 5), 16)


def test_the_products_suite_writes_its_report_and_chart_on_the_cpu(
    bench, children_run_here, tmp_path
):
    sections = bench("products")
    for key in ("loader", "sampling", "training", "first_batch", "build"):
        rows = medians(sections[key])
        assert rows["gpusample, CPU"] > 0
        assert any(name.startswith("PyG") for name in rows) == HAS_PYG
        assert HAS_PYG or "pip install pyg-lib" in sections[key]["missing"]["PyG"]
    assert [t["holds"] is not None for t in sections["loader"]["targets"]] == [HAS_PYG, 0, 0]
    assert "NVIDIA GPU" in sections["loader"]["missing"]["gpusample, CUDA"]
    assert "synthetic twin" in (tmp_path / "products.md").read_text()
    results = json.loads((tmp_path / "products.json").read_text())
    assert results["versions"]["numpy"] == np.__version__ and results["hardware"]["cores"] > 0
    assert (tmp_path / "products.png").read_bytes().startswith(b"\x89PNG")
    cold, warm = (variables["NUMBA_CACHE_DIR"] for _, variables in children_run_here[:2])
    assert cold == warm != os.environ.get("NUMBA_CACHE_DIR")


@pytest.mark.parametrize(
    "suite", [name for name in SUITES if name not in (*TESTED_APART, *GPU_ONLY)]
)
def test_each_suite_gives_finite_figures_on_the_cpu(suite, bench, children_run_here, no_compiler):
    need(suite != "host" or importlib.util.find_spec("cupy"), "CuPy")
    first = next(iter(bench(suite).values()))
    assert first["rows"] and all(np.isfinite(list(medians(first).values())))


def test_serving_reports_its_latency_with_no_verdict(bench):
    for section in bench("serving").values():
        assert section["rows"] and not section["targets"]


@pytest.mark.parametrize("suite", GPU_ONLY)
def test_a_gpu_only_suite_says_that_it_needs_a_gpu(suite, bench):
    sections = bench(suite)
    assert sections
    for section in sections.values():
        assert not section["rows"] and "NVIDIA GPU" in section["missing"]["gpusample, CUDA"]


@pytest.mark.parametrize("hetero", [False, True])
@pytest.mark.parametrize("links", [False, True])
def test_hop_sizes_are_found_from_the_edges(workload, hetero, links):
    data, seeds = workload.data, workload.data.edge_index[:, :5] if links else torch.arange(5)
    if hetero:
        data = graphs.hetero({"a": 400, "b": 300}, {("a", "to", "b"): 900, ("a", "in", "a"): 500})
        kind = ("a", "to", "b")
        seeds = (kind, data[kind].edge_index[:, :5]) if links else ("b", seeds)
    loader = GPULinkNeighborLoader if links else GPUNeighborLoader
    (batch,) = loader(data, [3, 2, 2], seeds, batch_size=5, device="cpu", seed=0)
    keys = ("num_sampled_nodes", "num_sampled_edges")
    reported = [store.pop(key, None) for store in batch.stores for key in keys]
    hop_sizes.with_sizes(batch, 3)
    assert [store.get(key) for store in batch.stores for key in keys] == reported


def test_accuracy_reads_a_graph_and_adds_roc_auc_for_two_classes(bench, tmp_path):
    data, split = datasets.synthetic(120, 1200, 4, 2).data, np.arange(120) % 3
    masks = {f"{name}_mask": split == i for i, name in enumerate(("train", "val", "test"))}
    np.savez(tmp_path / "two.npz", x=data.x, y=data.y, edge_index=data.edge_index, **masks)
    np.savez(tmp_path / "bare.npz", edge_index=data.edge_index)
    paths = [str(tmp_path / name) for name in ("bare.npz", "two.npz")]
    sections = bench("accuracy", "--npz", *paths, status=1)
    assert "features, labels and a split" in sections["bare"]["error"]
    rows = {row["name"]: row["samples"] for row in sections["two"]["rows"]}
    assert len(rows["accuracy, gpusample"]) == len(rows["ROC AUC, gpusample"]) == 5
    assert len(set(rows["ROC AUC, gpusample"])) > 1


def test_roc_auc_counts_pairs():
    scores, positive = torch.tensor([1.0, 2, 2, 3, 0]), torch.tensor([0, 1, 0, 1, 1]).bool()
    found = model.roc_auc(scores[positive], scores[~positive])
    assert found == pytest.approx((1.5 + 2 + 0) / 6)


@pytest.fixture
def used_heap():
    """Leave 750 MiB free but still resident, as earlier work can."""
    blocks = [bytearray(b"x") * 2**16 for _ in range(12_000)]
    del blocks[:-1]  # the last keeps the heap from shrinking
    yield
    blocks.clear()


def test_soak_fails_only_if_memory_grows(bench, monkeypatch, used_heap):
    assert all(target["holds"] for target in bench("soak")["soak"]["targets"])
    kept = []
    monkeypatch.setattr(
        GPUNeighborLoader, "filter_fn", lambda self, batch: kept.append(np.ones(2**20)) or batch
    )
    assert "grows" in bench("soak", status=1)["soak"]["error"]


@pytest.mark.virtual_gpu
def test_each_memory_tier_is_timed(virtual_gpu, bench, monkeypatch):
    virtual_gpu(check=False)
    monkeypatch.setattr(graphs, "FANOUTS", [3])  # so that a batch is smaller than the features
    rows = medians(bench("cache", "--device", "cuda")["tiers"])
    for tier in ("graph on cuda:0; x on cuda:0", "graph on host", "cached", "mapped file"):
        assert any(tier in name for name in rows), rows


def test_a_stage_that_hangs_or_fails_harms_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "GRACE_SECONDS", 0.1)

    def stage(name, script):
        return stages.Stage(name, ["sh", "-c", script], tmp_path / name, {"WORD": "fine"})

    group = [
        stage("hangs", "trap '' INT; sleep 600 & echo $!; wait"),
        stage("fails", "exit 3"),
        stages.Stage("absent", [str(tmp_path / "nothing")], tmp_path / "absent"),
        stage("passes", "echo $WORD"),
    ]
    stages.run_together(group, 2)
    assert [s.outcome for s in group] == ["timed out", "failed", "failed", "passed"]
    assert processes.tail(group[3].log) == "fine"
    with contextlib.suppress(psutil.NoSuchProcess):
        grandchild = psutil.Process(int(group[0].log.read_text()))
        with contextlib.suppress(psutil.TimeoutExpired):
            grandchild.wait(2)
        assert grandchild.status() == psutil.STATUS_ZOMBIE


def test_a_measurement_runs_in_a_fresh_process(tmp_path):
    options = Options(0.0001, tmp_path, False, CPU, 1, 0, 1, ())
    folder = graphs.twin_folder(options)
    result = call_in_fresh_process(
        prepare._measure_prepare, {}, folder=folder, path=tmp_path / "graph"
    )
    assert result["edges"] == datasets.products_twin(0.0001).data.num_edges
    assert any((tmp_path / "graph").iterdir())


def test_peak_counts_anonymous_memory_but_no_files(tmp_path, used_heap):
    np.save(tmp_path / "file.npy", np.ones(2**24))
    with memory.Peak() as peak:
        mapped = np.load(tmp_path / "file.npy", mmap_mode="r")
        held = np.ones(2**23)
        assert mapped.sum() == 2 * held.sum()
        assert 60 < peak.mib() < (100 if sys.platform == "linux" else 250)


def test_prefetched_batches_are_not_counted_as_free(monkeypatch):
    clock, turns = [0.0], []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def contender(name, workers, seconds):
        def batches():
            turns.append(name)
            yield from range(2 * workers)  # waiting in the queue
            while True:
                clock[0] += seconds
                yield from range(workers)

        return timing.Contender(name, batches, CPU, prefetched=2 * workers, burst=workers)

    compared = [contender("a", 3, 0.6), contender("b", 1, 0.5)]
    times = timing.time_in_turns(compared, Options(1, None, False, CPU, 3, 0.7, 1, ()))
    assert times == [pytest.approx([200] * 3), pytest.approx([500] * 3)]
    assert turns[-6:] == list("abbaab")


def test_a_report_shows_whether_each_target_holds():
    section = Section("key", "Title", baseline="slow")
    section.add("slow", [9, 12, 30], "ms")
    section.add("fast", [4], "ms")
    section.at_least("thrice", section.ratio("slow", "fast"), 3)
    section.at_most("a quarter", section.ratio("fast", "slow"), 0.25)
    section.at_least("absent", section.ratio("absent", "fast"), 1)
    text = " ".join(section.markdown().split())
    for line in ("slow | 12 ms | 9 to 30 | 1x", "fast | 4 ms | | 3x", "thrice | 3x | holds"):
        assert line in text
    assert "a quarter | 0.333x | MISSED" in text and "absent | | not measured" in text


def _drop_last_edge(batch):
    batch.edge_index, batch.e_id = batch.edge_index[:, :-1], batch.e_id[:-1]


def _repeat_first_edge(batch):
    batch.edge_index[:, 1], batch.e_id[1] = batch.edge_index[:, 0], batch.e_id[0]


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda batch: batch.x[-1].zero_(), "x is not"),
        (lambda batch: batch.pop("y"), "y is not"),
        (lambda batch: batch.n_id[-1].copy_(batch.n_id[0]), "listed twice"),
        (lambda batch: batch.input_id.copy_(batch.input_id.flip(0)), "seeds"),
        (lambda batch: batch.edge_index[0, 0].add_(1), "not the graph's edge"),
        (_drop_last_edge, "neighbors"),
        (_repeat_first_edge, "drawn twice"),
    ],
)
def test_the_batch_check_finds_wrong_batches(workload, spoil, complaint):
    batch = next(iter(workload.loader(CPU, seed=0)))
    checks.check(batch, workload)
    spoil(batch)
    with pytest.raises(checks.WrongBatchError, match=complaint):
        checks.check(batch, workload)


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda batch: batch.x[1, 2].neg_(), r"1 of the \d+ values of x differ. Number 6 .* -0.0"),
        (lambda batch: batch.update({"e_id": batch.e_id.int()}), "e_id is torch.int32"),
        (lambda batch: batch.update({"batch_size": 3}), "batch_size is 3, not 16"),
        (lambda batch: batch.pop("y"), "first has"),
        (_drop_last_edge, "of shape"),
    ],
)
def test_check_equal_compares_batches_bit_for_bit(workload, spoil, complaint):
    expected = next(iter(workload.loader(CPU, seed=0)))
    expected.x[0, 0], expected.x[1, 2] = torch.nan, 0
    batch = expected.clone()
    checks.check_equal(batch, expected, "first")
    spoil(batch)
    with pytest.raises(checks.WrongBatchError, match=complaint):
        checks.check_equal(batch, expected, "first")


@pytest.mark.parametrize("complaint", ["future", "weights"])
def test_the_batch_check_finds_ignored_times_and_weights(complaint):
    data, seeds = datasets.synthetic(1000, 100_000, 1).data, torch.arange(1000)
    data.time = torch.arange(data.num_edges)
    data.weight = data.time / data.num_edges
    plain = Workload("test", data, [5], seeds, 1000)
    asked = dataclasses.replace(plain, sampling={"weight_attr": "weight"})
    if complaint == "future":
        inputs = {"input_time": seeds * 100}
        asked = dataclasses.replace(plain, sampling={"time_attr": "time"}, inputs=inputs)
    checks.check(next(iter(asked.loader(CPU, seed=0))), asked)
    with pytest.raises(checks.WrongBatchError, match=complaint):
        checks.check(next(iter(plain.loader(CPU, seed=0, disjoint=True))), asked)


def test_the_torch_baseline_draws_every_subset_equally():
    rows, degree = 4000, 5
    targets = torch.arange(rows).repeat_interleave(degree)
    data = Data(edge_index=torch.stack([targets.roll(7), targets]), num_nodes=rows)
    torch.manual_seed(0)
    (batch,) = TorchLoader(Workload("test", data, [3], torch.arange(rows), rows), CPU)
    drawn = (batch.e_id % degree).view(rows, 3).sort().values
    counts = collections.Counter(map(tuple, drawn.tolist()))
    assert set(counts) == set(itertools.combinations(range(degree), 3))
    assert sum((count - 400) ** 2 / 400 for count in counts.values()) < 27.9  # chi-square, 0.1%


def test_the_real_dataset_is_used_when_it_is_on_disk(tmp_path, monkeypatch):
    real, asked = dataclasses.replace(datasets.synthetic(50, 200), name="ogbn-products"), []
    monkeypatch.setattr(datasets, "ogb", lambda *_, download: asked.append(download) or real)
    (tmp_path / "ogbn_products" / "raw").mkdir(parents=True)
    options = Options(1, tmp_path, False, CPU, 1, 0, 1, ())
    for _ in range(2):
        found = graphs.products(graphs.products_folder(options))
        assert found.name == "ogbn-products" and torch.equal(found.data.x, real.data.x)
    assert asked == [False]
    shrunk = graphs.products_folder(dataclasses.replace(options, scale=0.0001))
    assert "twin" in graphs.products(shrunk).name


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["product"], "unknown suite 'product'"),
        (["--scale", "0"], "0.0001 or more"),
        (["--download", "--scale", "0.5"], "cannot shrink"),
        (["accuracy", "--npz", "absent.npz"], "not a file"),
        (["--device", "tpu"], "'tpu' is not one of"),
    ],
)
def test_benchmarks_refuse_bad_arguments(arguments, complaint, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments)
    assert complaint in capsys.readouterr().err


def test_help_sets_each_suite_apart_from_what_it_does(capsys):
    with pytest.raises(SystemExit):
        command.main(["--help"])
    listed = capsys.readouterr().out.split("suites:\n")[1].splitlines()
    assert [line.split()[0] for line in listed] == [*SUITES, "all"]
