"""One thread's buffers, and the hop loop's operations on the one batch that they hold."""

import ctypes
import itertools
from typing import Any

import numpy as np

from gpusample.backends.cpu.blocks import sort_edges
from gpusample.backends.cpu.native import call, helper, jit, prefetch_item
from gpusample.backends.cpu.rows import (
    Csr,
    Rule,
    Table,
    as_array,
    dense_table,
    emptied,
    enroll_nodes,
    has_space,
    hash_table,
    prefetch_entry,
    prefetch_row,
)
from gpusample.backends.cpu.sample import (
    BLOCK_ROWS,
    BlockBuffers,
    Edges,
    Members,
    Nodes,
    count_slots,
    emit_edges,
    sample_edges,
)
from gpusample.backends.cpu.seeds import BatchSeeds, SeedArrays
from gpusample.backends.protocol import Setup, stop_if_cancelled
from gpusample.core import tuning
from gpusample.core.capacity import SlotCounts, check_batch_size, is_dense
from gpusample.core.limits import LARGEST_BATCH
from gpusample.core.plan import Draw, Mirror, Step
from gpusample.core.random import derive
from gpusample.core.seeds import BatchGroup
from gpusample.core.subgraph import ABSENT, HopCounts, IdArray, Subgraph

_BITS_PER_NODE = 64
_BLOCK_EDGES = 128  # that pass the bitmap before they are relabelled
_EDGES_PER_CALL = 2**24  # then Python gets a turn, and can be interrupted
_ROWS_AHEAD = 4
_SIX, _LOW, _ONE = np.uint64(6), np.uint64(63), np.uint64(1)
_FIRST_CAPACITY = 4096
_BYTE: Any = ctypes.c_char  # a view through it gives an address sooner than NumPy does


def _id_array(array: np.ndarray) -> IdArray:
    return (ctypes.addressof(_BYTE.from_buffer(array)), array.itemsize) if len(array) else ABSENT


def _grown(array: np.ndarray, size: int, used: int) -> np.ndarray:
    """Return an array of at least `size` with the first `used` entries. An empty one stays so."""
    if not 0 < len(array) < size:
        return array
    check_batch_size(size)
    larger = np.empty(max(size, 2 * len(array)), array.dtype)
    larger[:used] = array[:used]
    return larger


class CpuWorkspace:
    """The CPU's `Workspace`. A group has one batch, so it is also the `Expander` and `Sampled`."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        shape, plan, seeds = setup.graph.shape, setup.plan, setup.seeds
        self._dtypes = shape.id_dtype, shape.offset_dtype
        id_dtype = as_array(None, shape.id_dtype).dtype
        self._no_edge_ids = as_array(None, shape.offset_dtype)
        self._csrs = [Csr.of(relation) for relation in setup.graph.relations]
        self._repeats = [as_array(csr.repeats) for csr in setup.graph.relations]
        self._rules = {
            step.rng_stream: Rule(
                step.shared_rng_stream if step.draw is Draw.LABOR else step.rng_stream,
                step.fanout,
                plan.replace,
                plan.newest,
                step.exclude,
                step.draw is Draw.INDUCED,
                step.fanout <= tuning.SHORT_ROW,
            )
            for step, _ in setup.capacity.steps
        }
        self._most_draws = {  # from one row
            step.rng_stream: step.fanout if step.fanout >= 0 else shape.max_degrees[step.relation]
            for step, _ in setup.capacity.steps
        }
        self._inputs = SeedArrays.of(seeds)

        self._nodes = [
            Nodes(
                np.empty(_FIRST_CAPACITY, id_dtype),
                np.empty(_FIRST_CAPACITY if plan.disjoint else 0, np.int32),
            )
            for _ in shape.num_nodes
        ]
        with_ids = {step.relation for step, _ in setup.capacity.steps if step.edge_ids}
        self._edges = [
            Edges(
                np.empty(_FIRST_CAPACITY, np.int32),
                np.empty(_FIRST_CAPACITY, np.int32),
                np.empty(_FIRST_CAPACITY if relation in with_ids else 0, self._no_edge_ids.dtype),
            )
            for relation in range(len(shape.ends))
        ]
        self._tables = [
            dense_table(size)
            if size and is_dense(size, most, plan.disjoint)
            else hash_table(_FIRST_CAPACITY, size)
            for size, most in zip(shape.num_nodes, setup.capacity.nodes, strict=True)
        ]
        self._scratch = self._new_scratch(_FIRST_CAPACITY)
        # The buffers' addresses by node type and then by relation, until a buffer is replaced.
        self._located: list[list[IdArray]] = []
        self._known = [0] * len(shape.num_nodes)
        self._whole = True  # false while a batch is being sampled, or if one was interrupted

    def sample(self, group: BatchGroup) -> "CpuWorkspace":
        batch_list, batch, _ = group
        self._tables = [
            emptied(old, used if self._whole else 2**31)
            for old, used in zip(self._tables, self._known, strict=True)
        ]
        self._whole = False
        self._key = np.uint64(derive(batch_list.key, batch_list.first + batch))
        positions = batch_list.order[batch_list.bounds[batch] : batch_list.bounds[batch + 1]]
        blocks = self._setup.plan.blocks
        self._hop_counts = hop_counts = HopCounts(len(self._nodes), len(self._edges), blocks)
        self._known, self._drawn = hop_counts.nodes, hop_counts.edges
        inputs = SeedArrays.of(batch_list.seeds) if batch_list.seeds else self._inputs
        self._batch_seeds = batch_seeds = BatchSeeds(
            self._setup, self._csrs, inputs, self._key, positions
        )
        for node_type, ids, seed_indices in batch_seeds.nodes:
            self._reserve_nodes(node_type, len(ids))
            nodes = self._nodes[node_type]
            nodes.ids[: len(ids)], nodes.seed_indices[: len(seed_indices)] = ids, seed_indices
            self._known[node_type] = len(ids)
            call(enroll_nodes, self._dtypes, self._tables[node_type], *nodes, len(ids), blocks)
        if batch_list.seeds and batch_list.seeds.input_ids is not None:
            batch_seeds.positions = as_array(batch_list.seeds.input_ids)[batch_seeds.positions]
        self._setup.plan.run(self)
        self._whole = True
        return self

    def freeze(self) -> None:
        self._hop_counts.freeze()

    def expand(self, step: Step) -> None:
        if step.draw is Draw.INDUCED and not self._setup.plan.disjoint:
            return self._scan(step)
        relation, source, target = step.relation, step.source, step.target
        csr, rule = self._csrs[relation], self._rules[step.rng_stream]
        begin, end = self._hop_counts.rows(step)
        members = self._members(source) if rule.induced and len(csr.by_source) else None
        weights = csr.weights if step.draw is Draw.WEIGHTED else None
        repeats = self._repeats[relation] if step.draw is Draw.LABOR else None
        if not rule.induced and (end - begin) * self._most_draws[step.rng_stream] > LARGEST_BATCH:
            rows = csr, rule, self._nodes[target], self._batch_seeds.records, begin, end
            check_batch_size(count_slots(*rows, self._scratch.ranges))
        row, edge = begin, self._drawn[relation]
        while row < end:
            stop_if_cancelled()
            row, self._known[source], self._drawn[relation], wanted = call(
                sample_edges,
                (self._dtypes, members is None, weights is None, repeats is None),
                csr,
                rule,
                self._key,
                self._nodes[target],
                self._batch_seeds.records,
                begin,
                row,
                end,
                self._batch_seeds.links,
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
                self._reserve_nodes(source, self._known[source] + (1 if rule.induced else wanted))
                self._reserve_slots(relation, wanted)
        while self._setup.plan.blocks and edge < self._drawn[relation]:
            stop_if_cancelled()
            hop = self._edges[relation], edge, self._drawn[relation]
            edge = call(sort_edges, self._dtypes, *hop, self._known[source], self._scratch.seen)

    def _scan(self, step: Step) -> None:
        """Run an induced step of a batch that is not disjoint."""
        relation, source, known = step.relation, step.source, self._known[step.source]
        self._reserve_nodes(source, known + 1)
        nodes, (row, end) = self._nodes[source], self._hop_counts.rows(step)
        bitmap = _new_bitmap(nodes.ids[:known], self._setup.graph.shape.num_nodes[source])
        rows = self._csrs[relation], self._rules[step.rng_stream], bitmap, self._nodes[step.target]
        while row < end:
            stop_if_cancelled()
            found = self._batch_seeds.links, self._tables[source], nodes, known
            out = self._edges[relation], self._drawn[relation], self._scratch.picks
            row, self._drawn[relation], wanted = call(
                _scan_rows, self._dtypes, *rows, row, end, *found, *out
            )
            self._reserve_slots(relation, wanted)

    def _reserve_slots(self, relation: int, wanted: int) -> None:
        self._reserve_edges(relation, self._drawn[relation] + wanted)
        if wanted > len(self._scratch.picks):
            self._scratch = self._new_scratch(2 * wanted)

    def _members(self, node_type: int) -> Members:
        ids, seed_indices = (array[: self._known[node_type]] for array in self._nodes[node_type])
        ends = np.cumsum(
            np.bincount(seed_indices + 1, minlength=len(self._batch_seeds.seed_inputs) + 1)
        )
        return Members(ids[np.argsort(seed_indices)].astype(np.int64), ends)

    @staticmethod
    def _new_scratch(slots: int) -> BlockBuffers:
        sizes = 2 * BLOCK_ROWS, slots, 6 * slots
        return BlockBuffers(*(np.empty(size, np.int64) for size in sizes))

    def _reserve_nodes(self, node_type: int, size: int) -> None:
        known, old = self._known[node_type], self._tables[node_type]
        if size > len(self._nodes[node_type].ids):
            self._located = []
            self._nodes[node_type] = Nodes(
                *(_grown(a, size, known) for a in self._nodes[node_type])
            )
        if not len(old.dense) and not has_space.py_func(old, size):
            self._tables[node_type] = hash_table(size, old.key_range)
            backwards = self._setup.plan.blocks
            enroll_nodes(self._tables[node_type], *self._nodes[node_type], known, backwards)

    def _reserve_edges(self, relation: int, size: int) -> None:
        drawn, self._located = self._drawn[relation], []
        self._edges[relation] = Edges(*(_grown(a, size, drawn) for a in self._edges[relation]))

    def drop_edges(self) -> None:
        self._hop_counts.drop_edges()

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
        self._reserve_edges(relation, len(arrays[0]))
        for buffer, array in zip(self._edges[relation], arrays, strict=True):
            buffer[: len(array)] = array
        self._drawn[relation] = len(arrays[0])

    def subgraph(self, batch: int) -> Subgraph:
        batch_seeds = self._batch_seeds
        if not self._located:
            self._located = [[*map(_id_array, own)] for own in (*self._nodes, *self._edges)]
        arrays = [
            *map(
                _id_array, (batch_seeds.positions, batch_seeds.seed_times, batch_seeds.seed_inputs)
            )
        ]
        for own, places in itertools.zip_longest(self._located, batch_seeds.places):
            arrays += own if places is None else (*own, _id_array(places))
        return Subgraph(
            len(batch_seeds.positions), arrays, self._hop_counts.ends(self._setup.plan.keeps_hops)
        )

    def needs(self) -> SlotCounts:
        return {}  # its buffers grow as they fill

    def release(self) -> None:
        """Do nothing, since the jobs have run by the time the next batch is sampled."""


def _new_bitmap(ids: np.ndarray, num_nodes: int) -> np.ndarray:
    """Return a bitmap whose size is a power of two, with a bit set for the low bits of each id."""
    words = min(num_nodes, _BITS_PER_NODE * len(ids)) // 64
    bitmap = np.zeros(1 << words.bit_length(), np.uint64)
    _set_bits(bitmap, ids)
    return bitmap


@jit
def _set_bits(bitmap: np.ndarray, ids: np.ndarray) -> None:
    for i in range(len(ids)):
        node = np.uint64(ids[i])
        bitmap[(node >> _SIX) & np.uint64(len(bitmap) - 1)] |= _ONE << (node & _LOW)


@helper
def _sift(rows: Csr, bitmap: np.ndarray, first: int, end: int, picks: np.ndarray, at: int) -> int:
    """Append the places in `sources` whose bits are set, with no branch to mispredict."""
    mask, stride, count = np.uint64(len(bitmap) - 1), np.uint64(rows.stride), np.uint64(at)
    place, stop = np.uint64(first) * stride, np.uint64(end) * stride
    while place < stop:
        node = np.uint64(rows.sources[place])
        picks[count] = place
        count += (bitmap[(node >> _SIX) & mask] >> (node & _LOW)) & _ONE
        place += stride
    return int(np.int64(count))


@jit
def _scan_rows(
    rows: Csr,
    rule: Rule,
    bitmap: np.ndarray,
    frontier: Nodes,
    row: int,
    end: int,
    links: Table,
    table: Table,
    nodes: Nodes,
    known: int,
    edges: Edges,
    drawn: int,
    picks: np.ndarray,
) -> tuple[int, int, int]:
    """Find the induced edges of the rows [row, end), until done, out of slots or out of time.

    A bitmap of the batch's nodes stays in the cache and turns most edges away. The others are
    relabelled like any step's edges, so the bitmap may have false positives. `nodes` must have a
    spare place.

    Return the next row, the number of edges, and the slots that the buffers must grow by (or 0).
    """
    work = 0
    while row < end and work < _EDGES_PER_CALL:
        at, free_slots = 0, min(len(picks), len(edges.sources) - drawn)
        while row < end and at < _BLOCK_EDGES and work < _EDGES_PER_CALL:
            prefetch_item(rows.offsets, frontier.ids[min(row + 4 * _ROWS_AHEAD, end - 1)])
            coming = frontier.ids[min(row + _ROWS_AHEAD, end - 1)]
            begin = np.int64(rows.offsets[coming])
            prefetch_row(rows, begin, rows.offsets[coming + 1] - begin)
            node = frontier.ids[row]
            first, last = int(np.int64(rows.offsets[node])), int(np.int64(rows.offsets[node + 1]))
            if at + last - first > free_slots:
                if not at:
                    return row, drawn, last - first
                break
            passed = _sift(rows, bitmap, first, last, picks, at)
            for slot in range(at, passed):
                place, edge = np.uint64(picks[np.uint64(slot)]), np.uint64(drawn + slot)
                source = picks[np.uint64(slot)] = rows.sources[place]
                edges.targets[edge] = row
                if len(edges.ids):
                    edges.ids[edge] = rows.edge_ids[place]
                prefetch_entry(table, source)
            at, row, work = passed, row + 1, work + 1 + last - first
        untimed = picks[:0]  # there are no records, since timed batches are disjoint
        _, drawn = emit_edges(
            rule, frontier, picks, at, links, untimed, table, nodes, known, edges, drawn
        )
    return row, drawn, 0
