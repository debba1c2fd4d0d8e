"""What `trim` does for a training step, against the plain model and PyG's `trim_to_layer`."""

import dataclasses
import itertools
from typing import Any

import torch
from torch import nn
from torch_geometric.nn import GAT, GCN, GraphSAGE

from benchmarks.baselines import plain_torch, pyg
from benchmarks.harness import chart, contenders, graphs, model
from benchmarks.harness.memory import tensor_peak
from benchmarks.harness.model import (
    Trainer,
    handwritten_forward,
    plain_forward,
    trim_forward,
    trim_to_layer_forward,
)
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report, Section
from benchmarks.harness.timing import Contender, epochs, now
from benchmarks.harness.workload import Workload

_PLAIN, _TO_LAYER, _BY_HAND, _TRIM = "plain model", "trim_to_layer", "written by hand", "trim"
_FORWARDS = {
    _PLAIN: plain_forward,
    _TO_LAYER: trim_to_layer_forward,
    _BY_HAND: handwritten_forward,
    _TRIM: trim_forward,
}
_WIDTH, _SMALL_WIDTH, _PADDED_BATCHES, _CHECKED_SEEDS = 256, 64, 48, 8
_TOLERANCE = 1e-2  # of the largest score. A GPU may multiply in TF32.


def run(options: Options, report: Report) -> None:
    """Time training with trim, against the plain model, trim_to_layer and code by hand."""
    workload = graphs.products(graphs.products_folder(options))
    report.describe(workload)
    padded = workload.loader(options.device, pad=True, seed=0, defer="x")  # also keeps the graph
    size = f"of width {_WIDTH}, with sampling and the gather"
    with report.section("step", f"A step of GraphSAGE {size}") as section:
        _step(section, workload, options)
    with report.section("memory", "The tensors of such a step, at their peak") as section:
        _memory(section, workload, options)
    for key, kind, bound in (("gcn", GCN, 3), ("gat", GAT, 5)):
        with report.section(key, f"A step of {key.upper()} {size}") as section:
            _against_pyg(section, workload, kind, bound, options)
    with report.section("padding", "Padding, as a share of a padded batch") as section:
        _waste(section, padded)
    compared = []
    with report.section("training", f"An epoch of GraphSAGE of width {_WIDTH}") as section:
        compared = _epoch(section, workload, padded, options)
    how = "timed whole" if options.whole_epoch else "at the rate of the steps timed"
    with report.section("epoch", f"An epoch, {how}") as whole:
        if options.whole_epoch:
            model.add_whole_epochs(whole, compared, workload)
        else:
            for row in section.rows:
                whole.add(row.name, [step * workload.epoch / 1e3 for step in row.samples], "s")
        whole.baseline = section.baseline
    panel = f"An epoch of {workload.epoch} steps, {how}"
    chart.draw(report, f"Training GraphSAGE on the {workload.name}", {"epoch": panel})
    del workload, padded, compared
    with report.section("hetero", f"A step of to_hetero(GraphSAGE) {size}") as section:
        typed = graphs.mag_with_features(options)
        section.notes.append(f"On a {typed}.")
        _against_pyg(section, typed, GraphSAGE, 3, options)
    with report.section("small", f"A small step of GraphSAGE of width {_SMALL_WIDTH}") as section:
        _small(section, options)


def _stepping(
    name: str, workload: Workload, options: Options, kind: Any = GraphSAGE, width: int = _WIDTH
) -> Contender:
    """Return a contender that trains with the forward pass of this name.

    On a CPU nothing is prefetched, so there is no queue to fill.
    """
    ahead = None if options.on_gpu else 0
    defer = "x" if name in (_TRIM, _BY_HAND) else None
    loader = workload.loader(options.device, seed=0, prefetch=ahead, defer=defer)
    trainer = Trainer(workload, options.device, _FORWARDS[name], width, kind=kind)
    return dataclasses.replace(contenders.ours(loader), name=name, step=trainer, prefetched=0)


def _inexact(names: list[str], workload: Workload, kind: Any, options: Options) -> list[str]:
    """Return the forward passes whose scores for a few seeds are not the plain model's."""
    few = dataclasses.replace(workload, largest_batch=_CHECKED_SEEDS)
    batch = next(iter(few.loader(options.device, seed=0, prefetch=0)))
    network: nn.Module = model.network(workload, _SMALL_WIDTH, kind).to(options.device).eval()
    with torch.no_grad():
        expected = plain_forward(network, workload)(batch)
        errors = {name: _FORWARDS[name](network, workload)(batch) - expected for name in names}
    limit = _TOLERANCE * expected.abs().max()
    wrong = [name for name, error in errors.items() if not error.abs().max() <= limit]
    if {*wrong} - {_TO_LAYER}:
        raise RuntimeError(f"the scores of {wrong} are not the plain model's")
    return wrong


def _step(section: Section, workload: Workload, options: Options) -> None:
    if _inexact([*_FORWARDS], workload, GraphSAGE, options):
        raise RuntimeError(f"the scores of {_TO_LAYER} are not the plain model's")
    compared = [_stepping(name, workload, options) for name in _FORWARDS]
    model.compare(section, compared, workload, options)
    section.baseline = _PLAIN
    section.at_least("12x as fast as the plain model", section.ratio(_PLAIN, _TRIM), 12)
    section.at_least("4.5x as fast as trim_to_layer", section.ratio(_TO_LAYER, _TRIM), 4.5)
    section.at_most("Within 10% of the same by hand", section.ratio(_TRIM, _BY_HAND), 1.1)


def _memory(section: Section, workload: Workload, options: Options) -> None:
    for name in (_TO_LAYER, _TRIM):
        contender = _stepping(name, workload, options)
        contender.take(1)  # so that the loader has its workspace

        def work(contender: Any = contender) -> None:
            contender.step(*contender.take(1))

        section.add(name, [tensor_peak(work, options.device)], "MiB")
    section.at_most("A third of trim_to_layer's", section.ratio(_TRIM, _TO_LAYER), 1 / 3)


def _against_pyg(
    section: Section, workload: Workload, kind: Any, bound: int, options: Options
) -> None:
    """Time `trim` against PyG's fastest exact forward pass.

    `trim_to_layer` always beats the plain model, so it is the baseline wherever it is exact.
    """
    baseline = _PLAIN if _inexact([_TO_LAYER, _TRIM], workload, kind, options) else _TO_LAYER
    if baseline == _PLAIN:
        section.notes.append("trim_to_layer changes this model's scores, so it does not count.")
    compared = [_stepping(name, workload, options, kind) for name in (baseline, _TRIM)]
    model.compare(section, compared, workload, options)
    section.baseline = baseline
    claim = f"{bound}x as fast as PyG's fastest exact forward pass"
    section.at_least(claim, section.ratio(baseline, _TRIM), bound)


def _small(section: Section, options: Options) -> None:
    workload = graphs.small(options)
    section.notes.append(f"On a {workload}.")
    compared = [_stepping(name, workload, options, width=_SMALL_WIDTH) for name in (_PLAIN, _TRIM)]
    contenders.compare(section, compared, workload, options)
    section.baseline = _PLAIN
    section.at_least("No slower than the plain model", section.ratio(_PLAIN, _TRIM), 1)


def _epoch(section: Section, workload: Workload, padded: Any, options: Options) -> list[Contender]:
    def training(contender: Contender, name: str, suffix: str = "") -> Contender:
        trainer = Trainer(workload, options.device, _FORWARDS[name], _WIDTH)
        return model.training(contender, trainer, f" + {name}{suffix}")

    compared = []
    if pyg.is_available(section):
        compared.append(training(pyg.PyG(workload).search(options, section)[0], _TO_LAYER))
    elif options.on_gpu:
        compared.append(training(plain_torch.contender(workload, options.device), _TO_LAYER))
    # A padded batch is the same sample, but the check takes no padding.
    fixed = dataclasses.replace(contenders.ours(padded), as_data=None)
    compared += [
        training(contenders.ours(workload.loader(options.device, defer="x")), _TRIM),
        *_compiled(section, training(fixed, _TRIM, " + pad + torch.compile")),
    ]
    model.compare(section, compared, workload, options)
    section.baseline = compared[0].name
    return compared


def _waste(section: Section, loader: Any) -> None:
    shares: dict[str, list[float]] = {"nodes": [], "edges": []}
    shapes = set()
    for batch in itertools.islice(epochs(loader), min(_PADDED_BATCHES, 2 * len(loader))):
        shapes.add((*batch.num_sampled_nodes, *batch.num_sampled_edges))
        for name, mask in (("nodes", batch.pad_node_mask), ("edges", batch.pad_edge_mask)):
            shares[name].append(100 * (1 - int(mask.sum()) / len(mask)))
    for name, values in shares.items():
        section.add(name, values, "%")
        section.at_most(f"At most 15% of the {name}", section.median(name), 15, "%")
    section.notes.append(f"Distinct shapes in {len(shares['nodes'])} batches: {len(shapes)}.")


def _compiled(section: Section, contender: Contender) -> list[Contender]:
    trainer, (batch,), start = contender.step, contender.take(1), now(contender.device)
    assert isinstance(trainer, Trainer)
    try:
        trainer.compile()
        trainer(batch)
    except Exception as error:  # torch has many ways to say that it lacks a compiler
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        section.missing[contender.name] = f"It needs a C++ compiler, and Triton on a GPU ({cause})."
        return []
    seconds = now(contender.device) - start
    section.notes.append(f"Compiling took {seconds:.0f} s, which is not counted.")
    return [contender]
