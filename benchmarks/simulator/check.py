"""Compares each launch with the virtual GPU's, and each batch with the CPU's."""

import argparse

import torch

from benchmarks.cases import cases
from benchmarks.checks import WrongBatchError
from benchmarks.simulator.replay import Replay
from gpusample import datasets
from gpusample.backends.cuda import sources
from gpusample.cli.options import CommandError, user_input
from virtual_gpu import VirtualGPU


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="of benchmarks/cases.py (default: all)")
    add(
        "--graph", metavar="NAME_OR_PATH", help="as for `gpusample demo` (default: a generated one)"
    )
    add("--timed", action="store_true", help="cycle by cycle, so that blocks run concurrently")
    add("--skip-setup", action="store_true", help="leaves the CSR to the virtual GPU, to save time")


def run(replay: Replay, args: argparse.Namespace) -> bool:
    with user_input():
        graph = datasets.resolve(args.graph).data if args.graph else None
    known = {case.name: case for case in cases(graph)}
    for name in set(args.cases) - known.keys():
        raise CommandError(f"unknown case {name!r}; choose from {', '.join(known)}")
    kernels = sources.kernels()
    chosen = [k for k, (module, _) in kernels.items() if not (args.skip_setup and module == "csr")]

    passed = True
    with VirtualGPU(memory=2**34, check=False), replay.of("|".join(chosen), args.timed):
        for case in map(known.__getitem__, args.cases or known):
            batches, verdict = case.epoch(torch.device("cuda")), "equal to the CPU's"
            try:
                case.compare(batches)
            except WrongBatchError as error:
                passed, verdict = False, f"DIFFERENT from the CPU's: {error}"
            edges = sum(batch.num_edges for batch in batches)
            print(f"{case.name}: {len(batches)} batches, {edges:,} edges, {verdict}", flush=True)
    print(f"\n{len(replay.costs)} of {len(kernels)} kernels ran.")
    return passed
