"""Graphs whose features are split over ranks, and their comparison with the whole."""

import contextlib
import copy
import threading
from datetime import timedelta
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from gpusample import SplitFeatures
from gpusample.distributed.exchange import Exchange
from support.ranks import DEADLINE, contents, make_loader

NODES = 101
BOUNDS = {1: [0, NODES], 2: [0, 30, NODES], 4: [0, 7, 7, 60, NODES]}  # uneven, and one is empty
SHORT = timedelta(seconds=3)


def own(rows, rank, world):
    return rows[BOUNDS[world][rank] : BOUNDS[world][rank + 1]]


def split(data, rank, world, **options):
    data = copy.copy(data)
    data.x = SplitFeatures(own(data.x, rank, world), **options)
    return data


def sharded(data, kind="node", count=37, **options):
    defaults = {"batch_size": 4, "shuffle": True, "shard": True, "seed": 1}
    return make_loader(kind, data, count, **defaults | options)


def assert_same_batches(data, whole, epochs=2, device="cpu", **options):
    loader, plain = sharded(data, device=device, **options), sharded(whole, **options)
    for _ in range(epochs):
        batches = list(loader)
        assert batches
        assert all(batch.x.device.type == device for batch in batches)
        assert [*map(contents, batches)] == [*map(contents, plain)]
    return loader


def error_of(action):
    with pytest.raises((RuntimeError, TypeError, ValueError)) as caught:
        action()
    return f"{caught.typename}: {caught.value}"


class Message(NamedTuple):
    kind: str  # "meeting", "ids" or "rows"
    content: bytes
    on_callers_thread: bool


class Traffic:
    """The messages that a rank has swapped, for tests whose ids and rows all go by gloo."""

    def __init__(self):
        self.messages, self.changed = [], threading.Condition()
        self.before = lambda kind: None  # called on the thread that is about to send

    def of(self, kind):
        return [message for message in self.messages if message.kind == kind]

    @property
    def requests(self):
        return [memoryview(message.content).cast("q").tolist() for message in self.of("ids")]

    def await_rows(self, count):
        with self.changed:
            assert self.changed.wait_for(lambda: len(self.of("rows")) >= count, DEADLINE / 2)


@contextlib.contextmanager
def watching():
    traffic, caller, real = Traffic(), threading.current_thread(), Exchange.swap

    def swap(exchange, turn, out, *rest):
        kind = "rows" if out.is_floating_point() else ("ids", "meeting")[out.dim() - 1]
        traffic.before(kind)
        real(exchange, turn, out, *rest)
        message = Message(kind, out.numpy().tobytes(), threading.current_thread() is caller)
        with traffic.changed:
            traffic.messages.append(message)
            traffic.changed.notify_all()

    def spy(into, out, due, sent, group, *rest):
        assert group not in (None, dist.group.WORLD)
        return all_to_all(into, out, due, sent, group, *rest)

    all_to_all = dist.all_to_all_single
    with (
        mock.patch.object(Exchange, "swap", swap),
        mock.patch.object(dist, "all_to_all_single", spy),
    ):
        yield traffic


def assert_whole(batch, whole):
    assert torch.equal(batch.x.cpu(), whole.x[batch.n_id.cpu()])
