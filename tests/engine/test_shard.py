"""`shard=(rank, world_size)`, with all ranks in this process."""

import collections
import itertools

import pytest
import torch
from torch_geometric.data import HeteroData

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader
from support.ranks import contents, graph, make_loader

DATA = graph()
both_loaders = pytest.mark.parametrize("kind", ["node", "link"])


def shards(kind, count, world, **options):
    return [make_loader(kind, DATA, count, shard=(r, world), **options) for r in range(world)]


def inputs(batches):
    return [position for batch in batches for position in batch.input_id.tolist()]


def own_inputs(batches):
    return [p for batch in batches for p in batch.input_id[: batch.num_own_inputs].tolist()]


@both_loaders
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_get_equal_batches_and_count_each_input_once(kind, shuffle, drop_last):
    for count, world, size in itertools.product((0, 1, 3, 8, 9, 23), (1, 2, 4, 7), (1, 2, 5)):
        loaders = shards(kind, count, world, batch_size=size, shuffle=shuffle, drop_last=drop_last)
        epochs = [list(loader) for loader in loaders]
        full, rest = divmod(-(-count // world), size)
        sizes = [size] * full + [rest] * bool(rest and not drop_last)
        for loader, batches in zip(loaders, epochs, strict=True):
            assert [len(batch.input_id) for batch in batches] == sizes
            assert len(loader) == len(sizes)
        counted = sorted(own_inputs(itertools.chain(*epochs)))
        assert len(set(counted)) == len(counted) == min(count, world * sum(sizes))
        assert set(counted) <= set(range(count))
        assert len(inputs(itertools.chain(*epochs))) - len(counted) < world


@both_loaders
@pytest.mark.parametrize("count", [2, 23])
def test_the_split_is_that_of_torchs_distributed_sampler(kind, count):
    for rank, loader in enumerate(shards(kind, count, 4, batch_size=5)):
        sampler = torch.utils.data.DistributedSampler(range(count), 4, rank, shuffle=False)
        assert inputs(loader) == list(sampler)


@both_loaders
@pytest.mark.parametrize("source", ["torch", "generator", "seed"])
def test_ranks_agree_on_each_epochs_shuffle_whatever_their_generators(kind, source):
    orders = collections.defaultdict(list)
    for rank in range(3):
        torch.manual_seed(rank)
        options = {"generator": torch.Generator().manual_seed(rank), "seed": 5}
        options = {key: value for key, value in options.items() if key == source}
        loader = make_loader(kind, DATA, 60, batch_size=8, shuffle=True, shard=(rank, 3), **options)
        if rank:  # which must not move the shuffle on
            iter(loader), loader([0]), len(loader)
        for epoch in range(3):
            orders[epoch] += inputs(loader)
        loader.set_epoch(1)
        assert inputs(loader) == orders[1][-20:]
    assert all(sorted(order) == list(range(60)) for order in orders.values())
    assert len({frozenset(order[:20]) for order in orders.values()}) == 3


@both_loaders
def test_the_seed_changes_the_shuffle(kind):
    first, second = (shards(kind, 60, 2, shuffle=True, seed=seed)[0] for seed in (1, 2))
    assert set(inputs(first)) != set(inputs(second))


@both_loaders
@pytest.mark.parametrize("seed", [None, 3])
def test_ranks_sample_independently(kind, seed):
    """Both ranks expand the same hub again and again, with the same torch seed."""
    star = type(DATA)(edge_index=torch.tensor([[1, 2, 3, 4], [0, 0, 0, 0]]), num_nodes=5)
    draws, picks = 1600, []
    for rank in range(2):
        torch.manual_seed(0)
        hubs = torch.zeros(2 * draws, dtype=torch.int64)
        options = {"batch_size": 100, "disjoint": True, "seed": seed, "device": "cpu"}
        if kind == "node":
            loader = GPUNeighborLoader(star, [1], hubs, shard=(rank, 2), **options)
        else:
            links = torch.stack([hubs, hubs + 1])
            loader = GPULinkNeighborLoader(star, [1], links, shard=(rank, 2), **options)
        picks.append(torch.cat([batch.e_id for batch in loader]))
    pairs = (4 * picks[0] + picks[1]).bincount(minlength=16)
    assert pairs.sum() == draws
    assert ((pairs - draws / 16) ** 2 / (draws / 16)).sum() < 44.3  # 15 degrees, p = 1e-4


def test_ranks_draw_different_negatives():
    batches = [next(iter(loader)) for loader in shards("link", 40, 2, batch_size=20, seed=0)]
    first, second = (batch.n_id[batch.edge_label_index[:, 20:]] for batch in batches)
    assert (first == second).sum() < 5


@both_loaders
@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("taken", [0, 2, 3])
def test_each_rank_resumes_from_its_own_state(kind, seed, taken):
    options = {"batch_size": 3, "shuffle": True, "seed": seed}
    pairs = zip(shards(kind, 22, 3, **options), shards(kind, 22, 3, **options), strict=True)
    for rank, (loader, resumed) in enumerate(pairs):
        torch.manual_seed(rank)
        list(loader)
        batches = iter(loader)
        list(itertools.islice(batches, taken))
        state, torchs_state = loader.state_dict(), torch.get_rng_state()
        expected = [*batches, *loader, *loader]
        torch.set_rng_state(torchs_state)
        resumed.load_state_dict(state)
        got = [*resumed, *resumed, *resumed][: len(expected)]
        assert [*map(contents, got)] == [*map(contents, expected)]


@both_loaders
def test_the_state_of_one_rank_resumes_every_rank(kind):
    """Checkpoints are usually written by rank 0 alone."""
    options = {"batch_size": 3, "shuffle": True, "seed": 3}
    loaders = shards(kind, 22, 3, **options)
    passes = [iter(loader) for loader in loaders]
    for batches in passes:
        next(batches)
    state = loaders[0].state_dict()
    for batches, resumed in zip(passes, shards(kind, 22, 3, **options), strict=True):
        resumed.load_state_dict(state)
        assert [*map(contents, resumed)] == [*map(contents, batches)]
    with pytest.raises(ValueError, match="other options"):
        shards(kind, 22, 2, **options)[0].load_state_dict(state)


@both_loaders
@pytest.mark.parametrize("pad", [False, True])
def test_shards_are_the_same_on_a_gpu(kind, pad, cuda):
    options = {"batch_size": 3, "shuffle": True, "seed": 0, "shard": (2, 3), "pad": pad}
    batches = list(make_loader(kind, DATA, 14, device=cuda, **options))
    assert [batch.num_own_inputs for batch in batches] == [3, 1]
    assert [*map(contents, batches)] == [*map(contents, make_loader(kind, DATA, 14, **options))]


@both_loaders
def test_heterogeneous_batches_have_the_count_beside_input_id(kind):
    data, relation = HeteroData(), ("a", "to", "b")
    data["a"].num_nodes = data["b"].num_nodes = 5
    data[relation].edge_index = torch.arange(5).repeat(2, 1)
    cls, key = (GPUNeighborLoader, "b") if kind == "node" else (GPULinkNeighborLoader, relation)
    loaders = [cls(data, [1], key, batch_size=2, shard=(r, 2), device="cpu") for r in range(2)]
    assert [own_inputs(batch[key] for batch in ours) for ours in loaders] == [[0, 2, 4], [1, 3]]


@both_loaders
@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"shard": True}, RuntimeError, "init_process_group"),
        ({"shard": 2}, TypeError, r"\(rank, world_size\), not 2"),
        ({"shard": (2, 2)}, ValueError, "rank must be from 0 to 1, not 2"),
        ({"shard": (-1, 2)}, ValueError, "rank must be from 0 to 1, not -1"),
        ({"shard": (0, 0)}, ValueError, "world size"),
        ({"shard": ("0", 2)}, TypeError, "rank must be an integer"),
        ({"shard": (0, 2), "sampler": [0, 1]}, ValueError, "sampler"),
        ({"shard": (0, 2), "batch_sampler": [[0, 1]]}, ValueError, "sampler"),
    ],
)
def test_bad_shards_fail_at_construction(kind, options, error, words):
    with pytest.raises(error, match=words):
        make_loader(kind, DATA, 4, **options)
