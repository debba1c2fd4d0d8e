"""What a column of text holds, by its first values, and the SQL that reads all of them so."""

import itertools
import re
import unicodedata
from collections.abc import Callable
from enum import Enum

from gpusample.datasets._tables.database import literal
from gpusample.datasets._tables.table import Column, Table

_GAPS = " '\u00a0\u202f\u2019"  # between thousands
_EXPONENT = "([eE][-+]?[0-9]+)?"
_PLAIN = re.compile(rf"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+){_EXPONENT}|(?i:inf|infinity))")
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
NAN, BAD = "'nan'::DOUBLE", "'inf'::DOUBLE"  # a missing value, and one that is no number


class Kind(Enum):
    EMPTY = "empty"
    NUMBER = "numbers"
    TRUTH = "true and false"
    LIST = "lists of numbers"
    DATE = "dates"
    TEXT = "text"
    OTHER = "neither numbers nor text"


def looks_typed(text: str) -> bool:
    """Whether a cell is a number, a date or a list, and so is no usual name of a column."""
    return bool(_marks(text) or _DATE.fullmatch(text) or _LIST.fullmatch(text))


def kind_of(table: Table, column: Column) -> Kind:
    """What most of a column's values are. Reading it as that fails on any that are not."""
    if not column.is_text:
        element = Column(0, "", re.sub(r"\[\d*\]$", "", column.type))
        if element.is_number or element.type == "BOOLEAN":
            return Kind.NUMBER if element.type == column.type else Kind.LIST
        return Kind.DATE if column.is_date else Kind.OTHER
    if not (values := table.sample[column]):
        return Kind.EMPTY
    if column not in table.kinds:
        table.kinds[column] = _kind_of_texts(values)
    return table.kinds[column]


def _kind_of_texts(values: list[str]) -> Kind:
    """The first kind whose test over half of them pass."""
    if all(value.lower() in _TRUTHS for value in values):
        return Kind.TRUTH
    tests: dict[Kind, Callable[[str], object]] = {
        Kind.NUMBER: _is_amount,
        Kind.DATE: _DATE.fullmatch,
        Kind.LIST: _LIST.fullmatch,
    }
    for kind, test in tests.items():
        if any(itertools.islice((v for v in values if test(v)), len(values) // 2, None)):
            return kind
    return Kind.TEXT


def decimal_mark(table: Table, column: Column) -> str:
    """A column's decimal mark. Where its own values allow both, the other columns' decides."""
    if not column.is_text:
        return "."
    if mark := _own_mark(table.sample[column]):
        return mark
    doubtful = [value for value in table.sample[column] if re.search("[.,]", value)]
    if table.separator != ";" and not doubtful:
        return "."
    if len(others := {_own_mark(values) for values in table.sample.values()} - {None}) == 1:
        return others.pop() or "."
    for value in doubtful:
        if len(_marks(value)) == 2 and ("," in value or table.separator == ";"):
            raise ValueError(
                f"{column} has {value!r}, where the mark may be a decimal one or separate "
                "thousands; save the numbers with a decimal point and a comma between cells"
            )
    return "."


def number(column: Column, mark: str) -> str:
    """SQL for a column of numbers as DOUBLE, with `NAN` and `BAD` among them."""
    if not column.is_text:
        return f"coalesce({column.sql}::DOUBLE, {NAN})"
    cell = Column(0, "", column.type) if mark == "." else column
    text, digits = cell.text, plain_digits(cell, mark)
    spelled = (
        f"CASE WHEN {cell.is_missing} THEN {NAN} "
        f"WHEN regexp_full_match({text}, {literal(_FORMS[mark])}) THEN {digits}::DOUBLE "
        f"ELSE {BAD} END"
    )
    if mark == ",":
        return spelled
    # Outside a comprehension, DuckDB would trim all cells ahead, and not the few that need it.
    rest = f"[{spelled} FOR {cell.sql} IN [{column.sql}]][1]"
    return f"coalesce(TRY_CAST({column.sql} AS DOUBLE), {rest})"


def plain_digits(column: Column, mark: str) -> str:
    """SQL for numbers as text with a decimal point, and no marks between thousands."""
    grouping = literal(f"[{',' if mark == '.' else '.'}{_GAPS}]")
    return f"replace(regexp_replace({column.text}, {grouping}, '', 'g'), ',', '.')"


def truth(column: Column) -> str:
    """SQL for true and false as 1 and 0, with `NAN` and `BAD`."""
    words = {**_TRUTHS, "1": 1, "0": 0, "1.0": 1, "0.0": 0}
    cases = " ".join(f"WHEN {literal(word)} THEN {value}" for word, value in words.items())
    return f"CASE lower({column.text}) {cases} ELSE if({column.is_missing}, {NAN}, {BAD}) END"


def numbers(column: Column) -> str:
    """SQL for a column of lists as DOUBLE[]. A missing list is empty."""
    if not column.is_text:
        return f"coalesce([coalesce(v, {NAN}) FOR v IN {column.sql}::DOUBLE[]], [])"
    cells = f"regexp_extract_all({column.sql}, '[^][,\\s]+')"
    parsed = f"[coalesce(TRY_CAST(v AS DOUBLE), {BAD}) FOR v IN {cells}]"
    return f"if({column.is_missing}, [], {parsed})"


def _marks(text: str) -> set[str]:
    """The decimal marks with which `text` is a number."""
    marks = {mark for mark, form in _FORMS.items() if re.fullmatch(form, text)}
    return marks | {"."} if _PLAIN.fullmatch(text) else marks


def _own_mark(values: list[str]) -> str | None:
    """The mark of the first number that allows only one."""
    return next((marks.pop() for marks in map(_marks, values) if len(marks) == 1), None)


def _is_amount(text: str) -> bool:
    """Whether a cell is a number, or is meant as one, like `$5`, `(5)` or `5%`."""
    plain = _PLAIN.fullmatch(text)
    return bool(plain or _marks(unicodedata.normalize("NFKC", text).strip(_DECORATION)))
