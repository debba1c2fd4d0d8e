"""Computes all rows of some nodes, a block at a time, within a limit on memory.

A node is stored whole if a later layer gathers its rows. All else lives only as long as its block.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gpusample.nn.inference.memory import Memory
from gpusample.nn.inference.planner import BlockPlanner, Hub, TooLarge, Unstored, by_target
from gpusample.nn.tracing.evaluate import plan_steps, run_steps
from gpusample.nn.tracing.nodes import Node, Scatter, ancestry, resized
from gpusample.nn.tracing.rows import Rows

_FIRST_BLOCK = 4096  # rows; later blocks follow what the last one took
_MERGES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "mean": torch.add,
    "prod": torch.mul,
    "amax": torch.maximum,
    "amin": torch.minimum,
    "assign": lambda old, new: new,
}


class Evaluator:
    """One evaluation. `held` has the nodes that may be asked for, now or later."""

    def __init__(
        self, held: Sequence[Node], memory: Memory, advance: Callable[[float], object]
    ) -> None:
        self._memory, self._advance = memory, advance
        self._limit = memory.work // 2  # the other half is for the temporaries of a step
        self._planner = BlockPlanner(held, self._limit)
        self._in_pieces: list[Node] = []

    def store(self, node: Node, copies: int = 1) -> None:
        """Compute a node whole, in a place that has room for so many copies of it."""
        stack = [self._fill(node, copies)]  # not a recursion, since a model may be very deep
        while stack:
            needed = next(stack[-1], None)
            if needed is None:
                stack.pop()
            else:
                stack.append(self._fill(needed, 1))
            del needed

    def view(self, node: Node) -> None:
        """Make a node a view of its whole input, wherever that lies."""
        everything = Rows.between(0, node.rows)
        compute, [(source, rows)], _ = node.plan(everything, _Unlimited())  # type: ignore[arg-type]
        assert source.tensor is not None
        node.keep(compute(rows.take(source.tensor, source.axis)), everything)

    def _fill(self, node: Node, copies: int) -> Iterator[Node]:
        """Compute a node's blocks. Yields each other node that has to be stored before."""
        out, start, count, work = None, 0, _FIRST_BLOCK, 0
        while not node.whole and (out is None or start < node.rows):
            rows = Rows.between(start, min(start + count, node.rows))
            try:
                block = self._block(node, rows) if rows.count > 1 else self._single(node, rows)
            except Unstored as signal:
                needed = [signal.node]
            except TooLarge:
                count = min(rows.count // 2, rows.count * self._limit // self._planner.bytes) or 1
                continue
            else:
                if out is None:
                    out = self._memory.empty(node.shape, block.dtype, copies)
                    work = sum(own.plain_work for own in ancestry([node]))
                out.narrow(node.axis, start, rows.count).copy_(block)
                del block
                self._advance(work * rows.count / max(node.rows, 1))
                growth = min(0.8 * self._limit / max(self._planner.bytes, 1), 8)
                start, count = start + rows.count, max(int(rows.count * growth), 2)
                continue
            yield needed.pop()
        if out is not None:
            node.keep(out, Rows.between(0, node.rows))
            node.inputs = node.inputs if node.is_view else ()

    def _block(
        self, node: Node, rows: Rows, is_hub: bool = False, piece: slice | None = None
    ) -> Tensor:
        """Return some rows of a node, and keep nothing of what that took."""
        while True:
            self._planner.begin(node, is_hub, piece)
            try:
                steps = plan_steps([(node, rows)], self._planner)
                break
            except Hub as signal:
                scatter, needed = signal.node, signal.rows
            self._reduce_in_pieces(scatter, needed)
        run_steps(steps, {node.number})
        block = node.read(rows)
        if steps:
            node.forget()
        return block

    def _single(self, node: Node, rows: Rows) -> Tensor:
        """Return one row, whose edges go in pieces if they are too many for a block."""
        try:
            return self._block(node, rows)
        except TooLarge:
            pass
        try:
            return self._block(node, rows, is_hub=True)
        except TooLarge:
            raise self._memory.too_little() from None
        finally:
            while self._in_pieces:
                self._in_pieces.pop().forget()

    def _reduce_in_pieces(self, node: Scatter, rows: Rows) -> None:
        """Give a scatter some rows, which it keeps until the hub is done."""
        rows = rows if rows.is_ordered else rows.ordered()
        numbers = rows.ids(torch.device("cpu")).tolist()
        node.keep(
            torch.cat([node.sample, *(self._reduced(node, row) for row in numbers)], node.axis),
            rows,
        )
        node.whole = False  # it is not stored for good
        self._in_pieces.append(node)

    def _reduced(self, node: Scatter, row: int) -> Tensor:
        how, rows = node.how.removeprefix("first_"), Rows.between(row, row + 1)
        degree = int(by_target(node)[1][row : row + 2].diff())
        part = Scatter(node.site, node.inputs[0], node.index, node.rows, how)
        total: Any = None
        start, count = 0, degree
        while start < degree:
            count = min(count, degree - start)
            try:
                piece = self._block(part, rows, True, slice(start, start + count))
            except TooLarge:
                if count == 1:
                    raise
                count = min(count // 2, count * self._limit // self._planner.bytes) or 1
                continue
            piece = piece.double() if piece.is_floating_point() else piece
            piece = piece * count if how == "mean" else piece
            total, start = piece if total is None else _MERGES[how](total, piece), start + count
        if len(node.inputs) > 1 and (node.includes_base or not degree):
            base = self._block(node.inputs[1], rows, is_hub=True)
            total, degree = base if total is None else _MERGES[how](base, total), degree + 1
        if total is None:
            return node.sample.new_zeros(resized(node.shape, node.axis, 1))
        return (total / degree if how == "mean" else total).to(node.sample.dtype)


class _Unlimited:
    """A planner for a view, which takes no memory."""

    def charge(self, node: Node, count: int, work: int | None = None) -> None:
        pass
