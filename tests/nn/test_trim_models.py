"""Models as people write them give the plain model's outputs and gradients."""

import copy
import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.utils import add_self_loops, degree, dropout_edge

from gpusample import trim
from support.trimming import WIDTH as W
from support.trimming import check, levels, one_batch, plain_call, rows, shaken

PNA = functools.partial(gnn.PNA, aggregators=["mean"], scalers=["linear"], deg=torch.arange(4))
BASIC = [gnn.GraphSAGE, gnn.GCN, gnn.GIN, gnn.GAT, PNA, gnn.EdgeCNN]
pytestmark = pytest.mark.filterwarnings("ignore:trim does")
NORMS = ["batch_norm", "layer_norm", "graph_norm", "instance_norm", "pair_norm"]


@pytest.fixture(scope="module")
def batch():
    return one_batch()


@pytest.mark.parametrize("kind", BASIC)
@pytest.mark.parametrize("jk", [None, "last", "cat", "max", "lstm"])
def test_basic_gnns(kind, jk, batch):
    assert rows(check(shaken(kind(W, 6, 3, 2, jk=jk)), batch)) == levels(batch, 3)


@pytest.mark.parametrize("kind", [gnn.GraphSAGE, gnn.GIN, gnn.EdgeCNN])
@pytest.mark.parametrize("norm", NORMS)
def test_norms_over_all_rows_run_whole(kind, norm, batch):
    model = shaken(kind(W, 6, 3, 2, norm=gnn.PairNorm() if norm == "pair_norm" else norm))
    assert rows(check(model, batch))[:2] == [None, None]
    fast = check(model.eval(), batch)
    assert (rows(fast) == levels(batch, 3)) == (norm == "batch_norm")


def test_describe_says_why(batch):
    fast = trim(shaken(gnn.GraphSAGE(W, 6, 2, norm="batch_norm")))
    assert "not been given a batch" in fast.describe()
    fast(batch)
    _, first, second, *_ = fast.describe().splitlines()
    assert first.startswith("convs.0 (SAGEConv)")
    assert "whole: batch_norm in norms.0.module (BatchNorm1d) needs all rows" in first
    counts = batch.batch_size, batch.num_nodes, batch.num_sampled_edges[0], batch.num_edges
    assert second.split() == "convs.1 (SAGEConv) {} of {} {} of {}".format(*counts).split()


@pytest.mark.parametrize("norm", ["batch_norm", "layer_norm", "graph_norm"])
def test_inexact_norms_see_the_kept_rows(norm, batch):
    model = shaken(gnn.GraphSAGE(W, 6, 3, 2, norm=norm))
    by_hand, x = copy.deepcopy(model), batch.x
    for depth, (conv, size) in enumerate(zip(by_hand.convs, levels(batch, 3), strict=True)):
        x = conv((x, x[:size]), batch.edge_index[:, batch.edge_index[1] < size])
        x = by_hand.norms[depth](x).relu() if depth < 2 else x
    fast = trim(model, exact=False)
    torch.testing.assert_close(fast(batch), x)
    torch.testing.assert_close(model.state_dict(), by_hand.state_dict())
    assert rows(fast) == levels(batch, 3)


@pytest.mark.parametrize("layers", [1, 2, 5])
@pytest.mark.parametrize("kind", [gnn.GraphSAGE, gnn.GCN, gnn.GAT])
def test_more_or_fewer_layers_than_hops(kind, layers, batch):
    found, needed = rows(check(shaken(kind(W, 6, layers)), batch)), levels(batch, layers)
    if kind is gnn.GraphSAGE:  # the last hop has no edges to sum
        needed = [min(count, sum(batch.num_sampled_nodes[:-1])) for count in needed]
    assert found == needed


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(400, W), gnn.MLP([3 * W, 5, 3], norm=None)
        self.convs = nn.ModuleList(gnn.SAGEConv(W, W) for _ in range(3))
        self.norm, self.rate = nn.LayerNorm(W), 0.0

    def forward(self, x, n_id, edge_index):
        h, kept = x + self.embedding(n_id), []
        for conv in self.convs:
            out = conv(h, edge_index)
            out += h
            F.relu(out, inplace=True)
            h = F.dropout(self.norm(out), self.rate, self.training)
            kept.append(h)
        return self.head(torch.cat(kept, dim=-1)).log_softmax(-1)


def test_a_module_with_a_loop_residuals_and_embeddings(batch):
    model = shaken(Custom())
    fast = check(model, batch, lambda m, b: m(b.x, b.n_id, b.edge_index)[: b.batch_size])
    assert rows(fast) == levels(batch, 3)
    expected, model.rate = fast(batch), 0.5
    assert not torch.allclose(fast(batch), expected)
    model.eval()
    torch.testing.assert_close(fast(batch), expected)


def test_sequential(batch):
    layers = [
        (gnn.GCNConv(W, W), "x, edge_index -> a"),
        nn.ReLU(inplace=True),
        (gnn.GATConv(W, W), "a, edge_index -> b"),
        (lambda a, b: [a, b], "a, b -> both"),
        (gnn.JumpingKnowledge("cat"), "both -> x"),
        nn.Linear(2 * W, 3),
    ]
    assert rows(check(shaken(gnn.Sequential("x, edge_index", layers)), batch)) == levels(batch, 2)


def test_layers_that_normalise_the_same_edges_in_different_ways(batch):
    """Each of the later ones differs from the first only in its loops, or only in its weights."""
    weighted = "x, edge_index, edge_weight -> x"
    layers = [
        (gnn.GCNConv(W, W), weighted),
        (gnn.GCNConv(W, W, improved=True), weighted),
        (gnn.GCNConv(W, W), "x, edge_index -> x"),
    ]

    def plain(model, b):
        return model(b.x, b.edge_index, b.edge_weight)[: b.batch_size]

    model = shaken(gnn.Sequential("x, edge_index, edge_weight", layers))
    fast = check(model, batch, plain, lambda fast, b: fast(b, b.x, b.edge_index, b.edge_weight))
    assert rows(fast) == levels(batch, 3)


def test_other_arguments_are_passed_on(batch):
    model = shaken(gnn.GCN(W, 6, 2))

    def plain(model, b):
        return model(b.x, b.edge_index, b.edge_weight)[: b.batch_size]

    for fast in (
        lambda fast, b: fast(b, b.x, b.edge_index, b.edge_weight),
        lambda fast, b: fast(b, edge_weight=b.edge_weight),
        lambda fast, b: fast(b, x=b.x, edge_weight=b.edge_weight),
    ):
        assert rows(check(model, batch, plain, fast)) == levels(batch, 2)


class Around(nn.Module):
    """Two layers, with `between(model, h, edge_index)` between them."""

    def __init__(self, between):
        super().__init__()
        self.first, self.second = gnn.SAGEConv(W, W), gnn.SAGEConv(-1, W)
        self.scale, self.between = nn.Parameter(torch.randn(W)), between
        self.register_buffer("total", torch.zeros(W))

    def forward(self, x, edge_index):
        return self.second(self.between(self, self.first(x, edge_index), edge_index), edge_index)


def around(between, batch, **options):
    model = Around(between).double()
    model(batch.x, batch.edge_index)  # which sizes the second layer
    return check(shaken(model), batch, **options)


def without_gradients(m, h, e):
    with torch.no_grad():
        gate = h.sigmoid()
    return h * gate


def edits_a_constant_later(m, h, e):
    shift = torch.ones(W, dtype=h.dtype, device=h.device)
    out = h + shift
    shift += 1
    return out * shift


def edits_through_a_view(m, h, e):
    h[:, :2].mul_(2)
    return h


def edits_after_a_use(m, h, e):
    before = h + 1
    h *= 2
    return before * h


def edits_under_a_view(m, h, e):
    view = h.view(-1, 2, 2)
    h += 1
    return view.sum(1)


def edits_a_buffer(m, h, e):
    out = h + m.total
    m.total += h.detach().sum(0)
    return out + m.total


def assigns_rows(m, h, e):
    h[3:20] = 0
    return h


BY_ROWS = [
    lambda m, h, e: 2 / (1 + h.abs()) - h**2 * m.scale,
    lambda m, h, e: h / h.size(0) + len(h) + h.shape[1],
    lambda m, h, e: h / (1 + degree(e[0], h.size(0), h.dtype))[:, None],
    lambda m, h, e: h + torch.ones_like(h) + h.new_ones(h.shape).cumsum(0),
    lambda m, h, e: h.view(h.size(0), 2, -1).transpose(1, 2).flatten(1),
    lambda m, h, e: h.view(-1, 2, 2).mean(dim=1),
    lambda m, h, e: torch.stack([h, h.sin()]).mean(0) + torch.stack([h, -h]).max(dim=0).values,
    lambda m, h, e: torch.stack([h, h.sin()], dim=-1).max(dim=-1)[0],
    lambda m, h, e: torch.mul(*h.chunk(2, dim=1)),
    lambda m, h, e: h[:, 1:] * h[..., 0, None] * h.sum(-1, keepdim=True),
    lambda m, h, e: torch.where(h > 0, h, 0.1 * h).masked_fill(h < -1, 0).float().double(),
    lambda m, h, e: F.normalize(h) @ torch.outer(m.scale, m.scale),
    lambda m, h, e: h * h.norm(dim=1).unsqueeze(1) * F.cosine_similarity(h, h + 1)[:, None],
    lambda m, h, e: h * m.scale[h.argmax(1)][:, None],
    lambda m, h, e: h if isinstance(h, torch.Tensor) and h.dim() == 2 else -h,
    without_gradients,
    edits_after_a_use,
    edits_under_a_view,
    assigns_rows,
    lambda m, h, e: torch.stack([h, -h])[1],
]
ACROSS_ROWS = [
    lambda m, h, e: h - h.mean(),
    lambda m, h, e: h - h.mean(0),
    lambda m, h, e: h - h.mean(-2, keepdim=True),
    lambda m, h, e: h - h.sum((0, 1)),
    lambda m, h, e: h.softmax(0),
    lambda m, h, e: h.cumsum(dim=0),
    lambda m, h, e: F.normalize(h, dim=0),
    lambda m, h, e: F.layer_norm(h, h.shape),
    lambda m, h, e: h.flip(0),
    lambda m, h, e: h.view(W, -1).t(),
    lambda m, h, e: h @ h.t() @ h,
    lambda m, h, e: h + h[-1],
    lambda m, h, e: h * h[:, 0].max(),
    lambda m, h, e: (h[:, :1] * h[:, 0]).mean(1, keepdim=True),
    lambda m, h, e: h + h.unsqueeze(0).mean(1),
    lambda m, h, e: torch.stack([h, -h]).sum(1).prod(0) * h,
    edits_a_constant_later,
    edits_through_a_view,
    edits_a_buffer,
]


@pytest.mark.parametrize("between", BY_ROWS)
def test_row_wise_operations(between, batch):
    assert rows(around(between, batch)) == levels(batch, 2)


@pytest.mark.parametrize("between", ACROSS_ROWS)
def test_operations_that_need_all_rows(between, batch):
    assert rows(around(between, batch)) == [None, batch.batch_size]


def test_rows_that_are_used_early_keep_their_dropout(batch):
    seen = []

    def between(m, h, e):
        h = F.dropout(h.exp(), 0.5)
        seen[:] = h[:5].tolist(), h.tolist()
        return h

    with warnings.catch_warnings(action="ignore"):
        trim(Around(between).double())(batch)
    assert seen[0] == seen[1][:5] and len(seen[1]) == batch.num_nodes


class Rewired(nn.Module):
    def __init__(self, rewire):
        super().__init__()
        self.gnn, self.rewire = gnn.GCN(W, W, 2), rewire

    def forward(self, x, edge_index):
        torch.manual_seed(1)
        return self.gnn(x, self.rewire(edge_index))


@pytest.mark.parametrize(
    "rewire",
    [
        lambda e: dropout_edge(e, 0.3)[0],
        lambda e: add_self_loops(e)[0],
        lambda e: torch.cat([e, e.flip(0)], dim=1),
        lambda e: e.flip(0).int(),
    ],
)
def test_edges_that_the_model_changes(rewire, batch):
    assert rows(check(shaken(Rewired(rewire)), batch))[-1] == batch.batch_size


@pytest.mark.parametrize("row", [0, 1], ids=["sources", "targets"])
def test_edges_that_the_model_edits_between_layers(row):
    def between(m, h, e):
        e[row] = e[row].flip(0)
        return h

    model, batch = shaken(Around(between)), one_batch()
    with torch.no_grad():
        expected, fast = plain_call(model, batch.clone()), trim(model)
        for _ in range(2):  # The stand-in for SAGEConv is only used from the second call on.
            torch.testing.assert_close(fast(batch.clone()), expected)


def test_python_state_is_current_and_changes_once_a_call(batch):
    def between(m, h, e):
        m.calls = getattr(m, "calls", 0) + 1
        return h * m.calls if m.calls % 2 else h.sin()

    model = Around(between).double()
    plain_call(model, batch)
    reference, fast = copy.deepcopy(model), trim(model)
    for _ in range(3):
        torch.testing.assert_close(fast(batch), plain_call(reference, batch))
    assert model.calls == 4 and rows(fast) == levels(batch, 2)


def test_tensors_that_outlive_the_call_are_whole(batch):
    def between(m, h, e):
        m.hidden = h
        return h

    model, seen = Around(between).double(), []
    model.second.register_forward_hook(lambda module, inputs, out: seen.append(out))
    plain_call(model, batch)
    expected, fast = model.hidden, trim(model)
    fast(batch)
    assert type(model.hidden) is torch.Tensor and "keeps a tensor" in fast.describe()
    torch.testing.assert_close((model.hidden, seen[1] + 0), (expected, seen[0]))
    seen[1].sum().backward()
    assert model.first.lin_l.weight.grad.any()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def reverses_gradients(m, h, e):
    m.total += 1
    m.calls = getattr(m, "calls", 0) + 1
    return Reversed.apply(h) * m.calls


def branches(m, h, e):
    return h if h.sum() > 0 else -h


@pytest.mark.parametrize("between", [reverses_gradients, branches])
def test_what_cannot_be_traced_warns_once_with_its_line(between, batch):
    place = f"test_trim_models.py:{[*between.__code__.co_lines()][-1][2]}"
    with pytest.warns(UserWarning, match=f"trim cannot trace Around.*{place}") as caught:
        fast = around(between, batch, warns=True)
        fast(batch)
    assert len(caught) == 1 and place in fast.describe()


def test_a_backward_hook_sees_all_rows(batch):
    model, shapes = shaken(gnn.GraphSAGE(W, W, 2)), []
    model.convs[1].register_full_backward_hook(lambda m, into, out: shapes.append(out[0].shape))
    with pytest.warns(UserWarning, match="run whole"):
        check(model, batch, warns=True)
    assert shapes == [(batch.num_nodes, W)] * 2


def test_the_models_own_error_comes_through(batch):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        trim(gnn.GraphSAGE(W + 1, W, 2).double())(batch)


@pytest.mark.parametrize("kind", [gnn.GraphSAGE, gnn.GCN, gnn.GAT])
def test_lazy_parameters_get_the_plain_models_values(kind, batch):
    model = kind(-1, 6, 2).double()
    reference = copy.deepcopy(model)
    torch.manual_seed(1)
    expected = plain_call(reference, batch)
    torch.manual_seed(1)
    fast = trim(model)
    torch.testing.assert_close(fast(batch), expected)
    assert rows(fast) == levels(batch, 2)


def test_outputs_in_containers(batch):
    class Several(gnn.GraphSAGE):
        def forward(self, x, edge_index):
            h = super().forward(x, edge_index)
            return {"pair": (h, h.sum(1)), "weight": self.convs[0].lin_l.weight, "name": 7}

    def plain(model, b):
        out = model(b.x, b.edge_index)
        return out | {"pair": tuple(t[: b.batch_size] for t in out["pair"])}

    assert rows(check(shaken(Several(W, W, 2)), batch, plain)) == levels(batch, 2)


def test_a_model_that_takes_the_batch_may_assign_to_it(batch):
    class Assigning(gnn.GraphSAGE):
        def forward(self, data):
            data.hidden = self.convs[0](data.x, data.edge_index)
            return self.convs[1](data.hidden, data.edge_index)[: data.batch_size]

    model, ours, theirs = shaken(Assigning(W, W, 2)), batch.clone(), batch.clone()
    torch.testing.assert_close(trim(model)(ours), model(theirs))
    assert type(ours.hidden) is torch.Tensor
    torch.testing.assert_close(ours.to_dict(), theirs.to_dict())
