"""One step of the hop loop: the CPU version of sample.cu, induce.cu and relabel.cu.

Cache misses are the cost, so a block of rows goes through four passes, and each pass starts
loading what the next one needs.
"""

from typing import NamedTuple

import numpy as np

from gpusample.backends.cpu.draws import draw_shared, draw_weighted
from gpusample.backends.cpu.native import helper, jit, prefetch_item
from gpusample.backends.cpu.rows import (
    EARLIEST,
    LATEST,
    LINK,
    RECORD_WORDS,
    Csr,
    Rule,
    Table,
    claim,
    count_up_to,
    derive,
    draw_below,
    has_space,
    heapsort,
    prefetch_entry,
    prefetch_row,
    takes_all,
)
from gpusample.core.plan import REVERSES, TARGETS
from gpusample.core.times import OLDEST

_PROBE_COST = 16  # of a search in a row, against a look into the node table
BLOCK_ROWS = 512
_BLOCK_SLOTS = 2048  # whose cache lines stay in L2 until the next pass
_SLOTS_PER_CALL = 2**22  # then Python gets a turn, and can be interrupted
_ROWS_AHEAD = 16


class Nodes(NamedTuple):
    """A batch's nodes of one type. Here and below, an array that does not apply is empty."""

    ids: np.ndarray
    seed_indices: np.ndarray


class Edges(NamedTuple):
    """A batch's edges of one relation."""

    sources: np.ndarray
    targets: np.ndarray
    ids: np.ndarray


class BlockBuffers(NamedTuple):
    """The arrays that the passes over one block share."""

    ranges: np.ndarray  # first position and size of each row of a block
    picks: np.ndarray  # positions, and then the sources at them
    seen: np.ndarray  # six times as long


class Members(NamedTuple):
    """A disjoint batch's nodes of one type. Seed i has `ids[ends[i]:ends[i + 1]]`."""

    ids: np.ndarray
    ends: np.ndarray


@helper
def measure_rows(
    rows: Csr,
    rule: Rule,
    frontier: Nodes,
    records: np.ndarray,
    row: int,
    end: int,
    ranges: np.ndarray,
) -> tuple[int, int]:
    """Find the ranges of the next block's rows, and return its numbers of rows and of slots."""
    count = slots = 0
    while row + count < end and count < BLOCK_ROWS and slots < _BLOCK_SLOTS:
        prefetch_item(rows.offsets, frontier.ids[min(row + count + _ROWS_AHEAD, end - 1)])
        node = frontier.ids[row + count]
        first = np.int64(rows.offsets[node])
        size = rows.offsets[node + 1] - first
        if len(rows.times):
            coming = frontier.ids[min(row + count + _ROWS_AHEAD // 2, end - 1)]
            prefetch_item(rows.times, (rows.offsets[coming] + rows.offsets[coming + 1]) // 2)
            record = RECORD_WORDS * np.int64(frontier.seed_indices[row + count])
            stop, start = count_up_to(rows.times, first, size, records[record + LATEST]), 0
            if records[record + EARLIEST] > OLDEST:
                start = count_up_to(rows.times, first, stop, records[record + EARLIEST] - 1)
            if rule.newest and rule.fanout >= 0:
                start = max(start, stop - rule.fanout)
            first, size = first + start, stop - start
        ranges[2 * count], ranges[2 * count + 1] = first, size
        slots += size if size == 0 or takes_all(rule, size) else rule.fanout
        count += 1
    return count, slots


@jit
def count_slots(
    rows: Csr,
    rule: Rule,
    frontier: Nodes,
    records: np.ndarray,
    row: int,
    end: int,
    ranges: np.ndarray,
) -> int:
    """Return how many slots a step needs, without drawing its edges."""
    total = 0
    while row < end:
        count, slots = measure_rows(rows, rule, frontier, records, row, end, ranges)
        row, total = row + count, total + slots
    return total


@helper
def _floyd(key: np.uint64, size: int, fanout: int, picks: np.ndarray, at: int) -> None:
    for step in range(fanout):
        last = size - fanout + step
        value, taken = draw_below(key, step, last + 1), False
        for earlier in range(step):
            taken |= picks[np.uint64(at + earlier)] == value
        picks[np.uint64(at + step)] = last if taken else value


@helper
def _long_floyd(key: np.uint64, size: int, fanout: int, scratch: BlockBuffers, at: int) -> None:
    """Draw the same picks as `_floyd`, with a hash set in place of its search."""
    seen, cells = scratch.seen, 3 * fanout
    for cell in range(cells):
        seen[cell] = -1
    for step in range(fanout):
        last = size - fanout + step
        value = draw_below(key, step, last + 1)
        cell = draw_below(np.uint64(0), value, cells)
        while seen[cell] >= 0:
            if seen[cell] == value:
                value, cell = last, draw_below(np.uint64(0), last, cells)
            else:
                cell = cell + 1 if cell + 1 < cells else 0
        seen[cell] = scratch.picks[at + step] = value


@helper
def _draw_row(rule: Rule, key: np.uint64, size: int, scratch: BlockBuffers, at: int) -> int:
    """Write a row's uniform picks, counted from its start, and return how many there are."""
    if size == 0 or takes_all(rule, size):
        for draw in range(size):
            scratch.picks[at + draw] = draw
        return size
    if rule.replace:
        for draw in range(rule.fanout):
            scratch.picks[at + draw] = draw_below(key, draw, size)
    elif rule.short:
        _floyd(key, size, rule.fanout, scratch.picks, at)
    else:
        _long_floyd(key, size, rule.fanout, scratch, at)
    return rule.fanout


@helper
def _should_probe(rows: Csr, members: Members, seed_index: int, first: int, size: int) -> bool:
    """Return whether searching a row for each of a seed's nodes is quicker than reading it."""
    count = members.ends[seed_index + 1] - members.ends[seed_index]
    return size > _PROBE_COST * count and rows.by_source[first] >= 0


@helper
def probe_row(
    rows: Csr,
    members: Members,
    seed_index: int,
    node: int,
    first: int,
    size: int,
    picks: np.ndarray,
    at: int,
    lows: np.ndarray,
) -> int:
    """Pick a row's edges from a seed's nodes by searching for each, and return how many.

    The picks lie in [first, first + size), count from `first`, and are in order.
    """
    end, stop = at, np.int64(rows.offsets[node + 1])
    begin, count = members.ends[seed_index], members.ends[seed_index + 1] - members.ends[seed_index]
    _search(rows, members.ids, begin, count, np.int64(rows.offsets[node]), stop, first, lows)
    for member in range(count):
        source, low = members.ids[begin + member], lows[member]
        while low < stop:
            position = rows.by_source[low]
            if rows.sources[position * rows.stride] != source or position >= first + size:
                break
            picks[end] = position - first
            end, low = end + 1, low + 1
    heapsort(picks, at, end - at)
    return end - at


@helper
def _search(
    rows: Csr,
    ids: np.ndarray,
    begin: int,
    count: int,
    low: int,
    stop: int,
    first: int,
    lows: np.ndarray,
) -> None:
    """Write to `lows` where in `by_source` each id's edges from position `first` on begin.

    The searches go in step and without branches, so that their cache misses overlap.
    """
    for member in range(count):
        lows[member] = low
    length = stop - low + 1  # the places where a search may still end
    while length > 1:
        half = length >> 1
        length -= half
        for member in range(count):
            position = rows.by_source[np.uint64(lows[member] + half - 1)]
            prefetch_item(rows.sources, position * rows.stride)
        for member in range(count):
            position, source = (
                rows.by_source[np.uint64(lows[member] + half - 1)],
                ids[begin + member],
            )
            found = rows.sources[np.uint64(position * rows.stride)]
            lows[member] += half & -np.int64(found < source + (position < first))
            prefetch_item(rows.by_source, lows[member] + (length >> 1) - 1)


@helper
def _is_link(links: Table, records: np.ndarray, seed_index: int, source: int, target: int) -> bool:
    """Return whether an edge is one of the links that the batch excludes.

    With time, a seed excludes only its own link: the batch's others may be its history.
    """
    key = target * links.key_range + source
    if len(records):
        return bool(records[RECORD_WORDS * np.int64(seed_index) + LINK] == key)
    return claim(links, key, -1) >= 0


@helper
def _is_excluded(
    links: Table, records: np.ndarray, seed_index: int, rule: Rule, source: int, target: int
) -> bool:
    if rule.exclude & TARGETS and _is_link(links, records, seed_index, source, target):
        return True
    return rule.exclude & REVERSES != 0 and _is_link(links, records, seed_index, target, source)


@helper
def emit_edges(
    rule: Rule,
    frontier: Nodes,
    found: np.ndarray,
    count: int,
    links: Table,
    records: np.ndarray,
    table: Table,
    nodes: Nodes,
    known: int,
    edges: Edges,
    drawn: int,
) -> tuple[int, int]:
    """Relabel the `count` edges behind `drawn`, whose sources are in `found`, and close any gaps.

    Return the new numbers of nodes and of edges.
    """
    first = drawn
    for slot in range(count):
        source, target = found[slot], edges.targets[first + slot]
        seed_index = frontier.seed_indices[target] if len(nodes.seed_indices) else 0
        if rule.exclude and _is_excluded(
            links, records, seed_index, rule, source, frontier.ids[target]
        ):
            continue
        local = claim(table, seed_index * table.key_range + source, -1 if rule.induced else known)
        if local < 0:
            continue
        nodes.ids[known] = source  # overwritten unless it is new, which spares a branch
        if len(nodes.seed_indices):
            nodes.seed_indices[known] = seed_index
        known += local == known
        edges.sources[drawn] = local
        if drawn != first + slot:
            edges.targets[drawn] = target
            if len(edges.ids):
                edges.ids[drawn] = edges.ids[first + slot]
        drawn += 1
    return known, drawn


@jit
def sample_edges(
    rows: Csr,
    rule: Rule,
    batch_key: np.uint64,
    frontier: Nodes,
    records: np.ndarray,
    begin: int,
    row: int,
    end: int,
    links: Table,
    table: Table,
    nodes: Nodes,
    known: int,
    edges: Edges,
    drawn: int,
    members: Members | None,
    weights: np.ndarray | None,
    repeats: np.ndarray | None,
    scratch: BlockBuffers,
) -> tuple[int, int, int, int]:
    """Expand the frontier [begin, end) from `row` on, until done, out of slots or out of time.

    Return the next row, the numbers of nodes and edges, and the slots that the buffers must grow by
    (or 0). Code that searches rows, or draws by weight or by LABOR, is compiled only if its
    argument is not None.
    """
    key, picks, seen, work = derive(batch_key, rule.rng_stream), scratch.picks, scratch.seen, 0
    while row < end and work < _SLOTS_PER_CALL:
        count, slots = measure_rows(rows, rule, frontier, records, row, end, scratch.ranges)
        most = known + (1 if rule.induced else slots)  # nodes, with the one that is overwritten
        free_slots = min(len(picks), len(edges.sources) - drawn)
        if slots > free_slots or most > len(nodes.ids) or not has_space(table, most):
            return row, known, drawn, max(slots, 1)

        at = np.int64(0)  # for a literal, Numba would compile each callee a second time
        for number in range(count):
            first, size = scratch.ranges[2 * number], scratch.ranges[2 * number + 1]
            row_key, taken = derive(key, row + number - begin), -1
            if members is not None:
                node, seed_index = frontier.ids[row + number], frontier.seed_indices[row + number]
                if _should_probe(rows, members, seed_index, first, size):
                    taken = probe_row(rows, members, seed_index, node, first, size, picks, at, seen)
            if weights is not None:
                taken = draw_weighted(weights, first, size, rule, row_key, picks, at, seen)
            if repeats is not None:
                coming = 2 * min(number + 2, count - 1)
                prefetch_row(rows, scratch.ranges[coming], scratch.ranges[coming + 1])
                if size > rule.fanout:
                    draw_shared(rows, repeats, first, size, rule, key, picks, at, seen)
                    taken, work = rule.fanout, work + size // 16
            if taken < 0:
                taken = _draw_row(rule, row_key, size, scratch, at)
            for slot in range(at, at + taken):
                picks[slot] = (first + picks[slot]) * rows.stride
                prefetch_item(rows.sources, picks[slot])
                edges.targets[drawn + slot] = row + number
            at += taken

        for slot in range(at):
            position = picks[slot]
            source = picks[slot] = rows.sources[position]
            if len(edges.ids):
                edges.ids[drawn + slot] = rows.edge_ids[position]
            seed_index = (
                frontier.seed_indices[edges.targets[drawn + slot]] if len(nodes.seed_indices) else 0
            )
            prefetch_entry(table, seed_index * table.key_range + source)

        known, drawn = emit_edges(
            rule, frontier, picks, at, links, records, table, nodes, known, edges, drawn
        )
        row += count
        work += count + at
    return row, known, drawn, 0
