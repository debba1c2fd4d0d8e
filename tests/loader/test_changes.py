"""What a loader does when the data, or the loader itself, is changed under it."""

import pytest
import torch
from torch_geometric.loader import ZipLoader
from torch_geometric.nn import GraphSAGE

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader, inference, prepare
from support.compare import assert_same_epochs
from support.graphs import WRITES, random_graph, random_hetero, ring

pytestmark = pytest.mark.filterwarnings("ignore:.*(edited between|too little memory|use of fork)")


def check_follows_edits(loader, data):
    reference = GPUNeighborLoader(data, [2], range(40), batch_size=4, seed=0, device="cpu")
    expected = [batch.n_id for _ in range(2) for batch in reference]
    for number, batch in enumerate(batch for _ in range(2) for batch in loader):
        assert torch.equal(batch.n_id.cpu(), expected[number])
        assert batch.memory.unique().tolist() == [number]
        data.memory += 1
    assert number == 19


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize("prefetch", [None, 0, 8])
def test_an_edit_in_mid_epoch_reaches_the_next_batch(device, tune, prefetch, moved):
    tune(THREADED_BATCH_BYTES=0)
    data = random_graph()
    data.memory = torch.zeros(60, 3, device=device if moved else "cpu")
    options = {"batch_size": 4, "seed": 0, "prefetch": prefetch, "device": device}
    check_follows_edits(GPUNeighborLoader(data, [2], range(40), **options), data)


def test_an_edit_of_pinned_memory_leaves_the_current_batch_alone(cuda):
    data = random_graph()
    data.memory = torch.zeros(60, 4096)
    options = {"batch_size": 4, "seed": 0, "prefetch": 0, "memory_budget": data.memory.nbytes}
    loader = GPUNeighborLoader(data, [2], range(40), device=cuda, **options)
    assert "host, pinned" in loader.describe()
    batch = next(iterator := iter(loader))
    data.memory += 1
    with pytest.warns(UserWarning, match="memory is edited between batches"):
        assert next(iterator).memory.unique().tolist() == [1]
    assert not batch.memory.any()


def test_a_new_loader_notices_edges_rewritten_through_numpy(device):
    data = random_graph()
    old = GPUNeighborLoader(data, [-1], device=device)
    data.edge_index.numpy()[:] = data.edge_index.flip(0).numpy()
    batch = GPUNeighborLoader(data, [-1], device=device)(range(60)).cpu()
    assert len(old) and torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])


def test_replacing_the_edges_under_a_live_loader():
    data = random_graph()
    loader = GPUNeighborLoader(data, [2], device="cpu")
    data.edge_index = data.edge_index[:, :100]
    with pytest.warns(UserWarning, match="edge_index has changed size"):
        next(iter(loader))


@pytest.mark.parametrize("make", [random_graph, random_hetero])
def test_a_prepared_graph_is_not_taken_for_one_without_edges(tmp_path, make):
    graph, seeds = prepare(make(), tmp_path / "graph"), "paper" if make is random_hetero else None
    with pytest.raises(ValueError, match=r"pass graph, not graph\.data"):
        GPUNeighborLoader(graph.data, [2], seeds)
    (graph[WRITES] if seeds else graph).edge_index = torch.zeros(2, 1).long()
    with pytest.raises(ValueError, match="edge_index has been set on a prepared graph"):
        GPUNeighborLoader(graph, [2], seeds)


def test_changes_that_would_be_ignored_are_refused():
    class Collating(GPUNeighborLoader):
        def collate_fn(self, index):
            return index

    with pytest.raises(TypeError, match="overrides collate_fn"):
        Collating(ring(), [1])
    with pytest.raises(TypeError, match="transform must be a function"):
        GPUNeighborLoader(ring(), [1], transform=[])
    for loader in (GPUNeighborLoader(ring(), [1]), GPULinkNeighborLoader(ring(), [1])):
        loader.input_data.time = torch.zeros(6)
        with pytest.raises(ValueError, match="input_data is a copy"):
            next(iter(loader))


def test_inference_runs_a_hook_of_the_model():
    data, model = ring(), GraphSAGE(1, 2, 1)
    expected = -model(data.x, data.edge_index)
    model.register_forward_hook(lambda module, inputs, out: -out)
    torch.testing.assert_close(inference(model, data), expected)


def test_a_loader_takes_the_time_window_of_its_neighbor_sampler():
    data, options = random_graph(), {"batch_size": 30, "seed": 0}
    loader = GPUNeighborLoader(data, [-1], time_attr="time", time_window=2, **options)
    other = GPUNeighborLoader(data, [], neighbor_sampler=loader.node_sampler, **options)
    assert_same_epochs(other, loader)


def test_seeds_may_come_from_nonzero():
    seeds = torch.tensor([0, 1, 0, 1, 0, 0]).nonzero()
    assert GPUNeighborLoader(ring(), [], seeds)([0, 1]).n_id.tolist() == [1, 3]


def test_a_loader_runs_in_the_workers_of_a_zip_loader(device):
    loader = GPUNeighborLoader(random_graph(), [2], seed=0, device=device)
    loader([0])  # compiles once, and not in each worker
    zipped = ZipLoader([loader], batch_size=60, num_workers=1)
    if device.type == "cuda":
        with pytest.raises(RuntimeError, match="give num_workers=0"):
            list(zipped)
    else:
        (first,), (second,) = (batches for _ in range(2) for batches in zipped)
        assert first.e_id.tolist() != second.e_id.tolist()
