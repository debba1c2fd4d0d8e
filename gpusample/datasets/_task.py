"""Finds the split and the class count among a graph's attributes."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from gpusample.adapter.values import as_tensor, describe_value, is_integer
from gpusample.core.reporting import warn_once
from gpusample.datasets._dataset import Dataset
from gpusample.features.attributes import dense_view
from gpusample.graph.csr import check_ids

_PARTS = (("train",), ("val", "valid"), ("test",))  # of a split, each with the names it goes by
ID_KEYS = tuple(f"{name}_idx" for names in _PARTS for name in names)
MASK_KEYS = tuple(f"{name}_mask" for names in _PARTS for name in names)


def with_task(name: str, data: Data | HeteroData) -> Dataset:
    """A graph as a `Dataset`.

    The target type is the only one with labels and a split; or else with labels; or with a split.
    """
    storages = dict(data.node_items()) if isinstance(data, HeteroData) else {None: data.stores[0]}
    splits = {t: [_part(storage, names) for names in _PARTS] for t, storage in storages.items()}
    labelled = {node_type for node_type, storage in storages.items() if "y" in storage}
    divided = {node_type for node_type, split in splits.items() if any(map(len, split))}
    choices = labelled & divided, labelled, divided
    target = next((types.pop() for types in choices if len(types) == 1), None)

    storage = storages.get(target, {})
    train, val, test = splits.get(target) or [_part({}, names) for names in _PARTS]
    for key, ids in {"train_idx": train, "val_idx": val, "test_idx": test}.items():
        if "num_nodes" in storage:
            check_ids(ids, storage["num_nodes"], key, target)
    num_classes = storage.get("num_classes", data.stores[0].get("num_classes"))
    if num_classes is None:
        num_classes = _count_classes(dense_view(storage.get("y")))
    return Dataset(name, data, train, val, test, int(num_classes), target)


def node_ids(value: object, name: str) -> Tensor:
    """Ids or a mask, as int64 ids on the host."""
    ids = as_tensor(value, name).cpu()
    if ids.dim() != 1 or not (is_integer(ids) or ids.dtype == torch.bool or not len(ids)):
        raise TypeError(f"{name} must be a list of node ids or a mask, not {describe_value(ids)}")
    return ids.nonzero()[:, 0] if ids.dtype == torch.bool else ids.long()


def _part(storage: Mapping[str, object], names: tuple[str, ...]) -> Tensor:
    """The ids of one part of a split, from the first `_idx` or `_mask` attribute that it has."""
    for name in names:
        if (key := f"{name}_idx") in storage:
            return node_ids(storage[key], key)
        if (mask := dense_view(storage.get(f"{name}_mask"))) is not None:
            if mask.dim() == 1:
                return node_ids(mask.bool(), key)
            key, shape = f"{names[0]}_idx", list(mask.shape)
            warn_once(f"{key} is empty, because its mask has shape {shape}: keep one column")
            break
    return torch.empty(0, dtype=torch.int64, device="cpu")


def _count_classes(y: Tensor | None) -> int:
    """The highest label plus 1, or 0 unless `y` holds one class for each node."""
    if y is None or not y.numel() or y.shape[1:] not in ((), (1,)):
        return 0
    return max(0, int(y.long().max()) + 1) if is_integer(y) or y.dtype == torch.bool else 0
