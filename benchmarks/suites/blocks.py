"""The block loader beside PyG's older sampler, on the products workload."""

import dataclasses
import gc
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torch_geometric.data import Data
from torch_geometric.loader import NeighborSampler

from benchmarks.baselines.pyg import EndlessOrder
from benchmarks.harness import contenders, graphs
from benchmarks.harness.checks import WrongBatchError
from benchmarks.harness.contenders import PYG, with_workers
from benchmarks.harness.environment import cores
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report, Section
from benchmarks.harness.timing import Batches, Contender, time_in_turns
from benchmarks.harness.workload import Workload
from gpusample import GPUBlockLoader

_INFERENCE_BATCH = 4096  # as in OGB's scripts
_MOST_WORKERS = 32


class Blocks(NamedTuple):
    """A batch of either loader. Its `adjs` are always a list."""

    batch_size: int
    n_id: Tensor
    adjs: list[Any]

    @classmethod
    def of(cls, batch_size: int, n_id: Tensor, adjs: Any) -> "Blocks":
        return cls(batch_size, n_id, adjs if isinstance(adjs, list) else [adjs])

    def to(self, device: torch.device | str) -> "Blocks":
        return Blocks(self.batch_size, self.n_id.to(device), [adj.to(device) for adj in self.adjs])

    def as_data(self) -> Data:
        """Return all of the batch as one `Data`, for comparing it with another."""
        edge_index, e_id, sizes = zip(*self.adjs, strict=True)
        joined = {"edge_index": torch.cat(edge_index, 1), "e_id": torch.cat(e_id)}
        counts = [len(ids) for ids in e_id]
        return Data(n_id=self.n_id, sizes=sizes, counts=counts, **joined)


def loader(workload: Workload, device: torch.device, **options: Any) -> GPUBlockLoader:
    """Return the block loader of a workload, which yields `Blocks`."""
    data = workload.data
    arguments = data.edge_index, workload.fanouts, workload.seeds, data.num_nodes, True, Blocks.of
    options |= {"batch_size": workload.batch_size, "shuffle": True, "drop_last": True}
    return GPUBlockLoader(*arguments, device=device, progress=False, **options)


def run(options: Options, report: Report) -> None:
    """Time the block loader against PyG's older sampler on ogbn-products."""
    workload = graphs.products(graphs.products_folder(options)).bare()
    report.describe(workload)
    data, theirs = workload.data, None
    if hasattr(torch.ops.torch_sparse, "sample_adj"):  # which the suite `sampler` does not build
        theirs = NeighborSampler(data.edge_index, [], None, data.num_nodes, transform=Blocks.of)
    with report.section("loader", "Whole loader, per batch") as section:
        _compare(section, workload, theirs, options)
        contenders.expect_speedup(section, 4)
    whole = dataclasses.replace(workload, fanouts=[-1], largest_batch=_INFERENCE_BATCH)
    with report.section("all", f"All neighbors of {whole.batch_size:,} nodes") as section:
        _compare(section, whole, theirs, options)


def _compare(section: Section, workload: Workload, theirs: Any, options: Options) -> None:
    contenders.has_gpu(options, section)
    compared = [contenders.ours(loader(workload, d), options.device) for d in options.back_ends]
    if theirs is None:
        hint = "`conda install -c conda-forge pytorch_sparse`"
        section.missing[PYG] = f"Its older sampler needs all of torch-sparse: {hint}."
    else:
        theirs.sizes = workload.fanouts
        counts = sorted({0, *(min(times * cores(), _MOST_WORKERS) for times in (1, 2))})
        compared += (_pyg_loader(theirs, workload, count, options.device) for count in counts)
    sizes = [_checked_size(contender, workload) for contender in compared]
    for contender, size, times in zip(
        compared, sizes, time_in_turns(compared, options), strict=True
    ):
        section.add(contender.name, times, "ms", str(size))
    section.baseline = contenders.best_pyg(section)


def _pyg_loader(sampler: Any, workload: Workload, workers: int, device: torch.device) -> Contender:
    """Return PyG's loader as one endless epoch, so that it never restarts its workers."""
    options: dict[str, Any] = {"collate_fn": sampler.sample, "num_workers": workers}

    def batches() -> Batches:
        if workers and device.type == "cuda":
            gc.collect()  # a worker that collected the GPU's garbage would crash
        seeds = workload.seeds.tolist()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            made = iter(DataLoader(seeds, batch_sampler=EndlessOrder(workload), **options))
        for batch in made:
            yield batch.to(device)

    name = with_workers(PYG, workers)
    return Contender(name, batches, device, prefetched=2 * workers, burst=max(workers, 1))


def _checked_size(contender: Contender, workload: Workload) -> contenders.Size:
    """Check that each target of a batch's blocks has its fanout of the graph's edges, once each."""
    (batch,) = contender.take(1)
    (known, n_id, adjs), (degrees,) = batch.to("cpu"), workload.degrees
    for (edge_index, e_id, size), fanout in zip(adjs[::-1], workload.fanouts, strict=True):
        wanted = degrees[n_id[:known]].clamp(max=fanout if fanout >= 0 else workload.data.num_edges)
        if not (
            size[1] == known
            and torch.equal(n_id[edge_index], workload.data.edge_index[:, e_id])
            and torch.equal(torch.bincount(edge_index[1], minlength=known), wanted)
            and len(e_id.unique()) == len(e_id)
        ):
            raise WrongBatchError(f"a block from {contender.name} does not fit the graph")
        known = size[0]
    return contenders.Size(len(n_id), sum(len(adj.e_id) for adj in adjs))
