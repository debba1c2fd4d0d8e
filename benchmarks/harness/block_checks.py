"""The check of a batch that has a block for each hop, as GraphBolt's batches have."""

from collections.abc import Mapping

import torch
from torch import Tensor

from benchmarks.harness.checks import expect
from benchmarks.harness.contenders import Size
from benchmarks.harness.workload import Workload


def check_blocks(batch: Mapping[str, Tensor], workload: Workload, gather: bool) -> Size:
    """Raise WrongBatchError unless a batch is a correct sample of the workload. Return its size.

    The batch has `seeds` and `n_id`, and with `gather` also `x` and the seeds' `y`. For hop 0 it
    has `targets0`, their `offsets0` and `sources0`, and so on. All ids are the graph's.
    """
    data, known, edges = workload.data, batch["seeds"].long(), 0
    expect(len(known) == workload.batch_size, "the batch size is wrong")
    expect(bool(torch.isin(known, workload.seeds).all()), "a seed is not one of the workload's")
    for hop, fanout in enumerate(workload.fanouts):
        targets, sources = batch[f"targets{hop}"].long(), batch[f"sources{hop}"].long()
        expect(_same_nodes(targets, known), f"hop {hop} does not start from the known nodes")
        drawn, wanted = batch[f"offsets{hop}"].diff().long(), workload.degrees[0][targets]
        right = torch.equal(drawn, wanted.clamp(max=fanout)) and len(sources) == drawn.sum()
        expect(bool(right), "a node has not min(fanout, degree) neighbors")
        ends = torch.stack([sources, targets.repeat_interleave(drawn)])
        expect(_are_edges(ends, workload), "an edge is not in the graph")
        known, edges = torch.cat([known, sources]).unique(), edges + len(sources)
    n_id = batch["n_id"].long()
    expect(_same_nodes(n_id, known), "n_id is not the sampled nodes")
    if gather:
        for key, rows in (("x", n_id), ("y", batch["seeds"].long())):
            expect(key in batch and torch.equal(batch[key], data[key][rows]), f"{key} is wrong")
    return Size(len(n_id), edges)


def _same_nodes(ids: Tensor, others: Tensor) -> bool:
    return torch.equal(ids.sort().values, others.sort().values)


def _are_edges(ends: Tensor, workload: Workload) -> bool:
    edge_index, nodes = workload.data.edge_index, workload.data.num_nodes
    is_target = torch.zeros(nodes, dtype=torch.bool).index_fill_(0, ends[1], True)
    sources, targets = edge_index[:, is_target[edge_index[1]]]
    return bool(torch.isin(ends[0] * nodes + ends[1], sources * nodes + targets).all())
