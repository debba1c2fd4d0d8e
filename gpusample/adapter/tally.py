"""A trial batch with replacement that counts its draws and never makes them.

A row with any edge to draw gives its whole fanout, and an edge is found with the chance that one
of those draws hits it. So the cost follows the distinct edges, however large the fanouts are.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gpusample.core.graph import Relation
from gpusample.engine.request import Request
from gpusample.graph.relations import EdgeList, edge_ends

Ids = NDArray[np.int64]
_MOST_EDGES = 2**18  # that are looked at in one hop. Past that, the counts fall short.
_ENOUGH_ROWS = 2**13  # to stand for a larger frontier of a disjoint batch
_MOST_HOPS = 16


def count_draws(request: Request, positions: Tensor) -> Iterator[list[int]]:
    """After each step, the edges of each relation so far. Negatives add none to the count.

    A node is known by the key `owner * nodes + id`, where the owner is 0 unless `disjoint`.
    """
    shape, seeds, sampling = request.shape, request.seeds, request.sampling
    nodes, chance, places = max(shape.num_nodes), np.random.default_rng(0), positions.numpy()
    arranged = seeds.arrange(places[:_MOST_EDGES], (0, min(len(places), _MOST_EDGES)))
    places = arranged.positions
    frontier = [np.empty(0, np.int64)] * len(shape.num_nodes)
    seen = list(frontier)
    for number, side in enumerate(seeds.sides):
        listed = arranged.starts[number, 0] + np.arange(arranged.sizes[number, 0])
        ids = places[listed] if side.ids is None else side.ids.numpy()[places[listed]]
        owners = (number * len(places) + listed) * sampling.disjoint
        frontier[side.node_type] = np.append(frontier[side.node_type], owners * nodes + ids)
        if side.pool and not sampling.disjoint:
            count = min(seeds.negatives(len(places)), _MOST_EDGES)
            negatives = chance.integers(side.pool.size, size=count)
            seen[side.node_type] = np.append(seen[side.node_type], negatives)
    if len(seeds.sides) > 1:
        frontier = [_new(keys, keys[:0]) for keys in frontier]
    starts = [keys % nodes for keys in frontier]
    since, now, _ = (
        None if keys is None else np.tile(keys.numpy()[places], len(seeds.sides))
        for keys in seeds.period
    )

    counts, last, scale = [0] * len(shape.ends), False, 1.0
    for fanouts in sampling.fanouts[:_MOST_HOPS]:
        seen = [np.append(*pair) for pair in zip(seen, frontier, strict=True)]
        found, allowed = [keys[:0] for keys in frontier], _MOST_EDGES
        for relation, (edges, fanout) in enumerate(zip(request.edges, fanouts, strict=True)):
            source, target = shape.ends[relation]
            if not (fanout and edges.num_edges and len(frontier[target])):
                continue
            owners, targets = np.divmod(frontier[target], nodes)
            rows, ids, sources, degrees = _edges_into(edges, targets, allowed)
            allowed -= int(degrees.sum())
            weights = np.ones(len(ids))
            if edges.weights is not None and fanout > 0:
                weights = edges.weights.detach().cpu()[ids].double().numpy()
            if edges.times is not None and now is not None:
                timed = sources.clip(0, len(edges.times) - 1) if edges.node_times else ids
                times, limit = edges.times.cpu().numpy()[timed], now[owners[rows]]
                recent = since is None or times >= since[owners[rows]]
                weights = weights * ((times <= limit) & recent)
            totals = np.bincount(rows, weights, len(targets))
            filled = np.count_nonzero(totals)
            if edges.times is None and edges.weights is None:  # also the rows that were cut off
                filled = np.count_nonzero(degrees)
            draws = int(filled) * fanout if fanout > 0 else np.count_nonzero(weights)
            counts[relation] += int(draws * scale)
            yield counts

            hit = (weights > 0) & (sources >= 0) & (sources < nodes)  # they are not yet checked
            if fanout > 0:
                cut_off = degrees - np.bincount(rows, minlength=len(targets))
                totals = totals + cut_off * weights.max(initial=0)
                odds = 1 - (1 - weights / np.where(weights > 0, totals[rows], 1)) ** fanout
                if sampling.newest:  # k draws from the k newest edges find 1 - 1/e of them
                    odds[degrees[rows] > fanout] *= 1 - np.exp(-1)
                hit &= chance.random(len(ids)) < odds
            if seeds.exclusion(relation):
                hit &= ~np.isin(sources, starts[source])
            found[source] = np.append(found[source], owners[rows[hit]] * nodes + sources[hit])
        if last:
            return
        last = allowed < 0  # later hops would take the nodes that were missed for new ones
        frontier = [*map(_new, found, seen)]
        if sampling.disjoint and (size := sum(map(len, frontier))) > 2 * _ENOUGH_ROWS:
            chosen = chance.random(len(places) * len(seeds.sides)) < _ENOUGH_ROWS / size
            fewer = [keys[chosen[keys // nodes]] for keys in frontier]
            if (left := sum(map(len, fewer))) > _ENOUGH_ROWS // 2:  # seeds grow independently
                frontier, scale = fewer, scale * size / left


def _new(found: Ids, seen: Ids) -> Ids:
    """`np.setdiff1d`, by sorts, which are faster than its hashing."""
    found, seen = np.sort(found), np.sort(np.append(seen, -1))
    known = seen[np.searchsorted(seen, found, "right") - 1] == found
    return found[~known & (np.diff(found, prepend=-1) > 0)]


def _edges_into(edges: EdgeList, targets: Ids, most: int) -> tuple[Ids, Ids, Ids, Ids]:
    """Of `most` edges at most, each one's row in `targets`, id and source; and all degrees."""
    content = edges.content
    ends = edge_ends(edges) if isinstance(content, Relation) else [end.ids for end in content]
    sources, all_targets = (end.cpu().numpy() for end in ends)
    ids = np.flatnonzero(np.isin(all_targets, targets))
    ids = ids[np.argsort(all_targets[ids])]
    first, last = (np.searchsorted(all_targets[ids], targets, side) for side in ("left", "right"))
    degrees = last - first
    taken = np.diff(np.minimum(degrees.cumsum(), max(most, 0)), prepend=0)
    rows = np.repeat(np.arange(len(targets)), taken)
    ids = ids[np.arange(len(rows)) + (first - (taken.cumsum() - taken))[rows]]
    return rows, ids, sources[ids].astype(np.int64), degrees
