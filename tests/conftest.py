"""The device fixtures: every test that takes `device` runs on each back end within reach."""

import contextlib
import gc
import os
import shutil

import pytest
import torch
from hypothesis import HealthCheck, settings

from virtual_gpu import VirtualGPU

HAS_REAL_GPU = torch.cuda.is_available()

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # so that the collection after each GPU test does not walk all of torch


@pytest.fixture
def needs_compiler():
    if missing := [tool for tool in ("g++", "nm", "addr2line") if not shutil.which(tool)]:
        reason = f"the virtual GPU needs {', '.join(missing)}"
        if os.environ.get("CI"):
            pytest.fail(f"{reason}, and CI may not skip its tests")
        pytest.skip(reason)


@pytest.fixture
def virtual_gpu(needs_compiler):
    """Call it, with VirtualGPU's arguments, to plug a GPU in for the rest of the test."""
    with contextlib.ExitStack() as stack:

        def plug_in(**options):
            gpu = stack.enter_context(VirtualGPU(**options))
            stack.callback(gc.collect)  # so that unsafe frees are seen
            return gpu

        yield plug_in


def _plug_in(request):
    if request.param == "cpu":
        return torch.device("cpu")
    if request.param == "virtual":
        request.getfixturevalue("virtual_gpu")()
    return torch.device("cuda", 0)


_GPUS = [pytest.param("virtual", marks=pytest.mark.virtual_gpu)]
if HAS_REAL_GPU:
    _GPUS.append(pytest.param("real", marks=pytest.mark.real_gpu))


@pytest.fixture(params=["cpu", *_GPUS])
def device(request):
    return _plug_in(request)


@pytest.fixture(params=_GPUS)
def cuda(request):
    return _plug_in(request)
