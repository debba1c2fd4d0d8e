"""What an epoch on a GPU leaves to the next, and that no batch can tell."""

import gc

import pytest
import test_memory
import torch
from test_lifecycle import load
from test_memory import KIB

from gpusample import GPUNeighborLoader
from gpusample.pipeline import carry
from support.compare import assert_same, assert_same_epochs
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
def test_another_epoch_than_the_one_foreseen(cuda, change):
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


def test_a_state_between_epochs_knows_nothing_of_it(cuda):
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
def test_a_loader_that_saves_memory_keeps_nothing(virtual_gpu, options):
    virtual_gpu()
    loader = test_memory.load(test_memory.graph(), "cuda", **options)
    before = torch.cuda.memory_allocated()
    epoch(loader)
    assert torch.cuda.memory_allocated() == before


@pytest.mark.filterwarnings("error:.*memory")
def test_kept_memory_gives_way_to_another_loader(virtual_gpu):
    gpu, data = virtual_gpu(memory=2**24), random_graph(20_000, 500)
    large, small = (
        GPUNeighborLoader(data, [2], range(size), batch_size=5, seed=0) for size in (60, 5)
    )
    expected = next(
        iter(GPUNeighborLoader(data, [2], range(5), batch_size=5, seed=0, device="cpu"))
    )
    for use in (
        lambda: small,
        lambda: GPUNeighborLoader(data, [2], range(5), batch_size=5, seed=0),
    ):
        gpu.occupy(0, 0)
        epoch(large)
        gpu.occupy(0, 2**24 - torch.cuda.memory_allocated())
        assert_same(next(iter(use())), expected)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, OverflowError])
def test_an_error_of_the_next_epoch_spares_this_one(cuda, monkeypatch, error):
    expected, loader, sample, calls = load("cpu"), load(cuda), carry.sample, iter(range(99))

    def fail_early(*arguments):
        if next(calls) == 3:
            raise error
        return sample(*arguments)

    monkeypatch.setattr(carry, "sample", fail_early)
    for _ in range(2):
        assert_same_epochs(loader, expected)
    assert "4 at a time" in loader.describe()
