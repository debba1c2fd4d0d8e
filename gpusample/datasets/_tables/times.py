"""A column of dates or numbers as seconds."""

from dataclasses import dataclass

from gpusample.datasets._tables import values
from gpusample.datasets._tables.database import literal
from gpusample.datasets._tables.table import Column, Table
from gpusample.datasets._tables.values import Kind

_EXACT = "DECIMAL(38, 18)"
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_SURE = ("%d.%m.%Y", "%Y.%m.%d", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y")
_DAY_FIRST, _MONTH_FIRST = ("%d/%m/%Y", "%d-%m-%Y"), ("%m/%d/%Y", "%m-%d-%Y")
_MEND = "write dates like 2024-01-31"


@dataclass(frozen=True)
class Seconds:
    """SQL for the forms of a column's times."""

    whole: str  # BIGINT, rounded down. It is NULL where a cell is no time.
    has_fraction: str
    floating: str  # the nearest DOUBLE
    exact: str  # by which two times differ. It is NULL for a fraction that is a DOUBLE already.


def seconds(table: Table, column: Column, has_ids: str) -> tuple[Seconds, bool, str]:
    """A column's times, once all are known to fit; whether any has a fraction; and their unit.

    `has_ids` is SQL for the rows that count.
    """
    table.fill_sample([column])
    if values.kind_of(table, column) is Kind.NUMBER:
        forms, unit = [_numbers(table, column)], "the numbers as they are"
    else:
        forms, unit = _dates(column), "seconds since 1970, UTC"
    readings = [form.whole for form in forms]
    fraction = f"coalesce({', '.join(form.has_fraction for form in forms)})"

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
    return forms[0 if unread[0] is None else -1], bool(fractions), unit


def _numbers(table: Table, column: Column) -> Seconds:
    mark = values.decimal_mark(table, column)
    integer = (
        f"TRY_CAST(if(regexp_full_match({column.text}, '-?[0-9]+'), {column.text}, NULL) AS BIGINT)"
    )
    number = values.number(column, mark)
    if column.type in ("FLOAT", "DOUBLE"):
        exact = f"if({number} % 1 = 0, TRY_CAST({number} AS BIGINT), NULL)::{_EXACT}"
    else:
        exact = f"TRY_CAST({values.plain_digits(column, mark)} AS {_EXACT})"
    if column.type.startswith("DECIMAL"):  # whose own cast need not give the nearest DOUBLE
        number = f"{column.text}::DOUBLE"
    # DOUBLE holds every whole number of up to 15 digits, and is much faster than DECIMAL.
    is_short = f"length({column.text}) <= 15 OR {number} % 1 <> 0 OR NOT isfinite({number})"
    return Seconds(
        whole=f"coalesce({integer}, if({is_short}, TRY_CAST(floor({number}) AS BIGINT), "
        f"TRY_CAST(floor({exact}) AS BIGINT)))",
        has_fraction=f"CASE WHEN {integer} IS NOT NULL THEN false WHEN {is_short} "
        f"THEN {number} % 1 <> 0 ELSE {exact} % 1 <> 0 END",
        floating=number,
        exact=exact,
    )


def _dates(column: Column) -> list[Seconds]:
    """The one reading of a column of dates, or those of text with the day and the month first."""
    if column.is_date:
        stamps = [f"TRY_CAST({column.sql} AS TIMESTAMPTZ)::TIMESTAMP"]
    else:
        stamps = [_stamp(column, order) for order in (_DAY_FIRST, _MONTH_FIRST)]
    forms = []
    for stamp in stamps:
        micros, nanos = f"epoch_us({stamp})", "0"  # TIMESTAMP has nothing finer than microseconds
        if column.type.endswith("_NS"):
            micros, nanos = f"(epoch_ns({column.sql}) // 1000)", f"(epoch_ns({column.sql}) % 1000)"
        elif not column.is_date:
            digits = f"regexp_extract({column.text}, ':[0-9]+[.][0-9]{{6}}([0-9]+)', 1)"
            nanos = f"('0.' || {digits} || '0')::DOUBLE * 1000"
        exact = (
            f"({micros}::DECIMAL(20, 0) * 0.000001)::{_EXACT} + "
            f"(({nanos})::DECIMAL(12, 9) * 0.000000001)::{_EXACT}"
        )
        forms.append(
            Seconds(
                whole=f"TRY_CAST(floor(epoch({stamp})) AS BIGINT)",
                has_fraction=f"({micros} % 1000000 <> 0 OR {nanos} <> 0)",
                floating=f"if({nanos} = 0, {micros} / 1e6, ({exact})::VARCHAR::DOUBLE)",
                exact=exact,
            )
        )
    return forms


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
