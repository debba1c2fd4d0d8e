"""Makes one step out of several."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from torch import Tensor

from gpusample.nn.tracing.nodes import (
    Step,
)
from gpusample.nn.tracing.rows import Rows


def joined(steps: Sequence[Step], function: Callable[..., Tensor], rows: Rows) -> Step:
    """Return a step that gives the results of some others to a function."""
    parts = [(step.compute, len(step.needs)) for step in steps]

    def compute(*tensors: Tensor) -> Tensor:
        given = iter(tensors)
        return function(*[own(*itertools.islice(given, count)) for own, count in parts])

    return Step(compute, [need for step in steps for need in step.needs], rows)


def exactly(step: Step, rows: Rows, axis: int = 0) -> Step:
    """Return a step that gives only the rows that were asked for."""
    if step.rows.count == rows.count:
        return step
    return joined([step], functools.partial(rows.within(step.rows).take, axis=axis), rows)


def as_matrix(tensor: Tensor) -> Tensor:
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(tensor.size(0), math.prod(tensor.shape[1:]))
