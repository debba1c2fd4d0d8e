"""`shard=True` with DDP, and prepared graphs, in real processes."""

import copy
import ctypes
import mmap
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.nn import SAGEConv

import gpusample
from support.ranks import DEADLINE, LOOPBACK, contents, graph, launcher, make_loader

ROOT = Path(__file__).parents[2]
launch = pytest.fixture(launcher, scope="module")


def loss_of(model, batch):
    return torch.nn.functional.cross_entropy(model(batch.x, batch.edge_index), batch.y)


def train(model, steps):
    """Each step averages the loss over a list of batches."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batches in steps:
        optimizer.zero_grad()
        (sum(loss_of(model, batch) for batch in batches) / len(batches)).backward()
        optimizer.step()
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def on_ddp(rank, world, split):
    data = graph()
    if split:
        data.x = gpusample.SplitFeatures(data.x.tensor_split(world)[rank])
    for kind, count in (("node", 3 * world + 1), ("link", 29), ("node", 1)):
        torch.manual_seed(rank)
        model = DistributedDataParallel(SAGEConv(4, 2))
        alone = copy.deepcopy(model.module)
        options = {"batch_size": 3, "shuffle": True, "seed": 0}
        loader = make_loader(kind, data, count, shard=True, **options)
        shards = [
            make_loader(kind, graph(), count, shard=(other, world), **options)
            for other in range(world)
        ]
        torch.testing.assert_close(
            train(model, ([batch] for _ in range(2) for batch in loader)),
            train(alone, (step for _ in range(2) for step in zip(*shards, strict=True))),
        )


@pytest.mark.parametrize("world", [2, 4])
@pytest.mark.parametrize("split", [False, True])
def test_ddp_learns_what_one_process_learns_from_all_shards(launch, world, split):
    assert launch(on_ddp, world, split) == [None] * world


def on_taking_turns(rank, world, kind):
    """One rank works while the others wait, so any collective of the loader's would be left out."""
    torch.manual_seed(rank)
    for turn in range(world):
        if turn == rank:
            before = dist.group.WORLD._get_sequence_number_for_group(), dist.get_pg_count()
            loader = make_loader(kind, graph(), 22, batch_size=4, shuffle=True, shard=True)
            epochs = [
                [p for batch in loader for p in batch.input_id[: batch.num_own_inputs].tolist()]
                for _ in range(2)
            ]
            batches = iter(loader)
            next(batches)
            state, rest = loader.state_dict(), [*map(contents, batches)]
            loader.load_state_dict(state)
            assert [*map(contents, loader)] == rest
            after = dist.group.WORLD._get_sequence_number_for_group(), dist.get_pg_count()
            assert after == before
        dist.barrier()
    return epochs


@pytest.mark.parametrize(("world", "kind"), [(2, "link"), (4, "node")])
def test_ranks_agree_without_a_seed_or_a_collective(launch, world, kind):
    ranks = launch(on_taking_turns, world, kind, timeout=60)
    for shares in zip(*ranks, strict=True):
        assert sorted(position for share in shares for position in share) == list(range(22))
    assert set(ranks[0][0]) != set(ranks[0][1])


def mappings_of(folder):
    mappings = psutil.Process().memory_maps(grouped=False)
    return [mapping for mapping in mappings if mapping.path.startswith(str(folder))]


def on_loading(rank, world, folder):
    prepared = gpusample.load(folder)
    loader = gpusample.GPUNeighborLoader(prepared, [-1], batch_size=64, shard=True, device="cpu")
    # Forget what the set-up has read, so that a loader which reads from a copy is found out.
    for mapping in mappings_of(folder):
        assert mapping.anonymous == 0
        start = ctypes.c_void_p(int(mapping.addr.partition("-")[0], 16))
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(mapping.size), mmap.MADV_DONTNEED)
    assert sum(mapping.rss for mapping in mappings_of(folder)) == 0
    edges = sum(batch.num_edges for batch in loader)
    dist.barrier()
    files = mappings_of(folder)
    dist.barrier()
    return edges, *(sum(getattr(m, field) for m in files) for field in ("rss", "pss", "anonymous"))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc/self/smaps")
@pytest.mark.parametrize("world", [2, 4])
def test_ranks_share_the_pages_of_a_prepared_graph(launch, tmp_path, world):
    folder = tmp_path.resolve() / "graph"
    gpusample.prepare(graph(nodes=2**15, edges=2**22, features=256), folder)
    stored = 2**26  # half is features, and half is sources and edge ids
    edges, resident, charged, copied = zip(*launch(on_loading, world, folder), strict=True)
    assert sum(edges) == 2**22
    assert min(resident) > 0.9 * stored  # every rank has read nearly all of it,
    assert sum(charged) < 1.1 * stored  # and yet the machine holds it once
    assert max(copied) == 0


def torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [ROOT / "examples" / "distributed.py", "--cpu", *arguments]
    environment = os.environ | LOOPBACK | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as job:
        try:
            output = job.communicate(timeout=DEADLINE)[0]
        finally:
            job.terminate()  # unlike a kill, this lets torchrun stop its ranks
    assert job.returncode == 0
    return output


def test_the_example_learns_the_same_with_split_features_from_a_prepared_graph(tmp_path):
    gpusample.prepare("synthetic", tmp_path / "graph")
    whole, split = torchrun(), torchrun("--graph", tmp_path / "graph", "--split-features")
    assert "split over 2 ranks" in split
    scores = [re.findall(r"^(?:epoch|test) .*", output, re.MULTILINE) for output in (whole, split)]
    assert scores[0] == scores[1]
    accuracy = re.fullmatch(r"test accuracy (\S+) on 5000 nodes", scores[0][-1])[1]
    assert float(accuracy) > 0.6  # guessing gives 0.1
