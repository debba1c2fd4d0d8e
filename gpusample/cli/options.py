"""What the subcommands share: common options, and turning bad input into a one-line error."""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from gpusample import datasets
from gpusample.datasets._npz import read_folder
from gpusample.datasets._ogb import DEFAULT_ROOT, NAMES
from gpusample.datasets._sink import Sink
from gpusample.prepared import manifest
from gpusample.prepared.graph import PreparedGraph, load

_BAD_INPUT = ValueError, TypeError, IndexError, OSError, ImportError, RuntimeError, MemoryError


class CommandError(Exception):
    """A failure that the user can act on, so it is shown without a traceback."""


@contextlib.contextmanager
def user_input() -> Iterator[None]:
    """Wrap only calls that check what the user gave: elsewhere, these errors are our bugs."""
    try:
        yield
    except _BAD_INPUT as error:
        raise CommandError(str(error) or type(error).__name__) from error


def at_least(least: int) -> Callable[[str], int]:
    """An argparse type for integers that fit 64 bits."""

    def integer(text: str) -> int:
        if not least <= int(text) < 2**63:
            raise argparse.ArgumentTypeError(f"must be from {least} to 2**63 - 1, not {text}")
        return int(text)

    return integer


def add_dataset_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dataset",
        default="synthetic",
        metavar="NAME_OR_PATH",
        help=f"an .npz file, a saved Data, a prepared graph, synthetic (the default), "
        f"products-twin[:SCALE], {', '.join(NAMES)}",
    )
    add_ogb_options(parser)


def add_ogb_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--root", default=DEFAULT_ROOT, help="where OGB datasets are (default: %(default)s)"
    )
    parser.add_argument(
        "--download", action="store_true", help="fetch an OGB dataset that is not under --root"
    )


def load_dataset(word: str, args: argparse.Namespace) -> datasets.Dataset | PreparedGraph:
    """The prepared graph or the dataset that a word names."""
    path = Path(word).expanduser()
    with user_input():
        if word not in NAMES and any((path / n).exists() for n in (manifest.NAME, manifest.LOCK)):
            return load(path)
        if word not in NAMES and any(path.glob("*.npy")):
            return read_folder(path, Sink())
        return datasets.resolve(word, args.root, download=args.download)


def show(label: str, text: object) -> None:
    """Print one row of a two-column report."""
    print(f"{label:<16} {text}".replace("\n", "\n" + " " * 17), flush=True)
