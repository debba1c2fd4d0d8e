"""The bias of second-order walks, in integers, so that both back ends draw alike."""

from fractions import Fraction
from itertools import permutations
from typing import NamedTuple

ONE = 2**63


class Bias(NamedTuple):
    """How a step favours going back, near the node before, or far from it.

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
        """For node2vec's parameters. None if they favour nothing."""
        if p == q == 1:
            return None
        pairs = permutations((1 / Fraction(p), Fraction(1), 1 / Fraction(q)), 2)
        return cls(*(min(ONE * a // b, ONE) for a, b in pairs))
