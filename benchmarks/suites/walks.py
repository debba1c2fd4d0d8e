"""Random walks, and GraphSAINT's subgraphs from them, beside PyG's compiled extensions."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch_geometric.typing as pyg_typing
from torch import Tensor
from torch.utils.data import DataLoader
from torch_geometric.data import Data
from torch_geometric.loader import GraphSAINTRandomWalkSampler
from torch_geometric.utils import subgraph

from benchmarks.harness import contenders, graphs
from benchmarks.harness.checks import WrongBatchError
from benchmarks.harness.contenders import PYG, with_workers
from benchmarks.harness.environment import cores
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report, Section
from benchmarks.harness.timing import Batches, Contender, time_in_turns
from gpusample import GPUGraphSAINTLoader, random_walk

Walk = Callable[[Tensor], Tensor]
_CALLS = {"many": (100_000, 80), "few": (1280, 20)}  # walks, and their length
_BIASES = (4, 0.25), (0.25, 4)
_ROOTS, _LENGTH, _STEPS = 20_000, 2, 32  # the first two as in OGB's script for ogbn-products
_CHECKED_WALKS = 200
_INSTALL = "`conda install -c conda-forge pyg-lib pytorch_sparse`"


def walks(options: Options, report: Report) -> None:
    """Time random walks on ogbn-products, as Node2Vec asks for them."""
    data = _graph(options, report)
    del data.x
    baselines = _pyg_walks(data)
    for key, (count, length) in _CALLS.items():
        count = options.scaled(count) if key == "many" else count
        with report.section(key, f"{count:,} walks of {length} steps, per call") as section:
            compared = _ours(data, length, options)
            compared |= {name: functools.partial(walk, length) for name, walk in baselines.items()}
            _time_walks(section, compared, data, count, length, options)
            contenders.has_gpu(options, section)
            if not baselines:
                section.missing[PYG] = f"Its walks need an extension: {_INSTALL}."
            section.baseline = contenders.best_pyg(section)
            if key == "many":
                contenders.expect_speedup(section, 2)
            else:
                section.notes.append("Most of gpusample's time is the hash of the edges.")
    count, length = options.scaled(_CALLS["many"][0]), _CALLS["few"][1]
    with report.section("biased", f"{count:,} walks of {length} steps with p and q") as section:
        compared = {
            f"{name}, p={p}, q={q}": walk
            for p, q in _BIASES
            for name, walk in _ours(data, length, options, p=p, q=q).items()
        }
        _time_walks(section, compared, data, count, length, options)


def _graph(options: Options, report: Report) -> Data:
    workload = graphs.products(graphs.products_folder(options))
    data = workload.data
    report.describe(f"{workload.name}: {data.num_nodes:,} nodes, {data.num_edges:,} edges")
    data.num_nodes = data.num_nodes
    return data


def _ours(data: Data, length: int, options: Options, **bias: float) -> dict[str, Walk]:
    return {
        contenders.OURS[device.type]: functools.partial(
            random_walk, data, length=length, device=device, **bias
        )
        for device in options.back_ends
    }


def _pyg_walks(data: Data) -> dict[str, Callable[[int, Tensor], Tensor]]:
    """Return the walks of PyG's extensions, each on a ready CSR and without PyG's wrappers."""
    if not (pyg_typing.WITH_TORCH_SPARSE or hasattr(torch.ops.pyg, "random_walk")):
        return {}
    sources, order = data.edge_index[0].sort(stable=True)
    csr = torch.searchsorted(sources, torch.arange(data.num_nodes + 1)), data.edge_index[1, order]

    def call(walk: Any, bias: tuple[float, ...], length: int, start: Tensor) -> Tensor:
        found = walk(*csr, start, length, *bias)
        return found if isinstance(found, Tensor) else found[0]

    spaces = ("pyg-lib", torch.ops.pyg, (1.0, 1.0)), ("torch-sparse", torch.ops.torch_sparse, ())
    return {
        f"{PYG}, {name}": functools.partial(call, space.random_walk, bias)
        for name, space, bias in spaces
        if hasattr(space, "random_walk")
    }


def _time_walks(
    section: Section,
    compared: dict[str, Walk],
    data: Data,
    count: int,
    length: int,
    options: Options,
) -> None:
    """Check and time each implementation of walks, and add it to the section.

    Start nodes are new for each call, and have an edge: torch-sparse cannot stay at a dead end.
    """
    sources = data.edge_index[0]
    movers = torch.bincount(sources).nonzero().view(-1)

    def calls(walk: Walk) -> Batches:
        while True:
            yield walk(movers[torch.randint(len(movers), (count,))]).to(options.device)

    walkers = [
        Contender(n, functools.partial(calls, w), options.device) for n, w in compared.items()
    ]
    for walker in walkers:
        (found,) = walker.take(1)
        found = found.cpu()[:_CHECKED_WALKS]
        met = torch.zeros(data.num_nodes, dtype=torch.bool).index_fill_(0, found.flatten(), True)
        ends = data.edge_index[:, met[sources]]
        steps = found[:, :-1] * data.num_nodes + found[:, 1:]
        real = torch.isin(steps, ends[0] * data.num_nodes + ends[1]).all()
        if found.size(1) != length + 1 or not real:
            raise WrongBatchError(f"a walk from {walker.name} does not follow the edges")
    for walker, times in zip(walkers, time_in_turns(walkers, options), strict=True):
        rate = count * length / statistics.median(times) / 1e3
        section.add(walker.name, times, "ms", f"{rate:,.1f}M steps a second")


def saint(options: Options, report: Report) -> None:
    """Time GraphSAINT's random-walk sampler on ogbn-products."""
    data, roots = _graph(options, report), options.scaled(_ROOTS, 10)
    data.n_id = torch.arange(data.num_nodes)  # so that PyG's batches can be checked
    title = f"Whole loader, per batch of {roots:,} walks of {_LENGTH} steps"
    with report.section("loader", title) as section:
        contenders.has_gpu(options, section)
        arguments = data, roots, _LENGTH, _STEPS
        compared = [
            contenders.ours(GPUGraphSAINTLoader(*arguments, device=device), options.device)
            for device in options.back_ends
        ]
        if pyg_typing.WITH_TORCH_SPARSE:
            theirs = GraphSAINTRandomWalkSampler(data, roots, _LENGTH, num_steps=2**40)
            counts = dict.fromkeys((0, cores() if cores() > 1 else 0))
            compared += (_pyg_loader(theirs, workers, options.device) for workers in counts)
        else:
            section.missing[PYG] = f"Its GraphSAINT needs torch-sparse: {_INSTALL}."
        sizes = [_checked_size(contender, data) for contender in compared]
        for contender, size, times in zip(
            compared, sizes, time_in_turns(compared, options), strict=True
        ):
            section.add(contender.name, times, "ms", str(size))
        section.baseline = contenders.best_pyg(section)
        contenders.expect_speedup(section, 3)


def _pyg_loader(sampler: Any, workers: int, device: torch.device) -> Contender:
    """Return PyG's loader as one endless epoch, so that it never restarts its workers."""

    def batches() -> Batches:
        loader = DataLoader(sampler, collate_fn=sampler.collate_fn, num_workers=workers)
        for batch in loader:
            yield batch.to(device)

    name = with_workers(PYG, workers)
    return Contender(name, batches, device, prefetched=2 * workers, burst=max(workers, 1))


def _checked_size(contender: Contender, data: Data) -> contenders.Size:
    (batch,) = contender.take(1)
    batch = batch.cpu()
    found, size = batch.edge_index, batch.num_nodes
    wanted, _ = subgraph(batch.n_id, data.edge_index, relabel_nodes=True, num_nodes=data.num_nodes)
    same = torch.equal(found[0] * size + found[1], (wanted[0] * size + wanted[1]).sort().values)
    if not (same and torch.equal(batch.x, data.x[batch.n_id])):
        raise WrongBatchError(f"a batch from {contender.name} is not the subgraph on its nodes")
    return contenders.Size(size, batch.num_edges)
