"""Train GraphSAGE on tables or any dataset, and write a prediction for each node."""

import argparse
import csv
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from gpusample import PreparedGraph, datasets, inference
from gpusample.cli.options import (
    CommandError,
    add_ogb_options,
    add_source,
    add_table_options,
    load_dataset,
    show,
    table_arguments,
    user_input,
)
from gpusample.cli.recipe import Task, Training, add_training_options
from gpusample.core import files
from gpusample.datasets import NodeIds
from gpusample.io.arrays import Sink
from gpusample.io.dataset import Id
from gpusample.io.readers import input_paths
from gpusample.io.tables.database import connected, require_duckdb
from gpusample.io.task import unread_part

_BLOCK = 2**18
_FORMULA = re.compile(r"[\t\r\n]|\s*(?![-+][0-9]+(\.[0-9]+)?\Z)[-+=@\uff0b\uff0d\uff1d\uff20]")
_Block = dict[str, list]
_HELD_OUT = 5  # one labelled node in this many is for validation, and another for the test


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser, takes_prepared=True)
    add_table_options(parser)
    parser.add_argument("--undirected", action="store_true", help="add the missing reverse edges")
    parser.add_argument(
        "--embed", action="store_true", help="learn an embedding for nodes that have features too"
    )
    parser.add_argument(
        "--predictions",
        metavar="FILE",
        help="a .csv or .parquet file for each node's id, prediction and probability",
    )
    parser.add_argument("--save", metavar="FILE", help="a file for the model")
    add_training_options(parser, steps=200)
    add_ogb_options(parser)


def run(args: argparse.Namespace) -> None:
    with user_input():
        _check_outputs(args)
    dataset = _load(args)
    task = Task(dataset)
    y = task.check_labels()
    if args.time and "time" in (dataset.data[task.target] if task.target else dataset.data):
        raise CommandError(
            "--time gives the labelled nodes times, but this model sees later nodes and edges too. "
            "Leave it out to accept that, or train with a loader's time_attr"
        )
    unreached = task.target is not None and all(t[2] != task.target for t in task.data.edge_types)
    if unreached and isinstance(dataset, PreparedGraph):
        raise CommandError(f"no edges point at {task.target!r}; prepare it with --undirected")
    if args.undirected or unreached:
        task.add_reverses()
    show("Dataset", dataset)
    if unreached and not args.undirected:
        show("Edges", f"none point at {task.target!r}, so their reverses are added")
    show("Split", _complete_split(task, y, args.seed))
    if args.time:
        show("Time", "read, and not used: the model sees every edge")

    training = Training(task, args, scale=True, embed=args.embed)
    show("Val accuracy", training.fit())
    if args.save:
        with user_input():
            save_model(Path(args.save), training, dataset.class_names)
        show("Model", args.save)

    test, names = task.split["test"], dataset.class_names or range(dataset.num_classes)
    if args.predictions:
        probability, predicted = _most_likely(inference(training.model, task.graph))
        accuracy = float((predicted[test] == y[test]).float().mean())
    else:
        accuracy = training.accuracy(training.loader("test"), "Testing")
    majority = int(y[y >= 0].bincount().argmax())  # training nodes are often balanced
    baseline = float((y[test] == majority).float().mean())
    show("Test accuracy", f"{accuracy:.1%}")
    show("Majority class", f"{baseline:.1%} (always {names[majority]!r})")
    if args.predictions:
        ids = dataset.node_ids
        target_ids = ids.get(str(task.target)) if isinstance(ids, dict) else ids
        table = _Predictions(target_ids, names, predicted, probability)
        with user_input():
            show("Predictions", save_predictions(Path(args.predictions), table))


def _load(args: argparse.Namespace) -> datasets.Dataset | PreparedGraph:
    source, nodes, columns = table_arguments(args)
    if nodes or columns or not isinstance(source, str):
        with user_input():
            return datasets.tables(source, nodes, **columns)
    dataset = load_dataset(source, args)
    if args.undirected and isinstance(dataset, PreparedGraph):
        raise CommandError(f"{source} is sorted already; give --undirected to gpusample prepare")
    return dataset


def _complete_split(task: Task, y: Tensor, seed: int) -> str:
    """Keep the split's labelled nodes, draw the parts that it lacks, and return a summary."""
    empty = [part for part, ids in task.split.items() if not len(ids)]
    name = unread_part(task.dataset.data, task.target, empty)
    if name:
        raise CommandError(
            f"{name} looks like part of a split but is not read as one, and a random split could "
            "train on its nodes. Save it as train_idx, val_idx or test_idx, or remove it"
        )
    split = {part: ids[y[ids] >= 0] for part, ids in task.split.items()}
    drawn = [part for part, ids in split.items() if not len(ids)]
    if drawn:
        pool = split["train"]
        if not len(pool):
            free = (y >= 0).index_fill(0, torch.cat(list(split.values())), False)
            pool = free.nonzero()[:, 0]
        if len(pool) < 3:
            raise CommandError(
                f"{task.dataset.name} has too few labelled nodes to split: {len(pool)}"
            )
        pool = pool[torch.randperm(len(pool), generator=torch.Generator().manual_seed(seed))]
        size = max(1, len(pool) // _HELD_OUT)
        for part in ("val", "test"):
            if part in drawn:
                split[part], pool = pool[:size], pool[size:]
        split["train"] = pool
    task.split = split
    sizes = ", ".join(f"{len(ids):,} {part}" for part, ids in split.items())
    return f"{sizes} ({', '.join(drawn)} drawn with seed {seed})" if drawn else sizes


def _most_likely(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's highest probability and its class, on the host."""
    best = [block.softmax(dim=1).max(dim=1) for block in scores.split(2**16)]
    return torch.cat([b.values.cpu() for b in best]), torch.cat([b.indices.cpu() for b in best])


@dataclass(frozen=True)
class _Predictions:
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


def _check_outputs(args: argparse.Namespace) -> None:
    """Raise now if an output could not be written after training, or would replace an input."""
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
    """Save the model as tensors and plain values, which load with `weights_only` on."""
    weights = {key: tensor.cpu() for key, tensor in training.model.state_dict().items()}
    files.save({"options": training.options, "weights": weights, "classes": class_names}, file)


def save_predictions(file: Path, predictions: _Predictions) -> str:
    """Write the predictions as CSV or Parquet, and return a line for the report."""
    summary = f"{len(predictions.classes):,} rows in {file}"
    with files.replacing(file) as draft:
        if file.suffix.lower() == ".parquet":
            _write_parquet(draft, predictions)
        else:
            guarded = _write_csv(draft, predictions)
            if guarded:
                summary += f", with a ' before {guarded:,} cells that would run as formulas"
    return summary


def _write_csv(file: Path, predictions: _Predictions) -> int:
    """Write a CSV file, and return how many cells were escaped so as not to run as formulas."""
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
            writer.writerows(zip(*(map(guard, column) for column in block.values()), strict=True))
    return guarded


def _write_parquet(file: Path, predictions: _Predictions) -> None:
    import pandas

    with connected(Sink()) as db, db.naming("the predictions"):
        for number, block in enumerate(predictions.blocks()):
            verb = "INSERT INTO predictions" if number else "CREATE TABLE predictions AS"
            db.register(pandas.DataFrame(block), "block")
            db.rows(f"{verb} SELECT * FROM block")
        db.rows("COPY predictions TO ? (FORMAT parquet)", str(file))
