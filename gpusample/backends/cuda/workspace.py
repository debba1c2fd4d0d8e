"""What a loader keeps on the device from group to group."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from gpusample.backends.cuda import structs
from gpusample.backends.cuda.arrays import Arrays
from gpusample.backends.cuda.launcher import Launcher
from gpusample.backends.cuda.sampled import CudaSampled, Lender
from gpusample.backends.cuda.sampling import CudaSampling, count_columns
from gpusample.backends.cuda.tables import dense_tables
from gpusample.backends.gpus import on_stream
from gpusample.backends.protocol import Setup
from gpusample.core.seeds import Group, Run


class CudaWorkspace:
    """The dense node tables and the epoch's order, allocated and written on the sampling stream."""

    def __init__(
        self, launcher: Launcher, side: torch.cuda.Stream, setup: Setup, reads: Sequence[Tensor]
    ) -> None:
        self._launcher, self._setup, self._lender = launcher, setup, Lender(side, reads)
        self._dense, self._columns = dense_tables(setup), count_columns(setup)
        self._uploaded: tuple[Run, Tensor, Tensor] | None = None

    def sample(self, group: Group) -> CudaSampled:
        (run, start, stop), setup, size = group, self._setup, group.largest()
        with on_stream(self._lender.side):
            try:
                batches, positions = self._upload(run)
                inputs = structs.Inputs(batches[3 * start :], positions, setup.seeds.times)
                layout = stop - start, self._columns, self._may_grow(size)
                arrays = Arrays(self._launcher, run.key, run.first + start, *layout)
                sampling = CudaSampling(setup, arrays, self._dense, size, inputs)
                setup.plan.run(sampling)
                results = arrays.group.counts, positions, *sampling.results()
                return CudaSampled(group, *results, self._lender)
            except BaseException:
                self._lender.side.synchronize()  # the graph may be freed next
                raise

    def _may_grow(self, size: int) -> bool:
        planned = self._setup.capacity
        larger = sum(self._setup.seeds.lengths(size)) > planned.seeds
        return larger or not (planned.bounded and self._setup.plan.keeps_hops)

    def _upload(self, run: Run) -> tuple[Tensor, Tensor]:
        """Each batch's start, size and number of negatives, and the positions: one copy a run."""
        if self._uploaded is None or self._uploaded[0] is not run:
            self._uploaded = None  # so that its memory can be used again
            table = [
                value
                for begin, end in itertools.pairwise(run.bounds)
                for value in (begin, end - begin, self._setup.seeds.negatives(end - begin))
            ]
            size = len(table)
            staged = torch.empty(
                size + len(run.positions), dtype=torch.int64, device="cpu", pin_memory=True
            )
            staged[:size], staged[size:] = torch.tensor(table, device="cpu"), run.positions
            both = staged.to(self._launcher.device, non_blocking=True)
            self._uploaded = run, both[:size], both[size:]
        return self._uploaded[1:]
