"""Reads the arguments that say how to sample."""

import dataclasses
import functools
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch_geometric.sampler.base import SubgraphType

from gpusample.adapter.arguments import Arguments
from gpusample.adapter.attributes import sliced_axis
from gpusample.adapter.levels import is_per_edge
from gpusample.adapter.structure import GraphData, Structure, label, storages_of
from gpusample.adapter.times import common_dtype, read_times, read_window, shared_keys
from gpusample.adapter.values import check_length, describe_value, read_weights
from gpusample.core.edge_types import is_reverse, reverse_of, running_back, twins
from gpusample.core.plan import Mirror
from gpusample.core.reporting import warn_once
from gpusample.core.times import TimeRule
from gpusample.engine.request import Sampling
from gpusample.graph.relations import EdgeList
from gpusample.memory.sharing import snapshot


@dataclass(frozen=True, eq=False)
class Options:
    """How to sample, and the times and weights to do it by."""

    sampling: Sampling  # without fanouts, which may change between epochs
    edges: tuple[EdgeList, ...]  # with their times and weights
    node_times: dict[int, Tensor]  # their keys, by node type
    time_attr: str | None
    time_rule: TimeRule = TimeRule()  # noqa: RUF009
    # Sorted hashes of timed edges, which a sampler makes for its first links: see timed_links.py.
    edge_hashes: dict[object, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def temporal(self) -> bool:
        return self.time_attr is not None

    @functools.cached_property
    def on_host(self) -> "Options":
        """With copies of the nodes' times, for reading many lists of seeds without the device."""
        times = {node_type: snapshot(own) for node_type, own in self.node_times.items()}
        return dataclasses.replace(self, node_times=times)


def read_options(given: Arguments, data: GraphData, structure: Structure) -> Options:
    known = [member.value for member in SubgraphType]
    subgraph_type = getattr(given.subgraph_type, "value", given.subgraph_type)
    if subgraph_type not in known:
        raise ValueError(f"subgraph_type={given.subgraph_type!r} is not one of {known}")
    if not given.directed:
        warn_once("directed=False is deprecated: use subgraph_type='induced'")
        subgraph_type = "induced"
    if given.temporal_strategy not in ("uniform", "last"):
        raise ValueError(
            f"temporal_strategy={given.temporal_strategy!r} is not 'uniform' or 'last'"
        )
    temporal = given.time_attr is not None
    if given.time_window is not None and not temporal:
        raise ValueError("time_window needs time_attr, which is not set")
    if not isinstance(given.strict_time, bool | np.bool_ | None):
        found = describe_value(given.strict_time)
        raise TypeError(f"strict_time must be True, False or None, not {found}")
    if given.strict_time and not temporal:
        raise ValueError("strict_time needs time_attr, which is not set")

    _check_strategy(given)

    edges, node_times = list(structure.edges), dict[int, Tensor]()
    time_dtype = torch.int64
    if given.time_attr is not None:
        node_times, edge_times, time_dtype = _read_times(given.time_attr, data, structure)
        for relation, (source, _) in enumerate(structure.shape.ends):
            times = node_times.get(source) if node_times else edge_times.get(relation)
            of_nodes = times is not None and bool(node_times)
            edges[relation] = dataclasses.replace(edges[relation], times=times, node_times=of_nodes)
    if given.weight_attr is not None:
        for relation, weights in read_edge_weights(given.weight_attr, data, structure).items():
            edges[relation] = dataclasses.replace(edges[relation], weights=weights)
    window = read_window(given.time_window)
    strict = None if given.strict_time is None else bool(given.strict_time)
    sampling = Sampling(
        replace=bool(given.replace),
        disjoint=bool(given.disjoint) or temporal,
        newest=temporal and given.temporal_strategy == "last",
        window=window,
        strict_time=strict,
        subgraph_type=str(subgraph_type),
        mirrors=_pair_up(structure) if subgraph_type == "bidirectional" else (),
        strategy=given.strategy,
    )
    rule = TimeRule(time_dtype, window, strict)
    return Options(sampling, tuple(edges), node_times, given.time_attr, rule)


def _check_strategy(given: Arguments) -> None:
    if given.strategy not in ("uniform", "labor"):
        raise ValueError(f"strategy={given.strategy!r} is not 'uniform' or 'labor'")
    apart = "gives each seed its own nodes, so that there are none to share"
    for name, is_set, reason in (
        ("time_attr", given.time_attr is not None, apart),
        ("disjoint=True", given.disjoint, apart),
        ("replace=True", given.replace, "may draw an edge twice, while an edge has one number"),
        ("weight_attr", given.weight_attr is not None, "favours some edges, and it is uniform"),
    ):
        if is_set and given.strategy == "labor":
            raise ValueError(f"strategy='labor' cannot be used with {name}, which {reason}")


def _read_times(
    key: str, data: GraphData, structure: Structure
) -> tuple[dict[int, Tensor], dict[int, Tensor], torch.dtype]:
    """Return the keys of the times of node types and of relations, and the dtype of the times."""
    node_storages, edge_storages = storages_of(data)
    shape = structure.shape
    if not structure.hetero and key in node_storages[None]:
        size, _ = sliced_axis(data, node_storages[None], key) or (-1, 0)
        per_edge = is_per_edge(key, size, shape.num_nodes[0], shape.num_edges[0])
        (node_storages if per_edge else edge_storages).clear()
    values, times = {}, {}
    nodes, edges = dict[int, str](), dict[int, str]()  # the attributes' names
    for names, storages, owners, sizes, per in (
        (nodes, node_storages, structure.node_types, shape.num_nodes, "node"),
        (edges, edge_storages, structure.edge_types, shape.num_edges, "edge"),
    ):
        for number, owner in enumerate(owners):
            if key in storages.get(owner, ()):
                name = names[number] = label(key, owner)
                values[name] = storages[owner][key]
                times[name] = read_times(values[name], name)
                check_length(times[name], name, sizes[number], per)
    if not nodes and not edges:
        raise ValueError(
            f"time_attr={key!r} is not an attribute of the graph, which has {sorted(data.keys())}"
        )
    if nodes and edges:
        raise ValueError(f"time_attr={key!r} is on node types and on edge types: keep one kind")
    _check_reverses(key, structure, edges)
    floating = (dtype := common_dtype(times)).is_floating_point
    keys = {name: shared_keys(values[name], times[name], name, floating) for name in times}
    node_keys, edge_keys = ({n: keys[name] for n, name in own.items()} for own in (nodes, edges))
    return node_keys, edge_keys, dtype


def _check_reverses(key: str, structure: Structure, timed: Collection[int]) -> None:
    """Refuse reverse edges whose times are missing or wrong, since the future would show."""
    for number in timed:
        if key in getattr(structure.edges[number].content, "unpaired", ()):
            raise ValueError(
                f"the graph was made undirected without regard to {key!r}, so some edges have only "
                f"a later reverse: prepare it again with time_attr={key!r}"
            )
    edge_types = structure.named_edge_types
    for edge_type in [edge_types[number] for number in timed] if structure.hetero else ():
        for twin in twins(edge_type, edge_types):
            number = edge_types.index(twin)
            if number not in timed and structure.shape.num_edges[number]:
                raise ValueError(
                    f"{label(key, edge_type)} has times, but the reverse type {twin} has none, so "
                    f"seeds would see future edges through it: set {label(key, twin)} too"
                )


def read_edge_weights(key: str, data: GraphData, structure: Structure) -> dict[int, Tensor]:
    storages = storages_of(data)[1]
    weights = {
        number: read_weights(
            storages[owner][key], label(key, owner), structure.shape.num_edges[number], "edge"
        )
        for number, owner in enumerate(structure.edge_types)
        if key in storages.get(owner, ())
    }
    if not weights:
        raise ValueError(
            f"weight_attr={key!r} is not an edge attribute of the graph, "
            f"which has {sorted(data.keys())}"
        )
    return weights


def _pair_up(structure: Structure) -> tuple[Mirror, ...]:
    """Finds each edge type's reverse by PyG's rules."""
    if not structure.hetero:
        return (Mirror(0, 0, edge_ids=True),)
    edge_types, mirrors = structure.named_edge_types, []
    for relation, edge_type in enumerate(edge_types):
        opposite = running_back(edge_type, edge_types)
        if is_reverse(edge_type):
            continue
        if reverse_of(edge_type) in edge_types:
            mirrors.append(Mirror(relation, edge_types.index(reverse_of(edge_type)), mutual=True))
        elif edge_type in opposite:
            mirrors.append(Mirror(relation, relation))
        elif len(opposite) == 1:
            mirrors.append(Mirror(relation, edge_types.index(opposite[0])))
        else:
            warn_once(f"the edge type {edge_type} has no reverse type, so it stays one-way")
    # A type takes the mirrors of drawn edges alone, so it comes before its partner is merged.
    return tuple(sorted(mirrors, key=lambda mirror: mirror.mutual))
