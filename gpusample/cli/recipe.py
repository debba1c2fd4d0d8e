"""How `train` and `demo` fit GraphSAGE: a loader, `trim`, Adam, and the best validated epoch."""

import argparse
import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from gpusample import GPUNeighborLoader, trim
from gpusample.backends.select import choose_device
from gpusample.cli import metrics
from gpusample.cli.model import Classifier
from gpusample.cli.options import at_least, show, user_input
from gpusample.cli.task import Task

_STEPS_BETWEEN = 10  # validations, at least, unless the number of epochs is given
_MOST_STEPS, _MOST_EPOCHS = 2000, 30  # whichever is more
_PATIENT_STEPS, _PATIENT_EPOCHS = 80, 3  # likewise

_SAMPLE_VALUES = 2**24
_WIDE = 256  # columns, from which sparse features are taken for a bag of words


def add_training_options(parser: argparse.ArgumentParser, epochs: str) -> None:
    """Add the options that `train` and `demo` share. `epochs` describes their default number."""
    parser.add_argument("--epochs", type=at_least(1), help=f"default: {epochs}")
    parser.add_argument(
        "--fanouts",
        type=at_least(-1),
        nargs="+",
        default=[15, 10],
        metavar="K",
        help="neighbors for each hop, with a layer for each; -1 takes all (default: 15 10)",
    )
    parser.add_argument("--seed", type=at_least(0), default=0, help="default: 0")
    add_device_options(parser)


def add_device_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--batch-size", type=at_least(1), default=1024, help="default: 1024")
    parser.add_argument("--device", help="cpu, cuda, cuda:N or auto (default: a GPU if usable)")


def check_device(args: argparse.Namespace) -> torch.device:
    """Return the device that `--device` names, so that a bad one fails before any long work."""
    with user_input():
        return choose_device(args.device)[0]


def loader_of(
    task: Task, seeds: Tensor, args: argparse.Namespace, shuffle: bool = False
) -> GPUNeighborLoader:
    """Return a loader over nodes of the labelled type. With times, each gets its latest edges."""
    timed: dict[str, Any] = {}
    if task.timeline is not None:
        times = task.timeline.nodes[task.target][seeds]
        timed = {"time_attr": "edge_time", "input_time": times, "temporal_strategy": "last"}
    with user_input():
        return GPUNeighborLoader(
            task.graph,
            args.fanouts,
            input_nodes=seeds if task.target is None else (task.target, seeds),
            batch_size=args.batch_size,
            shuffle=shuffle,
            device=args.device,
            seed=args.seed,
            defer="x" if "x" in task.data else None,
            **timed,
        )


@torch.no_grad()
def sampled_scores(model: Classifier, loader: GPUNeighborLoader, label: str) -> Tensor:
    """Return the scores of a loader's seeds, on the host. `label` names the progress bar."""
    fast, batches = trim(model.eval()), tqdm(loader, label, unit="batch", leave=False, delay=2)
    return torch.cat([fast(batch) for batch in batches]).cpu()


@dataclass
class _BatchTimes:
    """Wall time for each training batch."""

    loader: list[float] = field(default_factory=list)
    step: list[float] = field(default_factory=list)


class Training:
    """A model for a task, with its loaders. `fit` records each batch's times in `seconds`.

    Args:
        task: The graph, whose `y` has been checked.
        args: The options of `add_training_options`.
        inputs: The model's argument of that name.
    """

    def __init__(self, task: Task, args: argparse.Namespace, inputs: dict[Any, Any]) -> None:
        self._task, self._args, self.seconds = task, args, _BatchTimes()
        self.train_loader = self.loader("train")
        show("Loader", self.train_loader.describe())
        self.options: dict[str, Any] = {
            "inputs": inputs,
            "edge_types": [None] if task.target is None else task.data.edge_types,
            "target": task.target,
            "layers": len(args.fanouts),
            "classes": task.dataset.num_classes or 1,
        }
        torch.manual_seed(args.seed)
        self.model = Classifier(**self.options)

    def loader(self, part: str) -> GPUNeighborLoader:
        """Return a loader over the "train", "val" or "test" nodes."""
        return loader_of(self._task, self._task.split[part], self._args, part == "train")

    def fit(self, epochs: int | None, validate: Callable[[], float]) -> tuple[float, str]:
        """Train, and keep the weights that validate best. Return their score, and when it was.

        With no number of `epochs`, it stops once the score has stopped rising.
        """
        model, loader = self.model.to(self.train_loader.device), self.train_loader
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
        fast, steps = trim(model), len(loader)
        last = epochs or max(_MOST_EPOCHS, _MOST_STEPS // steps)
        between = 1 if epochs else math.ceil(_STEPS_BETWEEN / steps)
        patience = epochs or max(_PATIENT_EPOCHS, _PATIENT_STEPS // steps)
        best_epoch, best_score = 0, -math.inf
        best_state: dict[str, Tensor] = {}
        with tqdm(
            total=epochs and epochs * steps, desc="Training", unit="batch", leave=False
        ) as bar:
            for epoch in range(1, last + 1):
                model.train()
                asked = _now(loader.device)
                for batch in loader:
                    received = _now(loader.device)
                    seeds = batch if self._task.target is None else batch[self._task.target]
                    optimizer.zero_grad()
                    metrics.loss(fast(batch), seeds.y[: seeds.batch_size]).backward()
                    optimizer.step()
                    self.seconds.step.append(_now(loader.device) - received)
                    self.seconds.loader.append(received - asked)
                    bar.update()
                    asked = _now(loader.device)
                if epoch % between:
                    continue
                score = validate()
                bar.set_postfix_str(f"epoch {epoch}, val {score:.3f}", refresh=False)
                if score > best_score or not best_state:
                    best_epoch, best_score = epoch, score
                    best_state = copy.deepcopy(model.state_dict())
                elif epoch - best_epoch >= patience:
                    break
        model.eval().load_state_dict(best_state)
        return best_score, f"the best, at epoch {best_epoch} of {epoch}"

    def accuracy(self, loader: GPUNeighborLoader, part: str) -> float:
        """Return the model's accuracy on a loader over the "val" or "test" nodes."""
        y = self._task.nodes[self._task.target].y[self._task.split[part]]
        return metrics.accuracy(sampled_scores(self.model, loader, f"Scoring {part}"), y)


def _now(device: torch.device) -> float:
    # Waiting for the whole device would charge the step for batches being prefetched beside it.
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return time.perf_counter()


def input_options(storage: Any, examples: int, embed: bool = False) -> dict[str, Any]:
    """Return one node type's entry in the `inputs` of `Classifier`, for features as they stand."""
    features = storage.x.size(1) if "x" in storage else 0
    return {
        "features": features,
        "embeddings": max(1, storage.num_nodes) if embed or not features else 0,
        # With more features than examples (cora), the model would just memorize the examples.
        "scaling": "rows" if features > examples else "none",
    }


def scaling_of(x: Tensor, rows: Tensor) -> tuple[str, Tensor, Tensor]:
    """Return the `scaling` for features, and each column's center and scale, from a few `rows`.

    Columns of 0 and 1 stay as they are. A constant column gets an infinite scale, and so no say.
    """
    step = 1 + len(rows) * x.size(1) // _SAMPLE_VALUES
    sample = x[rows[::step]].float() if len(rows) else torch.zeros(1, x.size(1))
    is_zero = sample == 0
    is_sparse = x.size(1) >= _WIDE and float(is_zero.float().mean()) > 0.8
    center = sample.median(dim=0).values
    distances = (sample - center).abs()
    scale = 1.5 * distances.where(distances > 0, torch.nan).nanmedian(dim=0).values
    is_binary = (is_zero | (sample == 1)).all(dim=0) & scale.isfinite()
    scale = scale.nan_to_num(torch.inf).where(~is_binary, 1)
    return "rows" if is_sparse else "columns", center, scale
