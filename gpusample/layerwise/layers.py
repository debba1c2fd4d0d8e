"""How one layer is called on a block, with the whole graph's degrees where it needs them."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpusample.layerwise.blocks import Block, Neighborhoods
from gpusample.nn import known
from gpusample.nn.modules import twin
from gpusample.nn.values import Modes, under

FACTORS = "node_factors"
TARGETS = "targets"  # the second of a pair of inputs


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
        return known.loop_weight(self.function, "edge_weight" in self.keys)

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
