"""An epoch delivers each batch once, through errors, interruptions and threads."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
)
from torch_geometric.loader import ZipLoader

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader
from support.compare import assert_same_epochs
from support.graphs import random_graph

both_loaders = pytest.mark.parametrize("kind", [GPUNeighborLoader, GPULinkNeighborLoader])


def load(kind=GPUNeighborLoader, **options):
    size = {} if "batch_sampler" in options else {"batch_size": 3}
    data = random_graph(60, 60 if kind is GPULinkNeighborLoader else 200)
    data = type(data)(x=data.x, edge_index=data.edge_index)
    return kind(data, [2], **{"seed": 0, "device": "cpu"} | size | options)


def failing_once(error, at):
    calls = itertools.count()

    def transform(batch):
        if next(calls) == at:
            raise error
        return batch

    return transform


@pytest.mark.parametrize("at", [7, 19])
@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_a_batch_is_counted_when_it_is_delivered(device, error, at):
    expected, loader = list(load()), load(transform=failing_once(error, at), device=device)
    batches = iter(loader)
    with pytest.raises(error):
        list(batches)
    (resumed := load()).load_state_dict(loader.state_dict())
    assert_same_epochs(resumed, expected[at:])
    skipped = error is RuntimeError  # as by a DataLoader, so that a loop can go past a bad batch
    assert [b.n_id.tolist() for b in batches] == [b.n_id.tolist() for b in expected[at + skipped :]]


class Flaky:
    """A sampler with no length, whose iterator outlives its one error."""

    def __init__(self, items, error, at=200):
        self.items, self.step = iter(items), failing_once(error, at)

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.step(self.items))


@pytest.mark.parametrize(
    ("form", "error"),
    [("sampler", OSError), ("BatchSampler", KeyboardInterrupt), ("batches", OSError)],
)
def test_a_sampler_that_raises_once_loses_nothing(device, tune, form, error):
    tune(THREADED_BATCH_BYTES=0)
    items = [n % 60 for n in range(75 if form == "batches" else 230)]
    options = {"sampler": Flaky(items, error)}
    if form == "BatchSampler":
        options = {"batch_sampler": BatchSampler(Flaky(items, error), 3, False)}
    elif form == "batches":
        options = {"batch_sampler": Flaky([[item] for item in items], error, 70)}
    batches, seen = iter(load(device=device, **options)), []
    with pytest.raises(error):
        for batch in batches:
            seen += batch.input_id.tolist()
    assert error is KeyboardInterrupt or len(seen) == (70 if form == "batches" else 198)
    assert seen + [n for batch in batches for n in batch.input_id.tolist()] == items


@pytest.fixture
def restless_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield ThreadPoolExecutor(4)
    sys.setswitchinterval(interval)


@both_loaders
def test_threads_that_share_an_iterator_get_each_batch_once(device, restless_threads, kind):
    batches = iter(load(kind, device=device))
    with restless_threads as pool:
        taken = [batch for share in pool.map(list, [batches] * 4) for batch in share]
    assert_same_epochs(sorted(taken, key=lambda batch: int(batch.input_id[0])), load(kind))


def test_threads_that_share_a_loader_get_epochs_and_calls_of_their_own(restless_threads):
    def epoch(loader):
        return [batch.e_id.tolist() for batch in loader]

    def call(loader):
        return loader(range(60)).e_id.tolist()

    shared, alone = load(), load()
    with restless_threads as pool:
        for work in (epoch, call):
            assert sorted(pool.map(work, [shared] * 8)) == sorted(map(work, [alone] * 8))


@both_loaders
@pytest.mark.parametrize("per_worker", [None, False, True])
def test_transform_runs_once_however_the_loader_is_driven(kind, per_worker):
    def count(batch):
        return batch.clone().update({"runs": batch.get("runs", 0) + 1})

    loader = load(kind, transform=count, filter_per_worker=per_worker)
    batches = [next(iter(loader)), loader([0]), loader.filter_fn(loader.collate_fn([0]))]
    if per_worker is not False:
        parts = {"batch_sampler": loader.batch_sampler, "collate_fn": loader.collate_fn}
        batches += DataLoader(loader.dataset, **parts)
    batches += next(iter(ZipLoader([loader], filter_per_worker=per_worker)))
    assert {batch.runs for batch in batches} == {1}


def distributed(count=60, **options):
    return DistributedSampler(range(count), 2, 0, **options)


def in_batches(size=3, **options):
    return {"batch_sampler": BatchSampler(distributed(**options), size, False)}


@pytest.mark.parametrize("taken", [0, 2])
@pytest.mark.parametrize(
    ("saved", "other", "difference"),
    [
        ({"sampler": distributed()}, {"sampler": distributed(seed=1)}, "seed is 0, .* is 1"),
        ({"sampler": distributed()}, {"sampler": distributed(shuffle=False)}, "shuffle is True"),
        ({"sampler": distributed()}, {"sampler": distributed(drop_last=True)}, "drop_last"),
        ({"sampler": distributed()}, {"sampler": distributed(50)}, "number of inputs is 60"),
        (in_batches(), in_batches(seed=1), "inner sampler's seed"),
        (in_batches(), in_batches(4), "sampler's batch_size is 3"),
        ({"sampler": RandomSampler(range(60))}, {"sampler": range(60)}, "is RandomSampler"),
        (
            {"sampler": SubsetRandomSampler(range(30))},
            {"sampler": SubsetRandomSampler(range(30, 60))},
            "sampler's indices",
        ),
    ],
)
def test_a_state_is_refused_by_another_sampler(saved, other, difference, taken):
    loader = load(**saved)
    list(itertools.islice(loader, taken))
    load(**saved).load_state_dict(state := loader.state_dict())
    with pytest.raises(ValueError, match=difference):
        load(**other).load_state_dict(state)
