"""Split features on GPUs, with other parts of the package."""

import copy

import pytest
import torch

from gpusample import SplitFeatures
from support.nccl import gloo_for_nccl
from support.ranks import contents, graph, launcher
from support.split_graphs import assert_whole, own, sharded
from virtual_gpu import VirtualGPU

launch = pytest.fixture(launcher, scope="module")
pytestmark = pytest.mark.virtual_gpu


def on_a_pluggable_allocator(rank, world):
    """The host never waits for a step, so memory that another stream frees would be reused."""
    with VirtualGPU(allocator="pluggable"), gloo_for_nccl():
        data = copy.copy(whole := graph())
        data.x = SplitFeatures(own(whole.x, rank, world).cuda(), cache_rows=20)
        loader = sharded(data, device="cuda")
        sums = torch.stack([batch.x.sum() for batch in loader]).cpu()
        assert torch.equal(sums, torch.stack([batch.x.sum() for batch in sharded(whole)]))
        return "fetched ahead" in loader.describe()


def test_no_rows_change_streams_if_the_allocator_ignores_record_stream(launch, needs_compiler):
    assert launch(on_a_pluggable_allocator, 2) == [False] * 2


def on_refresh(rank, world):
    with VirtualGPU(), gloo_for_nccl():
        data = copy.copy(whole := graph())
        data.x = SplitFeatures(own(whole.x, rank, world).cuda(), cache_rows=20)
        loader = sharded(data, device="cuda", count=24, defer=["x", "y"])
        for nodes in (None, [3]):
            next(batches := iter(loader))  # which leaves a fetch under way
            more = torch.tensor([[100, 99, 98], [0, 1, 2]])
            data.edge_index = whole.edge_index = torch.cat([data.edge_index, more], 1)
            data.y.numpy()[3] += 1
            loader.refresh(nodes)
            for batch in batches:
                assert_whole(batch, whole)
            plain = sharded(copy.deepcopy(whole), count=24)
            loader.set_epoch(7), plain.set_epoch(7)
            assert [*map(contents, loader)] == [*map(contents, plain)]


def test_refresh_works_with_a_fetch_under_way(launch, needs_compiler):
    assert launch(on_refresh, 2) == [None] * 2
