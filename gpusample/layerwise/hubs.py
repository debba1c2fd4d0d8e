"""The output of a node with more in-edges than a batch may hold.

The layer runs on one piece of the edges after another, with an aggregation that remembers the
earlier pieces. Its output for the last piece is then that for all of them.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import GATConv, GATv2Conv, TransformerConv, aggr
from torch_geometric.nn.resolver import aggregation_resolver

from gpusample.core.devices import CPU
from gpusample.layerwise.blocks import Block, Neighborhoods
from gpusample.layerwise.layers import GraphLayer, modes_of
from gpusample.nn.modules import frozen, twin

_LEAST_VARIANCE = 1e-5  # below it, StdAggregation gives 0
_MERGES: list[Callable[..., Tensor]] = [torch.add, torch.add, torch.minimum, torch.maximum]


def hub_output(layer: GraphLayer, graph: Neighborhoods, hub: int, step: int) -> Tensor:
    """The hub's row of output, with at most `step` of its edges on the device at a time."""
    if layer.piecewise:
        return in_pieces(layer, graph.pieces(hub, step))
    module, nodes = layer.local, range(hub, hub + 1)
    if graph.device == CPU or not isinstance(module, nn.Module):
        return layer(graph.whole(nodes, step, graph.device))
    # A softmax aggregation, say, needs all messages at once, and the host has more room for them.
    state = {name: t.cpu() for name, t in (*module.named_parameters(), *module.named_buffers())}
    call = partial(torch.func.functional_call, frozen(module), state)  # it swaps the tensors in
    out = layer(graph.whole(nodes, step, CPU), lambda *args, **edges: call(args, edges))
    return out.to(graph.device)


def in_pieces(layer: GraphLayer, pieces: Iterable[Block]) -> Tensor:
    """A hub's output from pieces of its edges. The trial finds out for which layers it is right."""
    module = layer.local
    running = _Running(module.aggr_module)
    stand_in = twin(module, aggr_module=running)
    if isinstance(module, GATConv | GATv2Conv) and module.add_self_loops:
        stand_in.add_self_loops = False
        pieces = _with_one_loop(pieces, module.fill_value)
    for piece in pieces:
        if isinstance(module, GATConv | GATv2Conv | TransformerConv):
            with modes_of(layer):
                running.attend(_logits(module, piece))
        out = layer(piece, stand_in)
    return out


class _Running(nn.Module):
    """An aggregation over the messages of all its calls. Every node gets the result of node 0."""

    def __init__(self, aggregation: aggr.Aggregation) -> None:
        super().__init__()
        self.aggregation, self.count = aggregation, 0
        self.totals: list[Tensor] = []  # the sum, the sum of squares, the minimum and the maximum
        self.log_mass: Tensor | None = None  # of the softmax so far
        self.share: Tensor | float = 1.0  # of that mass, in the coming piece

    def attend(self, logits: Tensor) -> None:
        """Weighs the coming piece, whose softmax sees it alone, against the earlier ones."""
        mass = total = logits.double().logsumexp(0)[:, None]
        if self.log_mass is not None:
            total = torch.logaddexp(self.log_mass, mass)
            self.totals[0] *= (self.log_mass - total).exp()
        self.log_mass, self.share = total, (mass - total).exp()

    def forward(self, x: Tensor, index: Tensor, dim_size: int, **unused: object) -> Tensor:
        rows = x[index == 0].to(torch.promote_types(x.dtype, torch.float32))
        if len(rows):
            parts = rows.sum(0) * self.share, rows.square().sum(0), rows.amin(0), rows.amax(0)
            new = [part.double()[None] for part in parts]
            if self.count:
                new = [merge(a, b) for merge, a, b in zip(_MERGES, self.totals, new, strict=True)]
            self.totals, self.count = new, self.count + len(rows)
        out = self._result(self.aggregation, x)
        return out.expand(dim_size, *out.shape[1:]).contiguous()

    def _result(self, aggregation: aggr.Aggregation, x: Tensor) -> Tensor:
        degree = max(self.count, 1)
        if type(aggregation) is aggr.MultiAggregation:
            return aggregation.combine([self._result(part, x) for part in aggregation.aggrs])
        if type(aggregation) is aggr.DegreeScalerAggregation:
            log = math.log(degree + 1) / aggregation.avg_deg_log
            linear = degree / aggregation.avg_deg_lin
            scales = {"identity": 1, "amplification": log, "attenuation": 1 / log}
            scales |= {"linear": linear, "inverse_linear": 1 / linear}
            out = self._result(aggregation.aggr, x)
            return torch.cat([out * scales[name] for name in aggregation.scaler], dim=-1)
        total, squares, least, most = self.totals or [x.new_zeros((1, *x.shape[1:]))] * 4
        variance = squares / degree - (total / degree) ** 2
        return {
            aggr.SumAggregation: total,
            aggr.MeanAggregation: total / degree,
            aggr.MinAggregation: least,
            aggr.MaxAggregation: most,
            aggr.VarAggregation: variance,
            aggr.StdAggregation: variance.masked_fill(variance <= _LEAST_VARIANCE, 0).sqrt(),
        }[type(aggregation)].to(x.dtype)


def _with_one_loop(pieces: Iterable[Block], fill: str | float | Tensor) -> Iterator[Block]:
    """The pieces without self-loops, and then the one loop that GAT adds, filled in as it does."""
    fillers: dict[str, _Running] = defaultdict(lambda: _Running(aggregation_resolver(fill)))
    for piece in map(Block.without_loops, pieces):
        edges = {
            key: fillers[key](rows, piece.edge_index[1], 1)
            if isinstance(fill, str)
            else rows.new_zeros((1, *rows.shape[1:])) + torch.as_tensor(fill).to(rows)
            for key, rows in piece.edges.items()
        }
        if piece.edge_index.numel():
            yield piece
    loop = piece.edge_index.new_zeros((2, 1))
    yield Block({"x": piece.nodes["x"][:1]}, loop, edges, 1, targets=piece.targets)


def _logits(conv: GATConv | GATv2Conv | TransformerConv, piece: Block) -> Tensor:
    """What the layer takes the softmax of, by edge and head."""

    def heads(linear: nn.Module, rows: Tensor) -> Tensor:
        return linear(rows).view(-1, conv.heads, conv.out_channels)

    x, attributes = piece.nodes["x"], piece.edges.get("edge_attr")
    sources, hub = x[piece.edge_index[0]], x[:1] if piece.targets is None else piece.targets
    edges: Tensor | int = 0
    if attributes is not None and conv.lin_edge is not None:
        edges = heads(conv.lin_edge, attributes.view(len(sources), -1))
    if isinstance(conv, TransformerConv):
        products = heads(conv.lin_query, hub) * (heads(conv.lin_key, sources) + edges)
        return products.sum(-1) / math.sqrt(conv.out_channels)
    if isinstance(conv, GATv2Conv):
        both = heads(conv.lin_l, sources) + heads(conv.lin_r, hub) + edges
        return (F.leaky_relu(both, conv.negative_slope) * conv.att).sum(-1)
    terms = heads(conv.lin or conv.lin_src, sources) * conv.att_src
    terms = terms + heads(conv.lin or conv.lin_dst, hub) * conv.att_dst
    if isinstance(edges, Tensor):
        terms = terms + edges * conv.att_edge
    return F.leaky_relu(terms.sum(-1), conv.negative_slope)
