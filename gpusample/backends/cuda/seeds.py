"""Uploads a group's inputs in one copy, and launches the kernels that list its seeds."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusample.backends.cuda import structs
from gpusample.backends.cuda.arrays import GroupArrays, Stuck
from gpusample.backends.protocol import Setup
from gpusample.core.capacity import Capacity
from gpusample.core.limits import MOST_ATTEMPTS
from gpusample.core.seeds import Arrangement, BatchList, LinkSeeds, Seeds, WalkSeeds

_WORDS = 4  # of a batch in the Inputs of seeds.cu
_RECORD_WORDS = 3  # of a SeedRecord in rows.cuh
_NO_EDGES = structs.Csr(None, None, None, None, None, None, 1)  # type: ignore[arg-type]


class Upload(NamedTuple):
    """A `BatchList` on the device."""

    batch_list: BatchList
    setup: Setup  # with the batch list's own seeds, if it has any
    table: Tensor  # by seed list and batch
    positions: Tensor
    input_ids: Tensor  # a subgraph's first array: the positions, or their `input_ids`

    def inputs(self, first: int) -> list[structs.Inputs]:
        """Return each seed list's `Inputs`, for the batches from `first` on."""
        seeds, batches = self.setup.seeds, len(self.batch_list)
        starts = (_WORDS * (number * batches + first) for number in range(len(seeds.seed_lists)))
        arrays = self.positions, seeds.times, *seeds.period
        return [structs.Inputs(self.table[at:], *arrays) for at in starts]


def upload(batch_list: BatchList, setup: Setup, device: torch.device) -> Upload:
    """Copy a batch list to the device in one transfer, with its own seeds if it has any."""
    seeds = batch_list.seeds or setup.seeds
    arranged = seeds.arrange(batch_list.order, batch_list.bounds)
    arrays = {"table": _table(seeds, arranged), "positions": arranged.positions}
    own_seeds: dict[int, np.ndarray] = {}
    if batch_list.seeds:
        own_seeds = {id(tensor): tensor.numpy() for tensor in seeds.per_input()}
        if seeds.input_ids is not None:
            arrays["input_ids"] = seeds.input_ids.numpy()[arranged.positions]
    parts = [*arrays.values(), *own_seeds.values()]
    sizes = [*map(len, parts)]
    staged = torch.empty(sum(sizes), dtype=torch.int64, device="cpu", pin_memory=True)
    np.concatenate(parts, out=staged.numpy())
    pieces = staged.to(device, non_blocking=True).split(sizes)
    on_device = dict(zip((*arrays, *own_seeds), pieces, strict=True))
    if batch_list.seeds:
        setup = dataclasses.replace(setup, seeds=seeds.with_inputs(lambda own: on_device[id(own)]))
    positions = on_device["positions"]
    return Upload(
        batch_list, setup, on_device["table"], positions, on_device.get("input_ids", positions)
    )


def _table(seeds: Seeds, arranged: Arrangement) -> np.ndarray:
    """Return the `Inputs.batches` of seeds.cu: four numbers for each seed list and batch."""
    sizes = arranged.sizes
    negatives = np.zeros_like(sizes)
    for number, seed_list in enumerate(seeds.seed_lists):
        if seed_list.pool:
            negatives[number] = [*map(seeds.negatives, sizes[number].tolist())]
    first_seeds = (sizes + negatives).cumsum(0) - sizes - negatives
    return np.stack((arranged.starts, sizes, negatives, first_seeds), axis=-1).ravel()


class GroupSeeds:
    """A group's arrays of nodes, with the seeds in them, and the arrays that describe those."""

    def __init__(
        self,
        setup: Setup,
        capacity: Capacity,
        arrays: GroupArrays,
        known: list[int],
        size: int,
        inputs: Sequence[structs.Inputs],
    ) -> None:
        """List a group's seeds, and put in `known` the column that counts each type's seeds."""
        self._setup, self._capacity, self._arrays, self._known = setup, capacity, arrays, known
        disjoint = setup.plan.disjoint
        self.nodes = [arrays.nodes(width, disjoint) for width in capacity.nodes]
        self.places: dict[int, Tensor] = {}
        self.num_seeds = sum(capacity.seeds)
        self.seed_times = arrays.empty(self.num_seeds, torch.int64) if disjoint else None
        self.seed_inputs = arrays.empty(self.num_seeds, torch.int32) if disjoint else None
        timed = setup.seeds.times is not None
        self.records = arrays.empty(_RECORD_WORDS * self.num_seeds, torch.int64) if timed else None
        self.links = structs.Table()  # the positive ones, if steps exclude them
        if size and isinstance(setup.seeds, WalkSeeds):
            self._list_walks(setup.seeds, size, inputs[0])
        elif size:
            self._list_seeds(size, inputs)

    def _list_walks(self, seeds: WalkSeeds, size: int, inputs: structs.Inputs) -> None:
        arrays, graph, (listed,) = self._arrays, self._setup.graph, self._capacity.seeds
        slots = arrays.marked(structs.Slots(0, arrays.new_column(), stride=1), listed)
        csr, keys = structs.Csr.of(graph.relations[0]), arrays.keys(slots.width)
        walks = inputs.batches, seeds.roots, seeds.length, graph.shape.num_nodes[0]
        out = slots.end, keys, slots.width
        arrays.launch_on_graph("list_walks", size * seeds.roots, csr, *walks, *out)
        keys, order, self._known[0] = arrays.merge(slots, keys)
        places = arrays.empty(slots.width, torch.int32)
        arrays.launch("emit_seeds", listed, slots, keys, order, self.nodes[0], places)

    def _list_seeds(self, size: int, inputs: Sequence[structs.Inputs]) -> None:
        arrays, seeds, listed = self._arrays, self._setup.seeds, self._capacity.seeds
        known = self._known
        types = dict.fromkeys(seed_list.node_type for seed_list in seeds.seed_lists)
        widths = {node_type: listed[node_type] for node_type in types}
        slots, keys = {}, {}
        merged = excluded = triplets = False
        if isinstance(seeds, LinkSeeds):
            merged, excluded, triplets = seeds.merged, any(seeds.exclude), seeds.triplets
        if merged:
            slots = {
                node_type: arrays.marked(structs.Slots(0, 0, stride=1), listed[node_type])
                for node_type in types
            }
            widths = {node_type: slots[node_type].width for node_type in types}
            keys = {node_type: arrays.keys(widths[node_type]) for node_type in types}
        if merged or self._setup.plan.disjoint:
            self.places = {
                node_type: arrays.empty(widths[node_type], torch.int32) for node_type in types
            }
        sources = self._setup.graph.shape.num_nodes[seeds.seed_lists[0].node_type]
        link_ends = [seed_list.ids for seed_list in seeds.seed_lists] if excluded else [None, None]
        if excluded and self.records is None:
            self.links = arrays.hash_table(size, sources)
        elif excluded:
            self.links = structs.Table(key_range=sources)
        pools = [
            structs.Pool(pool.size, pool.nodes, pool.times, pool.weights)
            if pool
            else structs.Pool()
            for pool in [seed_list.pool for seed_list in seeds.seed_lists]
        ]
        attempts, negatives = None, seeds.negatives(size)
        if isinstance(seeds, LinkSeeds) and seeds.redraws_negatives:
            attempts = arrays.empty(negatives, torch.int32)
            arrays.stuck = Stuck(arrays.new_column(), seeds)
            csr, own = _NO_EDGES, seeds.positives
            if seeds.avoided is not None:
                csr = structs.Csr.of(self._setup.graph.relations[seeds.avoided])
            positives = structs.Positives(own, 0 if own is None else len(own), sources)
            links = positives, inputs[1], seeds.seed_lists[0].ids, *pools, merged
            outcome = MOST_ATTEMPTS, arrays.stuck.column, attempts, negatives
            arrays.launch_on_graph("find_true_negatives", negatives, csr, *links, *outcome)

        lengths = seeds.lengths(size)
        for number, seed_list in enumerate(seeds.seed_lists):
            node_type, total = seed_list.node_type, arrays.new_column()
            listing = structs.Listing(
                known[node_type],
                total,
                keys.get(node_type),
                self.places.get(node_type),
                widths[node_type],
                self.seed_times,
                self.seed_inputs,
                self.records,
                self.num_seeds,
            )
            arrays.launch(
                "list_seeds",
                lengths[number],
                inputs[number],
                seed_list.ids,
                pools[number],
                number,
                triplets,
                self.nodes[node_type],
                listing,
                *link_ends,
                self.links,
                attempts,
                negatives,
            )
            known[node_type] = total

        for node_type, unsorted in keys.items():
            listing_slots = slots[node_type]._replace(end=known[node_type])
            ordered, order, known[node_type] = arrays.merge(listing_slots, unsorted)
            outputs = self.nodes[node_type], self.places[node_type]
            arrays.launch("emit_seeds", listed[node_type], listing_slots, ordered, order, *outputs)
