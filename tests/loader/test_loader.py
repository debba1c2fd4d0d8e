"""The loader as an object: inputs, order, seeds, and the code that is written around PyG's."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler
from torch_geometric.loader import (
    CachedLoader,
    ImbalancedSampler,
    LinkNeighborLoader,
    NeighborLoader,
    ZipLoader,
)
from torch_geometric.nn import GraphSAGE, to_hetero
from torch_geometric.sampler import SamplerOutput

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader
from support.compare import assert_same, assert_same_epochs
from support.graphs import WRITES, random_graph, random_hetero, ring
from support.reference import check_batch

MASK = [False, True, False, False, True, True]


def input_ids(loader):
    return [batch.input_id.tolist() for batch in loader]


def edge_ids(loader):
    return [batch.e_id.tolist() for batch in loader]


@pytest.mark.parametrize(
    ("nodes", "seeds", "ids"),
    [
        (None, [0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 5]),
        (torch.tensor([4, 1]), [4, 1], [0, 1]),
        (torch.tensor([4, 9, 1], dtype=torch.int16)[::2], [4, 1], [0, 1]),
        ([4, 1], [4, 1], [0, 1]),
        ((4, 1), [4, 1], [0, 1]),
        (list(torch.tensor([4, 1])), [4, 1], [0, 1]),
        (list(np.array([4, 1])), [4, 1], [0, 1]),
        (range(5, 0, -2), [5, 3, 1], [0, 1, 2]),
        (np.array([1, 4], np.uint32)[::-1], [4, 1], [0, 1]),
        (torch.tensor(MASK), [1, 4, 5], [1, 4, 5]),
        (torch.tensor(MASK, dtype=torch.uint8), [1, 4, 5], [1, 4, 5]),
        (np.array(MASK), [1, 4, 5], [1, 4, 5]),
        (MASK, [1, 4, 5], [1, 4, 5]),
    ],
    ids=repr,
)
def test_forms_of_input_nodes(device, nodes, seeds, ids):
    (batch,) = GPUNeighborLoader(ring(), [], nodes, batch_size=6, device=device)
    assert (batch.n_id.tolist(), batch.input_id.tolist()) == (seeds, ids)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("nodes", [[], torch.zeros(6, dtype=torch.bool)], ids=repr)
def test_no_seeds_give_no_batches(device, nodes, shuffle):
    loader = GPUNeighborLoader(ring(), [2], nodes, shuffle=shuffle, device=device)
    assert (len(loader), list(loader)) == (0, [])


def test_later_edits_of_the_seeds_do_not_reach_the_kernels(device):
    seeds = torch.tensor([1, 2])
    loader = GPUNeighborLoader(ring(), [], seeds, batch_size=2, device=device)
    seeds[0] = 10**9
    assert next(iter(loader)).n_id.tolist() == [1, 2]


def test_input_id_replaces_the_positions(device):
    loader = GPUNeighborLoader(
        ring(), [1], [3, 2, 1], input_id=[30, 20, 10], batch_size=2, device=device
    )
    assert input_ids(loader) == [[30, 20], [10]]


@pytest.mark.parametrize("data_on_gpu", [False, True])
def test_data_and_mask_on_different_devices(cuda, data_on_gpu):
    data, mask = random_graph(), torch.arange(60) % 7 == 0
    expected = GPUNeighborLoader(data, [3, 2], mask, batch_size=4, seed=0, device="cpu")
    moved = (data.clone().to(cuda), mask) if data_on_gpu else (data, mask.to(cuda))
    for device in (None, "cpu"):
        loader = GPUNeighborLoader(moved[0], [3, 2], moved[1], batch_size=4, seed=0, device=device)
        assert loader.device == (torch.device("cpu") if device else cuda)
        expected.set_epoch(0)
        assert_same_epochs(loader, expected)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[0], [1], [2], [3], [4], [5]]),
        ({"batch_size": 4}, [[0, 1, 2, 3], [4, 5]]),
        ({"batch_size": 4, "drop_last": True}, [[0, 1, 2, 3]]),
        ({"batch_size": 7, "drop_last": True}, []),
        ({"batch_size": 2, "sampler": [5, 5, 0]}, [[5, 5], [0]]),
        ({"batch_size": 2, "sampler": torch.tensor([5, 5, 0]), "drop_last": True}, [[5, 5]]),
        ({"batch_sampler": [[3], [], torch.tensor([0, 1, 2])]}, [[3], [], [0, 1, 2]]),
        ({"batch_sampler": []}, []),
    ],
    ids=str,
)
def test_inputs_are_cut_into_batches(device, options, expected):
    loader = GPUNeighborLoader(ring(), [2, 2], device=device, **options)
    batches = list(loader)
    assert input_ids(batches) == expected
    assert len(loader) == len(iter(loader)) == len(expected)
    for batch in batches:
        check_batch(batch, ring(), [2, 2])


def test_a_batch_sampler_that_never_ends(device):
    loader = GPUNeighborLoader(
        ring(), [2], batch_sampler=itertools.cycle([[0], [2, 1]]), device=device
    )
    assert input_ids(itertools.islice(loader, 140)) == [[0], [2, 1]] * 70


@pytest.mark.parametrize("own_generator", [False, True])
def test_shuffles_like_a_data_loader(device, own_generator):
    def options():
        torch.manual_seed(3)
        generator = torch.Generator().manual_seed(4) if own_generator else None
        return {"batch_size": 25, "shuffle": True, "generator": generator}

    expected = [batch.tolist() for batch in DataLoader(range(60), **options())]
    assert input_ids(GPUNeighborLoader(random_graph(), [2], device=device, **options())) == expected


def test_torchs_seed_repeats_a_run(device):
    loader = GPUNeighborLoader(random_graph(), [2, 2], batch_size=30, device=device)
    runs = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        runs.append([edge_ids(loader), edge_ids(loader), loader([0, 1]).e_id.tolist()])
    assert runs[0] == runs[1] != runs[2]
    assert runs[0][0] != runs[0][1]


def test_a_seed_and_set_epoch_decide_the_batches(device):
    loader = GPUNeighborLoader(
        random_graph(), [2], batch_size=30, shuffle=True, seed=7, device=device
    )
    before = torch.get_rng_state()
    epochs = [
        (input_ids(batches), edge_ids(batches)) for batches in (list(loader) for _ in range(3))
    ]
    assert len({str(order) for order, _ in epochs}) == 3
    loader.set_epoch(1)
    iter(loader)  # an iterator that is never used is no epoch
    assert loader([0, 1]).e_id.tolist() != loader([0, 1]).e_id.tolist()
    assert [input_ids(loader), edge_ids(loader)] == [epochs[1][0], epochs[2][1]]
    assert torch.equal(torch.get_rng_state(), before)


def test_set_epoch_reaches_a_distributed_sampler():
    sampler = DistributedSampler(range(60), num_replicas=2, rank=1)
    loader = GPUNeighborLoader(random_graph(), [2], sampler=sampler, batch_size=30, device="cpu")
    loader.set_epoch(3)
    assert (sampler.epoch, input_ids(loader)) == (3, [list(sampler)])


@pytest.mark.parametrize("prefetch", [1, 3, 64, None])
def test_prefetch_changes_nothing(device, tune, prefetch):
    tune(THREADED_BATCH_BYTES=0)
    data, options = random_graph(), {"batch_size": 3, "shuffle": True, "seed": 0, "device": device}
    on, off = (GPUNeighborLoader(data, [3, 2], prefetch=p, **options) for p in (prefetch, 0))
    assert_same_epochs(on, off)


def test_calling_the_loader_gives_one_batch(device):
    loader = GPUNeighborLoader(
        ring(), [2], [5, 3, 1], transform=lambda batch: batch.n_id.tolist(), device=device
    )
    assert loader([2, 1]) == loader(torch.tensor([2, 1], device=device)) == [1, 3, 0, 2, 4]
    assert loader([]) == []
    assert list(loader) == [[5, 4, 0], [3, 2, 4], [1, 0, 2]]


def test_a_loader_has_the_attributes_that_scripts_read_and_set():
    data, nodes = ring(), [1, 2]
    loader = GPUNeighborLoader(data, np.array([2]), nodes, device="cpu", is_sorted=True)
    assert isinstance(loader, NeighborLoader)
    assert (str(loader), loader.dataset, loader.batch_size) == ("GPUNeighborLoader()", range(2), 1)
    assert loader.data is data and loader.input_nodes is nodes
    assert loader.input_data.node.tolist() == nodes
    assert loader.node_sampler.num_neighbors.values == [2]
    loader.node_sampler.num_neighbors = [2, -1]
    with loader.enable_cpu_affinity(), loader.enable_multithreading(2):
        assert next(iter(loader)).num_sampled_edges == [2, 4]
    other = GPUNeighborLoader(data, None, neighbor_sampler=loader.node_sampler, device="cpu")
    assert other([1]).num_sampled_edges == [2, 4]

    links = GPULinkNeighborLoader(data, [2], neg_sampling="binary", device="cpu")
    assert isinstance(links, LinkNeighborLoader) and links.neg_sampling.is_binary()
    assert len(links.link_sampler.num_neighbors) == 1
    assert torch.equal(links.input_data.col, data.edge_index[1])


def test_a_false_is_sorted_does_no_harm(device):
    data = random_graph()
    check_batch(GPUNeighborLoader(data, [-1], is_sorted=True, device=device)([0, 5]), data, [-1])


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))]
)
@pytest.mark.parametrize("kind", [GPUNeighborLoader, GPULinkNeighborLoader])
def test_copies_go_on_where_the_original_is(device, kind, duplicate):
    loader = kind(random_graph(20, 30), [2], batch_size=16, shuffle=True, seed=1, device=device)
    list(loader)
    copied = duplicate(loader)
    assert copied.data is not loader.data
    assert_same_epochs(copied, loader)


def test_imbalanced_and_weighted_samplers(device):
    data = random_graph()
    torch.manual_seed(0)
    for sampler in (ImbalancedSampler(data), WeightedRandomSampler(torch.rand(60), 40)):
        batch = next(
            iter(GPUNeighborLoader(data, [2, 2], sampler=sampler, batch_size=40, device=device))
        )
        assert len(batch.input_id.unique()) < 40
        check_batch(batch, data, [2, 2])


@pytest.mark.parametrize("in_worker", [False, True])
def test_a_loader_works_in_pygs_zip_loader(device, in_worker):
    options = {"transform": lambda batch: batch.n_id.tolist(), "device": device}
    loaders = [
        GPUNeighborLoader(ring(), [], nodes, **options) for nodes in ([0, 1, 2], [5, 4, 3, 2])
    ]
    zipped = ZipLoader(loaders, filter_per_worker=in_worker, batch_size=2)
    assert [tuple(pair) for pair in zipped] == [([0, 1], [5, 4]), ([2], [3])]


def test_a_loader_works_in_pygs_cached_loader(device):
    loader = GPUNeighborLoader(
        random_graph(), [2], batch_size=20, shuffle=True, seed=0, device=device
    )
    cached = CachedLoader(loader, device=device)
    first = list(cached)
    loader.set_epoch(0)
    assert_same_epochs(cached, loader)
    assert all(one is other for one, other in zip(first, cached, strict=True))


def test_batches_work_with_trim_to_layer(device):
    batch = GPUNeighborLoader(random_graph(), [3, 3, 3], device=device)([0, 1, 2])
    model = GraphSAGE(4, 8, num_layers=3).to(device)
    counts = {
        "num_sampled_nodes_per_hop": batch.num_sampled_nodes,
        "num_sampled_edges_per_hop": batch.num_sampled_edges,
    }
    trimmed = model(batch.x, batch.edge_index, **counts)
    assert len(trimmed) < batch.num_nodes
    torch.testing.assert_close(trimmed[:3], model(batch.x, batch.edge_index)[:3])


def test_batches_work_with_to_hetero(device):
    data = random_hetero()
    del data["venue", "hosts", "paper"], data["venue"]
    model = to_hetero(GraphSAGE(4, 8, num_layers=2), data.metadata())
    expected = model(data.x_dict, data.edge_index_dict)["paper"]
    batch = GPUNeighborLoader(data, [-1, -1], "paper", device=device)([7, 0, 3])
    out = model.to(device)(batch.x_dict, batch.edge_index_dict)["paper"]
    torch.testing.assert_close(out[:3].cpu(), expected[[7, 0, 3]])


def test_a_loader_works_in_basic_gnn_inference(device):
    data, model = random_graph(), GraphSAGE(4, 8, num_layers=2).eval()
    expected = model(data.x, data.edge_index)
    loader = GPUNeighborLoader(data, [-1], batch_size=32, device=device)
    out = model.to(device).inference(loader, device=device, embedding_device=loader.device)
    torch.testing.assert_close(out.cpu(), expected)


def test_transform_sampler_output_rewrites_the_batch(device):
    def keep_two_edges(out):
        assert isinstance(out, SamplerOutput) and out.metadata[0].tolist() == [2, 3]
        out.node, out.row, out.col, out.edge = out.node[:3], out.row[:2], out.col[:2], out.edge[:2]
        out.num_sampled_nodes = out.num_sampled_edges = None
        return out

    data = ring()
    data.edge_attr = torch.arange(12) * 2
    batch = GPUNeighborLoader(data, [2], transform_sampler_output=keep_two_edges, device=device)(
        [2, 3]
    )
    assert (batch.x.tolist(), batch.edge_attr.tolist()) == ([[20], [30], [10]], [8, 10])
    assert batch.edge_index.tolist() == [[2, 1], [0, 0]]
    assert batch.batch_size == 2 and "num_sampled_nodes" not in batch


@pytest.mark.parametrize("negatives", [None, "binary", "triplet"])
def test_an_idle_transform_sampler_output_changes_nothing(device, negatives):
    def load(**options):
        options |= {"neg_sampling": negatives, "disjoint": True, "seed": 0, "device": device}
        return GPULinkNeighborLoader(random_hetero(), [2], WRITES, **options)([4, 5])

    assert_same(load(transform_sampler_output=lambda out: out), load())


def test_ids_from_transform_sampler_output_are_checked(device):
    def stray(out):
        out.node = out.node + 100
        return out

    with pytest.raises(
        IndexError, match="n_id in transform_sampler_output's result holds the id 105"
    ):
        GPUNeighborLoader(ring(), [2], transform_sampler_output=stray, device=device)([0])
