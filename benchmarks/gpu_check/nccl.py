"""Split features over NCCL, in a group whose one rank asks itself for every row."""

import contextlib
import copy
import dataclasses
import itertools
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.harness import contenders, graphs
from benchmarks.harness.checks import check_equal
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report, Section
from benchmarks.harness.timing import epochs
from benchmarks.harness.workload import Workload
from gpusample import SplitFeatures
from gpusample.core.graph import CPU

_BATCHES = 6
_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
# With a device_id, torch splits each new communicator off the first.
_GROUPS = {"unbound": "A process group", "bound": "A process group with a device_id"}


def run(options: Options, report: Report) -> None:
    """Check that SplitFeatures over NCCL, with one rank, gives the CPU's batches."""
    expected = []
    with report.section("reference", "The CPU's batches, with whole features") as section:
        if not contenders.has_gpu(options, section):
            return
        if not (dist.is_available() and dist.is_nccl_available()):
            section.missing["NCCL"] = "This build of torch has none."
            return
        workload = graphs.products(graphs.twin_folder(options))
        report.describe(workload)
        with contextlib.closing(epochs(workload.loader(CPU, seed=0))) as made:
            expected = [*itertools.islice(made, options.scaled(_BATCHES, 2))]
        section.add("nodes", [len(batch.n_id) for batch in expected], "a batch")

    if not expected:
        return
    for key, title in _GROUPS.items():
        bound = options.device if key == "bound" else None
        with report.section(key, title) as section, _one_rank(bound):
            for slice_device in (options.device, CPU):
                _compare(section, slice_device, expected, workload, options)


@contextlib.contextmanager
def _one_rank(bound: torch.device | None) -> Iterator[None]:
    with mock.patch.dict(os.environ, _LOOPBACK):
        alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        dist.init_process_group("nccl", timeout=timedelta(seconds=60), device_id=bound, **alone)
        try:
            yield
        finally:
            dist.destroy_process_group()


def _compare(
    section: Section,
    slice_device: torch.device,
    expected: list[Any],
    workload: Workload,
    options: Options,
) -> None:
    """Check the batches from a slice of features on `slice_device` against `expected`.

    A slice on the host has a cache, which the first batches fill and the later ones read.
    """
    data = copy.copy(workload.data)
    data.x = SplitFeatures(data.x.to(slice_device))
    loader = dataclasses.replace(workload, data=data).loader(options.device, seed=0)
    if "by NCCL" not in loader.describe():
        raise RuntimeError(f"the rows do not travel by NCCL:\n{loader.describe()}")
    for number, (wanted, batch) in enumerate(zip(expected, epochs(loader), strict=False)):
        check_equal(batch, wanted, f"batch {number}, from a slice on {slice_device}")
    section.add(f"equal to the CPU's, from a slice on {slice_device}", [len(expected)], "batches")
