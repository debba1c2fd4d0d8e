"""`random_walk` along a metapath: its probabilities, its dead ends, its indexes and its errors."""

import itertools
from collections import Counter

import pytest
import torch
from torch_geometric.data import HeteroData
from torch_geometric.nn import MetaPath2Vec

import gpusample
from gpusample import random_walk
from gpusample.core import tuning
from gpusample.storage import relations
from support.graphs import CITES, HOSTS, WRITES, WRITTEN, random_graph, random_hetero, ring
from support.walks import assert_fits

PATH = [WRITES, CITES, WRITTEN]
# Author 0 has parallel edges. Author 2 writes nothing, and paper 2 cites nothing.
EDGES = {
    WRITES: [(0, 1), (1, 0), (0, 0), (0, 1), (0, 2), (1, 3)],
    CITES: [(0, 1), (1, 3), (1, 0), (0, 0), (3, 2)],
    WRITTEN: [(0, 0), (0, 1), (1, 2), (1, 0), (2, 1), (3, 0)],
}
WEIGHTS = {WRITES: [1, 2, 4, 0.5, 1, 0], CITES: [3, 1, 2, 1, 0]}


def library():
    data = HeteroData({"author": {"num_nodes": 3}, "paper": {"num_nodes": 4}})
    for edge_type, pairs in EDGES.items():
        data[edge_type].edge_index = torch.tensor(pairs).t()
    for edge_type, weights in WEIGHTS.items():
        data[edge_type].w = torch.tensor(weights).float()
    return data


def chances(start, length, weights):
    """The chance of every walk along `PATH`, by the definition."""
    walks = {(start,): 1.0}
    for edge_type in itertools.islice(itertools.cycle(PATH), length):
        longer = Counter()
        for walk, chance in walks.items():
            edges = zip(EDGES[edge_type], weights.get(edge_type, itertools.repeat(1)), strict=False)
            ways = [(to, w) for (source, to), w in edges if source == walk[-1] and w] or [(-1, 1)]
            for node, weight in ways:
                longer[(*walk, node)] += chance * weight / sum(w for _, w in ways)
        walks = longer
    return walks


def test_a_walk_takes_the_types_in_a_cycle_and_is_minus_one_after_a_dead_end(device):
    data = HeteroData({"author": {"num_nodes": 3}})
    data[WRITES].edge_index = torch.tensor([[0, 1], [5, 4]])
    data[WRITTEN].edge_index = torch.tensor([[5], [1]])
    walks = random_walk(data, [0, 2, 1], 5, metapath=[WRITES, WRITTEN], device=device)
    assert walks.tolist() == [[0, 5, 1, 4, -1, -1], [2, *[-1] * 5], [1, 4, *[-1] * 4]]
    assert (walks.dtype, walks.device) == (torch.int64, device)


@pytest.mark.parametrize("weighted", [False, True])
def test_whole_walks_have_their_exact_probabilities(weighted):
    options = {"weight_attr": "w" if weighted else None, "seed": 0, "device": "cpu"}
    walks = random_walk(library(), [0] * 30_000, 5, metapath=PATH, **options)
    assert_fits(map(tuple, walks.tolist()), chances(0, 5, WEIGHTS if weighted else {}))


def test_metapath2vec_has_those_probabilities_too():
    data = library()
    model = MetaPath2Vec(data.edge_index_dict, 2, PATH, 5, 6, num_nodes_dict=data.num_nodes_dict)
    theirs = model._pos_sample(torch.zeros(30_000, dtype=torch.int64))
    theirs = torch.where(theirs == model.dummy_idx, -1, theirs - model.offset)
    assert_fits(map(tuple, theirs.tolist()), chances(0, 5, {}))


@pytest.mark.parametrize("constants", [{}, {"WIDE_IDS_FROM": 0}], ids=["narrow", "wide"])
def test_a_gpu_gives_the_cpus_walks(plug_in_cuda, tune, constants):
    tune(**constants)
    data, starts = random_hetero(), torch.arange(300) % 25
    del data[CITES].w
    options = {"metapath": [WRITES, CITES, CITES, WRITTEN], "weight_attr": "w", "seed": 4}
    wanted = random_walk(data, starts, 11, device="cpu", **options)
    assert 0.1 < (wanted[:, -1] < 0).float().mean() < 0.9
    assert torch.equal(
        random_walk(data, starts, 11, device=plug_in_cuda(), **options).cpu(), wanted
    )


def test_one_type_gives_the_plain_walks_even_on_threads_and_in_many_calls(monkeypatch):
    monkeypatch.setattr(tuning, "cpu_threads", lambda: 3)
    plain, starts = ring(), torch.arange(70) % 6
    data = HeteroData({CITES: {"edge_index": plain.edge_index}})
    walks = random_walk(data, starts, 100_000, metapath=[CITES], seed=1, device="cpu")
    assert torch.equal(walks, random_walk(plain, starts, 100_000, seed=1, device="cpu"))


def test_a_path_that_is_no_cycle_is_walked_once_and_a_type_may_be_empty(device):
    data = library()
    data[CITES].edge_index = torch.empty(2, 0, dtype=torch.int64)
    walks = random_walk(data, [False, True, False], 2, metapath=[[*WRITES], CITES], device=device)
    assert walks.tolist() in ([[1, 0, -1]], [[1, 3, -1]])
    assert random_walk(data, [], 0, metapath=PATH, device=device).shape == (0, 1)


def test_a_prepared_graph_gives_the_same_walks(device, tmp_path):
    data, options = library(), {"metapath": PATH, "weight_attr": "w", "seed": 0, "device": device}
    graph = gpusample.prepare(data, tmp_path / "graph", progress=False)
    assert torch.equal(*(random_walk(own, [0, 1] * 20, 7, **options) for own in (graph, data)))


def test_only_the_paths_types_are_read_and_each_is_indexed_once(monkeypatch):
    data, built, hashed = random_hetero(), [], set()
    build, content_hash = relations._build, relations.content_hash
    monkeypatch.setattr(
        relations, "_build", lambda e, *a: built.append(e.num_edges) or build(e, *a)
    )
    monkeypatch.setattr(relations, "content_hash", lambda a: hashed.add(len(a)) or content_hash(a))
    for path in ([WRITES, WRITTEN] * 2, [WRITES, CITES, WRITTEN]):
        random_walk(data, [0], 4, metapath=path, device="cpu")
    assert built == [120, 130, 200] and hashed == {*built}
    data[WRITES].edge_index[1] = 7
    walks = random_walk(data, data[WRITES].edge_index[0], 1, metapath=PATH, device="cpu")
    assert (walks[:, 1] == 7).all() and built[3:] == [120]


def test_types_that_do_not_fit_on_the_gpu_are_walked_in_host_memory(virtual_gpu):
    data = HeteroData({WRITES: {"edge_index": random_graph(2000, 100_000).edge_index}})
    data[WRITTEN].edge_index = data[WRITES].edge_index[:, :1000].flip(0)
    options = {"metapath": [WRITES, WRITTEN], "seed": 0}
    wanted, gpu = (
        random_walk(data, range(50), 4, device="cpu", **options),
        virtual_gpu(memory=2**18),
    )
    assert torch.equal(random_walk(data, range(50), 4, device="cuda", **options).cpu(), wanted)
    assert gpu.stats.pcie_bytes["walk_metapath"] and gpu.stats.launches["walk_metapath"] == 1


def test_the_data_may_be_freed_while_another_stream_walks(cuda):
    data = library()
    random_walk(data, [0], 3, metapath=PATH, device=cuda)
    with torch.cuda.stream(torch.cuda.Stream()):
        walks = random_walk(data, [0] * 9, 3, metapath=PATH, device=cuda)
        del data
        assert walks[0, 0] == 0


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"metapath": [WRITES, WRITES]}, ValueError, "do not join.* ends at 'paper'.* at 'author'"),
        ({"metapath": [WRITES, CITES]}, ValueError, "repeated for length=3: .* lower length to 2"),
        ({"metapath": [HOSTS], "length": 1}, ValueError, "names the edge type .*'hosts'"),
        ({"metapath": WRITES}, TypeError, "metapath must list one or more edge types"),
        ({"metapath": []}, TypeError, "metapath must list one or more edge types"),
        ({"metapath": None}, TypeError, "not HeteroData: .* or pass a metapath"),
        ({"data": ring()}, TypeError, "metapath needs a HeteroData"),
        ({"q": 2}, ValueError, "metapath cannot be used with p=1 and q=2"),
        ({"start": [3]}, IndexError, "start holds the id 3, .* 3 nodes of type 'author'"),
        ({"metapath": [WRITTEN], "length": 1, "weight_attr": "w"}, ValueError, "any type in meta"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    given = {"data": library(), "start": [0], "length": 3, "metapath": PATH, "device": "cpu"}
    with pytest.raises(error, match=message):
        random_walk(**given | change)
