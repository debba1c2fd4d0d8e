"""Nodes, which stand for the tensors that a forward pass has asked for.

A node can compute some of its rows without the others, and says which rows of older nodes that
takes. The rows lie along `axis`, which need not be the first dimension.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from gpusample.backends.layers import summing_dtype
from gpusample.nn.operators.extremes import first_extreme
from gpusample.nn.tracing.indexes import Index
from gpusample.nn.tracing.lines import Line
from gpusample.nn.tracing.rows import Rows
from gpusample.nn.tracing.tensors import Modes

Compute = Callable[..., Tensor]
_numbers = itertools.count()


class Untraceable(Exception):
    """The forward pass does something that nodes cannot stand in for."""


class Site(NamedTuple):
    """Where, and under which modes, the model made a call."""

    line: Line
    modes: Modes
    region: Any = None  # the call of torch.utils.checkpoint that it is inside
    layer: Any = None  # the tracer's record of the message-passing layer that it is inside


class Step(NamedTuple):
    """How to compute some rows. `compute` takes the needed rows, and must hold no node."""

    compute: Compute
    needs: Sequence[tuple["Node", Rows]]
    rows: Rows  # at least those that were asked for


class Edges(NamedTuple):
    """The positions of an index that point into some rows."""

    rows: Rows
    positions: Rows
    targets: Callable[[], Tensor]  # for each position, the place of its row among `rows`
    is_sorted: bool  # the targets ascend
    offsets: Tensor | None = None  # where each row's positions begin, if that is known


class Planning(Protocol):
    """What a node asks of the planner."""

    def by_edges(self, node: "Scatter", rows: Rows, build: Callable[[Edges], Step]) -> Step:
        """Return the step that `build` makes from the edges into some rows of a scatter."""

    def picked(self, index: Index, positions: Rows, source: "Node") -> tuple[Rows, Tensor]:
        """Return the rows of `source` that some positions of an index name, and their places."""

    def kept(self, node: "Mixed", rows: Rows) -> Rows:
        """Return the rows from which a norm or a global attention takes its statistics."""

    def charge(self, node: "Node", count: int, work: int | None = None) -> None:
        """Count so many rows of a node as computed. The work is the node's own by default."""


class Node:
    """A tensor of which `tensor` holds the rows `have` so far.

    Its `sample` has no rows, and otherwise the tensor's shape, dtype and device.
    """

    kind = ""  # the operation, for those that can be fused
    tensor: Tensor | None = None
    have = Rows()
    whole = False  # `tensor` has all rows
    is_view = False  # it may share the memory of its first input
    may_copy = False  # it is a view only for some strides of that input, which are not known
    is_shared = False  # a handle has given its memory to the model, which may write into it
    is_random = False  # a row would differ if it were computed again
    takes_any_order = False  # its plan accepts rows that are not ordered
    origin: Any = None  # what its rows stand for, which trim/origins.py follows

    def __init__(
        self, site: Site, inputs: Sequence["Node"], sample: Tensor, axis: int, rows: int
    ) -> None:
        self.site, self.inputs, self.sample, self.axis, self.rows = site, inputs, sample, axis, rows
        self.number: float = next(_numbers)  # above those of its inputs
        sizes = [*sample.shape]
        sizes[axis] = 1
        self.width = math.prod(sizes)
        self.row_work = self.width  # in multiplications and additions
        sizes[axis] = rows
        self.shape, self.ndim = torch.Size(sizes), len(sizes)

    @property
    def plain_work(self) -> int:
        """The work that the model itself would do here."""
        return self.rows * self.row_work

    def plan(self, rows: Rows, planner: Planning) -> Step:
        raise NotImplementedError

    def constants(self) -> Iterable[Tensor]:
        """Return what it will read besides its inputs."""
        return ()

    def keep(self, tensor: Tensor, rows: Rows) -> None:
        """Take newly computed rows, which include those that it has."""
        self.tensor, self.have = tensor, rows
        self.whole = bool(rows.is_ordered and rows.count == self.rows)

    def forget(self) -> None:
        self.tensor, self.have, self.whole = None, Rows(), False

    def read(self, rows: Rows) -> Tensor:
        """Return some of the rows that it has."""
        assert self.tensor is not None
        part = (
            self.tensor
            if rows is self.have
            else rows.within(self.have).take(self.tensor, self.axis)
        )
        return part if part.device == self.sample.device else part.to(self.sample.device)


class Constant(Node):
    """A tensor that exists already. Its rows are moved to `device` when they are read."""

    def __init__(self, site: Site, tensor: Tensor, axis: int, device: torch.device | None) -> None:
        sample = tensor.narrow(axis, 0, 0)
        super().__init__(site, (), sample.to(device) if device else sample, axis, tensor.size(axis))
        self.row_work = 0
        self.keep(tensor, Rows.between(0, self.rows))


class Fill(Node):
    """A tensor whose elements are all `value`. Any of its dimensions can serve as its rows."""

    takes_any_order = True

    def __init__(
        self, site: Site, like: Tensor, shape: Sequence[int], axis: int, value: Any
    ) -> None:
        sample = like.new_empty(resized(shape, axis, 0))
        super().__init__(site, (), sample, axis, shape[axis])
        self.value, self.row_work = value, 0

    def plan(self, rows: Rows, planner: Planning) -> Step:
        planner.charge(self, rows.count)
        shape = resized(self.shape, self.axis, rows.count)
        return Step(functools.partial(self.sample.new_full, shape, self.value), (), rows)


class Field(Node):
    """An attribute of the graph, whose rows `read_rows` fetches."""

    takes_any_order = True
    # If set, it returns a table and each row's place in that, so that a sum can read it in place.
    in_place: Callable[[], tuple[Tensor, Tensor | None]] | None = None

    def __init__(
        self,
        site: Site,
        sample: Tensor,
        rows: int,
        read_rows: Callable[[Rows], Tensor],
        tensors: Sequence[Tensor] = (),
    ) -> None:
        super().__init__(site, (), sample, 0, rows)
        self._read_rows, self.tensors, self.row_work = read_rows, tensors, 0

    def plan(self, rows: Rows, planner: Planning) -> Step:
        planner.charge(self, rows.count if rows.count < self.rows else 0)  # then it may be a view
        return Step(functools.partial(self._read_rows, rows), (), rows)

    def constants(self) -> Iterable[Tensor]:
        return self.tensors


class RowOp(Node):
    """A call of which each row depends on the same row of each input, and on `tensors`."""

    takes_any_order = True
    detail: Any = None  # what a fusion needs to know about its `kind`

    def __init__(
        self,
        site: Site,
        function: Compute,
        inputs: Sequence[Node],
        sample: Tensor,
        axis: int,
        tensors: Sequence[Tensor] = (),
    ) -> None:
        super().__init__(site, inputs, sample, axis, inputs[0].rows)
        self.function, self.tensors = function, tensors

    def plan(self, rows: Rows, planner: Planning) -> Step:
        planner.charge(self, rows.count)
        return Step(self.function, [(node, rows) for node in self.inputs], rows)

    def constants(self) -> Iterable[Tensor]:
        return self.tensors


class Linear(RowOp):
    """`F.linear` of a matrix."""

    kind = "linear"
    narrowed: "Linear | None" = None  # the same map before the sum that feeds it

    def __init__(self, site: Site, x: Node, weight: Tensor, bias: Tensor | None) -> None:
        function = functools.partial(F.linear, weight=weight, bias=bias)
        tensors = [weight] if bias is None else [weight, bias]
        sample, (outputs, inputs) = x.sample, weight.shape
        is_usual = inputs == x.width and not (site.modes[1] or site.modes[2])
        if is_usual and all(
            own.dtype == sample.dtype and own.device == sample.device for own in tensors
        ):
            is_learned = site.modes[0] and any(own.requires_grad for own in (sample, *tensors))
            # This is quicker than a call of the function.
            sample = sample.new_empty((0, outputs)).requires_grad_(is_learned)
        super().__init__(
            site, function, [x], function(sample) if sample is x.sample else sample, 0, tensors
        )
        self.weight, self.bias, self.row_work = weight, bias, self.width * x.width


class Mixed(RowOp):
    """A norm or a global attention: each row depends on all that the call is given.

    `again` computes it a second time, without the effects of the first.
    """

    is_random = True  # since other rows would give other statistics
    takes_any_order = False
    again: Compute | None = None

    def plan(self, rows: Rows, planner: Planning) -> Step:
        if not (rows := planner.kept(self, rows)).count:
            return Step(self.sample.detach, (), rows)
        step = super().plan(rows, planner)
        return step._replace(compute=self.again) if self.again and self.tensor is not None else step


class Whole(Node):
    """A call that takes all rows of its inputs, should anything need its result."""

    def __init__(
        self,
        site: Site,
        function: Compute,
        inputs: Sequence[Node],
        like: Tensor,
        shape: Sequence[int],
    ) -> None:
        super().__init__(site, inputs, like.new_empty((0, *shape[1:])), 0, shape[0])
        self._function, self.row_work = function, 0

    def plan(self, rows: Rows, planner: Planning) -> Step:
        needs = [(node, Rows.between(0, node.rows)) for node in self.inputs]
        return Step(self._function, needs, Rows.between(0, self.rows))


class Slice(Node):
    """Consecutive rows of a node."""

    is_view = True

    def __init__(self, site: Site, x: Node, start: int, stop: int) -> None:
        super().__init__(site, [x], x.sample, x.axis, stop - start)
        self.start, self.row_work = start, 0

    def plan(self, rows: Rows, planner: Planning) -> Step:
        return Step(_same, [(self.inputs[0], rows.shifted(self.start))], rows)


class Concat(Node):
    """The rows of several nodes, one after the other."""

    def __init__(self, site: Site, parts: Sequence[Node]) -> None:
        axis = parts[0].axis
        sample = torch.cat([part.sample for part in parts], axis)
        super().__init__(site, parts, sample, axis, sum(part.rows for part in parts))

    def plan(self, rows: Rows, planner: Planning) -> Step:
        planner.charge(self, rows.count)
        ends = [0, *itertools.accumulate(part.rows for part in self.inputs)]
        needs = [(part, rows.window(*ends[n : n + 2])) for n, part in enumerate(self.inputs)]
        axis = self.axis
        return Step(lambda *parts: torch.cat(parts, axis), needs, rows)


class Regrouped(Node):
    """A reshape that merges the rows with the dimensions beside them, or splits them up again.

    `sizes` has the three dimensions that are merged or split off, with the rows in the middle.
    """

    is_view = may_copy = True

    def __init__(
        self, site: Site, x: Node, shape: Sequence[int], axis: int, sizes: tuple[int, int, int]
    ) -> None:
        super().__init__(site, [x], x.sample.reshape(resized(shape, axis, 0)), axis, shape[axis])
        self._sizes, self._merges, self.row_work = sizes, bool(self.rows > x.rows), 0

    def plan(self, rows: Rows, planner: Planning) -> Step:
        if self._merges:
            needed = rows.folded(*self._sizes)
            rows = needed.spread(*self._sizes)
        else:
            needed = rows.spread(*self._sizes)
        planner.charge(self, rows.count)
        shape = resized(self.shape, self.axis, rows.count)
        return Step(lambda x: x.reshape(shape), [(self.inputs[0], needed)], rows)


class Gather(Node):
    """The rows of a node that an index names."""

    takes_any_order = True

    def __init__(self, site: Site, x: Node, index: Index) -> None:
        sample = x.sample if site.modes[0] else x.sample.detach()
        super().__init__(site, [x], sample, x.axis, index.length)
        self.index = index

    def plan(self, rows: Rows, planner: Planning) -> Step:
        planner.charge(self, rows.count)
        needed, places = planner.picked(self.index, rows, self.inputs[0])
        axis = self.axis
        return Step(lambda x: x.index_select(axis, places), [(self.inputs[0], needed)], rows)

    def constants(self) -> Iterable[Tensor]:
        return [self.index.vector]


class Scatter(Node):
    """For each row, a reduction of the messages that an index sends there.

    `how` is a reduction of `scatter_reduce`, "assign", or "first_amax" or "first_amin" for an
    extreme whose first winner gets all of the gradient. The result starts from `base`, or else from
    zeros, which take part in the reduction only with `includes_base`.
    """

    kind = "scatter"

    def __init__(
        self,
        site: Site,
        messages: Node,
        index: Index,
        rows: int,
        how: str,
        base: Node | None = None,
        includes_base: bool = False,
    ) -> None:
        sample = messages.sample if base is None else messages.sample + base.sample
        sample = sample if site.modes[0] else sample.detach()
        inputs = [messages] if base is None else [messages, base]
        super().__init__(site, inputs, sample, messages.axis, rows)
        self.index, self.how, self.includes_base = index, how, includes_base

    @property
    def plain_work(self) -> int:
        return (self.rows + self.index.length) * self.width

    def plan(self, rows: Rows, planner: Planning) -> Step:
        def build(edges: Edges) -> Step:
            count = edges.rows.count
            planner.charge(self, count, (count + edges.positions.count) * self.width)
            options = self.how, self.includes_base, self.axis, count, edges.targets()
            needs = zip(self.inputs, (edges.positions, edges.rows), strict=False)
            return Step(functools.partial(_scatter, *options), [*needs], edges.rows)

        return planner.by_edges(self, rows, build)

    def constants(self) -> Iterable[Tensor]:
        return [self.index.vector]


def _scatter(
    how: str,
    includes_base: bool,
    axis: int,
    rows: int,
    targets: Tensor,
    messages: Tensor,
    base: Tensor | None = None,
) -> Tensor:
    dtype, targets = messages.dtype, targets.long()
    if how.startswith("first_"):
        return first_extreme(messages.movedim(axis, 0), targets, rows, how[6:]).movedim(0, axis)
    if how in ("sum", "mean") and dtype.is_floating_point:  # 16 bits would soon stop adding
        messages = messages.to(summing_dtype(dtype))
    shape = resized(messages.shape, axis, rows)
    out = messages.new_zeros(shape) if base is None else base.to(messages.dtype, copy=True)
    if how == "assign":
        return out.index_copy_(axis, targets, messages)
    index = targets.view(resized([1] * len(shape), axis, targets.size(0))).expand_as(messages)
    if how == "sum":
        return out.scatter_add_(axis, index, messages).to(dtype)
    if how == "mean" and base is None and dtype.is_floating_point:
        # torch would keep a count for each column too.
        counts = out.new_zeros(rows).index_add_(0, targets, out.new_ones(targets.size(0)))
        counts = counts.clamp_(min=1).view(resized([1] * len(shape), axis, rows))
        return out.scatter_add_(axis, index, messages).div_(counts).to(dtype)
    return out.scatter_reduce_(axis, index, messages, how, include_self=includes_base).to(dtype)


def _same(tensor: Tensor) -> Tensor:
    return tensor


def read_step(node: Node, rows: Rows) -> Step:
    """Return the step that only reads some rows of a node."""
    return Step(_same, [(node, rows)], rows)


def base_of(node: Node) -> Node:
    """Return the node whose memory a view shares, or the node itself."""
    while node.is_view:
        node = node.inputs[0]
    return node


def resized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    """Return a shape with another size along one axis."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def ancestry(nodes: Iterable[Node], after: float = -1) -> list[Node]:
    """Return those of some nodes and of all that they read which are not whole, oldest first.

    Nodes whose number is not above `after` are left out.
    """
    seen: dict[float, Node] = {}
    stack = list(nodes)
    while stack:
        node = stack.pop()
        if not node.whole and node.number not in seen and node.number > after:
            seen[node.number] = node
            stack += node.inputs
    return [seen[number] for number in sorted(seen)]
