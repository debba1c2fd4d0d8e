"""The device arrays of a group of batches, and the columns that hold their sizes."""

from typing import TypeVar

import torch
from torch import Tensor

from gpusample.backends.cuda import structs
from gpusample.backends.cuda.launcher import Launcher
from gpusample.core import tuning
from gpusample.core.capacity import check_batch_size, hash_size
from gpusample.core.plan import Step

_SCAN_WORDS_PER_THREAD = 8
_Arrays = TypeVar("_Arrays", structs.Nodes, structs.Edges)


def whole_words(slots: int) -> int:
    """Rounded up to the 32 slots that a word of marks covers."""
    return -(-slots // 32) * 32


class Arrays:
    """The allocator and launcher of one group. Each array has one row for each batch."""

    def __init__(
        self, launcher: Launcher, key: int, first: int, batches: int, columns: int, grows: bool
    ) -> None:
        """`grows` says that nodes and edges may be copied into larger arrays."""
        self.launcher, self.batches, self._grows = launcher, batches, grows
        self.group = structs.Group(key, first, self.full(columns, torch.int32, 0), columns)
        self._group = launcher.pack(self.group)
        self._columns = iter(range(1, columns))

    def new_column(self) -> int:
        return next(self._columns)

    def empty(self, width: int, dtype: torch.dtype) -> Tensor:
        return torch.empty((self.batches, width), dtype=dtype, device=self.launcher.device)

    def full(self, width: int, dtype: torch.dtype, value: int) -> Tensor:
        return torch.full((self.batches, width), value, dtype=dtype, device=self.launcher.device)

    def over(self, kernel: str, items: int, *arguments: object) -> None:
        self.launcher.over(kernel, items, self.batches, self._group, *arguments)

    def over_graph(self, kernel: str, items: int, csr: structs.Csr, *arguments: object) -> None:
        """For a kernel that reads the graph, which may lie across the bus."""
        if csr.offsets.is_cpu:
            items = min(items, max(tuning.BUS_BLOCKS // self.batches, 1) * tuning.BLOCK_SIZE)
        self.over(kernel, items, csr, *arguments)

    def _room(self, width: int, dtype: torch.dtype) -> Tensor:
        """A copy takes the unused end along, and compute-sanitizer wants it written."""
        return self.full(width, dtype, 0) if self._grows else self.empty(width, dtype)

    def nodes(self, width: int, owners: bool, old: structs.Nodes | None = None) -> structs.Nodes:
        """Room for `width` nodes, with those of `old` kept."""
        if old is not None and old.width >= width:
            return old
        check_batch_size(width)
        ids = self._room(width, self.launcher.id_dtype)
        return _copied(
            structs.Nodes(ids, self._room(width, torch.int32) if owners else None, width), old
        )

    def edges(self, width: int, ids: bool, old: structs.Edges | None = None) -> structs.Edges:
        if old is not None and old.width >= width:
            return old
        check_batch_size(width)
        ends = self._room(width, torch.int32), self._room(width, torch.int32)
        edge_ids = self._room(width, self.launcher.offset_dtype) if ids else None
        return _copied(structs.Edges(*ends, edge_ids, width), old)

    def marked(self, slots: structs.Slots, count: int) -> structs.Slots:
        """`slots` with a width and marks for `count` of them."""
        width = whole_words(count)
        marks = self.full(width // 8, torch.int32, 0)
        return slots._replace(width=width, marks=marks, mark_width=width // 32)

    def scan(self, slots: object, width: int, edges: int, nodes: int) -> tuple[int, int]:
        """Ranks the marks of `width` slots. Takes and returns the columns of the two counts."""
        new_edges, new_nodes = self.new_column(), self.new_column()
        warps = -(-width // (32 * 32 * _SCAN_WORDS_PER_THREAD))
        arguments = (self._group, slots, edges, new_edges, nodes, new_nodes)
        self.launcher.launch("scan_marks", (1, self.batches), 32 * min(warps, 32), *arguments)
        return new_edges, new_nodes

    def merge(self, slots: structs.Slots, keys: Tensor) -> tuple[Tensor, Tensor, int]:
        """Sorts keys and ranks the distinct ones. Returns keys, order and their count's column."""
        keys, order = self.sort(keys, slots.width)
        self.over("mark_changes", slots.width, slots, keys)
        return keys, order, self.scan(slots, slots.width, 0, 0)[0]

    def sort(self, keys: Tensor, width: int) -> tuple[Tensor, Tensor]:
        ordered, order = torch.sort(keys, dim=1, stable=True)
        return ordered, order

    def row_ends(self, draws: Tensor, width: int) -> Tensor:
        """Each batch's running total of its `width` draws."""
        ends = draws.view(-1).cumsum(0).view(-1, width)  # along rows, torch gives each one block
        return ends.sub_(ends[:, :1] - draws[:, :1])

    def read_slots(self, step: Step, row_ends: Tensor) -> int:
        """The most slots that any batch has in a step. The host waits for it."""
        return int(row_ends[:, -1].max())

    def keys(self, slots: structs.Slots) -> Tensor:
        """Room for keys to merge. Those left unwritten sort last."""
        return self.full(slots.width, torch.int64, 2**63 - 1)

    def hash_table(self, keys: int, key_range: int) -> structs.Table:
        cells = hash_size(keys)
        words = self.full(4 * cells, torch.int32, -1)
        return structs.Table(words, 4 * cells, key_range, cells - 1, 0)


def _copied(new: _Arrays, old: _Arrays | None) -> _Arrays:
    for wider, narrower in zip(new, old or (), strict=False):
        if isinstance(wider, Tensor) and isinstance(narrower, Tensor) and narrower.numel():
            wider[:, : narrower.size(1)] = narrower
    return new
