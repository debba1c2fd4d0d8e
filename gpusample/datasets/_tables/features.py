"""The columns of a node table that become `x`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpusample.core import tuning
from gpusample.datasets._tables import times, values
from gpusample.datasets._tables.table import Column, Table, counted
from gpusample.datasets._tables.values import Kind

_MOST_CATEGORIES = 1000
_ROW_NUMBERS = re.compile(r"(__index_level_\d+__|Unnamed: \d+)?")  # pandas' index, as it is saved
_NUMERIC = (Kind.NUMBER, Kind.TRUTH, Kind.LIST)
_MEND = "mend it, or choose the other columns with features"


@dataclass(frozen=True)
class _Feature:
    """One column's share of `x`. A category comes as its number, from 1."""

    column: Column
    kind: Kind
    sql: str
    width: int = 1
    remark: str = ""

    def block(self, cells: np.ndarray) -> np.ndarray:
        """Some rows of it, as numbers."""
        if self.kind is Kind.TEXT:
            return cells[:, None] == np.arange(1, self.width + 1)
        if self.kind is not Kind.LIST:
            return cells[:, None]
        if lengths := set(map(len, cells)) - {0, self.width}:
            raise ValueError(
                f"{self.column} has lists of {self.width} and of {min(lengths)} numbers; {_MEND}"
            )
        absent = np.full(self.width, np.nan)
        return np.stack([cell if len(cell) else absent for cell in cells])


def read_features(
    table: Table, chosen: list[Column] | None, has_id: str, count: int
) -> np.ndarray | None:
    """`x` for the `count` rows that meet `has_id`, from `chosen` or else all that is numeric."""
    rest = [column for column in table.columns if column not in table.fates]
    table.fill_sample(rest if chosen is None else chosen)
    if chosen is None:
        chosen = []
        for column in rest:
            if (kind := values.kind_of(table, column)) not in _NUMERIC:
                table.fates[column] = f"left out ({kind.value})"
            elif table.has_names and _ROW_NUMBERS.fullmatch(column.name):
                table.fates[column] = "left out (no name)"
            else:
                chosen.append(column)
    features = [_feature(table, column, has_id) for column in chosen]
    if not (width := sum(feature.width for feature in features)):
        return None

    starts = np.cumsum([0, *(feature.width for feature in features)])
    sums, known = np.zeros(width), np.zeros(width, np.int64)

    def parts() -> Iterator[np.ndarray]:
        listed = ", ".join(f"{feature.sql} AS f{at}" for at, feature in enumerate(features))
        query = f"SELECT {listed} FROM {table.rows} WHERE {has_id}"
        for cells in table.db.chunks(query, width, f"Reading features of {table.name}", count):
            columns = np.empty((width, len(cells[0])), np.float32)
            with np.errstate(over="ignore"):
                for feature, start, own in zip(features, starts, cells, strict=False):
                    columns[start : start + feature.width] = feature.block(own).T
            if (faulty := np.isinf(columns).any(axis=1)).any():
                raise _fault(
                    table, features[starts.searchsorted(faulty.argmax(), "right") - 1], has_id
                )
            present = ~np.isnan(columns)
            sums[:] += columns.sum(axis=1, dtype=np.float64, where=present)
            known[:] += present.sum(axis=1)
            yield np.ascontiguousarray(columns.T)

    sink, dtype = table.db.sink, np.dtype(np.float32)
    sink.need(count * width * dtype.itemsize)
    x = sink.collect(parts(), dtype, (count, width))
    for feature, start in zip(features, starts, strict=False):
        gaps = count - int(known[start : start + feature.width].min(initial=count))
        remarks = [feature.remark, f"the mean stands in for {gaps:,} missing" if gaps else ""]
        fate = f"x ({', '.join(filter(None, remarks))})" if any(remarks) else "x"
        earlier = table.fates.get(feature.column)
        table.fates[feature.column] = f"{earlier} and {fate}" if earlier else fate
    if known.min() == count:
        return x
    means, step = (sums / known.clip(1)).astype(dtype), max(1, tuning.CHUNK_BYTES // 16 // width)
    blocks = (x[begin : begin + step] for begin in range(0, count, step))
    return sink.collect((np.where(np.isnan(rows), means, rows) for rows in blocks), dtype, x.shape)


def _feature(table: Table, column: Column, has_id: str) -> _Feature:
    match kind := values.kind_of(table, column):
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
            seconds, _, unit = times.seconds(table, column, has_id)
            return _Feature(column, kind, seconds.whole, remark=unit)
        case Kind.TEXT:
            return _categories(table, column, has_id)
    raise ValueError(f"{column} is {kind.value}, so it cannot be among the features")


def _categories(table: Table, column: Column, has_id: str) -> _Feature:
    """Text as a column of `x` for each value, in alphabetical order."""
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


def _fault(table: Table, feature: _Feature, has_id: str) -> ValueError:
    """The error for a feature with a value that is `BAD`, or too large for float32."""
    cells = feature.sql if feature.kind is Kind.LIST else f"[{feature.sql}]"
    faulty = (
        f"len([v FOR v IN {cells} IF abs(v) > {np.finfo(np.float32).max} AND NOT isnan(v)]) > 0"
    )
    cell = str(table.first(feature.column.text, f"{has_id} AND {faulty}"))
    return ValueError(f"{feature.column} has {cell[:80]!r}, which is no finite number; {_MEND}")
