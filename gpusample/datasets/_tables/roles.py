"""Which column of which table each argument of `tables` means."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from gpusample.core.edge_types import EdgeType
from gpusample.datasets._tables.delimited import TextTable
from gpusample.datasets._tables.edges import EdgeColumns
from gpusample.datasets._tables.nodes import IdColumn, NodeColumns
from gpusample.datasets._tables.table import Choice, Column, Table
from gpusample.datasets._tables.time_columns import Candidates

T = TypeVar("T")
ByType: TypeAlias = T | Mapping[str, T] | Mapping[EdgeType, T] | Mapping[str | EdgeType, T] | None
_USUAL_NAMES = {
    "source": ("source", "src", "from"),
    "target": ("target", "dst", "to"),
    "id": ("id",),
}


@dataclass(frozen=True)
class Choices:
    """The columns that the user chose, each for all tables or by type."""

    source: ByType[Choice] = None
    target: ByType[Choice] = None
    id: ByType[Choice] = None
    label: ByType[Choice] = None
    time: ByType[Choice] = None
    features: ByType[Choice | Iterable[Choice]] = None

    @classmethod
    def of(cls, columns: Mapping[str, Any]) -> "Choices":
        if strays := columns.keys() - set(roles := vars(cls())):
            raise ValueError(f"columns has the key {min(strays)!r}, and not one of {list(roles)}")
        return cls(**columns)


class Roles:
    """The choices, matched with the open tables."""

    def __init__(
        self, choices: Choices, edges: dict[EdgeType | None, Table], nodes: dict[str | None, Table]
    ) -> None:
        self._edges, self._nodes = edges, nodes
        self._chosen: dict[Table, dict[str, list[Choice]]] = {
            table: {} for table in (*edges.values(), *nodes.values())
        }
        for role in ("source", "target"):
            self._share(role, getattr(choices, role), edges, "edges")
        for role in ("id", "label", "features"):
            self._share(role, getattr(choices, role), nodes, "nodes")
        timed: dict[Any, Table] = {"edges": edges[None]} if None in edges else edges | nodes
        if None in nodes:
            timed["nodes"] = nodes[None]
        self._share(
            "time", choices.time, edges if isinstance(choices.time, int) else timed, "times"
        )
        if len(labelled := [t for t, table in nodes.items() if "label" in self._chosen[table]]) > 1:
            raise ValueError(f"label fits the node types {labelled}; give it as {{type: column}}")
        self._settle_headers()

    def edge_columns(self, table: Table) -> EdgeColumns:
        source, target = self._ids(table)
        if source == target:
            raise ValueError(f"{source} is both the source and the target; choose the other too")
        return EdgeColumns(source, target)

    def node_columns(self, table: Table) -> NodeColumns:
        chosen, label = self._chosen[table].get("features"), self._one(table, "label")
        features = None if chosen is None else [table.find(own, "features") for own in chosen]
        if label in (features or ()):
            raise ValueError(f"{label} is the label, so it cannot be among the features")
        return NodeColumns(self._ids(table)[0], label, features)

    def time_candidates(self, table: Table) -> Candidates:
        with table.db.naming(table.name):
            ids, label = self._ids(table), self._one(table, "label")
            free = [column for column in table.columns if column not in (*ids, label)]
            has_ids = " AND ".join(f"{table.key(column)} IS NOT NULL" for column in ids)
            return Candidates(self._one(table, "time"), free, has_ids)

    def ends(self, node_type: str | None) -> list[IdColumn]:
        """The columns of edges that name nodes of a type."""
        return [
            (table, column)
            for table in self._edges.values()
            for end, column in self._typed_ids(table)
            if end == node_type
        ]

    def _share(self, role: str, given: object, tables: Mapping[T, Table], what: str) -> None:
        """Notes a choice for the tables that it is meant for."""
        if given is None:
            return
        if not tables:
            raise ValueError(f"{role} chooses a column of the {what}, and there is no such table")
        if isinstance(given, Mapping):
            for owner, own in given.items():
                if owner not in tables:
                    raise ValueError(f"{role} has the key {owner!r}, and not one of {list(tables)}")
                self._chosen[tables[owner]][role] = _listed(role, own)
            return
        for table in tables.values() if role == "features" else ():
            self._chosen[table][role] = []
        for choice in _listed(role, given):
            having = [t for t in tables.values() if not isinstance(choice, str) or t.named(choice)]
            # Where none has it, or each table needs it, looking for it gives the error.
            for table in (
                tables.values() if not having or role in ("source", "target", "id") else having
            ):
                self._chosen[table].setdefault(role, []).append(choice)

    def _one(self, table: Table, role: str) -> Column | None:
        return next(
            (table.find(choice, role) for choice in self._chosen[table].get(role, ())), None
        )

    def _id_roles(self, table: Table) -> tuple[str, ...]:
        return ("source", "target") if table in self._edges.values() else ("id",)

    def _ids(self, table: Table) -> list[Column]:
        roles = self._id_roles(table)
        return [self._one(table, role) or table.find(at, role) for at, role in enumerate(roles)]

    def _typed_ids(self, table: Table) -> list[tuple[str | None, Column]]:
        """A table's columns of ids, each with its node type."""
        types = [(key or (None,) * 3)[::2] for key, own in self._edges.items() if own is table]
        owners = types[0] if types else [key for key, own in self._nodes.items() if own is table]
        with table.db.naming(table.name):
            return list(zip(owners, self._ids(table), strict=True))

    def _settle_headers(self) -> None:
        for table, chosen in self._chosen.items():
            if isinstance(table, TextTable):
                ids = [column for _, column in self._typed_ids(table)]
                words = [own for role in chosen.values() for own in role if isinstance(own, str)]
                named = any(map(table.named, words))
                table.settle_header(ids, named, functools.partial(self._names_are_ids, table))
            with table.db.naming(table.name):
                self._check_defaults(table)

    def _check_defaults(self, table: Table) -> None:
        """Objects where the header suggests that the first columns are not the ids."""
        for role, column in zip(self._id_roles(table), self._ids(table), strict=True):
            if role in self._chosen[table] or not table.has_names:
                continue
            if role != "id" and column.name in ("", "Unnamed: 0"):
                raise ValueError(
                    f"column {column.position} has no name, so it may hold row numbers, or a title "
                    f"may be in the way; choose the {role}: {table.listing()}"
                )
            if [bool(own.name) for own in table.columns[:3]] == [True, False, False]:
                raise ValueError(f"its first row, {column.name!r}, looks like a title; remove it")
            likely = [own for own in table.columns if own.name.lower() in _USUAL_NAMES[role]]
            if likely and column not in likely:
                table.warn(f"the {role} is {column} by default, and not {likely[0]}")

    def _names_are_ids(self, table: Table) -> bool:
        """Whether the supposed name of one of a table's columns of ids is itself an id."""
        for other in reversed(self._chosen):  # nodes first, which are fewer
            tests = [
                (f"{other.key(column)} = ?", own.name)
                for node_type, own in self._typed_ids(table)
                for other_type, column in self._typed_ids(other)
                if other_type == node_type
            ]
            if tests:
                conditions, names = zip(*tests, strict=True)
                query = f"SELECT 1 FROM {other.rows} WHERE {' OR '.join(conditions)} LIMIT 1"
                with other.db.naming(other.name):
                    if other.db.rows(query, *names, label=f"Looking for a header in {table.name}"):
                        return True
        return False


def _listed(role: str, given: object) -> list[Choice]:
    several = role == "features" and isinstance(given, Iterable) and not isinstance(given, str)
    return list(given) if several else [given]  # type: ignore[call-overload, list-item]
