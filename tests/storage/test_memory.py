"""Crowded GPUs: the plan, stepping down, pinning, and errors that help."""

import gc
import re
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader, prepare
from gpusample.loader.base import engine_of
from gpusample.storage.placement import parse_budget
from support.compare import assert_same, assert_same_epochs
from support.crowding import KIB, graph, load, table
from support.graphs import WRITES, random_hetero, ring

pytestmark = pytest.mark.filterwarnings("ignore:gpusample has too little memory")


def mapped(data, tmp_path):
    np.save(tmp_path / "x.npy", data.x.numpy())
    data.x = np.load(tmp_path / "x.npy", mmap_mode="r")
    return data


TIERS = {
    "everything": (2000 * KIB, "cuda:0", "cuda:0", False),
    "smaller groups": (1450 * KIB, "cuda:0", "cuda:0", True),
    "host features": (900 * KIB, "cuda:0", "host, pinned", True),
    "host graph": (330 * KIB, "host, pinned", "host, pinned", True),
}


@pytest.mark.parametrize("tier", TIERS)
def test_each_tier_keeps_to_its_budget(cuda, tier):
    budget, csr, features, warned = TIERS[tier]
    data = graph()
    expected = list(load(data, "cpu"))
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader = load(data, cuda, memory_budget=budget)
        for batch, wanted in zip(loader, expected, strict=True):
            assert_same(batch, wanted)
    assert torch.cuda.max_memory_allocated() - before <= budget
    assert (table(loader)["graph (CSR)"], table(loader)["x"]) == (csr, features)
    assert ("16 at a time" not in loader.describe()) == warned
    assert sum("too little memory" in str(warning.message) for warning in caught) == warned


@pytest.mark.parametrize(
    "options",
    [
        {"time_attr": "time", "weight_attr": "w"},
        {"disjoint": True, "pad": True},
        {"subgraph_type": "induced", "edge_ids": False},
        {"edge_label_index": WRITES, "neg_sampling": "triplet", "exclude_edges": "target"},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:calibration batches")
def test_every_budget_gives_the_same_batches_or_an_error(cuda, options):
    data = random_hetero()
    data["paper"].x, data[WRITES].edge_attr = torch.randn(40, 60), torch.randn(120, 300)

    def make(device, budget=None):
        settings = options | {"batch_size": 2, "seed": 0, "device": device, "memory_budget": budget}
        if "edge_label_index" in options:
            return GPULinkNeighborLoader(data, [1], sampler=range(8), **settings)
        return GPUNeighborLoader(data, [1, 1], ("paper", range(8)), **settings)

    expected, plans, budget = list(make("cpu")), set(), 500 * KIB
    with pytest.raises(torch.OutOfMemoryError, match="raise memory_budget"):
        while budget := int(budget * 0.93):
            loader = make(cuda, budget)
            if (
                plan := (*table(loader).values(), engine_of(loader).buffer_sizes.group_size)
            ) not in plans:
                plans.add(plan)
                assert_same_epochs(loader, expected)
            del loader
    assert len(plans) >= 2


@pytest.mark.parametrize(
    ("free", "features"), [(4000 * KIB, "cuda:0"), (1500 * KIB, "host, pinned")]
)
def test_free_memory_decides_and_leaves_headroom(virtual_gpu, free, features):
    gpu = virtual_gpu(memory=2**24)
    gpu.occupy(0, 2**24 - free)
    gpu.cache(0, free - KIB)  # the driver sees next to nothing free
    loader = load(graph(), "cuda")
    assert table(loader)["x"] == features
    assert sum(1 for _ in loader) == 20
    assert gpu.stats.peak_memory <= 0.75 * free


def test_nothing_is_uploaded_before_the_plan_fails(virtual_gpu):
    gpu = virtual_gpu(memory=2**24, count=4)
    for device, taken in enumerate([2**24 - 10 * KIB, 2**23, 2**24, 0]):
        gpu.occupy(device, taken)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        load(graph(), None)
    assert re.match(
        r"gpusample needs about .* \([\d,]+ bytes\) on cuda:0 \(Virtual GPU\)", str(caught.value)
    )
    for part in (
        "10.0 KiB (10,240 bytes) are free",
        "enough free memory: cuda:1 (8.0 MiB free), cuda:3 (16.0 MiB free).",
        "device='auto'",
    ):
        assert part in str(caught.value)
    assert (gpu.stats.bytes_to_device, gpu.contexts) == (0, {0})


@pytest.mark.parametrize("visible", [None, "3,0,2"])
def test_device_auto_picks_the_emptiest_gpu(virtual_gpu, monkeypatch, visible):
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)  # which hides an idle GPU
    gpu = virtual_gpu(memory=2**24, count=4 if visible else 3)
    for device, taken in enumerate([2**23, 2**22 + 2**21, 2**22]):
        gpu.occupy(device, taken)
    gpu.cache(2, 2**23)
    loader = load(graph(), "auto")
    assert next(iter(loader)).x.device == loader.device == torch.device("cuda:2")
    assert "most free memory, 12.0 MiB" in loader.describe()
    assert gpu.contexts == {2}


@pytest.mark.parametrize("count", [1, 2])
def test_device_auto_without_nvml(virtual_gpu, monkeypatch, count):
    virtual_gpu(count=count)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pynvml", None)
        if count == 1:
            assert GPUNeighborLoader(ring(), [1], device="auto").device == torch.device("cuda:0")
        else:
            with pytest.raises(RuntimeError, match="pip install nvidia-ml-py"):
                GPUNeighborLoader(ring(), [1], device="auto")


def test_running_out_of_memory_in_mid_epoch(virtual_gpu):
    gpu, data = virtual_gpu(memory=2**24), graph()
    loader, expected = load(data, "cuda"), list(load(data, "cpu"))
    iterator = iter(loader)
    batches = [next(iterator).cpu()]
    held = torch.cuda.memory_allocated()
    gpu.occupy(0, 2**24 - held)
    with pytest.warns(UserWarning, match="fewer batches at a time"):
        batches += [next(iterator).cpu() for _ in range(3)]
    gpu.occupy(0, 2**24)
    with pytest.raises(torch.OutOfMemoryError, match="to go on with the epoch, and 0 B"):
        next(iterator)
    with pytest.raises(torch.OutOfMemoryError, match="for this batch"):
        loader([0])
    gpu.occupy(0, 0)
    assert_same_epochs([*batches, *iterator], expected)
    assert len(list(loader)) == 20


def test_memory_that_is_taken_during_construction(virtual_gpu, monkeypatch):
    gpu = virtual_gpu(memory=2**24)
    answers = iter([(2**24, 2**24)])
    gpu.occupy(0, 2**24 - 100 * KIB)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "mem_get_info", lambda device: next(answers, (100 * KIB, 2**24)))
        with pytest.raises(torch.OutOfMemoryError, match=r"gpusample needs about .* to set up"):
            load(graph(), "cuda")


@pytest.mark.parametrize("staged", [False, True])
def test_the_hit_rate_is_that_of_the_most_linked_rows(virtual_gpu, tmp_path, staged):
    gpu, data = virtual_gpu(read_only_pins=not staged), mapped(graph(), tmp_path)
    loader = load(data, "cuda", memory_budget=900 * KIB)
    assert table(loader)["x"] == ("host, staged" if staged else "host, pinned")
    assert [flags & 8 for _, _, flags in gpu.pins] == ([] if staged else [8])
    batches = list(loader)
    assert_same_epochs(batches, load(data, "cpu"))

    hot = next(store.cache for a, store in engine_of(loader).stores.items() if a.name == "x")
    cached, degrees = hot.places.cpu() >= 0, data.edge_index[0].bincount(minlength=2000)
    assert degrees[cached].min() >= degrees[~cached].max()
    rate = cached[torch.cat([batch.n_id.cpu() for batch in batches])].double().mean()
    assert f"hit rate {rate:.1%}" in table(loader)["x cache"]
    assert rate > 1.5 * cached.double().mean()


@pytest.mark.parametrize("options", [{}, {"pad": True}, {"batch_size": 80, "prefetch": 0}], ids=str)
def test_a_file_larger_than_ram_is_staged(cuda, tmp_path, monkeypatch, options):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * KIB))
    monkeypatch.setattr("gpusample.storage.stores._BYTES_PER_THREAD", 20 * KIB)
    data = graph()
    data.x = data.x.repeat(1, 2)
    loader = load(mapped(data, tmp_path), cuda, memory_budget=2000 * KIB, **options)
    assert table(loader)["x"] == "host, staged"
    assert_same_epochs(loader, load(data, "cpu", **options))


def test_host_features_are_pinned_in_place_once_and_until_the_last_loader_goes(virtual_gpu):
    gpu, data = virtual_gpu(), graph()
    first, second = (load(data, "cuda", memory_budget=900 * KIB) for _ in range(2))
    assert [pin[:2] for pin in gpu.pins] == [(data.x.data_ptr(), data.x.nbytes)]
    assert set(engine_of(first).stores.values()) == set(engine_of(second).stores.values())
    del first
    batch = next(iter(second))
    assert gpu.pins
    del second
    assert not gpu.pins and not data.x.is_pinned()
    assert torch.equal(batch.x.cpu(), data.x[batch.n_id.cpu()])


@pytest.mark.parametrize("layout", ["pinned", "column-major", "shared storage", "on the GPU"])
def test_host_features_in_other_layouts(virtual_gpu, layout):
    gpu, data = virtual_gpu(), graph()
    if layout == "pinned":
        data.x = data.x.pin_memory()
    elif layout == "column-major":
        data.x = data.x.T.contiguous().T
    elif layout == "shared storage":
        data.x, data.z = data.x.repeat(2, 1).split(2000)
    else:
        data.x = data.x.cuda().T.contiguous().T
    loader = load(data, "cuda", memory_budget=900 * KIB)
    assert table(loader)["x"].startswith("host, pinned")
    assert len(gpu.pins) == (layout != "pinned")
    assert_same_epochs(loader, load(data, "cpu"))


@pytest.mark.parametrize("edited", [False, True])
def test_pinning_never_copies_a_prepared_graph(virtual_gpu, tmp_path, edited):
    gpu, prepared = virtual_gpu(), prepare(graph(), tmp_path / "graph")
    if edited:
        prepared.x[:100] = 7
    loader = load(prepared, "cuda", memory_budget=330 * KIB)
    assert table(loader)["graph (CSR)"] == "host, pinned"
    assert table(loader)["x"] == ("host, staged" if edited else "host, pinned")
    assert gpu.pins and not gpu.stats.copied_by_pinning
    assert_same_epochs(loader, load(prepared, "cpu"))


def test_shared_memory_needs_no_read_only_pin(virtual_gpu):
    virtual_gpu(read_only_pins=False)
    loader = load(graph().share_memory_(), "cuda", memory_budget=900 * KIB)
    assert table(loader)["x"] == "host, pinned"


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_memory_that_moves_in_mid_epoch(virtual_gpu, device):
    gpu, data = virtual_gpu(), graph()
    loader = load(data, device, memory_budget=900 * KIB, prefetch=0)
    iterator = iter(loader)
    first = next(iterator).cpu()
    data.x.share_memory_()
    assert_same_epochs([first, *iterator], load(data, "cpu"))
    del loader, iterator
    gc.collect()
    assert not gpu.pins


def test_reading_the_host_leaves_the_gpu_to_the_model(virtual_gpu, tune):
    gpu, data = virtual_gpu(), graph()
    tune(PCIE_BLOCKS=4, BLOCK_SIZE=32)
    options = {"memory_budget": 500 * KIB, "batch_size": 8}
    loader = load(data, "cuda", **options)
    assert_same_epochs(loader, load(data, "cpu", **options))
    assert gpu.stats.pcie_blocks == {"fetch_rows": 4, "sample_edges": 4}


def test_replacing_an_attribute_frees_the_old_copy_first(virtual_gpu):
    gpu, data = virtual_gpu(memory=2400 * KIB), graph()
    loader = load(data, "cuda")
    data.x = data.x + 1
    gc.disable()
    try:
        assert table(loader)["x"] == "cuda:0"
    finally:
        gc.enable()
    assert gpu.stats.peak_memory < 2000 * KIB


def test_the_host_stays_close_to_the_consumer_across_pcie(virtual_gpu):
    gpu = virtual_gpu()
    iterator = iter(load(graph(), "cuda", memory_budget=900 * KIB))
    gpu.stats.reset()
    for taken in range(1, 11):
        next(iterator)
        assert gpu.stats.launches["finish_batch"] == taken + 2
    assert gpu.stats.waits["Event.synchronize"] >= 8


def test_a_consumer_that_never_waits_across_pcie(cuda):
    data = graph()
    total = sum(batch.x.double().sum() for batch in load(data, cuda, memory_budget=900 * KIB))
    expected = sum(batch.x.double().sum() for batch in load(data, "cpu"))
    torch.testing.assert_close(total.cpu(), expected)


@pytest.mark.parametrize(
    ("text", "size"),
    [("8GiB", 2**33), ("1.5 MB", 1_500_000), ("2kib", 2048), ("100B", 100), (1e9, 10**9)],
)
def test_memory_budget_may_be_text(text, size):
    assert parse_budget(text) == size
