"""What `gpu_check` starts, and when: pytest, compute-sanitizer and the build of PyG's sampler."""

import ctypes
import shutil
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from benchmarks.baselines import pyg, torch_sparse_build
from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check import commands, plan, pytest_plugin, stages
from benchmarks.harness import graphs, processes
from gpusample import datasets
from gpusample.backends.cuda import sources

TEST = """
import os, pytest
@pytest.mark.real_gpu
def test():
    with open({log!r}, "a") as log:
        print(__name__, os.environ.get("PYTEST_XDIST_WORKER", "alone"), file=log)
"""


@pytest.fixture
def run_tests(tmp_path, monkeypatch):
    """Return a function that runs a stage on test files that begin as given.

    It returns the stage, and which worker ran which file.
    """
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # that of this very run

    def run(name, **headers):
        (folder := tmp_path / "tests").mkdir()
        (folder / "pytest.ini").write_text("[pytest]\nmarkers = real_gpu")
        for module, header in headers.items():
            (folder / f"{module}.py").write_text(header + TEST.format(log=str(tmp_path / "ran")))
        stage = commands.stage(name, [], tmp_path)
        stage.command.append(str(folder))
        stages.run_together([stage], 300)
        return stage, [line.split() for line in (tmp_path / "ran").read_text().splitlines()]

    return run


def test_a_file_or_a_test_that_lacks_a_package_is_skipped_and_named(run_tests, monkeypatch):
    monkeypatch.setattr(commands, "cores", lambda: 4)
    late = """
import pytest
@pytest.fixture
def table(): import no_database
@pytest.mark.real_gpu
def test_fixture(table): pass
@pytest.mark.real_gpu
def test_body(): import no_plots
"""
    stage, ran = run_tests("tests", test_a="from not_installed.part import name", test_b=late)
    assert stage.outcome == "passed" and "test_a.py needs not_installed" in stage.remark
    assert "test_body needs no_plots; test_fixture needs no_database" in stage.remark
    assert "1 passed" in stage.remark and ran in ([["test_b", "gw0"]], [["test_b", "gw1"]])


def test_other_import_errors_fail_and_equality_comes_first(run_tests, monkeypatch):
    monkeypatch.setattr(commands, "cores", lambda: 1)
    broken = {"test_b": "import json.absent", "test_c": "from json import absent"}
    stage, ran = run_tests("tests", test_a="", test_sampling="", **broken)
    assert stage.outcome == "failed" and "2 passed, 2 errors" in stage.remark
    assert ran == [["test_sampling", "alone"], ["test_a", "alone"]]


def test_the_equality_stage_runs_no_other_file_and_can_fail(run_tests, monkeypatch):
    monkeypatch.setattr(commands, "cores", lambda: 1)
    wrong = "import pytest\n@pytest.mark.real_gpu\ndef test_wrong(): assert 0"
    stage, ran = run_tests("equality", test_a="", test_links=wrong)
    assert stage.remark == "exit status 1; 1 failed, 1 passed" and ran == [["test_links", "alone"]]
    assert all(any((processes.CHECKOUT / "tests").rglob(n)) for n in pytest_plugin.EQUALITY_TESTS)


@pytest.mark.parametrize("tool", commands.SANITIZERS)
def test_the_sanitizer_watches_our_kernels_and_waits_for_python(tool, tmp_path):
    stage = commands.stage(tool, [], tmp_path)
    flags = stage.command[1 : stage.command.index(sys.executable)]
    pairs = set(zip(flags[::2], flags[1::2], strict=True))
    assert {("--tool", tool), ("--launch-timeout", "0"), ("--error-exitcode", "1")} <= pairs
    watched = {value for flag, value in pairs if flag == "--kernel-name"}
    assert watched == (set() if tool == "initcheck" else {f"kne={k}" for k in sources.kernels()})

    log = "Not reached: ['count_ids']\n=========  at finish_batch+0x90\n========= ERROR SUMMARY: 2"
    assert stage.summarize(log) == "ERROR SUMMARY: 2; in finish_batch"


@pytest.mark.virtual_gpu
def test_gpu_check_refuses_to_run_without_a_gpu(virtual_gpu, tmp_path, capsys):
    virtual_gpu(count=0)
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main([str(tmp_path)])
    assert "no CUDA GPU" in capsys.readouterr().err and not any(tmp_path.iterdir())


@pytest.mark.virtual_gpu
def test_later_stages_keep_their_time_and_cut_ones_remain(virtual_gpu, monkeypatch, tmp_path):
    virtual_gpu()
    clock, allowed = [0.0], []

    def run_together(group, seconds):
        allowed.append(seconds)
        hangs = group[0].name == "large"
        clock[0] += seconds if hangs else 10
        for stage in group:
            stage.outcome = "timed out" if hangs else "passed"

    monkeypatch.setattr(gpu_check, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(gpu_check, "run_together", run_together)
    monkeypatch.chdir(tmp_path)
    assert gpu_check.main([str(tmp_path)]) == 1
    checks, *later = (group.seconds for group in plan.GROUPS[:5])
    assert allowed[0] == checks + sum(later) / 2  # a slow check may borrow half of the rest
    assert allowed[2:] == pytest.approx(
        [later[1] / 2, later[1] / 2 - 10 + later[2] / 2, allowed[4]]
    )
    assert clock[0] <= plan.COMMAND_SECONDS and allowed[4] > later[3] / 2
    assert "gpu_check OUT_DIR/large --stages large tests " in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize(
    "arguments",
    [["--stages", "nothing"], ["--minutes", "nan"], ["--npz", "absent"], ["--torch-sparse", "."]],
)
def test_gpu_check_refuses_bad_arguments(arguments, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main([str(tmp_path), *arguments])
    assert f"argument {arguments[0]}" in capsys.readouterr().err


def test_each_gpu_check_command_fits_its_deadline():
    lists = plan.commands(plan.STAGES)
    seconds = [plan.seconds(names) + gpu_check._SPARE_SECONDS for names in lists]
    assert max(seconds) < 9 * 60 and sum(seconds) < 25 * 60
    assert plan.seconds(plan.STAGES) + gpu_check._SPARE_SECONDS < 25 * 60


@pytest.mark.virtual_gpu
@pytest.mark.parametrize(
    ("gpu_gib", "host_gib", "checks", "timings"),
    [(80, 120, 1, 1), (15, 30, 0.25, 1), (80, 7, 0.0625, 0.5)],
)
def test_a_small_machine_scales_down_and_says_so(
    virtual_gpu, monkeypatch, tmp_path, gpu_gib, host_gib, checks, timings
):
    virtual_gpu(memory=gpu_gib * 2**30)
    memory, started = types.SimpleNamespace(available=host_gib * 2**30), {}
    monkeypatch.setattr(gpu_check.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(
        gpu_check,
        "run_together",
        lambda group, _: started.update({s.name: s.command for s in group}),
    )
    gpu_check.main([str(tmp_path), f"--root={tmp_path}"])
    for name, scale in (("twin", checks), ("headline", timings), ("large", 1)):
        assert f"--scale={float(scale)}" in started[name]
    report = (tmp_path / "report.md").read_text()
    said = f"The GPU has {gpu_gib} GiB free and the host {host_gib} GiB, so these stages are scaled"
    assert (f"{said} down to {checks}: equality, " in report) == (checks < 1)


def test_processes_that_want_the_same_graph_make_it_once(tmp_path):
    made, both = [], threading.Barrier(2)

    def make():
        made.append(time.sleep(0.2))  # long enough for the other to find no folder
        return datasets.products_twin(0.0001)

    def want(_):
        both.wait()
        return graphs.products(graphs._cached(tmp_path / "twin", make)).data.num_nodes

    with ThreadPoolExecutor(2) as pool:
        assert [*pool.map(want, range(2))] == [245, 245] and len(made) == 1


def test_torch_sparse_is_built_from_an_archive_and_loaded(tmp_path, needs_compiler):
    """The archive stands in for torch-sparse's, and needs a header from the same place."""
    files = {
        "third_party/parallel-hashmap/answer.h": "#define ANSWER 42",
        "csrc/cpu/neighbor_sample_cpu.cpp": '#include "answer.h"\nint answer() { return ANSWER; }',
        "csrc/neighbor_sample.cpp": "#include <c10/core/Device.h>\nint answer();\n"
        'extern "C" int probe() { return answer() + c10::Device("cuda:3").index(); }',
    }
    for name, text in files.items():
        (tmp_path / "source" / "release" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "source" / "release" / name).write_text(text)
    archive = shutil.make_archive(tmp_path / "archive", "gztar", tmp_path / "source")
    library = torch_sparse_build.library_under(tmp_path)
    torch_sparse_build.build(Path(archive), library)
    assert ctypes.CDLL(library).probe() == 45 and [*library.parent.iterdir()] == [library]


def test_a_built_sampler_is_used_only_if_pyg_has_none(bench, tmp_path, monkeypatch):
    library, loaded = torch_sparse_build.library_under(tmp_path / "data"), []
    library.parent.mkdir(parents=True)
    library.touch()
    monkeypatch.setattr(torch_sparse_build, "load", loaded.append)
    for installed, expected in (("pyg-lib 1", []), (None, [library])):
        monkeypatch.setattr(pyg, "sampler", lambda installed=installed: installed)
        bench("step")
        assert loaded == expected


def test_the_sampler_suite_says_how_to_supply_a_missing_archive(
    bench, needs_compiler, tmp_path, monkeypatch
):
    monkeypatch.setattr(pyg, "sampler", lambda: None)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    assert "name it with --torch-sparse" in bench("sampler")["sampler"]["missing"]["PyG"]
    (other := tmp_path / "other.tar.gz").write_text("not an archive")
    sections = bench("sampler", "--torch-sparse", str(other), status=1)
    assert "is not torch-sparse's source archive" in sections["sampler"]["error"]
    assert not any((tmp_path / "data" / "benchmarks").iterdir())
