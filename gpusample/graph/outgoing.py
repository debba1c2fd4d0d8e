"""A relation turned round, so that a row lists where a node's edges lead, in rising order."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from gpusample.backends.select import backend_for
from gpusample.core import tuning
from gpusample.core.graph import Relation
from gpusample.graph.csr import End, build_csr
from gpusample.graph.relations import EdgeList
from gpusample.memory.sharing import shared


def outgoing(edges: EdgeList) -> EdgeList:
    """The reversed edges, under their old ids."""
    content = edges.content
    turned = (
        content[::-1]
        if isinstance(content, tuple)
        else shared(("outgoing", id(content)), lambda: _transposed(content, edges.num_sources))
    )
    return dataclasses.replace(edges.reversed(turned), as_matrix=True)


@dataclasses.dataclass(frozen=True, eq=False)
class RowIds:
    """The `Ids` of the rows that a CSR's positions are in."""

    offsets: Tensor
    num_edges: int

    @property
    def num_nodes(self) -> int:
        return len(self.offsets) - 1

    def chunks(self, device: torch.device) -> Iterator[tuple[int, Tensor]]:
        for first in range(0, self.num_edges, tuning.CHUNK_EDGES):
            end = min(first + tuning.CHUNK_EDGES, self.num_edges)
            marks = self.offsets.new_tensor([first, end - 1])
            low, high = torch.searchsorted(self.offsets, marks, right=True).tolist()
            sizes = self.offsets[low - 1 : high + 1].clamp(first, end).diff().long()
            yield first, torch.repeat_interleave(sizes).add_(low - 1).to(device)


def _transposed(old: Relation, num_sources: int) -> Relation:
    """On the host. The sort is stable and meets the targets in order, so rows come out sorted."""
    targets = RowIds(old.offsets, old.num_edges)
    sources = End(old.sources[:: old.stride], num_sources, "edge_index")
    dtypes, backend = (old.sources.dtype, old.offsets.dtype), backend_for(old.offsets.device)
    new = build_csr(targets, sources, dtypes, True, backend, lambda _: None)
    assert new.edge_ids is not None and old.edge_ids is not None
    for positions in new.edge_ids[:: new.stride].split(tuning.CHUNK_EDGES):
        positions.copy_(old.edge_ids[:: old.stride][positions])
    return dataclasses.replace(new, keep=(old,))
