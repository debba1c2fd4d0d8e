"""What `gpu_check` starts, and when: pytest, compute-sanitizer and a sampler that was brought."""

import os
import runpy
import sys
import types

import pytest

from benchmarks import processes, stages
from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check import commands, plan, pytest_plugin
from gpusample.backends.cuda import sources

BUILDER = runpy.run_path(str(processes.CHECKOUT / "scripts" / "build_pyg_sampler.py"))
TEST = """
import os, pytest
@pytest.mark.real_gpu
def test():
    with open({log!r}, "a") as log:
        print(__name__, os.environ.get("PYTEST_XDIST_WORKER", "alone"), file=log)
"""


@pytest.fixture
def run_tests(tmp_path, monkeypatch):
    """Runs a stage on test files that begin as given. Returns it, and who ran which file."""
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


def test_a_file_that_lacks_a_package_is_skipped_and_named(run_tests, monkeypatch):
    monkeypatch.setattr(commands, "cores", lambda: 4)
    stage, ran = run_tests("tests", test_a="from not_installed.part import name", test_b="")
    assert stage.outcome == "passed" and "test_a.py needs not_installed" in stage.remark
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
def test_no_gpu_gives_no_verdict(virtual_gpu, tmp_path, capsys):
    virtual_gpu(count=0)
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main([str(tmp_path)])
    assert "no CUDA GPU" in capsys.readouterr().err and not any(tmp_path.iterdir())


@pytest.mark.virtual_gpu
def test_steps_keep_time_for_later_ones_and_what_is_cut_remains(virtual_gpu, monkeypatch, tmp_path):
    virtual_gpu()
    clock, allowed = [0.0], []

    def run_together(group, seconds):
        allowed.append(seconds)
        hangs = group[0].name == "headline"
        clock[0] += seconds if hangs else 10
        for stage in group:
            stage.outcome = "timed out" if hangs else "passed"

    monkeypatch.setattr(gpu_check, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(gpu_check, "run_together", run_together)
    assert gpu_check.main([str(tmp_path)]) == 1
    checks, headline, capture, large = (step.seconds for step in plan.STEPS[:4])
    assert allowed == pytest.approx([checks, checks - 10 + headline, capture, capture - 10 + large])
    assert "gpu_check OUT_DIR/headline --stages headline\n" in (tmp_path / "report.md").read_text()
    for names in plan.commands(plan.STAGES):
        assert sum(step.seconds for step in plan.steps(names)) < 9 * 60


@pytest.mark.parametrize("arguments", [["--stages", "nothing"], ["--minutes", "nan"]])
def test_bad_arguments(arguments, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main([str(tmp_path), *arguments])
    assert f"argument {arguments[0]}" in capsys.readouterr().err


def test_a_sampler_is_built_where_the_check_finds_it(tmp_path, monkeypatch):
    (source := tmp_path / "source").mkdir()
    (source / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "hatchling.build"\n'
        '[project]\nname = "pyg_lib"\nversion = "1"'
    )
    (source / "pyg_lib.py").write_text(
        'import torch\ntorch.library.define("pyg::neighbor_sample", "(Tensor seeds) -> Tensor")'
    )
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PYTHONPATH", "earlier")
    monkeypatch.setattr(commands, "SAMPLERS", tmp_path / "built")
    monkeypatch.setattr(commands.importlib.util, "find_spec", lambda name: None)
    (tmp_path / "built" / "cpython-30-torch-1.0.0-x86_64").mkdir(parents=True)
    assert commands.stage("headline", [], tmp_path).variables == {}

    assert BUILDER["main"](["--pyg-lib", str(source), "--into", str(tmp_path / "built")]) == 0
    found, earlier = commands.stage("headline", [], tmp_path).variables["PYTHONPATH"].split(":")
    assert "pyg_lib.py" in os.listdir(found) and earlier == "earlier"
    assert "PYTHONPATH" not in commands.stage("tests", [], tmp_path).variables
    assert BUILDER["HOME"] == processes.CHECKOUT / ".pyg-sampler"


def test_a_failed_build_falls_back_and_leaves_nothing(tmp_path, capfd):
    """The interpreter is a script, whose pip installs anything and in which nothing loads."""
    target = '{"python": "a", "torch": "b", "machine": "c"}'
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\ncase $1 in -W) echo '{target}';; -m) echo $@;; *) exit 1;; esac")
    python.chmod(0o755)
    arguments = ["--python", str(python), "--pyg-lib", "source", "--into", str(tmp_path / "built")]
    assert BUILDER["main"](arguments) == 1 and not (tmp_path / "built").exists()
    first, second = (line for line in capfd.readouterr().out.splitlines() if "pip" in line)
    assert first.endswith(" source") and " torch-sparse==" in second
