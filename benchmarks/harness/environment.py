"""The versions and the hardware that a result belongs to."""

import contextlib
import datetime
import importlib.metadata
import importlib.util
import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.harness.processes import CHECKOUT

_PACKAGES = ("gpusample", "torch", "torch-geometric", "numba", "numpy", "triton")
_SAMPLERS = ("pyg-lib", "torch-sparse")
_CUPY_BUILDS = ("cupy", "cupy-cuda12x", "cupy-cuda13x")
_HUGE_PAGES = "/sys/kernel/mm/transparent_hugepage/enabled"  # gathers depend on it


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def missing_package(error: BaseException | None) -> str | None:
    """Return the package whose absence has caused an error, if that is the cause."""
    while error is not None:
        if isinstance(error, ImportError) and error.name:
            package = error.name.partition(".")[0]
            return package if importlib.util.find_spec(package) is None else None
        error = error.__cause__
    return None


def environment(device: torch.device) -> dict[str, Any]:
    """Return the date, the package versions and the hardware, for a report."""
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for package in (*_PACKAGES, *_SAMPLERS, *_CUPY_BUILDS):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    versions["commit"] = _output("git", "describe", "--always", "--dirty")
    hardware = {
        "system": platform.platform(),
        "cpu": _find("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine(),
        "cores": cores(),
        "torch_threads": torch.get_num_threads(),
        "memory_bytes": psutil.virtual_memory().total,
        "huge_pages": _find(_HUGE_PAGES, r"\[(\w+)\]"),
        "load_at_start": psutil.getloadavg()[0],
        "gpu": None,
    }
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        hardware |= {"gpu": gpu.name, "gpu_memory_bytes": gpu.total_memory}
        versions["driver"] = _output(
            "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"
        )
    date = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return {"date": date, "versions": versions, "hardware": hardware}


def summary(context: dict[str, Any]) -> str:
    """Return one line that names the hardware and the main versions in a report's context."""
    hardware, versions = context["hardware"], context["versions"]
    shown = ("torch", "torch-geometric", *_SAMPLERS)
    packages = ", ".join(f"{name} {versions[name]}" for name in shown if name in versions)
    return (
        f"{hardware['gpu'] or 'No GPU'}, {hardware['cores']} cores of {hardware['cpu']}, "
        f"{hardware['memory_bytes'] / 2**30:.0f} GiB; {packages}"
    )


def _find(path: str, pattern: str) -> str | None:
    with contextlib.suppress(OSError):
        if match := re.search(pattern, Path(path).read_text()):
            return match[1]
    return None


def _output(*command: str) -> str | None:
    try:
        done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode().partition("\n")[0]
