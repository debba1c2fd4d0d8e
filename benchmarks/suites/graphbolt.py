"""gpusample against DGL's GraphBolt, whose blocks trim a model by design. Both run on the CPU."""

import dataclasses

from benchmarks.baselines import graphbolt
from benchmarks.baselines.graphbolt import NAME, GraphBolt
from benchmarks.harness import contenders, graphs, model
from benchmarks.harness.contenders import OURS
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report, Section
from benchmarks.harness.timing import Contender
from benchmarks.harness.workload import Workload
from gpusample.core.graph import CPU


def run(options: Options, report: Report) -> None:
    """Time sampling, the loader and training on the CPU, against GraphBolt with DGL's layers."""
    about = Section("rival", "The rival")
    if not graphbolt.is_named(options, about):
        return report.add(about)
    options = dataclasses.replace(options, device=CPU)
    folder = graphs.products_folder(options)
    workload = graphs.products(folder)
    report.describe(workload)
    with graphbolt.started(folder, workload, options, about) as rival:
        report.add(about)
        if rival:
            _measure(rival, workload, options, report)
    return None


def _measure(rival: GraphBolt, workload: Workload, options: Options, report: Report) -> None:
    loader = workload.loader(CPU)  # also keeps the graph for the other loaders
    with report.section("sampling", "Sampling alone, one thread each, per batch") as section:
        bare = workload.bare()
        compared = [contenders.ours(bare.loader(CPU, prefetch=0)), rival.loader(gather=False)]
        contenders.compare(section, [*map(contenders.on_one_thread, compared)], bare, options)
        size = rival.check(compared[1], gather=False)
        section.notes.append(f"GraphBolt draws again for nodes that it knows, and has {size}.")
        section.baseline = NAME

    theirs = [rival.loader()]
    with report.section("loader", "Whole loader, per batch") as section:
        theirs = rival.search(options, section)
        for contender in theirs:
            rival.check(contender)
        contenders.compare(section, [contenders.ours(loader), *theirs], workload, options)
        section.notes.append("GraphBolt builds DGL's blocks only in the step, so not here.")
        section.baseline = _fastest(section, NAME)

    size_of_model = f"GraphSAGE of width {model.REFERENCE_WIDTH} with dropout {model.DROPOUT}"
    with report.section("step", f"A step of {size_of_model}, with loading") as section:
        compared = _training(rival, theirs, workload)
        contenders.compare(section, compared, workload, options)
        section.baseline = _fastest(section, NAME)
        ours = _fastest(section, OURS["cpu"])
        section.at_least("3x as fast as GraphBolt", section.ratio(section.baseline, ours), 3)
    if options.whole_epoch and not section.error:
        with report.section("epoch", "One whole epoch, each at its best") as whole:
            best = [each for each in compared if each.name in (ours, section.baseline)]
            model.add_whole_epochs(whole, best, workload)
            whole.baseline = section.baseline


def _training(rival: GraphBolt, theirs: list[Contender], workload: Workload) -> list[Contender]:
    """Return both sides' training, each with and without loading in the background."""
    compared = []
    for prefetch, suffix in ((0, " + trim"), (None, ", prefetching + trim")):
        trainer = model.Trainer(workload, CPU, model.trim_forward, model.REFERENCE_WIDTH)
        loading = contenders.ours(workload.loader(CPU, prefetch=prefetch, defer="x"))
        if prefetch == 0:  # there is no queue to fill
            loading = dataclasses.replace(loading, prefetched=0)
        compared.append(model.training(loading, trainer, suffix))
    rival.load_model(trainer.model)
    return compared + [model.training(each, rival.step, " + DGL's layers") for each in theirs]


def _fastest(section: Section, prefix: str) -> str:
    rows = [row for row in section.rows if row.name.startswith(prefix)]
    return min(rows, key=lambda row: row.median).name
