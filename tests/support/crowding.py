"""A graph and a loader whose arrays are large enough to leave a small GPU one by one."""

import re

import torch

from gpusample import GPUNeighborLoader
from support.graphs import random_graph

KIB = 1024


def graph():
    """About 1000 KiB of features, 320 KiB of CSR, and sources that favour low ids."""
    data = random_graph(2000, 40_000)
    data.edge_index = data.edge_index.flip(0).contiguous()
    data.x = torch.randn(2000, 128, generator=torch.Generator().manual_seed(0))
    del data.w, data.stamp, data.edge_attr, data.time
    return data


def load(data, device, **options):
    options = {"batch_size": 4, "shuffle": True, "seed": 0, "device": device} | options
    return GPUNeighborLoader(data, [3, 2], range(80), **options)


def table(loader):
    """describe()'s rows: where each thing lives."""
    rows = (
        re.split(r"\s{2,}", line.strip())
        for line in loader.describe().splitlines()
        if line[0] == " "
    )
    return {row[0]: row[1] for row in rows}
