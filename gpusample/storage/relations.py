"""Gets one relation to where it is sampled: built or found ready, refined, uploaded or pinned."""

import dataclasses
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from gpusample.backends.protocol import Backend
from gpusample.backends.select import backend_for
from gpusample.core import tuning
from gpusample.core.changes import Hashes, content_hash, identity
from gpusample.core.graph import CPU, ArrayChecksums, Relation, Shape
from gpusample.core.reporting import progress_bar
from gpusample.core.times import keys_of
from gpusample.storage import host
from gpusample.storage.csr import (
    Advance,
    End,
    add_weights,
    build_csr,
    empty_relation,
    sort_by_source,
    sort_by_time,
)
from gpusample.storage.sharing import derived, find, invalidate, shared

_SCRATCH_PER_EDGE = 64  # of a chunk: its ends as int64, and torch.sort's buffers


@dataclass(frozen=True, eq=False)
class EdgeList:
    """The edges of one type, of checked shape and on their way to a CSR, with what it must hold."""

    origin: object  # the user's object
    num_edges: int
    num_sources: int
    num_targets: int
    content: tuple[End, End] | Relation  # sources and targets, or a checked CSR on the host
    times: Tensor | None = None  # keys, shared by identity like the weights: see `by_content`
    node_times: bool = False
    weights: Tensor | None = None
    edge_ids: bool = True
    as_matrix: bool = False  # whether a row lists its edges by source, and not by id
    version: Hashable = None  # by which the CSR is shared: what the origin held when it was read
    end_hashes: frozenset[Hashes] = frozenset()  # of the two vectors, at that time

    def __post_init__(self) -> None:
        if self.version is None:
            ends = () if isinstance(self.content, Relation) else self.content
            hashes = tuple(content_hash(end.ids) for end in ends)
            object.__setattr__(self, "version", hashes or id(self.origin))
            object.__setattr__(self, "end_hashes", frozenset(hashes))

    def reversed(self, content: tuple[End, End] | Relation) -> "EdgeList":
        """Return these edges with sources and targets swapped, as `content` holds them."""
        return dataclasses.replace(
            self,
            num_sources=self.num_targets,
            num_targets=self.num_sources,
            content=content,
            version=("reversed", self.version),
        )

    def flipped(self) -> "EdgeList":
        """Return these edges with sources and targets swapped, as a list."""
        if isinstance(self.content, tuple):
            return self.reversed(self.content[::-1])
        sources, targets = edge_ends(self)
        ends = (
            End(targets, self.num_targets, "edge_index"),
            End(sources, self.num_sources, "edge_index"),
        )
        return self.reversed(ends)

    def key(self, shape: Shape, device: torch.device) -> Hashable:
        sizes = self.num_sources, self.num_targets, shape.id_dtype, shape.offset_dtype
        extras = identity(self.times), self.node_times, identity(self.weights), self.edge_ids
        return self.version, sizes, extras, self.as_matrix, device

    def arrays(self) -> dict[str, Tensor]:
        """Return the user's vectors that the relation is made from, by role."""
        ends = () if isinstance(self.content, Relation) else (end.ids for end in self.content)
        found = dict(zip(("sources", "targets"), ends, strict=False))
        extras = {"times": self.times, "weights": self.weights}
        return found | {role: values for role, values in extras.items() if values is not None}

    def ready(self, shape: Shape, device: torch.device) -> Relation | None:
        """Return another loader's CSR of these edges, if any. One with edge ids serves all."""
        richer = dataclasses.replace(self, edge_ids=True)
        return find(self.key(shape, device)) or find(richer.key(shape, device))

    def size(self, shape: Shape) -> int:
        """Return the bytes of the finished relation."""
        offset = shape.offset_dtype.itemsize
        per_edge = shape.id_dtype.itemsize
        if self.edge_ids:
            per_edge += offset
        if self.times is not None:
            per_edge += 8
        if self.weights is not None:
            per_edge += 8
        return (self.num_targets + 1) * offset + self.num_edges * per_edge

    def scratch(self, shape: Shape) -> int:
        """Return the further bytes that are needed while the relation is built."""
        size = _SCRATCH_PER_EDGE * min(self.num_edges, tuning.CHUNK_EDGES) + 16 * self.num_targets
        extras = [tensor.nbytes for tensor in (self.times, self.weights) if tensor is not None]
        if extras:
            size += sum(extras) + 2 * dataclasses.replace(self, edge_ids=True).size(shape)
        return size


def relation_on(
    backend: Backend, edges: EdgeList, shape: Shape, progress: bool | None, via_host: bool = False
) -> Relation:
    """Return the shared relation on the back end's device.

    With `via_host`, it is built on the host, so the device needs no scratch memory.
    """

    def make() -> Relation:
        if via_host:
            relation = relation_on(backend_for(CPU), edges, shape, progress)
            relation = _converted(relation, shape, edges.edge_ids, backend)
        else:
            extras = [array for array in (edges.times, edges.weights) if array is not None]
            passes = 2 + len(extras)
            with progress_bar(progress, "Indexing edges", passes * edges.num_edges, "") as bar:
                relation = _build(edges, shape, backend, bar.update)
        return _recorded(relation, edges)

    device = backend.device
    relation = edges.ready(shape, device) or shared(edges.key(shape, device), make, device)
    built_from = [relation.checksums.get(role) for role in ("sources", "targets")]
    if edges.end_hashes and {own and own.hashes for own in built_from} != edges.end_hashes:
        # The edges were edited after they were read, so its key does not say what it holds.
        invalidate(lambda copy: isinstance(copy, Relation) and copy.checksums == relation.checksums)
    return relation


def _recorded(relation: Relation, edges: EdgeList) -> Relation:
    """Return the relation with checksums of the arrays it was made from, which it keeps alive."""
    checksums = {
        role: relation.checksums.get(role) or ArrayChecksums(len(array), content_hash(array))
        for role, array in edges.arrays().items()
    }
    return dataclasses.replace(relation, checksums=checksums, keep=(*relation.keep, edges))


def pinned_relation(
    backend: Backend, edges: EdgeList, shape: Shape, progress: bool | None
) -> Relation:
    """Return the relation in host memory, where a GPU can read it."""
    relation = relation_on(backend_for(CPU), edges, shape, progress)
    pins = _pins(relation, backend)
    if None in pins:  # a file that cannot be pinned, so copy it into RAM
        mapped = relation

        def copy() -> Relation:
            in_ram = _converted(mapped, shape, edges.edge_ids, backend_for(CPU))
            return dataclasses.replace(in_ram, keep=(edges,))

        relation = shared((edges.key(shape, CPU), "in RAM"), copy)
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
    """Build a relation. Weights, or else times, are added to a plainer one, which may be ready."""
    if edges.weights is not None:
        plainer = dataclasses.replace(edges, weights=None, edge_ids=True)

        def make() -> Relation:
            return _recorded(_build(plainer, shape, backend, advance), plainer)

        rows = shared(plainer.key(shape, backend.device), make, backend.device)
        relation = add_weights(rows, edges.weights, backend, advance)
        if edges.edge_ids:
            return dataclasses.replace(relation, keep=(rows,))  # others can go on sharing them
        sources = rows.sources[:: rows.stride].contiguous()
        return dataclasses.replace(relation, sources=sources, edge_ids=None, stride=1, keep=())
    if sorted_ahead := _stored_order(edges):
        edges = dataclasses.replace(edges, content=sorted_ahead, times=None)
    if edges.times is not None:
        ids = edges.edge_ids or not edges.node_times
        plainer = dataclasses.replace(edges, times=None, node_times=False, edge_ids=ids)
        found = plainer.ready(shape, backend.device)
        rows = found or _build(plainer, shape, backend, advance)
        own = not found and rows is not edges.content
        return sort_by_time(
            rows, edges.times, edges.node_times, edges.edge_ids, backend, advance, in_place=own
        )
    if not isinstance(edges.content, Relation):
        dtypes = shape.id_dtype, shape.offset_dtype
        relation = build_csr(*edges.content, dtypes, edges.edge_ids, backend, advance)
        if edges.as_matrix:
            sort_by_source(relation, edges.num_sources)
        return relation
    if backend.device == CPU and has_widths(edges.content, shape):
        return edges.content
    return _converted(edges.content, shape, edges.edge_ids, backend)


def _stored_order(edges: EdgeList) -> Relation | None:
    """Return a prepared graph's rows in order of time, unless it was sorted by other times."""
    order = edges.content.time_order if isinstance(edges.content, Relation) else None
    if edges.times is None or order is None or order.of_nodes != edges.node_times:
        return None
    if len(order.times) != len(edges.times):
        return None
    pieces = (times.split(tuning.CHUNK_EDGES) for times in (order.times, edges.times))
    same = all(torch.equal(keys_of(old), new.cpu()) for old, new in zip(*pieces, strict=True))
    return order.relation if same else None


def has_widths(relation: Relation, shape: Shape) -> bool:
    """Return whether a relation's ids and offsets have the dtypes that a graph's shape needs."""
    return (relation.sources.dtype, relation.offsets.dtype) == (shape.id_dtype, shape.offset_dtype)


def _converted(relation: Relation, shape: Shape, edge_ids: bool, backend: Backend) -> Relation:
    """Return a copy of a host relation in the back end's memory, with the shape's widths."""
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
    offsets, checksums = offsets.to(backend.device), relation.checksums
    return dataclasses.replace(
        layout, offsets=offsets, times=times, weights=weights, checksums=checksums
    )


def out_degrees(relations: list[Relation], num_nodes: int) -> Tensor:
    """Return how often each node is a source, on the host, which predicts its hotness."""
    counts, cpu = torch.zeros(num_nodes, dtype=torch.int64, device=CPU), backend_for(CPU)
    for relation in relations:
        flat, step = relation.sources, relation.stride * tuning.CHUNK_EDGES
        for begin in range(0, len(flat), step):
            ids = flat[begin : begin + step].cpu()[:: relation.stride]
            cpu.count_ids(ids.long().contiguous(), counts)
    return counts


def edge_ends(edges: EdgeList) -> list[Tensor]:
    """Return the sources and targets in order of edge id, as checked, shared int64 on the host."""
    content = edges.content

    def read() -> Tensor:
        ends = torch.empty((2, edges.num_edges), dtype=torch.int64, device=CPU)
        if isinstance(content, Relation):
            assert content.edge_ids is not None
            order = content.edge_ids[:: content.stride]
            ends[0, order] = content.sources[:: content.stride].long()
            ends[1, order] = torch.repeat_interleave(content.offsets.diff().long())
        else:
            for row, end in zip(ends, content, strict=True):
                for first, chunk in end.chunks(CPU):
                    row[first : first + len(chunk)] = chunk
        return ends

    sizes = edges.num_sources, edges.num_targets
    return derived(("ends", edges.version, sizes), [], read, keep=edges.origin)
