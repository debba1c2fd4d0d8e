"""Sorting a graph's edges once, into a folder that `load` maps."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from torch_geometric.data import Data, HeteroData, InMemoryDataset

from gpusample.adapter.values import describe_value, whole_number
from gpusample.core.devices import CPU
from gpusample.core.files import check_apart
from gpusample.datasets._dataset import Dataset
from gpusample.datasets._kinds import is_torch_file
from gpusample.datasets._npz import read_archive, read_arrays, read_folder
from gpusample.datasets._ogb import DEFAULT_ROOT, NAMES, from_object, read_ogb
from gpusample.datasets._resolve import input_paths, resolve
from gpusample.datasets._saved import read_saved
from gpusample.datasets._tables.graph import names_tables, read_tables
from gpusample.datasets._tables.roles import Choices
from gpusample.datasets._task import with_task
from gpusample.prepared import manifest
from gpusample.prepared.folder import claimed
from gpusample.prepared.from_data import contents_of
from gpusample.prepared.graph import PreparedGraph, load
from gpusample.prepared.scratch import Scratch

Source: TypeAlias = Data | HeteroData | Dataset | InMemoryDataset | Mapping | str | os.PathLike


def prepare(
    source: Source,
    path: str | os.PathLike[str],
    *,
    nodes: object = None,
    columns: Mapping[str, Any] | None = None,
    undirected: bool = False,
    limit_nodes: int | None = None,
    time_attr: str | None = None,
    root: str | os.PathLike[str] = DEFAULT_ROOT,
    download: bool = False,
    progress: bool | None = None,
) -> PreparedGraph:
    """Sort a graph's edges for sampling, store it with its attributes, and return `load(path)`.

        prepare("ogbn-arxiv", "prepared/arxiv", undirected=True, download=True)

    Beyond the source, this needs a fixed amount of memory and a few bytes for each node.

    Args:
        source: A `Data`, `HeteroData`, `datasets.Dataset` or OGB `PygNodePropPredDataset`; a name
            or a file that `datasets.resolve` takes; a folder of `.npy` files, or a dict of arrays,
            named as in an `.npz` file; or the edges that `datasets.tables` takes.
        path: A folder that is new or empty, or that holds a prepared graph to replace. If anything
            stops the run, an earlier graph stays as it was. It may neither hold an input nor lie in
            an input folder.
        nodes: The nodes that `datasets.tables` takes.
        columns: Its choices of columns, such as `{"source": "from", "label": "kind"}`.
        undirected: Add each reverse edge that is missing, with its edge's attributes. With
            `time_attr` or the times of tables, an edge needs one at the same time. Reverses are
            numbered after the graph's own edges; those between two node types get a `rev_` type.
        limit_nodes: Keep the first so many nodes of each type, and the edges among them.
        time_attr: Also store the edges in the order of this attribute, so that a loader with the
            same `time_attr` starts without sorting.
        root: Where OGB datasets are.
        download: Fetch an OGB dataset that is not there.
        progress: Show bars. None shows them on a terminal or in a notebook, after a second.
    """
    from gpusample.prepared import reshape, writer  # these import Numba

    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a folder's path, not {describe_value(path)}")
    if not os.fspath(path):
        raise ValueError("path is empty: name the folder to write")
    if not (time_attr is None or isinstance(time_attr, str)):
        raise TypeError(f"time_attr must be an attribute's name, not {describe_value(time_attr)}")
    limit = None if limit_nodes is None else whole_number(limit_nodes, "limit_nodes", 1)
    folder = Path(path).expanduser()
    named = input_paths(source, root) + input_paths(nodes, root)
    # A prepared graph is no source, but may have a name such as "synthetic".
    inputs = [own for own in named if not (own / manifest.LOCK).exists()]
    check_apart(folder, inputs, "the prepared graph")
    with claimed(Path(os.path.realpath(folder))) as arrays, CPU:
        scratch = Scratch(arrays, progress, limit)
        if nodes is not None or columns or names_tables(source):
            dataset = read_tables(source, nodes, Choices.of(columns or {}), scratch)
        else:
            dataset = _read(source, folder.absolute().name, Path(root), download, scratch)
        contents = contents_of(dataset)
        if limit is not None:
            contents = reshape.first_nodes(contents, limit, scratch)
        if undirected:
            contents = reshape.undirected(contents, time_attr, scratch)
        options: dict[str, object] = {"undirected": bool(undirected), "limit_nodes": limit}
        writer.write(contents, scratch, options, time_attr)
        return load(folder, progress=progress)  # before another run can replace it


def _read(source: Source, name: str, root: Path, download: bool, scratch: Scratch) -> Dataset:
    """Any source as a `Dataset`, whose large tensors are its own, mapped, or scratch files."""
    if isinstance(source, Dataset):
        return source
    if isinstance(source, Data | HeteroData):
        return with_task(name, source)
    if isinstance(source, Mapping):
        # numpy.load's view of an .npz file reads arrays whole.
        file = getattr(getattr(source, "zip", None), "filename", None)
        if isinstance(file, str) and Path(file).is_file():
            return read_archive(Path(file), scratch)
        return read_arrays(name, source, scratch)
    if not isinstance(source, str | os.PathLike):
        if hasattr(source, "get_idx_split") and isinstance(source[0], Data):
            return from_object(source)
        raise TypeError(
            "source must be a Data, HeteroData or Dataset object, a dataset's name, a data frame, "
            "the path of a table, an .npz file or a folder of .npy files, or a dict of arrays "
            f"such as {{'edge_index': ...}}, not {type(source).__name__}"
        )

    word, path = os.fspath(source), Path(source).expanduser()
    if source in NAMES:
        return read_ogb(word, root, download, scratch)
    if path.is_dir() and any(path.glob("*.npy")):
        return read_folder(path, scratch)
    if path.suffix == ".npy":
        return read_arrays(path.stem, {"edge_index": path}, scratch)
    if path.is_file():
        return read_saved(path, mapped=True) if is_torch_file(path) else read_archive(path, scratch)
    try:
        return resolve(word, root, download=download)
    except ValueError:
        if not path.is_dir():
            raise
    if (path / manifest.NAME).exists():
        raise ValueError(f"{path} is prepared already: open it with gpusample.load")
    raise ValueError(
        f"{path} holds no .npy files, and is no folder of a table's parts. "
        "For an OGB dataset, give its name and set the root."
    )
