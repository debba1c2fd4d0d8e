"""Adds times and weights to a CSR. Integer torch operations, so every device agrees."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gpusample.backends.protocol import Backend
from gpusample.core import tuning
from gpusample.core.graph import Relation
from gpusample.core.reporting import warn_once
from gpusample.core.seeds import Pool
from gpusample.graph.csr import Advance, empty_relation

_ROW_BITS = 62  # a row's weights add up to less than 2**62


class _Piece(NamedTuple):
    """Whole rows: their positions, their degrees, and each position's row among them."""

    span: slice
    degrees: Tensor
    rows: Tensor


def _pieces(relation: Relation, advance: Advance) -> Iterator[_Piece]:
    offsets, step = relation.offsets, max(1, tuning.CHUNK_EDGES // 4)
    marks = torch.arange(0, relation.num_edges, step, dtype=offsets.dtype, device=offsets.device)
    cuts = sorted({*torch.searchsorted(offsets, marks).tolist(), len(offsets) - 1})
    for low, high in itertools.pairwise(cuts):
        begin, end = int(offsets[low]), int(offsets[high])
        if end > begin:
            degrees = offsets[low : high + 1].diff().long()
            rows = torch.repeat_interleave(degrees, output_size=end - begin)
            yield _Piece(slice(begin, end), degrees, rows)
            advance(end - begin)


def _view(array: Tensor | None, relation: Relation) -> Tensor:
    assert array is not None
    return array[:: relation.stride]


def sort_by_time(
    relation: Relation,
    times: Tensor,
    of_nodes: bool,
    edge_ids: bool,
    backend: Backend,
    advance: Advance,
) -> Relation:
    """A copy with each row stably sorted by `times`, which are the edges' or their sources'."""
    edges, times = relation.num_edges, times.to(backend.device)
    result = empty_relation(
        relation.offsets, edges, relation.sources.dtype, edge_ids, backend.empty
    )
    ordered = backend.empty((edges,), torch.int64)
    keys = _view(relation.sources if of_nodes else relation.edge_ids, relation)
    for span, _, rows in _pieces(relation, advance):
        values = times[keys[span]]
        order = values.argsort(stable=True)
        order = order[rows[order].argsort(stable=True)]
        ordered[span] = values[order]
        _view(result.sources, result)[span] = _view(relation.sources, relation)[span][order]
        if edge_ids:
            _view(result.edge_ids, result)[span] = _view(relation.edge_ids, relation)[span][order]
    return dataclasses.replace(result, times=ordered)


def add_weights(
    relation: Relation, weights: Tensor, backend: Backend, advance: Advance
) -> Relation:
    """The same rows, with the prefix sums of their edges' `weights`."""
    weights = weights.to(backend.device)
    sums = backend.empty((relation.num_edges + 1,), torch.int64).zero_()
    for span, degrees, rows in _pieces(relation, advance):
        fixed = _fixed_point(weights[_view(relation.edge_ids, relation)[span]], degrees, rows)
        sums[span.start + 1 : span.stop + 1] = fixed.cumsum(0) + sums[span.start]
    return dataclasses.replace(relation, weights=sums)


def negative_pool(size: int, times: Tensor | None, weights: Tensor | None) -> Pool:
    """A pool on the host, of nodes with the given times and weights."""
    nodes = sums = None
    if times is not None:
        times, nodes = times.cpu().sort(stable=True)
    if weights is not None:
        weights = weights.cpu() if nodes is None else weights.cpu()[nodes]
        sums = torch.zeros(size + 1, dtype=torch.int64, device="cpu")
        sums[1:] = _fixed_point(weights, sums.new_tensor([size]), sums[1:]).cumsum(0)
    return Pool(size, nodes, times, sums)


def _fixed_point(weights: Tensor, degrees: Tensor, rows: Tensor) -> Tensor:
    """Scales each row by a power of two to fill 62 bits. No positive weight becomes zero.

    It reads the floats' bits, since a GPU may flush denormals and round differently.
    """
    if weights.dtype == torch.float64:
        fraction, bits = 52, weights.view(torch.int64) & (2**63 - 1)
    else:
        fraction, bits = 23, weights.float().view(torch.int32).long() & (2**31 - 1)
    exponents = bits >> fraction
    mantissas = (bits & (2**fraction - 1)) | ((exponents > 0).long() << fraction)
    exponents = exponents.clamp(min=1)

    largest = torch.zeros_like(degrees).scatter_reduce(0, rows, exponents, "amax")
    powers = 1 << torch.arange(_ROW_BITS, device=degrees.device)
    scales = largest + torch.searchsorted(powers, degrees)
    fixed = (mantissas << (_ROW_BITS - 1 - fraction)) >> (scales[rows] - exponents).clamp(max=63)
    fixed = torch.maximum(fixed, (mantissas > 0).long())

    totals = torch.zeros_like(degrees).index_add(0, rows, fixed)
    if bool(((fixed > 0) & (fixed < totals[rows] >> 32)).any()):
        warn_once(
            "some weights are under 2**-32 of the total they compete with, and may be drawn more "
            "often than they should. Set them to zero if they should never be drawn."
        )
    return fixed
