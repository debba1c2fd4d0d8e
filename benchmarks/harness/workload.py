"""A sampling job, stated once for all contenders."""

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader

_SMALL_BATCH, _SMALL_BATCHES = 256, 64


@dataclass(frozen=True, eq=False)
class Workload:
    """A graph, its seeds and the sampling arguments.

    Seeds are shuffled and a short last batch is dropped, so every batch is the same work.
    """

    name: str
    data: Any
    fanouts: list[int]
    seeds: Tensor  # nodes, or links of shape [2, count]
    largest_batch: int
    seed_type: str | None = None
    sampling: dict[str, Any] = field(default_factory=dict)  # arguments that PyG's sampler takes
    inputs: dict[str, Any] = field(default_factory=dict)  # arguments that only PyG's loader takes

    @property
    def links(self) -> bool:
        return self.seeds.dim() == 2

    @property
    def batch_size(self) -> int:
        return min(self.largest_batch, self.seeds.size(-1))

    @property
    def epoch(self) -> int:
        """Return the number of batches in an epoch."""
        return self.seeds.size(-1) // self.batch_size

    def seed_store(self, graph: Any) -> Any:
        """Return the storage of the seeds' node type, in the data or in a batch."""
        return graph[self.seed_type] if self.seed_type else graph

    def arguments(self) -> dict[str, Any]:
        """Return the arguments that PyG's loaders and gpusample's both take."""
        seeds = (self.seed_type, self.seeds) if self.seed_type else self.seeds
        key = "edge_label_index" if self.links else "input_nodes"
        common = {"data": self.data, "num_neighbors": self.fanouts, key: seeds}
        return common | self.sampling | self.inputs

    def loader(self, device: torch.device, **options: Any) -> Any:
        """Return a gpusample loader for this workload."""
        kind = GPULinkNeighborLoader if self.links else GPUNeighborLoader
        order = {"batch_size": self.batch_size, "shuffle": True, "drop_last": True}
        return kind(**self.arguments(), **order, device=device, progress=False, **options)

    def bare(self) -> "Workload":
        """Return this workload with only its edges, and no attributes to gather."""
        data = Data(edge_index=self.data.edge_index, num_nodes=self.data.num_nodes)
        return dataclasses.replace(self, data=data)

    def in_small_batches(self) -> "Workload":
        """Return a short epoch of small batches, since full ones would use up a budget."""
        seeds = self.seeds[: _SMALL_BATCH * _SMALL_BATCHES]
        return dataclasses.replace(self, seeds=seeds, largest_batch=_SMALL_BATCH)

    @functools.cached_property
    def degrees(self) -> list[Tensor]:
        """Return the in-degrees for each of the data's edge types."""
        return [
            torch.bincount(store.edge_index[1], minlength=store.size(1))
            for store in self.data.edge_stores
        ]

    def __str__(self) -> str:
        return (
            f"{self.name}: {self.data.num_nodes:,} nodes, {self.data.num_edges:,} edges, "
            f"fanouts {self.fanouts}, batch size {self.batch_size:,}, {self.epoch:,} to an epoch"
        )
