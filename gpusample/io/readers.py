"""The one table of readers, from which `datasets.resolve`, `prepare` and the commands choose."""

import copy
import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch_geometric.data import Data, HeteroData

from gpusample.core.graph import named_reverses
from gpusample.io.arrays import Sink, is_torch_file
from gpusample.io.dataset import Dataset
from gpusample.io.npz import read_archive, read_arrays, read_folder, read_saved
from gpusample.io.ogb import DEFAULT_ROOT, NAMES, folder_of, from_object, read_ogb
from gpusample.io.prepared import manifest
from gpusample.io.prepared.graph import PreparedGraph, load
from gpusample.io.reverses import add_reverse_edges
from gpusample.io.synthetic import products_twin, synthetic
from gpusample.io.tables.graph import names_tables, read_tables
from gpusample.io.tables.roles import Choices
from gpusample.io.task import with_task

SOURCES = (
    "the path of a table of edges, an .npz or .npy file, a folder of .npy files or a saved Data, "
    f"or one of synthetic, products-twin[:SCALE], {', '.join(NAMES)}"
)


class Source(NamedTuple):
    """What the user has named as a graph, and what its reader needs besides."""

    value: Any
    sink: Sink  # takes the large arrays that a reader makes
    root: Path  # the folder of OGB's datasets
    download: bool
    name: str = "graph"  # the dataset's name, if the value gives it none

    @property
    def text(self) -> str:
        """Return the value as text, or "" if it is neither a name nor a path."""
        return os.fspath(self.value) if isinstance(self.value, str | os.PathLike) else ""

    @property
    def path(self) -> Path:
        return Path(self.text).expanduser()


def _is_prepared(source: Source) -> bool:
    names = manifest.NAME, manifest.LOCK
    return bool(source.text) and any((source.path / name).exists() for name in names)


def _has_arrays(source: Source) -> bool:
    return bool(source.text) and any(source.path.glob("*.npy"))


def _is_ogb_object(source: Source) -> bool:
    return hasattr(source.value, "get_idx_split") and isinstance(source.value[0], Data)


def _read_products_twin(source: Source) -> Dataset:
    """Generate the graph that "products-twin" or "products-twin:SCALE" names."""
    _, colon, scale_text = source.text.partition(":")
    try:
        scale = float(scale_text) if colon else 1.0
    except ValueError:
        raise ValueError(
            f"the scale in {source.text!r} is no number; write products-twin:0.1"
        ) from None
    return products_twin(scale)


def _read_mapping(source: Source) -> Dataset:
    """Read a dict of arrays. The file under a result of `numpy.load` is read a chunk at a time."""
    file = getattr(getattr(source.value, "zip", None), "filename", None)
    if isinstance(file, str) and Path(file).is_file():
        return read_archive(Path(file), source.sink)
    return read_arrays(source.name, source.value, source.sink)


def _read_file(source: Source) -> Dataset:
    """Read an `.npy` file of edges, a file from `torch.save`, or else an `.npz` archive."""
    path, sink = source.path, source.sink
    if path.suffix == ".npy":
        return read_arrays(path.stem, {"edge_index": path}, sink)
    if path.is_file() and is_torch_file(path):
        return read_saved(path, mapped=not sink.in_memory)
    return read_archive(path, sink)


_Reader = Callable[[Source], Dataset | PreparedGraph]
# Each row is a test and a reader. The first test that passes decides, so names go before paths.
_READERS: tuple[tuple[Callable[[Source], bool], _Reader], ...] = (
    (lambda s: s.text == "synthetic", lambda s: synthetic()),
    (lambda s: s.text.partition(":")[0] == "products-twin", _read_products_twin),
    (lambda s: s.text in NAMES, lambda s: read_ogb(s.text, s.root, s.download, s.sink)),
    (_is_prepared, lambda s: load(s.path)),
    (lambda s: names_tables(s.value), lambda s: read_tables(s.value, None, Choices.of({}), s.sink)),
    (_has_arrays, lambda s: read_folder(s.path, s.sink)),
    (lambda s: s.path.suffix in (".npy", ".npz") or s.path.is_file(), _read_file),
    (lambda s: isinstance(s.value, Dataset | PreparedGraph), lambda s: s.value),
    (lambda s: isinstance(s.value, Data | HeteroData), lambda s: with_task(s.name, s.value)),
    (lambda s: isinstance(s.value, Mapping), _read_mapping),
    (_is_ogb_object, lambda s: from_object(s.value)),
)


def read(source: Source) -> Dataset | PreparedGraph:
    """Read a graph with the first reader that takes its source."""
    for takes, reader in _READERS:
        if takes(source):
            return reader(source)
    if not isinstance(source.value, str | os.PathLike):
        raise TypeError(
            "source must be a Data, HeteroData or Dataset object, a dataset's name, a data frame, "
            "the path of a table, an .npz file or a folder of .npy files, or a dict of arrays "
            f"such as {{'edge_index': ...}}, not {type(source.value).__name__}"
        )
    if source.text and source.path.is_dir():
        raise ValueError(
            f"{source.path} holds no .npy files, and is no folder of a table's parts. "
            "For an OGB dataset, give its name and set the root."
        )
    raise ValueError(f"unknown dataset {source.text!r}; give a prepared graph, {SOURCES}")


def resolve(
    name_or_path: object,
    root: str | os.PathLike[str] = DEFAULT_ROOT,
    *,
    download: bool = False,
    reverse_relations: bool = False,
) -> Dataset | PreparedGraph:
    """Load a dataset by its name or its path. `prepare` and the commands take the same sources.

    Args:
        name_or_path: "synthetic", "products-twin", "products-twin:SCALE" or a name that `ogb`
            takes. Or the path of a table of edges, an `.npz` file, an `.npy` file of edges, a
            folder of `.npy` files, a `Data` from `torch.save`, or a folder from `prepare`, which
            gives a `PreparedGraph`. Or any object that `prepare` takes.
        root: The folder of OGB's datasets.
        download: Fetch an OGB dataset that is not in `root`.
        reverse_relations: Add (b, rev_r, a) for each relation (a, r, b) of a heterogeneous graph.
    """
    dataset = read(Source(name_or_path, Sink(None), Path(root), download))
    if not (reverse_relations and isinstance(dataset.data, HeteroData)):
        return dataset
    if isinstance(dataset, PreparedGraph):
        bipartite = [edge_type for edge_type in dataset.edge_types if edge_type[0] != edge_type[2]]
        if not all(named_reverses(edge_type, dataset.edge_types) for edge_type in bipartite):
            raise ValueError(f"{dataset.path} lacks reverse relations: prepare it with undirected")
        return dataset
    data = copy.copy(dataset.data)  # the original may be the user's own object
    add_reverse_edges(data)
    return dataclasses.replace(dataset, data=data)


def input_paths(source: object, root: str | os.PathLike[str]) -> list[Path]:
    """Return the files and folders that are read for a name, a path, or a dict of paths."""
    if isinstance(source, dict):
        return [path for value in source.values() for path in input_paths(value, root)]
    if not isinstance(source, str | os.PathLike):
        return []
    text = os.fspath(source)
    if text in NAMES:
        return [folder_of(text, Path(root))]
    return [Path(text)] if os.path.exists(os.path.expanduser(text)) else []
