"""The part of the products suite that needs fresh processes: start-up time and peak memory."""

import contextlib
import itertools
import tempfile
from pathlib import Path

import torch

from benchmarks.baselines import plain_torch, pyg
from benchmarks.harness import contenders, graphs
from benchmarks.harness.contenders import OURS, PYG, TORCH
from benchmarks.harness.memory import MIB, Peak
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report, Section
from benchmarks.harness.timing import Contender, now
from benchmarks.harness.workload import Workload
from benchmarks.suites.fresh_process import call_in_fresh_process
from gpusample.core.graph import CPU

Runs = dict[str, list[dict[str, float]]]
_CACHES = ("NUMBA_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")
_BATCHES = {"cpu": 6, "cuda": 64}  # enough for a pipeline to be full


def measure(folder: Path, options: Options, report: Report) -> None:
    """Add the sections on start-up time and peak memory to the report."""
    warm: Runs = {}
    with report.section("first_batch", "From the constructor to the first batch") as section:
        cold, warm = _run_processes(section, folder, options)
        _fill(section, warm, "first_batch", "s")
        for name, runs in cold.items():
            section.add(f"{name}, cold compile cache", [runs[0]["first_batch"]], "s")
        for state, suffix, bound in (("warm", "", 1), ("cold", ", cold compile cache", 5)):
            claim = f"On an H100, {bound} s with a {state} compile cache"
            section.at_most(claim, section.median(OURS["cuda"] + suffix), bound, "s")
        section.notes.append(
            "Each run is a fresh process that has the data in RAM. gpusample's time and memory "
            "include importing Numba or CuPy. PyG has no workers."
        )
    if not warm:
        return

    with report.section("build", "Building the loader") as section:
        _fill(section, warm, "build", "s")
        contenders.expect_speedup(section, 2)
    with report.section("build_memory", "Extra peak host memory while building") as section:
        _fill(section, warm, "build_memory", "MiB")
        share = section.ratio(OURS["cpu"], PYG)
        section.at_most("On the CPU, at most half of PyG's", share, 0.5)
    with report.section("host_memory", "Extra peak host memory, with batches") as section:
        _fill(section, warm, "host_memory", "MiB")
    with report.section("device_memory", "Peak device memory, with batches") as section:
        if contenders.has_gpu(options, section):
            _fill(section, warm, "device_memory", "MiB")


def _run_processes(section: Section, folder: Path, options: Options) -> tuple[Runs, Runs]:
    """Measure each contender in fresh processes. Return the cold runs and the warm ones.

    gpusample's first process finds its compile caches empty, and fills them for the later ones.
    """
    ours = [OURS[device.type] for device in options.back_ends]
    names = list(ours)
    if pyg.is_available(section):
        names.append(PYG)
    if contenders.has_gpu(options, section):
        names.append(TORCH)
    with tempfile.TemporaryDirectory() as caches:

        def run(name: str) -> dict[str, float]:
            variables = {key: str(Path(caches, str(names.index(name)), key)) for key in _CACHES}
            return call_in_fresh_process(
                _measure_start, variables, name=name, folder=folder, device=options.device
            )

        cold = {name: [run(name)] for name in ours}
        warm: Runs = {name: [] for name in names}
        for _ in range(options.processes):
            for name in names:
                warm[name].append(run(name))
    return cold, warm


def _fill(section: Section, runs: Runs, key: str, unit: str) -> None:
    for name, results in runs.items():
        section.add(name, [result[key] for result in results], unit)
    if pyg.is_available(section):
        section.baseline = PYG
    elif TORCH in runs:
        section.baseline = TORCH


def _measure_start(name: str, folder: str, device: str) -> dict[str, float]:
    """Measure a contender from its constructor on, once the data and the CUDA context exist."""
    workload, target = graphs.products(Path(folder)), torch.device(device)
    if target.type == "cuda":
        torch.cuda.set_device(target)
        torch.zeros(1, device=target)
    with Peak() as peak:
        begin = now(target)
        contender = _contender(name, workload, target)
        result = {"build": now(target) - begin, "build_memory": peak.mib()}
        with contextlib.closing(contender.batches()) as batches:
            next(batches)
            result["first_batch"] = now(target) - begin
            kind = "cuda" if name in (contenders.OURS["cuda"], contenders.TORCH) else "cpu"
            for _ in itertools.islice(batches, min(_BATCHES[kind], workload.epoch)):
                pass
    result["host_memory"] = peak.mib()
    if target.type == "cuda":
        result["device_memory"] = torch.cuda.max_memory_allocated(target) / MIB
    return result


def _contender(name: str, workload: Workload, device: torch.device) -> Contender:
    if name == PYG:
        return pyg.PyG(workload).loader(device)
    if name == contenders.TORCH:
        return plain_torch.contender(workload, device)
    return contenders.ours(
        workload.loader(CPU if name == contenders.OURS["cpu"] else device), device
    )
