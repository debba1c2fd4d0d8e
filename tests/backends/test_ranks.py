"""The default GPU under a launcher."""

import pytest
import torch
import torch.distributed as dist

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader, inference
from gpusample.backends.select import choose_device
from support.graphs import random_graph, ring

SLURM = {"SLURM_LOCALID": "1", "SLURM_NTASKS": "4"}


@pytest.fixture
def launch(virtual_gpu, monkeypatch):
    def start(variables, count=4):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return virtual_gpu(count=count, check=False)

    return start


@pytest.mark.parametrize(
    ("variables", "count", "index"),
    [
        ({}, 4, 0),
        ({"LOCAL_RANK": "2"}, 4, 2),
        ({"LOCAL_RANK": "5"}, 4, 1),
        ({"LOCAL_RANK": "3", "CUDA_VISIBLE_DEVICES": "3"}, 4, 0),
        ({"LOCAL_RANK": "-1"}, 4, 0),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "3"} | SLURM, 4, 3),
        ({"LOCAL_RANK": "0"} | SLURM, 4, 0),
        (SLURM, 2, 1),
    ],
    ids=str,
)
def test_the_local_rank_decides_the_gpu(launch, variables, count, index):
    gpu = launch(variables, count)
    assert choose_device(None).device == torch.device("cuda", index)
    assert gpu.contexts == {index} and torch.cuda.current_device() == 0


@pytest.mark.parametrize(("tasks", "index"), [("1", 2), ("8", 1)])
def test_spawned_processes_go_by_their_group(launch, monkeypatch, tasks, index):
    launch(SLURM | {"SLURM_NTASKS": tasks})
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_rank", lambda: 6)
    monkeypatch.setattr(dist, "get_world_size", lambda: 8)
    assert choose_device(None).device.index == index


@pytest.mark.parametrize("chosen", [0, 3])
def test_set_device_comes_before_the_rank(launch, chosen):
    launch({"LOCAL_RANK": "2"})
    torch.cuda.set_device(chosen)
    assert choose_device(None).device.index == chosen


def test_the_datas_gpu_and_an_explicit_device_come_before_the_rank(launch):
    launch({"LOCAL_RANK": "2"})
    assert GPUNeighborLoader(ring().to("cuda:1"), [1]).device.index == 1
    assert "LOCAL_RANK=2" in GPUNeighborLoader(ring(), [1]).describe()
    assert choose_device("cuda").device == torch.zeros(1).to("cuda").device
    assert choose_device(None).device.index == 2  # a stray context on GPU 0 moves nothing


def test_a_whole_job_leaves_gpu_0_alone(launch):
    gpu, data = launch({"LOCAL_RANK": "1"}), random_graph()
    data.x = torch.randn(60, 4096)
    options = {"batch_size": 30, "weight_attr": "w", "prefetch": 2}
    loaders = [
        GPUNeighborLoader(data, [2], range(4), memory_budget=data.x.nbytes, batch_size=2),
        GPULinkNeighborLoader(data, [2], data.edge_index[:, :40], neg_sampling="binary", **options),
    ]
    assert "host, pinned" in loaders[0].describe()
    assert {batch.x.device.index for loader in loaders for batch in loader} == {1}
    assert inference([torch.relu], ring()).device.index == 1
    assert gpu.contexts == {1}
