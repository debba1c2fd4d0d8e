"""Which GPU is a process's own, when a launcher has started one process for each."""

import os

import torch
import torch.distributed as dist

from gpusample.backends import gpus

# The variables with a process's rank on its machine, and with the size of its job. Inner launchers
# come first: torchrun may run under mpirun, and that under Slurm.
_LAUNCHERS = {
    "LOCAL_RANK": None,  # torchrun, Lightning, Accelerate, DeepSpeed, Ray
    "OMPI_COMM_WORLD_LOCAL_RANK": "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_LOCAL_RANK": "MV2_COMM_WORLD_SIZE",
    "MPI_LOCALRANKID": "PMI_SIZE",  # MPICH and Intel MPI
    "SLURM_LOCALID": "SLURM_NTASKS",
}


def default_gpu() -> tuple[int, str]:
    """The GPU that this process has chosen, or else its rank's, and why. It makes no context."""
    current, found = torch.cuda.current_device(), _local_rank()
    if current or found is None:
        return current, "it is the current GPU"
    own = found[0] % torch.cuda.device_count()
    if gpus.has_context(0) and not gpus.has_context(own):  # nothing else shows a choice of GPU 0
        return 0, "it is the current GPU, and in use"
    return own, f"it is this rank's, by {found[1]}"


def _local_rank() -> tuple[int, str] | None:
    """With where it was found."""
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
