"""What is lost when the features or the graph do not fit on the GPU."""

import copy
import dataclasses
import gc
import itertools
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.harness import contenders, graphs
from benchmarks.harness.memory import MIB
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report, Section
from benchmarks.harness.timing import epochs, time_in_turns
from benchmarks.harness.workload import Workload
from gpusample.core.graph import CPU
from gpusample.loader.base import engine_of
from gpusample.storage.relations import out_degrees

_CACHED_PERCENT = (1, 2, 5, 10, 20, 30, 50, 75)
_COUNTED_BATCHES = 16
_BUDGET_PERCENT = range(90, 10, -10)


def run(options: Options, report: Report) -> None:
    """Measure the feature cache's hit rate by size, and each memory tier's speed on a GPU."""
    folder = graphs.products_folder(options)
    workload = graphs.products(folder)
    report.describe(workload)
    with report.section("hit_rate", "Hit rate of the feature cache") as section:
        _hit_rates(section, workload)
    with report.section("tiers", "Whole loader under a memory_budget, per batch") as section:
        if contenders.has_gpu(options, section, "Each tier's speed"):
            # Features leave the GPU only if that saves more than the batches in flight take, and at
            # the main workload's batch size those are larger than all the features.
            smaller = workload.in_small_batches()
            section.notes.append(f"{smaller}. Tiers run one after another.")
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "gpusample has too little memory")
                _tiers(section, smaller, folder, options)


def _hit_rates(section: Section, workload: Workload) -> None:
    loader, nodes = workload.bare().loader(CPU), workload.data.num_nodes
    hotness = out_degrees(list(engine_of(loader).graph.relations), nodes)
    ranks = hotness.argsort(descending=True).argsort()
    read = [ranks[batch.n_id] for batch in itertools.islice(epochs(loader), _COUNTED_BATCHES)]
    for percent in _CACHED_PERCENT:
        rows = nodes * percent // 100
        rates = [100 * float((batch < rows).double().mean()) for batch in read]
        size = rows * workload.data.x[0].nbytes / MIB
        section.add(f"{percent}% of the rows cached", rates, "%", f"{size:,.1f} MiB")
    section.notes.append("Counted from CPU batches, which are the same as a GPU's.")


def _tiers(section: Section, workload: Workload, folder: Path, options: Options) -> None:
    """Time a loader in each memory tier that a shrinking budget leads to.

    Loaders over one tensor share its cache, so only one may be alive at a time.
    """

    def measure(workload: Workload, budget: int | None, note: str = "") -> tuple[int, bool] | None:
        """Time a new tier. Return the planned bytes, and whether x is on the host."""
        gc.collect()
        if (loader := _fitting(workload, options.device, budget)) is None:
            return None
        memory, name = engine_of(loader).memory_plan, _tier(loader) + note
        store = _features(loader)
        if section.median(name) is None:
            contender = contenders.ours(loader)
            contenders.check_batches(contender, workload)
            (times,) = time_in_turns([contender], options)
            detail = f"budget {budget / MIB:,.1f} MiB" if budget else "no budget"
            hits = f", hit rate {store.cache.hit_rate():.1%}" if store.cache else ""
            section.add(name, times, "ms", detail + hits)
        items = memory.graph, memory.inputs, *memory.items.values()
        size = sum(i.size for i in items) + memory.placement.workspace + memory.placement.batches
        return size, store.where.startswith("host")

    everything = measure(workload, None)
    assert everything
    section.baseline = section.rows[0].name
    budgets = [everything[0] * percent // 100 for percent in _BUDGET_PERCENT]
    hosting = []  # the budgets that put the features on the host
    for budget in budgets:
        found = measure(workload, budget)
        if found and found[1]:
            hosting.append(budget)
    if not hosting:
        section.missing["Features on the host"] = "No budget led there; use a larger --scale."
        return
    data = copy.copy(workload.data)
    data.x = torch.from_numpy(np.load(folder / "x.npy", mmap_mode="c"))
    measure(dataclasses.replace(workload, data=data), hosting[0], "; x is a mapped file")


def _fitting(workload: Workload, device: torch.device, budget: int | None) -> Any:
    """Return a loader within the budget, without prefetching if need be, or None."""
    for prefetch in (None, 0):
        try:
            return workload.loader(device, memory_budget=budget, prefetch=prefetch)
        except torch.OutOfMemoryError:
            if budget is None:
                raise
    return None


def _features(loader: Any) -> Any:
    return next(s for a, s in engine_of(loader).stores.items() if a.value is loader.data.x)


def _tier(loader: Any) -> str:
    engine, store = engine_of(loader), _features(loader)
    cached = (
        f", {len(store.cache.rows) / len(store.cache.places):.0%} cached" if store.cache else ""
    )
    graph = "host" if engine.memory_plan.graph_on_host else loader.device
    group = "prefetch=0" if loader.prefetch == 0 else f"groups of {engine.buffer_sizes.group_size}"
    return f"graph on {graph}; x on {store.where}{cached}; {group}"
