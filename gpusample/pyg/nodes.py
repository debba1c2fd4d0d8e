"""Reads lists of nodes: `input_nodes` with its times and ids, and the `nodes` of `refresh`."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.sampler import EdgeSamplerInput, NodeSamplerInput

from gpusample.core.reporting import warn_once
from gpusample.core.seeds import MixedSeeds, NodeSeeds, SeedList, Seeds
from gpusample.core.times import floats_of
from gpusample.engine.config import SamplerConfig
from gpusample.pyg.config import ONE_TYPE
from gpusample.pyg.graph import NodeType, Structure, TypeName
from gpusample.pyg.times import at_times, read_seed_times
from gpusample.pyg.values import (
    as_integers,
    as_tensor,
    check_length,
    describe_value,
    flat,
    is_integer,
    own_copy,
    short_list,
)
from gpusample.storage.csr import check_ids

_NUMBERS = int, float
_WRITTEN = "input_id", "batch_size"
_WRITTEN_WITH_TIMES = (*_WRITTEN, "seed_time")


@dataclass(frozen=True, eq=False)
class LoaderInputs:
    """What a loader iterates over, checked, on the host."""

    seeds: Seeds
    type_names: tuple[TypeName, ...]  # the types whose storages describe a batch's inputs
    replaced: tuple[str, ...]  # keys of those storages that a batch does not inherit
    stale: tuple[str, ...] = ()  # keys that it inherits only if they are sliced
    columns: tuple[str, ...] = ()  # a batch's fields that were given with the shape [n, 1]

    def for_pyg(self) -> NodeSamplerInput | EdgeSamplerInput:
        """Return the inputs in the form of the `input_data` of PyG's loaders."""
        seeds, ids = self.seeds, [seed_list.ids for seed_list in self.seeds.seed_lists]
        if seeds.are_mixed:
            raise AttributeError(f"input_data {ONE_TYPE}: read input_nodes")
        if len(ids) == 2:
            return EdgeSamplerInput(
                seeds.input_ids, *ids, seeds.labels, seeds.given_times(), self.type_names[0]
            )
        nodes = torch.arange(seeds.count, device="cpu") if ids[0] is None else ids[0]
        times = seeds.given_times() if seeds.reports_times else None
        return NodeSamplerInput(seeds.input_ids, nodes, times, self.type_names[0])


def read_input_ids(value: object, count: int, name: str = "input_id") -> Tensor | None:
    if value is None:
        return None
    input_ids = as_tensor(value, name)
    check_length(flat(input_ids), name, count, "input")
    return input_ids


def columns_of(times: object, *fields: str) -> tuple[str, ...]:
    """Return `fields` if `times` is a column, since PyG then hands them on as columns."""
    if times is None or _is_one_number(times):
        return ()
    return fields if (getattr(times, "ndim", 0) or as_tensor(times, fields[0]).ndim) == 2 else ()


class NamedArgument(NamedTuple):
    """An argument, with the name that messages call it by."""

    name: str
    value: Any

    def of_type(self, node_type: NodeType) -> "NamedArgument":
        """Return the argument's entry for a node type if it is a dict, and else the argument."""
        if not isinstance(self.value, dict):
            return self
        return NamedArgument(f"{self.name}[{node_type!r}]", self.value.get(node_type))


def read_nodes(
    nodes: NamedArgument,
    times: NamedArgument,
    input_ids: NamedArgument,
    structure: Structure,
    config: SamplerConfig,
) -> LoaderInputs:
    """Check seeds of one type or several, with their times and ids, and return the inputs."""
    if input_ids.value is None:
        usual = _read_usual(nodes, times, structure, config)
        if usual:
            return usual
    by_type = _split_types(nodes, structure)
    for other in times, input_ids:
        if isinstance(other.value, dict):
            if unknown := other.value.keys() - by_type.keys():
                name = unknown.pop()
                raise ValueError(f"{other.name} names {name!r}, which is no type of {nodes.name}")
        elif len(by_type) > 1 and not (other.value is None or _is_one_number(other.value)):
            raise TypeError(
                f"{other.name} must be a dict by node type, as {nodes.name} is, "
                f"not {describe_value(other.value)}"
            )
    if times.value is not None and not config.is_temporal:
        raise ValueError(f"'{times.name}' is set while 'time_attr' is not set")
    each = [
        _read_type(name, own, times.of_type(name), input_ids.of_type(name), structure, config)
        for name, own in by_type.items()
    ]
    seeds = _with_periods(each[0] if len(each) == 1 else _joined(each), config)
    given_times = (times.of_type(name).value for name in by_type)
    columns = [columns_of(own, "seed_time") for own in given_times]
    written = _WRITTEN_WITH_TIMES if seeds.reports_times else _WRITTEN
    return LoaderInputs(seeds, tuple(by_type), written, (), min(columns))


def _read_usual(
    nodes: NamedArgument, times: NamedArgument, structure: Structure, config: SamplerConfig
) -> LoaderInputs | None:
    """Return the inputs of a usual request, a few ids with their times, or else None.

    The general way would take as long as sampling from them.
    """
    name, value, timed = None, nodes.value, config.is_temporal
    if type(value) is tuple and len(value) == 2 and type(value[0]) is str:
        name, value = value
    if name not in structure.node_types or timed == (times.value is None):
        return None
    number, ids = structure.node_types.index(name), short_list(value)
    if not (ids and 0 <= min(ids) <= max(ids) < structure.shape.num_nodes[number]):
        return None
    listed_times = short_list([times.value] * len(ids) if type(times.value) is int else times.value)
    if timed and not (listed_times and len(listed_times) == len(ids)):
        return None
    _warn_if_unreached(name, number, config)
    seed_list = SeedList(number, torch.from_numpy(np.array(ids, np.int64)))
    own = torch.from_numpy(np.array(listed_times, np.int64)) if timed else None
    seeds = _with_periods(NodeSeeds(len(ids), (seed_list,), own, timed), config)
    return LoaderInputs(seeds, (name,), _WRITTEN_WITH_TIMES if timed else _WRITTEN)


def _with_periods(seeds: Seeds, config: SamplerConfig) -> Seeds:
    """Return seeds with the period that each may sample from.

    Their `times` must still be the user's numbers.
    """
    return at_times(seeds, seeds.times, config.time_rule, bool(config.time_rule.strict))


def _is_one_number(value: object) -> bool:
    return isinstance(value, _NUMBERS) or getattr(value, "ndim", None) == 0


def _read_type(
    name: NodeType,
    nodes: NamedArgument,
    given_times: NamedArgument,
    given_ids: NamedArgument,
    structure: Structure,
    config: SamplerConfig,
) -> NodeSeeds:
    number = structure.node_type(name, nodes.name)
    count = structure.shape.num_nodes[number]
    ids = input_ids = None
    if nodes.value is not None:
        ids, from_mask = read_ids(nodes, count, name)
        count, input_ids = len(ids), ids if from_mask else None
    if given_ids.value is not None:
        input_ids = read_input_ids(given_ids.value, count, given_ids.name)

    times = None
    if given_times.value is not None:
        times = read_seed_times(
            given_times.value, given_times.name, count, "seed", config.time_rule
        )
    elif (own := config.node_times.get(number)) is not None:
        times = own if ids is None else own_copy(own[ids])
        times = floats_of(times) if config.time_rule.dtype.is_floating_point else times
    elif config.is_temporal:
        whose = "the seeds" if name is None else f"seeds of type {name!r}"
        raise ValueError(
            f"{whose} have no {config.time_attr!r} of their own: pass {given_times.name}"
        )

    _warn_if_unreached(name, number, config)
    return NodeSeeds(
        count, (SeedList(number, ids),), times, given_times.value is not None, input_ids
    )


def _warn_if_unreached(name: NodeType, number: int, config: SamplerConfig) -> None:
    if name is not None and all(target != number for _, target in config.shape.ends):
        warn_once(
            f"no edge type points at the seeds' type {name!r}, so batches will have no edges. "
            "Add reverse edge types, for example with torch_geometric.transforms.ToUndirected."
        )


def _joined(each: list[NodeSeeds]) -> MixedSeeds:
    """Join several types' seeds into one list. Each keeps the `input_id` it would have alone."""

    def join(tensors: list[Tensor | None]) -> Tensor:
        pairs = zip(tensors, each, strict=True)
        pieces = [torch.arange(s.count, device="cpu") if t is None else t.cpu() for t, s in pairs]
        if len({piece.shape[1:] for piece in pieces}) > 1:
            raise ValueError("input_id must be a column for every node type, or for none")
        if len({piece.is_floating_point() for piece in pieces}) > 1:  # torch would choose float32
            pieces = [piece.double() for piece in pieces]
        with torch.inference_mode(False):
            return torch.cat(pieces)

    ids = join([seeds.seed_lists[0].ids for seeds in each])
    ends = [*itertools.accumulate(seeds.count for seeds in each)]
    return MixedSeeds(
        ends[-1],
        tuple(SeedList(seeds.seed_lists[0].node_type, ids) for seeds in each),
        None if each[0].times is None else join([seeds.times for seeds in each]),
        any(seeds.reports_times for seeds in each),
        join([seeds.input_ids for seeds in each]),
        ends=tuple(ends),
    )


def _split_types(nodes: NamedArgument, structure: Structure) -> dict[NodeType, NamedArgument]:
    argument, value = nodes
    by_type: dict[NodeType, NamedArgument] = {None: nodes}
    if isinstance(value, dict):
        by_type = {name: nodes.of_type(name) for name in value}
    elif isinstance(value, str):
        by_type = {value: NamedArgument(argument, None)}
    elif isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[0], str):
        by_type = {value[0]: NamedArgument(argument, value[1])}
    if not by_type:
        raise ValueError(f"{argument} is an empty dict: name at least one node type")
    if structure.hetero and None in by_type:
        raise ValueError(
            f"{argument} must be a node type or (node type, nodes), or a dict of those, because "
            f"the graph is heterogeneous; it has {list(structure.node_types)}"
        )
    if not structure.hetero and (named := by_type.keys() - {None}):
        name = named.pop()
        raise ValueError(f"{argument} names the node type {name!r}, but the graph has no types")
    return by_type


def read_ids(given: NamedArgument, num_nodes: int, node_type: NodeType) -> tuple[Tensor, bool]:
    """Return checked node ids on the host, and whether they were given as a mask."""
    name, value = given
    if isinstance(value, range) and value:  # before it is listed
        check_ids(as_tensor([value[0], value[-1]], name), num_nodes, name, node_type)
    nodes = as_tensor(value, name).cpu()
    if nodes.is_floating_point() and len(flat(nodes).shape) == 1:
        # With an entry for each node, floats may as well be features or a mask.
        per_node = len(nodes) == num_nodes > 1 and (nodes.dim() > 1 or nodes.max() <= 1)
        nodes = nodes if per_node else as_integers(value, name).cpu()
    if not nodes.is_floating_point():
        nodes = flat(nodes)  # as from mask.nonzero()
    if nodes.dtype == torch.uint8 and nodes.shape == (num_nodes,) and bool((nodes <= 1).all()):
        nodes = nodes.bool()
    if nodes.dtype == torch.bool:
        check_length(nodes, f"{name}, being a mask,", num_nodes, "node")
        return own_copy(nodes.nonzero().view(-1)), True
    if nodes.dim() != 1 or (len(nodes) and not is_integer(nodes)):
        raise TypeError(
            f"{name} must be a list of node ids or a boolean mask, not {describe_value(nodes)}"
        )
    ids = own_copy(nodes)
    check_ids(ids, num_nodes, name, node_type)
    return ids, False


def read_rows(nodes: Any, structure: Structure) -> dict[int, Tensor]:
    """Return the `nodes` of `refresh` by node type, as checked ids on the host."""
    typed = isinstance(nodes, tuple | list) and len(nodes) == 2 and isinstance(nodes[0], str)
    pairs = nodes.items() if isinstance(nodes, Mapping) else [nodes if typed else (None, nodes)]
    rows = {}
    for name, value in pairs:
        if name is None and structure.hetero:
            raise ValueError(
                "nodes must be (node type, nodes) or a dict of nodes by type, because the graph "
                f"is heterogeneous; it has {list(structure.node_types)}"
            )
        if name is not None and not structure.hetero:
            raise ValueError(f"nodes names the node type {name!r}, but the graph has no types")
        number = structure.node_type(name, "nodes")
        one = type(value) is int or getattr(value, "ndim", None) == 0
        given = NamedArgument("nodes", [value] if one else value)
        rows[number], _ = read_ids(given, structure.shape.num_nodes[number], name)
    return rows
