"""Gradient-boosted trees, whose leaves score all classes at once."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusample.cli.metrics import loss
from gpusample.core.reporting import progress_bar

_DEPTH = 6
_LEAVES = 2**_DEPTH  # a tree's root is number 1, and the children of n are 2n and 2n + 1
_RATE, _PENALTY = 0.07, 1.0
_MOST_TREES, _PATIENCE, _LEAST_GAIN = 1000, 30, 3e-4
_MOST_CUTS, _FEWEST_CUTS, _ALL_CUTS = 255, 31, 8192  # of a column, and of all columns together
_ROWS, _COLUMNS, _FEWEST_COLUMNS = 0.8, 0.4, 12  # the shares that each tree sees, and a floor
_SKETCH = 6  # with more classes, splits are chosen on a random projection of the gradients


class Trees(NamedTuple):
    """Trees of equal depth, each a row of these tensors."""

    columns: Tensor  # [trees, leaves]
    thresholds: Tensor  # [trees, leaves]; a greater value goes to the right
    values: Tensor  # [trees, leaves, outputs]

    def scores(self, x: Tensor) -> Tensor:
        """Return the sum of the trees' values for each row of `x`."""
        rows, total = x.contiguous().numpy(), torch.zeros(len(x), self.values.size(2))
        for columns, thresholds, values in zip(*self, strict=True):
            total += values[_leaves(rows, columns.numpy(), thresholds.numpy())]
        return total


class Examples(NamedTuple):
    """Rows to learn from or to validate on, with the scores that the trees add to."""

    x: Tensor
    y: Tensor
    scores: Tensor


def boost(train: Examples, val: Examples, seed: int) -> Trees:
    """Add trees until the validation loss stops falling. Floating labels mean a regression."""
    random, (count, outputs) = np.random.default_rng(seed), train.scores.shape
    x, val_x = train.x.numpy(), val.x.numpy()
    cuts, bins = _binned(x)
    sizes = np.array([len(own) + 1 for own in cuts.values()], np.int64)
    scores, val_scores = train.scores.clone(), val.scores.clone()
    trees = Trees(
        torch.zeros(_MOST_TREES, _LEAVES, dtype=torch.int64),
        torch.full((_MOST_TREES, _LEAVES), torch.inf),
        torch.empty(_MOST_TREES, _LEAVES, outputs),
    )
    best, lowest, places = 0, float(loss(val_scores, val.y)), list(cuts)
    with progress_bar(None, "Growing trees", 0, "tree") as bar:
        for number, (columns, thresholds, values) in enumerate(zip(*trees, strict=True), 1):
            if not cuts or number > best + _PATIENCE:
                break
            gradients, hessians = _derivatives(scores, train.y)
            rows = _some(count, _ROWS * count, random)
            offered = _some(len(cuts), max(_FEWEST_COLUMNS, _COLUMNS * len(cuts)), random)
            sums = _split_statistics(gradients[rows], hessians[rows], random)
            for node, column, cut in _grow(bins, sizes, offered, rows, sums):
                columns[node], thresholds[node] = places[column], float(cuts[places[column]][cut])
            leaves = _leaves(x, columns.numpy(), thresholds.numpy())
            step, curvature = (
                torch.zeros_like(values).index_add_(0, leaves[rows], own[rows])
                for own in (gradients, hessians)
            )
            values[:] = -_RATE * step / (curvature + _PENALTY)
            scores += values[leaves]
            val_scores += values[_leaves(val_x, columns.numpy(), thresholds.numpy())]
            if (now := float(loss(val_scores, val.y))) < lowest - _LEAST_GAIN:
                best, lowest = number, now
            bar.update(1)
    return Trees(*(tensor[:best].clone() for tensor in trees))


def _some(count: int, size: float, random: np.random.Generator) -> np.ndarray:
    return np.sort(random.permutation(count)[: int(np.ceil(size))])


def _derivatives(scores: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the loss's gradients and the diagonals of its Hessians."""
    if y.is_floating_point():
        return scores - y[:, None], torch.ones_like(scores)
    chances = scores.softmax(1)
    hessians = chances * (1 - chances)
    chances[torch.arange(len(y)), y] -= 1
    return chances, hessians


def _split_statistics(
    gradients: Tensor, hessians: Tensor, random: np.random.Generator
) -> np.ndarray:
    """Return for each row a 1 to count it by, its mean Hessian, and a few gradients."""
    outputs = gradients.size(1)
    if outputs == 2:  # one gradient is minus the other
        gradients = gradients[:, :1]
    elif outputs > _SKETCH:
        gradients = gradients @ torch.from_numpy(random.normal(size=(outputs, _SKETCH))).float()
    weights = hessians.sum(1, keepdim=True)
    return torch.cat([torch.ones_like(weights), weights, gradients], dim=1).numpy()


def _binned(x: np.ndarray) -> tuple[dict[int, np.ndarray], np.ndarray]:
    """Return the thresholds of each column that varies, and those columns as numbers of bins."""
    ordered = np.sort(x.T, axis=1)
    low, high = ordered[:, :-1], ordered[:, 1:]
    # A threshold between values that differ by rounding would depend on the order of a sum.
    is_gap = high - low > 1e-5 * np.minimum(np.abs(high), ordered[:, -1:] - ordered[:, :1])
    varied = max(1, int((is_gap.sum(axis=1) > _FEWEST_CUTS).sum()))
    most = min(_MOST_CUTS, max(_FEWEST_CUTS, _ALL_CUTS // varied))
    cuts: dict[int, np.ndarray] = {}
    bins: dict[bytes, None] = {}
    for column, gaps in enumerate(map(np.flatnonzero, is_gap)):
        if len(gaps) > most:
            quantiles = np.linspace(0, len(x), most + 2)[1:-1]
            gaps = np.unique(gaps[gaps.searchsorted(quantiles).clip(max=len(gaps) - 1)])
        below, above = low[column, gaps], high[column, gaps]
        middles = np.minimum(below / 2 + above / 2, np.nextafter(above, below))
        numbers = middles.searchsorted(x[:, column]).astype(np.uint8).tobytes()
        if len(gaps) and numbers not in bins:  # a repeated column adds nothing
            cuts[column], bins[numbers] = middles, None
    return cuts, np.frombuffer(b"".join(bins), np.uint8).reshape(len(cuts), len(x))


def _grow(
    bins: np.ndarray, sizes: np.ndarray, columns: np.ndarray, rows: np.ndarray, sums: np.ndarray
) -> list[tuple[int, int, int]]:
    """Grow one tree, and return each split's node, its column and the last bin on its left."""
    from gpusample.cli.tree_splits import best_split  # Numba is slow to load

    nodes, fewest = np.ones(len(rows), np.int64), min(20, max(2, len(rows) // 100))
    chosen, cuts, gains = np.zeros(_LEAVES, int), np.full(_LEAVES, _MOST_CUTS), np.zeros(_LEAVES)
    histogram = np.zeros((_MOST_CUTS + 1, sums.shape[1]), np.float32)
    for depth in range(_DEPTH):
        order = nodes.argsort(kind="stable")
        nodes, rows, sums = nodes[order], rows[order], sums[order]
        for node in range(2**depth, 2 ** (depth + 1)):
            own = slice(*nodes.searchsorted([node, node + 1]))
            if own.stop - own.start >= 2 * fewest:
                totals = sums[own].sum(axis=0, dtype=np.float64)
                gains[node], chosen[node], cuts[node] = best_split(
                    bins, sizes, columns, rows[own], sums[own], totals, histogram, fewest, _PENALTY
                )
        nodes = 2 * nodes + (bins[chosen[nodes], rows] > cuts[nodes])
    return [(node, chosen[node], cuts[node]) for node in np.flatnonzero(gains).tolist()]


def _leaves(x: np.ndarray, columns: np.ndarray, thresholds: np.ndarray) -> Tensor:
    """Return the leaf of one tree that each row of `x` reaches."""
    nodes, rows = np.ones(len(x), np.int64), np.arange(len(x))
    for _ in range(_DEPTH):
        nodes = 2 * nodes + (x[rows, columns[nodes]] > thresholds[nodes])
    return torch.from_numpy(nodes - _LEAVES)
