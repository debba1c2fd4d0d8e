"""Numba's set-up: its disk cache, and the machine instructions that Python has no name for."""

import contextlib
import hashlib
import pickle
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder as Builder
from numba import types
from numba.core import cgutils, event
from numba.core.base import BaseContext as Target
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.compiler import CompileResult
from numba.core.dispatcher import Dispatcher
from numba.core.serialize import dumps
from numba.core.sigutils import normalize_signature
from numba.extending import intrinsic

from gpusample.core.reporting import tell_once

# Numba's cache notices edits to a function's own file only, not to the files of those it calls.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_VERSION = hashlib.sha256(_SOURCES).hexdigest()[:8]
# Compiled code never allocates, so it needs no reference counts, which are atomic and slow.
_OPTIONS = {"nogil": True, "_nrt": False, "error_model": "numpy"}
_BYTES = ir.IntType(8).as_pointer()
_Values = Sequence[ir.Value]
_Lowering = tuple[object, Callable[..., object]]  # an intrinsic's signature, and its code generator
_variants: dict[tuple[Dispatcher, Hashable], Callable[..., Any]] = {}
_entry_points: set[Dispatcher] = set()


class _HashedCacheEntry(CompileResultCacheImpl):
    """Stores a hash with the machine code, since damaged code would end the process."""

    def reduce(self, result: CompileResult) -> tuple[bytes, bytes]:
        content = dumps(super().reduce(result))
        return hashlib.sha256(content).digest(), content

    def rebuild(self, context: object, payload: tuple[bytes, bytes]) -> CompileResult | None:
        digest, content = payload
        intact = hashlib.sha256(content).digest() == digest
        return super().rebuild(context, pickle.loads(content)) if intact else None


class _Cache(FunctionCache):
    """A disk cache that never fails. Unpickling a damaged file can raise any error."""

    _impl_class = _HashedCacheEntry

    def load_overload(self, signature: object, context: object) -> CompileResult | None:
        with contextlib.suppress(Exception):
            found = super().load_overload(signature, context)
            # The index is written first. If the data then is not, it names another variant's.
            if found and tuple(found.signature.args) == tuple(normalize_signature(signature)[0]):
                return found
        return None

    def save_overload(self, signature: object, result: CompileResult) -> None:
        try:
            super().save_overload(signature, result)
        except Exception:
            with contextlib.suppress(Exception):
                self.flush()  # an index that cannot be read would never be replaced
                super().save_overload(signature, result)


def _use_cache(dispatcher: Dispatcher, function: Callable[..., Any]) -> None:
    """Cache a function's code on disk as `cache=True` does, if there is a writable folder."""
    with contextlib.suppress(RuntimeError, OSError):
        dispatcher._cache = _Cache(function)  # type: ignore[attr-defined]


class _Announcer(event.Listener):
    """A listener that says, once, why the first batch keeps the user waiting."""

    def on_start(self, happening: event.Event) -> None:
        if happening.data["dispatcher"] in _entry_points:
            tell_once("compiling for the CPU, which takes a few seconds, in the first run only")

    def on_end(self, happening: event.Event) -> None:
        return None


event.register("numba:compile", _Announcer())


def jit(function: Callable[..., object]) -> Dispatcher:
    """Compile an entry point on first use: serial, without the GIL, cached if that works."""
    function.__qualname__ += f"_{_VERSION}"
    dispatcher = numba.njit(**_OPTIONS)(function)
    _use_cache(dispatcher, function)
    _entry_points.add(dispatcher)
    return dispatcher


def call(function: Dispatcher, variant: Hashable, *arguments: object) -> Any:
    """Call an entry point. Calls with an equal `variant` must have arguments of the same types.

    Numba otherwise works out the types each time, which for named tuples takes 10 microseconds.
    """
    if (code := _variants.get((function, variant))) is None:
        code = _variants[function, variant] = function.compile(tuple(map(numba.typeof, arguments)))
    return code(*arguments)


def helper(function: Callable[..., object]) -> Dispatcher:
    """Compile a function that only compiled code calls."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return numba.njit(**options, **_OPTIONS)(function)


def _prefetching(locality: int) -> _Lowering:
    def generate(context: Target, builder: Builder, _: object, arguments: _Values) -> None:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        read, keep, data = word(0), word(locality), word(1)
        builder.call(function, [builder.inttoptr(arguments[0], _BYTES), read, keep, data])

    return types.void(types.int64), generate


@intrinsic
def prefetch(context: object, address: types.Type) -> _Lowering:
    """Start loading the cache line at an address, which need not be valid."""
    return _prefetching(3)


@intrinsic
def _prefetch_outer(context: object, address: types.Type) -> _Lowering:
    return _prefetching(1)


@intrinsic
def copy_bytes(context: object, to: types.Type, source: types.Type, size: types.Type) -> _Lowering:
    def generate(context: Target, builder: Builder, _: object, arguments: _Values) -> None:
        to, source = (builder.inttoptr(address, _BYTES) for address in arguments[:2])
        cgutils.raw_memcpy(builder, to, source, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def clear_bytes(context: object, to: types.Type, size: types.Type) -> _Lowering:
    def generate(context: Target, builder: Builder, _: object, arguments: _Values) -> None:
        cgutils.memset(builder, builder.inttoptr(arguments[0], _BYTES), arguments[1], 0)

    return types.void(types.int64, types.int64), generate


@intrinsic
def pointer(context: object, address: types.Type, dtype: types.Type) -> _Lowering:
    """Return an address as a pointer to a NumPy scalar type, which can be indexed."""
    kind = types.CPointer(dtype.dtype)

    def generate(context: Target, builder: Builder, _: object, arguments: _Values) -> ir.Value:
        return builder.inttoptr(arguments[0], context.get_value_type(kind))

    return kind(types.int64, dtype), generate


@intrinsic
def array_at(context: object, address: types.Type, size: types.Type, like: types.Type) -> _Lowering:
    """Return the `size` entries at an address as a vector of the same type as `like`."""

    def generate(context: Target, builder: Builder, _: object, arguments: _Values) -> ir.Value:
        array = context.make_array(like)(context, builder, value=arguments[2])
        array.data, array.nitems = builder.inttoptr(arguments[0], array.data.type), arguments[1]
        array.shape = cgutils.pack_array(builder, [arguments[1]])
        return array._getvalue()

    return like(types.int64, types.int64, like), generate


@intrinsic
def multiply_high(context: object, a: types.Type, b: types.Type) -> _Lowering:
    def generate(context: Target, builder: Builder, _: object, arguments: _Values) -> ir.Value:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(value, wide) for value in arguments))
        return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))

    return types.uint64(types.uint64, types.uint64), generate


@intrinsic
def leading_zeros(context: object, value: types.Type) -> _Lowering:
    def generate(context: Target, builder: Builder, _: object, arguments: _Values) -> ir.Value:
        return builder.ctlz(arguments[0], cgutils.false_bit)

    return types.int64(types.int64), generate


@helper
def prefetch_item(array: np.ndarray, index: int) -> None:
    prefetch(np.int64(array.ctypes.data) + index * array.itemsize)


@helper
def prefetch_outer(array: np.ndarray, index: int) -> None:
    """Start loading an item into the outer caches, which can wait for more lines at a time."""
    _prefetch_outer(np.int64(array.ctypes.data) + index * array.itemsize)
