"""Reads a sampler that has no length, and may never end, some batches at a time."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gpusample.core.seeds import Run

_BATCHES_PER_RUN = 64


class Stream:
    """A sampler's batches as runs. An error costs none of the items that came before it.

    It is read ahead, so it stops at an error and keeps that for `raise_error`, which is called
    when the batches before it have been delivered. It then reads on.
    """

    def __init__(
        self,
        key: int,
        items: Iterator[object],
        batch_size: int | None,
        drop_last: bool,
        checked: Callable[[object, str], Tensor],
    ) -> None:
        """Without a `batch_size`, each item is a batch."""
        self._key, self._items, self._checked = key, items, checked
        self._size, self._drop_last = batch_size, drop_last
        self._first = 0
        self._batches: list[Tensor] = []
        self._begun: list[object] = []
        self._error: Exception | None = None

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Run:
        try:
            while self._error is None and len(self._batches) < _BATCHES_PER_RUN:
                self._batches.append(self._read_batch())
        except StopIteration:
            self._items = iter(())
        except Exception as error:
            self._error = error
        if not (batches := self._batches):
            raise StopIteration
        bounds = [0, *itertools.accumulate(map(len, batches))]
        run = Run(self._key, self._first, torch.cat(batches), bounds)
        self._first, self._batches = self._first + len(batches), []
        return run

    def raise_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _read_batch(self) -> Tensor:
        if self._size is None:
            return self._checked(next(self._items), "the batch sampler")
        self._begun.extend(itertools.islice(self._items, self._size - len(self._begun)))
        items, self._begun = self._begun, []
        if len(items) < self._size:
            self._items = iter(())
            if self._drop_last or not items:
                raise StopIteration
        return self._checked(items, "the sampler")
