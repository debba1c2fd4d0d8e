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
FORMS = ("idx", "mask", "masks", "id", "ids", "index", "indices", "nid", "nids", "nodes")
# For each part, the preferred name first.
SPELLINGS = {
    part: (
        *(f"{word}_{form}" for word in words for form in FORMS),
        *(f"{form}_{word}" for word in words for form in FORMS),
        *words,
    )
    for part, words in WORDS.items()
}
FAULTS = TypeError, ValueError, IndexError  # what `selected` raises
_SURE_KEYS = (*SPLITS, "valid_idx")  # which have no other use, so that a fault in one is an error
Readings = dict[str, Tensor | Exception]  # for each attribute, its ids, or why it has none


def node_ids(value: object, name: str) -> Tensor:
    """Ids or a mask, as int64 ids on the host."""
    ids = _flat(value, name)
    whole = is_integer(ids) or (ids.is_floating_point() and not ids.frac().any())
    if ids.dim() != 1 or not (whole or ids.dtype == torch.bool):
        raise TypeError(f"{name} must be a list of node ids or a mask, not {describe_value(ids)}")
    if ids.is_floating_point() and (ids.abs() >= 2 / torch.finfo(ids.dtype).eps).any():
        raise TypeError(f"{name} has ids that {ids.dtype} may have rounded: save them as integers")
    return ids.nonzero()[:, 0] if ids.dtype == torch.bool else ids.long()


def selected(key: str, value: object, count: int | None, node_type: str | None = None) -> Tensor:
    """The ids that an attribute selects among `count` nodes, if their number is known."""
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
    """Refuses a node that is in two parts of a split. With `ids`, the error names it by its id."""
    for (part, nodes), (other, others) in itertools.combinations(split.items(), 2):
        if len(shared := others[torch.isin(others, nodes)].unique()):
            example = int(shared[0]) if ids is None else ids[int(shared[0])]
            count = "1 node" if len(shared) == 1 else f"{len(shared):,} nodes"
            raise ValueError(
                f"{part.removesuffix('_idx')}_idx and {other.removesuffix('_idx')}_idx share "
                f"{count}, such as {example!r}, so a score would be too good; keep each node in "
                "one part of the split"
            )


def lists_ids(key: str, value: Tensor, count: int) -> bool:
    """Whether an attribute is a part of a split of `count` nodes, given as ids."""
    if not any(key in keys for keys in SPELLINGS.values()):
        return False
    try:
        selected(key, value, count)
    except FAULTS:
        return False
    return not _is_mask(key, value, count)


def _flat(value: object, name: str) -> Tensor:
    """A tensor on the host, with one column made a list."""
    tensor = as_tensor(value, name).cpu()
    return tensor[:, 0] if tensor.shape[1:] == (1,) else tensor


def _is_mask(key: str, given: Tensor, count: int | None) -> bool:
    if given.dtype == torch.bool or "mask" in key:
        return True
    return given.numel() == count and given.numel() > 2 and _is_binary(given)  # as ids, repeats


def _is_binary(values: Tensor) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def with_task(name: str, data: Data | HeteroData) -> Dataset:
    """A graph as a `Dataset`.

    The target type is the only one with labels and a split; or else with labels; or with a split.
    """
    whole = data.stores[0]
    storages = dict(data.node_items()) if isinstance(data, HeteroData) else {None: whole}
    found = {
        node_type: {part: _readings(storage, part, storage, node_type) for part in WORDS}
        for node_type, storage in storages.items()
    }
    labelled = {node_type for node_type, storage in storages.items() if "y" in storage}
    divided = {node_type for node_type in found if any(map(_selects, found[node_type].values()))}
    choices = labelled & divided, labelled, divided
    target = next((types.pop() for types in choices if len(types) == 1), None)

    nodes, split = storages.get(target, BaseStorage()), []
    for part in WORDS:
        readings = found.get(target, {}).get(part, {})
        untyped = not readings and target is not None  # such as `train_idx` beside `paper_y`
        if untyped:
            readings = _readings(whole, part, nodes, target)
        if not readings:
            _warn_of_unread(data, part)
        split.append(_choose(part, readings, () if untyped else _SURE_KEYS))
    check_disjoint(dict(zip(WORDS, split, strict=True)))
    train, val, test = split
    count = _count_classes(nodes.get("num_classes", whole.get("num_classes")), nodes.get("y"))
    return Dataset(name, data, train, val, test, count, target)


def _readings(storage: BaseStorage, part: str, nodes: BaseStorage, owner: str | None) -> Readings:
    """What each attribute that is named like a part of the split selects among `nodes`."""
    count = nodes.num_nodes if "num_nodes" in nodes or "x" in nodes else None
    bare = any(word in storage for word in WORDS["train"])  # alone, `valid` means something else
    readings: Readings = {}
    for key in SPELLINGS[part]:
        if key in storage and (bare or "_" in key):
            try:
                readings[key] = selected(key, storage[key], count, owner)
            except FAULTS as fault:
                readings[key] = fault
    return readings


def _selects(readings: Readings) -> bool:
    """Whether they give any nodes, or are surely meant to."""
    return any(len(r) if isinstance(r, Tensor) else k in _SURE_KEYS for k, r in readings.items())


def _choose(part: str, readings: Readings, sure: tuple[str, ...]) -> Tensor:
    """The ids of the first attribute that fits. With none, a fault in a `sure` one is raised."""
    fitting = {key: ids for key, ids in readings.items() if isinstance(ids, Tensor)}
    chosen = next(iter(fitting), None)
    for key, fault in readings.items():
        if isinstance(fault, Tensor):
            break
        if chosen is None and key in sure:
            raise fault
        result = "is empty" if chosen is None else f"comes from {chosen}"
        warn_once(f"{part}_idx {result}, because {fault}")
    if chosen is None:
        return torch.empty(0, dtype=torch.int64, device="cpu")
    mask = fitting.get(f"{part}_mask")
    if mask is not None and chosen == f"{part}_idx" and not mask.equal(fitting[chosen].unique()):
        warn_once(f"{part}_idx and {part}_mask select different nodes: the split is {part}_idx")
    return fitting[chosen]


def _warn_of_unread(data: Data | HeteroData, part: str) -> None:
    """Names what looks like a missing part of the split, but has another name or owner."""
    hetero = isinstance(data, HeteroData)
    for owner, storage in [(None, data.stores[0]), *(data.node_items() if hetero else ())]:
        for key in storage:
            if _is_named_like(key, part):
                where = " of one node type: the one with a y, if any has" if hetero else ""
                warn_once(
                    f"{part}_idx is empty, and {label(key, owner)} is not read for it. It "
                    f"comes from the {part}_idx or {part}_mask{where}."
                )


def _is_named_like(key: str, part: str) -> bool:
    words = set(key.lower().split("_"))
    own = {*WORDS[part], *HELD_OUT_WORDS} if part == "test" else {*WORDS[part]}
    return bool(words & own and words & {*FORMS}) and "edge" not in words


def unread_part(data: Data | HeteroData, target: str | None, empty: list[str]) -> str | None:
    """An attribute that seems to select nodes for one of the `empty` parts of the split."""
    for owner in dict.fromkeys([target, None]):
        for key, value in (data.stores[0] if owner is None else data[owner]).items():
            whole_split = key.lower() == "split" and len(empty) == len(WORDS)
            named = whole_split or any(_is_named_like(key, part) for part in empty)
            if named and not _selects_nothing(key, value):
                return label(key, owner)
    return None


def _selects_nothing(key: str, value: object) -> bool:
    try:
        return isinstance(value, str) or not len(selected(key, value, None))
    except FAULTS:
        return False


def _count_classes(stated: object, labels: object) -> int:
    """The stated count; or the highest label plus 1, if there is one class for each node; or 0."""
    if stated is not None:
        count = torch.as_tensor(stated)
        if count.numel() == 1 and count.item() >= 0 and not count.item() % 1:
            return int(count.item())
        warn_once(f"num_classes is {describe_value(stated)}, which is no count: y gives it instead")
    y = dense_view(labels)
    if y is None or not y.numel() or y.shape[1:] not in ((), (1,)):
        return 0
    return max(0, int(y.long().max()) + 1) if is_integer(y) or y.dtype == torch.bool else 0
