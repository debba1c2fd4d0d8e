"""The `gpusample` command.

A subcommand is a module listed in `COMMANDS`. Its docstring is its help, `add_arguments(parser)`
declares its options, and `run(args)` does the work or raises `CommandError`.
"""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from gpusample.cli import demo, doctor, predict, prepare, train
from gpusample.cli.options import CommandError

COMMANDS = {"demo": demo, "doctor": doctor, "predict": predict, "prepare": prepare, "train": train}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit status."""
    parser = _Parser(prog="gpusample", description="Neighbor sampling for PyG, on the GPU.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        summary = module.__doc__
        module.add_arguments(subparsers.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
    try:
        COMMANDS[args.command].run(args)
    except CommandError as error:
        print(f"gpusample {args.command}: error:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
