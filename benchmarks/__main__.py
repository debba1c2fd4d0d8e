"""Benchmark gpusample against PyG's loaders.

Each suite prints its tables, and writes them with the versions and the hardware to SUITE.md and
SUITE.json. The exit status is 1 if a suite fails; a missed target is only reported.
"""

import argparse
import dataclasses
import faulthandler
import gc
import json
import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.baselines import pyg, torch_sparse_build
from benchmarks.gpu_check import (
    cpu_equality,
    large_graph,
    models,
    nccl,
    peak_memory,
    real_graphs,
    replay,
)
from benchmarks.harness import options
from benchmarks.harness.environment import environment, summary
from benchmarks.harness.report import Report, Section
from benchmarks.suites import (
    accuracy,
    blocks,
    cache,
    corners,
    growing,
    headline,
    host,
    labor,
    metapath,
    prepare,
    products,
    sampler,
    scaling,
    serving,
    soak,
    split,
    step,
    sweep,
    tables,
    training,
    walks,
    workloads,
)
from gpusample.backends.select import choose_device
from gpusample.cli.options import at_least

# Each function's one-line docstring describes its suite in the help.
SUITES = {
    "sampler": sampler.run,
    "products": products.run,
    "small": workloads.small,
    "host": host.run,
    "scaling": scaling.run,
    "hetero": workloads.hetero,
    "temporal": workloads.temporal,
    "weighted": workloads.weighted,
    "link": workloads.link,
    "blocks": blocks.run,
    "walks": walks.walks,
    "metapath": metapath.run,
    "saint": walks.saint,
    "serving": serving.run,
    "relational": workloads.relational,
    "corners": corners.run,
    "training": training.run,
    "labor": labor.run,
    "accuracy": accuracy.run,
    "prepare": prepare.run,
    "tables": tables.run,
    "growing": growing.run,
    "cache": cache.run,
    "split": split.run,
    "soak": soak.run,
    "headline": headline.run,
    "step": step.run,
    "real": real_graphs.run,
    "models": models.run,
    "twin": cpu_equality.tables,
    "twin-samplers": cpu_equality.samplers,
    "twin-walks": cpu_equality.walks,
    "large": large_graph.run,
    "replay": replay.run,
    "nccl": nccl.run,
    "peak": peak_memory.run,
    "sweep": sweep.run,
}


def _parser() -> argparse.ArgumentParser:
    width = max(map(len, SUITES))
    listed = "\n".join(f"  {name:<{width}} {run.__doc__}" for name, run in SUITES.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"suites:\n{listed}\n  {'all':<{width}} All of these.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", default=["products"], metavar="SUITE", help="default: products")
    add("--scale", type=options.scale, default=1.0, help="shrinks the workloads (default: 1)")
    add("--out", type=Path, default="reports", metavar="DIR", help="default: %(default)s")
    options.add_inputs(parser)
    add("--device", help="cpu, cuda, cuda:N or auto (default: a GPU if usable)")
    add("--rounds", type=at_least(1), default=5, help="turns for each contender (default: 5)")
    add("--seconds", type=options.seconds, default=1.0, help="the least for a turn (default: 1)")
    add("--processes", type=at_least(1), default=3, help="for each start-up measure (default: 3)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the suites that the command line names, and return the exit status."""
    parser = _parser()
    args = parser.parse_args(argv)
    unknown = [name for name in args.suites if name not in (*SUITES, "all")]
    if unknown:
        parser.error(f"unknown suite {unknown[0]!r}; choose from {', '.join(SUITES)}, all")
    if args.download and args.scale != 1:
        parser.error(f"ogbn-products cannot shrink; drop --download or --scale {args.scale:g}")
    try:
        device = choose_device(args.device).device
        args.out.mkdir(parents=True, exist_ok=True)
    except (ValueError, RuntimeError, ImportError, OSError) as error:
        parser.error(str(error))
    if device.type == "cuda":
        torch.cuda.set_device(device)

    chosen = options.Options(
        args.scale,
        args.root,
        args.download,
        device,
        args.rounds,
        args.seconds,
        args.processes,
        tuple(args.npz),
        args.torch_sparse,
    )
    built = torch_sparse_build.library_under(chosen.root)
    if pyg.sampler() is None and built.exists():
        torch_sparse_build.load(built)
    names = SUITES if "all" in args.suites else dict.fromkeys(args.suites)
    failed = [name for name in names if not _run(name, chosen, args.out)]
    failures = f" FAILED: {', '.join(failed)}." if failed else ""
    print(f"Results are in {args.out}.{failures}")
    return 1 if failed else 0


def _run(name: str, chosen: options.Options, folder: Path) -> bool:
    """Run one suite and write its report. Return whether it ran without an error."""
    asked = json.loads(json.dumps(dataclasses.asdict(chosen), default=str))
    report = Report(name, folder, environment(chosen.device) | {"options": asked})
    report.say(f"{summary(report.context)}\n")
    if chosen.scale != 1:
        report.say(f"This run is at scale {chosen.scale:g}. The targets are set for scale 1.\n")
    torch.manual_seed(0)
    try:
        with warnings.catch_warnings():
            # Or the plain model would be checked and timed under the name of trim.
            warnings.filterwarnings("error", "trim cannot")
            SUITES[name](chosen, report)
    except Exception:
        report.add(Section("suite", "The suite stopped", error=traceback.format_exc().strip()))
    gc.collect()
    return not any(section.error for section in report.sections)


if __name__ == "__main__":
    faulthandler.enable()  # so that a crash in a driver leaves a traceback
    sys.exit(main())
