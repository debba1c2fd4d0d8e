"""Node tables, which say by whom each node of a batch has been claimed."""

import torch

from gpusample.backends.cuda import structs
from gpusample.backends.cuda.arrays import Arrays
from gpusample.backends.protocol import Setup
from gpusample.core import tuning
from gpusample.core.capacity import is_dense

_FRONT_KEYS = 2**30  # as in table.cuh


def with_front(arrays: Arrays, table: structs.Table, owners: int, values: int) -> structs.Table:
    """An empty table for values below `values`, with a front if that is small enough to pay."""
    words = 1 << (values - 1).bit_length()
    if owners * table.key_range > _FRONT_KEYS or words * tuning.FRONT_RATIO > table.width:
        return table
    return table._replace(front=arrays.full(words, torch.int32, -1), front_mask=words - 1)


class DenseTables:
    """A dense table per batch, reused without clearing: each use starts below the last one."""

    def __init__(self, num_nodes: int) -> None:
        self._table = structs.Table(None, num_nodes, num_nodes)

    def fresh(self, arrays: Arrays, values: int) -> structs.Table:
        """An empty table for values below `values`."""
        words, base = self._table.words, self._table.base
        if words is None or len(words) < arrays.batches:
            words, base = arrays.empty(self._table.width, torch.int32), 0
        if base < values:
            words.fill_(-1)
            base = 2**32 - 1
        self._table = self._table._replace(words=words, base=base - values)
        return self._table


def dense_tables(setup: Setup) -> dict[int, DenseTables]:
    """Those of the node types that get no hash table."""
    sizes = enumerate(zip(setup.graph.shape.num_nodes, setup.capacity.nodes, strict=True))
    return {
        n: DenseTables(size)
        for n, (size, most) in sizes
        if is_dense(size, most, setup.plan.disjoint)
    }


class Claims:
    """One node type's table in one group, with the marks of all the claims that it has room for."""

    def __init__(
        self, arrays: Arrays, table: structs.Table, marked: structs.Slots, known: int
    ) -> None:
        """The first `known` claims are the seeds' local ids."""
        self.table, self._tensors = arrays.launcher.pack(table), table
        self._marked, self._next = marked, known

    def take(self, slots: structs.Slots) -> structs.Slots:
        """A step's slots, with the next claims and their marks."""
        marked, first = self._marked, self._next
        self._next += slots.width
        return slots._replace(marks=marked.marks, mark_width=marked.mark_width, first_claim=first)
