"""Opens the tables that the arguments name, and finds the column that each role means."""

import functools
import os
import re
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from gpusample.core.graph import EdgeType
from gpusample.io.tables.columns import Candidates
from gpusample.io.tables.database import Choice, Column, Database, OpenTable, literal
from gpusample.io.tables.numbering import EdgeColumns, IdColumn, NodeColumns
from gpusample.io.tables.text import TextTable, head_bytes, is_gzipped

_PARQUET = b"PAR1"
_SUFFIX = re.compile(r"\.(parquet|pq|(csv|tsv|tab|txt|dat|edges|edgelist)(\.gz)?)$", re.IGNORECASE)
_FRAMES = ("DataFrame", "LazyFrame", "Table", "RecordBatch")
_LIBRARIES = {"pandas": "pandas", "polars": "Polars", "pyarrow": "Arrow"}
_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}
_OTHER_KINDS = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"ARROW1": "an Arrow file",
    b"SQLite format": "an SQLite database",
    b'{"': "JSON",
    b"[{": "JSON",
}
T = TypeVar("T")
ByType: TypeAlias = T | Mapping[str, T] | Mapping[EdgeType, T] | Mapping[str | EdgeType, T] | None
_USUAL_NAMES = {
    "source": ("source", "src", "from"),
    "target": ("target", "dst", "to"),
    "id": ("id",),
}


def is_frame(value: object) -> bool:
    """Return whether `value` is a pandas, Polars or Arrow frame."""
    return _library(value) is not None


def is_table(path: Path) -> bool:
    """Return whether a path is named like a table, or is a folder of such files."""
    if path.is_dir():
        parts = _parts(path)
        return bool(parts) and all(_SUFFIX.search(f.name) or f.match("part-*") for f in parts)
    return bool(_SUFFIX.search(path.name)) and not zipfile.is_zipfile(path)


def open_table(db: Database, given: object, role: str, id_columns: int) -> OpenTable:
    """Open a file, a folder of parts or a data frame as a table.

    `role` is what messages call a frame, which has no name. `id_columns` is the number of columns
    of ids, which helps to find a text file's separator.
    """
    if library := _library(given):
        name = f"{role} ({library})"
        with db.naming(name):
            return _typed(db, name, db.register(_scannable(given, library)))
    if not isinstance(given, str | os.PathLike):
        raise TypeError(
            f"{role} must be the path of a table, or a pandas, Polars or Arrow frame, "
            f"not {type(given).__name__}"
        )
    name, path = os.fspath(given), Path(given).expanduser()
    if not (name and (path.is_file() or path.is_dir())):
        hint = "download it first" if "://" in name else "give a table's file or a folder of parts"
        raise FileNotFoundError(f"{name} is not a file or a folder on this machine; {hint}")
    with db.naming(name):
        return _open_files(db, name, path, id_columns)


def _open_files(db: Database, name: str, path: Path, id_columns: int) -> OpenTable:
    if path.is_dir():
        _check_folders(path)
    heads = {file: head_bytes(file, 16) for file in (_parts(path) if path.is_dir() else [path])}
    files = [file for file, head in heads.items() if head]
    if not files:
        raise ValueError("it is empty")
    for file in files:
        for magic, kind in _OTHER_KINDS.items():
            if heads[file].startswith(magic):
                raise ValueError(f"{file.name} is {kind}; save the table as CSV or Parquet")
    parquet = [file for file in files if heads[file].startswith(_PARQUET)]
    others = sorted(set(files) - set(parquet))
    if parquet and others:
        raise ValueError(
            f"{parquet[0].name} is Parquet, and {others[0].name} is not; move one away"
        )

    folders = {f: [part for part in f.relative_to(path).parts[:-1] if "=" in part] for f in files}
    hive = any(folders.values())
    links = [db.link(file, ".gz" if is_gzipped(file) else ".part", folders[file]) for file in files]
    if not parquet:
        return TextTable(db, name, files, links, hive, id_columns)
    options = f"union_by_name = true, hive_partitioning = {hive}, hive_types_autocast = false"
    return _typed(db, name, f"read_parquet([{', '.join(map(literal, links))}], {options})")


def _typed(db: Database, name: str, source: str) -> OpenTable:
    """Open an SQL source whose columns have their own names and types."""
    return OpenTable(
        db, name, source, [Column(at, *column) for at, column in enumerate(db.columns(source))]
    )


def _check_folders(folder: Path) -> None:
    """Raise if a folder is a Delta or Hudi table, or has a subfolder that is no partition."""
    for path in sorted(filter(Path.is_dir, folder.iterdir())):
        if path.name in _LOGS:
            raise ValueError(
                f"it is a {_LOGS[path.name]} table, whose files may hold deleted rows; "
                "export it as Parquet, or give it as a data frame"
            )
        if "=" in path.name:
            _check_folders(path)
        elif not path.name.startswith(("_", ".")) and any(path.iterdir()):
            raise ValueError(
                f"{path} is a folder, and no partition such as year=2024; move its parts up, or "
                "move it away"
            )


def _parts(folder: Path) -> list[Path]:
    """Return a folder's files and its partitions', less those that Spark hides, like `_SUCCESS`."""
    files = []
    for path in sorted(folder.iterdir(), key=_counting_order):
        if path.is_dir() and "=" in path.name:
            files += _parts(path)
        elif path.is_file() and not path.name.startswith(("_", ".")):
            files.append(path)
    return files


def _counting_order(path: Path) -> str:
    """Return a sort key that puts `part-2` before `part-10`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)


def _library(value: object) -> str | None:
    """Return the name of the library that a data frame is from, or None for any other value."""
    kinds = [kind for kind in type(value).__mro__ if kind.__name__ in _FRAMES]
    found = (_LIBRARIES.get(kind.__module__.partition(".")[0]) for kind in kinds)
    return next(filter(None, found), None)


def _scannable(frame: Any, library: str) -> object:
    """Return a frame that can be read many times, with a named pandas index as a column."""
    if library == "pandas":
        names = [name for name in frame.index.names if name and name not in frame.columns]
        return _without_zones(frame.reset_index(names) if names else frame)
    return frame.collect() if hasattr(frame, "collect") else frame


def _without_zones(frame: Any) -> Any:
    """Convert a pandas frame's zoned times to plain UTC where they have nanoseconds.

    From a column with a time zone, DuckDB reads only microseconds.
    """
    frame = frame.copy(deep=False)
    for at, dtype in enumerate(frame.dtypes):
        if not hasattr(dtype, "tz"):
            continue
        dates = frame.iloc[:, at].dt
        if dates.nanosecond.any():
            frame.isetitem(at, dates.tz_convert(None))
    return frame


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
        self._edges, self._nodes = edges, nodes
        self._chosen: dict[OpenTable, dict[str, list[Choice]]] = {
            table: {} for table in (*edges.values(), *nodes.values())
        }
        for role in ("source", "target"):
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

    def edge_columns(self, table: OpenTable) -> EdgeColumns:
        """Return the source and target columns of a table of edges."""
        source, target = self._ids(table)
        if source == target:
            raise ValueError(f"{source} is both the source and the target; choose the other too")
        return EdgeColumns(source, target)

    def node_columns(self, table: OpenTable) -> NodeColumns:
        """Return the id, label and feature columns of a table of nodes."""
        chosen, label = self._chosen[table].get("features"), self._chosen_column(table, "label")
        features = None if chosen is None else [table.find(choice, "features") for choice in chosen]
        if label in (features or ()):
            raise ValueError(f"{label} is the label, so it cannot be among the features")
        return NodeColumns(self._ids(table)[0], label, features)

    def time_candidates(self, table: OpenTable) -> Candidates:
        """Return the columns that a table's times may come from."""
        with table.db.naming(table.name):
            ids, label = self._ids(table), self._chosen_column(table, "label")
            free = [column for column in table.columns if column not in (*ids, label)]
            has_ids = " AND ".join(f"{table.key(column)} IS NOT NULL" for column in ids)
            return Candidates(self._chosen_column(table, "time"), free, has_ids)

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
        if role == "features":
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
        chosen = self._chosen[table].get(role)
        return table.find(chosen[0], role) if chosen else None

    def _id_roles(self, table: OpenTable) -> tuple[str, ...]:
        return ("source", "target") if table in self._edges.values() else ("id",)

    def _ids(self, table: OpenTable) -> list[Column]:
        roles = self._id_roles(table)
        return [
            self._chosen_column(table, role) or table.find(at, role)
            for at, role in enumerate(roles)
        ]

    def _typed_ids(self, table: OpenTable) -> list[tuple[str | None, Column]]:
        """Return a table's columns of ids, each with its node type."""
        types = [
            (key or (None, None, None))[::2] for key, other in self._edges.items() if other is table
        ]
        node_types = (
            types[0] if types else [key for key, other in self._nodes.items() if other is table]
        )
        with table.db.naming(table.name):
            return list(zip(node_types, self._ids(table), strict=True))

    def _detect_headers(self) -> None:
        """Decide whether each text table has a header, and check the default columns of ids."""
        for table, chosen in self._chosen.items():
            if isinstance(table, TextTable):
                ids = [column for _, column in self._typed_ids(table)]
                words = [
                    choice for role in chosen.values() for choice in role if isinstance(choice, str)
                ]
                named = any(map(table.named, words))
                table.detect_header(ids, named, functools.partial(self._names_are_ids, table))
            with table.db.naming(table.name):
                self._check_defaults(table)

    def _check_defaults(self, table: OpenTable) -> None:
        """Raise or warn if the header suggests that the first columns are not the ids."""
        for role, column in zip(self._id_roles(table), self._ids(table), strict=True):
            if role in self._chosen[table] or not table.has_names:
                continue
            if role != "id" and column.name in ("", "Unnamed: 0"):
                raise ValueError(
                    f"column {column.position} has no name, so it may hold row numbers, or a title "
                    f"may be in the way; choose the {role}: {table.listing()}"
                )
            if [bool(other.name) for other in table.columns[:3]] == [True, False, False]:
                raise ValueError(f"its first row, {column.name!r}, looks like a title; remove it")
            likely = [other for other in table.columns if other.name.lower() in _USUAL_NAMES[role]]
            if likely and column not in likely:
                table.warn(f"the {role} is {column} by default, and not {likely[0]}")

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


def _listed(role: str, given: object) -> list[Choice]:
    several = role == "features" and isinstance(given, Iterable) and not isinstance(given, str)
    return list(given) if several else [given]  # type: ignore[call-overload, list-item]
