"""`GPUGraphSAINTLoader` against the definition, and ShaDow's subgraphs from the node loader."""

import gc
import itertools
import pickle
from collections import Counter

import pytest
import torch
from torch.utils.data import DistributedSampler
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import k_hop_subgraph

import gpusample
from gpusample import GPUGraphSAINTLoader, GPUNeighborLoader
from gpusample.core.changes import is_as_sampled
from gpusample.engine import norms
from support.compare import assert_same, assert_same_epochs
from support.graphs import random_graph, random_hetero
from support.walks import assert_fits, path_probabilities

EDGES = [(0, 1), (0, 2), (0, 2), (1, 2), (2, 0), (2, 2), (3, 0), (2, 4)]  # 5 has none
WEIGHTS = [3.0, 1, 0, 1, 2, 1, 1, 4]


def load(data, device="cpu", **options):
    usual = {"batch_size": 5, "walk_length": 2, "num_steps": 6, "seed": 0, "log": False}
    return GPUGraphSAINTLoader(data, device=device, **usual | options)


def small():
    return Data(edge_index=torch.tensor(EDGES).t(), num_nodes=6, w=torch.tensor(WEIGHTS))


def node_sets(roots, weights=None):
    """The chance of each set of nodes that so many walks of two steps can have."""
    paths = [
        path for n in range(6) for path in path_probabilities(EDGES, n, 2, 1, 1, weights).items()
    ]
    chances = Counter()
    for walks in itertools.product(paths, repeat=roots):
        chance = torch.tensor([p / 6 for _, p in walks], dtype=torch.float64).prod().item()
        chances[frozenset(node for path, _ in walks for node in path)] += chance
    return chances


def assert_induced(batch, data):
    batch, nodes = batch.cpu(), batch.n_id.tolist()
    assert nodes == sorted(set(nodes)) and batch.num_nodes == len(nodes)
    listed = enumerate(data.edge_index.t().tolist())
    wanted = sorted((s, t, number) for number, (s, t) in listed if s in nodes and t in nodes)
    found = torch.cat([batch.n_id[batch.edge_index], batch.e_id[None]]).t().tolist()
    assert [*map(tuple, found)] == wanted


def test_a_batch_is_the_subgraph_on_its_nodes(device):
    data = random_graph()
    data.name = "graph"
    loader = load(data, device)
    batches = list(loader)
    assert len(loader) == len(batches) == 6 and loader.batch_size == 5
    for batch in batches:
        assert batch.x.device == device and not is_as_sampled(batch.edge_index)
        assert set(batch.keys()) == {*data.keys(), "n_id", "e_id", "num_nodes"}
        assert_induced(batch, data)
        assert 1 < batch.num_nodes <= 15 and batch.name == "graph"
        assert torch.equal(batch.x, data.x[batch.n_id])
        assert torch.equal(batch.edge_attr, data.edge_attr[batch.e_id])


def test_hubs_and_nodes_that_share_a_bit_of_the_cpus_bitmap():
    """Ids differ in their high bits alone, and rows are longer than the first buffers."""
    generator = torch.Generator().manual_seed(0)
    ends = torch.randint(40, (2, 30_000), generator=generator)
    ends[0, 10_000:] %= 3
    data = Data(edge_index=ends << 12, num_nodes=2**18)
    loader = GPUNeighborLoader(data, [1], [0, 4096, 5 << 12], subgraph_type="induced", device="cpu")
    batch = loader([0, 1, 2])
    inside = torch.isin(data.edge_index, batch.n_id).all(0).nonzero().view(-1)
    assert torch.equal(batch.e_id.sort().values, inside)
    assert torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])
    dense = Data(edge_index=ends, num_nodes=40)
    assert_induced(next(iter(load(dense))), dense)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_sets_of_nodes_have_their_exact_probabilities(weights):
    loader = load(small(), batch_size=2, num_steps=4000, weight_attr=weights and "w")
    assert_fits((frozenset(batch.n_id.tolist()) for batch in loader), node_sets(2, weights))


@pytest.mark.parametrize(
    ("options", "constants"),
    [
        ({"sample_coverage": 3}, {"GROUP_SIZE": 4}),
        ({"weight_attr": "w", "edge_ids": False}, {"WIDE_IDS_FROM": 0}),
        ({"pad": True, "sample_coverage": 1, "batch_size": 40}, {"BLOCK_SIZE": 32}),
        ({"walk_length": 0, "prefetch": 0}, {"DENSE_TABLE_NODES": 0, "DENSE_TABLE_RATIO": 0}),
        ({"shard": (1, 2), "walk_length": 9}, {"LONG_ROW_SLOTS": 0, "BUFFER_MARGIN": 0}),
    ],
    ids=str,
)
def test_saint_on_a_gpu_equals_the_cpu(options, constants, cuda, tune):
    tune(**constants)
    data = random_graph()
    expected = list(load(data, **options))
    gc.collect()  # or the norms would be shared
    loader = load(data, cuda, **options)
    assert_same_epochs(loader, expected)
    assert_same(load(data, cuda, **options)([0, 1]), load(data, **options)([0, 1]))


def test_norms_approach_their_definition():
    loader = load(small(), batch_size=1, num_steps=7, sample_coverage=2500)
    chances = node_sets(1)

    def chance(*nodes):
        return sum(p for found, p in chances.items() if found >= {*nodes})

    node_norm = torch.tensor([1 / chance(node) / 6 for node in range(6)])
    edge_norm = torch.tensor([chance(source) / chance(source, target) for source, target in EDGES])
    torch.testing.assert_close(loader.node_norm, node_norm, rtol=0.08, atol=0)
    torch.testing.assert_close(loader.edge_norm, edge_norm, rtol=0.08, atol=0)
    for batch in loader:
        assert torch.equal(batch.node_norm, loader.node_norm[batch.n_id])
        assert torch.equal(batch.edge_norm, loader.edge_norm[batch.e_id])


def test_norms_of_nodes_and_edges_that_were_never_sampled():
    """One node to a subgraph: a round of 50 covers the graph, and misses about a third."""
    ring = torch.stack([torch.arange(50), torch.arange(1, 51) % 50])
    options = {"batch_size": 1, "walk_length": 0, "num_steps": 50, "sample_coverage": 1}
    loader = load(Data(edge_index=ring, num_nodes=50), **options)
    unseen = loader.node_norm == 10
    assert 5 < unseen.sum() < 30 and (1 / loader.node_norm[~unseen]).sum().round() == 50
    assert torch.equal(loader.edge_norm, torch.where(unseen, 0.1, 1e4))


@pytest.fixture
def estimates(monkeypatch):
    found, estimate = [], norms.estimate
    monkeypatch.setattr(norms, "estimate", lambda *given: found.append(1) or estimate(*given))
    return found


def test_saved_norms_serve_the_same_graph_and_arguments_only(tmp_path, estimates, capsys):
    def norm_of(data, **options):
        gc.collect()
        loader = load(data, sample_coverage=2, save_dir=tmp_path / "new", log=True, **options)
        return loader.edge_norm.tolist()

    first = norm_of(random_graph())
    assert "Compute GraphSAINT normalization" in capsys.readouterr().err
    (file,) = (tmp_path / "new").iterdir()
    assert norm_of(random_graph()) == first and len(estimates) == 1
    assert norm_of(random_graph(seed=1)) != first != norm_of(random_graph(), batch_size=9)
    assert len(estimates) == 3
    for content in file.read_bytes()[:200], b"", b"text":
        file.write_bytes(content)
        with pytest.raises(ValueError, match=f"{file.name} is damaged"):
            norm_of(random_graph())


def test_norms_are_kept_until_what_decides_them_changes(estimates, device):
    data = random_graph()
    loader = load(data, device, sample_coverage=1)
    data.x, loader.prefetch = data.x + 1, 0
    assert torch.equal((batch := next(iter(loader)).cpu()).x, data.x[batch.n_id])
    loader.refresh()
    assert len(estimates) == 1
    loader.walk_length = 0
    assert max(batch.num_nodes for batch in loader) <= 5 and len(estimates) == 2
    data.edge_index.data[0, 1::2] = 7  # which torch does not count
    loader.refresh()
    assert len(estimates) == 3
    loader.num_steps, loader.sample_coverage = 2, 0
    assert len(loader) == 2 and not hasattr(loader, "node_norm")
    for batch in loader:
        assert_induced(batch, data)
        assert "node_norm" not in batch


@pytest.mark.parametrize("seed", [None, 3])
def test_saint_resumes_from_a_state_or_a_pickle(seed, device):
    data, options = random_graph(), {"seed": seed, "sample_coverage": 1}
    first = load(data, **options)
    batches = iter(first)
    next(batches), next(batches)
    state, rest = first.state_dict(), list(batches)
    second = load(data, device, **options)
    second.load_state_dict(state)
    assert_same_epochs(pickle.loads(pickle.dumps(second)) if device.type == "cpu" else second, rest)
    with pytest.raises(ValueError, match="its batch of walks is 5 of length 2"):
        load(data, **options, walk_length=3).load_state_dict(state)


def test_epochs_and_ranks_differ_and_share_the_norms():
    data, options = random_graph(), {"num_steps": 5, "sample_coverage": 2, "seed": None}
    loaders = [load(data.clone(), shard=(rank, 2), **options) for rank in range(2)]
    sampler = DistributedSampler(range(5), 2, 1)
    loaders.append(load(data, sampler=sampler, num_workers=4, **options))
    found = [tuple(b.n_id.tolist()) for loader in loaders * 2 for b in loader]
    assert len(found) == len(set(found)) == 18
    assert all(torch.equal(loader.node_norm, loaders[0].node_norm) for loader in loaders)


def test_a_prepared_graph_and_a_matrix_give_the_same_batches(device, tmp_path):
    data = random_graph()
    gpusample.prepare(data, tmp_path / "graph")
    options = {"sample_coverage": 1, "weight_attr": "w"}
    assert_same_epochs(
        load(gpusample.load(tmp_path / "graph"), device, **options), list(load(data, **options))
    )
    data = Data(x=data.x, edge_index=data.edge_index.unique(dim=1))
    ones = torch.ones(data.num_edges)
    matrix = torch.sparse_coo_tensor(data.edge_index.flip(0), ones, (60, 60), check_invariants=True)
    for batch, plain in zip(load(Data(x=data.x, adj_t=matrix.coalesce())), load(data), strict=True):
        assert batch.adj_t.to_dense().t().nonzero().tolist() == plain.edge_index.t().tolist()


def test_saint_with_padding_transform_defer_and_host_ids(device):
    data, model = random_graph(), GraphSAGE(4, 8, 2).to(device)
    options = {"defer": "x", "host_ids": True, "transform": lambda batch: [batch], "pad": True}
    shapes = set()
    for (padded,), plain in zip(
        load(data, device, sample_coverage=1, **options), load(data, device), strict=True
    ):
        shapes.add((padded.num_nodes, padded.num_edges))
        real = padded.pad_node_mask
        assert padded.n_id.is_cpu and not padded.node_norm[~real].any()
        out = model(padded.x, padded.edge_index)[real]
        torch.testing.assert_close(out, model(plain.x, plain.edge_index))
    assert len(shapes) == 1


def test_the_graph_and_the_features_may_stay_on_the_host(cuda):
    data = random_graph(2000, 60_000)
    data = Data(x=torch.rand(2000, 128), edge_index=data.edge_index)
    options = {"batch_size": 10, "num_steps": 2}
    with pytest.warns(UserWarning, match="keeps x, the graph in host memory"):
        loader = load(data, cuda, memory_budget=400_000, **options)
    assert_same_epochs(loader, list(load(data, **options)))


def test_saint_on_a_graph_without_edges(device):
    loader = load(Data(num_nodes=4), device, sample_coverage=1)
    assert all(batch.num_nodes and not batch.edge_norm.numel() for batch in loader)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"data": random_hetero()}, TypeError, "not HeteroData: call to_homogeneous"),
        ({"data": Data(num_nodes=0)}, ValueError, "no nodes"),
        ({"data": Data(node_norm=torch.ones(3)), "sample_coverage": 1}, ValueError, "a node_norm"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"batch_size": 2**30}, OverflowError, "with walk_length=2 lists 3,221,225,472 nodes"),
        ({"walk_length": -1}, ValueError, "walk_length must be at least 0"),
        ({"num_steps": 0}, ValueError, "num_steps must be from 1"),
        ({"sample_coverage": "all"}, TypeError, "sample_coverage must be an integer"),
        ({"save_dir": 3}, TypeError, "save_dir must be a path"),
        ({"batch_sampler": [[0]]}, TypeError, "takes no batch_sampler"),
        ({"disjoint": True}, TypeError, "unexpected keyword argument 'disjoint'"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        load(**{"data": small()} | change)


def test_an_option_of_the_other_loaders_cannot_be_assigned():
    with pytest.raises(AttributeError, match="has no argument 'num_neighbors'"):
        load(small()).num_neighbors = [2]


def test_lightning_can_rebuild_a_saint_loader_for_a_rank():
    update = pytest.importorskip("lightning.pytorch.utilities.data")._update_dataloader
    loader = load(random_graph(), batch_size=9)
    rebuilt = update(loader, DistributedSampler(loader.dataset, 2, 0))
    assert (len(rebuilt), rebuilt.batch_size) == (3, 9)
    assert_same_epochs(rebuilt, list(loader)[:3])


@pytest.mark.parametrize("fanout", [-1, 2])
def test_disjoint_and_induced_give_shadows_subgraphs(fanout, device):
    data, options = random_graph(40, 120), {"disjoint": True, "subgraph_type": "induced"}
    loader = GPUNeighborLoader(data, [fanout] * 2, batch_size=8, device=device, **options)
    batch = loader([3, 0, 9, 3]).cpu()
    for seed_index, root in enumerate(batch.n_id[: batch.batch_size].tolist()):
        nodes = batch.n_id[batch.batch == seed_index]
        reached = k_hop_subgraph(root, 2, data.edge_index)[0].tolist()
        assert sorted(nodes.tolist()) == reached if fanout < 0 else {*nodes.tolist()} <= {*reached}
        edges = batch.e_id[(batch.batch[batch.edge_index] == seed_index).all(0)].sort().values
        assert torch.equal(edges, torch.isin(data.edge_index, nodes).all(0).nonzero().view(-1))
    assert torch.equal(*batch.batch[batch.edge_index])
