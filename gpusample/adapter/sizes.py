"""Refuses a job that is known to be past the limits or the memory, before it allocates."""

import torch

from gpusample.adapter.structure import Structure
from gpusample.adapter.values import check_room
from gpusample.core import limits
from gpusample.core.graph import Relation
from gpusample.core.seeds import Run, Seeds
from gpusample.engine.request import SamplerConfig

_SEED_BYTES = 16  # the least that listing one and handing it over take


def check_job(config: SamplerConfig, structure: Structure) -> None:
    """Check the graph, and the seeds of a batch. A user's sampler may never make a full one."""
    _check_graph(config, structure)
    size = config.planned_size if config.schedule.sampler is None else min(config.planned_size, 1)
    _check_seeds(config.seeds, size, config.device)


def check_batches(config: SamplerConfig, run: Run) -> None:
    """Check the seeds of the largest of some batches."""
    size = max(map(run.size, range(len(run))), default=0)
    _check_seeds(run.seeds or config.seeds, size, config.device)


def _check_graph(config: SamplerConfig, structure: Structure) -> None:
    """Each relation's index, and an epoch's order, have an entry for each node or input."""
    shape, device = config.shape, config.device
    rows = [
        edges.num_targets
        for edges in config.edge_lists()
        if not (isinstance(edges.content, Relation) or edges.ready(shape, device))
    ]
    largest = max(shape.num_nodes)
    name = structure.node_types[shape.num_nodes.index(largest)]
    check_room(
        (sum(rows) + max(rows, default=0)) * shape.offset_dtype.itemsize
        + 8 * config.seeds.count * (config.schedule.sampler is None),
        f"a graph whose num_nodes is {largest:,}" + (f" for the type {name!r}" if name else ""),
        "number the nodes from 0 without gaps, as torch.unique(return_inverse=True) does",
        device,
    )


def _check_seeds(seeds: Seeds, count: int, device: torch.device) -> None:
    cause, mend = f"a batch of {count:,} inputs", "lower batch_size"
    if seeds.amount:
        cause += f", with neg_sampling's amount of {seeds.amount:,},"
        mend += " or the amount"
        negatives = count * seeds.amount
        limits.check_limit(negatives, limits.MOST_NEGATIVES, f"{cause} has", "negatives", mend)
    listed = sum(seeds.lengths(count))
    limits.check_limit(listed, limits.LARGEST_BATCH, f"{cause} has", "seeds", mend)
    check_room(listed * _SEED_BYTES, cause, mend, device)
