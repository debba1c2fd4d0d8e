"""GraphSAINT's normalisation, from how often sampled subgraphs hold each node and edge."""

import contextlib
import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from gpusample.backends.select import backend_for
from gpusample.core.graph import CPU
from gpusample.core.random import derive
from gpusample.engine.config import SamplerConfig
from gpusample.engine.engine import Engine, EpochIterator
from gpusample.engine.schedule import Schedule
from gpusample.engine.writer import Batch
from gpusample.storage.indexes import RowIds

_SUBGRAPHS_PER_EPOCH = 256  # of the counting engine
_BRANCH = 4  # below a loader's seed, after those of its schedule
_LARGEST_EDGE_NORM, _UNSEEN = 1e4, 0.1


def counting_config(config: SamplerConfig) -> SamplerConfig:
    """Return a config for subgraphs like `config`'s, with ids alone and equal on all ranks."""
    seed = derive(config.schedule.seed or 0, _BRANCH)
    return dataclasses.replace(
        config,
        seeds=dataclasses.replace(config.seeds, count=_SUBGRAPHS_PER_EPOCH),
        schedule=Schedule(_SUBGRAPHS_PER_EPOCH, 1, seed=seed),
        attributes=({}, {}),
        id_dtype=torch.int64,
        edge_ids=True,
        pad=False,
        deferred=frozenset(),
        host_ids=frozenset(),
    )


def estimate(
    engine: Engine, num_steps: int, coverage: int, advance: Callable[[int], object]
) -> tuple[Tensor, Tensor]:
    """Return `node_norm` and `edge_norm` on the host, as PyG defines them."""
    subgraphs, node_counts, edge_counts = _count(engine, num_steps, coverage, advance)
    (rows,) = engine.graph.relations
    assert rows.edge_ids is not None
    edge_norm = torch.empty_like(edge_counts)
    for first, sources in RowIds(rows.offsets.cpu(), rows.num_edges).chunks(CPU):
        ids = rows.edge_ids[:: rows.stride][first : first + len(sources)].cpu()
        edge_norm[ids] = node_counts[sources]
    edge_norm.div_(edge_counts).clamp_(max=_LARGEST_EDGE_NORM).nan_to_num_(_UNSEEN)
    return subgraphs / node_counts.clamp_(min=_UNSEEN) / len(node_counts), edge_norm


def _count(
    engine: Engine, num_steps: int, coverage: int, advance: Callable[[int], object]
) -> tuple[int, Tensor, Tensor]:
    """Return the number of subgraphs drawn, and how many held each node and each edge.

    It draws `num_steps` subgraphs at a time, until they have `coverage` times the graph's nodes.
    """
    sizes = *engine.graph.shape.num_nodes, *engine.graph.shape.num_edges
    fits = 4 * sum(sizes) <= engine.memory_plan.placement.spare
    counter = engine.backend if fits else backend_for(CPU)
    counts = [counter.empty((size,), torch.int32).zero_() for size in sizes]
    subgraphs = nodes = 0
    while True:
        iterator = EpochIterator[Batch](engine, engine.begin(subgraphs // _SUBGRAPHS_PER_EPOCH))
        with contextlib.closing(iterator):
            for batch in iterator:
                found = batch.sampled[0]["n_id"], batch.sampled[1]["e_id"]
                for ids, own in zip(found, counts, strict=True):
                    counter.count_ids(ids.to(counter.device), own)
                subgraphs, nodes = subgraphs + 1, nodes + len(found[0])
                advance(len(found[0]))
                if nodes >= coverage * sizes[0] and subgraphs % num_steps == 0:
                    return subgraphs, counts[0].cpu().float(), counts[1].cpu().float()
