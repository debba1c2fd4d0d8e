"""Whether the cost follows the sample, and not the graph."""

import statistics

from benchmarks.baselines import pyg
from benchmarks.harness import contenders, graphs
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report, number
from benchmarks.harness.timing import Contender, time_in_turns
from benchmarks.harness.workload import Workload
from gpusample import datasets
from gpusample.core.graph import CPU

_NODES, _DEGREE, _SEEDS = 244_903, 50, 2**16  # ten times the nodes is ogbn-products' size
_GRAPHS = {"base": (1, 1), "10x the nodes": (10, 1), "10x the degree": (1, 10)}


def run(options: Options, report: Report) -> None:
    """Measure the cost per sampled edge with ten times the nodes, and ten times the degree."""
    with report.section("scaling", "Sampling alone, one host thread each, per edge") as section:
        entries: list[tuple[Contender, str, Workload]] = []
        for label, (more_nodes, more_degree) in _GRAPHS.items():
            nodes = options.scaled(_NODES) * more_nodes
            dataset = datasets.synthetic(nodes, nodes * _DEGREE * more_degree, 1)
            seeds = dataset.train_idx[: options.scaled(_SEEDS, 16)]
            bare = Workload(label, dataset.data, graphs.FANOUTS, seeds, graphs.BATCH_SIZE).bare()
            section.notes.append(f"{bare}.")
            compared = [contenders.ours(bare.loader(CPU, prefetch=0))]
            if contenders.has_gpu(options, section):
                compared.append(contenders.ours(bare.loader(options.device)))
            if pyg.is_available(section):
                compared.append(pyg.PyG(bare).sampler_alone())
            entries += [
                (contenders.on_one_thread(contender), label, bare) for contender in compared
            ]

        entries.sort(key=lambda entry: entry[0].name)
        sizes = [contenders.check_batches(contender, bare) for contender, _, bare in entries]
        results = time_in_turns([contender for contender, _, _ in entries], options)
        for (contender, label, _), size, times in zip(entries, sizes, results, strict=True):
            assert size
            costs = [1e6 * time / size.edges for time in times]
            base = section.median(f"{contender.name}: base")
            growth = f"{number(statistics.median(costs) / base)}x the base; " if base else ""
            section.add(f"{contender.name}: {label}", costs, "ns", f"{growth}{size}")
