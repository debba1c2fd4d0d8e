"""One pass over a loader."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gpusample.adapter.batches import Assembler
from gpusample.core.reporting import warn_once
from gpusample.engine import carry
from gpusample.engine.engine import Engine
from gpusample.engine.prefetch import Drafts
from gpusample.engine.schedule import Epoch


class Pass(NamedTuple):
    engine: Engine
    assemble: Assembler
    epoch: Epoch


class BatchIterator:
    """The epoch begins at the first `next`, so making an iterator, as Lightning does, skips none.

    After an error, the next `next` starts again from the batch that failed.
    """

    def __init__(
        self,
        begin: Callable[[], Pass],
        follow: Callable[[Pass], Pass],
        transform: Callable[[Any], Any],
        length: Callable[[], int],
    ) -> None:
        """`follow` gives the same pass over attributes that have been edited."""
        self._begin, self._follow, self._transform, self._length = begin, follow, transform, length
        self._pass: Pass | None = None
        self._drafts: Drafts | None = None
        self._process = os.getpid()
        self._over = False

    def __iter__(self) -> "BatchIterator":
        return self

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        if self._over:
            raise StopIteration
        if self._pass is None:
            self._pass = self._begin()
        if self._process != os.getpid():  # a fork copies no threads
            self._process, self._drafts = os.getpid(), None
        if self._pass.engine.edited():
            self._stop()  # what was made ahead has the old values
            self._pass = self._follow(self._pass)
        engine = self._pass.engine
        while True:
            try:
                batch = carry.making_room(self._make)
                break
            except torch.OutOfMemoryError:
                if engine.group == 1:
                    with engine.explaining("to go on with the epoch"):
                        raise
            engine.group //= 2
            warn_once(
                f"{engine.backend.device} ran out of memory, so gpusample samples fewer batches at "
                "a time from now on. The batches are the same."
            )
        return self._transform(batch)

    def _make(self) -> Any:
        assert self._pass
        engine, assemble, epoch = self._pass
        if self._drafts is None:
            self._drafts = engine.drafts(epoch)
        try:
            draft = next(self._drafts, None)
            if draft is not None:
                schedule = engine.settings.schedule
                if schedule.shard:
                    own = draft.size - schedule.repeats(epoch.batch, draft.size)
                    draft.inputs["num_own_inputs"] = own
                batch = assemble(draft, epoch.number, epoch.batch)
        except BaseException:
            self._stop()
            raise
        if draft is None:
            self._over, self._pass, epoch.length = True, None, epoch.batch
            raise StopIteration
        epoch.batch += 1
        if epoch.batch == epoch.length:  # the caller may never ask again
            self._stop()
            self._over, self._pass = True, None
        return batch

    def _stop(self) -> None:
        drafts, self._drafts = self._drafts, None
        if drafts is not None:
            drafts.close()
