"""Changes to the graphs of `graphs.py`."""

import torch
from torch_geometric.data import HeteroData


def unseen(tensor):
    """Return a view of a tensor's memory through which torch does not count edits."""
    return tensor.data


def numbers_in(batch):
    """Return the set of a batch's count of edges and all values of its attributes."""
    batch = batch.cpu()
    values = torch.cat([batch.x.view(-1), batch.y, batch.edge_attr.view(-1)])
    return {batch.num_edges, *values.tolist()}


def grow(data, nodes, edges):
    """Appends so many nodes and edges of each type, with copies of some others' attributes."""
    generator, typed = torch.Generator().manual_seed(nodes + edges), isinstance(data, HeteroData)

    def lengthen(store, keys, count, more):
        picks = torch.randint(count, (more,), generator=generator)
        for key in [key for key in keys if key in store and more]:
            store[key] = torch.cat([store[key], store[key][picks]])

    for store in data.node_stores:
        lengthen(store, ("x", "y", "time"), count := store.num_nodes, nodes)
        if "num_nodes" in store:
            store.num_nodes = count + nodes
    for store in data.edge_stores if edges else ():
        sizes = [data[name].num_nodes for name in store._key[::2]] if typed else data.size()
        lengthen(store, ("w", "stamp", "edge_attr"), store.num_edges, edges)
        new = torch.stack([torch.randint(size, (edges,), generator=generator) for size in sizes])
        store.edge_index = torch.cat([store.edge_index, new], 1)
