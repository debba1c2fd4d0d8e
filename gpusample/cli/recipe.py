"""How `train` and `demo` fit a model: a loader, `trim`, Adam, and the best validated epoch."""

import argparse
import copy
import math
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.data import HeteroData
from tqdm import tqdm

from gpusample import GPUNeighborLoader, PreparedGraph, trim
from gpusample.cli.model import Classifier
from gpusample.cli.options import CommandError, at_least, show, user_input
from gpusample.datasets import Dataset
from gpusample.io.reverses import add_reverse_edges
from gpusample.io.task import check_disjoint

_FEWEST_DEFAULT_EPOCHS = 3
_MODEL_KEYS = ("x", "y", "edge_index", "adj_t", "adj", "num_nodes")
_BLOCK_VALUES = 2**22


def add_training_options(parser: argparse.ArgumentParser, steps: int) -> None:
    """Add the options that `train` and `demo` share.

    An epoch is one step on Cora and 193 on ogbn-products, so the default number of epochs is
    whatever gives `steps` steps.
    """
    parser.set_defaults(steps=steps)
    parser.add_argument(
        "--epochs",
        type=at_least(1),
        help=f"default: enough for {steps} steps, and at least {_FEWEST_DEFAULT_EPOCHS}",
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


class Task:
    """A graph with only what the model reads, so that no time is spent on anything else."""

    def __init__(self, dataset: Dataset | PreparedGraph) -> None:
        self.dataset, self.target = dataset, dataset.target_type
        self.data = copy.copy(dataset.data)
        self.graph = self.data  # what loaders take
        if isinstance(dataset, PreparedGraph):
            self.graph = copy.copy(dataset)
            self.data = self.graph.data
        typed = isinstance(self.data, HeteroData)
        self.nodes = dict(self.data.node_items()) if typed else {None: self.data.stores[0]}
        for storage in self.nodes.values():
            storage.num_nodes = storage.num_nodes  # before what implies it is dropped
        self._drop_unread()
        self.split = {"train": dataset.train_idx, "val": dataset.val_idx, "test": dataset.test_idx}
        with user_input():  # a prepared graph opens with whatever split it was stored with
            check_disjoint(self.split)

    def add_reverses(self) -> None:
        """Add the missing reverse edges. As in `prepare`, the `edge_time` of tables must match."""
        for edges, given in zip(self.data.edge_stores, self.dataset.data.edge_stores, strict=True):
            if self.dataset.node_ids is not None and "edge_time" in given:
                edges.edge_time = given.edge_time
        with user_input():
            add_reverse_edges(self.data, undirected=True)
        self._drop_unread()

    def _drop_unread(self) -> None:
        for storage in self.data.stores:
            for key in set(storage.keys()) - set(_MODEL_KEYS):
                del storage[key]

    def check_labels(self) -> Tensor:
        """Check that there is one class for each node, and return the labels as 1-D int64."""
        name, classes = self.dataset.name, self.dataset.num_classes
        y = self.nodes.get(self.target, {}).get("y")
        if y is None:
            raise CommandError(
                f"{name} has no labels; give a y, or tables with --nodes and --label"
            )
        count = self.nodes[self.target].num_nodes
        if not classes or y.numel() != count or y.is_floating_point() or y.max() >= classes:
            raise CommandError(f"y must hold one class for each node of {name}, counted from 0")
        self.nodes[self.target].y = y = y.reshape(-1).long()
        return y


@dataclass
class _BatchTimes:
    """Wall time for each training batch."""

    loader: list[float] = field(default_factory=list)
    step: list[float] = field(default_factory=list)


class Training:
    """A model for a task, with its loaders. `fit` records each batch's times in `seconds`."""

    def __init__(self, task: Task, args: argparse.Namespace, scale: bool, embed: bool) -> None:
        self._task, self._args, self.seconds = task, args, _BatchTimes()
        self._loader = self.loader("train")
        show("Loader", self._loader.describe())
        examples = len(task.split["train"])
        self.options: dict[str, Any] = {
            "inputs": {
                t: _input_options(nodes, examples, scale, embed) for t, nodes in task.nodes.items()
            },
            "edge_types": [None] if task.target is None else task.data.edge_types,
            "target": task.target,
            "layers": len(args.fanouts),
            "classes": task.dataset.num_classes,
        }
        torch.manual_seed(args.seed)
        self.model = Classifier(**self.options)
        for encoder, storage in zip(self.model.encoders, task.nodes.values(), strict=True):
            if encoder.features and scale:
                encoder.mean, encoder.scale = _moments(storage.x, task.dataset.name)
        self.model.to(self._loader.device)
        self._trimmed = trim(self.model)

    def loader(self, part: str) -> GPUNeighborLoader:
        """Return a loader over the "train", "val" or "test" nodes."""
        task, args, seeds = self._task, self._args, self._task.split[part]
        with user_input():
            return GPUNeighborLoader(
                task.graph,
                args.fanouts,
                input_nodes=seeds if task.target is None else (task.target, seeds),
                batch_size=args.batch_size,
                shuffle=part == "train",
                device=args.device,
                seed=args.seed,
                defer="x" if "x" in task.data else None,
            )

    def fit(self) -> str:
        """Train, keep the weights with the best validation accuracy, and return it as text."""
        model, loader, val_loader = self.model, self._loader, self.loader("val")
        least = max(_FEWEST_DEFAULT_EPOCHS, math.ceil(self._args.steps / len(loader)))
        epochs = self._args.epochs or least
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
        best_epoch, best_accuracy, best_state = 0, -1.0, {}
        with tqdm(total=epochs * len(loader), desc="Training", unit="batch", leave=False) as bar:
            for epoch in range(1, epochs + 1):
                model.train()
                asked = _now(loader.device)
                for batch in loader:
                    received = _now(loader.device)
                    optimizer.zero_grad()
                    functional.cross_entropy(self._trimmed(batch), self._labels(batch)).backward()
                    optimizer.step()
                    self.seconds.step.append(_now(loader.device) - received)
                    self.seconds.loader.append(received - asked)
                    bar.update()
                    asked = _now(loader.device)

                accuracy = self.accuracy(val_loader, "Validating")
                bar.set_postfix_str(f"epoch {epoch}, val {accuracy:.1%}", refresh=False)
                if accuracy > best_accuracy:
                    best_epoch, best_accuracy = epoch, accuracy
                    best_state = copy.deepcopy(model.state_dict())
        model.load_state_dict(best_state)
        return f"{best_accuracy:.1%} (the best, at epoch {best_epoch} of {epochs})"

    @torch.no_grad()
    def accuracy(self, loader: GPUNeighborLoader, label: str) -> float:
        """Return the model's accuracy on a loader's seeds. `label` names the progress bar."""
        self.model.eval()
        correct, total = torch.zeros((), dtype=torch.int64, device=loader.device), 0
        for batch in tqdm(loader, desc=label, unit="batch", leave=False, delay=2):
            labels = self._labels(batch)
            correct += (self._trimmed(batch).argmax(dim=1) == labels).sum()
            total += len(labels)
        return int(correct) / total

    def _labels(self, batch: Any) -> Tensor:
        seeds = batch if self._task.target is None else batch[self._task.target]
        return seeds.y[: seeds.batch_size]


def _input_options(storage: Any, examples: int, scale: bool, embed: bool) -> dict[str, object]:
    """Return one node type's entry in the `inputs` of `Classifier`."""
    x = storage.get("x")
    if x is not None and not (isinstance(x, Tensor) and x.dim() == 2 and x.layout == torch.strided):
        raise CommandError("x must be a dense tensor with a row for each node")
    x = torch.empty(0, 0) if x is None else x
    features = x.size(1)
    # With more features than examples (cora), the model would just memorize the examples.
    wide = features > examples and (not scale or bool((x[:1000] == 0).float().mean() > 0.5))
    if wide:
        scaling = "rows"
    elif scale:
        scaling = "columns"
    else:
        scaling = "none"
    return {
        "features": features,
        "embeddings": max(1, storage.num_nodes) if embed or not features else 0,
        "scaling": scaling,
    }


def _moments(x: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """Return each column's mean and standard deviation, with 1 for a deviation of 0.

    It reads a block of rows at a time.
    """
    blocks, count = x.split(max(1, _BLOCK_VALUES // x.size(1))), max(1, len(x))
    mean = torch.stack([block.double().sum(0) for block in blocks]).sum(0) / count
    faulty = (~mean.isfinite()).nonzero()
    if len(faulty):
        raise CommandError(
            f"column {int(faulty[0])} of x in {name} has NaN or infinity; fill it in"
        )
    squares = torch.stack([(block - mean).square().sum(0) for block in blocks]).sum(0)
    deviation = (squares / count).sqrt().float()
    return mean.float(), deviation.where(deviation > 0, 1)


def _now(device: torch.device) -> float:
    # Waiting for the whole device would charge the step for batches being prefetched beside it.
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return time.perf_counter()
