"""An adjacency matrix from `scipy.sparse.save_npz`, as the arrays of a graph."""

import zipfile
from collections.abc import Iterator

import numpy as np

from gpusample.core import tuning
from gpusample.datasets._arrays import reading, unpack
from gpusample.datasets._sink import Sink


def sparse_arrays(archive: zipfile.ZipFile, keys: list[str], sink: Sink) -> dict[str, np.ndarray]:
    """Entry (i, j) is an edge from i to j, and its value is the `edge_weight`, as in PyG."""
    with reading("format"), archive.open("format.npy") as stream:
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
        ends = [_expanded(arrays["indptr"], count), _blocks(arrays["indices"])]
    parts = (block for end in (ends[::-1] if layout == "csc" else ends) for block in end)
    counted = sink.counted("Listing edges", parts, 16 * count)
    edge_index = sink.collect(counted, np.dtype(np.int64), (2, count))
    return {"edge_index": edge_index, "edge_weight": weights, "num_nodes": np.array(shape[0])}


def _blocks(ids: np.ndarray) -> Iterator[np.ndarray]:
    for begin in range(0, len(ids), tuning.CHUNK_EDGES):
        yield ids[begin : begin + tuning.CHUNK_EDGES].astype(np.int64)


def _expanded(offsets: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """The row of each entry."""
    if offsets[:1].tolist() != [0] or offsets[-1] != count or (offsets[1:] < offsets[:-1]).any():
        raise ValueError(f"its 'indptr' does not rise from 0 to {count}; save the matrix again")
    for begin in range(0, count, tuning.CHUNK_EDGES):
        entries = np.arange(begin, min(count, begin + tuning.CHUNK_EDGES), dtype=offsets.dtype)
        yield offsets.searchsorted(entries, "right") - 1
