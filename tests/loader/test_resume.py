"""state_dict and load_state_dict."""

import io
import itertools
import json
import pickle
from pathlib import Path

import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader
from gpusample.engine.config import SamplerConfig
from gpusample.engine.writer import BatchWriter
from gpusample.loader import state as states
from support.compare import assert_same_epochs
from support.graphs import WRITES, random_graph, random_hetero, ring
from support.processes import run_python


def seeded(seed):
    return torch.Generator().manual_seed(seed)


class Counting:
    """A sampler with a state of its own."""

    passes = 0

    def __len__(self):
        return 50

    def __iter__(self):
        self.passes += 1
        return iter(range(self.passes, self.passes + 50))

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


ORDERS = {
    "seed": lambda n: {"seed": 1, "shuffle": True},
    "in order": lambda n: {"seed": 1, "drop_last": True},
    "generator": lambda n: {"generator": seeded(n), "shuffle": True},
    "seed and generator": lambda n: {"seed": 1, "generator": seeded(n), "shuffle": True},
    "shard": lambda n: {"seed": 1, "shuffle": True, "shard": (0, 1)},
    "sampler": lambda n: {"seed": 1, "sampler": RandomSampler(range(60), generator=seeded(n))},
    "distributed sampler": lambda n: {"seed": 1, "sampler": DistributedSampler(range(60), 1, 0)},
    "stateful sampler": lambda n: {"seed": 1, "sampler": Counting()},
    "batch sampler": lambda n: {
        "seed": 1,
        "batch_size": 1,
        "batch_sampler": BatchSampler(RandomSampler(range(60), generator=seeded(n)), 9, False),
    },
}


def load(device="cpu", data=None, fanouts=(3, 2), **options):
    data = random_graph() if data is None else data
    return GPUNeighborLoader(data, fanouts, **{"batch_size": 9, "device": device} | options)


def stored(state):
    torch.save(state, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


@pytest.mark.parametrize("done", [0, 2, "all"])
@pytest.mark.parametrize("order", ORDERS)
def test_the_same_batches_come_on_another_device(device, order, done):
    original = load(device, **ORDERS[order](0))
    list(original)
    iterator = iter(original)
    list(itertools.islice(iterator, len(original) if done == "all" else done))
    state = stored(original.state_dict())
    resumed = load("cpu", prefetch=0, **ORDERS[order](5))
    resumed.load_state_dict(state)
    if done != "all":
        assert_same_epochs(resumed, iterator)
    assert_same_epochs(resumed, original)


def test_without_a_seed_the_epoch_under_way_is_exact(device):
    original = load(shuffle=True)
    next(iterator := iter(original))
    resumed = load(device, shuffle=True)
    resumed.load_state_dict(json.loads(json.dumps(original.state_dict())))
    assert_same_epochs(resumed, iterator)


def test_resuming_links_on_a_heterogeneous_graph(device):
    options = {
        "neg_sampling": "binary",
        "weight_attr": "w",
        "batch_size": 32,
        "shuffle": True,
        "seed": 0,
    }
    original, resumed = (
        GPULinkNeighborLoader(random_hetero(), [2], WRITES, device=d, **options)
        for d in ("cpu", device)
    )
    next(iterator := iter(original))
    resumed.load_state_dict(original.state_dict())
    assert_same_epochs(resumed, iterator)


def test_earlier_batches_are_not_made_again(monkeypatch):
    original, resumed, made, finish = load(seed=0), load(seed=0), [], BatchWriter.__call__
    list(itertools.islice(original, 5))
    resumed.load_state_dict(original.state_dict())
    monkeypatch.setattr(
        BatchWriter, "__call__", lambda *arguments: made.append(1) or finish(*arguments)
    )
    assert len(list(resumed)) == len(made) == 2


def test_a_loaded_state_survives_until_it_is_used():
    original, resumed = load(seed=0), load(seed=0)
    list(itertools.islice(original, 5))
    state = original.state_dict()
    resumed.load_state_dict(state)
    resumed.set_epoch(0)
    assert resumed.state_dict() == state
    assert len(list(pickle.loads(pickle.dumps(resumed)))) == 2
    resumed.set_epoch(1)
    assert len(list(resumed)) == 7


def test_resuming_in_a_new_process():
    original = load(shuffle=True)
    next(iterator := iter(original))
    printed = run_python(f"""
from gpusample import GPUNeighborLoader
from support.graphs import random_graph
loader = GPUNeighborLoader(random_graph(), [3, 2], batch_size=9, shuffle=True)
loader.load_state_dict({original.state_dict()})
print([batch.e_id.tolist() for batch in loader])
""")
    assert printed.strip() == str([batch.e_id.tolist() for batch in iterator])


def test_a_stored_state_of_version_1_resumes(device):
    """Never regenerate this file: every release has to continue it with these very batches."""
    saved = json.loads((Path(__file__).parents[1] / "released/stored_state_1.json").read_text())
    loader = GPUNeighborLoader(ring(), [1, 1], batch_size=2, shuffle=True, seed=3, device=device)
    loader.load_state_dict(saved["state"])
    assert [[batch.e_id.tolist() for batch in loader] for _ in range(2)] == saved["edge ids"]


def one_edge_moved():
    data = random_graph()
    data.edge_index[0, 77] += 1
    return data


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"data": random_graph(61)}, "its number of nodes is 60, and this loader's is 61"),
        ({"data": one_edge_moved()}, "checksum of the graph"),
        ({"weight_attr": "w"}, "checksum of the graph"),
        ({"input_nodes": range(59, -1, -1)}, "checksum of the inputs"),
        ({"fanouts": [3, 3]}, r"num_neighbors is \[3, 2\]"),
        ({"batch_size": 8}, "batch_size is 9"),
        ({"seed": 1}, "seed is 0"),
        ({"replace": True}, "replace is False"),
        ({"shuffle": True}, "shuffle is False"),
    ],
)
def test_a_state_from_elsewhere_is_refused(change, reason):
    with pytest.raises(ValueError, match=reason):
        load(**{"seed": 0} | change).load_state_dict(load(seed=0).state_dict())


def test_damaged_and_newer_states_are_refused():
    loader = load(seed=0, sampler=range(60))
    next(iter(loader))
    state = loader.state_dict()
    for bad, reason in [
        ({}, "not the result"),
        (state | {"version": 2}, "version 2"),
        (state | {"batch": 99}, "batch 99"),
        (state | {"bounds": [0, 99]}, "bounds"),
        (state | {"positions": state["positions"] + 1}, "position 60"),
    ]:
        with pytest.raises((ValueError, IndexError), match=reason):
            loader.load_state_dict(bad)


def test_states_load_across_a_release_that_adds_an_option(monkeypatch):
    original, novelty, fingerprint = load(seed=0), ["uniform"], SamplerConfig.fingerprint
    next(rest := iter(original))
    old = original.state_dict()
    with monkeypatch.context() as later:
        later.setitem(states.LATER_OPTIONS, "novelty", "uniform")
        later.setattr(states, "VERSION", 2)
        later.setattr(
            SamplerConfig, "fingerprint", lambda *a: fingerprint(*a) | {"novelty": novelty[0]}
        )
        (resumed := load(seed=0)).load_state_dict(old)
        assert resumed.state_dict()["loader"] == old["loader"]
        assert_same_epochs(resumed, rest)
        novelty[0] = "other"
        with pytest.raises(ValueError, match="its novelty is uniform, and this loader's is other"):
            load(seed=0).load_state_dict(old)
        new = load(seed=0).state_dict() | {"version": 1}
    with pytest.raises(ValueError, match="sets novelty, which this gpusample does not have"):
        load(seed=0).load_state_dict(new)


def test_an_endless_sampler_says_why_it_cannot_be_saved():
    loader = load(sampler=itertools.cycle(range(60)))
    next(iter(loader))
    with pytest.raises(RuntimeError, match="sampler has no length"):
        loader.state_dict()
