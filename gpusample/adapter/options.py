"""Reads the arguments that say how to sample."""

import dataclasses
import functools
from dataclasses import dataclass

from torch import Tensor
from torch_geometric.sampler.base import SubgraphType

from gpusample.adapter.arguments import Arguments
from gpusample.adapter.attributes import sliced_axis
from gpusample.adapter.levels import is_per_edge
from gpusample.adapter.structure import GraphData, Structure, label, storages_of
from gpusample.adapter.values import read_times, read_weights, whole_number
from gpusample.core.edge_types import is_reverse, reverse_of, running_back
from gpusample.core.plan import Mirror
from gpusample.core.reporting import warn_once
from gpusample.engine.request import Sampling
from gpusample.graph.relations import EdgeList
from gpusample.memory.sharing import snapshot


@dataclass(frozen=True, eq=False)
class Options:
    """How to sample, and the times and weights to do it by."""

    sampling: Sampling  # without fanouts, which may change between epochs
    edges: tuple[EdgeList, ...]  # with their times and weights
    node_times: dict[int, Tensor]  # by node type
    time_attr: str | None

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

    _check_strategy(given)

    edges, node_times = list(structure.edges), dict[int, Tensor]()
    if given.time_attr is not None:
        node_times, edge_times = _read_times(given.time_attr, data, structure)
        for relation, (source, _) in enumerate(structure.shape.ends):
            times = node_times.get(source) if node_times else edge_times.get(relation)
            of_nodes = times is not None and bool(node_times)
            edges[relation] = dataclasses.replace(edges[relation], times=times, node_times=of_nodes)
    if given.weight_attr is not None:
        for relation, weights in read_edge_weights(given.weight_attr, data, structure).items():
            edges[relation] = dataclasses.replace(edges[relation], weights=weights)
    window = given.time_window
    sampling = Sampling(
        replace=bool(given.replace),
        disjoint=bool(given.disjoint) or temporal,
        newest=temporal and given.temporal_strategy == "last",
        window=-1 if window is None else whole_number(window, "time_window", 0),
        subgraph_type=str(subgraph_type),
        mirrors=_pair_up(structure) if subgraph_type == "bidirectional" else (),
        strategy=given.strategy,
    )
    return Options(sampling, tuple(edges), node_times, given.time_attr)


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
) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
    node_storages, edge_storages = storages_of(data)
    shape = structure.shape
    if not structure.hetero and key in node_storages[None]:
        size, _ = sliced_axis(data, node_storages[None], key) or (-1, 0)
        per_edge = is_per_edge(key, size, shape.num_nodes[0], shape.num_edges[0])
        (node_storages if per_edge else edge_storages).clear()
    nodes, edges = (
        {
            number: read_times(storages[owner][key], label(key, owner), sizes[number], per)
            for number, owner in enumerate(owners)
            if key in storages.get(owner, ())
        }
        for storages, owners, sizes, per in (
            (node_storages, structure.node_types, shape.num_nodes, "node"),
            (edge_storages, structure.edge_types, shape.num_edges, "edge"),
        )
    )
    if not nodes and not edges:
        raise ValueError(
            f"time_attr={key!r} is not an attribute of the graph, which has {sorted(data.keys())}"
        )
    if nodes and edges:
        raise ValueError(f"time_attr={key!r} is on node types and on edge types: keep one kind")
    return nodes, edges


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
