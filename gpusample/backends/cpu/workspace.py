"""One thread's buffers, and the hop loop's operations on the one batch that they hold."""

import ctypes
import itertools
from typing import Any

import numpy as np

from gpusample.backends.cpu import induce, sample, scan, table
from gpusample.backends.cpu.listing import Inputs, Listing
from gpusample.backends.cpu.native import call
from gpusample.backends.cpu.rows import Csr, Rule, as_array
from gpusample.backends.cpu.sample import Scratch
from gpusample.backends.protocol import Setup
from gpusample.core import tuning
from gpusample.core.cancel import stop_if_cancelled
from gpusample.core.capacity import LARGEST_BATCH, SlotCounts, check_batch_size, is_dense
from gpusample.core.keys import derive
from gpusample.core.plan import Draw, Mirror, Step
from gpusample.core.seeds import Group
from gpusample.core.subgraph import ABSENT, IdArray, Subgraph, Tally

_FIRST_ROOM = 4096
_BYTE: Any = ctypes.c_char  # a view through it gives an address sooner than NumPy does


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


class CpuWorkspace:
    """A workspace whose groups have one batch, so that it is its own expander and result too."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        shape, plan, seeds = setup.graph.shape, setup.plan, setup.seeds
        self._dtypes = shape.id_dtype, shape.offset_dtype
        id_dtype = as_array(None, shape.id_dtype).dtype
        self._no_edge_ids = as_array(None, shape.offset_dtype)
        self._csrs = [Csr.of(relation) for relation in setup.graph.relations]
        self._repeats = [as_array(csr.repeats) for csr in setup.graph.relations]
        self._rules = {
            step.salt: Rule(
                step.shared_salt if step.draw is Draw.LABOR else step.salt,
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
            step.salt: step.fanout if step.fanout >= 0 else shape.max_degrees[step.relation]
            for step, _ in setup.capacity.steps
        }
        self._inputs = Inputs.of(seeds)

        self._nodes = [
            sample.Nodes(
                np.empty(_FIRST_ROOM, id_dtype),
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
        self._located: list[list[IdArray]] = []  # those buffers by part, until one is replaced
        self._known = [0] * len(shape.num_nodes)
        self._whole = True  # false while a batch is being sampled, or if one was interrupted

    def sample(self, group: Group) -> "CpuWorkspace":
        run, batch, _ = group
        self._tables = [
            table.emptied(old, used if self._whole else 2**31)
            for old, used in zip(self._tables, self._known, strict=True)
        ]
        self._whole = False
        self._key = np.uint64(derive(run.key, run.first + batch))
        positions = run.order[run.bounds[batch] : run.bounds[batch + 1]]
        self._tally = tally = Tally(len(self._nodes), len(self._edges))
        self._known, self._drawn = tally.nodes, tally.edges
        inputs = Inputs.of(run.seeds) if run.seeds else self._inputs
        self._listing = listing = Listing(self._setup, self._csrs, inputs, self._key, positions)
        for node_type, ids, owners in listing.nodes:
            self._room_for_nodes(node_type, len(ids))
            nodes = self._nodes[node_type]
            nodes.ids[: len(ids)], nodes.owners[: len(owners)] = ids, owners
            self._known[node_type] = len(ids)
            call(table.enroll_nodes, self._dtypes, self._tables[node_type], *nodes, len(ids))
        if run.seeds and run.seeds.input_ids is not None:
            listing.positions = as_array(run.seeds.input_ids)[listing.positions]
        self._setup.plan.run(self)
        self._whole = True
        return self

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
            rows = csr, rule, self._nodes[target], self._listing.records, begin, end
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
                self._listing.records,
                begin,
                row,
                end,
                self._listing.links,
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
            found = self._listing.links, self._tables[source], nodes, known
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
        ends = np.cumsum(np.bincount(owners + 1, minlength=len(self._listing.owner_inputs) + 1))
        return induce.Members(ids[np.argsort(owners)].astype(np.int64), ends)

    @staticmethod
    def _new_scratch(slots: int) -> Scratch:
        sizes = 2 * sample.BLOCK_ROWS, slots, 6 * slots
        return Scratch(*(np.empty(size, np.int64) for size in sizes))

    def _room_for_nodes(self, node_type: int, size: int) -> None:
        known, old = self._known[node_type], self._tables[node_type]
        if size > len(self._nodes[node_type].ids):
            self._located = []
            self._nodes[node_type] = sample.Nodes(
                *(_grown(a, size, known) for a in self._nodes[node_type])
            )
        if not len(old.dense) and not table.has_room.py_func(old, size):
            self._tables[node_type] = table.hash_table(size, old.key_range)
            table.enroll_nodes(self._tables[node_type], *self._nodes[node_type], known)

    def _room_for_edges(self, relation: int, size: int) -> None:
        drawn, self._located = self._drawn[relation], []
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
        listing = self._listing
        if not self._located:
            self._located = [[*map(_id_array, own)] for own in (*self._nodes, *self._edges)]
        arrays = [*map(_id_array, (listing.positions, listing.owner_times, listing.owner_inputs))]
        for own, places in itertools.zip_longest(self._located, listing.places):
            arrays += own if places is None else (*own, _id_array(places))
        return Subgraph(
            len(listing.positions), arrays, self._tally.ends(self._setup.plan.keeps_hops)
        )

    def needs(self) -> SlotCounts:
        return {}  # its buffers grow as they fill

    def release(self) -> None:
        """Nothing to do: the jobs have run by the time the next batch is sampled."""
