"""Finds the split and the class count among a graph's attributes."""

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import BaseStorage

from gpusample.adapter.structure import label
from gpusample.adapter.values import as_tensor, describe_value, is_integer
from gpusample.core.reporting import warn_once
from gpusample.datasets._dataset import Dataset
from gpusample.features.attributes import dense_view
from gpusample.graph.csr import check_ids

_PARTS = (("train",), ("val", "valid"), ("test",))  # of a split, each with the names it goes by
ID_KEYS = tuple(f"{name}_idx" for names in _PARTS for name in names)
MASK_KEYS = tuple(f"{name}_mask" for names in _PARTS for name in names)
_SELECTIONS = {"idx", "mask", "ids", "index", "indices", "nid", "nodes"}  # in others' names for one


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

    storage = storages.get(target, BaseStorage())
    train, val, test = split = splits.get(target) or [_part(storage, names) for names in _PARTS]
    for names, ids in zip(_PARTS, split, strict=True):
        if not len(ids):
            _warn_of_unread(data, storage, names)
        elif "num_nodes" in storage:
            check_ids(ids, storage["num_nodes"], f"{names[0]}_idx", target)
    stated = storage.get("num_classes", data.stores[0].get("num_classes"))
    count = _count_classes(dense_view(storage.get("y"))) if stated is None else _stated(stated)
    return Dataset(name, data, train, val, test, count, target)


def node_ids(value: object, name: str) -> Tensor:
    """Ids or a mask, as int64 ids on the host."""
    ids = as_tensor(value, name).cpu()
    if ids.dim() != 1 or not (is_integer(ids) or ids.dtype == torch.bool or not len(ids)):
        raise TypeError(f"{name} must be a list of node ids or a mask, not {describe_value(ids)}")
    return ids.nonzero()[:, 0] if ids.dtype == torch.bool else ids.long()


def _part(storage: BaseStorage, names: tuple[str, ...]) -> Tensor:
    """The ids of one part of a split, from the first `_idx` or `_mask` attribute that it has."""
    for key in (f"{name}_{form}" for name in names for form in ("idx", "mask")):
        if (value := storage.get(key)) is None:
            continue
        listed = key in ID_KEYS or isinstance(value, list | tuple)
        given = as_tensor(value, key) if listed else dense_view(value)
        if given is None:
            fault: str | None = "is no dense tensor: make it one"
        elif key in ID_KEYS and given.dtype != torch.bool:
            return node_ids(given, key)
        elif not (fault := _mask_fault(given, storage)):
            return node_ids(given.bool(), key)
        warn_once(f"{names[0]}_idx is empty, because its mask {fault}")
        break
    return torch.empty(0, dtype=torch.int64, device="cpu")


def _mask_fault(mask: Tensor, storage: BaseStorage) -> str | None:
    """Why it cannot select nodes. It may have another use, such as selecting edges."""
    if mask.dim() != 1:
        return f"has shape {list(mask.shape)}: keep one column"
    if ("num_nodes" in storage or "x" in storage) and len(mask) != storage.num_nodes:
        return f"has {len(mask)} entries: give it one for each of the {storage.num_nodes} nodes"
    if is_integer(mask) and (mask.long() != mask.bool()).any():
        return "holds numbers other than 0 and 1: if they are ids, end its name in _idx"
    return None


def _warn_of_unread(data: Data | HeteroData, read: BaseStorage, names: tuple[str, ...]) -> None:
    """Names what looks like an empty part of the split, but has another name or owner."""
    hetero = isinstance(data, HeteroData)
    spellings = {*names, "validation"} if "val" in names else set(names)
    for owner, storage in [(None, data.stores[0]), *(data.node_items() if hetero else ())]:
        for key in storage:
            words, seen = set(key.split("_")), storage is read and key in ID_KEYS + MASK_KEYS
            if words & spellings and words & _SELECTIONS and "edge" not in words and not seen:
                where = " of one node type: the one with a y, if any has" if hetero else ""
                warn_once(
                    f"{names[0]}_idx is empty, and {label(key, owner)} is not read for it. It "
                    f"comes from the {names[0]}_idx or {names[0]}_mask{where}."
                )


def _stated(num_classes: object) -> int:
    count = torch.as_tensor(num_classes)
    if count.numel() != 1 or count.item() < 0 or count.item() % 1:
        raise ValueError(f"num_classes must be one whole number, 0 or more, not {count.tolist()}")
    return int(count.item())


def _count_classes(y: Tensor | None) -> int:
    """The highest label plus 1, or 0 unless `y` holds one class for each node."""
    if y is None or not y.numel() or y.shape[1:] not in ((), (1,)):
        return 0
    return max(0, int(y.long().max()) + 1) if is_integer(y) or y.dtype == torch.bool else 0
