"""The launches of labor.cu, which pick one step's edges by numbers that its rows share."""

import torch
from torch import Tensor

from gpusample.backends.cuda import structs
from gpusample.backends.cuda.arrays import Arrays
from gpusample.core import tuning
from gpusample.core.capacity import Bound
from gpusample.core.graph import Relation


def draw_shared(
    arrays: Arrays,
    relation: Relation,
    bound: Bound,
    rows: tuple[structs.Csr, structs.Packed, structs.Packed],
    rule: structs.Rule,
    picks: Tensor,
) -> None:
    """Fills `picks`. `rows` are the CSR, the frontier and the slots."""
    piece, spare, totals = tuning.LABOR_PIECE, tuning.LABOR_SPARE, None
    if later := (relation.max_degree - 1) // piece:
        counts = arrays.empty(bound.rows, torch.int64)
        arrays.launch_on_graph("count_pieces", bound.rows, *rows, piece, counts)
        totals = arrays.running_total(counts, bound.rows)
    width = 2 * bound.slots + spare * bound.rows
    lists = structs.Shortlists(relation.repeats, arrays.full(width, torch.int64, -1), width, spare)
    lanes = 32 * (bound.rows + later)
    arrays.launch_on_graph("sift_rows", lanes, *rows, rule, lists, piece, totals)
    arrays.launch_on_graph("draw_shared", bound.rows, *rows, rule, lists, picks)
