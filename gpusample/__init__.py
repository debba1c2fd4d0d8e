"""A neighbor loader for PyTorch Geometric that samples on the GPU."""

import warnings

import torch  # noqa: F401  (first, so that the filters that it sets outlive the block)

with warnings.catch_warnings():  # PyG's import calls torch.jit.script, which no user can fix
    warnings.filterwarnings("ignore", "`torch.jit.script` is ", FutureWarning)
    import torch_geometric  # noqa: F401

from gpusample import datasets, migrations
from gpusample.distributed.split import SplitFeatures
from gpusample.io.prepare import prepare
from gpusample.io.prepared.graph import PreparedGraph, load
from gpusample.loader import (
    GPUBlockLoader,
    GPUGraphSAINTLoader,
    GPULinkNeighborLoader,
    GPUNeighborLoader,
    GPUNeighborSampler,
)
from gpusample.nn.inference.run import inference
from gpusample.nn.trim.module import trim
from gpusample.walks import random_walk

migrations.register_old_modules()

__version__ = "0.3.0"
__all__ = [
    "GPUBlockLoader",
    "GPUGraphSAINTLoader",
    "GPULinkNeighborLoader",
    "GPUNeighborLoader",
    "GPUNeighborSampler",
    "PreparedGraph",
    "SplitFeatures",
    "datasets",
    "inference",
    "load",
    "prepare",
    "random_walk",
    "trim",
]
