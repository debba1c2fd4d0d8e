"""Moments at which a GPU is still at work, and what it has no operator or no free memory for."""

import copy
import gc

import pytest
import torch
from torch_geometric.data import Data

from gpusample import GPUNeighborLoader, GPUNeighborSampler
from gpusample.engine import memory_plan
from gpusample.loader.base import engine_of
from gpusample.storage.attributes import Attribute
from support.compare import assert_same_epochs
from support.crowding import KIB, graph, load, table
from support.graphs import random_graph

pytestmark = pytest.mark.filterwarnings("ignore:gpusample has too little memory")
HOSTED = {"memory_budget": 900 * KIB}
READS = {
    "call": lambda data: (own := load(data, "cuda", **HOSTED), own([0, 1])),
    "deferred": lambda data: (own := load(data, "cuda", defer="x", **HOSTED), next(iter(own))),
    "rewritten": lambda data: (
        own := load(data, "cuda", transform_sampler_output=lambda out: out, **HOSTED),
        next(iter(own)),
    ),
    "request": lambda data: (
        own := GPUNeighborSampler(data, [0], device="cuda", memory_budget=1300 * KIB),
        own.sample([1998, 1999]),
    ),
}


@pytest.mark.parametrize("read", READS)
def test_features_on_the_host_may_be_edited_once_a_batch_has_them(virtual_gpu, read):
    virtual_gpu()
    before = (data := graph()).x.clone()
    source, batch = READS[read](data)
    rows = batch.x
    data.x.zero_()
    assert table(source)["x"] == "host, pinned"
    assert torch.equal(rows.cpu(), before[batch.n_id.cpu()])


def test_a_ragged_column_on_the_host_may_be_edited_once_a_batch_has_it(virtual_gpu):
    from support import frames

    virtual_gpu()
    data, column = graph(), frames.ragged(2000, 1, longest=200)
    data.tf = frames.frame_of({frames.torch_frame.multicategorical: column})
    del data.x
    loader, before = load(data, "cuda", **HOSTED), copy.deepcopy(data.tf)
    batch = next(iter(loader))
    column.values.zero_()
    assert "host, pinned" in table(loader).values()
    assert frames.listed(batch.tf) == frames.listed(before, batch.n_id)


def test_a_deferred_attribute_may_be_read_on_another_stream(virtual_gpu):
    virtual_gpu()
    loader = load(data := graph(), "cuda", defer="x", host_ids="n_id", pad=True)
    batch = loader([0, 1])
    with torch.cuda.stream(torch.cuda.Stream()):
        rows, expected = batch.x[:2], data.x[batch.n_id[:2]]
        del batch  # which frees the ids that the gather reads
        gc.collect()
        assert torch.equal(rows.cpu(), expected)


def test_a_request_that_ends_while_refresh_waits_keeps_its_rows(virtual_gpu, monkeypatch):
    virtual_gpu()
    sampler = GPUNeighborSampler(data := random_graph(), [1], device="cuda")
    requests, batches, wait = [sampler._pipeline.current()], [], torch.cuda.synchronize

    def wait_beside_a_request(device=None):
        wait(device)
        while requests:  # as another thread would, which began before the refresh
            with torch.cuda.stream(torch.cuda.Stream()), monkeypatch.context() as patch:
                patch.setattr(sampler._pipeline, "current", requests.pop)
                batches.append(sampler.sample([7]))
        gc.collect()

    before, data.x[7] = data.x[7].clone(), 1
    monkeypatch.setattr(torch.cuda, "synchronize", wait_beside_a_request)
    sampler.refresh([7])
    wait()
    assert torch.equal(batches[0].x[0].cpu(), before)
    assert sampler.sample([7]).x[0].tolist() == [1] * 4


@pytest.mark.parametrize(
    ("owner", "name"), [(memory_plan, "relation_on"), (Attribute, "on_device")]
)
def test_a_copy_is_complete_before_another_stream_can_find_it(
    virtual_gpu, monkeypatch, owner, name
):
    virtual_gpu()
    data, make = random_graph(), getattr(owner, name)
    data.x = data.x.t().contiguous().cuda().t()
    options = {"batch_size": 30, "strategy": "labor", "seed": 0}
    expected, met = GPUNeighborLoader(data, [2], device="cpu", **options), []

    def make_beside_another_loader(*arguments):
        made = make(*arguments)
        monkeypatch.setattr(owner, name, make)
        with torch.cuda.stream(torch.cuda.Stream()):  # as another thread would
            assert_same_epochs(GPUNeighborLoader(data, [2], device="cuda", **options), expected)
        met.append(name)
        return made

    monkeypatch.setattr(owner, name, make_beside_another_loader)
    GPUNeighborLoader(data, [2], device="cuda", **options)
    assert met


@pytest.mark.parametrize("dtype", [torch.uint16, torch.float8_e4m3fn])
@pytest.mark.parametrize("budget", [None, 900 * KIB])
def test_refresh_takes_types_that_torch_cannot_index(cuda, dtype, budget):
    data = graph()
    data.x = (words := torch.randint(100, (2000, 512), dtype=torch.uint8)).view(dtype)
    loader = load(data, cuda, memory_budget=budget)
    for edited, nodes in (([0, 1999], [0, 1999]), ([], [0, 5]), ([], None)):
        words.numpy()[edited] += 1
        loader.refresh(nodes)
        batch = loader([0, 1])
        assert torch.equal(batch.x.view(torch.uint8).cpu(), words[batch.n_id.cpu()])


def test_a_pass_over_many_rows_keeps_to_the_planned_scratch(virtual_gpu, tune):
    tune(CHUNK_EDGES=2**11, DENSE_TABLE_NODES=0)
    gpu, ids = virtual_gpu(), torch.arange(2**15)
    data = Data(edge_index=torch.stack([ids.roll(1), ids]), num_nodes=len(ids))
    engine = engine_of(load(data, "cuda", strategy="labor"))
    (edges,), plan = engine.config.edges, engine.memory_plan
    assert gpu.stats.peak_memory <= plan.resident_bytes + edges.scratch(engine.config.shape)
