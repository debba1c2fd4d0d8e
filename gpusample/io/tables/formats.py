"""Files that DuckDB cannot read as they are, which are first copied into a form that it can.

A format that names itself goes to its own library's reader: Matrix Market to SciPy's, and an edge
list with dicts to NetworkX's.
"""

import codecs
import contextlib
import csv
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from gpusample.io.tables.database import Database, OpenTable, typed_table

_GZIP = b"\x1f\x8b"
MATRIX_MARKET = re.compile(rb"(\xef\xbb\xbf)?%%?MatrixMarket", re.IGNORECASE)
KONECT = re.compile(r"% ?(sym|asym|bip) \w+")
_NETWORKX = re.compile(r"[^{]+?([ \t,;|])\{('.*)?\}\s*")
_BLANKS = re.compile(r'("[^"]*")|[ \t]+')


def is_gzipped(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(len(_GZIP)) == _GZIP


@contextlib.contextmanager
def opened(file: Path) -> Iterator[io.BufferedIOBase]:
    """Open a file for its bytes, which are decompressed if it is gzipped."""
    try:
        with gzip.open(file) if is_gzipped(file) else file.open("rb") as stream:
            yield stream
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"it is cut short or damaged ({error}); copy it again") from None


def head_bytes(file: Path, count: int) -> bytes:
    """Return the first `count` bytes of a file, decompressed if it is gzipped."""
    with opened(file) as stream:
        return stream.read(count)


def _lines(db: Database, file: Path, encoding: str = "utf-8-sig") -> Iterator[str]:
    """Yield a file's lines, with their own line ends, under a progress bar."""
    with opened(file) as stream, db.sink.bar(f"Converting {file.name}", None, " lines") as bar:
        try:
            for line in io.TextIOWrapper(stream, encoding, newline=""):  # type: ignore[type-var]
                yield line
                bar.update(1)
        except UnicodeError as error:
            raise ValueError(f"it is not text in {encoding} ({error}); give its encoding") from None


def _copy(db: Database, file: Path, lines: Iterable[str]) -> Path:
    copy = db.copy_of(file)
    with copy.open("w", encoding="utf-8", newline="") as stream:
        stream.writelines(lines)
    return copy


def check_encoding(encoding: object) -> None:
    try:
        "".encode(codecs.lookup(encoding).name)  # type: ignore[arg-type]
    except (LookupError, TypeError):
        raise ValueError(f"encoding must be a name such as 'cp1252', not {encoding!r}") from None


def in_utf8(db: Database, file: Path, encoding: str) -> Path:
    """Return a copy of a text file in UTF-8. DuckDB needs a download for most other encodings."""
    return _copy(db, file, _lines(db, file, encoding))


def single_spaced(db: Database, file: Path) -> Path:
    """Return a copy of a file that has one space wherever blanks separate its cells."""
    lines = (line.strip() for line in _lines(db, file))
    return _copy(db, file, (_BLANKS.sub(lambda m: m[1] or " ", line) + "\n" for line in lines))


def networkx_separator(lines: list[str]) -> str | None:
    """Return the separator if `lines` are from NetworkX's `write_edgelist`, with dicts."""
    found = _NETWORKX.fullmatch(lines[0]) if lines else None
    return found[1] if found else None


def from_networkx(db: Database, file: Path, separator: str) -> Path:
    """Return a NetworkX edge list as a CSV file, with a column for each key of its dicts."""
    import networkx

    rows: list[tuple[str, str, dict[Any, Any]]] = []

    class InOrder(networkx.MultiDiGraph):  # a graph would group the edges by their source
        def add_edge(self, source: str, target: str, /, **values: Any) -> None:
            rows.append((source, target, values))

    graph = InOrder()
    for number, line in enumerate(map(str.strip, _lines(db, file)), 1):
        if not line or line.startswith("# "):
            continue
        count = len(rows)
        with contextlib.suppress(TypeError):  # which is raised for a dict that it cannot read
            networkx.parse_edgelist([line], None, separator, graph)
        if len(rows) == count:
            raise ValueError(
                f"line {number:,} is {line[:80]!r}, which NetworkX cannot read as two ids and a "
                "dict of plain values; save nx.to_pandas_edgelist(graph) as CSV instead"
            )
    keys = list(dict.fromkeys(key for _, _, values in rows for key in values))
    copy = db.copy_of(file)
    with copy.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(["source", "target", *keys])
        writer.writerows((*ends, *map(values.get, keys)) for *ends, values in rows)
    return copy


def open_matrix_market(db: Database, name: str, file: Path) -> OpenTable:
    """Open a matrix as a table of `source`, `target` and any `weight`, with ids from 1."""
    import pandas
    import scipy.io
    import scipy.sparse

    link = db.link(file, ".mtx.gz" if is_gzipped(file) else ".mtx")
    try:
        rows, columns, _, _, field, symmetry = scipy.io.mminfo(link)
        matrix = scipy.sparse.coo_matrix(scipy.io.mmread(link))
    except (ValueError, OverflowError, RuntimeError) as error:
        raise ValueError(
            f"SciPy cannot read it as Matrix Market ({error}); fix it, or remove its first line "
            "if it is a plain list of edges"
        ) from None
    cells = {"source": matrix.row.astype("int64") + 1, "target": matrix.col.astype("int64") + 1}
    if field not in ("pattern", "complex"):
        cells["weight"] = matrix.data
    table = typed_table(db, name, db.register(pandas.DataFrame(cells)))
    table.id_counts = rows, columns
    if rows != columns:
        table.two_kinds = f"it is a matrix of {rows:,} rows and {columns:,} columns"
    if symmetry != "general":
        table.notes.append(f"The matrix is {symmetry}, so each edge runs both ways.")
    return table
