"""What an epoch on a GPU leaves to the next, and that no batch can tell."""

import gc
import os

import pytest
import torch
from test_lifecycle import load
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE

from benchmarks.harness.gpu_metrics import planned_bytes
from gpusample import GPUNeighborLoader, inference
from gpusample.engine import prefetch
from support import crowding
from support.compare import assert_same, assert_same_epochs
from support.crowding import KIB
from support.graphs import random_graph

BATCHES = 12


@pytest.fixture(autouse=True)
def _three_groups(tune):
    tune(GROUP_SIZE=4)


def epoch(loader):
    return [batch.cpu() for batch in loader]


def first_batch_costs(gpu, loader):
    """The groups that are sampled, and the uploads, before an epoch's first batch."""
    gpu.stats.reset()
    batches = iter(loader)
    next(batches)
    costs = gpu.stats.launches["list_seeds"], gpu.stats.ops["_to_copy"]
    assert sum(1 for _ in batches) == BATCHES - 1
    return costs


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": False},
        {"shard": (1, 2)},
        {"batch_size": 60},
        {"seed": None},
        {"generator": True},
        {"prefetch": 0},
        {"pad": True, "disjoint": True},
    ],
    ids=str,
)
def test_epochs_and_generators_are_as_on_the_cpu(cuda, options):
    def run(device):
        torch.manual_seed(0)
        own = torch.Generator().manual_seed(1)
        loader = load(device, **options | {"generator": own if "generator" in options else None})
        for _ in range(3):
            yield epoch(loader), torch.cat([torch.get_rng_state(), own.get_state()])

    for (found, state), (wanted, wanted_state) in zip([*run(cuda)], [*run("cpu")], strict=True):
        assert_same_epochs(found, wanted)
        assert torch.equal(state, wanted_state)


def test_with_a_seed_the_next_epoch_is_under_way(virtual_gpu, monkeypatch):
    gpu, shuffle, shuffles = virtual_gpu(), torch.randperm, []
    monkeypatch.setattr(torch, "randperm", lambda *a, **k: shuffles.append(a) or shuffle(*a, **k))
    loader = load("cuda")
    assert first_batch_costs(gpu, loader) == (2, 1)
    assert first_batch_costs(gpu, loader) == (1, 0)  # only the second group, for later
    assert gpu.stats.launches["list_seeds"] == 3 and len(shuffles) == 3


@pytest.mark.parametrize("seed", [0, None])
def test_tables_are_cleared_in_the_first_epoch_only(virtual_gpu, seed):
    gpu, clearings = virtual_gpu(), []
    loader = load("cuda", seed=seed)
    for _ in range(3):
        gpu.stats.reset()
        epoch(loader)
        clearings.append(gpu.stats.ops["fill_"])
    assert clearings == [1, 0, 0]


@pytest.mark.parametrize("change", ["epoch", "same epoch", "state", "x", "fanouts", "abandon"])
def test_another_epoch_than_the_prefetched_one_is_correct(cuda, change):
    def run(device):
        loader = load(device)
        batches = iter(loader)
        next(batches)
        state = loader.state_dict()
        list(batches)
        if change.endswith("epoch"):
            loader.set_epoch(7 * (change == "epoch"))
        elif change == "state":
            loader.load_state_dict(state)
        elif change == "x":
            loader.data.x += 1
        elif change == "fanouts":
            loader.num_neighbors = [1, 4]
        else:
            next(iter(loader))
        return epoch(loader) + epoch(loader)

    assert_same_epochs(run(cuda), run("cpu"))


def test_a_state_between_epochs_ignores_the_prefetched_epoch(cuda):
    loaders = load(cuda), load("cpu")
    assert_same_epochs(*loaders)
    assert loaders[0].state_dict() == loaders[1].state_dict()


def test_a_loader_that_is_dropped_takes_its_memory_along(cuda):
    before, loader = torch.cuda.memory_allocated(), load(cuda)
    for batch in loader:  # the host never waits
        del batch
    gc.disable()
    try:
        del loader
        assert torch.cuda.memory_allocated() == before
    finally:
        gc.enable()


def test_only_the_latest_loaders_stay_warm(virtual_gpu, tune):
    gpu, data = virtual_gpu(), random_graph()
    tune(WARM_LOADERS=2)
    loaders, held = [load("cuda", data) for _ in range(4)], []
    for loader in loaders:
        epoch(loader)
        held.append(torch.cuda.memory_allocated())
    assert held[0] < held[1] == held[2] == held[3]
    assert first_batch_costs(gpu, loaders[2]) == (1, 0)
    assert first_batch_costs(gpu, loaders[1])[0] == 2


@pytest.mark.filterwarnings("ignore:gpusample has too little memory")
@pytest.mark.parametrize("options", [{"prefetch": 0}, {"memory_budget": 900 * KIB}], ids=str)
def test_a_loader_that_saves_memory_caches_no_workspace(virtual_gpu, options):
    virtual_gpu()
    loader = crowding.load(crowding.graph(), "cuda", **options)
    before = torch.cuda.memory_allocated()
    epoch(loader)
    assert torch.cuda.memory_allocated() == before


@pytest.mark.filterwarnings("error:.*memory")
@pytest.mark.parametrize("use", ["epoch", "new loader", "call", "inference"])
def test_cached_workspaces_are_freed_when_memory_is_short(virtual_gpu, use):
    gpu, data = virtual_gpu(memory=2**26), Data(edge_index=random_graph().edge_index)
    data.num_nodes, model = 2**19, GraphSAGE(4, 4, 1).cuda()

    def make(inputs, device="cuda"):
        return GPUNeighborLoader(data, [2], range(inputs), batch_size=5, seed=0, device=device)

    large, small = make(60), make(5)
    epoch(large)
    gpu.occupy(0, 2**26 - torch.cuda.memory_allocated())
    if use == "inference":
        assert inference(model, random_graph()).is_cuda
    elif use == "call":
        assert_same(small([0, 1]), make(5, "cpu")([0, 1]))
    else:
        assert_same_epochs(small if use == "epoch" else make(5), make(5, "cpu"))


@pytest.mark.filterwarnings("ignore:.*fewer batches at a time")
def test_prefetching_after_a_last_batch_group_that_never_fits(virtual_gpu, monkeypatch):
    gpu, data = virtual_gpu(memory=2**26), random_graph()
    data.x, leave, attempts = torch.zeros(60, 2**15), prefetch.put_workspace, iter(range(20))
    monkeypatch.setattr(
        prefetch, "put_workspace", lambda *kept: (leave(*kept), 1 / (19 - next(attempts)))
    )
    loader = load("cuda", data, batch_size=20)
    gpu.occupy(0, 2**26 - torch.cuda.memory_allocated() - 2**20)
    with pytest.raises(torch.OutOfMemoryError, match="to go on with the epoch"):
        next(iter(loader))


@pytest.mark.parametrize("seed", [0, None])
def test_later_epochs_keep_to_the_plan(virtual_gpu, seed):
    gpu, inputs = virtual_gpu(check=False), torch.zeros(8000, dtype=torch.int64)
    data, options = Data(edge_index=random_graph().edge_index), {"prefetch": 2, "seed": seed}
    loader = GPUNeighborLoader(data, [], inputs, batch_size=100, shuffle=True, **options)
    gpu.stats.reset()
    for _ in range(2):
        assert sum(1 for _ in loader) == 80
    assert gpu.stats.peak_memory <= planned_bytes(loader)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_prefetched_batches(virtual_gpu):
    gpu, loader = virtual_gpu(), load("cuda")
    epoch(loader)
    gpu.stats.reset()
    if not (child := os.fork()):
        del loader
        os._exit(gpu.stats.waits.total())
    assert os.waitpid(child, 0)[1] == 0
    del loader
    assert gpu.stats.waits.total() == 1


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, OverflowError])
def test_an_error_of_the_next_epoch_spares_this_one(cuda, monkeypatch, error):
    from gpusample.backends.cuda.workspace import CudaWorkspace

    expected, loader, sample, calls = load("cpu"), load(cuda), CudaWorkspace.sample, iter(range(99))

    def fail_early(*arguments):
        if next(calls) == 3:
            raise error
        return sample(*arguments)

    monkeypatch.setattr(CudaWorkspace, "sample", fail_early)
    for _ in range(2):
        assert_same_epochs(loader, expected)
    assert "4 at a time" in loader.describe()
