"""The loader states and pickles that are recorded. Add to them freely, and never change one."""

import pickle
from functools import partial
from pathlib import Path

import torch
from torch.utils.data import BatchSampler, DistributedSampler
from torch_geometric.data import HeteroData

import gpusample
from released import cases, graphs
from released.cases import BINARY, ORDERS, SHUFFLE, Case
from released.graphs import WRITES

HERE = Path(__file__).resolve().parent

plain, typed = partial(graphs.plain, 24, 60), partial(graphs.typed, 22, 9, 70)
FOLDERS = {"plain": plain, "typed": typed}  # of prepared graphs, in pickles/

_IN_BATCHES = partial(lambda: BatchSampler(DistributedSampler(range(cases.COUNT), 2, 0), 2, False))
_RESUMED = {
    "seed": Case(plain, SHUFFLE),
    "generator": Case(plain, ORDERS["shuffle by generator"]),
    "torch_seed": Case(plain, ORDERS["shuffle by torch's seed"]),
    "sampler": Case(plain, ORDERS["random sampler"]),
    "batch_sampler": Case(plain, ORDERS["uneven batch sampler"]),
    "distributed_sampler": Case(plain, ORDERS["distributed sampler"]),
    "distributed_batch_sampler": Case(plain, {"batch_sampler": _IN_BATCHES}),
    "shard": Case(plain, SHUFFLE | {"shard": (1, 2)}),
    "times_and_weights": Case(plain, cases.EDGE_TIME | cases.WEIGHTS | {"time_window": 9}),
    "typed": Case(typed, SHUFFLE | cases.BIDIRECTIONAL),
    "links": Case(plain, SHUFFLE | BINARY | cases.REVERSE, True),
    "typed_links": Case(typed, SHUFFLE | cases.TRIPLET | cases.NODE_TIME, True, WRITES),
}
# Each state is saved so many batches into epoch 2, or after its end for None.
STATES = {name: (case, 1) for name, case in _RESUMED.items()} | {
    f"{name}_between_epochs": (_RESUMED[name], None) for name in ("seed", "generator", "sampler")
}


def interrupted(case, batches):
    """A loader, and the iterator that it is in the middle of."""
    loader = case.loader(None)
    loader.set_epoch(2)
    rest = iter(loader)
    for _ in range(len(loader) if batches is None else batches):
        next(rest)
    return loader, rest


def following(thing, first=None):
    """Two passes over a loader or a prepared graph. `first` is the one that has begun."""
    if not isinstance(thing, torch.utils.data.DataLoader):
        nodes = "paper" if isinstance(thing.data, HeteroData) else None
        thing = gpusample.GPUNeighborLoader(thing, [3, 2], nodes, batch_size=12, seed=1)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(4)
        return [*(thing if first is None else first), *thing]


def _graph(name):
    return gpusample.load(HERE / "pickles" / name)


def _edited(name):
    graph = _graph(name)
    store = graph["paper"] if name == "typed" else graph
    store.x[1] += 5
    store.extra = graphs.floats(60, len(store.x))
    del store.time
    return graph


def _pending(name):
    loader = _RESUMED[name].loader(None)
    loader.load_state_dict(interrupted(_RESUMED[name], 1)[0].state_dict())
    return loader


def _after(action):
    loader = _RESUMED["seed"].loader(None)
    action(loader)
    return loader


def _over(graph):
    return gpusample.GPUNeighborLoader(graph, [3, 2], batch_size=9, shuffle=True, seed=2)


PICKLES = {
    **{name: partial(case.loader, None) for name, case in _RESUMED.items()},
    "padded": partial(Case(plain, cases.PAD | cases.NO_IDS).loader, None),
    **{f"pending_{name}": partial(_pending, name) for name in ("seed", "generator", "links")},
    "pending_sampler": partial(_pending, "sampler"),
    "after_an_epoch": partial(_after, list),
    "after_set_epoch": partial(_after, lambda loader: loader.set_epoch(6)),
    "after_sampler_set_epoch": partial(_after, lambda loader: loader.sampler.set_epoch(4)),
    "over_prepared": lambda: _over(_graph("plain")),
    "over_edited_prepared": lambda: _over(_edited("plain")),
    **{f"prepared_{name}": partial(_graph, name) for name in FOLDERS},
    **{f"prepared_{name}_edited": partial(_edited, name) for name in FOLDERS},
}


class Pickler(pickle.Pickler):
    """A prepared graph pickles its absolute path. Here that is stored relative to this folder."""

    def persistent_id(self, value):
        return value.relative_to(HERE).as_posix() if isinstance(value, Path) else None


class Unpickler(pickle.Unpickler):
    def persistent_load(self, relative):
        return HERE / relative
