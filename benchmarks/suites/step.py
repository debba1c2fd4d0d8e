"""The three ways to take a training step: whether they agree, and what an epoch of each takes."""

import contextlib
import copy
import dataclasses
import functools
import itertools
from collections import Counter
from typing import Any

import torch
from torch import nn
from torch_geometric.nn import GraphSAGE

from benchmarks import contenders, graphs, model, on_gpu, steps
from benchmarks.options import Options
from benchmarks.report import Report, Row, Section, number
from benchmarks.timing import Contender, epochs
from benchmarks.workload import Workload

_STEPS, _RATE = 24, 0.1
_TOLERANCE = 1e-2  # relative; the ways add up in different orders, which can flip a ReLU
_PROFILED_STEPS, _KERNELS, _NAME_LENGTH = 32, 10, 90
_PRECISIONS = {  # by section: torch's float32_matmul_precision, and its name
    "float32": ("highest", "float32"),
    "tf32": ("high", "TF32, as with torch.set_float32_matmul_precision('high')"),
}


def replay(options: Options, report: Report) -> None:
    """Compiled and captured training steps on a GPU; fails unless they train as eager ones do."""
    expected = {}
    with report.section("eager", "Eager steps") as section:
        if not contenders.has_gpu(options, section):
            return
        workload = graphs.products(graphs.twin_folder(options))
        report.describe(workload)
        data, depth = workload.data, len(workload.fanouts)
        network = GraphSAGE(data.num_features, model.WIDTH["cuda"], depth, int(data.y.max()) + 1)
        first, *others = steps.ways(section.missing)
        expected = _train(first, network, workload, options)
        section.add("loss", expected["the losses"].tolist(), "in a step")
    for way in others if expected else ():
        with report.section(way.name, f"The same steps, {way.name}") as section:
            found = _train(way, network, workload, options)
            errors = {k: float((found[k] - v).norm() / v.norm()) for k, v in expected.items()}
            for name, error in errors.items():
                if not error <= _TOLERANCE:
                    raise RuntimeError(f"against eager steps, the error in {name} is {error:.2%}")
            section.add("largest error", [100 * max(errors.values())], "%")


def _train(
    way: type[steps.Eager], initial: nn.Module, workload: Workload, options: Options
) -> dict[str, torch.Tensor]:
    """Return the losses and each parameter's change, which tells far more than early losses do.

    There is no dropout, and plain SGD, since Adam would enlarge the differences in rounding. The
    capture comes in mid-epoch, while the loader has batches in flight.
    """
    network = copy.deepcopy(initial).to(options.device)
    step = way(network, torch.optim.SGD(network.parameters(), _RATE))
    batches = epochs(way.loader(workload, options.device))
    losses = [step(batch).clone() for batch in itertools.islice(batches, options.scaled(_STEPS, 3))]
    results = {"the losses": torch.stack(losses).cpu()}
    for name, before in initial.state_dict().items():
        results[f"the change of {name}"] = network.state_dict()[name].cpu() - before
    return results


def run(options: Options, report: Report) -> None:
    """An epoch of eager, compiled and captured steps on a GPU, and the costliest kernels."""
    with report.section("ways", "The model") as section:
        if not contenders.has_gpu(options, section):
            return
        workload = graphs.products(graphs.products_folder(options))
        report.describe(workload)
        loaders = {way: way.loader(workload, options.device) for way in steps.ways(section.missing)}
        title = model.title(workload, options.device)
        section.notes.append(f"A {title}, with dropout 0.5 and Adam. Figures include the loader.")
    if section.error:
        return

    timed: list[tuple[Row, Contender]] = []
    for key, (precision, name) in _PRECISIONS.items():
        setting = functools.partial(on_gpu.matmul_precision, precision)
        with report.section(key, f"An epoch through trim in {name}") as section:
            for way, loader in loaders.items():
                with section.part(way.name):
                    contender = _contender(way, loader, workload, setting)
                    contenders.add_epochs(section, contender, workload, options)
                    if key == "float32":
                        timed.append((section.rows[-1], contender))
            section.baseline = steps.Eager.name

    # Profiling comes last, since the profiler may slow the launches that follow it.
    kernels = []
    with report.section("launches", "A step in float32") as section:
        for _, contender in sorted(timed, key=lambda pair: pair[0].median):
            profile = _profile(contender, options.scaled(_PROFILED_STEPS, 1))
            work = f"{number(profile.kernels.total())} µs of work on the GPU"
            detail = f"{number(profile.waits)} host waits, and {work}"
            section.add(contender.name, [profile.launches], "launches", detail)
            kernels.append((contender.name, profile.kernels))
    for name, own in kernels[:1]:
        with report.section("kernels", f"The costliest kernels of the {name} step") as section:
            _add_kernels(section, own)


def _contender(way: type[steps.Eager], loader: Any, workload: Workload, setting: Any) -> Contender:
    network = model.network(workload, model.WIDTH["cuda"]).to(loader.device)
    step = way(network, model.optimizer(network))
    return dataclasses.replace(contenders.ours(loader), name=way.name, step=step, setting=setting)


def _profile(contender: Contender, count: int) -> on_gpu.Profile:
    assert contender.step
    with contender.setting(), contextlib.closing(contender.batches()) as batches:
        return on_gpu.profile(map(contender.step, itertools.islice(batches, count)))


def _add_kernels(section: Section, kernels: Counter[str]) -> None:
    for name, microseconds in kernels.most_common(_KERNELS):
        short = name.removeprefix("void ").replace("at::native::", "")[:_NAME_LENGTH]
        share = f"{100 * microseconds / kernels.total():.0f}% of the GPU's work"
        section.add(f"`{short}`", [microseconds], "µs a step", share)
