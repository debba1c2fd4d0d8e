"""The command of each stage, fitted to what this machine has."""

import importlib.util
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu_check.plan import CHECKS, SANITIZERS
from benchmarks.gpu_check.stages import Stage
from benchmarks.harness.environment import cores
from benchmarks.harness.processes import python
from gpusample.backends.cuda import sources

_CASES = "benchmarks.gpu_check.kernel_cases"
_MOST_WORKERS = 8  # of pytest. Each has a CUDA context, and they take turns on the GPU.


def stage(name: str, flags: Sequence[str], scratch: Path, scale: float = 1) -> Stage:
    """Return the stage of this name. Only stages that are suites receive `flags`."""
    log = scratch / f"{name}.log"
    if name in ("equality", "tests"):
        return _tests(name, log, scale)
    if name in SANITIZERS:
        return _sanitizer(name, log)
    if name == "kernels":
        return Stage(name, python(_CASES, "--compare"), log, summarize=_last_line)
    if name == "layers":
        command = python("benchmarks.gpu_check.layer_times", *flags)
    else:
        command = python("benchmarks", name, "--device", "cuda", "--processes", 1, *flags)
    command += [f"--scale={scale}", f"--out={scratch / 'results'}"]
    # Checks share the cores, where a thread that spins while it waits would slow the others.
    return Stage(name, command, log, {"OMP_WAIT_POLICY": "passive"} if name in CHECKS else {})


def _tests(name: str, log: Path, scale: float) -> Stage:
    command = python("pytest", "-m", "real_gpu", "-q", "-rsfE", "--tb=short")
    # Were a plugin broken, or one file not to import, the rest should still run.
    command += ["--continue-on-collection-errors", "-p", "no:cacheprovider"]
    command += ["-p", "benchmarks.gpu_check.pytest_plugin"]
    if name == "equality":
        command.append("--equality")
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "2"}
    workers = min(cores() // 2, int(_MOST_WORKERS * min(scale, 1)))
    if importlib.util.find_spec("xdist") and workers > 1:
        command += ["-p", "xdist.plugin", "-n", str(workers)]
    tests = Stage(name, command, log, variables, summarize=_test_counts)
    if absent := [n for n in ("pytest", "hypothesis") if importlib.util.find_spec(n) is None]:
        tests.skip(f"it needs `pip install {' '.join(absent)}`")
    return tests


def _sanitizer(tool: str, log: Path) -> Stage:
    folders = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    places = [*os.get_exec_path(), *(f"{folder}/bin" for folder in folders if folder)]
    program = shutil.which("compute-sanitizer", path=os.pathsep.join(places))
    flags = ["--tool", tool, "--error-exitcode", "1"]
    flags += ["--launch-timeout", "0"]  # importing torch can outlast the default
    # gpusample expects some calls to be refused, such as pinning a file, and handles that.
    flags += ["--report-api-errors", "no"]
    # initcheck has to see torch's kernels write, or it may take their results for unwritten memory.
    if tool != "initcheck":
        flags += [part for name in sources.kernels() for part in ("--kernel-name", f"kne={name}")]
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # or overruns stay in torch's pool
    watched = Stage(tool, [str(program), *flags, *python(_CASES)], log, uncached, _findings)
    if program is None:
        watched.skip("it needs the CUDA toolkit's compute-sanitizer, on PATH or in CUDA_HOME")
    return watched


def _last_line(log: str) -> str:
    return log.strip().rpartition("\n")[2][:200]


def _test_counts(log: str) -> str:
    counts = re.findall(r"^(\d+ \w+.*) in \d+\.\d+s", log, re.M)[-1:]
    absent = sorted(set(re.findall(r"\S+ needs \w+(?=, which is not installed)", log)))
    return "; ".join([*counts, *absent])


def _findings(log: str) -> str:
    """Return the sanitizer's total, and the gpusample kernels that its reports name."""
    lines = [line.lstrip("= ") for line in log.splitlines() if line.startswith("=====")]
    totals = [line for line in lines if "SUMMARY:" in line][:1]
    named = sorted(set(re.findall(r"\w+", " ".join(lines))) & sources.kernels().keys())
    if named:
        totals.append(f"in {', '.join(named)}")
    return "; ".join(totals)
