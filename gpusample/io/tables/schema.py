"""A record of how tables were read, by which later tables give a model the same inputs.

It is a list with an entry for each table, of plain values that JSON can hold.
"""

from typing import Any

from gpusample.io.tables.conversions import Conversion
from gpusample.io.tables.database import OpenTable
from gpusample.io.tables.roles import Roles
from gpusample.io.tables.sources import Overrides
from gpusample.io.tables.values import Kind

Schema = list[dict[str, Any]]
_ARGUMENTS = {
    "x": "features",
    "edge_attr": "edge_features",
    "edge_weight": "weight",
    "edge_type": "edge_type",
}


def describe(
    table: OpenTable, type_name: Any, roles: Roles, overrides: Overrides
) -> dict[str, Any]:
    """Return the entry of a table that has been read."""
    ids = {role: table.choice_of(column) for role, column in roles.id_columns(table).items()}
    read = (own for found in table.conversions.values() for own in found if own.kind != Kind.EMPTY)
    return {
        "type": list(type_name) if isinstance(type_name, tuple) else type_name,
        "ids": ids,
        "time": table.time and table.choice_of(table.time),
        "width": len(table.columns),
        "by_position": any(isinstance(conversion.column, int) for conversion in read),
        "unseen": sum(count for count, _ in table.unknown.values()),
        "overrides": overrides._asdict(),
        "conversions": {
            key: [conversion.plain() for conversion in conversions]
            for key, conversions in table.conversions.items()
        },
    }


def type_of(entry: dict[str, Any]) -> Any:
    """Return a table's node type or edge type, which is None in a homogeneous graph."""
    return tuple(entry["type"]) if isinstance(entry["type"], list) else entry["type"]


def is_nodes(entry: dict[str, Any]) -> bool:
    """Return whether an entry is that of a table of nodes."""
    return "id" in entry["ids"]


def choices_of(schema: Schema, timed: bool) -> dict[str, dict[Any, Any]]:
    """Return the fields of `Choices` that read tables as they were read before, less the labels."""
    found: dict[str, dict[Any, Any]] = {"time": {}}
    for entry in schema:
        type_name = type_of(entry)
        table_name = type_name or ("nodes" if is_nodes(entry) else "edges")
        for role, choice in entry["ids"].items():
            found.setdefault(role, {})[type_name] = choice
        if is_nodes(entry):
            found.setdefault("features", {})[type_name] = []
        for key, plain in entry["conversions"].items():
            given = [Conversion.of(own) for own in plain]
            role = _ARGUMENTS[key]
            found.setdefault(role, {})[type_name] = given if "features" in role else given[0]
        given_for_table = entry["overrides"] | {"time": entry["time"] if timed else None}
        for role, value in given_for_table.items():
            if value is not None:
                found.setdefault(role, {})[table_name] = value
    return found


def extra_features(schema: Schema) -> dict[Any, int]:
    """Return, by node type, the number of last columns of `x` that `tables` would not have read."""
    return {
        type_of(entry): sum(own["width"] for own in entry["conversions"]["x"] if own["is_extra"])
        for entry in schema
        if "x" in entry["conversions"]
    }


def uncategorized(schema: Schema | None) -> int:
    """Return the number of cells whose values were in none of their column's categories."""
    return sum(entry["unseen"] for entry in schema or [])


def check_tables(schema: Schema, edges: object, nodes: object) -> None:
    """Raise unless there is a table for each entry of `schema`, and no other."""
    for option, tables in ("edges", edges), ("--nodes", nodes):
        given = set(tables) if isinstance(tables, dict) else {None} if tables else set()
        wanted = {type_of(entry) for entry in schema if is_nodes(entry) == (option != "edges")}
        if given != wanted:
            raise ValueError(
                f"the model was trained with {_tables(wanted, option)}, and is given "
                f"{_tables(given, option)}"
            )


def _tables(types: set[Any], option: str) -> str:
    names = sorted(":".join(name) if isinstance(name, tuple) else name for name in types if name)
    if names:
        return f"{option} for {', '.join(names)}"
    return f"one table of {option}" if types else f"no {option}"


def check_alike(earlier: Schema, later: Schema | None) -> None:
    """Raise unless `later` tables gave the same columns, in the same places."""

    def columns(schema: Schema) -> dict[Any, Any]:
        return {
            (type_of(entry), key): [own | {"means": None} for own in conversions]
            for entry in schema
            for key, conversions in entry["conversions"].items()
        }

    if later is None or columns(earlier) != columns(later):
        raise ValueError("this graph's columns were not read as the model's were; give its tables")
    widths = {(type_of(entry), is_nodes(entry)): entry["width"] for entry in later}
    for entry in earlier:
        width = widths.get((type_of(entry), is_nodes(entry)))
        if entry["by_position"] and width != entry["width"]:
            raise ValueError(
                f"the model knows columns of the {'nodes' if is_nodes(entry) else 'edges'} only by "
                f"their positions among {entry['width']}, and the table has {width}"
            )
