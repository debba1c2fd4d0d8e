"""What the subcommands share: the options that name a graph, and one-line errors for bad input."""

import argparse
import contextlib
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from gpusample import datasets
from gpusample.io.ogb import DEFAULT_ROOT
from gpusample.io.prepared.graph import PreparedGraph
from gpusample.io.readers import SOURCES

_BAD_INPUT = ValueError, TypeError, IndexError, OSError, ImportError, RuntimeError, MemoryError
_COLUMNS = {
    "source": "of the edges' sources (default: the first)",
    "target": "of the edges' targets (default: the second)",
    "id": "of the nodes' ids (default: the first)",
    "label": "of the nodes' classes",
    "time": "of dates or numbers that become times (default: the first of dates)",
}
_EDGE_TYPE = "([^:=]+):([^:=]+):([^:=]+)"


class CommandError(Exception):
    """A failure that the user can act on, so it is shown without a traceback."""


@contextlib.contextmanager
def user_input() -> Iterator[None]:
    """Turn the errors of bad input into a `CommandError`.

    Wrap only calls that check what the user gave: elsewhere, these errors are bugs.
    """
    try:
        yield
    except _BAD_INPUT as error:
        raise CommandError(str(error) or type(error).__name__) from error


def at_least(least: int) -> Callable[[str], int]:
    """Return an argparse type for integers from `least` up that fit 64 bits."""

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
        help=f"a prepared graph, {SOURCES} (default: %(default)s)",
    )
    add_ogb_options(parser)


def add_ogb_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--root", default=DEFAULT_ROOT, help="where OGB datasets are (default: %(default)s)"
    )
    parser.add_argument(
        "--download", action="store_true", help="fetch an OGB dataset that is not under --root"
    )


def load_dataset(name_or_path: str, args: argparse.Namespace) -> datasets.Dataset | PreparedGraph:
    """Return the dataset or the prepared graph that a name or a path refers to."""
    with user_input():
        return datasets.resolve(name_or_path, args.root, download=args.download)


def show(label: str, text: object) -> None:
    """Print one row of a two-column report."""
    print(f"{label:<16} {text}".replace("\n", "\n" + " " * 17), flush=True)


def add_source(parser: argparse.ArgumentParser, takes_prepared: bool) -> None:
    sources = f"a prepared graph, {SOURCES}" if takes_prepared else SOURCES
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help=f"{sources}. A table is CSV, TSV, Parquet or a folder of parts. Give several by "
        "edge type, as in user:rates:movie=ratings.csv",
    )


def add_table_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "tables",
        "A COLUMN is a name, or a position from 0. In a graph with types, a value may begin with "
        "one, as in --nodes movie=movies.csv or --source user:rates:movie=0, and options repeat.",
    )
    group.add_argument("--nodes", action="append", metavar="TABLE", help="a row for each node")
    for role, meaning in _COLUMNS.items():
        group.add_argument(f"--{role}", action="append", metavar="COLUMN", help=meaning)
    group.add_argument(
        "--features",
        action="extend",
        nargs="*",
        metavar="COLUMN",
        help="of the nodes' features, with text as categories (default: all numbers and lists)",
    )


def table_arguments(args: argparse.Namespace) -> tuple[Any, Any, dict[str, Any]]:
    """Return the source, the nodes and the choices of columns, as `datasets.tables` takes them."""
    first = args.sources[0]
    typed = bool(re.match(f"{_EDGE_TYPE}=", first)) and not os.path.exists(first)

    def parse(option: str, words: list[str], convert: Any = str, several: bool = False) -> Any:
        found: dict[Any, list[Any]] = {}
        for word in words:
            type_name, _, value = word.partition("=") if typed and "=" in word else ("", "", word)
            match = re.fullmatch(_EDGE_TYPE, type_name)
            key = match.groups() if match else type_name
            found.setdefault(key, []).append(convert(value))
        if ("" in found and len(found) > 1) or (not several and len(found) < len(words)):
            raise CommandError(
                f"{option} is given as {' and '.join(words)}; give one, or one for each type, as "
                "in user:rates:movie=ratings.csv --nodes movie=movies.csv"
            )
        values = {key: listed if several else listed[0] for key, listed in found.items()}
        return values.get("", values or [])

    given = {role: vars(args)[role] for role in (*_COLUMNS, "features")}
    columns = {
        role: parse(f"--{role}", words, _column, several=role == "features")
        for role, words in given.items()
        if words is not None
    }
    source = parse("SOURCE", args.sources)
    nodes = parse("--nodes", args.nodes) if args.nodes else None
    return source, nodes, columns


def _column(word: str) -> str | int:
    return int(word) if re.fullmatch("-?[0-9]+", word) else word
