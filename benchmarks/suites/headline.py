"""Whole epochs of the main workload, which are the first figures wanted from a GPU."""

import time

from benchmarks import contenders, graphs, model, on_gpu, pyg, ways
from benchmarks.contenders import OURS
from benchmarks.options import Options
from benchmarks.report import Report, Section
from benchmarks.timing import Contender, turn, warm_up
from benchmarks.workload import Workload

SAMPLING_MS, LOADER_MS = 15, 50  # the targets for an epoch on an H100
_ENOUGH_SECONDS = 15  # of one contender's epochs, after which it gets no further round


def run(options: Options, report: Report) -> None:
    """Whole epochs on a GPU: sampling, the loader and training, against PyG at its best."""
    with report.section("loader", "Whole loader, an epoch") as section:
        if not contenders.has_gpu(options, section):
            return
        workload = graphs.products(graphs.products_folder(options))
        report.describe(workload)
        field = [contenders.ours(workload.loader(options.device))]
        _add_epochs(section, field[0], workload, options)
        expect_epoch(section, section.median(OURS["cuda"]))
        field.append(contenders.plain_torch(workload, options.device))
        for rival in (field[1], contenders.copy_limit(field[0])):
            _add_epochs(section, rival, workload, options)
    if not section.rows:
        return
    device_time(workload, options, report)

    network = f"a {model.title(workload, options.device)}"
    with report.section("trim", f"Training {network} through trim, an epoch") as section:
        deferring = contenders.ours(workload.loader(options.device, defer="x"))
        fast = model.Trainer(workload, options.device, ways.trimmed)
        _add_epochs(section, model.training(deferring, fast), workload, options)

    name = f"{network} with trim_to_layer"
    trainer = model.Trainer(workload, options.device, ways.to_layer)
    with report.section("training", f"Training {name}, an epoch") as section:
        for contender in field:
            _add_epochs(section, model.training(contender, trainer), workload, options)

    # PyG comes last, since it takes longest, and its workers can hang or die.
    best = None
    with report.section("pyg_loader", "PyG's loader at its best, an epoch") as section:
        if pyg.is_here(section):
            report.context["sampler"] = pyg.sampler()
            best = pyg.PyG(workload).search(options, section)[0]
            _add_epochs(section, best, workload, options)
            section.notes.append("The copy to the GPU is included, and starting workers is not.")
    if best:
        with report.section("pyg_training", f"Training {name} from it, an epoch") as section:
            _add_epochs(section, model.training(best, trainer), workload, options)


def device_time(workload: Workload, options: Options, report: Report) -> None:
    with report.section("device_time", "Sampling and relabelling, device time an epoch") as section:
        if contenders.has_gpu(options, section):
            loader = workload.bare().loader(options.device)
            on_gpu.add_device_time(section, OURS["cuda"], loader, options.rounds)
            section.notes.append("The launch that writes a batch's tensors is not included.")
        claim = f"On an H100, {SAMPLING_MS} ms"
        section.at_most(claim, section.median(OURS["cuda"]), SAMPLING_MS, "ms")


def expect_epoch(section: Section, milliseconds: float | None) -> None:
    section.at_most(f"On an H100, {LOADER_MS} ms an epoch", milliseconds, LOADER_MS, "ms")


def _add_epochs(
    section: Section, contender: Contender, workload: Workload, options: Options
) -> None:
    size = None if contender.step else contenders.checked(contender, workload)
    if not contender.lead:  # or each turn warms up by itself
        warm_up(contender, options.seconds)
    times, begin = [], time.monotonic()
    for _ in range(options.rounds):
        times.append(1e3 * workload.epoch * turn(contender, workload.epoch))
        if time.monotonic() - begin > _ENOUGH_SECONDS:
            break
    section.add(contender.name, times, "ms", f"{size} a batch" if size else "")
