"""Graphs from `torch.save`, loaded with `weights_only` on, so that no code in the file runs."""

import pickle
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.data import DataEdgeAttr, DataTensorAttr
from torch_geometric.data.feature_store import TensorAttr
from torch_geometric.data.graph_store import EdgeAttr
from torch_geometric.data.storage import BaseStorage, EdgeStorage, GlobalStorage, NodeStorage

from gpusample.datasets._dataset import Dataset
from gpusample.datasets._kinds import TRUSTED
from gpusample.datasets._task import with_task

_Allowed = Callable[..., object] | tuple[Callable[..., object], str]  # as torch lists them
_DAMAGE = RuntimeError, EOFError, OSError, ValueError, LookupError


def safe_classes() -> list[_Allowed]:
    """What `torch.load` must be allowed to unpickle, less what the caller already allows."""
    needed: list[_Allowed] = [Data, HeteroData, DataEdgeAttr, DataTensorAttr, EdgeAttr, TensorAttr]
    needed += [BaseStorage, GlobalStorage, NodeStorage, EdgeStorage]
    # papers100M's `num_nodes` is a NumPy scalar, whose maker moved in NumPy 2.
    scalar = cast(Callable[..., object], np.int64(0).__reduce__()[0])
    needed += [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    needed += [np.dtype, np.dtypes.Int64DType]
    # `safe_globals` withdraws its whole list on exit, even entries that were there before.
    return [item for item in needed if item not in torch.serialization.get_safe_globals()]


def load_safely(file: Path, mapped: bool) -> object:
    """What a file holds, if that is only tensors, plain values and PyG's containers."""
    with torch.serialization.safe_globals(safe_classes()):
        return torch.load(file, map_location="cpu", mmap=mapped, weights_only=True)


def read_saved(file: Path, mapped: bool) -> Dataset:
    """The `Data` or `HeteroData` in a file."""
    try:
        saved = load_safely(file, mapped and zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        raise ValueError(
            f"{file}: it holds {culprit[1] if culprit else 'objects'}, which torch does not load "
            f"with weights_only on; {TRUSTED}"
        ) from error
    except _DAMAGE as error:
        raise ValueError(f"{file}: it is cut short or damaged; write or copy it again") from error
    match saved:
        case (Data() | HeteroData() as data) | (Data() | HeteroData() as data, None):
            return with_task(file.stem, data)
    raise ValueError(f"{file}: it holds a {type(saved).__name__}; save one Data or HeteroData")
