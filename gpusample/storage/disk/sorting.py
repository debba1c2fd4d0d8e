"""The counting sort, into files."""

import contextlib
import itertools
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from gpusample.backends.cpu import csr
from gpusample.backends.cpu.backend import CpuBackend
from gpusample.core.graph import Relation
from gpusample.storage.csr import Ids, count_rows, empty_relation, fill_rows
from gpusample.storage.disk.scratch import Scratch

# Linux starts to write pages back when a tenth of the available memory is dirty. Scattered stores
# then dirty them again at once, and the sort runs at the pace of the disk's random writes.
_DIRTY_SHARE = 0.09
_LEAST_WINDOW = 2**26


def window_bytes() -> int:
    """How much of a file one pass may scatter its writes over."""
    limits = [psutil.virtual_memory().available]
    with contextlib.suppress(OSError):  # a container or a cluster's job may be given less
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            for level in (group, *group.parents):
                for name in (f"{level}/memory.max", f"memory/{level}/memory.limit_in_bytes"):
                    with contextlib.suppress(OSError, ValueError):
                        limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return max(_LEAST_WINDOW, int(_DIRTY_SHARE * min(limits)))


class _SomeRows(CpuBackend):
    """Places only the edges of a range of rows."""

    def __init__(self, low: int, high: int) -> None:
        self._range = low, high

    def place_edges(
        self, sources: Tensor, targets: Tensor, first: int, cursors: Tensor, into: Relation
    ) -> None:
        assert into.edge_ids is not None
        chunk = sources.numpy(), targets.numpy(), first
        rows = cursors.numpy(), into.sources.numpy(), into.edge_ids.numpy()
        csr.place_edges(*chunk, *self._range, *rows, into.stride, np.empty((2, 8192), np.int64))


def sort_edges(
    sources: Ids,
    targets: Ids,
    dtypes: tuple[torch.dtype, torch.dtype],
    scratch: Scratch,
    label: str,
) -> tuple[Relation, list[Tensor]]:
    """Also returns the files under it: the pairs, or the sources and the edge ids."""
    count, backend = targets.num_edges, CpuBackend()
    files: list[Tensor] = []
    size = count * (dtypes[0].itemsize + dtypes[1].itemsize)
    passes = max(1, -(-size // window_bytes()))

    def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        files.insert(0, scratch.reserve(shape if shape == (count,) else (count, 2), dtype))
        return files[0].view(-1)

    # Counting an edge takes about a quarter of the time that placing it does.
    shares = 1 + 4 * passes
    with scratch.bar(label, count) as bar:
        offsets = count_rows(targets, dtypes[1], backend, lambda n: bar.update(n // shares))
        relation = empty_relation(offsets, count, dtypes[0], True, allocate)
        marks = np.arange(1, passes) * (count // passes)
        cuts = [0, *np.searchsorted(offsets.numpy(), marks).tolist(), targets.num_nodes]
        for low, high in itertools.pairwise(cuts):
            placer = backend if passes == 1 else _SomeRows(low, high)
            fill_rows(sources, targets, relation, placer, lambda n: bar.update(4 * n // shares))
    return relation, files
