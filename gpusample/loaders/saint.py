"""The loader of GraphSAINT's subgraphs."""

import dataclasses
import os
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from gpusample.adapter.arguments import Arguments, WalkArguments, keeping
from gpusample.adapter.indexed import IndexedGraph
from gpusample.adapter.inputs import Inputs
from gpusample.adapter.levels import Levels
from gpusample.adapter.options import Options
from gpusample.adapter.saint import NormedSource, read_walk_inputs
from gpusample.adapter.source import Source
from gpusample.adapter.structure import GraphData, Structure
from gpusample.adapter.walk_index import check_one_type, read_outgoing
from gpusample.backends.select import Device
from gpusample.engine.request import Sampling
from gpusample.engine.schedule import Schedule
from gpusample.loaders.base import Loader


class GPUGraphSAINTLoader(Loader, WalkArguments):
    """PyG's `GraphSAINTRandomWalkSampler`, on the device, with no workers and no torch-sparse.

    A batch is the subgraph on the nodes of `batch_size` walks from uniformly drawn roots. Its nodes
    come in order of id, and its edges by source and then target. It also has `n_id` and `e_id`.

        loader = GPUGraphSAINTLoader(data, 6000, walk_length=2, num_steps=5, sample_coverage=100)
        for batch in loader:
            losses = F.cross_entropy(model(batch.x, batch.edge_index), batch.y, reduction="none")
            loss = (losses * batch.node_norm)[batch.train_mask].sum()

    Args:
        data: A `Data`, or a prepared graph of one.
        batch_size: The walks of a batch.
        walk_length: The steps of a walk.
        num_steps: The batches of an epoch, which `shard` divides among the ranks.
        sample_coverage: If positive, batches have `node_norm` and `edge_norm`, estimated from
            subgraphs that together have this many times the graph's nodes.
        save_dir: A folder that keeps the norms for later runs with the same graph and arguments.
        log: Show a bar while the norms are estimated.
        weight_attr: The name of the edges' weights, by which walks then choose.

    The other arguments are those of `GPUNeighborLoader`. Those about workers do nothing.
    """

    _source_type = NormedSource

    @keeping(WalkArguments)
    def __init__(
        self,
        data: Any,
        batch_size: int,
        walk_length: int,
        num_steps: int = 1,
        sample_coverage: int = 0,
        save_dir: str | os.PathLike[str] | None = None,
        log: bool = True,
        *,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        device: Device = None,
        seed: int | None = None,
        prefetch: int | None = None,
        edge_ids: bool = True,
        progress: bool | None = None,
        memory_budget: int | str | None = None,
        pad: bool | dict[str, Any] = False,
        shard: bool | tuple[int, int] = False,
        defer: str | Collection[str] | None = None,
        host_ids: bool | str | Collection[str] = False,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("batch_sampler") is not None:
            raise TypeError(
                "GPUGraphSAINTLoader takes no batch_sampler, since it draws its own roots: set "
                "batch_size and num_steps"
            )
        self._start(device, kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Arguments.__annotations__ and name not in (*self._arguments, "_arguments"):
            raise AttributeError(f"GPUGraphSAINTLoader has no argument {name!r}")
        super().__setattr__(name, value)

    def _read_data(
        self, old: Source | None, assigned: Collection[str]
    ) -> tuple[GraphData | IndexedGraph, Levels]:
        check_one_type(self.data, type(self).__name__)
        return super()._read_data(old, assigned)

    def _read_options(self, data: GraphData, structure: Structure) -> Options:
        """Walks and the induced step read the same rows, which are by source."""
        edges = read_outgoing(data, structure, self.weight_attr)
        return Options(Sampling(subgraph_type="induced"), (edges,), {}, None)

    def _read_inputs(self, structure: Structure, options: Options) -> Inputs:
        return read_walk_inputs(self, structure)

    def _read_schedule(self, count: int, assigned: Collection[str]) -> Schedule:
        """An input is a step, so torch's batches have one. Lightning must still find the walks."""
        roots = self.batch_size
        try:
            return dataclasses.replace(super()._read_schedule(count, assigned), batch_size=1)
        finally:
            self._note_down(batch_size=roots)

    @property
    def node_norm(self) -> Tensor:
        """By node of the graph, on the host."""
        return self._norm("node_norm")

    @property
    def edge_norm(self) -> Tensor:
        """By edge of the graph, on the host."""
        return self._norm("edge_norm")

    def _norm(self, key: str) -> Tensor:
        self._refresh()
        assert isinstance(self._source, NormedSource)
        if self._source.norms is None:
            raise AttributeError(f"the loader has no {key}, since sample_coverage is 0")
        return self._source.norms[key]
