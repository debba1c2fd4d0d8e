"""The user's graph as inference reads it, and engines over its edges with other attributes."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

from gpusample.adapter.structure import STRUCTURE_KEYS, read_structure, unwrapped
from gpusample.adapter.values import describe_value
from gpusample.backends.select import Choice, backend_for
from gpusample.core.seeds import NodeSeeds, Side
from gpusample.engine.cursor import Cursor
from gpusample.engine.engine import Engine
from gpusample.engine.request import Request, Resources, Sampling
from gpusample.engine.schedule import Schedule
from gpusample.engine.writer import Batch
from gpusample.features.attributes import Attribute
from gpusample.features.stores import Store, StoreMaker
from gpusample.layerwise.blocks import CPU, Block, Neighborhoods, Reader
from gpusample.layerwise.layers import GraphLayer

_PREFETCH = 2  # one batch at a launch, which is large enough to fill a GPU, and one ahead
_PLANNED_DEGREES = 4  # the memory plan allows each seed this many times the mean degree


class Source:
    """A homogeneous graph with `x`, checked."""

    def __init__(self, graph: Any, edge_attrs: Iterable[str] | None) -> None:
        self.data = data = unwrapped(graph)
        if not isinstance(data, Data):
            raise TypeError(
                f"inference takes a homogeneous graph, as a Data object or from gpusample.load, "
                f"not {type(data).__name__}. For others, run the model on the batches of a "
                "GPUNeighborLoader with a fanout of -1 for each layer."
            )
        self._structure = structure = read_structure(graph)
        (self.num_nodes,), (self.num_edges,) = structure.shape.num_nodes, structure.shape.num_edges
        self.x = self.attribute("x", self.num_nodes, "node")
        self.keys = _read_keys(data, edge_attrs)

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
        matrix, content = self._structure.adjacencies[0], self._structure.edges[0].content
        if matrix is None or not isinstance(content, tuple):
            return
        (sources, targets), reason = content, ""
        if matrix.values is not None and bool((matrix.values != 1).any()):
            reason = "has values, which each layer uses in its own way"
        for layer in layers:
            if layer.loop_weight and (
                layer.function.improved or bool((sources.ids == targets.ids).any())
            ):
                reason = f"gets other self-loops from {layer.name} than an edge list does"
        if reason:
            raise ValueError(
                f"data.{matrix.key} {reason}: give the graph as edge_index and edge_weight"
            )

    def engine(
        self,
        values: dict[str, Any],
        batches: Sequence[range],
        limit: int,
        fanout: int,
        choice: Choice,
        budget: int,
        progress: bool | None,
        edge_ids: bool,
    ) -> Engine:
        """The graph with `values` for its attributes. All such engines share one CSR.

        `limit` is the most nodes and edges in a batch.
        """
        attributes: tuple[dict[str, Attribute], ...] = {}, {}
        for key, value in values.items():
            attributes[key.startswith("edge_")][key] = Attribute.of(key, value)
        per_seed = 1 + _PLANNED_DEGREES * self.num_edges // self.num_nodes * (fanout != 0)
        sampler = _Ranges(batches, max(limit // per_seed, 1))
        request = Request(
            self._structure.shape,
            self._structure.edges,
            NodeSeeds(self.num_nodes, (Side(0, None),)),
            Schedule(self.num_nodes, None, sampler=sampler, seed=0),
            Sampling(fanouts=((fanout,),)),
            # Each batch is sized by its edges, not by its nodes times the largest degree.
            Resources(choice, _PREFETCH, budget, progress, most_edges=limit),
            attributes,
            edge_ids=edge_ids,
        )
        return Engine(request)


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
    """A batch sampler. The engine plans its memory by `batch_size`."""

    def __init__(self, batches: Sequence[range], batch_size: int) -> None:
        self._batches, self.batch_size = batches, batch_size

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Tensor]:
        return (torch.arange(nodes.start, nodes.stop, device=CPU) for nodes in self._batches)


def sample_rows(value: Any, count: int) -> Tensor:
    """`count` rows from all over an attribute, without copying the rest."""
    dtype = getattr(value, "dtype", torch.int64)
    if isinstance(value, StoreMaker) and dtype.is_floating_point:  # the trial replaces floats
        return torch.zeros((count, *value.shape[1:]), dtype=dtype, device=CPU)
    attribute, total = Attribute.of("", value), value.shape[0]
    ids = torch.arange(count if total else 0, device=CPU) * total // count
    if attribute.rows is not None:
        rows = attribute.rows[ids]
    elif isinstance(value, StoreMaker):
        heat = functools.partial(torch.zeros, total, device=CPU)
        rows = attribute.opened(backend_for(CPU), heat).read(ids)
    else:
        rows = _read(attribute.on_device(backend_for(CPU), False), ids)
    return rows if total else rows.new_zeros((count, *rows.shape[1:]))


def blocks(engine: Engine) -> Iterator[Block]:
    def block(batch: Batch) -> Block:
        nodes, edges = ({k: rows.to_dense() for k, rows in p.items()} for p in batch.attributes)
        return Block(nodes, batch.parts[1]["edge_index"], edges, batch.size)

    return Cursor(engine, engine.begin(0), block)


def neighborhoods(engine: Engine) -> Neighborhoods:
    """The engine's own CSR and stores, wherever it has put them."""
    readers: list[dict[str, Reader]] = [
        {key: functools.partial(_read, engine.stores[attribute]) for key, attribute in part.items()}
        for part in engine.request.attributes
    ]
    return Neighborhoods(engine.graph.relations[0], readers[0], readers[1], engine.backend.device)


def _read(store: Store, ids: Tensor) -> Tensor:
    return store.read(ids).to_dense()
