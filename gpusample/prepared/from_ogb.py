"""What `ogb` gives, read from the dataset's files without holding them in memory."""

import gzip
import pickle
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpusample.core import tuning
from gpusample.datasets import _ogb
from gpusample.datasets._dataset import Dataset
from gpusample.prepared.from_arrays import open_archive, unpack
from gpusample.prepared.scratch import Scratch

_UNREADABLE = (
    *(FileNotFoundError, gzip.BadGzipFile, zlib.error, EOFError),
    *(ValueError, KeyError, RuntimeError, pickle.PickleError),
)


def from_ogb(name: str, root: Path, download: bool, limit: int | None, scratch: Scratch) -> Dataset:
    """Features beyond `limit` rows may be left as zeros. Nothing is written to OGB's folder."""
    facts = _ogb._facts(_ogb._import_ogb(), name)
    folder = _ogb._find_folder(name, root, facts, download)
    raw, target = folder / "raw", "paper" if facts["is hetero"] == "True" else None
    try:
        if (raw / "data.npz").exists():
            graph = _binary(raw, limit, scratch)
        elif (folder / _ogb._CACHE).exists():  # mapping it beats parsing text
            with torch.serialization.safe_globals(_ogb._cached_classes()):
                graph = torch.load(folder / _ogb._CACHE, mmap=True, weights_only=True)[0].to_dict()
        elif target:
            graph = _typed_tables(raw, target, limit, scratch)
        else:
            graph = _tables(raw, facts["add_inverse_edge"] == "True", limit, scratch)
        split = folder / "split" / facts["split"] / (target or "")
        train, val, test = (
            _table(split / part, torch.int64, scratch)[:, 0] for part in ("train", "valid", "test")
        )
        return _ogb.from_fields(name, graph, (train, val, test), int(facts["num classes"]))
    except _UNREADABLE as error:
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise OSError(
            f"cannot read {name} from {folder} ({reason}); if {_ogb._CACHE} is there, remove it, "
            "and otherwise download the dataset again"
        ) from error


def from_object(dataset: Any) -> Dataset:
    """Takes OGB's own `PygNodePropPredDataset`."""
    split = dataset.get_idx_split()
    train, val, test = (split[part] for part in ("train", "valid", "test"))
    if dataset.name not in _ogb.NAMES:  # no conventions to apply
        return Dataset(dataset.name, dataset[0], train, val, test, dataset.num_classes)
    return _ogb.from_fields(
        dataset.name, dataset[0].to_dict(), (train, val, test), dataset.num_classes
    )


def _binary(raw: Path, limit: int | None, scratch: Scratch) -> dict[str, Any]:
    def member(file: str, key: str, rows: int | None = None) -> Tensor:
        with open_archive(raw / file) as archive:
            return torch.from_numpy(unpack(archive, key, rows, scratch))

    return {
        "num_nodes": int(member("data.npz", "num_nodes_list")[0]),
        "edge_index": member("data.npz", "edge_index"),
        "x": member("data.npz", "node_feat", limit),
        "node_year": member("data.npz", "node_year", limit),
        "y": member("node-label.npz", "node_label", limit),
    }


def _tables(raw: Path, both_ways: bool, limit: int | None, scratch: Scratch) -> dict[str, Any]:
    count = int(_table(raw / "num-node-list", torch.int64, scratch)[0, 0])
    graph = {
        "num_nodes": count,
        "edge_index": _edges(raw, both_ways, scratch),
        "x": _table(raw / "node-feat", torch.float32, scratch, count, limit),
        "y": _table(raw / "node-label", torch.float64, scratch, count, limit),
    }
    if (raw / "node_year.csv.gz").exists():
        graph["node_year"] = _table(raw / "node_year", torch.float64, scratch, count, limit)
    return graph


def _typed_tables(raw: Path, target: str, limit: int | None, scratch: Scratch) -> dict[str, Any]:
    def words(stem: str) -> list[list[str]]:
        with gzip.open(raw / f"{stem}.csv.gz", "rt") as lines:
            return [line.strip().split(",") for line in lines if line.strip()]

    def column(stem: str, dtype: torch.dtype) -> dict[str, Tensor]:
        return {target: _table(raw / stem, dtype, scratch, counts[target], limit)}

    counts = {kind: int(count) for kind, count in sorted(zip(*words("num-node-dict"), strict=True))}
    return {
        "num_nodes_dict": counts,
        "edge_index_dict": {
            tuple(kind): _edges(raw / "relations" / "___".join(kind), False, scratch)
            for kind in sorted(words("triplet-type-list"))
        },
        "x_dict": column(f"node-feat/{target}/node-feat", torch.float32),
        "node_year": column(f"node-feat/{target}/node_year", torch.float64),
        "y_dict": column(f"node-label/{target}/node-label", torch.float64),
    }


def _edges(folder: Path, both_ways: bool, scratch: Scratch) -> Tensor:
    """With `both_ways`, each edge is followed by its reverse."""
    count = int(_table(folder / "num-edge-list", torch.int64, scratch)[0, 0])
    columns = [0, 1, 1, 0] if both_ways else [0, 1]
    return _table(folder / "edge", torch.int64, scratch, count, columns=columns).view(-1, 2).t()


def _table(
    stem: Path,
    dtype: torch.dtype,
    scratch: Scratch,
    count: int | None = None,
    limit: int | None = None,
    columns: list[int] | None = None,
) -> Tensor:
    """A CSV file of `count` rows as a scratch file. Only the first `limit` rows are read."""
    import pandas  # comes with ogb

    file = stem.with_name(f"{stem.name}.csv.gz")
    with gzip.open(file) as lines:
        width = lines.readline().count(b",") + 1
    wanted = count if count is None or limit is None else min(count, limit)
    options = {
        "header": None,
        "compression": "gzip",
        "dtype": np.float64 if dtype.is_floating_point else np.int64,
        "chunksize": max(1, tuning.CHUNK_EDGES // 4 // width),
        "nrows": None if wanted == count else wanted,
    }

    def parts() -> Iterator[Tensor]:
        rows = done = 0
        with (
            file.open("rb") as stream,
            scratch.bar(f"Reading {file.name}", file.stat().st_size, "B") as bar,
        ):
            for frame in pandas.read_csv(stream, **options):
                values = frame.to_numpy(copy=True)
                yield torch.from_numpy(values if columns is None else values[:, columns])
                bar.update(stream.tell() - done)
                rows, done = rows + len(values), stream.tell()
        if wanted not in (None, rows):
            raise ValueError(f"{file.name} has {rows:,} rows, and should have {count:,}")

    return scratch.write(parts(), dtype, (count, width if columns is None else len(columns)))
