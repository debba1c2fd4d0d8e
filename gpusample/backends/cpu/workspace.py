"""One thread's buffers, and the hop loop's operations on the one batch that they hold."""

import ctypes
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpusample.backends.cpu import sample, table
from gpusample.backends.cpu.native import call
from gpusample.backends.cpu.seeds import Pool, draw_negatives
from gpusample.backends.protocol import Task
from gpusample.core import tuning
from gpusample.core.cancel import stop_if_cancelled
from gpusample.core.capacity import check_batch_size, is_dense
from gpusample.core.keys import derive
from gpusample.core.plan import Mirror, Step
from gpusample.core.seeds import Group
from gpusample.core.subgraph import ABSENT, Column, Edges, Nodes, Subgraph

_NO_INT32, _NO_INT64 = np.zeros(0, np.int32), np.zeros(0, np.int64)
_FIRST_ROOM = 4096
_BYTE: Any = ctypes.c_char  # a view through it gives an address sooner than NumPy does


def as_array(tensor: Tensor | None, dtype: torch.dtype = torch.int64) -> np.ndarray:
    """Compiled code takes an empty array for none, so that it is compiled once for both."""
    if tensor is not None:
        return tensor.numpy()
    return _NO_INT32 if dtype == torch.int32 else _NO_INT64


def _column(array: np.ndarray) -> Column:
    return (ctypes.addressof(_BYTE.from_buffer(array)), array.itemsize) if len(array) else ABSENT


def _grown(array: np.ndarray, size: int, used: int) -> np.ndarray:
    """An array of at least `size`, with the first `used` entries kept. An empty one stays so."""
    if not 0 < len(array) < size:
        return array
    check_batch_size(size)
    larger = np.empty(max(size, 2 * len(array)), array.dtype)
    larger[:used] = array[:used]
    return larger


class CpuWorkspace:
    """Plays every role in the protocol: its groups have one batch, which it samples at once."""

    def __init__(self, task: Task) -> None:
        self._task = task
        shape, plan, seeds = task.graph.shape, task.plan, task.seeds
        self._dtypes = shape.id_dtype, shape.offset_dtype
        self._id_dtype = as_array(None, shape.id_dtype).dtype
        self._no_edge_ids = as_array(None, shape.offset_dtype)
        self._rows = [
            sample.Rows(
                as_array(rows.offsets),
                as_array(rows.sources),
                as_array(rows.edge_ids, shape.offset_dtype),
                as_array(rows.times),
                as_array(rows.weights),
                rows.stride,
            )
            for rows in task.graph.relations
        ]
        self._rules = {
            step.salt: sample.Rule(
                step.salt,
                step.fanout,
                plan.replace,
                plan.newest,
                plan.window,
                step.exclude,
                step.weighted,
                step.closed,
                step.fanout <= tuning.SHORT_ROW,
            )
            for step, _ in task.capacity.steps
        }
        self._side_ids = [as_array(side.ids) for side in seeds.sides]
        self._input_times = as_array(seeds.times)
        self._pools = [
            pool and Pool(pool.size, *map(as_array, (pool.nodes, pool.times, pool.weights)))
            for pool in (side.pool for side in seeds.sides)
        ]

        self._nodes = [
            sample.Nodes(
                np.empty(_FIRST_ROOM, self._id_dtype),
                np.empty(_FIRST_ROOM * plan.disjoint, np.int32),
            )
            for _ in shape.num_nodes
        ]
        with_ids = {step.relation for step, _ in task.capacity.steps if step.edge_ids}
        self._edges = [
            sample.Edges(
                np.empty(_FIRST_ROOM, np.int32),
                np.empty(_FIRST_ROOM, np.int32),
                np.empty(_FIRST_ROOM * (relation in with_ids), self._no_edge_ids.dtype),
            )
            for relation in range(len(shape.ends))
        ]
        self._tables = [
            table.dense_table(size)
            if size and is_dense(size, most, plan.disjoint)
            else table.hash_table(_FIRST_ROOM, size)
            for size, most in zip(shape.num_nodes, task.capacity.nodes, strict=True)
        ]
        self._scratch = self._new_scratch(_FIRST_ROOM)
        self._known = [0] * len(shape.num_nodes)
        self._whole = True  # false while a batch is being sampled, or if one was interrupted
        self._links = table.NO_TABLE
        self._owner_times, self._owner_inputs = _NO_INT64, _NO_INT32
        self._places: list[np.ndarray] = [_NO_INT32] * len(shape.num_nodes)

    def plant(self, group: Group) -> "CpuWorkspace":
        run, batch, _ = group
        self._tables = [
            table.emptied(old, used if self._whole else 2**31)
            for old, used in zip(self._tables, self._known, strict=True)
        ]
        self._whole = False
        self._key = np.uint64(derive(run.key, run.first + batch))
        self._positions = run.order[run.bounds[batch] : run.bounds[batch + 1]]
        self._known, self._drawn = [0] * len(self._nodes), [0] * len(self._edges)
        self._node_levels = [self._known.copy()]
        self._edge_levels: list[list[int]] = []
        for kind, ids, owners in self._list_seeds() if len(self._positions) else ():
            self._room_for_nodes(kind, len(ids))
            nodes = self._nodes[kind]
            nodes.ids[: len(ids)], nodes.owners[: len(owners)] = ids, owners
            self._known[kind] = len(ids)
            call(table.enroll_nodes, self._dtypes, self._tables[kind], *nodes, len(ids))
        return self

    def __enter__(self) -> "CpuWorkspace":
        return self

    def __exit__(self, *error: object) -> None:
        return None

    def _list_seeds(self) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """Each seeded node type with its first nodes and their owners."""
        seeds, positions, size = self._task.seeds, self._positions, len(self._positions)
        times = self._input_times[positions] if len(self._input_times) else _NO_INT64
        lists = [ids[positions] if len(ids) else positions for ids in self._side_ids]
        if seeds.excluded:
            sources = self._task.graph.shape.num_nodes[seeds.sides[0].node_type]
            self._links = table.hash_table(size, sources)
            table.enroll_nodes(self._links, *lists, size)
        for side, pool in enumerate(self._pools):
            if pool:
                negatives = np.empty(seeds.negatives(size), np.int64)
                draw_negatives(pool, self._key, side, times, negatives)
                lists[side] = np.concatenate((lists[side], negatives))
        if self._task.plan.disjoint:
            inputs = [np.arange(len(ids), dtype=np.int32) % size for ids in lists]
            self._owner_inputs = np.concatenate(inputs)
            self._owner_times = times[self._owner_inputs] if len(times) else _NO_INT64

        kinds = [side.node_type for side in seeds.sides]
        if len(kinds) == 2 and kinds[0] == kinds[1]:
            kinds, lists = kinds[:1], [np.concatenate(lists)]
        listed, first_owner = [], 0
        for kind, ids in zip(kinds, lists, strict=True):
            owners = _NO_INT32
            if seeds.merged:
                ids, self._places[kind] = np.unique(ids, return_inverse=True)
            elif self._task.plan.disjoint:
                places = self._places[kind] = np.arange(len(ids), dtype=np.int32)
                owners, first_owner = places + first_owner, len(ids)
                if seeds.triplets and kind == kinds[-1]:
                    block = places[-seeds.negatives(size) :]
                    block[:] = block.reshape(-1, size).T.flatten()
            listed.append((kind, ids, owners))
        return listed

    def freeze(self) -> None:
        self._node_levels.append(list(self._known))
        self._edge_levels.append(list(self._drawn))

    def expand(self, step: Step) -> None:
        relation, source, target = step.relation, step.source, step.target
        begin, end = self._node_levels[-2][target], self._node_levels[-1][target]
        if step.closed:
            begin, end = 0, self._known[target]
        row = begin
        while row < end:
            stop_if_cancelled()
            row, self._known[source], self._drawn[relation], wanted = call(
                sample.sample_edges,
                self._dtypes,
                self._rows[relation],
                self._rules[step.salt],
                self._key,
                self._nodes[target],
                self._owner_times,
                begin,
                row,
                end,
                self._links,
                self._tables[source],
                self._nodes[source],
                self._known[source],
                self._edges[relation],
                self._drawn[relation],
                self._scratch,
            )
            if wanted:
                self._room_for_nodes(source, self._known[source] + wanted)
                self._room_for_edges(relation, self._drawn[relation] + wanted)
                if wanted > len(self._scratch.picks):
                    self._scratch = self._new_scratch(2 * wanted)

    @staticmethod
    def _new_scratch(slots: int) -> sample.Scratch:
        sizes = 2 * sample.BLOCK_ROWS, slots, 4 * slots
        return sample.Scratch(*(np.empty(size, np.int64) for size in sizes))

    def _room_for_nodes(self, kind: int, size: int) -> None:
        known, old = self._known[kind], self._tables[kind]
        if size > len(self._nodes[kind].ids):
            self._nodes[kind] = sample.Nodes(*(_grown(a, size, known) for a in self._nodes[kind]))
        if not len(old.dense) and not table.has_room.py_func(old, size):
            self._tables[kind] = table.hash_table(2 * size, old.key_range)
            table.enroll_nodes(self._tables[kind], *self._nodes[kind], known)

    def _room_for_edges(self, relation: int, size: int) -> None:
        drawn = self._drawn[relation]
        self._edges[relation] = sample.Edges(
            *(_grown(a, size, drawn) for a in self._edges[relation])
        )

    def drop_edges(self) -> None:
        self._drawn = [0] * len(self._edges)

    def mirror(self, mirror: Mirror) -> None:
        edges, size = self._edges[mirror.relation], self._drawn[mirror.relation]
        partner, partner_size = self._edges[mirror.partner], self._drawn[mirror.partner]
        targets = np.concatenate((edges.targets[:size], partner.sources[:partner_size]))
        sources = np.concatenate((edges.sources[:size], partner.targets[:partner_size]))
        _, firsts = np.unique(targets.astype(np.int64) << 32 | sources, return_index=True)
        ids = edges.ids[firsts % max(size, 1)] if mirror.edge_ids else self._no_edge_ids
        self._replace_edges(mirror.relation, sources[firsts], targets[firsts], ids)
        if mirror.mutual:
            self._replace_edges(mirror.partner, targets[firsts], sources[firsts], ids)

    def _replace_edges(self, relation: int, *arrays: np.ndarray) -> None:
        self._room_for_edges(relation, len(arrays[0]))
        for buffer, array in zip(self._edges[relation], arrays, strict=True):
            buffer[: len(array)] = array
        self._drawn[relation] = len(arrays[0])

    def close(self) -> "CpuWorkspace":
        self.freeze()
        self._whole = True
        return self

    def subgraph(self, batch: int) -> Subgraph:
        levels = self._node_levels[1:]
        hops = self._edge_levels[1:] if self._task.plan.keeps_hops else self._edge_levels[-1:]
        return Subgraph(
            len(self._positions),
            _column(self._positions),
            _column(self._owner_times),
            _column(self._owner_inputs),
            [
                Nodes(
                    [level[kind] for level in levels], *map(_column, (*nodes, self._places[kind]))
                )
                for kind, nodes in enumerate(self._nodes)
            ],
            [
                Edges([level[relation] for level in hops], *map(_column, edges))
                for relation, edges in enumerate(self._edges)
            ],
        )

    def release(self) -> None:
        """Nothing to do: the jobs have run by the time the next batch is planted."""
