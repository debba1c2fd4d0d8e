"""What an epoch of eager, compiled and captured training steps takes on a GPU."""

import contextlib
import dataclasses
import functools
import itertools
from collections import Counter
from typing import Any

import torch

from benchmarks.harness import contenders, gpu_metrics, graphs, model, train_steps
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report, Section, number
from benchmarks.harness.timing import Contender
from benchmarks.harness.workload import Workload

_PROFILED_STEPS, _KERNELS, _NAME_LENGTH = 32, 10, 90
_PRECISIONS = {  # by section: torch's float32_matmul_precision, and its name
    "float32": ("highest", "float32"),
    "tf32": ("high", "TF32, as with torch.set_float32_matmul_precision('high')"),
}


def run(options: Options, report: Report) -> None:
    """Time an epoch of eager, compiled and captured steps on a GPU, and the costliest kernels."""
    with report.section("ways", "The model") as section:
        if not contenders.has_gpu(options, section):
            return
        workload = graphs.products(graphs.products_folder(options))
        report.describe(workload)
        loaders = {
            step_class: step_class.loader(workload, options.device)
            for step_class in train_steps.available_steps(section.missing)
        }
        title = model.title(workload, options.device)
        section.notes.append(f"A {title}, with dropout 0.5 and Adam. Figures include the loader.")
    if section.error:
        return

    milliseconds: dict[type[train_steps.Eager], float] = {}
    for key, (precision, name) in _PRECISIONS.items():
        setting = functools.partial(train_steps.matmul_precision, precision)
        with report.section(key, f"An epoch through trim in {name}") as section:
            for step_class, loader in loaders.items():
                with section.catching_errors(step_class.name):
                    contender = _contender(step_class, loader, workload, setting)
                    contenders.add_epochs(section, contender, workload, options)
                    if key == "float32":
                        milliseconds[step_class] = section.rows[-1].median
            section.baseline = train_steps.Eager.name

    # Profiling comes last, since the profiler may slow the launches that follow it. The steps are
    # built again, since it can crash on a CUDA graph that was captured before it first ran.
    kernels = []
    setting = functools.partial(train_steps.matmul_precision, "highest")
    with report.section("launches", "A step in float32") as section:
        gpu_metrics.traced(lambda: torch.zeros(1, device=options.device))
        for step_class in sorted(milliseconds, key=milliseconds.__getitem__):
            contender = _contender(step_class, loaders[step_class], workload, setting)
            profile = _profile(contender, options.scaled(_PROFILED_STEPS, 1))
            work = f"{number(profile.kernels.total())} µs of work on the GPU"
            detail = f"{number(profile.waits)} host waits, and {work}"
            section.add(contender.name, [profile.launches], "launches", detail)
            kernels.append((contender.name, profile.kernels))
    if kernels:
        name, fastest = kernels[0]
        with report.section("kernels", f"The costliest kernels of the {name} step") as section:
            _add_kernels(section, fastest)


def _contender(
    step_class: type[train_steps.Eager], loader: Any, workload: Workload, setting: Any
) -> Contender:
    network = model.network(workload, model.WIDTH["cuda"]).to(loader.device)
    step = step_class(network, model.optimizer(network))
    return dataclasses.replace(
        contenders.ours(loader), name=step_class.name, step=step, setting=setting
    )


def _profile(contender: Contender, count: int) -> gpu_metrics.Profile:
    """Profile `count` steps, after as many that capture or compile."""
    assert contender.step
    with contender.setting(), contextlib.closing(contender.batches()) as batches:
        for batch in itertools.islice(batches, count):
            contender.step(batch)
        return gpu_metrics.profile(map(contender.step, itertools.islice(batches, count)))


def _add_kernels(section: Section, kernels: Counter[str]) -> None:
    for name, microseconds in kernels.most_common(_KERNELS):
        short = name.removeprefix("void ").replace("at::native::", "")[:_NAME_LENGTH]
        share = f"{100 * microseconds / kernels.total():.0f}% of the GPU's work"
        section.add(f"`{short}`", [microseconds], "µs a step", share)
