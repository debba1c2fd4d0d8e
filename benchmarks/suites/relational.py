"""A database as RelBench makes it a graph: timed rows, and a `TensorFrame` for each table."""

from typing import Any

import torch
from torch_geometric.typing import WITH_TORCH_FRAME, torch_frame

from benchmarks import graphs
from benchmarks.options import Options
from benchmarks.report import Report
from benchmarks.suites.workloads import compare
from benchmarks.workload import Workload

_ROWS = {"review": 10**6, "customer": 50_000, "product": 20_000}
_TIMES = 10**6


def run(options: Options, report: Report) -> None:
    """Three tables with a million timed rows, and four kinds of column in `TensorFrame`s."""
    if not WITH_TORCH_FRAME:
        with report.section("loader", "Whole loader, per batch") as section:
            section.missing["gpusample"] = "It needs PyTorch Frame: `pip install pytorch-frame`."
        return
    compare(database(options), options, report, speedup=3)


def database(options: Options) -> Workload:
    """Each review has a time and two foreign keys. Seeds are customers, each at some time."""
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
    """Eight numbers, four categories, a list of up to five, and an embedding of width 64."""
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
