"""A DuckDB session that reads only local files, and a table that is open in it."""

import contextlib
import errno
import functools
import importlib.util
import itertools
import numbers
import os
import re
import tempfile
import textwrap
import urllib.parse
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gpusample.core import tuning
from gpusample.core.reporting import warn_once
from gpusample.io.arrays import DISK_FULL, Bar, Sink

_MEMORY = "2GiB"  # beyond it, joins and sorts go to the disk
_VECTOR = 2048  # rows, the unit in which DuckDB hands results over
_MOST_WAITING = 2**16  # rows that came before their turn
_POLL_SECONDS = 0.2
_FULL_DISK = (*map(os.strerror, DISK_FULL), "max_temp_directory_size")  # in DuckDB's messages
_SETTINGS = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_persistent_secrets": False,
    "python_enable_replacements": False,
    "enable_external_file_cache": False,
    "pandas_analyze_sample": 2**40,  # from a sample of whole numbers, it would round any others
    "memory_limit": _MEMORY,
    "preserve_insertion_order": True,  # which holds for a query with no join or grouping
    # The ids are the hash table of each join, and the edges stream past it, as written. A long
    # `IN (...)` would become one more join, which runs for all rows and may change their order.
    "disabled_optimizers": "join_order,build_side_probe_side,in_clause",
}
Choice = str | int  # a column's name, or its position from 0
_SAMPLE_ROWS = 2048
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "-", "?", "\\n")
_INTEGER = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER")
_EXACT_BELOW = {"FLOAT": 2**24, "DOUBLE": 2**53}
_MOST_NAMES = 40  # in one line of a table's summary


def literal(text: object) -> str:
    """Return `text` as an SQL string literal."""
    return "'" + str(text).replace("'", "''") + "'"


class Database:
    """One connection, with progress bars for its long queries.

    Text from the user never becomes SQL. A file is opened through a symbolic link with a generated
    name, since DuckDB takes a path for a glob pattern, and a column is named by its position.
    """

    def __init__(self, connection: Any, links: Path, spill: Path, sink: Sink) -> None:
        self._connection, self._links, self._spill, self.sink = connection, links, spill, sink
        self._numbers = itertools.count()
        self._linked: dict[str, Path] = {}

    def new_name(self) -> str:
        """Return an unused name for a table or a type."""
        return f"t{next(self._numbers)}"

    def link(self, file: Path, suffix: str, partitions: Sequence[str] = ()) -> str:
        """Return a safely named link to `file`, below the folders of its `key=value` partitions."""
        folder = self._links.joinpath(*(urllib.parse.quote(part, "=%") for part in partitions))
        folder.mkdir(parents=True, exist_ok=True)
        link = folder / f"{self.new_name()}{suffix}"
        link.symlink_to(file.resolve())
        self._linked[str(link)] = self._linked.get(str(file), file)
        return str(link)

    def copy_of(self, file: Path) -> Path:
        """Return a path for a converted copy of `file`, which messages call by that file's name."""
        copy = self._spill / self.new_name()
        self._linked[str(copy)] = self._linked.get(str(file), file)
        return copy

    @contextlib.contextmanager
    def text_file(self, text: str) -> Iterator[str]:
        """Yield the path of a temporary file that holds `text`."""
        with tempfile.NamedTemporaryFile(dir=self._links) as file:
            file.write(text.encode())
            file.flush()
            yield file.name

    def register(self, frame: object, name: str = "") -> str:
        """Make a data frame available to queries, and return its name in them."""
        name = name or self.new_name()
        self._connection.register(name, frame)
        return name

    def columns(self, source: str) -> list[tuple[str, str]]:
        """Return the name and the type of each column of `source`."""
        return [row[:2] for row in self.rows(f"DESCRIBE SELECT * FROM {source}")]

    def rows(self, query: str, *values: object, label: str = "") -> list[tuple[Any, ...]]:
        """Run a query and return all its rows. With a `label`, show a progress bar."""
        with self.sink.bar(label, 100 if label else 0, "%") as bar:
            self._execute(query, values, bar)
            return self._connection.fetchall()

    def chunks(
        self, query: str, width: int, label: str = "", total: int | None = 0
    ) -> Iterator[list[np.ndarray]]:
        """Yield a query's columns in chunks, sized for rows of `width` numbers.

        The bar counts the rows, since DuckDB reports no progress while it streams them.
        """
        vectors = max(1, tuning.CHUNK_BYTES // 16 // (8 * width * _VECTOR))
        with self.sink.bar(label, total) as bar:
            self._execute(query, (), None)
            while len(frame := self._connection.fetch_df_chunk(vectors)):
                yield [column.to_numpy() for _, column in frame.items()]
                bar.update(len(frame))

    def ordered_chunks(self, query: str, width: int) -> Iterator[list[np.ndarray]]:
        """Yield a query's columns in chunks, sorted by its first column, which is left out.

        That column is called `place`, and counts the rows from 0.

        A join promises no order, but moves rows far only when it spills. So they are put back as
        they come, and DuckDB sorts the rest once too many have to wait.
        """
        done = 0
        waiting: list[np.ndarray] = []
        for cells in self.chunks(query, width):
            if waiting:
                cells = [np.concatenate(pair) for pair in zip(waiting, cells, strict=True)]
            due = np.arange(done, done + len(cells[0]))
            if (cells[0] != due).any():
                order = cells[0].argsort(kind="stable")
                cells = [column[order] for column in cells]
            ready = int(np.count_nonzero(cells[0] == due))
            yield [column[:ready] for column in cells[1:]]
            done += ready
            waiting = [column[ready:] for column in cells] if ready < len(due) else []
            if len(due) - ready > _MOST_WAITING:
                rest = f"SELECT * EXCLUDE place FROM ({query}) WHERE place >= {done} ORDER BY place"
                yield from self.chunks(rest, width)
                return

    def _execute(self, query: str, values: Sequence[object], bar: Bar | None) -> None:
        """Run a query on another thread, so that this one can move the bar and be interrupted."""
        done = 0
        with ThreadPoolExecutor(1, "gpusample") as pool:
            running = pool.submit(self._connection.execute, query, values)
            try:
                while not wait([running], _POLL_SECONDS).done:
                    if bar is None:
                        continue
                    now = int(self._connection.query_progress())
                    if now > done:
                        bar.update(now - done)
                        done = now
            except BaseException:
                self._connection.interrupt()
                raise
        running.result()
        if bar is not None:
            bar.update(100 - done)

    @contextlib.contextmanager
    def naming(self, name: str) -> Iterator[None]:
        """Put a table's name in front of an error that is raised while it is read."""
        import duckdb

        try:
            yield
        except (duckdb.Error, ValueError) as error:
            text = str(error)
            if isinstance(error, duckdb.Error):  # the rest is advice on options that users lack
                text = text.partition("\n\n")[0].partition("\nPossible")[0].split("Error: ", 1)[-1]
            if "state machine" in text:
                text = "it has two kinds of line end, such as CRLF and LF, or a quote out of place"
            if "when sniffing" in text:
                text = "its rows are not split alike by any one delimiter; give the delimiter"
            for link, file in reversed(self._linked.items()):  # t10 before t1
                text = text.replace(link, str(file))
            if any(sign in text for sign in _FULL_DISK):
                raise OSError(errno.ENOSPC, f"the disk is too full for {name}") from error
            raise ValueError(f"{name}: {text}") from error


def require_duckdb() -> None:
    """Raise an `ImportError` unless the `tables` extra is installed."""
    for package in ("duckdb", "pandas"):
        if importlib.util.find_spec(package) is None:
            advice = "tables need the `tables` extra; run `pip install duckdb pandas`"
            raise ImportError(advice, name=package)


@contextlib.contextmanager
def connected(sink: Sink) -> Iterator[Database]:
    """Yield an in-memory database, which spills to the sink's folder."""
    require_duckdb()
    import duckdb

    with tempfile.TemporaryDirectory(prefix="gpusample-") as links, sink.spill_folder() as spill:
        settings = {**_SETTINGS, "temp_directory": str(spill), "threads": tuning.cpu_threads()}
        with duckdb.connect(config=settings) as connection:  # type: ignore[arg-type]
            connection.execute(
                "SET TimeZone = 'UTC'; SET enable_progress_bar_print = false;"
                "SET enable_progress_bar = true; SET progress_bar_time = 0;"
            )
            yield Database(connection, Path(links), spill, sink)


@dataclass(frozen=True)
class Column:
    """One column of a table. Queries refer to it by its position alone."""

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
        """Return SQL for the values as trimmed text, with NULL for a database dump's `\\N`."""
        return f"nullif(trim({self.sql}::VARCHAR), '\\N')"

    @property
    def is_missing(self) -> str:
        """Return SQL for whether a cell means no value. Ids and labels have a narrower rule."""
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
class OpenTable:
    """A table whose columns have names and types of their own, as in Parquet or a data frame."""

    db: Database
    name: str  # for messages
    source: str  # SQL
    columns: list[Column]
    column_roles: dict[Column, str] = field(default_factory=dict)  # what each column became
    notes: list[str] = field(default_factory=list)
    kinds: dict[Column, Any] = field(default_factory=dict)  # as `values.kind_of` has found them
    conversions: dict[str, list[Any]] = field(default_factory=dict)  # for each attribute
    unknown: dict[Column, tuple[int, str]] = field(default_factory=dict)  # categories: count, one
    time: Column | None = None
    decimal_marks: set[str] | None = None  # as `values.decimal_mark` has found them
    whole_ids: set[Column] = field(default_factory=set)  # in which `101.0` is the id 101
    two_kinds: str = ""  # how the file itself says that its ends are of two kinds
    id_counts: tuple[int, ...] = ()  # a matrix's shape: its ids count from 1 up to these

    separator = ""  # of a text file's cells
    is_comment = "false"  # SQL for whether a row is a comment

    @property
    def rows(self) -> str:
        """Return SQL for the rows, in order, with the columns `c0`, `c1` and so on."""
        return f"{self.source} AS t({', '.join(column.sql for column in self.columns)})"

    @functools.cached_property
    def has_names(self) -> bool:
        return any(column.name for column in self.columns)

    @functools.cached_property
    def sample(self) -> dict[Column, list[str]]:
        """Return the distinct values in the first rows of each text column, less missing ones."""
        texts = [column for column in self.columns if column.is_text]
        if not texts:
            return {}
        # DuckDB takes milliseconds to plan each expression, so a wide table gets just one.
        listed = ", ".join(c.sql if c.type == "VARCHAR" else f"{c.sql}::VARCHAR" for c in texts)
        rows = self.db.rows(
            f"SELECT [{listed}] FROM {self.rows} WHERE NOT {self.is_comment} LIMIT {_SAMPLE_ROWS}"
        )
        found = zip(*(row for (row,) in rows), strict=True) if rows else [()] * len(texts)
        cells, missing = (map(str.strip, filter(None, own)) for own in found), set(MISSING)
        return {
            column: [cell for cell in dict.fromkeys(own) if cell.lower() not in missing]
            for column, own in zip(texts, cells, strict=True)
        }

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Column]]:
        found: dict[str, list[Column]] = {}
        for column in self.columns:
            found.setdefault(column.name.strip().casefold(), []).append(column)
        return found

    def fill_sample(self, columns: list[Column]) -> None:
        """Add a value to the sample of each of `columns` that has none in the first rows."""
        if empty := [column for column in columns if self.sample.get(column) == []]:
            listed = ", ".join(f"min({c.text}) FILTER (NOT {c.is_missing})" for c in empty)
            (found,) = self.db.rows(f"SELECT {listed} FROM {self.rows} WHERE NOT {self.is_comment}")
            self.sample.update({c: [cell] for c, cell in zip(empty, found, strict=True) if cell})

    def named(self, name: str) -> list[Column]:
        """Return the columns of that name, or else of that name in another letter case."""
        alike = self._by_name.get(name.strip().casefold(), [])
        return [c for c in alike if c.name == name] or [c for c in alike if c.name]

    def find(self, choice: Choice, role: str) -> Column:
        """Return the column that `choice` names or numbers. Errors call the argument `role`."""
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

    def choice_of(self, column: Column) -> Choice:
        """Return what finds a column in a later table: its name if it is the only one so named."""
        return (
            column.name if column.name and self.named(column.name) == [column] else column.position
        )

    def listing(self) -> str:
        """Return a clause that lists the columns, for an error message."""
        return f"its columns, from position 0, are {_listed(self.columns)}"

    def key(self, column: Column) -> str:
        """Return SQL for a column of ids as text, so that ids match whatever their types."""
        if column.type == "BLOB":
            return f"decode({column.sql})"
        if column.type.endswith("]") or column.type.startswith(("STRUCT", "MAP", "UNION")):
            raise ValueError(f"{column} holds {column.type}, and ids must be text or whole numbers")
        if column.is_integer or not column.is_number:
            return self._without_point(column, f"nullif({column.sql}::VARCHAR, '')")
        value, bound = column.sql, _EXACT_BELOW.get(column.type, 10**38)
        message = (
            f"'column {column.position} has the id ' || {value} || ', which is no whole number or "
            "may have been rounded; save ids as integers or text'"
        )
        return (
            f"CASE WHEN {value} IS NULL OR isnan({value}) THEN NULL "
            f"WHEN {value} = floor({value}) AND abs({value}) < {bound} "
            f"THEN {value}::HUGEINT::VARCHAR ELSE error({message}) END"
        )

    def _without_point(self, column: Column, text: str) -> str:
        """Return SQL that drops the `.0` that pandas gives whole numbers beside an empty cell."""
        if column not in self.whole_ids:
            return text
        short = f"regexp_replace({text}, '^(-?[0-9]{{1,15}})[.]0$', '\\1')"
        return f"if(contains({column.sql}::VARCHAR, '.0'), {short}, {text})"

    def first(self, value: str, condition: str) -> object:
        """Return the SQL expression `value` in the first row that meets `condition`, or None."""
        found = self.db.rows(f"SELECT {value} FROM {self.rows} WHERE {condition} LIMIT 1")
        return found[0][0] if found else None

    def check_lines(self) -> None:
        """Raise if any line could not be parsed. Call this after a pass over all rows."""

    def check_comments(self) -> None:
        """Raise if a row that was left out as a comment has taken other rows with it."""

    def warn(self, message: str) -> None:
        warn_once(f"{self.name}: {message}")

    def summary(self, heading: str) -> str:
        """Return a report of each column's role, and of any rows that were left out."""
        by_role: dict[str, list[Column]] = {}
        for column in self.columns:
            by_role.setdefault(self.column_roles.get(column, "left out"), []).append(column)
        lines = [f"{_listed(columns)}: {role}" for role, columns in by_role.items()] + self.notes
        lines += [
            f"{_listed([column])}: {counted(count, 'value')} in no category, such as {one[:40]!r}"
            for column, (count, one) in self.unknown.items()
        ]
        wrap = textwrap.TextWrapper(100, "  ", "    ", break_long_words=False).fill
        return "\n".join([f"{self.name}: {heading}", *map(wrap, lines)])


def typed_table(db: Database, name: str, source: str) -> OpenTable:
    """Open an SQL source whose columns have their own names and types."""
    columns = [Column(at, *column) for at, column in enumerate(db.columns(source))]
    return OpenTable(db, name, source, columns)


def _listed(columns: list[Column]) -> str:
    names = [column.shown if column.name else str(column) for column in columns]
    if len(names) > _MOST_NAMES:
        names[_MOST_NAMES - 2 : -1] = [f"{len(names) - _MOST_NAMES + 1:,} more"]
    return ", ".join(names)


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 row" or "2,000 rows"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
