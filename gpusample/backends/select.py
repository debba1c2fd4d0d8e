"""Chooses the device, and imports its back end only then."""

import functools
from typing import NamedTuple

import torch

from gpusample.backends import gpus
from gpusample.backends.protocol import Backend
from gpusample.core.reporting import format_bytes, warn_once

Device = torch.device | str | int | None
_CPU = torch.device("cpu")


class Choice(NamedTuple):
    device: torch.device
    reason: str


def choose_device(device: Device, data_device: torch.device = _CPU) -> Choice:
    """Resolves a loader's `device` argument, given where its data lies."""
    if device is None or device == "auto":
        if not torch.cuda.is_available():
            return Choice(_CPU, "torch finds no CUDA GPU")
        if problem := cuda_problem():
            warn_once(f"gpusample samples on the CPU although there is a GPU: {problem}")
            return Choice(_CPU, problem)
        if device == "auto":
            index, free = gpus.emptiest()
            return Choice(
                torch.device("cuda", index), f"it has most free memory, {format_bytes(free)}"
            )
        if data_device.type == "cuda":
            return Choice(data_device, "the data is on it")
        return Choice(torch.device("cuda", torch.cuda.current_device()), "it is the current GPU")

    try:
        wanted = torch.device(f"cuda:{device}" if isinstance(device, int) else device)
    except (RuntimeError, TypeError):
        wanted = None
    if wanted is None or wanted.type not in ("cpu", "cuda"):
        raise ValueError(f"device={device!r} is not one of None, 'auto', 'cpu', 'cuda' or 'cuda:N'")
    reason = f"device='{wanted}' was asked for"
    if wanted.type == "cpu":
        return Choice(_CPU, reason)
    if not torch.cuda.is_available():
        raise RuntimeError(f"{reason}, but torch {torch.__version__} finds no CUDA GPU")
    if problem := cuda_problem():
        raise ImportError(f"{reason}, but {problem}")
    index = torch.cuda.current_device() if wanted.index is None else wanted.index
    if index >= torch.cuda.device_count():
        raise ValueError(f"{reason}, but the last GPU is cuda:{torch.cuda.device_count() - 1}")
    return Choice(torch.device("cuda", index), reason)


def cuda_problem() -> str | None:
    """What keeps the kernels from being compiled, with the mend."""
    if torch.version.cuda is None:
        return "this build of torch is not for CUDA, which the kernels need"
    package = f"cupy-cuda{torch.version.cuda.partition('.')[0]}x"
    try:
        import cupy
    except ImportError as error:
        cause = "is not installed" if error.name == "cupy" else f"does not import ({error})"
        return f"CuPy {cause}. Run: pip install {package}"
    except OSError as error:
        return f"CuPy does not import ({error}). Set CUPY_CACHE_DIR to a writable folder"
    if int(cupy.__version__.partition(".")[0]) < 14:
        return f"CuPy {cupy.__version__} is older than 14. Run: pip install --upgrade {package}"
    return None


@functools.cache
def backend_for(device: torch.device) -> Backend:
    if device.type == "cuda":
        from gpusample.backends.cuda.backend import CudaBackend

        return CudaBackend(device)
    from gpusample.backends.cpu.backend import CpuBackend

    return CpuBackend()
