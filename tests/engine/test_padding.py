"""Fixed shapes."""

import pytest
import torch
from torch_geometric.nn import GAT, GCN, GraphSAGE
from torch_geometric.utils import trim_to_layer

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader
from support.compare import assert_same_epochs, fields
from support.graphs import WRITES, random_graph, random_hetero, ring

NODE_KEYS, EDGE_KEYS = ("n_id", "x", "y", "time", "batch"), ("e_id", "w", "stamp", "edge_attr")
INPUT_KEYS = ("input_id", "seed_time", "src_index", "dst_pos_index", "dst_neg_index")
CASES = {
    "plain": {},
    "temporal": {"time_attr": "time", "input_time": torch.arange(22)},
    "induced": {"subgraph_type": "induced"},
    "bidirectional": {"subgraph_type": "bidirectional"},
    "links": {"neg_sampling": ("binary", 1.5)},
    "labelled links": {
        "edge_label": torch.arange(22),
        "time_attr": "stamp",
        "edge_label_time": torch.arange(22),
        "neg_sampling": "binary",
    },
    "triplets": {"neg_sampling": ("triplet", 3), "disjoint": True},
}


def load(case, hetero, device, **options):
    data = random_hetero() if hetero else random_graph()
    options |= CASES[case] | {"batch_size": 8, "shuffle": True, "seed": 0, "device": device}
    if "neg_sampling" in options:
        links = fields(data)[WRITES if hetero else None, "edge_index"][:, :22]
        return GPULinkNeighborLoader(data, [3, 2], (WRITES, links) if hetero else links, **options)
    return GPUNeighborLoader(data, [3, 2], ("paper", range(22)) if hetero else range(22), **options)


def shapes(batch):
    return {
        name: tuple(value.shape) if torch.is_tensor(value) else value
        for name, value in fields(batch).items()
        if name[1] != "batch_size"
    }


def assert_pads(padded, plain):
    padded, plain = fields(padded), fields(plain)
    input_mask = next(value for (_, key), value in padded.items() if key == "pad_input_mask")
    for (kind, key), value in plain.items():
        mask = None
        if key in (*NODE_KEYS, *EDGE_KEYS):
            mask = padded[kind, "pad_node_mask" if key in NODE_KEYS else "pad_edge_mask"]
        elif key in INPUT_KEYS or key.startswith("edge_label"):
            mask = input_mask if key in INPUT_KEYS else padded[kind, "pad_label_mask"]
        if mask is not None:
            rows, value = (
                v.T if key == "edge_label_index" else v for v in (padded[kind, key], value)
            )
            assert torch.equal(rows[mask], value) and not rows[~mask].any(), key
        elif key == "batch_size":
            assert padded[kind, key] == value
        elif key == "edge_index":
            real = padded[kind, "pad_edge_mask"]
            for endpoint, node_type in enumerate(kind[::2] if kind else (None, None)):
                nodes, ends = padded[node_type, "pad_node_mask"], padded[kind, key][endpoint]
                assert torch.equal(ends[real], nodes.nonzero().flatten()[value[endpoint]])
                assert not nodes[ends[~real]].any()
        elif key.startswith("num_sampled"):
            hops = padded[kind, f"pad_{key[12:-1]}_mask"].split(padded[kind, key])
            for hop, size in zip(hops, value, strict=True):
                assert hop[:size].all() and not hop[size:].any()


def test_padding_on_a_ring(device):
    pad = {"num_sampled_nodes": [3, 4], "num_sampled_edges": [6]}
    batch = GPUNeighborLoader(ring(), [2], batch_size=2, pad=pad, device=device)([3])
    assert batch.n_id.tolist() == [3, 0, 0, 2, 4, 0, 0]
    assert batch.pad_node_mask.tolist() == [1, 0, 0, 1, 1, 0, 0]
    assert batch.edge_index.tolist() == [[3, 4, 5, 5, 6, 6], [0, 0, 1, 1, 2, 2]]
    assert batch.pad_edge_mask.tolist() == [1, 1, 0, 0, 0, 0]
    assert (batch.num_sampled_nodes, batch.num_sampled_edges) == ([3, 4], [6])
    assert (batch.batch_size, batch.pad_input_mask.tolist()) == (1, [1, 0])


@pytest.mark.filterwarnings("ignore:.*reverse")
@pytest.mark.parametrize("hetero", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_padded_batches_have_one_shape_and_the_same_contents(device, case, hetero):
    batches = list(load(case, hetero, device, pad=True))
    assert all(shapes(batch) == shapes(batches[0]) for batch in batches)
    for padded, plain in zip(batches, load(case, hetero, "cpu"), strict=True):
        assert_pads(padded, plain)
    assert_same_epochs(batches, load(case, hetero, "cpu", pad=True))


def test_a_batch_that_does_not_fit_gets_a_larger_shape(device):
    pad = {"num_sampled_nodes": [9, 4, 4], "num_sampled_edges": [4, 0]}
    padded, plain, seen = load("plain", False, device, pad=pad), load("plain", False, "cpu"), set()
    for _ in range(4):
        for batch, expected in zip(padded, plain, strict=True):
            assert_pads(batch, expected)
            seen.add(tuple(batch.num_sampled_nodes))
    assert 1 <= len(seen) <= 3 and (9, 4, 4) not in seen
    assert_pads(padded(range(20)), plain(range(20)))


def test_pad_takes_explicit_capacities_by_type(device):
    batch = next(iter(load("plain", True, device, pad=True)))
    pad = {key: batch.collect(key) for key in ("num_sampled_nodes", "num_sampled_edges")}
    assert_same_epochs(load("plain", True, device, pad=pad), load("plain", True, "cpu", pad=True))


def test_padding_with_many_hops_and_an_empty_type(device):
    """The batch has more padded hops than one kernel launch can write."""
    data = random_hetero()
    data["ghost"].x = torch.empty(0, 3)
    data["ghost", "haunts", "paper"].edge_index = torch.empty(2, 0).long()
    padded, plain = (
        GPUNeighborLoader(data, [1] * 12, "paper", seed=0, pad=pad, device=device)([0])
        for pad in (True, False)
    )
    assert_pads(padded, plain)
    assert padded["ghost"].x.shape == (0, 3)


def test_attributes_read_on_yield_are_padded_alike(device):
    data, options = random_graph(), {"batch_size": 30, "pad": True, "seed": 0, "device": device}
    expected = list(GPUNeighborLoader(data, [3, 2], **options))
    data.x = data.x.clone().requires_grad_()
    assert_same_epochs(GPUNeighborLoader(data, [3, 2], **options), expected)


@pytest.mark.parametrize("trim", [False, True])
@pytest.mark.parametrize("kind", [GraphSAGE, GCN, GAT])
def test_outputs_and_gradients_equal_the_unpadded(kind, trim):
    torch.manual_seed(0)
    model = kind(4, 8, num_layers=2, out_channels=3).double()

    def step(batch):
        counts = {
            "num_sampled_nodes_per_hop": batch.num_sampled_nodes,
            "num_sampled_edges_per_hop": batch.num_sampled_edges,
        }
        out = model(batch.x.double(), batch.edge_index, **(counts if trim else {}))[
            : batch.batch_size
        ]
        loss = torch.nn.functional.cross_entropy(out, batch.y[: batch.batch_size])
        return out, torch.autograd.grad(loss, list(model.parameters()))

    for padded, plain in zip(
        load("plain", False, "cpu", pad=True), load("plain", False, "cpu"), strict=True
    ):
        torch.testing.assert_close(step(padded), step(plain))


def test_heterogeneous_trimming_keeps_edges_in_range():
    batch = next(iter(load("plain", True, "cpu", pad=True)))
    counts = batch.num_sampled_nodes_dict, batch.num_sampled_edges_dict
    nodes, edges, _ = trim_to_layer(1, *counts, batch.n_id_dict, batch.edge_index_dict)
    assert edges[WRITES].numel()
    for (source, _, target), edge_index in edges.items():
        assert len(nodes[source]) < batch[source].num_nodes
        assert (edge_index[0] < len(nodes[source])).all()
        assert (edge_index[1] < batch[target].num_sampled_nodes[0]).all()


def test_padded_batches_need_one_compile_per_epoch():
    model, graphs = GraphSAGE(4, 8, num_layers=2, out_channels=3), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def loss(x, edge_index, nodes, edges, y, mask):
        out = model(x, edge_index, num_sampled_nodes_per_hop=nodes, num_sampled_edges_per_hop=edges)
        losses = torch.nn.functional.cross_entropy(
            out[: len(mask)], y[: len(mask)], reduction="none"
        )
        return (losses * mask).sum() / mask.sum()

    step = torch.compile(loss, backend=backend, dynamic=False, fullgraph=True)
    loader = GPUNeighborLoader(
        random_graph(900, 20_000),
        [5, 3],
        batch_size=64,
        shuffle=True,
        seed=0,
        pad=True,
        device="cpu",
    )
    for batch in loader:
        arguments = batch.x, batch.edge_index, batch.num_sampled_nodes, batch.num_sampled_edges
        value = step(*arguments, batch.y, batch.pad_input_mask)
    assert len(graphs) == 1 and batch.batch_size == 4
    expected = torch.nn.functional.cross_entropy(model(batch.x, batch.edge_index)[:4], batch.y[:4])
    torch.testing.assert_close(value, expected)
