"""Changes a graph before it is written: keeps its first nodes, or adds missing reverse edges."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from gpusample.backends.cpu.native import jit
from gpusample.core import tuning
from gpusample.core.graph import CPU, EdgeType, Relation, reverse_of
from gpusample.io.prepared import frames, npy
from gpusample.io.prepared.contents import (
    AttributeValue,
    Chain,
    EdgeContents,
    GraphContents,
    NodeContents,
    widths,
)
from gpusample.io.prepared.scratch import Scratch
from gpusample.io.prepared.sorting import sort_edges
from gpusample.io.reverses import Values, check_alike, has_match, reversed_into, shared_times
from gpusample.io.task import lists_ids
from gpusample.pyg.frames import is_plain_frame
from gpusample.storage.csr import End

# For each time attribute, its values in two edge lists.
_TimePairs = list[tuple[np.ndarray, np.ndarray]]


def first_nodes(contents: GraphContents, limit: int, scratch: Scratch) -> GraphContents:
    """Return the first `limit` nodes of each type, and the edges among them."""

    def cut(key: str, value: AttributeValue, count: int) -> AttributeValue:
        rows = value.content
        if isinstance(rows, Tensor) and lists_ids(key, rows, count):
            return AttributeValue(rows[rows.long().reshape(-1) < limit])
        if value.sliced and is_plain_frame(rows):
            return value._replace(content=frames.first_rows(rows, limit))
        if value.sliced and isinstance(rows, Tensor | list):
            return value._replace(content=rows[:limit])
        return value

    def cut_all(values: dict[str, AttributeValue], count: int) -> dict[str, AttributeValue]:
        return {key: cut(key, value, count) for key, value in values.items()}

    target = contents.nodes.get(contents.target_type)
    return replace(
        contents,
        nodes={
            node_type: NodeContents(
                min(nodes.count, limit),
                cut_all(nodes.values, nodes.count),
                nodes.ids and nodes.ids.first(limit),
            )
            for node_type, nodes in contents.nodes.items()
        },
        edges={t: _edges_below(edges, limit, scratch) for t, edges in contents.edges.items()},
        values=cut_all(contents.values, target.count if target else 0),
        splits={key: ids[ids < limit] for key, ids in contents.splits.items()},
    )


def _edges_below(edges: EdgeContents, limit: int, scratch: Scratch) -> EdgeContents:
    """Return the edges whose endpoints are both below `limit`."""

    def inside() -> Iterator[Tensor]:
        with scratch.bar("Selecting edges", edges.count) as bar:
            chunks = zip(edges.sources.chunks(CPU), edges.targets.chunks(CPU), strict=True)
            for (first, sources), (_, targets) in chunks:
                yield ((sources < limit) & (targets < limit)).nonzero()[:, 0] + first
                bar.update(len(sources))

    def cut(end: End) -> End:
        ids = _copied(end.ids, [picks], scratch)
        return replace(end, ids=ids, num_nodes=min(end.num_nodes, limit))

    picks = scratch.write(inside(), torch.int64, [None])
    values = {key: _selected(value, [picks], scratch) for key, value in edges.values.items()}
    return EdgeContents(cut(edges.sources), cut(edges.targets), values)


def undirected(contents: GraphContents, time_attr: str | None, scratch: Scratch) -> GraphContents:
    """Add the missing reverse edges. Between two node types they get a `rev_` edge type."""
    result, times = dict(contents.edges), _time_names(contents, time_attr)
    edge_types = [edge_type for edge_type in contents.edges if edge_type is not None]
    for edge_type, edges in contents.edges.items():
        if others := reversed_into(edge_type, edge_types):
            other = contents.edges[others[0]]
            result[edge_type] = _completed(edge_type, edges, other, times, scratch)
        elif edge_type is not None:
            values = {key: value for key, value in edges.values.items() if value.sliced}
            result[reverse_of(edge_type)] = EdgeContents(edges.targets, edges.sources, values)
    return replace(contents, edges=result)


def _time_names(contents: GraphContents, time_attr: str | None) -> list[str]:
    """Return the attributes known to be times: `time_attr`, and the `edge_time` of tables."""
    names = [] if time_attr is None else [time_attr]
    if any(nodes.ids is not None for nodes in contents.nodes.values()):
        names.append("edge_time")
    return names


def _completed(
    edge_type: EdgeType | None,
    edges: EdgeContents,
    other: EdgeContents,
    times: list[str],
    scratch: Scratch,
) -> EdgeContents:
    """Return `edges`, followed by the reverses of `other` that they lack."""
    own, theirs = (
        {key: value.content for key, value in edge_list.values.items() if value.sliced}
        for edge_list in (edges, other)
    )
    picks = _missing_reverses(edges, other, shared_times(own, theirs, times), scratch)
    unpaired = _unpaired(edges, other, own, theirs, times, len(picks), scratch)
    if other is edges:
        values = {key: _selected(v, [None, picks], scratch) for key, v in edges.values.items()}
    elif len(picks):
        check_alike(edge_type, own, theirs)
        values = dict(edges.values)
        for key, rows in own.items():
            pieces = [(cast(Tensor, rows), None), (cast(Tensor, theirs[key]), picks)]
            values[key] = values[key]._replace(content=_joined(pieces, scratch))
    else:
        return replace(edges, unpaired=unpaired)
    return replace(edges, values=values, mirrored=(other, picks), unpaired=unpaired)


def _unpaired(
    edges: EdgeContents,
    other: EdgeContents,
    own: Values,
    theirs: Values,
    times: list[str],
    added: int,
    scratch: Scratch,
) -> tuple[str, ...]:
    """Return the attributes that would have added more reverses, had they been the times."""
    if added >= other.count:
        return ()
    found = []
    for key in own:
        columns = [] if key in times else shared_times(own, theirs, [key])
        if columns and len(_missing_reverses(edges, other, columns, scratch)) > added:
            found.append(key)
    return tuple(found)


def _missing_reverses(
    edges: EdgeContents, other: EdgeContents, times: _TimePairs, scratch: Scratch
) -> Tensor:
    """Return the sorted indices of the edges of `other` that have no reverse among `edges`.

    A reverse must agree with its edge in all of `times`.
    """
    count, total = edges.count, edges.count + other.count
    num_sources, num_targets = edges.sources.num_nodes, edges.targets.num_nodes
    dtypes = widths([num_sources, num_targets], [total])
    both = Chain(edges.sources, other.targets, None), Chain(edges.targets, other.sources, None)
    relation, files = sort_edges(*both, dtypes, scratch, "Pairing edges")
    assert relation.edge_ids is not None
    arrays = relation.offsets.numpy(), relation.sources.numpy(), relation.edge_ids.numpy()

    paired = scratch.reserve((other.count,), torch.bool)
    seen_in = np.full(num_sources, -1, arrays[1].dtype)
    step = max(1, tuning.CHUNK_EDGES // 4) if times else tuning.CHUNK_EDGES
    cuts = np.searchsorted(arrays[0], np.arange(0, total, step)).tolist()
    with scratch.bar("Finding one-way edges", total) as bar:
        for low, high in itertools.pairwise([*cuts, num_targets]):
            if times:
                paired.numpy()[_paired_in_time(relation, count, low, high, times)] = True
            else:
                _mark_paired(*arrays, relation.stride, count, low, high, seen_in, paired.numpy())
            bar.update(int(arrays[0][high] - arrays[0][low]))
    for file in (*files, paired):
        scratch.release(file).unlink()
    del relation, files, arrays

    starts = range(0, other.count, tuning.CHUNK_EDGES)
    chunks = ((~paired[at : at + tuning.CHUNK_EDGES]).nonzero()[:, 0] + at for at in starts)
    return scratch.write(chunks, torch.int64, [None])


def _paired_in_time(
    relation: Relation, count: int, low: int, high: int, times: _TimePairs
) -> np.ndarray:
    """Return the indices of the reversed edges in rows [low, high) that exist at the same times.

    The edges of `relation` with ids below `count` are the original ones, and the rest are reversed.
    """
    assert relation.edge_ids is not None
    offsets, stride = relation.offsets.numpy()[low : high + 1], relation.stride
    span = slice(int(offsets[0]) * stride, int(offsets[-1]) * stride, stride)
    ids = relation.edge_ids.numpy()[span]
    is_own = ids < count
    others = ids[~is_own] - count
    columns = [relation.sources.numpy()[span], np.repeat(np.arange(high - low), np.diff(offsets))]
    for own, theirs in times:
        column = np.empty(len(ids), np.result_type(own, theirs))
        column[is_own], column[~is_own] = own[ids[is_own]], theirs[others]
        columns.insert(0, column)
    return others[has_match(columns, is_own)[~is_own]]


@jit
def _mark_paired(
    offsets: np.ndarray,
    sources: np.ndarray,
    edge_ids: np.ndarray,
    stride: int,
    count: int,
    low: int,
    high: int,
    seen_in: np.ndarray,
    paired: np.ndarray,
) -> None:
    """Set `paired` for each reversed edge in rows [low, high) that equals an original edge.

    The sort is stable, so each row begins with the original edges, whose ids are below `count`.
    """
    for row in range(low, high):
        for position in range(offsets[row], offsets[row + 1]):
            source, edge = sources[position * stride], edge_ids[position * stride]
            if edge < count:
                seen_in[source] = row
            elif seen_in[source] == row:
                paired[edge - count] = True


def _selected(
    value: AttributeValue, selections: list[Tensor | None], scratch: Scratch
) -> AttributeValue:
    """Return the entries that each selection picks, one after another. None picks all."""
    rows = value.content
    if value.sliced and isinstance(rows, Tensor):
        return value._replace(content=_copied(rows, selections, scratch))
    if value.sliced and is_plain_frame(rows):
        copied = functools.partial(_copied, selections=selections, scratch=scratch)
        return value._replace(content=frames.selected(rows, selections, copied, scratch))
    if value.sliced and isinstance(rows, list):
        numbers = [range(len(rows)) if picks is None else picks.tolist() for picks in selections]
        return value._replace(content=[rows[number] for number in itertools.chain(*numbers)])
    return value


def _copied(rows: Tensor, selections: list[Tensor | None], scratch: Scratch) -> Tensor:
    return _joined([(rows, picks) for picks in selections], scratch)


def _joined(pieces: list[tuple[Tensor, Tensor | None]], scratch: Scratch) -> Tensor:
    """Concatenate the picked rows of tensors of one dtype and row shape, in a scratch file."""
    count = sum(len(rows if picks is None else picks) for rows, picks in pieces)

    def blocks() -> Iterator[Tensor]:
        with scratch.bar("Copying edges", count) as bar:
            for block in itertools.chain(*(npy.blocks(rows, picks) for rows, picks in pieces)):
                yield block
                bar.update(len(block))

    first, _ = pieces[0]
    return scratch.write(blocks(), first.dtype, (count, *first.shape[1:]))
