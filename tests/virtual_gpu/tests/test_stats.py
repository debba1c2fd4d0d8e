"""The counters."""

import pytest
import torch

from .launcher import copy, launch, longs


@pytest.mark.parametrize(
    ("action", "waits"),
    [
        (lambda x: x[0].item(), {"item": 1}),
        (lambda x: bool(x[0]), {"__bool__": 1}),
        (lambda x: x.tolist(), {"tolist": 1}),
        (lambda x: x.cpu(), {"cpu": 1}),
        (lambda x: x.nonzero(), {"nonzero": 1}),
        (lambda x: x.unique(), {"unique": 1}),
        (lambda x: x[x > 2], {"__getitem__": 1}),
        (lambda x: x[[1, 2]], {"__getitem__": 1}),
        (lambda x: x.__setitem__(0, 1), {"__setitem__": 1}),
        (lambda x: x.__setitem__(x[:2].clone(), 1), {"__setitem__": 1}),
        (lambda x: x.repeat_interleave(x), {"repeat_interleave": 1}),
        (lambda x: torch.tensor([1], device="cuda"), {"tensor": 1}),
        (lambda x: torch.tensor([x[0], x[1]]), {"tensor": 2}),
        (lambda x: x.copy_(torch.arange(8)), {"copy_": 1}),
        (lambda x: torch.arange(8).copy_(x, non_blocking=True), {"copy_": 1}),
        (lambda x: torch.cuda.synchronize(), {"synchronize": 1}),
        (lambda x: x[x].cumsum(0)[1:], {}),
        (lambda x: x.__setitem__(x > 2, 0), {}),
        (lambda x: x.repeat_interleave(x, output_size=28), {}),
        (lambda x: x.repeat_interleave(2), {}),
        (lambda x: x.to("cpu", non_blocking=True), {}),
        (lambda x: torch.arange(8).nonzero().tolist(), {}),
    ],
)
def test_host_waits_are_counted(gpu, action, waits):
    action(longs())
    assert gpu.stats.waits == waits


def test_ops_and_bytes_are_counted_and_reset(gpu):
    values = torch.arange(100).cuda()
    (values[:10] + 1).cpu()
    values.new_empty(1000)
    stats = gpu.stats
    assert stats.ops == {"_to_copy": 2, "add": 1}
    assert (stats.bytes_to_device, stats.bytes_to_host, stats.peak_memory) == (800, 80, 9216)
    copy(values, values)
    assert stats.launches == {"copy": 1}
    stats.reset()
    assert not (stats.ops or stats.waits or stats.launches or stats.traffic or stats.bytes_to_host)
    assert stats.peak_memory == 1024


@pytest.mark.parametrize(("stride", "sectors_read"), [(0, 1), (1, 8), (4, 32)])
def test_a_kernels_memory_traffic_is_counted(gpu, stride, sectors_read):
    source = """extern "C" __global__ void gather(const long* from, long* to, long stride) {
      to[threadIdx.x] = from[threadIdx.x * stride];
    }"""
    launch(source, "gather", 1, 32, longs(128), longs(32), stride)
    traffic = gpu.stats.traffic["gather"]
    assert (traffic.bytes_read, traffic.bytes_written) == (256, 256)
    assert traffic.sectors == sectors_read + 8


def test_only_reads_of_the_host_count_as_pcie_traffic(gpu):
    host = longs(device="cpu").pin_memory()
    copy(longs(), longs())
    copy(longs(), host)
    assert gpu.stats.pcie_bytes.total() == 0
    copy(host, longs())
    copy(host, longs(), count=3)
    torch.cuda.synchronize()
    assert gpu.stats.pcie_bytes == {"copy": 64 + 24}
