"""The part of the products suite that needs fresh processes: start-up time and peak memory."""

import tempfile
from pathlib import Path

from benchmarks import contenders, pyg
from benchmarks.contenders import OURS, TORCH
from benchmarks.options import Options
from benchmarks.processes import probe
from benchmarks.report import Report, Section

Runs = dict[str, list[dict[str, float]]]
_CACHES = ("NUMBA_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")


def measure(folder: Path, options: Options, report: Report) -> None:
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
        share = section.ratio(OURS["cpu"], pyg.NAME)
        section.at_most("On the CPU, at most half of PyG's", share, 0.5)
    with report.section("host_memory", "Extra peak host memory, with batches") as section:
        _fill(section, warm, "host_memory", "MiB")
    with report.section("device_memory", "Peak device memory, with batches") as section:
        if contenders.has_gpu(options, section):
            _fill(section, warm, "device_memory", "MiB")


def _run_processes(section: Section, folder: Path, options: Options) -> tuple[Runs, Runs]:
    """Our first process finds its compile caches empty, and fills them for the later ones."""
    ours = [OURS[device.type] for device in options.back_ends]
    names = ours + [pyg.NAME] * pyg.is_here(section)
    names += [TORCH] * contenders.has_gpu(options, section)
    with tempfile.TemporaryDirectory() as caches:

        def run(name: str) -> dict[str, float]:
            variables = {key: str(Path(caches, str(names.index(name)), key)) for key in _CACHES}
            return probe("start", variables, name=name, folder=folder, device=options.device)

        cold = {name: [run(name)] for name in ours}
        warm: Runs = {name: [] for name in names}
        for _ in range(options.processes):
            for name in names:
                warm[name].append(run(name))
    return cold, warm


def _fill(section: Section, runs: Runs, key: str, unit: str) -> None:
    for name, results in runs.items():
        section.add(name, [result[key] for result in results], unit)
    section.baseline = pyg.NAME if pyg.is_here(section) else TORCH if TORCH in runs else None
