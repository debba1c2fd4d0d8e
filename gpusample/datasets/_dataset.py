"""What every source of graphs returns."""

from dataclasses import dataclass

from torch import Tensor
from torch_geometric.data import Data, HeteroData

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
