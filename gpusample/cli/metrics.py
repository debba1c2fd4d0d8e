"""The loss and the scores of predictions. Floating labels mean a regression, with one output."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from gpusample.io.dataset import Id


def loss(scores: Tensor, y: Tensor) -> Tensor:
    """Return the cross entropy of class scores, or the mean squared error of a regression."""
    if y.is_floating_point():
        return functional.mse_loss(scores[:, 0], y)
    return functional.cross_entropy(scores, y)


def accuracy(scores: Tensor, y: Tensor) -> float:
    return float((scores.argmax(dim=1) == y).double().mean())


def r_squared(scores: Tensor, y: Tensor) -> float:
    """Return the share of the labels' variance that the predictions explain."""
    return float(1 - loss(scores.double(), y.double()) / y.double().var(correction=0))


def _hits(values: Tensor, is_positive: Tensor) -> tuple[Tensor, Tensor]:
    """Return the numbers of positives and of negatives at each distinct value, highest first."""
    _, places, counts = (-values).unique(return_inverse=True, return_counts=True)
    positives = places.bincount(is_positive.double())
    return positives, counts - positives


def roc_auc(values: Tensor, is_positive: Tensor) -> float:
    """Return the chance that a positive has a higher value than a negative. A tie counts half."""
    positives, negatives = _hits(values, is_positive)
    pairs = positives.sum() * negatives.sum()
    return float((negatives * (positives.cumsum(0) - positives / 2)).sum() / pairs)


def average_precision(values: Tensor, is_positive: Tensor) -> float:
    """Return the mean, over the positives, of the precision among the values that are as high."""
    positives, negatives = _hits(values, is_positive)
    precision = positives.cumsum(0) / (positives + negatives).cumsum(0)
    return float((positives * precision).sum() / positives.sum())


def positive_class(names: Sequence[Id], y: Tensor) -> int:
    """Return which of two classes is the positive one: 1, true or yes, and else the rarer."""
    if str(names[1]).lower() in ("1", "true", "yes"):
        return 1
    return int(torch.bincount(y, minlength=2).argmin())


def stopping_score(scores: Tensor, y: Tensor) -> float:
    """Return the validation score to stop on, of which more is better."""
    if y.is_floating_point():
        return -float(loss(scores, y))
    if scores.size(1) == 2 and y.min() < y.max():
        return roc_auc(scores[:, 1] - scores[:, 0], y == 1)
    return accuracy(scores, y)
