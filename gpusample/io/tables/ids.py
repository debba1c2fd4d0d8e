"""Finds the columns of ids that the user did not choose, and refuses a guess that is doubtful."""

import itertools
import re
from collections.abc import Sequence

from gpusample.io.tables import values
from gpusample.io.tables.database import Column, OpenTable

_END_NAMES = {
    "source": "source src from start head subject origin sender payer citing",
    "target": "target tgt dst dest destination to end tail object receiver recipient payee cited",
}
_FILLERS = {"id", "ids", "idx", "index", "key", "name", "no", "node", "vertex"}
_NOT_IDS = re.compile(
    r"(edge )?(weight|relation|relationship|predicate|interaction|type|rating|score|amount|time"
    r"|timestamp|date)|edge( id)?"
)
# Ids that are named from two of these lists are of two kinds.
_KINDS = (
    "user customer client person people member author actor employee student patient reviewer",
    "item product movie film book song track album artist game recipe business restaurant asin "
    "isbn article paper post video course tag category genre order merchant store",
)
# These name a role, which a node of any kind may have.
_ROLES = re.compile(
    r"friend|follow|parent|child|manager|boss|neighbo|contact|partner|peer|other|refer|report"
    r"|repl|relat|similar|prev|next|left|right|first|second|buyer|seller|(er|ee|or|ed|ing)$"
)
_NO_NAMES = ("", "Unnamed: 0")
_WHOLE = re.compile(r"-?[0-9]+(\.0)?")
_FRACTION = re.compile(r"-?[0-9]*\.[0-9]*[1-9][0-9]*")
_COMPARED = 8  # leading columns, among which a better pair of ends is looked for
_FEWEST_NUMBERS = 20  # fewer distinct numbers overlap by chance


def words(name: str) -> list[str]:
    """Return the words of a name such as `FromNodeId` or `:START_ID(Person)`, in lower case."""
    return re.findall("[a-z]+", re.sub(r"([a-z])([A-Z])|\(.*\)", r"\1 \2", name).lower())


def _stem(name: str) -> str:
    found = words(name)
    if len(found) == 1 and len(found[0]) > 5:
        found = [found[0].removesuffix("id")]
    return " ".join(word for word in found if word not in _FILLERS)


def named_ends(table: OpenTable, role: str) -> list[Column]:
    """Return the columns that have a usual name for the "source" or the "target"."""
    names = _END_NAMES[role].split()
    found = [column for column in table.columns if _stem(column.name) in names]
    return [column for column in found if not _is_measure(table, column)]


def named_ids(table: OpenTable) -> list[Column]:
    """Return the columns that have a usual name for the nodes' ids."""
    usual = re.compile(r"_?id|node[ _]?id|.*:id(\(.*\))?", re.IGNORECASE)
    return [column for column in table.columns if usual.fullmatch(column.name)]


def are_usual(table: OpenTable, ids: Sequence[Column]) -> bool:
    """Return whether a table's one or two columns of ids have the usual names."""
    usual = [named_ends(table, role) for role in _END_NAMES] if ids[1:] else [named_ids(table)]
    return all(column in found for column, found in zip(ids, usual, strict=True))


def guess_ends(table: OpenTable, source: Column | None, target: Column | None) -> list[Column]:
    """Return the source and the target, where those that are given as None were not chosen."""
    found = []
    for at, (role, chosen) in enumerate({"source": source, "target": target}.items()):
        named = [c for c in named_ends(table, role) if c not in (source, target)]
        found.append((chosen, named[:1], table.find(at, role) if chosen is None else chosen))
    if all(chosen or named for chosen, named, _ in found):
        return [chosen or named[0] for chosen, named, _ in found]
    return [default for _, _, default in found]


def check_guess(table: OpenTable, ends: Sequence[Column]) -> None:
    """Raise if the guessed source and target of a table with more columns may be wrong."""
    if len(table.columns) < 3 and not (table.has_names and ends[0].name in _NO_NAMES):
        return
    named = [named_ends(table, role) for role in _END_NAMES]
    first_two = table.columns[:2]
    if not all(named):
        doubt = _doubt_of_first_two(table)
    elif {*ends} == {*first_two}:
        doubt = None
    elif several := next((found for found in named if len(found) > 1), None):
        doubt = f"both {several[0]} and {several[1]} are named like one end of an edge"
    elif not {*ends} & {*first_two} and _stem(first_two[0].name) == _stem(first_two[1].name):
        doubt = f"the ends may be the first two columns, or {ends[0]} and {ends[1]}"
    else:
        doubt = None
    if doubt:
        raise ValueError(f"{doubt}; choose the source and the target: {table.listing()}")


def _is_measure(table: OpenTable, column: Column) -> bool:
    """Return whether a column holds dates, or mostly fractions."""
    cells = table.sample.get(column, [])
    is_fraction = 2 * sum(bool(_FRACTION.fullmatch(cell)) for cell in cells) > len(cells)
    return is_fraction or values.kind_of(table, column) is values.Kind.DATE


def _doubt_of_first_two(table: OpenTable) -> str | None:
    """Return why the first two columns may not be the edges' ends, or None."""
    first, second = table.columns[:2]
    for column in first, second:
        if table.has_names and column.name in _NO_NAMES:
            return f"column {column.position} has no name, so it may hold row numbers"
        is_lone_measure = _is_measure(table, first) != _is_measure(table, second)
        if _NOT_IDS.fullmatch(" ".join(words(column.name))) or (
            is_lone_measure and _is_measure(table, column)
        ):
            return f"{column} does not look like ids"
    for at, role in enumerate(_END_NAMES):
        if (named := named_ends(table, role)) and {*named} == {table.columns[1 - at]}:
            return f"{named[0]} is named like the {role}, but stands in the other end's place"

    if all(words(column.name)[-1:] == ["id"] for column in (first, second)):
        return None
    columns = [c for c in table.columns[:_COMPARED] if c.is_integer or c.is_text]
    columns = [c for c in columns if c in (first, second) or not _is_measure(table, c)]
    if columns[:2] != [first, second] or len(columns) < 3:
        return None
    # The first rows of a sorted table can mislead, so a doubt must hold for all rows too.
    return _better_ends(table, columns, "LIMIT 2048") and _better_ends(table, columns, "")


def _better_ends(table: OpenTable, columns: list[Column], limit: str) -> str | None:
    """Return why other `columns` look more like the ends than the first two, or None."""
    cells = ", ".join(column.text for column in columns)
    groups = table.db.rows(  # each set of columns, with the number of values that just those have
        "SELECT places, count(*), count(*) FILTER (TRY_CAST(v AS DOUBLE) IS NULL) FROM ("
        f"SELECT v, bit_or(1 << place) AS places FROM (SELECT unnest([{cells}]) AS v, "
        f"unnest(range({len(columns)})) AS place FROM (FROM {table.rows} {limit})) "
        "WHERE v <> '' GROUP BY v) GROUP BY places",
        label="" if limit else f"Comparing the columns of {table.name}",
    )

    def count(*places: int, texts: bool = False) -> int:
        return sum(row[1 + texts] for row in groups if all(row[0] >> at & 1 for at in places))

    def overlap(one: int, other: int) -> float:
        return count(one, other) / max(1, count(one), count(other))

    for pair in itertools.combinations(range(len(columns)), 2):
        is_varied = 2 * min(map(count, pair)) >= min(count(0), count(1))
        is_no_chance = count(*pair, texts=True) or count(*pair) >= _FEWEST_NUMBERS
        if is_varied and is_no_chance and overlap(*pair) > 3 * overlap(0, 1) + 0.1:
            one, other = (columns[at] for at in pair)
            return f"{one} and {other} share more ids than the first two columns do"
    if not count(0, 1) and count(1, texts=True) and count(2, texts=True) > count(1):
        return f"its rows may be triples, with a relation in {columns[1]}"
    return None


def check_one_kind(table: OpenTable, ends: Sequence[Column], chosen: bool) -> None:
    """Raise if the file says that its ends are of two kinds, whose ids could be taken for one.

    Unless the ends were `chosen`, it is enough that they are named like the ids of two things.
    """
    groups = [re.search(r"_ID\((.+)\)", column.name) for column in ends]  # as Neo4j has them
    stems = [group[1] if group else _stem(c.name) for group, c in zip(groups, ends, strict=True)]
    if any(stem in " ".join(_KINDS).split() for stem in stems):  # a bare `id` beside `user_id`
        stems = ["row" if c.name.lower() == "id" else s for s, c in zip(stems, ends, strict=True)]
    kinds = [{at for at, kind in enumerate(_KINDS) if stem in kind.split()} for stem in stems]
    things = [
        stem.isalpha() and "id" in column.name.lower() and bool(kind or not _ROLES.search(stem))
        for stem, column, kind in zip(stems, ends, kinds, strict=True)
    ]
    is_plain = not any(stem in names.split() for stem in stems for names in _END_NAMES.values())
    may_differ = all(things) and is_plain and not chosen and kinds != [{0}, {0}]
    differ = all(groups) or (all(kinds) and kinds[0] != kinds[1]) or may_differ
    if table.two_kinds:
        cause, stems = table.two_kinds, ["left", "right"]
    elif differ and stems[0] != stems[1] and _may_collide(table, ends):
        cause = f"its ends are {ends[0].shown} and {ends[1].shown}"
    else:
        return
    raise ValueError(
        f"{cause}, so it has two kinds of node, and one id could mean both. Give their types: "
        f"tables({{({stems[0]!r}, 'to', {stems[1]!r}): edges}}), or "
        f"{stems[0]}:to:{stems[1]}=FILE in a command. If they are one kind, give one type twice"
    )


def _may_collide(table: OpenTable, ends: Sequence[Column]) -> bool:
    if all(has_whole_ids(table, column) for column in ends):
        return True
    both = " INTERSECT ".join(
        f"SELECT {table.key(column)} AS id FROM {table.rows}" for column in ends
    )
    return bool(table.db.rows(f"SELECT 1 FROM ({both}) WHERE id IS NOT NULL LIMIT 1"))


def has_whole_ids(table: OpenTable, column: Column) -> bool:
    """Return whether a column begins with whole numbers alone, written like `101` or `101.0`."""
    if not column.is_text:
        return column.is_number
    return all(map(_WHOLE.fullmatch, table.sample[column]))
