"""The package gives the batches that its release gave, and opens what that release stored."""

import json

import pytest
import torch
from torch_geometric.data import Data

from released import stored
from released.cases import CASES
from released.digests import digest
from released.stored import HERE

BATCHES, STATES, PICKLES = (
    json.loads((HERE / f"{name}.json").read_text()) for name in ("batches", "states", "pickles")
)

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")


def saved_state(name):
    return torch.load(HERE / "states" / f"{name}.pt", weights_only=True)


def comparable(value):
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    return (value.dtype, value.tolist()) if isinstance(value, torch.Tensor) else value


def devices(batches):
    return {store.n_id.device for batch in batches for store in batch.node_stores}


def test_every_case_has_a_record_and_every_record_a_case():
    assert BATCHES.keys() == CASES.keys()
    assert STATES.keys() == stored.STATES.keys()
    assert PICKLES.keys() == stored.PICKLES.keys()


@pytest.mark.parametrize("name", BATCHES)
def test_batches(device, name, tmp_path):
    batches = CASES[name].batches(device, tmp_path / "graph")
    assert digest(batches) == BATCHES[name]
    assert devices(batches) == {device}


@pytest.mark.parametrize("name", STATES)
def test_a_saved_state_resumes(device, name):
    loader = stored.STATES[name][0].loader(device)
    loader.load_state_dict(saved_state(name))
    assert digest(stored.following(loader)) == STATES[name]


@pytest.mark.parametrize("name", STATES)
def test_the_same_state_is_saved_today(name):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(3)
        loader, _rest = stored.interrupted(*stored.STATES[name])
    state = loader.state_dict()
    state.pop("sampler_options", None)  # which the release did not record, and does not read
    assert comparable(state) == comparable(saved_state(name))


@pytest.mark.parametrize("name", PICKLES)
def test_a_pickle_opens(device, name):
    """Their loaders have `device=None`, so they take a GPU if there is one."""
    with (HERE / "pickles" / f"{name}.pickle").open("rb") as file:
        batches = stored.following(stored.Unpickler(file).load())
    assert digest(batches) == PICKLES[name]
    assert device.type == "cpu" or devices(batches) == {device}


def test_a_digest_tells_names_dtypes_shapes_values_and_order_apart():
    x = torch.arange(4)
    values = x, x.int(), x.view(2, 2), x.flip(0), x.numpy(), x.tolist(), x.to_sparse()
    passes = [[Data(x=value)] for value in values] + [[Data(y=x)], [Data(x=x[:0].view(0, 2))]]
    passes += [[Data(x=x[:0])], [Data(x=x), Data(x=-x)], [Data(x=-x), Data(x=x)]]
    assert len({str(digest(batches)) for batches in passes}) == len(passes)
