"""Finds out whether timed links are themselves edges of the graph, which they would then see."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from gpusample.core.devices import CPU
from gpusample.core.graph import Relation, Shape
from gpusample.core.reporting import warn_once
from gpusample.core.times import floats_of, keys_of
from gpusample.engine.request import SamplerConfig
from gpusample.graph.outgoing import RowIds
from gpusample.graph.relations import EdgeList

_ODD = np.uint64(0x9E3779B97F4A7C15)


def are_edges(
    ends: Sequence[Tensor],
    types: Sequence[int],
    times: Tensor,
    shape: Shape,
    config: SamplerConfig,
    indexed: bool,
) -> bool:
    """Return whether each link has an edge between its two nodes, either way, at its own time.

    With `indexed`, the edges' hashes are kept for later calls, and else they are read in pieces.
    """
    rule = config.time_rule
    if not len(times):
        return False
    # One side may hold the other's times after rounding.
    coarse = min((rule.dtype, times.dtype), key=lambda dtype: dtype.itemsize)
    may_be_rounded = (
        rule.dtype.is_floating_point and times.dtype != rule.dtype and coarse.itemsize < 8
    )

    def share(rounding: torch.dtype | None) -> float:
        keys = _rounded(rule.latest(times, False), rounding)
        wanted = np.sort(_hashes(ends, types, keys))
        pieces = _edge_hashes(types, shape, config, rounding)
        if not indexed:
            return _share_among(wanted, pieces)
        if (name := (*sorted(types), rounding)) not in config.edge_hashes:
            config.edge_hashes[name] = np.sort(np.concatenate([wanted[:0], *pieces]))
        return float(_is_among(wanted, config.edge_hashes[name]).mean())

    if (found := share(None)) == 1:
        return True
    if may_be_rounded and share(coarse) == 1:
        raise ValueError(
            f"the links are edges of the graph, but their times are {times.dtype} and the graph's "
            f"{rule.dtype}, so rounding would let some links see themselves: give both one dtype"
        )
    if found > 0.5:
        warn_once(
            "most links, but not all, are edges of the graph at their own edge_label_time, and "
            "so can see themselves: pass strict_time=True, or False if that is meant"
        )
    return False


def _share_among(wanted: np.ndarray, pieces: Iterator[np.ndarray]) -> float:
    distinct = wanted[np.append(True, wanted[1:] != wanted[:-1])]
    found = np.zeros(len(distinct), bool)
    for piece in pieces:
        piece.sort()  # so that the search stays in the cache
        places = np.searchsorted(distinct, piece).clip(max=len(distinct) - 1)
        found[places[distinct[places] == piece]] = True
        if found.all():
            break
    return float(found.mean())


def _is_among(wanted: np.ndarray, known: np.ndarray) -> np.ndarray:
    return np.searchsorted(known, wanted, "right") > np.searchsorted(known, wanted)


def _edge_hashes(
    types: Sequence[int], shape: Shape, config: SamplerConfig, rounding: torch.dtype | None
) -> Iterator[np.ndarray]:
    """Yield those of the timed edges between two node types, a piece at a time."""
    for edges, own in zip(config.edges, shape.ends, strict=True):
        if edges.times is not None and sorted(own) == sorted(types):
            for sources, targets, ids in _pieces(edges):
                at = sources if edges.node_times else ids
                keys = edges.times[at.to(edges.times.device)].cpu()
                yield _hashes((sources, targets), own, _rounded(keys, rounding))


def _pieces(edges: EdgeList) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield some edges' sources, targets and ids at a time, on the host."""
    content = edges.content
    if isinstance(content, Relation):
        assert content.edge_ids is not None
        for first, targets in RowIds(content.offsets, content.num_edges).chunks(CPU):
            span = slice(first, first + len(targets))
            sources, ids = (a[:: content.stride][span] for a in (content.sources, content.edge_ids))
            yield sources.long(), targets, ids.long()
        return
    for (first, sources), (_, targets) in zip(*(e.chunks(CPU) for e in content), strict=True):
        yield sources, targets, torch.arange(first, first + len(sources), device=CPU)


def _rounded(keys: Tensor, dtype: torch.dtype | None) -> Tensor:
    return keys if dtype is None else keys_of(floats_of(keys).to(dtype))


def _hashes(ends: Sequence[Tensor], types: Sequence[int], keys: Tensor) -> np.ndarray:
    """Return a 64-bit hash of each link and its time, which is the same for its reverse."""
    first, second = (_mixed(ids * 2**24 + kind) for ids, kind in zip(ends, types, strict=True))
    return first + second + _mixed(keys.clone()) * _ODD


def _mixed(values: Tensor) -> np.ndarray:
    words = (values.numpy().view(np.uint64) + _ODD) * _ODD
    words ^= words >> np.uint64(32)
    words *= _ODD
    return words ^ (words >> np.uint64(29))
