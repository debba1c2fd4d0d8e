"""Everything that needs a real GPU, in runs with a deadline. It needs no install or network.

The default stages tell whether the batches are correct and what an epoch takes, and the report
lists the commands for the rest. It is report.md, with results.json and the logs beside it. A stage
that fails does not stop the others. The exit status is 1 unless each has passed or been skipped.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import options
from benchmarks.gpu_check import commands, output, plan
from benchmarks.stages import GRACE_SECONDS, PASSED, SKIPPED, Stage, run_together
from gpusample.backends.select import choose_device
from gpusample.cli.options import at_least

_SPARE_SECONDS = GRACE_SECONDS + 17  # for the imports, stopping a stage and writing the report
_PASSED_ON = ("scale", "rounds", "seconds")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    add = parser.add_argument
    add("out", type=Path, metavar="OUT_DIR")
    add(
        "--stages",
        nargs="+",
        choices=(*plan.STAGES, "all"),
        default=plan.commands(plan.STAGES)[0],
        metavar="STAGE",
        help="any of %(choices)s (default: the first ones, up to large)",
    )
    add("--minutes", type=options.seconds, default=9, help="the deadline (default: 9)")
    add("--scale", type=options.scale, default=1, help="as for the benchmark (default: 1)")
    add("--rounds", type=at_least(1), default=3, help="likewise (default: 3)")
    add("--seconds", type=options.seconds, default=0.3, help="likewise (default: 0.3)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    deadline = time.monotonic() + 60 * args.minutes - _SPARE_SECONDS
    try:
        choose_device("cuda")
    except (RuntimeError, ImportError) as error:
        parser.error(f"nothing can be checked: {error}")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make {args.out} ({error}); name a folder that can be written")
    steps = plan.steps(plan.STAGES if "all" in args.stages else args.stages)
    flags = {key: f"--{key}={getattr(args, key)}" for key in _PASSED_ON}
    changed = [flag for key, flag in flags.items() if getattr(args, key) != parser.get_default(key)]

    with tempfile.TemporaryDirectory(prefix="gpusample-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        groups = [[commands.stage(n, [*flags.values()], scratch) for n in s.stages] for s in steps]
        stages = [stage for group in groups for stage in group]
        total, share = deadline - time.monotonic(), sum(step.seconds for step in steps)
        reserved = share  # for the later steps. What one step leaves, the next may use.
        for step, group in zip(steps, groups, strict=True):
            print(f"Running {', '.join(step.stages)}", flush=True)
            reserved -= step.seconds
            run_together(group, deadline - total * reserved / share - time.monotonic())
            for stage in group:
                _read_results(stage, scratch / "results" / f"{stage.name}.json")
            # After every step, so that there is a report even if this process is killed.
            summary = output.write(stages, changed, scratch / "results", args.out)
    print(f"\n{summary}\n\nThe report is {args.out / 'report.md'}.")
    return int(any(stage.outcome not in (PASSED, SKIPPED) for stage in stages))


def _read_results(stage: Stage, path: Path) -> None:
    """A suite ends well if it lacks the means to run, but then it has not passed."""
    sections = json.loads(path.read_text("utf-8"))["sections"] if path.exists() else []
    if errors := [section["error"] for section in sections if section["error"]]:
        stage.remark += f"; {errors[0].splitlines()[-1][:200]}"
    elif stage.outcome == PASSED and sections and not any(s["rows"] for s in sections):
        stage.skip(" ".join(why for section in sections for why in section["missing"].values()))


if __name__ == "__main__":
    sys.exit(main())
