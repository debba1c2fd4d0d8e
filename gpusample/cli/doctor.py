"""Report versions, GPUs and the back end in use, and check a small sample."""

import argparse
import importlib.metadata
import platform
import warnings

import psutil
import torch
from torch_geometric.data import Data

from gpusample import datasets
from gpusample.backends.select import choose_device
from gpusample.cli.options import CommandError, show
from gpusample.core.graph import CPU
from gpusample.loader import GPUNeighborLoader

_PACKAGES = ("gpusample", "torch", "torch-geometric", "numba", "numpy")
_CUPY_BUILDS = ("cupy-cuda12x", "cupy-cuda13x", "cupy")
_FIELDS = ("n_id", "e_id", "edge_index", "x", "y", "num_sampled_nodes", "num_sampled_edges")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda, cuda:N or auto (default: a GPU if usable)")


def run(args: argparse.Namespace) -> None:
    _show_versions()
    _show_memory()
    # A broken driver or CuPy can fail in any way, and saying how is this command's job.
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            device, reason = choose_device(args.device)
        show("Back end", f"{device} ({reason})")
        for warning in caught:
            show("Warning", warning.message)
        show("Check", _check(device))
    except CommandError:
        raise
    except Exception as error:
        raise CommandError(f"cannot sample: {type(error).__name__}: {error}") from error


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _show_versions() -> None:
    show("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in _PACKAGES:
        show(package, _version(package) or "not installed as a package")
    show("CUDA in torch", torch.version.cuda or "none")
    versions = {build: _version(build) for build in _CUPY_BUILDS}
    builds = {build: version for build, version in versions.items() if version}
    show("CuPy", ", ".join(map(" ".join, builds.items())) or "not installed")

    if len(builds) > 1:
        show("Warning", "CuPy builds overwrite each other; uninstall them all, then install one")
    elif torch.version.cuda:
        matching = f"cupy-cuda{torch.version.cuda.partition('.')[0]}x"
        for build in builds.keys() - {matching, "cupy"}:
            show("Warning", f"{build} does not match torch's CUDA; replace it with {matching}")


def _show_memory() -> None:
    host = psutil.virtual_memory()
    show("Host", f"{psutil.cpu_count()} cores, {_free(host.available, host.total)}")
    if not torch.cuda.is_available():
        show("GPU", "none that torch can use")
        return
    for index in range(torch.cuda.device_count()):
        try:
            gpu = torch.cuda.get_device_properties(index)
            memory = _free(*torch.cuda.mem_get_info(index))
            show(f"GPU {index}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {memory}")
        except RuntimeError as error:  # full, or held by another process in exclusive mode
            show(f"GPU {index}", f"cannot be opened: {str(error).splitlines()[0]}")


def _free(free: int, total: int) -> str:
    return f"{free / 2**30:.1f} of {total / 2**30:.1f} GiB free"


def _check(device: torch.device) -> str:
    """Check the CPU's batches against a small graph, and `device`'s against the CPU's."""
    data = datasets.synthetic(num_nodes=300, num_edges=6000, num_features=8, num_classes=3).data
    expected = _sample(data, CPU)
    for batch in expected:
        same_edges = torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])
        if not (same_edges and torch.equal(batch.x, data.x[batch.n_id])):
            raise CommandError("a CPU batch is not part of its graph; please report this output")
    if device.type == "cpu":
        return f"passed: {len(expected)} batches on the CPU agree with their graph"

    for number, (batch, reference) in enumerate(zip(_sample(data, device), expected, strict=True)):
        for key in _FIELDS:
            if not torch.equal(torch.as_tensor(batch[key]).cpu(), torch.as_tensor(reference[key])):
                raise CommandError(
                    f"`{key}` of batch {number} differs between {device} and the CPU; "
                    'use device="cpu", and please report this output'
                )
    return f"passed: {len(expected)} batches on {device} equal the CPU's"


def _sample(data: Data, device: torch.device) -> list[Data]:
    seeds = torch.arange(40)
    return list(
        GPUNeighborLoader(
            data, [5, 3], input_nodes=seeds, batch_size=16, shuffle=True, device=device, seed=0
        )
    )
