"""Graphs that have labels and a split: reading one as a workload, and scoring a model on it."""

from pathlib import Path

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from benchmarks.workload import Workload
from examples.common import roc_auc
from gpusample import datasets


def read(path: Path) -> datasets.Dataset:
    dataset = datasets.npz(path)
    return datasets.npz(path, reverse_relations=True) if dataset.target_type else dataset


def workload(dataset: datasets.Dataset, fanouts: list[int], batch_size: int) -> Workload:
    """Only what the model reads. A node type without features gets a constant."""
    graph, target = dataset.data, dataset.target_type
    seeds = graph[target] if target else graph
    splits = dataset.train_idx, dataset.val_idx, dataset.test_idx
    if not ("x" in seeds and "y" in seeds and all(map(len, splits))):
        raise ValueError(f"{dataset.name} must have features, labels and a split")
    if target is None:
        data = Data(x=graph.x.float(), edge_index=graph.edge_index, y=graph.y)
    else:
        data = HeteroData({kind: {"edge_index": e} for kind, e in graph.edge_index_dict.items()})
        for kind, nodes in graph.node_items():
            data[kind].x = nodes.x.float() if "x" in nodes else torch.ones(nodes.num_nodes, 1)
        data[target].y = seeds.y
    return Workload(dataset.name, data, fanouts, dataset.train_idx, batch_size, target)


def scores(out: Tensor, labels: Tensor) -> dict[str, float]:
    found = {"accuracy": 100 * float((out.argmax(1) == labels).double().mean())}
    if out.size(1) == 2:
        margins = out[:, 1] - out[:, 0]
        found["ROC AUC"] = 100 * roc_auc(margins[labels == 1], margins[labels != 1])
    return found
