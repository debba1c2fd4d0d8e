"""Plans the scores of attention without the wide rows that the model would make for them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.utils import softmax

from gpusample.nn.operators.activation import ActivationOptions, activate, has_kernel
from gpusample.nn.operators.sums import FLOATS, edge_dots
from gpusample.nn.tracing.fusion.messages import (
    Messages,
    in_place_reader,
    mapped_sums,
    without_reshapes,
)
from gpusample.nn.tracing.indexes import Index
from gpusample.nn.tracing.nodes import (
    Edges,
    Gather,
    Linear,
    Node,
    RowOp,
    Scatter,
    Site,
    Step,
    resized,
)
from gpusample.nn.tracing.planner import Planner
from gpusample.nn.tracing.rows import Rows
from gpusample.nn.tracing.tensors import as_matrix


def plan_row_sums(node: Any, rows: Rows, planner: Planner) -> Step | None:
    """Plan the sums over the last dimension of a product, as attention has them."""
    product = node.inputs[0]
    if product.kind != "mul" or product.axis or not planner.may_bypass(product, node):
        return None
    if product.sample.dtype not in FLOATS or any(x.shape != product.shape for x in product.inputs):
        return None
    parts = [without_reshapes(x, node, planner) for x in product.inputs]
    if not all(planner.may_bypass(part, node) and not part.axis for part in parts):
        return None
    heads = product.width // product.shape[-1]
    if len(parts) == 2 and all(type(part) is Gather for part in parts):
        return _dots(node, parts, heads, rows, planner)
    is_scored = len(parts) == 1 and type(parts[0]) is Linear and product.tensors
    is_scored = is_scored and product.tensors[0].dtype == parts[0].weight.dtype  # type: ignore[attr-defined]
    if not is_scored or planner.is_needed(parts[0]) or planner.is_needed(product.inputs[0]):
        return None
    return _folded(node, parts[0], product.tensors[0].expand(1, *product.shape[1:]), rows, planner)


def _folded(node: Node, linear: Any, vectors: Tensor, rows: Rows, planner: Planner) -> Step:
    """Plan the products of a linear map's heads with fixed vectors as one narrow map."""
    heads, (weight, bias) = node.width, (linear.weight, linear.bias)
    shape, dtype = resized(node.shape, 0, rows.count), node.sample.dtype
    planner.charge(node, rows.count, rows.count * heads * weight.size(1))

    source = linear.inputs[0]
    in_place = (
        in_place_reader(source) if rows.is_prefix and source.sample.dtype == weight.dtype else None
    )

    def compute(*given: Tensor) -> Tensor:
        by_head = vectors.reshape(heads, -1)
        narrow = (weight.unflatten(0, (heads, -1)) * by_head[:, :, None]).sum(1)
        offsets = None if bias is None else (bias.view(heads, -1) * by_head).sum(1)
        if not in_place:
            return F.linear(given[0], narrow, offsets).reshape(shape).to(dtype)
        (x, ids), places = in_place(), rows.ids(narrow.device)
        out = edge_dots(
            x, places, narrow.to(x.dtype).view(1, -1), torch.zeros_like(places), heads, ids
        )
        return (out if offsets is None else out + offsets).reshape(shape).to(dtype)

    return Step(compute, [] if in_place else [(source, rows)], rows)


def _dots(node: Node, gathers: list[Any], heads: int, rows: Rows, planner: Planner) -> Step:
    """Plan the products of two gathered rows for each edge and head, without gathering them."""
    picks = [(own.inputs[0], *planner.picked(own.index, rows, own.inputs[0])) for own in gathers]
    if picks[0][1].count < picks[1][1].count:
        picks, gathers = picks[::-1], gathers[::-1]
    (many, many_rows, sources), (few, few_rows, targets) = picks
    shape, dtype = resized(node.shape, 0, rows.count), node.sample.dtype
    linear, weight, bias = without_reshapes(many, node, planner), None, None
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
        x, y, offsets = as_matrix(x), as_matrix(y), None
        if weight is not None:
            y = y.unflatten(1, (heads, weight.size(0) // heads))
            offsets = None if bias is None else (y * bias.view(heads, -1)).sum(2)
            y = torch.bmm(y.transpose(0, 1), weight.unflatten(0, (heads, -1))).transpose(0, 1)
        common = torch.promote_types(x.dtype, y.dtype)
        out = edge_dots(x.to(common), sources, as_matrix(y).to(common), targets, heads)
        out = out if offsets is None else out + offsets.index_select(0, targets)
        return out.reshape(shape).to(dtype)

    return Step(compute, [(many, many_rows), (few, few_rows)], rows)


class Scores(RowOp):
    """For each head of a linear map, the product of its result with a fixed vector."""

    kind = "scores"

    def __init__(self, site: Site, linear: Linear, vectors: Tensor) -> None:
        def compute(rows: Tensor) -> Tensor:
            return (rows.unflatten(1, vectors.shape[1:]) * vectors).sum(2)

        super().__init__(site, compute, [linear], compute(linear.sample), 0, [vectors])
        self.row_work = 2 * linear.width


def plan_scores(node: Any, rows: Rows, planner: Planner) -> Step | None:
    """Plan attention's scores from the input of their linear map, which is then skipped."""
    linear = node.inputs[0]
    if planner.is_needed(linear) or not planner.may_bypass(linear, node):
        return None
    return _folded(node, linear, node.tensors[0], rows, planner)


class Attention(Scatter):
    """GAT's weighted sum. As one node, it takes a third of the Python that tracing it does.

    Its inputs are the sources' rows and the scores of both ends. Edges in `ignored` get no weight.
    """

    kind = "attention"

    def __init__(
        self,
        site: Site,
        inputs: list[Node],
        ends: tuple[Index, Index],
        ignored: Tensor,
        slope: float,
        rate: float,
    ) -> None:
        super().__init__(site, inputs[0], ends[1], inputs[2].rows, "sum")
        self.inputs, self._starts, self._ignored = inputs, ends[0], ignored
        self.sample = self.sample * inputs[1].sample[:, :1]
        self._slope, self._rate, self.is_random = slope, rate, bool(rate)

    @property
    def plain_work(self) -> int:
        return (self.rows + 3 * self.index.length) * self.width

    def constants(self) -> list[Tensor]:
        return [self._starts.vector, self.index.vector]

    def plan(self, rows: Rows, planner: Any) -> Step:
        def build(edges: Edges) -> Step:
            messages = Messages(self.inputs[0], self._starts, heads=self.inputs[1].width)
            messages.weights = self._weights(edges, planner)
            return mapped_sums(self, messages, edges, planner)

        return planner.by_edges(self, rows, build)

    def _weights(self, edges: Edges, planner: Planner) -> Step:
        needed, sources = planner.picked(self._starts, edges.positions, self.inputs[1])
        targets, ignored = edges.targets().long(), edges.positions.take(self._ignored)
        slope, rate, count = self._slope, self._rate, edges.rows.count

        def compute(of_sources: Tensor, of_targets: Tensor) -> Tensor:
            scores = of_sources.index_select(0, sources) + of_targets.index_select(0, targets)
            scores = F.leaky_relu(scores, slope).masked_fill(ignored, torch.finfo(scores.dtype).min)
            weights = softmax(scores, targets, num_nodes=count)
            if rate and weights.numel() and has_kernel(weights):
                return activate(weights, False, rate, ActivationOptions())
            return F.dropout(weights, rate) if rate else weights

        return Step(
            compute, [(self.inputs[1], needed), (self.inputs[2], edges.rows)], edges.positions
        )
