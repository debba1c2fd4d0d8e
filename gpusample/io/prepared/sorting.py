"""Sorts edges by target into a CSR in scratch files, with a counting sort."""

import itertools

import numpy as np
import torch
from torch import Tensor

from gpusample.backends.cpu.backend import CpuBackend
from gpusample.core.graph import Relation
from gpusample.io.prepared.scratch import Scratch
from gpusample.storage.csr import Allocate, Ids, count_rows, empty_relation, fill_rows
from gpusample.storage.host import available_bytes

# Linux starts to write pages back when a tenth of the available memory is dirty. Scattered writes
# then dirty them again at once, and the sort runs at the pace of the disk's random writes.
_DIRTY_SHARE = 0.09
_LEAST_WINDOW = 2**26


def window_bytes() -> int:
    """Return how many bytes of a file one pass may scatter its writes over."""
    return max(_LEAST_WINDOW, int(_DIRTY_SHARE * available_bytes()))


def allocator(scratch: Scratch, count: int, files: list[Tensor]) -> Allocate:
    """Return a function that allocates arrays for `count` edges as scratch files.

    It puts each new array at the front of `files`.
    """

    def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        files.insert(0, scratch.reserve(shape if shape == (count,) else (count, 2), dtype))
        return files[0].view(-1)

    return allocate


def sort_edges(
    sources: Ids,
    targets: Ids,
    dtypes: tuple[torch.dtype, torch.dtype],
    scratch: Scratch,
    label: str,
) -> tuple[Relation, list[Tensor]]:
    """Return the CSR by target, and its files: the pairs, or the sources and the edge ids."""
    count = targets.num_edges
    files: list[Tensor] = []
    size = count * (dtypes[0].itemsize + dtypes[1].itemsize)
    passes = max(1, -(-size // window_bytes()))

    # Counting an edge takes about a quarter of the time that placing it does.
    shares, work = 1 + 4 * passes, 0

    def advance(more: int) -> None:
        nonlocal work
        bar.update((work + more) // shares - work // shares)
        work += more

    with scratch.bar(label, count) as bar:
        offsets = count_rows(targets, dtypes[1], CpuBackend(), advance)
        relation = empty_relation(offsets, count, dtypes[0], True, allocator(scratch, count, files))
        marks = np.arange(1, passes) * (count // passes)
        cuts = [0, *np.searchsorted(offsets.numpy(), marks).tolist(), targets.num_nodes]
        for low, high in itertools.pairwise(cuts):
            fill_rows(sources, targets, relation, CpuBackend(low, high), lambda n: advance(4 * n))
    return relation, files
