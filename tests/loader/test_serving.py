"""`GPUNeighborSampler.sample`, against a ring read by eye, the reference and the loaders."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch_geometric.data import Data

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader, GPUNeighborSampler, prepare
from gpusample.engine.engine import Engine
from support.compare import assert_same, assert_same_epochs
from support.graphs import WRITES, random_graph, random_hetero, ring
from support.reference import check_batch
from support.stores import as_stores

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NODES, TIMES = [3, 0, 8, 3, 20], [4, 19, 0, 11, 7]
MASK = torch.arange(25) % 6 == 1


def test_a_request_on_a_ring(device):
    batch = GPUNeighborSampler(ring(), [-1], device=device).sample([3, 0])
    assert (batch.n_id.tolist(), batch.e_id.tolist()) == ([3, 0, 2, 4, 5, 1], [6, 7, 0, 1])
    assert batch.edge_index.tolist() == [[2, 3, 4, 5], [0, 0, 1, 1]]
    assert batch.x.view(-1).tolist() == [30, 0, 20, 40, 50, 10] and batch.x.device == device
    assert (batch.batch_size, batch.input_id.tolist()) == (2, [0, 1])


@pytest.mark.parametrize(
    "options",
    [
        {"replace": True, "edge_ids": False},
        {"weight_attr": "w", "subgraph_type": "bidirectional"},
        {"time_attr": "time", "subgraph_type": "induced", "time_window": 9},
    ],
    ids=str,
)
def test_a_request_is_a_loaders_first_batch(device, options):
    data, timed = random_hetero(), "time_attr" in options
    sampler = GPUNeighborSampler(data, [3, 2], device=device, **options)
    requests = [
        (("paper", NODES), TIMES),
        (("author", MASK), None),
        ({"author": MASK, "paper": NODES}, {"paper": 6}),
    ]
    for seed, (nodes, time) in enumerate(requests):
        time = time if timed else None
        given = options | {"batch_size": 99, "seed": seed, "device": "cpu"}
        (expected,) = GPUNeighborLoader(data, [3, 2], nodes, time, **given)
        assert_same(sampler.sample(nodes, time, seed), expected)


def test_requests_of_any_size_take_times(device):
    data = random_graph()
    sampler = GPUNeighborSampler(data, [3, 2], time_attr="stamp", device=device)
    with torch.inference_mode():
        check_batch(sampler.sample(NODES, TIMES), data, [3, 2], TIMES, time_attr="stamp")
    batch = sampler.sample(range(60), 2**62)  # more than it has planned for
    assert batch.seed_time.tolist() == [2**62] * 60
    assert sampler.sample(NODES * 30, -1).num_edges == sampler.sample([], 3).num_nodes == 0


def test_which_seed_decides_a_requests_random_numbers():
    def drawn(sampler, seed=None):
        return sampler.sample(NODES, seed=seed).e_id.tolist()

    free, one, other = (GPUNeighborSampler(random_graph(), [2, 2], seed=s) for s in (None, 5, 5))
    assert drawn(free, 1) == drawn(one, 1) != drawn(free, 2)
    first, second = drawn(one), drawn(one)
    assert [drawn(other), drawn(other)] == [first, second] and first != second
    torch.manual_seed(0)
    first, second = drawn(free), drawn(free)
    torch.manual_seed(0)
    assert drawn(free) == first != second


def test_many_threads_can_make_requests_at_once(device):
    data = random_hetero()
    sampler = GPUNeighborSampler(data, [2], time_attr="time", device=device)
    requests = [(("paper", "author")[i % 2], NODES[: 1 + i % 5]) for i in range(8)]

    def ask(number):
        return sampler.sample(requests[number % 8], number % 8 + 9, seed=number % 8)

    expected = [*map(ask, range(8))]
    rounds = 30 if device.type == "cpu" else 1
    with ThreadPoolExecutor(6) as pool:
        assert_same_epochs(pool.map(ask, range(8 * rounds)), expected * rounds)


@pytest.mark.parametrize("fanouts", [[10, 10], [-1]])
def test_a_request_is_one_upload_and_one_wait(virtual_gpu, monkeypatch, fanouts):
    gpu, data = virtual_gpu(check=False), random_hetero()
    data["author"].time = data["author"].time.cuda()
    sampler = GPUNeighborSampler(data, fanouts, time_attr="time")
    monkeypatch.delattr(Engine, "__init__")
    for nodes, time in (("paper", NODES), TIMES), (("author", NODES), None):
        gpu.stats.reset()
        sampler.sample(nodes, time)
        assert gpu.stats.waits.total() == gpu.stats.ops["_to_copy"] == 1
        assert gpu.stats.bytes_to_device == 8 * (4 + 3 * len(NODES))


@pytest.mark.parametrize(
    ("request_", "error", "message"),
    [
        ((("paper", [40]),), IndexError, "nodes holds the id 40"),
        ((("paper", [-1]),), IndexError, "nodes holds the id -1"),
        ((("paper", [0.5]),), TypeError, "nodes must be a list of node ids"),
        ((("paper", [True]),), ValueError, "nodes, being a mask"),
        (({"author": [25]},), IndexError, r"nodes\['author'\] holds the id 25"),
        (([0],), ValueError, "nodes must be a node type"),
        ((None,), TypeError, "not None"),
        ((("book", [0]),), ValueError, "names the node type 'book'"),
        ((("venue", [0]),), ValueError, "have no 'time' of their own: pass time"),
        ((("paper", [0]), [1, 2]), ValueError, r"time must have shape \[1\]"),
        ((("paper", [0]), float("nan")), ValueError, "time holds NaN"),
        ((("paper", [0]), 2**63), ValueError, "time must be from"),
        ((("paper", [0]), "now"), TypeError, "time must be a dense tensor"),
        ((("paper", [0]), 1, "a"), TypeError, "seed must be an integer"),
    ],
)
def test_a_bad_request_leaves_the_sampler_usable(request_, error, message):
    sampler = GPUNeighborSampler(random_hetero(), [2], time_attr="time")
    before = sampler.sample(("paper", NODES), seed=0)
    with pytest.raises(error, match=message):
        sampler.sample(*request_)
    assert_same(sampler.sample(("paper", NODES), seed=0), before)


def test_a_request_past_the_limits_is_refused():
    sampler = GPUNeighborSampler(ring(), [2**30], replace=True)
    with pytest.raises((OverflowError, ValueError), match="num_neighbors"):
        sampler.sample([0, 1, 2])
    with pytest.raises(ValueError, match="'time' is set while 'time_attr' is not"):
        sampler.sample([0], 3)


def test_assignments_take_effect_or_change_nothing():
    data = random_graph()
    sampler = GPUNeighborSampler(data, [2], directed=False)
    copied, before = copy.copy(sampler), sampler.sample(NODES, seed=0)
    sampler.subgraph_type, sampler.time_attr, sampler.num_neighbors = "directional", "time", [1, 1]
    sampler.num_neighbors.values[0] = 3
    bad = {"time_attr": "age", "num_neighbors": 3, "sample_direction": "up", "exclude_edges": 1}
    for name, value in (bad | {"colptr": None, "seed": 0.5, "data": None}).items():
        with pytest.raises((ValueError, TypeError, AttributeError), match=name):
            setattr(sampler, name, value)
    expected = GPUNeighborSampler(data, [3, 1], time_attr="time").sample(NODES, seed=0)
    for same in sampler, pickle.loads(pickle.dumps(sampler)):
        assert_same(same.sample(NODES, seed=0), expected)
    assert_same(copied.sample(NODES, seed=0), before)


def test_the_data_is_read_again_on_refresh():
    sampler = GPUNeighborSampler(data := ring(), [-1])
    data.x = torch.arange(7.0)[:, None]
    data.edge_index = torch.cat([data.edge_index, torch.tensor([[6], [0]])], dim=1)
    assert sampler.sample([0]).x.view(-1).tolist() == [0, 50, 10]
    sampler.refresh()
    assert sampler.sample([0]).x.view(-1).tolist() == [0, 5, 1, 6]


def test_every_form_of_graph_in_both_directions(device, tmp_path):
    data = random_graph()
    flipped = Data(**data.to_dict() | {"edge_index": data.edge_index.flip(0)})
    expected = {
        way: GPUNeighborSampler(graph, [2, 2], device="cpu").sample(NODES, seed=0)
        for way, graph in (("forward", data), ("backward", flipped))
    }
    expected["backward"].edge_index = expected["backward"].edge_index.flip(0)
    for graph in data, prepare(data, tmp_path), as_stores(data):
        for way, batch in expected.items():
            sampler = GPUNeighborSampler(graph, [2, 2], sample_direction=way, device=device)
            found = sampler.sample(NODES, seed=0)
            for key in ("n_id", "e_id", "edge_index", "x"):
                assert found[key].tolist() == batch[key].tolist()
    with pytest.raises(NotImplementedError, match="time_attr needs sample_direction='forward'"):
        sampler.time_attr = "time"


def test_a_loaders_sampler_serves_from_the_loaders_engine(device, monkeypatch):
    data, given = random_hetero(), {"batch_size": 4, "seed": 0, "device": device}
    pad = {
        "num_sampled_nodes": {kind: [9, 9] for kind in data.node_types},
        "num_sampled_edges": {kind: [9] for kind in data.edge_types},
    }
    links = WRITES, data[WRITES].edge_index[:, :6]
    loader = GPULinkNeighborLoader(data, [2], links, exclude_edges="target", pad=pad, **given)
    expected = GPUNeighborSampler(data, [2], device="cpu").sample(("paper", NODES), seed=1)
    before = list(loader)
    monkeypatch.delattr(Engine, "__init__")
    assert isinstance(loader.link_sampler, GPUNeighborSampler)
    assert_same(loader.link_sampler.sample(("paper", NODES), seed=1), expected)
    loader.set_epoch(0)
    assert_same_epochs(loader, before)


def test_a_loaders_sampler_follows_the_loader():
    loader = GPUNeighborLoader(ring(), [-1])
    sampler, own = loader.node_sampler, copy.copy(loader.node_sampler)
    loader.num_neighbors, own.num_neighbors = [-1, -1], []
    assert (sampler.sample([0]).num_nodes, own.sample([0]).num_nodes) == (5, 1)
    assert pickle.loads(pickle.dumps(sampler)).sample([0]).num_nodes == 5


def test_a_dropped_sampler_frees_its_memory_at_once():
    gc.disable()
    try:
        (sampler := GPUNeighborSampler(ring(), [1])).sample([0])
        engine = weakref.ref(sampler._pipeline.current().engine)
        del sampler
        assert engine() is None
    finally:
        gc.enable()
