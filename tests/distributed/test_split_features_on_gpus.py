"""Split features with GPU loaders: on virtual GPUs, and over NCCL if there are two real ones."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from gpusample import SplitFeatures
from support.nccl import gloo_for_nccl
from support.ranks import graph, launcher
from support.split_graphs import assert_same_batches, own, sharded
from virtual_gpu import VirtualGPU

launch = pytest.fixture(launcher, scope="module")


def on_gpus(rank, world, backend):
    whole = graph()
    for home, cache_rows in (("cuda", 20), ("cpu", 20), ("cuda", 0)):
        data = copy.copy(whole)
        rows = whole.x[: 0 if rank else None] if cache_rows == 0 else own(whole.x, rank, world)
        data.x = SplitFeatures(rows.clone().to(home), cache_rows=cache_rows)
        data.y = SplitFeatures(whole.y[: 0 if rank else None].clone())
        torch.cuda.synchronize()
        loader = assert_same_batches(data, whole, 1, "cuda", count=12)
        assert f"split over 2 ranks by {backend}" in loader.describe()
        batches, streams = iter(loader), [torch.cuda.Stream() for _ in range(len(loader))]
        for stream in streams:
            with torch.cuda.stream(stream):
                batch = next(batches)
                assert torch.equal(batch.x.cpu(), whole.x[batch.n_id.cpu()])
    assert_same_batches(data, whole, 1, "cpu")
    if backend == "NCCL":
        with pytest.raises(RuntimeError, match="only one has its loader on a GPU"):
            list(sharded(data, device="cuda" if rank else "cpu"))


def on_virtual_gpus(rank, world, backend):
    with VirtualGPU(), gloo_for_nccl() if backend == "NCCL" else contextlib.nullcontext():
        on_gpus(rank, world, backend)


@pytest.mark.virtual_gpu
@pytest.mark.parametrize("backend", ["gloo", "NCCL"])
def test_on_virtual_gpus(launch, needs_compiler, backend):
    assert launch(on_virtual_gpus, 2, backend) == [None] * 2


def leaving_tensors_to_gloo(rank, world):
    with VirtualGPU():
        for _ in range(2000):
            dist.all_to_all_single(torch.empty(8, pin_memory=True), torch.zeros(8), async_op=True)
        dist.all_to_all_single(last := torch.empty(8), torch.ones(8))
    return last.tolist()


def test_the_virtual_gpu_lets_gloos_threads_free_memory(launch, needs_compiler):
    assert launch(leaving_tensors_to_gloo, 1) == [[1.0] * 8]


def on_an_unset_device(rank, world):
    """Under NCCL, torch sends objects through the current GPU."""
    gather, current = dist.all_gather_object, []

    def watched(*arguments):
        current.append(torch.cuda.current_device())
        gather(*arguments)

    with VirtualGPU(count=2), mock.patch.object(dist, "all_gather_object", watched):
        SplitFeatures(torch.zeros(3, 2, device=f"cuda:{rank}"))
    return current


def test_the_ranks_meet_on_the_gpus_of_their_slices(launch, needs_compiler):
    assert launch(on_an_unset_device, 2) == [[0], [1]]


def on_a_bound_device(rank, world):
    """A new NCCL group would then wait for the ranks outside it."""
    part = dist.new_subgroups(1)[0]
    dist.group.WORLD.bound_device_id = torch.device("cuda", rank)
    with (
        mock.patch.object(dist, "get_backend_config", lambda group: "cuda:nccl"),
        mock.patch.object(dist, "new_group", return_value=part) as new_group,
    ):
        SplitFeatures(torch.zeros(3, 2), group=part)
    return [call.args[2] for call in new_group.call_args_list]


def test_a_subgroup_splits_no_communicator_off_the_world(launch):
    assert launch(on_a_bound_device, 2) == [["gloo"]] * 2


@pytest.mark.real_gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each rank")
def test_on_real_gpus(launch):
    assert launch(on_gpus, 2, "NCCL", backend="nccl") == [None] * 2
