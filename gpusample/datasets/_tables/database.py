"""A DuckDB session that reads local files, and loads no extension."""

import contextlib
import errno
import importlib.util
import itertools
import os
import tempfile
import urllib.parse
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np

from gpusample.core import tuning
from gpusample.datasets._sink import NO_ROOM, Bar, Sink

_MEMORY = "2GiB"  # beyond it, joins and sorts go to the disk
_VECTOR = 2048  # rows, the unit in which DuckDB hands results over
_MOST_WAITING = 2**16  # rows that came before their turn
_POLL_SECONDS = 0.2
_FULL_DISK = (*map(os.strerror, NO_ROOM), "max_temp_directory_size")  # in DuckDB's messages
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


def literal(text: object) -> str:
    """`text` as an SQL string."""
    return "'" + str(text).replace("'", "''") + "'"


class Database:
    """One connection, with progress bars for its long queries.

    Users' words never become SQL. A file goes by a link of our naming, since DuckDB takes a path
    for a pattern, and a column goes by its position.
    """

    def __init__(self, connection: Any, links: Path, sink: Sink) -> None:
        self._connection, self._links, self.sink = connection, links, sink
        self._numbers = itertools.count()
        self._linked: dict[str, Path] = {}

    def new_name(self) -> str:
        return f"t{next(self._numbers)}"

    def link(self, file: Path, suffix: str, partitions: Sequence[str] = ()) -> str:
        """A plain path for `file`, below the folders of its `key=value` partitions."""
        folder = self._links.joinpath(*(urllib.parse.quote(part, "=%") for part in partitions))
        folder.mkdir(parents=True, exist_ok=True)
        link = folder / f"{self.new_name()}{suffix}"
        link.symlink_to(file.resolve())
        self._linked[str(link)] = file
        return str(link)

    @contextlib.contextmanager
    def text_file(self, text: str) -> Iterator[str]:
        """The path of a passing file that holds `text`."""
        with tempfile.NamedTemporaryFile(dir=self._links) as file:
            file.write(text.encode())
            file.flush()
            yield file.name

    def register(self, frame: object, name: str = "") -> str:
        name = name or self.new_name()
        self._connection.register(name, frame)
        return name

    def columns(self, source: str) -> list[tuple[str, str]]:
        """The name and the type of each column."""
        return [row[:2] for row in self.rows(f"DESCRIBE SELECT * FROM {source}")]

    def rows(self, query: str, *values: object, label: str = "") -> list[tuple[Any, ...]]:
        with self.sink.bar(label, 100 if label else 0, "%") as bar:
            self._execute(query, values, bar)
            return self._connection.fetchall()

    def chunks(
        self, query: str, width: int, label: str = "", total: int | None = 0
    ) -> Iterator[list[np.ndarray]]:
        """A result's columns, in parts that fit a chunk if a row has `width` numbers.

        The bar counts the rows, since DuckDB tells no progress while it streams them.
        """
        vectors = max(1, tuning.CHUNK_BYTES // 16 // (8 * width * _VECTOR))
        with self.sink.bar(label, total) as bar:
            self._execute(query, (), None)
            while len(frame := self._connection.fetch_df_chunk(vectors)):
                yield [column.to_numpy() for _, column in frame.items()]
                bar.update(len(frame))

    def ordered_chunks(self, query: str, width: int) -> Iterator[list[np.ndarray]]:
        """Like `chunks`, in the order of a first column `place`, which counts from 0 and is cut.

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
                cells = [own[order] for own in cells]
            ready = int(np.count_nonzero(cells[0] == due))
            yield [own[:ready] for own in cells[1:]]
            done, waiting = done + ready, [own[ready:] for own in cells] if ready < len(due) else []
            if len(due) - ready > _MOST_WAITING:
                rest = f"SELECT * EXCLUDE place FROM ({query}) WHERE place >= {done} ORDER BY place"
                yield from self.chunks(rest, width)
                return

    def _execute(self, query: str, values: Sequence[object], bar: Bar | None) -> None:
        """Runs on a thread, so that this one can move the bar and be interrupted."""
        done = 0
        with ThreadPoolExecutor(1, "gpusample") as pool:
            running = pool.submit(self._connection.execute, query, values)
            try:
                while not wait([running], _POLL_SECONDS).done:
                    if bar is not None and (now := int(self._connection.query_progress())) > done:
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
        """Puts a table's name in front of a fault that is found in it, by DuckDB or by us."""
        import duckdb

        try:
            yield
        except (duckdb.Error, ValueError) as error:
            text = str(error)
            if isinstance(error, duckdb.Error):  # the rest is advice on options that users lack
                text = text.partition("\n\n")[0].partition("\nPossible")[0].split("Error: ", 1)[-1]
            if "state machine" in text:
                text = "it has two kinds of line end, such as CRLF and LF, or a quote out of place"
            for link, file in self._linked.items():
                text = text.replace(link, str(file))
            if any(sign in text for sign in _FULL_DISK):
                raise OSError(errno.ENOSPC, f"the disk is too full for {name}") from error
            raise ValueError(f"{name}: {text}") from error


def require_duckdb() -> None:
    for package in ("duckdb", "pandas"):
        if importlib.util.find_spec(package) is None:
            advice = "tables need the `tables` extra; run `pip install duckdb pandas`"
            raise ImportError(advice, name=package)


@contextlib.contextmanager
def connected(sink: Sink) -> Iterator[Database]:
    """A database in memory, which spills to the sink's disk."""
    require_duckdb()
    import duckdb

    with tempfile.TemporaryDirectory(prefix="gpusample-") as links, sink.spill_folder() as spill:
        settings = {**_SETTINGS, "temp_directory": str(spill), "threads": tuning.cpu_threads()}
        with duckdb.connect(config=settings) as connection:  # type: ignore[arg-type]
            connection.execute(
                "SET TimeZone = 'UTC'; SET enable_progress_bar_print = false;"
                "SET enable_progress_bar = true; SET progress_bar_time = 0;"
            )
            yield Database(connection, Path(links), sink)
