"""The three ways to take a training step: whether they agree, and what an epoch of each takes."""

import copy
import itertools
from collections import Counter
from typing import Any

import torch
from torch import nn
from torch_geometric.nn import GraphSAGE

from benchmarks import contenders, graphs, model, on_gpu, steps
from benchmarks.options import Options
from benchmarks.report import Report, Section, number
from benchmarks.timing import Contender, epochs
from benchmarks.workload import Workload

_STEPS, _RATE = 24, 0.1
_TOLERANCE = 1e-3  # relative; the ways add up in different orders
_PROFILED_STEPS, _KERNELS, _NAME_LENGTH = 32, 10, 90


def replay(options: Options, report: Report) -> None:
    """Compiled and captured training steps on a GPU; fails unless they give the eager losses."""
    expected = None
    with report.section("eager", "The losses of eager steps") as section:
        if not contenders.has_gpu(options, section):
            return
        workload = graphs.products(graphs.twin_folder(options))
        report.describe(workload)
        data, depth = workload.data, len(workload.fanouts)
        network = GraphSAGE(data.num_features, model.WIDTH["cuda"], depth, int(data.y.max()) + 1)
        first, *others = steps.ways(section.missing)
        expected = _losses(first, network, workload, options)
        section.add("loss", expected.tolist(), f"over {len(expected)} steps")
    for way in others if expected is not None else ():
        with report.section(way.name, f"The losses of {way.name} steps") as section:
            found = _losses(way, network, workload, options)
            errors = (found - expected).abs() / expected
            if not (errors <= _TOLERANCE).all():
                raise RuntimeError(f"the losses are {found.tolist()}, not {expected.tolist()}")
            section.add("largest difference", [100 * float(errors.max())], "%")


def _losses(
    way: type[steps.Eager], network: nn.Module, workload: Workload, options: Options
) -> torch.Tensor:
    """There is no dropout, and plain SGD, since Adam would enlarge the differences in rounding.

    The capture comes in mid-epoch, while the loader has batches in flight.
    """
    network = copy.deepcopy(network).to(options.device)
    step = way(network, torch.optim.SGD(network.parameters(), _RATE))
    batches = epochs(way.loader(workload, options.device))
    losses = [step(batch).clone() for batch in itertools.islice(batches, options.scaled(_STEPS, 3))]
    return torch.stack(losses).cpu()


def run(options: Options, report: Report) -> None:
    """An epoch of eager, compiled and captured steps on a GPU, and the costliest kernels."""
    profiles: dict[str, on_gpu.Profile] = {}
    with report.section("float32", "Training through trim in float32, an epoch") as section:
        if not contenders.has_gpu(options, section):
            return
        workload = graphs.products(graphs.products_folder(options))
        report.describe(workload)
        loaders = {way: way.loader(workload, options.device) for way in steps.ways(section.missing)}
        profiles = _time(section, loaders, workload, options)
    if not profiles:
        return

    fastest = min(section.rows, key=lambda row: row.median).name
    with report.section("kernels", f"The costliest kernels of the {fastest} step") as section:
        _add_kernels(section, profiles[fastest].kernels)
    title = "The same with torch.set_float32_matmul_precision('high'), which is TF32"
    with report.section("tf32", title) as section, on_gpu.tf32():
        _time(section, loaders, workload, options)


def _time(
    section: Section, loaders: dict[type[steps.Eager], Any], workload: Workload, options: Options
) -> dict[str, on_gpu.Profile]:
    profiles = {}
    for way, loader in loaders.items():
        network = model.network(workload, model.WIDTH["cuda"]).to(options.device)
        step, batches = way(network, model.optimizer(network)), contenders.ours(loader).batches
        contender = Contender(way.name, batches, options.device, unit=len(loader), step=step)
        contenders.add_epochs(section, contender, workload, options)
        count = options.scaled(_PROFILED_STEPS, 1)
        profile = on_gpu.profile(map(step, itertools.islice(batches(), count)))
        counts = f"{number(profile.launches)} launches and {number(profile.waits)} host waits"
        busy = f"the GPU works for {number(profile.kernels.total())} µs"
        section.rows[-1].detail, profiles[way.name] = f"a step has {counts}, and {busy}", profile
    section.baseline = steps.Eager.name
    title = model.title(workload, options.device)
    section.notes.append(f"A {title}, with dropout 0.5 and Adam. All figures include the loader.")
    return profiles


def _add_kernels(section: Section, kernels: Counter[str]) -> None:
    for name, microseconds in kernels.most_common(_KERNELS):
        short = name.removeprefix("void ").replace("at::native::", "")[:_NAME_LENGTH]
        share = f"{100 * microseconds / kernels.total():.0f}% of the GPU's work"
        section.add(f"`{short}`", [microseconds], "µs a step", share)
