"""The public loaders, which wire the layers below together."""

from gpusample.loaders.link import GPULinkNeighborLoader
from gpusample.loaders.node import GPUNeighborLoader

__all__ = ["GPULinkNeighborLoader", "GPUNeighborLoader"]
