"""How close a step through `trim` is to its limits. Loading is not timed here.

No model runs untrimmed on a large batch, so the suite is quick to run before and after a change.
"""

import dataclasses
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch_geometric.nn import GAT, GCN, GIN, GraphSAGE

from benchmarks.baselines.matrix_products import MatrixProducts
from benchmarks.harness import contenders, graphs, memory, model
from benchmarks.harness.model import REFERENCE_WIDTH, Trainer, plain_forward, trim_forward
from benchmarks.harness.options import Options
from benchmarks.harness.own_layer import OwnSAGE
from benchmarks.harness.report import Report, Section
from benchmarks.harness.timing import Contender, epochs
from benchmarks.harness.workload import Workload
from benchmarks.suites.fresh_process import call_in_fresh_process

SAGE, OWN, PRODUCTS = "GraphSAGE", "GraphSAGE, own layer", "limit: its matrix products"
_KINDS = {SAGE: GraphSAGE, OWN: OwnSAGE, "GCN": GCN, "GIN": GIN, "GAT": GAT}
_SMALL_WIDTH, _WARM_UP_SEEDS, _MEASURED_STEPS = 64, 8, 3


def run(options: Options, report: Report) -> None:
    """Time steps through trim against their matrix products, for each model and small batches."""
    folder = graphs.products_folder(options)
    workload = graphs.products(folder)
    report.describe(workload)
    loader = workload.loader(options.device)  # keeps the graph for the other loaders
    size = f"of width {REFERENCE_WIDTH} with dropout {model.DROPOUT}"
    with report.section("step", f"A step of GraphSAGE {size}") as section:
        _against_products(section, workload, options)
    with report.section("models", f"A step of each model {size}") as section:
        compared = [_trimmed(name, workload, options, kind) for name, kind in _KINDS.items()]
        contenders.compare(section, compared, workload, options)
        section.baseline = SAGE
        section.at_most("An own layer within 20% of SAGEConv", section.ratio(OWN, SAGE), 1.2)
    del workload, loader
    with report.section("hetero", f"A step of to_hetero(GraphSAGE) {size}") as section:
        typed = graphs.mag_with_features(options)
        section.notes.append(f"On a {typed}.")
        contenders.compare(section, [_trimmed(SAGE, typed, options, GraphSAGE)], typed, options)
        del typed
    with report.section("small", f"A small step of each model of width {_SMALL_WIDTH}") as section:
        _small(section, options)
    with report.section("memory", f"The peak memory of a step of GraphSAGE {size}") as section:
        peaks = call_in_fresh_process(_measure_memory, {}, folder=folder, device=options.device)
        for name, mib in peaks.items():
            section.add(name, [mib], "MiB")
        section.notes.append(
            f"These are a fresh process's first {_MEASURED_STEPS} steps, so buffers that are kept "
            "from step to step count."
        )


def _stepping(
    name: str, step: Callable[[Any], object], workload: Workload, options: Options, **loading: Any
) -> Contender:
    """Return a contender of which only the steps are timed. All get the same batches."""
    loader = workload.loader(options.device, seed=0, prefetch=0, **loading)
    return Contender(name, lambda: epochs(loader), options.device, step=step, times_loading=False)


def _trimmed(
    name: str, workload: Workload, options: Options, kind: Any, width: int = REFERENCE_WIDTH
) -> Contender:
    trainer = Trainer(workload, options.device, trim_forward, width, kind=kind)
    return _stepping(name, trainer, workload, options, defer="x")


def _against_products(section: Section, workload: Workload, options: Options) -> None:
    limit = MatrixProducts(model.network(workload, REFERENCE_WIDTH).to(options.device))
    compared = [
        _trimmed("trim", workload, options, GraphSAGE),
        _stepping(PRODUCTS, limit, workload, options, defer="x"),
    ]
    contenders.compare(section, compared, workload, options)
    section.baseline = PRODUCTS
    section.at_most("Within 2x of its matrix products", section.ratio("trim", PRODUCTS), 2)


def _small(section: Section, options: Options) -> None:
    """Time steps whose cost is Python's. The plain model makes two runs comparable."""
    workload = graphs.small(options)
    section.notes.append(f"On a {workload}.")
    plain = Trainer(workload, options.device, plain_forward, _SMALL_WIDTH)
    compared = [_stepping(f"{SAGE}, without trim", plain, workload, options)]
    compared += [
        _trimmed(name, workload, options, kind, _SMALL_WIDTH) for name, kind in _KINDS.items()
    ]
    contenders.compare(section, compared, workload, options)
    section.baseline = compared[0].name


def _measure_memory(folder: str, device: str) -> dict[str, float]:
    """Return the MiB that the first steps add at their peak. This runs in a fresh process."""
    workload, place = graphs.products(Path(folder)), torch.device(device)
    trainer = Trainer(workload, place, trim_forward, REFERENCE_WIDTH)

    def peak_of_steps(job: Workload) -> dict[str, float]:
        loader = job.loader(place, seed=0, prefetch=0, defer="x")
        batches = list(itertools.islice(epochs(loader), _MEASURED_STEPS))

        def work() -> None:
            while batches:
                trainer(batches.pop())

        with memory.Peak() as process:
            tensors = memory.tensor_peak(work, place)
            return {"tensors": tensors, "resident memory of the host": process.mib()}

    # Steps on a few seeds load the code and the kernels, and leave next to no buffers.
    peak_of_steps(dataclasses.replace(workload, largest_batch=_WARM_UP_SEEDS))
    return peak_of_steps(workload)
