"""What every source of graphs returns."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from gpusample.core.edge_types import is_reverse, reverse_of, twins
from gpusample.datasets._ids import Id, NodeIds

SPLITS = ("train_idx", "val_idx", "test_idx")


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """A graph with its node classification task.

    Attributes:
        name: What to call the graph in a report.
        data: The graph, on the CPU. Labels are in `y`: 1-D int64, negative where unknown.
        train_idx: Training node ids, 1-D int64. Empty when the graph comes with no split.
        val_idx: Validation node ids, likewise.
        test_idx: Test node ids, likewise.
        num_classes: 0 when the graph has no labels.
        target_type: The node type that the labels and the split belong to, for a `HeteroData`.
        node_ids: Each node's id in the tables that the graph came from, by type for a
            `HeteroData`. None for any other graph.
        class_names: The label in those tables of each class, likewise.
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

    def __repr__(self) -> str:
        task = describe_task(self.num_classes, self.train_idx, self.val_idx, self.test_idx)
        return f"{self.name}: {self.data.num_nodes:,} nodes, {self.data.num_edges:,} edges, {task}"


def describe_task(num_classes: int, *split: Tensor) -> str:
    """The number of classes and the sizes of the split, for a report."""
    classes = f"{num_classes} classes" if num_classes else "no labels"
    sizes = " / ".join(f"{len(ids):,}" for ids in split)
    return f"{classes}, split {sizes}" if any(map(len, split)) else classes


def add_reverse_relations(data: HeteroData) -> None:
    """Give each relation (a, r, b) a twin (b, rev_r, a) that shares its edge attributes."""
    for edge_type, edges in data.edge_items():
        reverse = reverse_of(edge_type)
        if is_reverse(edge_type) or reverse in data.edge_types:
            continue
        data[reverse].update(edges.to_dict())
        data[reverse].edge_index = edges.edge_index.flip(0)


def add_missing_reverses(data: Data | HeteroData) -> None:
    """Does in memory what `prepare` does with `undirected`."""
    edge_types = data.edge_types if isinstance(data, HeteroData) else []
    for edge_type, edges in zip(
        edge_types if isinstance(data, HeteroData) else [None], data.edge_stores, strict=True
    ):
        if edge_type and twins(edge_type, edge_types):
            continue
        own = {key: edges[key] for key in edges.edge_attrs() if key != "edge_index"}
        if edge_type and edge_type[0] != edge_type[2]:
            data[reverse_of(edge_type)].update({**own, "edge_index": edges.edge_index.flip(0)})
            continue
        (sources, targets), count = edges.edge_index.long(), edges.size(0)
        picks = ~torch.isin(targets * count + sources, sources * count + targets)
        edges.update({key: torch.cat([value, value[picks]]) for key, value in own.items()})
        edges.edge_index = torch.cat([edges.edge_index, edges.edge_index[:, picks].flip(0)], dim=1)
