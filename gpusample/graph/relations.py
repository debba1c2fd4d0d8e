"""Gets one relation to where it is sampled: built or found ready, refined, uploaded or pinned."""

import dataclasses
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from gpusample.backends.protocol import Backend
from gpusample.backends.select import backend_for
from gpusample.core import tuning
from gpusample.core.graph import Relation, Shape
from gpusample.core.reporting import progress_bar
from gpusample.graph import refine
from gpusample.graph.csr import Advance, End, build_csr, empty_relation
from gpusample.memory import host
from gpusample.memory.sharing import find, identity, shared

_CPU = torch.device("cpu")
_SCRATCH_PER_EDGE = 64  # of a chunk: its ends as int64, and torch.sort's buffers


@dataclass(frozen=True, eq=False)
class EdgeList:
    """The edges of one type, of checked shape and on their way to a CSR, with what it must hold."""

    origin: object  # the user's object, by whose identity the CSR is shared
    num_edges: int
    num_sources: int
    num_targets: int
    content: tuple[End, End] | Relation  # sources and targets, or a checked CSR on the host
    times: Tensor | None = None
    node_times: bool = False
    weights: Tensor | None = None
    edge_ids: bool = True
    glimpse: bytes = b""  # some of the edges, since torch does not count edits through NumPy

    def key(self, shape: Shape, device: torch.device) -> Hashable:
        sizes = self.num_sources, self.num_targets, shape.id_dtype, shape.offset_dtype
        extras = identity(self.times), self.node_times, identity(self.weights), self.edge_ids
        return identity(self.origin), self.glimpse, sizes, extras, device

    def ready(self, shape: Shape, device: torch.device) -> Relation | None:
        """Another loader's copy. One with edge ids also serves those who need none."""
        richer = dataclasses.replace(self, edge_ids=True)
        return find(self.key(shape, device)) or find(richer.key(shape, device))

    def size(self, shape: Shape) -> int:
        """The bytes of the finished relation."""
        offset = shape.offset_dtype.itemsize
        per_edge = shape.id_dtype.itemsize + offset * self.edge_ids
        per_edge += 8 * (self.times is not None) + 8 * (self.weights is not None)
        return (self.num_targets + 1) * offset + self.num_edges * per_edge

    def scratch(self, shape: Shape) -> int:
        """The further bytes needed while it is built."""
        size = _SCRATCH_PER_EDGE * min(self.num_edges, tuning.CHUNK_EDGES) + 16 * self.num_targets
        extras = [tensor.nbytes for tensor in (self.times, self.weights) if tensor is not None]
        if extras:
            size += sum(extras) + 2 * dataclasses.replace(self, edge_ids=True).size(shape)
        return size


def relation_on(
    backend: Backend, edges: EdgeList, shape: Shape, progress: bool | None, via_host: bool = False
) -> Relation:
    """The relation on the back end's device. With `via_host`, the device needs no scratch room."""

    def make() -> Relation:
        if via_host:
            relation = relation_on(backend_for(_CPU), edges, shape, progress)
            relation = _converted(relation, shape, edges.edge_ids, backend)
        else:
            passes = 2 + (edges.times is not None) + (edges.weights is not None)
            with progress_bar(progress, "Indexing edges", passes * edges.num_edges, "") as bar:
                relation = _build(edges, shape, backend, bar.update)
        return dataclasses.replace(relation, keep=(*relation.keep, edges))

    return edges.ready(shape, backend.device) or shared(edges.key(shape, backend.device), make)


def pinned_relation(
    backend: Backend, edges: EdgeList, shape: Shape, progress: bool | None
) -> Relation:
    """The relation in host memory, where a GPU can read it."""
    relation = relation_on(backend_for(_CPU), edges, shape, progress)
    pins = _pins(relation, backend)
    if None in pins:  # a file that cannot be pinned, so copy it into RAM
        relation = _converted(relation, shape, edges.edge_ids, backend_for(_CPU))
        pins = _pins(relation, backend)
    if None in pins:
        raise MemoryError(
            f"the graph does not fit on {backend.device}, and the driver refuses to pin its "
            f"{edges.size(shape):,} bytes of host memory. Free some RAM, or use device='cpu'."
        )
    return dataclasses.replace(relation, keep=(relation, *pins))


def _pins(relation: Relation, backend: Backend) -> list[object | None]:
    arrays = relation.offsets, relation.sources, relation.edge_ids, relation.times, relation.weights
    return [host.pin(a, backend, own=True) for a in arrays if a is not None and a.numel()]


def _build(edges: EdgeList, shape: Shape, backend: Backend, advance: Advance) -> Relation:
    weighted = edges.weights is not None
    ids = edges.edge_ids or weighted or (edges.times is not None and not edges.node_times)
    plain = dataclasses.replace(edges, times=None, node_times=False, weights=None, edge_ids=ids)

    def make() -> Relation:
        if not isinstance(edges.content, Relation):
            dtypes = shape.id_dtype, shape.offset_dtype
            relation = build_csr(*edges.content, dtypes, ids, backend, advance)
        elif backend.device == _CPU and _has_widths(edges.content, shape):
            relation = edges.content
        else:
            relation = _converted(edges.content, shape, ids, backend)
        return dataclasses.replace(relation, keep=(plain,))

    if edges.times is None and not weighted:
        return make()
    relation = plain.ready(shape, backend.device) or shared(plain.key(shape, backend.device), make)
    if edges.times is None:
        relation = dataclasses.replace(relation, keep=(relation,))  # others can go on sharing it
    else:
        ids = edges.edge_ids or weighted
        relation = refine.sort_by_time(
            relation, edges.times, edges.node_times, ids, backend, advance
        )
    if edges.weights is not None:
        relation = refine.add_weights(relation, edges.weights, backend, advance)
        if not edges.edge_ids:
            sources = relation.sources[:: relation.stride].contiguous()
            relation = dataclasses.replace(
                relation, sources=sources, edge_ids=None, stride=1, keep=()
            )
    return relation


def _has_widths(relation: Relation, shape: Shape) -> bool:
    return (relation.sources.dtype, relation.offsets.dtype) == (shape.id_dtype, shape.offset_dtype)


def _converted(relation: Relation, shape: Shape, edge_ids: bool, backend: Backend) -> Relation:
    """A copy of a host relation in the back end's memory, with the shape's widths."""
    offsets = relation.offsets.to(shape.offset_dtype, copy=True)
    layout = empty_relation(offsets, relation.num_edges, shape.id_dtype, edge_ids, backend.empty)
    if relation.stride == layout.stride == 2:
        pairs = [(relation.sources, layout.sources)]
    else:
        both = (relation.sources, layout.sources), (relation.edge_ids, layout.edge_ids)
        pairs = [
            (old[:: relation.stride], new[:: layout.stride])
            for old, new in both
            if old is not None and new is not None
        ]
    for old, new in pairs:
        for begin in range(0, len(old), tuning.CHUNK_EDGES):
            new[begin : begin + tuning.CHUNK_EDGES] = old[begin : begin + tuning.CHUNK_EDGES]
    times, weights = (
        None if array is None else host.copy_rows(array, backend)
        for array in (relation.times, relation.weights)
    )
    return dataclasses.replace(
        layout, offsets=offsets.to(backend.device), times=times, weights=weights
    )


def out_degrees(relations: list[Relation], num_nodes: int) -> Tensor:
    """How often each node is a source, on the host. That predicts how often it is sampled."""
    counts, cpu = torch.zeros(num_nodes, dtype=torch.int64, device=_CPU), backend_for(_CPU)
    for relation in relations:
        flat, step = relation.sources, relation.stride * tuning.CHUNK_EDGES
        for begin in range(0, len(flat), step):
            ids = flat[begin : begin + step].cpu()[:: relation.stride]
            cpu.count_ids(ids.long().contiguous(), counts)
    return counts


def edge_ends(relation: Relation) -> tuple[Tensor, Tensor]:
    """The sources and targets of a host relation's edges, in the order of their ids."""
    assert relation.edge_ids is not None
    order = relation.edge_ids[:: relation.stride]
    ends = torch.empty((2, len(order)), dtype=relation.sources.dtype, device=_CPU)
    ends[0, order] = relation.sources[:: relation.stride]
    ends[1, order] = torch.repeat_interleave(relation.offsets.diff()).to(ends.dtype)
    return ends[0], ends[1]
