"""Split features that are fetched during the step. Each `on_*` function runs on every rank."""

import contextlib
import gc
import itertools
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from gpusample import SplitFeatures
from gpusample.distributed.fetch import Fetch
from gpusample.engine.writer import BatchWriter
from support.ranks import DEADLINE, LOOPBACK, contents, graph, launcher
from support.split_graphs import (
    SHORT,
    assert_same_batches,
    assert_whole,
    error_of,
    own,
    sharded,
    split,
    watching,
)

launch = pytest.fixture(launcher, scope="module")
TESTS = Path(__file__).parents[1]


def same(batches, expected):
    return [*map(contents, batches)] == [*map(contents, expected)]


def hold_back(traffic):
    """Rows that are fetched ahead get no further than their request until `go` is set."""
    caller, reached, go = threading.current_thread(), threading.Event(), threading.Event()

    def before(kind):
        if kind == "rows" and threading.current_thread() is not caller:
            reached.set()
            assert go.wait(DEADLINE / 2)

    traffic.before = before
    return reached, go


def on_overlap(rank, world):
    whole = graph()
    whole.z = whole.x * 2
    data = split(whole, rank, world)
    data.z = SplitFeatures(own(whole.z, rank, world))
    loader, batches = sharded(data), []
    with watching() as traffic:
        _, go = hold_back(traffic)
        for number, batch in enumerate(loader):
            assert len(traffic.of("rows")) == 2 * (number + 1)  # it has not waited for the next,
            go.set()
            traffic.await_rows(2 * min(number + 2, len(loader)))  # which comes during this "step"
            go.clear()
            batches.append(batch)
    assert same(batches, sharded(whole))
    assert "fetched ahead" in loader.describe()
    return [message.on_callers_thread for message in traffic.of("rows")]


@pytest.mark.parametrize(("world", "batches"), [(2, 5), (4, 3)])
def test_the_next_batchs_rows_arrive_during_the_step(launch, world, batches):
    assert launch(on_overlap, world) == [[True] * 2 + [False] * 2 * (batches - 1)] * world


def on_nothing_ahead(rank, world):
    data, shown = split(graph(), rank, world), []

    def rewrite(out):
        shown.append(out)
        return out

    for options in ({"prefetch": 0}, {"transform_sampler_output": rewrite}):
        loader = sharded(data, **options)
        with watching() as traffic:
            for count, _ in enumerate(loader, 1):
                assert [m.kind for m in traffic.messages] == ["meeting", "ids", "rows"] * count
                assert len(shown) in (0, count)
        assert "fetched ahead" not in loader.describe()
    assert not [thread for thread in threading.enumerate() if "gpusample" in thread.name]


def test_nothing_is_fetched_ahead_without_prefetch_or_with_a_rewrite(launch):
    assert launch(on_nothing_ahead, 2) == [None] * 2


def program(data):
    """Validation inside an epoch, in whole and in part; single calls; and loaders side by side."""
    train, val = sharded(data, count=61), sharded(data, "link", 20, seed=2)
    for number, batch in enumerate(train):
        yield batch
        if number % 2:
            yield from itertools.islice(val, None if number == 3 else 1)
        yield train([number, 9])
    yield from itertools.chain(*zip(train, val, strict=False))
    yield from itertools.islice(train, 2)
    resumed = sharded(data, count=61)
    resumed.load_state_dict(train.state_dict())
    rest = list(resumed)
    assert len(rest) == len(train) - 2
    yield from rest


def on_interleaving(rank, world):
    for cache_rows in (0, 40):
        data = split(graph(), rank, world, cache_rows=cache_rows)
        assert same(program(data), program(graph()))


@pytest.mark.parametrize("world", [2, 4])
def test_loaders_interleave_leave_and_resume(launch, world):
    assert launch(on_interleaving, world) == [None] * world


def on_a_sampler_without_length(rank, world):
    class Positions:
        def __iter__(self):
            yield from range(rank, 140, 2)  # more batches than are read at a time

    options = {"shard": False, "shuffle": False, "sampler": Positions(), "batch_size": 1}
    assert_same_batches(split(graph(), rank, world), graph(), 1, kind="link", count=140, **options)


def test_an_epoch_of_unknown_length_ends_on_all_ranks(launch):
    assert launch(on_a_sampler_without_length, 2) == [None] * 2


def on_one_rank_starting_again(rank, world):
    """An edit, an error and a resume each make rank 1 drop rows that rank 0 keeps."""

    def run(data):
        def transform(batch):
            if rank and next(calls) == 3:
                raise ValueError("skip it")
            return batch

        calls, data.y = itertools.count(), data.y.clone()
        loader = sharded(data, count=64, transform=transform)
        batches = iter(loader)
        for number in range(len(loader)):
            if rank and number == 2:
                data.y += 1
            if rank and number == 6:
                loader.load_state_dict(loader.state_dict())
                batches = iter(loader)
            with contextlib.suppress(ValueError):
                yield contents(next(batches))

    with watching() as traffic:
        found = [*run(split(graph(), rank, world))]
    assert found == [*run(graph())]
    pairs = zip(traffic.of("ids"), traffic.requests, strict=True)
    return len(found), [bool(ids) for message, ids in pairs if message.on_callers_thread]


def test_a_rank_can_drop_its_rows_alone(launch):
    assert launch(on_one_rank_starting_again, 2) == [(8, [True, False, False]), (7, [True] * 3)]


def on_an_error_ahead(rank, world):
    whole, write, calls = graph(), BatchWriter.__call__, itertools.count()

    def failing(writer, subgraph):
        if next(calls) == 2 and rank:
            raise ValueError("not this one")
        return write(writer, subgraph)

    batches = iter(sharded(split(whole, rank, world)))
    with mock.patch.object(BatchWriter, "__call__", failing):
        made = [next(batches), next(batches)]
        error = error_of(batches.__next__) if rank else None
        made += batches
    assert same(made, sharded(whole))
    return error


def test_an_error_in_making_the_next_batch_waits_for_its_turn(launch):
    assert launch(on_an_error_ahead, 2) == [None, "ValueError: not this one"]


def on_breaking(rank, world):
    whole = graph()
    data = split(whole, rank, world)
    with watching() as traffic:
        reached, go = hold_back(traffic)
        for _ in sharded(data):
            assert reached.wait(DEADLINE / 2)
            break
        gc.collect()
        dist.all_reduce(total := torch.ones(1))  # as DDP does, past the exchange
        assert total == world
        assert len(traffic.of("rows")) == 1
        go.set()
        assert_same_batches(data, whole)


def test_all_ranks_break_with_rows_under_way(launch):
    assert launch(on_breaking, 2) == [None] * 2


def on_uneven_epochs(rank, world):
    whole = graph()
    data = split(whole, rank, world, timeout=SHORT)
    batches = iter(sharded(data, count=8 + 8 * rank, shard=False))
    for batch in itertools.islice(batches, 2):
        assert_whole(batch, whole)
    error = error_of(batches.__next__) if rank else next(batches, None)
    dist.barrier()
    return error


def test_the_rank_with_the_longer_epoch_gets_an_error(launch):
    short, long = launch(on_uneven_epochs, 2)
    assert short is None
    assert "for batch 2 of epoch 0: another rank has died, has left the epoch" in long


def on_dying_midway(rank, world):
    batches = iter(sharded(split(graph(), rank, world)))
    with watching() as traffic:
        reached, go = hold_back(traffic)
        next(batches)
        assert reached.wait(DEADLINE / 2)
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        go.set()
        return error_of(batches.__next__), error_of(batches.__next__)


def test_a_rank_that_dies_with_rows_under_way_gives_the_other_an_error(launch):
    (first, again), status = launch(on_dying_midway, 2, timeout=30)
    assert status == -signal.SIGKILL
    assert "for batch 1 of epoch 0, ahead: another rank has died" in first
    assert "out of step since an earlier read failed" in again


def on_failing_ahead(rank, world):
    whole, serve = graph(), Fetch.serve

    def failing(fetch):
        if rank and fetch._turn.ahead:
            raise RuntimeError("full")
        serve(fetch)

    batches = iter(sharded(split(whole, rank, world, timeout=SHORT)))
    with mock.patch.object(Fetch, "serve", failing):
        assert_whole(next(batches), whole)
        errors = error_of(batches.__next__), error_of(batches.__next__)
    assert_same_batches(split(whole, rank, world, timeout=SHORT), whole, 1)
    return errors


def test_a_failure_on_the_exchange_thread_is_raised_by_the_next_batch(launch):
    (waiting, _), (first, again) = launch(on_failing_ahead, 2)
    assert "could not read" in waiting
    assert first == "RuntimeError: full"
    assert "an earlier read failed (RuntimeError: full)" in again


def on_backing_out(rank, world):
    """Rank 1 agrees to a fetch ahead, fails before it, and asks for the same batch again."""
    whole = graph()
    data = split(whole, rank, world)
    batches = iter(sharded(data))
    if rank:
        with mock.patch.object(Fetch, "assemble", side_effect=RuntimeError("full")):
            assert error_of(batches.__next__) == "RuntimeError: full"
        assert "batch 1 of epoch 0, ahead" in error_of(batches.__next__)
    else:
        assert_whole(next(batches), whole)
    error = error_of(batches.__next__)
    assert_same_batches(data, whole)
    return error


def test_a_rank_that_misses_a_fetch_ahead_gives_all_an_error_at_once(launch):
    ahead, behind = launch(on_backing_out, 2)
    assert re.search("rank 0 reads .* batch 1 of epoch 0, but rank 1 .* batch 0 of", ahead)
    assert re.search("rank 1 reads .* batch 0 of epoch 0, but rank 0 .* batch 1 of", behind)


ENDING = """
import atexit, sys, threading
import torch.distributed as dist
from support.ranks import graph
from support.split_graphs import sharded, split, watching

rank, store = int(sys.argv[1]), dist.FileStore(sys.argv[2], 2)
dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
traffic = (watch := watching()).__enter__()
batches, caller = iter(sharded(split(graph(), rank, 2))), threading.current_thread()
ending = threading.Event()
traffic.before = lambda kind: threading.current_thread() is caller or ending.wait()
next(batches)
threading._register_atexit(ending.set)  # which runs just before threads are joined
atexit.register(lambda: print(len(traffic.of("rows"))))
if rank:
    del batches
    dist.destroy_process_group()
"""


def test_a_process_ends_cleanly_with_rows_under_way(tmp_path):
    paths = os.pathsep.join(map(str, (TESTS, TESTS.parent)))
    options = {"env": os.environ | LOOPBACK | {"PYTHONPATH": paths}, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in "01":
            command = [sys.executable, "-c", ENDING, rank, tmp_path / "store"]
            ranks.append(stack.enter_context(subprocess.Popen(command, text=True, **options)))
            stack.callback(ranks[-1].kill)
        outcomes = [(rank.communicate(timeout=DEADLINE)[0], rank.returncode) for rank in ranks]
    assert outcomes == [("2\n", 0)] * 2
