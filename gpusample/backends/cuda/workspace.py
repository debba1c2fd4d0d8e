"""What a loader keeps on the device from group to group."""

import functools
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from gpusample.backends.cuda.arrays import Arrays
from gpusample.backends.cuda.launcher import Launcher
from gpusample.backends.cuda.sampled import CudaSampled, Readers
from gpusample.backends.cuda.sampling import CudaExpander, count_columns
from gpusample.backends.cuda.tables import dense_tables
from gpusample.backends.cuda.upload import Upload, upload
from gpusample.backends.gpus import on_stream
from gpusample.backends.protocol import Setup
from gpusample.core.capacity import Capacity, SlotCounts
from gpusample.core.room import larger
from gpusample.core.seeds import Group, Run


class CudaWorkspace:
    """A GPU's workspace: the dense node tables and the epoch's order, on the sampling stream."""

    def __init__(
        self, launcher: Launcher, side: torch.cuda.Stream, setup: Setup, reads: Sequence[Tensor]
    ) -> None:
        self._launcher, self._setup, self._readers = launcher, setup, Readers(side, reads)
        self._dense = dense_tables(setup)
        self._uploaded: Upload | None = None
        self._lock = threading.Lock()  # the next epoch may have it while this one draws again

    def sample(self, group: Group) -> CudaSampled:
        self._setup.room.batches += group.stop - group.start
        return self._sample(group, self._setup.room.limits)

    def _sample(self, group: Group, limits: SlotCounts) -> CudaSampled:
        (run, start, stop), size = group, group.largest()
        shape, plan, seeds = self._setup.graph.shape, self._setup.plan, self._setup.seeds
        capacity = Capacity.of(shape, plan, run.seeds or seeds, size, limits)
        with self._lock, on_stream(self._readers.side):
            try:
                uploaded = self._upload(run)
                setup, inputs = uploaded.setup, uploaded.inputs(start)
                layout = stop - start, count_columns(setup)
                arrays = Arrays(self._launcher, run.key, run.first + start, *layout)
                expander = CudaExpander(setup, capacity, arrays, self._dense, size, inputs)
                setup.plan.run(expander)
                results = arrays.group.counts, uploaded.shown, *expander.results(), arrays.needs
                again = functools.partial(self._again, limits)
                return CudaSampled(group, *results, arrays.stuck, self._readers, again)
            except BaseException:
                self._readers.side.synchronize()  # the graph may be freed next
                raise

    def _again(self, limits: SlotCounts, group: Group, needs: SlotCounts) -> CudaSampled:
        """Samples a batch that has outgrown `limits`, with at least what it is known to need."""
        return self._sample(group, larger(larger(limits, needs), self._setup.room.grow(needs)))

    def _upload(self, run: Run) -> Upload:
        if self._uploaded is None or self._uploaded.run is not run:
            self._uploaded = None  # so that its memory can be used again
            self._uploaded = upload(run, self._setup, self._launcher.device)
        return self._uploaded
