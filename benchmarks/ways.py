"""The ways to get a model's scores for a batch's seeds."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.utils import trim_to_layer

from benchmarks.hops import with_sizes
from benchmarks.workload import Workload
from gpusample import trim

Forward = Callable[[Any], Tensor]
Way = Callable[[Any, Workload], Forward]


def on_all_nodes(model: nn.Module, graph: Any, workload: Workload) -> Tensor:
    if workload.seed_type is None:
        return model(graph.x, graph.edge_index)
    return model(graph.x_dict, graph.edge_index_dict)[workload.seed_type]


def plain(model: nn.Module, workload: Workload) -> Forward:
    """The usual loop."""
    seeds = workload.seed_store
    return lambda batch: on_all_nodes(model, batch, workload)[: seeds(batch).batch_size]


def trimmed(model: nn.Module, workload: Workload) -> Forward:
    fast = trim(model)
    return (lambda batch: fast(batch)[workload.seed_type]) if workload.seed_type else fast


def to_layer(model: Any, workload: Workload) -> Forward:
    """PyG's `trim_to_layer`."""

    def untyped(batch: Any) -> Tensor:
        with_sizes(batch, len(workload.fanouts))
        nodes, edges = batch.num_sampled_nodes, batch.num_sampled_edges
        hops = {"num_sampled_nodes_per_hop": nodes, "num_sampled_edges_per_hop": edges}
        return model(batch.x, batch.edge_index, **hops)[: batch.batch_size]

    def typed(batch: Any) -> Tensor:
        """It has to be written into a model, so this is `to_hetero`'s GraphSAGE as a loop."""
        x, edges = batch.x_dict, batch.edge_index_dict
        sizes = batch.num_sampled_nodes_dict, batch.num_sampled_edges_dict
        for depth, convs in enumerate(model.convs):
            if depth:
                x = {key: functional.dropout(h.relu(), 0.5, model.training) for key, h in x.items()}
            x, edges, _ = trim_to_layer(depth, *sizes, x, edges)
            sums: dict[str, Tensor] = {}
            for (source, name, target), edge_index in edges.items():
                out = convs[f"{source}__{name}__{target}"]((x[source], x[target]), edge_index)
                sums[target] = sums[target] + out if target in sums else out
            x = sums
        return x[workload.seed_type][: workload.seed_store(batch).batch_size]

    return typed if workload.seed_type else untyped


def by_hand(model: Any, workload: Workload) -> Forward:
    """What `trim` does for GraphSAGE, written out."""
    features = workload.data.x.to(next(model.parameters()).device)

    def forward(batch: Any) -> Tensor:
        x = features
        for depth, conv in enumerate(model.convs):
            hops = model.num_layers - depth
            rows, count = sum(batch.num_sampled_nodes[:hops]), sum(batch.num_sampled_edges[:hops])
            sources, targets = batch.edge_index[:, :count]
            offsets = torch.searchsorted(targets, torch.arange(rows, device=x.device))
            own = x[:rows] if depth else x.index_select(0, batch.n_id[:rows])
            x = functional.embedding_bag(sources if depth else batch.n_id[sources], x, offsets)
            x = conv.lin_l(x) + conv.lin_r(own)
            if hops > 1:
                x = model.dropout(x.relu())
        return x

    return forward
