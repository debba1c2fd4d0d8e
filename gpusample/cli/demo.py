"""Train GraphSAGE, and report the back end, loader time, step time and accuracy."""

import argparse
import statistics

from gpusample.cli.options import CommandError, add_dataset_options, load_dataset, show
from gpusample.cli.recipe import Task, Training, add_training_options
from gpusample.datasets import Dataset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_options(parser)
    add_training_options(parser, steps=60)


def run(args: argparse.Namespace) -> None:
    dataset = load_dataset(args.dataset, args)
    task = Task(dataset)
    _check(task)
    if isinstance(dataset, Dataset) and dataset.name == "ogbn-arxiv":
        task.add_reverses()  # its published results use citations in both directions
    show("Dataset", dataset)

    training = Training(task, args, scale=False, embed=False)
    validated = training.fit()
    test_accuracy = training.accuracy(training.loader("test"), "Testing")

    show("Loader time", _summary(training.seconds.loader))
    show("Step time", _summary(training.seconds.step))
    show("Val accuracy", validated)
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
    task.check_labels()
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
