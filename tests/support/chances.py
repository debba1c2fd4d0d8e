"""Chi-square against exact probabilities."""

from collections import Counter

from scipy.stats import chisquare


def p_value(counts, probabilities):
    """Outcomes that are expected fewer than 5 times are pooled. None if that leaves one cell."""
    total = counts.total()
    cells = sorted((p * total, counts[outcome]) for outcome, p in probabilities.items() if p)
    while cells[0][0] < 5:
        cells[:2] = [tuple(map(sum, zip(*cells[:2], strict=True)))]
        cells.sort()
    expected, observed = zip(*cells, strict=True)
    return chisquare(observed, expected).pvalue if len(cells) > 1 else None


def assert_fits(outcomes, probabilities):
    counts = Counter(outcomes)
    assert all(probabilities.get(outcome, 0) > 0 for outcome in counts)
    assert p_value(counts, probabilities) > 1e-3


def uniform(outcomes):
    outcomes = list(outcomes)
    return dict.fromkeys(outcomes, 1 / len(outcomes))


def subsets(rows):
    return [tuple(sorted(row)) for row in rows.tolist()]
