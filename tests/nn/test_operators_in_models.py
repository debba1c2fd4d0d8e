"""What a GPU asks of the operators inside a model: its own autocast, and no graph left behind."""

import gc

import pytest
import torch
from torch.autograd.graph import get_gradient_edge
from torch_geometric import nn as gnn

from gpusample import inference, trim
from support.graphs import random_graph
from support.trimming import WIDTH, one_batch, plain_call

LAYERS = {
    "sage": lambda: gnn.SAGEConv(WIDTH, WIDTH),
    "gcn": lambda: gnn.GCNConv(WIDTH, WIDTH),
    "gat": lambda: gnn.GATConv(WIDTH, WIDTH // 2, heads=2),
    "transformer": lambda: gnn.TransformerConv(WIDTH, WIDTH // 2, heads=2),
}
each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


class TwoLayers(torch.nn.Module):
    def __init__(self, make):
        super().__init__()
        self.linear, self.first, self.second = torch.nn.Linear(WIDTH, WIDTH), make(), make()

    def forward(self, x, edge_index):
        return self.second(self.first(self.linear(x), edge_index).tanh(), edge_index)


@each_layer
def test_a_gpu_s_autocast_gives_the_plain_model_s_dtype_and_values(cuda, make):
    """Unlike the CPU's, it returns sums and exponentials in float32."""
    data, model = random_graph(100, 400), TwoLayers(make).to(cuda)
    batch = one_batch(data, (3, 3), range(6), device=cuda)
    with torch.autocast("cuda", torch.float16):
        outputs = trim(model)(batch), plain_call(model, batch)
        whole = inference(model, data), model(data.x.to(cuda), data.edge_index.to(cuda))
    gradients = [torch.autograd.grad(out.float().sum(), [*model.parameters()]) for out in outputs]
    for found, expected in (outputs, whole, *zip(*gradients, strict=True)):
        torch.testing.assert_close(found.cpu(), expected.cpu(), rtol=0.02, atol=0.02)


@each_layer
def test_a_step_lets_go_of_its_graph_without_the_garbage_collector(make):
    """A parameter's node that outlives its step keeps its stream, which breaks a later capture."""
    model, batch = TwoLayers(make), one_batch(random_graph(400, 1600), defer="x", pad=True)
    fast = trim(model)
    fast(batch).sum().backward()  # which compiles
    gc.collect()
    gc.disable()
    try:
        loss = fast(batch).sum()
        loss.backward()
        for weight in model.parameters():
            get_gradient_edge(weight).node.metadata["is_old"] = True
        assert get_gradient_edge(weight).node.metadata
        del loss
        assert not any(get_gradient_edge(weight).node.metadata for weight in model.parameters())
    finally:
        gc.enable()
