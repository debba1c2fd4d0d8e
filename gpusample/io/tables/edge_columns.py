"""Reads the edges' other columns: their weight, features, label and type."""

from dataclasses import dataclass, replace

import numpy as np

from gpusample.io.reverses import is_time_name
from gpusample.io.tables import values
from gpusample.io.tables.conversions import Conversion, plan_defaults, with_categories
from gpusample.io.tables.database import Column
from gpusample.io.tables.features import (
    Picks,
    Rows,
    plan_of,
    read_codes,
    read_features,
    read_numbers,
)
from gpusample.io.tables.values import Kind

_MOST_TYPES = 100_000
_MOST_USEFUL = 8  # categories of a column that nobody chose; each takes 4 bytes for every edge


@dataclass(frozen=True)
class EdgeColumns:
    """The roles of an edge table's columns. Each of the lists but `features` has one at most."""

    source: Column
    target: Column
    weight: Picks
    features: Picks | None
    label: Picks
    type: Picks


def read_edge_columns(rows: Rows, columns: EdgeColumns, useful: bool) -> dict[str, np.ndarray]:
    """Return the edges' attributes, and record their conversions in the table.

    With `useful`, a column called `weight` is the weight, and the others are features by default.
    """
    table, found = rows.table, {}
    for column, _ in columns.label:
        table.fill_sample([column])
        if values.kind_of(table, column) in (Kind.NUMBER, Kind.TRUTH):
            found["edge_label"] = read_numbers(rows, column, "edge_label")
        else:
            found["edge_label"] = read_codes(rows, column, _codes(rows, column), "edge_label")
    for column, given in columns.type:
        conversion = given or _codes(rows, column)
        found["edge_type"] = read_codes(rows, column, conversion, "edge_type")
        table.conversions["edge_type"] = [conversion]
        if not given and found["edge_type"].min() < 0:
            raise ValueError(f"{column} has empty cells, and each edge needs a type")
    for column, given in columns.weight:
        found |= _weight(rows, column, given)
    if columns.features is not None:
        found |= read_features(rows, plan_of(rows, columns.features), "edge_attr")
    elif useful:
        found |= _useful(rows, has_weight=bool(columns.weight))
    return found


def _weight(rows: Rows, column: Column, given: Conversion | None) -> dict[str, np.ndarray]:
    rows.table.fill_sample([column])
    kind = values.kind_of(rows.table, column)
    if not given and kind not in (Kind.NUMBER, Kind.TRUTH):
        raise ValueError(f"{column} is {kind.value}, and a weight must be a number")
    conversion = given or Conversion(rows.table.choice_of(column), Kind.NUMBER)
    found = read_features(rows, [(column, conversion)], "edge_weight")
    return {key: array[:, 0] for key, array in found.items()}


def _useful(rows: Rows, has_weight: bool) -> dict[str, np.ndarray]:
    """Read the columns that have no role yet. Nobody chose them, so a fault in them is no error."""
    found: dict[str, np.ndarray] = {}
    table = rows.table
    free = [c for c in table.columns if c not in table.column_roles and not is_time_name(c.name)]
    try:
        for column in [] if has_weight else table.named("weight")[:1]:
            if column in free and values.kind_of(table, column) is Kind.NUMBER:
                found |= _weight(rows, column, None)
                free.remove(column)
        plan = plan_defaults(table, free, rows.condition, _MOST_USEFUL)
        plan = [(column, own) for column, own in plan if own.kind is not Kind.EMPTY]
        found |= read_features(rows, plan, "edge_attr")
    except ValueError as error:
        table.warn(f"the edges have no features, since {error}")
    return found


def _codes(rows: Rows, column: Column) -> Conversion:
    """Return the conversion that numbers a column's values in sorted order."""
    plan = [(column, Conversion(rows.table.choice_of(column), Kind.TEXT))]
    ((_, conversion),) = with_categories(rows.table, plan, rows.condition, _MOST_TYPES)
    if all(text.removeprefix("-").isdecimal() for text in conversion.categories):
        return replace(conversion, categories=tuple(sorted(conversion.categories, key=int)))
    return conversion
