"""Maps a prepared graph, and checks that kernels can safely index with it.

Checksums catch damage. The ids are range-checked as well, since anyone can write a folder with
the right checksums.
"""

import dataclasses
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import BaseStorage

from gpusample.core import tuning
from gpusample.core.graph import Relation, TimeOrder
from gpusample.core.reporting import progress_bar
from gpusample.io.dataset import SPLITS, Dataset, NodeIds
from gpusample.io.prepared import frames, manifest, npy
from gpusample.pyg.graph import EDGES_ELSEWHERE, IndexedGraph, TypeName

_SAMPLED_BLOCKS = 16  # how many blocks of an attribute are checked without `verify=True`
_ID_TYPES = (torch.int32, torch.int64)


class Stored(NamedTuple):
    """A prepared graph as read. `dataset` and `indexed` share their `data`, which has no edges."""

    dataset: Dataset
    indexed: IndexedGraph
    checksum: str


class _Damage(Exception):
    """Raised with what is damaged in a prepared graph's folder."""


def read(folder: Path, everything: bool, progress: bool | None) -> Stored:
    """Map and check the graph in `folder`. With `everything`, check large attributes in full."""
    while True:
        fields = _manifest_of(folder)
        try:
            files = _Files(folder, fields)
            stored = _interpret(fields, files)
            files.verify(everything, progress)
            return stored
        except FileNotFoundError as error:
            # Otherwise a new graph has taken its place since the manifest was read.
            if _manifest_of(folder)["folder"] == fields["folder"]:
                raise manifest.damaged(folder, f"{error.filename} is missing") from None
        except _Damage as damage:
            raise manifest.damaged(folder, str(damage)) from None
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            reason = f"{manifest.NAME} does not follow the format ({error!r})"
            raise manifest.damaged(folder, reason) from error


def _manifest_of(folder: Path) -> manifest.Manifest:
    try:
        return manifest.read(folder)
    except (FileNotFoundError, NotADirectoryError):
        if (folder / manifest.LOCK).exists():
            state = f"has no {manifest.NAME}, so its preparation was stopped or is still running"
        else:
            state = "is not a prepared graph" if folder.exists() else "does not exist"
        raise FileNotFoundError(
            f"{folder} {state}. Make it with gpusample.prepare(source, path)."
        ) from None


class _Files:
    """A graph's array files, mapped as they are asked for, with what to check in each."""

    def __init__(self, folder: Path, fields: manifest.Manifest) -> None:
        self._folder, self._entries = folder / fields["folder"], fields["arrays"]
        self._block_bytes = fields["block_bytes"]
        self._manifest_mtime = (folder / manifest.NAME).stat().st_mtime_ns
        self._tensors: dict[str, Tensor] = {}
        self._in_full: set[str] = set()
        self._bounds: dict[str, list[tuple[int, int]]] = {}

    def open(self, name: str, writable: bool = True) -> Tensor:
        """Map an array, after checking its file's size and header."""
        entry = self._entries[name]
        dtype, shape = getattr(torch, entry["dtype"]), [_count(size) for size in entry["shape"]]
        if Path(name).name != name or not isinstance(dtype, torch.dtype):
            raise ValueError(f"the array {name!r}")
        header, size = npy.header(dtype, shape), npy.file_size(dtype, shape)
        with (self._folder / name).open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_size != size:
                raise _Damage(f"{name} has {status.st_size:,} bytes, and should have {size:,}")
            if file.read(len(header)) != header:
                raise _Damage(f"the header of {name} has been altered")
            tensor = npy.mapped(file, dtype, shape, "private" if writable else "never")
        if status.st_mtime_ns > self._manifest_mtime:
            self._in_full.add(name)
        self._tensors[name] = tensor
        return tensor

    def whole(self, name: str) -> Tensor:
        """Map an array read-only, and mark it to be checked in full."""
        self._in_full.add(name)
        return self.open(name, writable=False)

    def ids(self, name: str, shape: tuple[int, ...] | None, *bounds: int) -> Tensor:
        """Map an array of ids, which `verify` checks against one bound for each column.

        An array with no given `shape` is 1-D and is shown to users, so it is writable.
        """
        tensor = self.open(name, writable=shape is None)
        if tensor.dtype not in _ID_TYPES or tensor.shape != (shape or (tensor.numel(),)):
            raise _Damage(f"{name} cannot be {tensor.dtype} of shape {list(tensor.shape)}")
        even, odd = (min(bounds[at], torch.iinfo(tensor.dtype).max + 1) for at in (0, -1))
        self._bounds.setdefault(name, []).append((even, odd))
        self._in_full.add(name)
        return tensor

    def verify(self, everything: bool, progress: bool | None) -> None:
        """Check the checksums of the mapped arrays, and the bounds of their ids."""
        step, blocks, wanted = _count(self._block_bytes), [], []
        if not step or step % 16:
            raise ValueError(f"block_bytes is {step}")
        for name, tensor in self._tensors.items():
            content, checksums = npy.raw_bytes(tensor), self._entries[name]["checksums"]
            count = -(-len(content) // step)
            taken = count if everything or name in self._in_full else min(count, _SAMPLED_BLOCKS)
            for number in (at * (count - 1) // max(1, taken - 1) for at in range(taken)):
                id_bytes = tensor.itemsize if name in self._bounds else 0
                blocks.append(
                    npy.ChecksumBlock(content[number * step : (number + 1) * step], id_bytes)
                )
                wanted.append((name, checksums[number]))

        total = sum(len(block.content) for block in blocks)
        with progress_bar(progress, "Checking the graph", total, "B") as bar:
            results = npy.scan(blocks, bar.update)
        for (name, checksum), found in zip(wanted, results, strict=True):
            if found.checksum != checksum:
                raise _Damage(f"{name} has been altered")
            for bounds in self._bounds.get(name, ()):
                for largest, bound in zip(found.largest, bounds, strict=True):
                    if largest >= bound:
                        raise _Damage(f"{name} holds an id outside [0, {bound})")


def _count(value: object) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is not a count")
    return value


def _interpret(fields: manifest.Manifest, files: _Files) -> Stored:
    """Build the graph that a manifest describes, over its mapped files."""
    counts = {entry["type"]: _count(entry["count"]) for entry in fields["nodes"]}
    edges: dict[Any, manifest.Entry] = {
        tuple(entry["type"]) if entry["type"] else None: entry for entry in fields["edges"]
    }
    if None in counts and (list(counts), list(edges)) != ([None], [None]):
        raise ValueError("some types have names, and some have none")
    data = Data() if None in counts else HeteroData()

    def fill(type_name: TypeName, entry: manifest.Entry) -> BaseStorage:
        storage = data.stores[0] if type_name is None else data[type_name]
        storage.update(
            {key: _attribute(attribute, files) for key, attribute in entry["attributes"].items()}
        )
        return storage

    for entry in fields["nodes"]:
        fill(entry["type"], entry).num_nodes = entry["count"]
    relations = {}
    for edge_type, entry in edges.items():
        source, _, target = edge_type or (None, None, None)
        vars(fill(edge_type, entry))[EDGES_ELSEWHERE] = True
        relations[edge_type] = _relation(entry, counts[source], counts[target], files)
    fill(None, fields)

    target = fields["target_type"]
    train, val, test = (files.ids(fields["splits"][k], None, counts.get(target, 0)) for k in SPLITS)
    ids = {entry["type"]: _node_ids(entry, files) for entry in fields["nodes"] if "ids" in entry}
    names = ids.get(None, ids or None), fields.get("class_names"), fields.get("table_schema")
    dataset = Dataset(fields["name"], data, train, val, test, fields["num_classes"], target, *names)
    id_dtype = {npy.dtype_name(dtype): dtype for dtype in _ID_TYPES}[fields["id_dtype"]]
    return Stored(dataset, IndexedGraph(data, relations, id_dtype), fields["checksum"])


def _node_ids(entry: manifest.Entry, files: _Files) -> NodeIds:
    ids = NodeIds(**{key: files.open(name) for key, name in entry["ids"].items()})
    if len(ids) != entry["count"]:
        raise _Damage(f"there are {len(ids):,} ids for {entry['count']:,} nodes")
    return ids


def _attribute(entry: manifest.Entry, files: _Files) -> object:
    if "value" in entry:
        return entry["value"]
    if "frame" in entry:
        return frames.restore(entry["frame"], files.open)
    tensor = files.open(entry["array"])
    return tensor.movedim(0, entry["axis"]) if entry["axis"] else tensor


def _relation(entry: manifest.Entry, num_sources: int, num_targets: int, files: _Files) -> Relation:
    count = _count(entry["count"])
    offsets = files.ids(entry["offsets"], (num_targets + 1,), count + 1)
    sources, edge_ids, stride = _edges(entry, count, num_sources, files)
    interleaved = count > 0 and sources.dtype == offsets.dtype
    if edge_ids.dtype != offsets.dtype or interleaved != (stride == 2):
        raise ValueError(f"the edges of {entry['offsets']} have the wrong layout for their widths")

    values, max_degree = offsets.numpy(), 0
    rising = values[0] == 0 and values[-1] == count
    for begin in range(0, num_targets, tuning.CHUNK_EDGES):
        degrees = np.diff(values[begin : begin + tuning.CHUNK_EDGES + 1])
        rising, max_degree = rising and degrees.min() >= 0, max(max_degree, int(degrees.max()))
    if not rising:
        raise _Damage(f"{entry['offsets']} does not rise from 0 to {count}")
    unpaired = tuple(entry.get("unpaired", ()))
    relation = Relation(offsets, sources, edge_ids, stride, max_degree, unpaired=unpaired)
    if "time_order" not in entry:
        return relation
    order = _time_order(entry["time_order"], relation, num_sources, files)
    return dataclasses.replace(relation, time_order=order)


def _edges(
    entry: manifest.Entry, count: int, num_sources: int, files: _Files
) -> tuple[Tensor, Tensor, int]:
    """Map a CSR's sources and edge ids, and return them with their stride."""
    if "pairs" in entry:
        pairs = files.ids(entry["pairs"], (count, 2), num_sources, count).view(-1)
        return pairs, pairs[1:], 2
    sources = files.ids(entry["sources"], (count,), num_sources)
    return sources, files.ids(entry["edge_ids"], (count,), count), 1


def _time_order(
    entry: manifest.Entry, plain: Relation, num_sources: int, files: _Files
) -> TimeOrder:
    count, of_nodes = plain.num_edges, bool(entry["of_nodes"])
    sources, edge_ids, stride = _edges(entry, count, num_sources, files)
    if (sources.dtype, edge_ids.dtype) != (plain.sources.dtype, plain.offsets.dtype):
        raise ValueError(f"the edges of {entry['times']} have the wrong widths")
    by, times = (files.whole(entry[key]) for key in ("by", "times"))
    shapes = (num_sources if of_nodes else count,), (count,)
    if stride != plain.stride or (by.shape, times.shape) != shapes or times.dtype != torch.int64:
        raise ValueError(f"{entry['times']} does not fit its edges")
    if not _rises_in_rows(times, plain.offsets):
        raise _Damage(f"{entry['times']} is not in order of time")
    rows = dataclasses.replace(plain, sources=sources, edge_ids=edge_ids, times=times)
    return TimeOrder(rows, by, of_nodes)


def _rises_in_rows(times: Tensor, offsets: Tensor) -> bool:
    """Return whether the times within each CSR row are in ascending order."""
    values, begins = times.numpy(), offsets.numpy()
    for first in range(1, len(values), tuning.CHUNK_EDGES):
        piece = values[first - 1 : first + tuning.CHUNK_EDGES]
        falls = piece[1:] < piece[:-1]
        low, high = np.searchsorted(begins, np.array([first, first + len(falls)], begins.dtype))
        falls[begins[low:high] - first] = False
        if falls.any():
            return False
    return True
