"""What decides an engine's batches, in the form that a saved state holds it."""

from torch import Tensor

from gpusample.core.changes import mixed_sum
from gpusample.core.keys import derive
from gpusample.core.seeds import LinkSeeds, WalkSeeds
from gpusample.engine.engine import Engine

Fingerprint = dict[str, object]


def checksum(*arrays: Tensor | None) -> int:
    """Depends on values and their order, and not on device, integer width or chunk size."""
    total = 0
    for array in arrays:
        total = derive(total, 0 if array is None else int(mixed_sum(array)) % 2**64)
    return total


def fingerprint(engine: Engine, exclusions: tuple[int, ...]) -> Fingerprint:
    """All that decides which batches come. Keys are what an error message calls them."""
    request, shape = engine.request, engine.graph.shape
    schedule, seeds, sampling = request.schedule, request.seeds, request.sampling
    triplets, amount = (
        (seeds.triplets, seeds.amount) if isinstance(seeds, LinkSeeds) else (False, 0)
    )
    rows = [
        array
        for relation in engine.graph.relations
        for array in (
            relation.offsets,
            relation.sources[:: relation.stride],
            relation.times,
            relation.weights,
        )
    ]
    walks = isinstance(seeds, WalkSeeds) and f"{seeds.roots} of length {seeds.length}"
    return {
        "batch of walks": walks or None,
        "number of nodes": sum(shape.num_nodes),
        "number of edges": sum(shape.num_edges),
        "number of inputs": seeds.count,
        "num_neighbors": str(
            [hop[0] if len(set(hop)) == 1 else list(hop) for hop in sampling.fanouts]
        ),
        "batch_size": schedule.batch_size,
        "shuffle": schedule.shuffle,
        "drop_last": schedule.drop_last,
        "use of a sampler": schedule.sampler is not None,
        "use of a generator": schedule.generator is not None,
        "seed": schedule.seed,
        "world size": schedule.world_size,
        "replace": sampling.replace,
        "disjoint": sampling.disjoint,
        "subgraph_type": sampling.subgraph_type,
        "temporal_strategy": "last" if sampling.newest else "uniform",
        "time_window": sampling.window,
        "strict_time": sampling.strict_time,
        "neg_sampling": f"{'triplet' if triplets else 'binary'} {float(amount)}",
        "exclude_edges": str([*exclusions] or [0] * len(shape.ends)),
        "strategy": sampling.strategy,
        "true_negatives": seeds.avoided is not None,
        "type of the inputs": str([side.node_type for side in seeds.sides]),
        "checksum of the inputs": checksum(*seeds.tensors()),
        "checksum of the graph, with its times and weights": checksum(*rows),
    }
