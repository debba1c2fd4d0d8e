"""Counter-based random numbers and integer walk biases, so that both back ends draw alike.

The path of a draw is key, batch number, step, frontier position, draw number. Since no generator is
advanced, the order in which threads do the work cannot change the result.
"""

from fractions import Fraction
from itertools import permutations
from typing import NamedTuple

_MASK = 2**64 - 1
ONE = 2**63


def derive(key: int, *path: int) -> int:
    """Return the 64 random bits at `path` below `key`. Each back end has a copy of this."""
    for counter in path:
        key = (key + (counter + 1) * 0x9E3779B97F4A7C15) & _MASK
        key = ((key ^ key >> 30) * 0xBF58476D1CE4E5B9) & _MASK
        key = ((key ^ key >> 27) * 0x94D049BB133111EB) & _MASK
        key ^= key >> 31
    return key


class Bias(NamedTuple):
    """How a walk's step favours going back, near the node before, or far from it.

    `a_b` is the ratio of a's bias to b's, or 1 if that is less, in units of 1 / `ONE`.
    """

    back_near: int
    back_far: int
    near_back: int
    near_far: int
    far_back: int
    far_near: int

    @classmethod
    def of(cls, p: float, q: float) -> "Bias | None":
        """Return the bias for node2vec's `p` and `q`, or None if they favour nothing."""
        if p == q == 1:
            return None
        pairs = permutations((1 / Fraction(p), Fraction(1), 1 / Fraction(q)), 2)
        return cls(*(min(ONE * a // b, ONE) for a, b in pairs))
