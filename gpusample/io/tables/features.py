"""Reads columns as numbers, by their conversions: the nodes' features, and the edges' columns."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from gpusample.core import tuning
from gpusample.io.reverses import is_time_name
from gpusample.io.tables import values
from gpusample.io.tables.conversions import (
    CATEGORICAL,
    Conversion,
    Plan,
    categories_of,
    category_text,
    plan_chosen,
    plan_defaults,
    with_categories,
)
from gpusample.io.tables.database import Column, OpenTable, counted
from gpusample.io.tables.values import Kind

Picks = list[tuple[Column, Conversion | None]]  # chosen columns, with any earlier conversions
_HINT = "fix it, or leave the column out by choosing the others"
_LISTED_FROM = 16  # columns that are read alike. DuckDB takes milliseconds to plan each expression.

_MOST_TYPES = 100_000
_MOST_EDGE_CATEGORIES = 8  # of a column that nobody chose; each takes 4 bytes for every edge


@dataclass(frozen=True)
class TableRows:
    """The `count` rows of a table that meet the SQL `condition`, less the `dropped` among those."""

    table: OpenTable
    condition: str
    count: int
    dropped: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # sorted

    def chunks(self, expressions: list[str], width: int, role: str) -> Iterator[list[np.ndarray]]:
        """Yield the values of SQL expressions in these rows, in order."""
        table, done = self.table, 0
        listed = ", ".join(f"{sql} AS f{at}" for at, sql in enumerate(expressions))
        query = f"SELECT {listed} FROM {table.rows} WHERE {self.condition}"
        total = self.count + len(self.dropped)
        for cells in table.db.chunks(query, width, f"Reading {role} of {table.name}", total):
            end = done + len(cells[0])
            gone = self.dropped[slice(*self.dropped.searchsorted([done, end]))] - done
            if len(gone) < end - done:
                yield [np.delete(column, gone) for column in cells] if len(gone) else cells
            done = end


def plan_of(rows: TableRows, picks: Picks) -> Plan:
    """Return the conversions of chosen columns, which an earlier table may have settled."""
    unsettled = [column for column, given in picks if not given]
    found = dict(plan_chosen(rows.table, unsettled, rows.condition))
    return [(column, given or found[column]) for column, given in picks]


def read_features(rows: TableRows, plan: Plan, role: str) -> dict[str, np.ndarray]:
    """Return the attribute `role` in float32, unless it has no columns.

    The table records the conversions with their means. One that has means already keeps them.
    """
    table, count = rows.table, rows.count
    starts = np.cumsum([0, *(conversion.width for _, conversion in plan)])
    width = int(starts[-1])
    if not width:
        return {}
    table.fill_sample([column for column, _ in plan])
    groups = _groups(rows, plan)
    sums, known = np.zeros(width), np.zeros(width, np.int64)

    def chunks() -> Iterator[np.ndarray]:
        for cells in rows.chunks([sql for sql, _ in groups], width, role):
            columns = np.empty((width, len(cells[0])), np.float32)
            for (_, members), own in zip(groups, cells, strict=True):
                with np.errstate(over="ignore"):
                    if len(members) > 1:
                        columns[starts[members]] = np.stack(list(own)).T
                    else:
                        (at,) = members
                        columns[starts[at] : starts[at + 1]] = _block(table, *plan[at], own).T
            faulty = np.isinf(columns).any(axis=1)
            if faulty.any():
                raise _not_finite(rows, *plan[starts.searchsorted(faulty.argmax(), "right") - 1])
            present = ~np.isnan(columns)
            sums[:] += columns.sum(axis=1, dtype=np.float64, where=present)
            known[:] += present.sum(axis=1)
            yield np.ascontiguousarray(columns.T)

    sink, dtype = table.db.sink, np.dtype(np.float32)
    sink.need(count * width * dtype.itemsize)
    x = sink.collect(chunks(), dtype, (count, width))
    means, conversions = (sums / known.clip(1)).astype(dtype), []
    for (column, own), (start, end) in zip(plan, itertools.pairwise(starts), strict=True):
        gaps = count - int(known[start:end].min(initial=count))
        if own.means:
            means[start:end] = own.means
        elif own.kind not in CATEGORICAL:
            own = replace(own, means=tuple(means[start:end].tolist()))
        conversions.append(own)
        if own.kind is Kind.EMPTY:
            continue
        remarks = _remark(table, column, own), gaps and f"the mean stands in for {gaps:,} missing"
        _record(table, column, role, ", ".join(map(str, filter(None, remarks))))
    if known.min() < count:
        step = max(1, tuning.CHUNK_BYTES // 16 // width)
        blocks = (x[begin : begin + step] for begin in range(0, count, step))
        x = sink.collect((np.where(np.isnan(own), means, own) for own in blocks), dtype, x.shape)
    table.conversions[role] = conversions
    return {role: x}


def read_numbers(rows: TableRows, column: Column, role: str) -> np.ndarray:
    """Return one column in float32, with NaN where it is empty."""
    conversion = Conversion(column.position, Kind.NUMBER)

    def chunks() -> Iterator[np.ndarray]:
        for (cells,) in rows.chunks([_sql(rows, column, conversion, column)], 1, role):
            if (np.abs(cells) > np.finfo(np.float32).max).any():
                raise _not_finite(rows, column, conversion)
            yield cells

    _record(rows.table, column, role, "")
    return rows.table.db.sink.collect(chunks(), np.dtype(np.float32), (rows.count,))


def read_codes(rows: TableRows, column: Column, conversion: Conversion, role: str) -> np.ndarray:
    """Return the number of each row's category, or -1 for an empty cell or an unknown one."""
    chunks = rows.chunks([category_text(column.text)], 1, role)
    codes = (_codes(rows.table, column, conversion, cells) for (cells,) in chunks)
    shown = ", ".join(f"{at} is {text!r}" for at, text in enumerate(conversion.categories[:12]))
    _record(rows.table, column, role, shown + (", ..." if conversion.width > 12 else ""))
    return rows.table.db.sink.collect(codes, np.dtype(np.int64), (rows.count,))


def _record(table: OpenTable, column: Column, role: str, remark: str) -> None:
    role, earlier = f"{role} ({remark})" if remark else role, table.column_roles.get(column, "left")
    table.column_roles[column] = role if earlier.startswith("left") else f"{earlier} and {role}"


def _remark(table: OpenTable, column: Column, conversion: Conversion) -> str:
    if conversion.kind is Kind.NUMBER:
        return "decimal commas" if values.decimal_mark(table, column) == "," else ""
    return {
        Kind.LIST: f"lists of {counted(conversion.width, 'number')}",
        Kind.DATE: "seconds since 1970, UTC",
        Kind.TEXT: f"one-hot, {counted(conversion.width, 'value')}",
        Kind.TAGS: counted(conversion.width, "tag"),
    }.get(conversion.kind, "")


def _groups(rows: TableRows, plan: Plan) -> list[tuple[str, list[int]]]:
    """Return SQL expressions, each with the places in `plan` that it reads: one, or a list."""
    alike: dict[object, list[int]] = {}
    for at, (column, conversion) in enumerate(plan):
        key: object = at
        if conversion.kind in (Kind.NUMBER, Kind.TRUTH):
            is_truth = values.kind_of(rows.table, column) is Kind.TRUTH
            key = column.type, is_truth, values.decimal_mark(rows.table, column)
        alike.setdefault(key, []).append(at)
    groups = []
    for members in alike.values():
        if len(members) < _LISTED_FROM:
            groups += [(_sql(rows, *plan[at], plan[at][0]), [at]) for at in members]
            continue
        column, conversion = plan[members[0]]
        cell = replace(column, position=len(rows.table.columns))
        cells = ", ".join(plan[at][0].sql for at in members)
        sql = _sql(rows, column, conversion, cell)
        groups.append((f"[{sql} FOR {cell.sql} IN [{cells}]]", members))
    return groups


def _sql(rows: TableRows, column: Column, conversion: Conversion, cell: Column) -> str:
    """Return SQL that converts `cell`, which is `column` or stands for each of a list like it."""
    table, kind = rows.table, values.kind_of(rows.table, column)
    if conversion.kind is Kind.EMPTY:
        return "0"
    if conversion.kind is Kind.TEXT:
        return category_text(column.text)
    if conversion.kind is Kind.TAGS:
        return categories_of(column, conversion)
    if conversion.kind is Kind.DATE:
        return values.seconds(table, column, rows.condition)[0].whole
    if not column.is_text and (kind is Kind.LIST) != (conversion.kind is Kind.LIST):
        raise ValueError(f"{column} holds {kind.value}, and not {conversion.kind.value}")
    if conversion.kind is Kind.LIST:
        return values.numbers(cell)
    if kind is Kind.TRUTH:
        return values.truth(cell)
    return values.number(cell, values.decimal_mark(table, column))


def _block(table: OpenTable, column: Column, own: Conversion, cells: np.ndarray) -> np.ndarray:
    """Convert a chunk of a column's cells to a 2-D array of numbers."""
    if own.kind in CATEGORICAL:
        places, block = np.arange(len(cells)), np.zeros((len(cells), own.width), bool)
        if own.kind is Kind.TAGS:
            places, cells = places.repeat(list(map(len, cells))), np.concatenate(list(cells))
        codes = _codes(table, column, own, cells)
        block[places[codes >= 0], codes[codes >= 0]] = True
        return block
    if own.kind is not Kind.LIST:
        return cells[:, None]
    if lengths := set(map(len, cells)) - {0, own.width}:
        raise ValueError(
            f"{column} has lists of {own.width} and of {min(lengths)} numbers; {_HINT}"
        )
    absent = np.full(own.width, np.nan)
    return np.stack([cell if len(cell) else absent for cell in cells])


def _codes(table: OpenTable, column: Column, own: Conversion, cells: np.ndarray) -> np.ndarray:
    """Return each cell's place among the categories or -1, and count the cells that have none."""
    import pandas

    codes = pandas.Index(own.categories, dtype=object).get_indexer(cells.astype(object))
    unknown = cells[(codes < 0) & pandas.notna(cells)]
    if len(unknown):
        count, example = table.unknown.get(column, (0, unknown[0]))
        table.unknown[column] = count + len(unknown), example
    return codes


def _not_finite(rows: TableRows, column: Column, conversion: Conversion) -> ValueError:
    """Return the error for a column with a value that is no number, or too large for float32."""
    sql, largest = _sql(rows, column, conversion, column), np.finfo(np.float32).max
    cells = sql if conversion.kind is Kind.LIST else f"[{sql}]"
    faulty = f"len([v FOR v IN {cells} IF abs(v) > {largest} AND NOT isnan(v)]) > 0"
    cell = str(rows.table.first(column.text, f"{rows.condition} AND {faulty}"))
    return ValueError(f"{column} has {cell[:80]!r}, which is no finite number; {_HINT}")


@dataclass(frozen=True)
class EdgeColumns:
    """The roles of an edge table's columns. Each of the lists but `features` has one at most."""

    source: Column
    target: Column
    weight: Picks
    features: Picks | None
    label: Picks
    type: Picks


def read_edge_columns(rows: TableRows, columns: EdgeColumns, useful: bool) -> dict[str, np.ndarray]:
    """Return the edges' attributes, and record their conversions in the table.

    With `useful`, a column called `weight` is the weight, and the others are features by default.
    """
    table, found = rows.table, {}
    for column, _ in columns.label:
        table.fill_sample([column])
        if values.kind_of(table, column) in (Kind.NUMBER, Kind.TRUTH):
            found["edge_label"] = read_numbers(rows, column, "edge_label")
        else:
            found["edge_label"] = read_codes(
                rows, column, _as_categories(rows, column), "edge_label"
            )
    for column, given in columns.type:
        conversion = given or _as_categories(rows, column)
        found["edge_type"] = read_codes(rows, column, conversion, "edge_type")
        table.conversions["edge_type"] = [conversion]
        if not given and found["edge_type"].min() < 0:
            raise ValueError(f"{column} has empty cells, and each edge needs a type")
    for column, given in columns.weight:
        found |= _read_weight(rows, column, given)
    if columns.features is not None:
        found |= read_features(rows, plan_of(rows, columns.features), "edge_attr")
    elif useful:
        found |= _read_unchosen(rows, has_weight=bool(columns.weight))
    return found


def _read_weight(
    rows: TableRows, column: Column, given: Conversion | None
) -> dict[str, np.ndarray]:
    rows.table.fill_sample([column])
    kind = values.kind_of(rows.table, column)
    if not given and kind not in (Kind.NUMBER, Kind.TRUTH):
        raise ValueError(f"{column} is {kind.value}, and a weight must be a number")
    conversion = given or Conversion(rows.table.choice_of(column), Kind.NUMBER)
    found = read_features(rows, [(column, conversion)], "edge_weight")
    return {key: array[:, 0] for key, array in found.items()}


def _read_unchosen(rows: TableRows, has_weight: bool) -> dict[str, np.ndarray]:
    """Read the columns that have no role yet. Nobody chose them, so a fault in them is no error."""
    found: dict[str, np.ndarray] = {}
    table = rows.table
    free = [c for c in table.columns if c not in table.column_roles and not is_time_name(c.name)]
    try:
        for column in [] if has_weight else table.named("weight")[:1]:
            if column in free and values.kind_of(table, column) is Kind.NUMBER:
                found |= _read_weight(rows, column, None)
                free.remove(column)
        plan = plan_defaults(table, free, rows.condition, _MOST_EDGE_CATEGORIES)
        plan = [(column, own) for column, own in plan if own.kind is not Kind.EMPTY]
        found |= read_features(rows, plan, "edge_attr")
    except ValueError as error:
        table.warn(f"the edges have no features, since {error}")
    return found


def _as_categories(rows: TableRows, column: Column) -> Conversion:
    """Return the conversion that numbers a column's values in sorted order."""
    plan = [(column, Conversion(rows.table.choice_of(column), Kind.TEXT))]
    ((_, conversion),) = with_categories(rows.table, plan, rows.condition, _MOST_TYPES)
    if all(text.removeprefix("-").isdecimal() for text in conversion.categories):
        return replace(conversion, categories=tuple(sorted(conversion.categories, key=int)))
    return conversion
