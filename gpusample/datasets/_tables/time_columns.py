"""Which columns become `time` or `edge_time`, and whether that is int64 or float64.

A loader compares the times of all types with one another, so their tables are settled together.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpusample.datasets._tables import values
from gpusample.datasets._tables.table import Column, Table
from gpusample.datasets._tables.times import Seconds, seconds
from gpusample.datasets._tables.values import Kind


class Candidates(NamedTuple):
    """Where a table's times may come from."""

    chosen: Column | None
    free: list[Column]  # those that are neither ids nor labels
    has_ids: str  # SQL for the rows that count


class Times(NamedTuple):
    """SQL for a table's times, and their type."""

    sql: str
    dtype: np.dtype


@dataclass(frozen=True)
class _Found:
    table: Table
    column: Column
    has_ids: str
    seconds: Seconds
    has_fractions: bool


def settle_times(
    tables: Mapping[Table, Candidates], choice: object, key: str
) -> dict[Table, Times]:
    """The times of those tables that have some, for the attribute `key`.

    `choice` is the user's `time`. Without one, each table's first column of dates is read.
    """
    found: list[_Found] = []
    unread: dict[Table, tuple[Column, str]] = {}
    for table, (chosen, free, has_ids) in tables.items():
        with table.db.naming(table.name):
            if chosen is not None:
                found.append(_read(table, chosen, has_ids, key))
                continue
            dates = (column for column in free if values.kind_of(table, column) is Kind.DATE)
            if isinstance(choice, Mapping) or (column := next(dates, None)) is None:
                continue
            if choice is not None:
                unread[table] = column, f"{column} has dates, which time does not name"
                continue
            try:
                found.append(_read(table, column, has_ids, key))
            except ValueError as error:
                unread[table] = column, str(error)

    for table, (column, fault) in unread.items():
        if found:
            raise ValueError(
                f"{table.name}: {fault}. With no {key} beside that of {found[0].table.name}, its "
                "rows would be seen at all times; mend that, or give time as a dict by type"
            )
        if choice is None:
            table.fates[column] = f"left out, since {fault}"
            table.warn(f"there is no {key}, since {fault}")
    if not any(own.has_fractions for own in found):
        return {own.table: Times(own.seconds.whole, np.dtype(np.int64)) for own in found}
    _check_distinct(found)
    return {own.table: Times(own.seconds.floating, np.dtype(np.float64)) for own in found}


def _read(table: Table, column: Column, has_ids: str, key: str) -> _Found:
    forms, has_fractions, unit = seconds(table, column, has_ids)
    table.fates[column] = f"{key} ({unit})"
    return _Found(table, column, has_ids, forms, has_fractions)


def _check_distinct(found: list[_Found]) -> None:
    """Refuses two times that float64 would make one. Rounding never swaps two."""
    cells = " UNION ALL ".join(
        f"SELECT {own.seconds.floating} AS rounded, {own.seconds.exact} AS exact, "
        f"{own.column.text} AS cell FROM {own.table.rows} WHERE {own.has_ids}"
        for own in found
    )
    db = found[0].table.db
    with db.naming(" and ".join(own.table.name for own in found)):
        merged = db.rows(
            f"SELECT rounded FROM ({cells}) GROUP BY rounded HAVING min(exact) <> max(exact) "
            "ORDER BY rounded LIMIT 1",
            label="Comparing the times",
        )
        for (rounded,) in merged:
            query = f"SELECT arg_min(cell, exact), arg_max(cell, exact) FROM ({cells})"
            ((early, late),) = db.rows(f"{query} WHERE rounded = ?", rounded)
            places = " or ".join(dict.fromkeys(str(own.column) for own in found))
            raise ValueError(
                f"{places} has the times {early!r} and {late!r}, which would become one, since "
                "times with fractions are float64; round them, or give all times as whole numbers "
                "of a smaller unit, such as nanoseconds"
            )
