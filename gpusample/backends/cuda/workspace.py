"""What a loader keeps on the device from group to group."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gpusample.backends.cuda import structs
from gpusample.backends.cuda.arrays import Arrays
from gpusample.backends.cuda.launcher import Launcher
from gpusample.backends.cuda.sampled import Lender
from gpusample.backends.cuda.sampling import CudaSampling, count_columns
from gpusample.backends.cuda.tables import DenseTables
from gpusample.backends.gpus import on_stream
from gpusample.backends.protocol import Task
from gpusample.core.capacity import is_dense
from gpusample.core.seeds import Group, Run


class CudaWorkspace:
    """Everything here is allocated and written on the sampling stream."""

    def __init__(
        self, launcher: Launcher, side: torch.cuda.Stream, task: Task, reads: Sequence[Tensor]
    ) -> None:
        self._launcher, self._task, self._lender = launcher, task, Lender(side, reads)
        self._dense = {
            kind: DenseTables(size)
            for kind, size in enumerate(task.graph.shape.num_nodes)
            if is_dense(size, task.capacity.nodes[kind], task.plan.disjoint)
        }
        self._uploaded: tuple[Run, Tensor, Tensor] | None = None

    @contextlib.contextmanager
    def plant(self, group: Group) -> Iterator[CudaSampling]:
        run, start, stop = group
        with on_stream(self._lender.side):
            try:
                batches, positions = self._upload(run)
                inputs = structs.Inputs(batches[3 * start :], positions, self._task.seeds.times)
                layout = stop - start, count_columns(self._task), self._may_grow(group)
                arrays = Arrays(self._launcher, run.key, run.first + start, *layout)
                yield CudaSampling(self._task, arrays, self._dense, group, inputs, self._lender)
            except BaseException:
                self._lender.side.synchronize()  # the graph may be freed next
                raise

    def _may_grow(self, group: Group) -> bool:
        planned, seeds = self._task.capacity, self._task.seeds
        larger = sum(seeds.lengths(group.largest())) > planned.seeds
        return larger or not (planned.bounded and self._task.plan.keeps_hops)

    def _upload(self, run: Run) -> tuple[Tensor, Tensor]:
        """One copy per run: each batch's start, size and number of negatives, then positions."""
        if self._uploaded is None or self._uploaded[0] is not run:
            self._uploaded = None  # so that its memory can be used again
            table = [
                value
                for begin, end in itertools.pairwise(run.bounds)
                for value in (begin, end - begin, self._task.seeds.negatives(end - begin))
            ]
            size = len(table)
            staged = torch.empty(
                size + len(run.positions), dtype=torch.int64, device="cpu", pin_memory=True
            )
            staged[:size], staged[size:] = torch.tensor(table, device="cpu"), run.positions
            both = staged.to(self._launcher.device, non_blocking=True)
            self._uploaded = run, both[:size], both[size:]
        return self._uploaded[1:]
