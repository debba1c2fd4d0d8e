"""Numbers the nodes of one type: in the order of their table, or else of their ids."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from gpusample.datasets._ids import Id, NodeIds
from gpusample.datasets._split import check_disjoint
from gpusample.datasets._tables import features, labels
from gpusample.datasets._tables.database import Database
from gpusample.datasets._tables.split import split_of
from gpusample.datasets._tables.table import Column, Table, counted
from gpusample.datasets._tables.time_columns import Times
from gpusample.memory.host import from_numpy

IdColumn = tuple[Table, Column]
# What pandas makes of whole numbers beside an empty cell, and a spreadsheet of long ones.
_POINT_ZERO, _ROUNDED = r"-?[0-9]+\.0", r"[0-9][.,][0-9]+[eE]\+[0-9]+"
_NODE = "(row_number() OVER () - 1)::INTEGER AS node"
_TOTAL = r"(?i)(grand )?(totals?|sum):?"


@dataclass(frozen=True)
class NodeColumns:
    """The roles of a node table's columns."""

    id: Column
    label: Column | None
    features: list[Column] | None


@dataclass
class Nodes:
    """The nodes of one type. `table` is the database's, with the columns `node` and `id`."""

    table: str
    ids: NodeIds
    attributes: dict[str, Tensor] = field(default_factory=dict)
    class_names: list[Id] | None = None
    split: dict[str, Tensor] = field(default_factory=dict)


def from_table(table: Table, columns: NodeColumns, time: Times | None) -> Nodes:
    """The nodes of a node table, with their attributes."""
    db, name, key = table.db, table.db.new_name(), table.key(columns.id)
    has_id = f"{key} IS NOT NULL"
    table.fates[columns.id] = "node_ids"
    kept = {"id": key}
    if columns.label:
        kept["label"], table.fates[columns.label] = labels.label_text(columns.label), "y"
    if time:
        kept["time"] = time.sql
    split = split_of(table, columns.features or [], has_id)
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

    nodes = Nodes(name, _read_ids(db, name, count, [(table, columns.id)]))
    if columns.label:
        y, nodes.class_names = labels.read_labels(table, columns.label, name, count)
        nodes.attributes["y"] = from_numpy(y)
    if time:
        nodes.attributes["time"] = _numbers(db, f"SELECT time FROM {name}", time.dtype.type)
    nodes.split = {part: _numbers(db, f"SELECT node FROM {name} WHERE {part}") for part in split}
    check_disjoint(nodes.split, nodes.ids)
    if (x := features.read_features(table, columns.features, has_id, count)) is not None:
        nodes.attributes["x"] = from_numpy(x)
    table.check_lines()  # a cell that is not UTF-8 shows only when its column is read
    return nodes


def from_edges(db: Database, ends: list[IdColumn]) -> Nodes:
    """The nodes that some columns of edges name, in the order of their ids."""
    name, selects = db.new_name(), []
    tables = dict.fromkeys(table for table, _ in ends)
    with db.naming(" and ".join(table.name for table in tables)):
        for table in tables:
            keys = ", ".join(table.key(column) for owner, column in ends if owner is table)
            selects.append(f"SELECT unnest([{keys}]) AS id FROM {table.rows}")
        ((count,),) = db.rows(
            f"CREATE TABLE {name} AS SELECT {_NODE}, id FROM ("
            f"SELECT DISTINCT id FROM ({' UNION ALL '.join(selects)}) WHERE id IS NOT NULL "
            "ORDER BY TRY_CAST(id AS BIGINT), id)",
            label="Numbering the nodes",
        )
        places = " or ".join(dict.fromkeys(str(column) for _, column in ends))
        _check_not_rounded(db, name, places)
        twins = f"SELECT id[:-3] AS id FROM {name} WHERE regexp_full_match(id, '{_POINT_ZERO}')"
        for (id,) in db.rows(f"SELECT id FROM {name} SEMI JOIN ({twins}) USING (id) LIMIT 1"):
            raise ValueError(
                f"{places} has both the ids {id!r} and '{id}.0'; save ids as integers, or give a "
                "table of nodes if these are two"
            )
        return Nodes(name, _read_ids(db, name, count, ends))


def check_no_totals(table: Table, ids: NodeIds, ends: list[Tensor]) -> None:
    """Refuses a last row that is named like a spreadsheet's totals, unless an edge names it."""
    last = len(ids) - 1
    if re.fullmatch(_TOTAL, str(ids[last])) and all(int(end.max()) < last for end in ends):
        raise ValueError(
            f"{table.name}: the last row, {ids[last]!r}, has no edges and may hold totals; remove "
            "it, or move it up if it is a node"
        )


def _check_ids(table: Table, column: Column, name: str) -> None:
    _check_not_rounded(table.db, name, str(column))
    repeats = f"SELECT id, count(*) FROM {name} GROUP BY id HAVING count(*) > 1 ORDER BY min(node)"
    for id, times_found in table.db.rows(f"{repeats} LIMIT 1"):
        raise ValueError(
            f"{column} has the id {id!r} in {times_found:,} rows; keep one row for each node, or "
            "choose another column as id"
        )


def _check_not_rounded(db: Database, name: str, place: str) -> None:
    for (id,) in db.rows(f"SELECT id FROM {name} WHERE regexp_full_match(id, ?) LIMIT 1", _ROUNDED):
        raise ValueError(f"{place} has the id {id!r}, which was rounded; save ids as text")


def _read_ids(db: Database, name: str, count: int, origins: list[IdColumn]) -> NodeIds:
    """The ids: integers if each is written as Python would write it, and no column says text."""
    if all(table.separator or column.is_number for table, column in origins):
        other = f"SELECT 1 FROM {name} WHERE TRY_CAST(id AS BIGINT)::VARCHAR IS DISTINCT FROM id"
        if not db.rows(f"{other} LIMIT 1"):
            return NodeIds(_numbers(db, f"SELECT id::BIGINT FROM {name}"))

    def offsets() -> Iterator[np.ndarray]:
        done = 0
        for (sizes,) in itertools.chain([[np.zeros(1, np.int64)]], lengths):
            yield (ends := done + sizes.cumsum())
            done = ends[-1]

    lengths = db.chunks(f"SELECT strlen(id) FROM {name}", 1)
    starts = db.sink.collect(offsets(), np.dtype(np.int64), (count + 1,))
    chunks = db.chunks(f"SELECT id FROM {name}", 8, "Keeping the ids", count)
    texts = (np.frombuffer("".join(ids).encode(), np.uint8) for (ids,) in chunks)
    text = db.sink.collect(texts, np.dtype(np.uint8), (int(starts[-1]),))
    return NodeIds(from_numpy(text), from_numpy(starts))


def _numbers(db: Database, query: str, dtype: type = np.int64) -> Tensor:
    """A query's one column."""
    return from_numpy(db.sink.spool((part for (part,) in db.chunks(query, 1)), np.dtype(dtype)))
