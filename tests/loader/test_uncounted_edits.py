"""Edits that torch does not count: through NumPy, `.data`, an optimizer or an inference tensor."""

import pickle

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.nn import GraphConv

from gpusample import (
    GPUGraphSAINTLoader,
    GPULinkNeighborLoader,
    GPUNeighborLoader,
    GPUNeighborSampler,
    inference,
    prepare,
    random_walk,
)
from support.graphs import random_graph, star

pytestmark = pytest.mark.filterwarnings("ignore:.*is edited between batches")
LARGE = 20_000  # entries, of which a check for each batch reads only some


def through_numpy(tensor, index, value):
    tensor.numpy()[index] = value


def through_data(tensor, index, value):
    tensor.data[index] = value


def in_inference_mode(tensor, index, value):
    with torch.inference_mode():
        tensor[index] = value


@pytest.fixture(params=[through_numpy, through_data, in_inference_mode])
def edit(request):
    return request.param


@pytest.fixture
def large_star(edit):
    with torch.inference_mode(edit is in_inference_mode):
        x, t = torch.zeros(LARGE + 1, 4), torch.zeros(LARGE, dtype=torch.int64)
        return star(LARGE, x=x, t=t, w=torch.zeros(LARGE).index_fill_(0, torch.tensor(7), 1))


def test_a_new_loader_has_the_current_times(device, edit, large_star):
    def edges():
        loader = GPUNeighborLoader(large_star, [-1], [0], 5, time_attr="t", device=device)
        return loader, set(next(iter(loader)).e_id.tolist())

    _alive, before = edges()
    edit(large_star.t, 41, 99)
    assert before - edges()[1] == {41}


def test_a_new_sampler_has_the_current_weights_edges_and_features(device, edit, large_star):
    def sampler():
        return GPUNeighborSampler(large_star, [1], weight_attr="w", device=device)

    alive = [sampler()]
    assert alive[-1].sample([0]).n_id.tolist() == [0, 8]
    edit(large_star.w, 7, 0)
    edit(large_star.w, 41, 1)
    alive.append(sampler())
    assert alive[-1].sample([0]).n_id.tolist() == [0, 42]
    edit(large_star.edge_index, (0, 41), 77)
    alive.append(sampler())
    assert alive[-1].sample([0]).n_id.tolist() == [0, 77]
    edit(large_star.x, (77, 1), 3)
    assert sampler().sample([0]).x.tolist() == [[0, 0, 0, 0], [0, 3, 0, 0]]


def test_each_walk_follows_the_current_edges(device, edit, large_star):
    assert random_walk(large_star, [42], 1, device=device).tolist() == [[42, 0]]
    edit(large_star.edge_index, (1, 41), 5)
    assert random_walk(large_star, [42], 1, device=device).tolist() == [[42, 5]]


def test_inference_has_the_current_features(device, edit, large_star):
    _alive = GPUNeighborLoader(large_star, [1], device=device)
    edit(large_star.x, (77, 1), 3)
    layer = GraphConv(4, 1, bias=False).to(device)
    expected = 3 * layer.lin_rel.weight[0, 1].item()
    assert inference([layer], large_star)[0].item() == pytest.approx(expected)


def test_a_new_link_loader_has_the_current_labels_and_negatives(device):
    data = star(LARGE)
    labels, weights = torch.ones(LARGE), torch.zeros(LARGE + 1).index_fill_(0, torch.tensor(3), 1)
    negatives = {"mode": "binary", "src_weight": weights, "dst_weight": weights}

    def link_41():
        options = {"edge_label": labels, "neg_sampling": negatives, "device": device}
        batch = (loader := GPULinkNeighborLoader(data, [0], **options))([41])
        return loader, (batch.edge_label.tolist(), batch.n_id[batch.edge_label_index].tolist())

    _alive, before = link_41()
    assert before == ([1, 0], [[42, 3], [0, 3]])
    labels.numpy()[41], weights.numpy()[[3, 41]] = 2, [0, 1]
    assert link_41()[1] == ([2, 0], [[42, 41], [0, 41]])


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kind", ["nodes", "links", "walks"])
def test_batches_follow_an_embedding_under_an_optimizer(device, fused, kind):
    data, embedding = random_graph(3000, 9000), torch.nn.Embedding(3000, 8)
    optimizer = torch.optim.Adam(embedding.parameters(), lr=0.1, fused=fused)
    data.x = embedding.weight.data
    options = {"batch_size": 4, "device": device}
    loader = {
        "nodes": lambda: GPUNeighborLoader(data, [2], range(12), **options),
        "links": lambda: GPULinkNeighborLoader(data, [2], data.edge_index[:, :12], **options),
        "walks": lambda: GPUGraphSAINTLoader(data, walk_length=2, num_steps=3, **options),
    }[kind]()
    for batch in (batch for _ in range(2) for batch in loader):
        assert torch.equal(batch.x.cpu(), embedding.weight[batch.n_id.cpu()])
        optimizer.zero_grad()
        embedding.weight.square().sum().backward()
        optimizer.step()


def test_batches_follow_a_numpy_attribute(device):
    data = random_graph()
    data.x = np.zeros((60, 2), np.float32)
    loader = GPUNeighborLoader(data, [2], range(12), batch_size=4, device=device)
    for number, batch in enumerate(batch for _ in range(2) for batch in loader):
        assert batch.x.unique().tolist() == [number]
        data.x += 1


def test_a_sampler_follows_the_attributes_as_a_loader_does(device):
    data = star(2, x=torch.zeros(3, 1))
    sampler = GPUNeighborSampler(data, [-1], device=device)
    assert sampler.sample([0]).x.sum() == 0
    data.x = torch.ones(3, 1)
    assert sampler.sample([0]).x.sum() == 3
    for total in (6, 9, 12):
        data.x.numpy()[:] += 1
        assert sampler.sample([0]).x.sum() == total
    data.y = torch.arange(3)
    del data.x
    assert "x" not in (batch := sampler.sample([0])) and batch.y.tolist() == [0, 1, 2]


def test_a_pickled_prepared_graph_keeps_an_edit(tmp_path):
    edges = torch.tensor([[0], [1]])
    graph = prepare(Data(x=torch.zeros(LARGE, 4), edge_index=edges), tmp_path / "graph")
    assert len(pickle.dumps(graph)) < graph.x.nbytes / 10
    graph.x.numpy()[77, 1] = 3
    assert pickle.loads(pickle.dumps(graph)).x.nonzero().tolist() == [[77, 1]]


def test_refreshing_some_nodes_keeps_no_stale_edge_attribute(device):
    data = star(2, x=torch.zeros(3, 1), edge_attr=torch.zeros(2, 1))
    loader = GPUNeighborLoader(data, [-1], [0], device=device)
    data.edge_attr.numpy()[:] = 1
    loader.refresh(nodes=[0])
    assert next(iter(loader)).edge_attr.sum() == 2
