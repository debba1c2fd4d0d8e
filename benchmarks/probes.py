"""What `processes.probe` runs in a fresh process: `python -m benchmarks.probes NAME JSON FILE`."""

import contextlib
import dataclasses
import itertools
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from benchmarks import contenders, corner_cases, graphs, pyg, tables, torch_sparse_build
from benchmarks.checks import check
from benchmarks.memory import MIB, Peak
from benchmarks.timing import Contender, now
from benchmarks.workload import Workload
from gpusample import datasets, load, prepare
from gpusample.core.graph import CPU

_BATCHES = {"cpu": 6, "cuda": 64}  # enough for a pipeline to be full


def start(name: str, folder: str, device: str) -> dict[str, float]:
    """One contender, from its constructor on. The data and the CUDA context are there already."""
    workload, target = graphs.products(Path(folder)), torch.device(device)
    if target.type == "cuda":
        torch.cuda.set_device(target)
        torch.zeros(1, device=target)
    with Peak() as peak:
        begin = now(target)
        contender = _contender(name, workload, target)
        result = {"build": now(target) - begin, "build_memory": peak.mib()}
        with contextlib.closing(contender.batches()) as batches:
            next(batches)
            result["first_batch"] = now(target) - begin
            kind = "cuda" if name in (contenders.OURS["cuda"], contenders.TORCH) else "cpu"
            for _ in itertools.islice(batches, min(_BATCHES[kind], workload.epoch)):
                pass
    result["host_memory"] = peak.mib()
    if target.type == "cuda":
        result["device_memory"] = torch.cuda.max_memory_allocated(target) / MIB
    return result


def _contender(name: str, workload: Workload, device: torch.device) -> Contender:
    if name == pyg.NAME:
        return pyg.PyG(workload).loader(device)
    if name == contenders.TORCH:
        return contenders.plain_torch(workload, device)
    return contenders.ours(
        workload.loader(CPU if name == contenders.OURS["cpu"] else device), device
    )


def preparing(folder: str, path: str) -> dict[str, float]:
    import gpusample.backends.cpu.backend  # noqa: F401 (Numba counts among the imports)

    arrays = {key: np.load(Path(folder, f"{key}.npy"), mmap_mode="r") for key in graphs.ARRAYS}
    with Peak() as peak:
        begin = now(CPU)
        prepare(arrays, path, progress=False)
        seconds = now(CPU) - begin
    return {"seconds": seconds, "memory": peak.mib(), "edges": arrays["edge_index"].shape[1]}


def first_batch(folder: str, path: str | None) -> dict[str, float]:
    """On the CPU: from `load(path)`, or else from an `edge_index` that is in RAM already."""
    workload = graphs.products(Path(folder))
    # Numba's import and its cache cost either way the same, whatever the graph's size.
    tiny = datasets.synthetic(100, 1000).data
    next(iter(dataclasses.replace(workload, data=tiny, seeds=torch.arange(8)).loader(CPU)))
    begin = now(CPU)
    data = load(path, progress=False) if path else workload.data
    batches = iter(dataclasses.replace(workload, data=data).loader(CPU))
    batch = next(batches)
    seconds = now(CPU) - begin
    check(batch, workload)
    return {"seconds": seconds}


def main(argv: Sequence[str]) -> int:
    name, arguments, result = argv
    if built := os.environ.get(torch_sparse_build.VARIABLE):
        torch_sparse_build.load(Path(built))
    functions = {"start": start, "preparing": preparing, "first_batch": first_batch}
    function = {**functions, "corner": corner_cases.measure, "converting": tables.converting}[name]
    Path(result).write_text(json.dumps(function(**json.loads(arguments))))  # type: ignore[operator]
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
