"""GraphSAGE with a layer that is written by hand, as a user of `MessagePassing` would."""

from typing import Any

from torch import Tensor, nn
from torch_geometric.nn import GraphSAGE, MessagePassing


class OwnConv(MessagePassing):
    """A layer that computes what `SAGEConv` does, with parameters of the same names."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(aggr="mean")
        self.lin_l = nn.Linear(in_channels, out_channels)
        self.lin_r = nn.Linear(in_channels, out_channels, bias=False)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.lin_l(self.propagate(edge_index, x=x)) + self.lin_r(x)

    def message(self, x_j: Tensor) -> Tensor:
        return x_j


class OwnSAGE(GraphSAGE):
    """PyG's `GraphSAGE` with `OwnConv` in place of `SAGEConv`."""

    def init_conv(self, in_channels: int, out_channels: int, **options: Any) -> MessagePassing:
        return OwnConv(in_channels, out_channels)
