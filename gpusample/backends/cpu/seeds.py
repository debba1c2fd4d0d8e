"""Lists one batch's seeds, from nodes, links or walks: the CPU version of seeds.cu."""

from typing import NamedTuple

import numpy as np

from gpusample.backends.cpu.native import helper, jit
from gpusample.backends.cpu.rows import (
    EARLIEST,
    LATEST,
    LINK,
    NO_INT32,
    NO_INT64,
    NO_TABLE,
    RECORD_WORDS,
    Csr,
    as_array,
    count_up_to,
    derive,
    draw_below,
    enroll_nodes,
    find_weighted,
    has_edge,
    hash_table,
    weight_between,
)
from gpusample.backends.cpu.walk import Walker
from gpusample.backends.protocol import Setup, stop_if_cancelled
from gpusample.core import random
from gpusample.core.limits import MOST_ATTEMPTS
from gpusample.core.seeds import LinkSeeds, NegativePool, NodeSeeds, Seeds, WalkSeeds
from gpusample.core.times import OLDEST

_ATTEMPTS_PER_CALL = 2**18
_FirstNodes = tuple[int, np.ndarray, np.ndarray]  # a node type, its seeds, and their seed indices


class Pool(NamedTuple):
    """A `NegativePool` as NumPy arrays, with an empty array for each tensor that it lacks."""

    size: int
    nodes: np.ndarray
    times: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, pool: NegativePool) -> "Pool":
        return cls(pool.size, as_array(pool.nodes), as_array(pool.times), as_array(pool.weights))


@helper
def draw_negative(pool: Pool, key: np.uint64, number: int, attempt: int, times: np.ndarray) -> int:
    """Draw one negative. `times` holds the time of each input, and repeats along the negatives."""
    size = pool.size
    if len(pool.times):
        size = count_up_to(pool.times, 0, size, times[number % len(times)])
    total = weight_between(pool.weights, 0, size) if len(pool.weights) else size
    pick = draw_below(key, attempt << 32 | number, total)
    if len(pool.weights) and total:
        pick = find_weighted(pool.weights, 0, size, pick)
    return pool.nodes[pick] if len(pool.nodes) else pick


@jit
def _draw_negatives(
    pool: Pool, batch_key: np.uint64, rng_stream: int, times: np.ndarray, out: np.ndarray
) -> None:
    key = derive(batch_key, rng_stream)
    for number in range(len(out)):
        out[number] = draw_negative(pool, key, number, 0, times)


@helper
def _is_taken(
    rows: Csr | None, positives: np.ndarray, key_range: int, source: int, target: int
) -> bool:
    key = target * key_range + source
    up_to = count_up_to(positives, 0, len(positives), key)
    if up_to and positives[up_to - 1] == key:
        return True
    if rows is None:
        return False
    return has_edge(rows, source, target)


@jit
def find_true_negatives(
    rows: Csr | None,
    positives: np.ndarray,
    key_range: int,
    source_pool: Pool | None,
    target_pool: Pool,
    batch_key: np.uint64,
    times: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    number: int,
) -> tuple[int, bool]:
    """Draw negative links again while they are edges or positives, from link `number` on.

    Triplets keep their sources. Return the next link, for Python to get a turn, and whether that
    link is out of attempts.
    """
    source_key, target_key, work = derive(batch_key, 0), derive(batch_key, 1), 0
    while number < len(targets) and work < _ATTEMPTS_PER_CALL:
        attempt = 1
        while _is_taken(rows, positives, key_range, sources[number], targets[number]):
            if attempt == MOST_ATTEMPTS:
                return number, True
            if source_pool is not None:
                sources[number] = draw_negative(source_pool, source_key, number, attempt, times)
            targets[number] = draw_negative(target_pool, target_key, number, attempt, times)
            attempt += 1
        number, work = number + 1, work + attempt
    return number, False


class SeedArrays(NamedTuple):
    """A `Seeds`, with its tensors as NumPy arrays."""

    seeds: Seeds
    ids: list[np.ndarray]  # by seed list
    times: np.ndarray
    pools: list[Pool | None]
    earliest: np.ndarray
    latest: np.ndarray
    newest_negative: np.ndarray

    @classmethod
    def of(cls, seeds: Seeds) -> "SeedArrays":
        pools = [
            Pool.of(seed_list.pool) if seed_list.pool else None for seed_list in seeds.seed_lists
        ]
        ids, times = (
            [as_array(seed_list.ids) for seed_list in seeds.seed_lists],
            as_array(seeds.times),
        )
        earliest, latest, newest = (
            times if t is seeds.times else as_array(t) for t in seeds.period
        )
        return cls(seeds, ids, times, pools, earliest, latest, newest)


class BatchSeeds:
    """The nodes that a batch starts from, and the arrays of its `Subgraph` that describe them."""

    def __init__(
        self,
        setup: Setup,
        csrs: list[Csr],
        inputs: SeedArrays,
        key: np.uint64,
        positions: np.ndarray,
    ) -> None:
        self._setup, self._key, self.positions = setup, key, positions
        self.links = NO_TABLE  # the positive ones, if steps exclude them
        self.seed_times, self.seed_inputs, self.records = NO_INT64, NO_INT32, NO_INT64
        self.places: list[np.ndarray] = [NO_INT32] * len(setup.graph.shape.num_nodes)
        self.nodes = self._list_seeds(inputs, csrs) if len(positions) else []

    def _list_seeds(self, inputs: SeedArrays, csrs: list[Csr]) -> list[_FirstNodes]:
        seeds, size = inputs.seeds, len(self.positions)
        if type(seeds) is NodeSeeds:
            return [self._list_nodes(inputs, size)]
        if isinstance(seeds, WalkSeeds):
            return [(0, self._list_walks(size * seeds.roots, seeds.length), NO_INT32)]
        by_list = [self.positions] * len(seeds.seed_lists)
        if seeds.are_mixed:
            self.positions, starts, _ = seeds.arrange(self.positions, (0, size))
            by_list = np.split(self.positions, starts[1:, 0])
        timed = len(inputs.times) > 0
        times = inputs.newest_negative[self.positions] if timed else NO_INT64
        lists = [ids[at] if len(ids) else at for ids, at in zip(inputs.ids, by_list, strict=True)]
        links = seeds if isinstance(seeds, LinkSeeds) else None
        sources, keys = self._setup.graph.shape.num_nodes[seeds.seed_lists[0].node_type], None
        if links and any(links.exclude) and timed:
            self.links, keys = self.links._replace(key_range=sources), lists[1] * sources + lists[0]
        elif links and any(links.exclude):
            self.links = hash_table(size, sources)
            enroll_nodes(self.links, *lists, size, False)
        for number, pool in enumerate(inputs.pools):
            if pool:
                negatives = np.empty(seeds.negatives(size), np.int64)
                _draw_negatives(pool, self._key, number, times, negatives)
                lists[number] = np.concatenate((lists[number], negatives))
        if links and links.redraws_negatives:
            csr = None if links.avoided is None else csrs[links.avoided]
            self._avoid_edges(links, csr, inputs.pools, times, *lists)
        if self._setup.plan.disjoint and links:
            numbers = [np.arange(len(ids), dtype=np.int32) % size for ids in lists]
            self.seed_inputs = np.concatenate(numbers)
        elif self._setup.plan.disjoint:
            self.seed_inputs = np.arange(size, dtype=np.int32)
        if timed:
            self._record_times(inputs, self.positions[self.seed_inputs])
        if keys is not None:
            self.records[LINK::RECORD_WORDS] = keys[self.seed_inputs]

        node_types = [seed_list.node_type for seed_list in seeds.seed_lists]
        if len(node_types) == 2 and node_types[0] == node_types[1]:
            node_types, lists = node_types[:1], [np.concatenate(lists)]
        listed, first_seed = [], 0
        for node_type, ids in zip(node_types, lists, strict=True):
            seed_indices = NO_INT32
            if links and links.merged:
                ids, self.places[node_type] = np.unique(ids, return_inverse=True)
            elif self._setup.plan.disjoint:
                places = self.places[node_type] = np.arange(len(ids), dtype=np.int32)
                seed_indices, first_seed = places + first_seed, first_seed + len(ids)
                if links and links.triplets and node_type == node_types[-1]:
                    block = places[-seeds.negatives(size) :]
                    block[:] = block.reshape(-1, size).T.flatten()
            listed.append((node_type, ids, seed_indices))
        return listed

    def _list_nodes(self, inputs: SeedArrays, size: int) -> _FirstNodes:
        (ids,), positions = inputs.ids, self.positions
        if self._setup.plan.disjoint:
            self.seed_inputs = np.arange(size, dtype=np.int32)
        if len(inputs.times):
            self._record_times(inputs, positions)
        nodes = ids[positions] if len(ids) else positions
        return inputs.seeds.seed_lists[0].node_type, nodes, self.seed_inputs

    def _record_times(self, inputs: SeedArrays, positions: np.ndarray) -> None:
        """Record each seed's time and period. `positions` has the input of each seed."""
        self.seed_times = inputs.times[positions]
        self.records = np.empty(RECORD_WORDS * len(positions), np.int64)
        self.records[LATEST::RECORD_WORDS] = inputs.latest[positions]
        earliest = inputs.earliest[positions] if len(inputs.earliest) else OLDEST
        self.records[EARLIEST::RECORD_WORDS] = earliest

    def _list_walks(self, count: int, length: int) -> np.ndarray:
        """Return the sorted distinct nodes of walks, as the kernel `list_walks` and a merge do."""
        graph, roots = self._setup.graph, np.empty(count, np.int64)
        everywhere = Pool(graph.shape.num_nodes[0], NO_INT64, NO_INT64, NO_INT64)
        _draw_negatives(everywhere, self._key, 0, NO_INT64, roots)
        walks = np.empty((count, length + 1), np.int64)
        walks[:, 0] = roots
        Walker(graph.relations[0]).fill(random.derive(int(self._key), 1), walks, 0, count)
        nodes = walks.astype(as_array(None, graph.shape.id_dtype).dtype).ravel()
        nodes.sort()
        return nodes[np.diff(nodes, prepend=-1) != 0]

    def _avoid_edges(
        self,
        links: LinkSeeds,
        csr: Csr | None,
        pools: list[Pool | None],
        times: np.ndarray,
        *lists: np.ndarray,
    ) -> None:
        """Redraw the negatives at the ends of both seed lists that are edges or positives."""
        size, number = len(self.positions), 0
        sources, targets = lists[0][size:], lists[1][size:]
        if links.triplets:
            sources = lists[0][links.input_of(np.arange(len(targets)), size)]
        key_range = self._setup.graph.shape.num_nodes[links.seed_lists[0].node_type]
        taken = csr, as_array(links.positives), key_range
        while number < len(targets):
            stop_if_cancelled()
            arguments = *taken, *pools, self._key, times, sources, targets, number
            number, out_of_attempts = find_true_negatives(*arguments)
            if out_of_attempts:
                raise links.out_of_attempts_error(number, self.positions)
