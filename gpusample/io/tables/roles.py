"""Finds the column that each role means, in each table."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from gpusample.core.graph import EdgeType
from gpusample.io.tables import ids as guesses
from gpusample.io.tables.conversions import Conversion
from gpusample.io.tables.database import Choice, Column, OpenTable
from gpusample.io.tables.features import EdgeColumns, Picks
from gpusample.io.tables.labels import TASKS
from gpusample.io.tables.numbering import IdColumn, NodeColumns
from gpusample.io.tables.text import TextTable
from gpusample.io.tables.times import TimeCandidates
from gpusample.pyg.graph import ends_of

T = TypeVar("T")
ByType: TypeAlias = T | Mapping[str, T] | Mapping[EdgeType, T] | Mapping[str | EdgeType, T] | None
_EDGE_ROLES = ("weight", "edge_features", "edge_label", "edge_type")


@dataclass(frozen=True)
class Choices:
    """What the user chose, each for all tables or by type."""

    source: ByType[Choice] = None
    target: ByType[Choice] = None
    id: ByType[Choice] = None
    label: ByType[Choice] = None
    time: ByType[Choice] = None
    features: ByType[Choice | Iterable[Choice]] = None
    weight: ByType[Choice] = None
    edge_features: ByType[Choice | Iterable[Choice]] = None
    edge_label: ByType[Choice] = None
    edge_type: ByType[Choice] = None
    task: str | None = None
    header: ByType[bool] = None
    delimiter: ByType[str] = None
    encoding: ByType[str] = None

    @classmethod
    def of(cls, columns: Mapping[str, Any]) -> "Choices":
        """Build the choices from the `columns` dict of `prepare`, and check its keys."""
        roles = vars(cls())
        strays = columns.keys() - roles.keys()
        if strays:
            raise ValueError(f"columns has the key {min(strays)!r}, and not one of {list(roles)}")
        return cls(**columns)


class Roles:
    """The user's choices of columns, matched with the open tables."""

    def __init__(
        self,
        choices: Choices,
        edges: dict[EdgeType | None, OpenTable],
        nodes: dict[str | None, OpenTable],
    ) -> None:
        self._edges, self._nodes, self._task = edges, nodes, choices.task
        if choices.task is not None and (choices.task not in TASKS or choices.label is None):
            raise ValueError(
                f"task must be one of {list(TASKS)} beside a label, and is {choices.task!r}"
            )
        self._settled: dict[OpenTable, Column] = {}  # a node table's ids, where its edges decide
        self._chosen: dict[OpenTable, dict[str, list[Any]]] = {
            table: {} for table in (*edges.values(), *nodes.values())
        }
        for role in ("source", "target", *_EDGE_ROLES):
            self._assign(role, getattr(choices, role), edges, "edges")
        for role in ("id", "label", "features"):
            self._assign(role, getattr(choices, role), nodes, "nodes")
        timed: dict[Any, OpenTable] = {"edges": edges[None]} if None in edges else edges | nodes
        if None in nodes:
            timed["nodes"] = nodes[None]
        self._assign(
            "time", choices.time, edges if isinstance(choices.time, int) else timed, "times"
        )
        labelled = [key for key, table in nodes.items() if "label" in self._chosen[table]]
        if len(labelled) > 1:
            raise ValueError(f"label fits the node types {labelled}; give it as {{type: column}}")
        self._detect_headers()
        for table in nodes.values():
            self._settle_ids(table)
        self._find_whole_ids()
        for edge_type, table in edges.items():
            with table.db.naming(table.name):
                chosen = {"source", "target"} & self._chosen[table].keys()
                if not chosen:
                    guesses.check_guess(table, self._ids(table))
                if edge_type is None:
                    guesses.check_one_kind(table, self._ids(table), bool(chosen))

    def id_columns(self, table: OpenTable) -> dict[str, Column]:
        """Return a table's columns of ids, by role."""
        return dict(zip(self._id_roles(table), self._ids(table), strict=True))

    def edge_columns(self, table: OpenTable) -> EdgeColumns:
        """Return the columns of a table of edges, by role."""
        source, target = self._ids(table)
        if source == target:
            raise ValueError(f"{source} is both the source and the target; choose the other too")
        weight, features, label, kind = (self._picks(table, role) for role in _EDGE_ROLES)
        column = self._chosen_column(table, "edge_label")
        if column in dict([*(weight or []), *(features or [])]):
            raise ValueError(f"{column} is the edge_label, so it cannot be a weight or a feature")
        return EdgeColumns(source, target, weight or [], features, label or [], kind or [])

    def node_columns(self, table: OpenTable) -> NodeColumns:
        """Return the id, label and feature columns of a table of nodes."""
        features, label = self._picks(table, "features"), self._chosen_column(table, "label")
        if label in dict(features or []):
            raise ValueError(f"{label} is the label, so it cannot be among the features")
        return NodeColumns(self._ids(table)[0], label, features, self._task)

    def time_candidates(self, table: OpenTable) -> TimeCandidates:
        """Return the columns that a table's times may come from."""
        with table.db.naming(table.name):
            ids = self._ids(table)
            label = self._chosen_column(table, "label") or self._chosen_column(table, "edge_label")
            free = [column for column in table.columns if column not in (*ids, label)]
            has_ids = " AND ".join(f"{table.key(column)} IS NOT NULL" for column in ids)
            return TimeCandidates(self._chosen_column(table, "time"), free, has_ids)

    def ends(self, node_type: str | None) -> list[IdColumn]:
        """Return the edge tables' columns that name nodes of `node_type`."""
        return [
            (table, column)
            for table in self._edges.values()
            for end, column in self._typed_ids(table)
            if end == node_type
        ]

    def _assign(self, role: str, given: object, tables: Mapping[T, OpenTable], what: str) -> None:
        """Record the user's choice for `role` with each table that it is meant for."""
        if given is None:
            return
        if not tables:
            raise ValueError(f"{role} chooses a column of the {what}, and there is no such table")
        if isinstance(given, Mapping):
            for type_name, choices in given.items():
                if type_name not in tables:
                    raise ValueError(
                        f"{role} has the key {type_name!r}, and not one of {list(tables)}"
                    )
                self._chosen[tables[type_name]][role] = _listed(role, choices)
            return
        if role.endswith("features"):
            for table in tables.values():
                self._chosen[table][role] = []
        for choice in _listed(role, given):
            having = [t for t in tables.values() if not isinstance(choice, str) or t.named(choice)]
            # Where none has it, or each table needs it, looking for it gives the error.
            if not having or role in ("source", "target", "id"):
                having = list(tables.values())
            for table in having:
                self._chosen[table].setdefault(role, []).append(choice)

    def _chosen_column(self, table: OpenTable, role: str) -> Column | None:
        picks = self._picks(table, role)
        return picks[0][0] if picks else None

    def _picks(self, table: OpenTable, role: str) -> Picks | None:
        """Return the columns that were chosen for `role`, or None if there was no choice."""
        if role not in self._chosen[table]:
            return None
        return [
            (table.find(_choice(own), role), own if isinstance(own, Conversion) else None)
            for own in self._chosen[table][role]
        ]

    def _id_roles(self, table: OpenTable) -> tuple[str, ...]:
        return ("source", "target") if table in self._edges.values() else ("id",)

    def _ids(self, table: OpenTable) -> list[Column]:
        chosen = [self._chosen_column(table, role) for role in self._id_roles(table)]
        if len(chosen) > 1:
            return guesses.guess_ends(table, *chosen)
        usual = guesses.named_ids(table) or table.columns
        return [chosen[0] or self._settled.get(table, usual[0])]

    def _typed_ids(self, table: OpenTable) -> list[tuple[str | None, Column]]:
        """Return a table's columns of ids, each with its node type."""
        types = [ends_of(key) for key, other in self._edges.items() if other is table]
        node_types = (
            types[0] if types else [key for key, other in self._nodes.items() if other is table]
        )
        with table.db.naming(table.name):
            return list(zip(node_types, self._ids(table), strict=True))

    def _detect_headers(self) -> None:
        """Decide whether each text table has a header."""
        for table, chosen in self._chosen.items():
            if isinstance(table, TextTable):
                ids = [column for _, column in self._typed_ids(table)]
                words = [_choice(own) for role in chosen.values() for own in role]
                named = any(table.named(word) for word in words if isinstance(word, str))
                named = named or guesses.are_usual(table, ids)
                table.detect_header(ids, named, functools.partial(self._names_are_ids, table))
            names = [column.name for column in table.columns[:3]]
            is_guessed = chosen.keys().isdisjoint(self._id_roles(table))
            if is_guessed and list(map(bool, names)) == [True, False, False]:
                raise ValueError(
                    f"{table.name}: its first row, {names[0]!r}, looks like a title; remove it"
                )

    def _settle_ids(self, table: OpenTable) -> None:
        """Take the first column as the ids, not one named `id`, if the edges name more of it."""
        ((node_type, named),) = self._typed_ids(table)
        first = table.columns[0]
        if named == first or "id" in self._chosen[table] or not first.name:
            return
        edges, end = self.ends(node_type)[0]
        with table.db.naming(f"{edges.name} and {table.name}"):
            some = f"SELECT {edges.key(end)} FROM {edges.rows} LIMIT 2048"
            counts = (
                f"count(DISTINCT {c.text}) FILTER ({c.text} IN ({some}))" for c in (first, named)
            )
            ((in_first, in_named),) = table.db.rows(f"SELECT {', '.join(counts)} FROM {table.rows}")
        if in_first > in_named:
            self._settled[table] = first

    def _find_whole_ids(self) -> None:
        """Let `101.0` be the id 101 where ids are whole numbers, unless a node table has both."""
        by_type: dict[str | None, list[IdColumn]] = {}
        for table in self._chosen:
            for node_type, column in self._typed_ids(table):
                by_type.setdefault(node_type, []).append((table, column))
        for node_type, columns in by_type.items():
            nodes = self._nodes.get(node_type)
            with columns[-1][0].db.naming(" and ".join({table.name: 0 for table, _ in columns})):
                are_whole = all(guesses.has_whole_ids(*pair) for pair in columns)
                cells = {*nodes.sample.get(columns[-1][1], [])} if nodes else set()
            if are_whole and not any(f"{cell}.0" in cells for cell in cells):
                for table, column in columns:
                    table.whole_ids.add(column)

    def _names_are_ids(self, table: OpenTable) -> bool:
        """Return whether the supposed name of one of a table's columns of ids is itself an id."""
        for other in reversed(self._chosen):  # nodes first, which are fewer
            tests = [
                (f"{other.key(column)} = ?", id_column.name)
                for node_type, id_column in self._typed_ids(table)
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


def _choice(given: Any) -> Any:
    return given.column if isinstance(given, Conversion) else given


def _listed(role: str, given: object) -> list[Choice]:
    several = (
        role.endswith("features") and isinstance(given, Iterable) and not isinstance(given, str)
    )
    return list(given) if several else [given]  # type: ignore[call-overload, list-item]
