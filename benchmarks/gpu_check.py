"""Everything that needs a real GPU, in one run with a deadline. It needs no install or network.

It runs the GPU tests, compute-sanitizer, the benchmark and a sweep of the tuning constants, and
writes report.md, with results.json, a chart and the logs beside it. A stage that fails does not
stop the others. The exit status is 1 unless every stage has passed or been skipped.
"""

import argparse
import importlib.util
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.processes import python, tail
from benchmarks.report import table
from benchmarks.stages import GRACE_SECONDS, PASSED, SKIPPED, Stage, run_together

_SANITIZERS = ("memcheck", "racecheck", "initcheck", "synccheck")
_OTHER_SUITES = (
    "host",
    "cache",
    "small",
    "hetero",
    "link",
    "weighted",
    "temporal",
    "training",
    "soak",
)
# The share of the time by which each step must be over. What one leaves, the next may use.
_CHECKS_END, _PRODUCTS_END, _SWEEP_END = 0.33, 0.72, 0.86
_SPARE_SECONDS = GRACE_SECONDS + 12  # for stopping a stage and writing the report


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT_DIR")
    parser.add_argument("--minutes", type=float, default=9, help="the deadline (default: 9)")
    parser.add_argument("--scale", type=float, default=1, help="as for the benchmark (default: 1)")
    parser.add_argument("--rounds", type=int, default=3, help="likewise (default: 3)")
    parser.add_argument("--seconds", type=float, default=0.3, help="likewise (default: 0.3)")
    args = parser.parse_args(argv)
    begin, total = time.monotonic(), 60 * args.minutes - _SPARE_SECONDS
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make {args.out} ({error}); name a folder that can be written")

    with tempfile.TemporaryDirectory(prefix="gpusample-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        checks = _checks(scratch)
        products, sweep, others = (
            _benchmark(label, suites, args, scratch)
            for label, suites in (
                ("products", ["products"]),
                ("sweep", ["sweep"]),
                ("other suites", _OTHER_SUITES),
            )
        )
        stages = [*checks, products, sweep, others]
        # The checks are not timed, so they share the GPU. Each benchmark has it alone.
        steps = (checks, _CHECKS_END), ([products], _PRODUCTS_END), ([sweep], _SWEEP_END)
        for step, end in (*steps, ([others], 1.0)):
            print(f"Running {', '.join(stage.name for stage in step)}", flush=True)
            run_together(step, begin + end * total - time.monotonic())
            _write(stages, scratch / "results", args.out)
    print(f"{_summary(stages)}\n\nThe report is {args.out / 'report.md'}.")
    return int(any(stage.outcome not in (PASSED, SKIPPED) for stage in stages))


def _checks(scratch: Path) -> list[Stage]:
    # Were a plugin missing or broken, or one file not to import, the rest should still run.
    pytest = python("pytest", "-m", "real_gpu", "-q", "-rfE", "--tb=short")
    pytest += ["--continue-on-collection-errors", "-p", "no:cacheprovider"]
    tests = Stage("tests", pytest, scratch / "tests.log", {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    if importlib.util.find_spec("pytest") is None:
        tests.skip("it needs `pip install pytest`")
    cases = python("benchmarks.kernel_cases")
    stages = [tests, Stage("kernels equal the CPU", [*cases, "--compare"], scratch / "cases.log")]

    folders = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    places = [*os.get_exec_path(), *(f"{folder}/bin" for folder in folders if folder)]
    sanitizer = shutil.which("compute-sanitizer", path=os.pathsep.join(places))
    for tool in _SANITIZERS:
        # gpusample expects some calls to be refused, such as pinning a file, and handles that.
        flags = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # or overruns stay in torch's pool
        stage = Stage(tool, [str(sanitizer), *flags, *cases], scratch / f"{tool}.log", uncached)
        if sanitizer is None:
            stage.skip("it needs the CUDA toolkit's compute-sanitizer, on PATH or in CUDA_HOME")
        stages.append(stage)
    return stages


def _benchmark(name: str, suites: Sequence[str], args: argparse.Namespace, scratch: Path) -> Stage:
    command = python("benchmarks", *suites, "--device", "cuda", "--processes", 1)
    command += [f"--{key}={getattr(args, key)}" for key in ("scale", "rounds", "seconds")]
    command += [f"--out={scratch / 'results'}", f"--root={scratch / 'data'}"]
    return Stage(name, command, scratch / f"{suites[0]}.log")


def _summary(stages: Sequence[Stage]) -> str:
    rows = [[s.name, s.outcome, f"{s.seconds:.0f} s" * (s.seconds > 0), s.remark] for s in stages]
    return table(["Stage", "Outcome", "Time", "Remark"], rows)


def _write(stages: Sequence[Stage], results: Path, out: Path) -> None:
    """After every step, so that there is a report even if this process is killed."""
    parts = ["# gpusample on a GPU", _summary(stages)]
    if absent := [name for name in ("hypothesis", "scipy") if not importlib.util.find_spec(name)]:
        parts.append(f"Not installed: {', '.join(absent)}. Tests that import them cannot run.")
    logged = [stage for stage in stages if stage.log.exists()]
    for stage in logged:
        if stage.outcome != PASSED:
            parts.append(f"## {stage.name}: {stage.outcome}\n\n```\n{tail(stage.log, 40)}\n```")
    suites = {}
    for suite in ("products", "sweep", *_OTHER_SUITES):
        if (results / f"{suite}.md").exists():
            parts.append((results / f"{suite}.md").read_text("utf-8").strip())
            suites[suite] = json.loads((results / f"{suite}.json").read_text("utf-8"))
    (out / "report.md").write_text("\n\n".join(parts) + "\n", "utf-8")

    keys = ("name", "command", "outcome", "remark", "seconds")
    outcomes = [{key: getattr(stage, key) for key in keys} for stage in stages]
    (out / "results.json").write_text(json.dumps({"stages": outcomes, "suites": suites}, indent=1))
    logs = (f"======== {stage.name}\n{tail(stage.log, 3000)}\n" for stage in logged)
    (out / "logs.txt").write_text("\n".join(logs), "utf-8")
    if (results / "products.png").exists():
        shutil.copy(results / "products.png", out)


if __name__ == "__main__":
    sys.exit(main())
