"""Random numbers by address: SplitMix64's mixer, chained over a path of counters.

The path of a draw is key, batch number, step, frontier position, draw number. Since no generator
is advanced, the order in which threads do the work cannot change the result.
"""

_MASK = 2**64 - 1


def derive(key: int, *path: int) -> int:
    """The 64 random bits at `path` below `key`. Both back ends have a twin of this."""
    for counter in path:
        key = (key + (counter + 1) * 0x9E3779B97F4A7C15) & _MASK
        key = ((key ^ key >> 30) * 0xBF58476D1CE4E5B9) & _MASK
        key = ((key ^ key >> 27) * 0x94D049BB133111EB) & _MASK
        key ^= key >> 31
    return key
