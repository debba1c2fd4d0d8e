"""Small seeded graphs. Attributes: x, y and time per node; w, stamp and edge_attr per edge."""

import torch
from torch_geometric.data import Data, HeteroData

WRITES, CITES = ("author", "writes", "paper"), ("paper", "cites", "paper")
WRITTEN, HOSTS = ("paper", "rev_writes", "author"), ("venue", "hosts", "paper")


def ring():
    """Six nodes. Edge 2i runs from i - 1 to i, and edge 2i + 1 from i + 1 to i."""
    sources = [5, 1, 0, 2, 1, 3, 2, 4, 3, 5, 4, 0]
    targets = [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5]
    return Data(x=torch.arange(6.0)[:, None] * 10, edge_index=torch.tensor([sources, targets]))


def star(degree, **attributes):
    """Edge i runs from node i + 1 to node 0."""
    sources = torch.arange(1, degree + 1)
    edge_index = torch.stack([sources, torch.zeros_like(sources)])
    return Data(edge_index=edge_index, num_nodes=degree + 1, **attributes)


def _fill_nodes(store, count, generator):
    store.x = torch.randn(count, 4, generator=generator)
    store.y = torch.randint(3, (count,), generator=generator)
    store.time = torch.randint(20, (count,), generator=generator)


def _fill_edges(store, sources, targets, count, generator):
    """Targets are skewed, so some rows are long and some empty. A fifth of the weights are 0."""
    skewed = (torch.rand(count, generator=generator) ** 2.5 * targets * 0.9).long()
    store.edge_index = torch.stack([torch.randint(sources, (count,), generator=generator), skewed])
    store.w = torch.rand(count, generator=generator).sub(0.2).clamp(min=0)
    store.stamp = torch.randint(20, (count,), generator=generator)
    store.edge_attr = torch.randn(count, 2, generator=generator)


def random_graph(nodes=60, edges=500, seed=0):
    generator, data = torch.Generator().manual_seed(seed), Data()
    _fill_nodes(data, nodes, generator)
    _fill_edges(data, nodes, nodes, edges, generator)
    return data


def random_hetero(seed=0):
    """Venues have no features or times, and no edge type points at them."""
    generator, data = torch.Generator().manual_seed(seed), HeteroData()
    sizes = {"paper": 40, "author": 25, "venue": 5}
    _fill_nodes(data["paper"], 40, generator)
    _fill_nodes(data["author"], 25, generator)
    data["venue"].num_nodes = 5
    for kind, count in ((CITES, 200), (WRITES, 120), (WRITTEN, 130), (HOSTS, 30)):
        _fill_edges(data[kind], sizes[kind[0]], sizes[kind[2]], count, generator)
    del data[HOSTS].w, data[HOSTS].stamp
    return data
