"""Using one GPU and surveying the others, without making a context on those."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """For work whose tensors outlive the caller's inference mode.

    Left to itself, `torch.cuda.stream` would make a context on the current GPU when it exits.
    """
    with torch.cuda.device(stream.device), torch.cuda.stream(stream), torch.inference_mode(False):
        yield


def current_handle(index: int) -> int:
    """Of a GPU's current stream, through the quick call that torch's compiled code uses."""
    if quick := getattr(torch._C, "_cuda_getCurrentRawStream", None):
        return quick(index)
    return torch.cuda.current_stream(index).cuda_stream


def free_bytes(device: torch.device) -> int:
    """What this process can still allocate on a GPU that it uses, torch's cache included."""
    return max(torch.cuda.mem_get_info(device)[0] + _cached_bytes(device.index), 0)


def survey() -> list[int] | None:
    """The free bytes of each GPU in torch's numbering, or None if NVML cannot tell."""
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
        free = [int(pynvml.nvmlDeviceGetMemoryInfo(handle).free) for handle in handles]
    except pynvml.NVMLError:
        return None
    finally:
        pynvml.nvmlShutdown()
    return [size + _cached_bytes(index) for index, size in enumerate(free)] or None


def emptiest() -> tuple[int, int]:
    """The index and free bytes of the GPU that has most."""
    if torch.cuda.device_count() == 1:
        return 0, free_bytes(torch.device("cuda", 0))
    if (free := survey()) is None:
        raise RuntimeError(
            "device='auto' cannot read the GPUs' free memory. Run: pip install nvidia-ml-py, "
            "or name a device"
        )
    return free.index(max(free)), max(free)


def _cached_bytes(index: int) -> int:
    return torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)


def _visible_handles(pynvml: Any) -> list[Any]:
    """NVML numbers all GPUs by bus, while CUDA numbers the visible ones, fastest first."""
    entries = [entry.strip() for entry in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    if entries[0].startswith("MIG-"):
        return [pynvml.nvmlDeviceGetHandleByUUID(entries[0])]  # CUDA sees one instance only
    # Reading a device's properties applies CUDA_VISIBLE_DEVICES and makes no context.
    uuids = (torch.cuda.get_device_properties(i).uuid for i in range(torch.cuda.device_count()))
    return [pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}") for uuid in uuids]
