"""The network that `train` and `demo` fit: GraphSAGE, with a layer's weights for each edge type."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import SAGEConv

from gpusample.pyg.graph import ends_of

_WIDTH, _EMBEDDING_WIDTH, _DROPOUT = 128, 64, 0.5


class _Encoder(nn.Module):
    """One node type's input: its scaled features, and an embedding for each of its nodes."""

    mean: Tensor
    scale: Tensor

    def __init__(
        self, features: int, embeddings: int, scaling: str, categories: int = 0, soft: bool = False
    ) -> None:
        super().__init__()
        self.features, self.scaling, self.soft = features, scaling, soft
        self.numbers = features - categories
        self.width = features + (_EMBEDDING_WIDTH if embeddings else 0)
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("scale", torch.ones(features))
        self.embedding = nn.Embedding(embeddings, _EMBEDDING_WIDTH) if embeddings else None
        if self.embedding is not None:
            nn.init.normal_(self.embedding.weight, std=0.01)

    def forward(self, nodes: Any) -> Tensor:
        parts = [] if self.embedding is None else [self.embedding(_n_id(nodes, self.mean))]
        if self.features:
            x = self.scaled(nodes)
            if self.scaling == "rows":
                x = functional.dropout(functional.normalize(x), _DROPOUT, self.training)
            parts.append(x)
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]

    def scaled(self, nodes: Any) -> Tensor:
        """Return the features, with zeros for the categories if the nodes have only the numbers."""
        x = nodes.x.float() if "x" in nodes else _n_id(nodes, self.mean)[:, None][:, :0].float()
        if x.size(1) == self.numbers < self.features:
            x = torch.cat([x, x.new_zeros(x.size(0), self.features - self.numbers)], dim=1)
        if self.soft:
            return ((x - self.mean) / self.scale).asinh()
        return (x - self.mean) / self.scale if self.scaling == "columns" else x


class Classifier(nn.Module):
    """GraphSAGE that scores the classes of one node type. A homogeneous graph's types are None.

    It starts in eval mode.

    Args:
        inputs: For each node type, its numbers of `features` and `embeddings`, and its `scaling`:
            "columns", "rows" or "none". The last `categories` features may be absent from a graph.
            With `soft`, columns are scaled in any case, and their outliers are drawn in.
        edge_types: The edge types to pass messages along, or `[None]` for a homogeneous graph.
        target: The node type to classify.
        layers: The number of layers.
        classes: The number of classes.
        remembered: The number of nodes for which it holds what the rest of `train`'s model adds
            to their scores. A node gets that if it has the number and features that it had then.
    """

    share: Tensor
    additions: Tensor
    marks: Tensor

    def __init__(
        self,
        inputs: dict[Any, dict[str, Any]],
        edge_types: list[Any],
        target: str | None,
        layers: int,
        classes: int,
        remembered: int = 0,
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
            pairs = (tuple(widths[end] for end in ends_of(edge_type)) for edge_type in edge_types)
            convs = (SAGEConv(pair, out, root_weight=False, bias=False) for pair in pairs)
            self.convs.append(nn.ModuleList(convs))
            widths = dict.fromkeys(inputs, out)
        self.remembered = remembered
        if remembered:
            self.register_buffer("share", torch.ones(()))
            self.register_buffer("additions", torch.zeros(remembered, classes))
            self.register_buffer("marks", torch.zeros(remembered, 1))
        self.eval()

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
                if edge_type is None or edge_type in batch.edge_types:
                    source, target = ends_of(edge_type)
                    edge_index = _storage(batch, edge_type).edge_index
                    out[target] = out[target] + conv((h[source], h[target]), edge_index)
            h = out
        return self._with_additions(h[self.target], batch) if self.remembered else h[self.target]

    def marks_of(self, batch: Any) -> Tensor:
        """Return a number for each node of the target type, which tells its features apart."""
        nodes: Any = _storage(batch, self.target)
        encoder: Any = self.encoders[self.node_types.index(self.target)]
        if not encoder.numbers:
            return _n_id(nodes, encoder.mean)[:, None] * 0.0
        key = torch.arange(encoder.features, device=encoder.mean.device)
        return (encoder.scaled(nodes) * (key.cos() * (key < encoder.numbers))).sum(1, keepdim=True)

    def _with_additions(self, scores: Tensor, batch: Any) -> Tensor:
        n_id = _n_id(_storage(batch, self.target), self.marks).clamp(max=self.remembered - 1)
        is_same = (self.marks_of(batch) - functional.embedding(n_id, self.marks)).abs() < 1e-3
        whole = self.share * scores + functional.embedding(n_id, self.additions)
        return torch.where(is_same, whole, scores)


def _storage(batch: Any, type_name: Any) -> Any:
    return batch if type_name is None else batch[type_name]


def _n_id(nodes: Any, like: Tensor) -> Tensor:
    """Return the nodes' numbers in the graph. A whole graph has no `n_id`."""
    return nodes.n_id if "n_id" in nodes else torch.arange(nodes.num_nodes, device=like.device)
