"""The loader of GraphSAINT's subgraphs."""

import dataclasses
import inspect
import os
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

from gpusample.adapter.indexed import IndexedGraph
from gpusample.adapter.inputs import Inputs
from gpusample.adapter.options import Arguments
from gpusample.adapter.saint import NORMS, WalkInputs, find_norms, read_walk_inputs
from gpusample.adapter.structure import GraphData, Structure
from gpusample.adapter.types import Transform
from gpusample.adapter.walk_index import check_one_type, read_outgoing
from gpusample.backends.select import Device
from gpusample.engine.request import SamplerConfig
from gpusample.features.attributes import Attribute
from gpusample.loader.base import Loader, LoaderPipeline
from gpusample.loader.neighbor import GPUNeighborLoader
from gpusample.loader.pipeline import Snapshot

# Assigning one of these would otherwise be ignored, or be read as the neighbor loader's.
_NEIGHBOR_OPTIONS = inspect.signature(GPUNeighborLoader).parameters.keys() - {
    *("sampler", "batch_sampler", "shuffle", "drop_last", "generator", "kwargs")
}


class _WalkPipeline(LoaderPipeline):
    """A pipeline whose inputs are the steps of an epoch, and whose batches may have norms."""

    def __init__(self, arguments: dict[str, Any], names: Collection[str]) -> None:
        self._norms: tuple[Inputs, dict[str, Tensor]] | None = None
        self._counted_graph: object = None  # keeps the CSR until the new engine has found it
        super().__init__(arguments, names)

    def update(
        self, changes: Mapping[str, Any] | None = None, refresh: bool = False, nodes: object = None
    ) -> Snapshot:
        if refresh or "data" in self.assigned:
            check_one_type(self.arguments["data"], "GPUGraphSAINTLoader")
        try:
            return super().update(changes, refresh, nodes)
        finally:
            self._counted_graph = None

    def read_config(self, given: Arguments, data: GraphData, structure: Structure) -> SamplerConfig:
        """Walks and the induced step read the same rows, which are by source."""
        options = given | {"subgraph_type": "induced", "weight_attr": None}
        edges = read_outgoing(data, structure, given["weight_attr"])
        config = super().read_config(options, data, structure)
        return dataclasses.replace(config, edges=(edges,), edges_reversed=True)

    def read_inputs(self, given: Arguments, structure: Structure, config: SamplerConfig) -> Inputs:
        return read_walk_inputs(given, structure)

    def add_attributes(
        self, config: SamplerConfig, inputs: Inputs, data: GraphData
    ) -> SamplerConfig:
        assert isinstance(inputs, WalkInputs)
        if not inputs.coverage:
            return config
        for key in NORMS:
            if key in data:
                raise ValueError(f"data has a {key} already: delete it, or set sample_coverage=0")
        if not self._norms or self._norms[0] is not inputs:
            norms, self._counted_graph = find_norms(config, inputs)
            self._norms = inputs, norms
        pairs = zip(config.attributes, self._norms[1].items(), strict=True)
        parts = tuple(part | {key: Attribute.of(key, value)} for part, (key, value) in pairs)
        return dataclasses.replace(config, attributes=parts)


class GPUGraphSAINTLoader(Loader):
    """PyG's `GraphSAINTRandomWalkSampler`, on the device, with no workers and no torch-sparse.

    A batch is the subgraph on the nodes of `batch_size` walks from uniformly drawn roots. Its nodes
    come in order of id, and its edges by source and then target.

        loader = GPUGraphSAINTLoader(data, 6000, walk_length=2, num_steps=5, sample_coverage=100)
        for batch in loader:
            losses = F.cross_entropy(model(batch.x, batch.edge_index), batch.y, reduction="none")
            loss = (losses * batch.node_norm)[batch.train_mask].sum()

    A batch is a `Data` with its own rows of the graph's attributes, and:

        n_id: The graph's id of each node.
        edge_index: The edges between those nodes, as positions in `n_id`.
        e_id: The column of the graph's `edge_index` that each edge comes from.
        node_norm, edge_norm: With `sample_coverage`, the weights that remove the sampler's bias.

    Args:
        data: A `Data`, or a prepared graph of one.
        batch_size: The number of walks in a batch.
        walk_length: The number of steps in a walk.
        num_steps: The number of batches in an epoch, which `shard` divides among the ranks.
        sample_coverage: If positive, batches have `node_norm` and `edge_norm`, estimated from
            subgraphs that together have this many times the graph's nodes.
        save_dir: A folder that keeps the norms for later runs with the same graph and arguments.
        log: Show a bar while the norms are estimated.
        weight_attr: The name of the edges' weights, by which walks then choose.
        transform: A function that each finished batch goes through.
        generator: The generator that seeds each epoch if `seed` is None.
        device: Where sampling runs and batches land. None is the GPU that `data` is on, else the
            current GPU, else the CPU. "auto" is the GPU with most free memory.
        seed: Makes each batch a function of the seed, the epoch and the batch's number. With None,
            each epoch draws from `generator`, or else from torch's generator.
        prefetch: How many batches are made ahead. 0 turns that off, and None chooses.
        edge_ids: False leaves out `e_id`, which halves the graph's memory unless an edge attribute
            needs the ids.
        progress: Show a bar during set-up. None shows it on a terminal, after a second of work.
        memory_budget: The most device memory to use, in bytes or like "8GiB".
        pad: True, or a dict of sizes, gives every batch the same shapes.
        shard: True splits the batches over the ranks of `torch.distributed`. `(rank, world_size)`
            does so without a process group.
        defer: The names of node attributes that are gathered only if something reads them. `trim`
            can read them straight from the graph.
        host_ids: True puts `n_id` and `e_id` on the host, as PyG does, or name one of them.
        **kwargs: The options of torch's workers, such as `num_workers`, which have no effect.
    """

    _pipeline_type = _WalkPipeline

    def __init__(
        self,
        data: Data | IndexedGraph,
        batch_size: int,
        walk_length: int,
        num_steps: int = 1,
        sample_coverage: int = 0,
        save_dir: str | os.PathLike[str] | None = None,
        log: bool = True,
        *,
        weight_attr: str | None = None,
        transform: Transform | None = None,
        generator: torch.Generator | None = None,
        device: Device = None,
        seed: int | None = None,
        prefetch: int | None = None,
        edge_ids: bool = True,
        progress: bool | None = None,
        memory_budget: int | str | None = None,
        pad: bool | Mapping[str, object] = False,
        shard: bool | tuple[int, int] = False,
        defer: str | Collection[str] | None = None,
        host_ids: bool | str | Collection[str] = False,
        **kwargs: object,
    ) -> None:
        given = locals().items()
        arguments = {k: v for k, v in given if k not in ("self", "generator", "kwargs")}
        if kwargs.get("batch_sampler") is not None:
            raise TypeError(
                "GPUGraphSAINTLoader takes no batch_sampler, since it draws its own roots: set "
                "batch_size and num_steps"
            )
        self._open(arguments, kwargs | {"generator": generator})

    _constructor = __init__

    def __setattr__(self, name: str, value: Any) -> None:
        is_open = hasattr(self, "_pipeline")
        if is_open and name in _NEIGHBOR_OPTIONS and name not in self._pipeline.names:
            raise AttributeError(f"GPUGraphSAINTLoader has no argument {name!r}")
        super().__setattr__(name, value)

    @property
    def node_norm(self) -> Tensor:
        """The norm of each node of the graph, on the host."""
        return self._norm(0, "node_norm")

    @property
    def edge_norm(self) -> Tensor:
        """The norm of each edge of the graph, on the host."""
        return self._norm(1, "edge_norm")

    def _norm(self, part: int, key: str) -> Tensor:
        attributes = self._pipeline.current().engine.config.attributes[part]
        if not self._pipeline.arguments["sample_coverage"]:
            raise AttributeError(f"the loader has no {key}, since sample_coverage is 0")
        return attributes[key].value
