"""The package gives the batches that its releases gave, and opens what they stored."""

import json
import shutil

import pytest
import torch
from torch_geometric.data import Data

import gpusample
from released import catalog, release_0_2, stored
from released.catalog import CASES, file_of
from released.digests import digest
from released.stored import HERE

BATCHES, STATES, PICKLES = (
    json.loads((HERE / f"{name}.json").read_text()) for name in ("batches", "states", "pickles")
)

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")


def saved_state(name):
    return torch.load(file_of("states", name), weights_only=True)


def comparable(value):
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    return (value.dtype, value.tolist()) if isinstance(value, torch.Tensor) else value


def devices(batches):
    return {store.n_id.device for batch in batches for store in batch.node_stores}


def test_every_case_has_a_record_and_every_record_a_case():
    assert BATCHES.keys() == CASES.keys()
    assert STATES.keys() == catalog.STATES.keys()
    assert PICKLES.keys() == catalog.PICKLES.keys()


@pytest.mark.parametrize("name", BATCHES)
def test_batches(device, name, tmp_path):
    batches = CASES[name].batches(device, tmp_path / "graph")
    assert digest(batches) == BATCHES[name]
    assert devices(batches) == {device}


@pytest.mark.parametrize("name", STATES)
def test_a_saved_state_resumes(device, name):
    loader = catalog.STATES[name][0].loader(device)
    loader.load_state_dict(saved_state(name))
    assert digest(stored.following(loader)) == STATES[name]


@pytest.mark.parametrize("name", STATES)
def test_the_same_state_is_saved_today(name):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(3)
        loader, _rest = stored.interrupted(*catalog.STATES[name])
    state = loader.state_dict()
    if not name.startswith(release_0_2.PREFIX):
        state.pop("sampler_options", None)  # which 0.1.0 did not record, and does not read
    assert comparable(state) == comparable(saved_state(name))


@pytest.mark.parametrize("name", PICKLES)
def test_a_pickle_opens(device, name):
    """Their loaders have `device=None`, so they take a GPU if there is one."""
    with file_of("pickles", name).open("rb") as file:
        batches = release_0_2.following(stored.Unpickler(file).load())
    assert digest(batches) == PICKLES[name]
    assert device.type == "cpu" or devices(batches) == {device}


def test_saved_norms_are_found_and_read(device, tmp_path, monkeypatch):
    (file,) = shutil.copytree(release_0_2.FOLDER / "norms", tmp_path / "norms").iterdir()
    monkeypatch.setattr("gpusample.engine.norms.estimate", None)
    loader = release_0_2.with_saved_norms(device, tmp_path / "norms")
    torch.testing.assert_close(
        (loader.node_norm, loader.edge_norm), torch.load(file), rtol=0, atol=0
    )
    assert [*file.parent.iterdir()] == [file]


def test_a_folder_of_version_2_opens(device):
    pytest.importorskip("torch_frame")
    folder, data = release_0_2.FOLDER / "prepared_v2", release_0_2.framed()
    data.num_nodes = 24  # which a prepared graph always has
    assert json.loads((folder / "manifest.json").read_text())["version"] == 2
    options = {"input_time": [20] * 24, "time_attr": "edge_time", "batch_size": 9, "seed": 1}
    found, expected = (
        [batch.cpu() for batch in gpusample.GPUNeighborLoader(g, [3, 2], device=device, **options)]
        for g in (gpusample.load(folder), data)
    )
    assert [batch.pop("tf") == data.tf[batch.n_id] for batch in found + expected] == [True] * 6
    assert digest(found) == digest(expected)


@pytest.mark.parametrize("name", release_0_2.MODELS)
def test_a_saved_model_gives_its_scores(device, name):
    expected = torch.load(release_0_2.FOLDER / f"scores_{name}.pt")
    torch.testing.assert_close(release_0_2.scores_of(name, device), expected, rtol=1e-4, atol=1e-5)


def test_a_digest_tells_names_dtypes_shapes_values_and_order_apart():
    x = torch.arange(4)
    values = x, x.int(), x.view(2, 2), x.flip(0), x.numpy(), x.tolist(), x.to_sparse()
    passes = [[Data(x=value)] for value in values] + [[Data(y=x)], [Data(x=x[:0].view(0, 2))]]
    passes += [[Data(x=x[:0])], [Data(x=x), Data(x=-x)], [Data(x=-x), Data(x=x)]]
    assert len({str(digest(batches)) for batches in passes}) == len(passes)
