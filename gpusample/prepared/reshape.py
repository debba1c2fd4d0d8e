"""Changes to a graph before it is written: keeping a part of it, and adding reverse edges."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gpusample.adapter.frames import is_plain_frame
from gpusample.backends.cpu.native import jit
from gpusample.core import tuning
from gpusample.core.devices import CPU
from gpusample.core.edge_types import reverse_of, twins
from gpusample.datasets._split import lists_ids
from gpusample.graph.csr import End
from gpusample.prepared import frames, npy
from gpusample.prepared.contents import Chain, Contents, Edges, Nodes, Value, widths
from gpusample.prepared.scratch import Scratch
from gpusample.prepared.sorting import sort_edges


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


def undirected(contents: Contents, scratch: Scratch) -> Contents:
    """The graph with its missing reverse edges. Between two node types they get a `rev_` type."""
    result = dict(contents.edges)
    edge_types = [edge_type for edge_type in contents.edges if edge_type is not None]
    for edge_type, edges in contents.edges.items():
        if edge_type is not None and twins(edge_type, edge_types):
            continue
        if edge_type is None or edge_type[0] == edge_type[2]:
            picks = _one_way(edges, scratch)
            values = {k: _selected(v, [None, picks], scratch) for k, v in edges.values.items()}
            result[edge_type] = replace(edges, values=values, mirrored=picks)
        else:
            values = {key: value for key, value in edges.values.items() if value.sliced}
            result[reverse_of(edge_type)] = Edges(edges.targets, edges.sources, values)
    return replace(contents, edges=result)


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
    count = sum(len(rows if picks is None else picks) for picks in selections)

    def parts() -> Iterator[Tensor]:
        with scratch.bar("Copying edges", count) as bar:
            for block in itertools.chain(*(npy.blocks(rows, picks) for picks in selections)):
                yield block
                bar.update(len(block))

    return scratch.write(parts(), rows.dtype, (count, *rows.shape[1:]))


def _one_way(edges: Edges, scratch: Scratch) -> Tensor:
    """The numbers of the edges whose reverse is not in the list, in order."""
    count, num_nodes = edges.count, edges.targets.num_nodes
    dtypes = widths([num_nodes], [2 * count])
    both = Chain(edges.sources, edges.targets, None), Chain(edges.targets, edges.sources, None)
    relation, files = sort_edges(*both, dtypes, scratch, "Pairing edges")
    assert relation.edge_ids is not None
    arrays = relation.offsets.numpy(), relation.sources.numpy(), relation.edge_ids.numpy()

    paired = scratch.reserve((count,), torch.bool)
    seen_in = np.full(num_nodes, -1, arrays[1].dtype)
    cuts = np.searchsorted(arrays[0], np.arange(0, 2 * count, tuning.CHUNK_EDGES)).tolist()
    with scratch.bar("Finding one-way edges", 2 * count) as bar:
        for low, high in itertools.pairwise([*cuts, num_nodes]):
            _mark_paired(*arrays, relation.stride, low, high, seen_in, paired.numpy())
            bar.update(int(arrays[0][high] - arrays[0][low]))
    for file in (*files, paired):
        scratch.release(file).unlink()
    del relation, files, arrays

    starts = range(0, count, tuning.CHUNK_EDGES)
    parts = ((~paired[at : at + tuning.CHUNK_EDGES]).nonzero()[:, 0] + at for at in starts)
    return scratch.write(parts, torch.int64, [None])


@jit
def _mark_paired(
    offsets: np.ndarray,
    sources: np.ndarray,
    edge_ids: np.ndarray,
    stride: int,
    low: int,
    high: int,
    seen_in: np.ndarray,
    paired: np.ndarray,
) -> None:
    """Marks the edges whose reverse is in the list, among those reversed into rows [low, high).

    The sort is stable, so a row has its own edges first, and then the reversed ones.
    """
    count = len(paired)
    for row in range(low, high):
        for position in range(offsets[row], offsets[row + 1]):
            source, edge = sources[position * stride], edge_ids[position * stride]
            if edge < count:
                seen_in[source] = row
            elif seen_in[source] == row:
                paired[edge - count] = True
