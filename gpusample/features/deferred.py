"""A batch's rows of an attribute, gathered only if something reads them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Deferred:
    """`value[index]`, with zeros where `real` is false.

    `table` is the value itself, if it is dense and lies on the batch's device. `gather` reads the
    rows wherever it lies, and `check` raises if they are no longer those of the batch.
    """

    def __init__(
        self,
        table: Tensor | None,
        index: Tensor,
        real: Tensor | None,
        gather: Callable[[], Any] | None = None,
        check: Callable[[], None] | None = None,
    ) -> None:
        self.table, self.index, self.real = table, index, real
        self.rows: Any = None  # once they are read
        self._gather, self._check = gather, check

    def check(self) -> None:
        if self._check is not None and not torch.compiler.is_compiling():
            self._check()

    def read(self) -> Any:
        if self.rows is None:
            self.check()
            traced = self.table is not None and torch.compiler.is_compiling()
            whole = self._gather is None or traced
            self.rows = self.leading(self.index.size(0)) if whole else self._gather()  # type: ignore[misc]
        return self.rows

    def leading(self, count: int) -> Tensor:
        """The first rows, from the table."""
        assert self.table is not None
        rows = self.table.index_select(0, self.index[:count])
        if self.real is not None:
            rows.masked_fill_(~self.real[:count].view(-1, *[1] * (rows.dim() - 1)), 0)
        return rows
