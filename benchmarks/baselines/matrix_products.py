"""The matrix products of a trimmed GraphSAGE's training step, which are the limit for its time."""

from typing import Any

import torch
from torch import Tensor

_HEADROOM = 1.25  # so that a larger batch seldom needs new memory


class MatrixProducts:
    """Calling it multiplies matrices of the shapes that a step on a batch needs, and no more.

    A layer has one product for both of its maps, and one for their gradient. All layers but the
    first have a third, for the gradient of their input. Results go into existing memory.
    """

    def __init__(self, network: Any) -> None:
        self._weights = [
            torch.cat([conv.lin_l.weight, conv.lin_r.weight], 1).detach() for conv in network.convs
        ]
        self._gradients = [torch.empty_like(weight) for weight in self._weights]
        self._buffers: dict[tuple[int, str], Tensor] = {}

    def __call__(self, batch: Any) -> None:
        layers = len(self._weights)
        rows = [sum(batch.num_sampled_nodes[: layers - depth]) for depth in range(layers)]
        passes = []
        for depth, weight in enumerate(self._weights):
            x = self._buffer(depth, "input", rows[depth], weight.size(1))
            out = self._buffer(depth, "output", rows[depth], weight.size(0))
            passes.append((depth, weight, x, torch.mm(x, weight.T, out=out)))
        for depth, weight, x, out in reversed(passes):
            torch.mm(out.T, x, out=self._gradients[depth])
            if depth:
                torch.mm(out, weight, out=self._buffer(depth, "gradient", *x.shape))

    def _buffer(self, depth: int, role: str, rows: int, width: int) -> Tensor:
        key = depth, role
        if key not in self._buffers or len(self._buffers[key]) < rows:
            device = self._weights[depth].device
            self._buffers[key] = torch.rand(int(_HEADROOM * rows), width, device=device)
        return self._buffers[key][:rows]
