"""Reads and writes rows of any floating dtype by address: the CPU version of floats.cuh.

NumPy has no bfloat16 and Numba no float16, so their bits are held as uint16 and as int16.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import overload

# For each dtype, an empty array of the type that compiled code holds it in.
STORED: dict[torch.dtype, np.ndarray] = {
    torch.float32: np.empty(0, np.float32),
    torch.float64: np.empty(0, np.float64),
    torch.bfloat16: np.empty(0, np.uint16),
    torch.float16: np.empty(0, np.int16),
}
_INLINED = {"forceinline": True, "_nrt": False}


def widen(value: Any) -> Any:
    """Return a stored number as a float of at least 32 bits. Only compiled code can call this."""
    raise NotImplementedError


def narrow(value: Any, like: np.ndarray) -> Any:
    """Round a float to the type that `like` stores. Only compiled code can call this."""
    raise NotImplementedError


@overload(widen, jit_options=_INLINED, strict=False)
def _choose_widen(value: types.Type) -> Callable[..., Any]:
    by_type: dict[types.Type, Any] = {types.uint16: _from_bfloat16, types.int16: _from_float16}
    return by_type.get(value, lambda value: value)


@overload(narrow, jit_options=_INLINED, strict=False)
def _choose_narrow(value: types.Type, like: types.Array) -> Callable[..., Any]:
    by_type = {types.uint16: _to_bfloat16, types.int16: _to_float16}
    return by_type.get(like.dtype, lambda value, like: value)


def _from_bfloat16(value: np.uint16) -> Any:
    return np.uint32(np.int64(value) << 16).view(np.float32)


def _from_float16(value: np.int16) -> Any:
    sign, rest = (np.int64(value) & 0x8000) << 16, np.int64(value) & 0x7FFF
    normal = (rest << 13) + ((112 << 23) if rest < 0x7C00 else (224 << 23))
    subnormal = np.int64(np.float32(np.float32(rest) * np.float32(2.0**-24)).view(np.int32))
    return np.uint32(sign | (subnormal if rest < 0x400 else normal)).view(np.float32)


def _to_bfloat16(value: np.float32, like: np.ndarray) -> np.uint16:
    bits = np.int64(np.float32(value).view(np.uint32))
    return np.uint16(0x7FC0 if value != value else (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


def _to_float16(value: np.float32, like: np.ndarray) -> np.int16:
    bits = np.int64(np.float32(value).view(np.uint32))
    rest = bits & 0x7FFFFFFF
    # Floats next to 0.5 are as far apart as subnormal halves, so adding 0.5 rounds to those.
    beside_half = np.float32(abs(np.float32(value)) + np.float32(0.5))
    subnormal = np.int64(beside_half.view(np.uint32)) - (126 << 23)
    normal = min((rest - (112 << 23) + 0xFFF + ((rest >> 13) & 1)) >> 13, 0x7C00)
    size: Any = subnormal if rest < (113 << 23) else normal
    return np.int16(((bits >> 16) & 0x8000) | (0x7E00 if value != value else size))
