"""The loader for link-level tasks."""

from collections.abc import Callable, Collection
from typing import Any

from torch_geometric.loader import LinkNeighborLoader
from torch_geometric.sampler import EdgeSamplerInput
from torch_geometric.sampler.base import SubgraphType

from gpusample.adapter.arguments import LinkArguments, keeping
from gpusample.adapter.inputs import Inputs
from gpusample.adapter.links import read_link_inputs, read_negative_sampling
from gpusample.adapter.options import Options
from gpusample.adapter.structure import Structure
from gpusample.backends.select import Device
from gpusample.loaders.base import Loader
from gpusample.loaders.configurable import as_it_stands
from gpusample.loaders.sampler import SamplerView
from gpusample.sampler import GPUNeighborSampler


class GPULinkNeighborLoader(Loader, LinkArguments, LinkNeighborLoader):
    """PyG's `LinkNeighborLoader`, with sampling, negatives and gathering on the device.

    A batch starts from the sorted distinct ends of its links and negatives, or with `disjoint`
    from each end on its own. `edge_label_index` lists the positives first, in local ids.

        loader = GPULinkNeighborLoader(data, [10, 5], neg_sampling="binary", batch_size=512)
        for batch in loader:
            h = model(batch.x, batch.edge_index)
            scores = (h[batch.edge_label_index[0]] * h[batch.edge_label_index[1]]).sum(-1)

    It takes PyG's arguments in PyG's order, those of `GPUNeighborLoader`, and:

    Args:
        exclude_edges: "target" drops a batch's positive links from its message edges, and
            "target_and_reverse" their reverses too, also in the reverse edge type. With time, each
            link's subgraph lacks only that link.
        true_negatives: Draws a negative again while it is an edge or one of the links.
    """

    @keeping(LinkArguments)
    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        edge_label_index: Any = None,
        edge_label: Any = None,
        edge_label_time: Any = None,
        replace: bool = False,
        subgraph_type: SubgraphType | str = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        neg_sampling: Any = None,
        neg_sampling_ratio: float | None = None,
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
        exclude_edges: str | None = None,
        host_ids: bool | str | Collection[str] = False,
        strategy: str = "uniform",
        true_negatives: bool = False,
        input_id: Any = None,
        custom_cls: type | None = None,
        **kwargs: Any,
    ) -> None:
        self.neg_sampling = read_negative_sampling(neg_sampling, neg_sampling_ratio)
        self._start(device, kwargs)

    def _read_inputs(self, structure: Structure, options: Options) -> Inputs:
        negatives, ratio = read_negative_sampling(self.neg_sampling, None), self.neg_sampling_ratio
        if negatives is None or not (negatives.is_binary() and negatives.amount == ratio):
            ratio = None  # it would win in a loader made from this one
        if self.true_negatives and negatives is None:
            raise ValueError("true_negatives needs neg_sampling, which is not set")
        self._note_down(neg_sampling=negatives, neg_sampling_ratio=ratio)
        return read_link_inputs(self, structure, options)

    def _implied(self, name: str, value: Any) -> dict[str, Any]:
        if name == "neg_sampling":
            return {name: read_negative_sampling(value, None), "neg_sampling_ratio": None}
        if name == "neg_sampling_ratio" and (value or self.neg_sampling_ratio):
            return {"neg_sampling": read_negative_sampling(None, value)}
        return super()._implied(name, value)

    def _editable(self) -> list[object]:
        fields = vars(self.neg_sampling).values() if self.neg_sampling else ()
        return [*super()._editable(), *map(as_it_stands, (self.edge_label, *fields))]

    @property
    def link_sampler(self) -> SamplerView:
        return SamplerView.of(self)

    @property
    def input_data(self) -> EdgeSamplerInput:
        return self._shown.inputs(self._settings.inputs.for_pyg)
