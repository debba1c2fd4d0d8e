"""Small, heterogeneous, temporal, weighted, link and relational loaders, against PyG's best."""

import dataclasses
from typing import Any

import torch
from torch_geometric.typing import WITH_TORCH_FRAME, torch_frame

from benchmarks.baselines import pyg
from benchmarks.harness import contenders, graphs
from benchmarks.harness.gpu_metrics import counted_launches
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report
from benchmarks.harness.workload import Workload

_TIMES = 10**6
_ROWS = {"review": 10**6, "customer": 50_000, "product": 20_000}


def small(options: Options, report: Report) -> None:
    """Time batches of 32 from 3,000 nodes, where Python's overhead decides."""
    _compare(graphs.small(options), options, report)


def hetero(options: Options, report: Report) -> None:
    """Time a graph of ogbn-mag's shape, and count launches per batch with 20 relations."""
    _compare(graphs.mag(options), options, report)
    with report.section("launches", "Launches per batch with 20 relations") as section:
        if contenders.has_gpu(options, section):
            nodes = dict.fromkeys("abcde", options.scaled(2**16))
            pairs = [(source, target) for source in nodes for target in nodes if source < target]
            data = graphs.hetero(nodes, {(s, "to", t): 5 * nodes[s] for s, t in pairs})
            workload = Workload("", data, [5, 5], torch.arange(nodes["a"]), 1024, "a")
            loader = workload.loader(options.device)
            with counted_launches() as launches:
                batches = sum(1 for _ in loader)
            detail = f"two hops, over an epoch of {batches}; torch's own operators are not counted"
            section.add("gpusample's kernels", [launches.total() / batches], "a batch", detail)


def temporal(options: Options, report: Report) -> None:
    """Time temporal sampling, on a quarter of the products twin, since PyG sorts for long."""
    base = graphs.products(graphs.twin_folder(options, 0.25))
    base.data.time = torch.randint(_TIMES, (base.data.num_edges,))
    workload = dataclasses.replace(
        base,
        name=f"{base.name}, with random edge times",
        fanouts=[10, 10],
        sampling={"time_attr": "time"},
        inputs={"input_time": torch.randint(_TIMES // 2, _TIMES, base.seeds.shape)},
    )
    _compare(workload, options, report)


def weighted(options: Options, report: Report) -> None:
    """Time weighted sampling without replacement."""
    base = graphs.products(graphs.products_folder(options))
    base.data.edge_weight = torch.empty(base.data.num_edges).uniform_(0.01, 1)
    workload = dataclasses.replace(
        base,
        name=f"{base.name}, with random edge weights",
        fanouts=[10, 10],
        sampling={"weight_attr": "edge_weight"},
    )
    _compare(workload, options, report)


def link(options: Options, report: Report) -> None:
    """Time link prediction, with a negative for each link."""
    base = graphs.products(graphs.products_folder(options))
    workload = dataclasses.replace(
        base,
        name=f"{base.name}, links with binary negatives",
        fanouts=[10, 5],
        seeds=base.data.edge_index[:, torch.randint(base.data.num_edges, base.seeds.shape)],
        inputs={"neg_sampling": "binary"},
    )
    _compare(workload, options, report)


def _compare(workload: Workload, options: Options, report: Report, speedup: int = 2) -> None:
    """Time the whole loader beside PyG's, with the target that it is `speedup` times as fast."""
    report.describe(workload)
    with report.section("loader", "Whole loader, per batch") as section:
        compared = contenders.all_ours(workload, options, section)
        if pyg.is_available(section, workload):
            compared += pyg.PyG(workload).search(options, section)
        contenders.compare(section, compared, workload, options)
        contenders.expect_speedup(section, speedup)


def relational(options: Options, report: Report) -> None:
    """Time three tables with a million timed rows, and four kinds of column in `TensorFrame`s."""
    if not WITH_TORCH_FRAME:
        with report.section("loader", "Whole loader, per batch") as section:
            section.missing["gpusample"] = "It needs PyTorch Frame: `pip install pytorch-frame`."
        return
    _compare(_database(options), options, report, speedup=3)


def _database(options: Options) -> Workload:
    """Return a database as RelBench makes it a graph, with a `TensorFrame` for each table.

    Each review has a time and two foreign keys. Seeds are customers, each at some time.
    """
    torch.manual_seed(0)
    rows = {table: options.scaled(count) for table, count in _ROWS.items()}
    reviews = rows["review"]
    keys = [("review", "of", table) for table in ("customer", "product")]
    data = graphs.hetero(rows, dict.fromkeys(keys, reviews))
    for key in keys:
        data[key].edge_index[0] = torch.arange(reviews)
        data[key[2], "rev_of", "review"].edge_index = data[key].edge_index.flip(0)
    for table, count in rows.items():
        data[table].tf = _frame(count)
    data["review"].time = torch.randint(_TIMES, (reviews,)).sort().values
    seeds = torch.randint(rows["customer"], (rows["customer"],))
    return Workload(
        "three tables with numerical, categorical, multicategorical and embedding columns",
        data,
        [128, 64],
        seeds,
        512,
        "customer",
        sampling={"time_attr": "time"},
        inputs={"input_time": torch.randint(_TIMES // 2, _TIMES, seeds.shape)},
    )


def _frame(rows: int) -> Any:
    """Return rows of 8 numbers, 4 categories, a list of up to 5, and an embedding of width 64."""
    offset = torch.cat([torch.zeros(1, dtype=torch.int64), torch.randint(6, (rows,)).cumsum(0)])
    kinds, tags = torch_frame.data, torch.randint(50, (int(offset[-1]),))
    blocks = {
        torch_frame.numerical: torch.rand(rows, 8),
        torch_frame.categorical: torch.randint(20, (rows, 4)),
        torch_frame.multicategorical: kinds.MultiNestedTensor(rows, 1, tags, offset),
        torch_frame.embedding: kinds.MultiEmbeddingTensor.from_tensor_list([torch.rand(rows, 64)]),
    }
    names = {kind: [f"{kind}_{n}" for n in range(block.size(1))] for kind, block in blocks.items()}
    return torch_frame.TensorFrame(blocks, names)
