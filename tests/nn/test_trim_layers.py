"""Each of PyG's layers equals the plain one, and is trimmed as far as it is local."""

import inspect

import pytest
import torch
from torch import nn
from torch_geometric import nn as gnn

from support.trimming import WIDTH as W
from support.trimming import check, check_twice, levels, one_batch, rows, shaken

HISTOGRAM = torch.tensor([1, 4, 6, 3, 1])
PNA = {"aggregators": ["mean", "max", "std"], "scalers": ["attenuation"], "deg": HISTOGRAM}
WEIGHT, ATTR, TYPE = "edge_weight", "edge_attr", "edge_type"
L = nn.Linear

TRIMMED = [
    *((lambda a=a: gnn.SAGEConv(W, W, aggr=a),) for a in ("mean", "sum", "max", "min", "softmax")),
    (lambda: gnn.SAGEConv(W, W, aggr=["mean", "var"], project=True, normalize=True),),
    (lambda: gnn.SAGEConv(W, W, project=True, normalize=True, root_weight=False),),
    *((lambda a=a: gnn.GraphConv(W, W, aggr=a), WEIGHT) for a in ("add", "mean", "max")),
    (lambda: gnn.GINConv(gnn.MLP([W, 5, W], norm=None), train_eps=True),),
    (lambda: gnn.GINConv(lambda x: x.tanh(), aggr="max"),),
    (lambda: gnn.GCNConv(W, W, improved=True),),
    (lambda: gnn.GCNConv(W, W, improved=True, bias=False), WEIGHT),
    (lambda: gnn.GCNConv(W, W, add_self_loops=False),),
    (lambda: gnn.GCNConv(W, W, normalize=False), WEIGHT),
    (gnn.LGConv, WEIGHT),
    (lambda: gnn.GATConv(W, 2, heads=2, residual=True),),
    (lambda: gnn.GATConv((W, W), W, heads=2, concat=False, edge_dim=2), ATTR),
    (lambda: gnn.GATConv(W, W, add_self_loops=False, edge_dim=1), WEIGHT + " as " + ATTR),
    (lambda: gnn.GATv2Conv(W, W, share_weights=True, edge_dim=2, fill_value=0.5), ATTR),
    (lambda: gnn.GATv2Conv(W, W, residual=True),),
    (lambda: gnn.TransformerConv(W, 2, heads=2, beta=True, edge_dim=2), ATTR),
    (lambda: gnn.GINEConv(L(W, W), edge_dim=2), ATTR),
    (lambda: gnn.CGConv(W, 2), ATTR),
    (lambda: gnn.EdgeConv(L(2 * W, W)),),
    (lambda: gnn.FeaStConv(W, W, heads=2),),
    (lambda: gnn.FiLMConv(W, W),),
    (lambda: gnn.FiLMConv(W, W, num_relations=2), TYPE),
    (lambda: gnn.GENConv(W, W, norm="layer", msg_norm=True, learn_t=True, edge_dim=2), ATTR),
    (lambda: gnn.GeneralConv(W, W, 2, attention=True, heads=2, directed_msg=False), ATTR),
    (lambda: gnn.GeneralConv(W, W, attention=True, attention_type="dot_product"),),
    (lambda: gnn.GMMConv(W, W, 2, 3), ATTR),
    (lambda: gnn.GMMConv(W, W, 2, 3, separate_gaussians=True), ATTR),
    (lambda: gnn.LEConv(W, W), WEIGHT),
    (lambda: gnn.MFConv(W, W, max_degree=2),),
    (lambda: gnn.NNConv(W, W, L(2, W * W)), ATTR),
    (lambda: gnn.ResGatedGraphConv(W, W, edge_dim=2), ATTR),
    (gnn.WLConvContinuous, WEIGHT),
    (gnn.AGNNConv,),
    (lambda: gnn.ClusterGCNConv(W, W, diag_lambda=0.5),),
    (lambda: gnn.PNAConv(W, W, towers=2, edge_dim=2, **PNA), ATTR),
    (lambda: gnn.RGCNConv(W, W, 2, num_bases=2), TYPE),
    (lambda: gnn.FastRGCNConv(W, W, 2), TYPE),
    (lambda: gnn.SimpleConv("mean", combine_root="self_loop"), WEIGHT),
    (lambda: gnn.SimpleConv("sum", combine_root="sum"),),
    (lambda: gnn.GATConv(W, 2, heads=2),),
    (lambda: gnn.GATConv((W, W), W, heads=3, concat=False, bias=False, negative_slope=0),),
    (lambda: gnn.GCNConv(W, W, cached=True),),
    (lambda: gnn.GCNConv(W, W, aggr="max"),),
    (lambda: gnn.ChebConv(W, W, 2),),
    (lambda: gnn.ARMAConv(W, W),),
    (lambda: gnn.SGConv(W, W),),
    (lambda: gnn.SSGConv(W, W, 0.5),),
    (lambda: gnn.RGATConv(W, W, 2), TYPE),
    (lambda: gnn.SuperGATConv(W, W).eval(),),
    (lambda: gnn.EGConv(W, W, num_heads=2),),
    (lambda: gnn.GCN2Conv(W, 0.1, 0.5, 1, shared_weights=False), "x as x_0"),
    (lambda: gnn.FAConv(W), "x as x_0"),
    (lambda: gnn.PointNetConv(L(2 * W, W)), "x as pos"),
    (lambda: gnn.PointTransformerConv(W, W, L(W, W)), "x as pos"),
    (lambda: gnn.PointGNNConv(L(W, W), L(2 * W, W), L(W, W)), "x as pos"),
    (lambda: gnn.PPFConv(L(W + 4, W)), "point as pos", "point as normal"),
    (lambda: gnn.HEATConv(W, W, 3, 2, 2, 2, 2), "y as node_type", TYPE, ATTR),
]
TWO_HOPS = [
    (lambda: gnn.GatedGraphConv(W, 2),),
    (lambda: gnn.TAGConv(W, W, K=2),),
    (lambda: gnn.SGConv(W, W, K=2),),
    (lambda: gnn.APPNP(2, 0.5),),
    (lambda: gnn.MixHopConv(W, 2, [0, 2]),),
    (lambda: gnn.PDNConv(W, W, 2, 3), ATTR),  # whose degrees take the next hop's edges
]
WHOLE = [
    (lambda: gnn.SAGEConv(W, W, aggr="lstm"),),
    (lambda: gnn.SAGEConv(W, W, aggr="median"),),
    (lambda: gnn.EdgeConv(gnn.MLP([2 * W, W, W])),),
    (lambda: gnn.EdgeConv(lambda x: x[:, :W] - x.mean()),),
    (lambda: gnn.GENConv(W, W),),
    (lambda: gnn.CGConv(W, 2, batch_norm=True), ATTR),
]
WRAPPERS = [
    (lambda: gnn.SAGEConv(W, W, flow="target_to_source"),),
    (lambda: gnn.DirGNNConv(gnn.SAGEConv(W, W)),),
    (lambda: gnn.AntiSymmetricConv(W, num_iters=2),),
    (lambda: gnn.GPSConv(W, gnn.SAGEConv(W, W)),),
]
# These take other inputs, or need an extension or a GPU.
OTHERS = """MessagePassing CuGraphSAGEConv CuGraphGATConv CuGraphRGCNConv DNAConv SplineConv PANConv
    WLConv MeshCNNConv""".split()  # noqa: SIM905


class Two(nn.Module):
    def __init__(self, make, *fields):
        super().__init__()
        self.convs = nn.ModuleList([make(), make()])
        self.fields = {name.split()[-1]: name.split()[0] for name in fields}

    def forward(self, batch):
        x = batch.x
        for conv in self.convs:
            named = {name: batch[key] for name, key in self.fields.items()}
            x = conv(x=x, edge_index=batch.edge_index, **named).tanh()
        return x


def name(case):
    return type(case[0]()).__name__


def run(case, batch):
    return check_twice(shaken(Two(*case)), batch, lambda model, b: model(b)[: b.batch_size])


@pytest.fixture(scope="module")
def batch():
    batch = one_batch()
    batch.point = batch.x[:, :3] + 1
    return batch


@pytest.mark.parametrize("case", TRIMMED, ids=name)
def test_trimmed_layers(case, batch):
    assert rows(run(case, batch)) == levels(batch, 2)
    shuffled = batch.edge_subgraph(torch.randperm(batch.num_edges))
    assert rows(run(case, shuffled))[-1] == batch.batch_size
    lonely = one_batch(seeds=(399, 398))  # which has no edges
    lonely.point = lonely.x[:, :3]
    run(case, lonely)


@pytest.mark.parametrize("case", TWO_HOPS, ids=name)
def test_layers_of_two_hops(case, batch):
    assert rows(run(case, batch))[-1] == levels(batch, 2)[0]


@pytest.mark.filterwarnings("ignore:trim does")
@pytest.mark.parametrize("case", WHOLE, ids=name)
def test_layers_that_need_all_rows(case, batch):
    assert rows(run(case, batch))[0] is None


@pytest.mark.parametrize("case", WRAPPERS, ids=name)
def test_layers_around_other_layers(case, batch):
    run(case, batch)


def test_the_sweep_leaves_out_no_layer():
    swept = {name(case) for case in TRIMMED + TWO_HOPS + WHOLE + WRAPPERS}
    taking = {
        layer
        for layer in gnn.conv.__all__
        if "edge_index" in inspect.signature(getattr(gnn.conv, layer).forward).parameters
    }
    assert taking - swept <= set(OTHERS)


@pytest.mark.parametrize("aggr", ["max", "min"])
def test_ties_and_nans_in_an_extreme(aggr, batch):
    batch = batch.clone()
    batch.x = batch.x.round()
    check(shaken(gnn.GraphSAGE(W, W, 2, aggr=aggr)), batch)
    batch.x[batch.edge_index[0, 1], 0] = torch.nan
    with torch.no_grad():
        check(shaken(gnn.GraphSAGE(W, W, 1, aggr=aggr)), batch)


class Loud(gnn.SAGEConv):
    def message(self, x_j):
        return x_j - x_j.mean()


class TwoHops(gnn.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=self.propagate(edge_index, x=x))


def hooked(kind, register, hook):
    layer = kind(W, W)
    register(layer)(hook)
    return layer


def centred(module, inputs, out):
    return out - out.mean()


def explained():
    layer = gnn.SAGEConv(W, W)
    layer.explain, layer._edge_mask = True, torch.randn(one_batch().num_edges).double()
    return layer


@pytest.mark.parametrize(
    "make",
    [
        lambda: Loud(W, W),
        lambda: hooked(gnn.SAGEConv, lambda layer: layer.register_message_forward_hook, centred),
        lambda: hooked(gnn.SAGEConv, lambda layer: layer.register_forward_hook, centred),
        lambda: hooked(gnn.SAGEConv, lambda layer: layer.lin_l.register_forward_hook, centred),
        lambda: hooked(gnn.SAGEConv, lambda c: c.aggr_module.register_forward_hook, centred),
        lambda: hooked(gnn.GATConv, lambda layer: layer.lin.register_forward_hook, centred),
        lambda: hooked(gnn.GATConv, lambda layer: layer.register_forward_hook, centred),
    ],
)
def test_subclasses_and_hooks_that_look_at_all_rows(make, batch):
    assert rows(run((make,), batch))[0] is None


def test_a_layer_that_is_explained_and_one_that_propagates_twice(batch):
    assert rows(run((explained,), batch)) == levels(batch, 2)
    assert rows(run((TwoHops,), batch))[-1] == levels(batch, 2)[0]


def test_a_hook_inside_gcn_sees_the_rows_that_it_would(batch):
    case = (lambda: hooked(gnn.GCNConv, lambda layer: layer.lin.register_forward_hook, centred),)
    assert rows(run(case, batch)) == [None, batch.batch_size]
