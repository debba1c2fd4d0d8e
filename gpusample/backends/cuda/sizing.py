"""The device memory that a workspace takes. This follows the allocations in sampling.py."""

from gpusample.core import tuning
from gpusample.core.capacity import Capacity, hash_size, is_dense
from gpusample.core.graph import Shape
from gpusample.core.plan import Plan

_CELL = 16
_SORTED_KEY = 48  # a key, its sorted copy and its origin, and as much again inside torch.sort
_SEED = 16 + _SORTED_KEY + 3 * _CELL
_ROUNDING = 512  # torch's allocator, per array


def workspace_bytes(
    shape: Shape, plan: Plan, capacity: Capacity, seeds: int, group: int, live: int
) -> int:
    """For `group` batches of `seeds` listed seeds, with the results of `live` groups held."""
    node, offset = shape.id_dtype.itemsize, shape.offset_dtype.itemsize
    edges = [(8 + offset * step.edge_ids) * bound.slots for step, bound in capacity.steps]
    results = sum(capacity.nodes) * (node + 4 * plan.disjoint) + sum(edges) + seeds * _SEED
    if plan.mirrors:
        results += sum(capacity.edges) * (8 + offset)
    grows = not (capacity.bounded and plan.keeps_hops)  # then old and new arrays coexist

    tables = 0
    for kind in {step.source for step, bound in capacity.steps if bound.slots}:
        size, most = shape.num_nodes[kind], capacity.nodes[kind]
        table = 4 * size if is_dense(size, most, plan.disjoint) else _CELL * hash_size(most)
        claims = seeds + 32 + sum(b.slots + 32 for step, b in capacity.steps if step.source == kind)
        claims *= 1 if capacity.bounded else tuning.CLAIMS_GROWTH
        front = min(4 << claims.bit_length(), table // tuning.FRONT_RATIO)
        tables += table + front + claims // 2  # the last are the claims' marks

    scratch = capacity.mirrored * _SORTED_KEY
    for step, bound in capacity.steps:
        used = bound.slots * (node + offset * (step.edge_ids + step.weighted))
        if step.ranged or not bound.stride:
            used += bound.rows * (2 * offset + 16)
        if step.fanout > tuning.SHORT_ROW and not (plan.replace or step.weighted):
            used += _CELL * hash_size(bound.slots)
        scratch = max(scratch, used)

    arrays = live * (8 + 2 * len(shape.num_nodes) + 3 * len(shape.ends)) + 12
    return group * ((live + grows) * results + tables + scratch) + arrays * _ROUNDING
