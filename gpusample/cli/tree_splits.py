"""The inner loop of the boosted trees. Importing this loads Numba."""

import numpy as np

from gpusample.backends.cpu.native import jit


@jit
def best_split(
    bins: np.ndarray,
    sizes: np.ndarray,
    columns: np.ndarray,
    rows: np.ndarray,
    sums: np.ndarray,
    totals: np.ndarray,
    histogram: np.ndarray,
    fewest: int,
    penalty: float,
) -> tuple[float, int, int]:
    """Return the gain, the column and the bin of the best split of `rows`, or a gain of 0.

    Each row of `sums` holds a 1, a Hessian and some gradients, and `totals` is their sum. A side
    needs the `fewest` rows. `histogram` is scratch space, with a row for each bin.
    """
    width, unsplit = len(totals), 0.0
    for k in range(2, width):
        unsplit += totals[k] ** 2 / (totals[1] + penalty)
    best = 0.0, 0, len(histogram) - 1
    for column in columns:
        own = bins[column]
        histogram[: sizes[column]] = 0
        for at in range(len(rows)):
            cut = own[rows[at]]
            for k in range(width):
                histogram[cut, k] += sums[at, k]
        left = histogram[0]
        for cut in range(sizes[column] - 1):
            if not histogram[cut, 0]:
                continue
            for k in range(width if cut else 0):
                left[k] += histogram[cut, k]
            if fewest <= left[0] <= totals[0] - fewest:
                on_left = on_right = 0.0
                for k in range(2, width):
                    on_left += left[k] ** 2
                    on_right += (totals[k] - left[k]) ** 2
                gain = on_left / (left[1] + penalty) + on_right / (totals[1] - left[1] + penalty)
                if gain - unsplit > best[0]:
                    best = gain - unsplit, column, cut
    return best
