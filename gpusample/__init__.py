"""A neighbor loader for PyTorch Geometric that samples on the GPU."""

from gpusample import datasets
from gpusample.datasets._prepare import prepare
from gpusample.datasets._prepared import load
from gpusample.loaders import GPULinkNeighborLoader, GPUNeighborLoader
from gpusample.loaders.inference import inference
from gpusample.storage.split import SplitFeatures

__all__ = [
    "GPULinkNeighborLoader",
    "GPUNeighborLoader",
    "SplitFeatures",
    "datasets",
    "inference",
    "load",
    "prepare",
]
