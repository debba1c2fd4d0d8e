"""Walks along a metapath, beside those that PyG's MetaPath2Vec makes for itself.

Each path goes there and back, so no walk meets a dead end and spares a contender its steps.
"""

import functools
import statistics
from collections.abc import Callable

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import MetaPath2Vec

from benchmarks.harness import contenders, graphs
from benchmarks.harness.checks import WrongBatchError
from benchmarks.harness.contenders import OURS, PYG
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report, Section
from benchmarks.harness.timing import Batches, Contender, time_in_turns
from gpusample import random_walk
from gpusample.core.graph import EdgeType, reverse_of

ACROSS = "even", "to", "odd"
_LENGTH, _BATCH = 64, 640  # as in OGB's script for ogbn-mag, with 5 walks from each of 128 nodes
_BATCHES = 256  # that one call serves, as in examples/metapath2vec.py
_CHECKED_WALKS = 200


def in_two_types(data: Data) -> HeteroData:
    """Return a graph's edges from even nodes to odd ones, and their reverses."""
    sources, targets = data.edge_index
    edges = data.edge_index[:, (sources & 1) < (targets & 1)] >> 1
    typed = HeteroData({kind: {"num_nodes": (data.num_nodes + 1) // 2} for kind in ACROSS[::2]})
    typed[ACROSS].edge_index, typed[reverse_of(ACROSS)].edge_index = edges, edges.flip(0)
    return typed


def run(options: Options, report: Report) -> None:
    """Time walks along a metapath against MetaPath2Vec's own, on ogbn-products and on mag."""
    count = options.scaled(_BATCH * _BATCHES)
    title = f"{count:,} walks of {_LENGTH} steps"
    products = graphs.products(graphs.products_folder(options))
    report.describe(f"{products.name}, with its even and its odd nodes as two types")
    data = in_two_types(products.data)
    del products
    with report.section("products", f"{title} between even and odd nodes") as section:
        _compare(section, data, ACROSS, count, options)
    mag = graphs.mag(options)
    with report.section("mag", f"{title} between authors and papers, on a {mag.name}") as section:
        _compare(section, mag.data, ("author", "writes", "paper"), count, options)


def _compare(
    section: Section, data: HeteroData, there: EdgeType, count: int, options: Options
) -> None:
    path = [there, reverse_of(there)]
    edges = {edge_type: data[edge_type].edge_index for edge_type in path}
    model = MetaPath2Vec(edges, 1, path, _LENGTH, _LENGTH + 1, num_nodes_dict=data.num_nodes_dict)
    movers = torch.bincount(edges[there][0]).nonzero().view(-1)

    def calls(walk: Callable[[Tensor], Tensor], size: int) -> Batches:
        while True:
            starts = movers[torch.randint(len(movers), (count,))]
            yield [walk(some).to(options.device) for some in starts.split(size)]

    contenders.has_gpu(options, section)
    ways = {
        OURS[device.type]: (
            functools.partial(random_walk, data, length=_LENGTH, metapath=path, device=device),
            count,
        )
        for device in options.back_ends
    }
    for size in sorted({min(size, count) for size in (_BATCH, 16 * _BATCH, count)}):
        ways[f"{PYG}, {size:,} at a time"] = model._pos_sample, size
    compared = [
        Contender(name, functools.partial(calls, *way), options.device)
        for name, way in ways.items()
    ]
    for contender in compared:
        walks = contender.take(1)[0][0][:_CHECKED_WALKS].cpu()
        walks = walks - model.offset if contender.name.startswith(PYG) else walks
        if walks.size(1) != _LENGTH + 1 or not _follow(walks, edges[there]):
            raise WrongBatchError(f"a walk from {contender.name} does not follow the metapath")
    for contender, times in zip(compared, time_in_turns(compared, options), strict=True):
        rate = count * _LENGTH / statistics.median(times) / 1e3
        section.add(contender.name, times, "ms", f"{rate:,.1f}M steps a second")
    section.notes.append("PyG cuts no windows from its walks here, and draws no negatives.")
    section.baseline = contenders.best_pyg(section)
    contenders.expect_speedup(section, 5)


def _follow(walks: Tensor, edge_index: Tensor) -> bool:
    """Return whether each step of some walks takes one of these edges, forward and back in turn."""
    sources, targets = walks[:, ::2], walks[:, 1::2]
    steps = torch.cat([sources[:, :-1] << 32 | targets, sources[:, 1:] << 32 | targets])
    near = edge_index[:, torch.isin(edge_index[0], sources)]
    return bool(torch.isin(steps, near[0] << 32 | near[1]).all())
