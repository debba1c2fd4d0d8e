"""Gzipped CSV tables with no header, which are what OGB's raw files are."""

import contextlib
import csv
import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gpusample.core import tuning
from gpusample.datasets._sink import Sink


def read_table(
    file: Path,
    dtype: type,
    sink: Sink,
    count: int | None = None,
    limit: int | None = None,
    columns: list[int] | None = None,
) -> Tensor:
    """A table of numbers, a chunk at a time. It must have `count` rows, if that is given.

    With a `limit`, only that many are sure to be filled in. `columns` are those to return, in that
    order, and the table must have no others.
    """
    import pandas  # comes with ogb

    if not (first := next(_lines(file), None)):
        raise ValueError(f"{file.name} is empty")
    count = sum(1 for _ in _lines(file)) if count is None else count
    trailing = all(line.endswith(",") for line in _lines(file))
    if trailing and not columns:  # with no known width, it may stand for missing numbers
        raise ValueError(f"{file.name} has an empty last column")
    width = first.count(",") + 1 - trailing
    if columns and width != max(columns) + 1:
        raise ValueError(f"{file.name} has {width} columns, and should have {max(columns) + 1}")
    types = dict.fromkeys(range(width), dtype) if trailing else dtype
    nrows = limit if limit is not None and limit < count else None
    size, step = file.stat().st_size, max(1, tuning.CHUNK_EDGES // 4 // width)

    def parts() -> Iterator[np.ndarray]:
        found = done = 0
        gaps = False
        with file.open("rb") as raw, sink.bar(f"Reading {file.name}", size, "B") as bar:
            for frame in pandas.read_csv(
                raw, header=None, compression="gzip", dtype=types, chunksize=step, nrows=nrows
            ):
                bar.update(raw.tell() - done)
                found, done = found + len(frame), raw.tell()
                gaps = gaps or (width > 1 and frame[width - 1].isna().any())
                if found <= count:
                    yield frame.iloc[:, :width].to_numpy()[:, columns or slice(None)]
        if found != (nrows or count):
            raise ValueError(f"it has {found:,} rows, and should have {count:,}")
        for row, line in enumerate(_lines(file) if gaps else (), 1):  # pandas fills short rows
            if (cells := line.count(",") + 1) < width:
                raise ValueError(f"row {row:,} has {cells} columns, and should have {width}")

    shape = count, len(columns) if columns else width
    with naming(file):
        return torch.from_numpy(sink.collect(parts(), np.dtype(dtype), shape))


def read_words(file: Path) -> list[list[str]]:
    """A small table as text, without its empty cells and rows."""
    rows = csv.reader(_lines(file), skipinitialspace=True)
    return [words for row in rows if (words := [*filter(None, map(str.strip, row))])]


@contextlib.contextmanager
def naming(file: Path) -> Iterator[None]:
    """Puts a file's name in front of a fault that is found in it."""
    try:
        yield
    except (ValueError, OverflowError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{file.name}: {error}") from error


def _lines(file: Path) -> Iterator[str]:
    """Those that are not blank."""
    with naming(file), gzip.open(file, "rt", encoding="utf-8-sig") as lines:
        yield from filter(None, map(str.strip, lines))
