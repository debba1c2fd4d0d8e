"""A loader's memory plan, against what torch's allocator has really handed out."""

import gc
import warnings
from typing import Any

import torch

from benchmarks.harness import contenders, graphs
from benchmarks.harness.gpu_metrics import planned_bytes
from benchmarks.harness.memory import MIB
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report, Section
from benchmarks.harness.workload import Workload

_CASES: dict[str, dict[str, Any]] = {
    "defaults": {},
    "edge_ids=False": {"edge_ids": False},
    "pad=True": {"pad": True},
    "disjoint=True": {"disjoint": True},
}
_BUDGET_PERCENT = (85, 70, 45)  # of the plan with no budget


def run(options: Options, report: Report) -> None:
    """Check that the allocator's peak on a GPU stays within the memory plan."""
    with report.section("peak", "Peak device memory, from set-up to an epoch's end") as section:
        if not contenders.has_gpu(options, section):
            return
        workload = graphs.products(graphs.twin_folder(options))
        report.describe(workload)
        for name, arguments in _CASES.items():
            _measure(section, name, workload, options.device, arguments)

        small = workload.in_small_batches()
        name = f"batch size {small.batch_size}"
        planned = _measure(section, name, small, options.device, {})
        for percent in _BUDGET_PERCENT:
            budget = planned * percent // 100
            label = f"{name}, memory_budget of {budget / MIB:,.1f} MiB"
            _measure(section, label, small, options.device, {"memory_budget": budget})

        section.notes.append("Reserved memory adds the allocator's cache, which is in no plan.")
        if over := [target.claim for target in section.targets if not target.holds]:
            raise RuntimeError(f"the peak is too high for these targets: {over}")


def _measure(
    section: Section, name: str, workload: Workload, device: torch.device, arguments: dict[str, Any]
) -> int:
    """Add a loader's peak memory and its targets to the section. Return the planned bytes."""
    gc.collect()  # or the last loader would share its graph with this one
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    allocated, reserved = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)

    def peak() -> int:
        return torch.cuda.max_memory_allocated(device) - allocated

    budget = arguments.get("memory_budget")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "gpusample has too little memory")
            loader = workload.loader(device, seed=0, **arguments)
    except torch.OutOfMemoryError:
        if budget is None:
            raise
        section.missing[name] = "The loader finds no plan for so little."
        return 0
    set_up, planned = peak(), planned_bytes(loader)
    torch.cuda.reset_peak_memory_stats(device)
    for _batch in loader:  # held while the next is made, as in training
        pass
    reserved = torch.cuda.memory_reserved(device) - reserved
    sizes = {"planned": planned, "in set-up": set_up, "reserved": reserved}
    detail = ", ".join(f"{size / MIB:,.1f} MiB {what}" for what, size in sizes.items())
    section.add(name, [peak() / MIB], "MiB", detail)
    section.at_most(f"An epoch is within the plan: {name}", peak() / planned, 1)
    if budget:  # the scratch memory of set-up is no part of a plan, but a budget covers it
        section.at_most(f"All is within the budget: {name}", max(set_up, peak()) / budget, 1)
    return planned
