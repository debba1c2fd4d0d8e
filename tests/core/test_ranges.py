"""Profilers see the loader's work under its names, and otherwise nothing is done for them."""

import contextlib
from collections import Counter

import torch
from torch.profiler import ProfilerActivity, profile

from gpusample import GPUNeighborLoader
from gpusample.core import reporting
from support.graphs import random_graph


def loader_on(device):
    return GPUNeighborLoader(random_graph(), [2], range(12), batch_size=4, device=device)


def recorded(work):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        work()
    return [event for event in profiler.events() if event.name.startswith("gpusample.")]


def test_torchs_profiler_sees_each_stage_inside_its_batch(device):
    loader = loader_on(device)
    events = recorded(lambda: [*loader, loader([0])])
    counts = Counter(event.name.removeprefix("gpusample.") for event in events)
    groups = {"sample": 4} if device.type == "cpu" else {"sample": 2, "wait": 2}
    assert counts == {"batch": 4, "gather": 4, **groups}
    assert {event.cpu_parent.name for event in events if event.name != reporting.BATCH} == {
        reporting.BATCH
    }


def test_a_request_to_the_sampler_is_named():
    events = recorded(lambda: loader_on("cpu").node_sampler.sample([0]))
    assert {event.name for event in events} == {reporting.BATCH, reporting.SAMPLE, reporting.GATHER}


def test_waiting_for_threads_is_named(tune):
    tune(THREADED_BATCH_BYTES=0)
    names = [event.name for event in recorded(lambda: list(loader_on("cpu")))]
    assert names.count(reporting.WAIT) == 2


def test_nsight_gets_ranges_from_all_threads(monkeypatch, tune):
    @contextlib.contextmanager
    def note(name):
        yield
        closed.append(name)

    closed = []
    tune(THREADED_BATCH_BYTES=0)
    monkeypatch.setattr(reporting, "_NSIGHT", True)
    monkeypatch.setattr(torch.cuda.nvtx, "range", note)
    list(loader_on("cpu"))
    assert Counter(closed) == {
        reporting.BATCH: 3,
        reporting.SAMPLE: 3,
        reporting.GATHER: 3,
        reporting.WAIT: 2,
    }


def test_nothing_is_wrapped_unless_something_records():
    recorded(lambda: None)
    assert reporting.ranged(reporting.WAIT, print) is print
