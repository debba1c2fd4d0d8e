"""Decides how a column becomes numbers. The decision is kept, so that later tables agree."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from gpusample.io.tables import values
from gpusample.io.tables.database import Choice, Column, OpenTable, literal
from gpusample.io.tables.ids import has_whole_ids, words
from gpusample.io.tables.values import Kind

_MOST_CATEGORIES = 1000
_FEWEST_ROWS = 3  # that a category needs, if nobody chose its column
_ROW_NUMBERS = re.compile(r"(__index_level_\d+__|Unnamed: \d+)?")  # pandas' index, as it is saved
_NUMERIC, CATEGORICAL = (Kind.NUMBER, Kind.TRUTH, Kind.LIST), (Kind.TEXT, Kind.TAGS)
_ID_WORDS = {"id", "phone", "isbn", "uuid"}
_CODE_WORDS = {*_ID_WORDS, "zip", "zipcode", "postcode", "postal", "plz"}
_BRACKETS = r"""^[\[\](){}'"\s]+|[\[\](){}'"\s]+$"""


@dataclass(frozen=True)
class Conversion:
    """How one column becomes `width` numbers. The kind `EMPTY` gives zeros, from no column."""

    column: Choice
    kind: Kind
    width: int = 1
    categories: tuple[str, ...] = ()  # of text or tags
    separator: str = ""  # between tags
    means: tuple[float, ...] = ()  # which stand in for missing numbers
    is_extra: bool = False  # whether `train` reads it by default, and `tables` does not

    def plain(self) -> dict[str, Any]:
        """Return the fields in a form that JSON can hold."""
        lists = {"categories": list(self.categories), "means": list(self.means)}
        return vars(self) | lists | {"kind": self.kind.name}

    @classmethod
    def of(cls, plain: dict[str, Any]) -> "Conversion":
        categories, means = tuple(plain["categories"]), tuple(plain["means"])
        return replace(cls(**plain), kind=Kind[plain["kind"]], categories=categories, means=means)


Plan = list[tuple[Column, Conversion]]


def category_text(cell: str) -> str:
    """Return SQL for a category, in which 3.0 is 3, as when a column of codes gets a gap."""
    text = f"replace(nfc_normalize({cell}), chr(160), ' ')"
    return f"nullif(regexp_replace({text}, '^(-?[0-9]+)[.]0$', '\\1'), '')"


def categories_of(column: Column, conversion: Conversion) -> str:
    """Return SQL for the list of a cell's tags, or of its one category."""
    if conversion.kind is Kind.TEXT:
        return f"[{category_text(column.text)}]"
    parts = f"string_split({column.text}, {literal(conversion.separator)})"
    if column.type.endswith("]"):
        parts = f"{column.sql}::VARCHAR[]"
    bare = f"regexp_replace(tag, {literal(_BRACKETS)}, '', 'g')"
    return f"list_distinct(coalesce([{category_text(bare)} FOR tag IN {parts}], []))"


def plan_chosen(table: OpenTable, columns: list[Column], has_id: str) -> Plan:
    """Return the conversions of columns that the user chose."""
    table.fill_sample(columns)
    plan = [(column, _form(table, column, has_id)) for column in columns]
    for column, conversion in plan:
        if conversion.kind in (Kind.EMPTY, Kind.OTHER):
            raise ValueError(f"{column} is {conversion.kind.value}, so it cannot be a feature")
    return with_categories(table, plan, has_id, _MOST_CATEGORIES)


def with_categories(table: OpenTable, plan: Plan, has_id: str, most: int) -> Plan:
    """Give the conversions of text all their categories, of which each may have `most`."""
    found = _count_categories(table, plan, has_id, most + 1)
    for column, (counts, _) in found.items():
        if len(counts) > most:
            raise ValueError(
                f"{column} is text with more than {most:,} values, which are too many "
                "categories; leave it out, or turn it into a list of numbers"
            )
        warn_of_spellings(table, column, counts, "categories")
    return [(c, _listing(own, found[c][0]) if c in found else own) for c, own in plan]


def warn_of_spellings(table: OpenTable, column: Column, texts: Iterable[str], noun: str) -> None:
    """Warn if two of a column's values differ only in letter case, width or a full stop."""
    seen: dict[str, str] = {}
    for text in texts:
        other = seen.setdefault(unicodedata.normalize("NFKC", text).casefold().rstrip("."), text)
        if other != text:
            table.warn(f"{column} has both {other!r} and {text!r}, which are two {noun}")
            return


def plan_defaults(table: OpenTable, columns: list[Column], has_id: str, most: int) -> Plan:
    """Return the conversions of columns that nobody chose, and record why any is left out.

    Numbers are taken. If `most` is not 0, that many common values of each column of text or codes
    follow them. Numbers that are named like ids then count only as codes, and leave a column of
    zeros, so that all other numbers keep their places.
    """
    table.fill_sample(columns)
    plan, codes = [], _codes_with_letters(table, columns, has_id)
    for column in columns:
        kind = values.kind_of(table, column)
        as_text = Conversion(table.choice_of(column), Kind.TEXT)
        if table.has_names and _ROW_NUMBERS.fullmatch(column.name):
            table.column_roles[column] = "left out (no name)"
        elif most and column in codes:
            plan.append((column, as_text))
        elif most and kind is Kind.NUMBER and _is_code(column) and has_whole_ids(table, column):
            is_id = not _ID_WORDS.isdisjoint(words(column.name))
            number = Conversion(0, Kind.EMPTY) if is_id else replace(as_text, kind=kind)
            plan += [(column, number), (column, as_text)]
        elif column in codes:
            table.column_roles[column] = f"left out (codes, such as {codes[column][:40]!r})"
        elif kind in _NUMERIC or (most and kind in CATEGORICAL):
            plan.append((column, _form(table, column, has_id, ragged_as_tags=most > 0)))
        else:
            table.column_roles[column] = f"left out ({kind.value})"
    if not most:
        return with_categories(table, plan, has_id, _MOST_CATEGORIES)
    kept, found = [], _count_categories(table, plan, has_id, most)
    for column, conversion in plan:
        if conversion.kind in CATEGORICAL:
            counts, total = found[column]
            common = {text: rows for text, rows in counts.items() if rows >= _FEWEST_ROWS}
            if not common or 4 * sum(common.values()) < total:
                table.column_roles[column] = "left out (ids or free text)"
                continue
            conversion = replace(_listing(conversion, common), is_extra=True)
        kept.append((column, conversion))
    return sorted(kept, key=lambda pair: pair[1].is_extra)


def _listing(conversion: Conversion, counts: dict[str, int]) -> Conversion:
    return replace(conversion, width=len(counts), categories=tuple(sorted(counts)))


def _is_code(column: Column) -> bool:
    return not _CODE_WORDS.isdisjoint(words(column.name))


def _codes_with_letters(table: OpenTable, columns: list[Column], has_id: str) -> dict[Column, str]:
    """Find the columns of numbers that are codes, as postcodes are, with a cell that is no number.

    A column holds codes if it is named like it, or if most of its cells have five digits or more.
    """
    likely = []
    for column in columns:
        cells = table.sample.get(column, [])[:50]
        is_long = 2 * sum(len(cell) > 4 and cell.isdecimal() for cell in cells) > len(cells)
        if cells and (is_long or _is_code(column)) and values.kind_of(table, column) is Kind.NUMBER:
            likely.append(column)
    if not likely:
        return {}
    cell = Column(0, "", "VARCHAR")
    found = table.db.rows(
        f"SELECT place, min(c0) FROM (SELECT unnest(range({len(likely)})) AS place, "
        f"unnest([{', '.join(column.sql for column in likely)}]::VARCHAR[]) AS c0 "
        f"FROM {table.rows} WHERE {has_id}) WHERE {values.number(cell, '.')} = {values.BAD} "
        "AND regexp_matches(c0, '[A-Za-z]|[0-9]-') GROUP BY place"
    )
    return {likely[place]: text for place, text in found}


def _form(
    table: OpenTable, column: Column, has_id: str, ragged_as_tags: bool = False
) -> Conversion:
    """Return a column's conversion, but for its categories."""
    kind, choice = values.kind_of(table, column), table.choice_of(column)
    cells = table.sample.get(column, [])
    if kind is Kind.TEXT and len(lengths := values.list_lengths(cells)) == 1 and min(lengths) > 1:
        kind = Kind.LIST
    if kind is Kind.LIST:
        length = f"len({values.numbers(column)})"
        width = int(str(table.first(length, f"{has_id} AND {length} > 0") or 0))
        if ragged_as_tags and table.first("true", f"{has_id} AND {length} NOT IN (0, {width})"):
            return Conversion(choice, Kind.TAGS, separator=",")
        return Conversion(choice, kind, width)
    if kind is Kind.TAGS:
        return Conversion(choice, kind, separator=",")
    # Cells such as `3|17` are tags too, even if most cells have just one number.
    for separator in {Kind.TEXT: "|;,", Kind.NUMBER: "|"}.get(kind, ""):
        if separator in "".join(cells):
            tags = (
                re.sub(_BRACKETS, "", tag) for cell in cells for tag in {*cell.split(separator)}
            )
            if separator == "|" or max(Counter(tags).values()) > 1:
                return Conversion(choice, Kind.TAGS, separator=separator)
    return Conversion(choice, kind)


def _count_categories(
    table: OpenTable, plan: Plan, has_id: str, limit: int
) -> dict[Column, tuple[dict[str, int], int]]:
    """Return the counts of each text column's `limit` most common categories, and their total."""
    texts = [(column, own) for column, own in plan if own.kind in CATEGORICAL]
    if not texts:
        return {}
    lists = ", ".join(categories_of(column, own) for column, own in texts)
    rows = table.db.rows(
        "SELECT place, v, n, sum(n) OVER (PARTITION BY place) FROM (SELECT place, v, count(*) AS n "
        "FROM (SELECT place, unnest(found) AS v "
        f"FROM (SELECT unnest(range({len(texts)})) AS place, "
        f"unnest([{lists}]) AS found FROM {table.rows} WHERE {has_id})) "
        "WHERE v IS NOT NULL GROUP BY ALL) "
        f"QUALIFY row_number() OVER (PARTITION BY place ORDER BY n DESC, v) <= {limit}",
        label=f"Counting the categories of {table.name}",
    )
    counts: list[dict[str, int]] = [{} for _ in texts]
    totals = [0] * len(texts)
    for place, text, count, total in rows:
        counts[place][text], totals[place] = count, total
    return {column: (counts[at], totals[at]) for at, (column, _) in enumerate(texts)}
