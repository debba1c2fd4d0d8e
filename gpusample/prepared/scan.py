"""Reads arrays at the speed of memory, for their checksums and their largest ids."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import xxhash

from gpusample.core import tuning

BLOCK_BYTES = 2**24  # each has its own checksum, so threads can share a file
_CACHED_BYTES = 2**19  # what one pass leaves in the cache for the next
_LANES = 2048  # even, so that the two columns of an array of pairs stay apart


class Block(NamedTuple):
    """A stretch of an array that has one checksum."""

    content: np.ndarray  # bytes
    id_bytes: int = 0  # the width of its ids, if it holds any


class Findings(NamedTuple):
    """What a scan learns of one block."""

    checksum: str
    largest: tuple[int, int]  # at even and at odd positions, read as unsigned; -1 if none


def scan(blocks: Sequence[Block], advance: Callable[[int], object]) -> list[Findings]:
    large = sum(len(block.content) for block in blocks) > BLOCK_BYTES
    pool = ThreadPoolExecutor(tuning.cpu_threads(), "gpusample")
    try:
        results = []
        for block, result in zip(blocks, (pool.map if large else map)(_scan, blocks), strict=True):
            results.append(result)
            advance(len(block.content))
        return results
    finally:
        pool.shutdown(cancel_futures=True)


def _scan(block: Block) -> Findings:
    digest, even, odd = xxhash.xxh3_64(), -1, -1
    for begin in range(0, len(block.content), _CACHED_BYTES):
        part = block.content[begin : begin + _CACHED_BYTES]
        digest.update(part.data)
        if block.id_bytes:
            # A negative id is a huge unsigned one, so the maximum checks both bounds.
            ids = part.view(f"u{block.id_bytes}")
            if len(ids) % _LANES == 0:  # a strided maximum would not be vectorized
                ids = ids.reshape(-1, _LANES).max(axis=0)
            even = max(even, int(ids[0::2].max()))
            odd = max(odd, int(ids[1::2].max())) if len(ids) > 1 else odd
    return Findings(digest.hexdigest(), (even, odd))
