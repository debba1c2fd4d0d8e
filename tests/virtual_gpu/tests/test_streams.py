"""A prefetching pipeline passes when correct, and fails when any one safeguard is left out."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from virtual_gpu import StreamError, VirtualGPU

from .launcher import DEMO, copy, launch, longs


class Pipeline:
    """Scans batch i + 1 on a side stream while the default stream consumes batch i."""

    def __init__(self, omit=None):
        self.omit = omit
        self.side = torch.cuda.Stream()
        self.weights = torch.full((256,), 2, device="cuda")
        self.staging = torch.empty(256, dtype=torch.int64, pin_memory=True)
        self.totals = torch.empty(2, 1, dtype=torch.int64, pin_memory=True)  # one slot per batch
        self.uploaded = torch.cuda.Event()
        if omit != "wait for the inputs":
            self.side.wait_stream(torch.cuda.current_stream())

    def prefetch(self, index):
        if self.omit != "wait for the upload":
            self.uploaded.synchronize()
        self.staging.fill_(index)
        with torch.cuda.stream(self.side):
            values = self.staging.to("cuda", non_blocking=True)
            self.uploaded.record()
            batch, total = torch.empty_like(values), values.new_empty(1)
            launch(DEMO, "block_scan", 1, 256, values * self.weights, batch, total, 256)
            self.totals[index % 2].copy_(total, non_blocking=True)
            return batch, self.side.record_event()

    def consume(self, index, batch, ready):
        if self.omit != "wait for the batch":
            torch.cuda.current_stream().wait_event(ready)
        if self.omit != "record_stream":
            batch.record_stream(torch.cuda.current_stream())
        last = batch[-1].clone()
        if self.omit != "wait for the total":
            ready.synchronize()
        assert self.totals[index % 2].item() == 512 * index
        return last

    def run(self, call=lambda function, *args: function(*args)):
        results, upcoming = [], call(self.prefetch, 0)
        for index in range(4):
            current, upcoming = upcoming, call(self.prefetch, index + 1)
            results.append(self.consume(index, *current))
        self.side.synchronize()
        assert torch.stack(results).tolist() == [0, 512, 1024, 1536]


@pytest.mark.parametrize("check", [True, False])
def test_a_correct_pipeline_passes(check):
    with VirtualGPU(check=check) as gpu:
        Pipeline().run()
    assert gpu.stats.launches == {"block_scan": 5}


def test_a_correct_pipeline_with_a_thread_passes(gpu):
    with ThreadPoolExecutor(1) as pool:
        Pipeline().run(lambda *call: pool.submit(*call).result())


def test_concurrent_pipelines_pass(gpu):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: Pipeline().run(), range(12)))
    assert gpu.stats.launches == {"block_scan": 60}


@pytest.mark.parametrize(
    ("omit", "message"),
    [
        ("wait for the inputs", r"mul at test_streams\.py:\d+ on stream .*missing wait_stream"),
        ("wait for the upload", "fill_ .* on the host writes .* pinned .* reading"),
        ("record_stream", "was freed while clone .* missing record_stream"),
    ],
)
def test_a_pipeline_without_a_safeguard_raises(omit, message):
    with pytest.raises(StreamError, match=message), VirtualGPU():
        Pipeline(omit).run()


@pytest.mark.parametrize(
    ("omit", "message"),
    [
        ("wait for the batch", "clone .* reads .* kernel block_scan .* writing"),
        ("wait for the total", "item .* on the host reads .* pinned .* writing"),
    ],
)
def test_a_consumer_without_a_wait_raises(omit, message):
    with pytest.raises(StreamError, match=message), VirtualGPU():
        pipeline = Pipeline(omit)
        pipeline.consume(0, *pipeline.prefetch(0))


@pytest.mark.parametrize(
    "read", [torch.Tensor.tolist, torch.Tensor.numpy, torch.sum, torch.clone, lambda t: int(t[0])]
)
def test_download_needs_a_sync(gpu, read):
    host = longs().to("cpu", non_blocking=True)
    with pytest.raises(StreamError, match="missing synchronize"):
        read(host)
    torch.cuda.Stream().synchronize()
    with pytest.raises(StreamError, match="missing synchronize"):
        read(host)
    torch.cuda.synchronize()
    read(host)


def test_an_event_covers_earlier_work_only(gpu):
    early = longs()
    event = torch.cuda.current_stream().record_event()
    late = longs()
    with torch.cuda.stream(torch.cuda.Stream()):
        event.wait()
        early.sum().item()
        with pytest.raises(StreamError):
            late.sum()


def test_write_after_read_and_freeing_after_a_wait_back(gpu):
    values, side = longs(), torch.cuda.Stream()
    torch.cuda.synchronize()  # orders the streams through the host
    with torch.cuda.stream(side):
        values.sum()
    values.sum()
    with pytest.raises(StreamError, match="may still be reading"):
        values.zero_()
    torch.cuda.current_stream().wait_stream(side)
    values.zero_()
    del values


def test_empty_memory_may_still_be_in_use_on_its_stream(gpu):
    longs()
    recycled = torch.empty(8, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(StreamError, match="earlier work"):
        recycled.zero_()


def test_a_kernel_writing_pinned_memory_needs_a_sync(gpu):
    host = torch.zeros(8, dtype=torch.int64, pin_memory=True)
    copy(longs(), host)
    with pytest.raises(StreamError, match="kernel copy"):
        host.tolist()
    assert torch.cuda.current_stream().query()
    assert host.tolist() == list(range(8))


def test_pinned_memory_must_outlive_kernels_but_not_copies():
    with VirtualGPU():
        longs(device="cpu").pin_memory().cuda(non_blocking=True)
    with pytest.raises(StreamError, match=r"pinned memory .* was freed"), VirtualGPU():
        copy(longs(device="cpu").pin_memory(), longs())


def test_unregistering_memory_in_use(gpu):
    host = longs(device="cpu")
    torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0)
    host.cuda(non_blocking=True)
    with pytest.raises(StreamError, match="unregistered"):
        torch.cuda.cudart().cudaHostUnregister(host.data_ptr())


def test_freeing_memory_that_is_still_registered():
    with pytest.raises(StreamError, match="without cudaHostUnregister"), VirtualGPU():
        host = longs(device="cpu")
        torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0)
        del host
