"""The launches and the bytes of a training step on the CUDA path, counted on the virtual GPU."""

import dataclasses
import os
import shutil
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.harness import graphs, model, processes
from benchmarks.harness.memory import MIB
from benchmarks.harness.operator_bytes import OperatorBytes
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report, Section, number
from benchmarks.suites.fresh_process import call_in_fresh_process
from gpusample import trim

LAUNCHES, REQUESTED, DISTINCT = "launches", "bytes moved", "bytes moved, with a perfect cache"
# The virtual GPU is slow, so the graph and the batch are small.
_LARGEST_SCALE, _SEEDS = 0.01, 32
_SECTOR_BYTES, _LISTED = 32, 8


def run(options: Options, report: Report) -> None:
    """Count the launches and the bytes of a step through trim, on the virtual GPU."""
    title = f"Both passes of GraphSAGE of width {model.REFERENCE_WIDTH}, on the CUDA path"
    with report.section("traffic", title) as section:
        if sys.platform != "linux" or not shutil.which("g++"):
            section.missing["The virtual GPU"] = "It needs Linux and g++."
            return
        small = dataclasses.replace(options, scale=min(options.scale, _LARGEST_SCALE))
        paths = [str(processes.CHECKOUT / "tests"), os.environ.get("PYTHONPATH")]
        variables = {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        _add(section, call_in_fresh_process(_count, variables, folder=graphs.twin_folder(small)))


def _add(section: Section, counts: dict[str, Any]) -> None:
    section.add(LAUNCHES, [sum(counts[LAUNCHES].values())], "launches", _most(counts[LAUNCHES]))
    for name in (REQUESTED, DISTINCT):
        mib = {key: size / MIB for key, size in counts[name].items()}
        section.add(name, [sum(mib.values())], "MiB", _most(mib))
    section.add("host waits", [counts["waits"]], "waits")
    section.notes += [
        f"The batch has {counts['nodes']} nodes by hop. Loading and the optimizer are left out.",
        "Each of torch's operators counts as one launch that reads its arguments and writes its "
        "results once. For gpusample's kernels, every load and store counts. With a perfect cache, "
        "a launch of theirs counts each 32-byte sector once.",
    ]


def _most(amounts: Mapping[str, float]) -> str:
    largest = sorted(amounts, key=lambda name: -amounts[name])[:_LISTED]
    return ", ".join(f"{name} {number(amounts[name])}" for name in largest)


def _count(folder: str) -> dict[str, Any]:
    """Return the counts of a warm step by operator or kernel. This runs in a fresh process."""
    from virtual_gpu import VirtualGPU

    workload = dataclasses.replace(graphs.products(Path(folder)), largest_batch=_SEEDS)
    device = torch.device("cuda", 0)
    with VirtualGPU() as gpu, mock.patch.object(torch._VF, "dropout", _fused_dropout):
        fast = trim(model.network(workload, model.REFERENCE_WIDTH).to(device))
        loader = workload.loader(device, seed=0, prefetch=0, defer="x")
        for batch in [next(iter(loader)) for _ in range(2)]:  # the second step's counts are kept
            fast.zero_grad()
            gpu.stats.reset()
            with OperatorBytes(lambda: gpu.stats.ops.total()) as operators:
                scores = fast(batch)
                functional.cross_entropy(scores, batch.y[: len(scores)]).backward()
        kernels = gpu.stats.traffic.items()
        requested = Counter({name: each.bytes_requested for name, each in kernels})
        distinct = Counter({name: _SECTOR_BYTES * each.sectors for name, each in kernels})
        return {
            LAUNCHES: gpu.stats.launches + gpu.stats.ops,
            REQUESTED: operators.by_name + requested,
            DISTINCT: operators.by_name + distinct,
            "waits": gpu.stats.waits.total(),
            "nodes": list(batch.num_sampled_nodes),
        }


def _fused_dropout(x: Tensor, rate: float, training: bool) -> Tensor:
    """Run dropout as one operator, as torch does on a GPU. On the CPU it takes three."""
    return torch.native_dropout(x, rate, True)[0] if training and rate else x
