"""What `inference` takes for a whole graph, against code by hand and against DGL."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

from benchmarks.baselines import graphbolt, sparse_product
from benchmarks.harness import graphs, model
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report, Section
from benchmarks.harness.timing import now
from benchmarks.harness.workload import Workload
from gpusample import inference

OURS, PRODUCT, BAGS = "gpusample", "by hand, with a sparse product", "by hand, with embedding_bag"
_ENOUGH_SECONDS = 30  # of one contender's runs, after which it gets no further round
_TOLERANCE = 1e-2  # of the largest score. A GPU may multiply in TF32.
_WARM_UP_NODES = 64


def run(options: Options, report: Report) -> None:
    """Time inference on the whole graph, against a sparse product by hand and against DGL."""
    folder = graphs.products_folder(options)
    workload = graphs.products(folder)
    report.describe(workload)
    network = model.network(workload, model.REFERENCE_WIDTH).to(options.device).eval()
    title = f"GraphSAGE of width {model.REFERENCE_WIDTH} on all nodes"
    with (
        report.section("inference", title) as section,
        graphbolt.started(folder, workload, options, section) as rival,
    ):
        ways = _ways(network, workload, options)
        expected = ways[BAGS]()
        if rival:
            rival.load_model(network)
            ways |= rival.inferences()
            section.notes.append("DGL runs on the CPU.")

        def check(name: str, scores: Tensor | None) -> None:
            found = rival.scores() if rival and scores is None else scores
            _check(name, found, expected)

        _compare(section, ways, check, options)
        section.notes.append("Only gpusample's time includes sorting the edges.")
        section.baseline = PRODUCT
        section.at_most("Within 1.3x of the sparse product", section.ratio(OURS, PRODUCT), 1.3)


def _ways(network: Any, workload: Workload, options: Options) -> dict[str, Callable[[], Any]]:
    data, few = workload.data, torch.arange(_WARM_UP_NODES)
    ring = Data(x=data.x[few], edge_index=torch.stack([few.roll(1), few]))
    inference(network, ring, progress=False)  # compiles the kernels
    x = data.x.to(options.device)
    graph = sparse_product.WholeGraph(data.edge_index.to(options.device), data.num_nodes)
    return {
        PRODUCT: functools.partial(sparse_product.scores, network, x, graph.mean_by_product),
        BAGS: functools.partial(sparse_product.scores, network, x, graph.mean_by_bags),
        OURS: functools.partial(inference, network, data, progress=False),
    }


def _check(name: str, scores: Tensor | None, expected: Tensor) -> None:
    if scores is None or scores.shape != expected.shape:
        raise RuntimeError(f"{name} does not give a row of scores for each node")
    error = (scores.to(expected.device) - expected).abs().max()
    if not error <= _TOLERANCE * expected.abs().max():
        raise RuntimeError(f"the scores of {name} are off by {float(error):.3g}")


def _compare(
    section: Section,
    ways: Mapping[str, Callable[[], Any]],
    check: Callable[[str, Any], None],
    options: Options,
) -> None:
    """Time the ways in turns, and check what each gives in its first round."""
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(options.rounds):
        for name, way in ways.items():
            if sum(times[name]) < _ENOUGH_SECONDS:
                start = now(options.device)
                scores = way()
                times[name].append(now(options.device) - start)
                if len(times[name]) == 1:
                    check(name, scores)
                del scores
    for name, seconds in times.items():
        section.add(name, seconds, "s")
