"""Opens a file, a folder of parts or a data frame as a table."""

import os
import re
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from gpusample.io.tables import formats, text
from gpusample.io.tables.database import Database, OpenTable, literal, typed_table
from gpusample.io.tables.formats import head_bytes, is_gzipped

_PARQUET = b"PAR1"
_SUFFIX = re.compile(r"\.(parquet|pq|(csv|tsv|tab|txt|dat|edges|edgelist|mtx)(\.gz)?)$", re.I)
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


class Overrides(NamedTuple):
    """What the user has said of a text file, in place of a guess."""

    header: bool | None = None
    delimiter: str | None = None
    encoding: str | None = None

    def check(self) -> None:
        if not isinstance(self.header, bool | None):
            raise TypeError(f"header must be True, False or None, not {self.header!r}")
        mark = self.delimiter
        if mark is not None and not (
            isinstance(mark, str) and re.fullmatch('[^"\r\n]+', mark) and len(mark.encode()) <= 4
        ):
            raise ValueError(f"delimiter must be text of 1 to 4 bytes, such as ';', not {mark!r}")
        if self.encoding is not None:
            formats.check_encoding(self.encoding)


def is_frame(value: object) -> bool:
    """Return whether `value` is a pandas, Polars or Arrow frame."""
    return _library(value) is not None


def is_table(path: Path) -> bool:
    """Return whether a path is named or begins like a table, or is a folder of such files."""
    if path.is_dir():
        parts = _parts(path)
        return bool(parts) and all(_SUFFIX.search(f.name) or f.match("part-*") for f in parts)
    if path.is_file() and not _SUFFIX.search(path.name):
        with path.open("rb") as stream:
            head = stream.read(32)
        return bool(formats.MATRIX_MARKET.match(head) or formats.KONECT.match(head.decode("latin")))
    return bool(_SUFFIX.search(path.name)) and not zipfile.is_zipfile(path)


def open_table(
    db: Database, given: object, role: str, id_columns: int, overrides: Overrides
) -> OpenTable:
    """Open a file, a folder of parts or a data frame as a table.

    `role` is what messages call a frame, which has no name. `id_columns` is the number of columns
    of ids, which helps to find a text file's separator.
    """
    overrides.check()
    if library := _library(given):
        name = f"{role} ({library})"
        with db.naming(name):
            return typed_table(db, name, db.register(_scannable(given, library)))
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
        return _open_files(db, name, path, id_columns, overrides)


def _open_files(
    db: Database, name: str, path: Path, id_columns: int, overrides: Overrides
) -> OpenTable:
    if path.is_dir():
        _check_folders(path)
    heads = {file: head_bytes(file, 32) for file in (_parts(path) if path.is_dir() else [path])}
    files = [file for file, head in heads.items() if head]
    if not files:
        raise ValueError("it is empty")
    for file in files:
        for magic, kind in _OTHER_KINDS.items():
            if heads[file].startswith(magic):
                raise ValueError(f"{file.name} is {kind}; save the table as CSV or Parquet")
        if formats.MATRIX_MARKET.match(heads[file]):
            if len(files) > 1 or id_columns < 2:
                raise ValueError(f"{file.name} is Matrix Market, which must be all of the edges")
            return formats.open_matrix_market(db, name, file)
    parquet = [file for file in files if heads[file].startswith(_PARQUET)]
    others = sorted(set(files) - set(parquet))
    if parquet and others:
        raise ValueError(
            f"{parquet[0].name} is Parquet, and {others[0].name} is not; move one away"
        )

    folders = [[part for part in f.relative_to(path).parts[:-1] if "=" in part] for f in files]
    if not parquet:
        return _open_text(db, name, files, folders, id_columns, overrides)
    links = ", ".join(map(literal, _links(db, files, folders)))
    options = f"union_by_name = true, hive_partitioning = {any(folders)}, hive_types_autocast = 0"
    return typed_table(db, name, f"read_parquet([{links}], {options})")


def _open_text(
    db: Database,
    name: str,
    files: list[Path],
    folders: list[list[str]],
    id_columns: int,
    overrides: Overrides,
) -> OpenTable:
    header, delimiter, encoding = overrides
    if encoding:
        files = [formats.in_utf8(db, file, encoding) for file in files]
    first, lines = text.first_lines(files[0])
    konect = formats.KONECT.match(first)
    separator = formats.networkx_separator(lines) if id_columns > 1 else None
    if separator:
        files = [formats.from_networkx(db, file, delimiter or separator) for file in files]
        header, delimiter = True, ","
    elif delimiter in (None, " ") and text.is_aligned(lines, bool(konect or delimiter)):
        files, delimiter = [formats.single_spaced(db, file) for file in files], " "
    links = _links(db, files, folders)
    table = text.TextTable(db, name, files, links, any(folders), id_columns, delimiter, header)
    if konect and konect[1] == "bip":
        table.two_kinds = f"it begins with {konect[0]!r}"
    elif konect and konect[1] == "sym":
        table.notes.append("The file lists each undirected edge once; undirected adds the reverse.")
    return table


def _links(db: Database, files: list[Path], folders: list[list[str]]) -> list[str]:
    pairs = zip(files, folders, strict=True)
    return [db.link(file, ".gz" if is_gzipped(file) else ".part", above) for file, above in pairs]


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
