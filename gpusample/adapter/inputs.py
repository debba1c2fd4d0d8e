"""Reads `input_nodes` and its companions."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch_geometric.sampler import EdgeSamplerInput, NodeSamplerInput

from gpusample.adapter.arguments import NodeArguments
from gpusample.adapter.options import Options
from gpusample.adapter.structure import NodeType, OwnerType, Structure
from gpusample.adapter.values import (
    as_integers,
    as_tensor,
    check_length,
    describe_value,
    flat,
    is_integer,
    own_copy,
    read_input_times,
)
from gpusample.core.reporting import warn_once
from gpusample.core.seeds import LinkSeeds, NodeSeeds, Seeds, Side
from gpusample.graph.csr import check_ids
from gpusample.memory.sharing import snapshot


@dataclass(frozen=True, eq=False)
class Inputs:
    """What a loader iterates over, checked, on the host."""

    seeds: Seeds
    input_type: OwnerType  # the node or edge type whose storage describes a batch's inputs
    replaced: tuple[str, ...]  # keys of that storage that a batch does not inherit
    stale: tuple[str, ...] = ()  # and those that it inherits only if they are sliced
    columns: tuple[str, ...] = ()  # a batch's fields that were given with the shape [n, 1]
    named_exclusions: tuple[int, ...] = ()  # before chains of mirrors add to them; states have it

    def for_pyg(self) -> NodeSamplerInput | EdgeSamplerInput:
        """As the `input_data` of PyG's loaders."""
        seeds, ids = self.seeds, [side.ids for side in self.seeds.sides]
        if isinstance(seeds, LinkSeeds):
            return EdgeSamplerInput(
                seeds.input_ids, *ids, seeds.labels, seeds.times, self.input_type
            )
        nodes = torch.arange(seeds.count, device="cpu") if ids[0] is None else ids[0]
        times = seeds.times if seeds.reports_times else None
        return NodeSamplerInput(seeds.input_ids, nodes, times, self.input_type)


def read_input_ids(value: object, count: int) -> Tensor | None:
    if value is None:
        return None
    input_ids = as_tensor(value, "input_id")
    check_length(flat(input_ids), "input_id", count, "input")
    return input_ids


def columns_of(times: object, *fields: str) -> tuple[str, ...]:
    """The fields that show these times, if they are a column: PyG hands it on as one."""
    return fields if times is not None and as_tensor(times, fields[0]).dim() == 2 else ()


def read_node_inputs(given: NodeArguments, structure: Structure, options: Options) -> Inputs:
    name, nodes = _split_type(given.input_nodes, structure)
    number = structure.node_type(name, "input_nodes")
    count = structure.shape.num_nodes[number]
    ids = input_ids = None
    if nodes is not None:
        ids, from_mask = _read_nodes(nodes, count, name)
        count, input_ids = len(ids), ids if from_mask else None
    if given.input_id is not None:
        input_ids = read_input_ids(given.input_id, count)

    times = None
    if given.input_time is not None:
        if not options.temporal:
            raise ValueError("'input_time' is set while 'time_attr' is not set")
        times = read_input_times(given.input_time, "input_time", count, "seed")
    elif number in options.node_times:
        own = options.node_times[number]
        times = snapshot(own) if ids is None else own_copy(own[ids.to(own.device)])
    elif options.temporal:
        whose = "the seeds" if name is None else f"seeds of type {name!r}"
        raise ValueError(f"{whose} have no {given.time_attr!r} of their own: pass input_time")

    if structure.hetero and all(target != number for _, target in structure.shape.ends):
        warn_once(
            f"no edge type points at the seeds' type {name!r}, so batches will have no edges. "
            "Add reverse edge types, for example with torch_geometric.transforms.ToUndirected."
        )
    timed = given.input_time is not None
    seeds = NodeSeeds(count, (Side(number, ids),), times, timed, input_ids)
    written = ("input_id", "batch_size", *["seed_time"] * timed)
    return Inputs(seeds, name, written, columns=columns_of(given.input_time, "seed_time"))


def _split_type(value: Any, structure: Structure) -> tuple[NodeType, object]:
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


def _read_nodes(value: object, num_nodes: int, node_type: NodeType) -> tuple[Tensor, bool]:
    """The seeds, and whether they were given as a mask."""
    if isinstance(value, range) and value:  # before it is listed
        check_ids(
            as_tensor([value[0], value[-1]], "input_nodes"), num_nodes, "input_nodes", node_type
        )
    nodes = as_tensor(value, "input_nodes").cpu()
    if nodes.is_floating_point() and len(flat(nodes).shape) == 1:
        # With an entry for each node, floats may as well be features or a mask.
        per_node = len(nodes) == num_nodes > 1 and (nodes.dim() > 1 or nodes.max() <= 1)
        nodes = nodes if per_node else as_integers(value, "input_nodes").cpu()
    if not nodes.is_floating_point():
        nodes = flat(nodes)  # as from mask.nonzero()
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
