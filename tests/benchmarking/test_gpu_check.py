"""`gpu_check` on the virtual GPU at a tiny scale: every stage, and a planted fault for each check.

Graph capture, NCCL and PyG's sampler have stand-ins. Nothing here asserts a real time.
"""

import json
import random
import sys
import types

import pytest
import torch
import torch.distributed as dist
import torch_geometric.typing
from torch_geometric.sampler import NeighborSampler, SamplerOutput

from benchmarks import graphs, kernel_cases, on_gpu, pyg
from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check import commands, plan
from benchmarks.suites import capture, large
from gpusample import GPUNeighborLoader
from gpusample.core import tuning
from support import benchmark_runs
from support.benchmark_runs import TINY, by_key, medians
from support.nccl import gloo_for_nccl

pytestmark = [
    pytest.mark.virtual_gpu,
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:'pin_memory' argument"),
]
bench = pytest.fixture(benchmark_runs.bench)
children_run_here = pytest.fixture(benchmark_runs.children_run_here)
no_compiler = pytest.fixture(benchmark_runs.no_compiler)


@pytest.fixture
def gpu(virtual_gpu, monkeypatch):
    """One on which a replay runs the step again, and where PyG has no sampler."""
    plugged = virtual_gpu(check=False)

    def captured(work, stream):
        def replay():
            waits, uploaded = plugged.stats.waits.total(), plugged.stats.bytes_to_device
            work()
            # Either would break a real capture.
            assert (plugged.stats.waits.total(), plugged.stats.bytes_to_device) == (waits, uploaded)

        return replay

    monkeypatch.setattr(on_gpu, "captured", captured)
    for name in ("WITH_PYG_LIB", "WITH_TORCH_SPARSE"):
        monkeypatch.setattr(torch_geometric.typing, name, False)
    return plugged


@pytest.fixture
def groups(monkeypatch):
    """Makes over gloo the groups that are asked of NCCL, and lists their devices."""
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
        found = gpu_check.main([str(tmp_path / "out"), *TINY, *arguments])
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
    """Call it with a function that edits each batch of a GPU loader."""

    def plant(edit):
        def filter_fn(loader, batch):
            if loader.device.type == "cuda":
                edit(batch)
            return batch

        monkeypatch.setattr(GPUNeighborLoader, "filter_fn", filter_fn)

    return plant


def sample_without_sizes(sampler, seeds, seed_time=None):
    """Answers as torch-sparse does."""
    offsets, sources = sampler.colptr.tolist(), sampler.row.tolist()
    local, edges, begin = {node: i for i, node in enumerate(seeds.tolist())}, [], 0
    for fanout in sampler.num_neighbors.values:
        frontier, begin = [*local][begin:], len(local)
        for node in frontier:
            row = range(offsets[node], offsets[node + 1])
            for place in random.sample(row, min(fanout, len(row))):
                edges.append((local.setdefault(sources[place], len(local)), local[node], place))
    return SamplerOutput(torch.tensor([*local]), *torch.tensor(edges).t().contiguous())


def errors(sections):
    return {key: s["error"].splitlines()[-1] for key, s in sections.items() if s["error"]}


def test_the_first_command_gives_the_headline(gpu, groups, check, monkeypatch, capsys):
    monkeypatch.setattr(torch_geometric.typing, "WITH_TORCH_SPARSE", True)
    monkeypatch.setitem(sys.modules, "torch_sparse", types.SimpleNamespace(__version__="9.9"))
    monkeypatch.setattr(NeighborSampler, "_sample", sample_without_sizes)
    monkeypatch.setattr(pyg, "_MOST_WORKERS", 1)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)  # its pinning is real
    monkeypatch.setattr(torch.cuda.Event, "elapsed_time", lambda start, end: 16.0)
    with gloo_for_nccl():
        report, outcomes, suites = check(status=0)

    first = ["equality", "kernels", "twin", "nccl", "peak", "headline", "capture", "large"]
    assert outcomes == dict.fromkeys(first, "passed")
    assert "**Correct: yes.**" in report and "not measured" not in report.partition("Stage")[0]
    assert "| Sampling, device time | 16 ms | | | | 15 ms: MISSED |" in report
    assert "The device time is an upper bound" in report  # virtual events are done at once
    assert "PyG samples with torch-sparse 9.9, and is fastest with" in report
    remaining = [line.split() for line in capsys.readouterr().out.splitlines() if "OUT_DIR" in line]
    listed = [name for words in remaining for name in words[words.index("--stages") + 1 :]]
    assert first + listed == list(plan.STAGES) and "--scale=0.0001" in remaining[0]

    for key in ("loader", "training"):
        assert {"gpusample, CUDA", "plain torch on the GPU"} <= medians(
            suites["headline"][key]
        ).keys()
    assert medians(suites["headline"]["trim"]).keys() == {"gpusample, CUDA"}
    assert [[*medians(s).values()] for s in suites["twin"].values()][1:] == [[2]] * 5
    assert groups == [None, torch.device("cuda", 0)] and not dist.is_initialized()
    assert len(suites["nccl"]["bound"]["rows"]) == len(suites["large"]["large"]["rows"]) == 2
    assert len(suites["peak"]["peak"]["rows"]) >= 5
    assert medians(suites["capture"]["training"]).keys() == {"eager", "CUDA graph"}


def test_the_remaining_commands(gpu, check, children_run_here, no_compiler, monkeypatch, tmp_path):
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

    products = suites["products"]
    field = {"gpusample, CUDA", "gpusample, CPU", "plain torch on the GPU"}
    for key in ("loader", "sampling", "training", "first_batch", "device_memory"):
        assert field <= medians(products[key]).keys()
    assert "NotModelledError" in products["device_time"]["missing"]["gpusample, CUDA"]
    assert [*medians(products["graph_bytes"]).values()] == pytest.approx([8.08, 4.08], abs=0.1)
    assert len(suites["sweep"]["loader"]["rows"]) >= 4
    assert medians(suites["hetero"]["launches"])["gpusample's kernels"] > 20
    assert "no compiler here" in str(suites["training"]["training"]["missing"])
    for suite in ("walks", "saint", "serving"):
        assert "gpusample, CUDA" in medians(next(iter(suites[suite].values())))


def test_the_headline_says_what_it_lacks(gpu, check, monkeypatch, tmp_path):
    monkeypatch.setattr(commands, "SAMPLERS", tmp_path / "built")
    (tmp_path / "built" / "for-another-torch").mkdir(parents=True)
    report, _, _ = check("--stages", "headline", status=0)
    assert "| Sampling, device time | not measured |" in report and "Correct" not in report
    assert "ms | not measured |" in report and "scripts/build_pyg_sampler.py" in report
    assert "is missing (that folder has for-another-torch)" in report


def test_wrong_batches_are_not_timed(gpu, check, spoil):
    spoil(lambda batch: batch.x[-1].zero_())
    report, outcomes, _ = check("--stages", "headline", status=1)
    assert outcomes == {"headline": "failed"} and "| Whole loader | not measured |" in report
    assert "gpusample, CUDA is wrong: x is not" in report.partition("## ")[0]


def test_the_kernel_cases_find_a_wrong_batch(gpu, spoil, monkeypatch, capsys):
    first = next(kernel_cases.cases.cases())
    monkeypatch.setattr(kernel_cases.cases, "cases", lambda: [first])
    spoil(lambda batch: batch.e_id[-1].add_(1))
    assert kernel_cases.main(["--compare"]) == 1
    assert f"{first.name}: FAILED" in capsys.readouterr().out


def test_twin_finds_the_variant_that_is_wrong(gpu, bench, spoil):
    spoil(lambda batch: tuning.WIDE_OFFSETS_FROM or batch.e_id[-1].add_(1))
    found = errors(bench("twin", "--device", "cuda", status=1))
    assert found.keys() == {"dense_64_32", "hashed_64_32", "hashed_64_64"}
    assert all("batch 0: 1 of the" in error and "e_id differ" in error for error in found.values())


def test_twin_notices_a_variant_that_was_not_forced(gpu, bench, monkeypatch):
    monkeypatch.setattr(on_gpu, "variant", lambda loader: ("dense", 32, 32))
    found = errors(bench("twin", "--device", "cuda", status=1))
    assert len(found) == 4 and all("were to force" in error for error in found.values())


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda batch: batch.e_id.remainder_(2**14), "not the graph's edge"),
        (lambda batch: batch.e_id.add_(2**14).remainder_(2**15).sub_(2**14), "outside the graph"),
        (lambda batch: batch.x[-1].zero_(), "x is not"),
        (lambda batch: batch.edge_index[1, -1].zero_(), "neighbors"),
        (lambda batch: batch.n_id[-1].copy_(batch.n_id[0]), "listed twice"),
        (lambda batch: batch.input_id.copy_(batch.input_id.flip(0)), "seeds"),
    ],
    ids=["unsigned wrap", "signed wrap", "x", "degrees", "repeat", "seeds"],
)
def test_large_finds_wrong_batches(gpu, bench, spoil, monkeypatch, edit, complaint):
    monkeypatch.setattr(graphs, "FANOUTS", [8])
    monkeypatch.setattr(large, "_BITS", 31 - 4)  # so that the boundary is 2**14
    spoil(edit)
    assert complaint in errors(bench("large", "--device", "cuda", status=1))["large"]


def test_large_fails_if_no_edge_is_beyond_the_boundary(gpu, bench, monkeypatch):
    monkeypatch.setattr(large.Formula, "edges", property(lambda formula: formula.boundary // 16))
    assert "proves nothing" in errors(bench("large", "--device", "cuda", status=1))["large"]


def test_the_large_graph_is_as_its_formulas_say():
    formula = large.Formula(2**12)
    data, ids = formula.data(*[torch.device("cpu")] * 2), torch.arange(formula.edges)
    assert torch.equal(formula.positions(ids), data.edge_index[1].argsort(stable=True).argsort())

    full = large.Formula(2**31)
    last, nodes = full.edges - 1, full.nodes
    exact = [(last * large._MIXER >> 7) % nodes, last * large._STRIDE % nodes]
    assert last > 2**31 and full.ends(torch.tensor([last])).flatten().tolist() == exact
    assert nodes % large._STRIDE and full.rows(torch.tensor([nodes - 1])).max() > 2**30


@pytest.mark.parametrize(("free", "outcome"), [(2**21, "skipped"), (2**23, "passed")])
def test_large_takes_the_memory_that_there_is(gpu, check, monkeypatch, free, outcome):
    monkeypatch.setattr(graphs, "FANOUTS", [8])
    monkeypatch.setattr(large, "gpus", types.SimpleNamespace(free_bytes=lambda device: free))
    report, outcomes, _ = check("--stages", "large", status=0)
    assert outcomes == {"large": outcome}
    if outcome == "skipped":
        assert "**Correct: not settled.**" in report and "GiB are free. |" in report
    else:
        assert gpu.stats.bytes_to_host > 8 * 2**18  # edge_index is kept there


def test_capture_finds_a_stale_input(gpu, bench, monkeypatch):
    monkeypatch.setattr(capture, "_INPUTS", ("n_id", "pad_node_mask", "edge_index"))
    sections = bench("capture", "--device", "cuda", status=1)
    assert "replay gives the losses" in errors(sections)["losses"] and "training" not in sections


def test_nccl_finds_garbled_rows(gpu, groups, bench):
    with gloo_for_nccl(), pytest.MonkeyPatch.context() as patch:
        swap = dist.all_to_all_single

        def garbling(into, out, *rest):
            work = swap(into, out, *rest)
            if len(into) > 20_000:  # the rows, and not their ids
                into[0].bitwise_not_()
            return work

        patch.setattr(dist, "all_to_all_single", garbling)
        found = errors(bench("nccl", "--device", "cuda", status=1))
    assert len(found) == 2 and all("values of x differ" in error for error in found.values())


def test_nccl_notices_rows_that_take_another_way(gpu, groups, bench):
    sections = bench("nccl", "--device", "cuda", status=1)
    assert "do not travel by NCCL" in sections["unbound"]["error"]


def test_peak_finds_memory_that_is_not_planned(gpu, bench, spoil):
    spoil(lambda batch: batch.update({"extra": batch.x.new_empty(2**22)}))
    assert (
        "within the plan: defaults" in errors(bench("peak", "--device", "cuda", status=1))["peak"]
    )


def test_peak_holds_a_loader_to_its_budget(gpu, bench, monkeypatch):
    monkeypatch.setattr(graphs, "FANOUTS", [3])  # so that a batch is smaller than the features
    targets = bench("peak", "--device", "cuda")["peak"]["targets"]
    assert sum("within the budget" in target["claim"] for target in targets) >= 2
    monkeypatch.setattr("gpusample.adapter.settings.parse_budget", lambda budget: None)
    assert "within the budget" in errors(bench("peak", "--device", "cuda", status=1))["peak"]
