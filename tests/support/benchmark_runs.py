"""Running the benchmark's commands at a tiny scale: the bodies of fixtures, and their results."""

import contextlib
import importlib
import json
import sys
import types

import torch

from benchmarks import __main__ as command
from benchmarks.gpu_check import stages
from benchmarks.harness import processes

TINY = ["--scale", "0.0001", "--rounds", "1", "--seconds", "0"]


def bench(tmp_path):
    def run(suite, *arguments, status=0):
        folders = ["--out", str(tmp_path), "--root", str(tmp_path / "data")]
        common = [*TINY, "--processes", "1", "--device", "cpu", *folders]
        found = command.main([suite, *common, *arguments])
        assert found == status, (tmp_path / f"{suite}.md").read_text()
        return by_key(json.loads((tmp_path / f"{suite}.json").read_text()))

    return run


def by_key(results):
    return {section["key"]: section for section in results["sections"]}


def medians(section):
    return {row["name"]: row["median"] for row in section["rows"]}


def errors(sections):
    return {key: s["error"].splitlines()[-1] for key, s in sections.items() if s["error"]}


def children_run_here(monkeypatch):
    """Turn each child process into a call, which saves its imports and shows it a virtual GPU."""
    started = []

    def start(arguments, log, variables, own_group=False):
        started.append((arguments, variables))
        module, *rest = arguments[arguments.index("-m") + 1 :]
        with log.open("w") as out, contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
            if module == "pytest" or arguments[0] != sys.executable:
                print("stood in for", *arguments)
                status = int("racecheck" in arguments)
            else:
                if module == "benchmarks":
                    module = "benchmarks.__main__"
                status = importlib.import_module(module).main(rest)
        return types.SimpleNamespace(poll=lambda: status, wait=lambda *timeout: status)

    monkeypatch.setattr(processes, "start", start)
    monkeypatch.setattr(stages, "_signal", lambda process, number: None)
    return started


def no_compiler(monkeypatch):
    def refuse(model, **options):
        raise RuntimeError("no compiler here")

    monkeypatch.setattr(torch, "compile", refuse)
