"""A neighbor loader for PyTorch Geometric that samples on the GPU."""

from gpusample import datasets
from gpusample.loaders import GPULinkNeighborLoader, GPUNeighborLoader

__all__ = ["GPULinkNeighborLoader", "GPUNeighborLoader", "datasets"]
