"""Checks on the plain arguments that the loaders, the sampler and `random_walk` take."""

import datetime
import math
import operator
from typing import SupportsIndex

import numpy as np
import psutil
import torch
from torch import Tensor

from gpusample.core.graph import CPU
from gpusample.core.reporting import format_bytes
from gpusample.storage import host
from gpusample.storage.attributes import dense_view
from gpusample.storage.sharing import by_content

_SHORT = 512  # entries
_SMALL_NEED = 2**30  # bytes that are not worth asking the system about


def describe_value(value: object) -> str:
    """Return a short description of a value, for an error message."""
    if isinstance(value, Tensor | np.ndarray):
        return f"{value.dtype} of shape {list(value.shape)}"
    text = repr(value)
    return text if len(text) <= 60 else f"a {type(value).__name__}"


def refuse_dates(value: object, name: str) -> None:
    """Refuse dates and durations.

    A date's number depends on its unit, which need not be that of the graph's times.
    """
    first = value[0] if isinstance(value, list | tuple) and value else value
    dated = getattr(getattr(first, "dtype", None), "kind", "") in ("M", "m")
    if dated or isinstance(first, datetime.date | datetime.timedelta):
        raise TypeError(
            f"{name} holds dates or durations, and must hold numbers in the unit of the graph's "
            "times. For a graph from tables, that is seconds since 1970."
        )


def as_scalar(value: object) -> object:
    """Return the number in a tensor or an array of one element, or else the value as it is."""
    if isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
        return value.item()
    return value


def whole_number(value: object, name: str, least: int, most: int = 2**63 - 1) -> int:
    """Return the argument `name` as an int, and raise unless it is from `least` to `most`."""
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "Mm":
        raise TypeError(f"{name} must be an integer, not {value.dtype}")
    value = as_scalar(value)
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, SupportsIndex) or np.ndim(value):  # type: ignore[arg-type]
        raise TypeError(f"{name} must be an integer, not {describe_value(value)}")
    number = operator.index(value)
    if not least <= number <= most:
        open_ended = number < least and most == 2**63 - 1
        allowed = f"at least {least}" if open_ended else f"from {least} to {most}"
        raise ValueError(f"{name} must be {allowed}, not {number}")
    return number


def read_seed(value: object) -> int | None:
    """Check the `seed` of the random numbers."""
    return None if value is None else whole_number(value, "seed", -(2**63), 2**64 - 1)


def check_memory(size: int, cause: str, hint: str, device: torch.device = CPU) -> None:
    """Refuse what needs at least `size` bytes, if the host and `device` together lack them."""
    if size < _SMALL_NEED:
        return
    available = host.available_bytes() + psutil.swap_memory().free
    if device.type == "cuda":
        available += torch.cuda.mem_get_info(device)[1]
    if size > available:
        raise MemoryError(
            f"{cause} needs at least {format_bytes(size)}, and this machine has "
            f"{format_bytes(available)} to give: {hint}"
        )


def as_tensor(value: object, name: str) -> Tensor:
    """Return `value` as a plain tensor, without a copy if it is an array already."""
    if isinstance(value, Tensor):
        value = value.detach() if value.requires_grad else value
    elif isinstance(value, range):
        check_memory(8 * len(value), f"{name}, being {value},", "shorten it")
        return torch.arange(len(value), device=CPU).mul_(value.step).add_(value.start)
    elif hasattr(value, "__array__"):  # NumPy's and pandas' containers, by position
        array = np.asarray(value)
        value = array.tolist() if array.dtype == object else array
    if isinstance(value, list | tuple):
        if not value:
            return torch.empty(0, dtype=torch.int64, device=CPU)
        try:
            if all(isinstance(item, Tensor) for item in value):
                return torch.stack(list(value))
            if np.isscalar(value[0]):
                return torch.tensor(value, device=CPU)
            value = np.array(value)
            if value.dtype == object:
                value = np.array(value.tolist())
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise TypeError(f"{name} is not an array of numbers: {error}") from None
    if (tensor := dense_view(value)) is None:
        raise TypeError(
            f"{name} must be a dense tensor, array or list, not {describe_value(value)}"
        )
    return tensor


def as_integers(value: object, name: str) -> Tensor:
    """Return `value` as a tensor, with whole floats made integers.

    Any other floats are left for the caller to refuse.
    """
    tensor = as_tensor(value, name)
    if not tensor.is_floating_point():
        return tensor
    if not isinstance(value, Tensor | np.ndarray) and tensor.is_cpu:
        array = np.asarray(value)  # torch rounds Python's floats to 32 bits
        tensor = as_tensor(array.astype(float) if array.dtype == object else array, name)
    exact = 2 / torch.finfo(tensor.dtype).eps  # a larger one may have been rounded
    whole = (tensor == tensor.round()) & (tensor.abs() < exact)
    return tensor.long() if bool(whole.all()) else tensor


def short_list(value: object) -> list[int] | None:
    """Return a short, plain list of 64-bit integers as a Python list, and else None."""
    if type(value) is Tensor:
        plain = value.dtype is torch.int64 and value.layout is torch.strided and value.is_cpu
        return value.tolist() if plain and value.ndim == 1 and value.numel() <= _SHORT else None
    if type(value) is np.ndarray:
        plain = value.dtype == np.int64 and value.ndim == 1
        return value.tolist() if plain and len(value) <= _SHORT else None
    if type(value) is list and len(value) <= _SHORT and {*map(type, value)} == {int}:
        return value if -(2**63) <= min(value) <= max(value) < 2**63 else None
    return None


def flat(tensor: Tensor) -> Tensor:
    """Return a column of shape [n, 1] as a list, and anything else as it is."""
    return tensor[:, 0] if tensor.shape[1:] == (1,) else tensor


def same_values(one: Tensor, other: Tensor) -> bool:
    """Return whether two tensors hold the same values, whatever their devices and dtypes."""
    return one.shape == other.shape and bool((one == other.to(one.device)).all())


def is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def own_copy(tensor: Tensor) -> Tensor:
    """Return a contiguous int64 copy on the host, safe from the user's later edits."""
    with torch.inference_mode(False):
        return tensor.to(CPU, torch.int64, copy=True).contiguous()


def read_weights(value: object, name: str, length: int, per: str) -> Tensor:
    """Check that the argument `name` holds `length` weights, one for each `per`."""
    weights = as_tensor(value, name)
    if not weights.is_floating_point():
        raise TypeError(f"{name} must hold floats, not {weights.dtype}: call .float()")
    check_length(weights, name, length, per)
    return by_content("weights", value, weights, lambda: _checked_weights(weights, name))


def _checked_weights(weights: Tensor, name: str) -> Tensor:
    low, high = torch.stack(torch.aminmax(weights)).tolist() if len(weights) else (0, 0)
    if not 0 <= low <= high < float("inf"):
        raise ValueError(
            f"{name} holds the weight {high if low >= 0 else low}: weights must be finite and "
            "not negative"
        )
    return weights


def check_length(tensor: Tensor, name: str, length: int, per: str) -> None:
    if tensor.shape != (length,):
        raise ValueError(
            f"{name} must have shape [{length}], one entry per {per}, not {list(tensor.shape)}"
        )
