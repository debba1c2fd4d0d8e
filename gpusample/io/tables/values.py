"""Finds what a column of text holds, and writes the SQL that reads it as numbers or seconds."""

import itertools
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from gpusample.io.tables.database import Column, OpenTable, literal

_GAPS = " '\u00a0\u202f\u2019"  # between thousands
_EXPONENT = "([eE][-+]?[0-9]+)?"
_PLAIN = re.compile(rf"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+){_EXPONENT}|(?i:inf|infinity))")
_PLAIN_CELLS = re.compile(r"(?:-?[0-9]++(?:\.[0-9]++)?+(?:\n|$))++")
# By decimal mark: the forms of a number beyond the plain ones, or in place of them.
_FORMS = {
    ".": rf"[-+]?[1-9][0-9]{{0,2}}([,{_GAPS}][0-9]{{3}})+(\.[0-9]+)?",
    ",": rf"[-+]?([0-9]+|[1-9][0-9]{{0,2}}([.{_GAPS}][0-9]{{3}})+)(,[0-9]+)?{_EXPONENT}",
}
_DECORATION = "$€£¥%()+-\u2212<>~ \u00a0"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3\d{4}|\d\d?/\d\d?/\d\d|\d\d([-.])\d\d\4\d\d"
    rf"|\d\d?[- ]{_MONTH}[- ]\d\d(\d\d)?|{_MONTH} \d\d?,? \d{{4}})(,?[ T]\d.*)?",
    re.IGNORECASE,
)
_LIST = re.compile(r"\[[-+.,\seEnaN0-9]*\]")
_TRUTHS = {"true": 1, "false": 0, "yes": 1, "no": 0}
_NAN, BAD = "'nan'::DOUBLE", "'inf'::DOUBLE"  # a missing value, and one that is no number
_EXACT = "DECIMAL(38, 18)"
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_UNAMBIGUOUS_DATES = (
    "%d.%m.%Y",
    "%Y.%m.%d",
    "%d %b %Y",
    "%d %B %Y",
    "%d-%b-%Y",
    "%b %d, %Y",
    "%B %d, %Y",
)
_DAY_FIRST, _MONTH_FIRST = ("%d/%m/%Y", "%d-%m-%Y"), ("%m/%d/%Y", "%m-%d-%Y")
_HINT = "write dates like 2024-01-31"


class Kind(Enum):
    """What a column holds. Each value is the word for it in messages."""

    EMPTY = "empty"
    NUMBER = "numbers"
    TRUTH = "true and false"
    LIST = "lists of numbers"
    DATE = "dates"
    TEXT = "text"
    TAGS = "tags"
    OTHER = "neither numbers nor text"


def looks_typed(text: str) -> bool:
    """Return whether a cell is a number, a date or a list, and so is unlikely to name a column."""
    return bool(_marks(text) or _DATE.fullmatch(text) or _LIST.fullmatch(text))


def kind_of(table: OpenTable, column: Column) -> Kind:
    """Return the kind of most of a column's values. Reading it fails on values of another kind."""
    if not column.is_text:
        element = Column(0, "", re.sub(r"\[\d*\]$", "", column.type))
        if element.is_number or element.type == "BOOLEAN":
            return Kind.NUMBER if element.type == column.type else Kind.LIST
        if element.is_text:
            return Kind.TAGS
        return Kind.DATE if column.is_date else Kind.OTHER
    values = table.sample[column]
    if not values:
        return Kind.EMPTY
    if column not in table.kinds:
        table.kinds[column] = _kind_of_texts(values)
    return table.kinds[column]


def _kind_of_texts(values: list[str]) -> Kind:
    """Return the first kind that over half of `values` have, or else `Kind.TEXT`."""
    if all(value.lower() in _TRUTHS for value in values):
        return Kind.TRUTH
    if _PLAIN_CELLS.fullmatch("\n".join(values)):  # the common case, at once
        return Kind.NUMBER
    tests: dict[Kind, Callable[[str], object]] = {
        Kind.NUMBER: _is_amount,
        Kind.DATE: _DATE.fullmatch,
        Kind.LIST: _LIST.fullmatch,
    }
    for kind, test in tests.items():
        passing = filter(test, values)
        if any(itertools.islice(passing, len(values) // 2, None)):  # stops at over half
            return kind
    return Kind.TEXT


def decimal_mark(table: OpenTable, column: Column) -> str:
    """Return a column's decimal mark. If its values allow both, the other columns decide."""
    if not column.is_text:
        return "."
    if mark := _unambiguous_mark(table.sample[column]):
        return mark
    doubtful = [value for value in table.sample[column] if re.search("[.,]", value)]
    if table.separator != ";" and not doubtful:
        return "."
    if table.decimal_marks is None:
        table.decimal_marks = {*filter(None, map(_unambiguous_mark, table.sample.values()))}
    if len(table.decimal_marks) == 1:
        return min(table.decimal_marks)
    for value in doubtful:
        if len(_marks(value)) == 2 and ("," in value or table.separator == ";"):
            raise ValueError(
                f"{column} has {value!r}, where the mark may be a decimal one or separate "
                "thousands; save the numbers with a decimal point and a comma between cells"
            )
    return "."


def number(column: Column, mark: str) -> str:
    """Return SQL for a column as DOUBLE: NaN for a missing cell, and `BAD` for a non-number."""
    if not column.is_text:
        return f"coalesce({column.sql}::DOUBLE, {_NAN})"
    cell = Column(0, "", column.type) if mark == "." else column
    text, digits = cell.text, _plain_digits(cell, mark)
    spelled = (
        f"CASE WHEN {cell.is_missing} THEN {_NAN} "
        f"WHEN regexp_full_match({text}, {literal(_FORMS[mark])}) THEN {digits}::DOUBLE "
        f"ELSE {BAD} END"
    )
    if mark == ",":
        return spelled
    # Outside a comprehension, DuckDB would trim all cells ahead, and not the few that need it.
    rest = f"[{spelled} FOR {cell.sql} IN [{column.sql}]][1]"
    return f"coalesce(TRY_CAST({column.sql} AS DOUBLE), {rest})"


def _plain_digits(column: Column, mark: str) -> str:
    """Return SQL for numbers as text with a decimal point, and no marks between thousands."""
    grouping = literal(f"[{',' if mark == '.' else '.'}{_GAPS}]")
    return f"replace(regexp_replace({column.text}, {grouping}, '', 'g'), ',', '.')"


def truth(column: Column) -> str:
    """Return SQL for true and false as 1 and 0: NaN for a missing cell, and `BAD` for any other."""
    words = {**_TRUTHS, "1": 1, "0": 0, "1.0": 1, "0.0": 0}
    cases = " ".join(f"WHEN {literal(word)} THEN {value}" for word, value in words.items())
    return f"CASE lower({column.text}) {cases} ELSE if({column.is_missing}, {_NAN}, {BAD}) END"


def numbers(column: Column) -> str:
    """Return SQL for a column of lists as DOUBLE[]. A missing list is empty."""
    if not column.is_text:
        return f"coalesce([coalesce(v, {_NAN}) FOR v IN {column.sql}::DOUBLE[]], [])"
    cells = f"regexp_extract_all({column.sql}, '[^][(){{}},;|\\s]+')"
    parsed = f"[coalesce(TRY_CAST(v AS DOUBLE), {BAD}) FOR v IN {cells}]"
    return f"if({column.is_missing}, [], {parsed})"


def list_lengths(cells: list[str]) -> set[int]:
    """Return the lengths of cells such as `0.5, 1.5`, or none unless all are lists of numbers."""
    lists = [re.findall(r"[^][(){},;|\s]+", cell) for cell in cells]
    parts = (part for found in lists for part in found)
    are_numbers = all(_PLAIN.fullmatch(part) or part.lower() == "nan" for part in parts)
    return set(map(len, lists)) if are_numbers else set()


def _marks(text: str) -> set[str]:
    """Return the decimal marks with which `text` is a number."""
    marks = {mark for mark, form in _FORMS.items() if re.fullmatch(form, text)}
    return marks | {"."} if _PLAIN.fullmatch(text) else marks


def _unambiguous_mark(values: list[str]) -> str | None:
    """Return the decimal mark of the first number that allows only one, or None."""
    return next((marks.pop() for marks in map(_marks, values) if len(marks) == 1), None)


def _is_amount(text: str) -> bool:
    """Return whether a cell is a number, or is meant as one, like `$5`, `(5)` or `5%`."""
    plain = _PLAIN.fullmatch(text)
    return bool(plain or _marks(unicodedata.normalize("NFKC", text).strip(_DECORATION)))


@dataclass(frozen=True)
class Seconds:
    """SQL expressions that read a column's times, as integers, as floats and exactly."""

    whole: str  # BIGINT, rounded down. It is NULL where a cell is no time.
    has_fraction: str
    floating: str  # the nearest DOUBLE
    exact: str  # DECIMAL, to tell two times apart. NULL for a fraction that is a DOUBLE already.


def seconds(table: OpenTable, column: Column, has_ids: str) -> tuple[Seconds, bool, str]:
    """Check a column of times, and return its SQL, whether any has a fraction, and the unit.

    `has_ids` is SQL for the rows that count.
    """
    table.fill_sample([column])
    if kind_of(table, column) is Kind.NUMBER:
        forms, unit = [_numbers(table, column)], "the numbers as they are"
    else:
        forms, unit = _dates(column), "seconds since 1970, UTC"
    parses = [form.whole for form in forms]
    fraction = f"coalesce({', '.join(form.has_fraction for form in forms)})"

    ((*unread, differing, fractions),) = table.db.rows(
        "SELECT min(cell) FILTER (one IS NULL), min(cell) FILTER (other IS NULL), "
        "min(cell) FILTER (one <> other), bool_or(fraction) "
        f"FROM (SELECT coalesce({column.text}, '') AS cell, {parses[0]} AS one, "
        f"{parses[-1]} AS other, {fraction} AS fraction FROM {table.rows} WHERE {has_ids})",
        label=f"Checking the times of {table.name}",
    )
    if None not in unread:
        if "" in unread:
            raise ValueError(f"{column} has empty cells, and each row needs a time")
        if unread[0] != unread[1]:
            fits_neither = f"{has_ids} AND coalesce({', '.join(parses)}) IS NULL"
            cell = table.first(column.text, fits_neither)
            if cell:
                unread = [cell, cell]
        if unread[0] != unread[1]:
            raise ValueError(f"{column} has both {unread[0]!r} and {unread[1]!r}; {_HINT}")
        raise ValueError(f"{column} has {unread[0]!r}, which is no time that can be read; {_HINT}")
    if unread == [None, None] and differing:
        raise ValueError(f"{column} has {differing!r}, whose day or month may be first; {_HINT}")
    return forms[0 if unread[0] is None else -1], bool(fractions), unit


def _numbers(table: OpenTable, column: Column) -> Seconds:
    """Return SQL that reads a column of numbers as times."""
    mark = decimal_mark(table, column)
    integer = (
        f"TRY_CAST(if(regexp_full_match({column.text}, '-?[0-9]+'), {column.text}, NULL) AS BIGINT)"
    )
    value = number(column, mark)
    if column.type in ("FLOAT", "DOUBLE"):
        exact = f"if({value} % 1 = 0, TRY_CAST({value} AS BIGINT), NULL)::{_EXACT}"
    else:
        exact = f"TRY_CAST({_plain_digits(column, mark)} AS {_EXACT})"
    if column.type.startswith("DECIMAL"):  # whose own cast need not give the nearest DOUBLE
        value = f"{column.text}::DOUBLE"
    # DOUBLE holds every whole number of up to 15 digits, and is much faster than DECIMAL.
    is_short = f"length({column.text}) <= 15 OR {value} % 1 <> 0 OR NOT isfinite({value})"
    return Seconds(
        whole=f"coalesce({integer}, if({is_short}, TRY_CAST(floor({value}) AS BIGINT), "
        f"TRY_CAST(floor({exact}) AS BIGINT)))",
        has_fraction=f"CASE WHEN {integer} IS NOT NULL THEN false WHEN {is_short} "
        f"THEN {value} % 1 <> 0 ELSE {exact} % 1 <> 0 END",
        floating=value,
        exact=exact,
    )


def _dates(column: Column) -> list[Seconds]:
    """Return the ways to read a column of dates: one, or for text day-first and month-first."""
    if column.is_date:
        timestamps = [f"TRY_CAST({column.sql} AS TIMESTAMPTZ)::TIMESTAMP"]
    else:
        timestamps = [_timestamp(column, order) for order in (_DAY_FIRST, _MONTH_FIRST)]
    forms = []
    for timestamp in timestamps:
        micros, nanos = f"epoch_us({timestamp})", "0"  # TIMESTAMP has only microseconds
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
                whole=f"TRY_CAST(floor(epoch({timestamp})) AS BIGINT)",
                has_fraction=f"({micros} % 1000000 <> 0 OR {nanos} <> 0)",
                floating=f"if({nanos} = 0, {micros} / 1e6, ({exact})::VARCHAR::DOUBLE)",
                exact=exact,
            )
        )
    return forms


def _timestamp(column: Column, order: tuple[str, ...]) -> str:
    """Return SQL that parses text as a timestamp, with `order` as the formats of ambiguous dates.

    A year of two digits gives NULL, since DuckDB would read 24 as the year 24.
    """
    text = column.text
    forms = ", ".join(
        literal(day + clock) for day in (*order, *_UNAMBIGUOUS_DATES) for clock in _CLOCKS
    )
    iso = f"CASE WHEN regexp_matches({text}, '^[0-9]{{4}}[-/]') THEN {text} END"
    spelled = f"CASE WHEN regexp_matches({text}, '(^|[-/. ])[0-9]{{4}}( |[.]|$)') THEN {text} END"
    return (
        f"coalesce(TRY_CAST({iso} AS TIMESTAMPTZ)::TIMESTAMP, try_strptime({spelled}, [{forms}]))"
    )
