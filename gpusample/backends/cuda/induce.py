"""The launches of induce.cu: the edges among each owner's nodes in a disjoint batch."""

import torch
from torch import Tensor

from gpusample.backends.cuda import structs
from gpusample.backends.cuda.arrays import Arrays
from gpusample.core.capacity import Bound
from gpusample.core.plan import Step

Rows = tuple[structs.Csr, structs.Nodes, structs.Slots, structs.Rule]  # a kernel's first arguments


def sort_members(
    arrays: Arrays, nodes: structs.Nodes, known: int, num_nodes: int
) -> structs.Members:
    """One node type's nodes, whose count is in the column `known`, by owner and id."""
    keys = arrays.keys(nodes.width)
    arrays.launch("list_members", nodes.width, nodes, known, num_nodes, keys, nodes.width)
    return structs.Members(*arrays.sort(keys, nodes.width), nodes.width, num_nodes)


def induce(
    arrays: Arrays,
    step: Step,
    bound: Bound,
    rows: Rows,
    draws: Tensor,
    members: structs.Members,
    links: tuple[structs.Table, Tensor | None, int],
    positions: int,
    edges: structs.Edges,
) -> int:
    """Fills `edges`, and returns the column of their count.

    `rows` and `draws` are what `measure_rows` took, and `positions` counts the relation's edges.
    """
    (csr, frontier, slots, rule), width = rows, bound.slots
    members = members._replace(spans=arrays.empty(2 * bound.rows, torch.int64))
    arrays.launch_on_graph("count_probes", bound.rows, *rows, members, draws)
    slots = slots._replace(row_ends=arrays.pack(step, draws, bound.rows, width), width=width)
    if not width:
        return 0

    ends = arrays.full(width, torch.int64, 0)
    firsts, sources = (arrays.empty(width, t) for t in (arrays.launcher.offset_dtype, torch.int32))
    finds = structs.Finds(ends, firsts, sources)
    arrays.launch_on_graph(
        "probe_rows", width, csr, frontier, slots, rule, members, *links, step.exclude, finds
    )
    arrays.pack(step, ends, width, width)

    keys, sources, total = arrays.keys(width), arrays.empty(width, torch.int32), arrays.new_column()
    arrays.launch_on_graph("list_finds", width, csr, slots, finds, positions, keys, sources, total)
    keys, order = arrays.sort(keys, width)
    arrays.launch_on_graph(
        "emit_finds", width, csr, width, positions, keys, order, sources, total, edges
    )
    return total
