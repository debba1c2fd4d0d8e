"""Several GPUs, other processes, NVML and read-only pins."""

import sys
import types

import numpy as np
import pytest
import torch

from virtual_gpu import KernelError, StreamError, VirtualGPU

from .launcher import launch


def test_other_processes_and_the_cache(gpu):
    gpu.occupy(1, 2**23)
    gpu.cache(1, 2**22)
    assert torch.cuda.mem_get_info(1) == (2**22, 2**24)
    assert torch.cuda.memory_reserved(1) == 2**22
    torch.empty(2**23, dtype=torch.uint8, device="cuda:1")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**23 + 1, dtype=torch.uint8, device="cuda:1")


def test_contexts_are_tracked_for_each_gpu(gpu):
    torch.cuda.get_device_properties(1)
    assert gpu.contexts == set()
    torch.cuda.mem_get_info(1)
    torch.zeros(1, device="cuda:0")
    assert gpu.contexts == {0, 1}


@pytest.mark.parametrize(
    ("listed", "visible"), [("2,0", [3, 1]), ("1,7,2", [2]), ("GPU-03", [3]), ("", [])]
)
def test_cuda_visible_devices_is_applied(monkeypatch, listed, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    with VirtualGPU(count=3):
        uuids = [torch.cuda.get_device_properties(i).uuid for i in range(torch.cuda.device_count())]
        assert [int(uuid[:2]) for uuid in uuids] == visible
        assert torch.cuda.is_available() == bool(visible)


def test_nvml_has_its_own_order(gpu):
    import pynvml

    with pytest.raises(pynvml.NVMLError):
        pynvml.nvmlDeviceGetCount()
    gpu.occupy(0, 1000)
    pynvml.nvmlInit()
    by_uuid = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
    handles = by_uuid, *map(pynvml.nvmlDeviceGetHandleByIndex, (0, 1))
    assert [pynvml.nvmlDeviceGetMemoryInfo(handle).used for handle in handles] == [1000, 0, 1000]
    pynvml.nvmlShutdown()
    assert not gpu.contexts


@pytest.mark.parametrize(
    ("supported", "flags", "works"), [(True, 8, True), (True, 0, False), (False, 8, False)]
)
def test_pinning_a_read_only_file(tmp_path, supported, flags, works):
    np.save(tmp_path / "x.npy", np.zeros(100))
    address = (mapped := np.load(tmp_path / "x.npy", mmap_mode="r")).ctypes.data
    with VirtualGPU(read_only_pins=supported) as gpu:
        from cupy.cuda import runtime

        if works:
            runtime.hostRegister(address, mapped.nbytes, flags)
            assert gpu.pins == [(address, 800, 8)]
            runtime.hostUnregister(address)
        else:
            with pytest.raises(runtime.CUDARuntimeError):
                runtime.hostRegister(address, mapped.nbytes, flags)
        assert not gpu.pins


def test_leaving_a_stream_of_another_gpu_makes_a_context(gpu):
    stream = torch.cuda.Stream(1)
    with torch.cuda.device(1), torch.cuda.stream(stream):
        assert gpu.contexts == {1}
    assert gpu.contexts == {1}
    with torch.cuda.stream(stream):
        assert gpu.contexts == {1}
    assert gpu.contexts == {0, 1}


def test_an_inference_tensor_moves_outside_inference_mode(gpu):
    with torch.inference_mode():
        values = torch.arange(4)
    assert values.to("cuda").long().is_cuda


def test_copying_what_was_never_written(gpu):
    half_written = torch.empty(4, dtype=torch.int32, device="cuda")
    half_written[:2] = 1
    target = torch.empty_like(half_written)
    target[:2] = half_written[:2]
    with pytest.raises(KernelError, match="never written"):
        target.copy_(half_written)


@pytest.mark.parametrize(("mode", "copied"), [("r", 0), ("c", 800)])
def test_pinning_a_private_mapping_copies_it(gpu, tmp_path, mode, copied):
    from cupy.cuda import runtime

    np.save(tmp_path / "x.npy", np.zeros(100))
    mapped = np.load(tmp_path / "x.npy", mmap_mode=mode)
    runtime.hostRegister(mapped.ctypes.data, mapped.nbytes, 8)
    runtime.hostUnregister(mapped.ctypes.data)
    assert gpu.stats.copied_by_pinning == copied


def test_the_rest_of_the_real_cupy_is_hidden(monkeypatch):
    """Hypothesis looks into every module, and so would finish a lazy import of this one."""
    monkeypatch.setitem(sys.modules, "cupyx", real := types.ModuleType("cupyx"))
    with VirtualGPU():
        assert "cupyx" not in sys.modules
    assert sys.modules["cupyx"] is real


def test_a_build_for_coverage_is_never_used_for_checking(gpu, monkeypatch):
    source = 'extern "C" __global__ void bump(long* at) { *at += 1; }'
    largest = torch.tensor([2**63 - 1], device="cuda")
    monkeypatch.setenv("VIRTUAL_GPU_COVERAGE", "1")
    launch(source, "bump", 1, 1, largest.clone())
    monkeypatch.delenv("VIRTUAL_GPU_COVERAGE")
    with pytest.raises(KernelError, match="overflow"):
        launch(source, "bump", 1, 1, largest)


def test_the_marker_comes_with_the_fixtures(request):
    assert request.node.get_closest_marker("virtual_gpu")


def test_a_fraction_and_a_private_pool_reduce_free_memory(gpu):
    torch.cuda.set_per_process_memory_fraction(0.5, 1)
    gpu.capture(1, 2**22)
    assert (torch.cuda.memory_reserved(1), torch.cuda.mem_get_info(1)[0]) == (2**22, 3 * 2**22)
    torch.empty(2**22, dtype=torch.uint8, device="cuda:1")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**22 + 1, dtype=torch.uint8, device="cuda:1")


def test_a_pluggable_allocator_keeps_no_records():
    with pytest.raises(StreamError, match="was freed"), VirtualGPU(allocator="pluggable"):
        with pytest.raises(RuntimeError, match="does not yet support"):
            torch.cuda.memory_reserved()
        values, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            values.sum()
        values.record_stream(side)
        del values


@pytest.mark.parametrize(("cudnn", "rows", "exact"), [(1, 16, 0), (1, 15, 1), (0, 16, 1)])
def test_convolutions_use_tf32_by_default(gpu, monkeypatch, cudnn, rows, exact):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", bool(cudnn))
    values = torch.full((rows, 1, 1), 1 + 2**-11, device="cuda")
    out = torch.conv1d(values, torch.ones(1, 1, 1, device="cuda"))
    assert out.is_cuda and out[0].item() == 1 + exact * 2**-11
