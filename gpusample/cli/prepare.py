"""Sort a graph's edges once, into a folder for gpusample.load."""

import argparse
import time

from gpusample.cli.options import (
    add_ogb_options,
    add_source,
    add_table_options,
    at_least,
    show,
    table_arguments,
    user_input,
)
from gpusample.io.prepare import prepare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser, takes_prepared=False)
    parser.add_argument(
        "path", metavar="PATH", help="a new or empty folder, or a prepared graph to replace"
    )
    add_table_options(parser)
    parser.add_argument("--undirected", action="store_true", help="add the missing reverse edges")
    parser.add_argument(
        "--limit-nodes",
        type=at_least(1),
        metavar="N",
        help="keep the first N nodes of each type and the edges among them, for debugging",
    )
    parser.add_argument(
        "--time-attr",
        metavar="NAME",
        help="also store the edges in the order of this attribute, for temporal loaders",
    )
    add_ogb_options(parser)
    parser.add_argument(
        "--progress",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="show a bar for each step, in a log file too",
    )


def run(args: argparse.Namespace) -> None:
    began = time.perf_counter()
    keys = "undirected", "limit_nodes", "time_attr", "root", "download", "progress"
    with user_input():
        source, nodes, columns = table_arguments(args)
        options = {key: vars(args)[key] for key in keys}
        graph = prepare(source, args.path, nodes=nodes, columns=columns, **options)
    show("Graph", graph)
    show("Time", f"{time.perf_counter() - began:.1f} s")
    show("Open it with", f"gpusample.load({args.path!r})")
