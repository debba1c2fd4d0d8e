"""PyG's loaders as contenders, at their best."""

import dataclasses
import multiprocessing
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch_geometric.typing
from torch_geometric.data import Data
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader
from torch_geometric.sampler import NeighborSampler, NodeSamplerInput

from benchmarks.environment import cores
from benchmarks.options import CPU, Options
from benchmarks.report import Section, number
from benchmarks.timing import Batches, Contender, warm_up
from benchmarks.workload import Workload

NAME = "PyG"
_MOST_WORKERS = 32  # each holds two batches in shared memory


def is_here(section: Section) -> bool:
    """If it is not, the section says how to get it."""
    if not torch_geometric.typing.WITH_PYG_LIB:
        section.missing[NAME] = (
            "Its sampler needs pyg-lib: `pip install pyg-lib` with the wheel link in PyG's "
            "installation guide, or `conda install -c conda-forge pyg-lib`."
        )
    return torch_geometric.typing.WITH_PYG_LIB


class _EndlessOrder:
    """Epoch after epoch as one, so that PyG never pays for restarting its workers."""

    def __init__(self, workload: Workload) -> None:
        self._count, self._size = workload.seeds.size(-1), workload.batch_size

    def __iter__(self) -> Iterator[list[int]]:
        while True:
            for batch in torch.randperm(self._count).split(self._size)[: self._count // self._size]:
                yield batch.tolist()


class PyG:
    """All settings share one sampler, since building it takes longer than timing them."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._sampler = NeighborSampler(workload.data, workload.fanouts, **workload.sampling)

    def sampler_alone(self) -> Contender:
        """It builds no `Data` and does not translate edge ids, which favours PyG."""
        workload, sampler = self._workload, self._sampler

        def batches() -> Batches:
            for positions in map(torch.tensor, _EndlessOrder(workload)):
                inputs = NodeSamplerInput(positions, workload.seeds[positions])
                yield sampler.sample_from_nodes(inputs)

        def as_data(out: Any) -> Data:
            return Data(
                edge_index=torch.stack([out.row, out.col]),
                n_id=out.node,
                e_id=sampler.edge_permutation[out.edge],
                input_id=out.metadata[0],
                num_sampled_nodes=out.num_sampled_nodes,
            )

        return Contender(NAME, batches, CPU, as_data=as_data)

    def loader(self, device: torch.device, workers: int = 0, gather: bool = True) -> Contender:
        """With `gather`, the workers also gather the features."""
        forks = workers and "fork" in multiprocessing.get_all_start_methods()
        on_gpu = device.type == "cuda"

        def batches() -> Batches:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This DataLoader will create")
                loader = (LinkNeighborLoader if self._workload.links else NeighborLoader)(
                    **self._workload.arguments(),
                    neighbor_sampler=self._sampler,
                    batch_sampler=_EndlessOrder(self._workload),
                    num_workers=workers,
                    filter_per_worker=gather,
                    multiprocessing_context="fork" if forks else None,
                    pin_memory=on_gpu and workers > 0 and gather,
                )
                made = iter(loader)
            for batch in made:
                yield batch.to(device, non_blocking=True) if on_gpu else batch

        name = f"{NAME}, {workers} worker{'s' * (workers != 1)}"
        name += "" if gather else ", filter_per_worker=False"
        return Contender(name, batches, device, lead=2 * workers, unit=max(1, workers))

    def search(self, options: Options, section: Section) -> list[Contender]:
        """The loader with no workers and the best one with some, the faster first."""
        counts = {min(2**power, 2 * cores(), _MOST_WORKERS) for power in range(6)}
        counts = {count for count in counts if count >= cores() // 8} | {min(cores(), max(counts))}
        plain = self.loader(options.device)
        times = {plain: warm_up(plain, options.seconds)}
        for workers in sorted(counts):
            for gather in (True, False):
                contender = self.loader(options.device, workers, gather)
                try:
                    longer = dataclasses.replace(contender, unit=2 * workers)
                    times[contender] = warm_up(longer, options.seconds)
                except (RuntimeError, OSError) as error:  # often too little shared memory
                    section.missing[contender.name] = str(error).strip().splitlines()[-1]
        tried = "; ".join(f"{c.name}: {number(1e3 * each)}" for c, each in times.items())
        section.notes.append(f"Settings tried, in ms a batch. {tried.replace(f'{NAME}, ', '')}.")
        ranked = sorted(times, key=times.__getitem__)
        best = [contender for contender in ranked if contender is not plain][:1]
        return sorted([plain, *best], key=times.__getitem__)
