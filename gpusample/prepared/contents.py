"""A graph on its way to disk. Its tensors are the source's own, or scratch files."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusample.core import tuning
from gpusample.core.edge_types import EdgeType
from gpusample.core.graph import Shape
from gpusample.graph.csr import End, check_ids
from gpusample.prepared import npy

SPLITS = ("train_idx", "val_idx", "test_idx")
OwnerType = str | EdgeType | None  # a node or edge type; None in a homogeneous graph


class Value(NamedTuple):
    """An attribute: a tensor, or something that JSON can hold."""

    content: Any
    sliced: bool = False  # whether it has an entry for each node or edge, along its first axis
    axis: int = 0  # where that axis belongs


@dataclass(frozen=True, eq=False)
class Chain:
    """One end of the edges of several lists in a row: of each, all or those picked."""

    parts: tuple[tuple[End, Tensor | None], ...]

    @property
    def num_nodes(self) -> int:
        return self.parts[0][0].num_nodes

    @property
    def num_edges(self) -> int:
        return sum(len(end.ids if picks is None else picks) for end, picks in self.parts)

    def chunks(self, device: torch.device) -> Iterator[tuple[int, Tensor]]:
        first = 0
        for end, picks in self.parts:
            for block in npy.blocks(end.ids, picks, tuning.CHUNK_EDGES):
                chunk = block.to(device).long().contiguous()
                check_ids(chunk, end.num_nodes, end.label, end.node_type)
                yield first, chunk
                first += len(chunk)


@dataclass(frozen=True, eq=False)
class Nodes:
    """The nodes of one type, with their attributes."""

    count: int
    values: dict[str, Value]


@dataclass(frozen=True, eq=False)
class Edges:
    """The edges of one type, with their attributes."""

    sources: End
    targets: End
    values: dict[str, Value]
    mirrored: Tensor | None = None  # the edges whose reverses follow the list

    def ends(self) -> tuple[Chain, Chain]:
        """The sources and the targets, with the reverses after the list."""
        sides = itertools.permutations((self.sources, self.targets))
        count = 1 if self.mirrored is None else 2
        sources, targets = (Chain(((a, None), (b, self.mirrored))[:count]) for a, b in sides)
        return sources, targets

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


def widths(num_nodes: list[int], num_edges: list[int]) -> tuple[torch.dtype, torch.dtype]:
    """The types of node ids and of offsets."""
    shape = Shape(tuple(num_nodes), (), tuple(num_edges), ())
    return shape.id_dtype, shape.offset_dtype
