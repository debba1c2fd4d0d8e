"""When each node and edge of a graph appears, as ranks from 0 that all types share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusample.pyg.graph import GraphData, ends_of, storages_of


class Timeline(NamedTuple):
    """Ranks by type. What has no time is there from rank 0, and no edge precedes its ends."""

    nodes: dict[Any, Tensor]
    edges: dict[Any, Tensor]


def times_of(graph: GraphData, name: str) -> Timeline:
    """Return the times themselves, of the types that have the attribute `name` or `edge_time`."""
    nodes, edges = storages_of(graph)
    found = Timeline({}, {})
    for node_type, storage in nodes.items():
        if not name.startswith("edge_") and _fits(storage.get(name), storage.num_nodes):
            found.nodes[node_type] = storage[name].reshape(-1)
    for edge_type, storage in edges.items():
        for key in ["edge_time"] if edge_type in found.nodes else ["edge_time", name]:
            if _fits(storage.get(key), storage.edge_index.size(1)):
                found.edges[edge_type] = storage[key].reshape(-1)
    if any(times.isnan().any() for by_type in found for times in by_type.values()):
        raise ValueError(f"{name} has NaN, and each row needs a time")
    return found


def _fits(value: object, count: int) -> bool:
    return isinstance(value, Tensor) and value.shape in ((count,), (count, 1))


def ranked(graph: GraphData, given: Timeline | None = None) -> Timeline:
    """Return the timeline of all types. With no `given` times, everything has rank 0."""
    given = given or Timeline({}, {})
    parts = [*given.nodes.values(), *given.edges.values()]
    dtype = torch.float64 if any(part.is_floating_point() for part in parts) else torch.int64
    distinct = torch.cat([torch.empty(0, dtype=dtype), *(p.to(dtype) for p in parts)]).unique()

    def ranks(times: Tensor | None, count: int) -> Tensor:
        if times is None:
            return torch.zeros(1, dtype=torch.int64).expand(count)
        return torch.searchsorted(distinct, times.to(dtype).contiguous())

    nodes, edges = storages_of(graph)
    found = Timeline({t: ranks(given.nodes.get(t), own.num_nodes) for t, own in nodes.items()}, {})
    for edge_type, storage in edges.items():
        times = ranks(given.edges.get(edge_type), storage.edge_index.size(1))
        for node_type, ends in zip(ends_of(edge_type), storage.edge_index, strict=True):
            if node_type in given.nodes:
                times = times.maximum(found.nodes[node_type][ends])
        found.edges[edge_type] = times
    return found


def first_edges(graph: GraphData, timeline: Timeline, target: str | None) -> Tensor:
    """Return the rank of each target's first edge, which is 0 for one that has none."""
    never = torch.iinfo(torch.int64).max
    first = torch.full((len(timeline.nodes[target]),), never)
    for edge_type, storage in storages_of(graph)[1].items():
        for node_type, ends in zip(ends_of(edge_type), storage.edge_index, strict=True):
            if node_type == target:
                first.scatter_reduce_(0, ends.long(), timeline.edges[edge_type], "amin")
    return first.where(first < never, 0)


def by_periods(
    timeline: Timeline, target: str | None, times: Tensor, split: dict[str, Tensor]
) -> Timeline:
    """Return ranks of 0, 1 and 2 for the periods of a split, in which the targets have `times`."""
    ends = torch.stack([times[split["train"]].max(), times[split["test"]].min() - 1]).cummax(0)[0]
    nodes, edges = (
        {key: torch.bucketize(own.contiguous(), ends) for key, own in by_type.items()}
        for by_type in (timeline.nodes | {target: times}, timeline.edges)
    )
    return Timeline(nodes, edges)


def share_seen(graph: GraphData, timeline: Timeline, target: str | None) -> float:
    """Return the share of the targets' edges that are no later than their targets."""
    seen = [
        timeline.edges[edge_type] <= timeline.nodes[target][ends]
        for edge_type, storage in storages_of(graph)[1].items()
        for node_type, ends in zip(ends_of(edge_type), storage.edge_index, strict=True)
        if node_type == target
    ]
    return float(torch.cat([torch.empty(0), *seen]).mean())
