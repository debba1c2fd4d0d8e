"""Reads the arguments that say how to sample, and resolves them into a plan."""

import dataclasses
import warnings
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch_geometric.sampler.base import SubgraphType

from gpusample.adapter.fanouts import Fanouts
from gpusample.adapter.levels import extent_of, is_edge_level
from gpusample.adapter.structure import Structure, label, storages_of
from gpusample.adapter.values import read_times, read_weights, whole_number
from gpusample.core.plan import Mirror, Plan, Step
from gpusample.core.reporting import warn_once
from gpusample.graph.relations import EdgeList

_FIRST_SALT = 2  # the two sides of a link come first


@dataclass(frozen=True, eq=False)
class Options:
    replace: bool
    subgraph_type: str
    disjoint: bool
    newest: bool
    window: int
    edge_ids: bool
    node_times: dict[int, Tensor]  # by node type
    edges: tuple[EdgeList, ...]  # with their times and weights
    mirrors: tuple[Mirror, ...] | None
    temporal: bool

    def loses_edge_ids(self, relation: int) -> bool:
        """Edges merged with another type's have no id and no attributes, as in PyG."""
        return any(
            not mirror.edge_ids
            and relation in (mirror.relation, mirror.partner if mirror.mutual else -1)
            for mirror in self.mirrors or ()
        )


def read_options(loader: Any, data: Any, structure: Structure) -> Options:
    """From the loader's attributes, which are named like its arguments."""
    kinds = [kind.value for kind in SubgraphType]
    subgraph_type = getattr(loader.subgraph_type, "value", loader.subgraph_type)
    if subgraph_type not in kinds:
        raise ValueError(f"subgraph_type={loader.subgraph_type!r} is not one of {kinds}")
    if not loader.directed:
        warnings.warn("directed=False is deprecated: use subgraph_type='induced'", stacklevel=5)
        subgraph_type = "induced"
    if loader.temporal_strategy not in ("uniform", "last"):
        raise ValueError(
            f"temporal_strategy={loader.temporal_strategy!r} is not 'uniform' or 'last'"
        )
    temporal = loader.time_attr is not None
    if loader.time_window is not None and not temporal:
        raise ValueError("time_window needs time_attr, which is not set")

    edges, node_times = list(structure.edges), dict[int, Tensor]()
    if temporal:
        node_times, edge_times = _read_times(loader.time_attr, data, structure)
        for relation, (source, _) in enumerate(structure.shape.ends):
            times = node_times.get(source) if node_times else edge_times.get(relation)
            of_nodes = times is not None and bool(node_times)
            edges[relation] = dataclasses.replace(edges[relation], times=times, node_times=of_nodes)
    if loader.weight_attr is not None:
        for relation, weights in _read_weights(loader.weight_attr, data, structure).items():
            edges[relation] = dataclasses.replace(edges[relation], weights=weights)
    return Options(
        replace=bool(loader.replace),
        subgraph_type=subgraph_type,
        disjoint=bool(loader.disjoint) or temporal,
        newest=temporal and loader.temporal_strategy == "last",
        window=-1
        if loader.time_window is None
        else whole_number(loader.time_window, "time_window", 0),
        edge_ids=bool(loader.edge_ids),
        node_times=node_times,
        edges=tuple(edges),
        mirrors=_pair_up(structure) if subgraph_type == "bidirectional" else None,
        temporal=temporal,
    )


def _read_times(
    key: str, data: Any, structure: Structure
) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
    node_stores, edge_stores = storages_of(data)
    shape = structure.shape
    if not structure.hetero and key in node_stores[None]:
        size, _ = extent_of(data, node_stores[None], key) or (-1, 0)
        per_edge = is_edge_level(key, size, shape.num_nodes[0], shape.num_edges[0])
        (node_stores if per_edge else edge_stores).clear()
    nodes, edges = (
        {
            number: read_times(stores[kind][key], label(key, kind), sizes[number], per)
            for number, kind in enumerate(kinds)
            if key in stores.get(kind, ())
        }
        for stores, kinds, sizes, per in (
            (node_stores, structure.node_types, shape.num_nodes, "node"),
            (edge_stores, structure.edge_types, shape.num_edges, "edge"),
        )
    )
    if not nodes and not edges:
        raise ValueError(
            f"time_attr={key!r} is not an attribute of the graph, which has {sorted(data.keys())}"
        )
    if nodes and edges:
        raise ValueError(f"time_attr={key!r} is on node types and on edge types: keep one kind")
    return nodes, edges


def _read_weights(key: str, data: Any, structure: Structure) -> dict[int, Tensor]:
    stores = storages_of(data)[1]
    weights = {
        number: read_weights(
            stores[kind][key], label(key, kind), structure.shape.num_edges[number], "edge"
        )
        for number, kind in enumerate(structure.edge_types)
        if key in stores.get(kind, ())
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
    kinds, mirrors = structure.edge_types, []
    for relation, (source, name, target) in enumerate(kinds):
        twin = target, f"rev_{name}", source
        opposite = [number for number, kind in enumerate(kinds) if kind[::2] == (target, source)]
        if name.startswith("rev_"):
            continue
        if twin in kinds:
            mirrors.append(Mirror(relation, kinds.index(twin), mutual=True))
        elif source == target:
            mirrors.append(Mirror(relation, relation))
        elif len(opposite) == 1:
            mirrors.append(Mirror(relation, opposite[0]))
        else:
            warn_once(f"the edge type {kinds[relation]} has no reverse type, so it stays one-way")
    return tuple(mirrors)


def make_plan(
    structure: Structure,
    options: Options,
    fanouts: Fanouts,
    edge_ids: list[bool],
    exclude: list[int],
) -> Plan:
    """`edge_ids` says for which relations anything reads them."""
    relations, induced = len(structure.edges), options.subgraph_type == "induced"

    def steps(hop: int, of_hop: tuple[int, ...], closed: bool) -> list[Step]:
        return [
            Step(
                relation,
                *structure.shape.ends[relation],
                fanout,
                salt=_FIRST_SALT + hop * relations + relation,
                exclude=exclude[relation],
                edge_ids=edge_ids[relation] and closed == induced,
                ranged=edges.times is not None,
                weighted=edges.weights is not None and fanout >= 0,
                closed=closed,
            )
            for relation, (edges, fanout) in enumerate(zip(options.edges, of_hop, strict=True))
            if fanout and edges.num_edges
        ]

    hops = [steps(hop, of_hop, False) for hop, of_hop in enumerate(fanouts)]
    mirrors = options.mirrors and tuple(
        dataclasses.replace(mirror, edge_ids=edge_ids[mirror.relation])
        for mirror in options.mirrors
    )
    return Plan(
        hops=tuple(map(tuple, hops)),
        replace=options.replace,
        disjoint=options.disjoint,
        newest=options.newest,
        window=options.window,
        induced=tuple(steps(len(hops), (-1,) * relations, True)) if induced else None,
        mirrors=mirrors,
    )
