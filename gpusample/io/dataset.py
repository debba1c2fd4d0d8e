"""`Dataset`, which every reader returns, and `NodeIds`, the nodes' ids in the user's tables."""

import functools
import numbers
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch_geometric.data import Data, HeteroData

Id = int | str
_BLOCK = 2**16
SPLITS = ("train_idx", "val_idx", "test_idx")


class NodeIds:
    """Each node's original id, and the node that has a given id.

        dataset.node_ids[batch.n_id]               # ['LHR', 'NAN', ...]
        dataset.node_ids.nodes(["LHR", "NAN"])     # tensor([502, 1858])

    Ids are all integers or all text. They lie in tensors, so that a prepared graph can map them.

    Attributes:
        values: The integers; or the bytes of all the texts, in UTF-8.
        offsets: For texts, where each begins among those bytes, and where the last one ends.
    """

    def __init__(self, values: Tensor, offsets: Tensor | None = None) -> None:
        self.values, self.offsets = values, offsets

    def __len__(self) -> int:
        return len(self.values) if self.offsets is None else len(self.offsets) - 1

    @overload
    def __getitem__(self, nodes: int) -> Id: ...
    @overload
    def __getitem__(self, nodes: slice | Iterable[int] | Tensor) -> list[Id]: ...
    def __getitem__(self, nodes: int | slice | Iterable[int] | Tensor) -> Id | list[Id]:
        """Return the id of one node, or a list of ids for a slice, a mask or a list of nodes."""
        picks: slice | np.ndarray
        if isinstance(nodes, slice):
            picks = nodes
        else:
            picks = np.asarray(nodes.cpu() if isinstance(nodes, Tensor) else nodes)
            if not picks.ndim:
                return self[picks[None]][0]
            if not picks.size:
                return []
        if self.offsets is None:
            return self.values.numpy()[picks].tolist()
        text, offsets = self.values.numpy().data, self.offsets.numpy()
        spans = zip(offsets[:-1][picks].tolist(), offsets[1:][picks].tolist(), strict=True)
        return [str(text[begin:end], "utf-8") for begin, end in spans]

    def __iter__(self) -> Iterator[Id]:
        for begin in range(0, len(self), _BLOCK):
            yield from self[begin : begin + _BLOCK]

    def __contains__(self, id: object) -> bool:
        return self._find([str(id)]) != [None]

    def __repr__(self) -> str:
        shown = ", ".join(map(repr, self[:3])) + (", ..." if len(self) > 3 else "")
        return f"NodeIds([{shown}], {len(self):,} nodes)"

    def tolist(self) -> list[Id]:
        """Return the ids of all nodes, in node order."""
        return self[:]

    def first(self, count: int) -> "NodeIds":
        """Return the ids of the first `count` nodes."""
        if self.offsets is None:
            return NodeIds(self.values[:count])
        offsets = self.offsets[: count + 1]
        return NodeIds(self.values[: int(offsets[-1])], offsets)

    def nodes(self, ids: Id | Iterable[Id] | Tensor) -> Tensor:
        """Return the nodes that have these ids, as 1-D int64.

        7 and "7" are the same id, and "007" is another.

        The first call builds an index of 16 bytes for each node.

        Raises:
            KeyError: No node has one of the ids.
        """
        given = ids.tolist() if isinstance(ids, Tensor) else ids
        listed = [given] if isinstance(given, str | int | numbers.Integral) else list(given)
        found = self._find([str(int(id) if isinstance(id, Tensor) else id) for id in listed])
        if None in found:
            raise KeyError(f"no node has the id {listed[found.index(None)]!r}")
        return torch.tensor(found, dtype=torch.int64, device="cpu")

    def _find(self, texts: list[str]) -> list[int | None]:
        """Return the node that has each id, or None where no node has it."""
        hashes, order = self._index
        wanted = _hashes(texts)
        begins, ends = hashes.searchsorted(wanted, "left"), hashes.searchsorted(wanted, "right")
        return [
            next((node for node in order[low:high].tolist() if str(self[node]) == text), None)
            for text, low, high in zip(texts, begins, ends, strict=True)
        ]

    @functools.cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the sorted hashes of the ids, and the node that each belongs to."""
        hashes = _hashes(map(str, self))
        order = hashes.argsort()
        return hashes[order], order


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """A graph with its node classification task.

    Attributes:
        name: What to call the graph in a report.
        data: The graph, on the CPU. Classes are in `y`: 1-D int64, negative where unknown. A
            regression's `y` is floating, and NaN where unknown.
        train_idx: Training node ids, 1-D int64. Empty when the graph comes with no split.
        val_idx: Validation node ids, 1-D int64. Empty when the graph comes with none.
        test_idx: Test node ids, 1-D int64. Empty when the graph comes with none.
        num_classes: 0 when the graph has no classes.
        target_type: The node type that the labels and the split belong to, for a `HeteroData`.
        node_ids: Each node's id in the tables that the graph came from, by type for a
            `HeteroData`. None for any other graph.
        class_names: Each class's label in those tables. None for any other graph.
        table_schema: How those tables were read, for `gpusample predict`. Its form is private.
    """

    name: str
    data: Data | HeteroData
    train_idx: Tensor
    val_idx: Tensor
    test_idx: Tensor
    num_classes: int
    target_type: str | None = None
    node_ids: NodeIds | dict[str, NodeIds] | None = None
    class_names: list[Id] | None = None
    table_schema: list[dict[str, Any]] | None = None

    def __repr__(self) -> str:
        task = describe_task(self)
        return f"{self.name}: {self.data.num_nodes:,} nodes, {self.data.num_edges:,} edges, {task}"


def describe_task(dataset: Any) -> str:
    """Return the labels and the split of a `Dataset` or a prepared graph, as text for a report."""
    data, split = dataset.data, [getattr(dataset, key) for key in SPLITS]
    y = (data[dataset.target_type] if dataset.target_type else data.stores[0]).get("y")
    classes = "numeric labels" if isinstance(y, Tensor) and y.is_floating_point() else "no labels"
    if dataset.num_classes:
        classes = f"{dataset.num_classes} classes"
    sizes = " / ".join(f"{len(ids):,}" for ids in split)
    return f"{classes}, split {sizes}" if any(map(len, split)) else classes


def _hashes(texts: Iterable[str]) -> np.ndarray:
    return np.fromiter((xxhash.xxh3_64_intdigest(text.encode()) for text in texts), np.uint64)
