"""Reads `input_nodes` and its companions."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpusample.adapter.options import Options
from gpusample.adapter.structure import Structure
from gpusample.adapter.values import (
    as_tensor,
    check_length,
    describe_value,
    is_integer,
    own_copy,
    read_times,
)
from gpusample.core.reporting import warn_once
from gpusample.core.seeds import Seeds, Side
from gpusample.graph.csr import check_ids


@dataclass(frozen=True, eq=False)
class Inputs:
    """What a loader iterates over, checked, on the host."""

    seeds: Seeds
    kind: Any  # the node or edge type whose store describes a batch's inputs
    exclude: list[int]  # by relation, as in Step
    input_ids: Tensor | None = None
    labels: Tensor | None = None
    reports_times: bool = False
    replaced: tuple[str, ...] = ()  # keys of that store that a batch does not inherit


def read_input_ids(value: Any, count: int) -> Tensor | None:
    if value is None:
        return None
    input_ids = as_tensor(value, "input_id")
    check_length(input_ids, "input_id", count, "input")
    return input_ids


def read_node_inputs(loader: Any, structure: Structure, options: Options) -> Inputs:
    name, nodes = _split_type(loader.input_nodes, structure)
    kind = structure.node_type(name, "input_nodes")
    count = structure.shape.num_nodes[kind]
    ids = input_ids = None
    if nodes is not None:
        ids, from_mask = _read_nodes(nodes, count, name)
        count, input_ids = len(ids), ids if from_mask else None
    if loader.input_id is not None:
        input_ids = read_input_ids(loader.input_id, count)

    times = None
    if loader.input_time is not None:
        if not options.temporal:
            raise ValueError("'input_time' is set while 'time_attr' is not set")
        times = own_copy(read_times(loader.input_time, "input_time", count, "seed"))
    elif kind in options.node_times:
        times = own_copy(options.node_times[kind])
        times = times if ids is None else times[ids]
    elif options.temporal:
        seeds = "the seeds" if name is None else f"seeds of type {name!r}"
        raise ValueError(f"{seeds} have no {loader.time_attr!r} of their own: pass input_time")

    if structure.hetero and all(target != kind for _, target in structure.shape.ends):
        warn_once(
            f"no edge type points at the seeds' type {name!r}, so batches will have no edges. "
            "Add reverse edge types, for example with torch_geometric.transforms.ToUndirected."
        )
    return Inputs(
        Seeds(count, (Side(kind, ids),), times),
        name,
        [0] * len(structure.edges),
        input_ids,
        reports_times=loader.input_time is not None,
        replaced=("input_id", "batch_size", *["seed_time"] * (loader.input_time is not None)),
    )


def _split_type(value: Any, structure: Structure) -> tuple[Any, Any]:
    typed = isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[0], str)
    name, nodes = value if typed else (value, None) if isinstance(value, str) else (None, value)
    if structure.hetero and name is None:
        raise ValueError(
            "input_nodes must be a node type or (node type, nodes), because the graph is "
            f"heterogeneous; it has {list(structure.node_types)}"
        )
    if name is not None and not structure.hetero:
        raise ValueError(f"input_nodes names the node type {name!r}, but the graph has no types")
    return name, nodes


def _read_nodes(value: Any, num_nodes: int, node_type: Any) -> tuple[Tensor, bool]:
    """The seeds, and whether they were given as a mask."""
    nodes = as_tensor(value, "input_nodes").cpu()
    if nodes.shape[1:] == (1,) and not nodes.is_floating_point():  # as from mask.nonzero()
        nodes = nodes[:, 0]
    if nodes.dtype == torch.uint8 and nodes.shape == (num_nodes,) and bool((nodes <= 1).all()):
        nodes = nodes.bool()
    if nodes.dtype == torch.bool:
        check_length(nodes, "input_nodes, being a mask,", num_nodes, "node")
        return own_copy(nodes.nonzero().view(-1)), True
    if nodes.dim() != 1 or (len(nodes) and not is_integer(nodes)):
        raise TypeError(
            f"input_nodes must be a list of node ids or a boolean mask, not {describe_value(nodes)}"
        )
    ids = own_copy(nodes)
    check_ids(ids, num_nodes, "input_nodes", node_type)
    return ids, False
