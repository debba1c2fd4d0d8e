"""`datasets.tables`, which builds a `Dataset` from tables of edges and of nodes."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import Data, HeteroData

from gpusample.core.graph import EdgeType
from gpusample.io.arrays import Sink
from gpusample.io.dataset import Dataset
from gpusample.io.ogb import NAMES
from gpusample.io.reverses import add_reverse_edges
from gpusample.io.tables.database import Choice, Database, OpenTable, connected, counted
from gpusample.io.tables.numbering import (
    NumberedNodes,
    check_no_totals,
    from_edges,
    from_table,
    read_edges,
)
from gpusample.io.tables.roles import ByType, Choices, Roles
from gpusample.io.tables.schema import Schema, describe
from gpusample.io.tables.sources import Overrides, is_frame, is_table, open_table
from gpusample.io.tables.times import Times, read_time_columns
from gpusample.io.task import WORDS
from gpusample.pyg.graph import ends_of


def tables(
    edges: object,
    nodes: object = None,
    *,
    source: ByType[Choice] = None,
    target: ByType[Choice] = None,
    id: ByType[Choice] = None,
    label: ByType[Choice] = None,
    time: ByType[Choice] = None,
    features: ByType[Choice | Iterable[Choice]] = None,
    weight: ByType[Choice] = None,
    edge_features: ByType[Choice | Iterable[Choice]] = None,
    edge_label: ByType[Choice] = None,
    edge_type: ByType[Choice] = None,
    task: str | None = None,
    header: ByType[bool] = None,
    delimiter: ByType[str] = None,
    encoding: ByType[str] = None,
    undirected: bool = False,
) -> Dataset:
    """Read a graph from tables of edges and of nodes, and print what became of each column.

        dataset = tables("edges.csv", "nodes.parquet", label="kind")
        seeds = dataset.node_ids.nodes(["007", "NAN"])

    A table is a CSV or TSV file, which may be gzipped; a Parquet file; a folder of parts; or a
    pandas, Polars or Arrow frame. A column is given by its name, or by its position from 0. For a
    heterogeneous graph, `edges` is a dict by edge type and `nodes` one by node type, and each
    choice of columns may be one too. Needs the `tables` extra.

    Args:
        edges: A table with a row for each edge, in order. An edge that names a node that `nodes`
            lacks is left out, and counted.
        nodes: A table with a row for each node, in order. Without it, the nodes are the ids among
            the edges, sorted.
        source: The column of the edges' sources. By default, the one with a usual name such as
            `source` or `from`, or else the first.
        target: The column of the edges' targets: by default such as `to`, or else the second.
        id: The column of the nodes' ids: by default `id`, or else the first.
        label: The column for `y`. Classes are numbered as in `class_names`, and an empty cell is
            -1. Quantities are float32, and an empty cell is NaN.
        time: The column of dates or numbers for `time` or `edge_time`, in each table that has it.
            A position means the edges'. By default, each table's first column of dates.
            Times are int64 if all are whole, and otherwise float64.
        features: The columns for `x`, of which text becomes one-hot. By default, all others that
            hold numbers, true and false, or lists of numbers.
        weight: The edges' column of numbers for `edge_weight`.
        edge_features: The edges' columns for `edge_attr`, which are read as `features` are.
        edge_label: The edges' column for `edge_label`: numbers as float32, or text as classes.
        edge_type: The edges' column for `edge_type`, which numbers its values in sorted order.
        task: "classification" or "regression". By default the label's values decide.
        header: Whether a text file's first row names its columns. For one table of a homogeneous
            graph, this and the next two may be a dict with the key "edges" or "nodes".
        delimiter: What separates a text file's cells. A space stands for any run of blanks.
        encoding: A text file's encoding, such as "cp1252" or "utf-16". The default is UTF-8.
        undirected: Add each reverse edge that is missing, after the others. An edge with a time
            needs one at the same time. Between two node types they get a `rev_` type.

    Raises:
        ValueError: A table cannot be read safely. The message names it, the column and the cause.
    """
    of_edges = weight, edge_features, edge_label, edge_type
    overrides = header, delimiter, encoding
    choices = Choices(source, target, id, label, time, features, *of_edges, task, *overrides)
    dataset = read_tables(edges, nodes, choices, Sink(None))
    if undirected:
        add_reverse_edges(dataset.data, undirected=True)
    return dataset


def read_tables(
    edges: object, nodes: object, choices: Choices, sink: Sink, useful: bool = False
) -> Dataset:
    """Read the graph in tables of edges and of nodes. Its large arrays go to `sink`.

    With `useful`, the default columns are all that may help a model: categories and the edges'
    columns too, and no ids.
    """
    with connected(sink) as db:
        edge_tables, node_tables = _open(db, edges, nodes, choices)
        roles = Roles(choices, edge_tables, node_tables)
        times: dict[OpenTable, Times] = {}
        for key, tables in ("time", node_tables.values()), ("edge_time", edge_tables.values()):
            times |= read_time_columns(
                {t: roles.time_candidates(t) for t in tables}, choices.time, key
            )
        ends = {key: ends_of(key) for key in edge_tables}
        data = Data() if None in edge_tables else HeteroData()
        summaries: list[str] = []

        found: dict[str | None, NumberedNodes] = {}
        for node_type, table in node_tables.items():
            with db.naming(table.name):
                of_nodes = roles.node_columns(table)
                found[node_type] = from_table(table, of_nodes, times.get(table), useful)
            summaries.append(table.summary(counted(len(found[node_type].ids), "node")))
        for node_type in (end for pair in ends.values() for end in pair):
            if node_type not in found:
                found[node_type] = from_edges(db, roles.ends(node_type))
        for node_type, numbered in found.items():
            storage = data if node_type is None else data[node_type]
            storage.update({**numbered.attributes, "num_nodes": len(numbered.ids)})

        named: dict[str | None, list[torch.Tensor]] = {node_type: [] for node_type in found}
        for edge_type, table in edge_tables.items():
            source, target = ends[edge_type]
            with db.naming(table.name):
                columns, pair = roles.edge_columns(table), (found[source], found[target])
                attributes = read_edges(table, columns, pair, times.get(table), useful)
            named[source].append(attributes["edge_index"][0])
            named[target].append(attributes["edge_index"][1])
            (data if edge_type is None else data[edge_type]).update(attributes)
            summaries.append(table.summary(counted(attributes["edge_index"].size(1), "edge")))
        schema = [
            describe(table, type_name, roles, _overrides(choices, type_name or whole))
            for whole, tables_by_type in (("edges", edge_tables), ("nodes", node_tables))
            for type_name, table in tables_by_type.items()
        ]
    for node_type, table in node_tables.items():
        check_no_totals(table, found[node_type].ids, named[node_type])
    print(*summaries, sep="\n", flush=True)
    return _dataset(_name(edges), data, found, schema)


def _open(
    db: Database, edges: object, nodes: object, choices: Choices
) -> tuple[dict[EdgeType | None, OpenTable], dict[str | None, OpenTable]]:
    """Open the edge tables and the node tables, by type. A homogeneous graph's type is None."""
    given: dict[Any, object]
    if isinstance(edges, Mapping):
        given = {**edges, **_checked_types(edges, nodes)}
    elif isinstance(nodes, Mapping):
        raise TypeError("nodes is a dict by type, so edges must be one too")
    else:
        given = {"edges": edges} | ({} if nodes is None else {"nodes": nodes})
    for name in Overrides._fields:
        by_table = getattr(choices, name)
        strays = (
            [key for key in by_table if key not in given] if isinstance(by_table, Mapping) else []
        )
        if strays:
            raise ValueError(f"{name} has the key {strays[0]!r}, and not one of {list(given)}")

    def open_one(key: Any, role: str, id_columns: int) -> OpenTable:
        return open_table(db, given[key], role, id_columns, _overrides(choices, key))

    if not isinstance(edges, Mapping):
        edge_tables: dict[EdgeType | None, OpenTable] = {None: open_one("edges", "edges", 2)}
        return edge_tables, {} if nodes is None else {None: open_one("nodes", "nodes", 1)}
    return (
        {key: open_one(key, f"edges[{key!r}]", 2) for key in edges},
        {key: open_one(key, f"nodes[{key!r}]", 1) for key in given if key not in edges},
    )


def _overrides(choices: Choices, key: object) -> Overrides:
    given = (getattr(choices, name) for name in Overrides._fields)
    return Overrides(*(own.get(key) if isinstance(own, Mapping) else own for own in given))


def _checked_types(edges: Mapping[Any, object], nodes: object) -> Mapping[str, object]:
    """Check the types that the tables are given by, and return the node tables."""
    nodes = {} if nodes is None else nodes
    if not isinstance(nodes, Mapping) or not all(isinstance(key, str) for key in nodes):
        raise TypeError("edges is a dict by type, so nodes must be one too, such as {'user': ...}")
    if not edges or not all(map(_is_edge_type, edges)):
        raise TypeError(
            "the keys of edges must be edge types such as ('user', 'rates', 'movie'), "
            f"not {list(edges)}"
        )
    strays = nodes.keys() - {end for key in edges for end in key[::2]}
    if strays:
        raise ValueError(f"nodes has the type {min(strays)!r}, which none of {list(edges)} joins")
    return nodes


def names_tables(source: object) -> bool:
    """Return whether `source` is edges that `tables` takes, and not a graph of another form."""
    if isinstance(source, str | os.PathLike):
        return source not in NAMES and is_table(Path(source).expanduser())
    return is_frame(source) or (isinstance(source, dict) and any(map(_is_edge_type, source)))


def _is_edge_type(key: object) -> bool:
    return isinstance(key, tuple) and len(key) == 3 and all(isinstance(word, str) for word in key)


def _name(edges: object) -> str:
    if not isinstance(edges, str | os.PathLike):
        return "tables"
    return Path(re.sub(r"\.gz$", "", os.path.abspath(edges))).stem


def _dataset(
    name: str, data: Data | HeteroData, found: dict[str | None, NumberedNodes], schema: Schema
) -> Dataset:
    labelled = [key for key, nodes in found.items() if "y" in nodes.attributes]
    divided = [key for key, nodes in found.items() if nodes.split]
    target = next(iter(labelled + divided), None)
    split = found[target].split if target in found else {}
    names = found[target].class_names if target in found else None
    train, val, test = (split.get(part, torch.empty(0, dtype=torch.int64)) for part in WORDS)
    ids = (
        found[None].ids if None in found else {str(key): nodes.ids for key, nodes in found.items()}
    )
    return Dataset(name, data, train, val, test, len(names or ()), target, ids, names, schema)
