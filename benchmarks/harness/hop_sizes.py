"""The sizes of a batch's hops, for PyG's batches from torch-sparse, which does not report them."""

from typing import Any

from torch_geometric.data import HeteroData


def with_sizes(batch: Any, hops: int) -> Any:
    """Set `num_sampled_nodes` and `num_sampled_edges` on a batch that lacks them, and return it.

    Nodes are numbered as they are found. So the first hops' edges are those into the nodes that
    were known before the last of them, and the highest source tells how many are known after it.
    """
    hetero = isinstance(batch, HeteroData)
    nodes = dict(batch.node_items()) if hetero else {None: batch}
    edges = dict(batch.edge_items()) if hetero else {(None, None, None): batch}
    if any("num_sampled_nodes" in store for store in nodes.values()):
        return batch

    known = {kind: getattr(store, "batch_size", 0) for kind, store in nodes.items()}
    for (source, _, target), store in edges.items():
        if "edge_label_index" in store:
            for kind, ends in zip((source, target), store.edge_label_index, strict=True):
                known[kind] = max(known[kind], int(ends.max()) + 1)
    for kind, store in nodes.items():
        store.num_sampled_nodes = [known[kind]]
    for store in edges.values():
        store.num_sampled_edges = []

    for _ in range(hops):
        before = dict(known)
        for (source, _, target), store in edges.items():
            rows, columns = store.edge_index
            if len(found := rows[columns < before[target]]):
                known[source] = max(known[source], int(found.max()) + 1)
            store.num_sampled_edges.append(len(found) - sum(store.num_sampled_edges))
        for kind, store in nodes.items():
            store.num_sampled_nodes.append(known[kind] - before[kind])
    return batch
