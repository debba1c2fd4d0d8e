"""One thread's buffers, and the hop loop's operations on the one batch that they hold."""

import ctypes
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusample.backends.cpu import induce, sample, scan, table
from gpusample.backends.cpu.native import call
from gpusample.backends.cpu.rows import Csr, Rule
from gpusample.backends.cpu.sample import Scratch
from gpusample.backends.cpu.seeds import Pool, draw_negatives, find_true_negatives
from gpusample.backends.cpu.walker import Walker
from gpusample.backends.protocol import Setup
from gpusample.core import tuning
from gpusample.core.cancel import stop_if_cancelled
from gpusample.core.capacity import LARGEST_BATCH, SlotCounts, check_batch_size, is_dense
from gpusample.core.keys import derive
from gpusample.core.plan import Draw, Mirror, Step
from gpusample.core.seeds import Group, LinkSeeds, MixedSeeds, Seeds, WalkSeeds
from gpusample.core.subgraph import ABSENT, IdArray, Subgraph, Tally

_NO_INT32, _NO_INT64 = np.zeros(0, np.int32), np.zeros(0, np.int64)
_FIRST_ROOM = 4096
_BYTE: Any = ctypes.c_char  # a view through it gives an address sooner than NumPy does


def as_array(tensor: Tensor | None, dtype: torch.dtype = torch.int64) -> np.ndarray:
    """Compiled code takes an empty array for none, so that it is compiled once for both."""
    if tensor is not None:
        return tensor.numpy()
    return _NO_INT32 if dtype == torch.int32 else _NO_INT64


def _id_array(array: np.ndarray) -> IdArray:
    return (ctypes.addressof(_BYTE.from_buffer(array)), array.itemsize) if len(array) else ABSENT


def _grown(array: np.ndarray, size: int, used: int) -> np.ndarray:
    """An array of at least `size`, with the first `used` entries kept. An empty one stays so."""
    if not 0 < len(array) < size:
        return array
    check_batch_size(size)
    larger = np.empty(max(size, 2 * len(array)), array.dtype)
    larger[:used] = array[:used]
    return larger


class Inputs(NamedTuple):
    """Some seeds, with their tensors as arrays."""

    seeds: Seeds
    ids: list[np.ndarray]  # by side
    times: np.ndarray
    pools: list[Pool | None]

    @classmethod
    def of(cls, seeds: Seeds) -> "Inputs":
        pools = [
            Pool(pool.size, *map(as_array, (pool.nodes, pool.times, pool.weights)))
            if pool
            else None
            for pool in [side.pool for side in seeds.sides]
        ]
        return cls(seeds, [as_array(s.ids) for s in seeds.sides], as_array(seeds.times), pools)


class CpuWorkspace:
    """A workspace whose groups have one batch, so that it is its own expander and result too."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        shape, plan, seeds = setup.graph.shape, setup.plan, setup.seeds
        self._dtypes = shape.id_dtype, shape.offset_dtype
        self._id_dtype = as_array(None, shape.id_dtype).dtype
        self._no_edge_ids = as_array(None, shape.offset_dtype)
        self._csrs = [
            Csr(
                as_array(csr.offsets),
                as_array(csr.sources),
                as_array(csr.edge_ids, shape.offset_dtype),
                as_array(csr.times),
                as_array(csr.weights),
                as_array(csr.by_source, shape.offset_dtype),
                csr.stride,
            )
            for csr in setup.graph.relations
        ]
        self._repeats = [as_array(csr.repeats) for csr in setup.graph.relations]
        self._rules = {
            step.salt: Rule(
                step.shared_salt if step.draw is Draw.LABOR else step.salt,
                step.fanout,
                plan.replace,
                plan.newest,
                plan.window,
                step.exclude,
                step.draw is Draw.INDUCED,
                step.fanout <= tuning.SHORT_ROW,
            )
            for step, _ in setup.capacity.steps
        }
        self._most_draws = {  # from one row
            step.salt: step.fanout if step.fanout >= 0 else shape.max_degrees[step.relation]
            for step, _ in setup.capacity.steps
        }
        self._inputs = Inputs.of(seeds)

        self._nodes = [
            sample.Nodes(
                np.empty(_FIRST_ROOM, self._id_dtype),
                np.empty(_FIRST_ROOM * plan.disjoint, np.int32),
            )
            for _ in shape.num_nodes
        ]
        with_ids = {step.relation for step, _ in setup.capacity.steps if step.edge_ids}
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
            for size, most in zip(shape.num_nodes, setup.capacity.nodes, strict=True)
        ]
        self._scratch = self._new_scratch(_FIRST_ROOM)
        self._known = [0] * len(shape.num_nodes)
        self._whole = True  # false while a batch is being sampled, or if one was interrupted
        self._links = table.NO_TABLE
        self._owner_times, self._owner_inputs = _NO_INT64, _NO_INT32
        self._places: list[np.ndarray] = [_NO_INT32] * len(shape.num_nodes)

    def sample(self, group: Group) -> "CpuWorkspace":
        run, batch, _ = group
        self._tables = [
            table.emptied(old, used if self._whole else 2**31)
            for old, used in zip(self._tables, self._known, strict=True)
        ]
        self._whole = False
        self._key = np.uint64(derive(run.key, run.first + batch))
        self._positions = run.order[run.bounds[batch] : run.bounds[batch + 1]]
        self._tally = tally = Tally(len(self._nodes), len(self._edges))
        self._known, self._drawn = tally.nodes, tally.edges
        inputs = Inputs.of(run.seeds) if run.seeds else self._inputs
        for node_type, ids, owners in self._list_seeds(inputs) if len(self._positions) else ():
            self._room_for_nodes(node_type, len(ids))
            nodes = self._nodes[node_type]
            nodes.ids[: len(ids)], nodes.owners[: len(owners)] = ids, owners
            self._known[node_type] = len(ids)
            call(table.enroll_nodes, self._dtypes, self._tables[node_type], *nodes, len(ids))
        if run.seeds and run.seeds.input_ids is not None:
            self._positions = as_array(run.seeds.input_ids)[self._positions]
        self._setup.plan.run(self)
        self._whole = True
        return self

    def _list_seeds(self, inputs: Inputs) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """Each seeded node type with its first nodes and their owners."""
        seeds, size = inputs.seeds, len(self._positions)
        if isinstance(seeds, WalkSeeds):
            return [(0, self._list_walks(size * seeds.roots, seeds.length), _NO_INT32)]
        by_side = [self._positions] * len(seeds.sides)
        if isinstance(seeds, MixedSeeds):
            self._positions, starts, _ = seeds.arrange(self._positions, (0, size))
            by_side = np.split(self._positions, starts[1:, 0])
        times = inputs.times[self._positions] if len(inputs.times) else _NO_INT64
        lists = [ids[at] if len(ids) else at for ids, at in zip(inputs.ids, by_side, strict=True)]
        links = seeds if isinstance(seeds, LinkSeeds) else None
        if links and any(links.exclude):
            sources = self._setup.graph.shape.num_nodes[seeds.sides[0].node_type]
            self._links = table.hash_table(size, sources)
            table.enroll_nodes(self._links, *lists, size)
        for side, pool in enumerate(inputs.pools):
            if pool:
                negatives = np.empty(seeds.negatives(size), np.int64)
                draw_negatives(pool, self._key, side, times, negatives)
                lists[side] = np.concatenate((lists[side], negatives))
        if links and links.avoided is not None:
            self._avoid_edges(links, self._csrs[links.avoided], inputs.pools, times, *lists)
        if self._setup.plan.disjoint and links:
            numbers = [np.arange(len(ids), dtype=np.int32) % size for ids in lists]
            self._owner_inputs = np.concatenate(numbers)
            self._owner_times = times[self._owner_inputs] if len(times) else _NO_INT64
        elif self._setup.plan.disjoint:
            self._owner_inputs, self._owner_times = np.arange(size, dtype=np.int32), times

        node_types = [side.node_type for side in seeds.sides]
        if len(node_types) == 2 and node_types[0] == node_types[1]:
            node_types, lists = node_types[:1], [np.concatenate(lists)]
        listed, first_owner = [], 0
        for node_type, ids in zip(node_types, lists, strict=True):
            owners = _NO_INT32
            if links and links.merged:
                ids, self._places[node_type] = np.unique(ids, return_inverse=True)
            elif self._setup.plan.disjoint:
                places = self._places[node_type] = np.arange(len(ids), dtype=np.int32)
                owners, first_owner = places + first_owner, first_owner + len(ids)
                if links and links.triplets and node_type == node_types[-1]:
                    block = places[-seeds.negatives(size) :]
                    block[:] = block.reshape(-1, size).T.flatten()
            listed.append((node_type, ids, owners))
        return listed

    def _list_walks(self, count: int, length: int) -> np.ndarray:
        """The twin of `list_walks`, and the merge that follows it."""
        graph, roots = self._setup.graph, np.empty(count, np.int64)
        everywhere = Pool(graph.shape.num_nodes[0], _NO_INT64, _NO_INT64, _NO_INT64)
        draw_negatives(everywhere, self._key, 0, _NO_INT64, roots)
        walks = np.empty((count, length + 1), np.int64)
        walks[:, 0] = roots
        Walker(graph.relations[0]).fill(derive(int(self._key), 1), walks, 0, count)
        nodes = walks.astype(self._id_dtype).ravel()
        nodes.sort()
        return nodes[np.diff(nodes, prepend=-1) != 0]

    def _avoid_edges(
        self,
        links: LinkSeeds,
        csr: Csr,
        pools: list[Pool | None],
        times: np.ndarray,
        *lists: np.ndarray,
    ) -> None:
        """Redraws the negatives at the ends of both sides' lists that are edges."""
        size, number = len(self._positions), 0
        sources, targets = lists[0][size:], lists[1][size:]
        if links.triplets:
            sources = lists[0][links.input_of(np.arange(len(targets)), size)]
        while number < len(targets):
            stop_if_cancelled()
            arguments = csr, *pools, self._key, times, sources, targets, number
            number, stuck = find_true_negatives(*arguments)
            if stuck:
                raise links.stuck(number, self._positions)

    def freeze(self) -> None:
        self._tally.freeze()

    def expand(self, step: Step) -> None:
        if step.draw is Draw.INDUCED and not self._setup.plan.disjoint:
            return self._scan(step)
        relation, source, target = step.relation, step.source, step.target
        csr, rule = self._csrs[relation], self._rules[step.salt]
        begin, end = self._tally.rows(step)
        members = self._members(source) if rule.induced and len(csr.by_source) else None
        weights = csr.weights if step.draw is Draw.WEIGHTED else None
        repeats = self._repeats[relation] if step.draw is Draw.LABOR else None
        if not rule.induced and (end - begin) * self._most_draws[step.salt] > LARGEST_BATCH:
            rows = csr, rule, self._nodes[target], self._owner_times, begin, end
            check_batch_size(sample.count_slots(*rows, self._scratch.ranges))
        row = begin
        while row < end:
            stop_if_cancelled()
            row, self._known[source], self._drawn[relation], wanted = call(
                sample.sample_edges,
                (self._dtypes, members is None, weights is None, repeats is None),
                csr,
                rule,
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
                members,
                weights,
                repeats,
                self._scratch,
            )
            if wanted:
                self._room_for_nodes(source, self._known[source] + (1 if rule.induced else wanted))
                self._room_for_slots(relation, wanted)

    def _scan(self, step: Step) -> None:
        relation, source, known = step.relation, step.source, self._known[step.source]
        self._room_for_nodes(source, known + 1)
        nodes, (row, end) = self._nodes[source], self._tally.rows(step)
        bitmap = scan.new_bitmap(nodes.ids[:known], self._setup.graph.shape.num_nodes[source])
        rows = self._csrs[relation], self._rules[step.salt], bitmap, self._nodes[step.target]
        while row < end:
            stop_if_cancelled()
            found = self._links, self._tables[source], nodes, known
            out = self._edges[relation], self._drawn[relation], self._scratch.picks
            row, self._drawn[relation], wanted = call(
                scan.scan_rows, self._dtypes, *rows, row, end, *found, *out
            )
            self._room_for_slots(relation, wanted)

    def _room_for_slots(self, relation: int, wanted: int) -> None:
        self._room_for_edges(relation, self._drawn[relation] + wanted)
        if wanted > len(self._scratch.picks):
            self._scratch = self._new_scratch(2 * wanted)

    def _members(self, node_type: int) -> induce.Members:
        ids, owners = (array[: self._known[node_type]] for array in self._nodes[node_type])
        ends = np.cumsum(np.bincount(owners + 1, minlength=len(self._owner_inputs) + 1))
        return induce.Members(ids[np.argsort(owners)].astype(np.int64), ends)

    @staticmethod
    def _new_scratch(slots: int) -> Scratch:
        sizes = 2 * sample.BLOCK_ROWS, slots, 6 * slots
        return Scratch(*(np.empty(size, np.int64) for size in sizes))

    def _room_for_nodes(self, node_type: int, size: int) -> None:
        known, old = self._known[node_type], self._tables[node_type]
        if size > len(self._nodes[node_type].ids):
            self._nodes[node_type] = sample.Nodes(
                *(_grown(a, size, known) for a in self._nodes[node_type])
            )
        if not len(old.dense) and not table.has_room.py_func(old, size):
            self._tables[node_type] = table.hash_table(size, old.key_range)
            table.enroll_nodes(self._tables[node_type], *self._nodes[node_type], known)

    def _room_for_edges(self, relation: int, size: int) -> None:
        drawn = self._drawn[relation]
        self._edges[relation] = sample.Edges(
            *(_grown(a, size, drawn) for a in self._edges[relation])
        )

    def drop_edges(self) -> None:
        self._tally.drop_edges()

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

    def subgraph(self, batch: int) -> Subgraph:
        arrays = [self._positions, self._owner_times, self._owner_inputs]
        for nodes, places in zip(self._nodes, self._places, strict=True):
            arrays += *nodes, places
        for edges in self._edges:
            arrays += edges
        ends = self._tally.ends(self._setup.plan.keeps_hops)
        return Subgraph(len(self._positions), [*map(_id_array, arrays)], ends)

    def needs(self) -> SlotCounts:
        return {}  # its buffers grow as they fill

    def release(self) -> None:
        """Nothing to do: the jobs have run by the time the next batch is sampled."""
