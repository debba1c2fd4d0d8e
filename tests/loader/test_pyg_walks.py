"""Comparison with PyG's GraphSAINT and ShaDow. It needs torch-sparse, as in .ci/oldest."""

import pytest
import torch
from scipy.stats import ks_2samp
from torch_geometric.data import Data
from torch_geometric.loader import GraphSAINTRandomWalkSampler, ShaDowKHopSampler
from torch_geometric.utils import to_undirected

from gpusample import GPUGraphSAINTLoader, GPUNeighborLoader, random_walk
from gpusample.engine import norms
from support.compare import assert_same
from support.graphs import random_graph
from support.requirements import pyg_extension

torch_sparse = pyg_extension("torch_sparse")


@pytest.fixture
def data():
    """Directed and unsorted. Each node has an edge: torch-sparse cannot stay at a dead end."""
    ring = torch.stack([torch.arange(60), torch.arange(1, 61) % 60])
    edge_index = torch.cat([random_graph().edge_index, ring], 1).unique(dim=1)
    edge_index = edge_index[:, torch.randperm(count := edge_index.size(1))]
    nodes = {"x": torch.rand(60, 3), "train_mask": torch.rand(60) < 0.5, "n_id": torch.arange(60)}
    edges = {"edge_weight": torch.rand(count), "e_id": torch.arange(count)}
    return Data(edge_index=edge_index, **nodes, **edges, name="graph", totals=torch.ones(7))


def test_the_same_nodes_give_the_same_batches_and_norms(data, monkeypatch):
    drawn, make = [], norms.EpochIterator.make
    monkeypatch.setattr(
        norms.EpochIterator, "make", lambda own: drawn.append(make(own)) or drawn[-1]
    )
    arguments = data, 4, 2, 7, 3, None, False
    ours = GPUGraphSAINTLoader(*arguments, device="cpu")
    counted = len(drawn)
    batches = list(ours)
    nodes = iter([own.sampled[0]["n_id"] for own in drawn[:counted]] + [b.n_id for b in batches])
    monkeypatch.setattr(GraphSAINTRandomWalkSampler, "_sample_nodes", lambda *_: next(nodes))
    theirs = GraphSAINTRandomWalkSampler(*arguments)
    assert torch.equal(ours.node_norm, theirs.node_norm)
    assert torch.equal(ours.edge_norm, theirs.edge_norm) and 1e4 in ours.edge_norm
    assert len(ours) == len(theirs)
    for batch, wanted in zip(batches, theirs, strict=True):
        assert_same(batch, wanted)


def test_sizes_and_norms_have_the_same_distribution(data):
    arguments = data, 6, 3, 1000, 1000, None, False
    ours = GPUGraphSAINTLoader(*arguments, device="cpu", seed=0)
    theirs = GraphSAINTRandomWalkSampler(*arguments)
    sizes = [torch.tensor([[b.num_nodes, b.num_edges] for b in own]).t() for own in (ours, theirs)]
    assert all(ks_2samp(*pair).pvalue > 1e-3 for pair in zip(*sizes, strict=True))
    for key in "node_norm", "edge_norm":
        errors = (getattr(ours, key) / getattr(theirs, key)).log()
        assert errors.abs().mean() < 0.08 and errors.mean().abs() < 0.02


def test_walks_on_a_sparse_tensor(data):
    matrix = torch_sparse.SparseTensor.from_edge_index(data.edge_index).t()
    found = [
        random_walk(own, range(60), 9, q=3, seed=0, device="cpu")
        for own in (data, Data(x=data.x, adj_t=matrix))
    ]
    assert torch.equal(*found)


def test_shadow_has_the_same_subgraphs():
    edge_index = to_undirected(random_graph(60, 90).edge_index)
    ids = {"n_id": torch.arange(60), "e_id": torch.arange(edge_index.size(1))}
    data, roots = Data(x=torch.rand(60, 2), edge_index=edge_index, **ids), torch.tensor([5, 0, 17])
    (theirs,) = ShaDowKHopSampler(data, 2, 1000, roots, batch_size=3)
    options = {"disjoint": True, "subgraph_type": "induced", "batch_size": 3, "device": "cpu"}
    (ours,) = GPUNeighborLoader(data, [1000] * 2, roots, **options)

    def contents(batch):
        nodes = torch.stack([batch.batch, batch.n_id], 1)
        return sorted(nodes.tolist()), sorted(nodes[batch.edge_index.t()].tolist())

    assert contents(ours) == contents(theirs)
    assert torch.equal(ours.x[:3], theirs.x[theirs.root_n_id])
