"""`prepare`, which sorts a graph's edges once, into a folder that `load` maps."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from torch_geometric.data import Data, HeteroData, InMemoryDataset

from gpusample.core.files import check_apart
from gpusample.core.graph import CPU
from gpusample.io.dataset import Dataset
from gpusample.io.ogb import DEFAULT_ROOT
from gpusample.io.prepared import manifest
from gpusample.io.prepared.contents import contents_of
from gpusample.io.prepared.folder import new_arrays_folder
from gpusample.io.prepared.graph import PreparedGraph, load
from gpusample.io.prepared.scratch import Scratch
from gpusample.io.readers import Source, input_paths, read
from gpusample.io.tables.graph import read_tables
from gpusample.io.tables.roles import Choices
from gpusample.pyg.values import describe_value, whole_number

GraphSource: TypeAlias = Data | HeteroData | Dataset | InMemoryDataset | Mapping | str | os.PathLike


def prepare(
    source: GraphSource,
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
            or a path that `datasets.resolve` takes, except a prepared graph's; a dict of arrays,
            named as in an `.npz` file; or the edges that `datasets.tables` takes.
        path: A folder that is new or empty, or that holds a prepared graph to replace. If anything
            stops the run, an earlier graph stays as it was. It may neither hold an input nor lie in
            an input folder.
        nodes: The table of nodes, or a dict of them by type, as `datasets.tables` takes it.
        columns: The arguments of `datasets.tables` that say how the tables are read, such as
            `{"source": "from", "label": "kind", "weight": "amount", "header": True}`.
        undirected: Add each reverse edge that is missing, with its edge's attributes. With
            `time_attr` or the times of tables, an edge needs one at the same time. Reverses are
            numbered after the graph's own edges; those between two node types get a `rev_` type.
        limit_nodes: Keep only this many leading nodes of each type, and the edges among them.
        time_attr: Also store the edges in the order of this attribute, so that a loader with the
            same `time_attr` starts without sorting.
        root: Where OGB datasets are.
        download: Fetch an OGB dataset that is not there.
        progress: Show bars. None shows them on a terminal or in a notebook, after a second.
    """
    # These modules import Numba, which is slow to load.
    from gpusample.io.prepared import reshape, writer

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
    inputs = [file for file in named if not (file / manifest.LOCK).exists()]
    check_apart(folder, inputs, "the prepared graph")
    with new_arrays_folder(Path(os.path.realpath(folder))) as arrays, CPU:
        scratch = Scratch(arrays, progress, limit)
        dataset: Dataset | PreparedGraph
        if nodes is not None or columns:
            dataset = read_tables(source, nodes, Choices.of(columns or {}), scratch)
        else:
            dataset = read(Source(source, scratch, Path(root), download, folder.absolute().name))
        if isinstance(dataset, PreparedGraph):
            raise ValueError(f"{dataset.path} is prepared already: open it with gpusample.load")
        contents = contents_of(dataset)
        if limit is not None:
            contents = reshape.first_nodes(contents, limit, scratch)
        if undirected:
            contents = reshape.undirected(contents, time_attr, scratch)
        options: dict[str, object] = {"undirected": bool(undirected), "limit_nodes": limit}
        writer.write(contents, scratch, options, time_attr)
        return load(folder, progress=progress)  # before another run can replace it
