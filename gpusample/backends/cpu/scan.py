"""The induced step of a batch that is not disjoint, which reads many edges and keeps few.

A bitmap of the batch's nodes stays in the cache and turns most edges away. The others go the way of
any step's edges, so the bitmap may have false positives.
"""

import numpy as np

from gpusample.backends.cpu.native import helper, jit, prefetch_item
from gpusample.backends.cpu.rows import Csr, Rule, prefetch_row
from gpusample.backends.cpu.sample import Edges, Nodes, emit_edges
from gpusample.backends.cpu.table import Table, warm

_BITS_PER_NODE = 64
_BLOCK_EDGES = 128  # that have passed, before they are relabelled
_EDGES_PER_CALL = 2**24  # then Python gets a turn, and can be interrupted
_ROWS_AHEAD = 4
_SIX, _LOW, _ONE = np.uint64(6), np.uint64(63), np.uint64(1)


def new_bitmap(ids: np.ndarray, num_nodes: int) -> np.ndarray:
    """A power of two of bits, with one set for the low bits of each id."""
    words = min(num_nodes, _BITS_PER_NODE * len(ids)) // 64
    _set_bits(bitmap := np.zeros(1 << words.bit_length(), np.uint64), ids)
    return bitmap


@jit
def _set_bits(bitmap: np.ndarray, ids: np.ndarray) -> None:
    for i in range(len(ids)):
        node = np.uint64(ids[i])
        bitmap[(node >> _SIX) & np.uint64(len(bitmap) - 1)] |= _ONE << (node & _LOW)


@helper
def _sift(rows: Csr, bitmap: np.ndarray, first: int, end: int, picks: np.ndarray, at: int) -> int:
    """Appends the places in `sources` whose bits are set, with no branch to mispredict."""
    mask, stride, count = np.uint64(len(bitmap) - 1), np.uint64(rows.stride), np.uint64(at)
    place, stop = np.uint64(first) * stride, np.uint64(end) * stride
    while place < stop:
        node = np.uint64(rows.sources[place])
        picks[count] = place
        count += (bitmap[(node >> _SIX) & mask] >> (node & _LOW)) & _ONE
        place += stride
    return int(np.int64(count))


@jit
def scan_rows(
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
    """Reads the rows [row, end) until done, out of room or out of time. `nodes` has a spare place.

    Returns the next row, the number of edges, and the slots that it needs room for.
    """
    work = 0
    while row < end and work < _EDGES_PER_CALL:
        at, room = 0, min(len(picks), len(edges.sources) - drawn)
        while row < end and at < _BLOCK_EDGES and work < _EDGES_PER_CALL:
            prefetch_item(rows.offsets, frontier.ids[min(row + 4 * _ROWS_AHEAD, end - 1)])
            coming = frontier.ids[min(row + _ROWS_AHEAD, end - 1)]
            begin = np.int64(rows.offsets[coming])
            prefetch_row(rows, begin, rows.offsets[coming + 1] - begin)
            node = frontier.ids[row]
            first, last = int(np.int64(rows.offsets[node])), int(np.int64(rows.offsets[node + 1]))
            if at + last - first > room:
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
                warm(table, source)
            at, row, work = passed, row + 1, work + 1 + last - first
        untimed = picks[:0]  # there are no records, since timed batches are disjoint
        _, drawn = emit_edges(
            rule, frontier, picks, at, links, untimed, table, nodes, known, edges, drawn
        )
    return row, drawn, 0
