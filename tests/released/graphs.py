"""The graphs behind the records, which must therefore never change.

They come from Python's integers alone, and every float is a small multiple of 1/8, so no version
of torch or NumPy builds them differently.
"""

import math

import torch
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData
from torch_geometric.testing import MyFeatureStore, MyGraphStore

CITES = "paper", "cites", "paper"
WRITES = "author", "writes", "paper"
WRITTEN = "paper", "rev_writes", "author"
HOSTS = "venue", "hosts", "paper"
HOSTED = "paper", "in", "venue"
NODES, PAPERS, AUTHORS, VENUES = 120, 70, 45, 4


def integers(salt, below, *shape):
    def mixed(number):
        for _ in range(3):
            number = (number * 6364136223846793005 + salt * 2 + 1) % 2**64
            number ^= number >> 29
        return number % below

    return torch.tensor([mixed(number) for number in range(math.prod(shape))]).view(shape)


def floats(salt, *shape):
    """A ninth of them are zero."""
    return integers(salt, 9, *shape).float() / 8


def edges(salt, sources, targets, count):
    """Unsorted, with loops and parallel edges. Nodes 0 and 1 are hubs; the last three get none."""
    index = torch.stack([integers(salt, sources, count), integers(salt + 1, targets - 3, count)])
    index[1, ::4] = 0
    index[1, 1::8] = 1
    return index


def _describe_edges(store, salt):
    count = store.edge_index.size(1)
    store.edge_attr = floats(salt, count, 2)
    store.edge_weight = floats(salt + 1, count)
    store.edge_time = integers(salt + 2, 30, count)


def plain(nodes=NODES, count=700):
    data = Data(edge_index=edges(1, nodes, nodes, count), x=floats(3, nodes, 3), title="plain")
    data.y, data.time = integers(4, 5, nodes), integers(5, 30, nodes)
    _describe_edges(data, 6)
    return data


def typed(papers=PAPERS, authors=AUTHORS, count=400):
    """Venues have neither features nor times."""
    data = HeteroData()
    data.year = 2024
    for salt, name, nodes in ((10, "paper", papers), (12, "author", authors)):
        data[name].x, data[name].time = floats(salt, nodes, 2), integers(salt + 1, 30, nodes)
    data["paper"].y = integers(14, 5, papers)
    data["venue"].num_nodes = VENUES
    data[CITES].edge_index = edges(15, papers, papers, count)
    data[WRITES].edge_index = edges(17, authors, papers, count // 2)
    data[WRITTEN].edge_index = data[WRITES].edge_index.flip(0)
    data[HOSTS].edge_index = torch.stack([integers(19, VENUES, papers), torch.arange(papers)])
    data[HOSTED].edge_index = data[HOSTS].edge_index.flip(0)
    for salt, kind in ((20, CITES), (23, WRITES), (26, WRITTEN)):
        _describe_edges(data[kind], salt)
    return data


def without_edge_attributes(data):
    for store in data.edge_stores:
        for key in ("edge_attr", "edge_weight", "edge_time"):
            if key in store:
                del store[key]
    return data


def int32(data):
    for store in data.edge_stores:
        store.edge_index = store.edge_index.int()
    return data


def edge_index_class():
    data = plain()
    data.edge_index = EdgeIndex(data.edge_index, sparse_size=(NODES, NODES))
    return data


def adjacency(layout, key="adj_t"):
    data = plain()
    dense = torch.zeros(NODES, NODES)
    dense.index_put_(tuple(data.edge_index.flip(0)), data.edge_weight + 1, accumulate=True)
    return Data(x=data.x, **{key: dense.to_sparse(layout=layout)})


def dense_attributes():
    data = plain()
    for dtype in ("bool", "uint8", "int16", "int32", "float16", "bfloat16", "float64"):
        data[f"as_{dtype}"] = integers(30, 7, NODES, 3).to(getattr(torch, dtype))
    data.wide, data.cube = floats(31, NODES, 37), floats(32, NODES, 2, 3)
    data.transposed, data.strided = floats(33, 5, NODES).t(), floats(34, NODES, 6)[:, ::2]
    data.empty, data.array = torch.empty(NODES, 0), floats(35, NODES, 2).numpy()
    data.whole_graph = floats(36, 7)
    return data


def moved_axes():
    """PyG slices an attribute with "index" in its name along its last axis."""
    data = plain()
    data.corner_index = integers(37, 50, 3, NODES)
    data.edge_pair_index = integers(38, 50, 2, data.num_edges)
    return data


def lists():
    data = plain()
    data.words = [f"node {number}" for number in range(NODES)]
    data.edge_notes = [[number, number % 3] for number in range(data.num_edges)]
    return data


def sparse_attribute(layout):
    data = plain()
    data.bag = (integers(39, 4, NODES, 6) // 2 * floats(40, NODES, 6)).to_sparse(layout=layout)
    return data


def store_pair(data):
    features, graph = MyFeatureStore(), MyGraphStore()
    hetero = isinstance(data, HeteroData)
    for name in ("paper", "author") if hetero else [None]:
        x = data[name].x if hetero else data.x
        features.put_tensor(x, group_name=name, attr_name="x", index=None)
    for kind in (CITES, WRITES, WRITTEN) if hetero else [None]:
        store = data[kind] if hetero else data
        graph.put_edge_index(tuple(store.edge_index), kind, layout="coo", size=store.size())
    return features, graph
