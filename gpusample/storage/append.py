"""Merges further edges into a copy of a CSR, which then equals one that was built from all.

Only the new edges are sorted. The old ones are moved along in one pass.
"""

import dataclasses
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from gpusample.backends.protocol import Backend
from gpusample.backends.select import backend_for
from gpusample.core import tuning
from gpusample.core.changes import Hashes, content_hash
from gpusample.core.graph import ArrayChecksums, Relation, Shape
from gpusample.storage.csr import (
    End,
    add_weights,
    empty_relation,
    fixed_weights,
    piece_edges,
    row_pieces,
)
from gpusample.storage.relations import EdgeList, has_widths
from gpusample.storage.sharing import shared

_LONG_RUN = 256  # old edges between new ones, from which the CPU is quicker to copy than to index


def extended(old: Relation, was: EdgeList, edges: EdgeList, shape: Shape) -> Relation | None:
    """Return the shared relation for `edges` on `old`'s device, if they begin with `old`'s.

    `old` was made for `was`, and stays as it is.
    """
    if not _could_extend(old, was, edges, shape):
        return None
    assert isinstance(edges.content, tuple)
    checksums = {}
    for role, array in edges.arrays().items():
        known = _beginning(old.checksums.get(role), array)
        if not known and role != "weights":
            return None
        checksums[role] = ArrayChecksums(len(array), content_hash(array, known))
        same_weights = bool(known)  # they come last

    device = old.offsets.device
    backend = backend_for(device)
    edges = dataclasses.replace(edges, edge_ids=old.edge_ids is not None)
    plainer = dataclasses.replace(edges, weights=None)
    with torch.inference_mode(False), torch.no_grad():
        new = _plan_insertion(old, edges.content, edges.times, edges.node_times)  # type: ignore[arg-type]

    def make_rows() -> Relation:
        own = {role: recorded for role, recorded in checksums.items() if role != "weights"}
        grown = _insert_edges(old, new, backend)
        return dataclasses.replace(grown, checksums=own, keep=(plainer,))

    def weigh() -> Relation:
        assert edges.weights is not None
        sums: Tensor | None
        if same_weights and old.weights is not None:
            sums = _insert_weights(old.weights, rows, new, edges.weights, backend)
        else:
            sums = add_weights(rows, edges.weights, backend, lambda _: None).weights
        return dataclasses.replace(rows, weights=sums, checksums=checksums, keep=(rows, edges))

    try:
        rows = shared(plainer.key(shape, device), make_rows, device)
        return rows if edges.weights is None else shared(edges.key(shape, device), weigh, device)
    finally:
        if device.type == "cuda":  # `old` may be freed next
            torch.cuda.current_stream(device).synchronize()


def check_ends(edges: EdgeList) -> None:
    """Raise the error that building the relation would raise for an id out of range."""
    if not isinstance(edges.content, tuple):
        return
    for end in edges.content:
        for _ in end.chunks(end.ids.device):
            pass


def _could_extend(old: Relation, was: EdgeList, edges: EdgeList, shape: Shape) -> bool:
    """Return whether `edges` may extend `old`, as far as can be told without reading an array.

    Many new edges are better sorted afresh.
    """
    added = edges.num_edges - old.num_edges
    same_order = (was.times is None, was.node_times) == (edges.times is None, edges.node_times)
    return (
        0 <= added <= min(old.num_edges, tuning.CHUNK_EDGES)
        and old.num_edges > 0
        and isinstance(edges.content, tuple)
        and edges.num_sources >= was.num_sources
        and edges.num_targets >= was.num_targets
        and same_order
        and not (was.as_matrix or edges.as_matrix)
        and has_widths(old, shape)
        and (old.edge_ids is not None or not (edges.edge_ids or edges.weights is not None))
    )


def _beginning(recorded: ArrayChecksums | None, array: Tensor) -> Hashes:
    """Return the recorded hashes if the array begins with what was hashed, and otherwise none."""
    same = recorded and content_hash(array[: recorded.length]) == recorded.hashes
    return recorded.hashes if recorded and same else ()


@dataclasses.dataclass(frozen=True, eq=False)
class _Insertion:
    """New edges in the order of the CSR, on its device, and where each belongs."""

    offsets: Tensor  # of the longer CSR
    places: Tensor  # rising positions in it
    sources: Tensor
    targets: Tensor
    edge_ids: Tensor
    times: Tensor | None


def _plan_insertion(
    old: Relation, ends: tuple[End, End], times: Tensor | None, of_nodes: bool
) -> _Insertion:
    """Check and sort the edges of a list that come after `old`'s, and find their positions."""
    device, first = old.offsets.device, old.num_edges
    sources, targets = (_tail(end, first, device) for end in ends)
    order = torch.arange(len(targets), device=device)
    if times is not None:
        own = times[sources.to(times.device)] if of_nodes else times[first:]
        times = own.to(device)
        order = times.argsort(stable=True)
    order = order[targets[order].argsort(stable=True)]
    sources, targets = sources[order], targets[order]

    offsets = old.offsets.new_full((ends[1].num_nodes + 1,), first)
    offsets[: len(old.offsets)] = old.offsets
    places = offsets[targets + 1].long()
    if times is not None:
        times = times[order]
        places = _after(old, offsets[targets].long(), places, times)
    added = torch.zeros_like(offsets)
    added.index_add_(0, targets + 1, torch.ones_like(targets, dtype=offsets.dtype))
    places += torch.arange(len(places), device=device)
    return _Insertion(
        offsets.add_(added.cumsum_(0)), places, sources, targets, order + first, times
    )


def _insert_edges(old: Relation, new: _Insertion, backend: Backend) -> Relation:
    """Return the relation with the new edges merged in, without weights."""
    if not len(new.places):
        return Relation(
            new.offsets, old.sources, old.edge_ids, old.stride, old.max_degree, old.times
        )
    count, has_ids = old.num_edges + len(new.places), old.edge_ids is not None
    grown = empty_relation(new.offsets, count, old.sources.dtype, has_ids, backend.empty)
    if old.times is not None:
        grown = dataclasses.replace(grown, times=backend.empty((count,), torch.int64))
    _move([*zip(_columns(old), _columns(grown), strict=True)], new.places, count)
    for array, stride, values in (
        (grown.sources, grown.stride, new.sources),
        (grown.edge_ids, grown.stride, new.edge_ids),
        (grown.times, 1, new.times),
    ):
        if array is not None and values is not None:
            array[new.places * stride] = values.to(array.dtype)
    return grown


def _insert_weights(
    old: Tensor, rows: Relation, new: _Insertion, weights: Tensor, backend: Backend
) -> Tensor:
    """Return the weights' prefix sums for the longer `rows`, given the `old` ones.

    A row's scale follows from its degree and its largest weight, so those with a new edge are
    worked out again.
    """
    if not len(new.places):
        return old
    assert rows.edge_ids is not None
    sums = backend.empty((rows.num_edges + 1,), torch.int64)
    values, sums[:1] = sums[1:], 0
    for span, index in _old_positions(new.places, rows.num_edges):
        torch.sub(old[1:].index_select(0, index), old.index_select(0, index), out=values[span])
    touched = torch.unique_consecutive(new.targets)
    for begins, sizes in row_pieces(rows.offsets, touched):
        bounds = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
        places = torch.repeat_interleave(begins - bounds[:-1], sizes)
        places += torch.arange(len(places), device=places.device)
        ids = rows.edge_ids[places * rows.stride].to(weights.device)
        values[places] = fixed_weights(bounds, weights[ids].to(places.device))
    return sums.cumsum_(0)


def _tail(end: End, first: int, device: torch.device) -> Tensor:
    chunks = dataclasses.replace(end, ids=end.ids[first:]).chunks(device)
    return torch.cat([torch.empty(0, dtype=torch.int64, device=device), *(c for _, c in chunks)])


def _after(old: Relation, low: Tensor, high: Tensor, times: Tensor) -> Tensor:
    """Binary-search each range of positions for the first edge that is later than its time."""
    assert old.times is not None
    for _ in range(old.max_degree.bit_length()):
        middle = (low + high) >> 1
        passed = (low < high) & (old.times[middle.clamp(max=old.num_edges - 1)] <= times)
        low, high = torch.where(passed, middle + 1, low), torch.where(passed, high, middle)
    return low


def _move(pairs: list[tuple[Tensor, Tensor]], places: Tensor, count: int) -> None:
    """Copy each old array into its longer one, of `count` entries, around the `places`."""
    if places.is_cpu and count >= _LONG_RUN * len(places):
        bounds = [*itertools.pairwise([-1, *places.tolist(), count])]
        for before, after in ((one.numpy(), other.numpy()) for one, other in pairs):
            for passed, (last, end) in enumerate(bounds):
                after[last + 1 : end] = before[last + 1 - passed : end - passed]
        return
    for span, index in _old_positions(places, count):
        for source, target in pairs:
            torch.index_select(source, 0, index, out=target[span])


def _old_positions(places: Tensor, count: int) -> Iterator[tuple[slice, Tensor]]:
    """Yield pieces of the longer CSR, with each edge's old position.

    A new edge gets any valid position.
    """
    step = piece_edges(places.device)
    begins = range(0, count, step)
    cuts = torch.searchsorted(places, places.new_tensor([*begins, count])).tolist()
    for begin, low, high in zip(begins, cuts[:-1], cuts[1:], strict=True):
        moves = places.new_ones(min(step, count - begin))
        moves.index_fill_(0, places[low:high] - begin, 0)
        moves[:1] += begin - low - 1
        yield slice(begin, begin + len(moves)), moves.cumsum_(0).clamp_(min=0)


def _columns(relation: Relation) -> list[Tensor]:
    """Return a relation's arrays, each viewed with one entry for each edge."""
    arrays = [relation.sources, relation.edge_ids, relation.times]
    if relation.stride == 2:
        pairs = relation.sources
        arrays[:2] = [pairs.view(torch.int64) if pairs.itemsize == 4 else pairs.view(-1, 2)]
    return [array for array in arrays if array is not None]
