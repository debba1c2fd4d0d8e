"""Reads the nodes' label, as classes or as the numbers of a regression."""

import re

import numpy as np

from gpusample.io.dataset import Id
from gpusample.io.tables import values
from gpusample.io.tables.conversions import warn_of_spellings
from gpusample.io.tables.database import MISSING, Column, OpenTable

TASKS = "classification", "regression"
_MOST_CLASSES = 100_000
_FEW_VALUES = 20  # whole numbers that have no more values than this are always classes
_SHOWN = 12
_NO_LABEL = ("nan", "NaN", "NaT", "<NA>", "#N/A", "null", "NULL", "?")  # as programs write it
_WHOLE = re.compile(r"(0|-?[1-9][0-9]*)([.,]0+)?")
_FRACTION = re.compile(r"-?[0-9]*[.,][0-9]+([eE][-+]?[0-9]+)?|-?[0-9]+[eE][-+][0-9]+")


def label_text(column: Column) -> str:
    """Return SQL for labels as text. `NA` and `None` may be classes, so they are kept."""
    return f"nullif(nfc_normalize({column.text}), '')"


def _listed(names: list[Id]) -> str:
    """Return the first few of `names`, as text for a table's summary."""
    return ", ".join(map(repr, names[:_SHOWN])) + (", ..." if len(names) > _SHOWN else "")


def read_labels(
    table: OpenTable, column: Column, nodes: str, count: int, task: str | None
) -> tuple[np.ndarray, list[Id] | None]:
    """Return `y` and its class names, from the column `label` of the numbered table `nodes`.

    A regression has no names.
    """
    db = table.db
    query = f"SELECT label, count(*) FROM {nodes} WHERE label IS NOT NULL GROUP BY label"
    rows_of = dict(sorted(db.rows(f"{query} LIMIT {_MOST_CLASSES + 1}")))
    present = {text: rows for text, rows in rows_of.items() if text.lower() not in MISSING}
    if not present:
        raise ValueError(f"{column} is empty, so it cannot be the label")
    if task == "regression" or (task is None and _is_quantity(table, column, present)):
        return _read_numbers(table, column, nodes, count), None
    if len(rows_of) > _MOST_CLASSES:
        raise ValueError(f"{column} has over {_MOST_CLASSES:,} values, too many to be classes")

    class_of = _classes_by_text(table, column, list(rows_of), list(present))
    names = sorted(set(class_of.values()))  # type: ignore[type-var]
    numbers = {name: number for number, name in enumerate(names)}
    classes = db.new_name()
    db.rows(
        f"CREATE TABLE {classes} AS SELECT unnest(?::VARCHAR[]) AS label, unnest(?::BIGINT[]) AS y",
        list(class_of),
        [numbers[name] for name in class_of.values()],
    )
    query = f"SELECT coalesce(y, -1) FROM {nodes} LEFT JOIN {classes} USING (label) ORDER BY node"
    chunks = (chunk for (chunk,) in db.chunks(query, 1, "Numbering the labels", count))
    y = db.sink.collect(chunks, np.dtype(np.int64), (count,))
    missing = int((y < 0).sum())
    summary = f"{len(names):,} classes: {_listed(names)}; {missing:,} missing"
    table.column_roles[column] = f"y ({summary})"
    if task is None and len(names) > _FEW_VALUES and isinstance(names[0], int):
        table.notes.append(f"If {column} is a quantity, give regression as the task.")
    return y, names


def _is_quantity(table: OpenTable, column: Column, rows_of: dict[str, int]) -> bool:
    """Return whether labels measure something, given the number of rows that have each."""
    others = [text for text in rows_of if not _WHOLE.fullmatch(text)]
    if others and all(map(_FRACTION.fullmatch, others)):
        return True
    distinct, rare = len(rows_of), sum(rows == 1 for rows in rows_of.values())
    if distinct <= _FEW_VALUES or values.kind_of(table, column) is not values.Kind.NUMBER:
        return False
    if 2 * distinct > sum(rows_of.values()) or distinct > _MOST_CLASSES:
        return True
    if others:
        return False
    # Classes are numbered from 0 or 1, or else are codes that lie far apart and are each in use.
    wholes = [int(re.split("[.,]", text)[0]) for text in rows_of]
    span = max(wholes) - min(wholes) + 1
    is_numbered = min(wholes) in (-1, 0, 1) and distinct >= 0.95 * span
    return not (is_numbered or (span > 5 * distinct and 10 * rare < distinct))


def _read_numbers(table: OpenTable, column: Column, nodes: str, count: int) -> np.ndarray:
    number = values.number(Column(0, "", "VARCHAR"), values.decimal_mark(table, column))
    cells = f"(SELECT c0, {number} AS y FROM (SELECT label AS c0 FROM {nodes}))"
    bad = table.db.rows(
        f"SELECT c0 FROM {cells} WHERE abs(y) > {np.finfo(np.float32).max} AND NOT isnan(y) LIMIT 1"
    )
    if bad:
        raise ValueError(
            f"{column} has {bad[0][0][:80]!r}, which is no finite number; fix it, or give "
            "classification as the task"
        )
    chunks = table.db.chunks(f"SELECT y FROM {cells}", 1, "Reading the labels", count)
    y = table.db.sink.collect((chunk for (chunk,) in chunks), np.dtype(np.float32), (count,))
    table.column_roles[column] = (
        f"y (numbers from {np.nanmin(y):g} to {np.nanmax(y):g}; {int(np.isnan(y).sum()):,} missing)"
    )
    if (y[~np.isnan(y)] % 1 == 0).all():
        table.notes.append(f"If {column} holds classes, give classification as the task.")
    return y


def _classes_by_text(
    table: OpenTable, column: Column, texts: list[str], present: list[str]
) -> dict[str, Id]:
    """Return the class that each text stands for, leaving out texts that mean no label."""
    wholes = [_WHOLE.fullmatch(text) for text in present]
    if all(wholes):
        return {match[0]: int(match[1]) for match in wholes if match}
    if {text.lower() for text in present} <= {"true", "false"}:  # as a typed column spells them
        return {text: text.lower() for text in present}
    texts = [text for text in texts if text not in _NO_LABEL]
    warn_of_spellings(table, column, texts, "classes")
    for text in texts:
        if text.lower() in MISSING:
            table.warn(f"{text!r} is a class of {column}; for no label, leave the cell empty")
    return {text: text for text in texts}
