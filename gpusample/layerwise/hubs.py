"""The output of a node with more in-edges than a batch may hold.

The layer runs on one piece of the edges after another, with an aggregation that remembers the
earlier pieces. Its output for the last piece is then that for all of them.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import GATConv, GATv2Conv, TransformerConv, aggr

from gpusample.layerwise.blocks import CPU, Block, Neighborhoods
from gpusample.layerwise.layers import GraphLayer, twin

_REDUCTIONS = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MinAggregation: "min",
    aggr.MaxAggregation: "max",
    aggr.VarAggregation: "var",
    aggr.StdAggregation: "std",
}
_MERGES: dict[str, Any] = {
    "sum": torch.add,
    "square": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
}
_LEAST_VARIANCE = 1e-5  # below it, StdAggregation gives 0


def hub_output(layer: GraphLayer, graph: Neighborhoods, hub: int, step: int) -> Tensor:
    if layer.piecewise:
        return in_pieces(layer, graph.pieces(hub, step))
    module, nodes = layer.local, range(hub, hub + 1)
    if graph.device == CPU or not isinstance(module, torch.nn.Module):
        return layer(graph.whole(nodes, step, graph.device))
    # A median, say, needs all messages at once, and the host has more room for them.
    state = {name: t.cpu() for name, t in (*module.named_parameters(), *module.named_buffers())}

    def on_host(*args: Any, **kwargs: Any) -> Any:
        return torch.func.functional_call(module, state, args, kwargs)

    return layer(graph.whole(nodes, step, CPU), on_host).to(graph.device)


def in_pieces(layer: GraphLayer, pieces: Iterable[Block]) -> Tensor:
    """Right only for some layers, which the trial finds out."""
    module = layer.local
    running = _Running(module.aggr_module)
    stand_in = twin(module, aggr_module=running)
    if isinstance(module, GATConv | GATv2Conv) and module.add_self_loops:
        stand_in.add_self_loops = False
        pieces = _with_one_loop(pieces, module.fill_value)
    for piece in pieces:
        if isinstance(module, GATConv | GATv2Conv | TransformerConv):
            running.attend(_logits(module, piece))
        out = layer(piece, stand_in)
    return out


class _Totals:
    """All that the usual reductions need to know of the rows seen so far."""

    def __init__(self) -> None:
        self.count = 0
        self.values: dict[str, Tensor] = {}

    def add(self, rows: Tensor, share: Tensor | float = 1.0) -> None:
        """The rows count for `share` of a weighted sum, and the earlier ones for the rest."""
        if not len(rows):
            return
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        parts = rows.sum(0) * share, rows.square().sum(0), rows.amin(0), rows.amax(0)
        for (name, merge), part in zip(_MERGES.items(), parts, strict=True):
            new = part.double()[None]
            self.values[name] = merge(self.values[name], new) if self.count else new
        self.count += len(rows)

    def reduced(self, name: str, like: Tensor) -> Tensor:
        """One row, with the width and type of those of `like`."""
        if not self.count:
            return like.new_zeros((1, *like.shape[1:]))
        mean = self.values["sum"] / self.count
        variance = self.values["square"] / self.count - mean**2
        deviation = variance.masked_fill(variance <= _LEAST_VARIANCE, 0).sqrt()
        derived = {"add": self.values["sum"], "mean": mean, "var": variance, "std": deviation}
        return (self.values | derived)[name].to(like.dtype)


class _Running(torch.nn.Module):
    """Takes the place of a layer's aggregation. Every node gets the result of node 0, the hub."""

    def __init__(self, aggregation: Any) -> None:
        super().__init__()
        self.aggregation, self.totals = aggregation, _Totals()
        self.log_mass: Tensor | None = None
        self.share: Tensor | float = 1.0

    def attend(self, logits: Tensor) -> None:
        """Weighs the coming piece, whose softmax sees it alone, against the earlier ones."""
        mass = logits.double().logsumexp(0)[:, None]
        total = mass if self.log_mass is None else torch.logaddexp(self.log_mass, mass)
        if self.log_mass is not None:
            self.totals.values["sum"] *= (self.log_mass - total).exp()
        self.log_mass, self.share = total, (mass - total).exp()

    def forward(self, x: Tensor, index: Tensor, dim_size: int, **unused: Any) -> Tensor:
        self.totals.add(x[index == 0], self.share)
        out = self._result(self.aggregation, x)
        return out.expand(dim_size, *out.shape[1:]).contiguous()

    def _result(self, aggregation: Any, x: Tensor) -> Tensor:
        if type(aggregation) is aggr.MultiAggregation:
            return aggregation.combine([self._result(part, x) for part in aggregation.aggrs])
        if type(aggregation) is not aggr.DegreeScalerAggregation:
            return self.totals.reduced(_REDUCTIONS[type(aggregation)], x)
        out, degree = self._result(aggregation.aggr, x), max(self.totals.count, 1)
        logarithmic = math.log(degree + 1) / aggregation.avg_deg_log
        linear = degree / aggregation.avg_deg_lin
        scales = {
            "identity": 1,
            "amplification": logarithmic,
            "attenuation": 1 / logarithmic,
            "linear": linear,
            "inverse_linear": 1 / linear,
        }
        return torch.cat([out * scales[name] for name in aggregation.scaler], dim=-1)


def _with_one_loop(pieces: Iterable[Block], fill: Any) -> Iterator[Block]:
    """Replaces a hub's self-loops by one at the end, as GAT does."""
    totals = _Totals()
    for piece in map(Block.without_loops, pieces):
        for rows in piece.edges.values():
            totals.add(rows)
        if piece.edge_index.numel():
            yield piece
    edges = {
        key: totals.reduced(fill, rows)
        if isinstance(fill, str)
        else rows.new_zeros((1, *rows.shape[1:])) + torch.as_tensor(fill).to(rows)
        for key, rows in piece.edges.items()
    }
    yield Block({"x": piece.nodes["x"][:1]}, piece.edge_index.new_zeros((2, 1)), edges, 1)


def _logits(layer: Any, piece: Block) -> Tensor:
    """What the layer takes the softmax of, by edge and head."""

    def heads(linear: Any, rows: Tensor) -> Tensor:
        return linear(rows).view(-1, layer.heads, layer.out_channels)

    x, attributes = piece.nodes["x"], piece.edges.get("edge_attr")
    sources, hub = x[piece.edge_index[0]], x[:1]
    edges: Any = 0
    if attributes is not None and layer.lin_edge is not None:
        edges = heads(layer.lin_edge, attributes.view(len(sources), -1))
    if isinstance(layer, TransformerConv):
        products = heads(layer.lin_query, hub) * (heads(layer.lin_key, sources) + edges)
        return products.sum(-1) / math.sqrt(layer.out_channels)
    if isinstance(layer, GATv2Conv):
        both = heads(layer.lin_l, sources) + heads(layer.lin_r, hub) + edges
        return (F.leaky_relu(both, layer.negative_slope) * layer.att).sum(-1)
    terms = heads(layer.lin or layer.lin_src, sources) * layer.att_src
    terms = terms + heads(layer.lin or layer.lin_dst, hub) * layer.att_dst
    if isinstance(edges, Tensor):
        terms = terms + edges * layer.att_edge
    return F.leaky_relu(terms.sum(-1), layer.negative_slope)
