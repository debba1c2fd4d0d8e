"""The loader of blocks, which replaces PyG's older sampler and calls its subclasses' `sample`."""

import contextvars
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch_geometric.loader import NeighborSampler
from torch_geometric.typing import SparseTensor

from gpusample.backends.select import Device
from gpusample.core.graph import CPU
from gpusample.core.random import derive
from gpusample.core.seeds import BatchList, NodeSeeds, SeedList
from gpusample.engine.config import Fanouts, SamplerConfig
from gpusample.engine.engine import EpochIterator
from gpusample.loader.base import Loader, LoaderPipeline, split_arguments
from gpusample.loader.pipeline import Snapshot
from gpusample.pyg import blocks, sizes
from gpusample.pyg.attributes import AttributeKinds
from gpusample.pyg.config import Arguments, Array, read_host_ids
from gpusample.pyg.graph import GraphData, Structure
from gpusample.pyg.nodes import LoaderInputs, NamedArgument, read_ids
from gpusample.pyg.values import as_tensor, is_integer, own_copy

_LATER_CALLS = 2**63  # where their keys branch off an epoch's, beyond the number of any batch


def _seeds(ids: Tensor) -> NodeSeeds:
    return NodeSeeds(len(ids), (SeedList(0, ids),))


class _BlockPipeline(LoaderPipeline):
    """A pipeline that takes the older sampler's arguments, and samples blocks."""

    editable = ("shard", "host_ids")
    assembler_type = blocks.BlockAssembler
    adj_t: Any = None  # made when it is first asked for

    def read_data(
        self, arguments: Arguments, changed: set[str], refresh: bool
    ) -> tuple[GraphData, AttributeKinds]:
        names = "edge_index", "node_idx", "num_nodes"
        if not refresh and changed.isdisjoint(("data", *names)):
            return self.graph, self.kinds
        data, structure = blocks.read_graph(*(arguments[name] for name in names))
        return data, AttributeKinds(structure)

    def read_config(self, given: Arguments, data: GraphData, structure: Structure) -> SamplerConfig:
        """Check the options. A subclass's own attributes may have the names of other loaders'."""
        edge_ids = bool(given["return_e_id"])
        options = {name: given[name] for name in (*self.names, "_choice")}
        options |= {"subgraph_type": "directional", "weight_attr": None}
        options |= {"edge_ids": edge_ids, "host_ids": False}
        host_ids = read_host_ids(given["host_ids"], edge_ids, ("n_id", "e_id"), "return_e_id")
        config = super().read_config(options, data, structure)
        return dataclasses.replace(config, blocks=True, host_ids=host_ids)

    def read_inputs(
        self, given: Arguments, structure: Structure, config: SamplerConfig
    ) -> LoaderInputs:
        return LoaderInputs(_seeds(_read_node_idx(given, structure.shape.num_nodes[0])), (), ())

    def read_fanouts(self, given: Arguments, structure: Structure) -> Fanouts:
        return tuple((size,) for size in sizes.read_list(given["sizes"], "sizes"))

    def before_change(self, assigned: bool) -> None:
        self.adj_t = None
        super().before_change(assigned)


def _read_node_idx(given: Arguments, num_nodes: int, any_id: bool = False) -> Tensor:
    """Return the entries of `node_idx`. With `any_id`, those of a list need not be nodes."""
    value, edge_index = given["node_idx"], given["edge_index"]
    if value is None:
        is_matrix = blocks.is_sparse_tensor(edge_index)
        value = range(edge_index.sparse_size(0) if is_matrix else num_nodes)
    entries = as_tensor(value, "node_idx")
    if is_integer(entries) and entries.dtype != torch.uint8:  # which may be a mask
        value = entries.reshape(-1)
        if any_id and num_nodes:
            return own_copy(value)
    return read_ids(NamedArgument("node_idx", value), num_nodes, None)[0]


@dataclasses.dataclass(frozen=True, eq=False)
class _Entries(LoaderInputs):
    """The entries of `node_idx`, for a subclass's `sample`. The seeds only size the buffers."""

    entries: Tensor | None = None


class _Call(NamedTuple):
    """A call of a loader's `sample` that is yet to be made."""

    batch: Any
    # In an epoch: its snapshot, and the key and batch number for each call of gpusample's `sample`.
    draws: tuple[Snapshot, Iterator[tuple[int, int]]] | None = None


class _CallIterator(EpochIterator[object]):
    """An epoch that samples nothing itself, and gives a `_Call` for each batch."""

    def _make(self) -> _Call:
        assemble: Any = self._convert
        for batch_list, start in self.epoch.remaining():
            if start < len(batch_list):
                positions = batch_list.positions[slice(*batch_list.bounds[start : start + 2])]
                key, number = batch_list.key, itertools.repeat(self.epoch.batch)
                later = (derive(key, call) for call in itertools.count(_LATER_CALLS))
                keys = zip(itertools.chain([key], later), number, strict=False)
                snapshot = Snapshot(self.engine, assemble, None)
                return _Call(assemble.inputs.entries[positions].tolist(), (snapshot, keys))
        self._end()


class _SubclassPipeline(_BlockPipeline):
    """The pipeline of a loader that overrides `sample`, and so chooses each batch's seeds."""

    iterator_type = _CallIterator

    def read_config(self, given: Arguments, data: GraphData, structure: Structure) -> SamplerConfig:
        return dataclasses.replace(super().read_config(given, data, structure), prefetch=0)

    def read_inputs(
        self, given: Arguments, structure: Structure, config: SamplerConfig
    ) -> LoaderInputs:
        (num_nodes,) = structure.shape.num_nodes
        entries = _read_node_idx(given, num_nodes, any_id=True)
        return _Entries(_seeds(entries % max(num_nodes, 1)), (), (), entries=entries)


# The loader whose `sample` an iterator is calling on this thread, and that call.
_under_way = contextvars.ContextVar[tuple[Loader, _Call] | None]("call", default=None)


class GPUBlockLoader(Loader, NeighborSampler):
    """PyG's older `loader.NeighborSampler`, on the device, with no workers and no torch-sparse.

    Each hop draws neighbors for all nodes that the batch has so far. It is thus a bipartite graph,
    or block, whose targets are the first of its sources.

        loader = GPUBlockLoader(data.edge_index, [15, 10], node_idx=train_idx, batch_size=1024)
        for batch_size, n_id, adjs in loader:
            h = x[n_id]
            for conv, (edge_index, e_id, size) in zip(convs, adjs):
                h = conv((h, h[: size[1]]), edge_index)

    A batch is a tuple, whose tensors are on `loader.device`:

        batch_size: The number of seeds.
        n_id: The graph's id of each node: the seeds, and then each hop's new nodes.
        adjs: The blocks, from the last hop to the first. One hop comes without a list. Each is
            `(edge_index, e_id, size)` and has `to`. Its edges come by target and then by source,
            and `size` counts its sources and its targets.

    A subclass may override `sample`. It is then called for each batch, with a list of entries of
    `node_idx`, and batches are not made ahead.

    Args:
        edge_index: The edges, of shape `[2, count]`, or the transposed adjacency matrix as a
            `SparseTensor`. Each block then has such a matrix in place of its `edge_index`.
        sizes: How many neighbors each node gets in each hop, as in `[15, 10]`. -1 takes all.
        node_idx: The seeds, as ids or a mask. None takes all nodes.
        num_nodes: The number of nodes. None takes it from a matrix or a mask, or else from the
            largest id.
        return_e_id: False leaves out `e_id`, which halves the graph's memory.
        transform: A function of `batch_size`, `n_id` and `adjs`, whose result is the batch.
        batch_size: The number of seeds in a batch.
        shuffle: Put the seeds in a new random order for each epoch.
        sampler: An iterable of positions in the list of seeds, which sets their order.
        batch_sampler: An iterable of lists of positions, each of which makes one batch.
        drop_last: Leave out a last batch that is smaller than `batch_size`.
        generator: The generator that shuffles, and that seeds each epoch if `seed` is None.
        device: Where sampling runs and batches land. None is the GPU that `edge_index` is on, else
            the current GPU, else the CPU. "auto" is the GPU with most free memory.
        seed: Makes each batch a function of the seed, the epoch and the batch's number. With None,
            each epoch draws from `generator`, or else from torch's generator.
        prefetch: How many batches are made ahead. 0 turns that off, and None chooses.
        progress: Show a bar during set-up. None shows it on a terminal, after a second of work.
        memory_budget: The most device memory to use, in bytes or like "8GiB".
        shard: True splits the seeds over the ranks of `torch.distributed`. `(rank, world_size)`
            does so without a process group.
        host_ids: True puts `n_id` and `e_id` on the host, as PyG does, or name one of them. That
            costs one wait for the GPU in each batch.
        **kwargs: The options of torch's workers, such as `num_workers`, which have no effect.
    """

    _pipeline: _BlockPipeline

    def __init__(
        self,
        edge_index: Tensor | SparseTensor,
        sizes: Sequence[int],
        node_idx: Array | None = None,
        num_nodes: int | None = None,
        return_e_id: bool = True,
        transform: Callable[[int, Tensor, Any], Any] | None = None,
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
        progress: bool | None = None,
        memory_budget: int | str | None = None,
        shard: bool | tuple[int, int] = False,
        host_ids: bool | Literal["n_id", "e_id"] | Collection[str] = False,
        **kwargs: object,
    ) -> None:
        self._open(*split_arguments(locals()))

    _constructor = __init__

    @property
    def _pipeline_type(self) -> type[_BlockPipeline]:  # type: ignore[override]
        """Choose by the `sample` that the loader has when it is constructed, as PyG does."""
        is_own = getattr(self.sample, "__func__", None) is GPUBlockLoader._own_sample
        return _BlockPipeline if is_own else _SubclassPipeline

    def sample(self, batch: Array) -> Any:
        """Return the batch around some nodes, after `transform`.

        Args:
            batch: The seeds' ids in the graph. They may repeat, and need not be in `node_idx`.
        """
        loader, call = _under_way.get() or (None, _Call(None))
        if loader is self and call.draws:
            snapshot, (key, number) = call.draws[0], next(call.draws[1])
        else:
            snapshot, outside = self._next_call([])
            key, number = outside.key, 0
        (num_nodes,) = snapshot.engine.graph.shape.num_nodes
        ids, _ = read_ids(NamedArgument("batch", batch), num_nodes, None)
        positions = torch.arange(len(ids), device=CPU)
        batch_list = BatchList(key, number, positions, [0, len(ids)], _seeds(ids))
        return self.filter_fn(snapshot.batch(batch_list))

    _own_sample = sample

    def filter_fn(self, batch: Any) -> Any:
        """Apply `transform` to a finished batch, or let `sample` make one that is yet to be."""
        if not isinstance(batch, _Call):
            return batch if self.transform is None else self.transform(*batch)
        token = _under_way.set((self, batch))
        try:
            return self.sample(batch.batch)
        finally:
            _under_way.reset(token)

    def _one_batch(self, index: object) -> _Call:
        """Make `collate_fn` the same as `sample`, as it is in PyG."""
        return _Call(index)

    @property
    def is_sparse_tensor(self) -> bool:
        """Whether the graph was given as a `SparseTensor`."""
        return blocks.is_sparse_tensor(self.edge_index)

    @property
    def __val__(self) -> Tensor | None:
        """The graph's values on the host, where `adj_t` has edge ids in their place.

        Subclasses that copy PyG's `sample` read this attribute.
        """
        has_ids = self.is_sparse_tensor and self.return_e_id
        values = self.edge_index.storage.value() if has_ids else None  # type: ignore[attr-defined]
        return None if values is None else values.cpu()

    @property
    def adj_t(self) -> SparseTensor:
        """The transposed adjacency matrix on the host, for subclasses. Sampling does not read it.

        Without torch-sparse, it has only `coo`, `nnz`, `size` and `sparse_size`.
        """
        pipeline = self._pipeline
        with pipeline.lock:
            pipeline.check_arguments()
            if pipeline.adj_t is None:
                (edges,) = pipeline.config.edges
                pipeline.adj_t = blocks.transposed_matrix(edges, pipeline.config.edge_ids)
            return pipeline.adj_t

    @adj_t.setter
    def adj_t(self, value: object) -> None:
        raise AttributeError("adj_t only shows the loader's graph: assign edge_index instead")
