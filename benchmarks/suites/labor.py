"""When `strategy="labor"` pays: smaller batches, against reading every edge of a row."""

import dataclasses

import torch

from benchmarks.harness import contenders, graphs, model
from benchmarks.harness.model import Trainer, trim_forward
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report
from benchmarks.harness.timing import Contender
from benchmarks.harness.workload import Workload

_STRATEGIES, _FEATURES, _WIDTH, _COUNTED = ("uniform", "labor"), (100, 768), 256, 4


def run(options: Options, report: Report) -> None:
    """Compare LABOR with uniform sampling: nodes, loader and step, at 100 and 768 features."""
    workload = graphs.products(graphs.products_folder(options))
    report.describe(workload)
    kept = [_contender(workload, name, options) for name in _STRATEGIES]  # keeps the graph alive
    with report.section("nodes", "Nodes in a batch") as section:
        for own in kept:
            section.add(own.name, [batch.num_nodes for batch in own.take(_COUNTED)], "nodes")
        section.at_most("At most 60% of the nodes", section.ratio("labor", "uniform"), 0.6)

    for features in _FEATURES:
        if workload.data.x.size(1) != features:
            rows = workload.data.x
            workload.data.x = rows[:, torch.arange(features) % rows.size(1)]
        with report.section(f"loader_{features}", f"The loader, {features} features") as section:
            compared = [_contender(workload, name, options) for name in _STRATEGIES]
            contenders.compare(section, compared, workload, options)
            section.baseline = "uniform"
        title = f"A step of GraphSAGE of width {_WIDTH} through trim, {features} features"
        with report.section(f"step_{features}", title) as section:
            compared = [
                dataclasses.replace(
                    _contender(workload, name, options, defer="x"),
                    step=Trainer(workload, options.device, trim_forward, _WIDTH),
                )
                for name in _STRATEGIES
            ]
            model.compare(section, compared, workload, options)
            section.baseline = "uniform"


def _contender(
    workload: Workload, strategy: str, options: Options, defer: str | None = None
) -> Contender:
    """Return a loader with this strategy as a contender.

    On a CPU nothing is prefetched, so that one batch of wide rows is alive at a time.
    """
    ahead = None if options.on_gpu else 0
    loader = workload.loader(options.device, seed=0, prefetch=ahead, strategy=strategy, defer=defer)
    return dataclasses.replace(contenders.ours(loader), name=strategy)
