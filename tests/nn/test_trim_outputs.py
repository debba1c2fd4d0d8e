"""An output is cut to the seeds if its rows are nodes, whatever else has as many rows."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as gnn
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import degree, scatter, softmax

from gpusample import GPULinkNeighborLoader, trim
from support.trimming import WIDTH as W
from support.trimming import check, one_batch, shaken, typed_graph

pytestmark = pytest.mark.filterwarnings("ignore:trim cannot trace", "ignore:data.cost is taken")


def ring_batch(**options):
    """One seed, and as many nodes as edges and as columns."""
    ids = torch.arange(W)
    data = Data(x=torch.randn(W, W).double(), edge_index=torch.stack([ids.roll(1), ids]), y=ids)
    data.edge_attr, data.cost = torch.randn(W, W).double(), torch.rand(W).double()
    data.edge_weight = torch.rand(W).double()
    return one_batch(data, [-1] * W, (0,), batch_size=1, **options)


class Head(nn.Module):
    """A layer, and then `head(model, h, batch)`."""

    def __init__(self, head):
        super().__init__()
        self.conv, self.head = gnn.SAGEConv(W, W), head
        self.lin, self.norm, self.other = nn.Linear(W, W), nn.BatchNorm1d(W), gnn.APPNP(2, 0.5)

    def forward(self, data):
        return self.head(self, self.conv(data.x, data.edge_index), data)


def scores(m, h, b):
    return (h[b.edge_index[0]] * h[b.edge_index[1]]).sum(-1)


OF_NODES = [
    lambda m, h, b: h,
    lambda m, h, b: b.y,
    lambda m, h, b: m.lin(m.norm(h)),
    lambda m, h, b: m.other(h, b.edge_index),
    lambda m, h, b: h - h.mean(0),
    lambda m, h, b: h.t().softmax(1).t(),
    lambda m, h, b: m.lin.weight[b.y],
    lambda m, h, b: torch.stack([m.norm(h), h.cumsum(0)]).mean(0),
    lambda m, h, b: scatter(h[b.edge_index[0]] * b.edge_attr, b.edge_index[1], dim_size=len(h)),
    lambda m, h, b: degree(b.edge_index[0], b.num_nodes),
    lambda m, h, b: checkpoint(m.lin, h, use_reentrant=False),
]
NOT_OF_NODES = [
    scores,
    lambda m, h, b: scores(m, m.norm(h), b) * b.cost,
    lambda m, h, b: scores(m, checkpoint(m.lin, h, use_reentrant=False), b),
    lambda m, h, b: softmax(scores(m, h, b), b.edge_index[1], num_nodes=len(h)),
    lambda m, h, b: m.lin(h.index_select(0, b.edge_index[0])),
    lambda m, h, b: m.lin(b.edge_attr) * b.edge_weight[:, None],
    lambda m, h, b: b.edge_index.t(),
    lambda m, h, b: m.lin.weight,
    lambda m, h, b: m.norm.running_mean + 1,
    lambda m, h, b: m.lin(h.mean(0)),
    lambda m, h, b: h.t() @ h,
    lambda m, h, b: h[0],
]


@pytest.mark.parametrize("head", OF_NODES)
def test_rows_of_nodes_are_cut(head):
    check(shaken(Head(head)), ring_batch(), lambda m, b: m(b)[:1], warns=True)


@pytest.mark.parametrize("head", NOT_OF_NODES)
def test_other_rows_are_not_cut(head):
    check(shaken(Head(head)), ring_batch(), lambda m, b: m(b), warns=True)


def test_on_a_gpu_the_rows_are_told_apart_without_a_wait(virtual_gpu):
    gpu, model = virtual_gpu(), shaken(Head(lambda *given: (given[1], scores(*given)))).cuda()
    batch = ring_batch(device="cuda")
    gpu.stats.reset()
    out = trim(model)(batch)
    assert not gpu.stats.waits
    nodes, edges = model(batch)
    torch.testing.assert_close(out, (nodes[:1], edges))


@pytest.mark.parametrize("defer", [None, "x"])
def test_a_compiled_model_on_a_padded_batch_with_as_many_edges_as_nodes(defer):
    sizes = {"num_sampled_nodes": [2] * (W + 1), "num_sampled_edges": [2, 2, 3, 3]}
    batch, model = ring_batch(pad=sizes, defer=defer), shaken(Head(lambda *a: (a[1], scores(*a))))
    torch.compiler.reset()
    out = torch.compile(trim(model), backend="aot_eager", fullgraph=True, dynamic=False)(batch)
    nodes, edges = model(batch)
    assert len(nodes) == len(edges)
    torch.testing.assert_close(out, (nodes[:1], edges))


@pytest.mark.parametrize("kind", [gnn.GraphSAGE, gnn.GCN, gnn.EdgeCNN])
@pytest.mark.parametrize("options", [{}, {"norm": "batch_norm"}, {"flow": "target_to_source"}])
def test_a_model_that_calls_trim_to_layer(kind, options):
    def hops(b):
        nodes, edges = b.num_sampled_nodes, b.num_sampled_edges
        return {"num_sampled_nodes_per_hop": nodes, "num_sampled_edges_per_hop": edges}

    def plain(model, b):
        return model(b.x, b.edge_index, **hops(b))[: b.batch_size]

    check(shaken(kind(W, 6, 3, **options)), one_batch(), plain, lambda fast, b: fast(b, **hops(b)))


def test_a_link_batch_with_as_many_links_as_nodes():
    data = Data(x=torch.randn(3, W).double(), edge_index=torch.tensor([[2], [0]]))
    links = torch.tensor([[0, 1, 0], [1, 0, 0]])
    loader = GPULinkNeighborLoader(data, [1], edge_label_index=links, batch_size=3, device="cpu")

    def plain(model, batch):
        nodes, pairs = model(batch)
        return nodes[:2], pairs

    model = Head(lambda m, h, b: (h, h[b.edge_label_index[0]] * h[b.edge_label_index[1]]))
    check(shaken(model), next(iter(loader)), plain)


class Typed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = gnn.SAGEConv(W, W)

    def forward(self, data):
        users, items = data["user"].x, data["item"].x
        return self.conv((users, items), data["buys"].edge_index), users.exp()


def test_a_type_without_seeds_that_has_as_many_nodes():
    data = HeteroData()
    data["user"].x, data["item"].x = torch.randn(2, 2, W).double()
    data["user", "buys", "item"].edge_index = torch.tensor([[0, 1], [0, 0]])
    data["item", "of", "user"].edge_index = torch.tensor([[1], [0]])

    def plain(model, batch):
        items, users = model(batch)
        return items[:1], users

    check(shaken(Typed()), one_batch(data, (-1, -1), ("item", [0])), plain)


def test_a_pooled_row_under_a_node_types_key():
    class Pooling(nn.Module):
        def forward(self, data):
            x = data["paper"].x
            return {"paper": (x, (x @ x.t()).mean(0))}

    batch = one_batch(typed_graph(), (2,), ("paper", [0, 5]))
    nodes, pooled = Pooling()(batch)["paper"]
    torch.testing.assert_close(trim(Pooling())(batch), {"paper": (nodes[:2], pooled)})


def test_rows_from_nowhere_are_cut_only_if_nothing_else_has_their_length():
    model, batch = shaken(Head(lambda m, h, b: torch.ones(len(h)))), one_batch()
    assert len(trim(model)(batch)) == batch.batch_size
    with pytest.raises(ValueError, match="cannot tell whether to cut an output of 4 rows"):
        trim(model)(ring_batch())
