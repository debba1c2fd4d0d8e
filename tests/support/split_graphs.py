"""Graphs whose features are split over ranks, and their comparison with the whole."""

import copy
from datetime import timedelta

from gpusample import SplitFeatures
from support.ranks import contents, make_loader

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
