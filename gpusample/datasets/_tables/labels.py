"""The column of a node table that becomes the labels."""

import re
import unicodedata

import numpy as np

from gpusample.datasets._ids import Id
from gpusample.datasets._tables.table import MISSING, Column, Table

_MOST_CLASSES = 100_000
_SHOWN = 12
_NO_LABEL = ("nan", "NaN", "NaT", "<NA>", "#N/A", "null", "NULL", "?")  # as programs write it
_WHOLE = re.compile(r"(0|-?[1-9][0-9]*)([.,]0+)?")
_FRACTION = re.compile(r"-?[0-9]*[.,][0-9]+([eE][-+]?[0-9]+)?")


def label_text(column: Column) -> str:
    """SQL for labels as text. `NA` and `None` may be classes, so they are not missing yet."""
    return f"nullif(nfc_normalize({column.text}), '')"


def read_labels(
    table: Table, column: Column, nodes: str, count: int
) -> tuple[np.ndarray, list[Id]]:
    """`y` and the names of its classes, from the `label` of the numbered table `nodes`."""
    db = table.db
    query = f"SELECT DISTINCT label FROM {nodes} WHERE label IS NOT NULL LIMIT {_MOST_CLASSES + 1}"
    texts = sorted(text for (text,) in db.rows(query))
    if len(texts) > _MOST_CLASSES:
        raise ValueError(f"{column} has over {_MOST_CLASSES:,} values, too many to be classes")
    meanings = _meanings(table, column, texts)
    names = sorted(set(meanings.values()))  # type: ignore[type-var]
    numbers = {name: number for number, name in enumerate(names)}
    classes = db.new_name()
    db.rows(
        f"CREATE TABLE {classes} AS SELECT unnest(?::VARCHAR[]) AS label, unnest(?::BIGINT[]) AS y",
        *(list(meanings), [numbers[name] for name in meanings.values()]),
    )
    query = f"SELECT coalesce(y, -1) FROM {nodes} LEFT JOIN {classes} USING (label) ORDER BY node"
    parts = (part for (part,) in db.chunks(query, 1, "Numbering the labels", count))
    y = db.sink.collect(parts, np.dtype(np.int64), (count,))

    shown = ", ".join(map(repr, names[:_SHOWN])) + (", ..." if len(names) > _SHOWN else "")
    table.fates[column] = f"y ({len(names):,} classes: {shown}; {int((y < 0).sum()):,} missing)"
    return y, names


def _meanings(table: Table, column: Column, texts: list[str]) -> dict[str, Id]:
    """The class that each text stands for, unless it is a missing one."""
    present = [text for text in texts if text.lower() not in MISSING]
    if not present:
        raise ValueError(f"{column} is empty, so it cannot be the label")
    wholes = [_WHOLE.fullmatch(text) for text in present]
    if all(wholes):
        return {match[0]: int(match[1]) for match in wholes if match}
    fractions = [text for text, whole in zip(present, wholes, strict=True) if not whole]
    if all(map(_FRACTION.fullmatch, fractions)) and (column.is_number or len(fractions) > 50):
        raise ValueError(f"{column} has numbers such as {fractions[0]}, and labels must be classes")
    texts = [text for text in texts if text not in _NO_LABEL]
    seen: dict[str, str] = {}
    for text in texts:
        plain = unicodedata.normalize("NFKC", text).casefold().rstrip(".")
        if (other := seen.setdefault(plain, text)) != text:
            table.warn(f"{column} has both {other!r} and {text!r}, which are two classes")
        if text.lower() in MISSING:
            table.warn(f"{text!r} is a class of {column}; for no label, leave the cell empty")
    return {text: text for text in texts}
