"""Train GraphSAGE, and report the back end, loader time, step time and accuracy."""

import argparse
import copy
import math
import statistics
import time
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import to_undirected
from tqdm import tqdm

from gpusample.cli.options import (
    CommandError,
    add_dataset_options,
    at_least,
    load_dataset,
    show,
    user_input,
)
from gpusample.datasets import Dataset
from gpusample.loaders import GPUNeighborLoader
from gpusample.nn import trim

# An epoch is one step on cora and 193 on ogbn-products, so the default counts steps.
_DEFAULT_STEPS = 60
_FEWEST_DEFAULT_EPOCHS = 3


@dataclass
class _Seconds:
    """Wall time for each training batch."""

    loader: list[float] = field(default_factory=list)
    step: list[float] = field(default_factory=list)


class _Classifier(torch.nn.Module):
    """From features and edges to class scores."""

    def __init__(self, dataset: Dataset, num_layers: int) -> None:
        super().__init__()
        num_features = dataset.data.num_features
        self.gnn = GraphSAGE(num_features, 128, num_layers, dataset.num_classes, dropout=0.5)
        # With more features than examples (cora), the model would just memorize the examples.
        self.regularize_input = num_features > len(dataset.train_idx)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        x = x.float()
        if self.regularize_input:
            x = functional.dropout(functional.normalize(x), 0.5, self.training)
        return self.gnn(x, edge_index)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_options(parser)
    parser.add_argument(
        "--epochs",
        type=at_least(1),
        help=f"default: enough for {_DEFAULT_STEPS} steps, and at least {_FEWEST_DEFAULT_EPOCHS}",
    )
    parser.add_argument(
        "--fanouts",
        type=at_least(-1),
        nargs="+",
        default=[15, 10],
        metavar="K",
        help="neighbors for each hop, with a layer for each; -1 takes all (default: 15 10)",
    )
    parser.add_argument("--batch-size", type=at_least(1), default=1024, help="default: 1024")
    parser.add_argument("--device", help="cpu, cuda, cuda:N or auto (default: a GPU if usable)")
    parser.add_argument("--seed", type=at_least(0), default=0, help="default: 0")


def run(args: argparse.Namespace) -> None:
    dataset = load_dataset(args)
    data = _training_graph(dataset)
    show("Dataset", dataset)

    def make_loader(nodes: Tensor, shuffle: bool = False) -> GPUNeighborLoader:
        with user_input():
            return GPUNeighborLoader(
                data,
                args.fanouts,
                input_nodes=nodes,
                batch_size=args.batch_size,
                shuffle=shuffle,
                device=args.device,
                seed=args.seed,
                defer="x",
            )

    train_loader = make_loader(dataset.train_idx, shuffle=True)
    val_loader = make_loader(dataset.val_idx)
    show("Loader", train_loader.describe())

    torch.manual_seed(args.seed)
    model = trim(_Classifier(dataset, len(args.fanouts))).to(train_loader.device)
    epochs = args.epochs or max(
        _FEWEST_DEFAULT_EPOCHS, math.ceil(_DEFAULT_STEPS / len(train_loader))
    )
    seconds = _Seconds()
    best_epoch, val_accuracy = _train(model, train_loader, val_loader, epochs, seconds)
    test_accuracy = _accuracy(model, make_loader(dataset.test_idx), "Testing")

    show("Loader time", _summary(seconds.loader))
    show("Step time", _summary(seconds.step))
    show("Val accuracy", f"{val_accuracy:.1%} (the best, at epoch {best_epoch} of {epochs})")
    show("Test accuracy", f"{test_accuracy:.1%}")


def _training_graph(dataset: Dataset) -> Data:
    """Only what the model reads, so that the loader's time is not spent on anything else."""
    data = dataset.data
    if not isinstance(data, Data):
        raise CommandError(f"{dataset.name} is heterogeneous; choose a graph with one node type")
    parts = {"train": dataset.train_idx, "val": dataset.val_idx, "test": dataset.test_idx}
    missing = [key for key in ("x", "y") if key not in data or not data[key].numel()]
    missing += [f"{part} nodes" for part, ids in parts.items() if not len(ids)]
    if missing:
        raise CommandError(
            f"{dataset.name} has no {', no '.join(missing)}; "
            "choose a graph with features, labels and a split"
        )
    for part, ids in parts.items():
        if len(unlabelled := ids[data.y[ids] < 0]):
            raise CommandError(
                f"node {int(unlabelled[0])} of {dataset.name} has no label; "
                f"take it out of the {part} nodes"
            )
    edge_index = data.edge_index
    if dataset.name == "ogbn-arxiv":  # its published results use citations in both directions
        edge_index = to_undirected(edge_index, num_nodes=data.num_nodes)
    return Data(x=data.x, edge_index=edge_index, y=data.y)


def _train(
    model: torch.nn.Module,
    train_loader: GPUNeighborLoader,
    val_loader: GPUNeighborLoader,
    epochs: int,
    seconds: _Seconds,
) -> tuple[int, float]:
    """Leave `model` as it was at its best validation accuracy; return that epoch and accuracy."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    best_epoch, best_accuracy, best_state = 0, -1.0, {}
    with tqdm(total=epochs * len(train_loader), desc="Training", unit="batch", leave=False) as bar:
        for epoch in range(1, epochs + 1):
            model.train()
            asked = _now(train_loader.device)
            for batch in train_loader:
                received = _now(train_loader.device)
                optimizer.zero_grad()
                functional.cross_entropy(model(batch), batch.y[: batch.batch_size]).backward()
                optimizer.step()
                seconds.step.append(_now(train_loader.device) - received)
                seconds.loader.append(received - asked)
                bar.update()
                asked = _now(train_loader.device)

            accuracy = _accuracy(model, val_loader, "Validating")
            bar.set_postfix_str(f"epoch {epoch}, val {accuracy:.1%}", refresh=False)
            if accuracy > best_accuracy:
                best_epoch, best_accuracy = epoch, accuracy
                best_state = copy.deepcopy(model.state_dict())
    model.load_state_dict(best_state)
    return best_epoch, best_accuracy


@torch.no_grad()
def _accuracy(model: torch.nn.Module, loader: GPUNeighborLoader, label: str) -> float:
    model.eval()
    correct, total = torch.zeros((), dtype=torch.int64, device=loader.device), 0
    for batch in tqdm(loader, desc=label, unit="batch", leave=False, delay=2):
        correct += (model(batch).argmax(dim=1) == batch.y[: batch.batch_size]).sum()
        total += batch.batch_size
    return int(correct) / total


def _now(device: torch.device) -> float:
    # Waiting for the whole device would charge the step for batches being prefetched beside it.
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return time.perf_counter()


def _summary(seconds: list[float]) -> str:
    first, *rest = seconds
    warm_up = f"{first:.2f} s for the first batch, with warm-up"
    return f"{statistics.mean(rest) * 1e3:.2f} ms a batch, after {warm_up}" if rest else warm_up
