"""Building the CSR by a counting sort: the twins of csr.cu."""

import numpy as np

from gpusample.backends.cpu.native import jit, prefetch_item

_AHEAD = 32


@jit
def count_ids(ids: np.ndarray, counts: np.ndarray) -> None:
    last = len(ids) - 1
    for i in range(len(ids)):
        prefetch_item(counts, ids[min(i + _AHEAD, last)])
        counts[ids[i]] += 1


@jit
def place_edges(
    sources: np.ndarray,
    targets: np.ndarray,
    first: int,
    low: int,
    high: int,
    cursors: np.ndarray,
    row_sources: np.ndarray,
    row_edge_ids: np.ndarray,
    stride: int,
    scratch: np.ndarray,
) -> None:
    """Places the edges whose target is in [low, high), so that threads can share out the rows."""
    mine, places = scratch[0], scratch[1]
    for start in range(0, len(targets), len(mine)):
        count = 0
        for edge in range(start, min(start + len(mine), len(targets))):
            mine[count] = edge
            count += (targets[edge] >= low) & (targets[edge] < high)
        for i in range(count):
            prefetch_item(cursors, targets[mine[min(i + _AHEAD, count - 1)]])
            target = targets[mine[i]]
            places[i] = cursors[target] * stride
            cursors[target] += 1
        for i in range(count):
            prefetch_item(row_sources, places[min(i + _AHEAD, count - 1)])
            row_sources[places[i]] = sources[mine[i]]
            if len(row_edge_ids):
                row_edge_ids[places[i]] = first + mine[i]
