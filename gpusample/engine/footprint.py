"""A request's footprint on its device: the sizes of all that it needs, and where each went."""

import functools
from dataclasses import dataclass

from gpusample.core import tuning
from gpusample.core.capacity import Capacity
from gpusample.core.seeds import LinkSeeds
from gpusample.engine.prefetch import HOST_DEPTH
from gpusample.engine.request import Request
from gpusample.features.attributes import Attribute
from gpusample.memory.placement import Demand, Item, Placement, cache_bytes, place

_HELD_BATCHES = 2  # a training loop still holds one batch while it asks for the next
_NODE_BYTES, _EDGE_BYTES = 17, 25  # of a batch's ids and masks
_ROUNDING = 512  # torch's allocator, per array


@dataclass(frozen=True, eq=False)
class Footprint:
    """The graph, the inputs and the attributes as items, with their placement."""

    placement: Placement
    graph: Item
    inputs: Item
    items: dict[Attribute, Item]

    @property
    def graph_on_host(self) -> bool:
        return self.graph in self.placement.hosted

    @property
    def resident_bytes(self) -> int:
        """What is on the device besides the workspace and the batches."""
        hosted, items = self.placement.hosted, (self.graph, self.inputs, *self.items.values())
        return sum(cache_bytes(i, hosted[i]) if i in hosted else i.size for i in items)

    def cached_rows(self, attribute: Attribute) -> int | None:
        """How many rows of a host attribute the GPU caches. None if all of it is on the device."""
        return self.placement.hosted.get(self.items[attribute])


def plan_footprint(request: Request) -> Footprint:
    """Decides from sizes alone, before anything is uploaded."""
    device, shape, seeds = request.resources.choice.device, request.shape, request.seeds
    edges = request.edge_lists()
    graph = Item(
        sum(own.size(shape) + 4 * _ROUNDING for own in edges),
        ready=all(own.ready(shape, device) for own in edges),
    )
    arrays = *seeds.tensors(), seeds.input_ids, isinstance(seeds, LinkSeeds) and seeds.labels
    inputs = Item(sum(getattr(a, "nbytes", 0) for a in arrays) + 12 * _ROUNDING, movable=False)
    items = {
        attribute: Item(
            size + _ROUNDING if (size := attribute.size(device)) else 0,
            ready=attribute.is_ready(device),
            movable=attribute.rows is not None,
            rows=len(attribute.rows)
            if attribute.rows is not None and part < len(shape.num_nodes)
            else 0,
            cached=attribute.cached_rows(device),
        )
        for part, attributes in enumerate(request.kept_attributes())
        for attribute in attributes.values()
    }
    placement = Placement(group=1, exact=request.resources.exact)
    if device.type == "cuda":
        demand = _demand(request, max((own.scratch(shape) for own in edges), default=0))
        placement = place(
            device, request.resources.budget, graph, [inputs, *items.values()], demand
        )
    return Footprint(placement, graph, inputs, items)


def _demand(request: Request, scratch: int) -> Demand:
    from gpusample.backends.cuda import sizing  # imports CuPy

    shape, seeds, schedule = request.shape, request.seeds, request.schedule
    size, prefetch = request.planned_size, request.resources.prefetch
    ahead = prefetch != 0
    order = 8 * seeds.count + 24 * -(-seeds.count // max(size, 1)) + _ROUNDING
    orders = order * (1 + (ahead and schedule.is_foreseeable))
    measure = functools.cache(lambda exact: sizing.measure(shape, request.plan(exact), seeds, size))

    def workspace(group: int, exact: bool) -> int:
        peak, held = measure(exact)
        return orders + peak.of_group(group) + ahead * held.of_group(group)

    capacity = Capacity.of(shape, request.plan(True), seeds, size)
    ids = [_NODE_BYTES] * len(capacity.nodes) + [_EDGE_BYTES] * len(capacity.edges)
    parts = zip((*capacity.nodes, *capacity.edges), ids, request.kept_attributes(), strict=True)
    batch = _EDGE_BYTES * capacity.seeds + sum(
        count * (own + sum(a.row_bytes for a in part.values())) + (4 + len(part)) * _ROUNDING
        for count, own, part in parts
    )
    group = tuning.GROUP_SIZE if prefetch is None else (prefetch + 1) // 2
    if schedule.usual_size and schedule.sampler is None:
        group = min(group, len(schedule))
    return Demand(
        group=0 if request.resources.exact else max(group, 1),
        workspace=workspace,
        batches=lambda remote: batch * (_HELD_BATCHES + 2 * HOST_DEPTH * (remote and ahead)),
        scratch=scratch,
    )
