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
from torch_geometric.nn import GATConv, GATv2Conv, GCNConv, HANConv, Linear, MessagePassing, SAGEConv, aggr
from torch_geometric.nn.conv import han_conv
from torch_geometric.utils import softmax
from torch_geometric.utils.loop import compute_loop_attr

from gpusample.nn.operators.sums import FLOATS
from gpusample.nn.tracing import nodes
from gpusample.nn.tracing.calls import Args, Kwargs
from gpusample.nn.tracing.handles import Handle
from gpusample.nn.tracing.indexes import ID_DTYPES
from gpusample.nn.tracing.modules import frozen, is_hooked, twin
from gpusample.nn.tracing.nodes import Gather, Mixed, Node, RowOp, Scatter
from gpusample.nn.tracing.tensors import is_dense
from gpusample.nn.tracing.tracer import Tracer
from gpusample.pyg.private import has_message_hooks, is_lazy

_SUMS = {aggr.SumAggregation: "sum", aggr.MeanAggregation: "mean"}
_METHODS = "propagate", "message", "aggregate", "update", "edge_update", "edge_updater"


def is_intercepted(module: nn.Module) -> bool:
    """Return whether a module's `forward` should go through `call_layer`."""
    return isinstance(module, MessagePassing) or type(module) is aggr.MeanAggregation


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


def _sage(tracer: Tracer, layer: Any, x: Any = None, edge_index: Any = None, *more: Any, **named: Any) -> Any:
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
        terms = [
            nodes.Linear(site, rows, own._parameters["weight"], own._parameters["bias"])
            for rows, own in zip((sums, targets), maps, strict=True)
        ]
        sample = max((term.sample for term in terms), key=lambda own: own.requires_grad)
        total = RowOp(site, torch.add, terms, sample, 0)
        total.kind, total.detail = "add", [0, 1]
        return tracer.handle(total)

    return tracer.quietly(build)


def _mean(
    tracer: Tracer,
    layer: Any,
    x: Any,
    index: Any = None,
    ptr: Any = None,
    dim_size: Any = None,
    dim: int = -2,
) -> Any:
    """Make one node of a sum and its division, so that the two take one pass."""
    if type(x) is not Handle or x.aliases.is_shared or not is_dense(index) or dim_size is None:
        return None

    def build() -> Handle | None:
        node = x.node
        if index.shape != (node.rows,) or dim % node.ndim != node.axis or ptr is not None:
            return None
        if index.dtype not in ID_DTYPES or node.sample.dtype not in FLOATS:
            return None
        site, ends = tracer.site(), tracer.indexes.index(index)
        return tracer.handle(Scatter(site, node, ends, dim_size, "mean"))

    return tracer.quietly(build)


def _with_loops(tracer: Tracer, edge_index: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the edges followed by a self-loop for each node, and which of the first are loops."""
    starts, ends = tracer.quietly(tracer.indexes.of_edges, edge_index)
    known = ends.memo.get("loops")
    if not (known and known[0] is starts and known[1] == count):
        loops = torch.arange(count, dtype=edge_index.dtype, device=edge_index.device)
        both = torch.cat([edge_index, loops.view(1, -1).repeat(2, 1)], 1)
        known = ends.memo["loops"] = starts, count, both, starts.vector == ends.vector
    return known[2:]


def _gcn(tracer: Tracer, layer: Any, x: Any = None, edge_index: Any = None, edge_weight: Any = None) -> Any:
    if not (layer.normalize and layer.add_self_loops) or layer.cached or not _is_edge_list(edge_index):
        return None
    if type(layer.aggr_module) is not aggr.SumAggregation or not isinstance(x, Tensor):
        return None
    if x.dim() != 2 or (edge_weight is not None and edge_weight.shape != edge_index.shape[1:]):
        return None
    count, dtype = x.size(0), x.dtype
    both, is_loop = _with_loops(tracer, edge_index, count)
    memo = tracer.quietly(tracer.indexes.of_edges, both)[1].memo
    if edge_weight is not None:
        given = tracer.computed(edge_weight, lambda: "GCNConv normalises by all of its edge weights")
        weights = tracer.quietly(_normalised, both, is_loop, given, 2.0 if layer.improved else 1.0)
    elif (weights := memo.get(f"weights in {dtype}")) is None:
        ones = tracer.quietly(functools.partial(torch.ones_like, is_loop, dtype=dtype))
        weights = memo[f"weights in {dtype}"] = tracer.quietly(_normalised, both, is_loop, ones, None)
    return GCNConv.forward(twin(layer, normalize=False), x, both, weights)


def _normalised(both: Tensor, is_loop: Tensor, weights: Tensor, fill: float | None) -> Tensor:
    """Return what `gcn_norm` gives each edge and each added loop, in shapes that are known ahead.

    A loop among the edges gets 0, and unless `fill` is None it lends its weight to the added one.
    """
    (starts, ends), edges, weights = both, is_loop.size(0), weights.to(both.device)
    count = both.size(1) - edges
    loops = weights.new_full((count + 1,), 1.0 if fill is None else fill)
    if fill is not None:
        loops = loops.index_put((starts[:edges].masked_fill(~is_loop, count),), weights)
    weights = torch.cat([weights.masked_fill(is_loop, 0), loops[:count]])
    exact = weights.to(torch.promote_types(weights.dtype, torch.float32))
    scales = exact.new_zeros(count).index_add(0, ends, exact).pow(-0.5)
    scales = scales.masked_fill(scales == torch.inf, 0)
    return (scales.index_select(0, starts) * exact * scales.index_select(0, ends)).to(weights.dtype)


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
    count = min(part.size(0) for part in (x if isinstance(x, tuple | list) else [x]) if part is not None)
    both, is_loop = _with_loops(tracer, edge_index, count)
    if edge_attr is not None and layer.lin_edge is not None:
        # The old loops go to a spare row, so that they have no part in what the new ones get.
        ends = edge_index.masked_fill(is_loop | (edge_index[1] >= count), count)
        filled = compute_loop_attr(ends, edge_attr, count + 1, False, layer.fill_value)
        edge_attr = torch.cat([edge_attr, filled[:count]])
    else:
        edge_attr = None
    is_ignored = nn.functional.pad(is_loop, (0, count))[:, None]

    def without_loops(scores: Tensor, *rest: Any) -> Tensor:
        return softmax(scores.masked_fill(is_ignored, torch.finfo(scores.dtype).min), *rest)

    plain = twin(layer, add_self_loops=False)
    vars(plain)["edge_update"] = types.MethodType(_calling(update, softmax=without_loops), layer)
    return type(layer).forward(plain, x, both, edge_attr)


def _han(tracer: Tracer, layer: Any, *args: Any, **kwargs: Any) -> Any:
    """HAN weighs each relation by a mean over all nodes, which `exact=False` takes over fewer."""
    if len(args) + len(kwargs) != 2 or is_hooked(layer.k_lin) or not tracer.defers_mixing:
        return None

    def build(parts: list[Any], vector: Tensor, linear: nn.Module) -> Handle | None:
        given = [own for part in parts if (own := _matrix(tracer, part))]
        if not given or len(given) < len(parts):
            return None
        fixed = frozen(linear)

        def compute(*tensors: Tensor) -> Any:
            return han_conv.group([*tensors], vector, fixed)[0] if len(tensors[0]) else tensors[0]

        kind = Mixed if len(given) > 1 else RowOp  # a lone relation has the weight 1 in any case
        node = kind(tracer.site(), compute, given, given[0].sample, 0, [vector, *fixed.parameters()])
        node.row_work = len(given) * node.width**2
        handle = tracer.handle(node)
        tracer.made(node, han_conv.group)
        return handle

    def group(*given: Any) -> tuple[Any, Any]:
        handle = tracer.quietly(build, *given)
        return han_conv.group(*given) if handle is None else (handle, None)

    return _calling(HANConv.forward, group=group)(layer, *args, **kwargs)


def _calling(function: Any, **others: Any) -> Any:
    """Return a function that calls some others in place of the globals of those names."""
    return types.FunctionType(function.__code__, function.__globals__ | others, None, function.__defaults__)


_STAND_INS: dict[type, Callable[..., Any]] = {
    SAGEConv: _sage,
    aggr.MeanAggregation: _mean,
    GCNConv: _gcn,
    GATConv: _gat,
    GATv2Conv: _gat,
    HANConv: _han,
}
