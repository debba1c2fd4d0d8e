"""Reads `num_neighbors` and `pad`, and refuses a job that is too large before it allocates."""

from typing import Any

import torch
from torch_geometric.sampler import NumNeighbors

from gpusample.backends.protocol import MOST_PADDED_HOPS
from gpusample.core import limits
from gpusample.core.graph import Relation
from gpusample.core.limits import LARGEST_BATCH, LARGEST_FANOUT, MOST_HOPS, check_limit
from gpusample.core.seeds import BatchList, Seeds
from gpusample.engine.config import Fanouts, SamplerConfig
from gpusample.engine.writer import Sizes
from gpusample.pyg.graph import OptionalEdgeType, Structure
from gpusample.pyg.values import check_memory, describe_value, whole_number

_KEYS = ("num_sampled_nodes", "num_sampled_edges")
_SEED_BYTES = 16  # the least that listing one and handing it over take


def read_fanouts(value: Any, structure: Structure) -> Fanouts:
    """Check `num_neighbors`, and return the fanouts by hop and then by relation."""
    default = None
    if isinstance(value, NumNeighbors):
        value, default = value.values, value.default
    if not isinstance(value, dict):
        fanouts = read_list(value, "num_neighbors")
        return tuple((fanout,) * len(structure.edge_types) for fanout in fanouts)
    if not structure.hetero:
        raise TypeError("num_neighbors is a dict, but the graph has no edge types: pass a list")

    known: dict[object, OptionalEdgeType] = {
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
        lists[known[key]] = read_list(fanouts, f"num_neighbors[{known[key]}]")
    for edge_type in structure.edge_types:
        if edge_type not in lists and default is None:
            raise ValueError(
                f"num_neighbors has no fanouts for the edge type {edge_type}: add them, or pass "
                "NumNeighbors(..., default=[...])"
            )
        if edge_type not in lists:
            lists[edge_type] = read_list(default, "num_neighbors.default")
    lengths = {len(fanouts) for fanouts in lists.values()}
    if len(lengths) > 1:
        raise ValueError(
            "the number of hops must be the same across all edge types, but num_neighbors has "
            f"lists of lengths {sorted(lengths)}"
        )
    return tuple(zip(*(lists[edge_type] for edge_type in structure.edge_types), strict=True))


def read_list(value: object, name: str) -> list[int]:
    """Check a list of one fanout for each hop."""
    fanouts = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(fanouts, list | tuple | range):
        raise TypeError(
            f"{name} must list one fanout per hop, as in [15, 10], not {describe_value(value)}"
        )
    check_limit(len(fanouts), MOST_HOPS, f"{name} has", "hops", "list one fanout for each layer")
    return [
        whole_number(fanout, f"each fanout in {name}", -1, LARGEST_FANOUT) for fanout in fanouts
    ]


def read_pad(pad: object, structure: Structure, config: SamplerConfig) -> bool | Sizes:
    """Check `pad`, whose capacities are as a padded batch reports them: lists, or dicts of them."""
    if not config.schedule.usual_size:
        raise ValueError("pad needs the batch size: give the batch sampler a batch_size attribute")
    if any(structure.adjacencies):
        raise ValueError("pad needs edge_index: a sparse adjacency matrix has no fixed shape")
    hops = len(config.fanouts)
    if hops >= MOST_PADDED_HOPS:
        raise ValueError(f"pad takes at most {MOST_PADDED_HOPS - 1} hops, not {hops}")
    if pad is True:
        return True
    if not isinstance(pad, dict) or set(pad) != set(_KEYS):
        raise TypeError(
            f"pad must be True, False or a dict with the keys {list(_KEYS)}, "
            f"not {describe_value(pad)}"
        )
    shape, capacities = config.mirrored_shape, []
    nodes_and_edges = (
        (structure.node_types, shape.num_nodes),
        (structure.edge_types, shape.num_edges),
    )
    for key, (type_names, totals), count in zip(
        _KEYS, nodes_and_edges, config.num_padded_hops, strict=True
    ):
        given = pad[key] if structure.hetero else {None: pad[key]}
        if not isinstance(given, dict) or set(given) != set(type_names):
            raise ValueError(
                f"pad[{key!r}] must be a dict with a list for each of {list(type_names)}"
            )
        for type_name, total in zip(type_names, totals, strict=True):
            name = f"pad[{key!r}]" + ("" if type_name is None else f"[{type_name!r}]")
            if not isinstance(given[type_name], list | tuple) or len(given[type_name]) != count:
                raise ValueError(
                    f"{name} must list {count} sizes, not {describe_value(given[type_name])}"
                )
            least = 1 if key == _KEYS[0] and total else 0  # padding edges need a node to end on
            most = LARGEST_BATCH if total else 0
            capacities.append(
                [
                    whole_number(size, f"each size in {name}", least, most)
                    for size in given[type_name]
                ]
            )
    return capacities


def check_job(config: SamplerConfig, structure: Structure) -> None:
    """Check the graph, and the seeds of a batch. A user's sampler may never make a full one."""
    _check_graph(config, structure)
    size = config.planned_size if config.schedule.sampler is None else min(config.planned_size, 1)
    _check_seeds(config.seeds, size, config.device)


def check_batches(config: SamplerConfig, batch_list: BatchList) -> None:
    """Check the seeds of the largest of some batches."""
    size = max(map(batch_list.size, range(len(batch_list))), default=0)
    _check_seeds(batch_list.seeds or config.seeds, size, config.device)


def _check_graph(config: SamplerConfig, structure: Structure) -> None:
    """Check that memory can hold each relation's offsets, and an epoch's order.

    They have an entry for each node and for each input.
    """
    shape, device = config.shape, config.device
    rows = [
        edges.num_targets
        for edges in config.edge_lists()
        if not (isinstance(edges.content, Relation) or edges.ready(shape, device))
    ]
    largest = max(shape.num_nodes)
    name = structure.node_types[shape.num_nodes.index(largest)]
    size = (sum(rows) + max(rows, default=0)) * shape.offset_dtype.itemsize
    if config.schedule.sampler is None:
        size += 8 * config.seeds.count
    check_memory(
        size,
        f"a graph whose num_nodes is {largest:,}" + (f" for the type {name!r}" if name else ""),
        "number the nodes from 0 without gaps, as torch.unique(return_inverse=True) does",
        device,
    )


def _check_seeds(seeds: Seeds, count: int, device: torch.device) -> None:
    cause, hint = f"a batch of {count:,} inputs", "lower batch_size"
    if seeds.amount:
        cause += f", with neg_sampling's amount of {seeds.amount:,},"
        hint += " or the amount"
        negatives = count * seeds.amount
        limits.check_limit(negatives, limits.MOST_NEGATIVES, f"{cause} has", "negatives", hint)
    listed = sum(seeds.lengths(count))
    limits.check_limit(listed, limits.LARGEST_BATCH, f"{cause} has", "seeds", hint)
    check_memory(listed * _SEED_BYTES, cause, hint, device)
