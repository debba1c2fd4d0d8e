"""The public loaders, which wire the layers below together."""

from gpusample.loaders.link import GPULinkNeighborLoader
from gpusample.loaders.node import GPUNeighborLoader
from gpusample.loaders.saint import GPUGraphSAINTLoader

__all__ = ["GPUGraphSAINTLoader", "GPULinkNeighborLoader", "GPUNeighborLoader"]
