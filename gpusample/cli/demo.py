"""Train GraphSAGE, and report the back end, loader time, step time and accuracy."""

import argparse
import math
import statistics

from gpusample.cli.options import CommandError, add_dataset_options, load_dataset, show
from gpusample.cli.recipe import Training, add_training_options, input_options
from gpusample.cli.task import Task
from gpusample.datasets import Dataset

# An epoch is one step on Cora and 193 on ogbn-products.
_FEWEST_STEPS, _FEWEST_EPOCHS = 60, 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_options(parser)
    add_training_options(parser, f"enough for {_FEWEST_STEPS} steps, and at least {_FEWEST_EPOCHS}")


def run(args: argparse.Namespace) -> None:
    dataset = load_dataset(args.dataset, args)
    # The published results of ogbn-arxiv use citations in both directions.
    both_ways = isinstance(dataset, Dataset) and dataset.name == "ogbn-arxiv"
    task = Task(dataset, dataset.data if both_ways else None)
    _check(task)
    show("Dataset", dataset)

    inputs = {None: input_options(task.nodes[None], len(task.split["train"]))}
    training = Training(task, args, inputs)
    epochs = max(_FEWEST_EPOCHS, math.ceil(_FEWEST_STEPS / len(training.train_loader)))
    val_loader = training.loader("val")
    best, when = training.fit(args.epochs or epochs, lambda: training.accuracy(val_loader, "val"))
    test_accuracy = training.accuracy(training.loader("test"), "test")

    show("Loader time", _summary(training.seconds.loader))
    show("Step time", _summary(training.seconds.step))
    show("Val accuracy", f"{best:.1%} ({when})")
    show("Test accuracy", f"{test_accuracy:.1%}")


def _check(task: Task) -> None:
    """Raise unless the graph is homogeneous, with features, labels and a split.

    The demo times a graph as it stands, where `train` makes up what is missing.
    """
    name, data = task.dataset.name, task.data
    if None not in task.nodes:
        raise CommandError(f"{name} is heterogeneous; use gpusample train")
    missing = [key for key in ("x", "y") if key not in data or not data[key].numel()]
    missing += [f"{part} nodes" for part, ids in task.split.items() if not len(ids)]
    if missing:
        raise CommandError(
            f"{name} has no {', no '.join(missing)}; "
            "choose a graph with features, labels and a split, or use gpusample train"
        )
    if task.check_labels().is_floating_point():
        raise CommandError(f"y must hold one class for each node of {name}, counted from 0")
    for part, ids in task.split.items():
        unlabelled = ids[data.y[ids] < 0]
        if len(unlabelled):
            raise CommandError(
                f"node {int(unlabelled[0])} of {name} has no label; take it out of the {part} nodes"
            )


def _summary(seconds: list[float]) -> str:
    first, *rest = seconds
    warm_up = f"{first:.2f} s for the first batch, with warm-up"
    return f"{statistics.mean(rest) * 1e3:.2f} ms a batch, after {warm_up}" if rest else warm_up
