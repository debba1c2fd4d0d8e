"""Turns the ids of a table of edges into nodes, by two joins."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from gpusample.datasets._sink import Bar
from gpusample.datasets._tables.nodes import Nodes
from gpusample.datasets._tables.table import Column, Table, counted
from gpusample.datasets._tables.time_columns import Times
from gpusample.memory.host import from_numpy

_UNKNOWN, _NO_ID = -1, -2  # in place of a node


@dataclass(frozen=True)
class EdgeColumns:
    """The roles of an edge table's columns."""

    source: Column
    target: Column


def read_edges(
    table: Table, columns: EdgeColumns, ends: tuple[Nodes, Nodes], time: Times | None
) -> dict[str, Tensor]:
    """`edge_index` and any `edge_time`, in the order of the rows."""
    db, keys = table.db, (table.key(columns.source), table.key(columns.target))
    table.fates |= {columns.source: "source", columns.target: "target"}
    joined = (
        f"(SELECT row_number() OVER () - 1 AS place, {keys[0]} AS source, {keys[1]} AS target, "
        f"{time.sql if time else 0} AS moment FROM {table.rows}) "
        f"LEFT JOIN {ends[0].table} AS s ON source = s.id "
        f"LEFT JOIN {ends[1].table} AS t ON target = t.id"
    )
    listed = [
        f"if(source IS NULL OR target IS NULL, {_NO_ID}, coalesce(s.node, {_UNKNOWN}))",
        f"coalesce(t.node, {_UNKNOWN})",
        *(["coalesce(moment, 0)"] if time else []),
    ]
    rows = no_id = 0
    dtype = np.dtype(np.int64 if time or db.sink.in_memory else np.int32)

    def parts(bar: Bar) -> Iterator[np.ndarray]:
        nonlocal rows, no_id
        query = f"SELECT place, {', '.join(listed)} FROM {joined}"
        for cells in db.ordered_chunks(query, len(listed) + 1):
            if time:  # float64 travels beside the nodes as its bits
                cells[2] = cells[2].astype(time.dtype, copy=False).view(np.int64)
            known, block = (cells[0] >= 0) & (cells[1] >= 0), np.stack(cells, 1, dtype=dtype)
            rows, no_id = rows + len(block), no_id + int((cells[0] == _NO_ID).sum())
            yield block if known.all() else block[known]
            bar.update(len(block))

    # Counting the rows of a text file would take one more pass.
    total = None if table.separator else db.rows(f"SELECT count(*) FROM {table.rows}")[0][0]
    with db.sink.bar(f"Reading {table.name}", total, " rows") as bar:
        found = db.sink.spool(parts(bar), dtype, len(listed))
    table.check_lines()
    if no_id:
        table.check_comments()
        table.notes.append(f"Left out {counted(no_id, 'row')} with no source or no target.")
    if unknown := rows - no_id - len(found):
        ((source_is_known, *ids),) = db.rows(
            f"SELECT s.node IS NOT NULL, source, target FROM {joined} WHERE source IS NOT NULL "
            "AND target IS NOT NULL AND (s.node IS NULL OR t.node IS NULL) ORDER BY place LIMIT 1"
        )
        end = int(source_is_known)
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
    return {key: own.contiguous() if db.sink.in_memory else own for key, own in attributes.items()}
