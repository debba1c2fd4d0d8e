"""`inference`: traces a model on the whole graph, and computes its output a block at a time."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from gpusample.backends.select import choose_device
from gpusample.engine.prefetch import free_workspaces
from gpusample.nn.arguments import field
from gpusample.nn.inference.fields import GraphFields
from gpusample.nn.inference.memory import Memory
from gpusample.nn.inference.model import (
    ModelInputs,
    calls_of,
    device_of,
    evaluating,
    modules_of,
    read_inputs,
)
from gpusample.nn.inference.tracer import GraphTracer
from gpusample.nn.tracing import layers
from gpusample.nn.tracing.entrances import tracing
from gpusample.nn.tracing.handles import Handle
from gpusample.nn.tracing.lines import format_line, line_of
from gpusample.nn.tracing.modules import ModuleState, intercepting
from gpusample.nn.tracing.nodes import Node
from gpusample.nn.tracing.tensors import find_nested, map_nested
from gpusample.pyg.graph import data_device
from gpusample.pyg.private import raw_stores
from gpusample.storage.placement import parse_budget


def inference(
    model: Any,
    data: Any,
    inputs: Sequence[str] | Mapping[str, str] | None = None,
    *,
    edge_attrs: Iterable[str] | None = None,
    memory_budget: int | str | None = None,
    progress: bool | None = None,
) -> Any:
    """Return the model's output on the whole graph in eval mode, computed a block at a time.

        predictions = inference(model, data).argmax(-1)

    That is `model(data.x, data.edge_index)`, or the same with dicts by type. It runs on the device
    of the model's parameters. The result has a row per node, and is on that device if it fits there
    and on the CPU otherwise. An operation that `trim` has no rule for gets all rows at once. If
    those do not fit in memory, the model is refused with a `ValueError` that names the line.

    Args:
        model: A module, whose required parameters get the fields of their names as under `trim`.
            Or a list of layers: those with an `edge_index` argument pass messages, and other
            modules and functions are given the rows alone.
        data: A `Data` or `HeteroData` object, or a graph from `gpusample.load`.
        inputs: The names of the fields to pass, in order, or a dict from parameter to field. It is
            needed if an optional parameter, such as `edge_weight`, has the name of a field.
        edge_attrs: Another way to say that for fields that start with `edge_`: those that layers
            get, if they have an argument of the same name.
        memory_budget: The device memory to use, in bytes or like "8GiB". None is most of what is
            free. On the CPU it bounds the batches only.
        progress: A bar. None shows it on a terminal or notebook after a second of work.
    """
    if inputs is not None and edge_attrs is not None:
        raise ValueError("inputs and edge_attrs both say which fields to pass: give only inputs")
    source, budget = GraphFields(data, edge_attrs), parse_budget(memory_budget)
    modules, shape = modules_of(model), source.shape
    device = choose_device(device_of(modules), data_device(source.data)).device
    calls = calls_of(model, read_inputs(inputs, source.names), source.names, source.edge_attrs)
    if device.type == "cuda":
        free_workspaces()  # or it would count as taken
    memory = Memory(device, budget, sum(shape.num_edges) + sum(shape.num_nodes))
    tracer = GraphTracer([*shape.num_nodes, *shape.num_edges], memory, progress)
    with evaluating(modules):
        out = _traced(calls, source, tracer, modules)
        kept = tracer.held()  # by a hook, say
        tracer.store([*find_nested(out, Node), *(handle.node for handle in kept)], progress)
        tracer.share(kept, lambda: "a hook keeps a tensor")
    return map_nested(out, Node, lambda node: node.tensor)


def _traced(
    calls: list[tuple[Any, ModelInputs]],
    source: GraphFields,
    tracer: GraphTracer,
    modules: list[nn.Module],
) -> Any:
    """Return the model's output with nodes for its handles, and undo what it has assigned."""
    keys = {key for _, own in calls for key in (*own.ordered, *own.named.values())}
    graph, snapshot = source.traced(tracer, keys), ModuleState(modules)
    try:
        with intercepting(filter(layers.is_intercepted, modules), tracer.call), tracing(tracer):
            out = _run_model(calls, graph)
    except (torch.OutOfMemoryError, OSError):
        raise
    except Exception as error:
        name = getattr(calls[0][0], "__name__", type(calls[0][0]).__name__)
        raise ValueError(
            f"inference cannot run {name if len(calls) == 1 else 'the layers'}: at "
            f"{format_line(line_of(error))}, {error}"
        ) from error
    finally:
        snapshot.restore_attributes()
    return map_nested(out, Handle, lambda handle: handle.node)


def _run_model(calls: list[tuple[Any, ModelInputs]], graph: Any) -> Any:
    stores, result = raw_stores(graph), list[Any]()

    def read(key: str | None) -> Any:
        return graph if key is None else field(stores, key)

    for part, given in calls:
        named = {name: read(key) for name, key in given.named.items()}
        result = [part(*result, *map(read, given.ordered), **named)]
    return result[0]
