"""The sampler, which answers one request at a time."""

from gpusample.sampler.neighbor import GPUNeighborSampler

__all__ = ["GPUNeighborSampler"]
