"""Prints a model's scores beside those of the baselines."""

from collections.abc import Sequence

from torch import Tensor

from gpusample.cli import metrics
from gpusample.cli.options import show
from gpusample.io.dataset import Id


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

    show("Val accuracy", f"{metrics.accuracy(scores['val'], val):.1%}")
    show("Test accuracy", f"{metrics.accuracy(scores['test'], test):.1%}")
    majority = int(y[y >= 0].bincount().argmax())  # training nodes are often balanced
    baselines = {"Majority class": f"{_share(test == majority):.1%} (always {names[majority]!r})"}
    if propagated is not None:
        baselines["Label propagation"] = f"{metrics.accuracy(propagated, test):.1%}"
    if len(names) == 2 and test.min() == test.max():
        show("Test ROC AUC", "undefined, since the test nodes are all of one class")
    elif len(names) == 2:
        positive = metrics.positive_class(names, y[split["train"]])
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
    return metrics.roc_auc(values, is_positive), metrics.average_precision(values, is_positive)


def _errors(scores: Tensor, y: Tensor) -> str:
    root, mean = metrics.loss(scores.double(), y.double()).sqrt(), (scores[:, 0] - y).abs().mean()
    return f"{root:.4g}, MAE {mean:.4g}, R2 {metrics.r_squared(scores, y):.3f}"
