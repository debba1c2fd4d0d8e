"""The public loaders and the sampler. Each has a `Pipeline`, to which a loader adds epochs."""

from gpusample.loader.blocks import GPUBlockLoader
from gpusample.loader.neighbor import GPULinkNeighborLoader, GPUNeighborLoader
from gpusample.loader.saint import GPUGraphSAINTLoader
from gpusample.loader.sampler import GPUNeighborSampler

__all__ = [
    "GPUBlockLoader",
    "GPUGraphSAINTLoader",
    "GPULinkNeighborLoader",
    "GPUNeighborLoader",
    "GPUNeighborSampler",
]
