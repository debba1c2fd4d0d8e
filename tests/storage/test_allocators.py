"""How much memory is free depends on torch's allocator and its settings."""

import pytest
import torch

from gpusample.backends import gpus
from support.compare import assert_same_epochs
from support.crowding import KIB, graph, load, table

pytestmark = pytest.mark.filterwarnings("ignore:gpusample has too little memory")
TOTAL = 2**24
FIRST = torch.device("cuda", 0)


@pytest.mark.parametrize(("allocator", "cache"), [("pluggable", 0), ("cudaMallocAsync", 2**22)])
@pytest.mark.parametrize("device", ["cuda:1", "auto"])
def test_loaders_work_under_other_cuda_allocators(virtual_gpu, allocator, cache, device):
    gpu, data = virtual_gpu(memory=TOTAL, count=2, allocator=allocator), graph()
    gpu.occupy(0, 2**23)
    gpu.cache(1, 2**22)
    assert gpus.free_bytes(torch.device("cuda", 1)) == TOTAL - 2**22 + cache
    assert_same_epochs(load(data, device), load(data, "cpu"))
    assert gpu.contexts == {1}


@pytest.mark.parametrize("limit", ["fraction", "private pool"])
def test_memory_that_torch_will_not_give_is_not_planned_with(virtual_gpu, limit):
    gpu, data = virtual_gpu(memory=TOTAL), graph()
    if limit == "fraction":
        torch.cuda.set_per_process_memory_fraction(1200 * KIB / TOTAL)
    else:
        gpu.capture(0, TOTAL - 1200 * KIB)
    loader = load(data, "cuda")
    assert table(loader)["x"] == "host, pinned"
    assert_same_epochs(loader, load(data, "cpu"))


@pytest.mark.parametrize(("fraction", "free"), [(1.0, 10), (0.5, 5), (0.125, 0)])
def test_free_bytes_is_what_can_be_allocated(virtual_gpu, fraction, free):
    gpu, free = virtual_gpu(memory=TOTAL, count=2), free * 2**20
    held = torch.empty(2**20, dtype=torch.uint8, device=FIRST)
    gpu.capture(0, 2 * 2**20)
    gpu.capture(1, 2**20)
    gpu.occupy(0, 3 * 2**20)
    gpu.cache(0, 4 * 2**20)
    torch.cuda.set_per_process_memory_fraction(fraction)
    assert gpus.free_bytes(FIRST) == gpus.survey()[0] == free
    held.new_empty(free)
    with pytest.raises(torch.OutOfMemoryError):
        held.new_empty(free + 1)


def test_auto_passes_over_a_gpu_with_a_small_fraction(virtual_gpu):
    gpu = virtual_gpu(memory=TOTAL, count=3)
    torch.cuda.set_per_process_memory_fraction(0.25, 1)
    gpu.occupy(0, 2**23)
    gpu.occupy(2, 2**22)
    assert load(graph(), "auto").device == torch.device("cuda", 2)
    assert gpu.contexts == {1, 2}


def test_the_out_of_memory_error_names_the_memory_fraction(virtual_gpu):
    virtual_gpu(memory=TOTAL)
    torch.cuda.set_per_process_memory_fraction(0.001)
    with pytest.raises(torch.OutOfMemoryError, match=r"per_process_memory_fraction allows 0\.1%"):
        load(graph(), "cuda")


def test_host_features_under_an_allocator_that_ignores_record_stream(virtual_gpu):
    virtual_gpu(allocator="pluggable")
    data = graph()
    loader = load(data, "cuda", memory_budget=900 * KIB)
    total = sum(batch.x.double().sum() for batch in loader)  # the host never waits
    expected = sum(batch.x.double().sum() for batch in load(data, "cpu"))
    torch.testing.assert_close(total.cpu(), expected)
