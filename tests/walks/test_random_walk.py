"""`random_walk`: its probabilities, its index, and its errors."""

import gc
import signal
import threading
import weakref

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

import gpusample
from gpusample import random_walk
from gpusample.backends.cpu import walk
from gpusample.backends.cpu import walk as walker
from gpusample.storage import relations
from gpusample.walks import indexes_of
from support.graphs import random_graph, random_hetero
from support.walks import assert_fits, path_probabilities

# From 0 to 1, a walk can go back to 0, to 2 (which 0 has an edge to), or on to 3 or 4.
KITE = [(0, 1), (1, 0), (1, 2), (0, 2), (1, 3), (1, 4), (2, 1), (3, 1), (4, 0)]
# Parallel edges, self-loops, one-way edges, and the dead end 6. Node 5's one edge has no weight.
TANGLE = [(2, 3), (3, 2), (3, 2), (3, 2), (3, 3), (3, 0), (3, 1), (3, 1), (3, 4), (3, 5), (3, 6)]
TANGLE += [(2, 1), (2, 4), (2, 4), (2, 2), (2, 6), (1, 3), (1, 0), (0, 2), (4, 3), (4, 0), (5, 2)]
WEIGHTS = [8, 1, 0, 2, 3, 1, 0.5, 2, 4, 1, 0.25, 1, 0, 0, 2, 1, 5, 1, 1, 1, 3, 0]
BIASES = [(1, 1), (0.25, 4), (4, 0.25), (3, 1), (1, 30), (50, 0.02)]
BIASES += [(1e-9, 1), (1e9, 1e-9), (1e9, 1e9), (1e-9, 1e-9), (1e300, 3e300), (1e-300, 1e300)]


def graph_of(edges, **attributes):
    return Data(
        edge_index=torch.tensor(edges).t(), num_nodes=max(map(max, edges)) + 1, **attributes
    )


def tangle():
    return graph_of(TANGLE, w=torch.tensor(WEIGHTS))


def paths(walks):
    return map(tuple, walks.tolist())


def test_a_walk_follows_edges_forward_and_stays_at_a_dead_end(device):
    walks = random_walk(graph_of([(0, 1), (1, 2), (3, 0)]), [3, 1, 2], 4, device=device)
    assert walks.tolist() == [[3, 0, 1, 2, 2], [1, 2, 2, 2, 2], [2, 2, 2, 2, 2]]
    assert (walks.dtype, walks.device) == (torch.int64, device)


def test_second_order_probabilities_on_a_small_graph(device):
    walks = random_walk(graph_of(KITE), [0] * 4000, 2, p=0.5, q=4, seed=0, device=device).cpu()
    assert_fits(walks[:, 1].tolist(), {1: 0.5, 2: 0.5})
    weights = {0: 2, 2: 1, 3: 0.25, 4: 0.25}
    assert_fits(walks[walks[:, 1] == 1, 2].tolist(), {n: w / 3.5 for n, w in weights.items()})


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("p", "q"), BIASES)
def test_whole_paths_have_their_exact_probabilities(p, q, weighted):
    options = {"weight_attr": "w" if weighted else None, "seed": 1, "device": "cpu"}
    walks = random_walk(tangle(), torch.full((40_000,), 2), 3, p, q, **options)
    assert_fits(paths(walks), path_probabilities(TANGLE, 2, 3, p, q, weighted and WEIGHTS))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("near", "q"), [([7, 20, 21, 58], 1e9), ([*range(2, 56)], 1e-9)])
def test_the_exact_pass_finds_the_few_favoured_nodes(near, q, weighted):
    """From 60 to 30, whose edges lead to all. Rejection seldom meets one of those few."""
    edges = [(30, node) for node in [*range(64), 20, 58, 58, 60]] + [(60, n) for n in {*near, 30}]
    weights = [1 + 40 * (e == (60, 30)) + number % 3 for number, e in enumerate(edges)]
    data = graph_of(edges, w=torch.tensor(weights).float())
    options = {"weight_attr": "w" if weighted else None, "seed": 2, "device": "cpu"}
    walks = random_walk(data, [60] * 60_000, 2, min(q, 1), q, **options)
    assert_fits(paths(walks), path_probabilities(edges, 60, 2, min(q, 1), q, weighted and weights))


@pytest.mark.parametrize("wide", [{}, {"WIDE_OFFSETS_FROM": 0}, {"WIDE_IDS_FROM": 0}], ids=str)
def test_walks_on_a_gpu_equal_those_on_the_cpu(wide, cuda, tune):
    tune(CHUNK_EDGES=128, **wide)
    for data in tangle(), random_graph(30, 300):
        starts = torch.arange(70) % data.num_nodes
        for number, (p, q) in enumerate(BIASES[:: 4 if wide else 1] * 2):
            options = {"seed": number, "weight_attr": "w" if number % 3 else None}
            here, there = (
                random_walk(data, starts.to(own), 6, p, q, device=own, **options)
                for own in ("cpu", cuda)
            )
            assert torch.equal(here, there.cpu())


@pytest.mark.parametrize(("p", "q"), [(1e-15, 1), (1e9, 1e9), (1, 1e15), (1e9, 1e-9)])
def test_a_hub_between_leaves_costs_little_at_any_bias(p, q, monkeypatch):
    """Each call of the CPU version does a bounded amount of work, so calls measure it."""
    leaves, calls, call = torch.arange(1, 200_001), [], walker.call
    monkeypatch.setattr(walker, "call", lambda *given: calls.append(1) or call(*given))
    edge_index = torch.stack([leaves, leaves * 0])
    data = Data(edge_index=torch.cat([edge_index, edge_index.flip(0)], 1), num_nodes=200_001)
    walks = random_walk(data, leaves[:500], 20, p, q, device="cpu")
    assert len(calls) == 1 and not walks[:, 1::2].any()
    assert bool((walks[:, 2] == walks[:, 0]).all()) == (q / p >= 1e9)


def test_a_seed_or_torchs_generator_decides_the_walks():
    data = random_graph()

    def walks(**options):
        return random_walk(data, range(60), 10, device="cpu", **options).tolist()

    assert walks(seed=-3) == walks(seed=-3) != walks(seed=4)
    first, second = (torch.manual_seed(1) and walks() for _ in range(2))
    assert first == second != walks()


@pytest.mark.parametrize("q", [1, 0.3])
def test_threads_and_pauses_change_nothing(q, tune, monkeypatch):
    data = random_graph()
    data.edge_index = torch.cat([data.edge_index, data.edge_index.flip(0)], 1)
    starts = torch.arange(70) % 60
    alone = random_walk(data, starts, 40_000, q=q, seed=0, device="cpu")  # pauses within a block
    assert alone[:64].numel() > walk._WORK_PER_CALL
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(random_walk(data, starts, 40_000, q=q, seed=0, device="cpu"), alone)


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_ends_a_long_call(threads, monkeypatch, request):
    """Two hubs share no neighbor, and each step between them searches both rows: hours of work."""
    edges = [(0, 1), (1, 0), *((node % 2, node) for node in range(2, 40_000))]
    data, calls, call = graph_of(edges), [], walker.call
    data.w = torch.tensor([1e6, 1e6] + [1] * (len(edges) - 2))

    def interrupting(*given):
        calls.append(1)
        if len(calls) == 6:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return call(*given)

    monkeypatch.setattr(walker, "call", interrupting)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with pytest.raises(KeyboardInterrupt):
        random_walk(data, [0] * 50_000, 50, 1e9, 1e18, weight_attr="w", device="cpu")
    assert len(calls) < 100


@pytest.mark.parametrize("form", ["shuffled", "int32", "adj_t", "adj", "prepared", "on device"])
def test_every_form_of_a_graph_gives_the_same_walks(form, device, tmp_path, tune):
    tune(CHUNK_EDGES=64)
    edge_index = random_graph(40, 300).edge_index.unique(dim=1)
    data = Data(x=torch.rand(40, 2), edge_index=edge_index, w=torch.rand(edge_index.size(1)))
    other, order = data.clone(), torch.randperm(data.num_edges)
    if form in ("adj", "adj_t"):
        ends = data.edge_index.flip(0) if form == "adj_t" else data.edge_index
        matrix = torch.sparse_coo_tensor(ends, data.w, (40, 40), check_invariants=True).coalesce()
        other = Data(x=data.x, w=matrix.values(), **{form: matrix.to_sparse_csr()})
    else:
        other.edge_index, other.w = data.edge_index[:, order], data.w[order]
    if form == "int32":
        other.edge_index = other.edge_index.int()
    elif form == "prepared":
        gpusample.prepare(other, tmp_path / "graph")
        other = gpusample.load(tmp_path / "graph")
    elif form == "on device":
        other = other.to(device)
    for options in {}, {"weight_attr": "w", "q": 0.5}:
        expected = random_walk(data, range(40), 5, seed=0, device="cpu", **options)
        found = random_walk(other, range(40), 5, seed=0, device=device, **options)
        assert torch.equal(found.cpu(), expected)


def test_starts_may_be_a_mask_or_none_at_all(device):
    data = graph_of([(0, 1), (1, 2), (2, 0)])
    for start in torch.tensor([True, False, True], device=device), np.array([0, 2], np.int16):
        assert random_walk(data, start, 1, device=device).tolist() == [[0, 1], [2, 0]]
    assert random_walk(data, [], 3, device=device).shape == (0, 4)
    assert random_walk(data, [1], 0, q=2, device=device).tolist() == [[1]]
    assert random_walk(Data(num_nodes=2), [1], 2, q=2, device=device).tolist() == [[1, 1, 1]]


@pytest.fixture
def builds(monkeypatch):
    found, build = [], relations.build_csr
    monkeypatch.setattr(relations, "build_csr", lambda *given: found.append(1) or build(*given))
    return found


def test_calls_share_an_index_that_goes_with_the_data(device, builds):
    data = random_graph()
    for options in {}, {"q": 2}, {}:
        random_walk(data, [0], 3, device=device, **options)
        data.z = torch.zeros(60, len(options))
        gc.collect()
    assert len(builds) == 1
    relation = weakref.ref(indexes_of(data, None)[0].relations[device])
    del data
    assert relation() is None


def test_the_index_follows_edits(device, builds):
    data = graph_of([(0, 1), (0, 2)], w=torch.tensor([1.0, 0.0]))

    def ends(start=0):
        return {*random_walk(data, [start] * 50, 1, weight_attr="w", device=device)[:, 1].tolist()}

    assert ends() == {1}
    old = weakref.ref(indexes_of(data, "w")[0].relations[device])
    data.w[:] = torch.tensor([0.0, 1.0])
    assert ends() == {2} and old() is None
    data.edge_index[1, 1] = 0
    assert ends() == {0}
    data.edge_index = torch.tensor([[0, 0], [2, 1]])
    assert ends() == {1}
    data.num_nodes = 9
    assert ends(8) == {8}


def test_a_graph_that_does_not_fit_is_walked_in_host_memory(virtual_gpu):
    data = random_graph(2000, 100_000)
    expected = random_walk(data, range(50), 4, q=2, seed=0, device="cpu")
    gpu = virtual_gpu(memory=2**18)
    assert torch.equal(random_walk(data, range(50), 4, q=2, seed=0, device="cuda").cpu(), expected)
    assert gpu.stats.pcie_bytes["walk_biased"]
    with pytest.raises(torch.OutOfMemoryError, match="fewer or shorter walks"):
        random_walk(data, range(50), 4000, device="cuda")


def test_the_data_may_be_freed_while_another_stream_walks(cuda):
    data = random_graph()
    random_walk(data, [0], 2, device=cuda)
    with torch.cuda.stream(torch.cuda.Stream()):
        walks = random_walk(data, [0], 2, device=cuda)
        del data
        assert walks[0, 0] == 0


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"data": random_hetero()}, TypeError, "not HeteroData: call to_homogeneous"),
        ({"data": torch.tensor(KITE).t()}, TypeError, r"pass Data\(edge_index="),
        ({"data": Data(edge_index=torch.tensor([[0], [5]]), num_nodes=2)}, IndexError, "id 5"),
        ({"start": [7]}, IndexError, "start holds the id 7"),
        ({"start": torch.tensor([-1])}, IndexError, "start holds the id -1"),
        ({"start": [[0, 1], [1, 2]]}, TypeError, "start must be a list of node ids"),
        ({"start": None}, TypeError, "start must be"),
        ({"length": -1}, ValueError, "length must be from 0"),
        ({"length": 2.5}, TypeError, "length must be an integer"),
        ({"length": 2**30, "start": [0] * 10**5}, MemoryError, "100,000 walks of length"),
        ({"p": 0}, ValueError, "p must be positive and finite"),
        ({"q": float("nan")}, ValueError, "q must be positive and finite"),
        ({"q": float("inf")}, ValueError, "q must be positive and finite"),
        ({"p": "1"}, TypeError, "p must be a number"),
        ({"weight_attr": "v"}, ValueError, "weight_attr='v' is not an edge attribute"),
        ({"weight_attr": torch.ones(22)}, TypeError, "weight_attr must be the name"),
        ({"seed": "a"}, TypeError, "seed must be an integer"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        random_walk(**{"data": tangle(), "start": [0], "length": 2, "device": "cpu"} | change)
