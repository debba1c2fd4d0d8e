"""Reads `edge_label_index` with its labels, times, negatives and excluded edges."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.sampler import NegativeSampling

from gpusample.core.graph import CPU, Relation, Shape, named_reverses, reverse_of, running_back
from gpusample.core.plan import REVERSES, TARGETS, Mirror
from gpusample.core.reporting import warn_once
from gpusample.core.seeds import LinkSeeds, NegativePool, SeedList
from gpusample.core.times import floats_of, keys_of
from gpusample.engine.config import SamplerConfig
from gpusample.pyg.config import Arguments
from gpusample.pyg.graph import OptionalEdgeType, Structure, ends_of, read_pairs
from gpusample.pyg.nodes import LoaderInputs, columns_of, read_input_ids
from gpusample.pyg.times import at_times, read_seed_times
from gpusample.pyg.values import as_integers, as_tensor, flat, own_copy, read_weights
from gpusample.storage.csr import check_ids, negative_pool
from gpusample.storage.indexes import RowIds
from gpusample.storage.relations import EdgeList, edge_ends

_ODD = np.uint64(0x9E3779B97F4A7C15)
_LABEL_KEYS = ("edge_label", "edge_label_time")
_FLIPPED = {0: 0, TARGETS: REVERSES, REVERSES: TARGETS, TARGETS | REVERSES: TARGETS | REVERSES}


def read_negative_sampling(value: object, ratio: float | None) -> NegativeSampling | None:
    """Return `neg_sampling` in PyG's form. A `ratio` overrides it, as in PyG."""
    if ratio is not None and ratio != 0:
        value = "binary", ratio
    try:
        negatives = NegativeSampling.cast(value)
        if negatives is not None:  # its fields may have been assigned since it checked them
            checked = NegativeSampling(negatives.mode, negatives.amount)
            negatives.mode, negatives.amount = checked.mode, checked.amount
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"neg_sampling={value!r} is not valid: {error}") from None
    if negatives is not None and not math.isfinite(negatives.amount):
        raise ValueError(f"neg_sampling's amount must be finite, not {negatives.amount}")
    return negatives


def read_link_inputs(
    given: Arguments, structure: Structure, config: SamplerConfig, request: bool = False
) -> LoaderInputs:
    """Check the links with their labels, times and negatives, and return them as inputs.

    With `request`, these are the links of one of a sampler's many calls.
    """
    link_type, pairs = _split_type(given["edge_label_index"], structure)
    names = ends_of(link_type)
    types = [structure.node_type(name, "edge_label_index") for name in names]
    ends = _read_links(pairs, link_type, structure)
    if pairs is not None:
        for ids, node_type, name in zip(ends, types, names, strict=True):
            check_ids(ids, structure.shape.num_nodes[node_type], "edge_label_index", name)
    count = len(ends[0])

    if (given["edge_label_time"] is not None) != config.is_temporal:
        if config.is_temporal:
            present, missing = "time_attr", "edge_label_time"
        else:
            present, missing = "edge_label_time", "time_attr"
        raise ValueError(f"'{present}' is set while '{missing}' is not set: pass both or neither")
    times, rule = None, config.time_rule
    if config.is_temporal:
        times = read_seed_times(given["edge_label_time"], "edge_label_time", count, "link", rule)

    negatives = given["neg_sampling"]
    triplets = negatives is not None and negatives.is_triplet()
    pools = [
        _pool(negatives, endpoint, node_type, structure, config)
        if negatives is not None and not (triplets and endpoint == "src")
        else None
        for endpoint, node_type in zip(("src", "dst"), types, strict=True)
    ]
    exclude = _exclusions(given["exclude_edges"], link_type, structure, config)
    labels = read_labels(given["edge_label"], count, negatives)
    redraws, positives = given["true_negatives"] and negatives is not None, None
    if redraws and pairs is not None:  # or they are the graph's edges, which are avoided anyway
        with torch.inference_mode(False):
            positives = (ends[1] * structure.shape.num_nodes[types[0]] + ends[0]).sort().values
    avoids = redraws and link_type in structure.edge_types
    seeds = LinkSeeds(
        count,
        tuple(map(SeedList, types, ends, pools)),
        reports_times=config.is_temporal,
        input_ids=read_input_ids(given["input_id"], count),
        labels=labels,
        amount=0 if negatives is None else np.asarray(negatives.amount).item(),
        triplets=triplets,
        merged=not config.disjoint,
        exclude=_through_mirrors(exclude, config.mirrors),
        named_exclusions=tuple(exclude),
        avoided=structure.edge_types.index(link_type) if avoids else None,
        positives=positives,
    )
    strict = rule.strict
    if strict is None and times is not None:
        own = _positives(given, count)
        links = [end[own] for end in ends], types, times[own]
        strict = _are_edges(*links, structure.shape, config, indexed=request)
    seeds = at_times(seeds, times, rule, bool(strict))
    # Beside a batch's edge_label_index, any other labels would be taken for its own.
    replaced, stale = ((), _LABEL_KEYS) if triplets else (_LABEL_KEYS, ())
    columns = columns_of(given["edge_label_time"], "seed_time" if triplets else "edge_label_time")
    written = ("input_id", "edge_label_index", *replaced)
    return LoaderInputs(seeds, (link_type,), written, stale, columns)


def _positives(given: Arguments, count: int) -> Tensor | slice:
    """Return which links are positives. A user's own negatives have the label 0 or -1."""
    if given["neg_sampling"] is None and given["edge_label"] is not None:
        labels = flat(as_tensor(given["edge_label"], "edge_label")).cpu()
        if labels.shape == (count,) and bool((labels > 0).any()):
            return labels > 0
    return slice(None)


def _split_type(value: Any, structure: Structure) -> tuple[OptionalEdgeType, object]:
    def is_type(item: Any) -> bool:
        names = isinstance(item, tuple | list) and all(isinstance(name, str) for name in item)
        return isinstance(item, str) or (names and len(item) in (2, 3))

    link_type, pairs = None, value
    if is_type(value):
        link_type, pairs = value, None
    elif isinstance(value, tuple | list) and len(value) == 2 and is_type(value[0]):
        link_type, pairs = value
    if not structure.hetero:
        if link_type is not None:
            raise ValueError(
                f"edge_label_index names the edge type {link_type!r}, but the graph has no types"
            )
        return None, pairs
    if link_type is None:
        raise ValueError(
            "edge_label_index must be an edge type or (edge type, links), because the graph is "
            f"heterogeneous; it has {list(structure.edge_types)}"
        )
    if not isinstance(link_type, str) and len(link_type) == 3:
        return tuple(link_type), pairs
    short = link_type if isinstance(link_type, str) else tuple(link_type)
    matches = [full for full in structure.named_edge_types if short in (full[1], full[::2])]
    if not matches and not isinstance(short, str):
        matches = [(short[0], "to", short[1])]
    if len(matches) != 1:
        raise ValueError(
            f"edge_label_index names {link_type!r}, which matches {len(matches)} of the "
            f"graph's edge types {list(structure.edge_types)}: name one in full"
        )
    return matches[0], pairs


def _read_links(pairs: object, link_type: OptionalEdgeType, structure: Structure) -> list[Tensor]:
    if pairs is not None:
        links = as_tensor(pairs, "edge_label_index")
        whole = as_integers(pairs, "edge_label_index") if links.dim() == 2 else links
        return [*map(own_copy, read_pairs(whole, "edge_label_index"))]
    if link_type not in structure.edge_types:
        raise ValueError(
            f"edge_label_index names the edge type {link_type}, but the graph has "
            f"{list(structure.edge_types)}: correct it, or pass (edge type, links)"
        )
    return edge_ends(structure.edges[structure.edge_types.index(link_type)])


def _pool(
    negatives: NegativeSampling,
    endpoint: str,
    node_type: int,
    structure: Structure,
    config: SamplerConfig,
) -> NegativePool:
    size, name = structure.shape.num_nodes[node_type], f"neg_sampling's {endpoint}_weight"
    weights = getattr(negatives, f"{endpoint}_weight")
    if weights is not None:
        column = np.shape(weights)[1:] == (1,)
        weights = read_weights(
            flat(as_tensor(weights, name)) if column else weights, name, size, "node"
        )
    pool = negative_pool(size, config.node_times.get(node_type), weights)
    if pool.weights is not None and not pool.weights[-1]:
        raise ValueError(f"{name} is zero everywhere, so no negative can be drawn")
    return pool


def read_labels(value: object, count: int, negatives: NegativeSampling | None) -> Tensor | None:
    """Check `edge_label`. With binary negatives, labels that count from 0 are raised by 1."""
    if value is None:
        return None
    if negatives is not None and negatives.is_triplet():
        raise ValueError("'edge_label' needs to be undefined for 'triplet'-based negative sampling")
    if getattr(value, "requires_grad", False):
        raise ValueError("edge_label requires a gradient: index it with batch.input_id yourself")
    labels = as_tensor(value, "edge_label")
    if labels.shape[:1] != (count,):
        raise ValueError(
            f"edge_label must have {count} rows, one per link, not shape {list(labels.shape)}"
        )
    if negatives is not None and labels.numel() and labels.min() == 0:
        with torch.inference_mode(False):
            return labels + 1  # zero is the negatives' label
    return labels


def check_exclusion(mode: object) -> None:
    if mode not in (None, "target", "target_and_reverse"):
        raise ValueError(f"exclude_edges={mode!r} is not None, 'target' or 'target_and_reverse'")


def _exclusions(
    mode: object, link_type: OptionalEdgeType, structure: Structure, config: SamplerConfig
) -> list[int]:
    """Return, by relation, the flags that say whether it drops targets and their reverses."""
    check_exclusion(mode)
    edge_types = structure.edge_types
    if mode is None:
        return [0] * len(edge_types)
    reverses = _reverse_types(link_type, structure) if mode == "target_and_reverse" else set()
    for mirror in config.mirrors:  # the mirror of a reverse is the target itself
        own, partner = edge_types[mirror.relation], edge_types[mirror.partner]
        if own == link_type or (mirror.mutual and partner == link_type):
            reverses.add(partner if own == link_type else own)
    return [
        (TARGETS if other == link_type else 0) | (REVERSES if other in reverses else 0)
        for other in edge_types
    ]


def _through_mirrors(exclude: list[int], mirrors: tuple[Mirror, ...]) -> tuple[int, ...]:
    """Return what each relation must not draw, so that no merge restores an excluded edge.

    A merge may pass on what an earlier one has added, so they are followed from the last.
    """
    needed = list(exclude)
    for mirror in reversed(mirrors):
        if mirror.mutual:
            needed[mirror.relation] |= _FLIPPED[needed[mirror.partner]]
        needed[mirror.partner] |= _FLIPPED[needed[mirror.relation]]
    return tuple(needed)


def _reverse_types(link_type: OptionalEdgeType, structure: Structure) -> set[OptionalEdgeType]:
    """Return the edge types that hold the reverses of a type's links.

    These are its `rev_` type, and the type itself if its ends match; else the only type that runs
    the other way.
    """
    if link_type is None:
        return {None}
    opposite = running_back(link_type, structure.named_edge_types)
    found = named_reverses(link_type, opposite) + running_back(link_type, [link_type])
    if not found and len(opposite) > 1:
        raise ValueError(
            f"exclude_edges cannot tell which of {sorted(opposite)} is the reverse of {link_type}: "
            f"name that one {reverse_of(link_type)[1]!r}"
        )
    return {*(found or opposite)}


def _are_edges(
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
    # The links may hold the graph's times after rounding, or the graph the links'.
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
        name = (*sorted(types), rounding)
        if name not in config.edge_hashes:
            config.edge_hashes[name] = np.sort(np.concatenate([wanted[:0], *pieces]))
        return float(_is_among(wanted, config.edge_hashes[name]).mean())

    found = share(None)
    if found == 1:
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
    """Yield the hashes of the timed edges between two node types, a piece at a time."""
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
