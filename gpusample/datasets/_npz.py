"""Graphs stored as plain arrays in one `.npz` file."""

import os
import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from gpusample.datasets._dataset import Dataset, add_reverse_relations

Arrays = dict[str, np.ndarray]
_PARTS = ("train", "val", "test")


def npz(path: str | os.PathLike[str], *, reverse_relations: bool = False) -> Dataset:
    """Read a graph from a file written by `numpy.savez` or `numpy.savez_compressed`.

    A homogeneous graph needs `edge_index`, and may have `num_nodes`, `x`, `y`, `train_mask`,
    `val_mask` and `test_mask`. A heterogeneous graph puts the node type in front of these names
    (`paper_num_nodes`, `paper_x`), and both node types in front of `edge_index`
    (`paper_author_edge_index`, or `author_writes_paper_edge_index` to name the relation). Any other
    array becomes an attribute as it is.

    Args:
        path: The file. Nothing in it is unpickled.
        reverse_relations: Add (b, rev_r, a) for each relation (a, r, b) of a heterogeneous graph.
    """
    file = Path(path).expanduser()
    try:
        arrays = _read(file)
        if "edge_index" in arrays:
            return _homogeneous(file.stem, arrays)
        dataset = _heterogeneous(file.stem, arrays)
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from error
    if reverse_relations:
        add_reverse_relations(dataset.data)
    return dataset


def _read(file: Path) -> Arrays:
    if not file.is_file():
        raise FileNotFoundError(f"{file} is not a file; give the path of an .npz graph")
    if not zipfile.is_zipfile(file):
        raise ValueError("not an .npz archive, or cut short; write it with numpy.savez")
    arrays = {}
    with np.load(file, allow_pickle=False) as archive:
        for key in archive.files:
            try:
                array = archive[key]
            except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
                raise ValueError(f"cannot read {key!r} ({error}); save it again") from error
            if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
                raise ValueError(f"{key!r} is not an array of numbers; leave it out of the file")
            arrays[key] = array
    return arrays


def _homogeneous(name: str, arrays: Arrays) -> Dataset:
    edges = arrays.pop("edge_index")
    if "num_nodes" not in arrays:
        rows = [len(arrays[key]) for key in ("x", "y") if key in arrays and arrays[key].ndim]
        arrays["num_nodes"] = np.array(rows[0] if rows else int(edges.max(initial=0)) + 1)
    data = Data()
    data.update(_node_attributes(arrays, ""))
    data.edge_index = _edge_index(edges, "edge_index", data.num_nodes, data.num_nodes)
    return _with_task(name, data, None)


def _heterogeneous(name: str, arrays: Arrays) -> Dataset:
    node_types = [key.removesuffix("_num_nodes") for key in arrays if key.endswith("_num_nodes")]
    stems = [key.removesuffix("_edge_index") for key in arrays if key.endswith("_edge_index")]
    if not stems:
        raise ValueError(f"no edges among the arrays {list(arrays)}; add one called 'edge_index'")

    # The longest prefix owns an array: `paper_author_weight` is no attribute of papers.
    owned: dict[str, Arrays] = {owner: {} for owner in ("", *node_types, *stems)}
    for key, array in arrays.items():
        owner = max((o for o in owned if key.startswith(f"{o}_")), key=len, default="")
        owned[owner][key.removeprefix(f"{owner}_")] = array

    data = HeteroData()
    for key, array in owned[""].items():
        data[key] = _tensor(array)
    for node_type in node_types:
        data[node_type].update(_node_attributes(owned[node_type], f"{node_type}_"))
    for stem in stems:
        source, relation, target = _edge_type(stem, node_types)
        bounds = data[source].num_nodes, data[target].num_nodes
        edges = data[source, relation, target]
        edges.edge_index = _edge_index(owned[stem].pop("edge_index"), f"{stem}_edge_index", *bounds)
        edges.update({key: _tensor(array) for key, array in owned[stem].items()})

    labelled = [node_type for node_type in node_types if "y" in data[node_type]]
    if len(labelled) > 1:
        raise ValueError(f"the node types {labelled} all have a `y`; keep that name for one")
    return _with_task(name, data, labelled[0] if labelled else None)


def _edge_type(stem: str, node_types: list[str]) -> tuple[str, str, str]:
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


def _node_attributes(arrays: Arrays, prefix: str) -> dict[str, Tensor | int]:
    count = arrays.pop("num_nodes")
    if count.size != 1 or count.dtype.kind not in "iu" or count.item() < 0:
        raise ValueError(f"'{prefix}num_nodes' must be one integer, 0 or more, not {count}")
    num_nodes = count.item()

    def expect(key: str, ndim: int, kinds: str, what: str) -> None:
        array = arrays[key]
        if array.ndim != ndim or len(array) != num_nodes or array.dtype.kind not in kinds:
            raise ValueError(
                f"'{prefix}{key}' is {array.dtype} of shape {array.shape}; "
                f"it must hold {what} for each of the {num_nodes} nodes"
            )

    if "x" in arrays:
        expect("x", 2, "biuf", "a row")
        if arrays["x"].dtype != np.float16:
            arrays["x"] = arrays["x"].astype(np.float32, copy=False)
    if "y" in arrays:
        if arrays["y"].shape == (num_nodes, 1):
            arrays["y"] = arrays["y"][:, 0]
        expect("y", 1, "biu", "one integer class")
        arrays["y"] = arrays["y"].astype(np.int64, copy=False)
    for part in _PARTS:
        if f"{part}_mask" in arrays:
            expect(f"{part}_mask", 1, "b", "one bool")
    return {"num_nodes": num_nodes, **{key: _tensor(array) for key, array in arrays.items()}}


def _edge_index(array: np.ndarray, key: str, num_sources: int, num_targets: int) -> Tensor:
    if array.ndim != 2 or len(array) != 2 or array.dtype.kind not in "iu":
        raise ValueError(
            f"{key!r} is {array.dtype} of shape {array.shape}; "
            "it must be integers of shape (2, number of edges)"
        )
    for row, bound in zip(array, (num_sources, num_targets), strict=True):
        for node in (int(row.min()), int(row.max())) if row.size else ():
            if not 0 <= node < bound:
                raise ValueError(f"{key!r} has the node id {node}; ids must be in [0, {bound})")
    return _tensor(array.astype(np.int64, copy=False))


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C", copy=False))


def _with_task(name: str, data: Data | HeteroData, target_type: str | None) -> Dataset:
    nodes = (data if target_type is None else data[target_type]).to_dict()
    no_mask = torch.zeros(0, dtype=torch.bool)
    train, val, test = (nodes.get(f"{part}_mask", no_mask).nonzero()[:, 0] for part in _PARTS)
    labels = nodes.get("y", ())
    num_classes = max(int(labels.max()) + 1, 0) if len(labels) else 0
    return Dataset(name, data, train, val, test, num_classes, target_type)
