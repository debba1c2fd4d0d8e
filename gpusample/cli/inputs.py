"""Checks the nodes' features, and chooses how GraphSAGE scales them."""

from typing import Any

import torch
from torch import Tensor

from gpusample.cli.options import CommandError
from gpusample.cli.task import Task

_SAMPLE_VALUES = 2**24
_WIDE = 256  # columns, from which sparse features are taken for a bag of words


def check_finite(task: Task) -> None:
    """Raise if a feature is NaN or infinite. It reads a block of rows at a time."""
    for x in (storage.x for storage in task.nodes.values() if "x" in storage):
        for block in x.split(max(1, _SAMPLE_VALUES // max(1, x.size(1)))):
            for column in (~block.isfinite().all(dim=0)).nonzero():
                raise CommandError(
                    f"column {int(column)} of x in {task.dataset.name} has NaN or infinity; "
                    "fill it in"
                )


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
