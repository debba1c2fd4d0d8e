"""No trouble with a compiler's disk cache keeps anything from running."""

import errno
import importlib.util
import itertools
import os
import shutil

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

from gpusample.backends.cpu.native import jit
from gpusample.core import reporting
from support.processes import run_python
from support.requirements import need


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def run(value=20):
    """Use a function as a new process would, and return whether it came from the cache."""

    def double(value):
        return 2 * value

    function = jit(double)
    assert function(value) == 2 * value
    return bool(function.stats.cache_hits)


def test_compiling_is_announced_once_and_loading_never(folder, caplog):
    run(), run(0.5)
    assert ["compiling for the CPU" in message for message in caplog.messages] == [True]
    caplog.clear(), reporting._said.clear()
    assert run() and numba.njit(lambda: 1)() and not caplog.messages


def test_a_plain_job_compiles_no_other_way_of_drawing(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    printed = run_python("""
from gpusample import GPUNeighborLoader
from gpusample.backends.cpu import draws, sample
from support.graphs import ring
next(iter(GPUNeighborLoader(ring(), [1], device="cpu")))
ways = sample.emit_edges, draws.draw_weighted, draws.draw_shared, sample.probe_row
print(*(len(way.signatures) for way in ways))
""")
    assert printed.split() == ["1", "0", "0", "0"]


def flip_code(content):
    at = content.index(b"ELF") + 200
    return content[:at] + bytes(byte ^ 255 for byte in content[at : at + 64]) + content[at + 64 :]


DAMAGE = {
    "empty": lambda content: b"",
    "cut short": lambda content: content[: len(content) // 2],
    "garbage": lambda content: content[::-1],
    "another pickle": lambda content: b"\x80\x04K\x07.",
}


@pytest.mark.parametrize(
    ("suffix", "damage"), [*itertools.product(("nbi", "nbc"), DAMAGE), ("nbc", "code")]
)
def test_a_damaged_cache_file_is_replaced(folder, suffix, damage):
    assert not run()
    (path,) = folder.rglob(f"*.{suffix}")
    path.write_bytes(DAMAGE.get(damage, flip_code)(path.read_bytes()))
    assert [run(), run()] == [False, True]


@pytest.mark.parametrize("method", ["_open_for_write", "_save_data"])
def test_compiling_works_on_a_full_disk(folder, monkeypatch, method):
    """If only the index fits on the disk, it comes to name the file of another variant."""

    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run(20)
    next(folder.rglob("*.nbi")).unlink()
    monkeypatch.setattr(IndexDataCacheFile, method, full)
    assert [run(0.25), run(0.25)] == [False, False]


def test_compiling_works_when_the_cache_cannot_be_opened(folder):
    run()
    (index,) = folder.rglob("*.nbi")
    index.unlink()
    index.mkdir()
    assert not run()
    function = jit(lambda: 7)
    shutil.rmtree(folder)
    folder.touch()
    assert function() == 7


def test_the_real_cupy_compiles_without_its_cache(tmp_path, monkeypatch):
    """First the folder cannot be made, and then it goes once CuPy has been imported."""
    need(importlib.util.find_spec("cupy"), "CuPy")
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "file" / "cache"))
    printed = run_python(f"""
from support import driverless
import contextlib, os, types, torch
from gpusample.backends.select import choose_device
torch.version.cuda, torch.cuda.device = "13.0", contextlib.nullcontext
torch.cuda.is_available, torch.cuda.current_device = lambda: True, lambda: 0
torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(multi_processor_count=1)
print(choose_device(None).device)

from cupy.cuda import compiler
from gpusample.backends.cuda.launcher import Launcher
compiler._kernel_cache_backend._cache_dir = {str(tmp_path / "gone")!r}
del os.environ["CUPY_CACHE_IN_MEMORY"]
Launcher(torch.device("cpu"), torch.int32, torch.int32)._load("count_ids")
print(os.environ["CUPY_CACHE_IN_MEMORY"])
""")
    assert printed.split() == ["cuda:0", "1"]
