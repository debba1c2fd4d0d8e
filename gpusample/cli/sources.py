"""Reads the graph that `train` or `predict` is given."""

import argparse
import copy
import dataclasses
from pathlib import Path
from typing import Any

from gpusample import PreparedGraph
from gpusample.cli.options import CommandError, load_dataset, table_arguments, user_input
from gpusample.datasets import Dataset
from gpusample.io.arrays import Sink
from gpusample.io.readers import input_paths
from gpusample.io.reverses import add_reverse_edges
from gpusample.io.tables.graph import names_tables, read_tables
from gpusample.io.tables.roles import Choices
from gpusample.pyg.graph import GraphData


def paths_of(args: argparse.Namespace) -> list[Path]:
    """Return the files and folders that a command's graph is read from."""
    source, nodes, _ = table_arguments(args)
    return input_paths(source, args.root) + input_paths(nodes, args.root)


def gives_tables(args: argparse.Namespace) -> bool:
    """Return whether the graph is given as tables. Any graph may have `--time`."""
    source, nodes, columns = table_arguments(args)
    options = ["nodes"] if nodes else [role for role in columns if role != "time"]
    if options and isinstance(source, str) and Path(source).suffix in (".npz", ".npy", ".pt"):
        option = options[0].replace("_", "-")
        raise CommandError(f"{source} is no table, so --{option} does not apply to it")
    with user_input():
        return bool(options) or names_tables(source)


def read(args: argparse.Namespace, saved: dict[str, Any] | None = None) -> Dataset | PreparedGraph:
    """Read the graph. Tables are read by the `saved` choices, unless the options overrule them."""
    source, nodes, columns = table_arguments(args)
    if not gives_tables(args):
        return load_dataset(source, args)
    with user_input():
        choices = Choices.of((saved or {}) | columns)
        return read_tables(source, nodes, choices, Sink(None), useful=saved is None)


def undirected(dataset: Dataset | PreparedGraph) -> Dataset:
    """Return a dataset with its missing reverse edges."""
    if isinstance(dataset, PreparedGraph):
        raise CommandError(
            f"{dataset.path} is sorted already; give --undirected to gpusample prepare"
        )
    data = copy.copy(dataset.data)
    with user_input():
        add_reverse_edges(data, undirected=True)
    return dataclasses.replace(dataset, data=data)


def edges_in_memory(dataset: Dataset | PreparedGraph) -> GraphData:
    """Return the graph with an `edge_index` for each type."""
    return dataset.to_data() if isinstance(dataset, PreparedGraph) else dataset.data
