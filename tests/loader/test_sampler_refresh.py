"""A sampler's `refresh`, with requests in flight."""

import contextlib
import copy
import threading

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.sampler import EdgeSamplerInput, NegativeSampling

from gpusample import GPUNeighborLoader, GPUNeighborSampler
from gpusample.loader import pipeline
from gpusample.storage import relations
from support.compare import assert_same
from support.graphs import random_graph, random_hetero
from support.growth import grow, numbers_in, unseen


def assert_as_new(sampler, nodes, **options):
    new = GPUNeighborSampler(copy.deepcopy(sampler.data), [3, 2], device="cpu", **options)
    assert_same(sampler.sample(nodes, seed=1), new.sample(nodes, seed=1))
    return new


@pytest.mark.parametrize(
    "options",
    [{"time_attr": "time", "weight_attr": "w"}, {"sample_direction": "backward"}],
    ids=len,
)
def test_a_refreshed_sampler_equals_a_new_one_without_sorting(monkeypatch, options):
    sampler = GPUNeighborSampler(data := random_hetero(), [3, 2], device="cpu", **options)
    copied = copy.copy(sampler)
    for own in (sampler, copied):
        grow(data, 2, 10)
        with monkeypatch.context() as patch:
            patch.delattr(relations, "_build")
            own.refresh()
        assert_as_new(own, {"paper": [0, 41], "author": [26]}, **options)


@pytest.mark.parametrize("of_loader", [False, True])
def test_the_times_of_seeds_and_negatives_follow_unseen_edits(of_loader):
    data, options = random_graph(5000, 10_000), {"time_attr": "time", "seed": 0}
    data.time[:], data.time[1] = 5, 9
    kind = GPUNeighborLoader if of_loader else GPUNeighborSampler
    sampler, other = (kind(data, [3, 2], device="cpu", **options) for _ in "ab")
    sampler, other = (own.node_sampler if of_loader else own for own in (sampler, other))
    links = EdgeSamplerInput(None, torch.tensor([2]), torch.tensor([3]), time=torch.tensor([0]))
    for own in (sampler, other):
        own.sample([1])
        own.sample_from_edges(links, NegativeSampling("triplet", 3))
    unseen(data.time)[1] = 0
    sampler.refresh([1])
    assert_as_new(sampler, [1], **options)
    out = sampler.sample_from_edges(links, NegativeSampling("triplet", 3))
    assert out.node[out.metadata[3]].tolist() == [[1, 1, 1]]


def test_rows_are_written_in_place_unless_a_request_holds_them(virtual_gpu):
    gpu, data = virtual_gpu(), random_graph()
    data.x = torch.zeros(60, 512)
    sampler = GPUNeighborSampler(data, [1], device="cuda")

    def rows():
        stores = sampler._pipeline.snapshot.engine.stores
        return next(store.tensor for a, store in stores.items() if a.name == "x")

    address, data.x[7] = rows().data_ptr(), 1
    gpu.stats.reset()
    sampler.refresh([7])
    assert rows().data_ptr() == address and gpu.stats.bytes_to_device < 2 * 2048
    request, before, data.x[7] = sampler._pipeline.current(), rows(), 2
    sampler.refresh([7])
    assert (before[7, 0], sampler.sample([7]).x[0, 0]) == (1, 2) and request


def test_rows_are_not_written_under_a_gather_on_another_stream(cuda):
    """Nothing makes the host wait for the request, so only `refresh` can order the two."""
    sampler = GPUNeighborSampler(data := random_graph(), [1], device=cuda)
    before = data.x[7].tolist()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        batch = sampler.sample([7])
    data.x[7] = 5
    sampler.refresh([7])
    stream.synchronize()
    assert batch.x[0].tolist() == before and sampler.sample([7]).x[0].tolist() == [5] * 4


@pytest.mark.filterwarnings("ignore:.*has changed")
def test_a_sampler_goes_on_after_bad_data_and_after_a_failure_to_build(cuda, monkeypatch):
    sampler = GPUNeighborSampler(data := random_graph(), [3, 2], device=cuda)
    before = sampler.sample([0, 1], seed=0)
    grow(data, 1, 5)
    data.edge_index[0, -1] = 61
    with pytest.raises(IndexError, match="holds the id 61"):
        sampler.refresh()
    assert_same(sampler.sample([0, 1], seed=0), before)
    data.edge_index[0, -1] = 60
    with monkeypatch.context() as patch, pytest.raises(NameError, match="Engine"):
        patch.delattr(pipeline, "Engine")
        sampler.refresh([0])
    assert_same(sampler.sample([0, 1], seed=0), before)
    sampler.refresh([0])
    assert_as_new(sampler, [0, 60])


@pytest.mark.filterwarnings("ignore:.*(has changed|goes on with the data)")
def test_requests_see_one_graph_or_the_next_while_data_changes(device):
    def set_version(number):
        """Node 0 has so many edges, and every attribute holds that number."""
        data.x = torch.full((9 + number, 2), number)
        data.edge_index = torch.stack([torch.arange(number) % 8 + 1, torch.arange(number) * 0])
        assert served.acquire(timeout=60)  # a request that finds the data half changed
        data.y, data.edge_attr = data.x[:, 0].clone(), torch.full((number, 1), number)

    def serve():
        on_gpu = device.type == "cuda"
        try:
            with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
                while not done.is_set():
                    seen.append(numbers_in(sampler.sample([0])))
                    served.release()
        except Exception as error:
            seen.append({error, None})
            served.release(99)

    data, done, seen, served = Data(), threading.Event(), [], threading.Semaphore(1)
    set_version(4)
    sampler = GPUNeighborSampler(data, [-1], device=device)
    for thread in (threads := [threading.Thread(target=serve) for _ in "ab"]):
        thread.start()
    try:
        for number in range(5, 8):
            served = threading.Semaphore(0)
            set_version(number)
            sampler.refresh([0] if number % 2 else None)
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert [numbers for numbers in seen if len(numbers) != 1] == []
    assert len({*map(min, seen)}) >= 2 and sampler.sample([0]).num_edges == 7
