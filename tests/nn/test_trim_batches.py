"""Every kind of batch gives the plain model's outputs and gradients."""

import pytest
import torch
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric import transforms
from torch_geometric.data import Data
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader

from gpusample import GPULinkNeighborLoader, trim
from support.graphs import CITES, WRITES
from support.requirements import pyg_extension
from support.trimming import WIDTH as W
from support.trimming import (
    check,
    check_twice,
    levels,
    one_batch,
    rows,
    shaken,
    sparse_graph,
    typed_graph,
)

KINDS = [gnn.GraphSAGE, gnn.GCN, gnn.GAT]


def flipped(batch):
    batch.edge_index = batch.edge_index.flip(0)
    return batch


def reversed_in_place(batch):
    batch.edge_index.copy_(batch.edge_index.flip(1))
    return batch


BATCHES = {
    "plain": {},
    "padded": {"pad": True},
    "disjoint": {"disjoint": True},
    "repeated seeds": {"seeds": (3, 3, 0, 3, 2, 2)},
    "with replacement": {"replace": True},
    "no last hop": {"fanouts": (3, 0, 2)},
    "bidirectional": {"subgraph_type": "bidirectional"},
    "induced": {"subgraph_type": "induced"},
    "padded and induced": {"subgraph_type": "induced", "pad": True},
    "with loops": {"transform": transforms.AddSelfLoops()},
    "weighted and padded": {"weight_attr": "chance", "pad": True},
    "temporal": {"time_attr": "y"},
    "flipped": {"transform": flipped},
    "edited in place": {"transform": reversed_in_place},
}


@pytest.mark.parametrize("options", BATCHES.values(), ids=BATCHES)
def test_kinds_of_batch(options, device):
    data = sparse_graph()
    del data.edge_attr, data.edge_weight, data.edge_type
    if "weight_attr" in options:
        data.chance = torch.rand(data.num_edges)
    batch = one_batch(data, device=device, **options)
    for kind in KINDS:
        fast = check_twice(shaken(kind(W, 6, 3, 2)).to(device), batch)
        assert rows(fast)[-1] <= 8 < batch.num_nodes


@pytest.mark.parametrize("end", ["source", "last target", "first target"])
def test_an_edge_that_is_moved_one_node_outside_its_hop(end):
    batch = one_batch()
    edges, (seeds, found, *_) = batch.num_sampled_edges[0], batch.num_sampled_nodes
    row, column, node = {
        "source": (0, 0, seeds + found),
        "last target": (1, edges - 1, seeds),
        "first target": (1, edges, seeds - 1),
    }[end]
    batch.edge_index[row, column] = node
    check(shaken(gnn.GraphSAGE(W, 6, 2, 2)), batch)


@pytest.mark.parametrize("first", [1, 7])
def test_later_rows_get_all_of_their_edges_if_those_are_not_by_hop(first):
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = gnn.SAGEConv(W, W)

        def forward(self, x, edge_index):
            h = self.conv(x, edge_index)
            return torch.cat([h[first:], h[:first]])

    batch = reversed_in_place(one_batch())
    assert {first - 1, first} <= set(batch.edge_index[1].tolist())
    assert rows(check(shaken(Shifted()), batch)) == [batch.batch_size]


def test_a_short_padded_batch_keeps_its_shape():
    batch = one_batch(seeds=(0, 3), batch_size=6, pad=True)
    size = len(batch.pad_input_mask)
    check(shaken(gnn.GCN(W, 6, 2)), batch, lambda m, b: m(b.x, b.edge_index)[:size])


def test_sparse_features():
    data = sparse_graph()
    batch = one_batch(Data(x=data.x.to_sparse(), edge_index=data.edge_index))
    model = shaken(gnn.GCN(W, 6, 2))
    fast = trim(model)
    torch.testing.assert_close(fast(batch), model(batch.x, batch.edge_index)[:6])
    assert rows(fast) == levels(batch, 2)


def link_batch(data, links, **options):
    options = {"batch_size": 5, "device": "cpu", "seed": 0} | options
    return next(iter(GPULinkNeighborLoader(data, [3, 2], edge_label_index=links, **options)))


@pytest.mark.parametrize(
    "options",
    [
        {"neg_sampling": "binary"},
        {"neg_sampling": "binary", "disjoint": True},
        {"neg_sampling": "binary", "pad": True},
        {"neg_sampling": "binary", "subgraph_type": "bidirectional"},
        {"neg_sampling": "triplet", "subgraph_type": "induced"},
        {"exclude_edges": "target"},
    ],
)
def test_a_link_batch_gives_the_rows_of_all_its_seeds(options):
    data = sparse_graph()
    batch = link_batch(data, data.edge_index[:, :5], **options)
    keys = [key for key in batch.keys() if key.endswith("_index") and key != "edge_index"]  # noqa: SIM118

    def linked(h):
        return [h[batch[key]] for key in keys]

    model = shaken(gnn.GraphSAGE(W, 6, 2))
    fast = check(model, batch, lambda m, b: linked(m(b.x, b.edge_index)), lambda f, b: linked(f(b)))
    assert rows(fast)[-1] == len(fast(batch)) < batch.num_nodes / 2


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.gnn = gnn.GraphSAGE(W, 6, 2)

    def forward(self, x, edge_index, edge_label_index):
        h = self.gnn(x, edge_index)
        return (h[edge_label_index[0]] * h[edge_label_index[1]]).sum(-1)


def test_a_decoder_inside_the_model(device):
    data = sparse_graph()
    batch = link_batch(data, data.edge_index[:, :5], neg_sampling="binary", device=device)
    model = shaken(Scorer()).to(device)
    fast = check(model, batch, lambda m, b: m(b.x, b.edge_index, b.edge_label_index))
    assert rows(fast) == levels(batch, 2)


def test_scores_are_not_cut_when_there_are_as_many_links_as_nodes():
    data = Data(x=torch.randn(3, W).double(), edge_index=torch.tensor([[2], [0]]))
    batch = link_batch(data, torch.tensor([[0, 1, 0], [1, 0, 0]]))
    check(shaken(Scorer()), batch, lambda m, b: m(b.x, b.edge_index, b.edge_label_index))


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(gnn.GATConv((-1, -1), W, add_self_loops=False) for _ in range(2))
        self.lins = nn.ModuleList(gnn.Linear(-1, W) for _ in range(2))

    def forward(self, x, edge_index):
        for conv, lin in zip(self.convs, self.lins, strict=True):
            x = (conv(x, edge_index) + lin(x)).relu()
        return x


class ByRelation(nn.Module):
    def __init__(self, edge_types, aggr):
        super().__init__()

        def layer(kind):
            return gnn.GCNConv(-1, W) if kind == CITES else gnn.SAGEConv((-1, -1), W)

        self.convs = nn.ModuleList(
            gnn.HeteroConv({kind: layer(kind) for kind in edge_types}, aggr) for _ in range(2)
        )

    def forward(self, x_dict, edge_index_dict):
        for conv in self.convs:
            x_dict = {key: x.relu() for key, x in conv(x_dict, edge_index_dict).items()}
        return x_dict


TYPED = {
    "to_hetero": lambda meta: gnn.to_hetero(gnn.GraphSAGE(W, 6, 2, 3), meta),
    "to_hetero mean": lambda meta: gnn.to_hetero(gnn.GraphSAGE(W, 6, 2, jk="cat"), meta, "mean"),
    "to_hetero max": lambda meta: gnn.to_hetero(Attending(), meta, "max"),
    **{f"HeteroConv {a}": lambda meta, a=a: ByRelation(meta[1], a) for a in ("sum", "max", "cat")},
}


def typed_model(name, batch):
    model = TYPED[name](batch.metadata()).double().to(batch["paper"].x.device)
    model(batch.x_dict, batch.edge_index_dict)
    return shaken(model)


def on_papers(model, batch):
    return {"paper": model(batch.x_dict, batch.edge_index_dict)["paper"][:4]}


@pytest.mark.parametrize("name", TYPED)
@pytest.mark.parametrize("options", [{}, {"pad": True}, {"subgraph_type": "bidirectional"}])
def test_heterogeneous_models(name, options):
    batch = one_batch(typed_graph(), (2, 2), ("paper", [0, 5, 9, 39]), batch_size=4, **options)
    lines = check(typed_model(name, batch), batch, on_papers).describe().splitlines()
    last = [line for line in lines if line.startswith("convs.1")]
    assert "whole" not in "".join(lines) and len(last) == 5
    assert sum(line.endswith("skipped") for line in last) == 2  # those into authors and venues


def test_a_type_that_the_batch_lacks(device):
    batch = one_batch(typed_graph(), (0, 0), ("paper", [0, 5, 9, 39]), device=device)
    for name in ("to_hetero", "to_hetero max", "HeteroConv sum"):
        check(typed_model(name, batch), batch, on_papers)


def test_skipped_lazy_layers_get_their_parameters():
    batch = one_batch(typed_graph(), (2, 2), ("paper", [0, 5]))
    for name in ("to_hetero max", "HeteroConv sum"):
        model = TYPED[name](batch.metadata()).double()
        trim(model)(batch)
        assert not any(map(nn.parameter.is_lazy, model.parameters()))


def test_heterogeneous_links():
    data = typed_graph()
    batch = link_batch(data, (WRITES, data[WRITES].edge_index[:, :5]), neg_sampling="binary")
    sizes = {kind: batch[kind].num_sampled_nodes[0] for kind in ("paper", "author")}

    def plain(model, batch):
        out = model(batch.x_dict, batch.edge_index_dict)
        return {kind: out[kind][:size] for kind, size in sizes.items()}

    check(typed_model("to_hetero", batch), batch, plain)


@pytest.mark.parametrize("options", [{}, {"disjoint": True}, {"subgraph_type": "bidirectional"}])
def test_pygs_own_batches(options):
    pyg_extension("pyg_lib")
    data = sparse_graph()
    batch = next(iter(NeighborLoader(data, [3, 3, 2], batch_size=6, **options)))
    for kind in KINDS:
        assert rows(check(shaken(kind(W, 6, 3)), batch))[-1] == 6

    links = next(iter(LinkNeighborLoader(data, [3, 2], batch_size=5, **options)))
    check(shaken(Scorer()), links, lambda m, b: m(b.x, b.edge_index, b.edge_label_index))

    typed = NeighborLoader(typed_graph(), [2, 2], input_nodes="paper", batch_size=4, **options)
    batch = next(iter(typed))
    check(typed_model("to_hetero", batch), batch, on_papers)


def test_bad_input():
    model, batch = shaken(gnn.GraphSAGE(W, 6, 2)), one_batch()
    for error, message, call in [
        (TypeError, "takes a torch.nn.Module, not", lambda: trim(torch.relu)),
        (TypeError, "exact must be", lambda: trim(model, "no")),
        (TypeError, r"torch.compile\(trim\(model\)\)", lambda: trim(torch.compile(model))),
        (TypeError, "takes the batch first", lambda: trim(model)(batch.x, batch.edge_index)),
        (ValueError, "which nodes are its seeds", lambda: trim(model)(sparse_graph())),
        (TypeError, "takes 'edge_label_index', but", lambda: trim(Scorer())(batch)),
    ]:
        with pytest.raises(error, match=message):
            call()
