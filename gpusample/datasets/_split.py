"""The names and the forms that the parts of a split go by."""

import itertools
from collections.abc import Mapping

import torch
from torch import Tensor

from gpusample.adapter.values import as_tensor, describe_value, is_integer
from gpusample.datasets._ids import NodeIds
from gpusample.graph.csr import check_ids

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
