"""Reads graphs from files of named arrays: NumPy's, SciPy's sparse matrices and `torch.save`'s."""

import contextlib
import itertools
import os
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.data import DataEdgeAttr, DataTensorAttr
from torch_geometric.data.feature_store import TensorAttr
from torch_geometric.data.graph_store import EdgeAttr
from torch_geometric.data.storage import BaseStorage, EdgeStorage, GlobalStorage, NodeStorage

from gpusample.core import tuning
from gpusample.core.graph import EdgeType
from gpusample.core.reporting import warn_once
from gpusample.io.arrays import (
    TRUST_HINT,
    Sink,
    array_keys,
    check_numeric,
    convert,
    map_array,
    naming_array,
    open_archive,
    unpack,
)
from gpusample.io.dataset import Dataset
from gpusample.io.reverses import add_reverse_edges
from gpusample.io.task import with_task

_Arrays = dict[str, np.ndarray]
_Allowed = Callable[..., object] | tuple[Callable[..., object], str]  # as torch lists them
_READ_ERRORS = RuntimeError, EOFError, OSError, ValueError, LookupError


def npz(path: str | os.PathLike[str], *, reverse_relations: bool = False) -> Dataset:
    """Read a graph from a file written by `numpy.savez` or `numpy.savez_compressed`.

    A homogeneous graph needs `edge_index`, and may have `num_nodes`, `x`, `y`, `train_mask`,
    `val_mask` and `test_mask`, or ids such as `train_idx` in place of a mask. A heterogeneous graph
    puts the node type in front of these names (`paper_num_nodes`, `paper_x`), and both node types
    in front of `edge_index` (`paper_author_edge_index`, or `author_writes_paper_edge_index` to name
    the relation). Any other array becomes an attribute as it is.

    A square matrix from `scipy.sparse.save_npz` gives its entries as edges with an `edge_weight`.

    Args:
        path: The file. Nothing in it is unpickled.
        reverse_relations: Add (b, rev_r, a) for each relation (a, r, b) of a heterogeneous graph.
    """
    dataset = read_archive(Path(path).expanduser(), Sink())
    if reverse_relations and isinstance(dataset.data, HeteroData):
        add_reverse_edges(dataset.data)
    return dataset


def read_archive(file: Path, sink: Sink) -> Dataset:
    """Read the graph in an `.npz` file."""
    if not file.is_file():
        raise FileNotFoundError(f"{file} is not a file; give the path of an .npz graph")
    with _naming(file), open_archive(file) as archive:
        keys = array_keys(file, archive)
        if "format" in keys and "shape" in keys and not _prefixes(keys, "edge_index"):
            return with_task(file.stem, _graph(_sparse_arrays(archive, keys, sink), sink))
        typed = {f"{node_type}_x" for node_type in _prefixes(keys, "_num_nodes")}
        features = {"x"} if "edge_index" in keys else typed
        arrays = {k: unpack(archive, k, sink, sink.limit if k in features else None) for k in keys}
        return with_task(file.stem, _graph(arrays, sink))


def read_folder(folder: Path, sink: Sink) -> Dataset:
    """Read the graph in a folder of `.npy` files."""
    files = {file.stem: file for file in sorted(folder.glob("[!.]*.npy"))}
    with _naming(folder):
        return read_arrays(folder.resolve().name, files, sink)


def read_arrays(name: str, values: Mapping[str, object], sink: Sink) -> Dataset:
    """Read the graph in a dict of arrays, or of the paths of `.npy` files."""
    arrays = {}
    for key, value in values.items():
        if isinstance(value, str | os.PathLike):
            # A dataset in memory goes to the user, who may edit its tensors in place.
            value = map_array(Path(value).expanduser(), key, writable=sink.in_memory)
        with naming_array(key):
            arrays[key] = np.asarray(value.detach().cpu() if isinstance(value, Tensor) else value)
            check_numeric(arrays[key].dtype)
    return with_task(name, _graph(arrays, sink))


def read_saved(file: Path, mapped: bool) -> Dataset:
    """Read the `Data` or `HeteroData` in a `torch.save` file, memory-mapped if `mapped`."""
    try:
        saved = load_safely(file, mapped and zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        raise ValueError(
            f"{file}: it holds {culprit[1] if culprit else 'objects'}, which torch does not load "
            f"with weights_only on; {TRUST_HINT}"
        ) from error
    except _READ_ERRORS as error:
        raise ValueError(f"{file}: it is cut short or damaged; write or copy it again") from error
    match saved:
        case (Data() | HeteroData() as data) | (Data() | HeteroData() as data, None):
            return with_task(file.stem, data)
    raise ValueError(f"{file}: it holds a {type(saved).__name__}; save one Data or HeteroData")


def load_safely(file: Path, mapped: bool) -> object:
    """Load a `torch.save` file that holds only tensors, plain values and PyG's containers."""
    with torch.serialization.safe_globals(safe_classes()):
        return torch.load(file, map_location="cpu", mmap=mapped, weights_only=True)


def safe_classes() -> list[_Allowed]:
    """Return what `torch.load` must be allowed to unpickle, less what is already allowed."""
    needed: list[_Allowed] = [Data, HeteroData, DataEdgeAttr, DataTensorAttr, EdgeAttr, TensorAttr]
    needed += [BaseStorage, GlobalStorage, NodeStorage, EdgeStorage]
    # papers100M's `num_nodes` is a NumPy scalar, whose constructor moved in NumPy 2.
    scalar = cast(Callable[..., object], np.int64(0).__reduce__()[0])
    needed += [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    needed += [np.dtype, np.dtypes.Int64DType]
    # `safe_globals` removes its whole list on exit, even entries that were there before.
    return [item for item in needed if item not in torch.serialization.get_safe_globals()]


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Put `path` in front of the message of a `ValueError`."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _prefixes(keys: list[str], suffix: str) -> list[str]:
    return [key.removesuffix(suffix) for key in keys if key.endswith(suffix)]


def _graph(arrays: _Arrays, sink: Sink) -> Data | HeteroData:
    """Build a graph from named arrays. It is homogeneous if one is called `edge_index`."""
    if "edge_index" not in arrays:
        return _heterogeneous(arrays, sink)
    edges = _take_edges(arrays, "")
    if "num_nodes" not in arrays:
        counts = [len(arrays[key]) for key in ("x", "y") if key in arrays and arrays[key].ndim]
        if not counts:
            counts = [int(edges.max(initial=0)) + 1 if edges.size else 0]
        arrays["num_nodes"] = np.array(counts[0])
    data = Data()
    data.update(_node_attributes(arrays, "", sink, edges.shape[1]))
    data.edge_index = _edge_index(edges, "edge_index", (data.num_nodes, data.num_nodes), sink)
    return data


def _heterogeneous(arrays: _Arrays, sink: Sink) -> HeteroData:
    keys = list(arrays)
    node_types, stems = _prefixes(keys, "_num_nodes"), _prefixes(keys, "_edge_index")
    if not stems:
        raise ValueError(f"no edges among the arrays {keys}; add one called 'edge_index'")

    # An array belongs to the longest prefix: `paper_author_weight` is no attribute of papers.
    by_prefix: dict[str, _Arrays] = {prefix: {} for prefix in ("", *node_types, *stems)}
    for key, array in arrays.items():
        prefix = max((p for p in by_prefix if key.startswith(f"{p}_")), key=len, default="")
        by_prefix[prefix][key.removeprefix(f"{prefix}_")] = array
    labelled = [node_type for node_type in node_types if "y" in by_prefix[node_type]]
    if len(labelled) > 1:
        raise ValueError(f"the node types {labelled} all have a `y`; keep that name for one")

    data = HeteroData()
    for key, array in by_prefix[""].items():
        if key in node_types:
            raise ValueError(f"{key!r} is the name of an array and of a node type; rename one")
        data[key] = convert(key, array, sink)
    for node_type in node_types:
        data[node_type].update(_node_attributes(by_prefix[node_type], f"{node_type}_", sink))
    for stem in stems:
        source, _, target = edge_type = _edge_type(stem, node_types)
        if edge_type in data.edge_types:
            raise ValueError(f"'{stem}_edge_index' is a second array for {edge_type}; rename one")
        bounds, edges = (data[source].num_nodes, data[target].num_nodes), data[edge_type]
        ids = _take_edges(by_prefix[stem], f"{stem}_")
        edges.edge_index = _edge_index(ids, f"{stem}_edge_index", bounds, sink)
        edges.update({key: convert(key, array, sink) for key, array in by_prefix[stem].items()})
    return data


def _edge_type(stem: str, node_types: list[str]) -> EdgeType:
    """Return the edge type that a name such as `author_writes_paper` stands for."""
    longest_first = sorted(node_types, key=len, reverse=True)
    for source in longest_first:
        for target in longest_first:
            rest = stem.removeprefix(source)
            if stem.startswith(f"{source}_") and rest.endswith(f"_{target}"):
                return source, rest.removesuffix(target).strip("_") or "to", target
    raise ValueError(
        f"'{stem}_edge_index' does not join two of the node types {node_types}; "
        "give each node type a count called '<type>_num_nodes'"
    )


def _node_attributes(
    arrays: _Arrays, prefix: str, sink: Sink, num_edges: int | None = None
) -> dict[str, Tensor | int]:
    """Check and convert one node type's arrays. Errors put `prefix` before their names."""
    count = arrays.pop("num_nodes")
    if count.size != 1 or count.dtype.kind not in "iu" or count.item() < 0:
        raise ValueError(f"'{prefix}num_nodes' must be one integer, 0 or more, not {count}")
    num_nodes = count.item()

    def expect(key: str, ndim: int, codes: str, what: str) -> None:
        array = arrays[key]
        rank = 1 if ndim == 1 and array.shape[1:] == (1,) else array.ndim
        if rank != ndim or len(array) != num_nodes or array.dtype.kind not in codes:
            raise ValueError(
                f"'{prefix}{key}' is {array.dtype} of shape {array.shape}; "
                f"it must hold {what} for each of the {num_nodes} nodes"
            )

    masks = ["train_mask", "val_mask", "test_mask"]
    valid = arrays.get("valid_mask", np.array(0))  # may say which edges or features are valid
    if valid.ndim == 1 and len(valid) != num_edges and not {"val_mask", "val_idx"} & arrays.keys():
        masks.append("valid_mask")

    values: dict[str, Tensor | int] = {"num_nodes": num_nodes}
    for key, array in arrays.items():
        if key == "x":
            expect(key, 2, "biuf", "a row")
            half = array.dtype.type is np.float16
            values[key] = convert(key, array, sink, np.float16 if half else np.float32, sink.limit)
        elif key == "y":
            expect(key, 1, "biu", "one integer class")
            values[key] = convert(key, array.reshape(-1), sink, np.int64)
        else:
            if key in masks:
                binary = ((array == 0) | (array == 1)).all()
                expect(key, 1, "biuf" if binary else "b", "one bool, or a 0 or 1,")
            values[key] = convert(key, array, sink)
    return values


def _take_edges(arrays: _Arrays, prefix: str) -> np.ndarray:
    """Pop and return `edge_index`, and drop a `num_edges` that contradicts it."""
    array = arrays.pop("edge_index")
    if array.ndim != 2 or len(array) != 2 or array.dtype.kind not in "iu":
        raise ValueError(
            f"'{prefix}edge_index' is {array.dtype} of shape {array.shape}; "
            "it must be integers of shape (2, number of edges)"
        )
    count = array.shape[1]
    stated = arrays.get("num_edges", np.array(count))
    if stated.ravel().tolist() != [count]:
        warn_once(f"'{prefix}num_edges' is {stated}, but there are {count} edges: it is left out")
        del arrays["num_edges"]
    return array


def _edge_index(array: np.ndarray, key: str, bounds: tuple[int, int], sink: Sink) -> Tensor:
    """Check that the sources and the targets are below their `bounds`, and convert to int64."""
    for row, bound in zip(array, bounds, strict=True):
        if not row.size:
            continue
        for node in int(row.min()), int(row.max()):
            if not 0 <= node < bound:
                raise ValueError(f"{key!r} has the node id {node}; ids must be in [0, {bound})")
    return convert(key, array, sink, np.int64)


def _sparse_arrays(archive: zipfile.ZipFile, keys: list[str], sink: Sink) -> dict[str, np.ndarray]:
    """Return the arrays of the graph in a sparse matrix from `scipy.sparse.save_npz`.

    Entry (i, j) is an edge from i to j, and its value is the `edge_weight`, as in PyG.
    """
    with naming_array("format"), archive.open("format.npy") as stream:
        layout = np.lib.format.read_array(stream).astype(str).item()
    arrays = {key: unpack(archive, key, sink, None) for key in keys if key != "format"}
    if "coords" in arrays and len(arrays["coords"]) == 2:
        arrays["row"], arrays["col"] = arrays["coords"]
    shape = arrays["shape"].tolist()
    if np.shape(shape) != (2,) or shape[0] != shape[1]:
        raise ValueError(f"it is a sparse matrix of shape {shape}; an adjacency matrix is square")
    if layout not in ("coo", "csr", "csc"):
        raise ValueError(f"it is a sparse matrix in {layout} format; save matrix.tocsr() instead")
    needed = ["data", *(("row", "col") if layout == "coo" else ("indices", "indptr"))]
    if missing := [key for key in needed if key not in arrays or arrays[key].ndim != 1]:
        raise ValueError(f"it is a sparse matrix with no list {missing[0]!r}; save it again")

    weights, count = arrays["data"], len(arrays["data"])
    if any(len(arrays[key]) != count for key in needed if key != "indptr"):
        raise ValueError("it is a sparse matrix whose arrays differ in length; save it again")
    if layout == "coo":
        ends = [_blocks(arrays["row"]), _blocks(arrays["col"])]
    else:
        ends = [_row_indices(arrays["indptr"], count), _blocks(arrays["indices"])]
    if layout == "csc":
        ends.reverse()
    chunks = itertools.chain(*ends)
    counted = sink.counted("Listing edges", chunks, 16 * count)
    edge_index = sink.collect(counted, np.dtype(np.int64), (2, count))
    return {"edge_index": edge_index, "edge_weight": weights, "num_nodes": np.array(shape[0])}


def _blocks(ids: np.ndarray) -> Iterator[np.ndarray]:
    for begin in range(0, len(ids), tuning.CHUNK_EDGES):
        yield ids[begin : begin + tuning.CHUNK_EDGES].astype(np.int64)


def _row_indices(offsets: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """Yield the row of each entry of a CSR matrix, a chunk at a time."""
    if offsets[:1].tolist() != [0] or offsets[-1] != count or (offsets[1:] < offsets[:-1]).any():
        raise ValueError(f"its 'indptr' does not rise from 0 to {count}; save the matrix again")
    for begin in range(0, count, tuning.CHUNK_EDGES):
        entries = np.arange(begin, min(count, begin + tuning.CHUNK_EDGES), dtype=offsets.dtype)
        yield offsets.searchsorted(entries, "right") - 1
