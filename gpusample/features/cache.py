"""The cache of an attribute's hottest rows, on the loader's device."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from gpusample.backends.protocol import Backend
from gpusample.core import tuning


class RowCache:
    """A copy of an attribute's `count` rows of highest `heat`, written by `fill` or `keep`.

    `places` has a node's row in the cache; -1 if it gets none; and -2 - row until that is written.
    """

    def __init__(
        self, heat: Tensor, count: int, tail: tuple[int, ...], dtype: torch.dtype, backend: Backend
    ) -> None:
        ids = heat.topk(count, sorted=False).indices.sort().values
        places = torch.full((len(heat),), -1, dtype=torch.int32, device="cpu")
        places[ids] = -2 - torch.arange(count, dtype=torch.int32, device="cpu")
        self.places, self.rows = places.to(backend.device), backend.empty((count, *tail), dtype)
        self.kernel_hits = torch.zeros(1, dtype=torch.int64, device=backend.device)
        self.hits = self.reads = 0  # counted on the host
        self._missing = count
        self._list_tensors()

    def _list_tensors(self) -> None:
        self.tensors = self.places, self.rows, self.kernel_hits
        self.addresses = self.places.data_ptr(), self.rows.data_ptr(), self.kernel_hits.data_ptr()

    def over(self, rows: Tensor, num_nodes: int) -> "RowCache":
        """A cache of the same nodes, whose rows are `rows`. Any further nodes get none."""
        other = copy.copy(self)
        other.rows = rows
        if more := num_nodes - len(self.places):
            other.places = torch.cat([self.places, self.places.new_full((more,), -1)])
        other._list_tensors()
        return other

    def fill(self, read: Callable[[Tensor], Tensor]) -> None:
        """Writes all rows at once. `read` gives those of some nodes, on the host."""
        ids = (self.places.cpu() < -1).nonzero().squeeze(1)  # rising, as their rows are
        step = tuning.CHUNK_BYTES // self.rows[0].nbytes + 1
        for begin in range(0, len(self.rows), step):
            self.rows[begin : begin + step] = read(ids[begin : begin + step])
        self.places.neg_().sub_(2)  # which leaves -1 as it is
        self._missing = 0

    def keep(self, ids: Tensor, places: Tensor, rows: Tensor) -> bool:
        """Writes the awaited ones among distinct nodes' rows. Returns whether there were any."""
        if not self._missing or not len(new := (places < -1).nonzero().squeeze(1)):
            return False
        slots = -2 - places[new]
        as_bytes(self.rows)[slots] = as_bytes(rows)[new]
        self.places[ids[new]] = slots
        self._missing -= len(new)
        return True

    def hit_rate(self) -> float | None:
        if self.rows.is_cuda:
            torch.cuda.synchronize(self.rows.device)
        return (self.hits + int(self.kernel_hits)) / self.reads if self.reads else None


def as_bytes(rows: Tensor) -> Tensor:
    """Contiguous rows, at least one, as a matrix of bytes, which any operator can move."""
    return rows.view(-1).view(torch.uint8).view(len(rows), -1)
