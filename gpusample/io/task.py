"""Finds the split and the class count among a graph's attributes."""

import itertools
from collections.abc import Mapping

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import BaseStorage

from gpusample.core.reporting import warn_once
from gpusample.io.dataset import SPLITS, Dataset, NodeIds
from gpusample.pyg.graph import label
from gpusample.pyg.values import as_tensor, describe_value, is_integer
from gpusample.storage.attributes import dense_view
from gpusample.storage.csr import check_ids

WORDS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
# These mean the validation nodes to some people and the test nodes to others.
HELD_OUT_WORDS = ("holdout", "heldout", "dev", "eval")
_SUFFIXES = ("idx", "mask", "masks", "id", "ids", "index", "indices", "nid", "nids", "nodes")
# The attribute names for each part of the split, with the preferred one first.
SPELLINGS = {
    part: (
        *(f"{word}_{form}" for word in words for form in _SUFFIXES),
        *(f"{form}_{word}" for word in words for form in _SUFFIXES),
        *words,
    )
    for part, words in WORDS.items()
}
_SELECTION_ERRORS = TypeError, ValueError, IndexError  # what `_selected_ids` raises
# These names have no other use, so a bad value under one is an error and not a warning.
_RESERVED_KEYS = (*SPLITS, "valid_idx")
_Candidates = dict[str, Tensor | Exception]  # for each attribute, its ids, or why it has none


def with_task(name: str, data: Data | HeteroData) -> Dataset:
    """Wrap a graph in a `Dataset`, with the split and the class count found among its attributes.

    The target type is the only node type that has both labels and a split. Failing that, it is the
    only one with labels, or else the only one with a split.
    """
    whole = data.stores[0]
    storages = dict(data.node_items()) if isinstance(data, HeteroData) else {None: whole}
    found = {
        node_type: {part: _candidates(storage, part, storage, node_type) for part in WORDS}
        for node_type, storage in storages.items()
    }
    labelled = {node_type for node_type, storage in storages.items() if "y" in storage}
    divided = {node_type for node_type in found if any(map(_selects, found[node_type].values()))}
    choices = labelled & divided, labelled, divided
    target = next((types.pop() for types in choices if len(types) == 1), None)

    nodes, split = storages.get(target, BaseStorage()), []
    for part in WORDS:
        candidates = found.get(target, {}).get(part, {})
        untyped = not candidates and target is not None  # such as `train_idx` beside `paper_y`
        if untyped:
            candidates = _candidates(whole, part, nodes, target)
        if not candidates:
            _warn_of_unread(data, part)
        split.append(_choose(part, candidates, () if untyped else _RESERVED_KEYS))
    check_disjoint(dict(zip(WORDS, split, strict=True)))
    train, val, test = split
    count = _count_classes(nodes.get("num_classes", whole.get("num_classes")), nodes.get("y"))
    return Dataset(name, data, train, val, test, count, target)


def node_ids(value: object, name: str) -> Tensor:
    """Convert a list of ids or a bool mask to int64 ids on the host."""
    ids = _flat(value, name)
    whole = is_integer(ids) or (ids.is_floating_point() and not ids.frac().any())
    if ids.dim() != 1 or not (whole or ids.dtype == torch.bool):
        raise TypeError(f"{name} must be a list of node ids or a mask, not {describe_value(ids)}")
    if ids.is_floating_point() and (ids.abs() >= 2 / torch.finfo(ids.dtype).eps).any():
        raise TypeError(f"{name} has ids that {ids.dtype} may have rounded: save them as integers")
    return ids.nonzero()[:, 0] if ids.dtype == torch.bool else ids.long()


def _selected_ids(
    key: str, value: object, count: int | None, node_type: str | None = None
) -> Tensor:
    """Return the ids that the attribute `key` selects, checked against `count` nodes if given."""
    given = _flat(value, key)
    if not _is_mask(key, given, count):
        ids = node_ids(given, key)
        if count is not None:
            check_ids(ids, count, key, node_type)
        return ids
    if given.dim() != 1:
        raise ValueError(f"its mask has shape {list(given.shape)}: keep one column of {key!r}")
    if count not in (None, len(given)):
        raise ValueError(f"{key!r} has {len(given)} entries: give one to each of the {count} nodes")
    if is_integer(given) and not _is_binary(given):
        raise ValueError(f"{key!r} has numbers other than 0 and 1: if they are ids, end it in _idx")
    return given.bool().nonzero()[:, 0]


def check_disjoint(split: Mapping[str, Tensor], ids: NodeIds | None = None) -> None:
    """Raise if a node is in two parts of a split. With `ids`, the error gives its original id."""
    for (part, nodes), (other, others) in itertools.combinations(split.items(), 2):
        shared = others[torch.isin(others, nodes)].unique()
        if len(shared):
            example = int(shared[0]) if ids is None else ids[int(shared[0])]
            count = "1 node" if len(shared) == 1 else f"{len(shared):,} nodes"
            raise ValueError(
                f"{part.removesuffix('_idx')}_idx and {other.removesuffix('_idx')}_idx share "
                f"{count}, such as {example!r}, so a score would be too good; keep each node in "
                "one part of the split"
            )


def lists_ids(key: str, value: Tensor, count: int) -> bool:
    """Return whether an attribute gives a part of the split of `count` nodes as a list of ids."""
    if not any(key in keys for keys in SPELLINGS.values()):
        return False
    try:
        _selected_ids(key, value, count)
    except _SELECTION_ERRORS:
        return False
    return not _is_mask(key, value, count)


def _flat(value: object, name: str) -> Tensor:
    """Return `value` as a tensor on the host, flattened if it has one column."""
    tensor = as_tensor(value, name).cpu()
    return tensor[:, 0] if tensor.shape[1:] == (1,) else tensor


def _is_mask(key: str, given: Tensor, count: int | None) -> bool:
    if given.dtype == torch.bool or "mask" in key:
        return True
    # More than two values that are all 0 or 1 would repeat a node if they were ids.
    return given.numel() == count and given.numel() > 2 and _is_binary(given)


def _is_binary(values: Tensor) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def _candidates(
    storage: BaseStorage, part: str, nodes: BaseStorage, node_type: str | None
) -> _Candidates:
    """Return what each attribute that is named like this part of the split selects in `nodes`."""
    count = nodes.num_nodes if "num_nodes" in nodes or "x" in nodes else None
    bare = any(word in storage for word in WORDS["train"])  # alone, `valid` means something else
    candidates: _Candidates = {}
    for key in SPELLINGS[part]:
        if key in storage and (bare or "_" in key):
            try:
                candidates[key] = _selected_ids(key, storage[key], count, node_type)
            except _SELECTION_ERRORS as error:
                candidates[key] = error
    return candidates


def _selects(candidates: _Candidates) -> bool:
    """Return whether any candidate selects nodes, or is invalid under a reserved name."""
    return any(
        len(ids) if isinstance(ids, Tensor) else key in _RESERVED_KEYS
        for key, ids in candidates.items()
    )


def _choose(part: str, candidates: _Candidates, reserved: tuple[str, ...]) -> Tensor:
    """Return the ids of the first valid candidate, and warn of the invalid ones before it.

    If none is valid, raise the error of a candidate whose name is `reserved`.
    """
    fitting = {key: ids for key, ids in candidates.items() if isinstance(ids, Tensor)}
    chosen = next(iter(fitting), None)
    for key, error in candidates.items():
        if isinstance(error, Tensor):
            break
        if chosen is None and key in reserved:
            raise error
        result = "is empty" if chosen is None else f"comes from {chosen}"
        warn_once(f"{part}_idx {result}, because {error}")
    if chosen is None:
        return torch.empty(0, dtype=torch.int64, device="cpu")
    mask = fitting.get(f"{part}_mask")
    if mask is not None and chosen == f"{part}_idx" and not mask.equal(fitting[chosen].unique()):
        warn_once(f"{part}_idx and {part}_mask select different nodes: the split is {part}_idx")
    return fitting[chosen]


def _warn_of_unread(data: Data | HeteroData, part: str) -> None:
    """Warn of attributes that look like a missing part of the split, but are not read for it.

    They have another name, or belong to another node type.
    """
    hetero = isinstance(data, HeteroData)
    storages = [(None, data.stores[0])]
    if hetero:
        storages += data.node_items()
    for node_type, storage in storages:
        for key in storage:
            if _is_named_like(key, part):
                where = " of one node type: the one with a y, if any has" if hetero else ""
                warn_once(
                    f"{part}_idx is empty, and {label(key, node_type)} is not read for it. It "
                    f"comes from the {part}_idx or {part}_mask{where}."
                )


def _is_named_like(key: str, part: str) -> bool:
    words = set(key.lower().split("_"))
    synonyms = {*WORDS[part], *HELD_OUT_WORDS} if part == "test" else {*WORDS[part]}
    return bool(words & synonyms and words & {*_SUFFIXES}) and "edge" not in words


def unread_part(data: Data | HeteroData, target: str | None, empty: list[str]) -> str | None:
    """Return the name of an attribute that seems to hold one of the split's `empty` parts."""
    for node_type in dict.fromkeys([target, None]):
        for key, value in (data.stores[0] if node_type is None else data[node_type]).items():
            whole_split = key.lower() == "split" and len(empty) == len(WORDS)
            named = whole_split or any(_is_named_like(key, part) for part in empty)
            if named and not _selects_nothing(key, value):
                return label(key, node_type)
    return None


def _selects_nothing(key: str, value: object) -> bool:
    try:
        return isinstance(value, str) or not len(_selected_ids(key, value, None))
    except _SELECTION_ERRORS:
        return False


def _count_classes(stated: object, labels: object) -> int:
    """Return the stated class count, or else the highest label plus 1.

    The result is 0 if no count is stated and the labels are not one class for each node.
    """
    if stated is not None:
        count = torch.as_tensor(stated)
        if count.numel() == 1 and count.item() >= 0 and not count.item() % 1:
            return int(count.item())
        warn_once(f"num_classes is {describe_value(stated)}, which is no count: y gives it instead")
    y = dense_view(labels)
    if y is None or not y.numel() or y.shape[1:] not in ((), (1,)):
        return 0
    return max(0, int(y.long().max()) + 1) if is_integer(y) or y.dtype == torch.bool else 0
