"""Compiles and launches kernels. CuPy checks no argument, so all are checked against the source."""

import functools
import operator
import struct
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np
import torch
from torch import Tensor

from gpusample.backends.cuda import cache, sources, structs
from gpusample.backends.cuda.structs import Packed
from gpusample.backends.gpus import current_handle
from gpusample.core import tuning

_CODES = {"i32": "i", "u32": "I", "i64": "q", "u64": "Q"}
_BLOCKS_PER_PROCESSOR = 16  # beyond that a block loops, so a loose capacity costs no empty blocks
_BLOCK_SIZES = range(32, 1025, 32)
_REMEMBERED = 64  # values of an integer parameter, since a NumPy scalar is slow to make
_Check = Callable[[object], object]


class _StreamHandle:
    """The CUDA stream protocol, which torch's own streams speak only from 2.10 on."""

    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


@functools.cache
def struct_format(name: str) -> str:
    """Return the layout of a C struct in the `struct` module's terms. Each has an 8-byte member."""
    codes = (
        ("Q" if field.pointer else _CODES.get(field.type) or struct_format(field.type))
        * (field.length or 1)
        for field in sources.structs()[name]
    )
    return "".join(codes) + "0Q"


class Launcher:
    """The kernels of one device and one width of ids and offsets, compiled on first launch."""

    def __init__(self, device: torch.device, ids: torch.dtype, offsets: torch.dtype) -> None:
        self.device, self._index = device, device.index
        self.id_dtype, self.offset_dtype = ids, offsets
        self._dtypes = {"Id": ids, "Offset": offsets, "uint4": torch.int32, "float": torch.float32}
        self._dtypes |= dict.fromkeys(("i32", "u32"), torch.int32)
        self._dtypes |= dict.fromkeys(("i64", "u64"), torch.int64)
        self._modules: dict[str, cupy.RawModule] = {}
        self._kernels: dict[str, tuple[cupy.RawKernel, list[_Check]]] = {}
        self._streams: dict[int, cupy.cuda.Stream] = {}
        self._packers: dict[str, Callable[[object], bytes]] = {}
        processors = torch.cuda.get_device_properties(device).multi_processor_count
        self._most_blocks = _BLOCKS_PER_PROCESSOR * processors

    def over(self, name: str, items: int, batches: int, *arguments: object) -> None:
        """Launch a kernel that loops over up to `items` in each of `batches`."""
        blocks = min(max(1, -(-items // tuning.BLOCK_SIZE)), self._most_blocks)
        self.launch(name, (blocks, batches), tuning.BLOCK_SIZE, *arguments)

    def launch(self, name: str, grid: tuple[int, int], threads: int, *arguments: object) -> None:
        """Enqueue a kernel on torch's current stream of this device."""
        if torch.cuda.current_device() != self._index:
            with torch.cuda.device(self.device):
                return self.launch(name, grid, threads, *arguments)
        kernel, checks = self._kernels.get(name) or self._load(name)
        if len(arguments) != len(checks):
            raise TypeError(f"{name} takes {len(checks)} arguments, not {len(arguments)}")
        if not (0 < grid[0] < 2**31 and 0 < grid[1] < 2**16 and threads in _BLOCK_SIZES):
            raise ValueError(f"{name} cannot run as {grid} blocks of {threads} threads")
        packed = tuple(map(operator.call, checks, arguments))
        handle = current_handle(self._index)
        if (stream := self._streams.get(handle)) is None:
            stream = self._streams[handle] = cupy.cuda.Stream.from_external(_StreamHandle(handle))
        kernel(grid, (threads,), packed, stream=stream)

    def pack(self, value: tuple[object, ...]) -> Packed:
        """Check and lay out a struct for several launches. The caller keeps its tensors alive."""
        name = type(value).__name__
        if name not in self._packers:
            self._packers[name] = self._packer(name, name)
        return Packed(name, self._packers[name](value))

    def address(self, tensor: Tensor) -> int:
        """Return the pointer through which this device's kernels reach a tensor."""
        if not tensor.is_contiguous():
            raise ValueError(f"a kernel cannot take a tensor with strides {tensor.stride()}")
        if tensor.device == self.device:
            return tensor.data_ptr()
        if not tensor.numel():
            return 0
        if tensor.is_cpu:
            with torch.cuda.device(self.device):
                found = cupy.cuda.runtime.pointerGetAttributes(tensor.data_ptr())
            if found.type == cupy.cuda.runtime.memoryTypeHost and found.devicePointer:
                return found.devicePointer
        raise ValueError(f"a kernel on {self.device} cannot reach a tensor on {tensor.device}")

    def _load(self, name: str) -> tuple[cupy.RawKernel, list[_Check]]:
        module, parameters = sources.kernels()[name]
        if module not in self._modules:
            options = sources.options(self.id_dtype.itemsize, self.offset_dtype.itemsize)
            self._modules[module] = cupy.RawModule(code=sources.source(module), options=options)
        try:
            kernel = cache.compiled(lambda: self._modules[module].get_function(name))
        except Exception as error:
            error.add_note(
                f"gpusample could not compile {module}.cu. CuPy must be the build for torch's "
                f"CUDA {torch.version.cuda}; `gpusample doctor` shows what is installed."
            )
            raise
        self._kernels[name] = kernel, [self._parameter(name, field) for field in parameters]
        return self._kernels[name]

    def _parameter(self, kernel: str, field: sources.Field) -> _Check:
        """Return a function that checks an argument and converts it for CuPy to pass by value."""
        label = f"{kernel}: {field.name}"
        if field.pointer:
            return self._member(label, field)
        if field.type in _CODES:
            check, scalar = self._member(label, field), np.dtype(_CODES[field.type]).type
            return functools.lru_cache(_REMEMBERED, typed=True)(lambda value: scalar(check(value)))
        size, pack = struct.calcsize(struct_format(field.type)), self._packer(label, field.type)
        opaque = np.dtype([("bytes", f"V{size}")])

        def check_struct(value: object) -> np.ndarray:
            if type(value) is Packed and value.struct == field.type:
                content = value.content
            else:
                content = pack(value)
            if len(content) != size:
                raise ValueError(f"{label} has {len(content)} bytes, not {size}")
            return np.frombuffer(content, opaque)

        return check_struct

    def _packer(self, label: str, name: str) -> Callable[[Any], bytes]:
        """Return a function that checks a struct's named tuple, and lays it out as bytes."""
        members, layout = sources.structs()[name], struct.Struct(struct_format(name))
        names, py_type = tuple(member.name for member in members), getattr(structs, name, None)
        if py_type and py_type._fields != names:
            raise TypeError(f"{name} is {names} in the source, but {py_type._fields} in Python")
        wanted, checks = f"packed {name}", []  # a struct that holds arrays has no named tuple
        if py_type:
            wanted = f"{name}{names}"
            checks = [self._member(f"{label}.{member.name}", member) for member in members]
        pointers = [(at, check) for at, check in enumerate(checks) if members[at].pointer]

        def pack(value: Any) -> bytes:
            if type(value) is not py_type:
                raise TypeError(f"{label} must be a {wanted}, not {value!r}")
            values = list(value)
            for at, check in pointers:
                values[at] = 0 if values[at] is None else check(values[at])
            try:  # packing checks the integers, but does not name the wrong one
                return layout.pack(*values)
            except struct.error:
                return layout.pack(*map(operator.call, checks, value))

        return pack

    def _member(self, label: str, field: sources.Field) -> _Check:
        if field.pointer:
            dtype = None if field.type == "void" else self._dtypes[field.type]

            def check_pointer(value: object) -> int:
                if value is None:
                    return 0
                if not isinstance(value, Tensor) or dtype not in (value.dtype, None):
                    found = getattr(value, "dtype", type(value).__name__)
                    wanted = dtype or "any dtype"
                    raise TypeError(f"{label} must be a tensor of {wanted}, not {found}")
                try:
                    return self.address(value)
                except ValueError as error:
                    raise ValueError(f"{label}: {error}") from None

            return check_pointer
        limits = np.iinfo(_CODES[field.type])
        low, high = limits.min, limits.max

        def check_integer(value: object) -> int:
            if not isinstance(value, int):
                raise TypeError(f"{label} must be an int, not {type(value).__name__}")
            if not low <= value <= high:
                raise OverflowError(f"{label} is {value}, which does not fit {field.type}")
            return value

        return check_integer
