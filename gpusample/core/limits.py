"""The largest job that gpusample takes. docs/api.md states the same figures."""

MOST_NODES = 2**36  # of one type
MOST_HOPS = 2**16
LARGEST_FANOUT = 2**31 - 1
MOST_NEGATIVES = 2**28  # in one batch
MOST_ATTEMPTS = 2**14  # at one true negative
LARGEST_BATCH = 2**31 - 2**20  # local ids and slots are 32-bit, and a grid may overshoot a little


class LimitError(ValueError, OverflowError):
    """Input that is past one of the limits."""


def check_limit(count: float, limit: int, cause: str, unit: str, hint: str) -> None:
    """Raise a `LimitError` if `count` is above `limit`. `hint` tells the user what to do."""
    if count > limit:
        raise LimitError(f"{cause} {count:,.0f} {unit}, and the limit is {limit:,}: {hint}")
