"""The loss and the scores of predictions, and the report that sets them beside the baselines'.

Floating labels mean a regression, with one output.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from gpusample.cli.options import show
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


def show_scores(
    y: Tensor,
    split: dict[str, Tensor],
    scores: dict[str, Tensor],
    propagated: Tensor | None,
    names: Sequence[Id],
) -> None:
    """Report the `scores` of the "val" and "test" nodes, and the test's `propagated` ones.

    With no class `names`, the task is a regression.
    """
    val, test = y[split["val"]], y[split["test"]]
    if not names:
        mean = y[split["train"]].mean()
        show("Val RMSE", _errors(scores["val"], val))
        show("Test RMSE", _errors(scores["test"], test))
        show("Training mean", f"{_errors(mean.expand(len(test), 1), test)} (always {mean:.4g})")
        if propagated is not None:
            show("Label propagation", _errors(propagated, test))
        return

    show("Val accuracy", f"{accuracy(scores['val'], val):.1%}")
    show("Test accuracy", f"{accuracy(scores['test'], test):.1%}")
    majority = int(y[y >= 0].bincount().argmax())  # training nodes are often balanced
    baselines = {"Majority class": f"{_share(test == majority):.1%} (always {names[majority]!r})"}
    if propagated is not None:
        baselines["Label propagation"] = f"{accuracy(propagated, test):.1%}"
    if len(names) == 2 and test.min() == test.max():
        show("Test ROC AUC", "undefined, since the test nodes are all of one class")
    elif len(names) == 2:
        positive = positive_class(names, y[split["train"]])
        is_positive = test == positive
        auc, precision = _ranking(scores["test"], positive, is_positive)
        show("Test ROC AUC", f"{auc:.3f}")
        show("Average precision", f"{precision:.3f} (of {names[positive]!r})")
        ranked = ", ROC AUC {:.3f}, average precision {:.3f}"
        baselines["Majority class"] += ranked.format(0.5, _share(is_positive))
        if propagated is not None:
            found = _ranking(propagated, positive, is_positive)
            baselines["Label propagation"] += ranked.format(*found)
    for label, text in baselines.items():
        show(label, text)


def _share(mask: Tensor) -> float:
    return float(mask.double().mean())


def _ranking(scores: Tensor, positive: int, is_positive: Tensor) -> tuple[float, float]:
    values = scores[:, positive] - scores[:, 1 - positive]
    return roc_auc(values, is_positive), average_precision(values, is_positive)


def _errors(scores: Tensor, y: Tensor) -> str:
    root, mean = loss(scores.double(), y.double()).sqrt(), (scores[:, 0] - y).abs().mean()
    return f"{root:.4g}, MAE {mean:.4g}, R2 {r_squared(scores, y):.3f}"
