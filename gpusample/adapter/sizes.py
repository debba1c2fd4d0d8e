"""Refuses a job that is known to be past the limits or the memory, before it allocates."""

import math

import torch
from torch import Tensor

from gpusample.adapter.structure import Structure
from gpusample.adapter.values import check_room
from gpusample.core import limits
from gpusample.core.graph import Relation
from gpusample.core.seeds import LinkSeeds
from gpusample.engine.request import Request
from gpusample.graph.relations import edge_ends

_SEED_BYTES, _EDGE_BYTES = 16, 16  # the least that sampling one and handing it over take
_SURE_DRAWS = 32  # for each edge of a row. So many draws miss an edge once in 10**13 times.
_HUGE_FANOUT, _HUGE_BATCH = 2**10, 2**26  # below either, counting costs more than it can save
_LOWER = "lower batch_size or num_neighbors"


def check_graph(request: Request, structure: Structure) -> None:
    """Each relation's index, and an epoch's order, have an entry for each node or input."""
    shape, device = request.shape, request.resources.choice.device
    rows = [
        edges.num_targets
        for edges in request.edge_lists()
        if not (isinstance(edges.content, Relation) or edges.ready(shape, device))
    ]
    largest = max(shape.num_nodes, default=0)
    name = structure.node_types[shape.num_nodes.index(largest)]
    check_room(
        (sum(rows) + max(rows, default=0)) * shape.offset_dtype.itemsize
        + 8 * request.seeds.count * (request.schedule.sampler is None),
        f"a graph whose num_nodes is {largest:,}" + (f" for the type {name!r}" if name else ""),
        "number the nodes from 0 without gaps, as torch.unique(return_inverse=True) does",
        device,
    )


def check_inputs(request: Request, count: int) -> None:
    """A batch of so many inputs, before any hop."""
    seeds, device = request.seeds, request.resources.choice.device
    cause, mend = f"a batch of {count:,} inputs", "lower batch_size"
    if isinstance(seeds, LinkSeeds) and seeds.amount:
        cause += f", with neg_sampling's amount of {seeds.amount:,},"
        mend += " or the amount"
        negatives = count * seeds.amount
        limits.check_limit(negatives, limits.MOST_NEGATIVES, f"{cause} has", "negatives", mend)
    listed = sum(seeds.lengths(count))
    limits.check_limit(listed, limits.LARGEST_BATCH, f"{cause} has", "seeds", mend)
    check_room(listed * _SEED_BYTES, cause, mend, device)


def may_be_huge(request: Request, count: int) -> bool:
    """Whether `check_edges` is worth its pass over the graph, for so many inputs."""
    if not request.sampling.replace:  # a batch's size then follows the graph's
        return False
    hops = [sum(map(abs, hop)) for hop in request.sampling.fanouts]
    most = sum(request.seeds.lengths(count)) * math.prod(max(hop, 1) for hop in hops)
    return max(hops, default=0) >= _HUGE_FANOUT and most >= _HUGE_BATCH


def check_edges(request: Request, positions: Tensor) -> None:
    """The batch of these inputs, drawn with replacement."""
    cause = "with replace=True, num_neighbors gives a batch"
    count = max(_least_edges(request, positions), default=0)
    limits.check_limit(count, limits.LARGEST_BATCH, f"{cause} at least", "edges", _LOWER)
    device = request.resources.choice.device
    check_room(count * _EDGE_BYTES, f"{cause} of {count:,} edges or more, which", _LOWER, device)


def _least_edges(request: Request, positions: Tensor) -> list[int]:
    """By relation, the edges that a batch has whatever is drawn.

    A row that is not empty gives its whole fanout, and a short one is sure to find all its sources.
    Times, weights and exclusions may empty any row, so their relations count for nothing.
    """
    shape, seeds = request.shape, request.seeds
    nothing = torch.empty(0, dtype=torch.int64, device="cpu")
    frontier, counts = [nothing] * len(shape.num_nodes), [0] * len(shape.ends)
    for side in seeds.sides:
        ids = positions if side.ids is None else side.ids[positions]
        frontier[side.node_type] = torch.cat([frontier[side.node_type], ids])
    if isinstance(seeds, LinkSeeds) and seeds.merged:
        frontier = [ids.unique() for ids in frontier]
    # Once a batch may have nodes that are not known here, one more hop can be told: a node that it
    # finds is expanded next, or has been already, as a negative, at a fanout that may be another.
    seen, doubtful, spare = list(frontier), False, 0
    hops = request.sampling.fanouts
    if any(side.pool for side in seeds.sides):
        doubtful, spare = True, seeds.negatives(len(positions)) * len(seeds.sides)
    for hop, fanouts in enumerate(hops):
        found, last = [nothing] * len(frontier), doubtful and hop > 0
        for relation, (edges, fanout) in enumerate(zip(request.edges, fanouts, strict=True)):
            source, target = shape.ends[relation]
            if not (fanout and len(frontier[target])):
                continue
            if edges.times is not None or edges.weights is not None or seeds.exclusion(relation):
                doubtful = True
                continue
            content = edges.content
            ends = edge_ends(content) if isinstance(content, Relation) else [e.ids for e in content]
            sources, targets = (ids.to("cpu", torch.int64) for ids in ends)
            into = torch.isin(targets, frontier[target])
            rows, row, degrees = targets[into].unique(return_inverse=True, return_counts=True)
            filled = int(torch.isin(frontier[target], rows).sum()) - spare * (hop > 0)
            counts[relation] += max(filled, 0) * max(fanout, 0)
            sure = (degrees * _SURE_DRAWS <= fanout) | (fanout < 0)
            doubtful |= not bool(sure.all())
            found[source] = torch.cat([found[source], sources[into][sure[row]]])
        if last or max(counts, default=0) > limits.LARGEST_BATCH:
            break
        frontier = [
            new[~torch.isin(new, old)].unique() for new, old in zip(found, seen, strict=True)
        ]
        seen = [torch.cat(pair) for pair in zip(seen, frontier, strict=True)]
    return counts
