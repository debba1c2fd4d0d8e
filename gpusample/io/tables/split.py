"""Finds the training, validation and test nodes in a table's masks or its column `split`."""

from gpusample.io.tables import values
from gpusample.io.tables.database import Column, OpenTable
from gpusample.io.tables.values import Kind
from gpusample.io.task import HELD_OUT_WORDS, SPELLINGS, WORDS

_PARTS = {word: part for part, words in WORDS.items() for word in words}
_FLAGS = {name: part for part, names in SPELLINGS.items() for name in names} | {
    f"is_{word}": part for word, part in _PARTS.items()
}
_HELD_OUT_FLAGS = [form.format(word) for word in HELD_OUT_WORDS for form in ("{}_mask", "is_{}")]
# For each column, the SQL for each part of the split that it gives.
_SplitColumns = dict[Column, dict[str, str]]


def split_of(table: OpenTable, features: set[Column], has_id: str) -> dict[str, str]:
    """Return an SQL condition for each part of the split, among the rows that meet `has_id`.

    The parts come from masks such as `train_mask` and from a column `split`. If those give no test
    nodes, columns that are plainly a split under other names count too, unless they are among the
    `features`.
    """
    free = [column for column in table.columns if column not in table.column_roles]
    split_columns: _SplitColumns = {}
    for column in free:
        name = column.name.lower()
        for part, spellings in SPELLINGS.items():
            if "mask" in name and name in spellings:
                split_columns[column] = {part: _mask(table, column, has_id)}
        if name == "split":
            used = _parts_used(table, column, has_id)
            if used or column not in features:
                split_columns[column] = _split_from_words(table, column, has_id, used)
    if "test" not in _parts_of(split_columns):
        others = [
            column for column in free if column not in features and column not in split_columns
        ]
        split_columns |= _flag_columns(table, others, has_id, _parts_of(split_columns))
        split_columns |= _other_word_columns(table, others, has_id)
    if "test" not in _parts_of(split_columns):
        _check_none_held_out([column for column in free if column not in features], split_columns)

    found: dict[str, tuple[Column, str]] = {}
    for column, parts in split_columns.items():
        table.column_roles[column] = (
            ", ".join(f"{part}_idx" for part in parts) or "left out (empty)"
        )
        for part, sql in parts.items():
            first, earlier = found.setdefault(part, (column, sql))
            differs = f"{has_id} AND coalesce({sql}, false) <> coalesce({earlier}, false)"
            if first != column and table.first("true", differs):
                raise ValueError(f"{first} and {column} select different {part} nodes; keep one")
    return {part: sql for part, (_, sql) in found.items()}


def _parts_of(split_columns: _SplitColumns) -> set[str]:
    return {part for parts in split_columns.values() for part in parts}


def _check_none_held_out(columns: list[Column], split_columns: _SplitColumns) -> None:
    """Raise for a column such as `holdout_mask`, which could mean validation or test nodes."""
    for column in columns:
        name = column.name.lower()
        if name in _HELD_OUT_FLAGS and (split_columns or name.endswith("_mask")):
            raise ValueError(
                f"{column} looks like a part of the split, but not which; call it val_mask or "
                "test_mask. If it is none, name it among the features or remove it"
            )


def _mask(table: OpenTable, column: Column, has_id: str) -> str:
    """Check that a column holds only true and false, and return SQL for its true rows."""
    cell = _first_non_boolean(table, column, has_id)
    if cell is not None:
        raise ValueError(f"{column} has {cell!r}; a mask holds true and false, or 1 and 0")
    return f"{values.truth(column)} = 1"


def _first_non_boolean(table: OpenTable, column: Column, has_id: str) -> object:
    """Return the first cell that is neither true, false nor missing, or None."""
    return table.first(column.text, f"{has_id} AND {values.truth(column)} = {values.BAD}")


def _parts_used(table: OpenTable, column: Column, has_id: str) -> list[str]:
    """Return the parts of the split that a column's cells name."""
    word = f"lower({column.text})"
    query = f"SELECT DISTINCT {word} FROM {table.rows} WHERE {has_id} AND {word} IN {(*_PARTS,)}"
    used = {_PARTS[found] for (found,) in table.db.rows(query)}
    return [part for part in WORDS if part in used]


def _split_from_words(
    table: OpenTable, column: Column, has_id: str, parts: list[str]
) -> dict[str, str]:
    """Check that a column's cells name parts of the split, and return SQL for each of `parts`."""
    word = f"lower({column.text})"
    unknown = f"{has_id} AND NOT {column.is_missing} AND {word} NOT IN {(*_PARTS,)}"
    cell = table.first(column.text, unknown)
    if cell is not None:
        raise ValueError(
            f"{column} has {cell!r}, which is no part of a split; write train, val or test, or "
            "nothing for a node in none of them. If the column is no split, name it among the "
            "features or remove it"
        )
    return {part: f"{word} IN {WORDS[part]}" for part in parts}


def _flag_columns(
    table: OpenTable, columns: list[Column], has_id: str, known: set[str]
) -> _SplitColumns:
    """Find bool columns such as `train` and `is_test`, for split parts that are not `known`."""
    named = {c: _FLAGS[c.name.lower()] for c in columns if c.name.lower() in _FLAGS}
    flags = {
        column: part
        for column, part in named.items()
        if part not in known and _first_non_boolean(table, column, has_id) is None
    }
    parts = known | set(flags.values())
    # A lone column `train` may be about railways.
    is_plain = len(parts) > 1 or any("_" in column.name for column in flags)
    if "train" in parts and is_plain:
        return {column: {part: f"{values.truth(column)} = 1"} for column, part in flags.items()}
    return {}


def _other_word_columns(table: OpenTable, columns: list[Column], has_id: str) -> _SplitColumns:
    """Find columns of any name whose cells mostly name two or three parts of the split."""
    split_columns = {}
    for column in columns:
        if values.kind_of(table, column) is not Kind.TEXT:
            continue
        sample = [word.lower() for word in table.sample[column]]
        unclear = [word for word in sample if word in HELD_OUT_WORDS]
        if 2 * (sum(word in _PARTS for word in sample) + len(unclear)) > len(sample):
            used = _parts_used(table, column, has_id)
            if ("train" in used and unclear) or len(used) > 1:
                split_columns[column] = _split_from_words(table, column, has_id, used)
    return split_columns
