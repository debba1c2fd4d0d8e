"""Chooses a process's device, and imports its back end only then."""

import functools
import os
import re
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
import torch.distributed as dist

from gpusample.backends import gpus
from gpusample.backends.cuda import cache, sources
from gpusample.backends.protocol import Backend
from gpusample.core.graph import CPU
from gpusample.core.reporting import format_bytes, warn_once

if TYPE_CHECKING:
    from gpusample.backends.cuda.backend import CudaBackend

# The variables with a process's rank on its machine, and with the size of its job. Inner launchers
# come first: torchrun may run under mpirun, and that under Slurm.
_LAUNCHERS = {
    "LOCAL_RANK": None,  # torchrun, Lightning, Accelerate, DeepSpeed, Ray
    "OMPI_COMM_WORLD_LOCAL_RANK": "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_LOCAL_RANK": "MV2_COMM_WORLD_SIZE",
    "MPI_LOCALRANKID": "PMI_SIZE",  # MPICH and Intel MPI
    "SLURM_LOCALID": "SLURM_NTASKS",
}
Device = torch.device | str | int | None
_CACHE_HINT = "Set CUPY_CACHE_DIR to a writable folder"


class _CannotCompile(Exception):
    """A reason why the kernels cannot be compiled, with the fix."""


class Choice(NamedTuple):
    """The device to use, and why."""

    device: torch.device
    reason: str


def choose_device(device: Device, data_device: torch.device = CPU) -> Choice:
    """Resolve a loader's `device` argument, given where its data lies."""
    if device is None or device == "auto":
        if not torch.cuda.is_available():
            return Choice(CPU, "torch finds no CUDA GPU")
        try:
            _require_cupy()
            choice = _choose_gpu(device == "auto", data_device)
            _require_compiler(choice.device)
        except _CannotCompile as problem:
            warn_once(f"gpusample samples on the CPU although there is a GPU: {problem}")
            return Choice(CPU, str(problem))
        return choice

    try:
        wanted = torch.device(f"cuda:{device}" if isinstance(device, int) else device)
    except (RuntimeError, TypeError):
        wanted = None
    if wanted is None or wanted.type not in ("cpu", "cuda"):
        raise ValueError(f"device={device!r} is not one of None, 'auto', 'cpu', 'cuda' or 'cuda:N'")
    reason = f"device='{wanted}' was asked for"
    if wanted.type == "cpu":
        return Choice(CPU, reason)
    if not torch.cuda.is_available():
        raise RuntimeError(f"{reason}, but torch {torch.__version__} finds no CUDA GPU")
    try:
        _require_cupy()
        # "cuda" is what it is to torch, so that batches land where `model.to("cuda")` does.
        index = torch.cuda.current_device() if wanted.index is None else wanted.index
        if index >= torch.cuda.device_count():
            raise ValueError(f"{reason}, but the last GPU is cuda:{torch.cuda.device_count() - 1}")
        gpu = torch.device("cuda", index)
        _require_compiler(gpu)
    except _CannotCompile as problem:
        raise ImportError(f"{reason}, but {problem}") from problem.__cause__
    return Choice(gpu, reason)


@functools.cache
def backend_for(device: torch.device) -> Backend:
    """Return the back end of a device, which all loaders share."""
    if device.type == "cuda":
        from gpusample.backends.cuda.backend import CudaBackend

        return CudaBackend(device)
    from gpusample.backends.cpu.backend import CpuBackend

    return CpuBackend()


@functools.cache
def cuda_backend_for(device: torch.device) -> "CudaBackend | None":
    """Return a GPU's back end, or None if its kernels cannot be compiled, as without CuPy."""
    try:
        _require_cupy()
        _require_compiler(device)
    except _CannotCompile:
        return None
    return cast("CudaBackend", backend_for(device))


def _choose_gpu(emptiest: bool, data_device: torch.device) -> Choice:
    if emptiest:
        index, free = gpus.emptiest()
        return Choice(torch.device("cuda", index), f"it has most free memory, {format_bytes(free)}")
    if data_device.type == "cuda":
        return Choice(data_device, "the data is on it")
    index, reason = _default_gpu()
    return Choice(torch.device("cuda", index), reason)


def _default_gpu() -> tuple[int, str]:
    """Return the GPU that this process has chosen, or else its rank's, and the reason.

    This makes no CUDA context.
    """
    current, found = torch.cuda.current_device(), _local_rank()
    if current or found is None:
        return current, "it is the current GPU"
    rank, origin = found
    own = rank % torch.cuda.device_count()
    if gpus.has_context(0) and not gpus.has_context(own):  # nothing else shows a choice of GPU 0
        return 0, "it is the current GPU, and in use"
    return own, f"it is this rank's, by {origin}"


def _local_rank() -> tuple[int, str] | None:
    """Return this process's rank on its machine and where that was found, or None."""
    grouped = dist.is_available() and dist.is_initialized()
    bound = getattr(dist.group.WORLD, "bound_device_id", None) if grouped else None
    if bound is not None and bound.type == "cuda":
        return bound.index, "the process group's device_id"
    for name, size in _LAUNCHERS.items():
        rank, processes = os.environ.get(name, ""), os.environ.get(size, "1") if size else ""
        # A task that has spawned a larger group has passed its own rank on to all of them.
        spawned = grouped and processes.isdecimal() and dist.get_world_size() > int(processes)
        if rank.isdecimal() and not spawned:
            return int(rank), f"{name}={rank}"
    return (dist.get_rank(), "the process group") if grouped else None


def _require_cupy() -> None:
    if torch.version.cuda is None:
        raise _CannotCompile("this build of torch is not for CUDA, which the kernels need")
    cache.before_import()
    try:
        import cupy
    except ImportError as error:
        cause = "is not installed" if error.name == "cupy" else f"does not import ({error})"
        raise _CannotCompile(f"CuPy {cause}. Run: pip install {_cupy_build()}") from error
    except OSError as error:
        raise _CannotCompile(f"CuPy does not import ({error}). {_CACHE_HINT}") from error
    if int(cupy.__version__.partition(".")[0]) < 14:
        raise _CannotCompile(
            f"CuPy {cupy.__version__} is older than 14. Run: pip install --upgrade {_cupy_build()}"
        )


def _require_compiler(device: torch.device) -> None:
    """Compile the module that every loader needs. CuPy keeps it, so that adds no work."""
    import cupy

    code = sources.source(sources.kernels()["finish_batch"][0])
    with torch.cuda.device(device):
        try:
            cache.compiled(cupy.RawModule(code=code, options=sources.options(4, 4)).compile)
        except Exception as error:  # CuPy, NVRTC and the driver each have their own
            if "out of memory" in str(error):
                return  # a full GPU is for the memory plan to report
            cause = re.split(r"\. |\n", str(error).strip())[0]  # CuPy's advice may not fit torch
            raise _CannotCompile(f"CuPy cannot compile ({cause}). {_hint(error)}") from error


def _hint(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno:
        return _CACHE_HINT
    version = str(torch.version.cuda)
    suffix = "-cu12" if version.startswith("12.") else ""
    wheels = (f"'nvidia-cuda-{part}{suffix}=={version}.*'" for part in ("runtime", "nvrtc"))
    return (
        f"It must be {_cupy_build()}, and needs CUDA's headers and NVRTC. "
        f"Run: pip install {' '.join(wheels)}"
    )


def _cupy_build() -> str:
    return f"cupy-cuda{str(torch.version.cuda).partition('.')[0]}x"
