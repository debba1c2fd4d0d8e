"""Pinning in place: what happens when the memory moves, or is part of something larger."""

import copy
import gc
import mmap
import pickle
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from gpusample import prepare
from gpusample.storage import host
from support.compare import assert_same_epochs
from support.crowding import KIB, graph, load, table
from virtual_gpu import StreamError, VirtualGPU

pytestmark = pytest.mark.filterwarnings("ignore:gpusample has too little memory")
NODES, WIDTH = 2000, 128
ROW_BYTES = 4 * WIDTH


def hosted(data, device="cuda", **options):
    return load(data, device, memory_budget=900 * KIB, **options)


def with_x(x):
    data = graph()
    data.x = x
    return data


def assert_right(loader):
    assert_same_epochs(loader, load(loader.data, "cpu"))


def rows(count):
    return np.random.default_rng(0).random((count, WIDTH), np.float32)


@pytest.fixture(params=sorted(torch.multiprocessing.get_all_sharing_strategies()))
def strategy(request):
    before = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy(request.param)
    yield
    torch.multiprocessing.set_sharing_strategy(before)


def send(tensor):
    """As to another process."""
    pickle.loads(ForkingPickler.dumps(tensor))


@pytest.mark.parametrize("move", [torch.Tensor.share_memory_, send, lambda x: x[5].share_memory_()])
def test_memory_is_unpinned_before_it_moves(virtual_gpu, strategy, move):
    gpu, data = virtual_gpu(), graph()
    loader = hosted(data)
    iterator = iter(loader)
    first = next(iterator)  # and two more batches are reading x
    move(data.x)
    assert not gpu.pins  # or torch would take the next tensor at that address for pinned
    assert_same_epochs([first, *iterator], load(data, "cpu"))
    assert_right(hosted_again := hosted(data))
    assert [pin[:2] for pin in gpu.pins] == [(hosted_again.data.x.data_ptr(), data.x.nbytes)]


def test_a_second_loader_after_the_first_ones_memory_has_moved(cuda):
    first = hosted(graph(), cuda)
    first.data.x.share_memory_()
    second = hosted(with_x(torch.ones(NODES, WIDTH)), cuda)  # likely at the old address
    assert_right(second)
    assert_right(first)


def test_shared_memory_is_sent_in_mid_epoch_and_stays_pinned(virtual_gpu, strategy):
    gpu, data = virtual_gpu(), graph().share_memory_()
    iterator = iter(hosted(data))
    first = next(iterator)
    gpu.stats.reset()
    send(data.x)
    assert gpu.pins and not gpu.stats.waits
    assert_same_epochs([first, *iterator], load(data, "cpu"))


def test_shared_memory_moves_again_for_another_strategy(virtual_gpu, monkeypatch):
    gpu, data = virtual_gpu(), graph().share_memory_()
    loader = hosted(data)
    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", "file_system")
    data.x.share_memory_()
    assert not gpu.pins
    assert_right(loader)


def test_a_move_that_fails_leaves_the_memory_pinned(virtual_gpu, monkeypatch):
    def full(storage):
        raise RuntimeError("No space left on device")

    virtual_gpu()
    loader = hosted(graph())
    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", full)
    with pytest.raises(RuntimeError, match="No space"):
        loader.data.x.share_memory_()
    assert_right(loader)


def test_a_forked_child_can_move_its_copy(virtual_gpu):
    virtual_gpu()
    loader = hosted(with_x(torch.ones(NODES, WIDTH)))
    worker = torch.utils.data.DataLoader(
        [0],
        collate_fn=lambda _: loader.data.x.share_memory_().is_shared(),
        num_workers=1,
        multiprocessing_context="fork",
        timeout=60,
    )
    assert list(worker) == [True]
    assert_right(loader)


def test_a_pinned_tensor_can_be_saved_and_copied(virtual_gpu):
    gpu, data = virtual_gpu(), graph()
    loader = hosted(data)
    for copied in (copy.deepcopy(data.x), pickle.loads(pickle.dumps(data.x))):
        assert torch.equal(copied.share_memory_(), data.x)
    assert [pin[0] for pin in gpu.pins] == [data.x.data_ptr()]
    assert_right(loader)


def test_a_move_from_cpp_is_found_at_the_next_pinning(needs_compiler):
    with pytest.raises(StreamError, match="moved without"), VirtualGPU() as gpu:
        backend = SimpleNamespace(device=torch.device("cuda", 0))
        first, second = torch.ones(1000), torch.ones(1000)
        pins = [host.pin(first, backend)]
        torch.UntypedStorage._share_fd_cpu_(first.untyped_storage())
        pins.append(host.pin(second, backend))
        pinned = [pin[0] for pin in gpu.pins]
        pins.clear()
    assert pinned == [second.data_ptr()]


def test_pinned_memory_cannot_grow_and_can_be_pinned_again(virtual_gpu):
    gpu, data = virtual_gpu(), graph()
    loader = hosted(data)
    with pytest.raises(RuntimeError, match="not resizable"):
        data.x.detach().resize_(2 * NODES, WIDTH)
    assert_right(loader)
    del loader
    assert not gpu.pins
    assert table(hosted(data))["x"] == "host, pinned"


@pytest.mark.parametrize("replace", [torch.Tensor.set_, torch.Tensor.data.__set__])
def test_a_tensor_that_is_given_other_memory(virtual_gpu, replace):
    gpu, data = virtual_gpu(), graph()
    loader = hosted(data)
    replace(data.x, data.x + 1)
    assert_right(loader)
    gc.collect()
    assert [pin[0] for pin in gpu.pins] == [data.x.data_ptr()]


@pytest.mark.parametrize("prepared", [False, True])
def test_a_pinned_graph_outlasts_a_move_of_the_data(virtual_gpu, tmp_path, prepared):
    virtual_gpu()
    data = prepare(graph(), tmp_path / "graph") if prepared else graph()
    loader = load(data, "cuda", memory_budget=330 * KIB)
    assert table(loader)["graph (CSR)"] == "host, pinned"
    for key in ("x", "y") if prepared else ("x", "y", "edge_index"):
        getattr(data, key).share_memory_()
    assert_right(loader)


def test_loaders_share_one_pinned_graph(virtual_gpu):
    gpu, data = virtual_gpu(), graph()
    first = load(data, "cuda", memory_budget=330 * KIB)
    pins = gpu.pins
    second = load(data, "cuda", memory_budget=330 * KIB)
    assert table(first)["graph (CSR)"] == "host, pinned"
    del first
    assert gpu.pins == pins
    assert_right(second)


def in_bytes(make):
    def parent():
        pages = make(3 * NODES * ROW_BYTES)
        pages[:] = rows(3 * NODES).tobytes()
        return np.frombuffer(memoryview(pages), np.float32).reshape(-1, WIDTH)

    return parent


PARENTS = {
    "array": lambda: rows(3 * NODES),
    "transposed": lambda: rows(3 * NODES).T.copy("F").T,
    "bytearray": in_bytes(bytearray),
    "mmap": in_bytes(lambda size: mmap.mmap(-1, size, mmap.MAP_PRIVATE)),
    "tensor": lambda: torch.from_numpy(rows(3 * NODES)).share_memory_().numpy(),
}


@pytest.mark.parametrize("kind", PARENTS)
def test_slices_of_an_array_pin_all_of_it_once(virtual_gpu, kind):
    gpu, parent = virtual_gpu(), PARENTS[kind]()
    first, second = (hosted(with_x(parent[at : at + NODES])) for at in (10, NODES))
    assert [pin[:2] for pin in gpu.pins] == [(parent.ctypes.data, parent.nbytes)]
    assert table(first)["x"] == table(second)["x"] == "host, pinned"
    assert np.array_equal(torch.from_numpy(parent).cuda().cpu().numpy(), parent)
    del first
    assert_right(second)
    del second
    assert not gpu.pins


def test_a_pinned_mapping_cannot_be_closed(virtual_gpu):
    virtual_gpu()
    pages = mmap.mmap(-1, NODES * ROW_BYTES)
    loader = hosted(with_x(np.ndarray((NODES, WIDTH), np.float32, pages)))
    with pytest.raises(BufferError):
        pages.close()
    del loader
    gc.collect()
    pages.close()


VIEWS = {
    "start": lambda parent: torch.from_numpy(parent[:NODES]),
    "middle": lambda parent: torch.from_numpy(parent[10 : 10 + NODES]),
    "buffer": lambda parent: torch.frombuffer(
        parent, dtype=torch.float32, count=NODES * WIDTH, offset=ROW_BYTES
    ).view(NODES, WIDTH),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("fits_in_ram", [True, False])
def test_a_tensor_that_may_be_part_of_an_array_is_left_unpinned(
    cuda, monkeypatch, view, fits_in_ram
):
    if not fits_in_ram:
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * KIB))
    parent = rows(3 * NODES)
    loader = hosted(with_x(VIEWS[view](parent)), cuda)
    assert np.array_equal(torch.from_numpy(parent).to(cuda).cpu().numpy(), parent)
    assert table(loader)["x"] == ("host, pinned, copy" if fits_in_ram else "host, staged")
    assert_right(loader)


def test_a_view_of_shared_pages_pins_all_of_them(virtual_gpu):
    gpu = virtual_gpu()
    parent = in_bytes(lambda size: mmap.mmap(-1, size))()
    loader = hosted(with_x(VIEWS["buffer"](parent)))
    assert [pin[:2] for pin in gpu.pins] == [(parent.ctypes.data, parent.nbytes)]
    assert_right(loader)


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("deleted", [False, True])
def test_a_slice_of_a_mapped_file(virtual_gpu, tmp_path, wrap, deleted):
    gpu = virtual_gpu()
    np.save(tmp_path / "x.npy", rows(3 * NODES))
    parent = np.load(tmp_path / "x.npy", mmap_mode="r+")
    if deleted:  # so that it cannot be mapped again
        (tmp_path / "x.npy").unlink()
    loader = hosted(with_x(wrap(parent[NODES : 2 * NODES])))
    assert np.array_equal(torch.from_numpy(parent).cuda().cpu().numpy(), parent)
    ((_, size, _),) = gpu.pins
    assert size // (NODES * ROW_BYTES) == (3 if deleted else 1)
    assert table(loader)["x"] == "host, pinned"
    assert_right(loader)
