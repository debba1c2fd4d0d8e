"""OGB's node classification datasets, read by the `ogb` package with its hazards fenced off.

Left to itself, that package prompts, deletes folders, downloads unasked, asks a server for its own
latest version, and fails to load its cache with torch 2.6 and later.
"""

import contextlib
import csv
import importlib
import os
import pickle
import sys
import warnings
import zlib
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.data import DataEdgeAttr, DataTensorAttr
from torch_geometric.data.storage import GlobalStorage

from gpusample.datasets._dataset import Dataset, add_reverse_relations
from gpusample.datasets._download import download_folder
from gpusample.prepared.contents import SPLITS

NAMES = ("ogbn-arxiv", "ogbn-products", "ogbn-papers100M", "ogbn-mag")
DEFAULT_ROOT = "data"
_CACHE = Path("processed", "geometric_data_processed.pt")


def ogb(
    name: str,
    root: str | os.PathLike[str] = DEFAULT_ROOT,
    *,
    download: bool = False,
    reverse_relations: bool = False,
) -> Dataset:
    """Load an OGB dataset with its official split. Needs the `ogb` extra.

    `x` is row-major float32. `y` and `year` are 1-D int64, and `y` is -1 where a node has no label.
    Edges are as OGB gives them: ogbn-products has both directions, and the others have one.

    Args:
        name: "ogbn-arxiv", "ogbn-products", "ogbn-papers100M" or "ogbn-mag" (a `HeteroData`).
        root: The folder that holds `ogbn_arxiv/` and the like: OGB's own `root`, cache included.
        download: Fetch the dataset if it is not there. Otherwise that is a `FileNotFoundError`.
        reverse_relations: Add (b, rev_r, a) for each relation (a, r, b) of ogbn-mag.
    """
    if name not in NAMES:
        raise ValueError(f"unknown OGB dataset {name!r}; choose one of {', '.join(NAMES)}")
    package = _import_ogb()
    folder = _find_folder(name, Path(root).expanduser(), _facts(package, name), download)
    graph, split, num_classes = _read(package, name, folder)
    parts = split["train"], split["valid"], split["test"]
    dataset = from_fields(name, graph.to_dict(), parts, num_classes)
    data = dataset.data.contiguous()  # CSV files load column-major, which makes row gathers slow
    if dataset.target_type is None:
        data.num_nodes = int(data.num_nodes)
    elif reverse_relations:
        add_reverse_relations(data)
    # pandas lends read-only memory.
    return replace(dataset, **{key: getattr(dataset, key).clone() for key in SPLITS})


def _import_ogb() -> ModuleType:
    # If `outdated` imports, ogb starts a thread that goes online and can keep Python from exiting.
    hidden = {key: sys.modules[key] for key in sys.modules.keys() & {"outdated"}}
    sys.modules["outdated"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("ogb.nodeproppred")
    except ImportError as error:
        raise ImportError(
            f"OGB datasets need the ogb package ({error}); run `pip install ogb`"
        ) from error
    finally:
        del sys.modules["outdated"]
        sys.modules.update(hidden)


def _facts(package: ModuleType, name: str) -> dict[str, str]:
    """The dataset's column in OGB's table of addresses and versions."""
    with Path(package.__path__[0], "master.csv").open(newline="") as table:
        return {row[""]: row[name] for row in csv.DictReader(table)}


def _find_folder(name: str, root: Path, facts: dict[str, str], download: bool) -> Path:
    """Return only a folder that has its release file: ogb offers to delete any other."""
    folder = root / name.replace("-", "_")
    if (preferred := folder.with_name(f"{folder.name}_pyg")).exists():
        folder = preferred
    release = folder / f"RELEASE_v{facts['version']}.txt"

    # Empty folders are what a download by ogb itself leaves when it fails.
    if not release.exists() and all(path.is_dir() for path in folder.rglob("*")):
        if not download:
            raise FileNotFoundError(
                f"{name} is not in {folder.absolute()}; set the root to where it is, "
                "or ask for it with download=True (--download on the command line)"
            )
        download_folder(facts["url"], facts["download_name"], folder)
    if not release.exists():
        raise FileNotFoundError(
            f"{folder} has no {release.name}, so it is incomplete or from another release; "
            f"move it away and download {name} again"
        )
    return folder


def _read(package: ModuleType, name: str, folder: Path) -> tuple[Data, dict[str, Any], int]:
    class Reader(package.PygNodePropPredDataset):  # type: ignore[name-defined]
        has_download = False  # even if the raw files were removed once the cache was made

        def process(self) -> None:
            try:
                super().process()
            except BaseException:
                (folder / _CACHE).unlink(missing_ok=True)  # half written, by this very call
                raise

    try:
        with (
            torch.serialization.safe_globals(_cached_classes()),
            contextlib.redirect_stdout(sys.stderr),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            reader = Reader(name, str(folder.parent))
            return reader[0], reader.get_idx_split(), reader.num_classes
    except (OSError, RuntimeError, ValueError, EOFError, pickle.PickleError, zlib.error) as error:
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise OSError(
            f"cannot read {name} from {folder} ({reason}); if {_CACHE} is there, remove it so that "
            "it is made again, and otherwise check that the folder is complete and writable"
        ) from error


def _cached_classes() -> list[Any]:
    """What `torch.load` must be allowed to unpickle, less what the caller already allows."""
    needed: list[Any] = [DataEdgeAttr, DataTensorAttr, GlobalStorage]
    # papers100M's `num_nodes` is a NumPy scalar, whose maker moved in NumPy 2.
    scalar = np.int64(0).__reduce__()[0]
    needed += [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    needed += [np.dtype, np.dtypes.Int64DType]
    # `safe_globals` withdraws its whole list on exit, even entries that were there before.
    return [item for item in needed if item not in torch.serialization.get_safe_globals()]


def from_fields(
    name: str, graph: dict[str, Any], split: tuple[Any, Any, Any], num_classes: int
) -> Dataset:
    """`graph` has the fields of OGB's `Data`. Large ones keep their layout, to save a copy."""
    if "num_nodes_dict" not in graph:
        data, target = Data(), None
        nodes, fields = data, dict(graph)
    else:
        data, target = HeteroData(), "paper"
        for kind, count in graph["num_nodes_dict"].items():
            data[kind].num_nodes = int(count)
        for kind, edge_index in graph["edge_index_dict"].items():
            data[kind].edge_index = edge_index
        nodes = data[target]
        keys = "x_dict", "y_dict", "node_year"
        fields = {key.removesuffix("_dict"): graph[key][target] for key in keys}
    nodes.x, nodes.y = fields.pop("x").float(), _column(fields.pop("y"))
    if "node_year" in fields:
        nodes.year = _column(fields.pop("node_year"))
    nodes.update(fields)
    train, val, test = (ids[target] if isinstance(ids, dict) else ids for ids in split)
    return Dataset(name, data, train, val, test, num_classes, target)


def _column(values: Tensor) -> Tensor:
    return values.reshape(-1).nan_to_num(-1).long()
