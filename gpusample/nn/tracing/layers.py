"""Stand-ins for the few layers of PyG's that are faster as a whole than call by call.

They hold for these very classes, and not for their subclasses. GCN and GAT would remove the
self-loops among their edges with a mask, for which the host waits. Here those stay, without weight.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric import EdgeIndex
from torch_geometric.nn import (
    GATConv,
    GATv2Conv,
    GCNConv,
    HANConv,
    Linear,
    MessagePassing,
    SAGEConv,
    aggr,
)
from torch_geometric.nn.conv import han_conv
from torch_geometric.utils import softmax
from torch_geometric.utils.loop import compute_loop_attr

from gpusample.nn.operators.sums import FLOATS
from gpusample.nn.tracing import nodes
from gpusample.nn.tracing.calls import Args, Kwargs
from gpusample.nn.tracing.fusion.attention import Attention, Scores
from gpusample.nn.tracing.handles import Handle
from gpusample.nn.tracing.indexes import ID_DTYPES, counting
from gpusample.nn.tracing.modules import frozen_copy, is_hooked, shallow_copy
from gpusample.nn.tracing.nodes import Gather, Mixed, Node, RowOp, Scatter, Site
from gpusample.nn.tracing.tensors import is_dense
from gpusample.nn.tracing.tracer import Tracer
from gpusample.pyg.private import has_message_hooks, is_lazy

_SUMS = {aggr.SumAggregation: "sum", aggr.MeanAggregation: "mean"}
_METHODS = "propagate", "message", "aggregate", "update", "edge_update", "edge_updater"


def is_intercepted(module: nn.Module) -> bool:
    """Return whether a module's `forward` should go through `call_layer`."""
    return isinstance(module, MessagePassing) or type(module) in _SUMS


def call_layer(tracer: Tracer, layer: Any, args: Args, kwargs: Kwargs) -> Any:
    """Return what a module's `forward` does, from its stand-in if it has one that applies."""
    kind = type(layer)
    if tracer.defers and (stand_in := _STAND_INS.get(kind)) and _is_usual(layer):
        if len(args) > 1 and type(args[1]) is EdgeIndex:
            args = args[0], args[1].as_tensor(), *args[2:]
        if (out := stand_in(tracer, layer, *args, **kwargs)) is not None:
            return out
    return kind.forward(layer, *args, **kwargs)


def _is_usual(layer: Any) -> bool:
    if not isinstance(layer, MessagePassing):
        return True
    if layer.flow != "source_to_target" or layer.explain or layer.decomposed_layers != 1:
        return False
    is_hidden = has_message_hooks(layer) or is_hooked(layer._modules.get("aggr_module"))
    return not is_hidden and layer.node_dim in (0, -2) and vars(layer).keys().isdisjoint(_METHODS)


def _is_edge_list(edges: Any) -> bool:
    return is_dense(edges) and edges.dtype in ID_DTYPES and edges.shape[:-1] == (2,)


def _matrix(tracer: Tracer, x: Any) -> Node | None:
    """Return an argument as a node, if it is a matrix of floats with its rows first."""
    x = tracer.opened(x, [])
    if not isinstance(x, Node):
        x = tracer.constant(x, 0) if is_dense(x) and x.dim() == 2 else None
    return x if x and x.ndim == 2 and not x.axis and x.sample.dtype in FLOATS else None


def _is_linear(module: Any) -> bool:
    """Return whether calling a module is `F.linear` with its parameters, and nothing else."""
    if type(module) is not Linear or "forward" in vars(module) or is_lazy(module):
        return False
    return module._parameters.keys() == {"weight", "bias"} and not is_hooked(module)


def _sage(
    tracer: Tracer, layer: Any, x: Any = None, edge_index: Any = None, *more: Any, **named: Any
) -> Any:
    """Make the nodes that tracing would, with a third of the Python."""
    parts = layer._modules
    how, maps = _SUMS.get(type(parts["aggr_module"])), (parts["lin_l"], parts.get("lin_r"))
    if more or named or not how or layer.project or layer.normalize or not layer.root_weight:
        return None

    def build() -> Handle | None:
        sources = _matrix(tracer, x[0] if type(x) is tuple else x)
        targets = _matrix(tracer, x[1]) if type(x) is tuple else sources
        if not (sources and targets and _is_edge_list(edge_index) and all(map(_is_linear, maps))):
            return None
        site, (starts, ends) = tracer.site(), tracer.indexes.of_edges(edge_index)
        sums = Scatter(site, Gather(site, sources, starts), ends, targets.rows, how)
        terms = [_linear_node(site, sums, maps[0]), _linear_node(site, targets, maps[1])]
        sample = max((term.sample for term in terms), key=lambda own: own.requires_grad)
        total = RowOp(site, torch.add, terms, sample, 0)
        total.kind, total.detail = "add", [0, 1]
        return tracer.handle(total)

    return tracer.quietly(build)


def _aggregation(
    tracer: Tracer,
    layer: Any,
    x: Any,
    index: Any = None,
    ptr: Any = None,
    dim_size: Any = None,
    dim: int = -2,
) -> Any:
    """Make one node of a sum, or of a sum and its division, which then take one pass."""
    if type(x) is not Handle or x.aliases.is_shared or not is_dense(index) or dim_size is None:
        return None
    dim_size = int(dim_size) if isinstance(dim_size, Tensor) else dim_size

    def build() -> Handle | None:
        node = x.node
        if index.shape != (node.rows,) or dim % node.ndim != node.axis or ptr is not None:
            return None
        if index.dtype not in ID_DTYPES or node.sample.dtype not in FLOATS:
            return None
        site, ends = tracer.site(), tracer.indexes.index(index)
        return tracer.handle(Scatter(site, node, ends, dim_size, _SUMS[type(layer)]))

    return tracer.quietly(build)


def _with_loops(tracer: Tracer, edge_index: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the edges followed by a self-loop for each node, and a mask of the old loops."""
    starts, ends = tracer.indexes.of_edges(edge_index)
    known = ends.memo.get("loops")
    if not (known and known[0] is starts and known[1] == count):
        loops = torch.arange(count, dtype=edge_index.dtype, device=edge_index.device)
        both = torch.cat([edge_index, loops.expand(2, -1)], 1)
        lanes = [
            None if own.runs is None else own.runs + counting(0, count) for own in (starts, ends)
        ]
        tracer.indexes.record(both, lanes)
        is_loop = nn.functional.pad(starts.vector == ends.vector, (0, count))
        known = ends.memo["loops"] = starts, count, both, is_loop[:, None]
    return known[2:]


def _plus_bias(site: Site, x: Node, bias: Tensor | None) -> Node:
    if bias is None:
        return x
    total = RowOp(site, lambda rows: rows + bias, [x], x.sample + bias, 0, [bias])
    total.kind, total.detail = "add", [0, (bias,)]
    return total


def _linear_node(site: Site, x: Node, module: Any) -> nodes.Linear:
    return nodes.Linear(site, x, module._parameters["weight"], module._parameters["bias"])


def _gcn(
    tracer: Tracer, layer: Any, x: Any = None, edge_index: Any = None, edge_weight: Any = None
) -> Any:
    if (
        not (layer.normalize and layer.add_self_loops)
        or layer.cached
        or not _is_edge_list(edge_index)
    ):
        return None
    if type(layer.aggr_module) is not aggr.SumAggregation or not isinstance(x, Tensor):
        return None
    if x.dim() != 2 or (edge_weight is not None and edge_weight.shape != edge_index.shape[1:]):
        return None
    count, dtype = x.size(0), x.dtype
    given = tracer.computed(edge_weight, lambda: "GCNConv normalises by all of its edge weights")

    def normalise() -> tuple[Tensor, Tensor]:
        both, is_loop = _with_loops(tracer, edge_index, count)
        if given is not None:
            return both, _normalised(both, is_loop, given, 2.0 if layer.improved else 1.0)
        memo, key = tracer.indexes.of_edges(both)[1].memo, f"weights in {dtype}"
        if key not in memo:
            memo[key] = _normalised(
                both, is_loop, torch.ones_like(edge_index[0], dtype=dtype), None
            )
        return both, memo[key]

    def build() -> Handle | None:
        if not (_is_linear(layer.lin) and (source := _matrix(tracer, x))):
            return None
        site, (starts, ends) = tracer.site(), tracer.indexes.of_edges(both)
        parts = [
            Gather(site, _linear_node(site, source, layer.lin), starts),
            tracer.constant(weights, 0),
        ]
        messages = RowOp(site, torch.mul, parts, parts[0].sample * parts[1].sample, 0)
        messages.kind, messages.detail = "mul", [0, 1]
        return tracer.handle(
            _plus_bias(site, Scatter(site, messages, ends, count, "sum"), layer.bias)
        )

    both, weights = tracer.quietly(normalise)
    out = tracer.quietly(build)
    return (
        GCNConv.forward(shallow_copy(layer, normalize=False), x, both, weights)
        if out is None
        else out
    )


def _normalised(both: Tensor, is_loop: Tensor, weights: Tensor, fill: float | None) -> Tensor:
    """Return what `gcn_norm` gives each edge and each added loop, in shapes that are known ahead.

    A loop among the edges gets 0, and unless `fill` is None it lends its weight to the added one.
    """
    (starts, ends), edges, weights = both, weights.size(0), weights.to(both.device)
    count, is_loop = both.size(1) - edges, is_loop[:edges, 0]
    loops = weights.new_full((count + 1,), 1.0 if fill is None else fill)
    if fill is not None:
        loops = loops.index_put((starts[:edges].masked_fill(~is_loop, count),), weights)
    weights = torch.cat([weights.masked_fill(is_loop, 0), loops[:count]])
    exact = weights.to(torch.promote_types(weights.dtype, torch.float32))
    scales = exact.new_zeros(count).index_add(0, ends, exact).pow(-0.5)
    scales = scales.masked_fill(scales == torch.inf, 0)
    exact = scales.index_select(0, starts) * exact * scales.index_select(0, ends)
    return exact.to(weights.dtype)[:, None]


def _gat(
    tracer: Tracer,
    layer: Any,
    x: Any = None,
    edge_index: Any = None,
    edge_attr: Any = None,
    *more: Any,
    **named: Any,
) -> Any:
    update = type(layer).edge_update
    if more or any(value is not None for value in named.values()) or not layer.add_self_loops:
        return None
    if not _is_edge_list(edge_index) or "softmax" not in update.__code__.co_names:
        return None
    if type(layer.aggr_module) is not aggr.SumAggregation:
        return None
    count = min(
        part.size(0) for part in (x if isinstance(x, tuple | list) else [x]) if part is not None
    )
    both, is_loop = tracer.quietly(_with_loops, tracer, edge_index, count)
    if edge_attr is None or layer.lin_edge is None:
        edge_attr = None
        if (out := tracer.quietly(_attention, tracer, layer, x, both, is_loop)) is not None:
            return out
    else:  # the old loops go to a spare row, so that they have no part in what the new ones get
        is_spare = is_loop[: edge_index.size(1), 0] | (edge_index[1] >= count)
        ends = edge_index.masked_fill(is_spare, count)
        filled = compute_loop_attr(ends, edge_attr, count + 1, False, layer.fill_value)
        edge_attr = torch.cat([edge_attr, filled[:count]])

    def without_loops(scores: Tensor, *rest: Any) -> Tensor:
        return softmax(scores.masked_fill(is_loop, torch.finfo(scores.dtype).min), *rest)

    plain = shallow_copy(layer, add_self_loops=False)
    vars(plain)["edge_update"] = types.MethodType(
        _with_globals(update, softmax=without_loops), layer
    )
    return type(layer).forward(plain, x, both, edge_attr)


def _attention(tracer: Tracer, layer: Any, x: Any, edges: Tensor, ignored: Tensor) -> Handle | None:
    """Return the output of a `GATConv` from a few nodes, unless it has unusual parts."""
    if type(layer) is not GATConv or tracer.splits_hubs or layer.res is not None:
        return None
    maps = [layer.lin] * 2 if layer.lin is not None else [layer.lin_src, layer.lin_dst]
    given = [_matrix(tracer, part) for part in (x if type(x) is tuple else (x, x))]
    rate = layer.dropout if layer.training else 0.0
    if not (given[0] and given[1] and all(map(_is_linear, maps)) and 0 <= rate < 1):
        return None
    site, heads = tracer.site(), (layer.heads, layer.out_channels)
    sources = _linear_node(site, given[0], maps[0])
    targets = (
        sources
        if given[0] is given[1] and maps[0] is maps[1]
        else _linear_node(site, given[1], maps[1])
    )
    inputs: list[Node] = [
        sources,
        Scores(site, sources, layer.att_src),
        Scores(site, targets, layer.att_dst),
    ]
    ends = tracer.indexes.of_edges(edges)
    out: Node = Attention(site, inputs, ends, ignored, layer.negative_slope, rate)
    if not layer.concat:
        average = functools.partial(_mean_of_heads, heads)
        out = RowOp(site, average, [out], average(out.sample), 0)
    return tracer.handle(_plus_bias(site, out, layer.bias))


def _mean_of_heads(heads: tuple[int, int], rows: Tensor) -> Tensor:
    return rows.unflatten(1, heads).mean(1)


def _han(tracer: Tracer, layer: Any, *args: Any, **kwargs: Any) -> Any:
    """HAN weighs each relation by a mean over all nodes, which `exact=False` takes over fewer."""
    if len(args) + len(kwargs) != 2 or is_hooked(layer.k_lin) or not tracer.defers_mixing:
        return None

    def build(parts: list[Any], vector: Tensor, linear: nn.Module) -> Handle | None:
        given = [own for part in parts if (own := _matrix(tracer, part))]
        if not given or len(given) < len(parts):
            return None
        fixed = frozen_copy(linear)

        def compute(*tensors: Tensor) -> Any:
            return han_conv.group([*tensors], vector, fixed)[0] if len(tensors[0]) else tensors[0]

        kind = Mixed if len(given) > 1 else RowOp  # a lone relation has the weight 1 in any case
        node = kind(
            tracer.site(), compute, given, given[0].sample, 0, [vector, *fixed.parameters()]
        )
        node.row_work = len(given) * node.width**2
        handle = tracer.handle(node)
        tracer.made(node, han_conv.group)
        return handle

    def group(*given: Any) -> tuple[Any, Any]:
        handle = tracer.quietly(build, *given)
        return han_conv.group(*given) if handle is None else (handle, None)

    return _with_globals(HANConv.forward, group=group)(layer, *args, **kwargs)


def _with_globals(function: Any, **others: Any) -> Any:
    """Return a function that calls some others in place of the globals of those names."""
    return types.FunctionType(
        function.__code__, function.__globals__ | others, None, function.__defaults__
    )


_STAND_INS: dict[type, Callable[..., Any]] = {
    SAGEConv: _sage,
    **dict.fromkeys(_SUMS, _aggregation),
    GCNConv: _gcn,
    GATConv: _gat,
    GATv2Conv: _gat,
    HANConv: _han,
}
