"""PyG's loaders as contenders, with their fastest settings."""

import dataclasses
import gc
import importlib
import multiprocessing
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch_geometric.typing
from torch_geometric.data import Data
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader
from torch_geometric.sampler import NeighborSampler, NodeSamplerInput

from benchmarks.baselines import torch_sparse_build
from benchmarks.harness.contenders import PYG, with_workers
from benchmarks.harness.environment import cores
from benchmarks.harness.hop_sizes import with_sizes
from benchmarks.harness.options import Options
from benchmarks.harness.report import Section, number
from benchmarks.harness.timing import Batches, Contender, warm_up
from benchmarks.harness.workload import Workload
from gpusample.core.graph import CPU

_MOST_WORKERS = 32  # each holds two batches in shared memory


def sampler() -> str | None:
    """Return the name and version of the library that PyG samples with, or None."""
    if torch_geometric.typing.WITH_PYG_LIB:
        return f"pyg-lib {importlib.import_module('pyg_lib').__version__}"
    if not torch_geometric.typing.WITH_TORCH_SPARSE:
        return None
    installed = sys.modules.get("torch_sparse")  # or else it has been built here
    return f"torch-sparse {installed.__version__ if installed else torch_sparse_build.VERSION}"


def is_available(section: Section, workload: Workload | None = None) -> bool:
    """Return whether PyG can sample the workload. If not, note in the section what it needs.

    Only pyg-lib takes times and weights.
    """
    plain = workload is None or not workload.sampling
    if torch_geometric.typing.WITH_PYG_LIB or (plain and torch_geometric.typing.WITH_TORCH_SPARSE):
        return True
    hint = (
        "Its sampler needs pyg-lib: `pip install pyg-lib` with the wheel link in PyG's "
        "installation guide, or `conda install -c conda-forge pyg-lib`."
    )
    if plain:
        hint += " torch-sparse will also do, and the suite `sampler` builds that."
    section.missing[PYG] = hint
    return False


class EndlessOrder:
    """A batch sampler that joins all epochs into one, so PyG never restarts its workers."""

    def __init__(self, workload: Workload) -> None:
        self._count, self._size = workload.seeds.size(-1), workload.batch_size

    def __iter__(self) -> Iterator[list[int]]:
        while True:
            for batch in torch.randperm(self._count).split(self._size)[: self._count // self._size]:
                yield batch.tolist()


class PyG:
    """PyG's contenders for one workload.

    They share one sampler, since building it takes longer than timing them.
    """

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using 'NeighborSampler' without a 'pyg-lib'")
            self._sampler = NeighborSampler(workload.data, workload.fanouts, **workload.sampling)

    def _with_sizes(self, batch: Any) -> Any:
        return with_sizes(batch, len(self._workload.fanouts))

    def sampler_alone(self) -> Contender:
        """Return a contender that calls PyG's sampler directly.

        It builds no `Data` and does not translate edge ids, which favours PyG.
        """
        workload, sampler = self._workload, self._sampler

        def batches() -> Batches:
            for positions in map(torch.tensor, EndlessOrder(workload)):
                inputs = NodeSamplerInput(positions, workload.seeds[positions])
                yield sampler.sample_from_nodes(inputs)

        def as_data(out: Any) -> Data:
            batch = Data(
                edge_index=torch.stack([out.row, out.col]),
                n_id=out.node,
                e_id=sampler.edge_permutation[out.edge],
                input_id=out.metadata[0],
                batch_size=workload.batch_size,
                num_sampled_nodes=out.num_sampled_nodes,
            )
            return self._with_sizes(batch)

        return Contender(PYG, batches, CPU, as_data=as_data)

    def loader(self, device: torch.device, workers: int = 0, gather: bool = True) -> Contender:
        """Return PyG's loader as a contender. With `gather`, workers also gather features."""
        forks = workers and "fork" in multiprocessing.get_all_start_methods()
        on_gpu = device.type == "cuda"

        def batches() -> Batches:
            if forks and on_gpu:
                gc.collect()  # a worker that collected the GPU's garbage would crash
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This DataLoader will create")
                loader = (LinkNeighborLoader if self._workload.links else NeighborLoader)(
                    **self._workload.arguments(),
                    neighbor_sampler=self._sampler,
                    batch_sampler=EndlessOrder(self._workload),
                    num_workers=workers,
                    filter_per_worker=gather,
                    multiprocessing_context="fork" if forks else None,
                    pin_memory=on_gpu and workers > 0 and gather,
                )
                made = iter(loader)
            for batch in made:
                yield batch.to(device, non_blocking=True) if on_gpu else batch

        name = with_workers(PYG, workers)
        name += "" if gather else ", filter_per_worker=False"
        prefetched, burst = 2 * workers, max(1, workers)
        return Contender(name, batches, device, prefetched, burst, as_data=self._with_sizes)

    def search(self, options: Options, section: Section) -> list[Contender]:
        """Return the loader with no workers and the best one with some, the faster first."""
        counts = {min(2**power, 2 * cores(), _MOST_WORKERS) for power in range(6)}
        # torch-sparse is so slow that few workers cannot win, and trying them takes minutes.
        fewest = cores() // (8 if torch_geometric.typing.WITH_PYG_LIB else 2)
        counts = {count for count in counts if count >= fewest} | {min(cores(), max(counts))}
        plain = self.loader(options.device)
        times = {plain: warm_up(plain, options.seconds)}
        for workers in sorted(counts):
            for gather in (True, False):
                contender = self.loader(options.device, workers, gather)
                try:
                    longer = dataclasses.replace(contender, burst=2 * workers)
                    times[contender] = warm_up(longer, options.seconds)
                except (RuntimeError, OSError) as error:  # often too little shared memory
                    section.missing[contender.name] = str(error).strip().splitlines()[-1]
        tried = "; ".join(f"{c.name}: {number(1e3 * each)}" for c, each in times.items())
        tried = tried.replace(f"{PYG}, ", "")
        section.notes.append(
            f"PyG samples with {sampler()}. Settings tried, in ms a batch. {tried}."
        )
        ranked = sorted(times, key=times.__getitem__)
        best = [contender for contender in ranked if contender is not plain][:1]
        return sorted([plain, *best], key=times.__getitem__)
