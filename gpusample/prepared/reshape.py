"""Changes to a graph before it is written: keeping a part of it, and adding reverse edges."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from gpusample.adapter.frames import is_plain_frame
from gpusample.core.devices import CPU
from gpusample.core.edge_types import EdgeType, reverse_of
from gpusample.datasets._reverses import Values, check_alike, reversed_into, shared_times
from gpusample.datasets._split import lists_ids
from gpusample.graph.csr import End
from gpusample.prepared import frames, npy
from gpusample.prepared.contents import Contents, Edges, Nodes, Value
from gpusample.prepared.pairing import missing_reverses
from gpusample.prepared.scratch import Scratch


def first_nodes(contents: Contents, limit: int, scratch: Scratch) -> Contents:
    """The first `limit` nodes of each type, and the edges among them."""

    def cut(key: str, value: Value, count: int) -> Value:
        rows = value.content
        if isinstance(rows, Tensor) and lists_ids(key, rows, count):
            return Value(rows[rows.long().reshape(-1) < limit])
        if value.sliced and is_plain_frame(rows):
            return value._replace(content=frames.first_rows(rows, limit))
        if value.sliced and isinstance(rows, Tensor | list):
            return value._replace(content=rows[:limit])
        return value

    def cut_all(values: dict[str, Value], count: int) -> dict[str, Value]:
        return {key: cut(key, value, count) for key, value in values.items()}

    target = contents.nodes.get(contents.target_type)
    return replace(
        contents,
        nodes={
            node_type: Nodes(
                min(nodes.count, limit),
                cut_all(nodes.values, nodes.count),
                nodes.ids and nodes.ids.first(limit),
            )
            for node_type, nodes in contents.nodes.items()
        },
        edges={t: _among(edges, limit, scratch) for t, edges in contents.edges.items()},
        values=cut_all(contents.values, target.count if target else 0),
        splits={key: ids[ids < limit] for key, ids in contents.splits.items()},
    )


def _among(edges: Edges, limit: int, scratch: Scratch) -> Edges:
    """The edges with both ends below `limit`."""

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
    return Edges(cut(edges.sources), cut(edges.targets), values)


def undirected(contents: Contents, time_attr: str | None, scratch: Scratch) -> Contents:
    """The graph with its missing reverse edges. Between two node types they get a `rev_` type."""
    result, times = dict(contents.edges), _time_names(contents, time_attr)
    edge_types = [edge_type for edge_type in contents.edges if edge_type is not None]
    for edge_type, edges in contents.edges.items():
        if others := reversed_into(edge_type, edge_types):
            other = contents.edges[others[0]]
            result[edge_type] = _completed(edge_type, edges, other, times, scratch)
        elif edge_type is not None:
            values = {key: value for key, value in edges.values.items() if value.sliced}
            result[reverse_of(edge_type)] = Edges(edges.targets, edges.sources, values)
    return replace(contents, edges=result)


def _time_names(contents: Contents, time_attr: str | None) -> list[str]:
    """The attributes that are known to be times: `time_attr`, and the `edge_time` of tables."""
    names = [] if time_attr is None else [time_attr]
    if any(nodes.ids is not None for nodes in contents.nodes.values()):
        names.append("edge_time")
    return names


def _completed(
    edge_type: EdgeType | None, edges: Edges, other: Edges, times: list[str], scratch: Scratch
) -> Edges:
    """The edges, followed by the reverses of `other` that they lack."""
    own, theirs = (
        {key: value.content for key, value in part.values.items() if value.sliced}
        for part in (edges, other)
    )
    picks = missing_reverses(edges, other, shared_times(own, theirs, times), scratch)
    edges = replace(
        edges, unpaired=_unpaired(edges, other, own, theirs, times, len(picks), scratch)
    )
    if other is edges:
        values = {key: _selected(v, [None, picks], scratch) for key, v in edges.values.items()}
    elif len(picks):
        check_alike(edge_type, own, theirs)
        values = dict(edges.values)
        for key, rows in own.items():
            parts = [(cast(Tensor, rows), None), (cast(Tensor, theirs[key]), picks)]
            values[key] = values[key]._replace(content=_joined(parts, scratch))
    else:
        return edges
    return replace(edges, values=values, mirrored=(other, picks))


def _unpaired(
    edges: Edges,
    other: Edges,
    own: Values,
    theirs: Values,
    times: list[str],
    added: int,
    scratch: Scratch,
) -> tuple[str, ...]:
    """Return the attributes that would have added more reverses, had they been the times."""
    found = []
    for key in own if added < other.count else ():
        columns = [] if key in times else shared_times(own, theirs, [key])
        if columns and len(missing_reverses(edges, other, columns, scratch)) > added:
            found.append(key)
    return tuple(found)


def _selected(value: Value, selections: list[Tensor | None], scratch: Scratch) -> Value:
    """The entries that each selection picks, one after another. None picks all."""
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


def _joined(parts: list[tuple[Tensor, Tensor | None]], scratch: Scratch) -> Tensor:
    """The picked rows of each of some like tensors, one after another."""
    count = sum(len(rows if picks is None else picks) for rows, picks in parts)

    def blocks() -> Iterator[Tensor]:
        with scratch.bar("Copying edges", count) as bar:
            for block in itertools.chain(*(npy.blocks(rows, picks) for rows, picks in parts)):
                yield block
                bar.update(len(block))

    first, _ = parts[0]
    return scratch.write(blocks(), first.dtype, (count, *first.shape[1:]))
