"""Learn the nodes' labels from tables or any dataset, and write a prediction for each node."""

import argparse
from pathlib import Path

from torch import Tensor

from gpusample import PreparedGraph
from gpusample.cli import sources
from gpusample.cli.metrics import show_scores
from gpusample.cli.neighbors import bytes_needed
from gpusample.cli.options import (
    CommandError,
    add_ogb_options,
    add_source,
    add_table_options,
    show,
    user_input,
)
from gpusample.cli.outputs import (
    Predictions,
    add_predictions_option,
    check_outputs,
    save_predictions,
)
from gpusample.cli.predictor import fit
from gpusample.cli.recipe import add_training_options, check_device
from gpusample.cli.saved import ReadOptions, save_model
from gpusample.cli.split import is_labelled, split_and_times
from gpusample.cli.task import Task, check_finite
from gpusample.datasets import Dataset
from gpusample.pyg.graph import GraphData
from gpusample.storage.host import available_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser, takes_prepared=True)
    add_table_options(parser)
    parser.add_argument("--no-time", action="store_true", help="ignore the nodes' dates")
    parser.add_argument("--undirected", action="store_true", help="ignore the edges' directions")
    parser.add_argument(
        "--embed", action="store_true", help="learn an embedding for nodes that have features too"
    )
    add_predictions_option(parser, required=False)
    parser.add_argument(
        "--save", metavar="FILE", help="a file for the model, for gpusample predict"
    )
    add_training_options(parser, "until the validation score stops rising")
    add_ogb_options(parser)


def run(args: argparse.Namespace) -> None:
    if args.time and args.no_time:
        raise CommandError("--time and --no-time contradict each other; give one")
    with user_input():
        check_outputs(args, sources.paths_of(args))
    check_device(args)
    dataset = sources.read(args)
    plain = Task(dataset)
    y = plain.check_labels()
    check_finite(plain)
    _check_learnable(y)
    show("Dataset", dataset)
    unreached = plain.target is not None and all(
        t[2] != plain.target for t in plain.data.edge_types
    )
    undirected = args.undirected or (unreached and isinstance(dataset, Dataset))
    if undirected:
        dataset = sources.undirected(dataset)
    edges = _edges_that_fit(dataset)
    if unreached and edges is None:
        raise CommandError(f"no edges point at {plain.target!r}; prepare it with --undirected")
    split, timeline, time = split_and_times(dataset, edges, y, args)

    task = Task(dataset, edges, timeline)
    task.check_labels()
    task.split = split
    predictor, evidence = fit(task, args, for_all=bool(args.save or args.predictions))
    held_out = {part: predictor.scores(evidence, split[part]) for part in ("val", "test")}
    propagated = None if edges is None else predictor.propagated(task, evidence)
    show_scores(y, split, held_out, propagated, task.class_names())
    if not (args.save or args.predictions):
        return

    if timeline is not None and time is None:  # the periods served only to score the model
        task = Task(dataset, edges)
        evidence = predictor.evidence(task, args)
    scores = predictor.scores(evidence)
    with user_input():
        if args.save:
            reading = ReadOptions(
                dataset.table_schema, undirected, edges is not None, time, args.fanouts
            )
            save_model(Path(args.save), predictor, task, reading, scores)
            show("Model", args.save)
        if args.predictions:
            table = Predictions(task.ids(task.target), task.class_names(), scores)
            show("Predictions", save_predictions(Path(args.predictions), table))


def _check_learnable(y: Tensor) -> None:
    labels = y[is_labelled(y)]
    distinct = len(labels.unique())
    if distinct == 1:
        raise CommandError("all labelled nodes have the same label, so nothing can be learned")
    if not y.is_floating_point() and distinct > max(20, 0.9 * len(labels)):
        raise CommandError(
            f"the label has {distinct:,} classes, nearly one for each node, so nothing can be "
            "learned; choose another column, or give --task regression for numbers"
        )


def _edges_that_fit(dataset: Dataset | PreparedGraph) -> GraphData | None:
    """Return the graph with its edges in memory, unless labels cannot be propagated over it."""
    graph = dataset if isinstance(dataset, PreparedGraph) else dataset.data
    needed = bytes_needed(graph.num_nodes, graph.num_edges, dataset.num_classes)
    if needed <= available_bytes():
        return sources.edges_in_memory(dataset)
    cause = f"that would take {needed / 2**30:,.1f} GiB of memory"
    show("Edges", f"used one way, and labels are not propagated, since {cause}")
    return None
