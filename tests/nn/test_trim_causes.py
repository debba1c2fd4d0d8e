"""A small model for each way in which published models are written. All are trimmed, and exact."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric import nn as gnn
from torch_geometric import transforms
from torch_geometric.data import Data
from torch_geometric.utils import add_self_loops, degree, scatter, softmax

from gpusample import GPULinkNeighborLoader, inference, trim
from support.graphs import CITES
from support.requirements import pyg_extension
from support.trimming import WIDTH as W
from support.trimming import (
    Shapes,
    check,
    levels,
    one_batch,
    plain_call,
    rows,
    shaken,
    share,
    sparse_graph,
    typed_graph,
)

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def large_batch(**options):
    """Each hop has several times the nodes of the one before."""
    return one_batch(sparse_graph(4000, 24_000), (5, 5, 5), **options)


class Stack(nn.Module):
    """Three layers, each of which is `layer(linear, x, edge_index)`."""

    def __init__(self, layer, width=W):
        super().__init__()
        self.lins = nn.ModuleList(nn.Linear(n, width) for n in (W, width, width))
        self.layer = layer

    def forward(self, x, edge_index):
        for lin in self.lins:
            x = self.layer(lin, x, edge_index).relu()
        return x


def by_indexing(lin, x, edge_index):
    sources, targets = edge_index
    return lin(torch.zeros_like(x).index_add_(0, targets, x[sources]) + x)


def by_scatter(lin, x, edge_index):
    return scatter(lin(x)[edge_index[0]], edge_index[1], 0, len(x), "mean")


def normalised(lin, x, edge_index):
    sources, targets = add_self_loops(edge_index, num_nodes=x.size(0))[0]
    scales = degree(sources, x.size(0), x.dtype).rsqrt()
    messages = (scales[sources] * scales[targets]).view(-1, 1) * lin(x).index_select(0, sources)
    return scatter(messages, targets, 0, x.size(0))


def attention(lin, x, edge_index):
    sources, targets = edge_index
    h = lin(x).view(len(x), 2, -1)
    weights = softmax((h[sources] * h[targets]).sum(-1), targets, num_nodes=len(x))
    return scatter(h[sources] * weights.unsqueeze(-1), targets, 0, len(x)).flatten(1)


BY_HAND = [by_indexing, by_scatter, normalised, attention]


@pytest.mark.parametrize("layer", BY_HAND)
def test_layers_by_hand_are_trimmed_and_make_no_messages(layer):
    batch, model = large_batch(), shaken(Stack(layer, 10))
    assert share(check(model, batch)) < 1 / 3
    with Shapes() as shapes:
        trim(model)(batch).sum().backward()
    wide = {shape[0] for shape in shapes.made if torch.Size(shape[1:]).numel() >= W}
    assert wide and wide <= {0, 1, 2, 5, 10, *levels(batch, 4)}


@pytest.mark.parametrize("kind", [gnn.GATConv, gnn.TransformerConv])
def test_pygs_attention_makes_no_messages(kind):
    batch = large_batch()
    with Shapes() as shapes:
        trim(kind(W, 5, heads=2).double())(batch).sum().backward()
    edges = batch.num_sampled_edges[0]
    by_edge = [shape for shape in shapes.made if shape and shape[0] in (edges, edges + 6)]
    assert by_edge and max(torch.Size(shape[1:]).numel() for shape in by_edge) == 2


@pytest.mark.parametrize("layer", BY_HAND)
def test_layers_by_hand_make_no_host_wait(layer, virtual_gpu):
    gpu, batch = virtual_gpu(), one_batch(device="cuda")
    model = shaken(Stack(layer)).cuda()
    check(model, batch)
    gpu.stats.reset()
    fast = trim(model)
    fast(batch).sum().backward()
    assert not gpu.stats.waits and share(fast) < 0.7


@pytest.mark.parametrize("how", ["sum", "mean", "max", "softmax"])
def test_torch_scatter(how):
    library = pyg_extension("torch_scatter")

    def layer(lin, x, edge_index):
        messages, targets = lin(x)[edge_index[0]], edge_index[1]
        if how == "softmax":
            messages = messages * library.scatter_softmax(messages, targets, 0)
        return library.scatter(
            messages, targets, 0, dim_size=len(x), reduce=how.replace("softmax", "sum")
        )

    assert share(check(shaken(Stack(layer)), large_batch())) < 0.5


class Masked(nn.Module):
    """A linear map for each type of node and of edge, applied through masks."""

    def __init__(self):
        super().__init__()
        self.own, self.of_edges = (nn.ModuleList(nn.Linear(W, W) for _ in range(n)) for n in (3, 2))

    def forward(self, x, edge_index, edge_type, y):
        for _ in range(3):
            out = x.new_zeros(x.size(0), W)
            for kind, lin in enumerate(self.of_edges):
                sources, targets = edge_index[:, edge_type == kind]
                out.add_(scatter(lin(x[sources]), targets, 0, len(x), "mean"))
            for kind, lin in enumerate(self.own):
                out[y == kind] += lin(x[y == kind])
            x = out.tanh()
        return x


def test_masks_over_edges_and_nodes(device):
    batch, model = large_batch(device=device), shaken(Masked()).to(device)
    fast = check(model, batch, lambda m, b: m(b.x, b.edge_index, b.edge_type, b.y)[:6])
    assert share(fast) < 0.4


class Checkpointed(nn.Module):
    def __init__(self, reentrant, norm=nn.Identity):
        super().__init__()
        self.convs = nn.ModuleList(gnn.SAGEConv(W, W) for _ in range(3))
        self.norms = nn.ModuleList(norm(W) for _ in range(3))
        self.lin, self.reentrant, self.rate = nn.Linear(W, W), reentrant, 0

    def forward(self, x, edge_index):
        x = self.lin(x)
        for conv, norm in zip(self.convs, self.norms, strict=True):

            def block(h, conv=conv, norm=norm):
                return F.dropout(norm(conv(h, edge_index)).sin().exp(), self.rate)

            x = (
                block(x)
                if self.reentrant is None
                else checkpoint(block, x, use_reentrant=self.reentrant)
            )
        return x


def after_a_step(model, call):
    model.zero_grad()
    out = call()
    out.square().sum().backward()
    return out, [weight.grad for weight in model.parameters()], [*model.buffers()]


@pytest.mark.filterwarnings("ignore:trim does")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
def test_checkpoints_give_the_same_outputs_gradients_and_buffers(reentrant, norm):
    batch, model = one_batch(), shaken(Checkpointed(reentrant, norm))
    reference, fast = copy.deepcopy(model), trim(model)
    expected = after_a_step(reference, lambda: plain_call(reference, batch))
    torch.testing.assert_close(after_a_step(model, lambda: fast(batch)), expected)
    assert norm is nn.BatchNorm1d or rows(fast) == levels(batch, 3)


def test_a_checkpoint_still_saves_memory_and_repeats_its_dropout():
    batch, model, saved, results = one_batch(), shaken(Checkpointed(None)), {}, []
    model.rate = 0.5
    for model.reentrant in (None, False):
        sizes = saved[model.reentrant] = []

        def pack(tensor, sizes=sizes):
            sizes.append(tensor.numel() * tensor.is_floating_point())
            return tensor

        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            results.append(after_a_step(model, lambda: trim(model)(batch)))
    torch.testing.assert_close(*results)
    assert sum(saved[False]) < 0.7 * sum(saved[None])


@pytest.mark.parametrize("preserve", [False, True])
def test_a_checkpoint_of_deferred_features_names_its_device_and_keeps_its_option(
    monkeypatch, preserve
):
    """torch saves a GPU's generator only if one of the checkpoint's arguments is on that GPU."""

    class First(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = gnn.SAGEConv(W, W).double()

        def forward(self, x, edge_index):
            options = {"use_reentrant": False, "preserve_rng_state": preserve}
            return checkpoint(lambda: self.conv(x, edge_index), **options)

    calls = []

    def spy(function, *args, **kwargs):
        calls.append((any(map(torch.is_tensor, args)), kwargs.get("preserve_rng_state", True)))
        return checkpoint(function, *args, **kwargs)

    monkeypatch.setattr("gpusample.nn.tracing.evaluate.checkpoint", spy)
    trim(First())(one_batch(defer="x"))
    assert calls == [(True, preserve)]


def test_a_tensor_may_give_the_number_of_rows_of_an_aggregation():
    class Counted(nn.Module):
        def __init__(self):
            super().__init__()
            self.lin, self.mean = nn.Linear(W, W).double(), gnn.MeanAggregation()

        def forward(self, x, edge_index):
            messages = self.lin(x)[edge_index[0]]
            return self.mean(messages, edge_index[1], dim_size=torch.tensor(x.size(0)))

    data, batch, model = sparse_graph(50, 200), one_batch(), Counted()
    torch.testing.assert_close(trim(model)(batch), plain_call(model, batch))
    torch.testing.assert_close(inference(model, data), model(data.x, data.edge_index))


class OnMatrix(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.gnn = kind(W, 16, 3)

    def forward(self, x, adj_t):
        return self.gnn(x, adj_t)


@pytest.mark.parametrize("kind", [gnn.GraphSAGE, gnn.GCN, gnn.GIN])
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo, None])
def test_adj_t_is_passed_by_default_and_trimmed(kind, layout):
    if layout is None:
        pyg_extension("torch_sparse")
    data = sparse_graph(4000, 24_000)
    data = transforms.ToSparseTensor(layout=layout)(
        Data(x=data.x.float(), edge_index=data.edge_index.unique(dim=1))
    )
    batch = one_batch(data, (5, 5, 5))
    for model in (OnMatrix(kind), kind(W, 16, 3)):
        fast = trim(model)
        with warnings.catch_warnings(action="ignore"):
            expected = after_a_step(model, lambda model=model: model(batch.x, batch.adj_t)[:6])
            found = after_a_step(model, lambda fast=fast: fast(batch))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
        assert share(fast) < 1 / 3


class Typed(nn.Module):
    def __init__(self, kind, data):
        super().__init__()
        self.convs = nn.ModuleList(kind(W, W, metadata=data.metadata(), heads=2) for _ in range(2))

    def forward(self, x_dict, edge_index_dict):
        for conv in self.convs:
            x_dict = conv(x_dict, edge_index_dict)
        return x_dict["paper"]


@pytest.mark.filterwarnings("ignore:trim does")
@pytest.mark.parametrize("kind", [gnn.HGTConv, gnn.HANConv])
def test_layers_over_all_types(kind, device):
    batch = one_batch(typed_graph(), (3, 3), ("paper", [0, 5]), device=device)
    model = shaken(Typed(kind, batch)).to(device)
    fast = check(model, batch, lambda m, b: m(b.x_dict, b.edge_index_dict)[:2])
    if kind is gnn.HANConv:  # it weighs the relations by a mean over all nodes
        fast = trim(model, exact=False)
        fast(batch).sum().backward()
    assert share(fast) < 0.6


def test_han_with_one_relation_is_exact_and_trimmed():
    data = typed_graph().edge_type_subgraph([CITES])
    batch = one_batch(data, (3, 3), ("paper", [0, 5]))
    fast = check(
        shaken(Typed(gnn.HANConv, batch)), batch, lambda m, b: m(b.x_dict, b.edge_index_dict)[:2]
    )
    assert rows(fast) == [sum(batch["paper"].num_sampled_nodes[:2]), 2]


def test_an_encoder_of_a_tensor_frame_computes_only_the_rows_that_are_used():
    frames = pytest.importorskip("torch_frame")
    from torch_frame.data.stats import StatType
    from torch_frame.nn import EmbeddingEncoder, LinearEncoder, StypeWiseFeatureEncoder

    data = sparse_graph(4000, 24_000)
    names = {frames.numerical: [*"abcd"], frames.categorical: ["y"]}
    values = {frames.numerical: data.x.float(), frames.categorical: data.y[:, None]}
    data = Data(tf=frames.TensorFrame(values, names), edge_index=data.edge_index, num_nodes=4000)
    stats = {name: {StatType.MEAN: 0.0, StatType.STD: 1.0} for name in "abcd"}
    stats["y"] = {StatType.COUNT: ([0, 1, 2], [1, 1, 1])}

    class Encoded(nn.Module):
        def __init__(self):
            super().__init__()
            kinds = {frames.numerical: LinearEncoder(), frames.categorical: EmbeddingEncoder()}
            self.encoder = StypeWiseFeatureEncoder(8, stats, names, kinds)
            self.gnn = gnn.GraphSAGE(40, 8, 2)

        def forward(self, tf, edge_index):
            return self.gnn(self.encoder(tf)[0].flatten(1), edge_index)

    model, batch = Encoded(), one_batch(data, (5, 5, 5))
    fast = trim(model)
    expected = after_a_step(model, lambda: model(batch.tf, batch.edge_index)[:6])
    torch.testing.assert_close(after_a_step(model, lambda: fast(batch)), expected)
    assert share(fast) < 0.25


def test_the_wrapper_has_the_models_methods_and_attributes():
    data, model = sparse_graph(), shaken(gnn.GAE(gnn.GraphSAGE(W, W, 2)))
    links = data.edge_index[:, :3]
    batch = next(
        iter(
            GPULinkNeighborLoader(data, [3, 3], edge_label_index=links, batch_size=3, device="cpu")
        )
    )
    fast, whole = trim(model), model.encode(batch.x, batch.edge_index)
    z = fast.encode(batch)
    torch.testing.assert_close(z, whole[: batch.num_sampled_nodes[0]])
    torch.testing.assert_close(fast.encode(batch, batch.x, batch.edge_index), z)
    torch.testing.assert_close(fast.encode(batch.x, batch.edge_index), whole)
    torch.testing.assert_close(
        fast.decode(z, batch.edge_label_index), model.decode(whole, batch.edge_label_index)
    )
    assert rows(fast) == levels(batch, 2) and fast.encoder is model.encoder
    fast.reset_parameters()
    assert not torch.equal(fast.encode(batch), z)
    with pytest.raises(AttributeError, match="no attribute 'fit'"):
        fast.fit()


def test_torchs_counter_and_profiler_show_the_trimmed_work():
    batch, model, counts = large_batch(), gnn.GraphSAGE(W, 32, 3).double(), []
    for call in (lambda: plain_call(model, batch), lambda: trim(model)(batch)):
        with (
            FlopCounterMode(display=False) as counter,
            torch.profiler.profile(with_flops=True) as run,
        ):
            call().sum().backward()
        counts.append((counter.get_total_flops(), sum(event.flops for event in run.key_averages())))
    sizes = zip(levels(batch, 3), (W, 32, 32), (2, 3, 3), strict=True)  # x needs no gradient
    assert counts[1][0] == sum(
        passes * 2 * count * 2 * width * 32 for count, width, passes in sizes
    )
    assert counts[1][0] < counts[0][0] / 5 and counts[1][1] < counts[0][1] / 5


def costly(lin, x, edge_index):
    wide = torch.ones(W, 500).double()
    return by_indexing(lin, x, edge_index) @ wide @ wide.t()


def test_describe_gives_the_share_and_the_costliest_line_of_any_model():
    batch, fast = large_batch(), trim(Stack(costly).double())
    fast(batch)
    assert share(fast) == pytest.approx(sum(levels(batch, 3)) / (3 * batch.num_nodes), abs=0.01)
    assert f"test_trim_causes.py:{costly.__code__.co_firstlineno + 2}." in fast.describe()


class GlobalAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.lin = nn.Linear(W, W)

    def forward(self, x):
        keys = self.lin(x).softmax(0)
        return x @ (keys.t() @ x) / len(x)


class BuiltIn(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x, need_weights=False)[0]


class Mixing(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.convs = nn.ModuleList(gnn.SAGEConv(W, W) for _ in range(3))
        self.parts = nn.ModuleList(make() for _ in range(3))

    def forward(self, x, edge_index):
        for conv, part in zip(self.convs, self.parts, strict=True):
            x = part(conv(x, edge_index))
        return x


MIXING = [
    lambda: nn.BatchNorm1d(W),
    lambda: gnn.GraphNorm(W),
    GlobalAttention,
    lambda: BuiltIn(W, 2),
]


@pytest.mark.parametrize("make", MIXING)
def test_exact_false_is_the_model_on_blocks_and_the_default_says_so_once(make):
    batch, model = large_batch(), shaken(Mixing(make))
    by_hand = copy.deepcopy(model)

    def on_blocks():
        x = batch.x
        for conv, part, size in zip(by_hand.convs, by_hand.parts, levels(batch, 3), strict=True):
            x = part(conv((x, x[:size]), batch.edge_index[:, batch.edge_index[1] < size]))
        return x

    inexact = trim(model, exact=False)
    torch.testing.assert_close(
        after_a_step(model, lambda: inexact(batch)), after_a_step(by_hand, on_blocks)
    )
    with pytest.warns(
        UserWarning, match=r"trim does \d+% .*exact=False\) would do about"
    ) as caught:
        fast = check(model, batch)
        fast(batch)
    told = float(str(caught[0].message).split("about ")[1].split("%")[0]) / 100
    assert len(caught) == 1 and told == pytest.approx(share(inexact), abs=0.05)
    assert share(fast) > 0.5 > 3 * told and "exact=False" in fast.describe()


def test_nothing_is_said_where_exact_false_would_not_help():
    model = shaken(Mixing(lambda: nn.BatchNorm1d(W)))
    with warnings.catch_warnings(action="error"):
        trim(model)(one_batch(fanouts=(1,)))
        assert "exact=False" not in check(model.eval(), large_batch()).describe()
