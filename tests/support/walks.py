"""Walks by the definition: exact probabilities, from a list of edges."""

from collections import Counter, defaultdict
from fractions import Fraction

from support.chances import p_value


def path_probabilities(edges, start, length, p=1, q=1, weights=None):
    """The chance of every walk from `start`."""
    leaving = defaultdict(list)
    for (source, target), weight in zip(edges, weights or [1] * len(edges), strict=True):
        leaving[source].append((target, Fraction(weight)))

    def bias(path, node):
        if len(path) == 1:
            return 1
        if node == path[-2]:
            return 1 / Fraction(p)
        return 1 if (path[-2], node) in edges else 1 / Fraction(q)

    paths = {(start,): Fraction(1)}
    for _ in range(length):
        longer = Counter()
        for path, chance in paths.items():
            ways = [(node, w * bias(path, node)) for node, w in leaving[path[-1]] if w]
            ways = ways or [(path[-1], 1)]
            for node, weight in ways:
                longer[(*path, node)] += chance * weight / sum(w for _, w in ways)
        paths = longer
    return {path: float(chance) for path, chance in paths.items()}


def assert_fits(outcomes, probabilities):
    """By chi-square. Nothing may turn up that is not expected once in a thousand such tests."""
    counts = Counter(outcomes)
    assert all(probabilities.get(outcome, 0) * counts.total() > 1e-3 for outcome in counts)
    found = p_value(counts, probabilities)
    assert found is None or found > 1e-4
