"""A table that is open: its columns, its rows as SQL, and what becomes of them."""

import functools
import numbers
import re
import textwrap
from dataclasses import dataclass, field
from typing import Any

from gpusample.core.reporting import warn_once
from gpusample.datasets._tables.database import Database, literal

Choice = str | int  # a column's name, or its position from 0
SAMPLE_ROWS = 2048
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "-", "?", "\\n")
_INTEGER = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER")
_EXACT_BELOW = {"FLOAT": 2**24, "DOUBLE": 2**53}
_MOST_NAMES = 40  # in one row of the account


@dataclass(frozen=True)
class Column:
    """One column. Queries know it by its position alone."""

    position: int
    name: str  # empty if it has none
    type: str  # DuckDB's

    def __str__(self) -> str:
        return f"column {self.shown}"

    @property
    def shown(self) -> str:
        return repr(self.name) if self.name else str(self.position)

    @property
    def sql(self) -> str:
        return f"c{self.position}"

    @property
    def text(self) -> str:
        """SQL for its values as text, with no spaces around them, and NULL for a dump's `\\N`."""
        return f"nullif(trim({self.sql}::VARCHAR), '\\N')"

    @property
    def is_missing(self) -> str:
        """SQL for whether a cell stands for no value. Ids and labels have a narrower rule."""
        return f"coalesce(lower({self.text}) IN ({', '.join(map(literal, MISSING))}), true)"

    @property
    def is_text(self) -> bool:
        return self.type == "VARCHAR" or self.type.startswith("ENUM(")

    @property
    def is_integer(self) -> bool:
        return bool(_INTEGER.fullmatch(self.type))

    @property
    def is_number(self) -> bool:
        return self.is_integer or bool(re.fullmatch(r"FLOAT|DOUBLE|DECIMAL\(.*\)", self.type))

    @property
    def is_date(self) -> bool:
        return bool(re.fullmatch(r"DATE|TIMESTAMP[ _A-Z]*", self.type))


@dataclass(eq=False)
class Table:
    """A table whose columns have names and types of their own, as in Parquet or a data frame."""

    db: Database
    name: str  # for messages
    source: str  # SQL
    columns: list[Column]
    fates: dict[Column, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    kinds: dict[Column, Any] = field(default_factory=dict)  # as `values.kind_of` has found them

    separator = ""  # of a text file's cells
    is_comment = "false"  # SQL for whether a row is one

    @property
    def rows(self) -> str:
        """SQL for the rows, in order, with the columns `c0`, `c1` and so on."""
        return f"{self.source} AS t({', '.join(column.sql for column in self.columns)})"

    @property
    def has_names(self) -> bool:
        return any(column.name for column in self.columns)

    @functools.cached_property
    def sample(self) -> dict[Column, list[str]]:
        """The first distinct values of each column of text, less the missing ones."""
        texts = [column for column in self.columns if column.is_text]
        listed = ", ".join(column.text for column in texts) or "1"
        rows = self.db.rows(
            f"SELECT {listed} FROM {self.rows} WHERE NOT {self.is_comment} LIMIT {SAMPLE_ROWS}"
        )
        cells = (dict.fromkeys(row[at] for row in rows) for at in range(len(texts)))
        return {
            column: [cell for cell in own if cell and cell.lower() not in MISSING]
            for column, own in zip(texts, cells, strict=True)
        }

    def fill_sample(self, columns: list[Column]) -> None:
        """Finds a value for each of `columns` that has none in the first rows."""
        if empty := [column for column in columns if self.sample.get(column) == []]:
            listed = ", ".join(f"min({c.text}) FILTER (NOT {c.is_missing})" for c in empty)
            (found,) = self.db.rows(f"SELECT {listed} FROM {self.rows} WHERE NOT {self.is_comment}")
            self.sample.update({c: [cell] for c, cell in zip(empty, found, strict=True) if cell})

    def named(self, name: str) -> list[Column]:
        """The columns of that name, or else of that name in another case."""
        exact = [column for column in self.columns if column.name == name]
        folded = name.strip().casefold()
        return exact or [c for c in self.columns if c.name and c.name.strip().casefold() == folded]

    def find(self, choice: Choice, role: str) -> Column:
        """The column that the argument `role` chooses."""
        if isinstance(choice, bool) or not isinstance(choice, str | numbers.Integral):
            raise TypeError(f"{role} must be a column's name or position, not {choice!r}")
        if not isinstance(choice, str) and -len(self.columns) <= choice < len(self.columns):
            return self.columns[choice]
        found = self.named(str(choice))
        if len(found) > 1:
            places = " and ".join(str(column.position) for column in found)
            raise ValueError(f"columns {places} are both {choice!r}; give {role} by position")
        if not found:
            raise ValueError(f"it has no column {choice!r} for {role}; {self.listing()}")
        return found[0]

    def listing(self) -> str:
        return f"its columns, from position 0, are {_listed(self.columns)}"

    def key(self, column: Column) -> str:
        """SQL for a column of ids as text, so that they match whatever their types."""
        if column.type == "BLOB":
            return f"decode({column.sql})"
        if column.type.endswith("]") or column.type.startswith(("STRUCT", "MAP", "UNION")):
            raise ValueError(f"{column} holds {column.type}, and ids must be text or whole numbers")
        if column.is_integer or not column.is_number:
            return f"nullif({column.sql}::VARCHAR, '')"
        value, bound = column.sql, _EXACT_BELOW.get(column.type, 10**38)
        fault = (
            f"'column {column.position} has the id ' || {value} || ', which is no whole number or "
            "may have been rounded; save ids as integers or text'"
        )
        return (
            f"CASE WHEN {value} IS NULL OR isnan({value}) THEN NULL "
            f"WHEN {value} = floor({value}) AND abs({value}) < {bound} "
            f"THEN {value}::HUGEINT::VARCHAR ELSE error({fault}) END"
        )

    def first(self, value: str, condition: str) -> object:
        """`value` in the first row that meets `condition`, or None."""
        found = self.db.rows(f"SELECT {value} FROM {self.rows} WHERE {condition} LIMIT 1")
        return found[0][0] if found else None

    def check_lines(self) -> None:
        """After a pass over all rows, raises if any could not be read."""

    def check_comments(self) -> None:
        """Raises if a row that was left out as a comment has taken other rows with it."""

    def warn(self, doubt: str) -> None:
        warn_once(f"{self.name}: {doubt}")

    def account(self, heading: str) -> str:
        """What became of each column, and of the rows."""
        by_fate: dict[str, list[Column]] = {}
        for column in self.columns:
            by_fate.setdefault(self.fates.get(column, "left out"), []).append(column)
        lines = [f"{_listed(columns)}: {fate}" for fate, columns in by_fate.items()] + self.notes
        wrap = textwrap.TextWrapper(100, "  ", "    ", break_long_words=False).fill
        return "\n".join([f"{self.name}: {heading}", *map(wrap, lines)])


def _listed(columns: list[Column]) -> str:
    names = [column.shown if column.name else str(column) for column in columns]
    if len(names) > _MOST_NAMES:
        names[_MOST_NAMES - 2 : -1] = [f"{len(names) - _MOST_NAMES + 1:,} more"]
    return ", ".join(names)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
