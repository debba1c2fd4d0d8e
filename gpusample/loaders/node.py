"""The loader for node-level tasks."""

from collections.abc import Callable, Collection
from typing import Any

from torch_geometric.loader import NeighborLoader
from torch_geometric.sampler import NodeSamplerInput
from torch_geometric.sampler.base import SubgraphType

from gpusample.adapter.arguments import NodeArguments, keeping
from gpusample.adapter.inputs import Inputs, read_node_inputs
from gpusample.adapter.options import Options
from gpusample.adapter.structure import Structure
from gpusample.backends.select import Device
from gpusample.loaders.base import Loader
from gpusample.loaders.sampler import SamplerView
from gpusample.sampler import GPUNeighborSampler


class GPUNeighborLoader(Loader, NodeArguments, NeighborLoader):
    """PyG's `NeighborLoader`, with sampling and gathering on the device and no workers.

    A batch lists its seeds first, then each hop's new nodes in order of first appearance. Its
    edges come by hop, then by target. All its tensors are on `loader.device`.

        loader = GPUNeighborLoader(data, [15, 10, 5], input_nodes=train_idx, batch_size=1024)
        for batch in loader:
            out = model(batch.x, batch.edge_index)[: batch.batch_size]

    It takes PyG's arguments in PyG's order. Those about workers do nothing. Its own are:

    Args:
        device: Where sampling runs and batches land. None is the GPU that `data` is on, else the
            current GPU, else the CPU; "auto" is the GPU with most free memory.
        seed: Makes each batch a function of the seed, the epoch and its number. With None, each
            epoch draws from `generator` or torch's generator.
        prefetch: How many batches are made ahead; 0 is off, and None chooses.
        edge_ids: False leaves out `e_id`, and halves the graph's memory if no edge attribute
            needs them.
        progress: A bar for the set-up. None shows it on a terminal if that takes over a second.
        memory_budget: The device memory that the loader may use, in bytes or like "8GiB".
        pad: True, or explicit capacities, gives every batch the same shapes.
        shard: True splits the inputs over the ranks of `torch.distributed`, and
            `(rank, world_size)` does so without a process group.
        time_window: With `time_attr`, only edges at most this much older than the seed.
        strict_time: True samples only what is earlier than the seed's time, and False that time
            too, as PyG does. None is False, except for links that are edges at their own times.
        defer: Node attributes that are gathered only if something reads them. `trim` can read
            them in place.
        host_ids: True puts `n_id`, `e_id` and `input_id` on the host, as PyG does; or name some of
            them. `input_id` costs no wait for the GPU, and the others one a batch.
        strategy: "labor" makes a hop's nodes agree on their neighbors. Each one's sample is as
            uniform and as large, and a batch has far fewer nodes, but all their edges are read.
    """

    @keeping(NodeArguments)
    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        input_nodes: Any = None,
        input_time: Any = None,
        replace: bool = False,
        subgraph_type: SubgraphType | str = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: Callable[[Any], Any] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: GPUNeighborSampler | None = None,
        directed: bool = True,
        *,
        device: Device = None,
        seed: int | None = None,
        prefetch: int | None = None,
        edge_ids: bool = True,
        progress: bool | None = None,
        memory_budget: int | str | None = None,
        pad: bool | dict[str, Any] = False,
        shard: bool | tuple[int, int] = False,
        time_window: float | None = None,
        strict_time: bool | None = None,
        defer: str | Collection[str] | None = None,
        host_ids: bool | str | Collection[str] = False,
        strategy: str = "uniform",
        input_id: Any = None,
        custom_cls: type | None = None,
        **kwargs: Any,
    ) -> None:
        self._start(device, kwargs)

    def _read_inputs(self, structure: Structure, options: Options) -> Inputs:
        return read_node_inputs(self, structure, options)

    @property
    def node_sampler(self) -> SamplerView:
        return SamplerView.of(self)

    @property
    def input_data(self) -> NodeSamplerInput:
        return self._shown.inputs(self._settings.inputs.for_pyg)
