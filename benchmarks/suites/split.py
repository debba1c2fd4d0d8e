"""How much of the exchange of split features hides behind a step, on two gloo ranks."""

import contextlib
import copy
import functools
import itertools
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch_geometric.data import Data

from benchmarks.harness.checks import check_equal
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report, Section
from benchmarks.harness.timing import epochs
from gpusample import GPUNeighborLoader, SplitFeatures
from gpusample.loader.base import engine_of

Times = dict[str, dict[str, list[float]]]  # by section and row: milliseconds a batch, by round
_RANKS, _NODES, _DEGREE, _FEATURES = 2, 500_000, 10, 128
_BATCH_SIZE, _FANOUTS = 512, [10, 10]
_STEP_PER_EXCHANGE, _TURN = 1.5, 0.75  # the step's length; a turn's share of --seconds
_STEP, _EXCHANGE, _WHOLE = "The step alone", "The exchange alone", "Step, whole features"
_SERIAL, _SAMPLED = "Step and exchange, prefetch=0", "Step and exchange, only sampled ahead"
_AHEAD = "Step and exchange, fetched ahead"
_SECTIONS = {
    "waiting": "A step that leaves the host idle, as a GPU's does",
    "computing": "A step that keeps a core busy",
}


def run(options: Options, report: Report) -> None:
    """Time what the exchange of split features adds to a step, on two CPU ranks."""
    nodes = options.scaled(_NODES)
    report.describe(
        f"{_RANKS} ranks over gloo on loopback; {nodes:,} nodes with {_FEATURES} features and "
        f"{_DEGREE} random neighbors; batches of {_BATCH_SIZE} with fanouts {_FANOUTS}; no cache"
    )
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_be_rank, (options, Path(folder)), _RANKS)
        times: Times = json.loads(Path(folder, "times").read_text())
    for key, title in _SECTIONS.items():
        with report.section(key, title) as section:
            for name, samples in times[key].items():
                section.add(name, samples, "ms")
            section.baseline = _SERIAL
            _judge(section)


def _judge(section: Section) -> None:
    if section.key == "waiting":
        share = section.ratio(_AHEAD, _STEP)
        section.at_most("Fetched ahead, at most 1.1 times the step alone", share, 1.1)
        section.notes.append("The exchange alone includes sampling, on the caller's thread.")
    else:
        section.notes.append(
            f"Step and exchange each need a core on each rank, and there are {os.cpu_count()}."
        )


def _be_rank(rank: int, options: Options, folder: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    store, timeout = dist.FileStore(str(folder / "store"), _RANKS), timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=_RANKS, timeout=timeout)
    times = _measure(rank, options)
    if rank == 0:
        (folder / "times").write_text(json.dumps(times))
    dist.barrier()


def _measure(rank: int, options: Options) -> Times:
    nodes, generator = options.scaled(_NODES), torch.Generator().manual_seed(0)
    whole = Data(
        x=torch.rand(nodes, _FEATURES, generator=generator),
        edge_index=torch.randint(nodes, (2, nodes * _DEGREE), generator=generator),
    )
    data = copy.copy(whole)
    data.x = SplitFeatures(whole.x.tensor_split(_RANKS)[rank], cache_rows=0)
    shared: dict[str, Any] = {"batch_size": _BATCH_SIZE, "shard": True, "seed": 0, "device": "cpu"}
    make = functools.partial(GPUNeighborLoader, num_neighbors=_FANOUTS, progress=False, **shared)
    loaders = {
        _WHOLE: make(whole),
        _SERIAL: make(data, prefetch=0),
        _SAMPLED: make(data),
        _AHEAD: make(data),
    }
    engine_of(loaders[_SAMPLED]).fetches_ahead = False
    for batches in itertools.islice(zip(*map(epochs, loaders.values()), strict=True), 3):
        for name, batch in zip(loaders, batches, strict=True):
            check_equal(batch, batches[0], name)

    nothing, matrix = [None] * 1000, torch.rand(512, 512)
    exchange = _turn(loaders[_SERIAL], lambda: None, 10)
    products = round(_STEP_PER_EXCHANGE * exchange / _turn(nothing, lambda: matrix @ matrix, 10))
    steps: dict[str, Callable[[], object]] = {
        "waiting": lambda: time.sleep(_STEP_PER_EXCHANGE * exchange),
        "computing": lambda: [matrix @ matrix for _ in range(products)],
    }
    count = max(2, round(_TURN * options.seconds / (2 * exchange)))
    times: Times = {key: {} for key in steps}
    for _, (key, step) in itertools.product(range(options.rounds), steps.items()):
        turns = {_STEP: (nothing, step), _EXCHANGE: (loaders[_SERIAL], lambda: None)}
        for name, turn in (turns | {name: (own, step) for name, own in loaders.items()}).items():
            times[key].setdefault(name, []).append(1e3 * _turn(*turn, count))
    return times


def _turn(loader: Iterable[Any], step: Callable[[], object], count: int) -> float:
    """Return the slower rank's seconds a batch. The clock starts and stops as a batch arrives."""
    with contextlib.closing(epochs(loader)) as batches:
        for _ in itertools.islice(batches, 2):
            step()
        next(batches)
        start = time.perf_counter()
        for _ in range(count):
            step()
            next(batches)
        seconds = torch.tensor((time.perf_counter() - start) / count)
        step()  # in which the work ahead ends
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()
