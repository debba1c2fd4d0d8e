"""From a file, a folder of parts or a data frame to a `Table`."""

import os
import re
import zipfile
from pathlib import Path
from typing import Any

from gpusample.datasets._tables.database import Database, literal
from gpusample.datasets._tables.delimited import TextTable
from gpusample.datasets._tables.sniffing import head_bytes, is_gzipped
from gpusample.datasets._tables.table import Column, Table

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


def is_frame(value: object) -> bool:
    return _library(value) is not None


def is_table(path: Path) -> bool:
    """Whether a path is named like a table, or is a folder of such files."""
    if path.is_dir():
        parts = _parts(path)
        return bool(parts) and all(_SUFFIX.search(f.name) or f.match("part-*") for f in parts)
    return bool(_SUFFIX.search(path.name)) and not zipfile.is_zipfile(path)


def open_table(db: Database, given: object, role: str, id_columns: int) -> Table:
    """`role` is what to call a table that has no name. It must have at least `id_columns`."""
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


def _open_files(db: Database, name: str, path: Path, id_columns: int) -> Table:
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
    if parquet and (others := sorted(set(files) - set(parquet))):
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


def _typed(db: Database, name: str, source: str) -> Table:
    return Table(db, name, source, [Column(at, *own) for at, own in enumerate(db.columns(source))])


def _check_folders(folder: Path) -> None:
    """Refuses a folder whose `_parts` are not just its table."""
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
    """A folder's files and its partitions', less those that Spark hides, such as `_SUCCESS`."""
    files = []
    for path in sorted(folder.iterdir(), key=_counting_order):
        if path.is_dir() and "=" in path.name:
            files += _parts(path)
        elif path.is_file() and not path.name.startswith(("_", ".")):
            files.append(path)
    return files


def _counting_order(path: Path) -> str:
    """Puts part 2 before part 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)


def _library(value: object) -> str | None:
    kinds = [kind for kind in type(value).__mro__ if kind.__name__ in _FRAMES]
    found = (_LIBRARIES.get(kind.__module__.partition(".")[0]) for kind in kinds)
    return next(filter(None, found), None)


def _scannable(frame: Any, library: str) -> object:
    """A frame that can be read many times, with pandas' index as a column if it has a name."""
    if library == "pandas":
        names = [name for name in frame.index.names if name and name not in frame.columns]
        return _without_zones(frame.reset_index(names) if names else frame)
    return frame.collect() if hasattr(frame, "collect") else frame


def _without_zones(frame: Any) -> Any:
    """A pandas frame with its nanoseconds in UTC. With a zone, DuckDB reads only microseconds."""
    frame = frame.copy(deep=False)
    for at, dtype in enumerate(frame.dtypes):
        if hasattr(dtype, "tz") and (dates := frame.iloc[:, at].dt).nanosecond.any():
            frame.isetitem(at, dates.tz_convert(None))
    return frame
