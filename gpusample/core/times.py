"""Floating times as integers in the same order, and the period that a seed may sample from.

A graph's times are int64 keys: its integers themselves, or the keys of its floats. A seed's time
becomes the first and the last key that it may see, so the back ends only compare integers.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

OLDEST, NEWEST = -(2**63), 2**63 - 1
_LARGEST_FLOAT = float(2**63 - 1024)  # that fits int64


def keys_of(times: Tensor) -> Tensor:
    """Return int64 keys in the exact order of some times. The two zeros get the same key."""
    if not times.is_floating_point():
        return times.long()
    bits = times.double().contiguous().view(torch.int64)
    return torch.where(bits < 0, -(bits & NEWEST), bits)


def floats_of(keys: Tensor) -> Tensor:
    """Return the float64 times that have these keys."""
    return torch.where(keys < 0, -keys | OLDEST, keys).view(torch.float64)


class TimeRule(NamedTuple):
    """Which of a graph's times a seed may sample, given its own."""

    dtype: torch.dtype = torch.int64  # of the graph's times
    window: int | float | None = None
    strict: bool | None = None  # None is False, unless a loader's links turn out to be edges

    def latest(self, times: Tensor, strict: bool) -> Tensor:
        """Return the last key that is at most each time, or with `strict` is below it."""
        if self.dtype.is_floating_point:
            nearest, excess = _as_floats(times)
            return keys_of(nearest) - ((excess > 0) | ((excess == 0) & strict)).long()
        if times.is_floating_point():
            return (
                _as_integers(times.double().ceil()) - 1 if strict else _as_integers(times.floor())
            )
        return times.clamp(min=OLDEST + 1) - 1 if strict else times

    def earliest(self, times: Tensor, strict: bool) -> Tensor | None:
        """Return the first key within the window of each time, or None if all keys are."""
        first = None
        if self.window is not None and self.dtype.is_floating_point:
            first = keys_of(times.double() - self.window)
        elif self.window is not None and times.is_floating_point():
            first = _as_integers((times.double() - self.window).ceil())
        elif self.window is not None:
            window = min(math.floor(self.window), NEWEST)
            first = times.clamp(min=OLDEST + window) - window
        if strict and times.dtype == self.dtype == torch.int64 and bool((times == OLDEST).any()):
            first = torch.full_like(times, OLDEST) if first is None else first
            return first.masked_fill(times == OLDEST, NEWEST)  # no key is below that time
        return first


def _as_floats(times: Tensor) -> tuple[Tensor, Tensor]:
    """Return the nearest float64 to each time, and a number with the sign of its excess."""
    nearest = times.double()
    if times.is_floating_point():
        return nearest, torch.zeros_like(nearest)
    excess = nearest.clamp(max=_LARGEST_FLOAT).long() - times
    return nearest, excess.masked_fill(nearest > _LARGEST_FLOAT, 1)


def _as_integers(whole: Tensor) -> Tensor:
    """Convert whole floats to int64, and those beyond its range to its ends."""
    whole = whole.double()
    inside = whole.clamp(-_LARGEST_FLOAT, _LARGEST_FLOAT).long()
    return inside.masked_fill(whole > _LARGEST_FLOAT, NEWEST)
