"""Plans several nodes as one step, wherever that spares a tensor or a pass over memory.

Nodes mirror the model's own calls, so a pattern is found whoever wrote the layer. A fusion that
does not apply returns None, and the node then plans itself.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gpusample.nn.operators.activation import ActivationOptions, activate, dropout_scale, has_kernel
from gpusample.nn.operators.buffers import SMALLEST
from gpusample.nn.operators.extremes import extreme_rows
from gpusample.nn.operators.linear import sum_of_linear
from gpusample.nn.operators.sums import FLOATS, SumOptions, edge_dots, sum_rows
from gpusample.nn.tracing.indexes import Index
from gpusample.nn.tracing.nodes import (
    Edges,
    Field,
    Gather,
    Linear,
    Node,
    Scatter,
    Step,
    reading,
    resized,
)
from gpusample.nn.tracing.planner import Planner
from gpusample.nn.tracing.rows import Rows

_LINEAR_SUMS = ("sum", "mean")
_BETWEEN = 2**-20  # puts a new node's number just above that of its input
_narrowed = itertools.count()


def plan(node: Node, rows: Rows, planner: Planner) -> Step:
    """Return the step that computes at least some rows of a node."""
    fusion = _FUSIONS.get(node.kind)
    return (fusion and fusion(node, rows, planner)) or node.plan(rows, planner)


@dataclass
class _Messages:
    """Rows of `source` picked by `index`, then perhaps a linear map, times some factors."""

    source: Node
    index: Index
    linear: Linear | None = None
    factors: list[tuple[Any, bool]] = field(default_factory=list)  # and whether each divides
    heads: int = 1


def _without_reshapes(node: Node, reader: Node, planner: Planner) -> Node:
    while node.kind == "reshape" and planner.may_bypass(node, reader):
        node = node.inputs[0]
    return node


def _messages(node: Any, reader: Node, planner: Planner) -> _Messages | None:
    """Match a gather, an optional linear map, and factors for each edge or each edge and head."""
    if node.axis or node.sample.dtype not in FLOATS:
        return None
    factors, heads, linear = [], 1, None
    while planner.may_bypass(node := _without_reshapes(node, reader, planner), reader):
        if type(node) is Gather:
            is_float = node.sample.dtype in FLOATS and not node.axis
            return _Messages(node.inputs[0], node.index, linear, factors, heads) if is_float else None
        if linear is not None:
            return None
        if type(node) is Linear:
            linear, node = node, node.inputs[0]
        elif node.kind in ("mul", "div") and (split := _split_factor(node)):
            divides, (node, factor, own_heads) = node.kind == "div", split
            if own_heads != heads and 1 not in (own_heads, heads):
                return None
            factors.append((factor, divides))
            heads = max(heads, own_heads)
        else:
            return None
    return None


def _split_factor(node: Any) -> tuple[Node, Any, int] | None:
    """Return a product's wide operand, its other one, and the number of heads which that has."""
    operands = [node.inputs[part] if type(part) is int else part[0] for part in node.detail]
    for wide, factor in (operands, operands[::-1])[: 2 if node.kind == "mul" else 1]:
        if not (isinstance(wide, Node) and wide.shape[1:] == node.shape[1:] and wide.axis == 0):
            continue
        if not isinstance(factor, Node):
            return (wide, factor, 1) if not isinstance(factor, Tensor) or not factor.dim() else None
        sizes = [*factor.shape[1:]]
        while sizes and sizes[-1] == 1:
            sizes.pop()
        if factor.width < node.width and sizes == [*node.shape[1 : len(sizes) + 1]]:
            return wide, factor, factor.width
    return None


def _joined(steps: Sequence[Step], function: Callable[..., Tensor], rows: Rows) -> Step:
    """Return a step that gives the results of some others to a function."""
    parts = [(step.compute, len(step.needs)) for step in steps]

    def compute(*tensors: Tensor) -> Tensor:
        given = iter(tensors)
        return function(*[own(*itertools.islice(given, count)) for own, count in parts])

    return Step(compute, [need for step in steps for need in step.needs], rows)


def _exactly(step: Step, rows: Rows, axis: int = 0) -> Step:
    """Return a step that gives only the rows that were asked for."""
    if step.rows.count == rows.count:
        return step
    return _joined([step], functools.partial(rows.within(step.rows).take, axis=axis), rows)


def _as_matrix(tensor: Tensor) -> Tensor:
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(tensor.size(0), math.prod(tensor.shape[1:]))


def _weights(messages: _Messages, edges: Edges, like: Tensor) -> Step:
    """Return the step that multiplies the factors of some edges. It gives None without factors."""
    nodes = [factor for factor, _ in messages.factors if isinstance(factor, Node)]
    factors = [(None if isinstance(own, Node) else own, divides) for own, divides in messages.factors]
    count = edges.positions.count

    def compute(*tensors: Tensor) -> Any:
        given, product = iter(tensors), None
        for constant, divides in factors:
            factor = _as_matrix(next(given)) if constant is None else constant
            if product is None and constant is None and not divides and factor.is_floating_point():
                product = factor
            else:
                product = like.new_ones((count, 1)) if product is None else product
                product = product / factor if divides else product * factor
        return product

    return Step(compute, [(node, edges.positions) for node in nodes], edges.positions)


def _sources(
    messages: _Messages, edges: Edges, planner: Planner, beside: bool = False
) -> tuple[Tensor, list[tuple[Node, Rows]], Any]:
    """Return the place of each edge's source, the rows to read, and a field's `in_place` if any.

    With `beside`, the rows to read begin with the targets' own.
    """
    source, index = messages.source, messages.index
    if isinstance(source, Field) and source.tensor is None and source.in_place:
        return planner.values(index, edges.positions, source), [], source.in_place
    needed, sources = planner.picked(index, edges.positions, source)
    if beside:
        is_prefix, needed = needed.is_prefix, needed.union(edges.rows)
        if not is_prefix:
            sources = needed.locate(planner.values(index, edges.positions, source))
    return sources, [(source, needed)], None


def _sums(
    node: Scatter,
    messages: _Messages,
    edges: Edges,
    planner: Planner,
    shared: bool = False,
    beside: bool = False,
) -> Step:
    """Return the step that sums the messages of some edges as a matrix, before their linear map."""
    source, count, mean = messages.source, edges.rows.count, node.how == "mean"
    width = source.width * (messages.heads if shared else 1)
    planner.charge(node, count, (count + edges.positions.count) * width)
    targets = edges.targets() if edges.offsets is None or torch.is_grad_enabled() else None
    options = SumOptions(edges.is_sorted, shared, beside, None, edges.offsets, None, planner.buffers)
    weights, gate = _weights(messages, edges, node.sample), None
    sources, needs, in_place = _sources(messages, edges, planner, beside)
    dtype = source.sample.dtype if messages.linear else node.sample.dtype
    is_learned = any(getattr(getattr(f, "sample", f), "requires_grad", 0) for f, _ in messages.factors)
    if source.ndim == 2 and source.sample.dtype == dtype and not (is_learned or shared or in_place):
        gate = planner.offer_gate(source) if source.site.region is node.site.region else None

    converts = dtype == torch.float64  # the kernels add all other rows in float32 by themselves

    def compute(*tensors: Tensor) -> Tensor:
        if in_place:
            x, ids = in_place()
            own = options._replace(ids=ids)
        else:
            x, tensors = tensors[0].to(dtype) if converts else tensors[0], tensors[1:]
            own = options if gate is None else options._replace(gate_scale=gate.scale)
        ends = sources, sources if targets is None else targets
        return sum_rows(_as_matrix(x), *ends, count, weights.compute(*tensors), mean, own).to(dtype)

    return Step(compute, [*needs, *weights.needs], edges.rows)


def _with_map(node: Scatter, messages: _Messages, edges: Edges, planner: Planner) -> _Messages:
    """Return the messages, with the linear map that made their source if it should come last."""
    linear = _without_reshapes(messages.source, node, planner)
    if messages.linear or type(linear) is not Linear or not planner.may_bypass(linear, node):
        return messages
    if not planner.maps_last(linear, messages.heads, edges.rows.count, messages.index, edges.positions):
        return messages
    return _Messages(linear.inputs[0], messages.index, linear, messages.factors, messages.heads)


def _mapped_sums(node: Scatter, messages: _Messages, edges: Edges, planner: Planner) -> Step:
    """Return the step that sums some messages as a matrix, with their linear map after the sum."""
    messages = _with_map(node, messages, edges, planner)
    linear, heads, count = messages.linear, messages.heads, edges.rows.count
    steps = [_sums(node, messages, edges, planner, shared=linear is not None and heads > 1)]
    if linear is None:
        return steps[0]
    planner.charge(linear, count)
    weight, bias, mean = linear.weight, linear.bias, node.how == "mean"
    dtypes, buffers = (linear.sample.dtype, node.sample.dtype), planner.buffers
    if bias is not None:  # each row gets it times the sum of its edges' weights
        steps.append(_weights(messages, edges, node.sample))
        targets, is_sorted = edges.targets(), edges.is_sorted

    def function(sums: Tensor, weights: Tensor | None = None) -> Tensor:
        if heads == 1:
            out = sum_of_linear([(sums, weight)], None, dtypes[0], buffers)
        else:
            maps = weight.unflatten(0, (heads, -1)).transpose(1, 2)
            out = torch.bmm(sums.view(count, heads, weight.size(1)).transpose(0, 1), maps)
            out = out.transpose(0, 1).reshape(count, weight.size(0))
        if bias is not None:
            ones = sums.new_ones((1, heads)), torch.zeros_like(targets), targets
            totals = sum_rows(*ones, count, weights, mean, SumOptions(is_sorted))
            out = out + (totals[:, :, None] * bias.view(heads, -1)).flatten(1)
        return out.to(dtypes[1])

    return _joined(steps, function, edges.rows)


def _summed(node: Node, planner: Planner) -> _Messages | None:
    """Match a sum or a mean that needs no tensor of messages."""
    if type(node) is Scatter and len(node.inputs) == 1 and node.how in _LINEAR_SUMS:
        return _messages(node.inputs[0], node, planner)
    return None


def _scatter(node: Scatter, rows: Rows, planner: Planner) -> Step | None:
    def shaped(step: Step) -> Step:
        shape = resized(node.shape, 0, step.rows.count)
        return step if node.ndim == 2 else _joined([step], lambda x: x.reshape(shape), step.rows)

    def summed(edges: Edges) -> Step:
        assert messages
        return shaped(_mapped_sums(node, messages, edges, planner))

    def extreme(edges: Edges) -> Step:
        assert messages
        count, how, targets = edges.rows.count, node.how, edges.targets()
        planner.charge(node, count, (count + edges.positions.count) * node.width)
        planner.charge(node, edges.positions.count // 8, 0)  # a slice of the messages at a time
        sources, needs, in_place = _sources(messages, edges, planner)

        def compute(*tensors: Tensor) -> Tensor:
            x, ids = in_place() if in_place else (tensors[0], None)
            return extreme_rows(_as_matrix(x), sources, targets, count, how, ids)

        return shaped(Step(compute, needs, edges.rows))

    if messages := _summed(node, planner):
        return planner.by_edges(node, rows, summed)
    if len(node.inputs) == 1 and node.how in ("amax", "amin"):
        messages = _messages(node.inputs[0], node, planner)
        if messages and not (messages.factors or messages.linear):
            return planner.by_edges(node, rows, extreme)
    return None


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
    return is_matrix and len(shapes) == 2 and all(own == node.shape[1:] for own in shapes)


def _is_stacked_sum(node: Node, planner: Planner) -> bool:
    """Return whether a node sums several matrices that are stacked only for that."""
    if node.kind != "stacked_sum" or node.ndim != 2 or node.axis:
        return False
    stack = node.inputs[0]
    is_alike = all(part.sample.dtype == node.sample.dtype for part in stack.inputs)
    return is_alike and len(stack.inputs) > 1 and planner.may_absorb(stack, node)


def _affine(node: Node, rows: Rows, planner: Planner) -> Step | None:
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
        return _joined(others, functools.partial(_added, terms.biases), rows)
    products.sort(key=lambda product: product[0].rows.count != rows.count)
    weights, biases = [blocks for _, blocks in products], terms.biases
    dtype, buffers = node.sample.dtype, planner.buffers

    def function(*tensors: Tensor) -> Tensor:
        addends = [*tensors[len(weights) :]]
        if weights:
            pairs = zip(tensors, map(_side_by_side, weights), strict=False)
            out = sum_of_linear([*pairs], _total(biases) if biases else None, dtype, buffers)
        else:
            out, addends = addends[0].to(dtype), addends[1:] + biases
        for addend in addends:
            out = out + addend if out._base is not None else out.add_(addend)
        return out

    return _joined([step for step, _ in products] + others, function, rows)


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
    messages = _summed(x, planner) if planner.may_absorb(x, linear) else None
    if messages is None:
        planner.charge(linear, rows.count)
        products.append((reading(x, rows), blocks))
        return
    is_simple = messages.linear is None and messages.source.ndim == 2 and messages.heads == 1
    if is_simple and planner.narrows_first and linear.width < x.width:
        if linear.narrowed is None:
            linear.narrowed = Linear(linear.site, messages.source, linear.weight, None)
            linear.narrowed.number = messages.source.number + _BETWEEN * (1 + next(_narrowed) % 2**18)
            planner.pinned.add(linear.narrowed.number)
        narrow = _Messages(linear.narrowed, messages.index, linear.narrowed, messages.factors)
        others.append(planner.by_edges(x, rows, lambda edges: _sums(x, narrow, edges, planner)))
        return

    # The rows of the last hop have no edges, so their sums are zeros that need no product.
    own_rows, runs = rows, x.index.runs
    root = waiting.get(messages.source.number)
    if runs and rows.is_prefix and root and root[0].inputs[0].kind != "scatter":
        reach = functools.reduce(max, (run.high for run in runs))
        own_rows = Rows.between(0, reach) if 0 < reach < rows.count else rows
    beside = is_simple and root is not None and own_rows is rows and rows.is_prefix
    beside = beside and not planner.narrows_first and messages.source.sample.dtype == x.sample.dtype
    if beside:
        blocks.append([own.weight for own in waiting.pop(messages.source.number)])
        planner.charge(root[0], rows.count)  # type: ignore[index]

    def build(edges: Edges) -> Step:
        if beside:
            return _sums(x, messages, edges, planner, beside=True)
        return _mapped_sums(x, messages, edges, planner)

    planner.charge(linear, own_rows.count)
    products.append((_exactly(planner.by_edges(x, own_rows, build), own_rows), blocks))


def _is_fresh(node: Any, reader: Node, planner: Planner) -> bool:
    """Return whether a node's step gives new memory, which its backward pass does not read."""
    if not planner.may_absorb(node, reader) or node.ndim != 2 or node.sample.dtype not in FLOATS:
        return False
    if node.kind in ("add", "stacked_sum"):
        return _is_plain_sum(node) if node.kind == "add" else _is_stacked_sum(node, planner)
    return type(node) is Linear or _summed(node, planner) is not None


def _own_or_read(node: Node, reader: Node, rows: Rows, planner: Planner) -> Step:
    """Return the step of a node itself if it is fresh, and else one that reads its rows."""
    if _is_fresh(node, reader, planner) and (rows.is_ordered or node.takes_any_order):
        return _exactly(plan(node, rows, planner), rows)
    return reading(node, rows)


def _activation(node: Any, rows: Rows, planner: Planner) -> Step | None:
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
    return _joined([_own_or_read(x, node, rows, planner)], function, rows)


def _row_sums(node: Any, rows: Rows, planner: Planner) -> Step | None:
    """Plan the sums over the last dimension of a product, as attention has them."""
    product = node.inputs[0]
    if product.kind != "mul" or product.axis or not planner.may_bypass(product, node):
        return None
    if product.sample.dtype not in FLOATS or any(x.shape != product.shape for x in product.inputs):
        return None
    parts = [_without_reshapes(x, node, planner) for x in product.inputs]
    if not all(planner.may_bypass(part, node) and not part.axis for part in parts):
        return None
    heads = product.width // product.shape[-1]
    if len(parts) == 2 and all(type(part) is Gather for part in parts):
        return _dots(node, parts, heads, rows, planner)
    is_scored = len(parts) == 1 and type(parts[0]) is Linear and product.tensors
    if not is_scored or planner.is_needed(parts[0]) or planner.is_needed(product.inputs[0]):
        return None
    return _folded(node, parts[0], product.tensors[0].expand(1, *product.shape[1:]), rows, planner)


def _folded(node: Node, linear: Any, vectors: Tensor, rows: Rows, planner: Planner) -> Step:
    """Plan the products of a linear map's heads with fixed vectors as one narrow map."""
    heads, (weight, bias) = node.width, (linear.weight, linear.bias)
    shape, dtype = resized(node.shape, 0, rows.count), node.sample.dtype
    planner.charge(node, rows.count, rows.count * heads * weight.size(1))

    def compute(x: Tensor) -> Tensor:
        by_head = vectors.reshape(heads, -1)
        narrow = (weight.unflatten(0, (heads, -1)) * by_head[:, :, None]).sum(1)
        offsets = None if bias is None else (bias.view(heads, -1) * by_head).sum(1)
        return F.linear(x, narrow, offsets).reshape(shape).to(dtype)

    return Step(compute, [(linear.inputs[0], rows)], rows)


def _dots(node: Node, gathers: list[Any], heads: int, rows: Rows, planner: Planner) -> Step:
    """Plan the products of two gathered rows for each edge and head, without gathering them."""
    picks = [(own.inputs[0], *planner.picked(own.index, rows, own.inputs[0])) for own in gathers]
    if picks[0][1].count < picks[1][1].count:
        picks, gathers = picks[::-1], gathers[::-1]
    (many, many_rows, sources), (few, few_rows, targets) = picks
    shape, dtype = resized(node.shape, 0, rows.count), node.sample.dtype
    linear, weight, bias = _without_reshapes(many, node, planner), None, None
    if (
        type(linear) is Linear
        and planner.may_bypass(linear, node)
        and not planner.narrows_first
        and planner.maps_last(linear, heads, few_rows.count, gathers[0].index, rows)
    ):  # the map then moves to the end with fewer rows: (W x) . y = x . (W^T y)
        planner.charge(linear, few_rows.count)
        many, weight, bias = linear.inputs[0], linear.weight, linear.bias
    planner.charge(node, rows.count, rows.count * (many.width * (1 if weight is None else heads)))

    def compute(x: Tensor, y: Tensor) -> Tensor:
        x, y, offsets = _as_matrix(x), _as_matrix(y), None
        if weight is not None:
            y = y.unflatten(1, (heads, weight.size(0) // heads))
            offsets = None if bias is None else (y * bias.view(heads, -1)).sum(2)
            y = torch.bmm(y.transpose(0, 1), weight.unflatten(0, (heads, -1))).transpose(0, 1)
        common = torch.promote_types(x.dtype, y.dtype)
        out = edge_dots(x.to(common), sources, _as_matrix(y).to(common), targets, heads)
        out = out if offsets is None else out + offsets.index_select(0, targets)
        return out.reshape(shape).to(dtype)

    return Step(compute, [(many, many_rows), (few, few_rows)], rows)


_FUSIONS: dict[str, Callable[[Any, Rows, Planner], Step | None]] = {
    "scatter": _scatter,
    "linear": _affine,
    "add": _affine,
    "stacked_sum": _affine,
    "relu": _activation,
    "dropout": _activation,
    "sum": _row_sums,
}
