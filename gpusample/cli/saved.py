"""The file of `train --save`: tensors and plain values, which load with `weights_only` on.

`options`, `weights` and `classes` make a `Classifier`. `predict` holds the rest of the model.
"""

import copy
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusample import inference
from gpusample.cli.model import Classifier
from gpusample.cli.neighbors import KnownLabels
from gpusample.cli.predictor import Blend, Predictor
from gpusample.cli.task import Task
from gpusample.core import files
from gpusample.datasets import NodeIds
from gpusample.io.tables.schema import Schema

_VERSION = 1
_REMEMBERED = ("share", "additions", "marks")


class ReadOptions(NamedTuple):
    """How `train` read its graph, as `predict` must too."""

    schema: Schema | None
    undirected: bool
    in_memory: bool
    time: str | None  # the attribute to sample by
    fanouts: list[int]


def save_model(
    file: Path, predictor: Predictor, task: Task, reading: ReadOptions, scores: Tensor
) -> None:
    """Save a model. `scores` are those that it gives the task's nodes."""
    weights = {key: tensor.cpu() for key, tensor in predictor.network.state_dict().items()}
    options = predictor.options
    if task.dataset.num_classes:
        weights |= _remembered(predictor, Task(task.dataset), scores)
        options = options | {"remembered": len(scores)}
    ids = {node_type: task.ids(node_type) for node_type in task.nodes}
    rest = {
        "version": _VERSION,
        "reading": reading._asdict(),
        "ids": {node_type: [own.values, own.offsets] for node_type, own in ids.items()},
        "known": list(predictor.known),
        "blend": predictor.blend.plain(),
        "labels": [predictor.center, predictor.spread],
    }
    classes = task.dataset.class_names
    files.save({"options": options, "weights": weights, "classes": classes, "predict": rest}, file)


def _remembered(predictor: Predictor, plain: Task, scores: Tensor) -> dict[str, Tensor]:
    """Return what makes a `Classifier` give `scores` on the graph as `datasets` reads it."""
    for node_type, spec in predictor.options["inputs"].items():
        if spec.get("categories"):
            plain.nodes[node_type].x = plain.nodes[node_type].x[:, : -spec["categories"]]
    share = predictor.blend.parts.weights[0]
    additions = scores - share * inference(predictor.network, plain.graph).cpu()
    marks = copy.deepcopy(predictor.network).cpu().marks_of(plain.data)
    return dict(zip(_REMEMBERED, (share, additions, marks), strict=True))


class SavedModel:
    """An opened file, whose nodes are yet to be matched with those of a graph."""

    def __init__(self, file: Path) -> None:
        if not file.is_file():
            raise FileNotFoundError(f"{file} is not a file; give the one that train --save wrote")
        try:
            saved = torch.load(file, "cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, ValueError):
            saved = None
        if not (isinstance(saved, dict) and {"options", "weights"} <= saved.keys()):
            raise ValueError(f"{file} is damaged, or is no model from gpusample train --save")
        if "predict" not in saved:
            raise ValueError(
                f"{file} is from gpusample 0.2.0, which saved no columns or ids; train it again, "
                "or load it in Python with gpusample.cli.model.Classifier"
            )
        if saved["predict"]["version"] > _VERSION:
            raise ValueError(f"{file} is from a later version of gpusample; upgrade it")
        self._weights, self._rest = saved["weights"], saved["predict"]
        self.options: dict[str, Any] = saved["options"] | {"remembered": 0}
        self.classes = saved["classes"]
        self.reading = ReadOptions(**self._rest["reading"])

    def matched(self, task: Task) -> tuple[Predictor, dict[Any, int]]:
        """Return the model for the task's node numbers, and each type's count of new nodes.

        A new node has an embedding of zeros.
        """
        options, new = copy.deepcopy(self.options), {}
        weights = {key: value for key, value in self._weights.items() if key not in _REMEMBERED}
        for at, (node_type, spec) in enumerate(options["inputs"].items()):
            numbers = {str(id): node for node, id in enumerate(task.ids(node_type))}
            earlier = NodeIds(*self._rest["ids"][node_type])
            places = torch.tensor([numbers.get(str(id), -1) for id in earlier], dtype=torch.int64)
            is_kept = places >= 0
            new[node_type] = len(numbers) - int(is_kept.sum())
            if spec["embeddings"]:
                key, spec["embeddings"] = f"encoders.{at}.embedding.weight", max(1, len(numbers))
                rows = torch.zeros(spec["embeddings"], weights[key].size(1))
                weights[key] = rows.index_put_(
                    (places[is_kept],), weights[key][: len(places)][is_kept]
                )
            if node_type == task.target:
                nodes, y, folds, prior = self._rest["known"]
                stays = is_kept[nodes]
                known = KnownLabels(places[nodes][stays], y[stays], folds[stays], prior)
        network = Classifier(**options)
        network.load_state_dict(weights)
        blend = Blend.of(self._rest["blend"])
        return Predictor(options, network, blend, known, *self._rest["labels"]), new
