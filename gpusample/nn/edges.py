"""Finds the edges into the leading rows of a layer's output."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from gpusample.core.marks import is_as_sampled


class Hops(NamedTuple):
    """Where a relation's hops end, by the batch's counts."""

    edges: list[int]
    sources: list[int]  # the seeds, then each hop
    targets: list[int]


class Cut(NamedTuple):
    """The edges into the first `rows` targets, sorted by target."""

    rows: int
    sources: int  # they come from so many leading rows
    edge_index: Tensor
    ids: Tensor | None = None  # their columns; None if they are the first

    def pick(self, attribute: Tensor) -> Tensor:
        """Their rows of an edge attribute."""
        count = self.edge_index.size(1)
        return attribute[:count] if self.ids is None else attribute[self.ids]


class Edges:
    """An `edge_index` between so many sources and targets, as one forward pass sees it.

    Edges that come by hop and by target are cut by the batch's counts. Any others are sorted and
    measured, for which the host waits. With `fixed`, as under torch.compile, it cannot: the counts
    must hold, and the device asserts that they do.
    """

    def __init__(
        self, edge_index: Tensor, sizes: tuple[int, int], hops: Hops | None, fixed: bool
    ) -> None:
        self.edge_index, self.sizes, self._hops, self._fixed = edge_index, sizes, hops, fixed
        self.memo: dict[Hashable, tuple[Tensor, ...]] = {}  # for what layers have in common
        self._checked = False
        self._sorted: tuple[Tensor, Tensor] | None = None

    def cut(self, rows: int) -> Cut:
        """The edges into at least so many rows."""
        if rows == 0:
            return Cut(0, 0, self.edge_index[:, :0])
        if not self._checked:
            self._hops, self._checked = self._hops if self._is_by_hop() else None, True
        if self._hops is None:
            return self._measured(rows)
        edges, sources, targets = self._hops
        level = next(number for number, end in enumerate(targets) if end >= rows)
        hop = min(level, len(edges) - 1)
        count = edges[hop]
        return Cut(targets[level], sources[hop + 1] if count else 0, self.edge_index[:, :count])

    def _is_by_hop(self) -> bool:
        edge_index = self.edge_index
        if self._hops is None:
            return False
        if not edge_index.size(1):
            return True
        if not self._fixed and edge_index.is_cuda and is_as_sampled(edge_index):
            return True
        on_host = edge_index.is_cpu and not self._fixed  # where NumPy is several times as quick
        sources, targets = edge_index.numpy() if on_host else edge_index
        ends, source_ends, target_ends = self._hops
        holds = [(targets[1:] >= targets[:-1]).all()]
        for hop, (begin, end) in enumerate(zip([0, *ends], ends, strict=False)):
            if begin < end:
                holds.append(targets[begin] >= (target_ends[hop - 1] if hop else 0))
                holds.append(targets[end - 1] < target_ends[hop])
                holds.append(sources[begin:end].max() < source_ends[hop + 1])
        if not self._fixed:
            return all(holds) if on_host else bool(torch.stack(holds).all())
        torch._assert_async(
            torch.stack(holds).all(),
            "edge_index is no longer in the order of the batch's hops, which a compiled or "
            "captured trim needs: delete batch.num_sampled_edges, and it runs whole",
        )
        return True

    def _measured(self, rows: int) -> Cut:
        if self._sorted is None:
            order = self.edge_index[1].argsort(stable=True)
            self._sorted = self.edge_index[:, order], order
            if len(order):
                least, most = self.edge_index.aminmax(dim=1)
                lowest, source, target = torch.cat([least.min()[None], most]).tolist()
                if lowest < 0 or source >= self.sizes[0] or target >= self.sizes[1]:
                    raise IndexError(
                        f"a layer is given {self.sizes[0]} sources and {self.sizes[1]} targets, "
                        f"but its edge_index has sources up to {source}, targets up to {target} "
                        f"and ids down to {lowest}: give it a row for each node of its edges"
                    )
        edge_index, order = self._sorted
        count = int((edge_index[1] < rows).sum())
        sources = int(edge_index[0, :count].max()) + 1 if count else 0
        return Cut(rows, sources, edge_index[:, :count], order[:count])
