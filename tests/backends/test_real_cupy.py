"""The launcher in front of the real CuPy, which the virtual GPU replaces."""

import importlib.util
import itertools
import os
import struct
from types import SimpleNamespace

import torch

from gpusample.backends.cuda import sources, structs
from support.processes import run_python
from support.requirements import need

EXTREMES = {"i32": -(2**31), "u32": 2**32 - 1000, "i64": -(2**63), "u64": 2**64 - 1000}
CODES = {"i32": "i", "u32": "I", "i64": "q", "u64": "Q"}
DTYPES = {"i64": torch.int64, "u64": torch.int64, "float": torch.float32}


def argument(field, numbers):
    """Return a value for a parameter, and its parts as `struct` codes and numbers."""
    if field.pointer:
        tensor = torch.zeros(4, dtype=DTYPES.get(field.type, torch.int32))
        return tensor, [("P", tensor.data_ptr())]
    if field.type in CODES:
        value = EXTREMES[field.type] + next(numbers)
        return value, [(CODES[field.type], value)]
    if field.type == "Jobs":
        content = os.urandom(2720)
        return structs.Packed("Jobs", content), [("2720s", content)]
    values, parts = zip(*(argument(m, numbers) for m in sources.structs()[field.type]), strict=True)
    return getattr(structs, field.type)(*values), [*itertools.chain(*parts), ("0Q",)]


def launch_every_kernel(driver):
    from gpusample.backends.cuda.launcher import Launcher

    stream = SimpleNamespace()
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(multi_processor_count=132)
    torch.cuda.current_device = lambda: None
    torch._C._cuda_getCurrentRawStream = lambda index: stream.cuda_stream
    launcher, handles = Launcher(torch.device("cpu"), torch.int32, torch.int32), (0, 2**46 + 16)
    for (name, (_, fields)), handle in zip(sources.kernels().items(), itertools.cycle(handles)):
        numbers, stream.cuda_stream = itertools.count(), handle
        values, parts = zip(*(argument(field, numbers) for field in fields), strict=True)
        expected = [
            struct.pack("".join(p[0] for p in own), *(v for p in own for v in p[1:]))
            for own in parts
        ]
        driver.sizes[:] = map(len, expected)
        launcher.launch(name, (3, 2), 256, *values)
        assert driver.launches[-1] == ((3, 2, 1), (256, 1, 1), handle, expected), name
    return len(driver.launches)


def test_every_argument_reaches_the_driver(tmp_path, monkeypatch):
    need(importlib.util.find_spec("cupy"), "CuPy")
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    printed = run_python(
        "from support import driverless; from backends import test_real_cupy; "
        "print(test_real_cupy.launch_every_kernel(driverless))"
    )
    assert int(printed) == len(sources.kernels()) > 0
