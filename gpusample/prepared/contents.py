"""A graph on its way to disk. Its tensors are the source's own, or scratch files."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from gpusample.core import tuning
from gpusample.core.edge_types import EdgeType
from gpusample.core.graph import Shape
from gpusample.datasets._ids import Id, NodeIds
from gpusample.graph.csr import End, Ids
from gpusample.prepared import npy


class Value(NamedTuple):
    """An attribute: a tensor, a `TensorFrame`, or something that JSON can hold."""

    content: object
    sliced: bool = False  # whether it has an entry for each node or edge, along its first axis
    axis: int = 0  # where that axis belongs


@dataclass(frozen=True, eq=False)
class Chain:
    """One end of a list's edges, and then of some reverses: of all, or of those picked."""

    end: End
    opposite: End
    picks: Tensor | None

    @property
    def num_nodes(self) -> int:
        return self.end.num_nodes

    @property
    def num_edges(self) -> int:
        return self.end.num_edges + len(self.opposite.ids if self.picks is None else self.picks)

    def chunks(self, device: torch.device) -> Iterator[tuple[int, Tensor]]:
        yield from self.end.chunks(device)
        first = self.end.num_edges
        for block in npy.blocks(self.opposite.ids, self.picks, tuning.CHUNK_EDGES):
            for _, chunk in replace(self.opposite, ids=block).chunks(device):
                yield first, chunk
            first += len(block)


@dataclass(frozen=True, eq=False)
class Nodes:
    """The nodes of one type, with their attributes."""

    count: int
    values: dict[str, Value]
    ids: NodeIds | None = None


@dataclass(frozen=True, eq=False)
class Edges:
    """The edges of one type, with their attributes."""

    sources: End
    targets: End
    values: dict[str, Value]
    mirrored: "tuple[Edges, Tensor] | None" = None  # the edges whose reverses follow the list
    unpaired: tuple[str, ...] = ()  # see `Relation.unpaired`

    def ends(self) -> tuple[Ids, Ids]:
        """The sources and the targets, with the reverses after the list."""
        if self.mirrored is None:
            return self.sources, self.targets
        other, picks = self.mirrored
        return Chain(self.sources, other.targets, picks), Chain(self.targets, other.sources, picks)

    @property
    def count(self) -> int:
        return self.ends()[0].num_edges


@dataclass(frozen=True, eq=False)
class Contents:
    """All that a prepared graph holds. A homogeneous one's node type and edge type are None."""

    name: str
    nodes: dict[str | None, Nodes]
    edges: dict[EdgeType | None, Edges]
    values: dict[str, Value]
    id_dtype: torch.dtype  # of a batch's ids
    splits: dict[str, Tensor]
    num_classes: int
    target_type: str | None
    class_names: list[Id] | None = None


def widths(num_nodes: list[int], num_edges: list[int]) -> tuple[torch.dtype, torch.dtype]:
    """The types of node ids and of offsets."""
    shape = Shape(tuple(num_nodes), (), tuple(num_edges), ())
    return shape.id_dtype, shape.offset_dtype
