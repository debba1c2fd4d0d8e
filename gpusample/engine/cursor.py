"""An iterator over an engine's batches, from any point of an epoch."""

import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from gpusample.core.ranges import BATCH, ranged
from gpusample.engine.engine import Engine
from gpusample.engine.late import Rewrite
from gpusample.engine.prefetch import Batches
from gpusample.engine.schedule import Epoch
from gpusample.engine.writer import Batch
from gpusample.features.stores import lend

T = TypeVar("T")


def _as_it_is(batch: Batch) -> Any:
    return batch


class Cursor(Generic[T]):
    """An iterator over the rest of an epoch, which counts in `epoch` the batches that it yields.

    After an error, the next `next` starts again from the batch that failed.
    """

    def __init__(
        self,
        engine: Engine,
        epoch: Epoch,
        convert: Callable[[Batch], T] = _as_it_is,
        rewrite: Rewrite | None = None,
    ) -> None:
        """A batch passes `rewrite` before its late attributes are read, and `convert` after."""
        self.engine, self.epoch, self._convert, self._rewrite = engine, epoch, convert, rewrite
        self._written: Batches | None = None
        self._coming: list[Batch | Exception | None] = []  # taken from `_written` before its turn
        self._next = epoch.batch  # the batch that `_take` gives next
        self._process = os.getpid()

    def on_engine(self, engine: Engine) -> "Cursor[T]":
        """Return an iterator over the rest of the same epoch, from another engine."""
        return Cursor(engine, self.epoch, self._convert, self._rewrite)

    def __iter__(self) -> "Cursor[T]":
        return self

    @property
    def is_over(self) -> bool:
        return self.epoch.batch == self.epoch.length

    def __next__(self) -> T:
        made = self.make()
        self.epoch.batch += 1
        return made

    def make(self) -> T:
        """The epoch's next batch, not yet counted. Until it is, each call makes that one again."""
        if self.is_over:
            raise StopIteration
        if self._process != os.getpid():  # a fork copies no threads
            self._process, self._written, self._coming = os.getpid(), None, []
        if self._next != self.epoch.batch:
            self.close()
        return self.engine.making_room(ranged(BATCH, self._make), "to go on with the epoch")

    def close(self) -> None:
        """Ends the work ahead, and drops what it has made. The next `next` begins it again."""
        written, self._written, self._coming = self._written, None, []
        if written is not None:
            written.close()

    def _count_own(self, batch: Batch, repeats: int) -> None:
        """Notes how many of a sharded batch's inputs no other rank has. Repeats end the epoch."""
        seeds = self.engine.config.seeds
        if not seeds.are_mixed:
            batch.inputs["num_own_inputs"] = batch.size - repeats
            return
        order = self.epoch.runs[-1].order
        repeated = seeds.side_of(order[len(order) - repeats :]).tolist()
        for side, fields in enumerate(batch.sides):
            fields["num_own_inputs"] = fields["batch_size"] - repeated.count(side)

    def _take(self, written: Batches) -> Batch | None:
        if not self._coming:
            return next(written, None)
        if isinstance(self._coming[0], Exception):
            raise self._coming.pop()  # type: ignore[misc]
        if batch := self._coming[0]:
            lend(*batch.outputs)  # the current stream may be another by now
        self._coming = []
        return batch

    def _peek(self, written: Batches) -> Batch | None:
        """The next batch, if there is one. An error in making it is kept for its turn."""
        try:
            self._coming = [batch := next(written, None)]
        except Exception as error:
            self._coming, batch = [error], None
        return batch

    def _make(self) -> T:
        engine, epoch, schedule = self.engine, self.epoch, self.engine.config.schedule
        if self._written is None:
            self._written = engine.write_ahead(epoch)
        try:
            self._next = epoch.batch + 1
            batch = self._take(self._written)
            if batch is not None:
                if schedule.shard:
                    self._count_own(batch, schedule.repeats(epoch.batch, batch.size))
                place = epoch.current_run(), epoch.number, epoch.batch
                coming = self._peek(self._written) if engine.fetches_ahead else None
                made = self._convert(engine.read_late(batch, self._rewrite, *place, coming))
        except BaseException:
            self.close()
            raise
        if batch is None or self._next == epoch.length:  # the caller may never ask again
            self.close()
        if batch is None:
            epoch.check_end()
            epoch.length = epoch.batch
            raise StopIteration
        return made
