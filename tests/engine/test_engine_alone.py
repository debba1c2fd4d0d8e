"""The engine on its own, with no loader and no PyG object."""

import pytest
import torch

from gpusample.backends.select import choose_device
from gpusample.core.graph import Shape
from gpusample.core.seeds import NodeSeeds, SeedList
from gpusample.engine.config import SamplerConfig
from gpusample.engine.engine import Engine, EpochIterator
from gpusample.engine.schedule import Schedule
from gpusample.storage.attributes import Attribute
from gpusample.storage.csr import End
from gpusample.storage.relations import EdgeList
from support.graphs import random_graph, ring


def config_of(device, edge_index, nodes, seeds, size, sampling, **others):
    count = edge_index.size(1)
    ends = tuple(End(ids, nodes, "edges") for ids in edge_index)
    return SamplerConfig(
        Shape((nodes,), ((0, 0),), (count,), (count,)),
        (EdgeList(edge_index, count, nodes, nodes, ends),),
        choose_device(device),
        NodeSeeds(len(seeds), (SeedList(0, torch.tensor(seeds)),)),
        Schedule(len(seeds), size, seed=0),
        **sampling,
        **{"attributes": ({}, {})} | others,
    )


def test_an_engine_gives_an_epoch_and_a_single_batch_of_a_ring(device):
    attributes = {"x": Attribute.of("x", ring().x), "name": Attribute.of("name", [*"abcdef"])}, {}
    sampling = {"fanouts": ((-1,),)}
    engine = Engine(
        config_of(device, ring().edge_index, 6, [3, 0], 1, sampling, attributes=attributes)
    )
    first, second = EpochIterator(engine, epoch := engine.begin(0))
    assert epoch.batch == epoch.length == 2
    assert first.sampled[0]["n_id"].tolist() == [3, 2, 4] and first.sampled[1]["e_id"].tolist() == [
        6,
        7,
    ]
    assert first.sampled[1]["edge_index"].tolist() == [[1, 2], [0, 0]]
    assert second.attributes[0]["x"].tolist() == [[0], [50], [10]]
    assert second.attributes[0]["name"] == [*"afb"]
    both = engine.batch(engine.config.schedule.call([1, 0], 0, 0))
    assert (both.sampled[0]["n_id"].tolist(), both.size) == ([0, 3, 5, 1, 2, 4], 2)


@pytest.mark.parametrize(
    "options",
    [{}, {"disjoint": True}, {"subgraph_type": "induced"}, {"fanouts": ((70,), (2,))}],
    ids=str,
)
def test_the_planned_workspace_is_close_above_the_real_one(virtual_gpu, options):
    """With every degree alike, the bounds that the plan starts from are the true ones."""
    gpu, nodes, degree = virtual_gpu(check=False), 1000, 80
    sources = random_graph(nodes, nodes * degree).edge_index[0]
    edge_index = torch.stack([sources, torch.arange(nodes).repeat_interleave(degree)])
    sampling = {"fanouts": ((5,), (4,))} | options
    engine = Engine(config_of("cuda", edge_index, nodes, [*range(256)], 8, sampling))
    workspace, before = engine.writer.new_workspace(), torch.cuda.memory_allocated()
    gpu.stats.reset()
    for sampled in [*map(workspace.sample, engine.groups(engine.begin(0)))]:
        sampled.release()
    real, planned = gpu.stats.peak_memory - before, engine.memory_plan.placement.workspace
    assert real <= planned and (planned <= 1.2 * real or "subgraph_type" in options)
