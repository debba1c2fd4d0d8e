"""GraphSAGE's inference as one would write it by hand, for a graph that fits in memory."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


class WholeGraph:
    """A graph's edges by target, with two ways to average each node's neighbors."""

    def __init__(self, edge_index: Tensor, nodes: int) -> None:
        sources, targets = edge_index
        degrees = torch.bincount(targets, minlength=nodes)
        ids = torch.int32 if max(nodes, len(sources)) < 2**31 else torch.int64
        self._offsets = functional.pad(degrees.cumsum(0), (1, 0)).to(ids)
        self._sources = (targets * nodes).add_(sources).sort().values.remainder_(nodes).to(ids)
        weights = degrees.float().reciprocal().repeat_interleave(degrees)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            self._matrix = torch.sparse_csr_tensor(
                self._offsets, self._sources, weights, (nodes, nodes), check_invariants=False
            )

    def mean_by_product(self, x: Tensor) -> Tensor:
        return self._matrix @ x

    def mean_by_bags(self, x: Tensor) -> Tensor:
        """Return the same through `embedding_bag`, which on a CPU can be several times as fast."""
        return functional.embedding_bag(self._sources, x, self._offsets, include_last_offset=True)


@torch.no_grad()
def scores(network: Any, x: Tensor, mean: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the output of PyG's `GraphSAGE` in eval mode. A map that narrows rows goes first."""
    for depth, conv in enumerate(network.convs):
        weight, bias = conv.lin_l.weight, conv.lin_l.bias
        if weight.size(0) < weight.size(1):
            out = mean(x @ weight.T).add_(bias)
        else:
            out = functional.linear(mean(x), weight, bias)
        x = out.addmm_(x, conv.lin_r.weight.T)
        if depth < len(network.convs) - 1:
            x.relu_()
    return x
