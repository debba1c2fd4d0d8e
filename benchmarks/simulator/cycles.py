"""Counts the simulated cycles of one group's kernels, on a part of a V100 and of the twin."""

import argparse
import json
import types
from collections import Counter
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch_geometric.data import Data

from benchmarks.graphs import BATCH_SIZE, FANOUTS
from benchmarks.report import table
from benchmarks.simulator.replay import Replay
from gpusample import GPUNeighborLoader, datasets, load
from gpusample.backends.cuda import sources
from gpusample.cli.options import at_least, user_input
from gpusample.core import tuning
from virtual_gpu import VirtualGPU

_COPY, _FILL = "copy", "fill"
_SOURCE = """
extern "C" __global__ void fill(ulonglong2* to, unsigned long long word, unsigned count) {
  const unsigned first = blockIdx.x * 4 * blockDim.x + threadIdx.x;
  for (unsigned k = 0, i = first; k < 4; ++k, i += blockDim.x)
    if (i < count) to[i] = make_ulonglong2(word, word);
}
extern "C" __global__ void copy(uint4* to, const uint4* from, unsigned count) {
  const unsigned first = blockIdx.x * 4 * blockDim.x + threadIdx.x;
  uint4 values[4] = {};
  for (unsigned k = 0, i = first; k < 4; ++k, i += blockDim.x)
    if (i < count) values[k] = __ldg(from + i);
  for (unsigned k = 0, i = first; k < 4; ++k, i += blockDim.x)
    if (i < count) to[i] = values[k];
}"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("part", choices=["sampling", "gather"], help="the gather is set against a plain copy")
    add("--graph", metavar="NAME_OR_PATH", help="a dataset or prepared folder (default: the twin)")
    add("--share", type=int, default=16, choices=[1, 2, 4, 8, 16], help="16 is a sixteenth")
    add("--large-l2", action="store_true", help="40 MB for a whole chip, in place of 6 MB")
    add("--batch-size", type=at_least(1), help=f"default: {BATCH_SIZE} over the share")
    add("--batches", type=at_least(1), default=1, help="default: 1")
    add("--columns", type=at_least(1), help="replaces x by one of this width")
    add("--dtype", default="float32", choices=["float32", "float16", "uint8"], help="of that x")
    add("--memory-budget", metavar="SIZE", help="the loader's; the host is simulated as DRAM")
    add("--tune", type=json.loads, default={}, metavar="JSON", help="constants of core/tuning.py")


def run(replay: Replay, args: argparse.Namespace) -> bool:
    data, seeds = _workload(args)
    size, chip = args.batch_size or BATCH_SIZE // args.share, replay.simulator.chip
    options: dict[str, Any] = {"batch_size": size, "device": "cuda", "seed": 1, "progress": False}
    # With a sampler, the loader cannot foresee the next epoch, and samples this one alone.
    options |= {"sampler": range(size * args.batches), "memory_budget": args.memory_budget}
    gathers = args.part == "gather"
    kernels = [k for k, (module, _) in sources.kernels().items() if (module == "finish") == gathers]
    with mock.patch.dict(vars(tuning), args.tune), VirtualGPU(memory=2**34, check=False):
        real = vars(torch.cuda.get_device_properties(0))
        scaled = types.SimpleNamespace(**real | {"multi_processor_count": chip.processors})
        with mock.patch.object(torch.cuda, "get_device_properties", lambda device: scaled):
            loader = GPUNeighborLoader(data, FANOUTS, seeds[: size * args.batches], **options)
            with replay.of("|".join(kernels + [_FILL] * (not gathers)), timed=True), _with_fills():
                batches = list(loader)
            plan = loader.describe()
        tensors = (value for batch in batches for value in batch.to_dict().values())
        written = sum(value.nbytes for value in tensors if isinstance(value, torch.Tensor))
        if gathers:
            with replay.of(_COPY, timed=True):
                _copy(written)
    nodes, edges = (sum(len(batch[key]) for batch in batches) for key in ("n_id", "e_id"))
    print(f"{len(batches)} batches: {nodes:,} nodes, {edges:,} edges, {written:,} bytes\n")

    costs = {name: cost for name, cost in replay.costs.items() if name != _COPY}
    costs["all"] = sum(costs.values(), Counter[str]())
    if gathers:
        costs[_COPY] = replay.costs[_COPY]
    header = ["Kernel", "Cycles", "Instructions", "DRAM read", "Written", "Of peak"]
    print(table(header, [[name, *_cells(replay, cost)] for name, cost in costs.items()]))
    if gathers:
        print(f"\nThat is {costs['all']['cycles'] / costs[_COPY]['cycles']:.3f} times the copy.")
    if args.memory_budget:
        print(f"\n{plan}")
    return True


def _workload(args: argparse.Namespace) -> tuple[Data, torch.Tensor]:
    name = args.graph or f"products-twin:{1 / args.share}"
    with user_input():
        dataset: Any = load(name) if Path(name).is_dir() else datasets.resolve(name)
    data = dataset if Path(name).is_dir() else dataset.data
    generator = torch.Generator().manual_seed(0)
    seeds = dataset.train_idx[torch.randperm(len(dataset.train_idx), generator=generator)]
    if args.columns:
        dtype = getattr(torch, args.dtype)
        data.x = torch.randint(
            100, (data.num_nodes, args.columns), generator=generator, dtype=dtype
        )
    return data, seeds


def _cells(replay: Replay, cost: Counter[str]) -> list[str]:
    peak = cost["cycles"] * replay.simulator.chip.dram_bytes_per_cycle
    counts = [f"{cost[key]:,}" for key in ("cycles", "instructions", "dram_read", "dram_written")]
    share = (cost["dram_read"] + cost["dram_written"]) / peak
    return [*counts, f"{share:.0%}"]


def _with_fills() -> AbstractContextManager[Any]:
    """torch's operators are not simulated, so what it fills is filled again by `fill`."""
    from gpusample.backends.cuda.arrays import Arrays  # needs the virtual GPU's CuPy

    full = Arrays.full

    def twice(arrays: Arrays, width: int, dtype: torch.dtype, value: int) -> torch.Tensor:
        out = full(arrays, width, dtype, value)
        word = np.full(8 // dtype.itemsize, value, f"i{dtype.itemsize}").view(np.uint64)[0]
        _launch(_FILL, out, word)
        return out

    return mock.patch.object(Arrays, "full", twice)


def _copy(size: int) -> None:
    source, target = (torch.full((size // 8,), value, device="cuda") for value in (1, 0))
    _launch(_COPY, target, source.data_ptr())


def _launch(kernel: str, target: torch.Tensor, source: object) -> None:
    import cupy  # the virtual GPU's

    count = target.nbytes // 16
    arguments = target.data_ptr(), source, np.uint32(count)
    cupy.RawKernel(_SOURCE, kernel)((-(-count // 1024), 1), (256,), arguments)
