"""Using one GPU and surveying the others, without making a context on those."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch

ROUNDING = 512  # torch's allocator gives each array a multiple of so many bytes


@contextlib.contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Make a stream current, for work whose tensors outlive the caller's inference mode.

    Left to itself, `torch.cuda.stream` would make a context on the current GPU when it exits.
    """
    with torch.cuda.device(stream.device), torch.cuda.stream(stream), torch.inference_mode(False):
        yield


def current_handle(index: int) -> int:
    """Return the handle of a GPU's current stream, by the quick call of torch's compiled code."""
    if quick := getattr(torch._C, "_cuda_getCurrentRawStream", None):
        return quick(index)
    return torch.cuda.current_stream(index).cuda_stream


def records_streams() -> bool:
    """Return whether `Tensor.record_stream` works. A pluggable allocator may ignore it."""
    return torch.cuda.get_allocator_backend() != "pluggable"


def free_bytes(device: torch.device) -> int:
    """Return what this process can still allocate on a GPU that it uses, torch's cache included."""
    return _usable(device.index, *torch.cuda.mem_get_info(device))


def has_context(index: int) -> bool:
    """Return whether this process has used a GPU, or made it the current one."""
    return torch._C._cuda_hasPrimaryContext(index)  # type: ignore[attr-defined]


def memory_fraction(index: int) -> float:
    """Return the share of a GPU that torch may take.

    Without a context this is 1, since asking torch could make one.
    """
    if has_context(index):
        with contextlib.suppress(RuntimeError), torch.cuda.device(index):  # a pluggable allocator
            return torch.cuda.get_per_process_memory_fraction(index)
    return 1.0


def survey() -> list[int] | None:
    """Return the free bytes of each GPU in torch's numbering, or None if NVML cannot tell."""
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    try:
        handles = _visible_handles(pynvml)[: torch.cuda.device_count()]
        memories = [pynvml.nvmlDeviceGetMemoryInfo(handle) for handle in handles]
    except pynvml.NVMLError:
        return None
    finally:
        pynvml.nvmlShutdown()
    return [_usable(index, m.free, m.total) for index, m in enumerate(memories)] or None


def emptiest() -> tuple[int, int]:
    """Return the index and the free bytes of the GPU with the most free memory."""
    if torch.cuda.device_count() == 1:
        return 0, free_bytes(torch.device("cuda", 0))
    if (free := survey()) is None:
        raise RuntimeError(
            "device='auto' cannot read the GPUs' free memory. Run: pip install nvidia-ml-py, "
            "or name a device"
        )
    return free.index(max(free)), max(free)


def _usable(index: int, free: int, total: int) -> int:
    """Return the bytes that torch can allocate on a GPU, given the driver's figures."""
    try:
        reserved, allocated = torch.cuda.memory_reserved(index), torch.cuda.memory_allocated(index)
    except RuntimeError:  # a pluggable allocator, such as RMM, keeps no statistics
        return free
    taken = allocated + (_idle_in_private_pools(index) if reserved > allocated else 0)
    return max(min(free + reserved, int(memory_fraction(index) * total)) - taken, 0)


def _idle_in_private_pools(index: int) -> int:
    """Return the unused bytes that torch keeps only for CUDA graphs and memory pools."""
    try:
        segments = torch.cuda.memory_snapshot()
    except RuntimeError:  # the cudaMallocAsync allocator has no such pools
        return 0
    return sum(
        segment["total_size"] - segment["allocated_size"]
        for segment in segments
        if segment["device"] == index and any(segment["segment_pool_id"])
    )


def _visible_handles(pynvml: Any) -> list[Any]:
    """Return NVML's handles of the visible GPUs, in CUDA's order.

    NVML numbers all GPUs by PCI bus id, while CUDA numbers the visible ones, fastest first.
    """
    entries = [entry.strip() for entry in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    if entries[0].startswith("MIG-"):
        return [pynvml.nvmlDeviceGetHandleByUUID(entries[0])]  # CUDA sees one instance only
    # Reading a device's properties applies CUDA_VISIBLE_DEVICES and makes no context.
    uuids = (torch.cuda.get_device_properties(i).uuid for i in range(torch.cuda.device_count()))
    return [pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}") for uuid in uuids]
