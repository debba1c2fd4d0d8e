"""The types of the public arguments, and the checks that turn options into a `SamplerConfig`."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, FeatureStore, GraphStore, HeteroData
from torch_geometric.sampler import NumNeighbors
from torch_geometric.sampler.base import SubgraphType

from gpusample.core.graph import EdgeType, is_reverse, named_reverses, reverse_of, running_back
from gpusample.core.plan import Mirror
from gpusample.core.reporting import warn_once
from gpusample.core.times import TimeRule
from gpusample.engine.config import Fanouts, SamplerConfig
from gpusample.pyg.attributes import is_per_edge, sliced_axis
from gpusample.pyg.frames import users_key
from gpusample.pyg.graph import GraphData, IndexedGraph, Structure, label, storages_of
from gpusample.pyg.sizes import read_pad
from gpusample.pyg.times import common_dtype, read_times, read_window, shared_keys
from gpusample.pyg.values import check_length, describe_value, read_weights, whole_number
from gpusample.storage.attributes import Attribute
from gpusample.storage.placement import parse_budget
from gpusample.storage.sharing import snapshot

Array: TypeAlias = Tensor | np.ndarray | Sequence[float]
Graph: TypeAlias = Data | HeteroData | IndexedGraph | tuple[FeatureStore, GraphStore]
NumNeighborsLike: TypeAlias = Sequence[int] | Mapping[EdgeType, Sequence[int]] | NumNeighbors
Nodes: TypeAlias = Array | str | tuple[str, Array | None] | Mapping[str, Array | None]
Links: TypeAlias = Array | Sequence[Array] | EdgeType | tuple[EdgeType, Array | None]
Times: TypeAlias = float | Array | Mapping[str, float | Array]
Transform: TypeAlias = Callable[[Any], Any]


# The user's arguments by name, not yet checked. Those that a class does not take are missing.
Arguments: TypeAlias = dict[str, Any]
ONE_TYPE = "has PyG's form, which holds seeds of one node type, and input_nodes has several"
_HOST_IDS = ("n_id", "e_id", "input_id")


def read_config(given: Arguments, data: GraphData, structure: Structure) -> SamplerConfig:
    """Check all options that need neither the inputs, the fanouts nor the attributes."""
    subgraph_type, strategy = _read_subgraph_type(given), _read_strategy(given)
    config = SamplerConfig(
        structure.shape,
        structure.edges,
        given["_choice"],
        replace=bool(given.get("replace")),
        disjoint=bool(given.get("disjoint")),
        subgraph_type=subgraph_type,
        mirrors=_pair_up(structure) if subgraph_type == "bidirectional" else (),
        strategy=strategy,
        true_negatives=bool(given.get("true_negatives")),
        id_dtype=structure.dtype,
        edge_ids=bool(given["edge_ids"]),
        pad=given.get("pad") is not None and given["pad"] is not False,
        deferred=_read_defer(given.get("defer")),
        host_ids=read_host_ids(given["host_ids"], bool(given["edge_ids"])),
        prefetch=_read_prefetch(given["prefetch"]),
        budget=parse_budget(given["memory_budget"]),
        progress=given["progress"],
    )
    config = _with_times(config, given, data, structure)
    if given["weight_attr"] is None:
        return config
    weights = read_edge_weights(given["weight_attr"], data, structure)
    edges = (dataclasses.replace(e, weights=weights.get(n)) for n, e in enumerate(config.edges))
    return dataclasses.replace(config, edges=tuple(edges))


def complete_config(
    config: SamplerConfig,
    given: Arguments,
    structure: Structure,
    fanouts: Fanouts,
    attributes: tuple[dict[str, Attribute], ...],
) -> SamplerConfig:
    """Add what may change between epochs, and check the options that depend on it."""
    rewritten = given.get("transform_sampler_output") is not None
    if rewritten and config.pad is not False:
        raise ValueError("pad cannot fix shapes that transform_sampler_output may change")
    if rewritten and config.seeds.are_mixed:
        raise ValueError(f"transform_sampler_output {ONE_TYPE}: use transform")
    present = {users_key(key) for own in attributes[: len(structure.node_types)] for key in own}
    if missing := config.deferred - present:
        raise ValueError(
            f"defer names {min(missing)!r}, but the data's node attributes are {sorted(present)}"
        )
    config = dataclasses.replace(
        config, fanouts=fanouts, attributes=attributes, rewritten=rewritten
    )
    if config.pad is False:
        return config
    return dataclasses.replace(config, pad=read_pad(given["pad"], structure, config))


def _read_subgraph_type(given: Arguments) -> str:
    known = [member.value for member in SubgraphType]
    subgraph_type = getattr(given["subgraph_type"], "value", given["subgraph_type"])
    if subgraph_type not in known:
        raise ValueError(f"subgraph_type={given['subgraph_type']!r} is not one of {known}")
    if not given.get("directed", True):
        warn_once("directed=False is deprecated: use subgraph_type='induced'")
        return "induced"
    return str(subgraph_type)


def _read_strategy(given: Arguments) -> str:
    strategy = given.get("strategy", "uniform")
    if strategy not in ("uniform", "labor"):
        raise ValueError(f"strategy={strategy!r} is not 'uniform' or 'labor'")
    apart = "gives each seed its own nodes, so that there are none to share"
    for name, is_set, reason in (
        ("time_attr", given.get("time_attr") is not None, apart),
        ("disjoint=True", given.get("disjoint"), apart),
        ("replace=True", given.get("replace"), "may draw an edge twice"),
        ("weight_attr", given["weight_attr"] is not None, "favours some edges, and it is uniform"),
    ):
        if is_set and strategy == "labor":
            raise ValueError(f"strategy='labor' cannot be used with {name}, which {reason}")
    return strategy


def _read_prefetch(value: object) -> int | None:
    if value is None or value is True:
        return None
    return 0 if value is False else whole_number(value, "prefetch", 0, 2**15)


def _read_defer(value: object) -> frozenset[str]:
    if value is None or isinstance(value, str):
        return frozenset(() if value is None else [value])
    if not (isinstance(value, Collection) and all(isinstance(name, str) for name in value)):
        raise TypeError(
            "defer must be the name of a node attribute or a list of them, not "
            f"{describe_value(value)}"
        )
    return frozenset(value)


def read_host_ids(
    value: object, edge_ids: bool, known: tuple[str, ...] = _HOST_IDS, option: str = "edge_ids"
) -> frozenset[str]:
    """Check `host_ids` against a batch's `known` ids. `option` is the name of `edge_ids`."""
    if value is None or isinstance(value, bool | np.bool_):
        return frozenset(known if value else ())
    names = [value] if isinstance(value, str) else value
    allowed = f"True, False, or one or more of {', '.join(map(repr, known))}"
    if not isinstance(names, list | tuple | set | frozenset):
        raise TypeError(f"host_ids must be {allowed}, not {describe_value(value)}")
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise ValueError(f"host_ids has {describe_value(name)}, and must be {allowed}")
    if "e_id" in names and not edge_ids:
        raise ValueError(
            f"host_ids names 'e_id', which {option}=False leaves out: drop one of them"
        )
    return frozenset(names)


def _with_times(
    config: SamplerConfig, given: Arguments, data: GraphData, structure: Structure
) -> SamplerConfig:
    """Check the options of temporal sampling, and give each edge list its times."""
    key, strict = given.get("time_attr"), given.get("strict_time")
    strategy = given.get("temporal_strategy", "uniform")
    if strategy not in ("uniform", "last"):
        raise ValueError(f"temporal_strategy={strategy!r} is not 'uniform' or 'last'")
    if not isinstance(strict, bool | np.bool_ | None):
        raise TypeError(f"strict_time must be True, False or None, not {describe_value(strict)}")
    if key is None and given.get("time_window") is not None:
        raise ValueError("time_window needs time_attr, which is not set")
    if key is None and strict:
        raise ValueError("strict_time needs time_attr, which is not set")
    if key is None:
        return config
    node_times, edge_times, dtype = _read_times(key, data, structure)
    edges = []
    for relation, (source, _) in enumerate(structure.shape.ends):
        times = node_times.get(source) if node_times else edge_times.get(relation)
        of_nodes = times is not None and bool(node_times)
        edges.append(dataclasses.replace(config.edges[relation], times=times, node_times=of_nodes))
    window = read_window(given["time_window"])
    return dataclasses.replace(
        config,
        edges=tuple(edges),
        disjoint=True,
        newest=strategy == "last",
        time_attr=key,
        time_rule=TimeRule(dtype, window, None if strict is None else bool(strict)),
        node_times={node_type: snapshot(times) for node_type, times in node_times.items()},
    )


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
    storages: Any  # by node type, and then by edge type
    for names, storages, type_names, sizes, per in (
        (nodes, node_storages, structure.node_types, shape.num_nodes, "node"),
        (edges, edge_storages, structure.edge_types, shape.num_edges, "edge"),
    ):
        for number, type_name in enumerate(type_names):
            if key in storages.get(type_name, ()):
                name = names[number] = label(key, type_name)
                values[name] = storages[type_name][key]
                times[name] = read_times(values[name], name)
                check_length(times[name], name, sizes[number], per)
    if not nodes and not edges:
        raise ValueError(
            f"time_attr={key!r} is not an attribute of the graph, which has {sorted(data.keys())}"
        )
    if nodes and edges:
        raise ValueError(f"time_attr={key!r} is on node types and on edge types: keep one kind")
    _check_reverses(key, structure, edges)
    dtype = common_dtype(times)
    floating = dtype.is_floating_point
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
    if not structure.hetero:
        return
    edge_types = structure.named_edge_types
    for edge_type in [edge_types[number] for number in timed]:
        for reverse in named_reverses(edge_type, edge_types):
            number = edge_types.index(reverse)
            if number not in timed and structure.shape.num_edges[number]:
                raise ValueError(
                    f"{label(key, edge_type)} has times, but the reverse type {reverse} has none, "
                    f"so seeds would see future edges through it: set {label(key, reverse)} too"
                )


def read_edge_weights(
    key: str, data: GraphData, structure: Structure, metapath: Collection[object] = ()
) -> dict[int, Tensor]:
    """Return the checked weights of each relation, or each of a `metapath`, that has `key`."""
    storages = storages_of(data)[1]
    if any(metapath):
        storages = {name: own for name, own in storages.items() if name in metapath}
        if not any(key in own for own in storages.values()):
            raise ValueError(f"weight_attr={key!r} is not an attribute of any type in metapath")
    weights = {
        number: read_weights(
            storages[type_name][key],
            label(key, type_name),
            structure.shape.num_edges[number],
            "edge",
        )
        for number, type_name in enumerate(structure.edge_types)
        if key in storages.get(type_name, ())
    }
    if not weights:
        raise ValueError(
            f"weight_attr={key!r} is not an edge attribute of the graph, "
            f"which has {sorted(data.keys())}"
        )
    return weights


def _pair_up(structure: Structure) -> tuple[Mirror, ...]:
    """Find each edge type's reverse by PyG's rules."""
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
