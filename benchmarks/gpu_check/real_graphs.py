"""Training on real graphs on a GPU, from batches that equal the CPU's."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from benchmarks.gpu_check import cpu_equality
from benchmarks.harness import contenders, graphs, model
from benchmarks.harness.model import Trainer, trim_forward
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report, Section
from benchmarks.harness.timing import epochs, now
from gpusample import datasets, inference


class Recipe(NamedTuple):
    """How GraphSAGE is trained, with a layer for each hop."""

    fanouts: list[int]
    batch_size: int
    width: int
    rate: float
    steps: int


_SMALL = Recipe([10, 10], 256, 64, 0.01, 150)
_PRODUCTS = Recipe(graphs.FANOUTS, graphs.BATCH_SIZE, 256, 0.003, 20 * 192)  # OGB's, for 20 epochs


def run(options: Options, report: Report) -> None:
    """Check batches against the CPU's, then train on the --npz graphs and ogbn-products."""
    named = list(_graphs(options))
    if not (options.on_gpu and named):
        with report.section("graphs", "Real graphs") as section:
            if contenders.has_gpu(options, section):
                section.missing["Real graphs"] = "Name some with --npz, --root or --download."
        return
    report.context["graph"] = ", ".join(name for name, _, _ in named)
    for name, read, recipe in named:
        with report.section(name, f"GraphSAGE on {name}") as section:
            _train(section, read(), recipe, options)


def _graphs(options: Options) -> Iterator[tuple[str, Callable[[], datasets.Dataset], Recipe]]:
    for path in options.npz:
        yield path.name, functools.partial(graphs.read_npz, path), _SMALL
    if graphs.has_products(options):
        yield graphs.PRODUCTS, functools.partial(graphs.read_products, options), _PRODUCTS


def _train(section: Section, dataset: datasets.Dataset, recipe: Recipe, options: Options) -> None:
    workload, device = (
        graphs.labelled_workload(dataset, recipe.fanouts, recipe.batch_size),
        options.device,
    )
    cpu_equality.compare(section, cpu_equality.TABLES["defaults"], workload, options)

    trainer = Trainer(workload, device, trim_forward, recipe.width, recipe.rate)
    loader, steps = workload.loader(device, seed=0, defer="x"), options.scaled(recipe.steps, 2)
    begin = now(device)
    for batch in itertools.islice(epochs(loader), steps):
        trainer(batch)
    section.add(f"{steps:,} eager steps through trim", [now(device) - begin], "s")

    out: Any = inference(trainer.model, workload.data, progress=False)
    out = (out[workload.seed_type] if workload.seed_type else out).cpu()
    labels = workload.seed_store(workload.data).y
    for split, ids in (("validation", dataset.val_idx), ("test", dataset.test_idx)):
        for metric, score in model.metrics(out[ids], labels[ids]).items():
            section.add(f"{split} {metric}", [score], "%")
    section.notes.append(f"{workload}; width {recipe.width}. Scores are those after the last step.")
