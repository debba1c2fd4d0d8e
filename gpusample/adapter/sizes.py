"""Refuses a job that is known to be past the limits or the memory, before it allocates."""

import itertools
import math

from torch import Tensor

from gpusample.adapter.structure import Structure
from gpusample.adapter.tally import count_draws
from gpusample.adapter.values import check_room
from gpusample.core import limits
from gpusample.core.graph import Relation
from gpusample.core.seeds import LinkSeeds
from gpusample.engine.request import Request

_SEED_BYTES = 16  # the least that listing one and handing it over take
_HUGE_FANOUT, _HUGE_BATCH = 2**8, 2**26  # below either, counting costs more than it can save
_LOWER = "lower batch_size or num_neighbors"


def check_job(request: Request, structure: Structure) -> None:
    """The graph, and a batch of an epoch. A user's sampler may never make a full one."""
    _check_graph(request, structure)
    size, schedule = request.planned_size, request.schedule
    _check_seeds(request, size if schedule.sampler is None else min(size, 1))
    if schedule.sampler is None and _may_be_huge(request, size):
        _check_edges(request, schedule.trials(size, 2).positions[:size])


def check_batch(request: Request, positions: Tensor) -> None:
    """The batch of these inputs."""
    _check_seeds(request, len(positions))
    if _may_be_huge(request, len(positions)):
        _check_edges(request, positions)


def _check_graph(request: Request, structure: Structure) -> None:
    """Each relation's index, and an epoch's order, have an entry for each node or input."""
    shape, device = request.shape, request.resources.choice.device
    rows = [
        edges.num_targets
        for edges in request.edge_lists()
        if not (isinstance(edges.content, Relation) or edges.ready(shape, device))
    ]
    largest = max(shape.num_nodes)
    name = structure.node_types[shape.num_nodes.index(largest)]
    check_room(
        (sum(rows) + max(rows, default=0)) * shape.offset_dtype.itemsize
        + 8 * request.seeds.count * (request.schedule.sampler is None),
        f"a graph whose num_nodes is {largest:,}" + (f" for the type {name!r}" if name else ""),
        "number the nodes from 0 without gaps, as torch.unique(return_inverse=True) does",
        device,
    )


def _check_seeds(request: Request, count: int) -> None:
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


def _may_be_huge(request: Request, count: int) -> bool:
    """Whether a batch of so many inputs is worth counting, which takes a pass over the graph."""
    if not request.sampling.replace:  # a batch's size then follows the graph's
        return False
    hops = [sum(map(abs, hop)) for hop in request.sampling.fanouts]
    most = math.log2(max(sum(request.seeds.lengths(count)), 1))
    most += sum(math.log2(max(hop, 1)) for hop in hops)
    widest = max(itertools.chain(*request.sampling.fanouts), default=0)
    return widest >= _HUGE_FANOUT and most >= math.log2(_HUGE_BATCH)


def _check_edges(request: Request, positions: Tensor) -> None:
    cause = "with replace=True, num_neighbors gives a batch"
    size = 8 + 4 * request.edge_ids  # of an edge in the workspace, and then in the batch
    size += request.sampling.keeps_hops * (2 * request.id_dtype.itemsize + 8 * request.edge_ids)
    device = request.resources.choice.device
    for counts in count_draws(request, positions):
        limits.check_limit(max(counts), limits.LARGEST_BATCH, f"{cause} of about", "edges", _LOWER)
        total = sum(counts)
        check_room(total * size, f"{cause} of about {total:,} edges, which", _LOWER, device)
