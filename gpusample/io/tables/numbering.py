"""Numbers the nodes of each type, and turns the ids in a table of edges into those numbers."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from gpusample.io.arrays import Bar
from gpusample.io.dataset import Id, NodeIds
from gpusample.io.tables.conversions import plan_defaults
from gpusample.io.tables.database import Column, Database, OpenTable, counted
from gpusample.io.tables.features import (
    EdgeColumns,
    Picks,
    TableRows,
    plan_of,
    read_edge_columns,
    read_features,
)
from gpusample.io.tables.labels import label_text, read_labels
from gpusample.io.tables.split import split_of
from gpusample.io.tables.times import Times
from gpusample.io.task import check_disjoint
from gpusample.storage.host import from_numpy

IdColumn = tuple[OpenTable, Column]
# What pandas makes of whole numbers beside an empty cell, and a spreadsheet of long ones.
_POINT_ZERO, _ROUNDED = r"-?[0-9]+\.0", r"[0-9][.,][0-9]+[eE]\+[0-9]+"
_NODE = "(row_number() OVER () - 1)::INTEGER AS node"
_TOTAL = r"(?i)(grand )?(totals?|sum):?"
_MOST_USEFUL = 256  # categories of a column that nobody chose
_UNKNOWN, _NO_ID = -1, -2  # in place of a node


@dataclass(frozen=True)
class NodeColumns:
    """The roles of a node table's columns."""

    id: Column
    label: Column | None
    features: Picks | None
    task: str | None


@dataclass
class NumberedNodes:
    """The nodes of one type. `table` names a DuckDB table with the columns `node` and `id`."""

    table: str
    ids: NodeIds
    attributes: dict[str, Tensor] = field(default_factory=dict)
    class_names: list[Id] | None = None
    split: dict[str, Tensor] = field(default_factory=dict)


def from_table(
    table: OpenTable, columns: NodeColumns, time: Times | None, useful: bool
) -> NumberedNodes:
    """Number the nodes of a node table in row order, and read their attributes.

    With `useful`, the default features include categories, and exclude ids.
    """
    db, name, key = table.db, table.db.new_name(), table.key(columns.id)
    has_id = f"{key} IS NOT NULL"
    table.column_roles[columns.id] = "node_ids"
    kept = {"id": key}
    if columns.label:
        kept["label"], table.column_roles[columns.label] = label_text(columns.label), "y"
    if time:
        kept["time"] = time.sql
    split = split_of(table, {column for column, _ in columns.features or []}, has_id)
    listed = ", ".join(f"{sql} AS {alias}" for alias, sql in (kept | split).items())
    ((rows,),) = db.rows(
        f"CREATE TABLE {name}_rows AS SELECT {listed} FROM {table.rows}",
        label=f"Reading {table.name}",
    )
    table.check_lines()
    ((count,),) = db.rows(
        f"CREATE TABLE {name} AS SELECT {_NODE}, * FROM {name}_rows WHERE id IS NOT NULL"
    )
    db.rows(f"DROP TABLE {name}_rows")
    if not count:
        raise ValueError(f"{columns.id} has no ids")
    if rows > count:
        table.check_comments()
        table.notes.append(f"Left out {counted(rows - count, 'row')} with no id.")
    _check_ids(table, columns.id, name)

    nodes = NumberedNodes(name, _read_ids(db, name, count, [(table, columns.id)]))
    if columns.label:
        y, nodes.class_names = read_labels(table, columns.label, name, count, columns.task)
        nodes.attributes["y"] = from_numpy(y)
    if time:
        nodes.attributes["time"] = _numbers(db, f"SELECT time FROM {name}", time.dtype.type)
    nodes.split = {part: _numbers(db, f"SELECT node FROM {name} WHERE {part}") for part in split}
    check_disjoint(nodes.split, nodes.ids)
    with_ids = TableRows(table, has_id, count)
    if columns.features is None:
        free = [column for column in table.columns if column not in table.column_roles]
        plan = plan_defaults(table, free, has_id, _MOST_USEFUL if useful else 0)
    else:
        plan = plan_of(with_ids, columns.features)
    for role, x in read_features(with_ids, plan, "x").items():
        nodes.attributes[role] = from_numpy(x)
    table.check_lines()  # a cell that is not UTF-8 shows only when its column is read
    return nodes


def from_edges(db: Database, ends: list[IdColumn]) -> NumberedNodes:
    """Number the nodes that the edge columns `ends` name, in the order of their ids."""
    name, selects = db.new_name(), []
    tables = dict.fromkeys(table for table, _ in ends)
    with db.naming(" and ".join(table.name for table in tables)):
        for table in tables:
            keys = ", ".join(table.key(column) for other, column in ends if other is table)
            selects.append(f"SELECT unnest([{keys}]) AS id FROM {table.rows}")
        for count in (table.id_counts[c.position % 2] for table, c in ends if table.id_counts):
            selects.append(f"SELECT range::VARCHAR AS id FROM range(1, {count + 1})")
        ((count,),) = db.rows(
            f"CREATE TABLE {name} AS SELECT {_NODE}, id FROM ("
            f"SELECT DISTINCT id FROM ({' UNION ALL '.join(selects)}) WHERE id IS NOT NULL "
            "ORDER BY TRY_CAST(id AS BIGINT), id)",
            label="Numbering the nodes",
        )
        places = " or ".join(dict.fromkeys(str(column) for _, column in ends))
        _check_not_rounded(db, name, places)
        stripped = f"SELECT id[:-3] AS id FROM {name} WHERE regexp_full_match(id, '{_POINT_ZERO}')"
        clashes = db.rows(f"SELECT id FROM {name} SEMI JOIN ({stripped}) USING (id) LIMIT 1")
        if clashes:
            ((id,),) = clashes
            raise ValueError(
                f"{places} has both the ids {id!r} and '{id}.0'; save ids as integers, or give a "
                "table of nodes if these are two"
            )
        _warn_of_strays(ends[0][0], name, count)
        return NumberedNodes(name, _read_ids(db, name, count, ends))


def _warn_of_strays(table: OpenTable, name: str, count: int) -> None:
    """Warn of an id that may be a spreadsheet's total, or a stray cell among whole numbers."""
    ((words, word, total),) = table.db.rows(
        f"SELECT count(*), min(id), min(id) FILTER (regexp_full_match(id, ?)) FROM {name} "
        "WHERE NOT regexp_full_match(id, '-?[0-9]+')",
        _TOTAL,
    )
    if total or 0 < 5 * words <= count:
        table.warn(f"{(total or word)[:80]!r} is read as a node; if it is none, remove its rows")


def check_no_totals(table: OpenTable, ids: NodeIds, ends: list[Tensor]) -> None:
    """Raise if the last row is named like a spreadsheet's totals, unless an edge names it."""
    last = len(ids) - 1
    if re.fullmatch(_TOTAL, str(ids[last])) and all(int(end.max()) < last for end in ends):
        raise ValueError(
            f"{table.name}: the last row, {ids[last]!r}, has no edges and may hold totals; remove "
            "it, or move it up if it is a node"
        )


def _check_ids(table: OpenTable, column: Column, name: str) -> None:
    _check_not_rounded(table.db, name, str(column))
    repeats = f"SELECT id, count(*) FROM {name} GROUP BY id HAVING count(*) > 1 ORDER BY min(node)"
    repeated = table.db.rows(f"{repeats} LIMIT 1")
    if repeated:
        ((id, times_found),) = repeated
        raise ValueError(
            f"{column} has the id {id!r} in {times_found:,} rows; keep one row for each node, or "
            "choose another column as id"
        )


def _check_not_rounded(db: Database, name: str, place: str) -> None:
    rounded = db.rows(f"SELECT id FROM {name} WHERE regexp_full_match(id, ?) LIMIT 1", _ROUNDED)
    if rounded:
        ((id,),) = rounded
        raise ValueError(f"{place} has the id {id!r}, which was rounded; save ids as text")


def _read_ids(db: Database, name: str, count: int, origins: list[IdColumn]) -> NodeIds:
    """Read the nodes' ids, as integers if all are plain integers and no column's type is text."""
    if all(table.separator or column.is_number for table, column in origins):
        other = f"SELECT 1 FROM {name} WHERE TRY_CAST(id AS BIGINT)::VARCHAR IS DISTINCT FROM id"
        if not db.rows(f"{other} LIMIT 1"):
            return NodeIds(_numbers(db, f"SELECT id::BIGINT FROM {name}"))

    def offsets() -> Iterator[np.ndarray]:
        done = 0
        for (sizes,) in itertools.chain([[np.zeros(1, np.int64)]], lengths):
            ends = done + sizes.cumsum()
            yield ends
            done = ends[-1]

    lengths = db.chunks(f"SELECT strlen(id) FROM {name}", 1)
    starts = db.sink.collect(offsets(), np.dtype(np.int64), (count + 1,))
    chunks = db.chunks(f"SELECT id FROM {name}", 8, "Keeping the ids", count)
    texts = (np.frombuffer("".join(ids).encode(), np.uint8) for (ids,) in chunks)
    text = db.sink.collect(texts, np.dtype(np.uint8), (int(starts[-1]),))
    return NodeIds(from_numpy(text), from_numpy(starts))


def _numbers(db: Database, query: str, dtype: type = np.int64) -> Tensor:
    """Return a query's only column as a tensor."""
    return from_numpy(db.sink.spool((chunk for (chunk,) in db.chunks(query, 1)), np.dtype(dtype)))


def read_edges(
    table: OpenTable,
    columns: EdgeColumns,
    ends: tuple[NumberedNodes, NumberedNodes],
    time: Times | None,
    useful: bool,
) -> dict[str, Tensor]:
    """Read `edge_index` and the edges' attributes, in the order of the rows."""
    db, keys = table.db, (table.key(columns.source), table.key(columns.target))
    table.column_roles |= {columns.source: "source", columns.target: "target"}
    joined = (
        f"(SELECT row_number() OVER () - 1 AS place, {keys[0]} AS source, {keys[1]} AS target, "
        f"{time.sql if time else 0} AS moment FROM {table.rows}) "
        f"LEFT JOIN {ends[0].table} AS s ON source = s.id "
        f"LEFT JOIN {ends[1].table} AS t ON target = t.id"
    )
    listed = [
        f"if(source IS NULL OR target IS NULL, {_NO_ID}, coalesce(s.node, {_UNKNOWN}))",
        f"coalesce(t.node, {_UNKNOWN})",
    ]
    if time:
        listed.append("coalesce(moment, 0)")
    rows = no_id = 0
    dropped = [np.empty(0, np.int64)]  # among the rows with ids, those that name an unknown node
    dtype = np.dtype(np.int64 if time or db.sink.in_memory else np.int32)

    def chunks(bar: Bar) -> Iterator[np.ndarray]:
        nonlocal rows, no_id
        query = f"SELECT place, {', '.join(listed)} FROM {joined}"
        for cells in db.ordered_chunks(query, len(listed) + 1):
            if time:  # a float64 time shares the nodes' int64 array, bit for bit
                cells[2] = cells[2].astype(time.dtype, copy=False).view(np.int64)
            known, block = (cells[0] >= 0) & (cells[1] >= 0), np.stack(cells, 1, dtype=dtype)
            has_ids = cells[0] != _NO_ID
            dropped.append(rows - no_id + np.flatnonzero(~known[has_ids]))
            rows, no_id = rows + len(block), no_id + len(block) - int(has_ids.sum())
            yield block if known.all() else block[known]
            bar.update(len(block))

    # Counting the rows of a text file would take one more pass.
    total = None if table.separator else db.rows(f"SELECT count(*) FROM {table.rows}")[0][0]
    with db.sink.bar(f"Reading {table.name}", total, " rows") as bar:
        found = db.sink.spool(chunks(bar), dtype, len(listed))
    table.check_lines()
    if no_id:
        table.check_comments()
        table.notes.append(f"Left out {counted(no_id, 'row')} with no source or no target.")
    unknown = rows - no_id - len(found)
    if unknown:
        ((source_is_known, *ids),) = db.rows(
            f"SELECT s.node IS NOT NULL, source, target FROM {joined} WHERE source IS NOT NULL "
            "AND target IS NOT NULL AND (s.node IS NULL OR t.node IS NULL) ORDER BY place LIMIT 1"
        )
        end = 1 if source_is_known else 0
        example = f"{ids[end]!r} in {(columns.source, columns.target)[end]}"
        if not len(found):
            raise ValueError(
                f"every edge names an unknown node, such as {example}, while the nodes have ids "
                f"such as {ends[end].ids[0]!r}; choose the columns with source, target and id"
            )
        share = f"{counted(unknown, 'edge')} of {rows - no_id:,}"
        note = f"{share} with an unknown node, such as {example}"
        if unknown > len(found):
            raise ValueError(
                f"it has {note}, and would lose over half its rows; check that both tables write "
                "the ids alike, and add those nodes or remove their edges"
            )
        table.notes.append(f"Left out {note}.")
    if not len(found):
        raise ValueError(f"no row has ids in both {columns.source} and {columns.target}")

    attributes = {"edge_index": from_numpy(found)[:, :2].T}
    if time:
        attributes["edge_time"] = from_numpy(found.view(time.dtype))[:, 2]
    condition = " AND ".join(f"{key} IS NOT NULL" for key in keys)
    kept = TableRows(table, condition, len(found), np.concatenate(dropped))
    for key, array in read_edge_columns(kept, columns, useful).items():
        attributes[key] = from_numpy(array)
    table.check_lines()  # a cell that is not UTF-8 shows only when its column is read
    return {
        key: tensor.contiguous() if db.sink.in_memory else tensor
        for key, tensor in attributes.items()
    }
