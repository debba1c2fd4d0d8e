"""The device arrays of a group of batches: their sizes, their contents and their node tables."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpusample.backends.cuda import structs
from gpusample.backends.cuda.launcher import Launcher
from gpusample.backends.protocol import Setup
from gpusample.core import tuning
from gpusample.core.capacity import check_batch_size, hash_size, is_dense
from gpusample.core.plan import Step
from gpusample.core.seeds import LinkSeeds

_SCAN_WORDS_PER_THREAD = 8
_FRONT_KEYS = 2**30  # as in table.cuh


def whole_words(slots: int) -> int:
    """Round a number of slots up to a multiple of 32, which one word of marks covers."""
    return -(-slots // 32) * 32


class Need(NamedTuple):
    """The column in which a step records how many slots it needs, and how many it has."""

    rng_stream: int
    column: int
    slots: int


class Stuck(NamedTuple):
    """The column that reports a true negative that ran out of attempts, and the links' seeds."""

    column: int
    links: LinkSeeds


class GroupArrays:
    """The allocator and launcher of one group. Each array has one row for each batch."""

    def __init__(
        self, launcher: Launcher, key: int, first: int, batches: int, columns: int
    ) -> None:
        self.launcher, self.batches = launcher, batches
        self.group = structs.Group(key, first, self.full(columns, torch.int32, 0), columns)
        self._group = launcher.pack(self.group)
        self._columns = iter(range(1, columns))
        self.needs: list[Need] = []
        self.stuck: Stuck | None = None

    def new_column(self) -> int:
        return next(self._columns)

    def empty(self, width: int, dtype: torch.dtype) -> Tensor:
        return torch.empty((self.batches, width), dtype=dtype, device=self.launcher.device)

    def full(self, width: int, dtype: torch.dtype, value: int) -> Tensor:
        return torch.full((self.batches, width), value, dtype=dtype, device=self.launcher.device)

    def launch(self, kernel: str, items: int, *arguments: object) -> None:
        """Launch a kernel that loops over up to `items` in each batch."""
        self.launcher.over(kernel, items, self.batches, self._group, *arguments)

    def launch_on_graph(self, kernel: str, items: int, csr: structs.Csr, *others: object) -> None:
        """Launch a kernel that reads the graph, with few blocks if it reads it over PCIe."""
        if csr.offsets is not None and csr.offsets.is_cpu:
            items = min(items, max(tuning.PCIE_BLOCKS // self.batches, 1) * tuning.BLOCK_SIZE)
        self.launch(kernel, items, csr, *others)

    def nodes(self, width: int, disjoint: bool) -> structs.Nodes:
        check_batch_size(width)
        ids = self.empty(width, self.launcher.id_dtype)
        return structs.Nodes(ids, self.empty(width, torch.int32) if disjoint else None, width)

    def edges(self, width: int, ids: bool) -> structs.Edges:
        check_batch_size(width)
        ends = self.empty(width, torch.int32), self.empty(width, torch.int32)
        edge_ids = self.empty(width, self.launcher.offset_dtype) if ids else None
        return structs.Edges(*ends, edge_ids, width)

    def marked(self, slots: structs.Slots, count: int) -> structs.Slots:
        """Return `slots` with a width and zeroed marks for `count` slots."""
        width = whole_words(count)
        check_batch_size(width)
        marks = self.full(width // 8, torch.int32, 0)
        return slots._replace(width=width, marks=marks, mark_width=width // 32)

    def scan(self, slots: object, width: int, edges: int, nodes: int) -> tuple[int, int]:
        """Rank the marks of `width` slots.

        `edges` and `nodes` are the columns of the counts so far. Return the columns of the new
        counts.
        """
        new_edges, new_nodes = self.new_column(), self.new_column()
        warps = -(-width // (32 * 32 * _SCAN_WORDS_PER_THREAD))
        arguments = (self._group, slots, edges, new_edges, nodes, new_nodes)
        self.launcher.launch("scan_marks", (1, self.batches), 32 * min(warps, 32), *arguments)
        return new_edges, new_nodes

    def merge(self, slots: structs.Slots, keys: Tensor) -> tuple[Tensor, Tensor, int]:
        """Sort keys and rank the distinct ones.

        Return the sorted keys, their order, and the column that counts the distinct ones.
        """
        keys, order = self.sort(keys, slots.width)
        self.launch("mark_changes", slots.width, slots, keys)
        return keys, order, self.scan(slots, slots.width, 0, 0)[0]

    def sort(self, keys: Tensor, width: int) -> tuple[Tensor, Tensor]:
        ordered, order = torch.sort(keys, dim=1, stable=True)
        return ordered, order

    def pack(self, step: Step, counts: Tensor, width: int, slots: int) -> Tensor:
        """Turn each batch's `width` counts into running totals, cut off at the step's `slots`."""
        need = Need(step.rng_stream, self.new_column(), slots)
        self.needs.append(need)
        totals = self.running_total(counts, width)
        self.launch("pack_rows", width, totals, width, slots, need.column, counts)
        return counts

    def running_total(self, counts: Tensor, width: int) -> Tensor:
        return counts.view(-1).cumsum(0)  # along rows, torch would give each only one block

    def keys(self, width: int) -> Tensor:
        """Return a buffer for keys to sort. Entries that are left unwritten sort last."""
        return self.full(width, torch.int64, 2**63 - 1)

    def hash_table(self, keys: int, key_range: int) -> structs.Table:
        cells = hash_size(keys)
        words = self.full(4 * cells, torch.int32, -1)
        return structs.Table(words, 4 * cells, key_range, cells - 1, 0)


def with_front(
    arrays: GroupArrays, table: structs.Table, num_seeds: int, values: int
) -> structs.Table:
    """Return an empty `table` with a front (see table.cuh), if that is small enough to pay.

    The table is for values below `values`.
    """
    words = 1 << (values - 1).bit_length()
    if num_seeds * table.key_range > _FRONT_KEYS or words * tuning.FRONT_RATIO > table.width:
        return table
    return table._replace(front=arrays.full(words, torch.int32, -1), front_mask=words - 1)


class DenseTables:
    """A dense table per batch, reused without clearing: each use starts below the last one."""

    def __init__(self, num_nodes: int) -> None:
        self._table = structs.Table(None, num_nodes, num_nodes)

    def fresh(self, arrays: GroupArrays, values: int) -> structs.Table:
        """Return an empty table for values below `values`."""
        words, base = self._table.words, self._table.base
        if words is None or len(words) < arrays.batches:
            words, base = arrays.empty(self._table.width, torch.int32), 0
        if base < values:
            words.fill_(-1)
            base = 2**32 - 1
        self._table = self._table._replace(words=words, base=base - values)
        return self._table


def dense_tables(setup: Setup) -> dict[int, DenseTables]:
    """Return the dense tables of the node types that get no hash table."""
    sizes = enumerate(zip(setup.graph.shape.num_nodes, setup.capacity.nodes, strict=True))
    return {
        n: DenseTables(size)
        for n, (size, most) in sizes
        if is_dense(size, most, setup.plan.disjoint)
    }


class Claims:
    """One node type's table in one group, with the marks of all the claims that it can hold."""

    def __init__(
        self, arrays: GroupArrays, table: structs.Table, marked: structs.Slots, known: int
    ) -> None:
        """Wrap a table whose first `known` claims are the seeds' local ids."""
        self.table, self._tensors = arrays.launcher.pack(table), table
        self._marked, self._next = marked, known

    def take(self, slots: structs.Slots) -> structs.Slots:
        """Return a step's slots, with the next claims and their marks."""
        marked, first = self._marked, self._next
        self._next += slots.width
        return slots._replace(marks=marked.marks, mark_width=marked.mark_width, first_claim=first)
