"""Reads columns of dates or numbers as times.

A loader compares the times of all types with one another, so their tables are read together.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpusample.io.tables import values
from gpusample.io.tables.database import Column, OpenTable
from gpusample.io.tables.values import Kind, Seconds


class TimeCandidates(NamedTuple):
    """The columns that a table's times may come from."""

    chosen: Column | None
    free: list[Column]  # the columns that are neither ids nor labels
    has_ids: str  # SQL for the rows that count


class Times(NamedTuple):
    """SQL for a table's times, and their type."""

    sql: str
    dtype: np.dtype


@dataclass(frozen=True)
class _TimeColumn:
    """A column that has been checked to hold times, with the SQL that reads them."""

    table: OpenTable
    column: Column
    has_ids: str
    seconds: Seconds
    has_fractions: bool


def read_time_columns(
    tables: Mapping[OpenTable, TimeCandidates], choice: object, key: str
) -> dict[OpenTable, Times]:
    """Return SQL for the attribute `key` of each table that has times, all in one dtype.

    `choice` is the user's `time`. Without one, each table's first column of dates is read.
    """
    found: list[_TimeColumn] = []
    unread: dict[OpenTable, tuple[Column, str]] = {}
    for table, (chosen, free, has_ids) in tables.items():
        with table.db.naming(table.name):
            if chosen is not None:
                found.append(_read_time_column(table, chosen, has_ids, key))
                continue
            dates = (column for column in free if values.kind_of(table, column) is Kind.DATE)
            column = None if isinstance(choice, Mapping) else next(dates, None)
            if column is None:
                continue
            if choice is not None:
                unread[table] = column, f"{column} has dates, which time does not name"
                continue
            try:
                found.append(_read_time_column(table, column, has_ids, key))
            except ValueError as error:
                unread[table] = column, str(error)

    for table, (column, problem) in unread.items():
        if found:
            raise ValueError(
                f"{table.name}: {problem}. With no {key} beside that of {found[0].table.name}, its "
                "rows would be seen at all times; fix that, or give time as a dict by type"
            )
        if choice is None:
            table.column_roles[column] = f"left out, since {problem}"
            table.warn(f"there is no {key}, since {problem}")
    if not any(times.has_fractions for times in found):
        return {times.table: Times(times.seconds.whole, np.dtype(np.int64)) for times in found}
    _check_distinct(found)
    return {times.table: Times(times.seconds.floating, np.dtype(np.float64)) for times in found}


def _read_time_column(table: OpenTable, column: Column, has_ids: str, key: str) -> _TimeColumn:
    forms, has_fractions, unit = values.seconds(table, column, has_ids)
    table.column_roles[column], table.time = f"{key} ({unit})", column
    return _TimeColumn(table, column, has_ids, forms, has_fractions)


def _check_distinct(found: list[_TimeColumn]) -> None:
    """Raise if float64 would round two different times to one. Rounding never swaps two."""
    cells = " UNION ALL ".join(
        f"SELECT {times.seconds.floating} AS rounded, {times.seconds.exact} AS exact, "
        f"{times.column.text} AS cell FROM {times.table.rows} WHERE {times.has_ids}"
        for times in found
    )
    db = found[0].table.db
    with db.naming(" and ".join(times.table.name for times in found)):
        merged = db.rows(
            f"SELECT rounded FROM ({cells}) GROUP BY rounded HAVING min(exact) <> max(exact) "
            "ORDER BY rounded LIMIT 1",
            label="Comparing the times",
        )
        if merged:
            ((rounded,),) = merged
            query = f"SELECT arg_min(cell, exact), arg_max(cell, exact) FROM ({cells})"
            ((early, late),) = db.rows(f"{query} WHERE rounded = ?", rounded)
            places = " or ".join(dict.fromkeys(str(times.column) for times in found))
            raise ValueError(
                f"{places} has the times {early!r} and {late!r}, which would become one, since "
                "times with fractions are float64; round them, or give all times as whole numbers "
                "of a smaller unit, such as nanoseconds"
            )
