"""Reads `num_neighbors`."""

from typing import Any

from torch_geometric.sampler import NumNeighbors

from gpusample.adapter.structure import EdgeType, Structure
from gpusample.adapter.values import describe_value, whole_number
from gpusample.core.limits import LARGEST_FANOUT, MOST_HOPS, check_limit
from gpusample.engine.request import Fanouts


def read_fanouts(value: Any, structure: Structure) -> Fanouts:
    default = None
    if isinstance(value, NumNeighbors):
        value, default = value.values, value.default
    if not isinstance(value, dict):
        fanouts = _read_list(value, "num_neighbors")
        return tuple((fanout,) * len(structure.edge_types) for fanout in fanouts)
    if not structure.hetero:
        raise TypeError("num_neighbors is a dict, but the graph has no edge types: pass a list")

    known: dict[object, EdgeType] = {
        name: own for own in structure.named_edge_types for name in (own, "__".join(own))
    }
    lists = {}
    for key, fanouts in value.items():
        if isinstance(key, tuple) and key not in known:
            key = "__".join(map(str, (key[0], "to", key[1]) if len(key) == 2 else key))
        if key not in known:
            raise ValueError(
                f"num_neighbors has fanouts for the edge type {tuple(str(key).split('__'))}, but "
                f"the graph has {list(structure.edge_types)}"
            )
        lists[known[key]] = _read_list(fanouts, f"num_neighbors[{known[key]}]")
    for edge_type in structure.edge_types:
        if edge_type not in lists and default is None:
            raise ValueError(
                f"num_neighbors has no fanouts for the edge type {edge_type}: add them, or pass "
                "NumNeighbors(..., default=[...])"
            )
        lists[edge_type] = (
            lists[edge_type] if edge_type in lists else _read_list(default, "num_neighbors.default")
        )
    if len(lengths := {len(fanouts) for fanouts in lists.values()}) > 1:
        raise ValueError(
            "the number of hops must be the same across all edge types, but num_neighbors has "
            f"lists of lengths {sorted(lengths)}"
        )
    return tuple(zip(*(lists[edge_type] for edge_type in structure.edge_types), strict=True))


def _read_list(value: object, name: str) -> list[int]:
    fanouts = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(fanouts, list | tuple | range):
        raise TypeError(
            f"{name} must list one fanout per hop, as in [15, 10], not {describe_value(value)}"
        )
    check_limit(len(fanouts), MOST_HOPS, f"{name} has", "hops", "list one fanout for each layer")
    return [
        whole_number(fanout, f"each fanout in {name}", -1, LARGEST_FANOUT) for fanout in fanouts
    ]
