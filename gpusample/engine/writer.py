"""Turns a sampled subgraph into tensors of its own, padded to fixed shapes if that is asked for.

What is to be written is worked out once, so that a batch costs its allocations and one call. Lists
by type have the node types first and then the relations, and a `type_index` is a position in such a
list.

Each hop is padded separately, and the seeds count as a hop of nodes. Each hop of nodes keeps at
least one padding node, for the padding edges of that hop to end on.
"""

import itertools
import math
import operator
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusample.backends.protocol import FILL, IDS, Backend, Extent, Job, Layout, Setup, Workspace
from gpusample.core import subgraph as ids
from gpusample.core.changes import mark
from gpusample.core.graph import Shape
from gpusample.core.plan import Freeze
from gpusample.core.seeds import LinkSeeds
from gpusample.core.subgraph import IdArray, Subgraph, array_number
from gpusample.storage.stores import DenseStore

Sizes = list[list[int]]  # by type, then by hop
CALIBRATION_BATCHES = 16
_DEVIATIONS, _MARGIN = 5, 1.02
_GROWTH = 1.25  # from one shape to the next larger
_MULTIPLE = 8
Fields = dict[str, Any]  # under PyG's names: tensors, counts, and whatever the user has stored
_INDICES = ("edge_index", "edge_label_index", "src_index", "dst_pos_index", "dst_neg_index")
_ONES = {torch.bool: 1, torch.float32: 0x3F800000}
# Extents are numbered: one for each type, and then these, or else the inputs' and one for each seed
# list or each hop of blocks.
_INPUTS, _NEGATIVES, _LINKS, _POSITIVES = range(4)


class Batch(NamedTuple):
    """A batch as plain tensors. Lists by type have the node types first, then the relations."""

    sampled: list[Fields]  # what sampling has made
    attributes: list[Fields]  # by type
    inputs: Fields  # what describes its seeds or links
    size: int  # inputs
    outputs: list[Tensor]  # all that the writer has allocated
    seed_lists: Sequence[Fields] = ()  # in place of `inputs`, if those are of several types


class BatchContents(NamedTuple):
    """What a batch is to hold, beyond what every batch does."""

    id_dtype: torch.dtype
    stores: list[dict[str, DenseStore]]  # by type
    edge_ids: list[bool]  # by relation: whether `e_id` is written
    input_ids: DenseStore | None  # by position; else the positions themselves
    labels: DenseStore | None
    padding: "Padding | None"
    edges_reversed: bool  # whether edges are written against the direction they were sampled in


class BatchWriter:
    """A function from a `Subgraph` to a `Batch`, whose tensors the back end fills all at once."""

    def __init__(self, backend: Backend, setup: Setup, contents: BatchContents) -> None:
        self.backend, self.setup, self.contents = backend, setup, contents
        self.padding = contents.padding
        shape = setup.graph.shape
        self._num_node_types, self._num_types = len(shape.num_nodes), len(contents.stores)
        self._links = setup.seeds if isinstance(setup.seeds, LinkSeeds) else None
        self._mixed = setup.seeds.seed_lists if setup.seeds.are_mixed else ()
        self._blocks = setup.plan.operations.count(Freeze()) if setup.plan.blocks else 0
        self._jobs: list[Job] = []
        self._shapes: list[tuple[tuple[int, ...], int, tuple[int, ...], torch.dtype]] = []
        # An output's `place` numbers its dict: each type's, each type's attributes', the inputs',
        # and each seed list's if the seeds are of several types.
        self._blanks: list[Fields] = [{} for _ in range(2 * self._num_types + 1 + len(self._mixed))]
        self._keys: list[tuple[int, str]] = []
        self._counts: list[tuple[int, str]] = []  # the types that report their hops' sizes
        self._reads: list[tuple[DenseStore, int]] = []  # with their extents

        for type_index in range(self._num_node_types):
            self._add_nodes(type_index, contents)
        for type_index in range(self._num_node_types, self._num_types):
            self._add_edges(type_index, contents)
        self._add_inputs(contents)
        # On a GPU, `trim` would have to wait to look at these.
        marks = backend.device.type == "cuda" and not contents.edges_reversed
        self._marked = [key for key in self._keys if marks and key[1] in _INDICES]
        self._write = backend.writer(self._jobs, self._padded_hops())

    def __call__(self, subgraph: Subgraph) -> Batch:
        size, arrays, ends = subgraph
        extents: list[Extent]
        if self.padding:
            extents, ends = self.padding.fit(ends)
            padded_inputs = max(self.padding.inputs, size)
            extents.append((padded_inputs, (size, padded_inputs)))
        else:
            extents, padded_inputs = [(own[-1] if own else 0, ()) for own in ends], size
            extents.append((size, ()))
        if self._links:
            arrays = self._locate_links(self._links, subgraph, padded_inputs, extents)
        elif self._mixed:
            arrays = self._locate_lists(subgraph, padded_inputs, extents)
        elif self._blocks:
            arrays = self._locate_blocks(subgraph, extents)
        for store, extent in self._reads:
            store.note_read(extents[extent])

        empty = self.backend.empty
        outputs = [empty((*a, extents[e][0], *b), dtype) for a, e, b, dtype in self._shapes]
        self._write([out.data_ptr() for out in outputs], arrays, extents)

        dicts = [blank.copy() for blank in self._blanks]
        for (place, key), out in zip(self._keys, outputs, strict=True):
            dicts[place][key] = out
        for type_index, key in self._counts:
            dicts[type_index][key] = [*map(operator.sub, ends[type_index], (0, *ends[type_index]))]
        (inputs, *seed_lists), links = dicts[2 * self._num_types :], self._links
        if seed_lists:
            for fields, seed_list in zip(seed_lists, self._mixed, strict=True):
                fields["batch_size"] = subgraph.ends[seed_list.node_type][0]
        elif not links:
            inputs["batch_size"] = size
        elif links.triplets and links.amount != 1:
            inputs["dst_neg_index"] = inputs["dst_neg_index"].view(padded_inputs, int(links.amount))
        for place, key in self._marked:
            mark(dicts[place][key])
        sampled, attributes = dicts[: self._num_types], dicts[self._num_types : 2 * self._num_types]
        return Batch(sampled, attributes, inputs, size, outputs, seed_lists)

    @property
    def stores(self) -> list[DenseStore]:
        return [store for store, _ in self._reads]

    def new_workspace(self) -> Workspace:
        """Return a new workspace, whose subgraphs this writer may write on any stream."""
        return self.backend.workspace(self.setup, [t for s in self.stores for t in s.tensors])

    def _padded_hops(self) -> list[int]:
        """Return, for each extent, the number of sections that are padded separately."""
        by_type = self.padding.num_hops if self.padding else [0] * self._num_types
        per_list = 1 if self.padding else 0
        if self._links:  # the positives always have a section, since zeros follow their labels
            return [*by_type, *[per_list] * _POSITIVES, 1]
        return [*by_type, *[per_list] * (1 + len(self._mixed) + self._blocks)]

    def _locate_links(
        self, links: LinkSeeds, subgraph: Subgraph, padded_inputs: int, extents: list[Extent]
    ) -> list[IdArray]:
        """Append the extents of links, and return the arrays with two more at their end.

        The two hold the local ids of the links' targets, and of the negatives among them.
        """
        size, (sources, targets) = (
            subgraph.size,
            (seed_list.node_type for seed_list in links.seed_lists),
        )
        negatives, more = links.negatives(size), links.negatives(padded_inputs)
        for real, rows in ((negatives, more), (size + negatives, padded_inputs + more)):
            extents.append((rows, (real, rows) if self.padding else ()))
        # The negatives' labels are zeros, as the padding's are.
        extents.append((padded_inputs + more, (size, padded_inputs + more)))
        address, width = subgraph.arrays[array_number(targets, ids.PLACES)]
        if sources == targets:  # the sources' local ids come first in the same array
            address += width * links.lengths(size)[0]
        return [*subgraph.arrays, (address, width), (address + width * size, width)]

    def _locate_lists(
        self, subgraph: Subgraph, padded_inputs: int, extents: list[Extent]
    ) -> list[IdArray]:
        """Append each seed list's extent, and return the arrays with its positions and times."""
        arrays, start = [*subgraph.arrays], 0
        for seed_list in self._mixed:
            size = subgraph.ends[seed_list.node_type][0]
            extents.append((padded_inputs, (size, padded_inputs)) if self.padding else (size, ()))
            whole = arrays[ids.POSITIONS], arrays[ids.SEED_TIMES]
            arrays += [(address + width * start, width) for address, width in whole]
            start += size
        return arrays

    def _locate_blocks(self, subgraph: Subgraph, extents: list[Extent]) -> list[IdArray]:
        """Append each hop's extent, and return the arrays with its sources and targets."""
        arrays, relation = [*subgraph.arrays], self._num_node_types
        whole = [arrays[array_number(relation, end)] for end in (ids.SOURCES, ids.TARGETS)]
        for start, stop in itertools.pairwise((0, *subgraph.ends[relation])):
            extents.append((stop - start, ()))
            arrays += [(address + width * start, width) for address, width in whole]
        return arrays

    def _add_nodes(self, type_index: int, contents: BatchContents) -> None:
        node_ids, dtype = array_number(type_index, ids.NODE_IDS), contents.id_dtype
        self._add_ids(type_index, "n_id", type_index, node_ids, dtype)
        if self.setup.plan.disjoint:
            seed_indices = array_number(type_index, ids.SEED_INDICES)
            inputs = None if self._mixed else ids.SEED_INPUTS  # mixed inputs are one seed each
            self._add_ids(type_index, "batch", type_index, seed_indices, dtype, inputs)
        self._add_rest(type_index, "node", node_ids, contents)

    def _add_edges(self, type_index: int, contents: BatchContents) -> None:
        relation, edge_ids = (
            type_index - self._num_node_types,
            array_number(type_index, ids.EDGE_IDS),
        )
        ends = array_number(type_index, ids.SOURCES), array_number(type_index, ids.TARGETS)
        ends = ends[::-1] if contents.edges_reversed else ends
        nodes = self.setup.graph.shape.ends[relation] if self.padding else (None, None)
        if not self._blocks:
            self._add_pairs(type_index, "edge_index", type_index, ends, contents.id_dtype, nodes)
        for hop in range(self._blocks):  # each has a contiguous tensor of its own
            sources = array_number(self._num_types, 2 * hop)  # which `_locate_blocks` adds
            extent, ends = self._num_types + 1 + hop, (sources, sources + 1)
            self._add_pairs(type_index, f"edge_index{hop}", extent, ends, contents.id_dtype)
        if contents.edge_ids[relation]:
            self._add_ids(type_index, "e_id", type_index, edge_ids)
        self._add_rest(type_index, "edge", edge_ids, contents)

    def _add_rest(self, type_index: int, noun: str, index: int, contents: BatchContents) -> None:
        """Add the outputs for a type's counts, mask and attributes."""
        if self.setup.plan.keeps_hops:
            key = f"num_sampled_{noun}s"
            self._counts.append((type_index, key))
            self._blanks[type_index][key] = None
        if self.padding:
            self._add_ones(type_index, f"pad_{noun}_mask", type_index)
        for key, store in contents.stores[type_index].items():
            self._add_rows(self._num_types + type_index, key, type_index, index, store)

    def _add_inputs(self, contents: BatchContents) -> None:
        place, links, timed = 2 * self._num_types, self._links, self.setup.seeds.reports_times
        inputs, negatives, pairs, positives = (
            self._num_types + extent for extent in (_INPUTS, _NEGATIVES, _LINKS, _POSITIVES)
        )
        for number in range(len(self._mixed)):
            positions = array_number(self._num_types, 2 * number)  # which `_locate_lists` adds
            times = positions + 1 if timed else None
            self._add_listed(place + 1 + number, inputs + 1 + number, positions, times, contents)
        if not self._mixed:
            times = ids.SEED_TIMES if timed and (not links or links.triplets) else None
            self._add_listed(place, inputs, ids.POSITIONS, times, contents)
        if not links:
            return
        sources = array_number(links.seed_lists[0].node_type, ids.PLACES)
        targets = array_number(self._num_types, 0)  # which `_locate_links` adds
        if links.triplets:
            self._add_ids(place, "src_index", inputs, sources)
            self._add_ids(place, "dst_pos_index", inputs, targets)
            self._add_ids(place, "dst_neg_index", negatives, targets + 1)
            return
        self._add_pairs(place, "edge_label_index", pairs, (sources, targets), torch.int64)
        if contents.labels:
            self._add_rows(place, "edge_label", positives, ids.POSITIONS, contents.labels)
        elif links.amount:
            self._add_ones(place, "edge_label", positives, torch.float32)
        if timed:
            self._add_ids(place, "edge_label_time", pairs, ids.SEED_TIMES, links.time_dtype)
        if self.padding:
            self._add_ones(place, "pad_label_mask", pairs)

    def _add_listed(
        self, place: int, extent: int, positions: int, times: int | None, contents: BatchContents
    ) -> None:
        """Add the outputs that have an entry for each input."""
        if contents.input_ids:
            self._add_rows(place, "input_id", extent, positions, contents.input_ids)
        else:
            self._add_ids(place, "input_id", extent, positions)
        if self.padding:
            self._add_ones(place, "pad_input_mask", extent)
        if times is not None:
            self._add_ids(place, "seed_time", extent, times, self.setup.seeds.time_dtype)

    def _add(
        self,
        place: int,
        key: str,
        extent: int,
        dtype: torch.dtype,
        *jobs: Job,
        tail: tuple[int, ...] = (),
    ) -> None:
        """Add one output of shape [rows, *tail], or [2, rows] if it takes two jobs."""
        output = len(self._shapes)
        self._jobs += (job._replace(output=output, extent=extent) for job in jobs if job.row_bytes)
        self._shapes.append(((2,) * (len(jobs) - 1), extent, tail, dtype))
        self._keys.append((place, key))
        self._blanks[place][key] = None  # which fixes the order of the keys

    def _add_ids(
        self,
        place: int,
        key: str,
        extent: int,
        index: int,
        dtype: torch.dtype = torch.int64,
        table: int | None = None,
    ) -> None:
        self._add(place, key, extent, dtype, Job(IDS, dtype.itemsize, array=index, table=table))

    def _add_pairs(
        self,
        place: int,
        key: str,
        extent: int,
        ends: tuple[int, int],
        dtype: torch.dtype,
        nodes: tuple[int | None, int | None] = (None, None),
    ) -> None:
        """Add an edge index. With `nodes`, its ids follow the padding of those two extents."""
        sources = Job(IDS, dtype.itemsize, array=ends[0], nodes=nodes[0], shift=1)
        targets = Job(IDS, dtype.itemsize, array=ends[1], nodes=nodes[1], half=1)
        self._add(place, key, extent, dtype, sources, targets)

    def _add_rows(self, place: int, key: str, extent: int, index: int, store: DenseStore) -> None:
        self._add(place, key, extent, store.dtype, store.job._replace(array=index), tail=store.tail)
        self._reads.append((store, extent))

    def _add_ones(self, place: int, key: str, extent: int, dtype: torch.dtype = torch.bool) -> None:
        """Add an output that holds 1 for each real row, and 0 for padding."""
        self._add(place, key, extent, dtype, Job(FILL, dtype.itemsize, source=_ONES[dtype]))


def capacities_from(
    calibration_batches: Sequence[Sequence[list[int]]], shape: Shape, by_hop: bool
) -> Sizes:
    """Return capacities that batches will rarely exceed, from calibration batches' `ends`."""

    def capacity(sizes: Sequence[int], spare: int) -> int:
        likely = statistics.fmean(sizes) + _DEVIATIONS * statistics.pstdev(sizes)
        return _rounded(max(likely, *sizes) * _MARGIN + spare)

    totals, types, capacities = (*shape.num_nodes, *shape.num_edges), len(shape.num_nodes), []
    for type_index, all_ends in enumerate(zip(*calibration_batches, strict=True)):
        sizes = (map(operator.sub, ends, (0, *ends)) if by_hop else ends[-1:] for ends in all_ends)
        hops = zip(*sizes, strict=True)
        spare = 1 if type_index < types else 0  # the padding node
        capacities.append([capacity(own, spare) if totals[type_index] else 0 for own in hops])
    return capacities


def _rounded(size: float) -> int:
    return math.ceil(size / _MULTIPLE) * _MULTIPLE


class Padding:
    """The shapes that batches are padded to: the usual one, and larger ones for large batches."""

    def __init__(self, capacities: Sizes, inputs: int, shape: Shape, by_hop: bool) -> None:
        self.capacities, self.inputs, self._by_hop = capacities, inputs, by_hop
        self.num_hops = [len(limits) for limits in capacities]
        self._totals = (*shape.num_nodes, *shape.num_edges)
        self._spare = [int(size > 0) for size in shape.num_nodes] + [0] * len(shape.ends)
        self._usual = _accumulated(capacities)

    def fit(self, ends: Sequence[list[int]]) -> tuple[list[Extent], Sizes]:
        """Return a subgraph's extents in the smallest shape that holds it, and its padded ends."""
        ends = ends if self._by_hop else [own[-1:] for own in ends]
        capacities, padded = self.capacities, self._usual
        while (extents := self._extents(ends, padded)) is None:
            capacities = [
                [_rounded(most * _GROWTH + _MULTIPLE) if total else 0 for most in limits]
                for limits, total in zip(capacities, self._totals, strict=True)
            ]
            padded = _accumulated(capacities)
        return extents, padded

    def rows(self, ends: Sequence[list[int]]) -> list[int]:
        """Return, by type, the number of rows that a subgraph is padded to."""
        return [rows for rows, _ in self.fit(ends)[0]]

    def _extents(self, ends: Sequence[list[int]], padded: Sizes) -> list[Extent] | None:
        extents = []
        for own, limits, spare in zip(ends, padded, self._spare, strict=True):
            layout: Layout = ()
            unused = limit = 0
            for hop, limit in enumerate(limits):
                if limit - own[hop] < unused + spare:
                    return None
                unused = limit - own[hop]
                layout += own[hop], limit
            extents.append((limit, layout))
        return extents


def _accumulated(capacities: Sizes) -> Sizes:
    return [[*itertools.accumulate(limits)] for limits in capacities]
