"""The columns of a node table that become the split. Every cell of theirs must be understood."""

from gpusample.datasets._split import HELD_OUT_WORDS, SPELLINGS, WORDS
from gpusample.datasets._tables import values
from gpusample.datasets._tables.table import Column, Table

_PARTS = {word: part for part, words in WORDS.items() for word in words}
_FLAGS = {name: part for part, names in SPELLINGS.items() for name in names} | {
    f"is_{word}": part for word, part in _PARTS.items()
}
_HELD_OUT_FLAGS = [form.format(word) for word in HELD_OUT_WORDS for form in ("{}_mask", "is_{}")]
_Claims = dict[Column, dict[str, str]]  # for each column, SQL for the parts that it selects


def split_of(table: Table, features: list[Column], has_id: str) -> dict[str, str]:
    """SQL for the parts of the split, among the rows that meet `has_id`.

    They come from masks such as `train_mask` and from a column `split`. If those give no test
    nodes, columns that are plainly a split under other names count too, but for the `features`.
    """
    free = [column for column in table.columns if column not in table.fates]
    claims: _Claims = {}
    for column in free:
        name = column.name.lower()
        for part, spellings in SPELLINGS.items():
            if name in spellings and "mask" in name:
                claims[column] = {part: _mask(table, column, has_id)}
        if name == "split":
            used = _parts_used(table, column, has_id)
            if used or column not in features:
                claims[column] = _words(table, column, has_id, used)
    if "test" not in _parts_of(claims):
        others = [column for column in free if column not in features and column not in claims]
        claims |= _flags(table, others, has_id, _parts_of(claims))
        claims |= _words_elsewhere(table, others, has_id)
    if "test" not in _parts_of(claims):
        _check_none_held_out([column for column in free if column not in features], claims)

    found: dict[str, tuple[Column, str]] = {}
    for column, parts in claims.items():
        table.fates[column] = ", ".join(f"{part}_idx" for part in parts) or "left out (empty)"
        for part, sql in parts.items():
            first, earlier = found.setdefault(part, (column, sql))
            differs = f"{has_id} AND coalesce({sql}, false) <> coalesce({earlier}, false)"
            if first != column and table.first("true", differs):
                raise ValueError(f"{first} and {column} select different {part} nodes; keep one")
    return {part: sql for part, (_, sql) in found.items()}


def _parts_of(claims: _Claims) -> set[str]:
    return {part for parts in claims.values() for part in parts}


def _check_none_held_out(columns: list[Column], claims: _Claims) -> None:
    for column in columns:
        name = column.name.lower()
        if name in _HELD_OUT_FLAGS and (claims or name.endswith("_mask")):
            raise ValueError(
                f"{column} looks like a part of the split, but not which; call it val_mask or "
                "test_mask. If it is none, name it among the features or remove it"
            )


def _mask(table: Table, column: Column, has_id: str) -> str:
    if (cell := _no_truth(table, column, has_id)) is not None:
        raise ValueError(f"{column} has {cell!r}; a mask holds true and false, or 1 and 0")
    return f"{values.truth(column)} = 1"


def _no_truth(table: Table, column: Column, has_id: str) -> object:
    """The first cell that is neither true, false nor missing."""
    return table.first(column.text, f"{has_id} AND {values.truth(column)} = {values.BAD}")


def _parts_used(table: Table, column: Column, has_id: str) -> list[str]:
    word = f"lower({column.text})"
    query = f"SELECT DISTINCT {word} FROM {table.rows} WHERE {has_id} AND {word} IN {(*_PARTS,)}"
    used = {_PARTS[found] for (found,) in table.db.rows(query)}
    return [part for part in WORDS if part in used]


def _words(table: Table, column: Column, has_id: str, parts: list[str]) -> dict[str, str]:
    word = f"lower({column.text})"
    unknown = f"{has_id} AND NOT {column.is_missing} AND {word} NOT IN {(*_PARTS,)}"
    if (cell := table.first(column.text, unknown)) is not None:
        raise ValueError(
            f"{column} has {cell!r}, which is no part of a split; write train, val or test, or "
            "nothing for a node in none of them. If the column is no split, name it among the "
            "features or remove it"
        )
    return {part: f"{word} IN {WORDS[part]}" for part in parts}


def _flags(table: Table, columns: list[Column], has_id: str, known: set[str]) -> _Claims:
    """Columns of true and false such as `train` and `is_test`, for parts that are not `known`."""
    named = {c: _FLAGS[c.name.lower()] for c in columns if c.name.lower() in _FLAGS}
    flags = {
        column: part
        for column, part in named.items()
        if part not in known and _no_truth(table, column, has_id) is None
    }
    parts = known | set(flags.values())
    is_plain = len(parts) > 1 or any("_" in column.name for column in flags)  # `train` may be rail
    if "train" in parts and is_plain:
        return {column: {part: f"{values.truth(column)} = 1"} for column, part in flags.items()}
    return {}


def _words_elsewhere(table: Table, columns: list[Column], has_id: str) -> _Claims:
    """Columns of any name whose cells are mostly the words for two or three parts."""
    claims = {}
    for column in columns:
        sample = [word.lower() for word in table.sample.get(column, [])]
        unclear = [word for word in sample if word in HELD_OUT_WORDS]
        if 2 * (sum(word in _PARTS for word in sample) + len(unclear)) > len(sample):
            used = _parts_used(table, column, has_id)
            if ("train" in used and unclear) or len(used) > 1:
                claims[column] = _words(table, column, has_id, used)
    return claims
