"""Parses the raw files of an OGB dataset, which are gzipped CSV tables or NumPy's archives."""

import contextlib
import csv
import functools
import gzip
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpusample.core import tuning
from gpusample.core.graph import EdgeType
from gpusample.io.arrays import Sink, open_archive, unpack

PARTS = ("train", "valid", "test")
TARGET_TYPE = "paper"  # of ogbn-mag, the one heterogeneous dataset
TYPED_KEYS = {"x": "x_dict", "y": "y_dict", "node_year": "node_year"}  # and its names for fields
Fields = dict[str, Any]  # the attributes of the `Data` that OGB's own class gives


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


@dataclass(frozen=True)
class RawFiles:
    """A dataset's folder, read into `sink`."""

    folder: Path
    facts: dict[str, str]  # the dataset's column in OGB's table
    sink: Sink

    @property
    def archive(self) -> Path:
        """What a dataset has in place of tables, if it is too large for them."""
        return self.folder / "raw" / "data.npz"

    def graph(self) -> Fields:
        if self.facts["binary"] == "True":
            return self._binary()
        if self.facts["is hetero"] == "True":
            return self._heterogeneous()
        count = int(self._integers("raw/num-node-list", 1))
        nodes = self._nodes("raw", "raw", count)
        return {"num_nodes": count, "edge_index": self._edges("raw"), **nodes}

    def split(self) -> list[Tensor]:
        node_type = TARGET_TYPE if self.facts["is hetero"] == "True" else ""
        stems = (f"split/{self.facts['split']}/{node_type}/{part}" for part in PARTS)
        return [self._integers(stem) for stem in stems]

    def unused(self, graph: Fields) -> Fields:
        """What OGB's class gives besides `graph`, and so expects in its cache."""
        tables = {
            edge_type: self._table(f"{_stem(edge_type)}/edge_reltype", np.int64, ids.size(1))
            for edge_type, ids in graph.get("edge_index_dict", {}).items()
        }
        return {"edge_reltype": tables} if tables else {}

    def _binary(self) -> Fields:
        def member(file: Path, key: str, limit: int | None = None) -> Tensor:
            with open_archive(file) as archive:
                return torch.from_numpy(unpack(archive, key, self.sink, limit))

        limit, edge_index = self.sink.limit, member(self.archive, "edge_index")
        if edge_index.shape != (shape := (2, int(member(self.archive, "num_edges_list")[0]))):
            raise ValueError(f"edge_index has shape {(*edge_index.shape,)}, and not {shape}")
        return {
            "num_nodes": int(member(self.archive, "num_nodes_list")[0]),
            "edge_index": edge_index,
            "x": member(self.archive, "node_feat", limit),
            "node_year": member(self.archive, "node_year", limit),
            "y": _whole(member(self.archive.with_stem("node-label"), "node_label", limit)),
        }

    def _heterogeneous(self) -> Fields:
        counts = self._node_counts()
        edge_types = self._edge_types(counts)
        folders = f"raw/node-feat/{TARGET_TYPE}", f"raw/node-label/{TARGET_TYPE}"
        nodes = self._nodes(*folders, counts[TARGET_TYPE])
        return {
            "num_nodes_dict": counts,
            "edge_index_dict": {t: self._edges(_stem(t)) for t in edge_types},
            **{theirs: {TARGET_TYPE: nodes[key]} for key, theirs in TYPED_KEYS.items()},
        }

    def _node_counts(self) -> dict[str, int]:
        rows = read_words(file := self.folder / "raw/num-node-dict.csv.gz")
        with naming(file):
            if len(rows) != 2 or len(rows[0]) != len(rows[1]) or TARGET_TYPE not in rows[0]:
                raise ValueError(f"it needs a row of types with {TARGET_TYPE!r}, and one of counts")
            counts = _whole(torch.from_numpy(np.array(rows[1], float))).tolist()
            return dict(sorted(zip(rows[0], map(int, counts), strict=True)))

    def _edge_types(self, counts: dict[str, int]) -> list[EdgeType]:
        rows = read_words(file := self.folder / "raw/triplet-type-list.csv.gz")
        for row in rows or [[]]:
            if len(row) < 3 or not {row[0], row[2]} <= counts.keys():
                raise ValueError(f"{file.name}: {row} does not join two of the types {[*counts]}")
        return sorted((source, name, target) for source, name, target, *_ in rows)

    def _nodes(self, features: str, labels: str, count: int) -> Fields:
        """One node type's attributes, from the folders of its features and of its labels."""
        table = functools.partial(self._table, count=count, limit=self.sink.limit)
        nodes = {"x": table(f"{features}/node-feat", np.float32)}
        if self.facts["additional node files"] == "node_year":
            nodes["node_year"] = _whole(table(f"{features}/node_year", np.float64))
        return nodes | {"y": _whole(table(f"{labels}/node-label", np.float64))}

    def _edges(self, stem: str) -> Tensor:
        """An `edge_index`. Where OGB adds the reverses, each follows its edge."""
        count = int(self._integers(f"{stem}/num-edge-list", 1))
        columns = [0, 1, 1, 0] if self.facts["add_inverse_edge"] == "True" else [0, 1]
        file = self.folder / f"{stem}/edge.csv.gz"
        return read_table(file, np.int64, self.sink, count, columns=columns).view(-1, 2).t()

    def _integers(self, stem: str, count: int | None = None) -> Tensor:
        """A table of one column."""
        file = self.folder / f"{stem}.csv.gz"
        return read_table(file, np.int64, self.sink, count, columns=[0]).view(-1)

    def _table(
        self, stem: str, dtype: type, count: int | None = None, limit: int | None = None
    ) -> Tensor:
        return read_table(self.folder / f"{stem}.csv.gz", dtype, self.sink, count, limit)


def _stem(edge_type: EdgeType) -> str:
    return f"raw/relations/{'___'.join(edge_type)}"


def _whole(values: Tensor) -> Tensor:
    """Whole numbers as OGB types them: int64, or float32 if some are missing."""
    if values.is_floating_point() and (values.frac().nan_to_num_().any() or values.isinf().any()):
        raise ValueError("a label, a year or a count is not a whole number")
    return values.float() if values.isnan().any() else values.long()
