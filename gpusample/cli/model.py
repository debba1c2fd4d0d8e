"""The model that `train` and `demo` fit: GraphSAGE, with a layer's weights for each edge type."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import SAGEConv

_WIDTH, _EMBEDDING_WIDTH, _DROPOUT = 128, 64, 0.5


class _Encoder(nn.Module):
    """One node type's input: its scaled features, and an embedding for each of its nodes."""

    mean: Tensor
    scale: Tensor

    def __init__(self, features: int, embeddings: int, scaling: str) -> None:
        super().__init__()
        self.features, self.scaling = features, scaling
        self.width = features + (_EMBEDDING_WIDTH if embeddings else 0)
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("scale", torch.ones(features))
        self.embedding = nn.Embedding(embeddings, _EMBEDDING_WIDTH) if embeddings else None
        if self.embedding is not None:
            nn.init.normal_(self.embedding.weight, std=0.01)

    def forward(self, nodes: Any) -> Tensor:
        parts = [] if self.embedding is None else [self.embedding(nodes.n_id)]
        if self.features:
            x = nodes.x.float()
            if self.scaling == "columns":
                x = (x - self.mean) / self.scale
            elif self.scaling == "rows":
                x = functional.dropout(functional.normalize(x), _DROPOUT, self.training)
            parts.append(x)
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


class Classifier(nn.Module):
    """GraphSAGE that scores the classes of one node type. A homogeneous graph's types are None.

    Args:
        inputs: For each node type, its numbers of `features` and `embeddings`, and its `scaling`:
            "columns", "rows" or "none".
        edge_types: The edge types to pass messages along, or `[None]` for a homogeneous graph.
        target: The node type to classify.
        layers: The number of layers.
        classes: The number of classes.
    """

    def __init__(
        self,
        inputs: dict[Any, dict[str, Any]],
        edge_types: list[Any],
        target: str | None,
        layers: int,
        classes: int,
    ) -> None:
        super().__init__()
        self.node_types, self.edge_types, self.target = list(inputs), edge_types, target
        self.encoders = nn.ModuleList(_Encoder(**spec) for spec in inputs.values())
        self.roots, self.convs = nn.ModuleList(), nn.ModuleList()
        widths: dict[Any, Any] = {
            t: spec.width for t, spec in zip(inputs, self.encoders, strict=True)
        }
        for out in [_WIDTH] * (layers - 1) + [classes]:
            self.roots.append(nn.ModuleList(nn.Linear(widths[t], out) for t in inputs))
            pairs = (
                tuple(widths[end] for end in _endpoint_types(edge_type)) for edge_type in edge_types
            )
            convs = (SAGEConv(pair, out, root_weight=False, bias=False) for pair in pairs)
            self.convs.append(nn.ModuleList(convs))
            widths = dict.fromkeys(inputs, out)

    def forward(self, batch: Any) -> Tensor:
        """Return the class scores of the target type's nodes, for a batch or a whole graph."""
        types: list[Any] = self.node_types
        h = {t: encode(_storage(batch, t)) for t, encode in zip(types, self.encoders, strict=True)}
        layers: list[Any] = list(zip(self.roots, self.convs, strict=True))
        for depth, (roots, convs) in enumerate(layers):
            if depth:
                h = {t: functional.dropout(h[t].relu(), _DROPOUT, self.training) for t in types}
            out = {t: root(h[t]) for t, root in zip(types, roots, strict=True)}
            for edge_type, conv in zip(self.edge_types, convs, strict=True):
                (source, target), edge_index = (
                    _endpoint_types(edge_type),
                    _storage(batch, edge_type).edge_index,
                )
                out[target] = out[target] + conv((h[source], h[target]), edge_index)
            h = out
        return h[self.target]


def _storage(batch: Any, type_name: Any) -> Any:
    return batch if type_name is None else batch[type_name]


def _endpoint_types(edge_type: Any) -> tuple[Any, Any]:
    return (None, None) if edge_type is None else (edge_type[0], edge_type[2])
