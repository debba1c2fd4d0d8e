"""Plans one block of rows of the whole graph. A block's edges are a slice of the CSR."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpusample.nn.operators.buffers import Buffers
from gpusample.nn.operators.sums import group_edges
from gpusample.nn.tracing.indexes import Index
from gpusample.nn.tracing.nodes import (
    Edges,
    Field,
    Gather,
    Linear,
    Mixed,
    Node,
    Scatter,
    Step,
    ancestry,
)
from gpusample.nn.tracing.planner import Planner
from gpusample.nn.tracing.rows import Rows
from gpusample.nn.tracing.tensors import once

_GROUPING = "grouping"
_ID_BYTES = 48  # for each edge of a block: its ends, its position and its weight


class Unstored(Exception):
    """A block needs arbitrary rows of a node, so all of them have to be computed first."""

    def __init__(self, node: Node) -> None:
        self.node = node


class TooLarge(Exception):
    """A block would take more memory than it may."""


class Hub(Exception):
    """A single row is too large for a block, and needs these rows of a scatter."""

    def __init__(self, node: Scatter, rows: Rows) -> None:
        self.node, self.rows = node, rows


class BlockPlanner(Planner):
    """Plans the blocks of all nodes that some others need. `limit` is in bytes for each block."""

    narrows_first = True

    def __init__(self, kept_nodes: Sequence[Node], limit: int) -> None:
        super().__init__(kept_nodes, Buffers())
        self._shared = _shared_nodes(kept_nodes)
        self.pinned |= self._shared
        self._limit = limit
        self.begin(None)

    def begin(self, root: Node | None, is_hub: bool = False, piece: slice | None = None) -> None:
        """Start on a block of a node. With `piece`, it is a scatter of only those edges."""
        self._root, self._is_hub, self._piece = root, is_hub, piece
        self._found: list[tuple[Index, int, Edges]] = []
        self.bytes = 0

    def begin_step(self, node: Node) -> None:
        is_once = node.number in self._shared or node.is_random
        if is_once and node is not self._root:
            raise Unstored(node)

    def charge(self, node: Node, count: int, work: int | None = None) -> None:
        self._use(count * node.width * max(node.sample.itemsize, 4))

    def _use(self, size: int) -> None:
        self.bytes += size
        if self.bytes > self._limit:
            raise TooLarge

    def kept(self, node: Mixed, rows: Rows) -> Rows:
        raise AssertionError("a node that mixes rows is never put off for inference")

    def maps_last(
        self, linear: Linear, heads: int, rows: int, index: Index, positions: Rows
    ) -> bool:
        return linear.inputs[0].width * heads < linear.width and self.is_gathered_once(linear)

    def by_edges(self, node: Scatter, rows: Rows, build: Callable[[Edges], Step]) -> Step:
        if self._is_hub and not (node is self._root and self._piece):
            raise Hub(node, rows)
        for index, total, edges in self._found:
            if index is node.index and total == node.rows and edges.rows.equals(rows):
                return build(edges)
        self._found.append((node.index, node.rows, self._edges(node, rows)))
        return build(self._found[-1][2])

    def _edges(self, node: Scatter, rows: Rows) -> Edges:
        (order, offsets), device = by_target(node), node.sample.device
        if (span := rows.span) is None:
            ids = rows.ids(offsets.device)
            degrees = offsets[ids + 1] - offsets[ids]
            own = pad(degrees.cumsum(0), (1, 0))
            self._use(_ID_BYTES * int(own[-1]))
            places = (offsets[ids] - own[:-1]).repeat_interleave(degrees)
            places = (places + torch.arange(len(places), device=places.device)).to(
                node.index.vector.device
            )
            positions = Rows(listed=places if order is None else order[places], is_ordered=False)
        else:
            own = offsets[span[0] : span[1] + 1]
            start, stop = int(own[0]), int(own[-1])
            if self._piece:
                start, stop = start + self._piece.start, start + self._piece.stop
            self._use(_ID_BYTES * (stop - start))
            own, positions = own.clamp(start, stop) - start, Rows.between(start, stop)
            if order is not None:
                positions = Rows(listed=order[start:stop], is_ordered=False)
        own, count = own.to(device), positions.count
        targets = once(lambda: torch.repeat_interleave(own.diff(), output_size=count))
        return Edges(rows, positions, targets, True, own)

    def picked(self, index: Index, positions: Rows, source: Node) -> tuple[Rows, Tensor]:
        for own, total, edges in self._found:
            if own is index and total <= source.rows and edges.positions.equals(positions):
                return edges.rows, edges.targets()
        if not (source.whole or isinstance(source, Field)):
            raise Unstored(source)
        index.check_range(source.rows)
        table = source.tensor if source.whole else next(iter(source.constants()), None)
        device, values = source.sample.device, positions.take(index.vector)
        if table is not None and table.device == device and table.is_contiguous():
            return Rows.between(0, source.rows), values.to(device)
        ids, places = values.unique(return_inverse=True)
        self._use(2 * len(ids) * source.width * source.sample.itemsize)
        return Rows(listed=ids.long()), places.to(device)


def by_target(node: Scatter) -> tuple[Tensor | None, Tensor]:
    """Return the order of a scatter's edges by row, or None if they have it, and the offsets."""
    index = node.index
    if (_GROUPING, node.rows) not in index.memo:
        index.check_range(node.rows)
        is_sorted = bool((index.vector[1:] >= index.vector[:-1]).all())
        note_grouping(index, *group_edges(index.vector, node.rows, is_sorted))
    return index.memo[_GROUPING, node.rows]


def note_grouping(index: Index, order: Tensor | None, offsets: Tensor) -> None:
    """Record the order of an index's edges by row and the rows' offsets, for `by_target`."""
    index.memo[_GROUPING, len(offsets) - 1] = order, offsets.cpu()


def _shared_nodes(roots: Sequence[Node]) -> set[float]:
    """Return the nodes that come after an aggregation and feed several stored ones.

    Storing them too keeps a residual stream from being aggregated again for each later layer.
    """
    nodes = ancestry(roots)
    targets = {id(node.index) for node in nodes if type(node) is Scatter}
    stored = {node.number for node in roots}
    stored |= {
        n.inputs[0].number for n in nodes if type(n) is Gather and id(n.index) not in targets
    }
    costly: set[float] = set()
    for node in nodes:
        reads = (own.number for own in node.inputs if own.number not in stored)
        if type(node) is Scatter or not costly.isdisjoint(reads):
            costly.add(node.number)
    shared = {node.number for node in roots if node.number in costly}
    owners: dict[float, set[float]] = defaultdict(set)
    for node in reversed(nodes):
        own = owners.pop(node.number, set())
        if node.number in costly and len(own | ({node.number} & stored)) > 1:
            shared.add(node.number)
        for source in node.inputs:
            owners[source.number] |= (
                {node.number} if node.number in stored or node.number in shared else own
            )
    return shared
