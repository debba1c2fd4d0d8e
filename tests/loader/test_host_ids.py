"""`host_ids` moves ids to the host, and changes nothing else."""

import itertools

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader, GPUNeighborSampler
from support.compare import assert_same_epochs
from support.graphs import WRITES, random_graph, random_hetero

IDS = {"n_id", "e_id", "input_id"}


def on_host(batch):
    pairs = (pair for store in batch.stores for pair in store.items())
    return {key for key, value in pairs if torch.is_tensor(value) and value.is_cpu}


class Endless:
    def __iter__(self):
        return itertools.cycle([4, 1, 7])


def reversed_inputs(out):
    out.metadata = (out.metadata[0].flip(0), None)
    return out


@pytest.mark.parametrize(
    ("host_ids", "names"), [(True, IDS), ("n_id", {"n_id"}), (["e_id", "input_id"], IDS - {"n_id"})]
)
def test_the_named_ids_are_on_the_host(cuda, host_ids, names):
    options = {"edge_label_index": WRITES, "batch_size": 64, "seed": 0, "shuffle": True}
    data = random_hetero()
    batches = list(GPULinkNeighborLoader(data, [2], host_ids=host_ids, device=cuda, **options))
    assert all(on_host(batch) == names for batch in batches)
    assert_same_epochs(batches, GPULinkNeighborLoader(data, [2], device="cpu", **options))


@pytest.mark.parametrize(
    "options",
    [
        {"input_id": torch.arange(9, dtype=torch.int32)[:, None] * 3, "pad": True},
        {"shard": (1, 2), "shuffle": True},
        {"transform_sampler_output": reversed_inputs},
    ],
    ids=lambda options: "-".join(options),
)
def test_input_id_is_the_one_that_the_gpu_would_give(cuda, options):
    def batches(**more):
        loader = GPUNeighborLoader(data, [1], range(9), batch_size=4, seed=0, **options, **more)
        return [*loader, loader([5, 2])]

    data = random_graph()
    found = batches(host_ids="input_id", device=cuda)
    assert all(on_host(batch) == {"input_id"} for batch in found)
    assert_same_epochs(found, batches(device="cpu"))


@pytest.mark.parametrize("pad", [False, True])
def test_host_ids_with_seeds_of_several_types(cuda, pad):
    data, nodes = random_hetero(), {"paper": [7, 3, 9, 1], "author": [2, 5, 4]}
    options = {"batch_size": 3, "shuffle": True, "seed": 0, "pad": pad}
    found = list(GPUNeighborLoader(data, [1], nodes, host_ids="input_id", device=cuda, **options))
    assert all(batch[kind].input_id.is_cpu for batch in found for kind in nodes)
    assert_same_epochs(found, GPUNeighborLoader(data, [1], nodes, device="cpu", **options))


def test_the_sampler_takes_host_ids(cuda):
    data = random_hetero()
    mask = torch.arange(data["paper"].num_nodes) % 9 == 4
    requests = [("paper", [7, 3]), ("paper", mask), {"paper": mask, "author": [2, 5]}]
    ours, plain = (GPUNeighborSampler(data, [2], host_ids=True, device=on) for on in (cuda, "cpu"))
    found = [ours.sample(nodes, seed=0) for nodes in requests]
    assert all(on_host(batch) == IDS for batch in found)
    assert_same_epochs(found, [plain.sample(nodes, seed=0) for nodes in requests])


def test_input_id_follows_an_endless_sampler_across_batch_lists(virtual_gpu, monkeypatch):
    virtual_gpu(check=False)
    monkeypatch.setattr("gpusample.engine.schedule._BATCHES_PER_LIST", 2)
    loader = GPUNeighborLoader(random_graph(), [], sampler=Endless(), host_ids="input_id")
    assert [int(batch.input_id) for batch in itertools.islice(loader, 7)] == [4, 1, 7, 4, 1, 7, 4]


def test_the_users_own_ids_go_to_the_host_too(cuda):
    data = Data(
        edge_index=torch.tensor([[0, 1], [1, 2]]), n_id=torch.tensor([7, 8, 9]), num_nodes=3
    )
    (batch,) = GPUNeighborLoader(data, [1], [2], host_ids=True, device=cuda)
    assert batch.n_id.is_cpu and batch.n_id.tolist() == [9, 8]


def test_input_id_adds_no_wait_and_all_other_ids_one(virtual_gpu):
    gpu, data = virtual_gpu(check=False), random_hetero()

    def waits(host_ids):
        loader = GPUNeighborLoader(data, [2], ("paper", range(8)), batch_size=2, host_ids=host_ids)
        gpu.stats.reset()
        assert len(list(loader)) == 4
        return gpu.stats.waits.total()

    assert waits(False) == waits("input_id") == waits(True) - 4


def test_pygs_layer_wise_inference_runs(cuda):
    data = random_graph()
    model = GraphSAGE(data.num_features, 8, 2).eval()
    expected = model(data.x, data.edge_index)
    loader = GPUNeighborLoader(data, [-1], batch_size=32, device=cuda)
    with pytest.raises(RuntimeError, match="on the same device"):
        model.to(cuda).inference(loader, cuda)
    loader.host_ids = True
    torch.testing.assert_close(model.inference(loader, cuda), expected, atol=1e-4, rtol=1e-4)


def test_a_state_suits_a_loader_with_or_without_host_ids():
    one, other = (
        GPUNeighborLoader(random_graph(), [2], batch_size=9, seed=0, device="cpu", host_ids=wanted)
        for wanted in (True, False)
    )
    assert one.state_dict() == other.state_dict()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"host_ids": "x"},
            ValueError,
            "host_ids has 'x', and must be True, False, or one or more",
        ),
        ({"host_ids": [["n_id"]]}, ValueError, r"host_ids has \['n_id'\]"),
        ({"host_ids": 1}, TypeError, "host_ids must be True, False, or .* not 1"),
        ({"host_ids": "e_id", "edge_ids": False}, ValueError, "edge_ids=False leaves out"),
    ],
)
def test_bad_host_ids_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        GPUNeighborLoader(random_graph(), [2], device="cpu", **options)
