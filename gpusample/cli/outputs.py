"""Checks a command's output files before any work, and writes the predictions."""

import argparse
import csv
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from gpusample.core import files
from gpusample.datasets import NodeIds
from gpusample.io.arrays import Sink
from gpusample.io.dataset import Id
from gpusample.io.tables.database import connected, require_duckdb

_BLOCK = 2**18
# Text that has a ' before a formula already gets one more, so that no two cells become alike.
_FORMULA = re.compile(r"'*([\t\r\n]|\s*(?![-+][0-9]+(\.[0-9]+)?\Z)[-+=@\uff0b\uff0d\uff1d\uff20])")


def add_predictions_option(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument(
        "--predictions",
        metavar="FILE",
        required=required,
        help="a .csv or .parquet file for each node's id, prediction and probability",
    )


def check_outputs(args: argparse.Namespace, inputs: list[Path]) -> None:
    """Raise now if an output could not be written later, or would replace one of the `inputs`."""
    taken = list(inputs)
    for option, word in ("--predictions", args.predictions), ("--save", vars(args).get("save")):
        if word is None:
            continue
        files.check_apart(Path(word), taken, option)
        file = Path(word).expanduser().resolve()
        if (file.exists() and not file.is_file()) or not os.access(file.parent, os.W_OK):
            raise ValueError(
                f"{option} must be a file in a folder that can be written, not {word!r}"
            )
        taken.append(Path(word))
    if args.predictions is not None:
        suffix = Path(args.predictions).suffix.lower()
        if suffix not in (".csv", ".parquet"):
            raise ValueError(f"--predictions must end in .csv or .parquet, not {args.predictions}")
        if suffix == ".parquet":
            require_duckdb()


@dataclass(frozen=True)
class Predictions:
    """Each node's scores for the classes `names`, or with no names its predicted number."""

    ids: NodeIds
    names: Sequence[Id]
    scores: Tensor

    def columns(self) -> list[str]:
        return ["id", "prediction", "probability"] if self.names else ["id", "prediction"]

    def blocks(self) -> Iterator[dict[str, list]]:
        for begin in range(0, len(self.ids), _BLOCK):
            ids, scores = self.ids[begin : begin + _BLOCK], self.scores[begin : begin + _BLOCK]
            cells: list[list]
            if self.names:
                chances, classes = scores.softmax(dim=1).max(dim=1)
                named = [self.names[number] for number in classes.tolist()]
                cells = [named, chances.double().round(decimals=6).tolist()]
            else:
                cells = [[float(f"{number:.7g}") for number in scores[:, 0].tolist()]]
            yield dict(zip(self.columns(), [ids, *cells], strict=True))


def save_predictions(file: Path, predictions: Predictions) -> str:
    """Write the predictions as CSV or Parquet, and return a line for the report."""
    summary = f"{len(predictions.ids):,} rows in {file}"
    with files.replacing(file) as draft:
        if file.suffix.lower() == ".parquet":
            _write_parquet(draft, predictions)
        else:
            guarded = _write_csv(draft, predictions)
            if guarded:
                summary += f", with a ' before {guarded:,} cells that would run as formulas"
    return summary


def _write_csv(file: Path, predictions: Predictions) -> int:
    """Write a CSV file, and return how many cells were escaped so as not to run as formulas."""
    guarded = 0

    def guard(cell: object) -> object:
        nonlocal guarded
        if isinstance(cell, str) and _FORMULA.match(cell):
            guarded += 1
            return f"'{cell}"
        return cell

    with file.open("w", encoding="utf-8", newline="") as stream:
        stream.write(",".join(predictions.columns()) + "\n")
        # In quotes, text stays one cell where a spreadsheet splits at semicolons.
        writer = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        for block in predictions.blocks():
            writer.writerows(zip(*(map(guard, column) for column in block.values()), strict=True))
    return guarded


def _write_parquet(file: Path, predictions: Predictions) -> None:
    import pandas

    with connected(Sink()) as db, db.naming("the predictions"):
        for number, block in enumerate(predictions.blocks()):
            verb = "INSERT INTO predictions" if number else "CREATE TABLE predictions AS"
            db.register(pandas.DataFrame(block), "block")
            db.rows(f"{verb} SELECT * FROM block")
        db.rows("COPY predictions TO ? (FORMAT parquet)", str(file))
