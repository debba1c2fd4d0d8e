"""A planted fault for each check of `gpu_check`, on the virtual GPU at a tiny scale."""

import types
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist

from benchmarks.gpu_check import cpu_equality, kernel_cases, large_graph, models
from benchmarks.harness import gpu_metrics, graphs, train_steps
from gpusample import datasets, inference
from gpusample.backends.cuda import sources
from gpusample.core import tuning
from support.benchmark_runs import errors
from support.nccl import gloo_for_nccl

pytestmark = pytest.mark.virtual_gpu
SPLITS = "train", "val", "test"


@pytest.fixture
def plant(monkeypatch):
    """Return a function that replaces some text in the source of a module of kernels."""

    def replace(module, old, new):
        source = sources.source
        assert source(module).count(old) == 1
        edited = source(module).replace(old, new)
        monkeypatch.setattr(
            sources, "source", lambda name: edited if name == module else source(name)
        )

    return replace


@pytest.fixture
def failures(gpu, bench):
    """Return a function that runs a suite that must fail, and gives each section's error."""
    return lambda *arguments: errors(bench(*arguments, "--device", "cuda", status=1))


def test_the_kernel_cases_find_a_wrong_batch(gpu, spoil, monkeypatch, capsys):
    first = next(kernel_cases.all_cases())
    monkeypatch.setattr(kernel_cases, "all_cases", lambda: [first])
    spoil(lambda batch: batch.e_id[-1].add_(1))
    assert kernel_cases.main(["--compare"]) == 1
    assert f"{first.name}: FAILED" in capsys.readouterr().out


def test_cpu_equality_finds_a_fault_with_64_bit_offsets(failures, spoil):
    spoil(lambda batch: tuning.WIDE_OFFSETS_FROM or batch.e_id[-1].add_(1))
    found = failures("twin")
    assert found.keys() == {"dense_front_wide", "hashed_wide"}
    assert all("batch 0: 1 of the" in error and "e_id differ" in error for error in found.values())


CLAIM = "atomicMin(words + key, table.base + value) - table.base"


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (
            "< value) return found ^ tag;",
            "< value) return 0;",
            {"dense_front_wide", "hashed_front", "hashed_wide"},
        ),
        (
            f"return {CLAIM};",
            f"key = {CLAIM}; return table.mask && key < value ? 0 : key;",
            {"hashed"},
        ),
        (
            f"return {CLAIM};",
            f"key = {CLAIM}; return !table.mask && key < value ? 0 : key;",
            {"dense", "defaults", "pinned"},
        ),
    ],
    ids=["front", "hashed", "dense"],
)
def test_cpu_equality_finds_the_node_table_that_mistakes_a_node(
    failures, plant, old, new, expected
):
    plant("sample", old, new)
    assert failures("twin").keys() == expected


def test_cpu_equality_finds_rows_that_are_not_fetched_from_pinned_memory(failures, plant):
    plant("finish", "inside && !cached", "inside && cached")
    assert failures("twin").keys() == {"pinned"}


def test_cpu_equality_finds_a_wrong_batch_in_every_case(failures, spoil, plant):
    spoil(lambda batch: batch.edge_index[0, -1].add_(1))
    plant("walk", "key += (counter + 1)", "key += (counter + 2)")
    plant("blocks", "num_seeds - 1 - source : source", "source : source")
    suites = {
        "twin": cpu_equality.TABLES,
        "twin-samplers": cpu_equality.SAMPLERS,
        "twin-walks": cpu_equality.WALKS,
    }
    for suite, cases in suites.items():
        found = failures(suite)
        assert found.keys() == cases.keys() and all("batch 0: " in e for e in found.values())


@pytest.mark.parametrize(
    ("module", "old", "new", "suite", "case", "small"),
    [
        ("blocks", "if (!order) {", "if (false) {", "samplers", "blocks", "blocks"),
        (
            "blocks",
            "order ? own(order, width)[i] : i",
            "i",
            "samplers",
            "whole_blocks",
            "whole-blocks",
        ),
        ("walk", "step, total)) : -1", "step, total)) : 0", "walks", "metapaths", "metapath"),
    ],
    ids=["short rows", "long rows", "dead ends"],
)
def test_a_fault_in_blocks_or_metapaths_is_found_at_both_sizes(
    failures, plant, monkeypatch, capsys, module, old, new, suite, case, small
):
    plant(module, old, new)
    cases = getattr(cpu_equality, suite.upper())
    monkeypatch.setattr(cpu_equality, suite.upper(), {case: cases[case]})
    assert "differ" in failures(f"twin-{suite}")[case]
    chosen = [own for own in kernel_cases.all_cases() if own.name == small]
    monkeypatch.setattr(kernel_cases, "all_cases", lambda: chosen)
    kernel_cases.main(["--compare"])
    found = capsys.readouterr()
    assert f"{small}: FAILED" in found.out and "differ" in found.err


def test_wrong_blocks_and_metapath_walks_are_not_timed(failures, plant):
    plant("blocks", "num_seeds - 1 - source : source", "source : source")
    plant("walk", "step, total)) : -1", "step, total)) / 2 : -1")
    for suite, complaint in (("blocks", "does not fit the graph"), ("metapath", "does not follow")):
        found = failures(suite)
        assert len(found) == 2 and all(complaint in error for error in found.values())


def test_cpu_equality_fails_a_case_that_misses_its_kernel_or_table(failures, monkeypatch):
    monkeypatch.setattr(gpu_metrics, "variant", lambda loader: ("dense", 32, 32))
    pinned = cpu_equality.TABLES["defaults"]._replace(kernel="fetch_rows")
    monkeypatch.setitem(cpu_equality.TABLES, "pinned", pinned)
    found = failures("twin")
    assert "did not launch fetch_rows" in found.pop("pinned")
    assert len(found) == 4 and all("were to force" in error for error in found.values())


def test_real_graph_check_finds_a_wrong_batch(failures, spoil, tmp_path):
    data = datasets.synthetic(100, 500, 4, 3).data
    masks = {f"{split}_mask": np.arange(100) % 3 == n for n, split in enumerate(SPLITS)}
    np.savez(tmp_path / "own.npz", x=data.x, y=data.y, edge_index=data.edge_index, **masks)
    spoil(lambda batch: batch.x[-1].add_(1))
    assert "values of x differ" in failures("real", "--npz", str(tmp_path / "own.npz"))["own.npz"]


# Edits of the layer kernels: the module, the old text and the new.
DROPPED_EDGE = "sums", "if (begin + k >= end) factors", "if (begin + k >= end || k == 1) factors"
UNDIVIDED_GRADIENT = "sums", "if (count) factors[k] /=", "if (false) factors[k] /="
OPEN_GATE = "sums", "if (widen(gate.values[n]) <= 0)", "if (widen(gate.values[n]) < 0)"
FIRST_HEAD = "sums", "edge * job.heads + head]", "edge * job.heads]"
HALF_A_PRODUCT = "sums", "flip = DOT_LANES / 2;", "flip = DOT_LANES / 4;"
ANOTHER_MASK = "activation", "own_key, first + n)", "own_key, first)"
COARSE_BFLOAT16 = "sums", "float((u32)value << 16)", "float((u32)value >> 6 << 22)"


@pytest.mark.parametrize(
    ("fault", "result"),
    [(OPEN_GATE, "mean_by_x"), (FIRST_HEAD, "dots_by_x"), (ANOTHER_MASK, "activation")],
    ids=["gate", "heads", "mask"],
)
def test_the_kernel_cases_find_a_fault_in_a_layer(gpu, plant, monkeypatch, capsys, fault, result):
    plant(*fault)
    chosen = [own for own in kernel_cases.all_cases() if own.name == "layers-torch.float32-8"]
    monkeypatch.setattr(kernel_cases, "all_cases", lambda: chosen)
    kernel_cases.main(["--compare"])
    assert f"values of {result}" in capsys.readouterr().err


@pytest.fixture
def model_failures(failures, monkeypatch):
    """Return a function that checks only some of the models, and gives each section's error."""
    networks = models._networks

    def run(*names):
        def chosen(*workloads):
            return {name: own for name, own in networks(*workloads).items() if name in names}

        monkeypatch.setattr(models, "_networks", chosen)
        return failures("models")

    return run


def test_model_check_finds_a_dropped_edge_in_every_model(failures, plant):
    plant(*DROPPED_EDGE)
    found = failures("models")
    assert len(found) == 15
    assert all("in float32" in error and "the output has" in error for error in found.values())


@pytest.mark.parametrize(
    ("fault", "name", "complaint"),
    [
        (UNDIVIDED_GRADIENT, "GraphSAGE", "the gradient of convs.0"),
        (FIRST_HEAD, "GAT", "the output has an error"),
        (HALF_A_PRODUCT, "GAT", "the gradient of convs.0.att_src"),
        (HALF_A_PRODUCT, models.BY_HAND, "the output has an error"),
        (OPEN_GATE, models.WITH_DROPOUT, "the gradient of convs.0"),
        (ANOTHER_MASK, models.WITH_DROPOUT, "the kernel's mask is not"),
    ],
    ids=["gradient", "heads", "attention", "products", "gate", "mask"],
)
def test_model_check_finds_a_fault_in_each_kernel(model_failures, plant, fault, name, complaint):
    plant(*fault)
    assert complaint in model_failures(name)[f"trim {name}"]


def test_model_check_finds_a_fault_in_bfloat16_though_the_plain_model_is_far_off(
    model_failures, plant, monkeypatch
):
    def far_off(*arguments, call=models._plain_call):
        return call(*arguments) * (0.18 if torch.is_autocast_enabled("cuda") else 1)

    monkeypatch.setattr(models, "_plain_call", far_off)
    plant(*COARSE_BFLOAT16)
    error = model_failures("GIN")["inference GIN"]
    assert "in bfloat16 autocast" in error and "the plain model's has 0.82" in error


def test_model_check_finds_a_wrong_row_of_inference_and_an_idle_kernel(model_failures, monkeypatch):
    def with_a_wrong_row(*arguments, **options):
        out = inference(*arguments, **options)
        out[-1].mul_(-1)
        return out

    monkeypatch.setattr(models, "inference", with_a_wrong_row)
    monkeypatch.setitem(models._KERNELS, "GraphSAGE", "edge_dots")
    found = model_failures("GraphSAGE")
    assert "the output has an error" in found["inference GraphSAGE"]
    assert "did not launch edge_dots" in found["trim GraphSAGE"]


@pytest.mark.parametrize(
    ("fault", "keys"),
    [
        (UNDIVIDED_GRADIENT, ["mean"]),
        (ANOTHER_MASK, ["ReLU and dropout"]),
        (HALF_A_PRODUCT, ["weighted sum with 4 heads", "edge dot products with 4 heads"]),
    ],
    ids=["gradient", "mask", "products"],
)
def test_a_wrong_layer_kernel_is_not_timed_and_the_others_are(gpu, check, plant, fault, keys):
    plant(*fault)
    _, _, suites = check("--stages", "layers", status=1)
    wrong = {f"{key}, {dtype}" for key in keys for dtype in ("float32", "bfloat16")}
    assert errors(suites["layers"]).keys() == wrong
    assert all(len(s["rows"]) == (0 if k in wrong else 3) for k, s in suites["layers"].items())


@pytest.mark.parametrize(
    ("module", "old", "new", "key", "complaint"),
    [
        ("sums", "places[k] * job.x_pieces]", "places[k] * job.x_pieces % 16384]", "sums", "sum"),
        ("sums", "job.y)[y + k]", "job.y)[(y + k) % 16384]", "dots", "products"),
        ("activation", "job.x)[item]", "job.x)[item % 16384]", "activation", "activation"),
        ("activation", "(item * N) & (", "(item * N % 16384) & (", "activation", "their mask"),
        ("activation", "< job.threshold;", "< job.threshold / 4;", "activation", "are kept"),
    ],
    ids=["sums", "products", "activation", "mask", "rate"],
)
def test_large_graph_check_finds_an_index_that_wraps_in_a_layer(
    failures, plant, monkeypatch, module, old, new, key, complaint
):
    monkeypatch.setattr(large_graph, "_BITS", 31 - 4)  # so that the boundary is 2**14
    monkeypatch.setattr(large_graph, "_sample", lambda *arguments: None)
    plant(module, old, new)
    found = failures("large")
    assert found.keys() == {key} and complaint in found[key]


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
def test_large_graph_check_finds_wrong_batches(gpu, bench, spoil, monkeypatch, edit, complaint):
    monkeypatch.setattr(graphs, "FANOUTS", [8])
    monkeypatch.setattr(large_graph, "_BITS", 31 - 4)  # so that the boundary is 2**14
    spoil(edit)
    assert complaint in errors(bench("large", "--device", "cuda", status=1))["large"]


def test_large_graph_check_fails_if_no_edge_is_beyond_the_boundary(gpu, bench, monkeypatch):
    monkeypatch.setattr(
        large_graph.Formula, "edges", property(lambda formula: formula.boundary // 16)
    )
    assert "proves nothing" in errors(bench("large", "--device", "cuda", status=1))["large"]


def test_the_large_graph_is_as_its_formulas_say():
    formula = large_graph.Formula(2**12)
    data, ids = formula.data(*[torch.device("cpu")] * 2), torch.arange(formula.edges)
    assert torch.equal(formula.positions(ids), data.edge_index[1].argsort(stable=True).argsort())

    full = large_graph.Formula(2**31)
    last, nodes = full.edges - 1, full.nodes
    exact = [(last * large_graph._MIXER >> 7) % nodes, last * large_graph._STRIDE % nodes]
    assert last > 2**31 and full.ends(torch.tensor([last])).flatten().tolist() == exact
    assert nodes % large_graph._STRIDE and full.rows(torch.tensor([nodes - 1])).max() > 2**30


@pytest.mark.parametrize(("free", "outcome"), [(2**20, "skipped"), (2**23, "passed")])
def test_large_graph_uses_the_host_or_is_skipped_when_memory_is_short(
    gpu, check, monkeypatch, free, outcome
):
    monkeypatch.setattr(graphs, "FANOUTS", [8])
    monkeypatch.setattr(large_graph, "gpus", types.SimpleNamespace(free_bytes=lambda device: free))
    report, outcomes, _ = check("--stages", "large", status=0)
    assert outcomes == {"large": outcome}
    if outcome == "skipped":
        assert "**Correct: undecided.**" in report and "GiB are free. |" in report
    else:
        assert gpu.stats.bytes_to_host > 8 * 2**18  # edge_index is kept there


def test_replay_check_finds_a_stale_input(failures, monkeypatch):
    monkeypatch.setattr(train_steps, "_INPUTS", ("n_id", "pad_node_mask", "edge_index"))
    found = failures("replay")
    assert found.keys() == {"captured"} and "against eager steps" in found["captured"]


def test_replay_check_finds_a_wrong_gradient_in_one_layer(failures, monkeypatch):
    def compile_wrongly(model, **options):
        next(model.parameters()).register_hook(lambda gradient: 0.95 * gradient)
        return model

    monkeypatch.setattr(torch, "compile", compile_wrongly)
    found = failures("replay")
    assert found.keys() == {"torch.compile"} and "the change of convs.0" in found["torch.compile"]


def test_a_step_that_runs_the_whole_model_is_not_timed_and_the_others_are(gpu, bench, monkeypatch):
    def give_up(batch):
        warnings.warn("trim cannot trace GraphSAGE, so it runs whole", stacklevel=1)

    monkeypatch.setattr(torch, "compile", lambda model, **options: give_up)
    sections = bench("step", "--device", "cuda", status=1)
    assert "trim cannot trace" in errors(sections)["float32"] and sections["kernels"]["rows"]
    assert [row["name"] for row in sections["tf32"]["rows"]] == ["eager", "captured"]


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


def test_nccl_check_fails_if_rows_do_not_travel_by_nccl(gpu, groups, bench):
    sections = bench("nccl", "--device", "cuda", status=1)
    assert "do not travel by NCCL" in sections["unbound"]["error"]


def test_peak_memory_check_finds_memory_that_is_not_planned(gpu, bench, spoil):
    spoil(lambda batch: batch.update({"extra": batch.x.new_empty(2**22)}))
    assert (
        "within the plan: defaults" in errors(bench("peak", "--device", "cuda", status=1))["peak"]
    )


def test_peak_memory_check_holds_a_loader_to_its_budget(gpu, bench, monkeypatch):
    monkeypatch.setattr(graphs, "FANOUTS", [3])  # so that a batch is smaller than the features
    targets = bench("peak", "--device", "cuda")["peak"]["targets"]
    assert sum("within the budget" in target["claim"] for target in targets) >= 2
    monkeypatch.setattr("gpusample.pyg.config.parse_budget", lambda budget: None)
    assert "within the budget" in errors(bench("peak", "--device", "cuda", status=1))["peak"]
