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

SPLIT_NAMES = ("train", "valid", "test")
TARGET_TYPE = "paper"  # of ogbn-mag, the one heterogeneous dataset
TYPED_KEYS = {"x": "x_dict", "y": "y_dict", "node_year": "node_year"}  # ours to ogbn-mag's
Fields = dict[str, Any]  # the attributes of the `Data` that OGB's own class gives


@dataclass(frozen=True)
class RawFiles:
    """The raw files in an OGB dataset's folder, which are read into `sink`."""

    folder: Path
    metadata: dict[str, str]  # the dataset's column in OGB's table
    sink: Sink

    @property
    def archive(self) -> Path:
        """Return the path of the archive that a very large dataset has in place of tables."""
        return self.folder / "raw" / "data.npz"

    def graph(self) -> Fields:
        """Read the graph, as the fields that OGB's own class gives."""
        if self.metadata["binary"] == "True":
            return self._binary()
        if self.metadata["is hetero"] == "True":
            return self._heterogeneous()
        count = int(self._integers("raw/num-node-list", 1))
        nodes = self._nodes("raw", "raw", count)
        return {"num_nodes": count, "edge_index": self._edges("raw"), **nodes}

    def split(self) -> list[Tensor]:
        """Read the ids of the training, validation and test nodes."""
        node_type = TARGET_TYPE if self.metadata["is hetero"] == "True" else ""
        stems = (f"split/{self.metadata['split']}/{node_type}/{name}" for name in SPLIT_NAMES)
        return [self._integers(stem) for stem in stems]

    def unused(self, graph: Fields) -> Fields:
        """Read the fields that only OGB's own class needs, and expects in its cache."""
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
        shape = 2, int(member(self.archive, "num_edges_list")[0])
        if edge_index.shape != shape:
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
        file = self.folder / "raw/num-node-dict.csv.gz"
        rows = _read_text_table(file)
        with _naming(file):
            if len(rows) != 2 or len(rows[0]) != len(rows[1]) or TARGET_TYPE not in rows[0]:
                raise ValueError(f"it needs a row of types with {TARGET_TYPE!r}, and one of counts")
            counts = _whole(torch.from_numpy(np.array(rows[1], float))).tolist()
            return dict(sorted(zip(rows[0], map(int, counts), strict=True)))

    def _edge_types(self, counts: dict[str, int]) -> list[EdgeType]:
        file = self.folder / "raw/triplet-type-list.csv.gz"
        rows = _read_text_table(file)
        for row in rows or [[]]:
            if len(row) < 3 or not {row[0], row[2]} <= counts.keys():
                raise ValueError(f"{file.name}: {row} does not join two of the types {[*counts]}")
        return sorted((source, name, target) for source, name, target, *_ in rows)

    def _nodes(self, features: str, labels: str, count: int) -> Fields:
        """Read one node type's attributes from the folders of its features and its labels."""
        table = functools.partial(self._table, count=count, limit=self.sink.limit)
        nodes = {"x": table(f"{features}/node-feat", np.float32)}
        if self.metadata["additional node files"] == "node_year":
            nodes["node_year"] = _whole(table(f"{features}/node_year", np.float64))
        return nodes | {"y": _whole(table(f"{labels}/node-label", np.float64))}

    def _edges(self, stem: str) -> Tensor:
        """Read an `edge_index`. Where OGB adds the reverses, each follows its edge."""
        count = int(self._integers(f"{stem}/num-edge-list", 1))
        columns = [0, 1, 1, 0] if self.metadata["add_inverse_edge"] == "True" else [0, 1]
        file = self.folder / f"{stem}/edge.csv.gz"
        return _read_table(file, np.int64, self.sink, count, columns=columns).view(-1, 2).t()

    def _integers(self, stem: str, count: int | None = None) -> Tensor:
        """Read a table of one column of integers."""
        file = self.folder / f"{stem}.csv.gz"
        return _read_table(file, np.int64, self.sink, count, columns=[0]).view(-1)

    def _table(self, stem: str, dtype: type, count: int, limit: int | None = None) -> Tensor:
        return _read_table(self.folder / f"{stem}.csv.gz", dtype, self.sink, count, limit)


def _read_table(
    file: Path,
    dtype: type,
    sink: Sink,
    count: int | None = None,
    limit: int | None = None,
    columns: list[int] | None = None,
) -> Tensor:
    """Read a table of numbers a chunk at a time. It must have `count` rows, if that is given.

    With a `limit`, only that many are sure to be filled in. `columns` are those to return, in that
    order, and the table must have no others.
    """
    import pandas  # comes with ogb

    first = next(_lines(file), None)
    if not first:
        raise ValueError(f"{file.name} is empty")
    count = sum(1 for _ in _lines(file)) if count is None else count
    trailing = all(line.endswith(",") for line in _lines(file))
    if trailing and not columns:  # with no known width, it may stand for missing numbers
        raise ValueError(f"{file.name} has an empty last column")
    width = first.count(",") + 1
    if trailing:
        width -= 1
    if columns and width != max(columns) + 1:
        raise ValueError(f"{file.name} has {width} columns, and should have {max(columns) + 1}")
    types = dict.fromkeys(range(width), dtype) if trailing else dtype
    nrows = limit if limit is not None and limit < count else None
    size, step = file.stat().st_size, max(1, tuning.CHUNK_EDGES // 4 // width)

    def chunks() -> Iterator[np.ndarray]:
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
        if not gaps:
            return
        for row, line in enumerate(_lines(file), 1):  # pandas pads short rows with NaN
            cells = line.count(",") + 1
            if cells < width:
                raise ValueError(f"row {row:,} has {cells} columns, and should have {width}")

    shape = count, len(columns) if columns else width
    with _naming(file):
        return torch.from_numpy(sink.collect(chunks(), np.dtype(dtype), shape))


def _read_text_table(file: Path) -> list[list[str]]:
    """Read a small table as text, without its empty cells and rows."""
    rows = csv.reader(_lines(file), skipinitialspace=True)
    stripped = ([cell.strip() for cell in row if cell.strip()] for row in rows)
    return [row for row in stripped if row]


@contextlib.contextmanager
def _naming(file: Path) -> Iterator[None]:
    """Turn an error in reading `file` into a `ValueError` that begins with the file's name."""
    try:
        yield
    except (ValueError, OverflowError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{file.name}: {error}") from error


def _lines(file: Path) -> Iterator[str]:
    """Yield the lines of a gzipped file that are not blank, stripped."""
    with _naming(file), gzip.open(file, "rt", encoding="utf-8-sig") as lines:
        yield from filter(None, map(str.strip, lines))


def _stem(edge_type: EdgeType) -> str:
    return f"raw/relations/{'___'.join(edge_type)}"


def _whole(values: Tensor) -> Tensor:
    """Return whole numbers in OGB's dtype: int64, or float32 if some are missing."""
    if values.is_floating_point() and (values.frac().nan_to_num_().any() or values.isinf().any()):
        raise ValueError("a label, a year or a count is not a whole number")
    return values.float() if values.isnan().any() else values.long()
