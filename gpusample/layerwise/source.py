"""The user's graph as inference reads it, and loaders over its edges with other attributes."""

import functools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

from gpusample.adapter.indexed import IndexedGraph
from gpusample.adapter.structure import STRUCTURE_KEYS, read_structure, unwrapped
from gpusample.adapter.values import describe_value
from gpusample.backends.select import backend_for
from gpusample.core.graph import Relation
from gpusample.features.attributes import Attribute
from gpusample.features.stores import RowSource, Store
from gpusample.layerwise.blocks import CPU, Block, Neighborhoods, Reader
from gpusample.layerwise.layers import GraphLayer
from gpusample.loaders.node import GPUNeighborLoader

_PREFETCH = 2  # one batch at a launch, which is large enough to fill a GPU, and one ahead
_PLANNED_DEGREES = 4  # a loader's memory plan allows each seed this many times the mean degree


class Source:
    def __init__(self, graph: Any, edge_attrs: Iterable[str] | None) -> None:
        self.data = data = unwrapped(graph)
        if not isinstance(data, Data):
            raise TypeError(
                f"inference takes a homogeneous graph, as a Data object or from gpusample.load, "
                f"not {type(data).__name__}. For others, run the model on the batches of a "
                "GPUNeighborLoader with a fanout of -1 for each layer."
            )
        structure = read_structure(graph)
        (self.num_nodes,), (self.num_edges,) = structure.shape.num_nodes, structure.shape.num_edges
        self.x = self.attribute("x", self.num_nodes, "node")
        self.keys = _read_keys(data, edge_attrs)

        self._matrix, content = structure.adjacencies[0], structure.edges[0].content
        self._relation = content if isinstance(content, Relation) else None
        self._edge_index = structure.edges[0].origin
        if not (
            isinstance(content, Relation) or (structure.has_edge_index[0] and not self._matrix)
        ):
            self._edge_index = torch.stack([end.ids for end in content])

    def attribute(self, key: str, count: int, per: str) -> Any:
        value: Any = self.data[key] if key in self.data else None  # noqa: SIM401
        if tuple(getattr(value, "shape", ())[:1]) != (count,):
            raise ValueError(
                f"data.{key} must be a tensor with {count} rows, one per {per}, not "
                f"{describe_value(value)}"
            )
        return value.detach() if getattr(value, "requires_grad", False) else value

    def check_matrix(self, layers: list[GraphLayer]) -> None:
        """Layers are given edge lists, so refuse a matrix that they would read differently."""
        if self._matrix is None:
            return
        edge_index: Any = self._edge_index
        values, reason = self._matrix.values, ""
        if values is not None and bool((values != 1).any()):
            reason = "has values, which each layer uses in its own way"
        for layer in layers:
            if layer.loop_weight and (
                layer.function.improved or bool((edge_index[0] == edge_index[1]).any())
            ):
                reason = f"gets other self-loops from {layer.name} than an edge list does"
        if reason:
            raise ValueError(
                f"data.{self._matrix.key} {reason}: give the graph as edge_index and edge_weight"
            )

    def loader(
        self,
        values: dict[str, Any],
        batches: Sequence[range],
        limit: int,
        fanout: int,
        **options: Any,
    ) -> GPUNeighborLoader:
        """The graph with `values` for its attributes. All such loaders share one CSR.

        `limit` is the most nodes and edges in a batch.
        """
        graph = Data(num_nodes=self.num_nodes, **values)
        if self._relation is None:
            graph.edge_index = self._edge_index
        else:
            graph = IndexedGraph(graph, {None: self._relation})
        per_seed = 1 + _PLANNED_DEGREES * self.num_edges // self.num_nodes * (fanout != 0)
        sampler = _Ranges(batches, max(limit // per_seed, 1))
        with warnings.catch_warnings():  # about host memory, whose use is planned here
            warnings.filterwarnings("ignore", "gpusample has too little memory")
            loader = GPUNeighborLoader(
                graph, [fanout], batch_sampler=sampler, seed=0, prefetch=_PREFETCH, **options
            )
        # Size each batch by its edges, not by its nodes times the largest degree in the graph.
        engine = loader._engine
        assert engine
        task = replace(engine.finisher.task, plan=replace(engine.finisher.task.plan, exact=True))
        engine.finisher = replace(engine.finisher, task=task)
        return loader


def _read_keys(data: Any, wanted: Iterable[str] | None) -> list[str]:
    present = [key for key in data.keys() if key.startswith("edge_")]  # noqa: SIM118
    present = sorted(set(present) - set(STRUCTURE_KEYS))
    if wanted is None:
        return present
    keys = [wanted] if isinstance(wanted, str) else list(wanted)
    for key in keys:
        if key not in present:
            raise ValueError(f"edge_attrs names {key!r}, but data's edge attributes are {present}")
    return keys


class _Ranges:
    """A batch sampler. The loader plans its memory by `batch_size`."""

    def __init__(self, batches: Sequence[range], batch_size: int) -> None:
        self._batches, self.batch_size = batches, batch_size

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Tensor]:
        return (torch.arange(nodes.start, nodes.stop, device=CPU) for nodes in self._batches)


def sample_rows(value: Any, count: int) -> Tensor:
    """`count` rows from all over an attribute, without copying the rest."""
    dtype = getattr(value, "dtype", torch.int64)
    if isinstance(value, RowSource) and dtype.is_floating_point:  # the trial replaces floats
        return torch.zeros((count, *value.shape[1:]), dtype=dtype, device=CPU)
    attribute, total = Attribute.of("", value), value.shape[0]
    ids = torch.arange(count if total else 0, device=CPU) * total // count
    if attribute.rows is not None:
        rows = attribute.rows[ids]
    elif isinstance(value, RowSource):
        heat = functools.partial(torch.zeros, total, device=CPU)
        rows = attribute.opened(backend_for(CPU), heat).read(ids)
    else:
        rows = _read(attribute.on_device(backend_for(CPU), False), ids)
    return rows if total else rows.new_zeros((count, *rows.shape[1:]))


def blocks(loader: GPUNeighborLoader, graph: Neighborhoods) -> Iterator[Block]:
    for batch in loader:
        nodes, edges = (
            {key: batch[key].to_dense() for key in keys} for keys in (graph.nodes, graph.edges)
        )
        yield Block(nodes, batch.edge_index.long(), edges, batch.batch_size)


def neighborhoods(loader: GPUNeighborLoader) -> Neighborhoods:
    """The loader's own CSR and stores, wherever it has put them."""
    assert loader._engine
    nodes: dict[str, Reader] = {}
    edges: dict[str, Reader] = {}
    for attribute, store in loader._engine.stores.items():
        readers = edges if attribute.name.startswith("edge_") else nodes
        readers[attribute.name] = functools.partial(_read, store)
    return Neighborhoods(loader._engine.graph.relations[0], nodes, edges, loader.device)


def _read(store: Store, ids: Tensor) -> Tensor:
    return store.read(ids).to_dense()
