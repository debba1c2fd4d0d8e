"""The CUDA back end's tuning constants, tried on the main workload."""

import dataclasses
import functools
from typing import Any
from unittest import mock

from benchmarks.harness import contenders, graphs
from benchmarks.harness.checks import WrongBatchError
from benchmarks.harness.gpu_metrics import add_device_time
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report, Section
from benchmarks.harness.timing import Contender
from benchmarks.harness.workload import Workload
from gpusample.core import tuning
from gpusample.loader.base import engine_of

_GROUP_SIZES = (4, 8, 16, 32, 64)
_BLOCK_SIZES = (128, 256, 512, 1024)


def run(options: Options, report: Report) -> None:
    """Time the loader and sampling on a GPU, by group size, block size and node table front."""
    compared: dict[Contender, Any] = {}
    with report.section("loader", "Whole loader, per batch") as section:
        if not contenders.has_gpu(options, section):
            return
        workload = graphs.products(graphs.products_folder(options))
        report.describe(workload)
        compared = _settings(section, workload, options)
        brief = dataclasses.replace(options, seconds=options.seconds / 10)  # epochs are short
        contenders.compare(section, list(compared), workload, brief)
        _conclude(section, workload)

    if compared:
        with report.section("device_time", "Sampling, device time an epoch") as section:
            for contender, loader in compared.items():
                with contender.setting():
                    add_device_time(section, contender.name, loader, options.rounds)
            _conclude(section, workload)


def _settings(section: Section, workload: Workload, options: Options) -> dict[Contender, Any]:
    """Return a contender for each setting that can run, with its loader."""
    loaders = {}  # by the size that the memory plan granted
    for size in sorted({*_GROUP_SIZES, tuning.GROUP_SIZE}):
        with mock.patch.multiple(tuning, GROUP_SIZE=size, GROUP_BYTES=2**40):
            loader = workload.loader(options.device)
        loaders[engine_of(loader).buffer_sizes.group_size] = loader
    settings = {
        _name(group, block): (loader, {"BLOCK_SIZE": block})
        for group, loader in loaders.items()
        for block in sorted({*_BLOCK_SIZES, tuning.BLOCK_SIZE})
    }
    if (usual := _usual(workload)) in settings:
        settings[f"{usual}, no front"] = settings[usual][0], {"FRONT_RATIO": 2**40}
    compared = {}
    for name, (loader, constants) in settings.items():
        setting = functools.partial(mock.patch.multiple, tuning, **constants)
        contender = dataclasses.replace(contenders.ours(loader), name=name, setting=setting)
        try:
            contenders.check_batches(contender, workload)
        except WrongBatchError:
            raise
        except Exception as error:  # a kernel may need too many registers for a large block
            section.missing[name] = f"{type(error).__name__}: {error}"
        else:
            compared[dataclasses.replace(contender, as_data=None)] = loader
    if not compared:
        raise RuntimeError("no setting could run")
    return compared


def _name(group: int, block: int) -> str:
    return f"GROUP_SIZE {group}, BLOCK_SIZE {block}"


def _usual(workload: Workload) -> str:
    return _name(min(tuning.GROUP_SIZE, workload.epoch), tuning.BLOCK_SIZE)


def _conclude(section: Section, workload: Workload) -> None:
    section.baseline = _usual(workload)
    if section.rows:
        best = min(section.rows, key=lambda row: row.median)
        section.notes.append(f"Fastest: {best.name}. In use: {section.baseline}.")
