"""Devices, placement and memory, as torch shows them."""

import copy
import sys
import threading

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from virtual_gpu import VirtualGPU, VirtualGPUError

from .launcher import longs

FIRST, SECOND = torch.device("cuda:0"), torch.device("cuda:1")


def test_torch_is_restored_after_the_virtual_gpu():
    def snapshot():
        patched = torch.cuda.Stream, torch.Generator, torch.version.cuda, threading.Thread.start
        return *patched, torch.cuda.is_available(), sys.modules.get("cupy")

    before = snapshot()
    with VirtualGPU():
        tensor = longs()
        with pytest.raises(VirtualGPUError, match="already active"), VirtualGPU():
            pass
    assert snapshot() == before
    assert not tensor.is_cuda


def test_device_queries(gpu):
    assert torch.cuda.is_available() and torch.version.cuda
    assert torch.cuda.device_count() == 2
    assert torch.cuda.get_device_properties(1).total_memory == 2**24
    assert torch.cuda.get_device_capability() == (9, 0)
    assert torch.cuda.get_device_name("cuda:0") == "Virtual GPU"
    with torch.cuda.device(1):
        assert longs().device == SECOND
    assert torch.cuda.current_device() == 0
    torch.cuda.set_device(SECOND)
    assert longs().device == SECOND
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        longs(device="cuda:2")


@pytest.mark.parametrize("inference", [False, True])
def test_results_land_on_the_right_device(gpu, inference):
    with torch.inference_mode(inference):
        host, x = longs(device="cpu"), longs()
        on_device = [
            *(host.cuda(), host.to(0), host.to("cuda", torch.int32), host.to(x), host.type_as(x)),
            *(host.to(device=FIRST), torch.tensor([1], device=0), x.new_tensor([1]), x.float()),
            *(torch.as_tensor(np.ones(2), device="cuda"), torch.as_tensor(x), copy.deepcopy(x)),
            *(x[2:], x[:0].clone(), x.new_zeros(2), torch.zeros_like(host, device="cuda")),
            *(x.sort()[1], *x.unique(return_inverse=True), torch.where(x > 2, 1, 0), x.sum()),
            *(x[host], x[[1, 2]], x + torch.tensor(1), torch.cumsum(x, 0, out=x.new_empty(0))),
            torch.randperm(4, device="cuda", generator=torch.Generator("cuda").manual_seed(0)),
        ]
        assert [t.device for t in on_device] == [FIRST] * len(on_device)
        assert all(t.is_cuda and not t.is_cpu for t in on_device)
        on_host = [host, x.cpu(), x.to("cpu"), torch.zeros_like(x, device="cpu"), x.to(host)]
        on_host += [torch.zeros(x[3]), torch.tensor([x[0], x[1]])]
        assert all(t.device.type == "cpu" and not t.is_cuda for t in on_host)
        assert x.to(SECOND).device == SECOND
        assert x.to("cuda") is x and host.cpu() is host
        assert host.cuda().data_ptr() != host.data_ptr()
        assert torch.zeros_like(host).copy_(x).numpy().tolist() == x.tolist()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x, host: x + host,
        lambda x, host: x + x.to(SECOND),
        lambda x, host: x.sum() + host,
        lambda x, host: host[x],
        lambda x, host: x.index_select(0, host),
        lambda x, host: torch.cat([x, host]),
        lambda x, host: x.__setitem__(x, host),
        lambda x, host: host.sum().add_(x.sum()),
        lambda x, host: torch.add(x, x, out=host),
        lambda x, host: x * host.pin_memory(),
    ],
)
def test_mixing_devices_raises(gpu, mistake):
    with pytest.raises(RuntimeError, match="same device"):
        mistake(longs(), longs(device="cpu"))


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensors_move_whole(gpu):
    dense = torch.eye(3)
    assert dense.to_sparse_csc().cuda().row_indices().is_cuda
    assert dense.to_sparse_csr().cuda().crow_indices().is_cuda
    assert not dense.cuda().to_sparse().cpu().indices().is_cuda


def test_calls_that_a_real_gpu_refuses_raise(gpu):
    for convert in (torch.Tensor.numpy, np.asarray):
        with pytest.raises(TypeError, match="can't convert cuda:0"):
            convert(longs())
    with pytest.raises(RuntimeError, match="generator"):
        torch.randperm(4, device="cuda", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="pin"):
        longs().pin_memory()


@pytest.mark.parametrize("call", [None, "current_stream", "current_device", "mem_get_info"])
def test_a_forked_worker_cannot_use_the_device(gpu, call):
    def use(_):
        return repr(getattr(torch.cuda, call)() if call else longs())

    loader = torch.utils.data.DataLoader(
        [1], collate_fn=use, num_workers=1, multiprocessing_context="fork", timeout=60
    )
    with pytest.raises(RuntimeError, match="forked subprocess"):
        list(loader)


def test_a_wrapper_around_a_device_tensor(gpu):
    pyg = pytest.importorskip("torch_geometric")
    edges = pyg.EdgeIndex(torch.tensor([[0, 1], [1, 2]], device=SECOND))
    assert edges[1].device == edges[:, 1:].device == edges.device == SECOND
    assert longs(device=SECOND)[edges[1]].tolist() == [1, 2]


def test_torch_pins_host_memory(gpu):
    host = longs(device="cpu")
    pinned = [host.pin_memory(), torch.zeros(2, pin_memory=True), torch.tensor(1, pin_memory=True)]
    assert all(t.is_pinned() and not t.is_cuda for t in pinned)
    assert not any(t.is_pinned() for t in (host, pinned[0].clone(), longs(), longs().cpu()))


def test_empty_is_poisoned(gpu):
    assert torch.empty(4, device="cuda").isnan().all()
    assert (torch.empty_like(longs()) < -(2**60)).all()


def test_memory_is_limited_and_given_back(gpu):
    big = torch.zeros(3 * 2**22, dtype=torch.uint8, device="cuda")
    assert torch.cuda.mem_get_info() == (2**22, 2**24)
    for allocate in (
        big.clone,
        lambda: longs(0).resize_(2**20),
        lambda: torch.zeros(2**21).cuda(),
        lambda: torch.zeros(2**50, device="cuda"),
    ):
        with pytest.raises(torch.OutOfMemoryError):
            allocate()
    big.to(SECOND)  # each device has its own memory
    view = big[:1]
    del big, allocate
    assert torch.cuda.memory_allocated() == 3 * 2**22
    del view
    assert torch.cuda.memory_allocated(0) == torch.cuda.memory_allocated(1) == 0
    assert gpu.stats.peak_memory == 3 * 2**22


@pytest.mark.parametrize("wrapped", [False, True])
def test_graphsage_trains_as_on_the_cpu(wrapped):
    pyg = pytest.importorskip("torch_geometric")

    def train(device):
        torch.manual_seed(0)
        x, edge_index = torch.randn(50, 8), torch.randint(50, (2, 200))
        edge_index = pyg.EdgeIndex(edge_index) if wrapped else edge_index
        data = pyg.data.Data(x, edge_index, y=(x[:, 0] > 0).long()).to(device)
        model = pyg.nn.GraphSAGE(8, 16, 2, 2, dropout=0.1, norm="batch_norm").to(device)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
        losses = []
        for _ in range(10):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(data.x, data.edge_index), data.y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        assert {p.grad.device.type for p in model.parameters()} == {device}
        assert data.edge_index.device.type == device
        return losses

    expected = train("cpu")
    with VirtualGPU():
        losses = train("cuda")
    assert losses == pytest.approx(expected, abs=1e-3)
    assert losses[-1] < losses[0] / 2


def test_a_backward_pass_and_an_operator_in_python_see_the_device(gpu):
    seen, library = [], torch.library.Library("virtual_gpu_tests", "FRAGMENT")
    library.define("note(Tensor x) -> Tensor")
    library.impl("note", lambda x: seen.append(x.device) or x + 1, "CompositeExplicitAutograd")
    x = torch.ones(2, device="cuda", requires_grad=True)
    x.register_hook(lambda gradient: seen.append(gradient.device))
    (2 * x).sum().backward()
    assert torch.ops.virtual_gpu_tests.note.default(x.grad).tolist() == [3, 3]
    assert seen == [torch.device("cuda", 0)] * 2


def test_cudas_autocast_lowers_a_product(gpu):
    x = torch.ones(2, 2, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        assert torch.is_autocast_enabled("cuda") and (x @ x).dtype == torch.bfloat16
    assert (x @ x).dtype == torch.float32


def test_cudas_autocast_widens_sums_and_powers_on_the_device_only(gpu):
    host, x = torch.ones(2, 2).half(), torch.ones(2, 2, device="cuda").half()
    with torch.autocast("cuda", torch.float16):
        widened = x.sum(), x.sum(1), x.exp(), x**2, x.softmax(1), x.norm(dim=1)
        kept = x.mean(), x.sum(1, dtype=torch.float16), x.clone().exp_(), host.sum()
        assert x.long().sum().dtype == torch.int64 and x.double().exp().dtype == torch.float64
    assert {own.dtype for own in widened} == {torch.float32}
    assert {own.dtype for own in (*kept, x.sum())} == {torch.float16}


def test_a_gradient_stays_on_the_device_under_another_dispatch_mode(gpu):
    class PassingOn(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **(kwargs or {}))

    x = torch.ones(2, 3, device="cuda", requires_grad=True)
    with PassingOn():
        (2 * torch.cat([x, x.detach()], 1)).sum().backward()  # a slice, which autograd copies
        assert x.grad.is_cuda and not gpu.stats.waits
        with pytest.raises(RuntimeError, match="same device"):
            torch.ops.aten.add.Tensor(x, torch.ones(3))
