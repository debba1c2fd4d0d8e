"""A record of how tables were read, by which later tables give a model the same inputs.

It is a list with an entry for each table, of plain values that JSON can hold.
"""

from typing import Any

from gpusample.io.reverses import is_time_name
from gpusample.io.tables import values
from gpusample.io.tables.conversions import Conversion
from gpusample.io.tables.database import OpenTable
from gpusample.io.tables.roles import Roles
from gpusample.io.tables.sources import Overrides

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
    unused = [c for c in table.columns if table.column_roles.get(c, "left").startswith("left")]
    times = [c for c in unused if is_time_name(c.name) or values.kind_of(table, c).name == "DATE"]
    return {
        "type": list(type_name) if isinstance(type_name, tuple) else type_name,
        "ids": ids,
        "time": table.time and table.choice_of(table.time),
        "unread_time": table.choice_of(times[0]) if times else None,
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


def stand_ins(schema: Schema) -> dict[Any, dict[int, float]]:
    """Return, by node type, the columns of `x` that had gaps, with the value that fills them."""
    found: dict[Any, dict[int, float]] = {}
    for entry in filter(is_nodes, schema):
        start, own = 0, found.setdefault(type_of(entry), {})
        for conversion in entry["conversions"].get("x", []):
            if conversion["has_gaps"]:
                own |= dict(enumerate(conversion["means"], start))
            start += conversion["width"]
    return found
