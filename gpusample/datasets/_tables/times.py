"""Dates and numbers as int64 times."""

from gpusample.datasets._tables import values
from gpusample.datasets._tables.database import literal
from gpusample.datasets._tables.table import Column, Table
from gpusample.datasets._tables.values import Kind

_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_SURE = ("%d.%m.%Y", "%Y.%m.%d", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y")
_DAY_FIRST, _MONTH_FIRST = ("%d/%m/%Y", "%d-%m-%Y"), ("%m/%d/%Y", "%m-%d-%Y")
_MEND = "write dates like 2024-01-31"


def time_of(
    table: Table, chosen: Column | None, search: bool, has_ids: str, key: str
) -> str | None:
    """SQL for a table's times: from `chosen`, or with `search` from its first column of dates.

    `has_ids` is SQL for the rows that count, and `key` the attribute that the times become.
    """
    if chosen is not None:
        sql, how = seconds(table, chosen, has_ids)
        table.fates[chosen] = f"{key} ({how})"
        return sql
    for column in table.columns if search else ():
        if column not in table.fates and values.kind_of(table, column) is Kind.DATE:
            try:
                return time_of(table, column, False, has_ids, key)
            except ValueError as fault:
                table.fates[column] = f"left out, since {fault}"
                table.warn(f"there is no {key}, since {fault}")
                break
    return None


def seconds(table: Table, column: Column, has_ids: str) -> tuple[str, str]:
    """SQL for a column as BIGINT, once all its values are known to fit; and what they count."""
    table.fill_sample([column])
    kind, how = values.kind_of(table, column), "seconds since 1970, UTC"
    if kind is Kind.NUMBER:
        exact = f"if(regexp_full_match({column.text}, '-?[0-9]+'), {column.text}, NULL)"
        number = values.number(column, values.decimal_mark(table, column))
        readings = [f"coalesce(TRY_CAST({exact} AS BIGINT), TRY_CAST(floor({number}) AS BIGINT))"]
        fraction, how = f"{number} % 1 <> 0", "the numbers as they are"
    else:
        stamps = [f"TRY_CAST({column.sql} AS TIMESTAMPTZ)"]
        if not column.is_date:
            stamps = [_stamp(column, order) for order in (_DAY_FIRST, _MONTH_FIRST)]
        readings = [f"TRY_CAST(floor(epoch({stamp}::TIMESTAMP)) AS BIGINT)" for stamp in stamps]
        fraction = f"epoch({stamps[0]}::TIMESTAMP) % 1 <> 0"

    ((*unread, differing, fractions),) = table.db.rows(
        "SELECT min(cell) FILTER (one IS NULL), min(cell) FILTER (other IS NULL), "
        "min(cell) FILTER (one <> other), bool_or(fraction) "
        f"FROM (SELECT coalesce({column.text}, '') AS cell, {readings[0]} AS one, "
        f"{readings[-1]} AS other, {fraction} AS fraction FROM {table.rows} WHERE {has_ids})",
        label=f"Checking the times of {table.name}",
    )
    if None not in unread:
        if "" in unread:
            raise ValueError(f"{column} has empty cells, and each row needs a time")
        if unread[0] != unread[1] and (
            cell := table.first(column.text, _neither(readings, has_ids))
        ):
            unread = [cell, cell]
        if unread[0] != unread[1]:
            raise ValueError(f"{column} has both {unread[0]!r} and {unread[1]!r}; {_MEND}")
        raise ValueError(f"{column} has {unread[0]!r}, which is no time that can be read; {_MEND}")
    if unread == [None, None] and differing:
        raise ValueError(f"{column} has {differing!r}, whose day or month may be first; {_MEND}")
    return readings[0 if unread[0] is None else -1], how + (", rounded down" if fractions else "")


def _neither(readings: list[str], has_ids: str) -> str:
    return f"{has_ids} AND coalesce({', '.join(readings)}) IS NULL"


def _stamp(column: Column, order: tuple[str, ...]) -> str:
    """SQL for text as a timestamp. DuckDB would take the year 24 as it stands, so it is refused."""
    text = column.text
    forms = ", ".join(literal(day + clock) for day in (*order, *_SURE) for clock in _CLOCKS)
    iso = f"CASE WHEN regexp_matches({text}, '^[0-9]{{4}}[-/]') THEN {text} END"
    spelled = f"CASE WHEN regexp_matches({text}, '(^|[-/. ])[0-9]{{4}}( |[.]|$)') THEN {text} END"
    return (
        f"coalesce(TRY_CAST({iso} AS TIMESTAMPTZ)::TIMESTAMP, try_strptime({spelled}, [{forms}]))"
    )
