"""Runs the kernels' PTX on GPGPU-Sim. The exit status is 1 if any result differs."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.simulator import check, cycles, gpgpusim
from benchmarks.simulator.ptx import Compiler
from benchmarks.simulator.replay import Replay
from gpusample.backends.cuda import sources
from gpusample.cli.options import CommandError

_COMMANDS = {"check": check, "cycles": cycles}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.simulator", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(share=1, large_l2=False)
        module.add_arguments(command)
        add = command.add_argument
        add("--home", type=Path, default=os.environ.get("SIMULATOR"), help="default: $SIMULATOR")
        add("--nvrtc", type=Path, help=f"default: {gpgpusim.NVRTC} there")
        add("--ptxas", type=Path, help=f"default: {gpgpusim.PTXAS} there")
        add("--arch", type=int, default=70, help="what the PTX is for (default: 70)")
        add(
            "--plant",
            nargs=2,
            action="append",
            default=[],
            metavar=("OLD", "NEW"),
            help="edits the simulator's copy of the source",
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.home is None:
        parser.error("name the simulator's folder by --home or SIMULATOR; see docs/simulator.md")
    home = args.home.resolve()
    compiler = Compiler(
        args.nvrtc or home / gpgpusim.NVRTC, args.ptxas or home / gpgpusim.PTXAS, args.arch
    )
    for path in (home / gpgpusim.LIBRARY, home / gpgpusim.CONFIG, compiler.nvrtc, compiler.ptxas):
        if not path.is_file():
            parser.error(f"{path} is missing; see docs/simulator.md")
    for old, _ in args.plant:
        if not any(old in sources.source(module) for module, _ in sources.kernels().values()):
            parser.error(f"--plant: no kernel's source has {old!r}")

    chip = gpgpusim.Chip(args.share, args.large_l2)
    replay = Replay(gpgpusim.Simulator(home, chip, compiler), args.plant)
    try:
        passed = _COMMANDS[args.command].run(replay, args)
    except CommandError as error:
        parser.error(str(error))
    launches = sum(cost["launches"] for cost in replay.costs.values())
    print(f"\n{launches} launches; {len(replay.differences)} differences from the virtual GPU.")
    print(*replay.differences[:5], sep="\n")
    return int(not passed or bool(replay.differences))


if __name__ == "__main__":
    sys.exit(main())
