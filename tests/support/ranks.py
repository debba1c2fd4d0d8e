"""Runs a function as the ranks of a process group, in real processes that talk over loopback.

Importing torch and PyG takes seconds, so one fresh process does that and forks all the ranks.
"""

import faulthandler
import multiprocessing
import os
import pickle
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch_geometric.data import Data

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader
from support.compare import fields

LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
DEADLINE = 180  # seconds for one job, after which it counts as hung


def graph(nodes=101, edges=600, features=4):
    """Return a graph that is the same in every process. Low ids have the most outgoing edges."""
    generator = torch.Generator().manual_seed(0)
    sources = (torch.rand(edges, generator=generator) ** 2 * nodes).long()
    targets = torch.randint(nodes, (edges,), generator=generator)
    x = torch.randn(nodes, features, generator=generator)
    return Data(x=x, y=(x[:, 0] > 0).long(), edge_index=torch.stack([sources, targets]))


def make_loader(kind, data, count, **options):
    """A loader of either kind, over the first `count` nodes or edges."""
    options.setdefault("device", "cpu")
    if kind == "node":
        return GPUNeighborLoader(data, [3, 2], torch.arange(count), **options)
    links = data.edge_index[:, :count]
    return GPULinkNeighborLoader(data, [3, 2], links, neg_sampling="binary", **options)


def contents(batch):
    """All of a batch as plain values that compare with ==, tensors by their bits."""

    def plain(value):
        if not isinstance(value, torch.Tensor):
            return value
        flat = value.flatten().clone(memory_format=torch.contiguous_format)
        bits = flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
        return str(value.dtype), tuple(value.shape), bits

    return {name: plain(value) for name, value in fields(batch).items()}


def launcher(tmp_path_factory):
    """The body of a `launch` fixture.

    `launch(function, world, *args)` lists what `function(rank, world, *args)` returns on each rank.
    A rank that was ended by a signal gives the negated signal number.
    """
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _warm_up) as parent:

        def run(function, world, *args, timeout=DEADLINE, backend="gloo"):
            job = function, world, args, tmp_path_factory.mktemp("ranks"), timeout, backend
            outcomes = [pickle.loads(o) for o in parent.submit(_fork_ranks, *job).result()]
            if failures := [f"rank {r}: {text}" for r, (text, _) in enumerate(outcomes) if text]:
                pytest.fail("\n".join(failures), pytrace=False)
            return [result for _, result in outcomes]

        yield run


def _warm_up():
    os.environ.update(LOOPBACK, PYTORCH_NVML_BASED_CUDA_CHECK="1")
    torch.set_num_threads(1)  # thread pools do not survive a fork
    for kind in ("node", "link"):
        list(make_loader(kind, graph(), 4, prefetch=0))


def _fork_ranks(function, world, args, folder, timeout, backend):
    context = multiprocessing.get_context("fork")
    start = context.Barrier(world)  # so that a short timeout does not expire during start-up
    job = function, world, args, folder, timeout, backend, start
    processes = [context.Process(target=_be_rank, args=(rank, *job)) for rank in range(world)]
    for process in processes:
        process.start()
    deadline, outcomes = time.monotonic() + DEADLINE, []
    for rank, process in enumerate(processes):
        process.join(max(deadline - time.monotonic(), 0))
        if process.is_alive():
            process.kill()
            process.join()
            stacks = (folder / f"{rank}.stacks").read_text()
            outcomes.append(pickle.dumps((f"it hung\n{stacks}", None)))
        elif process.exitcode:
            outcomes.append(pickle.dumps((None, process.exitcode)))
        else:
            outcomes.append((folder / f"{rank}.pickle").read_bytes())
    return outcomes


def _be_rank(rank, function, world, args, folder, timeout, backend, start):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    stacks = os.open(folder / f"{rank}.stacks", os.O_CREAT | os.O_WRONLY)
    faulthandler.dump_traceback_later(DEADLINE - 5, file=stacks)
    try:
        if backend == "nccl":
            torch.cuda.set_device(rank)
        start.wait(DEADLINE)
        store = dist.FileStore(str(folder / "store"), world)
        limit = timedelta(seconds=timeout)
        dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=limit)
        store.set(f"up {rank}", "")  # a rank that ends early must not cut off one that is joining
        store.wait([f"up {other}" for other in range(world)])
        outcome = None, function(rank, world, *args)
    except BaseException:
        outcome = traceback.format_exc(), None
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(outcome))
