"""Builds a CSR by a stable counting sort, and adds times and weights, alike on every device.

All three go through the edges a piece at a time, and need little memory besides their results.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from gpusample.backends.protocol import Backend
from gpusample.core import tuning
from gpusample.core.graph import Relation
from gpusample.core.reporting import warn_once
from gpusample.core.seeds import NegativePool
from gpusample.core.times import keys_of
from gpusample.storage.sharing import derived

Advance = Callable[[int], object]
Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]
_ROW_BITS = 62  # a row's weights add up to less than 2**62
_SHARE_BITS = 32  # a weight with a smaller share of its row is not drawn precisely
_CPU_PIECE = 2**16  # edges, whose temporaries stay in the cache


class Ids(Protocol):
    """One end of every edge of a list, which can be read any number of times."""

    @property
    def num_nodes(self) -> int: ...

    @property
    def num_edges(self) -> int: ...

    def chunks(self, device: torch.device) -> Iterator[tuple[int, Tensor]]:
        """Yield checked, contiguous int64 pieces on `device`, each with its first edge's number."""


@dataclass(frozen=True, eq=False)
class End:
    """One end of every edge of a list, not yet checked."""

    ids: Tensor  # any integer type, stride and device
    num_nodes: int
    label: str  # for errors, as in "edge_index[0]"
    node_type: str | None = None

    @property
    def num_edges(self) -> int:
        return len(self.ids)

    def chunks(self, device: torch.device) -> Iterator[tuple[int, Tensor]]:
        for first in range(0, len(self.ids), tuning.CHUNK_EDGES):
            chunk = self.ids[first : first + tuning.CHUNK_EDGES].to(device).long().contiguous()
            check_ids(chunk, self.num_nodes, self.label, self.node_type)
            yield first, chunk


def check_ids(ids: Tensor, num_nodes: int, label: str, node_type: str | None = None) -> None:
    """Raise unless all ids are in [0, num_nodes). The error calls them `label`."""
    if not ids.numel():
        return
    low, high = torch.stack(torch.aminmax(ids)).tolist()
    if low < 0 or high >= num_nodes:
        nodes = "nodes" if node_type is None else f"nodes of type {node_type!r}"
        raise IndexError(
            f"{label} holds the id {low if low < 0 else high}, but the graph has {num_nodes} "
            f"{nodes}, so ids must be in [0, {num_nodes}). Correct the id, or set num_nodes."
        )


def empty_relation(
    offsets: Tensor, num_edges: int, ids: torch.dtype, edge_ids: bool, allocate: Allocate
) -> Relation:
    """Return a relation with the given rows, whose edges are yet to be written."""
    max_degree = int(offsets.diff().max()) if num_edges else 0
    if edge_ids and ids == offsets.dtype and num_edges:
        pairs = allocate((2 * num_edges,), ids)
        return Relation(offsets, pairs, pairs[1:], 2, max_degree)
    numbers = allocate((num_edges,), offsets.dtype) if edge_ids else None
    return Relation(offsets, allocate((num_edges,), ids), numbers, 1, max_degree)


def build_csr(
    sources: Ids,
    targets: Ids,
    dtypes: tuple[torch.dtype, torch.dtype],
    edge_ids: bool,
    backend: Backend,
    advance: Advance,
) -> Relation:
    """Return the CSR of an edge list, with a row for each target.

    `dtypes` are those of ids and offsets. `advance` is told of each edge twice.
    """
    offsets = count_rows(targets, dtypes[1], backend, advance)
    relation = empty_relation(offsets, targets.num_edges, dtypes[0], edge_ids, backend.empty)
    fill_rows(sources, targets, relation, backend, advance)
    return relation


def count_rows(targets: Ids, dtype: torch.dtype, backend: Backend, advance: Advance) -> Tensor:
    """Return the CSR's offsets, which is the first half of the counting sort."""
    offsets = backend.empty((targets.num_nodes + 1,), dtype).zero_()
    for _, chunk in targets.chunks(backend.device):
        backend.count_ids(chunk, offsets[1:])
        advance(len(chunk))
    return offsets.cumsum_(0)


def fill_rows(
    sources: Ids, targets: Ids, relation: Relation, backend: Backend, advance: Advance
) -> None:
    """Write the edges into their rows, which is the second half of the counting sort."""
    offsets = relation.offsets
    cursors = backend.empty((targets.num_nodes,), offsets.dtype).copy_(offsets[:-1])
    pieces = zip(sources.chunks(backend.device), targets.chunks(backend.device), strict=True)
    for (first, source_chunk), (_, target_chunk) in pieces:
        backend.place_edges(source_chunk, target_chunk, first, cursors, relation)
        advance(len(target_chunk))


def piece_edges(device: torch.device) -> int:
    """Return how many edges to handle at a time while a CSR is built on a device."""
    step = max(1, tuning.CHUNK_EDGES // 4)
    return min(step, _CPU_PIECE) if device.type == "cpu" else step


def _piece_bounds(offsets: Tensor) -> Tensor:
    """Return the positions at which pieces begin, and the last one's end."""
    step, edges = piece_edges(offsets.device), int(offsets[-1])
    return offsets.new_tensor([*range(0, edges, step), edges])


def row_pieces(offsets: Tensor, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Return the first positions and the degrees of some rising rows, a piece at a time."""
    firsts, degrees = offsets[rows].long(), (offsets[rows + 1] - offsets[rows]).long()
    # A row that runs from one piece into the next comes on its own, which takes less memory.
    step = piece_edges(offsets.device)
    pieces = firsts // step + (firsts + degrees) // step
    counts = torch.unique_consecutive(pieces, return_counts=True)[1].tolist()
    return zip(firsts.split(counts), degrees.split(counts), strict=True)


def longer_rows(offsets: Tensor, degree: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the `row_pieces` of all rows above a degree, with no array of one entry per row."""
    step = piece_edges(offsets.device)
    for first in range(0, len(offsets) - 1, step):
        rows = (offsets[first : first + step + 1].diff() > degree).nonzero().view(-1)
        yield from row_pieces(offsets, rows.add_(first))


def _view(array: Tensor | None, relation: Relation) -> Tensor:
    assert array is not None
    return array[:: relation.stride]


def sort_by_source(relation: Relation, num_sources: int) -> None:
    """Sort each row by source, stably and in place. Pieces already in order are only read."""
    offsets = relation.offsets
    arrays = [_view(a, relation) for a in (relation.sources, relation.edge_ids) if a is not None]
    for begins, sizes in longer_rows(offsets, 0):
        span = slice(int(begins[0]), int(begins[-1] + sizes[-1]))
        keys = arrays[0][span]
        if len(sizes) > 1:
            keys = torch.repeat_interleave(sizes).mul_(num_sources).add_(keys)
        if bool((keys[1:] < keys[:-1]).any()):
            order = keys.argsort(stable=True)
            for array in arrays:
                array[span] = array[span][order]


def sort_by_time(
    relation: Relation,
    times: Tensor,
    of_nodes: bool,
    edge_ids: bool,
    backend: Backend,
    advance: Advance,
    in_place: bool,
    allocate: Allocate | None = None,
) -> Relation:
    """Return the relation with each row stably sorted by its edges' or their sources' times."""
    offsets, edges, times = relation.offsets, relation.num_edges, times.to(backend.device)
    result, allocate = relation, allocate or backend.empty
    if not in_place or edge_ids != (relation.edge_ids is not None):
        result = empty_relation(offsets, edges, relation.sources.dtype, edge_ids, allocate)
    ordered = allocate((edges,), torch.int64)
    keys = _view(relation.sources if of_nodes else relation.edge_ids, relation)
    # A row that crosses a piece's bound is a piece of its own, so a hub is sorted only once.
    after = torch.searchsorted(offsets, _piece_bounds(offsets), right=True).tolist()
    cuts = sorted({min(cut, len(offsets) - 1) for row in after for cut in (row - 1, row)})
    for low, high in itertools.pairwise(cuts):
        span = slice(int(offsets[low]), int(offsets[high]))
        ordered[span], order = keys_of(times[keys[span]]).sort(stable=True)
        if high - low > 1:
            degrees = offsets[low : high + 1].diff()
            rows = torch.repeat_interleave(degrees, output_size=len(order))
            by_row = rows[order].argsort(stable=True)
            ordered[span], order = ordered[span][by_row], order[by_row]
        _view(result.sources, result)[span] = _view(relation.sources, relation)[span][order]
        if edge_ids:
            _view(result.edge_ids, result)[span] = _view(relation.edge_ids, relation)[span][order]
        advance(len(order))
    return dataclasses.replace(result, times=ordered, keep=(), checksums=relation.checksums)


def add_weights(
    relation: Relation, weights: Tensor, backend: Backend, advance: Advance
) -> Relation:
    """Return the relation with the prefix sums of its edges' `weights`."""
    weights, ids = weights.to(backend.device), _view(relation.edge_ids, relation)
    sums = backend.empty((relation.num_edges + 1,), torch.int64)
    _sum_up(sums, relation.offsets, lambda span: weights.index_select(0, ids[span]), advance)
    return dataclasses.replace(relation, weights=sums)


def fixed_weights(offsets: Tensor, weights: Tensor) -> Tensor:
    """Return some whole rows' weights in fixed point, which depends on no other row."""
    sums = torch.empty(len(weights) + 1, dtype=torch.int64, device=offsets.device)
    _sum_up(sums, offsets, weights.__getitem__, lambda _: None)
    return sums.diff()


def negative_pool(size: int, times: Tensor | None, weights: Tensor | None) -> NegativePool:
    """Return a pool for negatives, on the host, of nodes with the given times and weights.

    Loaders share its arrays.
    """
    nodes = ordered = sums = None
    if times is not None:
        ordered, nodes = derived("pool", [times], lambda: times.cpu().sort(stable=True))

    def sum_up() -> list[Tensor]:
        assert weights is not None
        found, out = weights.cpu(), torch.empty(size + 1, dtype=torch.int64, device="cpu")
        offsets = out.new_tensor([0, size])
        _sum_up(out, offsets, lambda s: found[s if nodes is None else nodes[s]], lambda _: None)
        return [out]

    if weights is not None:
        (sums,) = derived("pool's weights", [weights, times], sum_up)
    return NegativePool(size, nodes, ordered, sums)


def _pieces(offsets: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield some positions, the rows that reach into them, and each position's row among those."""
    bounds = _piece_bounds(offsets)
    lows = (torch.searchsorted(offsets, bounds[:-1], right=True) - 1).tolist()
    highs = torch.searchsorted(offsets, bounds[1:]).tolist()
    for (begin, end), low, high in zip(
        itertools.pairwise(bounds.tolist()), lows, highs, strict=True
    ):
        sizes = offsets[low : high + 1].clamp(begin, end).diff().long()
        rows = torch.repeat_interleave(sizes, output_size=end - begin)
        yield slice(begin, end), slice(low, high), rows


def _sum_up(
    sums: Tensor, offsets: Tensor, read: Callable[[slice], Tensor], advance: Advance
) -> None:
    """Write the prefix sums of the weights that `read` gives by position, in fixed point.

    Each row is scaled by a power of two to fill 62 bits, and no positive weight becomes zero. It
    reads the floats' bits, since a GPU may flush denormals and round differently.
    """
    values, fraction, has_tiny = sums[1:], 0, False
    sums[:1] = 0
    largest = torch.ones(len(offsets) - 1, dtype=torch.int32, device=sums.device)  # exponents
    for span, own, rows in _pieces(offsets):
        weights = read(span)
        if weights.dtype == torch.float64:
            fraction, values[span] = 52, weights.view(torch.int64) & (2**63 - 1)
        else:
            fraction, values[span] = 23, weights.float().view(torch.int32) & (2**31 - 1)
        largest[own].scatter_reduce_(0, rows, (values[span] >> fraction).int(), "amax")
        advance(len(rows))

    powers = 1 << torch.arange(_ROW_BITS, device=sums.device)
    for span, own, rows in _pieces(offsets):
        degrees = offsets[own.start : own.stop + 1].diff().long()
        scales = largest[own] + torch.searchsorted(powers, degrees)
        exponents = (values[span] >> fraction).clamp_(min=1)
        mantissas = values[span] - ((exponents - 1) << fraction)
        shifts = (scales[rows] - exponents).clamp_(max=63)
        fixed = (mantissas << (_ROW_BITS - 1 - fraction)) >> shifts
        fixed = torch.maximum(fixed, mantissas.clamp_(max=1))
        has_tiny = has_tiny or bool(((fixed > 0) & (fixed < 2 ** (_ROW_BITS - _SHARE_BITS))).any())
        values[span] = fixed.cumsum_(0).add_(sums[span.start])

    if not has_tiny:
        return
    for span, own, rows in _pieces(offsets):
        totals = sums[offsets[own.start : own.stop + 1]].diff()
        fixed = sums[span.start : span.stop + 1].diff()
        if bool(((fixed > 0) & (fixed < totals[rows] >> _SHARE_BITS)).any()):
            warn_once(
                "some weights are under 2**-32 of the total they compete with, and may be drawn "
                "more often than they should. Set them to zero if they should never be drawn."
            )
            return
