"""The device fixtures: every test that takes `device` runs on each back end within reach."""

import contextlib
import functools
import gc
import random
import shutil

import pytest
import torch
from hypothesis import HealthCheck, settings
from torch_geometric.sampler import NeighborSampler
from torch_geometric.typing import WITH_PYG_LIB

from gpusample.backends.select import backend_for, choose_device, cuda_backend_for
from gpusample.core import reporting, tuning
from gpusample.storage import sharing
from support.requirements import need
from virtual_gpu import VirtualGPU

pytest.register_assert_rewrite("support.compare", "support.reference", "support.combinations")

HAS_REAL_GPU = torch.cuda.is_available()
if HAS_REAL_GPU:  # this imports the real CuPy, which each virtual GPU then puts back
    choose_device(None)

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_addoption(parser):
    about = "the seeds of test_combinations.py: COUNT, or FIRST:END (default: %(default)s)"
    parser.addoption("--combinations", default="60", metavar="SEEDS", help=about)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "needs_compiler" in item.fixturenames:  # as does all that uses the virtual GPU
            item.add_marker(pytest.mark.virtual_gpu)


def pytest_collection_finish():
    gc.freeze()  # so that the collection after each GPU test does not walk all of torch


@pytest.fixture(autouse=True)
def _each_test_gets_its_warnings():
    reporting._said.clear()


@pytest.fixture(autouse=True)
def _nothing_is_left_to_chance(request):
    torch.default_generator.manual_seed(0)  # which loaders without a seed draw from
    # PyG's Sequential caches its code under a name drawn from `random`, so each test needs its own.
    random.seed(request.node.nodeid)


@pytest.fixture(autouse=True)
def _pyg_lib_samples_on_one_thread(monkeypatch):
    """Its threads share a generator among edge types, so with several no seed settles a batch."""
    if not WITH_PYG_LIB:
        return
    sample = NeighborSampler._sample

    def on_one_thread(*arguments, **options):
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return sample(*arguments, **options)
        finally:
            torch.set_num_threads(threads)

    monkeypatch.setattr(NeighborSampler, "_sample", on_one_thread)


@pytest.fixture
def tune(monkeypatch):
    """Call it to replace constants of gpusample.core.tuning for one test."""

    def replace(**constants):
        for name, value in constants.items():
            monkeypatch.setattr(tuning, name, value)

    return replace


@pytest.fixture
def needs_compiler():
    for tool in ("g++", "nm", "addr2line"):
        need(shutil.which(tool), f"{tool}, for the virtual GPU")


@pytest.fixture
def virtual_gpu(needs_compiler, monkeypatch):
    """Call it, with VirtualGPU's arguments, to plug a GPU in for the rest of the test."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)  # it is about the real ones
    with contextlib.ExitStack() as stack:

        def plug_in(**options):
            for cached in (backend_for, cuda_backend_for):  # they hold a GPU's kernels and streams
                cached.cache_clear()
                stack.callback(cached.cache_clear)
            sharing.invalidate(lambda copy: True)  # a failed test may hold copies on an earlier GPU
            gpu = stack.enter_context(VirtualGPU(**options))
            stack.callback(gc.collect)  # so that unsafe frees are seen
            return gpu

        yield plug_in


def _plug_in(request, **options):
    if request.param == "cpu":
        return torch.device("cpu")
    if request.param == "virtual":
        request.getfixturevalue("virtual_gpu")(**options)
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


@pytest.fixture
def run(capsys):
    """Call it to run the `gpusample` command here. It gives the status and both outputs."""
    from gpusample.cli import main

    def run(*arguments):
        try:
            status = main(arguments)
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Call it with names and contents, to write them in a current folder of the test's own."""

    def write(contents):
        for name, content in contents.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)

    monkeypatch.chdir(tmp_path)
    return write


@pytest.fixture(params=_GPUS)
def plug_in_cuda(request):
    """Call it to get `cuda`. What a test does before that is not slowed by the virtual GPU."""
    return functools.partial(_plug_in, request)
