"""The loaders for node-level and link-level tasks."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeAlias

import torch
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader
from torch_geometric.sampler import EdgeSamplerInput, NegativeSampling, NodeSamplerInput
from torch_geometric.sampler.base import SubgraphType

from gpusample.backends.select import Device
from gpusample.engine.config import SamplerConfig
from gpusample.loader.base import Loader, LoaderPipeline, split_arguments
from gpusample.loader.sampler import GPUNeighborSampler, options_of
from gpusample.pyg.config import (
    Arguments,
    Array,
    Graph,
    Links,
    Nodes,
    NumNeighborsLike,
    Times,
    Transform,
)
from gpusample.pyg.graph import Structure
from gpusample.pyg.links import read_link_inputs, read_negative_sampling
from gpusample.pyg.nodes import LoaderInputs, NamedArgument, read_nodes

_Negatives: TypeAlias = NegativeSampling | str | tuple[object, ...] | Mapping[str, object]


class _NeighborPipeline(LoaderPipeline):
    editable: ClassVar[tuple[str, ...]] = (*LoaderPipeline.editable, "input_id")

    def implied_by(self, name: str, value: Any) -> dict[str, Any]:
        if name == "neighbor_sampler" and value is not None:
            return options_of(value) | {name: None}
        return super().implied_by(name, value)


class _NodePipeline(_NeighborPipeline):
    def read_inputs(
        self, given: Arguments, structure: Structure, config: SamplerConfig
    ) -> LoaderInputs:
        names = "input_nodes", "input_time", "input_id"
        nodes, times, input_ids = (NamedArgument(name, given[name]) for name in names)
        return read_nodes(nodes, times, input_ids, structure, config)


class _LinkPipeline(_NeighborPipeline):
    editable = (*_NeighborPipeline.editable, "edge_label", "neg_sampling")

    def __init__(self, arguments: dict[str, Any], names: Collection[str]) -> None:
        ratio = arguments["neg_sampling_ratio"]
        arguments["neg_sampling"] = read_negative_sampling(arguments["neg_sampling"], ratio)
        super().__init__(arguments, names)

    def implied_by(self, name: str, value: Any) -> dict[str, Any]:
        if name == "neg_sampling":
            return {name: read_negative_sampling(value, None), "neg_sampling_ratio": None}
        if name == "neg_sampling_ratio" and (value or self.arguments[name]):
            return {name: value, "neg_sampling": read_negative_sampling(None, value)}
        return super().implied_by(name, value)

    def read_inputs(
        self, given: Arguments, structure: Structure, config: SamplerConfig
    ) -> LoaderInputs:
        negatives = read_negative_sampling(given["neg_sampling"], None)
        if given["true_negatives"] and negatives is None:
            raise ValueError("true_negatives needs neg_sampling, which is not set")
        is_binary = negatives is not None and negatives.is_binary()
        if not (is_binary and given["neg_sampling"].amount == given["neg_sampling_ratio"]):
            given["neg_sampling_ratio"] = None  # it would win in a loader made from this one
        return read_link_inputs(given, structure, config)


class GPUNeighborLoader(Loader, NeighborLoader):
    """PyG's `NeighborLoader`, with sampling and gathering on the device and no workers.

    A batch lists its seeds first, then each hop's new nodes in order of first appearance. Its
    edges come by hop, then by target. All its tensors are on `loader.device`.

        loader = GPUNeighborLoader(data, [15, 10, 5], input_nodes=train_idx, batch_size=1024)
        for batch in loader:
            out = model(batch.x, batch.edge_index)[: batch.batch_size]

    A batch is a `Data` or a `HeteroData` with its own rows of the graph's attributes, and:

        n_id: The graph's id of each node.
        edge_index: The sampled edges, as positions in `n_id`.
        e_id: The column of the graph's `edge_index` that each edge comes from.
        num_sampled_nodes, num_sampled_edges: The counts for each hop, for `trim_to_layer`.
        batch: With `disjoint` or `time_attr`, the input that each node belongs to.
        batch_size: The number of seeds.
        input_id: The seeds' positions in `input_nodes`, or their ids if that is a mask.
        seed_time: The seeds' times, if `input_time` is given.

    Args:
        data: The graph: a `Data`, a `HeteroData`, a `(FeatureStore, GraphStore)` pair, or the
            result of `gpusample.load`.
        num_neighbors: How many neighbors each node gets in each hop, as in `[15, 10]`. -1 takes
            all. With types, this may be a dict of such lists by edge type.
        input_nodes: The seeds, as ids or a mask. None takes all nodes. With types, give a node
            type, `(type, nodes)`, or a dict of nodes by type.
        input_time: With `time_attr`, one time for all seeds or one for each. None takes the nodes'
            own times.
        replace: Sample with replacement.
        subgraph_type: "directional" keeps the sampled edges, "bidirectional" adds their reverses,
            and "induced" takes all edges between the sampled nodes.
        disjoint: Give each seed a subgraph of its own. `time_attr` implies it.
        temporal_strategy: "uniform" samples from all edges that are old enough, and "last" takes
            the newest of them.
        time_attr: The name of the nodes' or the edges' times, which are integers or floats. A seed
            samples nothing that is later than its own time.
        weight_attr: The name of the edges' weights, in proportion to which they are sampled.
        transform: A function that each finished batch goes through.
        transform_sampler_output: A function that gets and returns a batch's ids, as PyG's
            `SamplerOutput`, before any attribute is gathered.
        is_sorted: Ignored, since the edges are indexed either way.
        filter_per_worker: Whether `collate_fn` applies `transform`, for a loader around this one.
        neighbor_sampler: A `GPUNeighborSampler`, whose options replace those given here.
        directed: Deprecated. False means `subgraph_type="induced"`.
        batch_size: The number of inputs in a batch.
        shuffle: Put the inputs in a new random order for each epoch.
        sampler: An iterable of positions in the list of inputs, which sets their order.
        batch_sampler: An iterable of lists of positions, each of which makes one batch.
        drop_last: Leave out a last batch that is smaller than `batch_size`.
        generator: The generator that shuffles, and that seeds each epoch if `seed` is None.
        device: Where sampling runs and batches land. None is the GPU that `data` is on, else the
            current GPU, else the CPU. "auto" is the GPU with most free memory.
        seed: Makes each batch a function of the seed, the epoch and the batch's number. With None,
            each epoch draws from `generator`, or else from torch's generator.
        prefetch: How many batches are made ahead. 0 turns that off, and None chooses.
        edge_ids: False leaves out `e_id`, which halves the graph's memory unless an edge attribute
            needs the ids.
        progress: Show a bar during set-up. None shows it on a terminal, after a second of work.
        memory_budget: The most device memory to use, in bytes or like "8GiB".
        pad: True, or a dict of sizes by hop, gives every batch the same shapes.
        shard: True splits the inputs over the ranks of `torch.distributed`. `(rank, world_size)`
            does so without a process group.
        time_window: With `time_attr`, sample only what is at most this much older than the seed.
        strict_time: True samples only what is earlier than the seed's time, and False that time
            too, as PyG does. None is True for links that are edges at their own times, else False.
        defer: The names of node attributes that are gathered only if something reads them. `trim`
            can read them straight from the graph.
        host_ids: True puts `n_id`, `e_id` and `input_id` on the host, as PyG does, or name some of
            them. `input_id` costs no wait for the GPU, and the others cost one for each batch.
        strategy: "labor" makes a hop's nodes agree on their neighbors. Each one's sample is as
            uniform and as large, and a batch has far fewer nodes, but all their edges are read.
        input_id: What a batch's `input_id` calls each input, in place of its position.
        custom_cls: The class of the batches, if `data` is a pair of stores.
        **kwargs: The options of torch's workers, such as `num_workers`, which have no effect.
    """

    _pipeline_type = _NodePipeline

    def __init__(
        self,
        data: Graph,
        num_neighbors: NumNeighborsLike,
        input_nodes: Nodes | None = None,
        input_time: Times | None = None,
        replace: bool = False,
        subgraph_type: SubgraphType | str = "directional",
        disjoint: bool = False,
        temporal_strategy: Literal["uniform", "last"] = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Transform | None = None,
        transform_sampler_output: Transform | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: GPUNeighborSampler | None = None,
        directed: bool = True,
        *,
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Sequence[int]] | None = None,
        drop_last: bool = False,
        generator: torch.Generator | None = None,
        device: Device = None,
        seed: int | None = None,
        prefetch: int | None = None,
        edge_ids: bool = True,
        progress: bool | None = None,
        memory_budget: int | str | None = None,
        pad: bool | Mapping[str, object] = False,
        shard: bool | tuple[int, int] = False,
        time_window: float | None = None,
        strict_time: bool | None = None,
        defer: str | Collection[str] | None = None,
        host_ids: bool | str | Collection[str] = False,
        strategy: Literal["uniform", "labor"] = "uniform",
        input_id: Array | Mapping[str, Array] | None = None,
        custom_cls: type | None = None,
        **kwargs: object,
    ) -> None:
        self._open(*split_arguments(locals()))

    _constructor = __init__

    @property
    def node_sampler(self) -> GPUNeighborSampler:
        """The loader's sampler, which shares its options and its engine."""
        return GPUNeighborSampler._of(self, self._pipeline)

    @property
    def input_data(self) -> NodeSamplerInput:
        """A copy of the seeds, in the form that PyG's loader has."""
        return self._pipeline.show_inputs()


class GPULinkNeighborLoader(Loader, LinkNeighborLoader):
    """PyG's `LinkNeighborLoader`, with sampling, negatives and gathering on the device.

    A batch starts from the sorted distinct ends of its links and negatives, or with `disjoint`
    from each end on its own. All its tensors are on `loader.device`.

        loader = GPULinkNeighborLoader(data, [10, 5], neg_sampling="binary", batch_size=512)
        for batch in loader:
            h = model(batch.x, batch.edge_index)
            scores = (h[batch.edge_label_index[0]] * h[batch.edge_label_index[1]]).sum(-1)

    A batch is a `Data` or a `HeteroData` with its own rows of the graph's attributes, and:

        n_id: The graph's id of each node.
        edge_index: The sampled edges, as positions in `n_id`.
        e_id: The column of the graph's `edge_index` that each edge comes from.
        num_sampled_nodes, num_sampled_edges: The counts for each hop, for `trim_to_layer`.
        batch: With `disjoint` or `time_attr`, the input that each node belongs to.
        input_id: The links' positions in `edge_label_index`.
        edge_label_index: The links and then any binary negatives, as positions in `n_id`.
        edge_label, edge_label_time: Their labels and times. A negative's label is 0.
        src_index, dst_pos_index, dst_neg_index: With triplet negatives, these replace those three.

    Args:
        data: The graph: a `Data`, a `HeteroData`, a `(FeatureStore, GraphStore)` pair, or the
            result of `gpusample.load`.
        num_neighbors: How many neighbors each node gets in each hop, as in `[15, 10]`. -1 takes
            all. With types, this may be a dict of such lists by edge type.
        edge_label_index: The links, of shape `[2, count]`. None takes all edges. With types, give
            an edge type or `(edge type, links)`.
        edge_label: A label for each link. With binary negatives, labels from 0 are raised by 1.
        edge_label_time: With `time_attr`, the time of each link.
        neg_sampling: "binary" adds random pairs, and "triplet" adds random targets for each link's
            source. PyG's `NegativeSampling`, or its arguments, also sets the amount and weights.
        neg_sampling_ratio: Deprecated. It is the amount of binary negatives.
        replace: Sample with replacement.
        subgraph_type: "directional" keeps the sampled edges, "bidirectional" adds their reverses,
            and "induced" takes all edges between the sampled nodes.
        disjoint: Give each seed a subgraph of its own. `time_attr` implies it.
        temporal_strategy: "uniform" samples from all edges that are old enough, and "last" takes
            the newest of them.
        time_attr: The name of the nodes' or the edges' times, which are integers or floats. A seed
            samples nothing that is later than its own time.
        weight_attr: The name of the edges' weights, in proportion to which they are sampled.
        transform: A function that each finished batch goes through.
        transform_sampler_output: A function that gets and returns a batch's ids, as PyG's
            `SamplerOutput`, before any attribute is gathered.
        is_sorted: Ignored, since the edges are indexed either way.
        filter_per_worker: Whether `collate_fn` applies `transform`, for a loader around this one.
        neighbor_sampler: A `GPUNeighborSampler`, whose options replace those given here.
        directed: Deprecated. False means `subgraph_type="induced"`.
        batch_size: The number of inputs in a batch.
        shuffle: Put the inputs in a new random order for each epoch.
        sampler: An iterable of positions in the list of inputs, which sets their order.
        batch_sampler: An iterable of lists of positions, each of which makes one batch.
        drop_last: Leave out a last batch that is smaller than `batch_size`.
        generator: The generator that shuffles, and that seeds each epoch if `seed` is None.
        device: Where sampling runs and batches land. None is the GPU that `data` is on, else the
            current GPU, else the CPU. "auto" is the GPU with most free memory.
        seed: Makes each batch a function of the seed, the epoch and the batch's number. With None,
            each epoch draws from `generator`, or else from torch's generator.
        prefetch: How many batches are made ahead. 0 turns that off, and None chooses.
        edge_ids: False leaves out `e_id`, which halves the graph's memory unless an edge attribute
            needs the ids.
        progress: Show a bar during set-up. None shows it on a terminal, after a second of work.
        memory_budget: The most device memory to use, in bytes or like "8GiB".
        pad: True, or a dict of sizes by hop, gives every batch the same shapes.
        shard: True splits the inputs over the ranks of `torch.distributed`. `(rank, world_size)`
            does so without a process group.
        time_window: With `time_attr`, sample only what is at most this much older than the seed.
        strict_time: True samples only what is earlier than the seed's time, and False that time
            too, as PyG does. None is True for links that are edges at their own times, else False.
        defer: The names of node attributes that are gathered only if something reads them. `trim`
            can read them straight from the graph.
        exclude_edges: "target" drops a batch's positive links from its message edges, and
            "target_and_reverse" drops their reverses too. With time, each link's subgraph lacks
            only that link.
        host_ids: True puts `n_id`, `e_id` and `input_id` on the host, as PyG does, or name some of
            them. `input_id` costs no wait for the GPU, and the others cost one for each batch.
        strategy: "labor" makes a hop's nodes agree on their neighbors. Each one's sample is as
            uniform and as large, and a batch has far fewer nodes, but all their edges are read.
        true_negatives: Draw a negative again while it is an edge or one of the links.
        input_id: What a batch's `input_id` calls each input, in place of its position.
        custom_cls: The class of the batches, if `data` is a pair of stores.
        **kwargs: The options of torch's workers, such as `num_workers`, which have no effect.
    """

    _pipeline_type = _LinkPipeline

    def __init__(
        self,
        data: Graph,
        num_neighbors: NumNeighborsLike,
        edge_label_index: Links | None = None,
        edge_label: Array | None = None,
        edge_label_time: Times | None = None,
        replace: bool = False,
        subgraph_type: SubgraphType | str = "directional",
        disjoint: bool = False,
        temporal_strategy: Literal["uniform", "last"] = "uniform",
        neg_sampling: _Negatives | None = None,
        neg_sampling_ratio: float | None = None,
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Transform | None = None,
        transform_sampler_output: Transform | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: GPUNeighborSampler | None = None,
        directed: bool = True,
        *,
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Sequence[int]] | None = None,
        drop_last: bool = False,
        generator: torch.Generator | None = None,
        device: Device = None,
        seed: int | None = None,
        prefetch: int | None = None,
        edge_ids: bool = True,
        progress: bool | None = None,
        memory_budget: int | str | None = None,
        pad: bool | Mapping[str, object] = False,
        shard: bool | tuple[int, int] = False,
        time_window: float | None = None,
        strict_time: bool | None = None,
        defer: str | Collection[str] | None = None,
        exclude_edges: Literal["target", "target_and_reverse"] | None = None,
        host_ids: bool | str | Collection[str] = False,
        strategy: Literal["uniform", "labor"] = "uniform",
        true_negatives: bool = False,
        input_id: Array | Mapping[str, Array] | None = None,
        custom_cls: type | None = None,
        **kwargs: object,
    ) -> None:
        self._open(*split_arguments(locals()))

    _constructor = __init__

    @property
    def link_sampler(self) -> GPUNeighborSampler:
        """The loader's sampler, which shares its options and its engine."""
        return GPUNeighborSampler._of(self, self._pipeline)

    @property
    def input_data(self) -> EdgeSamplerInput:
        """A copy of the links, in the form that PyG's loader has."""
        return self._pipeline.show_inputs()
