"""Proves from a layer's operations that a node's output needs only its in-edges and their sources.

The layer runs on shadows, which have no values that could hide anything, and each operator must
have a rule. It runs twice, at the whole graph's size and at a small one, and must do the same both
times, since a batch has yet another size.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import JumpingKnowledge, MessagePassing, aggr

from gpusample.layerwise.interpreter import Sizes, Trace, tracing
from gpusample.layerwise.layers import TARGETS, GraphLayer, RowLayer
from gpusample.layerwise.shadows import Ids, Plain, Rows, Shadow, shadow
from gpusample.layerwise.steps import modules_of
from gpusample.nn import report
from gpusample.nn.modules import Snapshot, intercepting, twin
from gpusample.nn.values import Untraceable

_SMALL = (53, 59, 211)


def prove_graph_layer(
    layer: GraphLayer, like: dict[str, Tensor], sizes: Sizes, distinct: bool
) -> bool:
    """Raises `Untraceable` unless the layer is local. `like` has rows like those of its inputs.

    Returns whether the layer is PyG's own, or its edges meet in one call of its aggregation alone.
    """

    def run(trace: Trace) -> object:
        sources, targets, count = trace.sizes
        x: Any = _input(like["x"], sources)
        x = (x, _input(like[TARGETS], targets)) if TARGETS in like else x
        edge_index = shadow((2, count), torch.int64, Rows(1, (count,), ids=Ids.ENDS))
        edges = {key: _input(like[key], count) for key in layer.keys}
        if layer.loop_weight is None:
            return layer.function(x, edge_index, **edges)
        edges["edge_weight"] = shadow((count,), torch.float32, Rows(0, (count,)))
        return _normalised(layer.local, x, edge_index, edges)

    trace = _prove(run, layer.function, sizes, distinct)
    if trace.called == [layer.function] and not trace.scatters:
        return True
    return trace.called == [getattr(layer.function, "aggr_module", None)] and not trace.scatters


def prove_row_layer(layer: RowLayer, like: Sequence[Tensor], count: int) -> None:
    """Raises `Untraceable` unless each row of the output depends on that row of the inputs."""

    def run(trace: Trace) -> object:
        return layer.function(*(_input(rows, trace.sizes[1]) for rows in like))

    _prove(run, layer.function, (count, count, 0), False)


def _input(like: Tensor, count: int) -> Shadow:
    return shadow((count, *like.shape[1:]), like.dtype, Rows(0, (count,)))


def _normalised(layer: Any, x: Any, edge_index: Shadow, edges: dict[str, Shadow]) -> object:
    """Calls a layer whose edges are normalised beforehand, so it must pass them on as they are."""
    weights = edges["edge_weight"]
    kinds = edge_index.kind, weights.kind

    def propagate(given: object, *args: Any, **kwargs: Any) -> object:
        if given is not edge_index or kwargs.get("edge_weight") is not weights:
            raise Untraceable("it changes the edges or the weights that it normalises by degree")
        edge_index.kind, weights.kind = kinds
        out = layer.propagate(given, *args, **kwargs)
        edge_index.kind = weights.kind = Plain.SEALED
        return out

    edge_index.kind = weights.kind = Plain.SEALED
    return twin(layer, propagate=propagate)(x, edge_index, **edges)


def _prove(run: Callable[[Trace], object], layer: object, sizes: Sizes, distinct: bool) -> Trace:
    modules, traces = modules_of(layer), []
    taken = [m for m in modules if isinstance(m, MessagePassing | aggr.Aggregation)]
    taken += [m for m in modules if type(m) is JumpingKnowledge]
    for own in (_SMALL, sizes):
        traces.append(trace := Trace(_told_apart(own, distinct), layer))
        snapshot = Snapshot(modules)
        try:
            with intercepting(taken, trace.call), tracing(trace):
                out = run(trace)
        except Exception as error:
            raise Untraceable(trace.failure or f"at {report.line_of(error)}, {error}") from error
        finally:
            snapshot.restore_attributes()
        if trace.failure:  # which the layer has caught
            raise Untraceable(trace.failure)
        expected, kind = Rows(0, (trace.sizes[1],)), getattr(out, "kind", None)
        if not (kind is Plain.UNIFORM or (isinstance(kind, Rows) and kind[:3] == expected[:3])):
            raise Untraceable("the rows of its output are not the nodes in their order")
        if isinstance(kind, Rows) and kind.ids:
            raise Untraceable("it returns the nodes' positions, which differ in a batch")
    if traces[0].history != traces[1].history:
        raise Untraceable("what it computes depends on the number of nodes or edges")
    return traces[1]


def _told_apart(sizes: Sizes, distinct: bool) -> Sizes:
    """Nearly the same sizes, all different, and none so small that it would broadcast."""
    sources, targets, edges = (max(size, 3) for size in sizes)
    sources = sources + (sources == targets) if distinct else targets
    while edges in (sources, targets):
        edges += 1
    return sources, targets, edges
