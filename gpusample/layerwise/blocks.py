"""Blocks, which are some nodes with their in-edges, and how to cut one straight from a CSR."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gpusample.core.graph import Relation

Reader = Callable[[Tensor], Tensor]


class Block(NamedTuple):
    """Some target nodes with their in-edges, and the attributes of both."""

    nodes: dict[str, Tensor]  # the targets come first, and every node appears once
    edge_index: Tensor
    edges: dict[str, Tensor]
    size: int  # the number of targets
    first: bool = True  # False in a hub's later pieces, which must not get its self-loop again
    targets: Tensor | None = None  # their own input, for a layer that is given a pair

    def without_loops(self) -> "Block":
        kept = self.edge_index[0] != self.edge_index[1]
        edges = {key: rows[kept] for key, rows in self.edges.items()}
        return self._replace(edge_index=self.edge_index[:, kept], edges=edges)


@dataclass(frozen=True, eq=False)
class Neighborhoods:
    """A CSR with its attributes. Readers take ids on `device`, and give dense rows there."""

    relation: Relation
    nodes: dict[str, Reader]
    edges: dict[str, Reader]
    device: torch.device
    targets: Reader | None = None
    distinct: bool = False  # sources and targets are of two types, so a block lists only sources

    def chunks(self, step: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor, slice]]:
        """The sources, targets and positions of all edges, `step` at a time."""
        offsets, total = self.relation.offsets.to(device), self.relation.num_edges
        for begin in range(0, total, step):
            span = slice(begin, min(begin + step, total))
            yield self._column(self.relation.sources, span, device), _targets(offsets, span), span

    def edge_rows(self, key: str, span: slice, step: int, device: torch.device) -> Tensor:
        assert self.relation.edge_ids is not None
        ids = self._column(self.relation.edge_ids, span, device)
        return self._read(self.edges[key], ids, step, device)

    def whole(self, nodes: range, step: int, device: torch.device) -> Block:
        """All in-edges of `nodes`, on `device`. At most `step` rows pass the readers at a time."""
        offsets = self._offsets(nodes)
        return self._block(nodes, offsets, slice(int(offsets[0]), int(offsets[-1])), step, device)

    def pieces(self, hub: int, step: int) -> Iterator[Block]:
        """The in-edges of one node, `step` at a time."""
        nodes = range(hub, hub + 1)
        offsets = self._offsets(nodes)
        start, stop = offsets.tolist()
        for begin in range(start, stop, step):
            span = slice(begin, min(begin + step, stop))
            block = self._block(nodes, offsets, span, step + 1, self.device)
            yield block._replace(first=begin == start)

    def _block(
        self, nodes: range, offsets: Tensor, span: slice, step: int, device: torch.device
    ) -> Block:
        sources = self._column(self.relation.sources, span, device)
        own = torch.arange(nodes.start, nodes.stop, device=device)
        if self.distinct:
            ids, local = sources.unique(return_inverse=True)
        else:
            outside = (sources < nodes.start) | (sources >= nodes.stop)
            others, places = sources[outside].unique(return_inverse=True)
            local = (sources - nodes.start).masked_scatter_(outside, places + len(nodes))
            ids = torch.cat([own, others])
        return Block(
            {key: self._read(read, ids, step, device) for key, read in self.nodes.items()},
            torch.stack([local, _targets(offsets.to(device), span)]),
            {key: self.edge_rows(key, span, step, device) for key in self.edges},
            len(nodes),
            targets=self._read(self.targets, own, step, device) if self.targets else None,
        )

    def _offsets(self, nodes: range) -> Tensor:
        return self.relation.offsets[nodes.start : nodes.stop + 1].cpu()

    def _column(self, array: Tensor, span: slice, device: torch.device) -> Tensor:
        stride = self.relation.stride
        return array[span.start * stride : span.stop * stride].to(device)[::stride].long()

    def _read(self, read: Reader, ids: Tensor, step: int, device: torch.device) -> Tensor:
        parts = [read(part.to(self.device)).to(device) for part in ids.split(step)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def _targets(offsets: Tensor, span: slice) -> Tensor:
    positions = torch.arange(span.start, span.stop, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets, positions, right=True) - 1
