"""Check and time gpusample on a real GPU, within a deadline. It needs no install or network.

The default stages tell whether the results are correct and what an epoch takes, and the report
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

import psutil
import torch

from benchmarks.gpu_check import commands, output, plan
from benchmarks.gpu_check.stages import GRACE_SECONDS, PASSED, SKIPPED, Stage, run_together
from benchmarks.harness import graphs, options
from gpusample.backends import gpus
from gpusample.backends.select import choose_device
from gpusample.cli.options import at_least

_SPARE_SECONDS = GRACE_SECONDS + 17  # for the imports, stopping a stage and writing the report
# A slow group of stages may use the later ones' time, but this share is kept in case it hangs.
_RESERVED_SHARE = 0.5
_PASSED_ON = ("scale", "rounds", "seconds", "root", "npz", "torch_sparse")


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
        help="any of %(choices)s (default: the first ones, up to headline)",
    )
    options.add_inputs(parser)
    add("--minutes", type=options.seconds, help="the deadline (default: under 9; 24 for all)")
    add("--scale", type=options.scale, help="shrinks the graphs (default: 1, or what fits)")
    add("--rounds", type=at_least(1), default=3, help="timed epochs of each kind (default: 3)")
    add("--seconds", type=options.seconds, default=0.3, help="the least for a turn (default: 0.3)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the chosen stages, write the report, and return the exit status."""
    parser = _parser()
    args = parser.parse_args(argv)
    device = _prepare(parser, args)
    chosen = plan.STAGES if "all" in args.stages else args.stages
    total = plan.seconds(chosen) if args.minutes is None else 60 * args.minutes - _SPARE_SECONDS
    deadline, groups = time.monotonic() + total, plan.groups(chosen)
    given = {key: _flag(key, getattr(args, key)) for key in _PASSED_ON}
    flags = [word for words in given.values() for word in words]
    changed = [w for k in given if getattr(args, k) != parser.get_default(k) for w in given[k]]
    free = gpus.free_bytes(device), psutil.virtual_memory().available
    scales = [args.scale or group.scale(*free) for group in groups]
    notes = [] if args.scale else output.scale_notes(groups, scales, *free)
    print(*notes, sep="\n")

    with tempfile.TemporaryDirectory(prefix="gpusample-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        stage_lists = [
            [commands.stage(name, flags, scratch, scale) for name in group.stages]
            for group, scale in zip(groups, scales, strict=True)
        ]
        stages = [stage for together in stage_lists for stage in together]
        later = allowed = sum(group.seconds for group in groups)
        for group, together in zip(groups, stage_lists, strict=True):
            print(f"Running {', '.join(group.stages)}", flush=True)
            later -= group.seconds
            reserved = _RESERVED_SHARE * total * later / allowed
            run_together(together, deadline - reserved - time.monotonic())
            for stage in together:
                _read_results(stage, scratch / "results" / f"{stage.name}.json")
            # After every group, so that there is a report even if this process is killed.
            summary = output.write(stages, changed, notes, scratch / "results", args.out)
    print(f"\n{summary}\n\nThe report is {args.out / 'report.md'}.")
    return 0 if all(stage.outcome in (PASSED, SKIPPED) for stage in stages) else 1


def _prepare(parser: argparse.ArgumentParser, args: argparse.Namespace) -> torch.device:
    """Refuse what cannot run, and fetch and read ogbn-products before the clock starts."""
    try:
        device = choose_device("cuda").device
    except (RuntimeError, ImportError) as error:
        parser.error(f"nothing can be checked: {error}")
    if args.download and args.scale not in (None, 1):
        parser.error(f"ogbn-products cannot shrink; drop --download or --scale {args.scale:g}")
    for folder in (args.out, args.root):
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"cannot make {folder} ({error}); name a folder that can be written")
    asked = options.Options(args.scale or 1, args.root, args.download, device, 1, 0, 1, ())
    if graphs.has_products(asked):
        try:
            graphs.products_folder(asked)
        except (ImportError, OSError, ValueError) as error:
            parser.error(f"cannot read ogbn-products under {args.root}: {error}")
    return device


def _flag(key: str, value: object) -> list[str]:
    """Return the command-line words that pass an option on to a stage."""
    name = f"--{key.replace('_', '-')}"
    if isinstance(value, list):
        return [name, *map(str, value)] if value else []
    return [] if value is None else [f"{name}={value}"]


def _read_results(stage: Stage, path: Path) -> None:
    """Add a suite's errors and missing packages to its stage's outcome and remark.

    A suite that lacks the means to run exits with status 0, but it counts as skipped.
    """
    sections = json.loads(path.read_text("utf-8"))["sections"] if path.exists() else []
    missing = [(name, why) for section in sections for name, why in section["missing"].items()]
    if errors := [section["error"] for section in sections if section["error"]]:
        stage.remark += f"; {errors[0].splitlines()[-1][:200]}"
    elif stage.outcome == PASSED and sections and not any(s["rows"] for s in sections):
        stage.skip(" ".join(why for _, why in missing))
    elif stage.outcome == PASSED and missing:
        stage.remark = f"without {', '.join(dict(missing))}"


if __name__ == "__main__":
    sys.exit(main())
