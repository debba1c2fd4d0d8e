"""Plans a gather, optional weights and a reduction as one step, with no tensor of messages."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gpusample.nn.operators.extremes import extreme_rows
from gpusample.nn.operators.linear import sum_of_linear
from gpusample.nn.operators.sums import FLOATS, SumOptions, sum_rows
from gpusample.nn.tracing.indexes import Index
from gpusample.nn.tracing.nodes import Edges, Field, Gather, Linear, Node, Scatter, Step, resized
from gpusample.nn.tracing.planner import Planner, join_steps
from gpusample.nn.tracing.rows import Rows
from gpusample.nn.tracing.tensors import as_matrix

_LINEAR_SUMS = ("sum", "mean")


@dataclass
class Messages:
    """Rows of `source` picked by `index`, then perhaps a linear map, times some factors."""

    source: Node
    index: Index
    linear: Linear | None = None
    factors: list[tuple[Any, bool]] = field(default_factory=list)  # and whether each divides
    heads: int = 1
    weights: Step | None = None  # computes the product of the factors, in their place


def without_reshapes(node: Node, reader: Node, planner: Planner) -> Node:
    """Return the node behind any reshapes that `reader` may bypass."""
    while node.kind == "reshape" and planner.may_bypass(node, reader):
        node = node.inputs[0]
    return node


def _match_messages(node: Any, reader: Node, planner: Planner) -> Messages | None:
    """Match a gather, an optional linear map, and factors for each edge or each edge and head."""
    if node.axis or node.sample.dtype not in FLOATS:
        return None
    factors: list[tuple[Any, bool]] = []
    heads, linear = 1, None
    while planner.may_bypass(node := without_reshapes(node, reader, planner), reader):
        if type(node) is Gather:
            is_float = node.sample.dtype in FLOATS and not node.axis
            return (
                Messages(node.inputs[0], node.index, linear, factors, heads) if is_float else None
            )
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


def _weights(messages: Messages, edges: Edges, like: Tensor) -> Step:
    """Return the step that multiplies the factors of some edges. It gives None without factors."""
    if messages.weights is not None:
        return messages.weights
    nodes = [factor for factor, _ in messages.factors if isinstance(factor, Node)]
    factors = [
        (None if isinstance(own, Node) else own, divides) for own, divides in messages.factors
    ]
    count = edges.positions.count

    def compute(*tensors: Tensor) -> Any:
        given, product = iter(tensors), None
        for constant, divides in factors:
            factor = as_matrix(next(given)) if constant is None else constant
            if product is None and constant is None and not divides and factor.is_floating_point():
                product = factor
            else:
                product = like.new_ones((count, 1)) if product is None else product
                product = product / factor if divides else product * factor
        return product

    return Step(compute, [(node, edges.positions) for node in nodes], edges.positions)


def in_place_reader(node: Node) -> Any:
    """Return a field's `in_place`, if kernels can read its rows where they lie."""
    return node.in_place if isinstance(node, Field) and node.tensor is None else None


def _sources(
    messages: Messages, edges: Edges, planner: Planner, beside: bool = False
) -> tuple[Tensor, list[tuple[Node, Rows]], Any]:
    """Return the place of each edge's source, the rows to read, and a field's `in_place` if any.

    With `beside`, the rows to read begin with the targets' own.
    """
    source, index = messages.source, messages.index
    if in_place := in_place_reader(source):
        return planner.values(index, edges.positions, source), [], in_place
    needed, sources = planner.picked(index, edges.positions, source)
    if beside:
        is_prefix, needed = needed.is_prefix, needed.union(edges.rows)
        if not is_prefix:
            sources = needed.locate(planner.values(index, edges.positions, source))
    return sources, [(source, needed)], None


def sums(
    node: Scatter,
    messages: Messages,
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
    options = SumOptions(
        edges.is_sorted, shared, beside, None, edges.offsets, None, planner.buffers
    )
    weights, gate = _weights(messages, edges, node.sample), None
    sources, needs, in_place = _sources(messages, edges, planner, beside)
    dtype = source.sample.dtype if messages.linear else node.sample.dtype
    is_learned = messages.weights is not None or any(
        getattr(getattr(f, "sample", f), "requires_grad", 0) for f, _ in messages.factors
    )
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
        return sum_rows(as_matrix(x), *ends, count, weights.compute(*tensors), mean, own).to(dtype)

    return Step(compute, [*needs, *weights.needs], edges.rows)


def _with_map(node: Scatter, messages: Messages, edges: Edges, planner: Planner) -> Messages:
    """Return the messages, with the linear map that made their source if it should come last."""
    linear = without_reshapes(messages.source, node, planner)
    if messages.linear or type(linear) is not Linear or not planner.may_bypass(linear, node):
        return messages
    if not planner.maps_last(
        linear, messages.heads, edges.rows.count, messages.index, edges.positions
    ):
        return messages
    return dataclasses.replace(messages, source=linear.inputs[0], linear=linear)


def mapped_sums(node: Scatter, messages: Messages, edges: Edges, planner: Planner) -> Step:
    """Return the step that sums some messages as a matrix, with their linear map after the sum."""
    messages = _with_map(node, messages, edges, planner)
    linear, heads, count = messages.linear, messages.heads, edges.rows.count
    steps = [sums(node, messages, edges, planner, shared=linear is not None and heads > 1)]
    if linear is None:
        return steps[0]
    planner.charge(linear, count)
    weight, bias, mean = linear.weight, linear.bias, node.how == "mean"
    dtypes, buffers = (linear.sample.dtype, node.sample.dtype), planner.buffers
    if bias is not None:  # each row gets it times the sum of its edges' weights
        steps.append(_weights(messages, edges, node.sample))
        targets, is_sorted = edges.targets(), edges.is_sorted

    def function(totals: Tensor, weights: Tensor | None = None) -> Tensor:
        if heads == 1:
            out = sum_of_linear([(totals, weight)], None, dtypes[0], buffers)
        else:
            maps = weight.unflatten(0, (heads, -1)).transpose(1, 2)
            out = torch.bmm(totals.view(count, heads, weight.size(1)).transpose(0, 1), maps)
            out = out.transpose(0, 1).reshape(count, weight.size(0))
        if bias is not None:
            ones = totals.new_ones((1, heads)), torch.zeros_like(targets), targets
            shares = sum_rows(*ones, count, weights, mean, SumOptions(is_sorted))
            out = out + (shares[:, :, None] * bias.view(heads, -1)).flatten(1)
        return out.to(dtypes[1])

    return join_steps(steps, function, edges.rows)


def match_sum(node: Node, planner: Planner) -> Messages | None:
    """Match a sum or a mean that needs no tensor of messages."""
    if type(node) is Scatter and len(node.inputs) == 1 and node.how in _LINEAR_SUMS:
        return _match_messages(node.inputs[0], node, planner)
    return None


def plan_scatter(node: Scatter, rows: Rows, planner: Planner) -> Step | None:
    """Plan a sum, a mean or an extreme of gathered rows as one step."""

    def shaped(step: Step) -> Step:
        shape = resized(node.shape, 0, step.rows.count)
        return step if node.ndim == 2 else join_steps([step], lambda x: x.reshape(shape), step.rows)

    def by_sums(edges: Edges) -> Step:
        assert messages
        return shaped(mapped_sums(node, messages, edges, planner))

    def extreme(edges: Edges) -> Step:
        assert messages
        count, how, targets = edges.rows.count, node.how, edges.targets()
        planner.charge(node, count, (count + edges.positions.count) * node.width)
        planner.charge(node, edges.positions.count // 8, 0)  # a slice of the messages at a time
        sources, needs, in_place = _sources(messages, edges, planner)

        def compute(*tensors: Tensor) -> Tensor:
            x, ids = in_place() if in_place else (tensors[0], None)
            return extreme_rows(as_matrix(x), sources, targets, count, how, ids)

        return shaped(Step(compute, needs, edges.rows))

    if messages := match_sum(node, planner):
        return planner.by_edges(node, rows, by_sums)
    if len(node.inputs) == 1 and node.how in ("amax", "amin"):
        messages = _match_messages(node.inputs[0], node, planner)
        if messages and not (messages.factors or messages.linear):
            return planner.by_edges(node, rows, extreme)
    return None
