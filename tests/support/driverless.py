"""Real CuPy with its lowest driver calls replaced, which shows what would reach cuLaunchKernel.

Import it before CuPy, in a process of its own. Cython modules find each other's C functions through
capsules, and these are pointed at Python callbacks as each module is loaded.
"""

import ctypes
import importlib.machinery
from ctypes import c_int, c_ssize_t, c_uint, py_object
from typing import NamedTuple


class Launch(NamedTuple):
    grid: tuple
    block: tuple
    stream: int
    arguments: list


sizes = []  # of the next launch's parameters, which the driver would know from the binary
launches = []


def _launch(function, *rest):
    *shape, _, stream, parameters, _, _ = rest
    addresses = (ctypes.c_void_p * len(sizes)).from_address(parameters)
    arguments = [*map(ctypes.string_at, addresses, sizes)]
    launches.append(Launch(tuple(shape[:3]), tuple(shape[3:]), stream, arguments))


def _c(function, *types):
    """`types` begins with that of the result. Cython's `cpdef` adds a last parameter, an int."""
    return ctypes.CFUNCTYPE(*types)(function)


_MAJOR = 75  # the attribute that holds the compute capability
_STAND_INS = {
    "cupy_backends.cuda.api.runtime": {
        "_ensure_context": _c(lambda: None, py_object),
        "setDevice": _c(lambda *_: None, py_object, c_int, c_int),
        "getDevice": _c(lambda _: 0, c_int, c_int),
        "getDeviceCount": _c(lambda _: 1, c_int, c_int),
        "deviceGetAttribute": _c(lambda which, *_: 9 * (which == _MAJOR), *[c_int] * 4),
        "runtimeGetVersion": _c(lambda _: 13000, c_int, c_int),
    },
    "cupy_backends.cuda.api.driver": {
        "moduleLoadData": _c(lambda *_: 1, c_ssize_t, py_object, c_int),
        "moduleGetFunction": _c(lambda *_: 2, c_ssize_t, c_ssize_t, py_object, c_int),
        "moduleUnload": _c(lambda *_: None, py_object, c_ssize_t, c_int),
        "launchKernel": _c(_launch, py_object, c_ssize_t, *[c_uint] * 7, *[c_ssize_t] * 3, c_int),
    },
}
_load = importlib.machinery.ExtensionFileLoader.exec_module


def _load_and_redirect(loader, module):
    _load(loader, module)
    for name, stand_in in _STAND_INS.get(module.__name__, {}).items():
        ctypes.pythonapi.PyCapsule_SetPointer(py_object(module.__pyx_capi__[name]), stand_in)


importlib.machinery.ExtensionFileLoader.exec_module = _load_and_redirect
