"""Whole epochs of the main workload, which are the first figures wanted from a GPU."""

import itertools

from benchmarks.baselines import plain_torch, pyg
from benchmarks.harness import contenders, graphs, model
from benchmarks.harness.contenders import OURS, add_epochs
from benchmarks.harness.gpu_metrics import add_device_time
from benchmarks.harness.model import trim_to_layer_forward
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report, Section
from benchmarks.harness.timing import Batches, Contender
from benchmarks.harness.workload import Workload

# The goals for an epoch on an H100 or H200.
SAMPLING_MS, LOADER_MS, DEFERRED_MS, TRAINING_MS, TIMES_PYG = 8, 35, 12, 250, 20
FREE_BATCHES = "batches that are already on the GPU"
_KEPT_BATCHES = 8


def run(options: Options, report: Report) -> None:
    """Time whole epochs on a GPU: sampling, the loader and training, against PyG at its best."""
    with report.section("loader", "Whole loader, an epoch") as section:
        if not contenders.has_gpu(options, section):
            return
        workload = graphs.products(graphs.products_folder(options))
        report.describe(workload)
        ours = contenders.ours(workload.loader(options.device))
        add_epochs(section, ours, workload, options)
        expect_epoch(section, section.median(OURS["cuda"]))
        add_epochs(section, plain_torch.contender(workload, options.device), workload, options)
        add_epochs(section, contenders.copy_limit(ours), workload, options)
    if not section.rows:
        return
    with report.section("deferred", 'Whole loader with defer="x", an epoch') as section:
        deferring = contenders.ours(workload.loader(options.device, defer="x"))
        add_epochs(section, deferring, workload, options)
    device_time(workload, options, report)

    name = f"a {model.title(workload, options.device)} with trim_to_layer"
    trainer = model.Trainer(workload, options.device, trim_to_layer_forward)
    with report.section("training", f"Training {name}, an epoch") as section:
        for contender in (ours, _free_batches(ours)):
            add_epochs(section, model.training(contender, trainer), workload, options)
        section.notes.append(f"No loader for PyG can beat the time on {FREE_BATCHES}.")

    # PyG comes last, since it takes longest, and its workers can hang or die.
    best = None
    with report.section("pyg_loader", "PyG's loader at its best, an epoch") as section:
        if pyg.is_available(section):
            report.context["sampler"] = pyg.sampler()
            best = pyg.PyG(workload).search(options, section)[0]
            add_epochs(section, best, workload, options)
            section.notes.append("The copy to the GPU is included, and starting workers is not.")
    if best:
        with report.section("pyg_training", f"Training {name} from it, an epoch") as section:
            add_epochs(section, model.training(best, trainer), workload, options)


def device_time(workload: Workload, options: Options, report: Report) -> None:
    with report.section("device_time", "Sampling and relabelling, device time an epoch") as section:
        if contenders.has_gpu(options, section):
            loader = workload.bare().loader(options.device)
            add_device_time(section, OURS["cuda"], loader, options.rounds)
            section.notes.append("The launch that writes a batch's tensors is not included.")
        claim = f"On an H100, {SAMPLING_MS} ms"
        section.at_most(claim, section.median(OURS["cuda"]), SAMPLING_MS, "ms")


def expect_epoch(section: Section, milliseconds: float | None) -> None:
    section.at_most(f"On an H100, {LOADER_MS} ms an epoch", milliseconds, LOADER_MS, "ms")


def _free_batches(source: Contender) -> Contender:
    """Return a loader that costs nothing, because it repeats a few batches of `source`."""
    kept = source.take(min(_KEPT_BATCHES, source.burst))

    def batches() -> Batches:
        yield from itertools.cycle(kept)

    return Contender(FREE_BATCHES, batches, source.device)
