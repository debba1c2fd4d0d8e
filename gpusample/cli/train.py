"""Train GraphSAGE on tables or any dataset, and write a prediction for each node."""

import argparse
from pathlib import Path

import torch
from torch import Tensor

from gpusample import PreparedGraph, datasets, inference
from gpusample.cli import outputs
from gpusample.cli.options import CommandError, add_ogb_options, load_dataset, show, user_input
from gpusample.cli.recipe import Task, Training, add_training_options
from gpusample.cli.sources import add_source, add_table_options, table_arguments
from gpusample.datasets._task import unread_part

_HELD_OUT = 5  # one labelled node in so many is for validation, and another for the test


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser, "a prepared graph")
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
        outputs.check(args)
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
            outputs.save_model(Path(args.save), training, dataset.class_names)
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
        own = ids.get(str(task.target)) if isinstance(ids, dict) else ids
        table = outputs.Predictions(own, names, predicted, probability)
        with user_input():
            show("Predictions", outputs.save_predictions(Path(args.predictions), table))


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
    """Keeps the split's labelled nodes, draws the parts that it lacks, and says what it has."""
    empty = [part for part, ids in task.split.items() if not len(ids)]
    if name := unread_part(task.dataset.data, task.target, empty):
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
    """Each row's highest probability and its class, on the host."""
    best = [block.softmax(dim=1).max(dim=1) for block in scores.split(2**16)]
    return torch.cat([b.values.cpu() for b in best]), torch.cat([b.indices.cpu() for b in best])
