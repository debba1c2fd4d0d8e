"""The hop loop. Every kind of sampling on every back end goes through it."""

from gpusample.backends.protocol import Expander, Sampled, Workspace
from gpusample.core.capacity import Capacity
from gpusample.core.graph import Shape
from gpusample.core.plan import Plan
from gpusample.core.seeds import Group, Seeds


def run_hops(batches: Expander, plan: Plan) -> None:
    for steps in plan.hops:
        batches.freeze()
        for step in steps:
            batches.expand(step)
    if plan.induced is not None:
        batches.drop_edges()
        for step in plan.induced:
            batches.expand(step)
    for mirror in plan.mirrors or ():
        batches.mirror(mirror)


def sample(workspace: Workspace, plan: Plan, group: Group) -> Sampled:
    with workspace.plant(group) as batches:
        run_hops(batches, plan)
        return batches.close()


def dry_run(shape: Shape, plan: Plan, seeds: Seeds, batch_size: int) -> Capacity:
    capacity = Capacity(shape, plan, seeds.by_type(batch_size, len(shape.num_nodes)))
    run_hops(capacity, plan)
    return capacity
