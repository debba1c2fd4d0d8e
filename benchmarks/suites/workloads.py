"""Other kinds of sampling, each as a whole loader against PyG's best setting."""

import dataclasses

import torch

from benchmarks import contenders, graphs, on_gpu, pyg
from benchmarks.options import Options
from benchmarks.report import Report
from benchmarks.workload import Workload

_TIMES = 10**6


def small(options: Options, report: Report) -> None:
    """Batches of 32 from 3,000 nodes, where Python's overhead decides."""
    compare(graphs.small(options), options, report)


def hetero(options: Options, report: Report) -> None:
    """A heterogeneous graph of ogbn-mag's shape, and launches per batch with 20 relations."""
    compare(graphs.mag(options), options, report)
    with report.section("launches", "Launches per batch with 20 relations") as section:
        if contenders.has_gpu(options, section):
            nodes = dict.fromkeys("abcde", options.scaled(2**16))
            pairs = [(source, target) for source in nodes for target in nodes if source < target]
            data = graphs.hetero(nodes, {(s, "to", t): 5 * nodes[s] for s, t in pairs})
            workload = Workload("", data, [5, 5], torch.arange(nodes["a"]), 1024, "a")
            loader = workload.loader(options.device)
            with on_gpu.counted_launches() as launches:
                batches = sum(1 for _ in loader)
            detail = f"two hops, over an epoch of {batches}; torch's own operators are not counted"
            section.add("gpusample's kernels", [launches.total() / batches], "a batch", detail)


def temporal(options: Options, report: Report) -> None:
    """Edge times and seed times, on a quarter of the twin, since PyG sorts for long."""
    base = graphs.products(graphs.twin_folder(options, 0.25))
    base.data.time = torch.randint(_TIMES, (base.data.num_edges,))
    workload = dataclasses.replace(
        base,
        name=f"{base.name}, with random edge times",
        fanouts=[10, 10],
        sampling={"time_attr": "time"},
        inputs={"input_time": torch.randint(_TIMES // 2, _TIMES, base.seeds.shape)},
    )
    compare(workload, options, report)


def weighted(options: Options, report: Report) -> None:
    """Weighted sampling without replacement."""
    base = graphs.products(graphs.products_folder(options))
    base.data.edge_weight = torch.empty(base.data.num_edges).uniform_(0.01, 1)
    workload = dataclasses.replace(
        base,
        name=f"{base.name}, with random edge weights",
        fanouts=[10, 10],
        sampling={"weight_attr": "edge_weight"},
    )
    compare(workload, options, report)


def link(options: Options, report: Report) -> None:
    """Link prediction, with a negative for each link."""
    base = graphs.products(graphs.products_folder(options))
    workload = dataclasses.replace(
        base,
        name=f"{base.name}, links with binary negatives",
        fanouts=[10, 5],
        seeds=base.data.edge_index[:, torch.randint(base.data.num_edges, base.seeds.shape)],
        inputs={"neg_sampling": "binary"},
    )
    compare(workload, options, report)


def compare(workload: Workload, options: Options, report: Report, speedup: int = 2) -> None:
    """Times the whole loader beside PyG's, and expects it to be `speedup` times as fast."""
    report.describe(workload)
    with report.section("loader", "Whole loader, per batch") as section:
        field = contenders.all_ours(workload, options, section)
        if pyg.is_here(section, workload):
            field += pyg.PyG(workload).search(options, section)
        contenders.compete(section, field, workload, options)
        contenders.expect_speedup(section, speedup)
