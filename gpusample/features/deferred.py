"""A batch's rows of an attribute, gathered only if something reads them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpusample.core.changes import edit_count


class Deferred:
    """`value[index]`, with zeros where `real` is false.

    `table` is the value itself, if it is dense and lies on the batch's device. `gather` reads the
    rows wherever it lies. They are the batch's only as long as nothing in `watched` is edited.
    """

    def __init__(
        self,
        table: Tensor | None,
        index: Tensor,
        real: Tensor | None,
        gather: Callable[[], Any] | None = None,
        name: str = "",
        watched: Sequence[object] = (),
    ) -> None:
        self.table, self.index, self.real = table, index, real
        self.rows: Any = None  # once they are read
        self._gather, self._name = gather, name
        self._watched = [(item, edit_count(item)) for item in watched]
        self._edits_at_read: int | None = None

    def check(self) -> None:
        if any(edit_count(item) != edits for item, edits in self._watched):
            raise RuntimeError(
                f"{self._name} is deferred, but it or the batch's n_id has been edited in place "
                "since the batch was made: read it from the batch before that, or do not defer it"
            )

    def read(self) -> Any:
        if self.rows is not None:
            return self.rows
        if self.table is not None and torch.compiler.is_dynamo_compiling():
            return self.leading(self.index.size(0))
        self.check()
        self.rows = self._gather() if self._gather else self.leading(self.index.size(0))
        self._edits_at_read = edit_count(self.rows)
        return self.rows

    def forget(self) -> None:
        """Drops the rows that have been read, if the table can give the same again."""
        if self.table is not None and edit_count(self.rows) == self._edits_at_read:
            self.rows, self._gather = None, None

    def leading(self, count: int) -> Tensor:
        """The first rows, from the table."""
        assert self.table is not None
        rows = self.table.index_select(0, self.index[:count])
        if self.real is not None:
            rows.masked_fill_(~self.real[:count].view(-1, *[1] * (rows.dim() - 1)), 0)
        return rows
