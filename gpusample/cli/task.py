"""A dataset in the form that the commands' loaders take."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor

from gpusample import PreparedGraph
from gpusample.cli.options import CommandError, user_input
from gpusample.cli.timeline import Timeline
from gpusample.datasets import Dataset, NodeIds
from gpusample.io.dataset import Id
from gpusample.io.reverses import add_reverse_edges
from gpusample.io.task import check_disjoint
from gpusample.pyg.graph import GraphData, ends_of, storages_of

_BLOCK_VALUES = 2**24
_MODEL_KEYS = ("x", "y", "edge_index", "num_nodes")


class Task:
    """A graph with only what GraphSAGE reads, so that no time is spent on anything else.

    Args:
        dataset: The graph, with its labels and its split.
        edges: The same graph with its edges in memory. With it, messages pass in both directions.
        timeline: The ranks of its nodes and edges, to sample by.
    """

    def __init__(
        self,
        dataset: Dataset | PreparedGraph,
        edges: GraphData | None = None,
        timeline: Timeline | None = None,
    ) -> None:
        self.dataset, self.target, self.timeline = dataset, dataset.target_type, timeline
        self.edges = edges
        lists = storages_of(dataset.data)[1].values()
        if isinstance(dataset, Dataset) and any("edge_index" not in own for own in lists):
            raise CommandError(
                f"{dataset.name} has no edge_index; give an adjacency matrix to gpusample prepare"
            )
        self.data = copy.copy(dataset.data if edges is None else edges)
        self.graph = self.data  # what loaders take
        if edges is None and isinstance(dataset, PreparedGraph):
            self.graph = copy.copy(dataset)
            self.data = self.graph.data
        self.nodes: dict[Any, Any] = storages_of(self.data)[0]
        for storage in self.nodes.values():
            storage.num_nodes = storage.num_nodes  # before what implies it is dropped
        for storage in self.data.stores:
            for key in set(storage.keys()) - set(_MODEL_KEYS):
                del storage[key]
        self.split = {"train": dataset.train_idx, "val": dataset.val_idx, "test": dataset.test_idx}
        with user_input():  # a prepared graph opens with whatever split it was stored with
            check_disjoint(self.split)
            if edges is not None:
                self._add_reverses()
        for storage in self.nodes.values():
            x = storage.get("x", torch.empty(0, 0))
            if not (isinstance(x, Tensor) and x.dim() == 2 and x.layout == torch.strided):
                raise CommandError("x must be a dense tensor with a row for each node")

    def class_names(self) -> Sequence[Id]:
        """Return the classes' names, or else their numbers. A regression has none."""
        return self.dataset.class_names or range(self.dataset.num_classes)

    def ids(self, node_type: str | None) -> NodeIds:
        """Return the ids of a type's nodes, which are their numbers unless they are from tables."""
        ids = self.dataset.node_ids
        if ids is None:
            return NodeIds(torch.arange(self.nodes[node_type].num_nodes))
        return ids[str(node_type)] if isinstance(ids, dict) else ids

    def _add_reverses(self) -> None:
        if self.timeline is None:
            add_reverse_edges(self.data, undirected=True)
            return
        for edge_type, storage in storages_of(self.data)[1].items():
            storage.edge_time = self.timeline.edges[edge_type].contiguous()
        add_reverse_edges(self.data, undirected=True)
        # Which of a time's edges are the last must not depend on the order of the tables' rows.
        for edge_type, storage in storages_of(self.data)[1].items():
            ids = self.ids(ends_of(edge_type)[0])
            keys = torch.tensor([xxhash.xxh32_intdigest(str(id).encode()) for id in ids])
            order = keys[storage.edge_index[0]].argsort()
            storage.edge_index = storage.edge_index[:, order]
            storage.edge_time = storage.edge_time[order]

    def check_labels(self) -> Tensor:
        """Check that there is one label for each node, and return them as 1-D int64 or float32."""
        name, classes = self.dataset.name, self.dataset.num_classes
        y = self.nodes.get(self.target, {}).get("y")
        if y is None:
            raise CommandError(
                f"{name} has no labels; give a y, or tables with --nodes and --label"
            )
        fits = isinstance(y, Tensor) and y.numel() == self.nodes[self.target].num_nodes
        if fits and y.is_floating_point() and not classes and not y.isinf().any():
            y = y.reshape(-1).float()
        elif fits and classes and not y.is_floating_point() and y.max() < classes:
            y = y.reshape(-1).long()
        else:
            raise CommandError(
                f"y must hold one class, counted from 0, or one number for each node of {name}"
            )
        self.nodes[self.target].y = y
        return y


def check_finite(task: Task) -> None:
    """Raise if a feature is NaN or infinite. It reads a block of rows at a time."""
    for x in (storage.x for storage in task.nodes.values() if "x" in storage):
        for block in x.split(max(1, _BLOCK_VALUES // max(1, x.size(1)))):
            faulty = (~block.isfinite().all(dim=0)).nonzero()
            if len(faulty):
                raise CommandError(
                    f"column {int(faulty[0])} of x in {task.dataset.name} has NaN or infinity; "
                    "fill it in"
                )
