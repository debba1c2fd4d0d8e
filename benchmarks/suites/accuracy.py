"""Whether a model learns as well from our batches as from PyG's, and with `trim` as without."""

import contextlib
import copy
import functools
import itertools
import math
import statistics
from typing import Any

import torch
from torch_geometric.nn import GraphSAGE

from benchmarks.baselines import pyg
from benchmarks.harness import contenders, graphs, model
from benchmarks.harness.contenders import PYG
from benchmarks.harness.model import Trainer, on_all_nodes, plain_forward, trim_forward
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report, Section
from benchmarks.harness.timing import Contender
from benchmarks.harness.workload import Workload
from gpusample import datasets, trim

_OURS, _TRIM, _LABOR = "gpusample", "gpusample + trim", "gpusample, labor"
_NORM, _INEXACT = "batch norm", "batch norm, exact=False"
_CLAIMS = {  # each contender, with the one that it is compared with
    (PYG, _OURS): "equals PyG's",
    (_TRIM, _OURS): "is the same with trim",
    (_LABOR, _OURS): "is the same with LABOR",
    (_INEXACT, _NORM): "with batch norm is the same with exact=False",
}
_SEEDS, _STEPS, _EVALUATIONS = 5, 150, 5
_FANOUTS, _BATCH_SIZE, _WIDTH, _RATE = [10, 10], 256, 64, 0.01
_NOISE = 2.31  # standard errors: Student's t at 95%, with 8 degrees of freedom


def run(options: Options, report: Report) -> None:
    """Compare test scores over 5 seeds with trim, LABOR and PyG's loader, on the --npz graphs."""
    steps = _EVALUATIONS * options.scaled(_STEPS // _EVALUATIONS, 1)
    report.describe(
        f"2-layer GraphSAGE of width {_WIDTH}, fanouts {_FANOUTS}, batch size {_BATCH_SIZE}, "
        f"{steps} steps. Scores come from the whole graph, at the best of {_EVALUATIONS} "
        "validations."
    )
    for path in options.npz or [None]:
        name = path.stem if path else "synthetic"
        with report.section(name, f"Test scores on {name}, over {_SEEDS} seeds") as section:
            nodes = options.scaled(20_000)
            dataset = graphs.read_npz(path) if path else datasets.synthetic(nodes, 20 * nodes)
            _compare(section, dataset, steps, options)


def _compare(section: Section, dataset: datasets.Dataset, steps: int, options: Options) -> None:
    workload, device = graphs.labelled_workload(dataset, _FANOUTS, _BATCH_SIZE), options.device
    compared = {
        _TRIM: (contenders.ours(workload.loader(device, defer="x")), trim_forward),
        _OURS: (contenders.ours(workload.loader(device)), plain_forward),
        _LABOR: (contenders.ours(workload.loader(device, strategy="labor")), plain_forward),
    }
    if pyg.is_available(section):
        compared[PYG] = pyg.PyG(workload).loader(device), plain_forward
    if workload.seed_type is None:
        compared[_NORM] = compared[_OURS]
        compared[_INEXACT] = compared[_TRIM][0], lambda network, _: trim(network, exact=False)
    runs: dict[str, list[dict[str, float]]] = {}
    for name, (contender, make_forward) in compared.items():
        contenders.check_batches(contender, workload)
        kind: Any = functools.partial(GraphSAGE, norm="batch_norm" if _NORM in name else None)
        runs[name] = []
        for seed in range(_SEEDS):
            torch.manual_seed(seed)
            trainer = Trainer(workload, contender.device, make_forward, _WIDTH, _RATE, kind)
            runs[name].append(_train(contender, trainer, workload, dataset, steps))

    for metric in runs[_OURS][0]:
        scores = {name: [result[metric] for result in results] for name, results in runs.items()}
        for name, own in scores.items():
            mean, deviation = statistics.fmean(own), statistics.stdev(own)
            detail = f"mean {mean:.2f}, standard deviation {deviation:.2f}"
            section.add(f"{metric}, {name}", own, "%", detail)
        for (other, base), claim in _CLAIMS.items():
            if base not in scores:
                continue
            claim, gap, noise = f"Mean {metric} {claim} within noise", None, 0.0
            if other in scores:
                pair = scores[base], scores[other]
                noise = _NOISE * math.sqrt(sum(map(statistics.variance, pair)) / _SEEDS)
                gap = abs(statistics.fmean(pair[0]) - statistics.fmean(pair[1]))
                claim += f" ({noise:.2f} points)"
            section.at_most(claim, gap, noise, "points")


def _train(
    contender: Contender,
    trainer: Trainer,
    workload: Workload,
    dataset: datasets.Dataset,
    steps: int,
) -> dict[str, float]:
    """Train a new model, and return its test scores at the best validation."""
    whole = copy.copy(workload.data).to(contender.device)
    labels, results = workload.seed_store(workload.data).y, []
    with contextlib.closing(contender.batches()) as batches:
        for _ in range(_EVALUATIONS):
            trainer.model.train()
            for batch in itertools.islice(batches, steps // _EVALUATIONS):
                trainer(batch)
            with torch.no_grad():
                out = on_all_nodes(trainer.model.eval(), whole, workload).cpu()
            results.append(
                [
                    model.metrics(out[ids], labels[ids])
                    for ids in (dataset.val_idx, dataset.test_idx)
                ]
            )
    return max(results, key=lambda pair: pair[0].get("ROC AUC", pair[0]["accuracy"]))[1]
