"""The files that `train` writes. Each appears whole or not at all."""

import argparse
import csv
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from gpusample.cli.recipe import Training
from gpusample.cli.sources import table_arguments
from gpusample.core import files
from gpusample.datasets import NodeIds
from gpusample.datasets._ids import Id
from gpusample.datasets._resolve import input_paths
from gpusample.datasets._sink import Sink
from gpusample.datasets._tables.database import connected, require_duckdb

_BLOCK = 2**18
_FORMULA = re.compile(r"[\t\r\n]|\s*(?![-+][0-9]+(\.[0-9]+)?\Z)[-+=@\uff0b\uff0d\uff1d\uff20]")
_Block = dict[str, list]


@dataclass(frozen=True)
class Predictions:
    """A class and its probability for each node. Without `ids`, a node goes by its number."""

    ids: NodeIds | None
    names: Sequence[Id]
    classes: Tensor
    probabilities: Tensor

    def blocks(self) -> Iterator[_Block]:
        ids = self.ids or range(len(self.classes))
        for begin in range(0, len(ids), _BLOCK):
            rows = slice(begin, begin + _BLOCK)
            yield {
                "id": list(ids[rows]),
                "prediction": [self.names[number] for number in self.classes[rows].tolist()],
                "probability": self.probabilities[rows].double().round(decimals=6).tolist(),
            }


def check(args: argparse.Namespace) -> None:
    """Refuses now what could not be written after the training, or would replace an input."""
    source, nodes, _ = table_arguments(args)
    taken = input_paths(source, args.root) + input_paths(nodes, args.root)
    for option, word in ("--predictions", args.predictions), ("--save", args.save):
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


def save_model(file: Path, training: Training, class_names: list[Id] | None) -> None:
    """Writes only tensors and plain values, which load with `weights_only` on."""
    weights = {key: tensor.cpu() for key, tensor in training.model.state_dict().items()}
    files.save({"options": training.options, "weights": weights, "classes": class_names}, file)


def save_predictions(file: Path, predictions: Predictions) -> str:
    """Writes CSV or Parquet, and says what it wrote."""
    summary = f"{len(predictions.classes):,} rows in {file}"
    with files.replacing(file) as draft:
        if file.suffix.lower() == ".parquet":
            _write_parquet(draft, predictions)
        elif guarded := _write_csv(draft, predictions):
            summary += f", with a ' before {guarded:,} cells that would run as formulas"
    return summary


def _write_csv(file: Path, predictions: Predictions) -> int:
    """Returns how many cells it has kept from running in a spreadsheet."""
    guarded = 0

    def guard(cell: object) -> object:
        nonlocal guarded
        if isinstance(cell, str) and _FORMULA.match(cell):
            guarded += 1
            return f"'{cell}"
        return cell

    with file.open("w", encoding="utf-8", newline="") as stream:
        stream.write("id,prediction,probability\n")
        # In quotes, text stays one cell where a spreadsheet splits at semicolons.
        writer = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        for block in predictions.blocks():
            writer.writerows(zip(*(map(guard, own) for own in block.values()), strict=True))
    return guarded


def _write_parquet(file: Path, predictions: Predictions) -> None:
    import pandas

    with connected(Sink()) as db, db.naming("the predictions"):
        for number, block in enumerate(predictions.blocks()):
            verb = "INSERT INTO predictions" if number else "CREATE TABLE predictions AS"
            db.register(pandas.DataFrame(block), "block")
            db.rows(f"{verb} SELECT * FROM block")
        db.rows("COPY predictions TO ? (FORMAT parquet)", str(file))
