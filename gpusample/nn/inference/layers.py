"""Calls one layer on a block of nodes with their in-edges, or on a hub's edges in pieces.

The layer runs on one piece of the edges after another, with an aggregation that remembers the
earlier pieces. Its output for the last piece is then that for all of them.
"""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import GATConv, GATv2Conv, TransformerConv, aggr
from torch_geometric.nn.resolver import aggregation_resolver

from gpusample.core.graph import CPU, Relation
from gpusample.nn.tracing import layers
from gpusample.nn.tracing.modules import frozen, twin
from gpusample.nn.tracing.nodes import Modes, under

Reader = Callable[[Tensor], Tensor]
FACTORS = "node_factors"
TARGETS = "targets"  # the second of a pair of inputs
_LEAST_VARIANCE = 1e-5  # below it, StdAggregation gives 0
_MERGES: list[Callable[..., Tensor]] = [torch.add, torch.add, torch.minimum, torch.maximum]


class Block(NamedTuple):
    """Some target nodes with their in-edges, and the attributes of both."""

    nodes: dict[str, Tensor]  # the targets come first, and every node appears once
    edge_index: Tensor
    edges: dict[str, Tensor]
    size: int  # the number of targets
    first: bool = True  # False in a hub's later pieces, which must not get its self-loop again
    targets: Tensor | None = None  # their own input, for a layer that is given a pair

    def without_loops(self) -> "Block":
        kept = self.edge_index[0] != self.edge_index[1]
        edges = {key: rows[kept] for key, rows in self.edges.items()}
        return self._replace(edge_index=self.edge_index[:, kept], edges=edges)


@dataclass(frozen=True, eq=False)
class Neighborhoods:
    """A CSR with its attributes. Readers take ids on `device`, and give dense rows there."""

    relation: Relation
    nodes: dict[str, Reader]
    edges: dict[str, Reader]
    device: torch.device
    targets: Reader | None = None
    distinct: bool = False  # sources and targets are of two types, so a block lists only sources

    def chunks(self, step: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor, slice]]:
        """The sources, targets and positions of all edges, `step` at a time."""
        offsets, total = self.relation.offsets.to(device), self.relation.num_edges
        for begin in range(0, total, step):
            span = slice(begin, min(begin + step, total))
            yield self._column(self.relation.sources, span, device), _targets(offsets, span), span

    def edge_rows(self, key: str, span: slice, step: int, device: torch.device) -> Tensor:
        assert self.relation.edge_ids is not None
        ids = self._column(self.relation.edge_ids, span, device)
        return self._read(self.edges[key], ids, step, device)

    def whole(self, nodes: range, step: int, device: torch.device) -> Block:
        """All in-edges of `nodes`, on `device`. At most `step` rows pass the readers at a time."""
        offsets = self._offsets(nodes)
        return self._block(nodes, offsets, slice(int(offsets[0]), int(offsets[-1])), step, device)

    def pieces(self, hub: int, step: int) -> Iterator[Block]:
        """The in-edges of one node, `step` at a time."""
        nodes = range(hub, hub + 1)
        offsets = self._offsets(nodes)
        start, stop = offsets.tolist()
        for begin in range(start, stop, step):
            span = slice(begin, min(begin + step, stop))
            block = self._block(nodes, offsets, span, step + 1, self.device)
            yield block._replace(first=begin == start)

    def _block(
        self, nodes: range, offsets: Tensor, span: slice, step: int, device: torch.device
    ) -> Block:
        sources = self._column(self.relation.sources, span, device)
        own = torch.arange(nodes.start, nodes.stop, device=device)
        if self.distinct:
            ids, local = sources.unique(return_inverse=True)
        else:
            outside = (sources < nodes.start) | (sources >= nodes.stop)
            others, places = sources[outside].unique(return_inverse=True)
            local = (sources - nodes.start).masked_scatter_(outside, places + len(nodes))
            ids = torch.cat([own, others])
        return Block(
            {key: self._read(read, ids, step, device) for key, read in self.nodes.items()},
            torch.stack([local, _targets(offsets.to(device), span)]),
            {key: self.edge_rows(key, span, step, device) for key in self.edges},
            len(nodes),
            targets=self._read(self.targets, own, step, device) if self.targets else None,
        )

    def _offsets(self, nodes: range) -> Tensor:
        return self.relation.offsets[nodes.start : nodes.stop + 1].cpu()

    def _column(self, array: Tensor, span: slice, device: torch.device) -> Tensor:
        stride = self.relation.stride
        return array[span.start * stride : span.stop * stride].to(device)[::stride].long()

    def _read(self, read: Reader, ids: Tensor, step: int, device: torch.device) -> Tensor:
        parts = [read(part.to(self.device)).to(device) for part in ids.split(step)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def _targets(offsets: Tensor, span: slice) -> Tensor:
    positions = torch.arange(span.start, span.stop, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets, positions, right=True) - 1


@dataclass(frozen=True, eq=False)
class RowLayer:
    """A layer that is given no edges."""

    name: str
    function: Callable[..., Tensor]
    reads: tuple[Any, ...] = ()  # the keys of what it takes after its own input
    # If it replays calls that are known to work row by row, the coarsest autocast among them.
    modes: Modes | None = None


@dataclass(frozen=True, eq=False)
class GraphLayer:
    """A layer that passes messages along edges, with what the trial has found out about it."""

    name: str
    function: Any  # the user's module or function
    keys: tuple[str, ...]  # the edge attributes that it is given
    bipartite: bool = False  # it takes (sources, targets), and so skips the sources' own outputs
    piecewise: bool = False  # `hubs.in_pieces` gives its result
    modes: Modes | None = None  # the autocast under which the model has called it

    @property
    def loop_weight(self) -> float | None:
        return layers.loop_weight(self.function, "edge_weight" in self.keys)

    @functools.cached_property
    def local(self) -> Any:
        """The layer, less the normalisation, which a block's degrees would get wrong."""
        return self.function if self.loop_weight is None else twin(self.function, normalize=False)

    def __call__(self, block: Block, stand_in: Callable[..., Tensor] | None = None) -> Tensor:
        """The targets' rows. `stand_in` is called in place of `local`."""
        if self.loop_weight is not None:
            block = _normalised(block, self.loop_weight > 0)
        x, layer = block.nodes["x"], self.local if stand_in is None else stand_in
        own = x[: block.size] if self.bipartite and block.targets is None else block.targets
        with modes_of(self):
            out = layer(x if own is None else (x, own), block.edge_index, **block.edges)
        return out[: block.size]


def modes_of(layer: GraphLayer | RowLayer) -> contextlib.AbstractContextManager[None]:
    """The layer's autocast, with no gradients."""
    return under((False, *layer.modes[1:])) if layer.modes else contextlib.nullcontext()


def degree_factors(
    graph: Neighborhoods, loop_weight: float, step: int, device: torch.device
) -> Tensor:
    """For each node, its degree to the power of -1/2 and its self-loop's weight, as in gcn_norm."""
    count = len(graph.relation.offsets) - 1
    factors = torch.zeros((count, 2), dtype=torch.float64, device=device)
    degrees, loops = factors.unbind(1)
    loops.fill_(loop_weight)
    for sources, targets, span in graph.chunks(step, device):
        if "edge_weight" in graph.edges:
            weights = graph.edge_rows("edge_weight", span, step, device).double().view(-1)
        else:
            weights = torch.ones_like(sources, dtype=torch.float64)
        if loop_weight:  # a node's own loop stands in for the added one
            own = sources == targets
            loops[targets[own]] = weights[own]
            weights = weights.masked_fill(own, 0)
        degrees.index_add_(0, targets, weights)
    degrees.add_(loops).pow_(-0.5)
    degrees.masked_fill_(degrees == float("inf"), 0)
    return factors


def _normalised(block: Block, with_loops: bool) -> Block:
    """The block with the edge weights, and self-loops, that gcn_norm gives the whole graph."""
    scales, loops = block.nodes[FACTORS].unbind(1)
    block = block.without_loops() if with_loops else block
    edge_index, given = block.edge_index, block.edges.get("edge_weight")
    weights = scales[edge_index[0]] * scales[edge_index[1]]
    if given is not None:
        weights *= given.view(-1)
    if with_loops and block.first:
        own = torch.arange(block.size, device=edge_index.device)
        edge_index = torch.cat([edge_index, own.expand(2, -1)], dim=1)
        weights = torch.cat([weights, scales[own] ** 2 * loops[own]])
    dtype = given.dtype if given is not None and given.is_floating_point() else None
    edges = block.edges | {"edge_weight": weights.to(dtype or block.nodes["x"].dtype)}
    return block._replace(edge_index=edge_index, edges=edges)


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
