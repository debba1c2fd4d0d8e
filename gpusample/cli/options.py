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
from gpusample.io.tables.labels import TASKS

_BAD_INPUT = ValueError, TypeError, IndexError, OSError, ImportError, RuntimeError, MemoryError
_ID_COLUMNS = {
    "source": "of the edges' sources (default: one so named, or the first)",
    "target": "of the edges' targets (default: one so named, or the second)",
    "id": "of the nodes' ids (default: one so named, or the first)",
}
_COLUMNS = {
    "label": "of the nodes' classes, or of numbers to predict",
    "time": "of dates or numbers that become times (default: the first of dates)",
    "weight": "of the edges' weights",
    "edge_label": "of the edges' labels, which train never reads",
    "edge_type": "of the edges' types",
}
_LISTS = {"features": "of the nodes' features", "edge_features": "of the edges' features"}
_OVERRIDES = {
    "header": ("yes|no", "whether a text file's first row names its columns"),
    "delimiter": ("TEXT", "between a text file's cells, such as ';' or '\\t'"),
    "encoding": ("NAME", "of a text file, such as cp1252 (default: UTF-8)"),
}
_TRUTHS = {"yes": True, "true": True, "no": False, "false": False}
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
    """Add `--dataset`, with the options for OGB."""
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
    print(f"{label:<18} {text}".replace("\n", "\n" + " " * 19), flush=True)


def add_source(parser: argparse.ArgumentParser, takes_prepared: bool) -> None:
    """Add the positional argument that names a graph or its tables of edges."""
    sources = f"a prepared graph, {SOURCES}" if takes_prepared else SOURCES
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help=f"{sources}. A table is CSV, TSV, Parquet or a folder of parts. Give several by "
        "edge type, as in user:rates:movie=ratings.csv",
    )


def add_table_options(parser: argparse.ArgumentParser, chooses_columns: bool = True) -> None:
    """Add the options for tables. Without `chooses_columns`, only the ids' can be chosen."""
    group = parser.add_argument_group(
        "tables",
        "A COLUMN is a name, or a position from 0. In a graph with types, a value may begin with "
        "one, as in --nodes movie=movies.csv or --source user:rates:movie=0, and options repeat. "
        "In any other, --header nodes=no and the like apply to one of the two tables.",
    )
    group.add_argument("--nodes", action="append", metavar="TABLE", help="a row for each node")
    for role, meaning in (_ID_COLUMNS | _COLUMNS if chooses_columns else _ID_COLUMNS).items():
        group.add_argument(_option(role), action="append", metavar="COLUMN", help=meaning)
    for role, meaning in _LISTS.items() if chooses_columns else ():
        group.add_argument(
            _option(role), action="extend", nargs="*", metavar="COLUMN", help=meaning
        )
    if chooses_columns:
        group.add_argument("--task", choices=TASKS, help="default: the label's values decide")
    for role, (form, meaning) in _OVERRIDES.items():
        group.add_argument(_option(role), action="append", metavar=form, help=meaning)


def _option(role: str) -> str:
    return "--" + role.replace("_", "-")


def table_arguments(args: argparse.Namespace) -> tuple[Any, Any, dict[str, Any]]:
    """Return the source, the nodes and the other arguments, as `datasets.tables` takes them."""
    first = args.sources[0]
    typed = bool(re.match(f"{_EDGE_TYPE}=", first)) and not os.path.exists(first)

    def parse(role: str, words: list[str], convert: Any = str) -> Any:
        found: dict[Any, list[Any]] = {}
        for word in words:
            has_key = role in _OVERRIDES and word.startswith(("edges=", "nodes="))
            has_key = has_key or (typed and "=" in word[1:])
            type_name, _, value = word.partition("=") if has_key else ("", "", word)
            match = re.fullmatch(_EDGE_TYPE, type_name)
            key = match.groups() if match else type_name
            found.setdefault(key, []).append(convert(value))
        if ("" in found and len(found) > 1) or (role not in _LISTS and len(found) < len(words)):
            raise CommandError(
                f"{role if role.isupper() else _option(role)} is given as {' and '.join(words)}; "
                "give one, or one for each type, as in user:rates:movie=ratings.csv --nodes "
                "movie=movies.csv"
            )
        values = {key: listed if role in _LISTS else listed[0] for key, listed in found.items()}
        return values.get("", values or [])

    converters = dict.fromkeys((*_ID_COLUMNS, *_COLUMNS, *_LISTS), _column)
    columns = {
        role: parse(role, vars(args)[role], convert)
        for role, convert in (converters | _OVERRIDE_CONVERTERS).items()
        if vars(args).get(role) is not None
    }
    if vars(args).get("task"):
        columns["task"] = args.task
    return parse("SOURCE", args.sources), args.nodes and parse("nodes", args.nodes), columns


def _column(word: str) -> str | int:
    return int(word) if re.fullmatch("-?[0-9]+", word) else word


def _header(word: str) -> bool:
    if word.lower() not in _TRUTHS:
        raise CommandError(f"--header must be yes or no, not {word!r}")
    return _TRUTHS[word.lower()]


_OVERRIDE_CONVERTERS: dict[str, Callable[[str], Any]] = {
    "header": _header,
    "delimiter": lambda word: word.replace("\\t", "\t"),
    "encoding": str,
}
