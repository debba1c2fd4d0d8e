"""Threads, streams and processes: what runs, and that it stops."""

import gc
import multiprocessing
import os
import sys
import threading
from concurrent.futures import CancelledError

import psutil
import pytest
import torch

from gpusample import GPUNeighborLoader
from gpusample.backends.protocol import stop_if_cancelled
from gpusample.engine.writer import BatchWriter
from support.compare import assert_same, assert_same_epochs
from support.graphs import random_graph
from support.processes import run_python


@pytest.fixture(autouse=True)
def _threads_even_for_small_batches(tune):
    tune(THREADED_BATCH_BYTES=0, GROUP_SIZE=4)


def load(device, data=None, **options):
    options = {"batch_size": 5, "shuffle": True, "seed": 0, "device": device} | options
    return GPUNeighborLoader(random_graph() if data is None else data, [3, 2], **options)


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("gpusample")]


def test_worker_options_start_no_process(device, monkeypatch):
    def refuse(*args, **kwargs):
        raise AssertionError("a process was started")

    expected = list(load(device))
    monkeypatch.setattr(os, "fork", refuse)
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", refuse)
    children = set(psutil.Process().children())
    workers = {
        "num_workers": 12,
        "persistent_workers": True,
        "pin_memory": True,
        "prefetch_factor": 4,
    }
    for batch, wanted in zip(load(device, **workers), expected, strict=True):
        assert_same(batch, wanted)
        assert set(psutil.Process().children()) <= children
        assert device.type == "cpu" or not our_threads()


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_the_thread_count_changes_nothing(monkeypatch, threads):
    expected = list(load("cpu", prefetch=0))
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert_same_epochs(load("cpu"), expected)


def test_an_abandoned_iterator_leaves_nothing(device):
    loader = load(device)
    held = torch.cuda.memory_allocated() if device.type == "cuda" else 0
    gc.disable()
    try:
        for _ in range(5):
            for batch in loader:
                assert device.type == "cuda" or our_threads()
                del batch
                break
            assert not our_threads()
            assert device.type == "cpu" or torch.cuda.memory_allocated() == held
    finally:
        gc.enable()


def test_the_last_batch_ends_the_threads():
    loader = load("cpu")
    batches = iter(loader)
    for _ in range(len(loader)):
        next(batches)
    assert not our_threads()
    assert next(batches, None) is None


def test_thousands_of_epochs_keep_memory_flat(tune):
    tune(THREADED_BATCH_BYTES=2**20)
    loader, counts = load("cpu", batch_size=30), []
    for _ in range(2):
        for _ in range(1000):
            next(iter(loader))
        gc.collect()  # which also empties the free lists
        counts.append(sys.getallocatedblocks())
    assert counts[1] - counts[0] < 500


def test_two_iterators_can_run_at_once(device):
    loader, expected = load(device), load("cpu")
    firsts, seconds = zip(*zip(loader, loader, strict=True), strict=True)
    assert_same_epochs(firsts, expected)
    assert_same_epochs(seconds, expected)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_error_reaches_the_caller_and_loses_nothing(device, monkeypatch, error):
    expected, finish, calls = list(load("cpu")), BatchWriter.__call__, iter(range(100))

    def fail_once(self, subgraph):
        if next(calls) == 5:
            raise error
        return finish(self, subgraph)

    monkeypatch.setattr(BatchWriter, "__call__", fail_once)
    iterator, batches = iter(load(device)), []
    with pytest.raises(error):
        batches.extend(iterator)
    assert 0 < len(batches) < len(expected) and not our_threads()
    assert_same_epochs([*batches, *iterator], expected)


def test_closing_cancels_a_batch_under_way(monkeypatch):
    finish, started, outcomes = BatchWriter.__call__, threading.Event(), []

    def endless(self, subgraph):
        while threading.current_thread() is not threading.main_thread():
            started.set()
            try:
                stop_if_cancelled()
            except CancelledError:
                outcomes.append("cancelled")
                raise
        return finish(self, subgraph)

    monkeypatch.setattr(BatchWriter, "__call__", endless)
    iterator = iter(load("cpu"))
    next(iterator)
    started.wait()
    del iterator
    assert outcomes and not our_threads()


def test_a_loader_serves_inference_mode_and_then_training(device):
    with torch.inference_mode():
        data = random_graph()
        loader = load(device, data)
        iterator = iter(loader)
        next(iterator)
    weight = torch.ones(4, device=device, requires_grad=True)
    for batch in [*iterator, *loader]:
        (batch.x[batch.edge_index[0]] * weight).sum().backward()
    assert weight.grad.abs().sum() > 0


def test_a_loader_works_under_a_default_device(cuda):
    data = random_graph()
    expected = list(load("cpu", data, weight_attr="w"))
    with torch.device(cuda):
        batches = [list(load(device, data, weight_attr="w")) for device in (cuda, "cpu")]
    for epoch in batches:
        assert_same_epochs(epoch, expected)


def test_changing_streams_between_batches_is_safe(cuda):
    streams = [torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.current_stream()]
    iterator = iter(load(cuda))
    for number, expected in enumerate(list(load("cpu"))[:10]):
        with torch.cuda.stream(streams[number % 3]):
            assert_same(next(iterator), expected)


def test_dropping_everything_while_a_stream_is_busy_is_safe(cuda):
    """No wait by the host hides a missing wait between streams here."""
    stream, loader = torch.cuda.Stream(), load(cuda)
    with torch.cuda.stream(stream):
        total = sum(batch.x.sum() for batch, _ in zip(loader, range(10), strict=False))
    del loader
    stream.synchronize()
    expected = sum(batch.x.sum() for batch in list(load("cpu"))[:10])
    with torch.cuda.stream(stream):
        torch.testing.assert_close(total.cpu(), expected)


def test_set_up_with_no_upload_to_wait_for_is_safe(cuda):
    data = random_graph()
    assert_same_epochs(load(cuda, data.clone().to(cuda)), load("cpu", data))


def test_a_loader_runs_on_a_gpu_that_is_not_the_current_one(virtual_gpu):
    gpu = virtual_gpu(count=2)
    batches = list(load("cuda:1"))
    assert batches[0].x.device == torch.device("cuda:1") and torch.cuda.current_device() == 0
    assert_same_epochs(batches, load("cpu"))
    assert gpu.contexts == {1}
    assert load(None, random_graph().to("cuda:1")).device == torch.device("cuda:1")


def test_set_up_shows_a_progress_bar(capsys):
    load("cpu")
    assert capsys.readouterr().err == ""
    load("cpu", progress=True)
    assert "Indexing edges: 100%" in capsys.readouterr().err


def test_import_batches_and_fork_work_in_another_process():
    """Importing has no effects, batches are the same there, and a fork does not hang."""
    printed = run_python("""
import os, sys, threading, torch, torch_geometric
environment, modules = dict(os.environ), set(sys.modules)
import gpusample
assert dict(os.environ) == environment and threading.active_count() == 1
assert not {"cupy", "gpusample.backends.cpu.native", "pynvml"} & (set(sys.modules) - modules)
assert not torch.cuda.is_initialized()

from gpusample.core import tuning
from support.graphs import random_graph
tuning.THREADED_BATCH_BYTES = 0
torch.set_num_threads(1)
options = dict(batch_size=5, shuffle=True, seed=0, device="cpu")
batches = iter(gpusample.GPUNeighborLoader(random_graph(), [3, 2], **options))
first = next(batches)
if child := os.fork():
    os.waitpid(child, 0)
print([batch.e_id.tolist() for batch in [first, *batches]], flush=True)
""")
    assert printed.splitlines() == [str([batch.e_id.tolist() for batch in load("cpu")])] * 2
