"""Turns a table's columns into features, labels, the split and times.

A loader compares the times of all types with one another, so their tables are read together.
"""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpusample.core import tuning
from gpusample.io.dataset import Id
from gpusample.io.tables import values
from gpusample.io.tables.database import MISSING, Column, OpenTable, counted
from gpusample.io.tables.values import Kind, Seconds
from gpusample.io.task import HELD_OUT_WORDS, SPELLINGS, WORDS

_MOST_CATEGORIES = 1000
_ROW_NUMBERS = re.compile(r"(__index_level_\d+__|Unnamed: \d+)?")  # pandas' index, as it is saved
_NUMERIC = (Kind.NUMBER, Kind.TRUTH, Kind.LIST)
_HINT = "fix it, or choose the other columns with features"
_MOST_CLASSES = 100_000
_SHOWN = 12
_NO_LABEL = ("nan", "NaN", "NaT", "<NA>", "#N/A", "null", "NULL", "?")  # as programs write it
_WHOLE = re.compile(r"(0|-?[1-9][0-9]*)([.,]0+)?")
_FRACTION = re.compile(r"-?[0-9]*[.,][0-9]+([eE][-+]?[0-9]+)?")
_PARTS = {word: part for part, words in WORDS.items() for word in words}
_FLAGS = {name: part for part, names in SPELLINGS.items() for name in names} | {
    f"is_{word}": part for word, part in _PARTS.items()
}
_HELD_OUT_FLAGS = [form.format(word) for word in HELD_OUT_WORDS for form in ("{}_mask", "is_{}")]
_SplitColumns = dict[
    Column, dict[str, str]
]  # for each column, SQL for each split part that it gives


@dataclass(frozen=True)
class _Feature:
    """The columns of `x` that one table column gives. Its SQL numbers categories from 1."""

    column: Column
    kind: Kind
    sql: str
    width: int = 1
    remark: str = ""

    def block(self, cells: np.ndarray) -> np.ndarray:
        """Convert a chunk of the column's cells to a 2-D array of numbers."""
        if self.kind is Kind.TEXT:
            return cells[:, None] == np.arange(1, self.width + 1)
        if self.kind is not Kind.LIST:
            return cells[:, None]
        if lengths := set(map(len, cells)) - {0, self.width}:
            raise ValueError(
                f"{self.column} has lists of {self.width} and of {min(lengths)} numbers; {_HINT}"
            )
        absent = np.full(self.width, np.nan)
        return np.stack([cell if len(cell) else absent for cell in cells])


def read_features(
    table: OpenTable, chosen: list[Column] | None, has_id: str, count: int
) -> np.ndarray | None:
    """Read `x` for the `count` rows that meet `has_id`, or return None if it has no columns.

    It comes from the `chosen` columns, or else from all numeric columns that have no other role.
    """
    rest = [column for column in table.columns if column not in table.column_roles]
    table.fill_sample(rest if chosen is None else chosen)
    if chosen is None:
        chosen = []
        for column in rest:
            kind = values.kind_of(table, column)
            if kind not in _NUMERIC:
                table.column_roles[column] = f"left out ({kind.value})"
            elif table.has_names and _ROW_NUMBERS.fullmatch(column.name):
                table.column_roles[column] = "left out (no name)"
            else:
                chosen.append(column)
    features = [_feature(table, column, has_id) for column in chosen]
    width = sum(feature.width for feature in features)
    if not width:
        return None

    starts = np.cumsum([0, *(feature.width for feature in features)])
    sums, known = np.zeros(width), np.zeros(width, np.int64)

    def chunks() -> Iterator[np.ndarray]:
        listed = ", ".join(f"{feature.sql} AS f{at}" for at, feature in enumerate(features))
        query = f"SELECT {listed} FROM {table.rows} WHERE {has_id}"
        for cells in table.db.chunks(query, width, f"Reading features of {table.name}", count):
            columns = np.empty((width, len(cells[0])), np.float32)
            with np.errstate(over="ignore"):
                for feature, start, column_cells in zip(features, starts, cells, strict=False):
                    columns[start : start + feature.width] = feature.block(column_cells).T
            faulty = np.isinf(columns).any(axis=1)
            if faulty.any():
                raise _not_finite_error(
                    table, features[starts.searchsorted(faulty.argmax(), "right") - 1], has_id
                )
            present = ~np.isnan(columns)
            sums[:] += columns.sum(axis=1, dtype=np.float64, where=present)
            known[:] += present.sum(axis=1)
            yield np.ascontiguousarray(columns.T)

    sink, dtype = table.db.sink, np.dtype(np.float32)
    sink.need(count * width * dtype.itemsize)
    x = sink.collect(chunks(), dtype, (count, width))
    for feature, start in zip(features, starts, strict=False):
        gaps = count - int(known[start : start + feature.width].min(initial=count))
        remarks = [feature.remark, f"the mean stands in for {gaps:,} missing" if gaps else ""]
        role = f"x ({', '.join(filter(None, remarks))})" if any(remarks) else "x"
        earlier = table.column_roles.get(feature.column)
        table.column_roles[feature.column] = f"{earlier} and {role}" if earlier else role
    if known.min() == count:
        return x
    means, step = (sums / known.clip(1)).astype(dtype), max(1, tuning.CHUNK_BYTES // 16 // width)
    blocks = (x[begin : begin + step] for begin in range(0, count, step))
    return sink.collect((np.where(np.isnan(rows), means, rows) for rows in blocks), dtype, x.shape)


def _feature(table: OpenTable, column: Column, has_id: str) -> _Feature:
    kind = values.kind_of(table, column)
    match kind:
        case Kind.NUMBER:
            mark = values.decimal_mark(table, column)
            remark = "decimal commas" if mark == "," else ""
            return _Feature(column, kind, values.number(column, mark), remark=remark)
        case Kind.TRUTH:
            return _Feature(column, kind, values.truth(column))
        case Kind.LIST:
            sql = values.numbers(column)
            width = int(str(table.first(f"len({sql})", f"{has_id} AND len({sql}) > 0") or 0))
            return _Feature(column, kind, sql, width, f"lists of {counted(width, 'number')}")
        case Kind.DATE:
            times, _, unit = values.seconds(table, column, has_id)
            return _Feature(column, kind, times.whole, remark=unit)
        case Kind.TEXT:
            return _categories(table, column, has_id)
    raise ValueError(f"{column} is {kind.value}, so it cannot be among the features")


def _categories(table: OpenTable, column: Column, has_id: str) -> _Feature:
    """Return the one-hot feature of a text column, with its values in alphabetical order."""
    name, text = table.db.new_name(), f"nullif({column.text}, '')"
    distinct = f"SELECT DISTINCT {text} AS v FROM {table.rows} WHERE {has_id} AND v IS NOT NULL"
    table.db.rows(
        f"CREATE TYPE {name} AS ENUM ({distinct} ORDER BY v LIMIT {_MOST_CATEGORIES + 1})"
    )
    ((width,),) = table.db.rows(f"SELECT len(enum_range(NULL::{name}))")
    if width > _MOST_CATEGORIES:
        raise ValueError(
            f"{column} is text with more than {_MOST_CATEGORIES:,} values, which are too many "
            "categories for features; leave it out, or turn it into a list of numbers"
        )
    sql = f"coalesce(enum_code({text}::{name})::INTEGER + 1, 0)"
    return _Feature(column, Kind.TEXT, sql, width, f"one-hot, {counted(width, 'value')}")


def _not_finite_error(table: OpenTable, feature: _Feature, has_id: str) -> ValueError:
    """Return the error for a feature with a value that is no number, or too large for float32."""
    cells = feature.sql if feature.kind is Kind.LIST else f"[{feature.sql}]"
    faulty = (
        f"len([v FOR v IN {cells} IF abs(v) > {np.finfo(np.float32).max} AND NOT isnan(v)]) > 0"
    )
    cell = str(table.first(feature.column.text, f"{has_id} AND {faulty}"))
    return ValueError(f"{feature.column} has {cell[:80]!r}, which is no finite number; {_HINT}")


def label_text(column: Column) -> str:
    """Return SQL for labels as text. `NA` and `None` may be classes, so they are kept."""
    return f"nullif(nfc_normalize({column.text}), '')"


def read_labels(
    table: OpenTable, column: Column, nodes: str, count: int
) -> tuple[np.ndarray, list[Id]]:
    """Return `y` and its class names, from the column `label` of the numbered table `nodes`."""
    db = table.db
    query = f"SELECT DISTINCT label FROM {nodes} WHERE label IS NOT NULL LIMIT {_MOST_CLASSES + 1}"
    texts = sorted(text for (text,) in db.rows(query))
    if len(texts) > _MOST_CLASSES:
        raise ValueError(f"{column} has over {_MOST_CLASSES:,} values, too many to be classes")
    class_of = _classes_by_text(table, column, texts)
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

    shown = ", ".join(map(repr, names[:_SHOWN])) + (", ..." if len(names) > _SHOWN else "")
    table.column_roles[column] = (
        f"y ({len(names):,} classes: {shown}; {int((y < 0).sum()):,} missing)"
    )
    return y, names


def _classes_by_text(table: OpenTable, column: Column, texts: list[str]) -> dict[str, Id]:
    """Return the class that each text stands for, leaving out texts that mean no label."""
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
        other = seen.setdefault(plain, text)
        if other != text:
            table.warn(f"{column} has both {other!r} and {text!r}, which are two classes")
        if text.lower() in MISSING:
            table.warn(f"{text!r} is a class of {column}; for no label, leave the cell empty")
    return {text: text for text in texts}


def split_of(table: OpenTable, features: list[Column], has_id: str) -> dict[str, str]:
    """Return an SQL condition for each part of the split, among the rows that meet `has_id`.

    The parts come from masks such as `train_mask` and from a column `split`. If those give no test
    nodes, columns that are plainly a split under other names count too, unless they are among the
    `features`.
    """
    free = [column for column in table.columns if column not in table.column_roles]
    split_columns: _SplitColumns = {}
    for column in free:
        name = column.name.lower()
        for part, spellings in SPELLINGS.items():
            if name in spellings and "mask" in name:
                split_columns[column] = {part: _mask(table, column, has_id)}
        if name == "split":
            used = _parts_used(table, column, has_id)
            if used or column not in features:
                split_columns[column] = _split_from_words(table, column, has_id, used)
    if "test" not in _parts_of(split_columns):
        others = [
            column for column in free if column not in features and column not in split_columns
        ]
        split_columns |= _flag_columns(table, others, has_id, _parts_of(split_columns))
        split_columns |= _other_word_columns(table, others, has_id)
    if "test" not in _parts_of(split_columns):
        _check_none_held_out([column for column in free if column not in features], split_columns)

    found: dict[str, tuple[Column, str]] = {}
    for column, parts in split_columns.items():
        table.column_roles[column] = (
            ", ".join(f"{part}_idx" for part in parts) or "left out (empty)"
        )
        for part, sql in parts.items():
            first, earlier = found.setdefault(part, (column, sql))
            differs = f"{has_id} AND coalesce({sql}, false) <> coalesce({earlier}, false)"
            if first != column and table.first("true", differs):
                raise ValueError(f"{first} and {column} select different {part} nodes; keep one")
    return {part: sql for part, (_, sql) in found.items()}


def _parts_of(split_columns: _SplitColumns) -> set[str]:
    return {part for parts in split_columns.values() for part in parts}


def _check_none_held_out(columns: list[Column], split_columns: _SplitColumns) -> None:
    """Raise for a column such as `holdout_mask`, which could mean validation or test nodes."""
    for column in columns:
        name = column.name.lower()
        if name in _HELD_OUT_FLAGS and (split_columns or name.endswith("_mask")):
            raise ValueError(
                f"{column} looks like a part of the split, but not which; call it val_mask or "
                "test_mask. If it is none, name it among the features or remove it"
            )


def _mask(table: OpenTable, column: Column, has_id: str) -> str:
    """Check that a column holds only true and false, and return SQL for its true rows."""
    cell = _first_non_boolean(table, column, has_id)
    if cell is not None:
        raise ValueError(f"{column} has {cell!r}; a mask holds true and false, or 1 and 0")
    return f"{values.truth(column)} = 1"


def _first_non_boolean(table: OpenTable, column: Column, has_id: str) -> object:
    """Return the first cell that is neither true, false nor missing, or None."""
    return table.first(column.text, f"{has_id} AND {values.truth(column)} = {values.BAD}")


def _parts_used(table: OpenTable, column: Column, has_id: str) -> list[str]:
    """Return the parts of the split that a column's cells name."""
    word = f"lower({column.text})"
    query = f"SELECT DISTINCT {word} FROM {table.rows} WHERE {has_id} AND {word} IN {(*_PARTS,)}"
    used = {_PARTS[found] for (found,) in table.db.rows(query)}
    return [part for part in WORDS if part in used]


def _split_from_words(
    table: OpenTable, column: Column, has_id: str, parts: list[str]
) -> dict[str, str]:
    """Check that a column's cells name parts of the split, and return SQL for each of `parts`."""
    word = f"lower({column.text})"
    unknown = f"{has_id} AND NOT {column.is_missing} AND {word} NOT IN {(*_PARTS,)}"
    cell = table.first(column.text, unknown)
    if cell is not None:
        raise ValueError(
            f"{column} has {cell!r}, which is no part of a split; write train, val or test, or "
            "nothing for a node in none of them. If the column is no split, name it among the "
            "features or remove it"
        )
    return {part: f"{word} IN {WORDS[part]}" for part in parts}


def _flag_columns(
    table: OpenTable, columns: list[Column], has_id: str, known: set[str]
) -> _SplitColumns:
    """Find bool columns such as `train` and `is_test`, for split parts that are not `known`."""
    named = {c: _FLAGS[c.name.lower()] for c in columns if c.name.lower() in _FLAGS}
    flags = {
        column: part
        for column, part in named.items()
        if part not in known and _first_non_boolean(table, column, has_id) is None
    }
    parts = known | set(flags.values())
    # A lone column `train` may be about railways.
    is_plain = len(parts) > 1 or any("_" in column.name for column in flags)
    if "train" in parts and is_plain:
        return {column: {part: f"{values.truth(column)} = 1"} for column, part in flags.items()}
    return {}


def _other_word_columns(table: OpenTable, columns: list[Column], has_id: str) -> _SplitColumns:
    """Find columns of any name whose cells mostly name two or three parts of the split."""
    split_columns = {}
    for column in columns:
        sample = [word.lower() for word in table.sample.get(column, [])]
        unclear = [word for word in sample if word in HELD_OUT_WORDS]
        if 2 * (sum(word in _PARTS for word in sample) + len(unclear)) > len(sample):
            used = _parts_used(table, column, has_id)
            if ("train" in used and unclear) or len(used) > 1:
                split_columns[column] = _split_from_words(table, column, has_id, used)
    return split_columns


class Candidates(NamedTuple):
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
    tables: Mapping[OpenTable, Candidates], choice: object, key: str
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
    table.column_roles[column] = f"{key} ({unit})"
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
