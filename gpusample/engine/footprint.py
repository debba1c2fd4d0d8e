"""A loader's memory plan: what it asks of the placement, and how the answer is shown."""

import dataclasses
from dataclasses import dataclass

from gpusample.adapter.levels import Levels
from gpusample.backends.cuda.sizing import workspace_bytes
from gpusample.core import tuning
from gpusample.core.plan import Plan
from gpusample.engine.hops import dry_run
from gpusample.engine.prefetch import HOST_DEPTH
from gpusample.features.attributes import Attribute
from gpusample.graph.relations import EdgeList
from gpusample.loaders.settings import Settings
from gpusample.memory.placement import Demand, Item, Placement, cache_bytes, place

_HELD_BATCHES = 2  # a training loop still holds one batch while it asks for the next
_NODE_BYTES, _EDGE_BYTES = 17, 25  # of a batch's ids and masks
_ROUNDING = 512  # torch's allocator, per array


@dataclass(frozen=True, eq=False)
class MemoryPlan:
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


def plan_memory(
    settings: Settings, plan: Plan, edges: list[EdgeList], levels: Levels
) -> MemoryPlan:
    device, shape, seeds = settings.choice.device, settings.structure.shape, settings.inputs.seeds
    graph = Item(
        sum(edge_set.size(shape) + 4 * _ROUNDING for edge_set in edges),
        ready=all(edge_set.ready(shape, device) for edge_set in edges),
    )
    inputs = Item(_input_bytes(settings) + 12 * _ROUNDING, movable=False)
    items = {
        attribute: Item(
            size + _ROUNDING if (size := attribute.size(device)) else 0,
            ready=attribute.is_ready(device),
            movable=attribute.rows is not None,
            rows=len(attribute.rows)
            if attribute.rows is not None and number < len(levels.nodes)
            else 0,
            cached=attribute.cached_rows(device),
        )
        for number, part in enumerate((*levels.nodes, *levels.edges))
        for attribute in part.values()
    }
    if device.type == "cpu":
        return MemoryPlan(Placement(group=1), graph, inputs, items)

    size = settings.planned_size
    plans = {exact: dataclasses.replace(plan, exact=exact) for exact in (False, True)}
    capacities = {exact: dry_run(shape, plans[exact], seeds, size) for exact in plans}
    listed, ahead = sum(seeds.lengths(size)), settings.prefetch != 0

    def workspace(group: int, exact: bool) -> int:
        order = 8 * seeds.count + 24 * -(-seeds.count // max(size, 1))
        orders = 1 + (ahead and settings.schedule.is_foreseeable)
        return orders * order + workspace_bytes(
            shape, plans[exact], capacities[exact], listed, group, 1 + ahead
        )

    counts = (*capacities[True].nodes, *capacities[True].edges)
    ids = [_NODE_BYTES] * len(levels.nodes) + [_EDGE_BYTES] * len(levels.edges)
    batch = _EDGE_BYTES * listed + sum(
        count * (own + sum(a.row_bytes for a in part.values())) + (4 + len(part)) * _ROUNDING
        for count, own, part in zip(counts, ids, (*levels.nodes, *levels.edges), strict=True)
    )
    group = tuning.GROUP_SIZE if settings.prefetch is None else (settings.prefetch + 1) // 2
    if settings.batch_size and settings.schedule.sampler is None:
        group = min(group, len(settings.schedule))
    demand = Demand(
        group=max(group, 1),
        workspace=workspace,
        batches=lambda remote: batch * (_HELD_BATCHES + 2 * HOST_DEPTH * (remote and ahead)),
        scratch=max((edge_set.scratch(shape) for edge_set in edges), default=0),
    )
    placement = place(device, settings.budget, graph, [inputs, *items.values()], demand)
    return MemoryPlan(placement, graph, inputs, items)


def _input_bytes(settings: Settings) -> int:
    inputs = settings.inputs
    arrays = (*inputs.seeds.tensors(), inputs.input_ids, inputs.labels)
    return sum(array.nbytes for array in arrays if array is not None)
