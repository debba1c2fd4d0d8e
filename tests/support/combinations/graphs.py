"""Small odd graphs, and the forms in which a user may hold one."""

import copy

import torch
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData
from torch_geometric.testing import MyFeatureStore, MyGraphStore

NODE_KEYS = ("x", "y", "node_time")
EDGE_KEYS = ("edge_attr", "edge_weight", "edge_time")
_TYPES = ("a", "b", "c", "to", "x", "rev_to")
_RELATIONS = ("to", "to", "rates", "a", "b", "rev_to")
_EPOCHS = (0, 0, -5, 2**40, -(2**62))  # where times start


def storages(data):
    """Return the node and the edge storages. Names may collide, so none is looked up."""
    if isinstance(data, HeteroData):
        return dict(data.node_items()), dict(data.edge_items())
    return {None: data}, {None: data}


def ends(kind):
    return kind[::2] if kind else (None, None)


def numbers(random, count, below):
    return torch.tensor([random.randrange(below) for _ in range(count)], dtype=torch.int64)


def odd_graph(random, hetero, simple):
    """A graph, and where its times start. A `simple` one has a matrix's edges, in their order."""
    data, generator = HeteroData() if hetero else Data(), torch.Generator()
    generator.manual_seed(random.getrandbits(32))
    names = random.sample(_TYPES, random.randint(1, 3)) if hetero else [None]
    sizes = {name: random.choice([0, 1, 2, 5, 9, 9, 20, 20]) for name in names}
    sizes[names[0]] = sizes[names[0]] or 7
    start = random.choice(_EPOCHS)

    def fill(storage, values):
        """The first type has everything, so that any option finds its attribute."""
        for key, value in values.items():
            if not filled[key] or random.random() < 0.8:
                storage[key], filled[key] = value, True

    filled = dict.fromkeys(NODE_KEYS + EDGE_KEYS, False)
    for name, count in sizes.items():
        storage = data.get_node_store(name) if hetero else data
        dtype = random.choice([torch.float32, torch.float16, torch.float64])
        x = torch.randn(count, random.choice([1, 3, 5]), generator=generator).to(dtype)
        times = numbers(random, count, 8) + start
        fill(storage, {"x": x, "y": numbers(random, count, 3), "node_time": times})
        if "x" not in storage or random.random() < 0.2:
            storage.num_nodes = count

    made = {}
    for kind in _edge_types(random, names) if hetero else [None]:
        sources, targets = (sizes[end] for end in ends(kind))
        twin = made.get((kind[2], kind[1].removeprefix("rev_"), kind[0])) if kind else None
        pairs = _edges(random, sources, targets)
        if twin is not None and random.random() < 0.7:
            pairs = twin.flip(0)
        if simple:
            pairs = pairs.flip(0).unique(dim=1).flip(0) if pairs.numel() else pairs
        storage, count = data.get_edge_store(*kind) if hetero else data, pairs.size(1)
        storage.edge_index = made[kind] = pairs
        weights = torch.rand(count, generator=generator).sub(random.choice([-0.1, 0.3])).relu()
        values = {
            "edge_attr": torch.randn(count, 2, generator=generator),
            "edge_weight": weights.to(random.choice([torch.float32, torch.float64])),
            "edge_time": numbers(random, count, 8) + start,
        }
        fill(storage, values)
    return data, start


def _edge_types(random, names):
    kinds = []
    for _ in range(random.choice([0, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4])):
        kind = random.choice(names), random.choice(_RELATIONS), random.choice(names)
        if kinds and random.random() < 0.5:  # one more between the same two types
            source, target = random.choice(kinds)[:: random.choice([2, -2])]
            kind = source, kind[1], target
        kinds += [kind, (kind[2], f"rev_{kind[1]}", kind[0])][: random.randint(1, 2)]
    random.shuffle(kinds)
    return list(dict.fromkeys(kinds))[:5]


def _edges(random, sources, targets):
    """There may be as many as nodes, and a hub among their targets."""
    count = random.choice([0, 1, targets, 15, 15, 40, 40, 100]) if sources and targets else 0
    skew = random.choice([1, 2, 12])
    skewed = [int(random.random() ** skew * targets) for _ in range(count)]
    return torch.stack([numbers(random, count, sources), torch.tensor(skewed, dtype=torch.int64)])


def _edited(data, keys, edit):
    data = copy.copy(data)
    for storage in data.stores:
        for key in set(keys) & set(storage.keys()):
            storage[key] = edit(storage[key])
    return data


def _as_stores(data):
    """Rows are put in reverse, so only their ids say which is which."""
    features, graph = MyFeatureStore(), MyGraphStore()
    nodes, edges = storages(data)
    for owners, keys in ((nodes, NODE_KEYS), (edges, EDGE_KEYS)):
        for owner, storage in owners.items():
            for key in (key for key in keys if key in storage):
                ids = torch.arange(len(storage[key])).flip(0)
                features.put_tensor(storage[key][ids], group_name=owner, attr_name=key, index=ids)
    for kind, storage in edges.items():
        size = tuple(nodes[end].num_nodes for end in ends(kind))
        graph.put_edge_index(tuple(storage.edge_index), edge_type=kind, layout="coo", size=size)
    return features, graph


def _as_matrices(data):
    data = copy.copy(data)
    nodes, edges = storages(data)
    for kind, storage in edges.items():
        size = [nodes[end].num_nodes for end in reversed(ends(kind))]
        pairs = storage.pop("edge_index").flip(0)
        storage.adj_t = torch.sparse_coo_tensor(pairs, torch.ones(pairs.size(1)), size).coalesce()
    return data


FORMS = {
    "plain": lambda data: data,
    "int32": lambda data: _edited(data, ["edge_index"], torch.Tensor.int),
    "strided": lambda data: _edited(
        data, ["edge_index", "x", "edge_attr"], lambda value: value.T.contiguous().T
    ),
    "EdgeIndex": lambda data: _edited(data, ["edge_index"], EdgeIndex),
    "NumPy": lambda data: _edited(data, NODE_KEYS + EDGE_KEYS, lambda v: v.clone().numpy()),
    "gradients": lambda data: _edited(data, ["x", "edge_attr"], torch.nn.Parameter),
    "stores": _as_stores,
    "adj_t": _as_matrices,
}
