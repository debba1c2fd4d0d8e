"""Layer-wise inference equals the forward pass on the whole graph."""

import copy
import errno
import functools
import inspect
import os
import tempfile

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric import nn as gnn
from torch_geometric.data import Data
from torch_geometric.utils import degree, to_torch_csr_tensor

from gpusample import inference, prepare
from gpusample.storage import host
from support.trimming import Shapes

# PyG builds a class's `propagate` for its first instance, so let that be one that takes matrices.
gnn.SAGEConv(1, 1)

WIDTH = 6
TIGHT = "256KiB"  # batches of about a hundred edges, so that nodes 3 and 40 are hubs
WEIGHTED = ["x", "edge_index", "edge_weight"]
HISTOGRAM = torch.tensor([1, 4, 6, 3, 1])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def make_graph(nodes=90, edges=300, hubs=((3, 300), (40, 420)), dtype=torch.float64):
    """Directed and unsorted, with self-loops, repeated edges, hubs and five isolated nodes."""
    targets = [torch.randint(nodes - 5, (edges,))] + [torch.full((d,), hub) for hub, d in hubs]
    targets = torch.cat(targets)
    edge_index = torch.stack([torch.randint(nodes - 5, targets.shape), targets])
    edge_index = edge_index[:, torch.randperm(len(targets))]
    return Data(x=torch.randn(nodes, WIDTH, dtype=dtype), edge_index=edge_index)


def with_attributes(data):
    sources, targets = data.edge_index
    weights = torch.rand(data.num_edges, dtype=data.x.dtype)
    data.edge_weight = weights.where(sources != targets, 0.25)  # PyG keeps any one of the loops
    data.edge_attr = torch.randn(data.num_edges, 3, dtype=data.x.dtype)
    data.edge_type = torch.randint(2, (data.num_edges,))
    return data


def trained(model, data, **edges):
    """With running statistics and biases that are not the initial ones."""
    model.to(data.x.dtype)(data.x, data.edge_index, **edges)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def forward(model, data, *keys):
    with torch.no_grad():
        edges = {key: data[key] for key in keys}
        return copy.deepcopy(model).eval()(data.x, data.edge_index, **edges)


def pna(*sizes, **options):
    aggregators = ["mean", "sum", "min", "max", "std", "var"]
    scalers = ["identity", "amplification", "attenuation", "linear", "inverse_linear"]
    return gnn.PNA(*sizes, aggregators=aggregators, scalers=scalers, deg=HISTOGRAM, **options)


MODELS = {
    "sage": (gnn.GraphSAGE, ()),
    "sage-max": (functools.partial(gnn.GraphSAGE, aggr="max", project=True), ()),
    "sage-softmax": (functools.partial(gnn.GraphSAGE, aggr="softmax"), ()),
    "gcn": (functools.partial(gnn.GCN, improved=True), ()),
    "gcn-weighted": (functools.partial(gnn.GCN, improved=True), ("edge_weight",)),
    "gcn-no-loops": (functools.partial(gnn.GCN, add_self_loops=False), ("edge_weight",)),
    "gat": (functools.partial(gnn.GAT, heads=2, dropout=0.5), ()),
    "gat-edges": (functools.partial(gnn.GAT, heads=2, edge_dim=3), ("edge_attr",)),
    "gatv2": (functools.partial(gnn.GAT, v2=True, edge_dim=3, fill_value=0.5), ("edge_attr",)),
    "gin": (functools.partial(gnn.GIN, norm="batch_norm"), ()),
    "pna": (functools.partial(pna, edge_dim=3), ("edge_attr",)),
    "edgecnn": (functools.partial(gnn.EdgeCNN, norm="batch_norm"), ()),
}


@pytest.mark.parametrize("name", MODELS)
def test_basic_gnn_equals_the_full_graph(name, device):
    make, keys = MODELS[name]
    data = with_attributes(make_graph())
    model = trained(make(WIDTH, 4, 2, 3), data, **{key: data[key] for key in keys})
    expected = forward(model, data, *keys)
    budget = "2MiB" if name == "pna" else TIGHT
    out = inference(model.to(device), data, edge_attrs=keys, memory_budget=budget)
    assert out.device == device
    torch.testing.assert_close(out.cpu(), expected)


@pytest.mark.parametrize("jk", [None, "last", "cat", "max", "lstm"])
@pytest.mark.parametrize(
    "options",
    [
        {"norm": "batch_norm", "act_first": True},
        {"norm": "layer_norm", "norm_kwargs": {"mode": "node"}, "act": "prelu"},
        {"act": None, "dropout": 0.5},
    ],
)
def test_norms_activations_and_jumping_knowledge(jk, options):
    data = make_graph()
    model = trained(gnn.GraphSAGE(WIDTH, 4, 3, 5, jk=jk, **options), data)
    torch.testing.assert_close(inference(model, data, memory_budget=TIGHT), forward(model, data))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = gnn.SAGEConv(WIDTH, WIDTH)

    def forward(self, x, edge_index):
        return x + self.conv(x, edge_index).relu()


class Faint(gnn.MessagePassing):
    """Its second hop is too weak for any comparison of values."""

    def forward(self, x, edge_index):
        return x + 1e-12 * self.propagate(edge_index, x=self.propagate(edge_index, x=x))


class BySourceDegree(gnn.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x / (1 + degree(edge_index[0], len(x)))[:, None])


W = WIDTH
ONE_HOP = [
    (lambda: gnn.GraphConv(W, 4, aggr="mean"), "edge_weight"),
    (lambda: gnn.SAGEConv(W, 4, aggr=["mean", "min", "std"]),),
    (lambda: gnn.GATConv((W, W), 4, heads=2, add_self_loops=False, residual=True),),
    (lambda: gnn.TransformerConv(W, 2, heads=2, edge_dim=3, beta=True), "edge_attr"),
    (lambda: gnn.GINEConv(nn.Linear(W, 4), edge_dim=3), "edge_attr"),
    (lambda: gnn.NNConv(W, 2, nn.Linear(3, W * 2)), "edge_attr"),
    (lambda: gnn.GENConv(W, 4, edge_dim=3), "edge_attr"),
    (lambda: gnn.RGCNConv(W, 4, 2), "edge_type"),
    (lambda: gnn.LGConv(), "edge_weight"),
    (lambda: gnn.GCNConv(W, 4, normalize=False), "edge_weight"),
    (lambda: gnn.LEConv(W, 4), "edge_weight"),
    (lambda: gnn.WLConvContinuous(), "edge_weight"),
    (lambda: gnn.SimpleConv("mean", combine_root="self_loop"), "edge_weight"),
    (lambda: gnn.ResGatedGraphConv(W, 4),),
    (lambda: gnn.ClusterGCNConv(W, 4),),
    (lambda: gnn.MFConv(W, 4, max_degree=400),),
    (lambda: gnn.FeaStConv(W, 4),),
    (lambda: gnn.AGNNConv(),),
    (Residual,),
]


@pytest.mark.parametrize("case", ONE_HOP, ids=lambda case: type(case[0]()).__name__)
def test_one_hop_layers_get_the_attributes_that_they_take(case):
    data, (make, *keys) = with_attributes(make_graph()), case
    layer = make().double()
    out = inference([layer], data, ["x", "edge_index", *keys], memory_budget=TIGHT)
    torch.testing.assert_close(out, forward(layer, data, *keys))


def test_list_of_layers_modules_and_functions(device):
    data = make_graph(dtype=torch.float32)
    data.x = torch.randint(9, (data.num_nodes,))
    embed, conv, norm = nn.Embedding(9, WIDTH), gnn.GCNConv(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
    inner, head = gnn.GraphSAGE(WIDTH, 4, 2, jk="cat"), nn.Sequential(nn.Dropout(), nn.Linear(4, 3))
    everything = nn.ModuleList([embed, conv, norm, inner, head]).eval()
    hidden = norm(conv(embed(data.x), data.edge_index).relu())
    expected = head(inner(hidden, data.edge_index)).log_softmax(-1)

    everything.to(device).train()
    softmax = functools.partial(F.log_softmax, dim=-1)
    layers = [embed, conv, torch.relu_, lambda x: norm(x), inner, head, softmax]
    torch.testing.assert_close(inference(layers, data, memory_budget=TIGHT).cpu(), expected)
    assert norm.training and norm.num_batches_tracked == 0


BEYOND_ONE_HOP = [
    lambda: gnn.SGConv(W, 4, K=2),
    lambda: gnn.APPNP(K=3, alpha=0.9),
    lambda: gnn.TAGConv(W, 4, K=2, normalize=False),
    lambda: gnn.ChebConv(W, 4, K=3),
    lambda: gnn.ARMAConv(W, 4, 2, 2),
    lambda: gnn.GatedGraphConv(W, 2),
    lambda: gnn.DirGNNConv(gnn.SAGEConv(W, 4)),
    lambda: gnn.GPSConv(W, gnn.SAGEConv(W, W)),
    lambda: gnn.GINConv(gnn.MLP([W, 4, 4], norm="graph_norm")),
    lambda: gnn.SAGEConv(W, 4, flow="target_to_source"),
    lambda: gnn.SAGEConv(W, 4, aggr="median"),
    Faint,
    BySourceDegree,
    lambda: gnn.LayerNorm(W),
    lambda: gnn.GraphNorm(W),
    lambda: gnn.InstanceNorm(W),
    lambda: gnn.PairNorm(),
    lambda: gnn.GraphSizeNorm(),
    lambda: nn.BatchNorm1d(W, track_running_stats=False),
    lambda: nn.Softmax(dim=0),
]


@pytest.mark.parametrize("make", BEYOND_ONE_HOP, ids=lambda make: type(make()).__name__)
def test_layers_of_several_hops_and_layers_that_mix_rows(make, device):
    data, layers = make_graph(), nn.ModuleList([gnn.SAGEConv(W, W), make()]).double().eval()
    hidden = layers[0](data.x, data.edge_index)
    takes_edges = "edge_index" in inspect.signature(layers[1].forward).parameters
    expected = layers[1](hidden, data.edge_index) if takes_edges else layers[1](hidden)
    out = inference(layers.to(device), data, {}, memory_budget=TIGHT)
    torch.testing.assert_close(out.cpu(), expected)


@pytest.mark.parametrize("kind", [gnn.GCNConv, gnn.SGConv])
def test_a_layer_that_has_cached_another_graph(kind):
    data, layer = make_graph(), kind(W, 4, cached=True).double()
    expected = forward(layer, data)
    other = layer(data.x[:3], torch.tensor([[0], [1]]))
    torch.testing.assert_close(inference([layer], data), expected)
    torch.testing.assert_close(layer(data.x[:3], torch.tensor([[2], [0]])), other)


def test_dropout_that_stays_on_is_drawn_once_for_each_row():
    class Noisy(gnn.MessagePassing):
        def forward(self, x, edge_index):
            h = F.dropout(torch.ones_like(x))
            return h + 0 * self.propagate(edge_index, x=x), self.propagate(edge_index, x=h)

    data = make_graph()
    h, sums = inference(Noisy(), data, memory_budget=TIGHT)
    assert 0.4 < (h == 0).double().mean() < 0.6
    sources, targets = data.edge_index
    torch.testing.assert_close(sums, torch.zeros_like(h).index_add(0, targets, h[sources]))


def test_a_call_that_needs_more_rows_than_fit_is_refused_with_its_line(monkeypatch):
    class Skipping(gnn.GraphSAGE):
        def forward(self, x, edge_index):
            return super().forward(x, edge_index).cumsum(0)

    data, model = make_graph(), Skipping(W, W, 2).double()
    torch.testing.assert_close(inference(model, data), forward(model, data))
    monkeypatch.setattr(host, "available_bytes", lambda: 3 * data.x.nbytes)
    line = Skipping.forward.__code__.co_firstlineno + 1
    with pytest.raises(ValueError, match=rf"Skipping: at .*inference.py:{line}, cumsum needs all"):
        inference(model, data)


def test_rows_that_outgrow_the_host_go_to_files(monkeypatch, tmp_path, device):
    data, model = make_graph(nodes=600), gnn.GraphSAGE(W, 64, 3).double()
    expected = forward(model, data)
    monkeypatch.setattr(host, "available_bytes", lambda: expected.nbytes // 2)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    out = inference(model.to(device), data, memory_budget=TIGHT)
    torch.testing.assert_close(out, expected)
    assert out.untyped_storage().filename.startswith(str(tmp_path)) and not [*tmp_path.iterdir()]

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(OSError, match="set TMPDIR to a folder with more room"):
        inference(model, data, memory_budget=TIGHT)


def test_a_model_that_edits_the_graphs_edges_is_refused():
    def editing(x, edge_index):
        edge_index[0] = 0

    data = make_graph()
    before = data.edge_index.clone()
    with pytest.raises(ValueError, match="edits the graph's edges in place"):
        inference(editing, data)
    assert torch.equal(data.edge_index, before)


def test_a_layer_keeps_nothing_of_the_graph():
    class Remembering(gnn.MessagePassing):
        def __init__(self):
            super().__init__()
            self.edges = None

        def forward(self, x, edge_index):
            self.edges = edge_index if self.edges is None else self.edges
            return self.propagate(self.edges, x=x)

    layer = Remembering()
    inference([layer], make_graph())
    assert layer.edges is None and layer.training


def test_no_messages_are_made_and_a_map_that_narrows_comes_before_its_sum():
    data, model = make_graph(nodes=300, edges=3000), gnn.GraphSAGE(W, 32, 2, 2).double()
    with Shapes() as shapes:
        inference(model, data)
    matrices = {shape for shape in shapes.made if len(shape) == 2 and shape[0] > 32}
    assert {shape[0] for shape in matrices} == {300} and (300, 2) in matrices
    with FlopCounterMode(display=False) as counter:
        inference(model, data)
    assert counter.get_total_flops() == 2 * 300 * (2 * W * 32 + 2 * 32 * 2)


def test_a_residual_stream_is_not_computed_again_for_each_layer():
    class Deep(nn.ModuleList):
        def forward(self, x, edge_index):
            for conv in self:
                x = x + conv(x.tanh(), edge_index)
            return x

    data, model = (
        make_graph(hubs=()),
        Deep(gnn.GraphConv(W, W, "mean") for _ in range(300)).double(),
    )
    with FlopCounterMode(display=False) as counter:
        out = inference(model, data, {})
    assert counter.get_total_flops() == 300 * 2 * 90 * 2 * W * W
    torch.testing.assert_close(out, forward(model, data))


def test_changes_neither_model_nor_data_nor_random_state():
    data = with_attributes(make_graph())
    data.x.requires_grad_()
    model = trained(gnn.GCN(WIDTH, 4, 3, norm="batch_norm"), data)
    model.norms[0].eval()
    modes = [module.training for module in model.modules()]
    tensors, weights = data.to_dict(), copy.deepcopy(model.state_dict())
    copies, random_state = copy.deepcopy(tensors), torch.get_rng_state()

    out = inference([torch.relu_, model], data, edge_attrs=["edge_weight"], memory_budget=TIGHT)
    assert not out.requires_grad and torch.equal(torch.get_rng_state(), random_state)
    assert [module.training for module in model.modules()] == modes
    assert not any(module._forward_hooks for module in model.modules()) and model.convs[0].normalize
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert all(data[key] is tensors[key] for key in data.to_dict())
    torch.testing.assert_close(data.to_dict(), copies, rtol=0, atol=0)


def test_prepared_graph(device, tmp_path):
    data = with_attributes(make_graph())
    model = trained(gnn.GCN(WIDTH, 4, 2), data)
    expected = forward(model, data, "edge_weight")
    graph = prepare(data, tmp_path / "graph")
    out = inference(model.to(device), graph, WEIGHTED, memory_budget=TIGHT)
    torch.testing.assert_close(out.cpu(), expected)


@pytest.mark.parametrize(
    "form", ["sparse x", "numpy x", "int32", "no edges", "no nodes", "compiled"]
)
def test_other_inputs(form):
    data = make_graph()
    if form in ("no edges", "no nodes"):
        data = Data(data.x[: 0 if form == "no nodes" else None], data.edge_index[:, :0])
    model = gnn.GCN(WIDTH, 4, 2).double()
    expected = forward(model, data)
    if form == "sparse x":
        data.x = data.x.to_sparse()
    if form == "numpy x":
        data.x = data.x.numpy()
    if form == "int32":
        data.edge_index = data.edge_index.int()
    model = torch.compile(model, backend="eager") if form == "compiled" else model
    torch.testing.assert_close(inference(model, data, memory_budget=TIGHT), expected)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_adjacency_matrix():
    data = make_graph(dtype=torch.float32)
    adj_t = to_torch_csr_tensor(data.edge_index.unique(dim=1).flip(0), size=data.num_nodes)
    model, data = gnn.GraphSAGE(WIDTH, 4, 2), Data(x=data.x, adj_t=adj_t)
    torch.testing.assert_close(inference(model, data), model(data.x, adj_t))
    data.adj_t = adj_t * 2
    for model in (gnn.GraphSAGE(WIDTH, 4, 2), gnn.GCN(WIDTH, 4, 2)):
        out = inference(model, data, memory_budget=TIGHT)
        torch.testing.assert_close(out, model(data.x, data.adj_t), rtol=1e-4, atol=1e-4)


def test_autocast():
    data = make_graph(dtype=torch.float32)
    model = gnn.GraphSAGE(WIDTH, 4, 2)
    with torch.autocast("cpu"):
        out, expected = inference(model, data), forward(model, data)
    torch.testing.assert_close(out, expected, rtol=0.02, atol=0.02)


@pytest.mark.parametrize(("limited_by", "jk"), [("budget", None), ("memory", "cat")])
def test_embeddings_go_to_the_host_when_they_do_not_fit(limited_by, jk, virtual_gpu):
    room = 2**21
    data = make_graph(nodes=4500, edges=2000, dtype=torch.float32)
    model = gnn.GCN(WIDTH, 128, 2, jk=jk)
    expected = forward(model, data)
    assert expected.nbytes > room
    gpu = virtual_gpu(memory=room if limited_by == "memory" else 2**30, check=jk is None)
    out = inference(model.cuda(), data, memory_budget=room if limited_by == "budget" else None)
    assert out.is_cpu and gpu.stats.peak_memory < room
    torch.testing.assert_close(out, expected)


def test_embeddings_that_fit_never_visit_the_host(virtual_gpu):
    data, gpu = make_graph(nodes=500, dtype=torch.float32), virtual_gpu()
    out = inference(gnn.GraphSAGE(WIDTH, 64, 3).cuda(), data)
    assert out.is_cuda and gpu.stats.bytes_to_host < out.nbytes / 10


def star(nodes, edges):
    edge_index = torch.stack([torch.randint(nodes, (edges,)), torch.full((edges,), 7)])
    return Data(x=torch.randn(nodes, 16, dtype=torch.float64), edge_index=edge_index)


def test_a_million_edges_into_one_node_stay_within_the_budget(virtual_gpu):
    data, budget = star(5000, 10**6), 2**24
    conv = gnn.SAGEConv(16, 16).double()
    counts = torch.bincount(data.edge_index[0], minlength=5000).double()
    means = torch.zeros_like(data.x).index_copy(0, torch.tensor([7]), counts[None] @ data.x / 10**6)
    expected = conv.lin_l(means) + conv.lin_r(data.x)
    gpu = virtual_gpu(check=False)
    out = inference([conv.cuda()], data, memory_budget=budget)
    assert gpu.stats.peak_memory < budget < data.num_edges * data.x[0].nbytes / 7
    torch.testing.assert_close(out.cpu(), expected)


@pytest.mark.parametrize("name", ["gcn", "gat", "gatv2", "pna", "edgecnn", "sage-softmax"])
def test_hubs_stay_within_the_budget_for_every_model(name, virtual_gpu):
    make, keys = MODELS[name]
    data, budget = with_attributes(star(40, 20_000)), 2**21 * (8 if name == "pna" else 1)
    model = make(16, 16, 1).double()
    expected = forward(model, data, *keys)
    gpu = virtual_gpu(check=False)
    out = inference(model.cuda(), data, edge_attrs=keys, memory_budget=budget)
    assert gpu.stats.peak_memory < budget
    assert gpu.stats.bytes_to_host < data.num_edges * 64  # less than its messages
    torch.testing.assert_close(out.cpu(), expected)


def test_progress_bar(capsys):
    data, model = make_graph(), gnn.GraphSAGE(WIDTH, 4, 2).double()
    inference(model, data)
    assert capsys.readouterr().err == ""
    inference([torch.relu, model], data, memory_budget=TIGHT, progress=True)
    assert "Inference: 100%" in capsys.readouterr().err


def test_bad_input(virtual_gpu):
    data, model = with_attributes(make_graph()), gnn.GCN(WIDTH, 4, 2).double()
    short = Data(data.x, data.edge_index, edge_weight=data.edge_weight[1:])
    for error, message, arguments, options in [
        (TypeError, "not dict", (model, {}), {}),
        (TypeError, r"model\[1\] must be .* not 'relu'", ([model, "relu"], data), {}),
        (ValueError, "no layers", ([], data), {}),
        (ValueError, "data.x must be .* 90 rows", (model, Data(num_nodes=90)), {}),
        (ValueError, "data.edge_weight must be .* 1020 rows", (model, short, WEIGHTED), {}),
        (ValueError, r"GCN: at .*cannot be multiplied", (gnn.GCN(5, 4, 2).double(), data, {}), {}),
        (ValueError, "names 'weight', but", (model, data), {"edge_attrs": ["weight"]}),
        (ValueError, "no layer takes", (model, data), {"edge_attrs": ["edge_attr"]}),
        (ValueError, "memory_budget='lots'", (model, data), {"memory_budget": "lots"}),
        (torch.OutOfMemoryError, "raise memory_budget", (model, data, {}), {"memory_budget": 99}),
    ]:
        with pytest.raises(error, match=message):
            inference(*arguments, **options)
    virtual_gpu()
    with pytest.raises(ValueError, match="parameters are on cpu and cuda:0"):
        inference([model, nn.Linear(4, 4).cuda()], data)
