"""Plans sums of linear maps, and the activation and dropout after them, into a single tensor."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gpusample.nn.operators.activation import ActivationOptions, activate, dropout_scale, has_kernel
from gpusample.nn.operators.buffers import SMALLEST
from gpusample.nn.operators.linear import sum_of_linear
from gpusample.nn.operators.sums import FLOATS
from gpusample.nn.tracing.fusion.messages import (
    Messages,
    mapped_sums,
    match_sum,
    plan_scatter,
    sums,
)
from gpusample.nn.tracing.nodes import Edges, Linear, Node, Scatter, Step, read_step
from gpusample.nn.tracing.planner import Planner, cut_step, join_steps
from gpusample.nn.tracing.rows import Rows

_BETWEEN = 2**-20  # puts a new node's number just above that of its input
_narrowed = itertools.count()


@dataclass
class _Terms:
    """A sum of linear maps, of biases, and of other nodes."""

    maps: list[Linear] = field(default_factory=list)
    biases: list[Tensor] = field(default_factory=list)
    others: list[Node] = field(default_factory=list)

    def add(self, node: Any, root: Node, planner: Planner) -> None:
        is_part = node is root or (
            node.sample.dtype == root.sample.dtype and planner.may_absorb(node, root)
        )
        if is_part and type(node) is Linear:
            self.maps.append(node)
            self.biases += [] if node.bias is None else [node.bias]
        elif is_part and node.kind == "add" and _is_plain_sum(node):
            self.biases += node.tensors
            for part in node.inputs:
                self.add(part, root, planner)
        elif is_part and _is_stacked_sum(node, planner):
            for part in node.inputs[0].inputs:
                self.add(part, root, planner)
        else:
            self.others.append(node)


def _is_plain_sum(node: Any) -> bool:
    """Return whether a node adds two matrices of one shape, or a bias to a matrix."""
    shapes = [part.shape[1:] for part in node.inputs] + [own.shape for own in node.tensors]
    is_matrix = node.ndim == 2 and node.axis == 0 and node.sample.dtype in FLOATS
    if any(bias.dtype != node.sample.dtype for bias in node.tensors):
        return False
    return is_matrix and len(shapes) == 2 and all(own == node.shape[1:] for own in shapes)


def _is_stacked_sum(node: Node, planner: Planner) -> bool:
    """Return whether a node sums several matrices that are stacked only for that."""
    if node.kind != "stacked_sum" or node.ndim != 2 or node.axis:
        return False
    stack = node.inputs[0]
    is_alike = all(part.sample.dtype == node.sample.dtype for part in stack.inputs)
    return is_alike and len(stack.inputs) > 1 and planner.may_absorb(stack, node)


def plan_affine(node: Node, rows: Rows, planner: Planner) -> Step | None:
    """Plan a sum of linear maps as matrix products into one result."""
    if node.kind == "stacked_sum" and not _is_stacked_sum(node, planner):
        return None
    if (node.kind == "add" and not _is_plain_sum(node)) or node.sample.dtype not in FLOATS:
        return None
    terms = _Terms()
    terms.add(node, node, planner)
    by_input: dict[float, list[Linear]] = {}
    for linear in terms.maps:
        by_input.setdefault(linear.inputs[0].number, []).append(linear)
    products: list[tuple[Step, list[list[Tensor]]]] = []  # the weights of each block of columns
    others = [_own_or_read(other, node, rows, planner) for other in terms.others]
    has_fresh_first = bool(others) and _is_fresh(terms.others[0], node, planner)
    for number in sorted(by_input, reverse=True):  # a sum comes before the node that it reads
        if (maps := by_input.pop(number, None)) is not None:
            _add_product(maps, by_input, rows, planner, products, others)
    planner.charge(node, rows.count, rows.count * node.width * len(others))
    if not (products or has_fresh_first) and type(node) is not Linear and not terms.maps:
        return join_steps(others, functools.partial(_added, terms.biases), rows)
    products.sort(key=lambda product: product[0].rows.count != rows.count)
    weights, biases = [blocks for _, blocks in products], terms.biases
    dtype, buffers = node.sample.dtype, planner.buffers
    starts_fresh = bool(products) or has_fresh_first or not terms.others

    def function(*tensors: Tensor) -> Tensor:
        addends = [*tensors[len(weights) :]]
        if weights:
            pairs = zip(tensors, map(_side_by_side, weights), strict=False)
            out = sum_of_linear([*pairs], _total(biases) if biases else None, dtype, buffers)
        else:
            out, addends = addends[0].to(dtype), addends[1:] + biases
        is_own = starts_fresh
        for addend in addends:
            out = out.add_(addend) if is_own and out._base is None else out + addend
            is_own = True
        return out

    return join_steps([step for step, _ in products] + others, function, rows)


def _added(biases: list[Tensor], *tensors: Tensor) -> Tensor:
    return _total([*tensors, *biases])


def _total(tensors: Sequence[Tensor]) -> Tensor:
    return functools.reduce(torch.add, tensors)


def _side_by_side(blocks: list[list[Tensor]]) -> Tensor:
    return _total(blocks[0]) if len(blocks) == 1 else torch.cat([*map(_total, blocks)], 1)


def _add_product(
    maps: list[Linear],
    waiting: dict[float, list[Linear]],
    rows: Rows,
    planner: Planner,
    products: list[tuple[Step, list[list[Tensor]]]],
    others: list[Step],
) -> None:
    """Plan the linear maps of one input. If that is a sum, a `waiting` map may join it."""
    linear, blocks = maps[0], [[own.weight for own in maps]]
    x: Any = linear.inputs[0]
    messages = match_sum(x, planner) if planner.may_absorb(x, linear) else None
    if messages is None:
        planner.charge(linear, rows.count)
        products.append((read_step(x, rows), blocks))
        return
    is_simple = messages.linear is None and messages.source.ndim == 2 and messages.heads == 1
    is_simple = is_simple and messages.source.sample.dtype == x.sample.dtype
    if is_simple and planner.narrows_first and linear.width < x.width:
        if linear.narrowed is None:
            linear.narrowed = Linear(linear.site, messages.source, linear.weight, None)
            linear.narrowed.number = messages.source.number + _BETWEEN * (
                1 + next(_narrowed) % 2**18
            )
            planner.pinned.add(linear.narrowed.number)
        narrow = Messages(linear.narrowed, messages.index, linear.narrowed, messages.factors)
        others.append(planner.by_edges(x, rows, lambda edges: sums(x, narrow, edges, planner)))
        return

    # The rows of the last hop have no edges, so their sums are zeros that need no product.
    own_rows, runs = rows, x.index.runs
    root = waiting.get(messages.source.number)
    if runs and rows.is_prefix and root and root[0].inputs[0].kind != "scatter":
        reach = functools.reduce(max, (run.high for run in runs))
        own_rows = Rows.between(0, reach) if 0 < reach < rows.count else rows
    beside = is_simple and root is not None and own_rows is rows and rows.is_prefix
    beside = beside and not planner.narrows_first
    if beside:
        blocks.append([own.weight for own in waiting.pop(messages.source.number)])
        planner.charge(root[0], rows.count)  # type: ignore[index]

    def build(edges: Edges) -> Step:
        if beside:
            return sums(x, messages, edges, planner, beside=True)
        return mapped_sums(x, messages, edges, planner)

    planner.charge(linear, own_rows.count)
    products.append((cut_step(planner.by_edges(x, own_rows, build), own_rows), blocks))


def _is_fresh(node: Any, reader: Node, planner: Planner) -> bool:
    """Return whether a node's step gives new memory, which its backward pass does not read."""
    if not planner.may_absorb(node, reader) or node.ndim != 2 or node.sample.dtype not in FLOATS:
        return False
    if node.kind in ("add", "stacked_sum"):
        return _is_plain_sum(node) if node.kind == "add" else _is_stacked_sum(node, planner)
    if node.kind == "attention":
        return planner.is_last or not node.is_random  # or else its rows have to be kept
    return type(node) is Linear or match_sum(node, planner) is not None


def _own_or_read(node: Node, reader: Node, rows: Rows, planner: Planner) -> Step:
    """Return the step of a node itself if it is fresh, and else one that reads its rows."""
    if _is_fresh(node, reader, planner) and (rows.is_ordered or node.takes_any_order):
        own: Any = plan_scatter if isinstance(node, Scatter) else plan_affine
        return cut_step(own(node, rows, planner) or node.plan(rows, planner), rows)
    return read_step(node, rows)


def plan_activation(node: Any, rows: Rows, planner: Planner) -> Step | None:
    """Plan a ReLU, a dropout or both as one pass, in place if nothing else has its input."""
    if not (rows.count and has_kernel(node.sample)):
        return None
    parts, x = [node], node.inputs[0]
    if {node.kind, x.kind} == {"relu", "dropout"} and planner.may_absorb(x, node):
        parts, x = [node, x], x.inputs[0]
    relu = any(part.kind == "relu" for part in parts)
    rate = next((part.detail for part in parts if part.kind == "dropout"), 0.0)
    if not rate and rows.count * node.width * node.sample.itemsize < SMALLEST:
        return None
    node.is_random = bool(rate)
    planner.charge(node, rows.count)
    gate = planner.take_gate(node) if relu else None
    if gate is not None:
        gate.scale = dropout_scale(rate)
    in_place = _is_fresh(x, node, planner) and (rows.is_ordered or x.takes_any_order)
    options = ActivationOptions(in_place, gate is not None, planner.buffers)
    function = functools.partial(activate, relu=relu, rate=rate, options=options)
    return join_steps([_own_or_read(x, node, rows, planner)], function, rows)
