"""Providing a sampler for PyG's loaders, so that the other suites have their baseline."""

import time

import torch
from torch_geometric.data import Data

from benchmarks.baselines import pyg, torch_sparse_build
from benchmarks.harness import contenders
from benchmarks.harness.contenders import PYG
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report
from benchmarks.harness.workload import Workload
from gpusample.core.graph import CPU


def run(options: Options, report: Report) -> None:
    """Build torch-sparse's sampler under --root, unless PyG has one, and check that it works."""
    with report.section("sampler", "PyG's sampler") as section:
        begin = time.monotonic()
        if pyg.sampler() is None:
            library = torch_sparse_build.library_under(options.root)
            try:
                torch_sparse_build.build(options.torch_sparse, library)
            except torch_sparse_build.UnavailableError as error:
                section.missing[PYG] = str(error)
                return
            torch_sparse_build.load(library)
        data = Data(edge_index=torch.randint(50, (2, 500)), num_nodes=50)
        workload = Workload("a random graph", data, [3, 2], torch.arange(50), 8)
        contenders.check_batches(pyg.PyG(workload).loader(CPU), workload)
        section.add(f"{pyg.sampler()} works, after", [time.monotonic() - begin], "s")
