"""Apply a model from `gpusample train --save` to new tables, and write its predictions."""

import argparse
from pathlib import Path

from gpusample import PreparedGraph
from gpusample.cli import sources
from gpusample.cli.options import (
    CommandError,
    add_ogb_options,
    add_source,
    add_table_options,
    show,
    table_arguments,
    user_input,
)
from gpusample.cli.outputs import (
    Predictions,
    add_predictions_option,
    check_outputs,
    save_predictions,
)
from gpusample.cli.recipe import add_device_options, check_device
from gpusample.cli.saved import SavedModel
from gpusample.cli.task import Task, check_finite
from gpusample.cli.timeline import ranked, times_of
from gpusample.datasets import Dataset
from gpusample.io.tables import schema


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a file from gpusample train --save")
    add_source(parser, takes_prepared=True)
    add_table_options(parser, chooses_columns=False)
    add_predictions_option(parser, required=True)
    add_device_options(parser)
    add_ogb_options(parser)


def run(args: argparse.Namespace) -> None:
    with user_input():
        check_outputs(args, [Path(args.model), *sources.paths_of(args)])
        saved = SavedModel(Path(args.model).expanduser())
    device, reading = check_device(args), saved.reading
    args.fanouts, args.seed = reading.fanouts, 0
    task = _task(_read(args, saved), saved)
    predictor, new = saved.matched(task)
    for node_type, count in new.items():
        of_type = "" if node_type is None else f" of the type {node_type!r}"
        show("New nodes", f"{count:,} of {task.nodes[node_type].num_nodes:,}{of_type}")
    if reading.schema is not None:
        unseen, rare = map(schema.uncategorized, (task.dataset.table_schema, reading.schema))
        remark = f", with those too rare to learn ({rare:,} cells in training)" if rare else ""
        show("Unseen categories", f"in {unseen:,} cells, which count as empty{remark}")
    show("Known labels", f"{len(predictor.known.nodes):,}, of the training nodes")

    predictor.network.to(device)
    scores = predictor.scores(predictor.evidence(task, args))
    count = saved.options["classes"]
    names = [] if predictor.known.y.is_floating_point() else saved.classes or range(count)
    with user_input():
        table = Predictions(task.ids(task.target), names, scores)
        show("Predictions", save_predictions(Path(args.predictions), table))


def _read(args: argparse.Namespace, saved: SavedModel) -> Dataset | PreparedGraph:
    """Read the graph as the model's own was read."""
    earlier, has_tables = saved.reading.schema, sources.gives_tables(args)
    if earlier is None:
        if has_tables:
            raise CommandError(f"{args.model} was trained on arrays, and so knows no columns")
        return sources.read(args)
    source, nodes, _ = table_arguments(args)
    with user_input():
        choices = None
        if has_tables:
            schema.check_tables(earlier, source, nodes)
            choices = schema.choices_of(earlier, saved.reading.time is not None)
        dataset = sources.read(args, choices)
        schema.check_alike(earlier, dataset.table_schema)
    return dataset


def _task(dataset: Dataset | PreparedGraph, saved: SavedModel) -> Task:
    """Return the graph in the form that the model was trained on, and check that it fits."""
    reading, options = saved.reading, saved.options
    if reading.undirected and isinstance(dataset, Dataset):
        dataset = sources.undirected(dataset)
    edges, timeline = sources.edges_in_memory(dataset) if reading.in_memory else None, None
    if edges is not None and reading.time is not None:
        with user_input():
            given = times_of(edges, reading.time)
        if options["target"] not in given.nodes:
            raise CommandError(f"{dataset.name} has no {reading.time}, which the model samples by")
        timeline = ranked(edges, given)
    task = Task(dataset, edges, timeline)
    task.target = options["target"]
    check_finite(task)

    widths = {t: own.x.size(1) if "x" in own else 0 for t, own in task.nodes.items()}
    wanted = {node_type: spec["features"] for node_type, spec in options["inputs"].items()}
    if widths != wanted:
        found, needed = (own.get(None, own) for own in (widths, wanted))
        raise CommandError(f"{dataset.name} has {found} features, and the model needs {needed}")
    if task.target is not None and {*task.data.edge_types} != {*options["edge_types"]}:
        raise CommandError(f"the model needs the edge types {options['edge_types']}")
    return task
