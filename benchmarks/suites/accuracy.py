"""Whether a model learns as well from our batches as from PyG's."""

import contextlib
import itertools
import math
import statistics

import torch
from torch import Tensor
from torch_geometric.data import Data

from benchmarks import contenders, pyg
from benchmarks.model import Trainer
from benchmarks.options import Options
from benchmarks.report import Report, Section
from benchmarks.timing import Contender
from benchmarks.workload import Workload
from examples.common import roc_auc
from gpusample import datasets

_SEEDS, _STEPS, _EVALUATIONS = 5, 150, 5
_FANOUTS, _BATCH_SIZE, _WIDTH, _RATE = [10, 10], 256, 64, 0.01
_NOISE = 2.31  # standard errors: Student's t at 95%, with 8 degrees of freedom


def run(options: Options, report: Report) -> None:
    """Test scores over 5 seeds with each loader, on the --npz graphs or a synthetic one."""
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
            dataset = datasets.npz(path) if path else datasets.synthetic(nodes, 20 * nodes)
            _compare(section, dataset, steps, options)


def _compare(section: Section, dataset: datasets.Dataset, steps: int, options: Options) -> None:
    graph, splits = dataset.data, (dataset.train_idx, dataset.val_idx, dataset.test_idx)
    if not (isinstance(graph, Data) and "x" in graph and "y" in graph and all(map(len, splits))):
        raise ValueError(f"{dataset.name} must be homogeneous, with features, labels and a split")
    data = Data(x=graph.x.float(), edge_index=graph.edge_index, y=graph.y)
    workload = Workload(dataset.name, data, _FANOUTS, dataset.train_idx, _BATCH_SIZE)
    field = {"gpusample": contenders.ours(workload.loader(options.device))}
    if pyg.is_here(section):
        field[pyg.NAME] = pyg.PyG(workload).loader(options.device)
    runs = {}
    for name, contender in field.items():
        contenders.checked(contender, workload)
        runs[name] = [_train(contender, workload, dataset, steps, seed) for seed in range(_SEEDS)]

    for metric in runs["gpusample"][0]:
        means, variance = [], 0.0
        for name, results in runs.items():
            scores = [result[metric] for result in results]
            means.append(statistics.fmean(scores))
            variance += statistics.variance(scores) / _SEEDS
            detail = f"mean {means[-1]:.2f}, standard deviation {statistics.stdev(scores):.2f}"
            section.add(f"{metric}, {name}", scores, "%", detail)
        noise = _NOISE * math.sqrt(variance)
        gap = abs(means[0] - means[1]) if len(means) > 1 else None
        claim = f"Mean {metric} equals PyG's within noise"
        section.at_most(claim + f" ({noise:.2f} points)" * (gap is not None), gap, noise, "points")


def _train(
    contender: Contender, workload: Workload, dataset: datasets.Dataset, steps: int, seed: int
) -> dict[str, float]:
    torch.manual_seed(seed)
    data, device = workload.data, contender.device
    trainer = Trainer(workload, device, trim=True, width=_WIDTH, rate=_RATE)
    results = []
    with contextlib.closing(contender.batches()) as batches:
        for _ in range(_EVALUATIONS):
            trainer.model.train()
            for batch in itertools.islice(batches, steps // _EVALUATIONS):
                trainer(batch)
            with torch.no_grad():
                out = trainer.model.eval()(data.x.to(device), data.edge_index.to(device)).cpu()
            results.append(
                [_scores(out[ids], data.y[ids]) for ids in (dataset.val_idx, dataset.test_idx)]
            )
    return max(results, key=lambda pair: pair[0].get("ROC AUC", pair[0]["accuracy"]))[1]


def _scores(out: Tensor, labels: Tensor) -> dict[str, float]:
    scores = {"accuracy": 100 * float((out.argmax(1) == labels).double().mean())}
    if out.size(1) == 2:
        margins = out[:, 1] - out[:, 0]
        scores["ROC AUC"] = 100 * roc_auc(margins[labels == 1], margins[labels != 1])
    return scores
